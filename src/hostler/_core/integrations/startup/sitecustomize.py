"""Python imports this as it starts, in each process that a worker's command starts. It installs Hostler's hooks.

That Python may be of another environment, or too old for Hostler, so this file uses only old syntax and the
standard library. It hides the environment's own `sitecustomize`, and so runs that too.
"""

import importlib
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _install_hooks() -> None:
    folder = os.path.abspath(os.path.join(_HERE, "..", "..", "..", ".."))
    # First, so that no other release stands in for the launcher's. It does not stay, since it may hold other packages.
    sys.path.insert(0, folder)
    try:
        resumable = None
        if '"resumable": true' in os.environ["HOSTLER_WORKER"]:
            resumable = importlib.import_module("hostler._core.resumable")
        if "HOSTLER_FILES" in os.environ:
            when_imported = importlib.import_module("hostler._core.frameworks.import_hooks").when_imported
            installing = importlib.import_module("hostler._core.files.installing")
            installing.install_in_subprocess(when_imported, resumable.is_rewritten if resumable else lambda _: False)
        importlib.import_module("hostler._core.integrations").guard_gpus_in_subprocess()
        # A process that `multiprocessing` spawns goes on with its parent's work, as a fork would.
        only_freezes = os.environ.get("HOSTLER_ONLY_FREEZES")
        if not only_freezes or (only_freezes == "unless-spawned" and "--multiprocessing-fork" in sys.argv):
            importlib.import_module("hostler._core.integrations").install()
            importlib.import_module("hostler._core.integrations.generators").seed_subprocess()
            importlib.import_module("hostler._core.worker.stack_dumps").offer_stacks()
            importlib.import_module("hostler._core.integrations.failures").install()
        else:
            importlib.import_module("hostler._core.integrations").install_in_helper()
        if resumable:
            resumable.install()
            resumable.end_at_exit()
    finally:
        sys.path.remove(folder)


def _run_the_hidden_one() -> None:
    this = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


sys.path[:] = [folder for folder in sys.path if folder != _HERE]
try:
    if sys.version_info >= (3, 10) and "HOSTLER_WORKER" in os.environ:
        _install_hooks()
finally:
    _run_the_hidden_one()
