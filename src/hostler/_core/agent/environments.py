"""`--install` on a host: have uv build the project's environment, once, and move the agent into it.

    ~/.cache/hostler/envs/KEY-CONTENT/venv        the environment
    ~/.cache/hostler/envs/KEY-CONTENT/project     the copy of the project that uv has worked on
    ~/.cache/hostler/envs/KEY-CONTENT/built.json  written last; a folder without it is what a killed build has left

KEY stands for the files that name packages. Runs with other code share the environment, since editable packages are
imported from each run's own code (`worker/installed_project.py`). Of a package that is not editable, `built.json` has
the digest, and another digest gets another folder.
"""

from __future__ import annotations

import fcntl
import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import Distribution, distributions
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from hostler._core.agent.uv import cache_folder, find_uv, flags_as_pip, keep_uv, platform
from hostler._core.errors import UsageError
from hostler._core.job.variables import INSTALLED_PROJECT
from hostler._core.machine.loop import Connection, Loop
from hostler._core.protocol import messages
from hostler._core.store import lock
from hostler._core.store.files import replace_file
from hostler._core.worker import installed_project
from hostler._core.worker.installed_project import BUILT, COPY, SETUPTOOLS_FINDER

if TYPE_CHECKING:
    from hostler._core.protocol.specs import EnvironmentSpec

Say = Callable[[str], object]

_CHOOSES_PACKAGES = re.compile(
    r"UV_(((DEFAULT|EXTRA)_)?INDEX(_URL|_STRATEGY)?|FIND_LINKS|TORCH_BACKEND|PYTHON|EXCLUDE_NEWER|CONSTRAINT|OVERRIDE"
    r"|PRERELEASE|RESOLUTION|FROZEN|LOCKED|CONFIG_FILE|NO_(CONFIG|DEV|EDITABLE|SOURCES|GROUP|DEFAULT_GROUPS))"
)
_NAMES_AN_INDEX = re.compile(r"^\s*(-i|--index-url)", re.MULTILINE)
_ERROR_STARTS = ("error", "\N{MULTIPLICATION SIGN}", "ERROR")
_OLDEST_PYTHON = (3, 10)
# Python runs this line as it starts, after those of the editable packages. Our `sitecustomize` would not do, since a
# script that sets PYTHONPATH loses that.
_HOOK_FILE, _HOOK_MODULE = "zzz_hostler_project.pth", "_hostler_project"
_HOOK = f"import os; (top := os.getenv({INSTALLED_PROJECT!r})) and __import__({_HOOK_MODULE!r}).redirect(top)\n"
# In place of each module of the copy. If those were deleted, a template would preload their folders as empty packages,
# and a library that looks for an optional package would miss it.
_NO_CODE = 'raise RuntimeError("under --install, only the workers of a run can import the packages of its project")\n'


def find_built(spec: EnvironmentSpec) -> Path | None:
    """Return the environment's Python, if it is complete."""
    for record in (cache_folder() / "envs").glob(f"{_key_of(spec)}-*/{BUILT}"):
        with suppress(OSError, ValueError):
            copied, python = json.loads(record.read_bytes())["copied"], record.parent / "venv/bin/python"
            if python.exists() and all(_digest_of(spec, folder) == digest for folder, digest in copied.items()):
                return python
    return None


def build(spec: EnvironmentSpec, archive: bytes, say: Say) -> Path:
    """Return the environment's Python. Of several processes that ask at once, one builds it and the others wait."""
    home = cache_folder().resolve() / "envs" / f"{_key_of(spec)}-{_digest_of(spec, '.')[:8]}"
    home.parent.mkdir(parents=True, exist_ok=True)
    with open(home.with_name(f"{_key_of(spec)}.lock"), "ab") as held:
        if lock.is_held(Path(held.name)):
            say(f"waiting for another job, which builds the environment of {spec['source']}")
        lock.flock(held.fileno(), fcntl.LOCK_EX, home)
        if python := find_built(spec):
            return python
        say(f"building the environment of {spec['source']} in {home}")
        shutil.rmtree(home, ignore_errors=True)
        home.mkdir(0o700)
        _unpack(archive, home / COPY)
        _install(home, spec, say, held.fileno())
        _finish(home, spec)
    return home / "venv/bin/python"


