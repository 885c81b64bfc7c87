"""Run, resume, sweep and queue the training code that you have, on the machines that you have."""

__version__ = "0.1.0"

# Each name is imported when it is first used, so that `import hostler` costs next to nothing.
_MODULES = {
    "Context": "worker.runtime",
    "Experiment": "experiment.experiment",
    "Run": "api.runs",
    "RunFailed": "errors",
    "Sweep": "api.sweeps",
    "Trial": "sweep.journal",
    "UnavailableError": "errors",
    "UsageError": "errors",
    "action": "experiment.registry",
    "checkpoint": "worker.api",
    "checkpoint_folder": "worker.api",
    "context": "worker.api",
    "list_runs": "api.runs",
    "log": "worker.api",
    "main": "cli.script",
    "restore": "worker.api",
    "run": "api.runs",
    "should_stop": "worker.api",
    "sweep": "api.sweeps",
}

__all__ = [
    "Context",
    "Experiment",
    "Run",
    "RunFailed",
    "Sweep",
    "Trial",
    "UnavailableError",
    "UsageError",
    "action",
    "checkpoint",
    "checkpoint_folder",
    "context",
    "list_runs",
    "log",
    "main",
    "restore",
    "run",
    "should_stop",
    "sweep",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hostler._core.api.runs import Run, list_runs, run
    from hostler._core.api.sweeps import Sweep, sweep
    from hostler._core.cli.script import main
    from hostler._core.errors import RunFailed, UnavailableError, UsageError
    from hostler._core.experiment.experiment import Experiment
    from hostler._core.experiment.registry import action
    from hostler._core.sweep.journal import Trial
    from hostler._core.worker.api import checkpoint, checkpoint_folder, context, log, restore, should_stop
    from hostler._core.worker.runtime import Context
else:

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'hostler' has no attribute {name!r}")
        try:
            module = __import__(f"hostler._core.{_MODULES[name]}", fromlist=[name])
        except (ImportError, AttributeError):  # Such as for `fcntl`, or for a signal.
            if __import__("sys").platform != "win32":
                raise
            from hostler._core.errors import NEEDS_UNIX

            raise ImportError(NEEDS_UNIX) from None
        value = globals()[name] = getattr(module, name)
        return value

    def __dir__():
        return [*__all__, "__version__"]
