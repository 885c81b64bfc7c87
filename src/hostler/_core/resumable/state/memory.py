"""The memory of tensors and arrays. Those that overlap are views of one block, and are so again after a resume."""

from __future__ import annotations

import ctypes
import os
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hostler._core.resumable.state.nodes import Parts, UnsavableError

LARGE_BYTES = 256 * 1024  # What is smaller is written at every save.
# Where a tensor keeps its hooks, and the method that adds one.
HOOKS = {"_backward_hooks": "register_hook", "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook"}
_SAMPLES = 4096
_PIECE = 64 * 1024 * 1024  # Of a GPU's memory, on the host at a time.


class Span(NamedTuple):
    """The memory that one tensor or array is a view of."""

    device: str
    start: int
    size: int
    owner: Any  # A storage or an array.
    first: int  # The address of the view's first element.
    version: int


@dataclass(eq=False)
class Block:
    device: str
    start: int
    size: int
    owners: list[Any] = field(default_factory=list)
    version: int = 0  # PyTorch counts most of its writes.
    node: int = 0  # One of its views.

    def as_tensor(self) -> Any:
        torch = sys.modules["torch"]
        for owner in self.owners:
            if isinstance(owner, torch.UntypedStorage) and (owner.data_ptr(), owner.nbytes()) == (
                self.start,
                self.size,
            ):
                return torch.empty(0, dtype=torch.uint8, device=owner.device).set_(owner)
        return torch.frombuffer(self._buffer(), dtype=torch.uint8)

    def pieces(self) -> Iterator[memoryview]:
        if self.device == "cpu":
            yield memoryview(self._buffer()).cast("B")
            return
        for piece in self.as_tensor().split(_PIECE):
            yield from block_of(piece.cpu()).pieces()

    def signature(self) -> str:
        """Return a digest of samples, which takes the same short time for any size."""
        step = self.size // _SAMPLES | 1
        if self.device == "cpu":
            samples = next(self.pieces())[::step].tobytes()
        else:
            samples = next(block_of(self.as_tensor()[::step].contiguous().cpu()).pieces()).tobytes()
        return f"{self.size}-{zlib.crc32(samples):08x}"

    def digest(self) -> str:
        checksum = 0
        for piece in self.pieces():
            checksum = zlib.crc32(piece, checksum)
        return f"{self.signature()}-{checksum:08x}"

    def _buffer(self) -> Any:
        buffer: Any = (ctypes.c_char * self.size).from_address(self.start)
        buffer.owners = self.owners
        return buffer


def block_of(tensor: Any) -> Block:
    """Return the memory of a contiguous tensor."""
    size = tensor.numel() * tensor.element_size()
    return Block(str(tensor.device), tensor.data_ptr(), size, [tensor.untyped_storage()])


def wait_for(devices: Iterable[str]) -> None:
    """Let all streams of the GPUs among these devices end their work. A copy waits only for the current stream."""
    for device in set(devices):
        if device.startswith("cuda"):
            sys.modules["torch"].cuda.synchronize(device)


def new_bytes(size: int) -> Any:
    torch = sys.modules["torch"]
    with torch.inference_mode(False):
        return torch.empty(size, dtype=torch.uint8, device="cpu")


def from_bytes(content: bytes) -> Any:
    tensor = new_bytes(len(content))
    ctypes.memmove(tensor.data_ptr(), content, len(content))
    return tensor


def merged(spans: dict[int, Span]) -> tuple[list[Block], dict[int, tuple[int, int]]]:
    """Return the blocks in the order of their nodes, and for each node its block's index and its offset in that."""
    of_node: dict[int, Block] = {}
    block = None
    for index, span in sorted(spans.items(), key=lambda item: item[1][:3]):
        if block is None or block.device != span.device or span.start >= block.start + block.size:
            block = Block(span.device, span.start, span.size, node=index)
        block.size = max(block.size, span.start + span.size - block.start)
        block.version, block.node = max(block.version, span.version), min(block.node, index)
        block.owners.append(span.owner)
        of_node[index] = block
    blocks = sorted(set(of_node.values()), key=lambda each: each.node)
    numbers = {each: number for number, each in enumerate(blocks)}
    return blocks, {index: (numbers[own], spans[index].first - own.start) for index, own in of_node.items()}


