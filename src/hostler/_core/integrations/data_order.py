"""Brings a training's data back to where it was at a save, by going through the earlier epochs again.

Saving a loader's state would not do: it lies in generators, in other processes and in the user's own samplers. Going
through it again restores all of that, given the global generators' states at the moments when it may draw from them.
`Loading` says which batches have to be loaded for it. The others are only counted.
"""

from __future__ import annotations

import json
import os
import select
import signal
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from hostler._core.frameworks.patches import torch as patches
from hostler._core.integrations import generators
from hostler._core.integrations.digests import digest, spread
from hostler._core.integrations.users_code import users_globals

Sources = Sequence[tuple[Any, Any]]  # Data sets, each with its collate function.
# What loading an example depends on, besides its index: nothing, the global generators, or what was loaded before.
Loading = Literal["nothing", "generators", "history"]

_MOST_MARKED_EPOCHS = 100  # The marks of one take some tens of KB.
_LOOKAHEAD = 2  # How many of the last batches are loaded exactly as they were. A loader may be one ahead.
_EXAMPLES, _PROBE_SECONDS = 32, 30


@dataclass
class Epoch:
    number: int
    marks: dict[str, generators.States] = field(default_factory=dict)  # The generators at moments of its start.
    batches: int = 0  # How many were asked for.


class DataOrder:
    """One training's way through its data. `loaders` are PyTorch's, and `others` those of the validation."""

    def __init__(
        self, on_progress: Callable[[], object], loaders: Sequence[Any] = (), others: Sequence[Any] = ()
    ) -> None:
        self.epochs: list[Epoch] = []
        self.was_loaded = False
        generators.follow_globals(users_globals())
        given = (getattr(each, "generator", None) for each in (*loaders, *others))
        self.own_generators = [each for each in given if hasattr(each, "get_state")]
        self._before_last = deque[generators.States](maxlen=_LOOKAHEAD)
        self._on_progress, self._loaders = on_progress, loaders

    def begin_epoch(self, number: int) -> None:
        self.epochs.append(Epoch(number))
        self._before_last.clear()
        if len(self.epochs) > _MOST_MARKED_EPOCHS:
            self.epochs[-_MOST_MARKED_EPOCHS].marks = {}

    def mark(self, moment: str) -> None:
        self.epochs[-1].marks[moment] = generators.host_states(self.own_generators)

    def before_batch(self) -> None:
        epoch = self.epochs[-1]
        self._before_last.append(generators.host_states(self.own_generators))
        if "first batch" not in epoch.marks:
            epoch.marks["first batch"] = self._before_last[-1]
        epoch.batches += 1

    def state(self) -> dict[str, Any]:
        return {"epochs": [vars(each) for each in self.epochs], "before_last": list(self._before_last)}

    def load(self, state: Mapping[str, Any]) -> None:
        self.epochs, self.was_loaded = [Epoch(**each) for each in state["epochs"]], True
        self._before_last.extend(state["before_last"])

    def go_to(self, epoch: Epoch, moment: str) -> None:
        generators.restore(epoch.marks.get(moment), self.own_generators)

    def take_batches(self, epoch: Epoch, take: Callable[[], object]) -> None:
        """Call `take` once for each batch of the epoch, or until it raises `StopIteration`."""
        self.go_to(epoch, "first batch")
        last = list(self._before_last) if epoch is self.epochs[-1] else []
        with suppress(StopIteration):
            for left in range(epoch.batches, 0, -1):
                if left <= len(last):
                    generators.restore(last[-left], self.own_generators)
                take()
                self._on_progress()

    def skipping(self, epoch: Epoch, goes_on: bool, loading: Loading) -> AbstractContextManager[None]:
        """Return a context in which PyTorch's loaders leave out the loading that later batches do not depend on.

        The training `goes_on` in this epoch, or else has left it.
        """
        loaders = self._loaders
        has_workers = any(getattr(each, "num_workers", 0) for each in loaders)
        if loading == "generators" and has_workers:
            is_needed = goes_on or any(getattr(each, "persistent_workers", False) for each in loaders)
        else:
            is_needed = loading == "history"
        if is_needed or (goes_on and len(loaders) > 1) or not all(map(patches.can_skip_loading, loaders)):
            return nullcontext()
        return patches.skipping_loading(epoch.batches - _LOOKAHEAD if goes_on else sys.maxsize)


@dataclass(frozen=True)
class Probe:
    """What loading some of the examples has shown."""

    examples: str | None = None  # A digest of their parts that are the same each time.
    loading: Loading = "history"
    stream: str | None = None  # A digest of all of them, at their first loading.

    def needs(self, earlier_stream: str | None) -> Loading:
        """If the examples are random and differ from an earlier attempt's, there is no history to repeat."""
        return "nothing" if self.loading == "history" and self.stream != earlier_stream else self.loading


