import json
import random
import signal
import time

import psutil
import pytest

from support import wait_for

FAULTY = """
    import ctypes, os, signal, time, hostler
    def fit(how: str):
        if how == "raise":
            raise ValueError("the cause")
        if how == "segv":
            ctypes.string_at(0)
        if how == "oom":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "slow":
            hostler.log(loss=5)
        if how in ("hang", "slow"):
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            time.sleep(600)
        return float(how)
"""
RESUMABLE = """
    import os, time, hostler
    def fit(x: float):
        for step in range(hostler.restore() or 0, 4):
            with open("steps", "a") as file:
                file.write(f"{os.environ['HOSTLER_RUN_NAME']} {x} {step}\\n")
            hostler.checkpoint(step + 1)
            while step == 1 and os.path.exists("hold"):
                if hostler.should_stop():
                    return -1
                time.sleep(0.01)
        return x
"""


def steps(project):
    return (project / "steps").read_text().splitlines() if (project / "steps").exists() else []


def hold_two_trials(project, *options):
    project.write("a.py", RESUMABLE)
    project.write("hold", "")
    launcher = project.start("sweep", "--name=s", "-j2", *options, "a.py:fit", "x=1,2,3")
    wait_for(lambda: len(project.events("s/0000", "checkpoint") + project.events("s/0001", "checkpoint")) == 4)
    return launcher


def test_each_fault_fails_its_own_trial_with_its_reason(project):
    project.write("a.py", FAULTY)
    space = "how=7,raise,segv,oom,hang,nan,-inf,slow,6"
    summary = project.json("sweep", "--name=s", "-j2", "--trial-time-limit=2", "--grace=0.1", "a.py:fit", space)
    assert [trial["status"] for trial in summary["trials"]] == ["succeeded", *["failed"] * 6, "stopped", "succeeded"]
    assert (summary["status"], summary["best"]["value"]) == ("succeeded", 5)
    reasons = ["the cause", "SIGSEGV", "SIGKILL", "time limit", "nan", "-inf"]
    for number, reason in enumerate(reasons, 1):
        assert reason in project.json("show", f"s/000{number}")["error"]["message"]


def test_five_failures_at_the_start_stop_the_sweep_and_show_the_error(project):
    project.write("a.py", "def fit(x): raise ValueError('always')")
    err = project.hostler("sweep", "--name=s", "a.py:fit", "x=0.0..1", status=1).stderr
    assert err.splitlines()[-2:] == ["ValueError: always", "log: runs/s/0000/logs/worker-0.log"]
    assert len(project.json("show", "s")["trials"]) == 5


def test_a_metric_that_never_comes_is_named(project):
    project.write("a.py", "import hostler\ndef fit(x): hostler.log(val_loss=x)")
    err = project.hostler("sweep", "--metric=loss", "a.py:fit", "x=1,2", status=1).stderr
    assert 'neither logged nor printed "loss", but has val_loss' in err


@pytest.mark.parametrize("how", ["ctrl-c", "stop", "kill"])
@pytest.mark.slow
def test_interrupted_trials_go_on_from_their_checkpoints(project, how):
    launcher = hold_two_trials(project)
    assert "running already" in project.refuses("resume", "s")
    assert "is a trial" in project.refuses("resume", "s/0000")
    if how == "stop":
        project.hostler("stop", "s")
    else:
        launcher.send_signal(signal.SIGINT if how == "ctrl-c" else signal.SIGKILL)
    assert launcher.wait() == {"ctrl-c": 130, "stop": 143, "kill": -9}[how]
    wait_for(lambda: not project.processes(), seconds=5)
    summary, status = project.json("show", "s"), "lost" if how == "kill" else "stopped"
    assert (summary["status"], summary["best"]) == (status, None)
    assert [trial["status"] for trial in summary["trials"]] == [status] * 2

    (project / "hold").unlink()
    assert [trial["value"] for trial in project.json("resume", "s")["trials"]] == [1, 2, 3]
    assert len(steps(project)) == len(set(steps(project))) == 12


@pytest.mark.slow
def test_what_an_interrupted_trial_saves_and_reads_back_is_not_shared_as_a_download(project):
    code = """
        import os, pathlib, signal, sys, time
        x, saved = sys.argv[-1].removeprefix("--x="), pathlib.Path("state.txt")
        if saved.exists():
            x = saved.read_text()
        elif x == "1":
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(not saved.write_text(x)))
            print("training", flush=True)
            time.sleep(600)
        print("loss:", x)
    """
    project.write("a.py", code)
    launcher = project.start("sweep", "--name=s", "-j1", "--metric=loss", "a.py", "x=1,2")
    log = project / "runs/s/0000/logs/worker-0.log"
    wait_for(lambda: log.exists() and "training" in log.read_text())
    launcher.terminate()
    launcher.wait()
    assert [trial["value"] for trial in project.json("resume", "s")["trials"]] == [1, 2]


