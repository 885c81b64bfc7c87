"""`--install` on a host: build the project's environment with uv, once, and move the agent into it."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hostler._core.errors import UsageError
from hostler._core.machine.loop import Connection, Loop
from hostler._core.protocol import messages
from hostler._core.store import lock
from hostler._core.store.files import replacing

if TYPE_CHECKING:
    from hostler._core.protocol.specs import EnvironmentSpec

Say = Callable[[str], object]

_READY = "ready"  # Written last. A folder without it is what a killed build has left.
_CHOOSES_PACKAGES = re.compile(r"UV_(((DEFAULT|EXTRA)_)?INDEX(_URL)?|FIND_LINKS|TORCH_BACKEND|PYTHON|EXCLUDE_NEWER)")
_ERROR_STARTS = ("error", "\N{MULTIPLICATION SIGN}", "ERROR")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hostler")


def platform() -> str:
    return f"{sys.platform}-{os.uname().machine}"


def find_uv() -> str | None:
    """A command that ssh starts may lack the folders that uv's installer adds to PATH."""
    others = [Path(sys.executable).parent, Path.home() / ".local/bin", Path.home() / ".cargo/bin", _own_uv().parent]
    return shutil.which("uv") or shutil.which("uv", path=os.pathsep.join(map(str, others)))


def uv_for(other_platform: str) -> bytes:
    """Return this machine's uv for a host that has none, or nothing if it would not run there."""
    path = find_uv() if other_platform == platform() else None
    program = Path(path).read_bytes() if path else b""
    return b"" if program.startswith(b"#!") else program  # A version manager's script is of no use there.


def keep_uv(program: bytes) -> None:
    with replacing(_own_uv()) as draft:
        draft.write_bytes(program)
        draft.chmod(0o755)


def find_built(spec: EnvironmentSpec) -> Path | None:
    """Return the environment's Python, if it is complete."""
    home = _home_of(spec)
    python = home / "venv/bin/python"
    return python if (home / _READY).exists() and python.exists() else None


def build(spec: EnvironmentSpec, say: Say) -> Path:
    """Return the environment's Python. Of several processes that ask at once, one builds it and the others wait."""
    home = _home_of(spec)
    home.parent.mkdir(parents=True, exist_ok=True)
    with open(home.with_suffix(".lock"), "ab") as held:
        if lock.is_held(Path(held.name)):
            say(f"waiting for another job, which builds the environment of {spec['source']}")
        lock.flock(held.fileno(), fcntl.LOCK_EX, home)
        if not find_built(spec):
            say(f"building the environment of {spec['source']} in {home}")
            shutil.rmtree(home, ignore_errors=True)
            _fill(home, spec, say, held.fileno())
            (home / _READY).touch()
    return home / "venv/bin/python"


def _home_of(spec: EnvironmentSpec) -> Path:
    """Hosts of several kinds may share one cache."""
    sources = {name: value for name, value in os.environ.items() if _CHOOSES_PACKAGES.fullmatch(name)}
    key = [spec["files"], sources, platform(), os.path.realpath(sys.executable), sys.version_info[:2]]
    return cache_folder() / "envs" / hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:20]


def _own_uv() -> Path:
    return cache_folder() / f"uv-{platform()}" / "bin/uv"


def _fill(home: Path, spec: EnvironmentSpec, say: Say, held: int) -> None:
    # uv takes the first Python on PATH that the project allows, and this one is what the user has chosen.
    (home / "first").mkdir(parents=True)
    (home / "first/python3").symlink_to(os.path.realpath(sys.executable))
    files = spec["files"]
    for name, text in files.items():
        (home / name).write_bytes(text.encode())
    variables = {"UV_PYTHON_PREFERENCE": "system", **os.environ, "NO_COLOR": "1"}
    variables["PATH"] = os.pathsep.join([str(home / "first"), os.environ.get("PATH", os.defpath)])
    variables["VIRTUAL_ENV"] = variables["UV_PROJECT_ENVIRONMENT"] = str(home / "venv")

    def run(*command: str) -> None:
        _run(command, home, variables, say, held)

    uv = find_uv() or _install_uv(run)
    if "requirements.txt" in files:
        run(uv, "venv", "--quiet", "venv")
        constraints = ["--constraint=constraints.txt"] if "constraints.txt" in files else []
        run(uv, "pip", "install", f"--python={home / 'venv'}", "--requirement=requirements.txt", *constraints)
    else:
        # The project's code is its snapshot, and Hostler comes with each run.
        frozen = ["--frozen"] if "uv.lock" in files else []
        run(uv, "sync", *frozen, "--no-install-workspace", "--no-install-package=hostler")


def _install_uv(run: Callable[..., None]) -> str:
    """Have this Python's pip fetch uv."""
    import tempfile

    with tempfile.TemporaryDirectory(dir=cache_folder()) as target:
        try:
            run(sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", f"--target={target}", "uv")
        except UsageError as error:
            raise UsageError(
                f"uv is missing, and {error}\ninstall uv there; or here, if both machines are of one kind"
            ) from None
        keep_uv(Path(target, "bin/uv").read_bytes())
    return str(_own_uv())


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
    if not (request.is_last_offer or find_uv()):
        send(request.reply(platform()))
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
                if request.data:
                    keep_uv(request.data)
                build(
                    request.spec,
                    lambda text: agent.write(messages.encode(messages.Progress(id=request.id, text=text))),
                )
            except (OSError, UsageError) as error:
                agent.write(messages.encode(request.refuse(str(error))))
    finally:
        os._exit(0)
