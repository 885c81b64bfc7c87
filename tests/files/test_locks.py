"""A lock excludes other trials, and lasts while Hostler copies, compares and fingerprints its file."""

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


# Each holds the lock until the other has tried it, so exactly one must get it.
IN_PYTHON = """\
    import fcntl, os, sys, time
    x, signals = sys.argv[1][-1], os.environ["SIGNALS"]
    lock = open("NAME", "w")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        print("got: 1")
    except BlockingIOError:
        print("got: 0")
    os.mkdir(f"{signals}/{x}")
    while len(os.listdir(signals)) < 2:
        time.sleep(0.02)
    """
IN_A_SHELL = """\
    #!/bin/sh
    exec 9> NAME
    flock -n 9 && echo got: 1 || echo got: 0
    mkdir "$SIGNALS/${1#*=}"
    until [ -e "$SIGNALS/1" ] && [ -e "$SIGNALS/2" ]; do sleep 0.02; done
    """
FROM_PYTHON = """\
    import subprocess, sys
    open("NAME", "a").close()
    subprocess.run(["sh", "job.sh", sys.argv[1]], check=True)
    """


@pytest.mark.parametrize(
    ("target", "name", "is_there"),
    [
        ("lock.py", "table.lock", True),
        ("lock.py", "lockfile", False),
        ("lock.py", "guard", True),
        ("job.sh", "guard", False),
        ("job.sh", "table.lock", False),
        ("job.sh", "table.lck", True),
        ("start.py", "table.lock", False),
    ],
)
def test_a_lock_file_excludes_the_other_trial(project, tmp_path_factory, target, name, is_there):
    project.env["SIGNALS"] = str(tmp_path_factory.mktemp("signals") / "cache")
    os.mkdir(project.env["SIGNALS"])
    for file, text in ("lock.py", IN_PYTHON), ("job.sh", IN_A_SHELL), ("start.py", FROM_PYTHON):
        project.write(file, text.replace("NAME", name))
    project.write("uv.lock", "version = 1\n" * 20)
    if is_there:
        project.write(name, "")
    sweep = project.json("sweep", "-j2", "--metric=got", target, "x=1,2")
    assert sorted(trial["value"] for trial in sweep["trials"]) == [0, 1]


def test_a_lock_of_packages_is_read_as_it_was(project):
    project.write("uv.lock", "version = 1\n" * 20)
    project.write("train.py", "print(open('uv.lock').readline(), end='')")
    project.hostler("run", "--name=a", "train.py")
    project.write("uv.lock", "version = 2\n" * 20)
    assert project.hostler("rerun", "a").stdout == "version = 1\n"


def test_only_the_locks_that_a_script_takes_are_made_for_it(project):
    project.write("job.sh", "# Take the lock, for uv.lock\nL=a.lock\nflock -w 5 b.lock flock $L echo uv lock")
    project.hostler("run", "job.sh")
    assert sorted(path.name for path in project.path.glob("*lock")) == ["a.lock", "b.lock"]


# Each adds to a shared count in two steps, so a lock that excludes nobody loses some of the additions.
COUNTING = {
    "count.py": """\
        import fcntl, os, sys, time
        from pathlib import Path

        signals = Path(os.environ["SIGNALS"])
        (signals / sys.argv[1][-1]).touch()
        while len(list(signals.glob("[0-9]*"))) < 2:
            time.sleep(0.02)
        for _ in range(5):
            with open("guard", "w") as guard:
                fcntl.CALL
                count = int((signals / "count").read_text())
                time.sleep(0.05)
                (signals / "count").write_text(str(count + 1))
        print("value: 1")
        """,
    "count.sh": """\
        #!/bin/sh
        name=gu; name=${name}ard
        touch "$SIGNALS/$$"
        until [ "$(ls "$SIGNALS" | wc -l)" -ge 3 ]; do sleep 0.02; done
        add='count=$(cat "$SIGNALS/count"); sleep 0.2; echo $((count + 1)) > "$SIGNALS/count"'
        for _ in 1 2 3 4 5; do CALL || exit; done
        echo value: 1
        """,
}


@pytest.mark.parametrize(
    ("target", "call"),
    [
        ("count.py", "flock(guard, fcntl.LOCK_EX)"),
        ("count.py", "lockf(guard.fileno(), fcntl.LOCK_EX)"),
        ("count.py", "flock(guard, fcntl.LOCK_SH); time.sleep(0.1); fcntl.flock(guard, fcntl.LOCK_EX)"),
        ("count.sh", '/usr/bin/flock -o $name -c "$add"'),
        ("count.sh", 'flock -w 60 $name sh -c "$add"'),
        ("count.sh", '(flock 9 && sh -c "$add") 9> $name'),
    ],
)
def test_a_lock_on_a_file_of_any_name_makes_the_other_trial_wait(project, tmp_path_factory, target, call):
    (signals := tmp_path_factory.mktemp("signals") / "cache").mkdir()
    (signals / "count").write_text("0")
    project.write("guard", "was here before\n")
    project.write(target, COUNTING[target].replace("CALL", call))
    sweep = project.json("sweep", "-j2", "--metric=value", target, "x=1,2", env={"SIGNALS": str(signals)})
    assert [trial["value"] for trial in sweep["trials"]] == [1, 1]
    assert int((signals / "count").read_text()) == 10
    assert (project / "guard").read_text() == "was here before\n"


