"""The actions by name, built-in and user-defined.

The command line and workers both use it. It is light to import, because a built-in action's module is loaded only to
run it. Pickles in old run folders import this module through `_core/lifecycle.py`, so its names must stay.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, overload

from hostler._core.errors import UsageError, did_you_mean

F = TypeVar("F", bound=Callable[..., Any])

# What a user's action may ask for, by naming it as a parameter.
OFFERED = ("experiment", "model", "model_dir", "settings")


@dataclass(frozen=True)
class Action:
    """One action of `hostler do`."""

    name: str
    help: str
    function: str | Callable[..., Any]  # Ours are `module:name`, within this package.
    aliases: tuple[str, ...] = ()
    trains: bool = False  # Only one such action runs in a model folder at a time.
    workers: Literal["none", "one", "any"] = "any"  # With `one`, there is nothing to shard.
    loads: bool = False  # It uses the weights of `--checkpoint`.


_BUILT_IN = (
    Action("train", "train, resuming from the latest checkpoint", "training:train", trains=True),
    Action("evaluate", "evaluate the latest checkpoint, or a named one", "evaluation:evaluate", ("eval",), loads=True),
    Action(
        "train-and-evaluate",
        "train; evaluate after --delay, then every --period, and at the end",
        "training:train_and_evaluate",
        ("train-and-eval",),
        trains=True,
    ),
    Action(
        "custom-train-and-evaluate",
        "train; evaluate every --eval-every-steps, --eval-every-secs or epoch",
        "training:custom_train_and_evaluate",
        ("custom-train-and-eval",),
        trains=True,
    ),
    Action(
        "periodic-evaluate",
        "beside a running train, evaluate each new checkpoint",
        "evaluation:periodic_evaluate",
        ("periodic-eval",),
        loads=True,
    ),
    Action("predict", "write the model's outputs for all examples", "serving:predict", loads=True),
    Action("export", "write the model in its framework's serving format", "serving:export", loads=True),
    Action("vis-inputs", "draw a batch of examples", "pictures:vis_inputs", workers="one"),
    Action(
        "vis-predictions", "draw a batch with its predictions", "pictures:vis_predictions", workers="one", loads=True
    ),
    Action("profile", "trace training steps, and say where their time goes", "profiling:profile"),
    Action("profile-inputs", "time the input pipeline alone", "profiling:profile_inputs", workers="one"),
    Action("test", "check that every variable learns and the loss is finite", "checks:test", workers="one"),
    Action("count-trainable-variables", "count the parameters", "checks:count_trainable", workers="one"),
    Action("list-trainable-variables", "list names, shapes and types", "checks:list_trainable", workers="one"),
    Action("clean", "delete the model folder, after asking", "model_folder:clean", workers="none"),
)
_by_name = {name: known for known in _BUILT_IN for name in (known.name, *known.aliases)}


def all_actions() -> list[Action]:
    """Return ours, then those of the user's modules that have been imported."""
    return [known for name, known in _by_name.items() if name == known.name]


def built_in_action(name: str) -> Action | None:
    """Return the built-in action of this name, or None. The launcher knows no others: it imports no user code."""
    return next((known for known in _BUILT_IN if spelling(name) in (known.name, *known.aliases)), None)


def find_action(name: str) -> Action:
    try:
        return _by_name[spelling(name)]
    except KeyError:
        hint = did_you_mean(spelling(name), _by_name) or "; `hostler do --help` lists them"
        raise UsageError(f'there is no action "{name}"{hint}') from None


@overload
def action(function: F, /) -> F: ...
@overload
def action(name: str | None = None, /, *, trains: bool = False) -> Callable[[F], F]: ...
def action(target: Any = None, /, *, trains: bool = False) -> Any:
    """Make a function an action of `hostler do`. Use it as `@hostler.action`, or call it with a name or `trains`.

    The function gets whichever of these it has as parameters: `experiment`; `model`, with the weights of the latest
    checkpoint or of `--checkpoint`; `model_dir`; and `settings`, the options. Its docstring's first line is its help.

    Args:
        target: The function, or a name to use in place of the function's own.
        trains: Never run it beside another action that trains. Its `model` is then as `build_model` left it, and not
            in evaluation mode.

    Returns:
        The function, unchanged; or if no function was given, a decorator.

    Example:
        >>> @hostler.action  # hostler do count-weights train.py:Digits
        ... def count_weights(model):
        ...     return sum(weights.numel() for weights in model.parameters())
    """

    def register(function: F) -> F:
        name = spelling(target if isinstance(target, str) else function.__name__)
        if not re.fullmatch(r"\w[\w-]*", name):
            raise UsageError(f'"{name}" cannot name an action: use letters, digits and dashes')
        if name in _by_name and not _is_reloaded(_by_name[name].function, function):
            raise UsageError(f'the action name "{name}" is taken: give another, as @hostler.action("NAME")')
        parameters = inspect.signature(function).parameters
        for parameter in parameters.values():
            is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if parameter.name not in OFFERED and parameter.default is parameter.empty and not is_variadic:
                raise UsageError(f'action "{name}" asks for "{parameter.name}": it can have {", ".join(OFFERED)}')
        summary = (inspect.getdoc(function) or "").partition("\n")[0]
        _by_name[name] = Action(name, summary, function, trains=trains, loads="model" in parameters)
        return function

    return register(target) if callable(target) else register


def spelling(name: str) -> str:
    """Return an action's name in its usual spelling, with dashes."""
    return name.replace("_", "-")


def _is_reloaded(old: object, new: object) -> bool:
    """Return whether both are one function from two imports of a script: as `__main__`, and by its name."""
    old_code, new_code = getattr(old, "__code__", None), getattr(new, "__code__", None)
    if old_code is None or new_code is None:
        return False
    return bool(old_code.co_filename == new_code.co_filename and old_code.co_firstlineno == new_code.co_firstlineno)
