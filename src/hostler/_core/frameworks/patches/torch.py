"""Patches of PyTorch, which its adapter and its engine apply in a worker."""

from __future__ import annotations

import functools
import inspect
import socket
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from hostler._core.frameworks.patches.base import FrameworkPatch, Target

if TYPE_CHECKING:
    from hostler._core.frameworks.adapters import Setup

_TESTED = ("2.13.0",)
_RENDEZVOUS = "torch.distributed.rendezvous"

STORE_ON_LOOPBACK = FrameworkPatch(
    "torch-store-on-loopback",
    "the rendezvous store listens on every interface, even for a job on one machine",
    "torch",
    _TESTED,
    (Target(_RENDEZVOUS, "TCPStore"), Target("torch.distributed", "TCPStore.__init__", accepts=("master_listen_fd",))),
)


def keep_store_on_loopback(loopback: str) -> None:
    """Hand the store a socket that is bound to the loopback address, whenever that is the store's address."""
    if not STORE_ON_LOOPBACK.applies():
        return
    rendezvous: Any = sys.modules[_RENDEZVOUS]
    store_class = rendezvous.TCPStore

    def store(*args: Any, **kwargs: Any) -> Any:
        if not {"host_name", "port", "is_master"} <= kwargs.keys():
            STORE_ON_LOOPBACK.warn(f"{_RENDEZVOUS} no longer passes host_name, port and is_master by keyword")
        elif kwargs["is_master"] and kwargs["host_name"] == loopback:
            try:
                listener = socket.create_server((loopback, kwargs["port"]), backlog=socket.SOMAXCONN)
                kwargs["master_listen_fd"] = listener.detach()
                if sys.modules["torch"].__version__ < "2.8":  # Only its older server takes a socket.
                    kwargs["use_libuv"] = False
            except OSError:
                pass  # An earlier store of this process has the port, and PyTorch shares it.
        return store_class(*args, **kwargs)

    rendezvous.TCPStore = store


INIT_PROCESS_GROUP = FrameworkPatch(
    "torch-init-process-group",
    "init_process_group refuses a second call, names no missing rank, and lets rank 0 leave too early",
    "torch",
    _TESTED,
    (
        Target("torch.distributed", "init_process_group"),
        Target("torch.distributed.distributed_c10d", "init_process_group"),
    ),
)


def wrap_init_process_group(setup: Setup) -> None:
    """Tell the launcher while the group forms, end with a barrier on Gloo, and accept a second call under `ddp`."""
    if not INIT_PROCESS_GROUP.applies():
        return
    import torch.distributed as dist

    original = dist.init_process_group

    @functools.wraps(original)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        # A script written for torchrun asks for the group that -s ddp has made already.
        if setup.settings.strategy == "ddp" and dist.is_initialized():
            _apply_to_existing_group(inspect.signature(original).bind(*args, **kwargs).arguments)
            return
        with setup.joining():
            original(*args, **kwargs)
            if dist.get_backend() == "gloo":
                # Rank 0 holds the store, and must not leave while the others still connect through it.
                dist.barrier()

    dist.init_process_group = dist.distributed_c10d.init_process_group = init_process_group


GROUP_TIMEOUT = FrameworkPatch(
    "torch-group-timeout",
    "there is no public way to give the group that -s ddp has made the timeout that the code asks for",
    "torch",
    _TESTED,
    (
        Target("torch.distributed.distributed_c10d", "_set_pg_timeout", accepts=("timeout",)),
        Target("torch.distributed.distributed_c10d", "_get_default_store", ()),
    ),
)


def set_group_timeout(timeout: Any) -> None:
    if GROUP_TIMEOUT.applies():
        c10d = sys.modules["torch.distributed.distributed_c10d"]
        c10d._set_pg_timeout(timeout)
        c10d._get_default_store().set_timeout(timeout)


def _apply_to_existing_group(arguments: Mapping[str, Any]) -> None:
    """Apply the arguments of `init_process_group`, and warn of those that it is too late for.

    Making the group again would not do: the code may hold the first one, as its `strategy`.
    """
    import torch.distributed as dist

    if arguments.get("timeout") is not None:
        set_group_timeout(arguments["timeout"])
    actual = {"backend": dist.get_backend(), "rank": dist.get_rank(), "world_size": dist.get_world_size()}
    lost = [name for name, value in actual.items() if arguments.get(name) not in (None, -1, value)]
    lost += [name for name in ("store", "pg_options") if arguments.get(name) is not None]
    if lost and dist.get_rank() == 0:
        print(
            f"hostler: warning: -s ddp has made the process group already, on {actual['backend']}, so "
            f"init_process_group cannot set its {' and '.join(lost)}; leave out -s ddp to make your own",
            file=sys.stderr,
            flush=True,
        )


COMPILED_MODEL = FrameworkPatch(
    "torch-compiled-model", "torch.compile puts a prefix before the names of a model's saved weights", "torch", _TESTED
)


def uncompiled(model: Any) -> Any:
    """Return the module that `torch.compile` wrapped, or the model itself if it is not compiled."""
    if type(model).__module__.startswith("torch._dynamo") and not COMPILED_MODEL.applies_to(model, "_orig_mod"):
        return model
    return getattr(model, "_orig_mod", model)


