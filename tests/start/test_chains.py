"""`--after`, `hostler wait`, `--notify` and `--on-end`."""

import json

import pytest

from gpu_queue.holding import HOLD, finish, gpus_of, started
from start.receiver import receiving
from support import wait_for

slow = pytest.mark.slow
TRAIN = """
    import hostler

    def fit(x: float = 0):
        before = hostler.restore()
        hostler.log(step=3, loss=x)
        hostler.checkpoint({"x": x})
        if x < 0:
            raise ValueError("x is negative")
        return before["x"] if before else x
    """


@pytest.fixture(autouse=True)
def programs(project):
    project.write("jobs.py", HOLD)
    project.write("train.py", TRAIN)


def test_a_run_starts_with_its_own_code_when_all_before_it_have_succeeded(project):
    for name in "ab":
        project.hostler("run", "--detach", "--name", name, "jobs.py:hold")
    project.hostler("run", "--detach", "--name=c", "--after=a", "--after=@last", "train.py:fit", "--x=7")
    project.write("train.py", "broken")
    finish(project, "a")
    assert "a and b to succeed" in project.hostler("show", "c").stdout
    assert "c: still pending" in project.hostler("wait", "--timeout=0.1", "a", "c", status=124).stderr
    finish(project, "b", "c")
    assert project.json("show", "c")["result"] == 7


def test_a_detached_run_keeps_its_code_and_its_config_through_an_edit_and_a_restart(project):
    project.write("value.py", "VALUE = 'first'")
    project.write("a.yaml", "first")
    project.write(
        "edits.py",
        """
        import os, shutil, sys, time, value
        os.mkdir("out")
        open("out/a.yaml", "w").close()  # Neither writing nor removing this makes the other `a.yaml` the run's own.
        shutil.rmtree("out")
        print(value.VALUE, open(sys.argv[2]).read())
        if not os.path.exists("edited"):
            open("begun", "w").close()
            while not os.path.exists("edited"):
                time.sleep(0.02)
            sys.exit(1)
        """,
    )
    project.hostler("run", "--detach", "--name=a", "--restarts=1", "edits.py", "--config", "a.yaml")
    wait_for((project / "begun").exists)
    project.write("value.py", "VALUE = 'second one'")
    project.write("a.yaml", "second one")
    project.write("edited", "")
    project.hostler("wait", "a")
    assert project.hostler("logs", "a").stdout.count("first first") == 2


@slow
def test_a_variable_that_a_later_edit_sets_does_not_reach_the_frozen_code(project):
    project.write("look.py", "import os, numpy\ndef fit():\n    return os.environ.get('OMP_SCHEDULE')")
    project.hostler("run", "--detach", "--name=a", "jobs.py:hold")
    project.hostler("run", "--detach", "--name=b", "--after=a", "--restarts=1", "look.py:fit")
    project.write("look.py", "import os\nos.environ['OMP_SCHEDULE'] = 'static'\nimport numpy")
    finish(project, "a", "b")
    assert project.json("show", "b")["result"] is None


@slow
def test_a_chain_fails_without_starting_and_is_resumed_as_a_chain(project):
    project.hostler("run", "--detach", "--name=a", "jobs.py:hold")
    gpus_of(project, "a")
    project.hostler("run", "--detach", "--name=b", "--after=a", "jobs.py:hold", "--seconds=0")
    project.hostler("stop", "a")
    project.hostler("wait", "a", status=1)
    project.hostler("wait", "b", status=1)
    assert project.json("show", "b")["error"]["message"] == "it was to start after a, which was stopped"
    assert "which was stopped" in project.hostler("resume", "b", status=1).stderr
    assert list(started(project)) == ["a"]
    project.hostler("resume", "--detach", "a")
    project.hostler("resume", "--detach", "b")
    finish(project, "a", "b")


@slow
def test_a_sweeps_best_and_its_trials_are_looked_up_when_it_has_ended(project):
    project.hostler("run", "--detach", "--name=gate", "jobs.py:hold")
    project.hostler("sweep", "--detach", "--name=s", "--after=gate", "train.py:fit", "x=3,1,2")
    project.hostler("run", "--detach", "--name=on", "--after=s", "--init-from=s/best", "train.py:fit", "--x=9")
    project.hostler("sweep", "--detach", "--name=more", "--after=s", "--from=s", "train.py:fit", "x=1,4")
    assert "has not ended" in project.refuses("rerun", "--after=s", "s/best")
    finish(project, "gate", "on", "more")
    assert project.json("show", "on")["result"] == 1
    assert [trial["params"]["x"] for trial in project.json("show", "more")["trials"]] == [3, 1, 2, 4]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["run", "--after=nothing", "train.py:fit"], '--after: there is no run "nothing"'),
        (["wait", "nothing"], 'there is no run "nothing"'),
        (["run", "--notify=nosuch://secret", "train.py:fit"], "Apprise cannot read nosuch://..."),
        (["run", "--via=a,b", "train.py:fit"], "name one machine"),
    ],
)
def test_a_mistake_is_refused_at_once(project, words, cause):
    error = project.refuses(*words)
    assert cause in error
    assert "secret" not in error


def test_one_message_says_how_a_run_ended_and_its_url_is_in_no_file(project):
    with receiving() as (port, messages):
        project.write("hostler.toml", f'notify = "json://127.0.0.1:{port}/hunter2"')
        project.hostler("run", "--detach", "--name=a", "--on-end=cat > summary", "-n2", "train.py:fit", "--x=0.25")
        project.hostler("wait", "a")
    [(path, message)] = messages
    assert (path, message["title"], message["type"]) == ("/hunter2", "a succeeded", "success")
    assert "loss=0.25 (step 3)" in message["message"]
    assert json.loads((project / "summary").read_text()) == project.json("show", "a")
    assert [path for path in project.path.glob("runs/**/*") if path.is_file() and b"hunter2" in path.read_bytes()] == []


