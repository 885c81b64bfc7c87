"""The script behind every process that we start: `python boot.py MODULE ARGS...` calls `MODULE.main`.

It is run by path, since `-m` would put the user's folder on `sys.path`, where a file such as
`random.py` could stand in for a module that we need.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))

# The modules that are started as processes. The layers below them name them only through these constants.
COMMAND_LINE = "cli.main"
AGENT = "agent.agent"
REMOTE_AGENT = "agent.remote_main"
TEMPLATE = "agent.template"
WORKER = "worker_main.worker"
FROZEN_SCRIPT = "worker.loading"
FLOCK = "files.flock_main"
LAUNCHER = "start.launcher_main"
QUEUE_WAITER = "gpu_queue.host.waiting_main"
CONTAINER = "backends.cloud.container_main"
VIA_HOST = "via.host_main"
MLFLOW_TRACKER = "tracking.mlflow_main"
NOTIFIER = "notices.apprise_main"
# Libraries start this one, by its full name.
STAND_IN = "hostler._core.worker_main.stand_in_main"


def command(module: str, *args: object) -> list[str]:
    return [sys.executable, os.path.join(_HERE, "boot.py"), module, *map(str, args)]


if __name__ == "__main__":
    sys.path[:] = [folder for folder in sys.path if folder != os.path.realpath(_HERE)]
    home = os.path.dirname(os.path.dirname(_HERE))
    # First for Hostler itself, so that no other release stands in for it; then last, behind the user's packages.
    sys.path.insert(0, home)
    __import__("hostler")
    del sys.path[0]
    if home not in sys.path:
        sys.path.append(home)
    # Outside site-packages, the key by which a Trainer finds its checkpoints covers these two lines
    # (`integrations/identity.py`). If they change, runs that have been stored start over when they are resumed.
    module = sys.argv[1]
    __import__(f"hostler._core.{module}", fromlist=["main"]).main(*sys.argv[2:])
