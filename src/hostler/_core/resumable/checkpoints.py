"""One rank's checkpoints on the disk, and what they leave out because it has not changed.

A checkpoint is a folder with a pickle, and a file for each large block of memory, which is named by its digest. A block
that the checkpoint before has too is a hard link. What the set-up has made and the training has never changed, such as
a data set or frozen weights, is *original*: it is not written at all, since the set-up makes it again.

The pickle names classes of this folder, and has the kinds of `state/parts.py`. A change to either needs a migration.
"""

from __future__ import annotations

import os
import pickle
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from hostler._core.files.fingerprints import Fingerprint
from hostler._core.resumable.clocks import Readings
from hostler._core.resumable.state import memory, pickled
from hostler._core.resumable.state.capturing import Capture
from hostler._core.resumable.state.memory import LARGE_BYTES, Block
from hostler._core.resumable.state.nodes import Graph, MismatchError
from hostler._core.resumable.state.restoring import Contents
from hostler._core.resumable.state.streams import Output
from hostler._core.store import integrity
from hostler._core.store.checkpoints import Checkpoints
from hostler._core.store.files import sync, sync_tree

_PICKLE = "loop.pickle"
_ALWAYS_COPIED = 4 * 1024 * 1024  # So few bytes are not worth taking for unchanged by their samples.


class Save(TypedDict):
    """A checkpoint that all ranks have, as the run's events name it."""

    name: str
    step: int
    training: int  # Its number in the process.
    has_ended: bool


@dataclass(frozen=True)
class Level:
    """One of the loops that a checkpoint is in."""

    chain: tuple[str, ...]
    shown: str
    scalars: dict[str, Any]


@dataclass
class Progress:
    """All of a checkpoint but its objects. It has only plain values, and so can be read before the code has run."""

    levels: list[Level]
    trainings: list[tuple[tuple[str, ...], int]]  # So far: each one's chain, and which visit of its loop it was.
    long_loops: set[tuple[str, ...]]  # Those that train for long, and that can be cut short on the way back.
    readings: Readings
    open_files: list[Output]
    outputs: dict[str, Fingerprint]
    code: dict[str, str]
    facts: dict[str, str] | None  # Of the variables before the first training.
    places: dict[str, str]  # The project's folder, the run's and the working folder.
    python: tuple[int, int]
    has_optimizer: bool
    curve_step: int  # That of the `loop/` metrics.
    originals: dict[str, str] = field(default_factory=dict)  # Their digests, with a variable's name for each.


@dataclass
class Objects:
    graph: Graph
    views: dict[int, tuple[int, int]]
    blocks: list[tuple[str, Any]]  # Each with its device: its bytes if it is small, and else its digest.
    kept: dict[int, str]  # The digests of the `pickled` nodes that are original.
    pickles: tuple[bytes, ...]
    of_libraries: dict[str, Any]


class OutdatedError(Exception):
    """Something large was taken for unchanged by its samples, and was not."""


def large_parts(capture: Capture) -> Iterator[tuple[Any, str, str | None]]:
    """Yield each large block and pickled object, with its variable and its digest."""
    for block in capture.blocks:
        if block.size >= LARGE_BYTES:
            yield block, capture.graph.name_of(block.node), block.digest()
    for index in capture.pickled:
        yield capture.objects[index], capture.graph.name_of(index), pickled.digest(capture.objects[index])


def _key(part: Any) -> str | None:
    return f"{part.signature()} {part.version}" if isinstance(part, Block) else pickled.signature(part)


