"""Send digests of a rank's inputs and weights, which the launcher compares with the other ranks'.

The ranks do not compare them among themselves, since one more collective could hang or change a training.
"""

from __future__ import annotations

import marshal
import sys
import weakref
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from hostler._core.integrations.hooking import send
from hostler._core.integrations.loop import weights
from hostler._core.integrations.loop.reporting import rank_and_size, users_line
from hostler._core.integrations.loop.tensors import Later, Reference, is_captured, local_parts, reference_to
from hostler._core.protocol import messages

if TYPE_CHECKING:
    from hostler._core.protocol.findings import Sample

_STEPS_WITH_INPUTS = 16
_EACH_SAMPLED, _STEPS_BETWEEN_SAMPLES = 144, 16
_SENT_TOGETHER = 8
_MOST_TENSORS, _MOST_NUMBERS = 4, 32

_wrappers: weakref.WeakSet[Any] = weakref.WeakSet()  # Of DDP.
_unread: deque[tuple[Sample, list[Later]]] = deque()


class _Seen:
    steps = rank = 0
    inputs: tuple[list[int], list[Later], str] | None = None  # Of this step's first forward pass: ranks, numbers, line.
    has_synced = has_skipped_sync = False  # In this step's forward passes through DDP.
    has_sampler = is_sharded = False
    replicas: tuple[weakref.ref[Any], list[int], list[Reference], bool] | None = None
    place = ""


def on_new_wrapper(args: Any, _: Any) -> None:
    _wrappers.add(args[0])
    _Seen.replicas = None


def on_distributed_sampler(sampler: Any, _: Any) -> None:
    """One that divides the data among fewer than all ranks is for a model that is itself divided."""
    _Seen.has_sampler |= sampler.num_replicas == rank_and_size()[1]


def on_forward(wrapper: Any, inputs: Any) -> None:
    if sys.modules["torch"].is_grad_enabled():
        _Seen.has_synced |= wrapper.require_backward_grad_sync
        _Seen.has_skipped_sync |= not wrapper.require_backward_grad_sync
        _note_inputs(wrapper.process_group, inputs)


def on_inputs(group: Any, inputs: Any) -> None:
    """A sharded model is about to get these."""
    _Seen.is_sharded = True
    if group is not None and sys.modules["torch"].is_grad_enabled():
        _note_inputs(group, inputs)


