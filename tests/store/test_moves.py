"""A project may be moved or copied, and commands there touch only that one."""

import json
import shutil
import subprocess

import pytest

from hostler._core.store.places import moved
from store.samples import SAMPLES

# Each attempt adds to `out`, and fails until there is a file `go`.
TRAIN = """
    import os

    def fit(out: str, x: int = 0):
        print(os.getcwd(), x, file=open(out, "a"))
        assert os.path.exists("go")
        return x
    """


@pytest.fixture
def old(project):
    return project.write("old/train.py", TRAIN).parent


def elsewhere(old, how, name="new"):
    subprocess.run([*how.split(), old, old.with_name(name)], check=True)
    return old.with_name(name)


def contents(top):
    return {path: path.read_bytes() for path in top.rglob("*") if path.is_file()}


def forget_places(top):
    """Make the records as an earlier release wrote them."""
    for path in top.rglob("run.json"):
        path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "place"}))


def test_only_whole_paths_below_the_folder_are_mapped():
    moves = [{"until": 2, "paths": {"/a/p": "/a/p/q"}}, {"until": 3, "paths": {"/a/p/q": "/b"}}]
    mapped = ["/a/p", "--out=/a/p/m", "cd /a/p && python /a/p/t.py", "sqlite:////a/p/db", '["/a/p"]']
    assert moved(mapped, moves) == [each.replace("/a/p", "/b") for each in mapped]
    kept = ["/a/p2", "/x/a/p", "/a/p.old/m", "/a/p copy/m", "~/a/p"]
    assert moved(kept, moves) is kept
    assert moved("/a/p/m", moves, since=2.5) == "/a/p/m"


@pytest.mark.parametrize(("how", "has_place"), [("mv", True), ("cp -r", True), ("mv", False), ("cp -a", False)])
@pytest.mark.slow
def test_a_run_resumes_where_its_project_is_now(project, old, how, has_place):
    project.hostler("run", "--name=a", f"{old}/train.py:fit", f"--out={old}/out.txt", cwd=old, status=1)
    if not has_place:
        forget_places(old)
    new = elsewhere(old, how)
    before = contents(old)
    assert "log: runs/a/logs/worker-0.log" in project.hostler("show", "a", cwd=new).stdout
    project.hostler("resume", "a", cwd=new, status=1)
    last = elsewhere(new, "mv", "last")
    (last / "go").touch()
    project.hostler("resume", "a", cwd=last)
    assert (last / "out.txt").read_text().split() == [str(old), "0", str(new), "0", str(last), "0"]
    assert contents(old) == before


@pytest.mark.parametrize("has_place", [True, False])
@pytest.mark.slow
def test_a_sweep_that_is_copied_twice_runs_each_point_once_and_there(project, old, has_place):
    project.hostler("sweep", "--name=s", "-j1", "train.py:fit", "x=1,2", f"out={old}/out.txt", cwd=old, status=1)
    if not has_place:
        forget_places(old)
    new = elsewhere(old, "cp -a")
    project.hostler("resume", "--retry-failed", "s", cwd=new, status=1)
    last = elsewhere(new, "cp -a", "last")
    before = contents(old), contents(new)
    (last / "go").touch()
    trials = project.json("resume", "--retry-failed", "s", cwd=last)["trials"]
    assert [(each["status"], each["params"]["out"]) for each in trials] == [("succeeded", f"{last}/out.txt")] * 2
    more = project.json("sweep", "--from=s", "train.py:fit", "x=1,2,3", cwd=last)
    assert len(more["trials"]) == 3
    project.hostler("rerun", "--link=go", "s/0000", cwd=last)
    assert (contents(old), contents(new)) == before


def test_a_calls_paths_move_too(project, old):
    call = "import hostler, train, pathlib; hostler.run(train.fit, {'out': pathlib.Path.cwd() / 'out.txt'}, name='a')"
    project.python("-c", call, cwd=old, status=1)
    new = elsewhere(old, "cp -a")
    before = contents(old)
    (new / "go").touch()
    project.hostler("resume", "a", cwd=new)
    assert ((new / "out.txt").read_text().split()[2], contents(old)) == (str(new), before)


