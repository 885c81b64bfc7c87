"""The part of the engine of `hostler.keras.Experiment` that is the same on every Keras back end."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import keras
import numpy as np

from hostler._core.errors import UsageError
from hostler._core.experiment.engine import Engine, MetricSums, StepOptions, Variable
from hostler._core.experiment.nests import map_leaves, to_numpy
from hostler._core.frameworks.experiments.keras_files import load_model, save_model
from hostler._core.frameworks.patches import keras as patches

_STEPS = "/steps"  # Weighs the numbers that a custom step returns without a Metric behind them.


class KerasEngine(Engine):
    """Runs a Keras Experiment for the actions, on a worker's main thread, with the model's own steps.

    Its `MetricSums` hold the variables of Keras's metrics, so metrics that are no means, such as AUC, are exact too.
    A subclass for each back end compiles and runs the steps.
    """

    experiment: Any
    can_change_accumulation = False  # The optimizer derives its count of updates from the number.

    @abstractmethod
    def prepare_steps(self) -> None: ...

    @abstractmethod
    def run(self, batches: Iterable[Any], *, training: bool) -> tuple[int, Mapping[str, Any], list[Any]]:
        """Return the count of steps, the last one's logs, and the metrics' variables over all workers."""

    def build(self, seed: int, sample: Callable[[], Any], *, training: bool) -> None:
        # A layer takes the global policy as it is made, and `compile` then adds the loss scaling that float16 needs.
        usual, name = keras.config.dtype_policy(), self.options.mixed_precision
        if name:
            keras.config.set_dtype_policy(f"mixed_{name}")
        try:
            self._build(sample, training=training)
        finally:
            if name:
                keras.config.set_dtype_policy(usual)

    def _build(self, sample: Callable[[], Any], *, training: bool) -> None:
        self.model = model = self.experiment.build_model()
        if not isinstance(model, keras.Model):
            raise UsageError(f"build_model must return a keras.Model, not {type(model).__name__}")
        if training and not model.compiled:
            raise _not_compiled()
        batch = sample()
        if not model.built:
            model(map_leaves(keras.ops.convert_to_tensor, keras.utils.unpack_x_y_sample_weight(batch)[0]))
        self._is_prepared = False
        if training:
            for optimizer in self._optimizers().values():
                self.apply_options(optimizer, self.options)
            self._prepare(batch)
            self._first_hyperparameters = self.hyperparameters()
        self._sample = batch

    def apply_options(self, optimizer: Any, options: StepOptions) -> None:
        optimizer = getattr(optimizer, "inner_optimizer", optimizer)  # Within the one that scales the loss.
        if options.clip_grad_norm:
            optimizer.clipnorm, optimizer.clipvalue, optimizer.global_clipnorm = None, None, options.clip_grad_norm
        if options.accumulate_steps > 1:
            if optimizer.built:
                raise UsageError("--accumulate-steps cannot change a built optimizer: compile the model with a new one")
            optimizer.gradient_accumulation_steps = options.accumulate_steps

    def _prepare(self, batch: Any) -> None:
        if not self.model.compiled:
            raise _not_compiled()
        if not self._is_prepared:
            self.build_metrics(batch)
            self.prepare_steps()
            self._is_prepared = True

    def build_metrics(self, batch: Any) -> None:
        patches.build_metrics(self.model, batch)

    def train(self, batches: Iterable[Any]) -> MetricSums:
        return self._run_and_sum(batches, training=True)

    def evaluate(self, batches: Iterable[Any]) -> MetricSums:
        self._prepare(self._sample)
        return self._run_and_sum(batches, training=False)

    def _run_and_sum(self, batches: Iterable[Any], *, training: bool) -> MetricSums:
        before, self.step = self.step, None  # A compiled step would keep the first number that it read.
        metric_sums = self._metric_sums(*self.run(batches, training=training))
        self.step = before + metric_sums.steps if training else before
        return metric_sums

    def _metric_sums(self, steps: int, logs: Mapping[str, Any], totals: list[Any]) -> MetricSums:
        if not steps:
            return MetricSums()
        if "loss" not in logs:
            raise UsageError('the model\'s train_step and test_step must return metrics with a "loss" in them')
        sums = {f"/{index}": np.asarray(total, np.float64) for index, total in enumerate(totals)}
        last = {name: steps * to_numpy(value) for name, value in logs.items() if not tuple(getattr(value, "shape", ()))}
        return MetricSums(steps, {**sums, **last, _STEPS: steps})

    def metrics(self, metric_sums: MetricSums) -> dict[str, float]:
        sums = metric_sums.sums
        found = {name: float(total / sums[_STEPS]) for name, total in sums.items() if name[0] != "/"}
        totals = {id(one): sums[f"/{index}"] for index, one in enumerate(self.model.metrics_variables)}
        for metric in self.model.metrics:
            parts = getattr(metric, "metrics", None) or [metric]
            if all(type(part).result is keras.metrics.Mean.result and part.name in found for part in parts):
                # Plain means are taken here: Keras's eager operations cost more than a small model's step.
                means = [(part.name, totals[id(part.total)], totals[id(part.count)]) for part in parts]
                found.update({name: float(total / count) for name, total, count in means if count})
            # A metric that no step has updated must not hide what the step itself returned.
            elif any(totals[id(variable)].any() for variable in metric.variables):
                result = metric.stateless_result([totals[id(one)].astype(one.dtype) for one in metric.variables])
                named = result if isinstance(result, dict) else {metric.name: result}
                found.update({name: float(to_numpy(value).mean()) for name, value in named.items()})
        return {"loss": found.pop("loss"), **found}

    def predict(self, batch: Any) -> Any:
        inputs = map_leaves(keras.ops.convert_to_tensor, keras.utils.unpack_x_y_sample_weight(batch)[0])
        return map_leaves(to_numpy, self.model(inputs))

    def export(self, batch: Any, folder: Path) -> Path:
        self.model.export(folder / "saved_model", verbose=False, input_signature=[self.input_specs(batch)])
        return folder / "saved_model"

    def input_specs(self, batch: Any) -> Any:
        """Describe a batch's inputs as the model takes them, for any number of examples."""

        def describe(leaf: Any) -> keras.InputSpec:
            dtype = "float32" if leaf.dtype == np.float64 else keras.backend.standardize_dtype(leaf.dtype)
            return keras.InputSpec(shape=(None, *leaf.shape[1:]), dtype=dtype)

        return map_leaves(describe, keras.utils.unpack_x_y_sample_weight(batch)[0])

    def variables(self) -> list[Variable]:
        trainable = set(map(id, self.model.trainable_weights))
        names: set[str] = set()

        def describe(weight: Any) -> Variable:
            kind: Literal["trainable", "statistic", "constant"] = "constant"
            if id(weight) in trainable:
                kind = "trainable"
            elif weight.name.startswith("moving_"):
                kind = "statistic"
            name = weight.path.removeprefix(f"{self.model.name}/")
            if name in names:  # Keras does not keep paths unique.
                name += f"#{len(names)}"
            names.add(name)
            return Variable(name, tuple(weight.shape), weight.dtype, kind, lambda: np.array(weight.numpy()))

        return [describe(weight) for weight in self.model.weights]

    def save(self, folder: Path | None) -> None:
        save_model(self.model, folder)

    def load(self, folder: Path, *, resume: bool) -> None:
        load_model(self.model, folder, resume=resume)

    def hyperparameters(self) -> dict[str, Any]:
        """Return the learning rates that are variables. Keras loads no other setting, and no schedule."""
        rates = {name: optimizer.learning_rate for name, optimizer in self._optimizers().items()}
        return {
            f"{name}/learning_rate": float(rate.numpy())
            for name, rate in rates.items()
            if isinstance(rate, keras.Variable)
        }

    def restore_hyperparameters(self, names: Collection[str]) -> None:
        for name in names:
            self._optimizers()[name.partition("/")[0]].learning_rate = self._first_hyperparameters[name]

    def _optimizers(self) -> dict[str, Any]:
        """Return the model's optimizers by their attribute. One with its own `train_step` may have several."""
        return {name: one for name, one in vars(self.model).items() if isinstance(one, keras.optimizers.Optimizer)}


def _not_compiled() -> UsageError:
    return UsageError("build_model must return a compiled model: call model.compile(optimizer, loss)")
