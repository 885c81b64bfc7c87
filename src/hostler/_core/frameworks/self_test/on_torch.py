"""PyTorch's part of the self-test: a `Framework` of `jobs.py`."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from hostler._core.worker.api import context


def to_device(values: Any) -> Any:
    return torch.tensor(values, device=context().device)


def to_host(array: Any) -> Any:
    return array.cpu().numpy()


def ones(count: int) -> Any:
    return torch.ones(count, device=context().device)


def is_on_gpu(array: Any) -> bool:
    return bool(array.device.type != "cpu" and array.device == ones(1).device)


def all_reducer(count: int) -> Callable[[], float]:
    array = ones(count)

    def reduce() -> float:
        dist.all_reduce(array.fill_(1))
        return float(array[0])

    return reduce


def devices() -> int:
    return int(dist.get_world_size())


def train(steps: int) -> dict[str, Any]:
    """Run a plain loop, and then a compiled one. Return all that the hooks of a loop must leave as it is."""
    from torch._dynamo.utils import counters

    torch.manual_seed(0)
    model, batch = torch.nn.Linear(8, 1).to(context().device), torch.randn(4, 8).to(context().device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step() -> None:
        loss = (model(batch) - 1).square().mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    with warnings.catch_warnings(record=True) as caught:  # The mode `error` would not do, since a hook catches errors.
        warnings.simplefilter("always")
        if batch.is_cuda:
            torch.cuda.set_sync_debug_mode("warn")
        for _ in range(steps):
            step()
        if batch.is_cuda:
            torch.cuda.set_sync_debug_mode("default")
    waits = sum("called a synchronizing" in str(each.message) for each in caught)
    graphs = None
    if torch._dynamo.is_dynamo_supported():
        compiled = torch.compile(step, backend="eager")
        for _ in range(3):
            compiled()
        graphs = [counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())]
    return {"waits": waits if batch.is_cuda else None, "graphs": graphs, "weights": model.weight.tolist()}
