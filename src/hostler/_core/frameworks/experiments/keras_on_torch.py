"""The engine of `hostler.keras.Experiment` on the PyTorch back end."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import keras
import torch

from hostler._core.errors import UsageError
from hostler._core.experiment.nests import map_leaves
from hostler._core.frameworks.experiments.keras_engine import KerasEngine
from hostler._core.frameworks.experiments.torch_runtime import GradientSharing, OnTorch


class KerasOnTorch(KerasEngine, OnTorch):
    """Runs the model's train and test functions. With several workers, Keras wraps the model in DDP."""

    def __init__(self, experiment: Any) -> None:
        super().__init__()
        self.experiment = experiment

    def prepare_steps(self) -> None:
        self.model.make_train_function()
        self.model.make_test_function()
        if self.replicas > 1 and getattr(self.model, "ddp_model", None) is None:
            raise UsageError("this Keras cannot share a model among PyTorch workers: pip install -U keras")
        # A model's own step calls the model, and not Keras's DDP wrapper of it.
        if self.replicas > 1 and type(self.model).train_step is not keras.Model.train_step:
            GradientSharing(self.model.ddp_model).install()

    def export(self, batch: Any, folder: Path) -> Path:
        self.stop_training()
        specs = self.input_specs(batch)
        sizes = map_leaves(lambda _: {0: torch.export.Dim.DYNAMIC}, specs)
        self.model.export(folder / "model.pt2", "torch", False, [specs], dynamic_shapes=(sizes,))
        return folder / "model.pt2"

    def stop_training(self) -> None:
        self.model.eval()

    def run(self, batches: Iterable[Any], *, training: bool) -> tuple[int, Mapping[str, Any], list[Any]]:
        model, steps, logs = self.model, 0, {}
        if not training:
            self.copy_from_chief(weight.value for weight in model.non_trainable_weights)
        model.train(training)
        model.reset_metrics()
        step = model.train_function if training else model.test_function
        for batch in batches:
            logs = step([self.place(batch)])
            steps += 1
        own = {str(index): variable.numpy() for index, variable in enumerate(model.metrics_variables)}
        return steps, logs, list(self.sum_over_workers(own).values())
