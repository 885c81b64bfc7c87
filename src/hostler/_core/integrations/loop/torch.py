"""The hooks into PyTorch: its optimizers, `backward`, clipping, data loaders, loss scaling and collectives."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

from hostler._core.integrations.hooking import warn_once
from hostler._core.integrations.loop import replicas, steps, tensors

_COLLECTIVES = (
    *("all_reduce", "reduce", "broadcast", "barrier", "gather", "all_gather", "all_gather_into_tensor"),
    *("all_gather_single", "reduce_scatter_tensor", "all_gather_object", "broadcast_object_list", "gather_object"),
)
_FAILED = object()

after_step: list[Callable[[], None]] = []  # Each is called after every step of an optimizer.

_broken: set[Callable[..., Any]] = set()
_skipped_code: list[Any] = []


def _observe(observer: Callable[..., Any], *arguments: Any) -> Any:
    if _compiler_callback() is not None:
        return _observe_hidden(observer, *arguments)
    return _observe_eagerly(observer, *arguments)


def _observe_eagerly(observer: Callable[..., Any], *arguments: Any) -> Any:
    if observer not in _broken:
        try:
            return observer(*arguments)
        except Exception as error:
            _broken.add(observer)
            warn_once("watching the training loop", error)
    return None


_observe_hidden = _observe_eagerly
_compiler_callback: Callable[[], object] = type(None)  # It returns None outside compiled code.


def around(owner: Any, name: str, before: Callable[..., Any] | None, after: Callable[..., Any] | None = None) -> None:
    """Have `before` get a function's arguments. `after` then gets what that returned, and the function's result."""
    original, is_compiling = getattr(owner, name), sys.modules["torch"].compiler.is_compiling

    def observed(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(*args, **kwargs)
        token, result = _observe(before, args, kwargs) if before else True, _FAILED
        try:
            result = original(*args, **kwargs)
            return result
        finally:
            if after and token is not None:
                _observe(after, token, None if result is _FAILED else result)

    setattr(owner, name, functools.update_wrapper(observed, original))
    if observed.__code__ not in _skipped_code:
        _skipped_code.append(observed.__code__)


def hook(torch: ModuleType) -> None:
    if not hasattr(torch, "optim"):  # It is a module of the user's.
        return
    is_compiling = torch.compiler.is_compiling

    def before_step(optimizer: Any, *_: Any) -> None:
        if not is_compiling():
            _observe(steps.before_step, optimizer, sys._getframe(1))

    def on_step(optimizer: Any, *_: Any) -> None:
        if not is_compiling():
            _observe(steps.after_step, optimizer)
            for each in after_step:
                _observe(each)

    _skipped_code.extend([before_step.__code__, on_step.__code__])
    optimizers = sys.modules["torch.optim.optimizer"]
    optimizers.register_optimizer_step_pre_hook(before_step)
    optimizers.register_optimizer_step_post_hook(on_step)
    around(optimizers.Optimizer, "__init__", steps.on_new_optimizer)
    with suppress(Exception):  # TorchScript knows its built-in functions by their identity, from its first look on.
        torch.jit._builtins._get_builtin_table()
    around(torch.autograd, "backward", steps.before_backward, steps.after_backward)
    with suppress(Exception):
        torch.jit._builtins._register_builtin(torch.autograd.backward, "aten::backward")
    for owner in (torch.nn.utils, torch.nn.utils.clip_grad):
        around(owner, "clip_grad_norm_", None, steps.after_clipping)
    if hasattr(torch.nn.utils, "clip_grads_with_norm_"):  # accelerate, and so the Trainer, clip in two calls.
        around(torch.nn.utils, "clip_grads_with_norm_", steps.before_clipping_by_norm)
    around(torch.utils, "swap_tensors", tensors.before_swapping, tensors.after_swapping)
    around(torch.amp.GradScaler, "scale", steps.before_scaling)
    around(torch.amp.GradScaler, "update", steps.before_scaler_update)
    loading = sys.modules["torch.utils.data.dataloader"]
    around(loading.DataLoader, "__iter__", _now, steps.after_new_iterator)
    around(loading._BaseDataLoaderIter, "__next__", steps.before_batch, steps.after_batch)
    if torch.distributed.is_available():
        for name in (name for name in _COLLECTIVES if hasattr(torch.distributed, name)):
            around(torch.distributed, name, steps.before_collective, steps.after_collective)
        around(torch.utils.data.DistributedSampler, "__init__", _itself, replicas.on_distributed_sampler)
        around(torch.nn.parallel.DistributedDataParallel, "__init__", replicas.on_new_wrapper)
        around(torch.nn.parallel.DistributedDataParallel, "_pre_forward", _before_ddp, steps.after_collective)


def hook_fsdp(module: ModuleType) -> None:
    def before(args: Any, _: Any) -> None:
        if args[0]._is_root is not False:
            replicas.on_inputs(args[0].process_group, args[2:])

    around(module, "_root_pre_forward", before)
    around(module.FullyShardedDataParallel, "clip_grad_norm_", None, steps.after_clipping)


def hook_fully_shard(module: ModuleType) -> None:
    def before(args: Any, _: Any) -> None:
        state = args[0]
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        if state._is_root is not False and groups[0] is not None:
            replicas.on_inputs(getattr(groups[0].mesh_info, "shard_process_group", None), args[2:])

    around(module.FSDPState, "_root_pre_forward", before)


def hide_from_compiler(dynamo: ModuleType) -> None:
    """Compiled code calls the hooks after a break in its graph, and Dynamo would then compile them too."""
    global _observe_hidden, _compiler_callback
    _observe_hidden = dynamo.disable(_observe_eagerly)  # It takes microseconds, so it is used only where it must be.
    _compiler_callback = getattr(sys.modules["torch"]._C._dynamo.eval_frame, "get_eval_frame_callback", object)
    for code in (*_skipped_code, _observe.__code__):
        dynamo.eval_frame.skip_code(code)


def _before_ddp(args: Any, kwargs: Any) -> float | None:
    replicas.on_forward(args[0], (args[1:], kwargs))
    return steps.before_collective(args, kwargs)  # It waits for the others' buffers.


def _itself(args: Any, _: Any) -> Any:
    return args[0]


def _now(*_: Any) -> float:
    return time.perf_counter()
