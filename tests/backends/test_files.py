"""Where a run executes does not change what it leaves."""

import os
import re
import shutil

import pytest

from clusters.base import kill_tree
from support import wait_for

# Seeded changes to all sorts of things, over three attempts. It also notes what each attempt finds.
CHANGING = """
    import os, random, shutil, hostler

    NAMES = ["a", "b", "model", "checkpoints/best.pt", "logs/mine.txt", "a/checkpoints/last.ckpt", "model/config.yaml",
             "args.json", "b/call.pickle", ".hidden", "x.part", "events.1", "__pycache__/m.pyc", "é \\n'" + "y" * 240]

    def change(top, choose):
        path, other = top / choose.choice(NAMES), top / choose.choice(NAMES)
        action = choose.choice(["write", "append", "append", "large", "rename", "delete", "folder", "link", "mode"])
        path.parent.mkdir(parents=True, exist_ok=True)
        if action in ("write", "append", "large"):
            with path.open("ab" if action == "append" else "wb") as file:
                file.write(choose.randbytes(choose.choice([0, 10]) if action != "large" else 2 * 1024 * 1024 + 1))
        elif action == "rename":
            path.rename(other)
        elif action == "delete":
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        elif action == "folder":
            path.mkdir()
        elif action == "link":
            path.symlink_to(choose.choice([other, os.path.relpath(other, path.parent)]))
        elif path.is_file():
            path.chmod(0o750)

    def changes(top, choose, count):
        for _ in range(count):
            try:
                change(top, choose)
            except OSError:
                pass

    def fit(seed: int):
        context = hostler.context()
        choose = random.Random(f"{seed} {context.restarts}")
        with open(context.run_dir / "attempts", "a") as file:
            before = context.latest_checkpoint
            print(context.restarts, before and sorted(os.listdir(before)), file=file)
        changes(context.run_dir, choose, 30)
        with hostler.checkpoint_folder(context.restarts) as path:
            (path / "first").touch()
            changes(path, choose, 10)
        if context.restarts < 2:
            os._exit(3)
"""
OURS = (
    "run.json",
    "events.jsonl",
    "lock",
    "code",
    "code-1",
    ".code.json",
    ".code-1.json",
    ".files",
    "worker-0.log",
    ".sizes",
)


def content(top):
    found = {}
    for parent, folders, names in os.walk(top):
        folders[:] = [name for name in folders if name not in OURS]
        for path in (top / parent / name for name in folders + names if name not in OURS):
            if path.is_symlink():
                # One that was made in a checkpoint's draft leads nowhere, wherever that was.
                is_in_checkpoint = "-folder-" in str(path) and os.path.isabs(os.readlink(path))
                value = "link" if is_in_checkpoint else os.readlink(path).replace(str(top), "TOP")
            else:
                value = "folder" if path.is_dir() else (path.stat().st_mode, path.read_bytes())
            found[str(path.relative_to(top))] = value
    return found


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.release) for seed in range(2, 10))])
@pytest.mark.slow
def test_a_host_that_shares_no_files_leaves_the_same_folder(project, on, seed):
    ssh = on("ssh")
    project.write("a.py", CHANGING)
    before = ssh.scratch_left()
    # Two attempts on one host, and a resume on another.
    for name, first, then in (("here", [], []), ("there", ["--hosts=h1"], ["--hosts=h2"])):
        project.hostler("run", "--name", name, *first, "--restarts=1", "a.py:fit", "--seed", seed, status=1)
        project.hostler("resume", name, *then)
    assert content(project / "runs/there") == content(project / "runs/here")
    assert len((project / "runs/there/attempts").read_text().splitlines()) == 3
    assert ssh.scratch_left() == before


def test_the_launchers_temporary_files_are_not_sent(project, on):
    """They may be gone before they are read, which would fail the run."""
    on("ssh")
    project.write(
        "a.py",
        """
        import os, hostler

        def fit():
            assert hostler.context().restarts
            return os.listdir(hostler.context().run_dir)
        """,
    )
    project.hostler("run", "--name=a", "--tag=mine", "a.py:fit", status=1)
    for name in (".sending-x1/piece", ".0123456789ab.part", ".own"):
        project.write(f"runs/a/{name}", "")
    assert [name for name in project.json("resume", "a", "--hosts=h1")["result"] if name.startswith(".")] == [".own"]


def test_a_folder_that_is_moved_and_leaves_a_link_keeps_its_files(project, on):
    project.write(
        "a.py",
        """
        import os, hostler
        os.chdir(hostler.context().run_dir)
        if not hostler.context().restarts:
            os.mkdir("latest")
            open("latest/weights", "w").write("w")
            os._exit(3)
        os.rename("latest", "epoch-1")
        os.symlink("epoch-1", "latest")
        """,
    )
    on("ssh")
    project.hostler("run", "--name=a", "--hosts=h1", "--restarts=1", "a.py")
    assert (project / "runs/a/latest").is_symlink() and (project / "runs/a/epoch-1/weights").read_text() == "w"


def test_a_run_and_a_sweep_on_such_a_host_start_from_another_runs_checkpoint(project, on):
    project.write(
        "a.py", "import hostler\ndef fit(x: int = 1):\n x += hostler.restore() or 0\n hostler.checkpoint(x)\n return x"
    )
    on("ssh")
    project.hostler("run", "--name=a", "a.py:fit")
    assert project.json("run", "--hosts=h1", "--init-from=a", "a.py:fit")["result"] == 2
    assert project.json("sweep", "--hosts=h1", "--init-from=a", "a.py:fit", "x=5,6")["best"]["value"] == 6


