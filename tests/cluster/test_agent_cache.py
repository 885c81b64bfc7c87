"""`--watch`, and calls of `hostler.run` that share a template."""

import json
import signal
import time
from pathlib import Path

import psutil
import pytest

from support import HOSTLER, wait_for

TRAIN = """
    import json, os, time
    import numpy, helper

    def fit(scale: int = 1):
        print(json.dumps([helper.VALUE * scale, os.getppid()]))
        time.sleep(helper.PAUSE)
"""


@pytest.fixture
def watch(project):
    def start(*words, pause=0):
        project.write("train.py", TRAIN)
        project.write("helper.py", f"VALUE, PAUSE = 1, {pause}")
        return project.start("run", "--watch", "--name=a", *words, "train.py:fit")

    return start


def said(process):
    return json.loads(process.stdout.readline())


def read_until(process, text):
    for line in process.stderr:
        if text in line:
            return
    pytest.fail(f"it never said {text}")


def test_each_save_runs_the_new_code_from_one_template(project, watch):
    watcher = watch()
    _, template = said(watcher)
    for value in (2, 3, 4):  # The same size within one second, which Python's own cache would miss.
        read_until(watcher, "watching for a save")
        project.write("helper.py", "import numpy.fft\n" * (value == 4) + f"VALUE, PAUSE = {value}, 0")
        assert said(watcher) == [value, template]
    read_until(watcher, "watching for a save")
    watcher.send_signal(signal.SIGINT)
    assert watcher.wait(60) == 130
    assert not psutil.pid_exists(template)
    assert [project.events(name, "worker-mode")[0]["warm"] for name in ("a", "a-2", "a-3", "a-4")] == [True] * 4


@pytest.mark.parametrize("moves_aside", [False, True])
def test_a_slow_save_is_one_run(project, watch, moves_aside):
    watcher, helper = watch(), project / "helper.py"
    said(watcher)
    read_until(watcher, "watching for a save")
    if moves_aside:
        helper.rename(project / "helper.py~")
        time.sleep(0.3)
    with helper.open("w") as file:
        time.sleep(0.3)
        file.write("VALUE, PAUSE = 2, 0")
    assert said(watcher)[0] == 2
    read_until(watcher, "watching for a save")
    watcher.send_signal(signal.SIGINT)
    assert watcher.wait(60) == 130
    assert sorted(path.name for path in (project / "runs").glob("a*")) == ["a", "a-2"]


def test_a_file_that_stays_empty_or_gone_is_a_save_too(project, watch):
    watcher = watch()
    for save, error in [(lambda path: path.write_text(""), "AttributeError"), (Path.unlink, "ModuleNotFoundError")]:
        read_until(watcher, "watching for a save")
        save(project / "helper.py")
        read_until(watcher, error)
    watcher.send_signal(signal.SIGINT)
    watcher.wait(60)


def test_a_save_stops_the_run_that_is_going_on_and_ctrl_c_ends_all(project, watch):
    watcher = watch(pause=100)
    said(watcher)
    project.write("draft", "VALUE, PAUSE = 2, 100").replace(project / "helper.py")
    assert said(watcher)[0] == 2
    watcher.send_signal(signal.SIGINT)
    assert watcher.wait(60) == 130
    assert [project.events(name, "ended")[0]["reason"] for name in ("a", "a-2")] == ["the saving of a file", "Ctrl-C"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_watch_also_while_a_save_stops_the_run(project, number):
    code = "import os, time, hostler\nhostler.should_stop()\nprint(1)\nwhile not os.path.exists('go'): time.sleep(0.01)"
    project.write("train.py", code)
    watcher = project.start("run", "--watch", "--name=a", "--grace=1h", "train.py")
    said(watcher)
    project.write("train.py", f"{code}\n")
    read_until(watcher, "stopping, by the saving of a file")
    watcher.send_signal(number)
    project.write("go", "")
    assert watcher.wait(60) == 128 + number


def test_sigint_ends_a_watch_that_a_script_started_in_the_background(project):
    project.write("train.py", "pass")
    watcher = project.start("-c", 'trap "" INT; exec "$0" run --watch train.py', HOSTLER, program="sh")
    read_until(watcher, "watching for a save")
    watcher.send_signal(signal.SIGINT)
    assert watcher.wait(60) == 130


def test_mistakes_are_shown_and_it_goes_on_watching(project, watch):
    project.write("args.yaml", "scale: 2")
    watcher = watch("--config=args.yaml")
    assert said(watcher)[0] == 2
    for name, wrong, right, error, value in [
        ("helper.py", "VALUE = (", "VALUE, PAUSE = 3, 0", "SyntaxError", 6),
        ("args.yaml", "scal: 3", "scale: 3", "did you mean", 9),
    ]:
        read_until(watcher, "watching for a save")
        project.write(name, wrong)
        read_until(watcher, error)
        read_until(watcher, "watching for a save")
        project.write(name, right)
        assert said(watcher)[0] == value
    watcher.kill()
    wait_for(lambda: not project.processes(), 10)


def test_a_wrong_command_is_refused_at_once(project):
    project.write("train.py", "def fit(): pass")
    assert "stays in the foreground" in project.refuses("run", "--watch", "--detach", "train.py")
    assert "did you mean fit" in project.refuses("run", "--watch", "train.py:fitt")


def test_calls_share_a_template_while_a_new_one_would_be_the_same(project):
    project.write("train.py", "import os, numpy, own\ndef fit():\n return own.VALUE, os.getppid(), os.getenv('MODE')")
    code = """
        import json, os, pathlib, signal, time, hostler

        def run(value, **options):
            pathlib.Path("own.py").write_text(f"VALUE = {value}")
            seen.append(hostler.run("train.py:fit", **options).result)

        seen = []
        run(0), run(1)
        if not (child := os.fork()):
            run(1)
            raise SystemExit(seen[-1][1] == seen[0][1])
        assert os.waitpid(child, 0)[1] == 0
        run(2)
        os.environ["MODE"] = "new"
        run(3)
        os.kill(seen[-1][1], signal.SIGKILL)
        while os.path.exists(f"/proc/{seen[-1][1]}"):
            time.sleep(0.01)
        run(4)
        print(json.dumps(seen))
    """
    values, templates, modes = zip(*json.loads(project.python(project.write("caller.py", code)).stdout), strict=True)
    assert (values, modes) == ((0, 1, 2, 3, 4), (None, None, None, "new", "new"))
    assert [templates.index(each) for each in templates] == [0, 0, 0, 3, 4]
    assert not project.processes()


def test_the_users_own_preloaded_module_is_read_afresh(project):
    project.write("train.py", "import own\ndef fit():\n return own.VALUE")
    code = """
        import pathlib, hostler
        for value in (1, 22):
            pathlib.Path("own.py").write_text(f"VALUE = {value}")
            print(hostler.run("train.py:fit", preload="own").result)
    """
    assert project.python(project.write("caller.py", code), env={"PYTHONPATH": str(project.path)}).stdout == "1\n22\n"
