"""Saves a `DataLoader`'s iterator that has worker processes, with each worker's own state.

A worker is sent a question through its queue of tasks, and answers after the batches that it owes. Those are kept for
the loader to take, and are saved with it. So a resume loads no batch twice, and each worker's generators go on exactly.
"""

from __future__ import annotations

import copy
import functools
import pickle
import sys
from collections import deque
from collections.abc import Sequence
from types import FrameType
from typing import Any

from hostler._core.frameworks.patches import torch as patches
from hostler._core.integrations import generators
from hostler._core.resumable.state import memory, parts, pickled, restoring
from hostler._core.resumable.state.capturing import Capture
from hostler._core.resumable.state.nodes import MismatchError, Parts, Root, UnsavableError
from hostler._core.resumable.state.variables import locals_of, set_locals

_QUESTION, _ANSWER = "hostler: question", "hostler: answer"
_OF_THE_PROCESS = frozenset(
    {
        *("_worker_result_queue", "_worker_pids_set", "_shutdown", "_workers_done_event", "_index_queues", "_workers"),
        *("_data_queue", "_pin_memory_thread", "_pin_memory_thread_done_event", "_pg"),
    }
)
_OF_A_WORKER = ("fetcher", "dataset", "collate_fn", "iteration_end")

_usual_loop: Any = None
_usual_get: Any = None


def hook(module: Any) -> None:
    """Call this with `torch.utils.data.dataloader`, before a loader has started its workers."""
    global _usual_loop, _usual_get
    if not patches.LOADER_WORKERS.applies():
        return
    kind, worker = module._MultiProcessingDataLoaderIter, module._utils.worker
    usual_init, _usual_get, _usual_loop = kind.__init__, kind._get_data, worker._worker_loop

    @functools.wraps(usual_init)
    def init(self: Any, loader: Any) -> None:
        self._hostler_received, self._hostler_loader = deque(), copy.copy(loader)
        self._hostler_loader._iterator = None  # A cycle would keep the workers alive.
        usual_init(self, loader)

    def get_data(self: Any) -> Any:
        return self._hostler_received.popleft() if self._hostler_received else _usual_get(self)

    kind.__init__, kind._get_data, worker._worker_loop = init, get_data, worker_loop
    parts.describers[parts.full_name(kind)] = _parts_of
    restoring.builders["loader"] = _new


def _parts_of(iterator: Any) -> Parts:
    own = {name: value for name, value in vars(iterator).items() if name not in _OF_THE_PROCESS}
    return Parts("loader", None, list(own.values()), list(own), {"has_ended": iterator._shutdown})


def ask_workers(capture: Capture) -> None:
    """Add the workers' states to the graph. `receive_owed` must have been called before it was made."""
    large = {each.signature() for each in capture.blocks if each.size >= memory.LARGE_BYTES and each.device == "cpu"}
    large |= {found for index in capture.pickled if (found := pickled.signature(capture.objects[index]))}
    for index, node in enumerate(capture.graph.nodes):
        if node.kind == "loader":
            node.data["workers"] = _ask(capture.objects[index], "save", large)
            for answer in node.data["workers"].values():
                if isinstance(answer, str):
                    raise UnsavableError(f"in the workers of `{capture.graph.name_of(index)}`, {answer}")


def receive_owed(capture: Capture) -> bool:
    """Wait for the batches that workers are loading. Return whether there were any, so that the graph is outdated."""
    iterators = [capture.objects[index] for index, node in enumerate(capture.graph.nodes) if node.kind == "loader"]
    before = sum(len(each._hostler_received) for each in iterators)
    for iterator in iterators:
        _ask(iterator, "wait", None)
    return sum(len(each._hostler_received) for each in iterators) > before


def _ask(iterator: Any, what: str, given: Any) -> dict[int, Any]:
    running = [] if iterator._shutdown else range(iterator._num_workers)
    running = [number for number in running if iterator._persistent_workers or iterator._workers_status[number]]
    for number in running:
        iterator._index_queues[number].put((_QUESTION, what, given[number] if what == "restore" else given))
    answers: dict[int, Any] = {}
    while len(answers) < len(running):
        task, data = _usual_get(iterator)
        if task == _ANSWER:
            answers[data.number] = data.content
        else:
            iterator._hostler_received.append((task, data))
    return answers