def _key_of(spec: EnvironmentSpec) -> str:
    """Hosts of several kinds may share one cache."""
    settings = {name: value for name, value in os.environ.items() if _CHOOSES_PACKAGES.fullmatch(name)}
    flags = flags_as_pip(os.environ) if spec["kind"] == "requirements" else ()
    files = {name: spec["digests"][name] for name in spec["deciding"]}
    python = os.path.realpath(sys.executable), sys.version_info[:2]
    return _hashed([spec["source"], spec["extras"], files, settings, flags, platform(), python])


def _digest_of(spec: EnvironmentSpec, folder: str) -> str:
    return _hashed({name: digest for name, digest in spec["digests"].items() if Path(name).is_relative_to(folder)})


def _hashed(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _unpack(archive: bytes, copy: Path) -> None:
    copy.mkdir()
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extraction_filter = lambda member, _: member  # It is the user's own, and may have links to anywhere.
        files.extractall(copy)
    # setuptools-scm and its like build nothing outside a repository, and put only tracked files in a package.
    author = ["-c", "user.name=hostler", "-c", "user.email=hostler@localhost"]
    variables = {"PATH": os.environ.get("PATH", os.defpath), "GIT_CONFIG_NOSYSTEM": "1"}
    for arguments in (
        ["init"],
        ["add", "--all", "--force"],
        [*author, "commit", "--allow-empty", "--message=snapshot"],
    ):
        with suppress(OSError):
            subprocess.run(["git", *arguments], cwd=copy, env=variables, stdin=subprocess.DEVNULL, capture_output=True)


def _install(home: Path, spec: EnvironmentSpec, say: Say, held: int) -> None:
    # uv takes the first Python on PATH that the project allows, and this one is what the user has chosen.
    (home / "first").mkdir()
    (home / "first/python3").symlink_to(os.path.realpath(sys.executable))
    venv, source = home / "venv", home / COPY / spec["source"]
    variables = {"UV_PYTHON_PREFERENCE": "system", **os.environ, "NO_COLOR": "1", "UV_PROJECT_ENVIRONMENT": str(venv)}
    variables["PATH"] = os.pathsep.join([str(home / "first"), os.environ.get("PATH", os.defpath)])
    variables["VIRTUAL_ENV"] = str(venv)

    def run(*command: str) -> None:
        try:
            _run(command, source.parent, variables, say, held)
        except UsageError as error:
            text = str(error).replace(f"file://{home / COPY}/", "").replace(f"{home / COPY}/", "")
            hint = "\nonly the project's own folder is sent, so a local package must be in it"
            raise UsageError(text + hint if "not found at" in text else text) from None

    uv = find_uv() or _install_uv(run)
    if spec["kind"] == "script":
        run(uv, "sync", "--active", f"--script={source}")
    else:
        run(uv, "venv", "--quiet", str(venv))
    _check_python(venv)
    if spec["kind"] == "project":
        run(uv, "sync", *(f"--extra={name}" for name in spec["extras"]))
    elif spec["kind"] == "requirements":
        # For pip the file's own index comes before that of its settings, and for uv a flag does.
        texts = ((home / COPY / name).read_text(errors="replace") for name in spec["inputs"])
        has_index = any(map(_NAMES_AN_INDEX.search, texts))
        flags = [flag for flag in flags_as_pip(os.environ) if not (has_index and flag.startswith("--index-url"))]
        run(uv, "pip", "install", f"--python={venv}", f"--requirement={source.name}", *flags)


def _check_python(venv: Path) -> None:
    found = re.search(r"^version(?:_info)? *= *(\d+)\.(\d+)", (venv / "pyvenv.cfg").read_text(), re.MULTILINE)
    if found and (int(found[1]), int(found[2])) < _OLDEST_PYTHON:
        raise UsageError(
            f"the project asks for Python {found[1]}.{found[2]}, and Hostler's workers need 3.10 or later: "
            "change .python-version or requires-python"
        )


def _finish(home: Path, spec: EnvironmentSpec) -> None:
    """Record what uv has made of the project, and take out the code that each run brings itself."""
    copy = home / COPY
    copied = {folder: _digest_of(spec, folder) for folder in _copied_packages(home)}
    for name in spec["digests"]:
        if not any(Path(name).is_relative_to(folder) for folder in copied):
            (copy / name).unlink(missing_ok=True)
            if name.endswith(".py") and (copy / name).parent.is_dir():
                (copy / name).write_text(_NO_CODE)
    for folder in home.glob("venv/lib/*/site-packages"):
        shutil.copyfile(installed_project.__file__, folder / f"{_HOOK_MODULE}.py")
        (folder / _HOOK_FILE).write_text(_HOOK)
    modules = (path for path in copy.rglob("*") if path.suffix in (".so", ".py"))
    made = [name for path in modules if (name := str(path.relative_to(copy))) not in spec["digests"]]
    replace_file(home / BUILT, json.dumps({"copied": copied, "modules": made}).encode())


def _copied_packages(home: Path) -> Iterator[str]:
    """Yield the project's folders and files that are installed with their code as it is now."""
    for package in distributions(path=list(map(str, home.glob("venv/lib/*/site-packages")))):
        origin = json.loads(package.read_text("direct_url.json") or "{}")
        path = Path(unquote(urlsplit(origin.get("url", "")).path))
        is_editable = origin.get("dir_info", {}).get("editable")
        if path.is_relative_to(home / COPY) and not (is_editable and _can_be_redirected(package)):
            yield str(path.relative_to(home / COPY))


def _can_be_redirected(package: Distribution) -> bool:
    """Tell whether an editable package is only folders on `sys.path`, or the import hook of setuptools."""
    lines = [line for file in package.files or () if file.suffix == ".pth" for line in file.read_text().splitlines()]
    code = [line for line in lines if line.startswith(("import ", "import\t"))]
    return all(line.startswith(f"import {SETUPTOOLS_FINDER}") for line in code)


def _install_uv(run: Callable[..., None]) -> str:
    """Have this Python's pip fetch uv."""
    with tempfile.TemporaryDirectory(dir=cache_folder()) as target:
        try:
            run(sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", f"--target={target}", "uv")
        except UsageError as error:
            raise UsageError(f"uv is missing, and {error}\ninstall uv there, or on your own machine") from None
        return keep_uv(Path(target, "bin/uv").read_bytes())


def _run(command: Sequence[str], cwd: Path, variables: Mapping[str, str], say: Say, held: int) -> None:
    """Show a program's progress, and raise its own error. It holds the lock too, since it may outlive this process."""
    error: list[str] = []
    line = ""
    with subprocess.Popen(
        command,
        cwd=cwd,
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=[held],
        errors="replace",
    ) as process:
        for line in map(str.rstrip, process.stdout or ()):
            if error or line.lstrip().startswith(_ERROR_STARTS):
                error.append(line)
            elif line and not line.startswith(" + "):  # Not the list of all packages.
                say(line)
    if process.returncode:
        program = "pip" if command[0] == sys.executable else "uv"
        raise UsageError(f"{program} has failed:\n" + "\n".join(error or [line]).strip("\n"))


def prepare_environment(
    request: messages.EnterEnvironment,
    loop: Loop,
    send: Callable[[messages.Progress | messages.Reply], None],
    on_ready: Callable[[Path], None],
) -> None:
    """Call `on_ready` with the Python, or else reply. A child does the building, so that the agent goes on pinging."""
    if python := find_built(request.spec):
        on_ready(python)
        return
    if not request.data:
        send(request.reply({"needs_uv": None if find_uv() else platform()}))
        return
    reading, writing = os.pipe()
    if os.fork() == 0:
        _build(request, writing)
    os.close(writing)
    problem = "the build of the environment was killed"

    def on_message(message: messages.Progress | messages.Reply) -> None:
        nonlocal problem
        if isinstance(message, messages.Reply):
            problem = str(message.problem)
        else:
            send(message)

    def on_end() -> None:
        os.close(reading)
        if python := find_built(request.spec):
            on_ready(python)
        else:
            send(request.refuse(f"--install: {problem}", usage=True))

    Connection[messages.Progress | messages.Reply, messages.Ping](loop, reading, on_message, on_end)


def _build(request: messages.EnterEnvironment, writing: int) -> None:
    try:
        with open(writing, "wb", buffering=0) as agent:
            try:
                if program := request.data[: request.uv_bytes]:
                    keep_uv(program)
                build(
                    request.spec,
                    request.data[request.uv_bytes :],
                    lambda text: agent.write(messages.encode(messages.Progress(id=request.id, text=text))),
                )
            except (OSError, UsageError) as error:
                agent.write(messages.encode(request.refuse(str(error))))
    finally:
        os._exit(0)