def span_of(value: Any) -> Span | None:
    if hasattr(value, "untyped_storage"):
        storage = value.untyped_storage()
        first = storage.data_ptr() + value.storage_offset() * value.element_size()
        version = 0 if value.is_inference() else value._version
        span = Span(str(value.device), storage.data_ptr(), storage.nbytes(), storage, first, version)
        return span if value.numel() else None
    whole = _arrays_under(value)[-1]
    if not value.size:
        return None
    if hasattr(whole.base, "untyped_storage") and (of_tensor := span_of(whole.base)):
        return of_tensor._replace(first=_address(value))
    reaches = [(length - 1) * stride for length, stride in zip(whole.shape, whole.strides, strict=True)]
    start = _address(whole) + sum(each for each in reaches if each < 0)
    return Span("cpu", start, sum(map(abs, reaches)) + whole.itemsize, whole, _address(value), 0)


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def _arrays_under(array: Any) -> list[Any]:
    found = [array]
    while isinstance(found[-1].base, sys.modules["numpy"].ndarray):
        found.append(found[-1].base)
    return found


class TensorLayout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # In its storage.
    requires_grad: bool
    is_shared: bool


def tensor_parts(tensor: Any) -> Parts:
    torch, kind = sys.modules["torch"], type(tensor)
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or hasattr(tensor, "_is_flat_param"):
        raise UnsavableError(f"a {kind.__name__}")
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return Parts("handle", kind.__name__)
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
        if tensor.is_leaf and tensor.requires_grad:
            raise UnsavableError("a sparse or quantized weight")
        return Parts("pickled", kind.__name__)
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise UnsavableError("a sharded tensor")
    is_shared = tensor.device.type == "cpu" and tensor.is_shared()
    layout = TensorLayout(
        tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.requires_grad, is_shared
    )
    facts = (kind.__name__, tensor.dtype, str(tensor.device))
    if tensor.is_leaf:
        labels = ("__class__", "__dict__", "grad", *HOOKS)
        hooks = [list(own.values()) if (own := getattr(tensor, name, None)) else None for name in HOOKS]
        return Parts("tensor", facts, (kind, vars(tensor) or None, tensor.grad, *hooks), labels, layout)
    if (base := tensor._base) is not None and base.is_leaf:
        return Parts("view", facts, (base,), ("__base",), layout._replace(offset=layout.offset - base.storage_offset()))
    return Parts("result", facts, data=layout)


def array_parts(array: Any) -> Parts:
    numpy, under = sys.modules["numpy"], _arrays_under(array)
    layout = (array.dtype, array.shape, array.strides, array.flags.writeable)
    if isinstance(whole := under[-1], numpy.memmap) and whole.filename:
        path = os.fspath(whole.filename)
        if whole.mode != "r" and (whole.mode == "c" or os.stat(path).st_mtime >= training_began):
            raise UnsavableError("an array that is mapped from a file and written")
        return Parts("mapped", (*layout, whole.offset + _address(array) - _address(whole)), data=path)
    if type(array) is not numpy.ndarray or array.dtype.hasobject:
        return Parts("pickled", type(array).__name__)
    return Parts("array", layout)


training_began = float("inf")  # By the wall clock.


def new_tensor(memory: Any, offset: int, dtype: Any, device: str, shape: Sequence[int], strides: Sequence[int]) -> Any:
    torch = sys.modules["torch"]
    if memory is None:
        return torch.empty(shape, dtype=dtype, device=device)
    empty = torch.empty(0, dtype=dtype, device=memory.device)
    return empty.set_(memory.untyped_storage(), offset // empty.element_size(), shape, strides)


def new_array(
    buffer: Any, offset: int, dtype: Any, shape: Sequence[int], strides: Sequence[int], writable: bool
) -> Any:
    numpy = sys.modules["numpy"]
    array = numpy.empty(shape, dtype) if buffer is None else numpy.ndarray(shape, dtype, buffer, offset, strides)
    array.flags.writeable = writable and array.flags.writeable
    return array
