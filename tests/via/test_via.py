"""`--via`, over real sshd. The hosts see none of the laptop's files."""

import contextlib
import json
import os
import shutil
import sys
import time
from pathlib import Path

import psutil
import pytest

from gpu_queue.holding import HOLD
from project.wheels import BARE_PYTHON, as_options, make_wheel, offline, repack
from start.receiver import receiving_on
from support import REPOSITORY, wait_for

pytestmark = pytest.mark.slow

STEPS = """
    import time, hostler
    from pathlib import Path

    def fit(until: str):
        step = 0
        while not Path(until).exists():
            step += 1
            print("line", step)
            hostler.log(step=step, count=step)
            time.sleep(0.05)
        return step
    """
LARGE = """
    import hostler
    from pathlib import Path

    def fit(fails: bool = False):
        before = hostler.restore()
        hostler.checkpoint({"weights": bytes(40_000_000), "runs": before["runs"] + 1 if before else 1})
        Path("notes.txt").write_text("in the working folder")
        if fails and not before:
            raise RuntimeError("later")
        return before and before["runs"]
    """


@pytest.fixture
def via(on):
    cluster = on("via")
    yield cluster
    for name in ("home", *cluster.hosts):
        cluster.reconnect(name)


def on_host(via, name):
    [path] = via.folder.glob(f"h1/hostler-runs/*/runs/{name}")
    return path


def kill_laptop(project, via):
    """End every process of the project in the laptop's network namespace."""
    laptop = via.run("home", "readlink", "/proc/self/ns/net").strip()
    for process in project.processes():
        with contextlib.suppress(psutil.Error, OSError):
            if os.readlink(f"/proc/{process.pid}/ns/net") == laptop:
                process.kill()


@pytest.mark.stress
def test_nothing_is_lost_while_the_laptop_is_cut_off_for_minutes_and_its_processes_are_killed(project, via):
    project.write("train.py", STEPS)
    end = via.folder / "end"
    project.start("run", "--via=h1", "--name=cut", "train.py:fit", "--until", end)
    wait_for(lambda: project.events("cut", "metrics"))
    via.cut_off("home")
    back_at = time.monotonic() + 125
    kill_laptop(project, via)
    shown = project.hostler("show", "--json", "cut")
    assert (json.loads(shown.stdout)["status"], "h1 cannot be reached" in shown.stderr) == ("running", True)
    assert "h1 cannot be reached" in project.hostler("ls").stderr
    follower = project.start("logs", "-f", "cut")
    project.hostler("wait", "--timeout", back_at - time.monotonic(), "cut", status=124)
    steps = len(project.events("cut", "metrics"))
    via.reconnect("home")
    wait_for(lambda: len(project.events("cut", "metrics")) > steps + 1000)
    end.touch()
    out, _ = follower.communicate(timeout=60)
    summary = project.json("show", "cut")
    every_step = list(range(1, summary["result"] + 1))
    assert summary["status"] == "succeeded"
    assert [event["values"]["count"] for event in project.events("cut", "metrics")] == every_step
    assert out.splitlines() == [f"line {step}" for step in every_step]
    project.hostler("report", "cut")


def test_a_laptop_that_shuts_down_leaves_the_job_running_and_a_killed_launcher_is_lost(project, via):
    project.write("jobs.py", HOLD)
    follower = project.start("run", "--via=h1", "--name=held", "jobs.py:hold")
    wait_for(lambda: project.events("held", "params"))
    follower.terminate()
    assert follower.wait(30) == 143
    project.hostler("wait", "--timeout=1", "held", status=124)
    psutil.Process(project.events("held", "launched")[0]["pid"]).kill()
    assert "held: lost" in project.hostler("wait", "held", status=1).stderr
    assert project.json("resume", "held", "--", "--seconds=0")["status"] == "succeeded"


def test_a_large_checkpoint_stays_on_the_host_until_it_is_asked_for_or_needed(project, via):
    project.write("train.py", LARGE)
    project.hostler("run", "--via=h1", "--name=big", "train.py:fit", "--fails", status=1)
    assert not list(project.path.glob("runs/big/checkpoints/*/state.pickle"))
    assert (project / "runs/big/from-h1/notes.txt").read_text() == "in the working folder"
    shown = project.hostler("show", "big").stdout
    assert f"h1:{on_host(via, 'big')}" in shown
    assert "40 MB in checkpoints; `hostler fetch big`" in shown
    assert "still on its host: 40 MB" in project.hostler("wait", "big", status=1).stderr
    assert project.json("run", "--via=h1", "--name=there", "--init-from=big", "train.py:fit")["result"] == 1
    assert project.json("resume", "--via=none", "big")["result"] == 1
    project.hostler("fetch", "there")
    assert [
        path.stat().st_size > 40_000_000 for path in project.path.glob("runs/there/checkpoints/0*/state.pickle")
    ] == [True]
    assert "only there" not in project.hostler("show", "there").stdout
    remote = on_host(via, "there")
    project.hostler("rm", "there")
    assert not remote.exists()


