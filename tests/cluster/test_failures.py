import pytest

from hostler._core.cluster.failures import Failure
from hostler._core.protocol.messages import WorkerDied

FAILING = """
    import ctypes, os, signal, sys, time, hostler
    def fit(how: str):
        if hostler.context().rank != 1:
            time.sleep(600)
        print("last words")
        if how == "raise":
            raise ValueError("the cause")
        if how == "segv":
            ctypes.string_at(0)
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        (sys.exit if how == "exit" else os._exit)(3)
"""


@pytest.mark.parametrize(
    ("how", "kind", "said"),
    [
        ("raise", "ValueError", "ValueError: the cause"),
        ("segv", "SIGSEGV", "rank 1 was killed by SIGSEGV"),
        ("kill", "SIGKILL", "rank 1 was killed by SIGKILL"),
        ("exit", "exit", "rank 1 exited with status 3"),
        ("_exit", "exit", "rank 1 exited with status 3"),
    ],
)
def test_the_first_failure_is_the_last_thing_shown(project, how, kind, said):
    project.write("a.py", FAILING)
    err = project.hostler("run", "--name", "a", "-n", "3", "a.py:fit", "--how", how, status=1).stderr
    report = err[err.index("the first failure was rank 1 on ") :]
    assert said in report.splitlines()[-2]
    assert report.endswith("log: runs/a/logs/worker-1.log\n")
    assert ('raise ValueError("the cause")' if how == "raise" else "| last words") in report
    assert "hostler/_core" not in report
    assert "KeyboardInterrupt" not in err
    error = project.json("show", "a")["error"]
    assert (error["rank"], error["type"]) == (1, kind)


def test_a_kill_that_the_kernel_counted_is_put_down_to_memory():
    assert "ran out of memory" in Failure.from_death(WorkerDied(rank=0, status=-9, out_of_memory=True)).message
    assert "ran out of memory" not in Failure.from_death(WorkerDied(rank=0, status=-9, out_of_memory=False)).message


def test_a_broken_connection_that_is_reported_first_is_not_the_cause(project):
    project.write(
        "a.py",
        """
        import os, time, hostler
        def fit():
            if hostler.context().rank == 0:
                while not os.path.exists("closed"):
                    time.sleep(0.01)
                raise RuntimeError("Connection closed by peer")
            try:
                raise KeyError("the cause")
            finally:
                open("closed", "w")
                time.sleep(600)
        """,
    )
    error = project.json("run", "-n", "2", "a.py:fit", status=1)["error"]
    assert (error["rank"], error["type"]) == (1, "KeyError")


def test_a_worker_that_hangs_in_its_exit_handler_is_reported_and_ended(project):
    project.write("a.py", "import atexit, time\natexit.register(time.sleep, 600)\nraise OSError('early')")
    assert project.json("run", "a.py", status=1)["error"]["message"] == "early"


def test_a_syntax_error_is_shown_as_python_shows_it(project):
    project.write("a.py", "def f(:\n")
    err = project.hostler("run", "-n", "2", "a.py", status=1).stderr
    assert "def f(:" in err
    assert err.count("SyntaxError") == 1


def test_restarts_end_when_they_are_used_up(project):
    project.write("a.py", "import hostler\nraise ValueError(hostler.context().restarts)")
    summary = project.json("run", "--restarts", "2", "a.py", status=1)
    assert (summary["status"], summary["restarts"], summary["error"]["message"]) == ("failed", 2, "2")
