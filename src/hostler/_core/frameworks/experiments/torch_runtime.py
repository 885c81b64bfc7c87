"""PyTorch's devices, replicas, collectives and profiler, shared by the engines for it and for Keras on it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from hostler._core.experiment.engine import Engine, checked_strategy
from hostler._core.experiment.nests import map_leaves
from hostler._core.frameworks.patches import torch as patches
from hostler._core.worker.api import context

_KEPT = frozenset(map(np.dtype, ("float32", "int64", "int32", "uint8")))


class OnTorch(Engine):
    """The base of the engines that run on PyTorch. Each worker has one device."""

    def __init__(self) -> None:
        self.group = checked_strategy(dist.ProcessGroup, "ddp")
        self.replicas = context().world_size
        self.device = torch.device(context().device.replace("gpu", "cuda"))
        self._is_on_cpu = self.device.type == "cpu"

    def convert_batch(self, batch: Any) -> Any:
        return batch  # `place` sees every batch, and takes any array.

    def place(self, batch: Any) -> Any:
        """Return a batch as tensors on this worker's device."""
        if self._is_on_cpu and type(batch) is tuple and len(batch) == 2:
            inputs, targets = batch  # A fast path for the usual case: `map_leaves` would slow a tiny model.
            is_plain = type(inputs) is type(targets) is np.ndarray and inputs.dtype in _KEPT and targets.dtype in _KEPT
            if is_plain and inputs.flags.writeable and targets.flags.writeable:
                return torch.from_numpy(inputs), torch.from_numpy(targets)
        return map_leaves(self._tensor, batch)

    def _tensor(self, leaf: Any) -> Any:
        if type(leaf) is np.ndarray or not isinstance(leaf, torch.Tensor):
            array = np.asarray(leaf)
            code = array.dtype.char
            if code in "OSU":
                return leaf
            if code == "d" or not array.flags.writeable:
                array = array.astype(np.float32 if code == "d" else array.dtype)
            leaf = torch.from_numpy(array)
        return leaf if self._is_on_cpu else leaf.to(self.device, non_blocking=True)

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.replicas
        if self.replicas > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def copy_from_chief(self, tensors: Iterable[torch.Tensor]) -> None:
        """Overwrite these tensors with the chief's.

        Each worker has its own batch-norm statistics, and an evaluation must use the ones that are saved.
        """
        if self.replicas == 1:
            return
        for tensor in tensors:
            dist.broadcast(tensor.detach(), src=0, group=self.group)

    @contextmanager
    def tracing(self, path: Path) -> Iterator[None]:
        with torch.profiler.profile() as profiler:
            yield
        profiler.export_chrome_trace(str(path))

    def operation(self, event: Mapping[str, Any]) -> str | None:
        return event["name"] if event.get("cat") == ("cpu_op" if self._is_on_cpu else "kernel") else None


class Replicated(DistributedDataParallel):  # type: ignore[misc]
    """DDP with the attributes and items of the model itself, so that a step for one worker runs on several.

    With `is_bypassed`, calls go straight to the model, and a `GradientSharing` must average all gradients.
    """

    is_bypassed = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs) if self.is_bypassed else super().forward(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]

    def __iter__(self) -> Iterator[Any]:
        yield from self.module

    def __len__(self) -> int:
        return len(self.module)

    def __bool__(self) -> bool:  # Python would else ask for a length, which most models lack.
        return True


class GradientSharing:
    """Averages over the workers, at the end of each `backward()`, the gradients that DDP leaves out.

    DDP averages only after a call of the whole model, and only what was trainable at its start. Averaging as the
    optimizer steps would be too late for a step that first clips or inspects its gradients.
    """

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._ddp = ddp
        self._parameters = [one for one in ddp.parameters() if one.is_floating_point() or one.is_complex()]
        self._known_to_ddp = {index for index, one in enumerate(self._parameters) if one.requires_grad}
        self._unshared: set[int] = set()
        self._has_new_gradients = self._ddp_was_called = self._is_deferred = False

    def install(self) -> None:
        if not patches.AFTER_BACKWARD.applies():
            return
        self._ddp.register_forward_hook(self._on_call)
        for index, parameter in enumerate(self._parameters):
            # A frozen parameter takes no hook, and may be unfrozen later.
            parameter.requires_grad_(True).register_post_accumulate_grad_hook(partial(self._on_gradient, index))
            parameter.requires_grad_(index in self._known_to_ddp)

    def _on_call(self, *_: Any) -> None:
        if torch.is_grad_enabled():
            self._ddp_was_called = not getattr(self._ddp, "is_bypassed", False)
            self._is_deferred = not self._ddp.require_backward_grad_sync  # Within `no_sync`.

    def _on_gradient(self, index: int, _parameter: torch.Tensor) -> None:
        self._unshared.add(index)
        self._has_new_gradients = True
        patches.call_after_backward(self._share)

    def _share(self) -> None:
        if not self._has_new_gradients:  # Each gradient queues a call, and the first does the work.
            return
        is_deferred = self._is_deferred or not self._ddp.require_backward_grad_sync
        if self._ddp_was_called and not is_deferred:
            self._unshared -= self._known_to_ddp
        self._has_new_gradients = self._ddp_was_called = self._is_deferred = False
        if self._unshared and not is_deferred:
            own = {index: one.grad for index in self._unshared if (one := self._parameters[index]).grad is not None}
            for index, mean in mean_gradients(own, self._parameters, self._ddp.process_group).items():
                self._parameters[index].grad = mean
            self._unshared.clear()


def mean_gradients(own: Mapping[int, torch.Tensor], parameters: list[Any], group: Any) -> dict[int, torch.Tensor]:
    """Average gradients over the workers, in place. They are keyed by their parameter's index.

    Where only some workers have a gradient, the others count as zero. All workers must call this together.
    """
    present = torch.tensor([index in own for index in range(len(parameters))], dtype=torch.int32)
    present = present.to(parameters[0].device)
    dist.all_reduce(present, group=group)
    indices = present.nonzero().flatten().tolist()
    means = {index: own[index] if index in own else torch.zeros_like(parameters[index]) for index in indices}
    workers = dist.get_world_size(group)
    with torch.no_grad():
        for work in [dist.all_reduce(mean.div_(workers), group=group, async_op=True) for mean in means.values()]:
            work.wait()
    return means
