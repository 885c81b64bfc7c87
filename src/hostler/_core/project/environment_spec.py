"""What `--install` builds an environment from: the project's files, and which of them uv is to start with."""

from __future__ import annotations

import fnmatch
import hashlib
import io
import os
import re
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from hostler._core.errors import UsageError, naming
from hostler._core.job.job import Job
from hostler._core.options.documents import as_toml, parse_toml, read_document, read_text
from hostler._core.project.requirements import MAX_BYTES, included_files, lines_without_hostler, without_hostler
from hostler._core.project.selection import Selection
from hostler._core.project.snapshot import content_to_keep, files_of

if TYPE_CHECKING:
    from hostler._core.protocol.specs import EnvironmentSpec

Kind = Literal["script", "project", "requirements"]

_OPENING, _CLOSING = "# /// script", "# ///"
_PROJECT, _LOCK, _LISTED = "pyproject.toml", "uv.lock", "requirements.txt"
_FILE_TIME = 946_684_800  # In 2000. A wheel is a ZIP file, which can hold no time before 1980.
# uv reads these whether or not git ignores them.
_SETTINGS = (_PROJECT, _LOCK, "uv.toml", ".python-version", ".python-versions")
# A change in one of these needs a new environment: they name packages, are packages, or are compiled into one.
_DECIDING = re.compile(
    r"(^|/)(pyproject\.toml|uv\.(lock|toml)|\.python-versions?|setup\.(py|cfg)|CMakeLists\.txt|meson\.build|Cargo\.\w+)$"
    r"|(requirements|constraints).*\.(txt|in)$|\.(py\.lock|whl|tar\.gz|[ch](pp|xx)?|cc|cuh?|pyx|px[di]|rs|f90|cmake)$"
)


@dataclass(frozen=True)
class Environment:
    """An environment to build, with the files for it. Their names count from the project's top."""

    kind: Kind
    source: str  # The file that uv starts with.
    extras: tuple[str, ...]
    paths: Mapping[str, Path]  # Where each file is read from.
    texts: Mapping[str, str]  # In place of some of those files.
    inputs: Sequence[str]  # The files that the source brings in, whatever their names.

    @classmethod
    def of_texts(cls, texts: Mapping[str, str]) -> Environment:
        """Return that of a `requirements.txt` or a `pyproject.toml` that is given as text."""
        if _LISTED not in texts:
            return cls("project", _PROJECT, (), {}, texts, list(texts))
        constraints = "-c constraints.txt\n" if "constraints.txt" in texts else ""
        return cls("requirements", _LISTED, (), {}, {**texts, _LISTED: constraints + texts[_LISTED]}, list(texts))

    @cached_property
    def spec(self) -> EnvironmentSpec:
        names = sorted({*self.paths, *self.texts})
        return {
            "kind": self.kind,
            "source": self.source,
            "extras": sorted(self.extras),
            "inputs": list(self.inputs),
            "digests": {name: hashlib.sha256(self._content(name)).hexdigest()[:20] for name in names},
            "deciding": [name for name in names if name in self.inputs or _DECIDING.search(name)],
        }

    @cached_property
    def archive(self) -> bytes:
        """All files as a tar archive, for a host that has yet to build the environment."""
        data = io.BytesIO()
        with tarfile.open(fileobj=data, mode="w:gz", compresslevel=1) as archive:
            for name in self.spec["digests"]:
                entry, content = tarfile.TarInfo(name), self._content(name)
                entry.mtime = _FILE_TIME
                if self._is_link(name):
                    entry.type, entry.linkname = tarfile.SYMTYPE, os.fsdecode(content)
                else:
                    entry.size = len(content)
                    entry.mode = 0o755 if name in self.paths and os.access(self.paths[name], os.X_OK) else 0o644
                archive.addfile(entry, io.BytesIO(content))
        return data.getvalue()

    def _is_link(self, name: str) -> bool:
        return name not in self.texts and self.paths[name].is_symlink()

    def _content(self, name: str) -> bytes:
        if name in self.texts:
            return self.texts[name].encode()
        try:
            path = self.paths[name]
            return os.fsencode(os.readlink(path)) if self._is_link(name) else content_to_keep(str(path))
        except (FileNotFoundError, PermissionError):  # A snapshot leaves it out too.
            return b""


