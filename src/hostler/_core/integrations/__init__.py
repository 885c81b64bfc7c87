"""Hooks into the libraries that training code uses, so that it needs no line of Hostler's.

Each library has a hook function, which gets the library's module once the code has imported it. No hook may use an
`import` statement for its library: in a warm worker that would count as the code's own first import, at which the
environment is compared with the template's.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Literal

from hostler._core.errors import UsageError
from hostler._core.frameworks.import_hooks import when_imported
from hostler._core.integrations import loop, own_checkpoints, parameters, saves
from hostler._core.job.variables import GIVEN_GPUS
from hostler._core.store.layout import LIBRARY_CHECKPOINTS, WRITTEN_FILES

if TYPE_CHECKING:
    from hostler._core.protocol.specs import RuntimeSpec

# The library's module, and our function that hooks it.
_HOOKS = {
    "transformers.trainer": "transformers:hook",
    "lightning.pytorch.trainer.trainer": "lightning:hook",
    "pytorch_lightning.trainer.trainer": "lightning:hook",
    "keras": "keras:hook",
    "tf_keras": "keras:hook",
    "wandb": "wandb:hook_init",
    "wandb.sdk.wandb_run": "wandb:hook_runs",
    "wandb.sdk.lib.noop_run": "wandb:hook_runs",
    "wandb.sdk.wandb_summary": "wandb:hook_summary",
    "wandb.sdk.lib.disabled": "wandb:hook_disabled_summary",
    "tensorflow": "capturing:hook_tensorflow",
    "torch.utils.tensorboard.writer": "capturing:hook_tensorboard",
    "tensorboardX.writer": "capturing:hook_tensorboard",
    "mlflow": "capturing:hook_mlflow",
}

_hooked: set[tuple[str, str]] = set()

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def install() -> None:
    """Arrange for each library to be hooked once the code imports it."""
    saves.install()
    own_checkpoints.install()
    _hook_when_imported((*_HOOKS.items(), *parameters.HOOKS, *loop.HOOKS))
    from hostler._core.integrations.hooking import runtime_spec

    spec = runtime_spec()
    if spec["rank_info"]["rank"] == 0 and os.path.isdir(f"{spec['run_dir']}/{LIBRARY_CHECKPOINTS}/{WRITTEN_FILES}"):
        from hostler._core.integrations.written_files.following import follower

        follower(spec["run_dir"])  # The set-up may replace an earlier attempt's files.
    if spec["passed"]:
        from hostler._core.integrations.parameters import swept

        swept.begin()


def guard_gpus(spec: RuntimeSpec, frameworks: Collection[str] = ()) -> None:
    """Keep this process on the GPUs that its job was given. `frameworks` are those that its source imports."""
    if GIVEN_GPUS in os.environ:
        from hostler._core.worker.given_gpus import confine

        confine()
    if spec["integrations"] and spec["rank_info"]["device"].startswith(("cuda", "gpu")):
        from hostler._core.integrations import gpu_support

        gpu_support.install(frameworks)


def guard_gpus_in_subprocess() -> None:
    """Like `guard_gpus`, as a Python starts. It would only print an error from there, and go on."""
    from hostler._core.integrations.hooking import runtime_spec

    try:
        guard_gpus(runtime_spec())
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        os._exit(2)


def install_in_helper() -> None:
    """In a Python that the training's own process has started. As another rank, it parses the arguments too."""
    from hostler._core.integrations.hooking import runtime_spec

    spec = runtime_spec()
    if spec["integrations"]:
        _hook_when_imported(loop.HOOKS)
    if spec["integrations"] and (spec["passed"] or spec["seed_to_pass"] is not None):
        _hook_when_imported(parameters.HOOKS)


def _hook_when_imported(hooks: Iterable[tuple[str, str]]) -> None:
    for name, function in hooks:
        when_imported(name, partial(_hook, name, function), owner=function)


def _hook(name: str, function: str) -> None:
    from hostler._core.integrations.hooking import guarded

    if (name, function) not in _hooked:
        _hooked.add((name, function))
        with guarded(f"hooking into {name}"):
            module, _, function = function.partition(":")
            getattr(importlib.import_module(f"{__name__}.{module}"), function)(sys.modules[name])


def variables_for_subprocesses(
    environment: Mapping[str, str], only_freezes: Literal["", "always", "unless-spawned"] = ""
) -> dict[str, str]:
    """Return the variables that make any new Python run `startup/sitecustomize.py`, which installs the hooks.

    If the worker runs the training itself, that `only_freezes` the code.
    """
    others = [each for each in environment.get("PYTHONPATH", "").split(os.pathsep) if each and each != _STARTUP]
    return {"PYTHONPATH": os.pathsep.join([_STARTUP, *others]), "HOSTLER_ONLY_FREEZES": only_freezes}
