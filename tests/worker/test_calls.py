"""The public calls are safe from threads, forks and signal handlers, and what a worker leaves is not lost."""

import collections
import json
import os
import pickle
import shutil

import pytest

from support import wait_for

TOGETHER = """
    import itertools, os, signal, threading, hostler
    WIDE = {f"metric{index}": index for index in range(1000)}
    def work(who):
        for step in range(20):
            hostler.log(WIDE, step=step, who=who)
            hostler.should_stop()
            if step % 5 == 0:
                hostler.checkpoint({"who": who, "weights": bytes(100_000)}, step, background=step == 10)
                assert hostler.restore()["weights"] == bytes(100_000)
    def on_alarm(*_, count=itertools.count()):
        hostler.log(WIDE, who="handler")
        if next(count) % 10 == 0:
            hostler.checkpoint({"weights": bytes(100_000)})
        handled.append(1)
        signal.setitimer(signal.ITIMER_REAL, 0.005)
    handled, errors = [], []
    threading.excepthook = errors.append
    hostler.log(who="first")
    threads = [threading.Thread(target=work, args=[f"thread{index}"]) for index in range(3)]
    for thread in threads:
        thread.start()
    children = []
    for index in range(4):
        if (pid := os.fork()) == 0:
            work(f"child{index}")
            os._exit(0)
        children.append(pid)
    signal.signal(signal.SIGALRM, on_alarm)
    on_alarm()
    work("main")
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    for thread in threads:
        thread.join()
    assert not errors and [os.waitpid(pid, 0)[1] for pid in children] == [0] * 4, errors
    print(len(handled))
"""


@pytest.mark.parametrize("command", [["hostler", "run"], ["python"]])
def test_threads_forks_and_a_signal_handler_all_log_and_save_at_once(project, command):
    project.write("a.py", TOGETHER)
    handled = int(project.hostler(*command[1:], "a.py", program=command[0]).stdout)
    [run] = project.path.glob("runs/[!.]*")
    steps = collections.defaultdict(list)
    for event in project.events(run.name, "metrics"):
        steps[event["values"]["who"]].append(event["step"])
    assert (len(steps.pop("handler")), steps.pop("first")) == (handled, [None])
    assert list(steps.values()) == [list(range(20))] * 8


@pytest.mark.parametrize("command", [["hostler", "run", "--stall-timeout=60"], ["python"]])
def test_code_that_closes_all_descriptors_gets_none_of_our_bytes_and_is_still_recorded(project, command):
    project.write(
        "a.py",
        """
        import os, hostler
        hostler.log(before=1)
        hostler.should_stop()
        os.closerange(3, 256)
        files = [open(f"file{index}", "w+") for index in range(60)]
        hostler.log(after=2)
        assert not hostler.should_stop()
        hostler.checkpoint(3)
        """,
    )
    project.hostler(*command[1:], "a.py", program=command[0])
    assert [path.stat().st_size for path in project.path.glob("file*")] == [0] * 60
    [run] = project.path.glob("runs/[!.]*")
    assert project.json("show", run.name)["metrics"] == {"before": 1, "after": 2}


def test_a_large_result_is_in_its_pickle_and_only_named_in_the_events(project):
    project.write("a.py", "def fit():\n return {'weights': bytes(20_000_000)}")
    assert "in result-0.pickle" in project.json("run", "--name=a", "a.py:fit")["result"]
    assert (project / "runs/a/events.jsonl").stat().st_size < 10_000
    assert pickle.loads((project / "runs/a/result-0.pickle").read_bytes()) == {"weights": bytes(20_000_000)}


@pytest.mark.slow
def test_a_thread_that_outlives_the_code_is_named_and_counts_as_a_stall(project):
    project.write("a.py", "import threading, time\nthreading.Thread(target=time.sleep, args=[600], name='up').start()")
    ended = project.hostler("run", "--json", "--stall-timeout=1", "a.py", status=1)
    assert "its thread up has not" in ended.stderr
    assert json.loads(ended.stdout)["error"]["type"] == "Stall"


def test_a_line_without_an_end_reaches_the_log_once(project):
    project.write(
        "a.py",
        """
        import os, time
        print("...", end="", flush=True)
        while not os.path.exists("release"):
            time.sleep(0.01)
        print("done")
        """,
    )
    launcher, log = project.start("run", "--name=a", "a.py"), project / "runs/a/logs/worker-0.log"
    wait_for(lambda: log.exists() and log.read_text() == "...")
    (project / "release").touch()
    assert (launcher.wait(60), log.read_text()) == (0, "...done\n")


def test_the_error_of_a_metrics_own_computation_is_the_one_reported(project):
    project.write(
        "a.py",
        """
        import hostler
        class Failed:
            shape = ()
            def item(self):
                raise RuntimeError("Connection closed by peer")
        hostler.log(loss=Failed())
        """,
    )
    assert project.json("run", "a.py", status=1)["error"]["message"] == "Connection closed by peer"


FILLING = """
    import os, resource, psutil, hostler
    def fit():
        launcher = psutil.Process(int(open("pid").read()))
        launcher.rlimit(resource.RLIMIT_FSIZE, (1, 1))
        return {42}
    if __name__ == "__main__":
        open("pid", "w").write(str(os.getpid()))
        run = hostler.run(fit)
        print(run.result, run.results, run.status)
"""


def test_the_caller_gets_the_result_although_the_disk_is_full(project):
    project.write("a.py", FILLING)
    ended = project.python("a.py")
    assert ended.stdout == "{42} [{42}] succeeded\n" and "its record is incomplete" in ended.stderr


def test_a_command_whose_record_is_incomplete_does_not_exit_with_0(project):
    project.write("a.py", FILLING)
    launcher = project.start(
        "run", "--json", "a.py:fit", preexec_fn=lambda: (project / "pid").write_text(str(os.getpid()))
    )
    out, err = launcher.communicate(timeout=60)
    assert launcher.returncode == 1 and "its record is incomplete" in err and "42" in out


@pytest.mark.parametrize("is_removed", [False, True])
def test_a_run_whose_folder_is_moved_or_removed_stops_and_says_why(project, is_removed):
    project.write("a.py", "import time, hostler\nhostler.log(x=1)\ntime.sleep(600)")
    launcher = project.start("run", "--name=a", "a.py")
    wait_for(lambda: project.events("a", "metrics"))
    (project / "runs/a").rename(project / "runs/b")
    if is_removed:
        shutil.rmtree(project / "runs/b")
    said = launcher.communicate(timeout=60)[1]
    assert launcher.returncode == 143 and "the moving or removal of its folder" in said and "Traceback" not in said
    assert is_removed or project.json("show", "b")["status"] == "stopped"
