"""`hostler.jax.Experiment`: the base class for JAX and Optax. `JaxEngine` calls its methods in a worker."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import optax

from hostler._core.errors import UsageError
from hostler._core.experiment import experiment
from hostler._core.experiment.engine import Engine
from hostler._core.frameworks.experiments.jax_engine import JaxEngine


class Experiment(experiment.Experiment):
    """An Experiment for JAX. Define `load_data`, `build_model`, `forward`, `build_optimizer` and `compute_loss`.

    Its fields are its command-line arguments. The steps are compiled, and are written for a full batch however many
    devices share it.

    Args:
        batch_size: Examples in one step, over all workers together.

    Example:
        >>> class Line(hostler.jax.Experiment):
        ...     def load_data(self, mode):
        ...         x = np.linspace(-1, 1, 64, dtype="float32")
        ...         return x, 3 * x
        ...     def build_model(self, key):
        ...         return {"params": {"slope": jax.random.normal(key)}}
        ...     def forward(self, variables, inputs, training, key):
        ...         return variables["params"]["slope"] * inputs
        ...     def build_optimizer(self):
        ...         return optax.sgd(0.1)
        ...     def compute_loss(self, outputs, targets):
        ...         return ((outputs - targets) ** 2).mean()
        >>> hostler.run(Line, action="train", max_steps=5).result["step"]
        5
    """

    def build_model(self, key: jax.Array) -> Mapping[str, Any]:
        """Return new variables, drawn with the random `key`, as Flax's `init` does: `{"params": ...}`.

        The params are trained. Other entries, such as `batch_stats`, are state that `forward` updates; `constants` is
        neither.
        """
        raise experiment.missing_method(self, "build_model(self, key)")

    def forward(self, variables: Any, inputs: Any, training: bool, key: jax.Array) -> Any:
        """Return the outputs of the model with these `variables` for a batch's `inputs`. `key` is for dropout.

        When `training`, a model with state returns `(outputs, {"batch_stats": new})`.
        """
        raise experiment.missing_method(self, "forward(self, variables, inputs, training, key)")

    def build_optimizer(self) -> optax.GradientTransformation:
        """Return the Optax optimizer. Hostler makes its state, and keeps that in checkpoints."""
        raise experiment.missing_method(self, "build_optimizer(self)")

    def compute_loss(self, outputs: Any, targets: Any) -> jax.Array:
        """Return the mean loss of a batch, from the model's `outputs` and the `targets`, as an array of one number."""
        raise experiment.missing_method(self, "compute_loss(self, outputs, targets)")

    def compute_metrics(self, outputs: Any, targets: Any) -> Mapping[str, Any]:
        """Return other metrics of the `outputs` and `targets` by name, each a mean over the batch."""
        return {}

    def train_step(
        self, variables: Any, optimizer: Any, optimizer_state: Any, batch: Any, key: jax.Array
    ) -> tuple[Any, Any, Mapping[str, Any]]:
        """Learn from one `batch`, and return the new `variables`, the new `optimizer_state`, and metrics with `loss`.

        `optimizer` is what `build_optimizer` returned, and `key` is this step's random key.
        """
        inputs, targets = self.split_batch(batch)

        def objective(params: Any) -> tuple[jax.Array, Any]:
            outputs = self.forward({**variables, "params": params}, inputs, True, key)
            state: Mapping[str, Any] = {}
            if names := variables.keys() - {"params", "constants"}:
                if not (isinstance(outputs, tuple) and len(outputs) == 2 and isinstance(outputs[1], Mapping)):
                    raise UsageError(f'in training, forward must return (outputs, {{"{min(names)}": new}})')
                outputs, state = outputs
            metrics = self._measure(outputs, targets)
            return metrics["loss"], (state, metrics)

        gradients, (state, metrics) = jax.grad(objective, has_aux=True)(variables["params"])
        extra = {"value": metrics["loss"]} if _reduces_on_plateau(optimizer_state) else {}
        updates, optimizer_state = optimizer.update(gradients, optimizer_state, variables["params"], **extra)
        params = optax.apply_updates(variables["params"], updates)
        return {**variables, **state, "params": params}, optimizer_state, metrics

    def eval_step(self, variables: Any, batch: Any, key: jax.Array) -> Mapping[str, Any]:
        """Return the metrics of the model with these `variables` for one `batch`. `key` is a random key."""
        inputs, targets = self.split_batch(batch)
        return self._measure(self.forward(variables, inputs, False, key), targets)

    def _measure(self, outputs: Any, targets: Any) -> dict[str, Any]:
        loss = self.compute_loss(outputs, targets)
        if getattr(loss, "ndim", None) != 0:
            raise UsageError("compute_loss must return an array of one number: the mean over the batch")
        return {"loss": loss, **self.compute_metrics(outputs, targets)}

    def _create_engine(self) -> Engine:
        return JaxEngine(self)


def _reduces_on_plateau(optimizer_state: Any) -> bool:
    """Return whether the optimizer has an `optax.contrib.reduce_on_plateau`, which must be given the loss."""

    def is_plateau(node: Any) -> bool:
        return type(node).__name__ == "ReduceLROnPlateauState"

    return any(map(is_plateau, jax.tree.leaves(optimizer_state, is_leaf=is_plateau)))
