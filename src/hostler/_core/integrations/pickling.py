"""Pickles the small tensors of a training's progress as bytes. Checkpoints name `rebuild_tensor`, so it must stay.

PyTorch's own way calls `torch.save` for each, which is slow for hundreds of them, and which code may have replaced.
"""

from __future__ import annotations

import ctypes
import io
import pickle
import sys
from typing import Any


class Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is None or type(value) is not torch.Tensor or value.layout != torch.strided or value.is_meta:
            return NotImplemented
        copy = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value.detach())
        content = ctypes.string_at(copy.data_ptr(), copy.numel() * copy.element_size())
        return rebuild_tensor, (content, value.dtype, tuple(value.shape), value.device.type)

    @classmethod
    def dumps(cls, value: Any) -> bytes:
        cls(buffer := io.BytesIO()).dump(value)
        return buffer.getvalue()


def rebuild_tensor(content: bytes, dtype: Any, shape: tuple[int, ...], device: str) -> Any:
    """Return a tensor on this process's device of that kind, which may not be the one that it was saved from."""
    torch = sys.modules["torch"]
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    ctypes.memmove(tensor.data_ptr(), content, len(content))
    return tensor.to(device) if device != "cpu" and getattr(torch, device).is_available() else tensor