def _note_inputs(group: Any, inputs: Any) -> None:
    if _Seen.steps < _STEPS_WITH_INPUTS and _Seen.inputs is None and not is_captured():
        torch, numbers = sys.modules["torch"], []
        for tensor in list(_tensors_in(inputs, 0))[: 2 * _MOST_TENSORS]:
            flat = tensor.detach().reshape(-1)
            ends = flat[:: max(len(flat) // _MOST_NUMBERS, 1)].float()
            numbers.append(Later(torch.cat([ends, flat.sum(dtype=torch.float32).reshape(1)])))
        _Seen.inputs = torch.distributed.get_process_group_ranks(group), numbers, users_line()


def _tensors_in(value: Any, depth: int) -> Iterator[Any]:
    torch = sys.modules["torch"]
    if type(value) is torch.Tensor:
        if (
            value.layout == torch.strided
            and not (value.is_complex() or value.is_nested)
            and (value.is_cpu or value.is_cuda)
        ):
            yield value
    elif depth < 5 and isinstance(value, Mapping | list | tuple):
        for item in list(value.values() if isinstance(value, Mapping) else value)[:_MOST_NUMBERS]:
            yield from _tensors_in(item, depth + 1)


def before_step(optimizer: Any, step: int) -> None:
    """The weights are sampled before a step, since ranks that average them do so after it."""
    if _Seen.steps <= _EACH_SAMPLED or not _Seen.steps % _STEPS_BETWEEN_SAMPLES:
        _sample_weights(optimizer, _Seen.steps, step)


def after_step(rank: int, own_steps: int, step: int, loss: Any) -> None:
    _Seen.steps, _Seen.rank = own_steps, rank
    if _Seen.inputs:
        ranks, numbers, place = _Seen.inputs
        sample: Sample = {"of": "inputs", "ranks": ranks, "step": step, "place": place, "digest": 0}
        if numbers and loss is not None:
            own = Later(sys.modules["torch"].tensor([loss]) if type(loss) is float else loss)
            _unread.extend([(sample, numbers), ({**sample, "of": "loss"}, [own])])
        elif numbers:
            _unread.append((sample, numbers))
    _Seen.inputs, _Seen.has_synced, _Seen.has_skipped_sync = None, False, False
    if len(_unread) >= _SENT_TOGETHER or (_unread and own_steps <= 2 * _STEPS_WITH_INPUTS):
        _send(wait=False)


def _sample_weights(optimizer: Any, own_steps: int, step: int) -> None:
    if _Seen.replicas is None or _Seen.replicas[0]() is not optimizer:
        _Seen.replicas, _Seen.place = (weakref.ref(optimizer), *_replicas_in(optimizer)), users_line()
    _, ranks, references, is_wrapped = _Seen.replicas
    parts = [part for part in local_parts(each.get() for each in references) if part is not None]
    if not parts:
        return
    cause = _cause() if is_wrapped else "no-wrapper"
    # A second optimizer may be an outer one, which brings the ranks together only after hundreds of steps.
    if cause in ("no-wrapper", "no-sync") and (own_steps > _EACH_SAMPLED or weights.count_optimizers() > 1):
        return
    numbers = [
        part.view(-1)[:_MOST_NUMBERS] for part in parts if part.is_contiguous() and part.device == parts[0].device
    ]
    if numbers:
        sample: Sample = {"of": "weights", "ranks": ranks, "step": step, "place": _Seen.place, "digest": 0}
        _unread.append(({**sample, "cause": cause}, [Later(sys.modules["torch"].cat(numbers))]))


def _cause() -> str:
    """Return why DDP's weights may differ at this step."""
    if _Seen.has_synced:
        return "no-sync" if any(getattr(each, "_comm_hooks", None) for each in _wrappers) else ""
    return "no-sync" if _Seen.has_skipped_sync else "bypass"


def _replicas_in(optimizer: Any) -> tuple[list[int], list[Reference], bool]:
    """Return the ranks that should have the same weights, a few of those weights, and whether DDP has them."""
    distributed = sys.modules["torch"].distributed
    held = [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
    if not distributed.is_initialized():
        return [], [], False
    for wrapper in _wrappers:
        ignored = getattr(wrapper, "parameters_to_ignore", ())
        shared = {id(each) for name, each in wrapper.module.named_parameters() if name not in ignored}
        if own := [each for each in held if id(each) in shared]:
            return distributed.get_process_group_ranks(wrapper.process_group), _some_of(own), True
    if _wrappers or _Seen.is_sharded or not _Seen.has_sampler or "deepspeed" in sys.modules:
        return [], [], False
    plain = [each for each in held if type(each).__name__ == "Parameter"]
    return list(range(distributed.get_world_size())), _some_of(plain) if len(plain) == len(held) else [], False


def _some_of(parameters: list[Any]) -> list[Reference]:
    """The last ones first, since an embedding's first rows may never change."""
    return [reference_to(each) for each in parameters[:: -max(len(parameters) // _MOST_TENSORS, 1)][:_MOST_TENSORS]]


def _send(wait: bool) -> None:
    samples: list[Sample] = []
    while _unread and (wait or all(each.is_ready for each in _unread[0][1])):
        sample, numbers = _unread.popleft()
        samples.append({**sample, "digest": zlib.crc32(marshal.dumps([each.value() for each in numbers], 2))})
    if samples:
        send(messages.ReplicasSampled(own_rank=_Seen.rank, samples=samples))


def end() -> None:
    _send(wait=True)
