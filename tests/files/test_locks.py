"""A script keeps its `lockf` locks while Hostler copies, compares and fingerprints the same files."""

import fcntl
import os
import subprocess
import sys

import pytest

from hostler._core.project.opening import copy_file, opened

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc/locks")

LOCKING = """\
    import fcntl, os, subprocess, sys
    from pathlib import Path

    files = {name: open(name, mode) for name, mode in [("new.csv", "a"), ("old.csv", "a"), ("data.bin", "r")]}
    for file in files.values():
        fcntl.lockf(file, fcntl.LOCK_SH if file.mode == "r" else fcntl.LOCK_EX)
        if file.mode == "a":
            print("from Python", file=file, flush=True)
    for command in "true", "echo from a shell >> old.csv; cat data.bin", "ls":
        subprocess.run(f"sh -c '{command}'", shell=True, check=True)
    locks = [line for line in Path("/proc/locks").read_text().splitlines() if f" {os.getpid()} " in line]
    lost = [name for name, file in files.items() if f":{os.fstat(file.fileno()).st_ino} " not in str(locks)]
    assert not lost, lost
    print("value:", len(sys.argv[1:]))
    """


def is_held(file):
    with open("/proc/locks") as locks:
        return any(f" {os.getpid()} " in line and f":{os.fstat(file.fileno()).st_ino} " in line for line in locks)


@pytest.mark.parametrize(("command", "arguments", "count"), [("run", [], 1), ("sweep", ["x=1,2"], 2)])
def test_locks_outlast_a_shell_command(project, command, arguments, count):
    subprocess.run(["git", "init", "-q"], cwd=project.path, check=True)
    project.write(".gitignore", "*.csv\n*.bin\n")
    project.write("old.csv", "earlier\n")
    project.write("data.bin", "data\n")
    project.write("train.py", LOCKING)
    done = project.hostler(command, "--name=a", "--metric=value", "train.py", *arguments)
    assert "failed" not in done.stderr
    assert (project / "old.csv").read_text() == "earlier\n" + "from Python\nfrom a shell\n" * count


def test_a_locked_file_costs_one_descriptor_and_only_while_it_is_locked(tmp_path):
    path, other = tmp_path / "table", tmp_path / "other"
    path.write_bytes(b"rows")
    before = len(os.listdir("/dev/fd"))
    with open(path, "ab") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        for _ in range(3):
            copy_file(str(path), str(other))
            assert other.read_bytes() == b"rows" and is_held(file)
        assert len(os.listdir("/dev/fd")) == before + 2
    with opened(other) as file:
        assert file.read() == b"rows"
    assert len(os.listdir("/dev/fd")) == before