@slow
def test_a_failure_after_restarts_and_a_sweep_are_each_told_once(project):
    with receiving() as (port, messages):
        project.env["HOSTLER_NOTIFY"] = f"json://127.0.0.1:{port}"
        project.hostler("run", "--name=a", "--restarts=1", "train.py:fit", "--x=-1", status=1)
        project.hostler("sweep", "--name=s", "train.py:fit", "x=2,1")
        project.hostler("run", "--name=b", "--after=a", "train.py:fit", status=1)
    failed, swept, not_started = (message for _, message in messages)
    assert (failed["type"], "ValueError: x is negative" in failed["message"]) == ("failure", True)
    assert "s/0001" in swept["message"]
    assert "after a, which has failed" in not_started["message"]


@slow
def test_a_notice_that_fails_does_not_fail_the_run(project):
    with receiving(status=500) as (port, messages):
        url = f"json://user:hunter2@127.0.0.1:{port}"
        said = project.hostler("run", "--name=a", "--notify", url, "--on-end=exit 3", "train.py:fit").stderr
    assert len(messages) == 1
    for text in (said, project.hostler("show", "a").stdout):
        assert "the message to json://... could not be sent" in text
        assert "--on-end exited with status 3" in text
        assert "hunter2" not in text


@slow
def test_python_takes_runs_and_sweeps_to_start_after(project):
    project.write(
        "chain.py",
        """
        import hostler
        first = hostler.run("jobs.py:hold", name="a", detach=True)
        search = hostler.sweep("train.py:fit", {"x": [1]}, name="s", after=first, detach=True)
        hostler.run("train.py:fit", name="b", after=[search, "a"], detach=True)
        """,
    )
    project.python("chain.py")
    assert [project.json("show", name)["waiting_for"] for name in "sb"] == ["a to succeed", "s and a to succeed"]
    finish(project, "a", "b")


def test_a_function_with_kwargs_gets_flags_of_these_names_after_two_dashes(project):
    project.write("own.py", "import hostler\nhostler.main(lambda **kwargs: print(kwargs))")
    assert "'after': '3'" in project.python("own.py", "--hostler-priority=2", "--", "--after=3", "--queue=1").stdout


WAYS_TO_WRITE = {
    "open": "open(name, 'w').write(text)",
    "replace": "Path('draft').write_text(text); os.replace('draft', name)",
    "shell": "os.system(f'echo {text} > {name}')",
    "subprocess": "subprocess.run(['sh', '-c', f'echo {text} > {name}'])",
    "pickled": "import pickle; pickle.loads(pickle.dumps(os.system))(f'echo {text} > {name}')",
    "fork": "(pid := os.fork()) or (Path(name).write_text(text), os._exit(0)); os.waitpid(pid, 0)",
}


@pytest.mark.parametrize("way", WAYS_TO_WRITE)
@pytest.mark.slow
def test_a_detached_run_reads_what_it_has_written_and_not_its_snapshot(project, way):
    for name in ("made.py", "a.yaml"):
        project.write(name, "V=1")
    project.write(
        "writes.py",
        f"""
        import os, subprocess, sys
        from pathlib import Path
        for name, text in (("made.py", "V=22"), ("a.yaml", "V=33")):
            {WAYS_TO_WRITE[way]}
        import made
        print(made.V, open(sys.argv[2]).read().strip())
        """,
    )
    project.hostler("run", "--detach", "--name=a", "writes.py", "--config", "a.yaml")
    project.hostler("wait", "a")
    assert project.hostler("logs", "a").stdout == "22 V=33\n"


def test_a_restart_reads_the_config_that_an_earlier_attempt_has_written(project):
    project.write("a.yaml", "64")
    project.write(
        "halves.py",
        """
        import sys
        print(size := int(open(sys.argv[2]).read()))
        open(sys.argv[2], "w").write(str(size // 2))
        sys.exit(size > 32)
        """,
    )
    project.hostler("run", "--detach", "--name=a", "--restarts=1", "halves.py", "--config", "a.yaml")
    project.hostler("wait", "a")
    assert project.hostler("logs", "a").stdout.split() == ["64", "32"]


def test_a_mistyped_function_is_refused_before_it_is_detached(project):
    assert "did you mean fit?" in project.refuses("run", "--detach", "train.py:fitt")
    assert project.json("ls") == []


def test_a_sweep_without_a_result_stays_failed_when_it_is_resumed(project):
    project.hostler("sweep", "--name=s", "train.py:fit", "x=-1,-2", status=1)
    assert "x is negative" in project.hostler("resume", "s", status=1).stderr
    project.hostler("wait", "s", status=1)


def test_the_options_of_a_resume_are_not_recorded_with_the_checkpoint_that_it_finds(project):
    project.write("a.py", "import os, hostler\nhostler.checkpoint(1)\nassert os.path.exists('go')")
    project.write("b.py", "import hostler\nassert hostler.restore() == 1")
    project.hostler("run", "--name=a", "a.py", status=1)
    project.hostler("run", "--name=b", "--after=a", "--init-from=a", "b.py", status=1)
    project.write("go", "")
    project.hostler("resume", "a")
    project.hostler("resume", "--detach", "--restarts=3", "b")
    project.hostler("wait", "b")
    assert json.loads((project / "runs/b/run.json").read_text())["job"]["settings"]["restarts"] == 0