def test_what_a_restarted_trial_reads_back_is_not_shared_as_a_download(project):
    code = """
        import pathlib, sys
        x, saved = sys.argv[-1].removeprefix("--x="), pathlib.Path("state.txt")
        if saved.exists():
            x = saved.read_text()
        elif x == "1":
            sys.exit(saved.write_text(x))
        print("loss:", x)
    """
    project.write("a.py", code)
    trials = project.json("sweep", "-j1", "--restarts=1", "--metric=loss", "a.py", "x=1,2")["trials"]
    assert [trial["value"] for trial in trials] == [1, 2]


@pytest.mark.slow
def test_a_trials_time_limit_counts_its_time_up_to_its_last_checkpoint(project):
    launcher = hold_two_trials(project, "--trial-time-limit=1h")
    launcher.terminate()
    launcher.wait()
    for trial, kind in (("0000", "checkpoint"), ("0001", "ended")):  # Each has taken two hours to get there.
        events = project.events(f"s/{trial}")
        late = max(index for index, event in enumerate(events) if event["event"] == kind)
        events[late:] = [event | {"time": event["time"] + 7200} for event in events[late:]]
        (project / f"runs/s/{trial}/events.jsonl").write_text("".join(json.dumps(each) + "\n" for each in events))
    resumed = project.start("resume", "--json", "s")
    wait_for(lambda: project.events("s", "trial-ended"))
    (project / "hold").unlink()
    assert [trial["value"] for trial in json.loads(resumed.communicate()[0])["trials"]][1:] == [2, 3]
    assert project.events("s/0000", "stopping")[-1]["reason"] == "its time limit"


def test_a_second_ctrl_c_kills_the_trials(project):
    project.write("a.py", FAULTY)
    launcher = project.start("sweep", "--name=s", "--grace=1h", "a.py:fit", "how=slow,1")
    wait_for(lambda: project.events("s/0000", "metrics"))
    launcher.send_signal(signal.SIGINT)
    wait_for(lambda: project.events("s/0000", "stopping"))
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait() == 130
    assert len(project.json("show", "s")["trials"]) == 1


@pytest.mark.parametrize("victim", ["worker", "template", "agent"])
def test_a_preempted_trial_runs_again_and_is_counted_once(project, victim):
    launcher = hold_two_trials(project)
    worker = psutil.Process(project.events("s/0000", "worker-started")[0]["pid"])
    if victim == "worker":
        worker.terminate()
    else:
        worker.parents()[victim == "agent"].kill()
    wait_for(lambda: len(project.events("s/0000", "attempt")) == 2)
    (project / "hold").unlink()
    assert launcher.wait() == 0
    assert [trial["value"] for trial in project.json("show", "s")["trials"]] == [1, 2, 3]


def test_without_a_budget_it_runs_until_its_time_limit(project):
    project.write("a.py", "def fit(x): return x")
    summary = project.json("sweep", "--sampler=random", "--time-limit=4", "a.py:fit", "x=0.0..1")
    assert summary["status"] == "stopped"
    assert summary["best"]["value"] == min(t["value"] for t in summary["trials"] if t["value"] is not None)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.release) for seed in range(1, 4))])
@pytest.mark.slow
def test_nothing_is_lost_or_repeated_over_many_kills(project, seed):
    chance, is_grid, count = random.Random(seed), seed % 2 == 0, 60
    project.write("a.py", RESUMABLE)
    space = [f"--trials={count}", "a.py:fit", f"x=range({count})" if is_grid else "x=0.0..1"]
    command, finished, params = ["sweep", "--name=s", "-j2", *space], {}, {}
    for _ in range(10):
        before = len(steps(project))
        launcher = project.start(*command)
        wait_for(lambda: len(steps(project)) > before or launcher.poll() is not None)  # noqa: B023
        time.sleep(chance.uniform(0, 0.08))
        launcher.kill()
        launcher.wait()
        wait_for(lambda: not project.processes(), seconds=5)
        command = ["resume", "s"]
        for trial in project.json("show", "s")["trials"]:
            assert params.setdefault(trial["label"], trial["params"]) == trial["params"]
            if trial["status"] == "succeeded":
                finished.setdefault(trial["label"], len(project.events(trial["label"], "attempt")))
    trials = project.json("resume", "s")["trials"]
    assert [trial["label"] for trial in trials] == [f"s/{number:04}" for number in range(count)]
    assert all(trial["value"] == trial["params"]["x"] for trial in trials)
    assert len({trial["value"] for trial in trials}) == count
    assert params.items() <= {trial["label"]: trial["params"] for trial in trials}.items()
    assert finished == {label: len(project.events(label, "attempt")) for label in finished}
    assert {row["status"] for row in project.json("ls", "s")} == {"succeeded"}
