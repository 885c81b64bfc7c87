"""Look at PyTorch's tensors without changing them, and without making a device wait."""

from __future__ import annotations

import sys
from collections.abc import Iterable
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


def is_traced() -> bool:
    """Tell whether operations are being recorded for later, by `torch.compile` or for a CUDA graph."""
    torch = sys.modules["torch"]
    return bool(
        torch.compiler.is_compiling() or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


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


class Finiteness:
    """Which of some tensors are finite. Their extremes tell, and need no memory of the tensors' size."""

    def __init__(self, tensors: Iterable[Any]) -> None:
        torch, parts = sys.modules["torch"], local_parts(tensors)
        places: dict[Any, list[int]] = {}
        for place, part in enumerate(parts):
            if part is not None:
                places.setdefault((part.device, part.dtype), []).append(place)
        self._found = [
            (own, Later(torch.stack([end for place in own for end in torch.aminmax(parts[place])]).isfinite()))
            for own in places.values()
        ]

    @property
    def is_ready(self) -> bool:
        return all(later.is_ready for _, later in self._found)

    def others(self) -> set[int]:
        """Return the places of the tensors that are not finite."""
        return {own[index // 2] for own, later in self._found for index, ok in enumerate(later.value()) if not ok}