def find_environment(job: Job, top: Path, snapshot: Path | None = None) -> Environment:
    """Return the environment of the project in `top`: as that is now, or as a snapshot has it.

    A script's own metadata comes first. Then, in the nearest folder that has any: a project that uv would sync, and
    `requirements.txt`.
    """
    base, cwd = snapshot or top, Path(job.cwd).resolve()
    named = {"command": job.args, "file": (job.target.location,)}.get(job.target.kind, ())
    scripts = ((cwd / name).resolve() for name in named if name.endswith(".py") and "\0" not in name)
    inside = (base / each.relative_to(top) for each in scripts if each.is_relative_to(top))
    script = next((each for each in inside if os.path.isfile(each)), None)
    start = base / cwd.relative_to(top) if cwd.is_relative_to(top) else script.parent if script else base
    with naming("--install"):
        kind, source = _choose(script, start, base, job.settings.extra)
        if kind == "project" and not snapshot:
            _check_workspace(source.parent, top)
        inputs = included_files(source) if kind == "requirements" else [source, *_dependency_files(source)]
        if outside := next((each for each in inputs if not each.is_relative_to(base)), None):
            raise UsageError(f"{outside} is outside the project, and only {top} is sent: move it there")
        if snapshot:
            paths = {path: copy for path, copy in files_of(snapshot, top).items() if path.is_relative_to(top)}
        else:
            settings = [folder / name for folder in _folders_up(source.parent, top) for name in _SETTINGS]
            chosen = Selection(root=os.devnull)
            chosen.add_project(str(top), str(top), map(str, [*inputs, *settings, f"{source}.lock"]))
            paths = {path: path for path in map(Path, chosen.files) if path.is_relative_to(top)}
        files = {str(path.relative_to(top)): copy for path, copy in paths.items()}
        names = [str(each.relative_to(base)) for each in inputs]
        return Environment(kind, names[0], job.settings.extra, files, _texts(kind, names, files), names)


def package_folders(cwd: str) -> list[str]:
    """Return the folders that the project's own package is likely in, so that its source can be read."""
    project = next((each for each in [Path(cwd), *Path(cwd).parents] if _is_a_package(each)), None)
    return [str(project / "src" if (project / "src").is_dir() else project)] if project else []


def _is_a_package(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in (_PROJECT, "setup.py"))


def _folders_up(start: Path, top: Path) -> Iterator[Path]:
    return (folder for folder in [start, *start.parents] if folder.is_relative_to(top))


def _choose(script: Path | None, start: Path, top: Path, extras: Sequence[str]) -> tuple[Kind, Path]:
    if script and _inline_metadata(script) is not None:
        if extras:
            raise UsageError(f"{script.name} has its own metadata, which has no extras: leave out --extra")
        return "script", script
    for folder in _folders_up(start, top):
        document = read_document(folder / _PROJECT) if (folder / _PROJECT).is_file() else {}
        project, has_lock = _table(document, "project"), (folder / _LOCK).is_file()
        if has_lock and not document:
            raise UsageError(f"{folder / _LOCK} needs its pyproject.toml beside it; restore that")
        is_workspace = "workspace" in _table(document, "tool", "uv")
        has_dependencies = project.get("dependencies") or "dependencies" in _strings(project.get("dynamic"))
        if has_lock or is_workspace or has_dependencies or (extras and project):
            return "project", folder / _PROJECT
        if (folder / _LISTED).is_file():
            if extras:
                raise UsageError(f"{_LISTED} has no extras: leave out --extra, and name them there, as in -e .[gpu]")
            return "requirements", folder / _LISTED
        if project or "dependency-groups" in document:
            return "project", folder / _PROJECT
    raise UsageError(
        f"there is no pyproject.toml with a [project] or requirements.txt in {start}, "
        "and no inline metadata in a script: write one of them"
    )


