"""The base class of Experiments: a user's description of a model, on which every action can run.

Pickles in old run folders import this module through `_core/lifecycle.py`, so its names must stay.
"""

from __future__ import annotations

import dataclasses
import inspect
import typing
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal

from hostler._core.errors import UsageError

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform

    from hostler._core.experiment.engine import Engine
else:

    def dataclass_transform(**_):  # Only type checkers read it, and Python 3.10 lacks it.
        return lambda cls: cls


Mode = Literal["train", "eval", "infer"]


# The engine of the action that this process performs. Kept on the Experiment, it would be pickled with that.
_engine: Engine | None = None


def set_current_engine(engine: Engine | None) -> None:
    global _engine
    _engine = engine


@dataclass_transform(kw_only_default=True, eq_default=False)
@dataclasses.dataclass(kw_only=True, eq=False)
class Experiment:
    """A model, its data and how it learns, on which `hostler do` runs actions such as `train` and `evaluate`.

    Subclass `hostler.keras.Experiment`, `hostler.torch.Experiment` or `hostler.jax.Experiment`. Every subclass is a
    keyword-only dataclass, whose fields are its command-line arguments. Fields named `epochs` and `max_steps`, if it
    has them, are the defaults of `--epochs` and `--max-steps`.

    Args:
        batch_size: Examples in one step, over all workers together.

    Example:
        >>> class Shared(hostler.Experiment):  # What the Experiments for several frameworks have in common.
        ...     lr: float = 0.01
        >>> Shared(lr=0.1, batch_size=8)
        Shared(batch_size=8, lr=0.1)
    """

    batch_size: int = 32
    """Examples in one step, over all workers together."""

    @property
    def step(self) -> Any:
        """The number of training steps so far, over all runs: 0 in the first. In JAX's steps it is a traced array."""
        step = _engine.step if _engine else 0
        if step is None:
            raise AttributeError("a Keras step cannot read the Experiment's step: use optimizer.iterations")
        return step

    @step.setter
    def step(self, value: Any) -> None:
        raise UsageError(f"{type(self).__name__} sets self.step, which Hostler counts: give yours another name")

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        others = [base for base in cls.__mro__ if base is not Experiment]
        if inspect.getattr_static(cls, "step") is vars(Experiment)["step"] and any(
            "step" in (*vars(base), *inspect.get_annotations(base)) for base in others
        ):
            raise UsageError(f"{cls.__name__} has a `step` that Hostler's own would hide: give it another name")
        _annotate_overridden_defaults(cls)
        declared = {name: value for name, value in vars(cls).items() if isinstance(value, dataclasses.Field)}
        dataclasses.dataclass(kw_only=True, eq=False)(cls)
        # `dataclass` consumes these, and a user's own `@dataclass` on top would find no defaults.
        for name, field in declared.items():
            if name not in vars(cls):
                setattr(cls, name, field)

    def load_data(self, mode: Mode) -> Any:
        """Return all the data of a `mode`, which is "train", "eval" or "infer". It must be the same on every worker.

        It may have one of three forms:

        - Arrays with a row for each example: one, or a tuple or dict of them.
        - A dataset of examples, with `__len__` and `__getitem__` but no `__iter__`.
        - An iterable of batches. Then this is called again for each epoch.

        Hostler shuffles and batches the first two, and gives each worker its part of every batch. It stacks a
        dataset's examples, unless the Experiment has a method `collate(examples)` that makes a batch of them.
        """
        raise missing_method(self, "load_data(self, mode)")

    def split_batch(self, batch: Any) -> tuple[Any, Any]:
        """Return a batch's inputs and targets. Anything but a tuple or list of several parts is both."""
        if not isinstance(batch, tuple | list):
            return batch, batch
        if len(batch) == 1:
            return batch[0], batch[0]
        return batch[0], batch[1] if len(batch) == 2 else batch[1:]

    def draw_example(self, example: Any) -> Any:
        """Return what `vis-inputs` shows for an `example`, which is one row of a batch.

        That is an image (an array, a PIL image or a Matplotlib figure), text, numbers, or a tuple or dict of those.
        """
        return example

    def draw_prediction(self, example: Any, prediction: Any) -> Any:
        """Return what `vis-predictions` shows for an `example` and the model's `prediction`, as `draw_example` does."""
        return self.draw_example(example), {"prediction": prediction}

    def _create_engine(self) -> Engine:
        raise UsageError(
            f"{type(self).__name__} names no framework: derive it from hostler.keras.Experiment, "
            "hostler.torch.Experiment or hostler.jax.Experiment"
        )


def missing_method(experiment: Experiment, signature: str) -> UsageError:
    return UsageError(f"{type(experiment).__name__} lacks a method that this action needs: add {signature}")


def _annotate_overridden_defaults(cls: type[Experiment]) -> None:
    """Make a subclass's bare `lr = 0.1` the field's new default, which `dataclass` would ignore."""
    annotations = inspect.get_annotations(cls)
    for field in dataclasses.fields(cls):
        if field.name in vars(cls) and field.name not in annotations:
            annotations[field.name] = field.type
            # A postponed annotation may name things that only the base's module knows.
            with suppress(NameError, KeyError):
                annotations[field.name] = typing.get_type_hints(cls)[field.name]
    cls.__annotations__ = annotations
