"""Describes the files of a project so that two runs can be compared, whatever their times and folders."""

import hashlib
import os
import pickle
import re
import types
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any

_TIMES = re.compile(
    r"20\d\d[-_/]?[01]\d[-_/]?[0-3]\d([-_T ]?[0-2]\d[-_:]?[0-5]\d[-_:]?[0-5]\d([.,]\d+)?)?"
    r"|(?<![\d.])[12]\d{9}(\.\d+)?(?!\d)|\d\d:\d\d:\d\d([.,]\d+)?"
)
_DURATIONS = re.compile(r"(?i)\btime:? +[\d.]+s?( \([\d.]+\))?|[\d.]+ ?(ms|s|it/s|/s)\b")


def _digest(content: bytes) -> str:
    return hashlib.sha1(content).hexdigest()[:16]


class _Record:
    """Takes the place of any class or function in a pickle, and keeps what it was given. No code of the pickle runs."""

    def __new__(cls, *arguments: Any, **options: Any) -> "_Record":
        record = super().__new__(cls)
        record.parts = [cls.__name__, arguments, options]
        return record

    def __setstate__(self, state: Any) -> None:
        self.parts.append(state)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.parts.append((key, value))

    def extend(self, values: Any) -> None:
        self.parts.extend(values)


def _plain(value: Any, parents: tuple[int, ...] = ()) -> Any:
    """Return nested lists that do not depend on which equal objects were the same object."""
    if id(value) in parents:
        return "cycle"
    parents += (id(value),)
    if isinstance(value, _Record):
        value = value.parts
    if isinstance(value, dict):
        return sorted(([_plain(key, parents), _plain(each, parents)] for key, each in value.items()), key=repr)
    if isinstance(value, set | frozenset):
        return sorted((_plain(each, parents) for each in value), key=repr)
    if isinstance(value, list | tuple):
        return [_plain(each, parents) for each in value]
    return value.__name__ if isinstance(value, type) else value


def _saved_by_torch(path: Path) -> str:
    with zipfile.ZipFile(path) as archive:
        members = {name.partition("/")[2]: name for name in archive.namelist()}
        if "data.pkl" not in members:
            return repr([(name, _digest(archive.read(name))) for name in archive.namelist()])

        class Reader(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> type:
                return types.new_class(f"{module}.{name}", (_Record,))

            def persistent_load(self, storage: Any) -> Any:
                return storage[1], _digest(archive.read(members[f"data/{storage[2]}"]))

        return repr(_plain(Reader(archive.open(members["data.pkl"])).load()))


def _curves(paths: list[Path]) -> dict[str, list[tuple[int, str]]]:
    """Return what TensorBoard would show of a folder: each tag's points, without those that a restart has purged."""
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog

    curves: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for path in paths:
        content, start = path.read_bytes(), 0
        while (end := start + 16 + int.from_bytes(content[start : start + 8], "little")) <= len(content):
            event, start = Event.FromString(content[start + 12 : end - 4]), end
            if event.session_log.status == SessionLog.START:
                for points in curves.values():
                    points[:] = [point for point in points if point[0] < event.step]
            for value in event.summary.value:
                curves[value.tag].append((event.step, _digest(value.SerializeToString())))
    return {tag: sorted(points) for tag, points in curves.items()}  # Several ranks may write to one folder.


def describe(project: Path, run: Path) -> dict[str, str]:
    """Return a digest for each file, and for each TensorBoard tag. Hostler's own files are left out.

    The number of a log's lines or of a tag's points is an entry of its own. So it is still compared where the values
    depend on the clock.
    """
    found: dict[str, str] = {}

    def masked(text: str) -> str:
        return _TIMES.sub("TIME", text.replace(str(project), "PROJECT"))

    def add(path: Path, value: str, part: str = "") -> None:
        name = masked(str(path.relative_to(project))) + part
        while name in found:
            name += " (another)"
        found[name] = value

    for parent, folders, names in os.walk(project):
        here = Path(parent)
        hidden = [name for name in folders + names if here == run.parent and name.startswith(".")]
        folders[:] = sorted(
            set(folders) - {".git", "__pycache__", *hidden} - ({run.name} if here == run.parent else set())
        )
        events = sorted(here / name for name in names if "tfevents" in name)
        for tag, points in _curves(events).items() if events else ():
            add(here, _digest(repr(points).encode()), f" TensorBoard {tag}")
            add(here, str(len(points)), f" TensorBoard {tag} (points)")
        if not folders and not names:
            add(here, "empty folder")
        for path in sorted({here / name for name in names if name not in hidden} - set(events)):
            content = path.read_bytes()
            if content.startswith(b"PK") and zipfile.is_zipfile(path):
                content = masked(_saved_by_torch(path)).encode()
            elif content.startswith(b"%PDF"):
                content = re.sub(rb"/CreationDate \(.*?\)", b"", content)
            elif b"\0" not in content:
                content = _DURATIONS.sub("DURATION", masked(content.decode("latin-1"))).encode()
                add(path, str(content.count(b"\n")), " (lines)")
            add(path, _digest(content))
    return found


def differences(expected: dict[str, str], found: dict[str, str]) -> dict[str, str]:
    """Return a phrase for each entry that is not the same."""
    phrases = dict.fromkeys(expected.keys() - found.keys(), "is missing")
    phrases |= dict.fromkeys(found.keys() - expected.keys(), "is extra")
    for name in expected.keys() & found.keys():
        if expected[name] != found[name]:
            is_count = name.endswith(("(lines)", "(points)"))
            phrases[name] = f"is {found[name]}, not {expected[name]}" if is_count else "differs"
    return dict(sorted(phrases.items()))