def test_a_trial_that_is_killed_releases_its_lock(project):
    code = """\
        import fcntl, os, sys
        guard = open("guard", "w")
        fcntl.flock(guard, fcntl.LOCK_EX)
        if sys.argv[1].endswith("1"):
            os.kill(os.getpid(), 9)
        print("value: 2")
        """
    project.write("train.py", code)
    sweep = project.json("sweep", "-j1", "--metric=value", "train.py", "x=1,2")
    assert [trial["value"] for trial in sweep["trials"]] == [None, 2]


def test_elsewhere_than_on_linux_a_databases_lock_is_spared(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with open(path := tmp_path / "table", "wb", buffering=0) as file:
        file.write(b"SQLite format 3\0")
        fcntl.lockf(file, fcntl.LOCK_EX)
        copy_file(str(path), str(tmp_path / "other"))
        assert is_held(file)
    monkeypatch.undo()
    with opened(path):  # This closes the descriptor that was kept.
        pass


def test_a_trial_in_a_working_copy_appends_to_a_table_that_has_grown_meanwhile(project, tmp_path_factory):
    (signals := tmp_path_factory.mktemp("signals") / "cache").mkdir()
    code = """\
        import os, sys, time
        x, signals = sys.argv[1][-1], os.environ["SIGNALS"]
        os.mkdir(f"{signals}/{x}")
        while len(os.listdir(signals)) < 2 or (x == "2" and not os.path.exists(f"{signals}/added")):
            time.sleep(0.02)
        with open("table.csv", "a") as file:
            print(x, file=file)
        os.makedirs(f"{signals}/added", exist_ok=True)
        print("value: 1")
        """
    project.write("train.py", code)
    project.write("job.sh", f'#!/bin/sh\n{sys.executable} train.py "$@"')
    project.write("table.csv", "earlier\n")
    project.hostler("sweep", "-j2", "--metric=value", "job.sh", "x=1,2", env={"SIGNALS": str(signals)})
    assert (project / "table.csv").read_text() == "earlier\n1\n2\n"


REPLACING = {
    "python": """python3 -c '
import fcntl, os
fcntl.flock(guard := open("count.lock", "w"), fcntl.LOCK_EX)
count = int(open("count").read())
with open("draft", "w") as file:
    file.write(str(count + 1))
os.replace("draft", "count")'""",
    "shell": "flock count.lock sh -c 'echo $(($(cat count) + 1)) > draft; mv draft count'",
}


@pytest.mark.parametrize("language", REPLACING)
def test_a_linked_file_that_is_replaced_under_a_lock_has_every_update_that_succeeded(project, tmp_path, language):
    (signals := tmp_path.parent / f"{tmp_path.name}-cache").mkdir()
    meet = 'touch "$SIGNALS/$$"; until [ "$(ls "$SIGNALS" | wc -l)" -ge 2 ]; do sleep 0.02; done'
    project.write("job.sh", f"#!/bin/sh\n{meet}\n{REPLACING[language]}\necho value: 1\n")
    project.write("count", "0")
    options = "-j2", "--link=count", "--metric=value"
    done = project.hostler("sweep", *options, "job.sh", "x=1,2", env={"SIGNALS": str(signals)}, status=None)
    if language == "python":
        assert (done.returncode, (project / "count").read_text()) == (0, "2")
    else:
        assert "give the folder to --link" in done.stderr


def test_data_that_a_shell_makes_once_under_a_lock_is_not_doubled(project, tmp_path_factory):
    (signals := tmp_path_factory.mktemp("signals") / "cache").mkdir()
    script = """\
        #!/bin/sh
        touch "$SIGNALS/$$"; until [ "$(ls "$SIGNALS" | wc -l)" -ge 2 ]; do sleep 0.02; done
        flock data.lock sh -c '[ -f rows ] || { echo 1 >> rows; echo 2 >> rows; }'
        echo value: "$(wc -l < rows)"
        """
    project.write("job.sh", script)
    sweep = project.json("sweep", "-j2", "--metric=value", "job.sh", "x=1,2", env={"SIGNALS": str(signals)})
    assert [trial["value"] for trial in sweep["trials"]] == [2, 2]
    assert (project / "rows").read_text() == "1\n2\n"
