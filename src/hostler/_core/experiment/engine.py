"""The interface between the actions and a framework. `frameworks/experiments` implements it for each framework."""

from __future__ import annotations

import base64
import random
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from hostler._core.errors import UsageError
from hostler._core.experiment.checkpoints import Score
from hostler._core.worker.api import context

# The key under which `MetricSums` counts examples by default; no metric can have this name.
EXAMPLES = ""


@dataclass(frozen=True)
class MetricSums:
    """Sums over some steps and all workers. `Engine.metrics` turns them into metrics. Unlike means, they add up."""

    steps: int = 0
    sums: Mapping[str, Any] = field(default_factory=dict)

    def __add__(self, other: MetricSums) -> MetricSums:
        sums = {key: self.sums.get(key, 0) + other.sums.get(key, 0) for key in {**self.sums, **other.sums}}
        return MetricSums(self.steps + other.steps, sums)

    def __truediv__(self, copies: int) -> MetricSums:
        return MetricSums(self.steps, {key: value / copies for key, value in self.sums.items()})


@dataclass(frozen=True)
class Variable:
    """One weight or buffer of a model, described alike for all frameworks."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    # A `statistic` is not trained, yet training should move it. A `constant` may stay as it is.
    kind: Literal["trainable", "statistic", "constant"]
    read: Callable[[], NDArray[Any]]  # A copy of the value, good until the next training step.


@dataclass(frozen=True)
class StepOptions:
    """The options that change what a step computes."""

    accumulate_steps: int = 1
    mixed_precision: Literal["bfloat16", "float16"] | None = None
    clip_grad_norm: float | None = None


class Engine(ABC):
    """Holds one Experiment's model, optimizer and compiled steps.

    The actions call it on a worker's main thread. Many methods run collectives, so all workers must make the same
    calls in the same order.
    """

    model: Any
    replicas: int  # Devices that share a batch, over all workers.
    options = StepOptions()  # Set before `build`.
    # Training steps so far, over all runs. `train` counts them, for `Experiment.step`. None while it cannot be known.
    step: Any = 0
    can_change_accumulation = True  # Whether a training can go on with another `--accumulate-steps`.
    needs_evaluations = False  # Whether training depends on `report_evaluation`. A step may set this.

    @abstractmethod
    def build(self, seed: int, sample: Callable[[], Any], *, training: bool) -> None:
        """Make the model, and for training its optimizer. `sample` reads a batch, for shapes."""

    @abstractmethod
    def convert_batch(self, batch: Any) -> Any:
        """Convert a batch's tensors from other frameworks. NumPy arrays need no conversion."""

    @abstractmethod
    def train(self, batches: Iterable[Any]) -> MetricSums:
        """Take one step on each batch, which is this worker's shard. This is the hot loop."""

    @abstractmethod
    def evaluate(self, batches: Iterable[Any]) -> MetricSums: ...

    @abstractmethod
    def predict(self, batch: Any) -> Any:
        """Return the model's outputs, in NumPy."""

    @abstractmethod
    def variables(self) -> list[Variable]: ...

    @abstractmethod
    def save(self, folder: Path | None) -> None:
        """Write the framework's own files. Only the chief is given a folder."""

    @abstractmethod
    def load(self, folder: Path, *, resume: bool) -> None:
        """Read the weights, and to resume, the optimizer as well."""

    @abstractmethod
    def gather(self, value: Any) -> list[Any]:
        """Return every worker's value, in the order of ranks. The values must be JSON. This is also a barrier."""

    @abstractmethod
    def tracing(self, path: Path) -> AbstractContextManager[None]:
        """Run the framework's profiler, and leave its trace at `path`, in Chrome's JSON format."""

    @abstractmethod
    def operation(self, event: Mapping[str, Any]) -> str | None:
        """Return the name of the operation that a trace event records, or None for any other event."""

    def begin_save(self, folder: Path) -> Callable[[], None]:
        """On the chief, in place of `save`: copy the state, and return a function that writes it on any thread."""
        self.save(folder)
        return lambda: None

    def export(self, batch: Any, folder: Path) -> Path:
        """Write the model into a folder, for inputs like this batch's but of any number. Return what to load."""
        raise UsageError("this kind of Experiment has no format to export to: write an action of your own")

    def hyperparameters(self) -> dict[str, Any]:
        """Return, as JSON and by paths such as `0/lr`, the optimizer's settings that `load` overwrites to resume."""
        return {}

    def restore_hyperparameters(self, names: Collection[str]) -> None:  # noqa: B027
        """After `load`, give these hyperparameters the values that they had after `build`."""

    def report_evaluation(self, metrics: Mapping[str, float], score: Score) -> None:  # noqa: B027
        """Tell the optimizer's schedulers the result of a periodic evaluation."""

    def stop_training(self) -> None:  # noqa: B027
        """Put the model in evaluation mode, if the framework has modes. `train` undoes this."""

    def metrics(self, metric_sums: MetricSums) -> dict[str, float]:
        return {name: float(total / metric_sums.sums[EXAMPLES]) for name, total in metric_sums.sums.items() if name}

    def sum_over_workers(self, sums: Mapping[str, Any]) -> dict[str, Any]:
        parts = self.gather({key: np.asarray(value).tolist() for key, value in sums.items()})
        return {key: np.sum([part[key] for part in parts], axis=0) for key in sums}

    def seed(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed)
        self.seed_frameworks(seed)

    def seed_frameworks(self, seed: int) -> None:
        """Seed every loaded framework, because the data may come from one and the model from another."""
        if torch := sys.modules.get("torch"):
            torch.manual_seed(seed)
        if tensorflow := sys.modules.get("tensorflow"):
            tensorflow.random.set_seed(seed)

    def seed_loader(self, seed: int) -> None:
        """Prepare a forked loader worker for one batch. It must leave the frameworks' threads and devices alone."""
        random.seed(seed)
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # A fork has none of the parent's threads, and would wait for them.
            torch.default_generator.manual_seed(seed)

    def generators(self) -> dict[str, Any]:
        numpy = [part.tolist() if isinstance(part, np.ndarray) else part for part in np.random.get_state()]
        return {"python": random.getstate(), "numpy": numpy, "frameworks": torch_generator_states()}

    def set_generators(self, state: Mapping[str, Any]) -> None:
        version, internal, gauss = state["python"]
        random.setstate((version, tuple(internal), gauss))
        np.random.set_state(tuple(state["numpy"]))
        set_torch_generator_states(state["frameworks"])

    @contextmanager
    def keeping_generators(self) -> Iterator[None]:
        """Restore all generators after the block, so that what it draws does not affect training."""
        state = self.generators()
        try:
            yield
        finally:
            self.set_generators(state)