def _new(node: Parts) -> tuple[Any, Any]:
    kind = sys.modules["torch.utils.data.dataloader"]._MultiProcessingDataLoaderIter
    iterator = kind.__new__(kind)
    iterator._shutdown = True  # Until it has workers, in case it is dropped.

    def start(values: Sequence[Any]) -> None:
        saved = dict(zip(node.labels, values, strict=True))
        if not node.data["has_ended"]:
            # The workers are to start with no task, and with no draw from the sampler or its generator.
            vars(loader := copy.copy(saved["_hostler_loader"])).update(generator=None, sampler=[])
            vars(loader)["batch_sampler"] = None if loader.batch_sampler is None else []
            kind.__init__(iterator, loader)
        vars(iterator).update(saved)
        for number in () if node.data["has_ended"] else range(iterator._num_workers):
            if number not in node.data["workers"]:  # It had run out of data, and had been ended.
                iterator._index_queues[number].put((_QUESTION, "end", None))
        for problem in filter(None, _ask(iterator, "restore", node.data["workers"]).values()):
            raise MismatchError(f"in a DataLoader's worker, {problem}")

    return iterator, start


class _Answer:
    """PyTorch's thread that pins memory would turn a tuple into a list, and walk it."""

    def __init__(self, number: int, content: Any) -> None:
        self.number, self.content = number, content


def worker_loop(kind: Any, dataset: Any, tasks: Any, results: Any, *others: Any) -> None:
    usual = _usual_loop or sys.modules["torch.utils.data._utils.worker"]._worker_loop  # A spawned one has no hook.
    usual(kind, dataset, _Tasks(tasks, results), results, *others)


class _Tasks:
    """A worker's queue of tasks, which answers our questions among them."""

    def __init__(self, tasks: Any, results: Any) -> None:
        self._tasks, self._results = tasks, results

    def get(self, timeout: float) -> Any:
        while type(task := self._tasks.get(timeout=timeout)) is tuple and task[0] == _QUESTION:
            frame, (_, what, given) = sys._getframe(1), task
            if what == "end":
                set_locals(frame, {"iteration_end": True})
                return None
            content: bytes | str | None = None
            try:
                if what == "save":
                    content = _save(frame, given)
                elif what == "restore":
                    _restore(frame, given)
            except Exception as error:
                content = str(error) if isinstance(error, UnsavableError | MismatchError) else repr(error)
            self._results.put((_ANSWER, _Answer(frame.f_locals["worker_id"], content)))
        return task


def _variables_in(frame: FrameType) -> dict[Root, Any]:
    own = locals_of(frame)
    return {(0, name): own[name] for name in _OF_A_WORKER} | {(1, "worker_info"): frame.f_globals["_worker_info"]}


def _save(frame: FrameType, inherited: set[str | None]) -> bytes:
    """What is large, and looks as it does in the loader's process, is left out: a new worker inherits it again."""
    describer = parts.Describer()
    while True:
        capture, walked = Capture(describer).add({"read": _variables_in(frame)}), len(describer.walked)
        kept = {index: pickled.signature(capture.objects[index]) for index in capture.pickled}
        kept = {index: each for index, each in kept.items() if each in inherited}
        try:
            pickles = capture.dumps([index for index in capture.pickled if index not in kept])
            break
        except Exception:
            if len(describer.walked) == walked:
                raise
    if elsewhere := [each for each in capture.blocks if each.device != "cpu"]:
        raise UnsavableError(f"`{capture.graph.name_of(elsewhere[0].node)}` is on a GPU, and cannot be read there")
    blocks = [own if (own := each.signature()) in inherited else bytes(next(each.pieces())) for each in capture.blocks]
    return pickled.dumps((capture.graph, capture.views, blocks, kept, pickles, generators.host_states()), {})


def _restore(frame: FrameType, saved: bytes) -> None:
    graph, views, blocks, kept, pickles, states = pickle.loads(saved)
    live, modules = _variables_in(frame), parts.users_modules()
    live |= {(scope, name): modules[scope][name] for scope, name in graph.roots if name in modules.get(scope, ())}
    capture = Capture(parts.Describer()).add({"unused": live})
    large: dict[Any, list[Any]] = {}
    for each in capture.blocks:
        large.setdefault(each.signature() if each.size >= memory.LARGE_BYTES else None, []).append(each)
    for index in capture.pickled:
        large.setdefault(pickled.signature(capture.objects[index]), []).append(capture.objects[index])

    def take(signature: str) -> Any:
        if not (found := large.get(signature)):
            raise MismatchError("the data set is not as it was")
        return found.pop(0) if len(found) > 1 else found[0]

    originals = {number: take(content) for number, content in enumerate(blocks) if isinstance(content, str)}

    def block(number: int) -> Any:
        return originals[number].as_tensor() if number in originals else memory.from_bytes(blocks[number])

    contents = restoring.Contents(views, block, pickles, {index: take(each) for index, each in kept.items()})
    for (scope, name), value in restoring.Restoration(graph, contents).restore(live, list(graph.roots)).items():
        if scope == 0:
            set_locals(frame, {name: value})
        else:
            (frame.f_globals if scope == 1 else modules[str(scope)])["_worker_info" if scope == 1 else name] = value
    generators.restore(states)
