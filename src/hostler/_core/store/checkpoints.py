"""A folder of checkpoints, each of which appears complete or not at all."""

from __future__ import annotations

import errno
import os
import re
import shutil
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from hostler._core.errors import UsageError
from hostler._core.store import integrity
from hostler._core.store.files import link_tree, shown_path, sync, sync_tree

# A `state` is what `hostler.checkpoint` pickled; a `folder` is filled by the user or a framework.
Kind = Literal["state", "folder"]

_NAME = re.compile(r"(?P<serial>\d+)-(?P<kind>state|folder)(?:-step(?P<step>-?\d+))?")
_DRAFT_PREFIX = ".draft-"

_warned_of: set[Path] = set()


@dataclass(frozen=True)
class Checkpoint:
    """A committed checkpoint, as its name describes it."""

    path: Path
    serial: int  # The order of saving: steps may repeat, or go back.
    kind: str
    step: int | None


@dataclass(frozen=True)
class Checkpoints:
    """A `checkpoints/` folder. A checkpoint is written as a draft, and committed by renaming that."""

    path: Path

    @property
    def best(self) -> Checkpoints:
        """Where the best is kept, as hard links, so that rotation can delete the original."""
        return Checkpoints(self.path / "best")

    @property
    def initial(self) -> Checkpoints:
        """Where those of `--init-from` are kept."""
        return replace(self, path=self.path / "initial")

    def names(self) -> list[str]:
        try:
            return os.listdir(self.path)
        except (FileNotFoundError, NotADirectoryError):  # The program may have a file of that name.
            return []

    def committed(self, kind: Kind | None = None) -> list[Checkpoint]:
        """Return the committed checkpoints, oldest first."""
        matches = [match for name in self.names() if (match := _NAME.fullmatch(name))]
        found = [
            Checkpoint(self.path / m[0], int(m["serial"]), m["kind"], int(m["step"]) if m["step"] else None)
            for m in matches
            if kind in (None, m["kind"])
        ]
        return sorted(found, key=lambda checkpoint: (checkpoint.serial, checkpoint.step or 0))

    def latest(self, kind: Kind | None = None) -> Checkpoint | None:
        found = self.committed(kind)
        return found[-1] if found else None

    def latest_intact(self, kind: Kind | None = None, up_to: int | None = None) -> Checkpoint | None:
        """Return the checkpoint to read: the latest that is not damaged, of those up to a serial number.

        It warns of each that it passes over. If all are damaged it raises, since starting over would rotate them away.
        """
        found = [each for each in self.committed(kind) if up_to is None or each.serial <= up_to]
        for checkpoint in reversed(found):
            if (damage := self.damage(checkpoint.path)) is None:
                return checkpoint
            if checkpoint.path.name not in self.names():  # It was rotated away meanwhile.
                return self.latest_intact(kind, up_to)
            if checkpoint.path not in _warned_of:
                _warned_of.add(checkpoint.path)
                text = f"{shown_path(checkpoint.path)} is damaged, and is passed over: {damage}"
                print(f"hostler: warning: {text}", file=sys.stderr)
        if found:
            raise UsageError(
                f"every checkpoint in {shown_path(self.path)} is damaged; restore one, or delete them to start over"
            )
        return None

    def damage(self, checkpoint: Path) -> str | None:
        """Return what is wrong with a committed checkpoint, or None. `RemoteCheckpoints` asks the launcher."""
        return integrity.damage(checkpoint)

    def draft_path(self, label: str) -> Path:
        return self.path / f"{_DRAFT_PREFIX}{label}"

    def draft(self, label: str) -> Path:
        """Return a folder to fill, which readers ignore until `commit`."""
        path = self.draft_path(label)
        path.mkdir(parents=True, exist_ok=True)
        return path

    def commit(
        self,
        draft: Path,
        kind: Kind,
        step: int | None,
        *,
        is_best: bool = False,
        keep: int = 0,
        spare: Collection[Path] = (),
        is_synced: bool = False,
    ) -> Path:
        """Make a draft the latest checkpoint, durably, and return its path. Every save ends here.

        It raises `UnfinishedSaveError` for a folder that is still being written. With `is_best` the draft is also kept
        as the best. `keep` and `spare` are for `rotate`. `is_synced` says that its writers have put it on the disk.
        """
        if kind == "folder":
            integrity.check_finished(draft)
        if not is_synced:
            sync_tree(draft)
        if is_best:
            with self.best.writing(kind, step, keep=1) as copy:
                link_tree(draft, copy)
        path = self._rename_to_next(draft, kind, step)
        sync(self.path)
        self.rotate(kind, keep, spare)
        return path

    def _rename_to_next(self, draft: Path, kind: Kind, step: int | None) -> Path:
        while True:
            last = self.latest()
            name = f"{last.serial + 1 if last else 0:06}-{kind}" + ("" if step is None else f"-step{step}")
            if kind == "folder":
                integrity.record_sizes(draft, self.path / name)
            try:
                return draft.rename(self.path / name)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # Else another writer has just taken the name.
                    raise

    @contextmanager
    def writing(
        self, kind: Kind, step: int | None, *, is_best: bool = False, keep: int = 0, spare: Collection[Path] = ()
    ) -> Iterator[Path]:
        """Give one writer a draft, and commit it if the block raises nothing."""
        draft = self.draft(os.urandom(6).hex())
        try:
            yield draft
            self.commit(draft, kind, step, is_best=is_best, keep=keep, spare=spare)
        except integrity.UnfinishedSaveError:
            raise  # Its saver may still be writing there.
        except BaseException:
            shutil.rmtree(draft, ignore_errors=True)
            raise

    @contextmanager
    def writing_state(
        self, step: int | None, *, is_best: bool = False, keep: int = 0, spare: Collection[Path] = ()
    ) -> Iterator[integrity.ChecksummedFile]:
        """Like `writing`, but give the file of a state."""
        with (
            self.writing("state", step, is_best=is_best, keep=keep, spare=spare) as draft,
            integrity.writing_state(draft) as file,
        ):
            yield file

    @contextmanager
    def filling(self, draft: Path) -> Iterator[Path]:
        """Let one of several writers add its part to a draft."""
        yield draft
        sync_shared(draft)

    def rotate(self, kind: Kind, keep: int, spare: Collection[Path] = ()) -> None:
        """Delete all but the `keep` latest of a kind and those to spare. Zero keeps all."""
        for old in self.committed(kind)[:-keep] if keep else ():
            if old.path not in spare:
                self._delete(old)

    def delete_all(self) -> None:
        """Delete every checkpoint, the best included. What the program has put in the folder by itself stays."""
        for store in (self.best, self):
            for checkpoint in store.committed():
                store._delete(checkpoint)
            store.discard_drafts()
            for folder in (store.path / integrity.SIZES, store.path):
                with suppress(OSError):
                    folder.rmdir()

    def _delete(self, checkpoint: Checkpoint) -> None:
        # Renamed first, so that a half-deleted checkpoint never looks committed.
        with suppress(FileNotFoundError):
            shutil.rmtree(checkpoint.path.rename(self.draft_path(os.urandom(6).hex())))
        integrity.forget_sizes(checkpoint.path)

    def set_aside(self, draft: Path) -> None:
        """Keep a draft that was refused, under a name that is neither read nor deleted."""
        with suppress(OSError):
            draft.rename(self.path / f"uncommitted-{os.urandom(4).hex()}")

    def discard_drafts(self) -> None:
        """Delete what killed writers left. Call it only while nobody writes."""
        for draft in self.path.glob(f"{_DRAFT_PREFIX}*"):
            shutil.rmtree(draft, ignore_errors=True)


def sync_shared(folder: Path) -> None:
    """Put on the disk what this process has written in a folder that other ranks are writing in too."""
    with suppress(FileNotFoundError):  # Another has renamed a file of its own.
        sync_tree(folder)


def serial_of(checkpoint: Path) -> int:
    return int(checkpoint.name.partition("-")[0])