def derive_seed(*keys: int) -> int:
    """Return a seed that every framework takes, and that is unrelated to those of other keys."""
    # The count is there because trailing zeros alone would not change the result.
    return int(np.random.SeedSequence([len(keys), *map(abs, keys)]).generate_state(1)[0]) >> 1


def torch_generator_states() -> dict[str, str]:
    """Return the states of PyTorch's global generators. JAX has none, and TensorFlow's cannot be read."""
    if not (torch := sys.modules.get("torch")):
        return {}
    from hostler._core.worker.state import torch_generators

    states = {"torch": torch.get_rng_state(), **torch_generators.device_states()}
    return {name: base64.b64encode(each.numpy().tobytes()).decode() for name, each in states.items()}


def set_torch_generator_states(encoded: Mapping[str, str]) -> None:
    if "torch" in encoded and (torch := sys.modules.get("torch")):
        from hostler._core.worker.state import torch_generators

        states = {
            name: torch.frombuffer(bytearray(base64.b64decode(each)), dtype=torch.uint8)
            for name, each in encoded.items()
        }
        torch_generators.restore(states)


def checked_strategy(kind: type, names: str) -> Any:
    """Return the run's strategy, which must be a `kind`, or None for a single worker without one.

    `names` are the strategies that an error suggests.
    """
    here = context()
    if here.strategy is None and here.world_size > 1:
        raise UsageError(f"{here.world_size} workers need a strategy to share this model: add -s {names}")
    if here.strategy is not None and not isinstance(here.strategy, kind):
        raise UsageError(f"this Experiment cannot run under a {type(here.strategy).__name__}: use -s {names}")
    return here.strategy


def checked_metrics(metrics: Any, method: str) -> Mapping[str, Any]:
    if not isinstance(metrics, Mapping) or "loss" not in metrics:
        raise UsageError(f'{method} must return a dict of metrics with a "loss" in it')
    for name, value in metrics.items():
        if shape := tuple(getattr(value, "shape", ())):
            raise UsageError(f'the metric "{name}" has shape {shape}: return its mean over the batch')
    return metrics


def checkpoint_mismatch(folder: Path, reason: object) -> UsageError:
    """Return the error for a checkpoint that does not fit the model."""
    summary = " ".join(str(reason).split())[:400]
    return UsageError(
        f"{folder} does not fit this model ({summary}): "
        "give the arguments it was trained with, or choose another --name"
    )
