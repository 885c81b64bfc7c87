"""Look at PyTorch's tensors without changing them, and without making a device wait."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any


class Later:
    """Some numbers that are on their way from a device. Asking a GPU for them at once would wait for all its work."""

    def __init__(self, tensor: Any) -> None:
        torch, self._event = sys.modules["torch"], None
        self._tensor = tensor
        if tensor.is_cuda:
            self._tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
            self._tensor.copy_(tensor, non_blocking=True)
            self._event = torch.cuda.Event()
            self._event.record(torch.cuda.current_stream(tensor.device))

    @property
    def is_ready(self) -> bool:
        return self._event is None or bool(self._event.query())

    def value(self) -> Any:
        if self._event:
            self._event.synchronize()
        return self._tensor.tolist()


class Reference:
    """A weak reference to a tensor, which is let go while `torch.utils.swap_tensors` has that tensor.

    That function refuses one with a weak reference, and `Module.to` and `load_state_dict` may call it, as under FSDP.
    """

    def __init__(self, tensor: Any) -> None:
        self.get: Callable[[], Any] = weakref.ref(tensor)


_references: weakref.WeakValueDictionary[int, Reference] = weakref.WeakValueDictionary()  # By the tensor's id.


def reference_to(tensor: Any) -> Reference:
    if (found := _references.get(id(tensor))) is None or found.get() is not tensor:
        found = _references[id(tensor)] = Reference(tensor)
    return found


def before_swapping(args: Any, kwargs: Any) -> list[tuple[Reference, Any]]:
    held = [(reference_to(each), each) for each in (*args, *kwargs.values())]
    for reference, _ in held:
        reference.get = lambda: None
    return held


def after_swapping(held: list[tuple[Reference, Any]], _: Any) -> None:
    for reference, tensor in held:
        reference.get = weakref.ref(tensor)


def is_captured() -> bool:
    """Tell whether operations are being recorded for a CUDA graph."""
    cuda = sys.modules["torch"].cuda
    return bool(getattr(cuda, "_initialized", True) and cuda.is_initialized() and cuda.is_current_stream_capturing())


def scalar(value: Any) -> Any:
    """Return a number or a tensor of one as a float; on a GPU, as a tensor of our own. For all else return None."""
    torch = sys.modules["torch"]
    if type(value) is not torch.Tensor:
        if isinstance(value, float | int):
            return float(value)
        if type(value := getattr(value, "_local_tensor", None)) is not torch.Tensor:
            return None
    if value.numel() != 1:
        return None
    if value.is_cpu:
        return None if type(number := value.item()) is complex else float(number)
    is_real_on_gpu = value.is_cuda and not value.is_complex()
    return value.detach().reshape(()).to(torch.float32, copy=True) if is_real_on_gpu else None


def local_parts(tensors: Iterable[Any]) -> list[Any]:
    """Return this rank's part of each tensor, or None for one that has no plain numbers here."""
    torch, parts = sys.modules["torch"], []
    for tensor in tensors:
        part = getattr(tensor, "_local_tensor", tensor)
        is_plain = type(part) in (torch.Tensor, torch.nn.Parameter) or type(part).__name__ == "FlatParameter"
        is_there = is_plain and part.layout == torch.strided and part.device.type in ("cpu", "cuda", "mps")
        if is_there and part.numel() and part.is_floating_point() and part.element_size() > 1:
            parts.append(part.detach() if part.untyped_storage().size() else None)  # Sharding may have freed it.
        else:
            parts.append(None)
    return parts


class Survey:
    """Which of some tensors are finite, and a checksum of them. Neither needs memory of the tensors' size."""

    def __init__(self, tensors: Iterable[Any]) -> None:
        torch, parts = sys.modules["torch"], local_parts(tensors)
        places: dict[Any, list[int]] = {}
        for place, part in enumerate(parts):
            if part is not None:
                places.setdefault((part.device, part.dtype), []).append(place)
        self._found = []
        for own in places.values():
            finite = torch.stack([end for place in own for end in torch.aminmax(parts[place])]).isfinite()
            # As integers, so that a change of one bit shows.
            kind = {2: torch.int16, 4: torch.int32, 8: torch.int64}[parts[own[0]].element_size()]
            sums = torch.stack([parts[place].view(kind).sum(dtype=kind) for place in own])
            self._found.append((own, Later(finite), Later(sums)))

    @property
    def is_ready(self) -> bool:
        return all(sums.is_ready for _, _, sums in self._found)

    def not_finite(self) -> set[int]:
        """Return the places of those tensors."""
        return {own[index // 2] for own, finite, _ in self._found for index, ok in enumerate(finite.value()) if not ok}

    def checksums(self) -> list[int]:
        return [each for _, _, sums in self._found for each in sums.value()]
