"""JAX's devices, collectives and profiler, shared by the engines for JAX and for Keras on JAX."""

from __future__ import annotations

import gzip
import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from hostler._core.experiment.engine import Engine, checked_strategy
from hostler._core.experiment.nests import map_leaves, to_numpy
from hostler._core.worker.api import context


class OnJax(Engine):
    """The base of the engines that run on JAX.

    Every device holds the full state and a shard of each batch. The compiler adds the collectives.
    """

    def __init__(self) -> None:
        mesh = checked_strategy(Mesh, "jax")
        self.replicas = mesh.size if mesh else 1
        self._is_single_process = jax.process_count() == 1
        self._replicated = NamedSharding(mesh, PartitionSpec()) if self.replicas > 1 else None
        self._by_rows = NamedSharding(mesh, PartitionSpec(mesh.axis_names)) if self.replicas > 1 else None

    def compile(self, step: Any) -> Any:
        """Compile a step that returns the new value of its first argument, whose memory is donated."""
        placement = {"out_shardings": self._replicated} if self._replicated else {}
        return jax.jit(step, donate_argnums=0, **placement)

    def convert_batch(self, batch: Any) -> Any:
        return map_leaves(lambda leaf: leaf if isinstance(leaf, jax.Array) else to_numpy(leaf), batch)

    def placed(self, batches: Iterable[Any]) -> Iterable[Any]:
        return map(partial(_spread, self._by_rows), batches) if self._by_rows else batches

    def replicate(self, tree: Any) -> Any:
        """Return a copy on every device, whose leaves share no memory and so can be donated."""
        copy = jax.tree.map(np.array, tree)
        return _spread(self._replicated, copy) if self._replicated else jax.device_put(copy)

    def as_argument(self, tree: Any) -> Any:
        """Return NumPy arrays as a step takes them: replicated, or unchanged for one device, which is faster."""
        return self.replicate(tree) if self._replicated else tree

    def local(self, tree: Any) -> Any:
        """Return this process's copy of replicated arrays."""
        return jax.tree.map(lambda array: array.addressable_data(0), tree) if self._replicated else tree

    def gather(self, value: Any) -> list[Any]:
        if self._is_single_process:
            return [value]
        text = json.dumps([context().rank, value]).encode()
        longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
        # Each new length is compiled anew, so there are few.
        padded = np.frombuffer(text.ljust(max(256, 1 << longest.bit_length())), np.uint8)
        # The rows are in the order of JAX's processes, which a TPU pod numbers in its own way.
        by_rank = dict(json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded))
        return [by_rank[rank] for rank in sorted(by_rank)]

    @contextmanager
    def tracing(self, path: Path) -> Iterator[None]:
        with tempfile.TemporaryDirectory() as scratch:
            with jax.profiler.trace(scratch, create_perfetto_trace=True):
                yield
            trace = json.loads(gzip.decompress(next(Path(scratch).rglob("perfetto_trace.json.gz")).read_bytes()))
        # JAX ends the list with an empty event, which Perfetto reports as an error in the import.
        path.write_text(json.dumps({**trace, "traceEvents": list(filter(None, trace["traceEvents"]))}))

    def operation(self, event: Mapping[str, Any]) -> str | None:
        return event["name"] if "hlo_op" in event.get("args", ()) else None


def _spread(sharding: NamedSharding, tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.make_array_from_process_local_data(sharding, np.asarray(leaf)), tree)
