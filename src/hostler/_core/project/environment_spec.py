"""What `--install` builds an environment from: the few files that uv needs, without the project's code."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hostler._core.errors import UsageError, naming
from hostler._core.job.job import Job
from hostler._core.options.documents import as_toml, parse_toml, read_document, read_text
from hostler._core.project.requirements import MAX_BYTES, Requirements, read_requirements, without_hostler

if TYPE_CHECKING:
    from hostler._core.protocol.specs import EnvironmentSpec

_MAX_LOCK_BYTES = 32 * 1024 * 1024
_OPENING, _CLOSING = "# /// script", "# ///"
_DECIDING_KEYS = ("name", "requires-python", "dependencies", "optional-dependencies")
_FIND_LINKS = re.compile(r"(?:-f|--find-links)[\s=]*(?!\w+://)(\S.*)")


def find_environment_spec(job: Job) -> tuple[EnvironmentSpec, Path | None]:
    """Return the environment spec, and the folder to import the project's own package from, if it has one.

    A script's own metadata comes first. Then, in the nearest folder that has any: `uv.lock`, the dependencies in
    `pyproject.toml`, and `requirements.txt`.
    """
    cwd = Path(job.cwd)
    named = {"command": job.args, "file": (job.target.location,)}.get(job.target.kind, ())
    script = next((cwd / name for name in named if name.endswith(".py") and os.path.isfile(cwd / name)), None)
    with naming("--install"):
        if script and (metadata := _inline_metadata(script)) is not None:
            return {"source": script.name, "files": _project_files(metadata | {"project": metadata}, script)}, None
        for folder in _folders_up(script.resolve().parent if script and cwd not in script.resolve().parents else cwd):
            if found := _recipe_in(folder):
                return found, _package_folder(folder)
        raise UsageError(
            f"there is no uv.lock, pyproject.toml with dependencies or requirements.txt in {cwd}, "
            "and no inline metadata in a script: write one of them"
        )


def _folders_up(start: Path) -> Iterator[Path]:
    """Yield a folder, and those above it in its git repository."""
    folders = [start, *start.parents]
    yield from folders[: next((count for count, each in enumerate(folders, 1) if (each / ".git").exists()), 1)]


def _recipe_in(folder: Path) -> EnvironmentSpec | None:
    project, lock, listed = folder / "pyproject.toml", folder / "uv.lock", folder / "requirements.txt"
    document = read_document(project) if project.is_file() else {}
    files = {name: read_text(folder / name) for name in ("uv.toml", ".python-version") if (folder / name).is_file()}
    if lock.is_file():
        if not document:
            raise UsageError(f"{lock} needs its pyproject.toml beside it; restore that")
        files |= {"uv.lock": read_text(lock, _MAX_LOCK_BYTES), "pyproject.toml": as_toml(_deciding_part(document))}
        return {"source": lock.name, "files": files}
    if _table(document, "project").get("dependencies"):
        return {"source": project.name, "files": files | _project_files(document, project)}
    if listed.is_file():
        return {"source": listed.name, "files": files | _requirement_files(read_requirements(listed))}
    if "dependencies" in _table(document, "project"):
        return {"source": project.name, "files": files | _project_files(document, project)}
    return None


def _project_files(document: Mapping[str, Any], path: Path) -> dict[str, str]:
    """Return a project for uv to resolve by itself."""
    kept = _deciding_part(document)
    lines = kept["project"].get("dependencies", [])
    if not (isinstance(lines, list) and all(isinstance(line, str) for line in lines)):
        raise UsageError(f"{path}: expected a list of requirements for dependencies")
    kept["project"]["dependencies"] = without_hostler(lines)
    return {"pyproject.toml": as_toml(kept)}


def _deciding_part(document: Mapping[str, Any]) -> dict[str, Any]:
    """Return what the environment depends on, so that no other edit builds a new one and no secret is sent."""
    project = {key: value for key, value in _table(document, "project").items() if key in _DECIDING_KEYS}
    kept = {"project": {"name": "script", "version": "0"} | project, "tool": {"uv": _table(document, "tool", "uv")}}
    return kept | {key: document[key] for key in ("dependency-groups",) if key in document}


def _requirement_files(found: Requirements) -> dict[str, str]:
    def from_anywhere(line: str) -> str:
        relative = _FIND_LINKS.fullmatch(line)
        return f"--find-links {(found.source.parent / os.path.expanduser(relative[1])).as_uri()}" if relative else line

    files = {"requirements.txt": found.lines} | ({"constraints.txt": found.constraints} if found.constraints else {})
    return {name: "".join(f"{from_anywhere(line)}\n" for line in lines) for name, lines in files.items()}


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


def _package_folder(folder: Path) -> Path | None:
    """Return where an editable install would import the project from."""
    project = folder / "pyproject.toml"
    if not (project.is_file() and "build-system" in read_document(project)):
        return None
    return folder / "src" if (folder / "src").is_dir() else folder


def _table(document: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    inner = document.get(keys[0])
    return {} if not isinstance(inner, dict) else _table(inner, *keys[1:]) if keys[1:] else dict(inner)