def _dependency_files(source: Path) -> list[Path]:
    """Return the files from which setuptools reads a project's dynamic dependencies."""
    dynamic = _table(read_document(source), "tool", "setuptools", "dynamic") if source.name == _PROJECT else {}
    extras = _table(dynamic, "optional-dependencies")
    tables = [_table(dynamic, "dependencies"), *(_table(extras, name) for name in extras)]
    paths = (Path(os.path.normpath(source.parent / name)) for table in tables for name in _strings(table.get("file")))
    return [path for path in paths if os.path.isfile(path)]


def _check_workspace(member: Path, top: Path) -> None:
    """Refuse the member of a workspace that is not sent. Alone, uv would take it for a project without a lock."""
    for folder in (each for each in top.parents if os.path.isfile(each / _PROJECT)):
        workspace = _table(read_document(folder / _PROJECT), "tool", "uv", "workspace")
        name = str(member.relative_to(folder))
        is_listed, is_excluded = (
            any(fnmatch.fnmatch(name, os.path.normpath(str(each))) for each in workspace.get(key, ()))
            for key in ("members", "exclude")
        )
        if is_listed and not is_excluded:
            raise UsageError(
                f"{member} belongs to the workspace in {folder}, and only {top} is sent: "
                "give the command there, or make that a git repository"
            )


def _texts(kind: Kind, inputs: Sequence[str], files: Mapping[str, Path]) -> dict[str, str]:
    """Return the files that must not stay as they are. None may ask for Hostler, which comes with each run."""
    texts = {}
    for name in inputs if kind == "requirements" else inputs[1:]:
        if name in files:
            texts[name] = lines_without_hostler(files[name])
    if kind == "script":  # Only its metadata, so that an edit of its code needs no new environment.
        metadata = _inline_metadata(files[inputs[0]]) or {}
        _drop_hostler(metadata, metadata, inputs[0])
        lines = (f"# {line}".rstrip() for line in as_toml(metadata).splitlines())
        texts[inputs[0]] = "\n".join([_OPENING, *lines, _CLOSING, ""])
    for name, path in files.items():
        if os.path.basename(name) == _PROJECT and path.is_file() and b"hostler" in path.read_bytes().lower():
            document = read_document(path)
            _drop_hostler(document, _table(document, "project"), name)
            texts[name] = as_toml(document)
    return texts


def _drop_hostler(document: dict[str, Any], project: dict[str, Any], name: str) -> None:
    """Take out the requirements of Hostler, its source, and its settings, which may hold secrets."""
    _table(document, "tool").pop("hostler", None)
    _table(document, "tool", "uv", "sources").pop("hostler", None)
    if not isinstance(project.get("dependencies", []), list):
        raise UsageError(f"{name}: expected a list of requirements for dependencies")
    groups = [*_table(project, "optional-dependencies").values(), *_table(document, "dependency-groups").values()]
    for lines in (each for each in (project.get("dependencies"), *groups) if isinstance(each, list)):
        lines[:] = [kept for line in lines for kept in (without_hostler([line]) if isinstance(line, str) else [line])]


def _inline_metadata(script: Path) -> dict[str, Any] | None:
    """Read a script's block as PEP 723 defines it."""
    if script.stat().st_size > MAX_BYTES:
        return None
    lines = [line.rstrip() for line in read_text(script, MAX_BYTES, errors="replace").split("\n")]
    if _OPENING not in lines:
        return None
    block = lines[lines.index(_OPENING) + 1 :]
    block = block[: next((index for index, line in enumerate(block) if line[:2] not in ("#", "# ")), len(block))]
    if _CLOSING not in block:
        raise UsageError(f'{script.name}: end its metadata with a line "{_CLOSING}", and begin every line with "# "')
    end = len(block) - 1 - block[::-1].index(_CLOSING)
    try:
        metadata: dict[str, Any] = parse_toml("\n".join(line[2:] for line in block[:end]))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"the metadata of {script.name} is no TOML: {error}") from None
    return metadata


def _strings(value: object) -> list[str]:
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)]


def _table(document: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    inner = document.get(keys[0])
    return {} if not isinstance(inner, dict) else _table(inner, *keys[1:]) if keys[1:] else inner
