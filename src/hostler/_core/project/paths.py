"""Small questions about paths and files. Paths here are absolute and real, and plain text for speed."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from hostler._core.project.opening import opened
from hostler._core.store.layout import OUTSIDE_CODE

_SHELL_SCRIPT = re.compile(rb"#![^\n]*\b(ba|da|z|k)?sh\b")
_CREDENTIALS = re.compile(
    r"(.*[._-])?(secrets?|credentials?|passwords?|passwd|api[_-]?keys?|token|service[_-]?account)([._-].*)?"
    r"|.*\.(pem|key|p12|pfx|env)|id_(rsa|dsa|ecdsa|ed25519)|keys?(\.(json|txt|ya?ml|py))?|kaggle\.json|_?netrc",
    re.IGNORECASE,
)


def is_within(path: str, folder: str) -> bool:
    """Tell whether a path is the folder, or lies below it."""
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def with_parents(path: str) -> Iterator[str]:
    """Yield a path, and then each folder above it but `/`."""
    while path.strip("/"):
        yield path
        path = path.rpartition("/")[0]


def name_of(path: str, top: str) -> str:
    """Return how a record names a path: from the project's folder if it lies there, so that the project can move."""
    return path[len(top.rstrip("/")) + 1 :] if is_within(path, top) else path


def path_of(name: str, top: str) -> str:
    return os.path.join(top, name) if name else top


def name_in_copy(path: str, top: str) -> str:
    """Return a path's place in a copy of the project. One outside goes by how many folders up it begins."""
    if is_within(path, top):
        return name_of(path, top)
    for ups, above in enumerate([*with_parents(top), "/"]):
        if is_within(path, above):
            return f"{OUTSIDE_CODE}/{ups}/{name_of(path, above)}".rstrip("/")
    raise ValueError(f"{path} is not absolute")


def path_of_copy(name: str, top: str) -> str:
    """Undo `name_in_copy`."""
    if name.startswith(f"{OUTSIDE_CODE}/"):
        ups, _, rest = name.removeprefix(f"{OUTSIDE_CODE}/").partition("/")
        name = "../" * int(ups) + rest
    return os.path.normpath(os.path.join(top, name))


def is_private_name(name: str) -> bool:
    """Tell whether a file is hidden, or is named like credentials."""
    return name.startswith(".") or bool(_CREDENTIALS.fullmatch(name))


def is_environment(names: Collection[str]) -> bool:
    """Tell by a folder's names whether it is a virtual or a conda environment."""
    return "pyvenv.cfg" in names or "conda-meta" in names


def suffix_of(name: str) -> str:
    return name[name.rfind(".") :] if "." in name else ""


def is_same(first: Path | str | None, second: Path | str | None) -> bool:
    """Tell whether two files have one content, or two links one target."""
    if first is None or second is None:
        return False
    try:
        one, other = os.lstat(first), os.lstat(second)
        if (stat.S_IFMT(one.st_mode), one.st_size) != (stat.S_IFMT(other.st_mode), other.st_size):
            return False
        if stat.S_ISLNK(one.st_mode):
            return os.readlink(first) == os.readlink(second)
        if os.path.samestat(one, other) or not stat.S_ISREG(one.st_mode):
            return True
        with opened(first) as a, opened(second) as b:
            return a.read() == b.read()
    except OSError:
        return False


def shell_script_in(path: str) -> str | None:
    """Return a file's text if it is a shell script."""
    with suppress(OSError):
        if os.path.isfile(path):
            with opened(path) as file:
                start = file.read(200)
                if _SHELL_SCRIPT.match(start) or path.endswith((".sh", ".bash", ".sbatch", ".slurm")):
                    return os.fsdecode(start + file.read())
    return None


def files_below(path: str) -> Iterator[str]:
    """Yield the files of a folder, reading no more of it than is asked for; or else the file itself."""
    if not os.path.isdir(path):
        yield path
        return
    with suppress(OSError), os.scandir(path) as entries:
        for entry in entries:
            if not entry.is_dir(follow_symlinks=False):
                yield entry.path
            elif entry.name != "__pycache__":
                yield from files_below(entry.path)


def paths_named_by(values: Iterable[Any], cwd: str) -> Iterator[str]:
    """Yield the existing paths that arguments and parameters name, also within a list or a shell's command."""
    for value in values:
        if isinstance(value, dict | list | tuple):
            yield from paths_named_by(value.values() if isinstance(value, dict) else value, cwd)
        elif isinstance(value, str | os.PathLike) and len(text := os.fspath(value)) < 4096 and "\0" not in text:
            for word in dict.fromkeys([text, text.partition("=")[2], *re.split(r"[\s=,:;'\"\[\]<>|&@]+", text)]):
                if word and os.path.exists(path := os.path.join(cwd, os.path.expanduser(word))):
                    yield os.path.abspath(path)
