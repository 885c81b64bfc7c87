"""Decide when a checkpoint folder that several ranks fill is complete.

Any of the ranks may take part, and none says beforehand that it will not. So a folder is complete when
all that entered it have left, and each of the others has gone on past it or has never been seen to
take part in one.
"""

from __future__ import annotations

import shutil
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Protocol

from hostler._core.cluster.event_loop import Clock, Timer
from hostler._core.options.durations import format_duration
from hostler._core.store.checkpoints import Checkpoints
from hostler._core.store.integrity import UnfinishedSaveError

PATIENCE = 10.0

Answer = Callable[[str | None], None]  # Gets the problem, if there is one.

_ON_EVERY_RANK = "the state has sharded tensors, so call hostler.checkpoint on every rank"
_DIFFERENT = (
    "the ranks' states have different sharded tensors, so hostler.checkpoint cannot put them together; "
    "save each rank's part in a hostler.checkpoint_folder"
)


class OnLeft(Protocol):
    """Lets a rank go on after the block, with the error if the checkpoint could not be committed."""

    def __call__(self, error: Exception | None = None, /) -> None: ...


@dataclass(eq=False)
class _Draft:
    step: int | None
    path: Path
    entered: set[int] = field(default_factory=set)
    passed: set[int] = field(default_factory=set)
    waiting: list[OnLeft] = field(default_factory=list)
    timer: Timer | None = None
    abandoned: bool = False
    is_refused: bool = False  # Its saver had not finished. What that writes is kept, though never read.
    committed_as: Path | None = None


class FolderCheckpoints:
    """Follows one attempt's ranks through their `checkpoint_folder` blocks, and commits the drafts.

    It works on the disk, so an `Attempt` calls it only on the run's disk thread, and `clock` calls back there.
    """

    def __init__(
        self,
        clock: Clock,
        store: Checkpoints,
        ranks: Collection[int],
        keep: int,
        on_commit: Callable[[int | None], None],
    ) -> None:
        self._clock, self._store, self._keep, self._on_commit = clock, store, keep, on_commit
        self._ranks = set(ranks)
        self._drafts: list[_Draft] = []
        self._inside: dict[int, _Draft] = {}
        self._seen: set[int] = set()
        self._excused: set[int] = set()
        self._count = 0

    def enter(self, rank: int, step: int | None, answer: Callable[[str | OSError], None]) -> None:
        """Record that a rank has entered the block. `answer` gets the name of the draft to fill, or an error."""
        open_to_rank = (d for d in self._drafts if d.step == step and rank not in d.entered | d.passed)
        try:
            draft = next(open_to_rank, None) or self._new_draft(step)
            if draft.committed_as:
                # It was committed without this rank, which was only slow.
                draft.committed_as.rename(draft.path)
                draft.committed_as = None
        except OSError as error:
            answer(OSError(f"cannot make a checkpoint's folder: {error}"))
            return
        self._seen.add(rank)
        self._excused.discard(rank)
        draft.entered.add(rank)
        self._inside[rank] = draft
        answer(draft.path.name)
        for older in self._drafts[: self._drafts.index(draft)]:
            older.passed.add(rank)
            self._settle(older)

    def leave(self, rank: int, answer: OnLeft | None, is_ruined: bool = False) -> None:
        """Record that a rank has left the block. No `answer` means that it raised, and the draft is abandoned."""
        if draft := self._inside.pop(rank, None):
            if answer:
                draft.waiting.append(answer)
            draft.abandoned |= is_ruined or not answer
            self._settle(draft)

    def finish(self, rank: int) -> None:
        """Record that a rank's code has returned, so that no draft waits for it."""
        self._ranks.discard(rank)
        for draft in list(self._drafts):
            self._settle(draft)

    def abandon_all(self) -> None:
        """The gang has failed: what is not complete now never will be."""
        for draft in self._drafts:
            draft.abandoned = True

    def close(self) -> None:
        """The gang has ended. No timer may touch a draft later, since the next attempt uses the same names."""
        for draft in self._drafts:
            if draft.timer:
                draft.timer.cancel()
            if draft.is_refused and any(draft.path.glob("*")):
                self._store.set_aside(draft.path)

    def _new_draft(self, step: int | None) -> _Draft:
        self._count += 1
        self._drafts.append(_Draft(step, self._store.draft(f"shared-{self._count}")))
        return self._drafts[-1]

    def _absent(self, draft: _Draft) -> set[int]:
        return self._ranks - draft.entered - draft.passed

    def _settle(self, draft: _Draft) -> None:
        if draft.committed_as or draft.is_refused or any(each is draft for each in self._inside.values()):
            return
        if draft.abandoned:
            shutil.rmtree(draft.path, ignore_errors=True)
            draft.path.mkdir(exist_ok=True)
            self._release(draft)
        elif not self._absent(draft) - self._excused:
            self._commit(draft)
        elif draft.waiting and not draft.timer:
            draft.timer = self._clock.call_later(PATIENCE, partial(self._lose_patience, draft))

    def _lose_patience(self, draft: _Draft) -> None:
        """Let the waiting ranks go on, committed or not: the absent ones may be waiting for them in a collective."""
        draft.timer = None
        self._excused |= self._absent(draft) - self._seen
        if not self._absent(draft) - self._excused:
            self._settle(draft)
        elif draft not in self._inside.values():
            self._release(draft)

    def _commit(self, draft: _Draft) -> None:
        try:
            draft.committed_as = self._store.commit(draft.path, "folder", draft.step, keep=self._keep, is_synced=True)
        except UnfinishedSaveError as error:
            # A rank that is only slow may be the one that fills it.
            draft.is_refused = not self._absent(draft)
            self._release(draft, error if draft.is_refused or any(draft.path.glob("*")) else None)
            return
        except OSError as error:
            draft.abandoned = True
            self._release(draft, OSError(f"cannot finish the checkpoint: {error}"))
            return
        self._on_commit(draft.step)
        self._release(draft)
        self._drafts = [d for d in self._drafts if not d.committed_as or (d is draft and self._absent(d))]

    def _release(self, draft: _Draft, error: Exception | None = None) -> None:
        if draft.timer:
            draft.timer.cancel()
            draft.timer = None
        while draft.waiting:
            draft.waiting.pop()(error)


class ShardedSaves:
    """Holds each rank of one attempt at its `hostler.checkpoint` until all are there. It is called on the loop."""

    def __init__(self, clock: Clock, patience: float) -> None:
        self._clock, self._patience = clock, patience
        self._waiting: list[tuple[str, Answer]] = []
        self._timer: Timer | None = None
        self._returned: int | None = None

    def arrive(self, is_chief: bool, ranks: int, digest: str, answer: Answer) -> None:
        self._waiting.append((digest, answer))
        if self._returned is not None:
            self.on_returned(self._returned)
        elif len(self._waiting) == ranks:
            self._answer(None if all(each == digest for each, _ in self._waiting) else _DIFFERENT)
        elif is_chief:  # The others wait for it without a limit, as they would while it evaluates.
            problem = f"{_ON_EVERY_RANK}; not all have within the --start-timeout of {format_duration(self._patience)}"
            self._timer = self._clock.call_later(self._patience, lambda: self._answer(problem))

    def on_returned(self, rank: int) -> None:
        self._returned = rank
        self._answer(f"{_ON_EVERY_RANK}; rank {rank} has ended without that")

    def _answer(self, problem: str | None) -> None:
        if self._timer:
            self._timer.cancel()
        while self._waiting:
            self._waiting.pop()[1](problem)
