import signal

import psutil
import pytest

from hostler._core.protocol.endings import TIME_LIMIT
from hostler._core.workload.controller import Outcome
from support import HOSTLER, wait_for

POLLING = """
    import itertools, time, hostler
    def fit():
        rank = hostler.context().rank
        for call in itertools.count():
            if hostler.should_stop():
                return call
            open(f"ready{rank}", "w")
            time.sleep(0.001 + 0.001 * rank)
"""
SLEEPING = """
    import signal, sys, time, hostler
    def fit(handle: str = ""):
        def on_signal(number, frame):
            print("handled", signal.Signals(number).name)
            if number == signal.SIGTERM:
                time.sleep(3)
                print("saved")
                sys.exit(143)
        if handle and hostler.context().rank == 0:
            signal.signal(signal.Signals[handle], on_signal)
        try:
            open(f"ready{hostler.context().rank}", "w")
            while True:
                time.sleep(0.05)
        except KeyboardInterrupt:
            print("interrupted")
            raise
"""
DEAF = """
    import time, hostler
    def fit(x: int = 0):
        hostler.should_stop()
        open("ready0", "w")
        time.sleep(600)
"""


def start(project, code, *options, args=(), workers=2, **more):
    project.write("a.py", code)
    process = project.start(*options, "--name", "a", "-n", workers, "a.py:fit", *args, **more)
    wait_for(lambda: all((project / f"ready{rank}").exists() for rank in range(workers)))
    return process


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_ranks_that_poll_stop_at_the_same_call(project, number):
    process = start(project, POLLING, "run", workers=3)
    process.send_signal(number)
    assert process.wait() == 128 + number
    summary = project.json("show", "a")
    assert summary["status"] == "stopped"
    assert summary["results"] == [summary["result"]] * 3
    assert summary["result"] > 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_code_that_does_not_poll_is_interrupted(project, number):
    process = start(project, SLEEPING, "run")
    process.send_signal(number)
    out, err = process.communicate()
    assert out.count("interrupted") == 2
    assert "Traceback" not in err
    assert process.returncode == 128 + number


def test_a_rank_that_never_polls_blocks_nobody(project):
    code = POLLING.replace("if hostler.should_stop()", "if rank == 0 and hostler.should_stop()")
    process = start(project, code, "run", "--grace", "1h")
    project.hostler("stop", "a")
    assert process.wait() == 143
    assert [type(result) for result in project.json("show", "a")["results"]] == [int, type(None)]


def test_a_time_limit_is_no_failure(project):
    project.write("a.py", POLLING)
    assert project.json("run", "--time-limit", "1s", "--restarts", "3", "a.py:fit")["status"] == "stopped"


def test_grace_lets_a_sigterm_handler_finish_its_checkpoint(project):
    process = start(project, SLEEPING, "run", "--grace", "2m", args=["--handle", "SIGTERM"])
    process.terminate()
    assert "[0] saved" in process.communicate()[0]
    assert project.json("show", "a")["status"] == "stopped"


def test_workers_that_do_not_stop_are_killed_after_the_grace(project):
    process = start(project, SLEEPING, "run", "--grace", "0.3", args=["--handle", "SIGINT"])
    process.send_signal(signal.SIGINT)
    assert "are killed" in process.communicate()[1]
    assert process.returncode == 130


def test_a_second_ctrl_c_kills(project):
    process = start(project, SLEEPING, "run", "--grace", "1h", args=["--handle", "SIGINT"], workers=1)
    process.send_signal(signal.SIGINT)
    assert process.stdout.readline() == "handled SIGINT\n"
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130


@pytest.mark.parametrize("sweeps", [False, True])
def test_one_ctrl_c_kills_what_is_stopping_for_another_reason(project, sweeps):
    command, args = ("sweep", ["x=1,2"]) if sweeps else ("run", [])
    process = start(project, DEAF, command, "--grace=1h", args=args, workers=1)
    stopper = project.start("stop", "a")
    next(line for line in process.stderr if "stopping, by hostler stop" in line)
    process.send_signal(signal.SIGINT)
    assert (process.wait(60), stopper.wait(60)) == (143, 0)