@pytest.mark.release
def test_a_chain_with_a_queued_sweep_and_a_message_needs_no_laptop(project, via):
    project.write(
        "train.py", "import hostler\ndef fit(x: int):\n hostler.checkpoint(x)\n return (hostler.restore() - 2) ** 2"
    )
    project.write("next.py", "import hostler\ndef fit():\n return hostler.restore()")
    gate, options = via.folder / "gate", ("--via=h1", "--detach", "--hosts=h1,h2", "--queue")
    with receiving_on(via, "h1") as (port, messages):
        project.hostler("run", *options, "--name=gate", "sh", "-c", f"until [ -e {gate} ]; do sleep 0.05; done")
        project.hostler("sweep", *options, "--name=chained", "--after=gate", "train.py:fit", "x=1,2,3")
        last = ("--after=chained", "--init-from=chained/best", f"--notify=json://127.0.0.1:{port}/hunter2")
        project.hostler("run", *options, "--name=last", *last, "next.py:fit")
        assert project.json("show", "last")["waiting_for"] == "chained to succeed"
        wait_for(lambda: "run gate" in project.hostler("queue", "--via=h1", "--hosts=h1,h2").stdout)
        via.cut_off("home")
        gate.touch()
        [message] = wait_for(messages)
    via.reconnect("home")
    assert "result: 2" in message["message"]
    project.hostler("wait", "chained", "last")
    assert project.json("rerun", "chained/best")["result"] == 0
    assert not [path for path in on_host(via, "last").rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


def test_mistakes_and_outages_are_told_at_once_and_leave_no_folder(project, via):
    project.write("train.py", "")
    assert "closed cannot be reached" in project.refuses("run", "--via=closed", "train.py")
    assert "on h1: --num-gpus asks for 2" in project.refuses(
        "run", "--via=h1", "--name=again", "--num-gpus=2", "train.py"
    )
    assert not list(project.path.glob("runs/*/run.json"))
    project.hostler("run", "--name=here", "false", status=1)
    assert "h1 cannot see here" in project.refuses("run", "--via=h1", "--after=here", "train.py")
    project.hostler("run", "--via=h1", "--name=again", "train.py")
    shutil.rmtree(project / "runs/again")
    assert "is now" in project.hostler("run", "--via=h1", "--name=again", "train.py").stderr


def test_a_command_waits_for_a_host_that_is_down_only_as_long_as_it_took_to_answer(project, via):
    project.write("jobs.py", HOLD)
    project.hostler("run", "--via=h1", "--detach", "--name=held", "jobs.py:hold")
    record = project / "runs/held/.on-host.json"
    assert 2 <= json.loads(record.read_text())["answers_within"] <= 10
    record.write_text(json.dumps(json.loads(record.read_text()) | {"answers_within": 1}))
    spy = project.write("bin/ssh", f'#!/bin/sh\necho "$@" >> {project / "calls"}\nexec {via.folder}/bin/ssh "$@"')
    spy.chmod(0o755)
    via.cut_off("h1")
    shown = project.hostler("show", "held", env={"PATH": f"{spy.parent}:{project.env['PATH']}"})
    assert "h1 cannot be reached" in shown.stderr and "held" in shown.stdout
    assert "ConnectTimeout=1 " in (project / "calls").read_text().splitlines()[0]
    via.reconnect("h1")
    project.hostler("stop", "held")


def test_a_job_whose_command_is_killed_while_the_host_checks_it_is_found_again(project, via):
    gate, uv = via.folder / "built", via.folder / "bin/uv"
    uv.write_text(
        f'#!/bin/sh\nuntil [ -e {gate} ]; do sleep 0.05; done\nexec {Path(sys.executable).with_name("uv")} "$@"'
    )
    uv.chmod(0o755)
    project.write("requirements.txt", "")
    project.write("train.py", "print('once')")
    command = project.start("run", "--via=h1", "--install", "--env=UV_OFFLINE=1", "--name=early", "train.py")
    assert "building the environment" in command.stderr.readline()
    kill_laptop(project, via)
    gate.touch()
    project.hostler("wait", "early")
    uv.unlink()
    assert project.hostler("logs", "early").stdout == "once\n"


def test_a_resume_applies_edits_and_deletions_and_keeps_what_the_job_has_rewritten(project, via):
    code = """
        import pathlib, sys
        state = pathlib.Path("state.yaml")
        print("old", state.read_text(), pathlib.Path("extra.py").exists())
        state.write_text("the job's")
        sys.exit(not sys.argv[1:])
    """
    for name, text in {"train.py": code, "state.yaml": "the laptop's", "extra.py": ""}.items():
        project.write(name, text)
    assert "has no such Python" in project.refuses("run", "--via=h1", "--python=/no/python", "train.py")
    project.hostler("run", "--via=h1", "--name=edited", "train.py", status=1)
    project.write("train.py", code.replace("old", "new"))
    (project / "extra.py").unlink()
    assert project.hostler("resume", "edited", "--", "ok").stdout == "new the job's False\n"


def test_one_trials_model_is_fetched_from_the_sweeps_working_folder(project, via):
    code = """
        import pathlib
        def fit(x: int, out: pathlib.Path):
            out.mkdir(parents=True)
            (out / "model").write_bytes(bytes(34_000_000))
            return x
    """
    project.write("train.py", code)
    said = project.hostler("sweep", "--via=h1", "--name=models", "train.py:fit", "x=2,1", "--out=out/{hostler.name}")
    assert "repeat it: hostler rerun models/0001" in said.stderr
    assert "runs/models/from-h1/out/models/0001" in project.hostler("fetch", "models/best").stderr
    assert [path.parent.name for path in project.path.glob("runs/models/**/model")] == ["0001"]


@pytest.mark.release
def test_an_experiments_actions_share_their_model_on_the_host(project, via):
    project.write("digits.py", (REPOSITORY / "examples/experiment_torch.py").read_text())
    project.hostler("do", "--via=h1", "--name=m", "--detach", "--max-steps=20", "train", "digits.py:Digits")
    there = project.json("do", "--via=h1", "--name=m", "--after=m", "evaluate", "digits.py:Digits")
    assert project.json("do", "--name=m", "evaluate", "digits.py:Digits")["result"] == there["result"]


def test_hosts_with_only_python_get_uv_and_the_projects_environment(project, on):
    cluster = on("ssh")
    make_wheel(cluster.folder / "wheels", "tiny", "1")
    project.write("requirements.txt", "tiny")
    project.write("train.py", "import tiny\ndef fit():\n    return tiny.VERSION")
    options = ("--hosts=h1,h2", "--python", BARE_PYTHON, "--install", *as_options(offline(cluster.folder / "wheels")))
    first, second = (project.hostler("run", "--json", *options, "train.py:fit") for _ in range(2))
    assert json.loads(first.stdout)["results"] == json.loads(second.stdout)["results"] == ["1", "1"]
    assert all(f"{host}: building the environment" in first.stderr for host in cluster.hosts)
    assert "building" not in second.stderr
    assert len(list(cluster.folder.glob("h?/.cache/hostler/uv-*/bin/uv"))) == 2


@pytest.mark.release
@pytest.mark.parametrize("way", ["--hosts=h1", "--via=h1"])
def test_a_host_installs_the_project_itself_with_an_extra_and_runs_its_edits(project, via, way):
    wheels = via.folder / f"wheels{way[:5]}"
    make_wheel(wheels, "tiny", "1")
    repack(wheels, "setuptools")
    about = """
        project = {name = "mine", version = "1", optional-dependencies.gpu = ["tiny"], scripts.fit = "mine:fit"}
        build-system = {requires = ["setuptools"], build-backend = "setuptools.build_meta"}
        """
    project.write("pyproject.toml", about)
    options = (way, "--python", BARE_PYTHON, "--install", "--extra=gpu", *as_options(offline(wheels)))
    for text in ("first", "second"):
        project.write("src/mine/__init__.py", f"import tiny\ndef fit():\n    print({text!r}, tiny.VERSION)")
        ended = project.hostler("run", *options, "fit")
        assert (ended.stdout, "building" in ended.stderr) == (f"{text} 1\n", text == "first")


@pytest.mark.parametrize(
    ("attribute", "expected"), [("result", "5"), ("metrics", "{'loss': 5}"), ("history()[0]['loss']", "5")]
)
def test_each_attribute_of_a_run_in_python_is_brought_up_to_date(project, via, attribute, expected):
    project.write("train.py", "import hostler\ndef fit():\n    hostler.log(loss=5)\n    return 5")
    name = f"fresh-{attribute[:6]}"
    project.hostler("run", "--via=h1", "--detach", f"--name={name}", "train.py:fit")
    wait_for(lambda: '"ended"' in (on_host(via, name) / "events.jsonl").read_text())
    assert project.events(name, "ended") == []
    assert project.python("-c", f"import hostler; print(hostler.Run({name!r}).{attribute})").stdout.strip() == expected


def test_a_file_that_has_been_fetched_stays_when_it_is_deleted_on_the_host(project, via):
    project.write(
        "train.py",
        """
        import hostler

        def fit(x: int):
            (hostler.context().run_dir / "model").write_bytes(bytes(34_000_000))
            (hostler.context().run_dir / "notes").write_text("small")
            return x
        """,
    )
    project.hostler("sweep", "--via=h1", "--name=freed", "train.py:fit", "x=1,2")
    project.hostler("fetch", "freed/0000")
    for name in ("model", "notes"):
        (on_host(via, "freed") / "0000" / name).unlink()
    project.hostler("fetch", "freed/0001")
    sizes = [path.stat().st_size for name in ("model", "notes") for path in project.path.glob(f"runs/freed/*/{name}")]
    assert sizes == [34_000_000, 34_000_000, 5, 5]


def test_a_copy_stays_while_its_file_grows_too_large_and_goes_when_the_job_deletes_it(project, via):
    project.write(
        "train.py",
        """
        import time, hostler
        from pathlib import Path

        def fit(signals: Path):
            table, flag = hostler.context().run_dir / "table", hostler.context().run_dir / "flag"
            for step, size in enumerate((10, 100_000)):
                table.write_bytes(bytes(size))
                flag.unlink() if step else flag.touch()
                hostler.log(step=step, size=size)
                while not (signals / f"grown-{step}").exists():
                    time.sleep(0.05)
        """,
    )
    project.hostler("run", "--via=h1", "--detach", "--name=grown", "train.py:fit", "--signals", via.folder)
    for step, size in enumerate((10, 100_000)):
        wait_for(lambda size=size: project.json("show", "grown")["metrics"] == {"size": size})
        assert ((project / "runs/grown/table").stat().st_size, (project / "runs/grown/flag").exists()) == (10, not step)
        (via.folder / f"grown-{step}").touch()
    project.hostler("wait", "grown")
    assert (project / "runs/grown/table").stat().st_size == 100_000


def test_a_copy_of_the_project_gets_folders_of_its_own_on_the_host_and_a_moved_one_keeps_them(project, via):
    old = project.write("old/train.py", LARGE).parent
    project.hostler("run", "--via=h1", "--name=model", "train.py:fit", "--fails", cwd=old, status=1)
    original = on_host(via, "model")

    def files():
        return {path: path.stat().st_mtime_ns for path in original.parents[1].rglob("*") if path.is_file()}

    before = files()
    for name in ("resumed", "removed", "late"):
        shutil.copytree(old, project / name, symlinks=True)
    moved = old.rename(project / "moved")
    assert project.json("resume", "model", cwd=project / "resumed")["result"] == 1
    assert "stays on h1 for the original" in project.hostler("rm", "model", cwd=project / "removed").stderr
    project.hostler("run", "--via=h1", "--name=model", "train.py:fit", cwd=project / "removed")
    assert (files(), len(list(via.folder.glob("h1/hostler-runs/*/runs/model")))) == (before, 3)
    assert project.json("resume", "model", cwd=moved)["result"] == 1
    assert "its original has been resumed since" in project.refuses("resume", "model", cwd=project / "late")
    project.hostler("rm", "model", cwd=moved)
    assert not original.exists()


def test_a_secret_reaches_the_job_on_the_host_and_no_file_there_that_others_can_read(project, via):
    project.write("a.py", "def fit(x: int, token: str):\n    print(token)\n    return len(token)")
    project.hostler("sweep", "--via=h1", "--name=secret", "a.py:fit", "x=1,2", "token=hunter2hunter2")
    assert project.json("rerun", "secret/0001")["result"] == 14
    files = [path for top in (project / "runs", on_host(via, "secret").parent) for path in top.rglob("*")]
    public = [path for path in files if path.is_file() and path.stat().st_mode & 0o077]
    assert [path for path in public if b"hunter2" in path.read_bytes()] == []