def probe(*groups: Sources) -> list[Probe]:
    """Load examples of each group of data sets, such as the training's and the validation's. A stream's are left alone.

    It happens in a fork, since loading may change a state that the training depends on.
    """
    stream = sys.modules["torch"].utils.data.IterableDataset
    indexed = {
        number: group
        for number, group in enumerate(groups)
        if group and not any(isinstance(data, stream) or data is None for data, _ in group)
    }
    answers, found = _load_in_fork(indexed) if indexed else {}, [Probe()] * len(groups)
    for number, group in indexed.items():
        # A fork cannot use tensors that are on a GPU.
        tensors = [getattr(data, "tensors", data if isinstance(data, list) else None) for data, _ in group]
        if number in answers:
            found[number] = answers[number]
        elif all(each is not None for each in tensors):
            found[number] = Probe(digest(tensors), "generators")
    return found


def _load_in_fork(groups: Mapping[int, Sources]) -> dict[int, Probe]:
    readable, writable = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About threads. A fork that hangs is killed below.
        child = os.fork()
    if not child:
        try:
            os.dup2(silent := os.open(os.devnull, os.O_WRONLY), 1)
            os.dup2(silent, 2)
            sys.modules["torch"].set_num_threads(1)
            for number, group in groups.items():
                answer = None
                with suppress(Exception):
                    answer = _load_twice(group)
                os.write(writable, json.dumps([number, answer]).encode() + b"\n")
        finally:
            os._exit(0)
    os.close(writable)
    lines = b""
    try:
        while lines.count(b"\n") < len(groups) and select.select([readable], [], [], _PROBE_SECONDS)[0]:
            if not (more := os.read(readable, 4096)):
                break
            lines += more
    finally:
        os.close(readable)
        with suppress(OSError):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    return {number: Probe(*answer) for number, answer in map(json.loads, lines.splitlines()) if answer}


def selection(loaders: Sequence[Any]) -> str:
    """Return a digest of which examples the loaders' samplers choose from, or an empty text if they take all."""
    found = []
    for loader in loaders:
        sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
        # Lightning wraps it for several ranks.
        sampler = getattr(getattr(sampler, "dataset", None), "_sampler", sampler)
        for each in (sampler, getattr(sampler, "indices", None), getattr(sampler, "weights", None)):
            if isinstance(each, list | tuple | range) or hasattr(each, "dtype"):
                with suppress(TypeError, ValueError, RuntimeError):  # They are not numbers.
                    found.append(sys.modules["torch"].as_tensor(each))
    return digest(found) if found else ""


def _load_twice(sources: Sources) -> tuple[str, Loading, str]:
    rounds, has_drawn = list[dict[str, list[str]]](), False
    for _ in range(2):
        sys.modules["random"].seed(0)
        sys.modules["torch"].default_generator.manual_seed(0)
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed(0)
        before, parts = _generators_digest(), dict[str, list[str]]()
        for number, (data, collate) in enumerate(sources):
            examples = [data[index] for index in spread(len(data), _EXAMPLES)]
            for name, value in (part for each in examples for part in _named_parts(each)):
                parts.setdefault(f"{number} {name}", []).append(digest(value))
            is_known = rounds and type(data) in (list, tuple)  # Taking its examples runs no code.
            parts[f"{number}"] = rounds[0][f"{number}"] if is_known else [digest([len(data), _whole(data)])]
            with suppress(Exception):  # It may need more of an example than the data set gives, or less.
                parts[f"{number} in a batch"] = [digest(collate(examples[:4]))]
        has_drawn = before != _generators_digest()
        rounds.append(parts)
    same = {name: values for name, values in rounds[0].items() if rounds[1].get(name) == values}
    loading: Loading = "history" if same != rounds[0] else "generators" if has_drawn else "nothing"
    return digest(same), loading, digest(rounds[0])


def _generators_digest() -> str:
    states = generators.host_states()
    return digest([hash(states.pop("random")[1]), states])


def _named_parts(example: Any) -> Iterator[tuple[object, Any]]:
    if isinstance(example, Mapping):
        return iter(example.items())
    return enumerate(example) if isinstance(example, tuple | list) and len(example) <= 16 else iter([("", example)])


def _whole(data: Any) -> object:
    """Return digests that cover every example of a data set in memory, so that a change of one is seen too."""
    if isinstance(data, list | tuple):
        return digest("".join(digest(data[index]) for index in spread(len(data), 20_000)))
    if hasattr(data, "dataset") and hasattr(data, "indices"):
        return _whole(data.dataset), digest(sys.modules["torch"].as_tensor(data.indices))
    if hasattr(data, "with_format") and hasattr(data, "_fingerprint"):  # Of Hugging Face's Datasets.
        return digest({name: repr(column) for name, column in data.with_format(None)[spread(len(data), 2000)].items()})
    if isinstance(getattr(data, "datasets", None), list):
        return [_whole(each) for each in data.datasets]
    held = getattr(data, "tensors", None) or [data, *getattr(data, "__dict__", {}).values()]
    return [digest(each) for each in held if hasattr(each, "dtype") and hasattr(each, "shape")]
