"""Keep the Python processes that a worker starts on the snapshot's code, as the worker itself is.

A file that has been written since the worker began is read as it is, since the job may have written it.
"""

from __future__ import annotations

import filecmp
import io
import json
import os
import sys
import time
from typing import TYPE_CHECKING, Any

from hostler._core import boot
from hostler._core.job.arguments import config_files
from hostler._core.worker.frozen_code import FrozenCode, freeze_configs

if TYPE_CHECKING:
    from hostler._core.protocol.specs import FrozenCodeSpec

_VARIABLE = "HOSTLER_FROZEN"  # `integrations/startup/sitecustomize.py` looks for it too.


def variables_to_freeze(spec: FrozenCodeSpec | None) -> dict[str, str]:
    return {_VARIABLE: json.dumps([spec["top"], spec["snapshot"], spec["written"], time.time()])} if spec else {}


def freeze() -> None:
    """Switch a starting Python to the snapshot. If its script was edited or deleted, restart it to run the copy."""
    frozen, script = FrozenCode(*json.loads(os.environ[_VARIABLE])), sys.argv[0]
    if script.endswith(".py") and os.path.realpath(script) != os.path.realpath(boot.__file__):
        copy = frozen.copy_of(script)
        if os.path.isfile(copy) and not (os.path.isfile(script) and filecmp.cmp(script, copy, shallow=False)):
            options = sys.orig_argv[1 : -len(sys.argv)]
            os.execv(sys.executable, [sys.executable, *options, *boot.command(boot.FROZEN_SCRIPT, *sys.argv)[1:]])
    frozen.install()
    open_code = io.open_code

    def open_frozen_code(path: str) -> Any:
        """Open a source file's copy in the snapshot. `multiprocessing` reads the parent's script with this."""
        return open_code(copy if os.path.isfile(copy := frozen.copy_of(path)) else path)

    io.open_code = open_frozen_code
    freeze_configs(frozen, config_files(sys.argv[1:], os.getcwd()), uses_hydra=True)


def main(script: str, *arguments: str) -> None:
    from hostler._core.job.target import Target
    from hostler._core.worker import loading

    target = Target("file", script)
    loading.prepare_interpreter(target, arguments)
    loading.run_as_main(target, FrozenCode(*json.loads(os.environ[_VARIABLE])))
