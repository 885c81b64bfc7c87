"""Reading requirements: for `--build`, as lines that can be installed without the project; and without Hostler."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from hostler._core.errors import UsageError
from hostler._core.options.documents import read_document, read_text

MAX_BYTES = 4 * 1024 * 1024

_INCLUDE = re.compile(r"(?:-([rc])|--(r)equirement|--(c)onstraint)[\s=]*(?!\w+://)([^\s=].*)")
_HOSTLERS_EGG = re.compile(r"#egg=hostler(?![\w.-])")
_NAMED = re.compile(r"(\w[\w.-]*)\s*(?:\[([^\]]*)\])?\s*(?:[<>=!~@;(].*|--.*)?")
_LOCAL = re.compile(r"(?:(?:-e|--editable)[\s=]*)?(?:file:(?://)?)?((?:[./~]|\w[\w.-]*/)[^\[;]*)(?:\[([^\]]*)\])?.*")


@dataclass
class Requirements:
    source: Path
    lines: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)


def find_requirements(*folders: Path) -> Requirements:
    """Read the first folder that has any: its `requirements.txt`, or else its `pyproject.toml`."""
    for folder in folders:
        if (path := folder / "requirements.txt").exists():
            return read_requirements(path)
        if "dependencies" in _project_table(folder):
            reader = _Reader(folder / "pyproject.toml")
            reader.read_project(folder, [], reader.found.lines)
            return reader.found
    raise UsageError(
        f"--build finds no requirements.txt in {folders[0]}, nor dependencies in a pyproject.toml: write one of them"
    )


def read_requirements(path: Path) -> Requirements:
    reader = _Reader(path)
    reader.read_file(path, reader.found.lines)
    return reader.found


def included_files(path: Path) -> list[Path]:
    """Return a requirements file, and all that it includes as requirements or as constraints."""
    found = [path]
    for file in found:
        names = (match[4].strip("'\"") for line in _lines_of(file) if (match := _INCLUDE.fullmatch(line)))
        found += {Path(os.path.normpath(file.parent / name)): None for name in names}.keys() - found
    return found


def lines_without_hostler(path: Path) -> str:
    """Return the text of a requirements file, with nothing in it that installs Hostler."""
    lines = (line for line in _lines_of(path) if not _HOSTLERS_EGG.search(line))
    return "".join(f"{line}\n" for line in without_hostler(list(lines)))


def _lines_of(path: Path) -> list[str]:
    text = re.sub(r"(^|[ \t])#.*", "", read_text(path, MAX_BYTES), flags=re.MULTILINE).replace("\\\n", " ")
    return list(filter(None, map(str.strip, text.split("\n"))))


def without_hostler(lines: Sequence[str]) -> list[str]:
    """Return requirements with the needs of Hostler's extras in the place of Hostler, which is sent with each run."""
    kept: list[str] = []
    for line in lines:
        named = _NAMED.fullmatch(line.strip())
        kept += (
            _needs_of_extras(re.findall(r"[\w.-]+", named[2] or "")) if named and _same(named[1], "hostler") else [line]
        )
    return kept


class _Reader:
    """Follows the includes and extras of one project's requirements."""

    def __init__(self, source: Path) -> None:
        self.found = Requirements(source)
        self._seen: set[object] = set()

    def read_file(self, path: Path, into: list[str]) -> None:
        if not self._is_new(os.path.realpath(path), into is self.found.lines):
            return
        for line in _lines_of(path):
            if included := _INCLUDE.fullmatch(line):
                is_constraint = "c" in included.groups()[:3]
                self.read_file(
                    path.parent / included[4].strip("'\""), self.found.constraints if is_constraint else into
                )
            else:
                self._take(line, path, into)

    def read_project(self, folder: Path, extras: Sequence[str], into: list[str]) -> None:
        path, table = folder / "pyproject.toml", _project_table(folder)
        optional = table.get("optional-dependencies")
        for extra in [None, *extras]:
            lines = (
                table.get("dependencies", []) if extra is None else isinstance(optional, dict) and optional.get(extra)
            )
            if not (isinstance(lines, list) and all(isinstance(line, str) and "\n" not in line for line in lines)):
                raise UsageError(f"{path}: expected a list of requirements for {extra or 'dependencies'}")
            for line in lines if self._is_new(path, extra) else ():
                self._take(line.strip(), path, into)

    def _take(self, line: str, path: Path, into: list[str]) -> None:
        """Add one line. Hostler and the project itself are sent with each run, so their dependencies replace them."""
        home = self.found.source.parent
        named, local = _NAMED.fullmatch(line), _LOCAL.fullmatch(line)
        folder = home / os.path.expanduser(local[1].strip()) if local else None
        extras = re.findall(r"[\w.-]+", (match[2] or "") if (match := named or local) else "")
        name = named[1] if named else _project_table(folder).get("name") if folder else None
        if _same(name, "hostler") or _HOSTLERS_EGG.search(line):
            into += _needs_of_extras(extras)
        elif (folder and folder.resolve() == home.resolve()) or (
            named and _same(name, _project_table(home).get("name"))
        ):
            self.read_project(home, extras, into)
        elif local or re.search(r"@\s*file:|^[\w.+-]+\.(whl|tar\.gz|zip)$", line):
            raise UsageError(
                f'{path}: "{line[:60]}" is a file on this machine, which Hostler does not copy: '
                "name it by a URL, or build the image or the environment yourself"
            )
        else:
            into.append(line)

    def _is_new(self, *key: object) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new


def _project_table(folder: Path) -> dict[str, Any]:
    path = folder / "pyproject.toml"
    table = read_document(path).get("project") if os.path.isfile(path) else None
    return table if isinstance(table, dict) else {}


def _same(name: object, other: object) -> bool:
    first, second = (re.sub(r"[-_.]+", "-", str(each)).lower() for each in (name, other))
    return bool(name) and first == second


def _needs_of_extras(extras: Sequence[str]) -> list[str]:
    marked = (re.fullmatch(r"(.*?)\s*;\s*extra == .(\w+).", line) for line in metadata.requires("hostler") or ())
    return [match[1] for match in marked if match and match[2] in map(str.lower, extras)]