AFTER_BACKWARD = FrameworkPatch(
    "torch-after-backward",
    "there is no public hook for the end of backward(), where an Experiment averages the gradients that DDP leaves out",
    "torch",
    _TESTED,
    (Target("torch.autograd", "Variable._execution_engine.queue_callback"),),
)


def call_after_backward(callback: Callable[[], None]) -> None:
    """From within a gradient's hook, have a function called when all gradients are ready, as DDP itself does."""
    sys.modules["torch.autograd"].Variable._execution_engine.queue_callback(callback)


SKIP_LOADING = FrameworkPatch(
    "torch-skip-loading",
    "a DataLoader cannot pass over batches, so a resumed training would load all of its earlier ones again",
    "torch",
    _TESTED,
    (
        Target("torch.utils.data.dataloader", "_BaseDataLoaderIter._next_index", ()),
        Target("torch.utils.data._utils.fetch", "_MapDatasetFetcher.fetch"),
    ),
)
_SKIPPED = "hostler: skipped"  # In place of a batch's indices.


def can_skip_loading(loader: Any) -> bool:
    """Tell whether this is a DataLoader over indexed data, whose workers would inherit `skipping_loading`."""
    data, loader = sys.modules["torch"].utils.data, getattr(loader, "base_dataloader", loader)  # Accelerate's.
    if not isinstance(loader, data.DataLoader) or isinstance(loader.dataset, data.IterableDataset):
        return False
    context = loader.multiprocessing_context or sys.modules["torch"].multiprocessing
    method = context.get_start_method(allow_none=True) or context.get_all_start_methods()[0]
    return not loader.num_workers or method == "fork"


@contextmanager
def skipping_loading(batches: int) -> Iterator[None]:
    """Have DataLoaders give None for this many of their next batches. Their samplers go on as usual."""
    if not SKIP_LOADING.applies():
        yield
        return
    iterator = sys.modules["torch.utils.data.dataloader"]._BaseDataLoaderIter
    fetcher = sys.modules["torch.utils.data._utils.fetch"]._MapDatasetFetcher
    next_index, fetch, left = iterator._next_index, fetcher.fetch, batches

    def next_or_skipped(self: Any) -> Any:
        nonlocal left
        index, left = next_index(self), left - 1
        return _SKIPPED if left >= 0 else index

    iterator._next_index = next_or_skipped
    fetcher.fetch = lambda self, index: None if isinstance(index, str) and index == _SKIPPED else fetch(self, index)
    try:
        yield
    finally:
        iterator._next_index, fetcher.fetch = next_index, fetch


LOADER_WORKERS = FrameworkPatch(
    "torch-loader-workers",
    "a DataLoader's workers cannot be asked for their state, which --resumable must save",
    "torch",
    _TESTED,
    (
        Target("torch.utils.data.dataloader", "_MultiProcessingDataLoaderIter._get_data", ()),
        Target("torch.utils.data._utils.worker", "_worker_loop", accepts=("index_queue", "data_queue", "worker_id")),
    ),
)

RANKS_OF_A_LOOP = FrameworkPatch(
    "torch-ranks-of-a-loop",
    "--resumable needs the ranks' store, and the order in which DDP sums the gradients, and neither is public",
    "torch",
    _TESTED,
    (
        Target("torch.distributed.distributed_c10d", "_get_default_store", ()),
        Target("torch.distributed", "Reducer._get_zeros_like_grad_buckets"),
        Target("torch.distributed", "Reducer._rebuild_buckets"),
    ),
)


def default_store() -> Any:
    RANKS_OF_A_LOOP.applies()
    return sys.modules["torch.distributed.distributed_c10d"]._get_default_store()


def bucket_order(model: Any) -> list[int] | None:
    """Return the positions of a DDP's weights in the order of its buckets, once it has sorted them.

    That order decides which rank adds which numbers first. With two ranks it makes no difference.
    """
    if model.process_group.size() < 3 or not model._has_rebuilt_buckets or not RANKS_OF_A_LOOP.applies():
        return None
    positions = {id(each): position for position, each in enumerate(model.parameters())}
    return [
        positions[id(each)] for bucket in model.reducer._get_zeros_like_grad_buckets() for each in bucket.parameters()
    ]


def set_bucket_order(model: Any, order: list[int]) -> None:
    """Have a new DDP sort its buckets, by a backward pass whose gradients come in this order, in all ranks."""
    if model._has_rebuilt_buckets or model.static_graph:
        return
    torch, weights = sys.modules["torch"], list(model.parameters())
    with torch.enable_grad():
        total = torch.stack([weights[position].sum().float() for position in reversed(order)]).sum()
        model.reducer.prepare_for_forward()
        model.reducer.prepare_for_backward([])
        torch.autograd.Variable._execution_engine.run_backward(
            (total,), (torch.ones_like(total),), False, False, (), allow_unreachable=True, accumulate_grad=True
        )
    model._has_rebuilt_buckets = model.reducer._rebuild_buckets()