def test_a_ctrl_c_after_the_time_limit_shows_in_the_exit_status():
    assert Outcome("stopped", TIME_LIMIT, signals=[signal.SIGINT]).exit_status == 130


def test_an_error_while_stopping_is_a_failure(project):
    process = start(project, POLLING.replace("return call", "raise OSError('cannot save')"), "run")
    process.terminate()
    assert process.wait() == 1
    assert project.json("show", "a")["error"]["message"] == "cannot save"


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGUSR2"])
def test_user_signals_reach_the_workers_that_handle_them_and_kill_nobody(project, name):
    process = start(project, SLEEPING, "run", args=["--handle", name])
    process.send_signal(signal.Signals[name])
    assert process.stdout.readline() == f"[0] handled {name}\n"
    process.terminate()
    assert process.stdout.read().count("interrupted") == 2


def test_under_nohup_a_hangup_is_ignored(project):
    process = start(project, SLEEPING, HOSTLER, "run", program="nohup")
    for each in project.processes():
        each.send_signal(signal.SIGHUP)
    process.terminate()
    assert process.stdout.read().count("interrupted") == 2
    assert process.wait() == 143


def test_ctrl_z_suspends_the_workers_too(project):
    process = start(project, SLEEPING, "run", workers=1)
    worker = psutil.Process(wait_for(lambda: project.events("a", "worker-started"))[0]["pid"])
    process.send_signal(signal.SIGTSTP)
    wait_for(lambda: worker.status() == psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
    process.send_signal(signal.SIGCONT)
    wait_for(lambda: worker.status() != psutil.STATUS_STOPPED)
    process.terminate()
    assert process.wait() == 143


def test_stopping_one_job_leaves_another_untouched(project):
    first = start(project, SLEEPING, "run")
    second = project.start("run", "--name", "b", "a.py:fit")
    wait_for(lambda: project.events("b", "params"))
    first.kill()
    wait_for(lambda: len(project.processes()) == 4)
    assert [(row["name"], row["status"]) for row in project.json("ls")] == [("a", "lost"), ("b", "running")]
    second.terminate()
    assert second.stdout.read() == "interrupted\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("command", [["run", "a.py:fit"], ["sweep", "a.py:fit", "pause=600,601"]], ids=["run", "sweep"])
def test_a_signal_at_the_very_start_is_recorded_as_a_stop(project, command, number):
    project.write("a.py", "import time\ndef fit(pause: int = 600):\n    time.sleep(pause)")
    project.write(
        "launch.py",
        f"""
        import os, runpy, sys
        pending = [{int(number)}]
        def signal_as_the_record_begins(event, args):
            if event == "open" and str(args[0]).endswith("events.jsonl") and args[2] & os.O_CREAT and pending:
                os.kill(os.getpid(), pending.pop())
        sys.addaudithook(signal_as_the_record_begins)
        runpy.run_module("hostler", run_name="__main__")
        """,
    )
    project.python("launch.py", command[0], "--name=a", *command[1:], status=128 + number)
    assert [event["status"] for event in project.events("a", "ended")] == ["stopped"]


def test_a_stop_before_the_workers_have_started_ends_the_run(project):
    project.write("slow_import.py", "import time; open('importing', 'w'); time.sleep(600)")
    project.write("a.py", "open('ran', 'w')")
    process = project.start("run", "--preload", "slow_import", "a.py", env={"PYTHONPATH": str(project.path)})
    wait_for(lambda: (project / "importing").exists() and list(project.path.glob("runs/*/events.jsonl")))
    process.terminate()
    assert process.wait() == 143
    assert not (project / "ran").exists()
