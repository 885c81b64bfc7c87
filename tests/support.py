"""Drive Hostler as a user does: files in a folder, and commands given there."""

import contextlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import psutil
import pytest

REPOSITORY = Path(__file__).resolve().parent.parent
HOSTLER = str(Path(sys.executable).parent / "hostler")


def wait_for(condition, seconds=60):
    """Return the condition's first true value.

    It pauses for as long as the condition took, so that one that starts a program does not keep a core busy.
    """
    deadline = time.monotonic() + seconds
    while True:
        asked = time.monotonic()
        if value := condition():
            return value
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(min(max(time.monotonic() - asked, 0.02), 0.5))


def require(*programs, root=False):
    """Skip a test whose real parts are missing, except in CI, which must have them."""
    missing = [name for name in programs if not shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")]
    missing += ["root"] * (root and os.geteuid() != 0)
    if missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {', '.join(missing)}")


def require_package(name, advice=""):
    """Skip a test that needs a package which the lock file lacks, or which a GPU's machine may."""
    if not importlib.util.find_spec(name):
        pytest.skip(f"{name} is not installed" + (f"; {advice}" if advice else ""))


def build_driver(folder):
    require("gcc")
    for library, source in {"libnvidia-ml.so.1": "nvml.c", "libcuda.so.1": "cuda.c"}.items():
        flags = "-shared", "-fPIC", f"-Wl,-soname,{library}"
        subprocess.run(["gcc", *flags, "-o", folder / library, REPOSITORY / "tests/agent" / source], check=True)
    return folder


def torch_built_for(cuda):
    """Return the variables under which PyTorch says that it is built for this version of CUDA."""
    return {"PYTHONPATH": str(REPOSITORY / "tests/agent/cuda_build"), "STAND_IN_TORCH_CUDA": cuda}


class Project:
    def __init__(self, path):
        self.path = Path(path)
        self._mark = uuid.uuid4().hex
        self._started = []
        self.prefix = []  # Words before every command, such as those that enter a network namespace.
        # Every descendant inherits the mark, so the test can tell its own processes from all others.
        self.env = {**os.environ, "TEST_PROJECT_MARK": self._mark, "CUDA_VISIBLE_DEVICES": ""}
        self.env["HOSTLER_QUEUE_ID"] = self._mark  # So that tests do not wait for each other's devices.
        self.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{self.env['PATH']}"

    def __truediv__(self, name):
        return self.path / name

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    def start(self, *words, program=HOSTLER, env=None, **options):
        """Start a command. In `env`, None unsets a variable."""
        variables = {name: value for name, value in {**self.env, **(env or {})}.items() if value is not None}
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        options = {"cwd": self.path, **pipes, **options}
        self._started.append(subprocess.Popen([*self.prefix, program, *map(str, words)], env=variables, **options))
        return self._started[-1]

    def hostler(self, *words, status=0, input=None, **options):
        """Run a command to its end, and check its exit status unless that is None."""
        process = self.start(*words, **options, **({} if input is None else {"stdin": subprocess.PIPE}))
        out, err = process.communicate(input, timeout=280)
        assert status is None or process.returncode == status, f"status {process.returncode}\n{out}\n{err}"
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def python(self, *words, **options):
        return self.hostler(*words, program=sys.executable, **options)

    def json(self, command, *words, **options):
        """Run a command with `--json`, and read what it prints as strict JSON."""
        return json.loads(self.hostler(command, "--json", *words, **options).stdout, parse_constant=_refuse)

    def refuses(self, *words, **options):
        """Check that this is bad usage, told without a traceback, and return the error's line."""
        err = self.hostler(*words, status=2, **options).stderr
        assert "Traceback" not in err, err
        assert err.splitlines()[-1].startswith("error: "), err
        return err.splitlines()[-1]

    def events(self, name, kind=None):
        path = self.path / "runs" / name / "events.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [event for event in map(json.loads, filter(None, lines)) if kind in (None, event["event"])]

    def has_commands_running(self):
        return any(process.poll() is None for process in self._started)

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_PROJECT_MARK") == self._mark:
                    found.append(process)
        return found

    def close(self):
        deadline = time.monotonic() + 5
        while (left := self.processes()) and time.monotonic() < deadline:
            time.sleep(0.05)
        names = []
        for process in left:
            with contextlib.suppress(psutil.Error):
                names.append(process.cmdline())
                process.kill()
        for process in self._started:
            with process:
                process.kill()
        assert not names, f"left behind: {names}"


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")
