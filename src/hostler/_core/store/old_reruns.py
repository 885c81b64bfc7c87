"""The reruns of format 1 that have no record of their files. Each worked in a lasting copy, whose paths it recorded."""

from __future__ import annotations

from pathlib import Path

from hostler._core.store.layout import OLD_RERUNS


def copy_around(path: Path | str) -> Path | None:
    """Return the copy that a path lies in."""
    return next((each for each in (Path(path), *Path(path).parents) if each.parent.name == OLD_RERUNS), None)


def original_of(path: Path | str) -> Path:
    """Return the path that one within such a copy stands for, or else the path itself."""
    copy = copy_around(path)
    return Path("/", Path(path).relative_to(copy)) if copy else Path(path)


def with_original_paths(text: str, cwd: str) -> str:
    """Return an argument of a job that works in `cwd`, with the paths that those of its copy stand for."""
    copy = copy_around(cwd) if OLD_RERUNS in cwd else None
    return text.replace(str(copy), "") if copy else text
