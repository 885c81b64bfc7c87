"""While a sampler or a disk hangs, stops, time limits and the pruner still act.

Each test holds the slow part until it has seen them act, so none depends on a clock.
"""

import json
import signal
import sqlite3
import sys
from contextlib import closing

import pytest

from slow_disk import SLOW_DISK
from support import wait_for

SLOW_SAMPLER = """
    import os, sys, time, optuna, hostler

    def space(trial):
        if trial.number == 1:
            open("asking", "w").close()
            while not os.path.exists("release"):
                time.sleep(0.01)
        return {"x": trial.suggest_float("x", 0, 1)}

    def fit(x):
        while not os.path.exists("asking"):
            time.sleep(0.01)
        for step in range(10**6):
            hostler.log(loss=step, step=step)
            if hostler.should_stop():
                return step
            time.sleep(0.01)

    options = {
        "pruner": {"pruner": optuna.pruners.ThresholdPruner(upper=2.5)},
        "trial limit": {"trial_time_limit": 1},
        "sweep limit": {"time_limit": 2},
        "none": {},
    }
    print(hostler.sweep(fit, space, name="s", trials=2, parallel=2, **options[sys.argv[1]]).status)
"""
SAVING = """
    import os, time, hostler

    def fit(x: int = 0):
        if x == 0:
            with hostler.checkpoint_folder(1) as path:
                (path / "weights").write_text("1")
            return 0
        while not os.path.exists("syncing"):
            time.sleep(0.01)
        for step in range(10**6):
            hostler.log(loss=step, step=step)
            if hostler.should_stop():
                return step
"""


def start_sweep(project, options):
    project.write("search.py", SLOW_SAMPLER)
    launcher = project.start("search.py", options, program=sys.executable)
    wait_for((project / "asking").exists)
    return launcher


@pytest.mark.parametrize(("options", "status"), [("pruner", "pruned"), ("trial limit", "stopped")])
def test_a_trial_is_ended_while_the_sampler_hangs(project, options, status):
    launcher = start_sweep(project, options)
    [ended] = wait_for(lambda: project.events("s", "trial-ended"))
    assert (ended["number"], ended["status"], len(project.events("s", "trial-asked"))) == (0, status, 1)
    (project / "release").touch()
    assert launcher.communicate()[0] == "succeeded\n"
    assert [event["status"] for event in project.events("s", "trial-ended")] == [status] * 2
    if status == "pruned":
        assert [event["value"] for event in project.events("s/0000", "result")] == [3]


@pytest.mark.parametrize("options", ["sweep limit", "none"])
@pytest.mark.slow
def test_a_sweep_ends_while_the_sampler_hangs_and_resumes(project, options):
    launcher = start_sweep(project, options)
    if options == "none":
        launcher.send_signal(signal.SIGINT)
    assert launcher.communicate(timeout=60)[0] == "stopped\n"
    (project / "release").touch()
    summary = project.json("resume", "s", "--trial-time-limit=1", "--time-limit=1h")
    assert [trial["label"] for trial in summary["trials"] if trial["value"] is not None] == ["s/0000", "s/0001"]


@pytest.mark.parametrize("reason", ["Ctrl-C", "its time limit"])
def test_a_run_is_stopped_while_its_checkpoint_syncs_and_keeps_that_checkpoint(project, reason):
    project.write("train.py", SAVING)
    project.write("slow.py", SLOW_DISK)
    limit = [] if reason == "Ctrl-C" else ["--time-limit=3"]
    launcher = project.start("slow.py", "run", "--name=a", *limit, "train.py:fit", program=sys.executable)
    wait_for((project / "syncing").exists)
    if not limit:
        launcher.send_signal(signal.SIGINT)
    wait_for(lambda: project.events("a", "worker-ended"))
    assert [event["reason"] for event in project.events("a", "stopping")] == [reason]
    assert not project.events("a", "ended")
    (project / "release").touch()
    assert launcher.wait(60) == (0 if limit else 130)
    assert [path.read_text() for path in project.path.glob("runs/a/checkpoints/*/weights")] == ["1"]
    assert [event["event"] for event in project.events("a")][-2:] == ["checkpoint", "ended"]


def test_a_second_ctrl_c_gives_up_on_a_disk_that_hangs(project):
    project.write("train.py", SAVING)
    project.write("slow.py", SLOW_DISK)
    launcher = project.start("slow.py", "run", "--name=a", "train.py:fit", program=sys.executable)
    wait_for((project / "syncing").exists)
    launcher.send_signal(signal.SIGINT)
    assert any("Ctrl-C gives that up" in line for line in launcher.stderr)
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait(60) == 130
    assert project.json("show", "a")["status"] == "stopped"


def test_the_pruner_answers_one_trial_while_another_syncs(project):
    project.write("train.py", SAVING)
    project.write("slow.py", SLOW_DISK.partition("from hostler._core")[0] + "import search")
    project.write(
        "search.py",
        """
        import json, optuna, hostler
        pruner = optuna.pruners.ThresholdPruner(upper=2.5)
        sweep = hostler.sweep("train.py:fit", {"x": [0, 1]}, name="s", parallel=2, pruner=pruner)
        print(json.dumps([trial.status for trial in sweep.trials]))
        """,
    )
    launcher = project.start("slow.py", program=sys.executable)
    [ended] = wait_for(lambda: project.events("s", "trial-ended"))
    assert (ended["number"], ended["status"]) == (1, "pruned")
    (project / "release").touch()
    assert json.loads(launcher.communicate()[0]) == ["succeeded", "pruned"]


@pytest.mark.parametrize("gives_up", [False, True])
@pytest.mark.slow
def test_a_stopped_sweep_waits_for_its_database_until_a_further_ctrl_c(project, gives_up):
    waits = "open('began', 'w').close()\n    while not os.path.exists('locked'): time.sleep(0.01)"
    project.write("t.py", f"import os, time\ndef fit(x: int):\n    {waits}\n    return x")
    launcher = project.start("sweep", "--name=s", "--storage=sqlite:///s.db?timeout=200", "t.py:fit", "x=choice(7)")
    wait_for((project / "began").exists)
    with closing(sqlite3.connect(project / "s.db", timeout=60)) as database:
        database.execute("BEGIN EXCLUSIVE")
        (project / "locked").touch()
        wait_for(lambda: project.events("s/0000", "ended"))
        launcher.send_signal(signal.SIGINT)
        assert any("still being saved" in line for line in launcher.stderr)
        if gives_up:
            launcher.send_signal(signal.SIGINT)
            assert "`hostler resume s` adds them" in launcher.stderr.read()
        database.rollback()
        launcher.wait(60)
        if gives_up:
            project.hostler("resume", "s")
        assert database.execute("SELECT value FROM trial_values").fetchall() == [(7,)]
