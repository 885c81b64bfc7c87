"""uv on a host: finding it, getting it from another machine, and giving it pip's settings."""

from __future__ import annotations

import configparser
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from hostler._core.store.files import replacing

# By our name of a platform: uv's, and pip's.
_PLATFORMS = {
    "linux-x86_64": ("x86_64-manylinux_2_17", "manylinux2014_x86_64"),
    "linux-aarch64": ("aarch64-manylinux_2_17", "manylinux2014_aarch64"),
    "darwin-arm64": ("aarch64-apple-darwin", "macosx_11_0_arm64"),
    "darwin-x86_64": ("x86_64-apple-darwin", "macosx_11_0_x86_64"),
}
# pip's settings that choose packages: uv's flag for each, and its variables that overrule it.
_PIP_SETTINGS = {
    "index-url": ("--index-url", "UV_INDEX_URL", "UV_DEFAULT_INDEX"),
    "extra-index-url": ("--extra-index-url", "UV_EXTRA_INDEX_URL"),
    "find-links": ("--find-links", "UV_FIND_LINKS"),
    "constraint": ("--constraint", "UV_CONSTRAINT"),
    "trusted-host": ("--allow-insecure-host", "UV_INSECURE_HOST"),
    "only-binary": ("--only-binary",),
    "no-binary": ("--no-binary",),
}
_PIP_SWITCHES = {"no-index": "--no-index", "pre": "--prerelease=allow", "no-deps": "--no-deps"}
_TRUE = ("1", "true", "yes", "on", "y", "t")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hostler")


def platform() -> str:
    return f"{sys.platform}-{os.uname().machine}"


def find_uv() -> str | None:
    """A command that ssh starts may lack the folders that uv's installer adds to PATH."""
    others = [Path(sys.executable).parent, Path.home() / ".local/bin", Path.home() / ".cargo/bin", _own_uv().parent]
    return shutil.which("uv") or shutil.which("uv", path=os.pathsep.join(map(str, others)))


def uv_for(other_platform: str) -> bytes:
    """Return uv for a host that has none: this machine's if that runs there, or else a download, or else nothing."""
    own = find_uv()
    program = Path(own).read_bytes() if own and other_platform == platform() else b""
    if program and not program.startswith(b"#!"):  # A version manager's script is of no use there.
        return program
    if other_platform not in _PLATFORMS:
        return b""
    for_uv, for_pip = _PLATFORMS[other_platform]
    commands = [[own, "pip", "install", f"--python={sys.executable}", f"--python-platform={for_uv}"]] if own else []
    commands.append([sys.executable, "-m", "pip", "install", f"--platform={for_pip}"])
    for command in commands:
        with tempfile.TemporaryDirectory() as target, suppress(OSError):
            arguments = [*command, "--only-binary=:all:", f"--target={target}", "uv"]
            subprocess.run(arguments, cwd=target, stdin=subprocess.DEVNULL, capture_output=True)
            return Path(target, "bin/uv").read_bytes()
    return b""


def keep_uv(program: bytes) -> str:
    with replacing(_own_uv()) as draft:
        draft.write_bytes(program)
        draft.chmod(0o755)
    return str(_own_uv())


def _own_uv() -> Path:
    return cache_folder() / f"uv-{platform()}" / "bin/uv"


def flags_as_pip(environment: Mapping[str, str]) -> list[str]:
    """Return the flags with which `uv pip install` chooses what this machine's `pip install` would."""
    settings = _pip_settings(environment)
    # pip takes the best version of all indexes, and knows nothing of `tool.uv.sources`.
    flags = ["--no-sources", *([] if "UV_INDEX_STRATEGY" in environment else ["--index-strategy=unsafe-best-match"])]
    for name, (flag, *variables) in _PIP_SETTINGS.items():
        if not any(map(environment.get, variables)):
            flags += [f"{flag}={value}" for value in settings.get(name, "").split()]
    return flags + [flag for name, flag in _PIP_SWITCHES.items() if settings.get(name, "").lower() in _TRUE]


def _pip_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """Read pip's files and variables, in its order. The host may have no pip to ask."""
    home, named = Path.home(), environment.get("PIP_CONFIG_FILE", "")
    files = [Path(each, "pip/pip.conf") for each in environment.get("XDG_CONFIG_DIRS", "/etc/xdg").split(":")]
    files.append(Path("/etc/pip.conf"))
    if not os.path.exists(named):
        files += [home / ".pip/pip.conf", home / "Library/Application Support/pip/pip.conf"]
        files.append(Path(environment.get("XDG_CONFIG_HOME") or home / ".config", "pip/pip.conf"))
    parser = configparser.RawConfigParser(strict=False)
    for path in [] if named == os.devnull else [*files, Path(named)]:
        with suppress(configparser.Error, UnicodeError):
            parser.read(path, encoding="utf-8-sig")
    given = [item for section in ("global", "install") if parser.has_section(section) for item in parser.items(section)]
    given += [(name[len("PIP_") :], value) for name, value in environment.items() if name.startswith("PIP_")]
    return {name.lower().replace("_", "-"): value for name, value in given if value}
