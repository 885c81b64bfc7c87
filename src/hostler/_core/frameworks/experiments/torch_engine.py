"""The engine of `hostler.torch.Experiment`."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
import torch
from numpy.typing import NDArray

from hostler._core.errors import UsageError
from hostler._core.experiment.checkpoints import Score
from hostler._core.experiment.engine import EXAMPLES, MetricSums, Variable, checked_metrics, checkpoint_mismatch
from hostler._core.experiment.nests import count_rows, map_leaves, to_numpy
from hostler._core.frameworks.experiments.torch_optimizers import Optimizers, Updater, clip_before_each_update
from hostler._core.frameworks.experiments.torch_runtime import GradientSharing, OnTorch, Replicated, mean_gradients
from hostler._core.frameworks.patches import torch as patches
from hostler._core.worker.api import context

_MODEL, _OPTIMIZER, _STEP_STATE = "model.pt", "optimizer.pt", "step.pt"
_EXPORTED = "model.pt2"


class TorchEngine(OnTorch):
    """Runs a PyTorch Experiment for the actions, on a worker's main thread. Several workers train with DDP."""

    def __init__(self, experiment: Any, *, has_own_step: bool, has_own_forward: bool) -> None:
        super().__init__()
        self._experiment, self._has_own_step, self._has_own_forward = experiment, has_own_step, has_own_forward
        self._updater: Updater | None = None
        self._copier = StateCopier()

    def build(self, seed: int, sample: Callable[[], Any], *, training: bool) -> None:
        model = self._experiment.build_model()
        if not isinstance(model, torch.nn.Module):
            raise UsageError(f"build_model must return a torch.nn.Module, not {type(model).__name__}")
        self._callable = self._trained_module = model.to(self.device)
        self.model = patches.uncompiled(model)
        # Layers that the user put in `eval` mode are meant to stay so.
        self._frozen = [module for module in model.modules() if model.training and not module.training]
        if any(map(torch.nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
            self.predict(sample())
        if training:
            self._optimizers = Optimizers(self._experiment.build_optimizer(model))
            if self.replicas > 1:
                self._replicate(model)
            self._prepare_updates()
        self._is_training = False

    def _prepare_updates(self) -> None:
        options, optimizers = self.options, self._optimizers
        for optimizer in optimizers.optimizers:
            if options.clip_grad_norm:
                clip_before_each_update(optimizer, options.clip_grad_norm)
        if optimizers.plateaus or options.accumulate_steps > 1 or options.mixed_precision:
            no_sync = self._trained_module.no_sync if self.replicas > 1 else nullcontext
            self._updater = self._experiment._hostler_updater = Updater(optimizers, options, self.device, no_sync)
        self.needs_evaluations = bool(optimizers.plateaus) and not self._has_own_step

    def _replicate(self, model: torch.nn.Module) -> None:
        self._trained_module = replicated = Replicated(model, process_group=self.group)
        # Such a step trains the model part by part, and DDP expects all gradients from each `backward()`.
        replicated.is_bypassed = self._has_own_step and len(self._optimizers.optimizers) > 1
        if self._has_own_step or self._has_own_forward:
            GradientSharing(replicated).install()

    def train(self, batches: Iterable[Any]) -> MetricSums:
        if not self._is_training:
            self._trained_module.train()
            for module in self._frozen:
                module.training = False
            self._is_training = True
        step = partial(self._in_precision(self._experiment.train_step), self._trained_module, self._optimizers.built)
        metric_sums = self._run(step, batches, "train_step")
        if self._updater and self._updater.has_run:
            self.needs_evaluations = bool(self._optimizers.plateaus)
        elif self._updater and metric_sums.steps:
            self._refuse_options_of_default_step()
        return metric_sums

    def _refuse_options_of_default_step(self) -> None:
        problem = "needs Hostler's train_step, and this Experiment's never calls super().train_step"
        if self.options.accumulate_steps > 1:
            raise UsageError(f"--accumulate-steps {problem}: leave it out, and accumulate by self.step")
        if self.options.mixed_precision == "float16":
            raise UsageError(f"--mixed-precision float16 {problem}: use bfloat16, which needs no loss scaling")

    def _in_precision(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function that runs under autocast, if that is asked for. Loading data stays outside it."""
        if not (name := self.options.mixed_precision):
            return function
        # Cached copies of the weights would be out of date after an update within the function.
        autocast = torch.autocast(self.device.type, getattr(torch, name), cache_enabled=False)
        return cast("Callable[..., Any]", autocast(function))

    def evaluate(self, batches: Iterable[Any]) -> MetricSums:
        self.stop_training()
        self.copy_from_chief(self.model.buffers())
        with torch.no_grad():
            step = partial(self._in_precision(self._experiment.eval_step), self._callable)
            return self._run(step, batches, "eval_step")

    def predict(self, batch: Any) -> Any:
        self.stop_training()
        inputs, _ = self._experiment.split_batch(self.place(batch))
        with torch.no_grad():
            return map_leaves(to_numpy, self._in_precision(self._experiment.forward)(self._callable, inputs))

    def export(self, batch: Any, folder: Path) -> Path:
        self.stop_training()
        inputs, _ = self._experiment.split_batch(self.place(batch))
        sizes = map_leaves(lambda leaf: {0: torch.export.Dim.DYNAMIC} if leaf.ndim else None, inputs)
        program = torch.export.export(_Forward(self._experiment, self.model), (inputs,), dynamic_shapes=(sizes,))
        torch.export.save(program, folder / _EXPORTED)
        return folder / _EXPORTED

    def stop_training(self) -> None:
        self._callable.eval()
        self._is_training = False

    def _run(self, step: Callable[[Any], Mapping[str, Any]], batches: Iterable[Any], method: str) -> MetricSums:
        # On a GPU, reading a number would wait for it, so there tensors are kept and read together.
        keep = torch.Tensor.item if self._is_on_cpu else torch.Tensor.detach
        names: list[str] | None = None
        sizes: list[int] = []
        kept: list[Any] = []  # Step after step, in the order of `names`.
        advance = int(method == "train_step")
        for batch in batches:
            metrics = step(self.place(batch))
            self.step += advance
            if type(metrics) is not dict or [*metrics] != names:
                names = names or [*checked_metrics(metrics, method)]
                if metrics.keys() != set(names):
                    raise UsageError(f"{method} must return the same metrics at every step, not {list(metrics)}")
                metrics = {name: metrics[name] for name in names}
            try:
                kept += [*map(keep, metrics.values())]
            except TypeError:  # Some are plain numbers.
                kept += [keep(value) if isinstance(value, torch.Tensor) else value for value in metrics.values()]
            sizes.append(count_rows(batch))
        if not names:
            return MetricSums()
        sums = {name: float(_stack(kept[index :: len(names)]) @ sizes) for index, name in enumerate(names)}
        return MetricSums(len(sizes), self.sum_over_workers({**sums, EXAMPLES: sum(sizes)}))

    def variables(self) -> list[Variable]:
        def describe(name: str, tensor: torch.Tensor) -> Variable:
            kind: Literal["trainable", "statistic", "constant"] = "constant"
            if tensor.requires_grad:
                kind = "trainable"
            elif name.rpartition(".")[2].startswith("running_"):
                kind = "statistic"
            dtype = str(tensor.dtype).removeprefix("torch.")
            return Variable(name, tuple(tensor.shape), dtype, kind, lambda: to_numpy(tensor).copy())

        return [describe(*named) for named in (*self.model.named_parameters(), *self.model.named_buffers())]

    def save(self, folder: Path | None) -> None:
        files = self._files()
        if folder:
            _write(files, folder)

    def begin_save(self, folder: Path) -> Callable[[], None]:
        return partial(_write, self._copier.copy(self._files()), folder)

    def _files(self) -> dict[str, Any]:
        """Return what each file of a checkpoint holds. This is collective."""
        step_state = {
            "gradients": self._pending_gradients(),
            "evaluations_reported": self._optimizers.evaluations_reported,
            "needs_evaluations": self.needs_evaluations,
            "updater": self._updater and self._updater.state(),
        }
        if not context().is_chief:
            return {}
        return {_MODEL: self.model.state_dict(), _OPTIMIZER: self._optimizers.state(), _STEP_STATE: step_state}

    def _pending_gradients(self) -> dict[int, torch.Tensor]:
        """Return the gradients that the next step may add to, by their parameter's index. This is collective."""
        if not self._has_own_step and not (self._updater and self._updater.pending):
            return {}
        parameters = list(self.model.parameters())
        own = {index: one.grad.detach() for index, one in enumerate(parameters) if one.grad is not None}
        if self.replicas == 1:
            return own
        # Under `no_sync` each worker has its own, and their mean leads to the same update.
        return mean_gradients({index: one.clone() for index, one in own.items()}, parameters, self.group)

    def load(self, folder: Path, *, resume: bool) -> None:
        try:
            self.model.load_state_dict(torch.load(folder / _MODEL, map_location="cpu", weights_only=True))
            if resume:
                # A scheduler's state may hold any object, and this file is the run's own.
                self._optimizers.load_state(torch.load(folder / _OPTIMIZER, map_location="cpu", weights_only=False))
            if resume and (folder / _STEP_STATE).exists():  # Older checkpoints lack it.
                self._load_step_state(torch.load(folder / _STEP_STATE, map_location="cpu", weights_only=True))
        except (RuntimeError, ValueError, KeyError, OSError) as error:
            raise checkpoint_mismatch(folder, error) from None

    def _load_step_state(self, state: Mapping[str, Any]) -> None:
        self._optimizers.evaluations_reported = state["evaluations_reported"]
        self.needs_evaluations |= state["needs_evaluations"] and bool(self._optimizers.plateaus)
        if self._updater and state["updater"]:
            self._updater.load_state(state["updater"])
        for index, parameter in enumerate(self.model.parameters()):
            if index in state["gradients"]:
                parameter.grad = state["gradients"][index].to(parameter)

    def hyperparameters(self) -> dict[str, Any]:
        return self._optimizers.hyperparameters()

    def restore_hyperparameters(self, names: Collection[str]) -> None:
        self._optimizers.restore_hyperparameters(names)

    def report_evaluation(self, metrics: Mapping[str, float], score: Score) -> None:
        self._optimizers.report_evaluation(metrics, score)


class _Forward(torch.nn.Module):  # type: ignore[misc]
    """An Experiment's `forward` as a module, which is what `torch.export` takes."""

    def __init__(self, experiment: Any, model: torch.nn.Module) -> None:
        super().__init__()
        self.model, self._forward = model, experiment.forward

    def forward(self, inputs: Any) -> Any:
        return self._forward(self.model, inputs)


def _write(files: Mapping[str, Any], folder: Path) -> None:
    for name, content in files.items():
        torch.save(content, folder / name)


def _stack(values: list[Any]) -> NDArray[np.float64]:
    if all(isinstance(value, torch.Tensor) for value in values):
        return to_numpy(torch.stack(values).cpu().double())
    return np.fromiter(map(float, values), np.float64)


class StateCopier:
    """Copies states to the host's memory. Each copy overwrites the one before, since new memory is slower to fill."""

    def __init__(self) -> None:
        self._buffers: list[torch.Tensor] = []

    def copy(self, state: Any) -> Any:
        spare = defaultdict(list)
        for buffer in self._buffers:
            spare[buffer.shape, buffer.dtype].append(buffer)
        by_memory: dict[object, torch.Tensor] = {}  # So that tied weights are written once.
        by_id: dict[int, Any] = {}
        for tensor in _plain_tensors(state):
            memory = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
            if memory not in by_memory:
                fitting = spare[tensor.shape, tensor.dtype]
                buffer = fitting.pop() if fitting else torch.empty_like(tensor, device="cpu")
                by_memory[memory] = buffer.copy_(tensor)
            by_id[id(tensor)] = by_memory[memory]
        self._buffers = list(by_memory.values())
        return copy.deepcopy(state, by_id)


def _plain_tensors(state: Any) -> Iterator[torch.Tensor]:
    if isinstance(state, Mapping | list | tuple):
        for item in state.values() if isinstance(state, Mapping) else state:
            yield from _plain_tensors(item)
    elif type(state) is torch.Tensor and not _is_special(state):
        yield state


def _is_special(tensor: torch.Tensor) -> bool:
    return bool(tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or tensor.requires_grad)
