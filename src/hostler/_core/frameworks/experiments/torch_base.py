"""`hostler.torch.Experiment`: the base class for PyTorch. `TorchEngine` calls its methods in a worker."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast

import torch

from hostler._core.errors import UsageError
from hostler._core.experiment import experiment
from hostler._core.experiment.engine import Engine
from hostler._core.frameworks.experiments.torch_engine import TorchEngine
from hostler._core.frameworks.experiments.torch_optimizers import Updater


class Experiment(experiment.Experiment):
    """An Experiment for PyTorch. Define `load_data`, `build_model`, `build_optimizer` and `compute_loss`.

    Its fields are its command-line arguments. Batches arrive as tensors on the model's device, with NumPy's float64
    made float32.

    Args:
        batch_size: Examples in one step, over all workers together.

    Example:
        >>> class Line(hostler.torch.Experiment):
        ...     def load_data(self, mode):
        ...         x = torch.linspace(-1, 1, 64)[:, None]
        ...         return x, 3 * x
        ...     def build_model(self):
        ...         return torch.nn.Linear(1, 1)
        ...     def build_optimizer(self, model):
        ...         return torch.optim.SGD(model.parameters(), lr=0.1)
        ...     def compute_loss(self, outputs, targets):
        ...         return torch.nn.functional.mse_loss(outputs, targets)
        >>> hostler.run(Line, action="train", max_steps=5).result["step"]
        5
    """

    # The engine sets this where the usual update will not do. The prefix keeps it clear of a subclass's names.
    _hostler_updater = cast("Updater | None", None)

    def build_model(self) -> torch.nn.Module:
        """Return a new model. Hostler seeds the generators first, and moves the model to the worker's device."""
        raise experiment.missing_method(self, "build_model(self)")

    def build_optimizer(self, model: torch.nn.Module) -> Any:
        """Return the `model`'s optimizer, or a tuple such as `(optimizer, scheduler)`. Checkpoints hold them all."""
        raise experiment.missing_method(self, "build_optimizer(self, model)")

    def forward(self, model: torch.nn.Module, inputs: Any) -> Any:
        """Return the `model`'s outputs for a batch's `inputs`. Override it for a model that takes several arguments."""
        return model(inputs)

    def compute_loss(self, outputs: Any, targets: Any) -> torch.Tensor:
        """Return the mean loss of a batch, from the model's `outputs` and the `targets`, as a tensor of one number."""
        raise experiment.missing_method(self, "compute_loss(self, outputs, targets)")

    def compute_metrics(self, outputs: Any, targets: Any) -> Mapping[str, Any]:
        """Return other metrics of the `outputs` and `targets` by name, each a mean over the batch."""
        return {}

    def train_step(self, model: torch.nn.Module, optimizer: Any, batch: Any) -> Mapping[str, Any]:
        """Update the `model` from one `batch`, and return its metrics, `loss` among them.

        `optimizer` is what `build_optimizer` returned.
        """
        if self._hostler_updater is not None:
            return self._hostler_updater.train_step(lambda: self._measure(model, batch))
        metrics = self._measure(model, batch)
        parts = optimizer if isinstance(optimizer, tuple | list) else (optimizer,)
        for part in parts:
            if isinstance(part, torch.optim.Optimizer):
                part.zero_grad()
        metrics["loss"].backward()
        for part in parts:
            part.step()
        return metrics

    def eval_step(self, model: torch.nn.Module, batch: Any) -> Mapping[str, Any]:
        """Return the metrics of one `batch`. The `model` is in `eval` mode, and gradients are off."""
        return self._measure(model, batch)

    def _measure(self, model: torch.nn.Module, batch: Any) -> dict[str, Any]:
        inputs, targets = self.split_batch(batch)
        outputs = self.forward(model, inputs)
        loss = self.compute_loss(outputs, targets)
        if getattr(loss, "ndim", None) != 0:
            raise UsageError("compute_loss must return a tensor of one number: the mean over the batch")
        return {"loss": loss, **self.compute_metrics(outputs, targets)}

    def _create_engine(self) -> Engine:
        def is_own(name: str) -> bool:
            return getattr(getattr(self, name), "__func__", None) is not getattr(Experiment, name)

        return TorchEngine(self, has_own_step=is_own("train_step"), has_own_forward=is_own("forward"))
