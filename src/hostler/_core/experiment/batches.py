"""Batching, shuffling and sharding of an Experiment's data, in an order that can be resumed."""

from __future__ import annotations

import os
import pickle
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, cycle, islice
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from hostler._core.errors import UsageError
from hostler._core.experiment.engine import Engine, derive_seed
from hostler._core.experiment.experiment import Experiment, Mode
from hostler._core.experiment.nests import count_rows, leaves, map_leaves, take_rows, to_numpy
from hostler._core.worker.api import context

_ROWS_SHUFFLED_AT_ONCE = 1 << 15

_BATCHES_IF_ENDLESS = 100
_MOST_FINITE_BATCHES = 10_000  # An iterable of unknown length that has more is taken to be endless.

_BLOCK_BYTES = 1 << 18  # Small enough to stay in a processor's cache.


@dataclass
class Position:
    """How far training has read the data. Checkpoints hold it."""

    epoch: int = 0
    batch: int = 0  # Batches of this epoch that have been given out.


class Batches:
    """The batches of one mode's data, for one worker. `ActionContext.batches` creates it.

    All workers load the same data in the same order, and each takes its shard of every batch.
    """

    def __init__(self, experiment: Experiment, engine: Engine, mode: Mode, seed: int, loaders: int = 0) -> None:
        self._experiment, self._engine, self._mode, self._seed = experiment, engine, mode, seed
        self._rank, self._workers = context().rank, context().world_size
        self._source = f'{type(experiment).__name__}.load_data("{mode}")'
        self._shuffler = np.random.Generator(np.random.Philox(abs(seed)))
        self._first_state: Any = self._shuffler.bit_generator.state
        self._orders: dict[int, NDArray[Any]] = {}  # By epoch.
        self.is_endless: bool | None = None  # Known once an evaluation has had to find out.
        collate = getattr(experiment, "collate", None)
        with engine.keeping_generators():
            self._rows = as_rows(self._load(epoch=0), self._source, collate if callable(collate) else None)
        self.loaders = loaders if self._rows and self._rows.is_dataset else 0
        if self._rows and not self._rows.count:
            raise UsageError(f"{self._source} has no examples")

    @property
    def size(self) -> int | None:
        """The number of examples, where it is known."""
        return self._rows.count if self._rows else None

    @property
    def steps_per_epoch(self) -> int | None:
        return self._rows.count // self._training_batch_size(self._rows) if self._rows else None

    def sample(self) -> Any:
        """Return the first batch, unsharded and in NumPy."""
        with self._engine.keeping_generators():
            first = self._rows.take(next(self._in_order(self._rows))) if self._rows else next(self._stream(epoch=0))
            return map_leaves(to_numpy, first)

    def full_batches(self) -> Iterator[Any]:
        """Yield one pass over the data in its own order, unsharded."""
        if self._rows:
            return self._read(self._rows.take, list(self._in_order(self._rows)))
        return self._stream(epoch=0)

    def for_training(self, position: Position, until_epoch: int | None = None) -> Iterator[Any]:
        """Yield this worker's part of each batch from a position on, and keep that position up to date."""
        while until_epoch is None or position.epoch < until_epoch:
            for batch in self._shuffled(self._rows, position) if self._rows else self._replayed(position):
                position.batch += 1
                yield batch
            if not position.batch:
                raise UsageError(f"{self._source} has no batch with an example for each device")
            position.epoch, position.batch = position.epoch + 1, 0

    def for_evaluation(self, limit: int | None) -> Iterator[tuple[Any, Any, int]]:
        """Yield, for each batch: this worker's part, the rows left over, and the full batch's size.

        Rows are left over when the devices cannot share a batch evenly. Every device then gets a copy of
        them, so that all take the same steps. Either part may be None.

        A `limit` of 0 takes all batches. So does None, unless the data turns out to be endless.
        """
        if rows := self._rows:

            def read_own(numbers: NDArray[Any]) -> tuple[Any, Any, int]:
                own, rest = (None if part is None else rows.take(part) for part in self._divide(numbers))
                return own, rest, len(numbers)

            yield from self._read(read_own, list(islice(self._in_order(rows), limit or None)))
            return
        for batch in self._until_it_ends() if limit is None else islice(self._stream(epoch=0), limit or None):
            own, rest = self._divide(batch)
            yield None if own is None else self._engine.convert_batch(own), rest, count_rows(batch)

    def _until_it_ends(self) -> Iterator[Any]:
        """Yield all batches of an iterable, or the first ones of an endless one."""
        for number, batch in enumerate(self._stream(epoch=0)):
            if number == _BATCHES_IF_ENDLESS:
                if self.is_endless is None:
                    with self._engine.keeping_generators():
                        self.is_endless = _is_endless(self._load(epoch=0))
                if self.is_endless:
                    return
            yield batch

    def _divide(self, batch: Any) -> tuple[Any, Any]:
        size = count_rows(batch)
        even = size - size % self._engine.replicas
        own = take_rows(batch, self._part(even)) if even else None
        return own, map_leaves(self._for_each_device, take_rows(batch, slice(even, None))) if even < size else None

    def _read(self, take: Callable[[Any], Any], batches: Any, epoch: int = 0, first: int = 0) -> Iterator[Any]:
        """Call `take` on each batch's row numbers, in the loader workers if there are any.

        There each batch has its own seed, so neither a resume nor their number changes an augmentation.
        """
        if not self.loaders:
            return map(take, batches)

        def load(number: int) -> Any:
            self._engine.seed_loader(derive_seed(self._seed, epoch, self._rank, first + number))
            return take(batches[number])

        return load_in_processes(load, len(batches), self.loaders)

    def _load(self, epoch: int) -> Any:
        # Seeded alike on all workers and in every run, so that they all see the same data.
        self._engine.seed(derive_seed(self._seed, epoch))
        return self._experiment.load_data(self._mode)

    def _stream(self, epoch: int) -> Iterator[Any]:
        batches = iter(self._load(epoch))
        first = list(islice(batches, 1))  # Shufflers draw their seed only now.
        if not first:
            raise UsageError(f"{self._source} has no batches: return a new iterable on each call")
        count_rows(first[0])
        return chain(first, batches)

    def _in_order(self, rows: Rows) -> Iterator[Any]:
        size = self._experiment.batch_size
        return (np.arange(start, min(start + size, rows.count)) for start in range(0, rows.count, size))

    def _shuffled(self, rows: Rows, position: Position) -> Iterator[Any]:
        if position.epoch not in self._orders:
            # Short epochs are shuffled many at a time: alone, between steps, each takes several times as long.
            epochs = range(position.epoch, position.epoch + max(_ROWS_SHUFFLED_AT_ONCE // max(rows.count, 1024), 1))
            self._orders = {epoch: self._order(rows, epoch) for epoch in epochs}
        left = self._orders[position.epoch][position.batch :]
        return self._read(rows.take, left, position.epoch, position.batch) if self.loaders else rows.take_each(left)

    def _order(self, rows: Rows, epoch: int) -> NDArray[Any]:
        """Return this worker's row numbers, with a line for each batch."""
        size = self._training_batch_size(rows)
        # Each epoch has a section of one stream: seeding a new generator costs as much as a tiny model's step.
        self._first_state["state"]["counter"][-1] = epoch
        self._shuffler.bit_generator.state = self._first_state
        order = self._shuffler.permutation(rows.count)
        # A short last batch is left out: it would compile the step again, and may not divide.
        return order[: rows.count - rows.count % size].reshape(-1, size)[:, self._part(size)]

    def _replayed(self, position: Position) -> Iterator[Any]:
        """Return the rest of an iterable's epoch. It cannot seek, so replay it under the same seed and skip batches."""
        if not position.batch:
            batches = self._sharded(self._stream(position.epoch))
            if self._rank:  # The data has its seed; dropout should differ between workers.
                self._engine.seed_frameworks(derive_seed(self._seed, position.epoch, self._rank))
        else:
            with self._engine.keeping_generators():
                batches = self._sharded(self._stream(position.epoch))
                for _ in islice(batches, position.batch):
                    pass
        return map(self._engine.convert_batch, batches)

    def _sharded(self, batches: Iterator[Any]) -> Iterator[Any]:
        replicas = self._engine.replicas
        if replicas == 1:
            return batches
        sized = ((batch, count_rows(batch) // replicas * replicas) for batch in batches)
        return (take_rows(batch, self._part(even)) for batch, even in sized if even)

    def _training_batch_size(self, rows: Rows) -> int:
        size, replicas = self._experiment.batch_size, self._engine.replicas
        if size % replicas:
            better = size - size % replicas + replicas
            raise UsageError(f"{replicas} devices cannot share a batch of {size}: use --batch-size {better}")
        if rows.count < replicas:
            raise UsageError(f"{self._source} has {rows.count} examples for {replicas} devices: use fewer")
        return min(size, rows.count - rows.count % replicas)

    def _part(self, size: int) -> slice:
        each = size // self._workers
        return slice(self._rank * each, (self._rank + 1) * each)

    def _for_each_device(self, leaf: Any) -> Any:
        return np.concatenate([to_numpy(leaf)] * (self._engine.replicas // self._workers))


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


def _is_endless(data: Any) -> bool:
    """Ask an iterable for its length, or else count its batches."""
    if isinstance(data, cycle):
        return True
    if callable(cardinality := getattr(data, "cardinality", None)) and (count := int(cardinality())) != -2:
        return count == -1  # For tf.data, -1 is infinite and -2 unknown.
    with suppress(TypeError):
        len(data)
        return False
    return any(True for _ in islice(data, _MOST_FINITE_BATCHES, _MOST_FINITE_BATCHES + 1))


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


def load_in_processes(load: Callable[[int], Any], count: int, processes: int) -> Iterator[Any]:
    """Yield `load(0)` to `load(count - 1)`, computed by processes that end with this generator.

    The processes take turns. Each waits while its pipe is full, which limits how far it reads ahead.

    `multiprocessing` would not do: it waits at exit for processes that are still reading ahead, and a pool's processes
    outlive a parent that is killed. Threads would share the global generators, so no augmentation could be repeated.
    """
    processes, parent = min(processes, count), os.getpid()
    readers: list[Connection] = []
    children: list[int] = []
    try:
        for first in range(processes):
            reader, writer = Pipe(duplex=False)
            readers.append(reader)
            with writer:
                if not (child := _fork()):
                    _serve(load, range(first, count, processes), writer, readers)
                children.append(child)
        for number in range(count):
            yield _receive(readers[number % processes])
    finally:
        for child in children if os.getpid() == parent else ():  # A later fork has a copy of this generator.
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
        for reader in readers:
            reader.close()


def _fork() -> int:
    sys.stdout.flush()
    with warnings.catch_warnings():
        # JAX and Python warn of any fork beside threads. These processes run only the dataset's code.
        warnings.filterwarnings("ignore", r".*fork\(\)")
        return os.fork()


def _serve(load: Callable[[int], Any], numbers: range, writer: Connection, readers: list[Connection]) -> NoReturn:
    try:
        # A terminal or a scheduler signals all processes, and the parent needs batches until it has stopped.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, signal.SIG_IGN)
        for reader in readers:  # Now a write fails once the parent has gone.
            reader.close()
        for batch in numbers:
            writer.send_bytes(pickle.dumps((load(batch), None), pickle.HIGHEST_PROTOCOL))
    except Exception as error:
        writer.send_bytes(pickle.dumps((_pickled(error), traceback.format_exc())))
    finally:
        os._exit(0)


def _pickled(error: Exception) -> bytes:
    try:
        pickle.loads(data := bytes(cloudpickle.dumps(error)))
    except Exception:
        return pickle.dumps(RuntimeError(repr(error)))
    return data


def _receive(reader: Connection) -> Any:
    try:
        value, failure = pickle.loads(reader.recv_bytes())
    except (EOFError, OSError):
        raise RuntimeError(
            "a loader worker died: if memory ran out, use fewer --loader-workers; 0 shows a crash in the dataset"
        ) from None
    if failure:
        raise pickle.loads(value) from RuntimeError(f"in a loader worker:\n{failure}")
    return value