def test_a_rerun_is_resumed_and_removed_in_the_copy_alone(project, old):
    project.hostler("run", "--name=a", "train.py:fit", "--out=out.txt", cwd=old, status=1)
    project.hostler("rerun", "--name=b", "a", cwd=old, status=1)
    new = elsewhere(old, "cp -a")
    shutil.copytree(old / "runs", project / "runs")
    before = contents(old)
    project.hostler("resume", "b", cwd=new, status=1)
    project.hostler("rm", "a", "b", cwd=new)
    project.hostler("rm", "b")
    assert contents(old) == before


@pytest.mark.parametrize("has_place", [True, False])
def test_a_root_that_is_moved_alone_keeps_its_project(project, old, has_place):
    project.hostler("run", "--name=a", "train.py:fit", "--out=out.txt", cwd=old, status=1)
    if not has_place:
        forget_places(old)
    project.write("archive/notes.txt", "")
    (old / "runs").rename(project / "archive/runs")
    (old / "go").touch()
    project.hostler("resume", "a", cwd=project / "archive")
    assert (old / "out.txt").read_text().split() == [str(old), "0"] * 2


def test_a_copy_leaves_the_originals_job_alone_and_a_moved_project_keeps_it(project, old):
    project.write("bin/sbatch", "#!/bin/sh\ncat > /dev/null; echo 42").chmod(0o755)
    project.write("bin/squeue", f"#!/bin/sh\ntest -e {project / 'cancelled'} && echo 'CANCELLED|' || echo 'PENDING|'")
    project.write("bin/scancel", f"#!/bin/sh\ntouch {project / 'cancelled'}").chmod(0o755)
    (project / "bin/squeue").chmod(0o755)
    project.env["PATH"] = f"{project / 'bin'}:{project.env['PATH']}"
    said = project.hostler("run", "--on=slurm", "--detach", "--name=a", "train.py:fit", "--out=o", cwd=old).stderr
    assert "a is submitted" in said
    copy, new = elsewhere(old, "cp -a", "copy"), elsewhere(old, "mv")
    assert "it was not running" in project.hostler("stop", "a", cwd=copy).stderr
    project.hostler("rm", "a", cwd=copy)
    assert not (project / "cancelled").exists()
    assert "a: stopped\n" in project.hostler("stop", "a", cwd=new).stderr


@pytest.mark.slow
def test_a_models_later_action_inherits_its_secret_and_the_copys_paths(project, old):
    project.hostler("init", "--framework=torch", old / "model")
    source = (
        (old / "model/train.py")
        .read_text()
        .replace("    epochs:", '    out: str = ""\n    hf_token: str = ""\n    epochs:')
    )
    noting = '        print(self.hf_token, file=open(self.out, "a"))\n        return nn.Sequential'
    (old / "train.py").write_text(source.replace("        return nn.Sequential", noting))
    (old / ".gitignore").write_text("out.txt")  # The program's own copy of the secret.
    given = ["train.py:Stripes", f"--out={old}/out.txt", "--hf-token=hunter2hunter2"]
    project.hostler("do", "--name=m", "--max-steps=2", "train", *given, cwd=old)
    new = elsewhere(old, "cp -r")
    before = contents(old)
    done = project.hostler("do", "--name=m", "evaluate", "train.py:Stripes", cwd=new)
    assert ((new / "out.txt").read_text().split(), contents(old)) == (["hunter2hunter2"] * 2, before)
    public = [data for path, data in contents(new / "runs").items() if path.stat().st_mode & 0o077]
    assert not any(b"hunter2" in data for data in [*public, (done.stdout + done.stderr).encode()])


@pytest.mark.slow
@pytest.mark.release
def test_a_trainer_that_a_command_starts_with_a_whole_path_resumes_after_a_move(project, old):
    source = (SAMPLES / "trainer/project/train.py").read_text()
    (old / "train.py").write_text(source.replace('Path("paused").touch()', "raise SystemExit(3)"))
    project.env |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    command = ["sh", "-c", f"python train.py --data {old}/data"]
    project.hostler("run", "--name=a", *command, cwd=old, env={"PAUSE_AT": "6"}, status=1)
    new = elsewhere(old, "cp -r")
    before = contents(old)
    done = project.hostler("resume", "a", cwd=new)
    assert "resumes from step 4, in out/checkpoint-4" in done.stdout + done.stderr
    assert contents(old) == before
