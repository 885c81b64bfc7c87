"""Records the parameters that a program gives to Trainer, Lightning, W&B and MLflow."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from hostler._core.integrations.hooking import call_after, guarded, is_chief_process, say
from hostler._core.integrations.parameters import config, swept
from hostler._core.job.arguments import seed_among

_DOING = "recording the program's parameters"
_MOST_TRAINERS = 8
_TRAINERS_SEED = 42  # The default of `TrainingArguments`.

_trainers: list[weakref.ref[Any]] = []
_first_seed: int | None = None  # The first that the script itself gave to `TrainingArguments`.


def _call_before(owner: Any, name: str, observer: Callable[..., None]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def observed(*arguments: Any, **keywords: Any) -> Any:
        with guarded(_DOING):
            observer(*arguments, **keywords)
        return original(*arguments, **keywords)

    setattr(owner, name, observed)


def hook_training_arguments(module: ModuleType) -> None:
    _call_before(module.TrainingArguments, "__post_init__", _give_seed)


def _give_seed(arguments: Any, *_: Any, **__: Any) -> None:
    """A Trainer sets every generator from its own seed. Seeds that a script gives to several stay as far apart."""
    global _first_seed
    if (seed := swept.seed()) is None:
        return
    if arguments.seed == _TRAINERS_SEED and _first_seed is None:
        arguments.seed = seed
    elif not swept.has_given_seed and arguments.seed != seed:
        if _first_seed is None and is_chief_process():
            say(f"note: under --seeds, TrainingArguments gets the seed {seed} in place of {arguments.seed}")
        _first_seed = arguments.seed if _first_seed is None else _first_seed
        arguments.seed = (seed + arguments.seed - _first_seed) % 2**32


def hook_trainer(module: ModuleType) -> None:
    for name in ("train", "evaluate", "predict"):
        _call_before(module.Trainer, name, _on_trainer)


def _on_trainer(trainer: Any, *_: Any, **__: Any) -> None:
    if len(_trainers) < _MOST_TRAINERS and not any(each() is trainer.args for each in _trainers):
        _trainers.append(weakref.ref(trainer.args))
        config.add("trainer" + (str(len(_trainers)) if _trainers[1:] else ""), trainer.args.to_dict, may_change=False)


def hook_lightning(module: ModuleType) -> None:
    for name in ("fit", "validate", "test", "predict"):
        _call_before(module.Trainer, name, _on_lightning)


def _on_lightning(_: Any, *arguments: Any, **keywords: Any) -> None:
    for each in (*arguments, *keywords.values()):
        kinds = {kind.__name__ for kind in type(each).__mro__}
        if source := "model" if "LightningModule" in kinds else "data" if "LightningDataModule" in kinds else None:
            config.add(source, functools.partial(getattr, each, "hparams"), may_change=False)


def hook_wandb(module: ModuleType) -> None:
    """A sweep's values are in `wandb.config` whether or not the program reads them there, so reads are noted too."""
    kind = module.Config

    def on_change(self: Any, *_: Any, **__: Any) -> None:
        config.add("wandb", self._as_dict, may_change=False)

    def on_read(self: Any, *arguments: Any, **_: Any) -> None:
        caller = str(sys._getframe(2).f_globals.get("__name__"))
        if caller.startswith(("wandb", "hostler.")) or (arguments and str(arguments[0]).startswith("_")):
            return
        swept.take(swept.names())
        items, seed = self._as_dict(), swept.seed()
        name = seed_among(list(map(str, items)))
        if seed is not None and not swept.has_given_seed and name and (not arguments or arguments[0] == name):
            swept.has_given_seed = True
            self.update({name: seed}, allow_val_change=True)

    for name in ("_update", "__setitem__", "__setattr__", "setdefaults", "update_locked", "merge_locked"):
        if hasattr(kind, name):
            call_after(kind, name, on_change)
    for name in ("__getitem__", "__getattr__", "get", "items", "as_dict", "_as_dict"):
        if swept.names() or swept.seed() is not None:
            _call_before(kind, name, on_read)


def hook_mlflow(module: ModuleType) -> None:
    def on_params(params: Mapping[str, Any], *_: Any, **__: Any) -> None:
        config.add("mlflow", lambda: params, may_change=False)

    def on_param(key: str, value: Any, *_: Any, **__: Any) -> None:
        on_params({key: value})

    if hasattr(module, "log_params"):
        call_after(module, "log_params", on_params)
        call_after(module, "log_param", on_param)
