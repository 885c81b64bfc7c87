"""A stop may reach a worker at any instruction. These tests choose the awkward ones."""

import json
import signal

import pytest

from support import wait_for

# Python takes a signal where a function starts or a call returns. Each run has its signal at the next such point.
AT_EVERY_POINT = """
    import itertools, json, signal, sys, hostler
    from hostler._core.worker.connection import STOP_SIGNAL

    def fit(point: int, fails: bool, number: int):
        points = itertools.count()
        def on_event(frame, event, _):
            if event in ("call", "c_return") and next(points) == point + 1:
                signal.raise_signal(number)
        sys.setprofile(on_event)
        if fails:
            raise ValueError("the cause")
        return "the result"

    def ending(point):
        number = signal.SIGINT if sys.argv[1] == "keyboard" else STOP_SIGNAL
        try:
            return hostler.run(fit, {"point": point, "fails": sys.argv[2] == "fails", "number": int(number)}).result
        except (ValueError, hostler.RunFailed) as error:
            return "interrupted" if "KeyboardInterrupt" in str(error) else str(error)

    print(json.dumps([ending(point) for point in range(25)]))
"""


@pytest.mark.parametrize("source", ["keyboard", "launcher"])
@pytest.mark.parametrize(("way", "truth"), [("fails", "the cause"), ("returns", "the result")])
def test_a_stop_as_the_code_ends_either_interrupts_it_or_changes_nothing(project, source, way, truth):
    project.write("a.py", AT_EVERY_POINT)
    done = project.python("a.py", source, way)
    endings = json.loads(done.stdout)
    assert truth in endings, endings
    in_time = endings.index(truth)
    assert endings == ["interrupted"] * in_time + [truth] * (len(endings) - in_time)
    assert "hostler/_core/worker_main/worker.py" not in done.stderr


def test_a_result_that_is_on_its_way_outlives_a_stop(project):
    project.write(
        "a.py",
        """
        import signal
        class Model:
            def __repr__(self):
                signal.raise_signal(signal.SIGINT)
                return "a model"
        def fit():
            return Model()
        """,
    )
    assert project.json("run", "a.py:fit")["result"] == "a model"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_that_a_finaliser_swallows_comes_again(project, number):
    project.write(
        "a.py",
        """
        import time
        class Slow:
            def __del__(self):
                open("ready", "w").close()
                wait()
        class Broken:
            def __del__(self):
                raise OSError("still shown")
        def wait():
            while True:
                time.sleep(0.05)
        Broken()
        try:
            Slow()
            wait()
        except KeyboardInterrupt:
            print("interrupted")
        """,
    )
    process = project.start("run", "a.py")
    wait_for((project / "ready").exists)
    process.send_signal(number)
    out, err = process.communicate()
    assert (out, process.returncode) == ("interrupted\n", 128 + number)
    assert "KeyboardInterrupt" not in err
    assert "OSError: still shown" in err


def test_the_log_says_that_the_traceback_of_a_stop_is_not_an_error(project):
    project.write("a.py", "import time\nopen('ready', 'w').close()\ntime.sleep(60)")
    process = project.start("run", "--name=a", "a.py")
    wait_for((project / "ready").exists)
    process.send_signal(signal.SIGTERM)
    process.communicate()
    assert "which is not an error:\nTraceback" in project.hostler("logs", "a").stdout


@pytest.mark.parametrize(("link", "status", "outcome"), [("from error", 143, "stopped"), ("", 1, "failed")])
def test_an_interrupt_in_wrapping_is_a_stop_but_a_new_error_is_not(project, link, status, outcome):
    project.write(
        "a.py",
        f"""
        import time
        class Field:
            def __set_name__(self, owner, name):  # Before 3.12, Python wraps what this raises in a RuntimeError.
                open("ready", "w").close()
                while True:
                    time.sleep(0.05)
        try:
            class Model:
                field = Field()
        except BaseException as error:
            raise ImportError("initialization failed") {link}
        """,
    )
    process = project.start("run", "--name=a", "a.py")
    wait_for((project / "ready").exists)
    process.terminate()
    assert (process.wait(), project.json("show", "a")["status"]) == (status, outcome)


def test_an_error_that_is_its_own_cause_is_reported(project):
    project.write("a.py", "error = ValueError('in a circle')\nraise error from error")
    assert project.json("run", "a.py", status=1)["error"]["message"] == "in a circle"


@pytest.mark.parametrize("options", [[], ["--cold"]])
def test_a_file_left_open_at_an_exit_is_whole(project, options):
    project.write("a.py", "import sys\ndef fit():\n    file = open('out', 'w')\n    file.write('all')\n    sys.exit()")
    project.hostler("run", *options, "a.py:fit")
    assert (project / "out").read_text() == "all"
