"""Random access to data that allows it: arrays, and datasets with `__getitem__`. `Batches` uses it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hostler._core.errors import UsageError
from hostler._core.experiment.nests import leaves, map_leaves, to_numpy

_BLOCK_BYTES = 1 << 18  # Small enough to stay in a processor's cache.


@dataclass(frozen=True)
class Rows:
    """A number of examples, and a function that makes a batch from row numbers."""

    count: int
    take: Callable[[NDArray[Any]], Any]  # From row numbers to a batch in NumPy.
    row_bytes: int = 0  # Where the data is a flat tuple of contiguous arrays.
    is_dataset: bool = False  # Then `take` runs the user's code.

    def take_each(self, batches: NDArray[Any]) -> Iterator[Any]:
        """Return a batch for each line of a table of row numbers."""
        batch_bytes = batches.shape[1] * self.row_bytes
        per_block = _BLOCK_BYTES // batch_bytes if batch_bytes else 0
        if per_block < 2:
            return map(self.take, batches)
        # Small batches are gathered many at a time: a call for each is a cost that a tiny model's step notices.
        blocks = (batches[start : start + per_block] for start in range(0, len(batches), per_block))
        return chain.from_iterable(zip(*self.take(block), strict=True) for block in blocks)


def as_rows(data: Any, source: str, collate: Callable[[list[Any]], Any] | None = None) -> Rows | None:
    """Return None for an iterable of batches. `source` names the call that gave the data.

    `collate` makes a batch of a dataset's examples, in place of stacking them.
    """
    if isinstance(data, tuple | Mapping) or hasattr(data, "__array__"):
        return _of_arrays(data, source)
    if hasattr(data, "__iter__") and not isinstance(data, str | bytes):
        return None
    if hasattr(data, "__getitem__") and hasattr(data, "__len__") and not isinstance(data, str | bytes):
        return _of_dataset(data, collate)
    raise UsageError(f"{source} returned {type(data).__name__}: return arrays, a dataset or an iterable of batches")


def _of_dataset(dataset: Any, collate: Callable[[list[Any]], Any] | None) -> Rows:
    def take(rows: NDArray[Any]) -> Any:
        examples = [dataset[row] for row in rows.tolist()]
        if collate is None:
            return map_leaves(_stack, *examples)
        batch = map_leaves(to_numpy, collate(examples))
        # Metrics are weighed by the length of a batch's first array.
        if [array.shape[:1] for array in leaves(batch)[:1]] != [(len(examples),)]:
            raise UsageError(
                f"collate must return arrays, alone or in a tuple or dict, and the first needs a row for each of the "
                f"{len(examples)} examples; it gave the shapes {[array.shape for array in leaves(batch)[:4]]}"
            )
        return batch

    return Rows(len(dataset), take, is_dataset=True)


def _of_arrays(data: Any, source: str) -> Rows:
    arrays = map_leaves(to_numpy, data)
    shapes = [array.shape for array in leaves(arrays)]
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        raise UsageError(f"{source} returned arrays of shapes {shapes}: each needs one row for each example")
    # `take` is faster, but would copy all of an array that is not contiguous.
    if type(arrays) is tuple and all(type(part) is np.ndarray and part.flags.c_contiguous for part in arrays):
        row_bytes = sum(part[:1].nbytes for part in arrays)
        return Rows(shapes[0][0], lambda rows: tuple([part.take(rows, 0) for part in arrays]), row_bytes)
    return Rows(shapes[0][0], lambda rows: map_leaves(lambda array: array[rows], arrays))


def _stack(*examples: Any) -> NDArray[Any]:
    arrays = [to_numpy(example) for example in examples]
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise UsageError(
            f"examples of shapes {sorted(shapes)[:2]} cannot share a batch: pad them in a method "
            "collate(self, examples), or have load_data return an iterable of batches"
        )
    return np.stack(arrays)