def test_files_that_two_hosts_wrote_under_one_name_are_both_kept(project, on):
    project.write(
        "a.py",
        """
        import hostler
        context = hostler.context()
        (context.run_dir / "same").write_text("alike")
        (context.run_dir / "scores").write_text(f"of rank {context.rank}")
        """,
    )
    assert "h1 and h2 both wrote scores" in project.hostler("run", "--name=a", *on("ssh").options, "a.py").stderr
    kept = {path.name: path.read_text() for path in project.path.glob("runs/a/s*")}
    assert kept == {"same": "alike", "scores": "of rank 0", "scores.from-h2": "of rank 1"}


def test_a_run_whose_files_cannot_be_copied_back_has_not_succeeded(project, on):
    ssh = on("ssh")
    project.write("a.py", "import hostler\n(hostler.context().run_dir / 'model').write_bytes(bytes(4_000_000))")
    project.prefix = [*project.prefix, "prlimit", "--fsize=3000000"]
    error = project.json("run", "--name=full", "--hosts=h1", "a.py", status=1)["error"]
    [left] = [path for scratch in ssh.scratch_left() for path in scratch.glob("runs/full/model")]
    assert f"the files in h1:{left.parent} stay there" in error["message"] and left.stat().st_size == 4_000_000
    shutil.rmtree(left.parents[2])


@pytest.mark.slow
def test_files_are_copied_while_the_job_runs_so_that_they_outlive_the_host(project, on):
    ssh = on("ssh")
    project.write(
        "a.py", "import time, hostler\n(hostler.context().run_dir / 'model').write_text('w')\ntime.sleep(600)"
    )
    launcher = project.start("run", "--name=a", "--hosts=h1", "a.py")
    wait_for((project / "runs/a/model").exists)
    kill_tree(ssh.servers["h1"])
    ssh.start_host("h1")
    assert (launcher.wait(60), (project / "runs/a/model").read_text()) == (1, "w")


LEAVING = """
    import os, hostler

    def leave(top):
        for name, mode in (("private", 0o600), ("program", 0o755), ("inner/deep", 0o644)):
            os.makedirs(os.path.dirname(f"{top}/{name}"), exist_ok=True)
            with open(f"{top}/{name}", "w") as file:
                file.write(name)
            os.chmod(file.name, mode)
        os.mkdir(f"{top}/empty", 0o700)
        for link, target in (("to-file", "program"), ("to-folder", "inner"), ("to-nothing", "nowhere")):
            os.symlink(target, f"{top}/{link}")

    leave(f"{hostler.context().run_dir}/out")
    leave("out")
"""


@pytest.mark.parametrize(
    "kind", ["ssh", *(pytest.param(each, marks=pytest.mark.slow) for each in ("via", "kubernetes", "vertex"))]
)
def test_modes_links_and_empty_folders_come_back_as_a_local_run_leaves_them(project, on, kind):
    project.write("a.py", LEAVING)
    project.hostler("run", "--name=here", "a.py")
    expected = content(project / "out")
    shutil.rmtree(project / "out")
    where = {"ssh": ["--hosts=h1"], "via": ["--via=h1"]}.get(kind, [f"--on={kind}"])
    on(kind)
    project.hostler("run", "--name=left", *where, "a.py")
    [working] = project.path.glob("runs/left/from-*/out")
    for top in (project / "runs/left/out", working):
        assert content(top) == expected
        assert (top / "empty").stat().st_mode & 0o777 == 0o700


def test_a_file_that_is_saved_beside_the_working_folder_is_copied_back(project, on):
    ssh = on("ssh")
    before = ssh.scratch_left()
    project.write("a.py", "import os\nos.mkdir('../models')\nopen('../models/m.pt', 'w').write('weights')")
    project.hostler("run", "--name=a", "--hosts=h1", "a.py")
    assert (project / "runs/a/from-h1/.outside/1/models/m.pt").read_text() == "weights"
    assert ssh.scratch_left() == before


@pytest.mark.parametrize("command", [["run", "a.py:fit"], ["sweep", "a.py:fit", "x=1,2"]], ids=lambda words: words[0])
def test_nothing_has_succeeded_at_any_time_if_its_working_folder_cannot_be_copied_back(project, on, command):
    ssh = on("ssh")
    project.write("a.py", "def fit(x: int = 0):\n    open('model', 'wb').write(bytes(4_000_000))\n    return x")
    project.prefix = [*project.prefix, "prlimit", "--fsize=3000000"]
    project.hostler(command[0], "--name=full", "--hosts=h1", *command[1:], status=1)
    left = {scratch: sorted(scratch.rglob("model")) for scratch in ssh.scratch_left()}
    [(scratch, models)] = [(scratch, models) for scratch, models in left.items() if models]
    assert [path.stat().st_size for path in models] == [4_000_000] * (2 if command[0] == "sweep" else 1)
    shutil.rmtree(scratch)
    [ending] = project.events("full", "ended")
    named = re.fullmatch(r"the files in h1:(.*) stay there: .*", ending["error"]["message"])
    assert ending["status"] == "failed" and models[0].is_relative_to(named[1])