class RankCheckpoints:
    """Writes and reads the checkpoints in one rank's folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._originals: Counter[str] = Counter()
        self._known: dict[str | None, str] = {}  # The digest that each signature stood for when it was last computed.
        self._misleading: set[str | None] = {None}
        self._latest: Path | None = None
        self._spare: Any = None  # Filling memory again is several times faster than getting new memory.

    def note_originals(self, capture: Capture) -> dict[str, list[Any]]:
        """The set-up has ended. Return what it has made, by digest."""
        found: dict[str, list[Any]] = {}
        for part, _, digest in large_parts(capture):
            if digest:
                found.setdefault(digest, []).append(part)
                self._known[_key(part)] = digest
        self._originals = Counter({digest: len(parts) for digest, parts in found.items()})
        return found

    def prepare(
        self, capture: Capture, progress: Progress, of_libraries: dict[str, Any], in_background: bool
    ) -> Callable[[str], None]:
        """Return the function that writes the checkpoint. `in_background`, the training can go on meanwhile."""
        left, presumed, kept = self._originals.copy(), [], {}
        for index in capture.pickled:
            digest = self._presumed(value := capture.objects[index])
            if digest and not in_background and pickled.digest(value) != digest:
                continue
            if digest and left[digest] > 0:
                left[digest] -= 1
                kept[index], progress.originals[digest] = digest, capture.graph.name_of(index)
                presumed.append((value, _key(value), digest))
        pickles = capture.dumps([index for index in capture.pickled if index not in kept])
        large = [each for each in capture.blocks if each.size >= LARGE_BYTES]
        keys, digests = {each: _key(each) for each in large}, {}
        if in_background:
            digests = {each: digest for each in large if (digest := self._presumed(each))}
            if sum(each.size for each in digests) < _ALWAYS_COPIED:
                digests = {}
            presumed += [(each, keys[each], digest) for each, digest in digests.items()]
        copies = self._copied([each for each in large if each not in digests]) if in_background else {}
        small = {each: b"".join(each.pieces()) for each in capture.blocks if each not in keys}
        graph, views, blocks = capture.graph, capture.views, capture.blocks

        def write(name: str) -> None:
            draft, sources = Checkpoints(self.folder).draft(name), {}
            for block in large:
                source = copies.get(block, block)
                digest = digests[block] = digests.get(block) or source.digest()
                self._known[keys[block]] = digest
                if left[digest] > 0:
                    left[digest] -= 1
                    progress.originals[digest] = graph.name_of(block.node)
                else:
                    sources[digest] = source
            # A digest is either original or in a file.
            progress.originals = {digest: each for digest, each in progress.originals.items() if digest not in sources}
            contents = [(each.device, small[each] if each in small else digests[each]) for each in blocks]
            with (draft / _PICKLE).open("wb") as file:
                pickle.dump(progress, file)
                pickle.dump(Objects(graph, views, contents, kept, pickles, of_libraries), file)
            integrity.record_checksums(draft)
            for digest, source in sources.items():
                self._write_block(draft / digest, source)
            # Only now, so that what was written from the training's own memory is seen to have stayed the same.
            for part, key, digest in presumed if in_background else ():
                if (part.digest() if isinstance(part, Block) else pickled.digest(part)) != digest:
                    self._misleading.add(key)
                    raise OutdatedError
            sync_tree(draft)
            integrity.record_sizes(draft, self.folder / name)
            self._latest = draft.rename(self.folder / name)
            sync(self.folder)

        return write

    def _presumed(self, part: Any) -> str | None:
        return None if (key := _key(part)) in self._misleading else self._known.get(key)

    def _copied(self, blocks: list[Block]) -> dict[Block, Block]:
        size, offset, copies = sum(each.size for each in blocks), 0, {}
        if self._spare is None or len(self._spare) < size:
            self._spare = None
            self._spare = memory.new_bytes(size)
        for block in blocks:
            copies[block] = memory.block_of(self._spare[offset : offset + block.size].copy_(block.as_tensor()))
            offset += block.size
        return copies

    def has_room_to_copy(self, capture: Capture) -> bool:
        size = sum(each.size for each in capture.blocks if each.size >= LARGE_BYTES and not self._presumed(each))
        has = 0 if self._spare is None else len(self._spare)
        return size <= has or size < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 8

    def _write_block(self, path: Path, block: Block) -> None:
        with suppress(OSError):
            if self._latest:
                return os.link(self._latest / path.name, path)
        with path.open("wb") as file:
            file.writelines(block.pieces())
        return None

    def keep_only(self, names: Collection[str]) -> None:
        for path in [*self.folder.glob("*step-*")]:
            if path.name.removesuffix(".next") not in names:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
                integrity.forget_sizes(path)

    def is_intact(self, name: str) -> bool:
        return (self.folder / name / _PICKLE).exists() and integrity.damage(self.folder / name) is None

    def progress_of(self, name: str) -> Progress:
        with (self.folder / name / _PICKLE).open("rb") as file:
            progress: Progress = pickle.load(file)
            return progress

    def load(self, name: str, originals: dict[str, list[Any]]) -> tuple[Objects, Contents]:
        folder = self._latest = self.folder / name
        with (folder / _PICKLE).open("rb") as file:
            progress: Progress = pickle.load(file)
            objects: Objects = pickle.load(file)
        left = {digest: list(originals.get(digest, ())) for digest in progress.originals}

        def original(digest: str) -> Any:
            part = left[digest].pop(0) if left[digest] else None
            if part is None or (part.digest() if isinstance(part, Block) else pickled.digest(part)) != digest:
                raise MismatchError(not_original(progress.originals[digest]))
            return part

        unchanged = {number: original(each) for number, (_, each) in enumerate(objects.blocks) if each in left}

        def block(number: int) -> Any:
            device, content = objects.blocks[number]
            if number in unchanged:
                return unchanged[number].as_tensor()
            if isinstance(content, bytes):
                return memory.from_bytes(content).to(device)
            tensor = memory.new_bytes((folder / content).stat().st_size)
            with (folder / content).open("rb") as file:
                file.readinto(next(memory.block_of(tensor).pieces()))
            if memory.block_of(tensor).digest() != content:
                raise MismatchError(f"{folder / content} does not match its checksum")
            return tensor.to(device)

        kept = {index: original(digest) for index, digest in objects.kept.items()}
        return objects, Contents(objects.views, block, objects.pickles, kept)


def not_original(name: str) -> str:
    return f"`{name}` is not what the first attempt made, and a checkpoint leaves out what a training does not change"


def python_version() -> tuple[int, int]:
    return sys.version_info[:2]
