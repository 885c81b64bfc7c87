"""`--queue` on one machine, with the real pynvml over a stand-in driver library."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from gpu_queue.holding import HOLD, finish, gpus_of, started, submit, waiting
from support import wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the queue is Linux's")
slow = pytest.mark.slow


@pytest.fixture
def box(project, driver):
    """A project on a machine with two GPUs."""
    (project / "on-gpus").mkdir()
    project.env |= {
        "LD_LIBRARY_PATH": str(driver),
        "STAND_IN_GPUS": "2",
        "STAND_IN_PROCESSES": str(project / "on-gpus"),
    }
    del project.env["CUDA_VISIBLE_DEVICES"]
    project.write("jobs.py", HOLD)
    return project


def test_jobs_get_different_gpus_and_the_next_waits_and_can_be_stopped_and_resumed(box):
    for name in "abc":
        submit(box, name)
    assert {gpus_of(box, "a"), gpus_of(box, "b")} == {"0", "1"}
    queue = box.json("queue")
    assert {holder["run"] for device in queue["devices"] for holder in device["holders"]} == {"a", "b"}
    assert [(each["run"], each["count"], each["kind"]) for each in queue["waiting"]] == [("c", 1, "gpu")]
    summary = box.json("show", "c")
    assert (summary["status"], summary["waiting_for"]) == ("pending", "1 GPU")
    box.hostler("stop", "c")
    assert (box.json("show", "c")["status"], waiting(box)) == ("stopped", [])
    box.hostler("resume", "--detach", "c")
    finish(box, "b")
    assert gpus_of(box, "c") == gpus_of(box, "b")
    finish(box, "a", "c")
    assert box.json("show", "c")["resumes"] == 0


@slow
def test_the_order_is_by_priority_and_then_by_arrival_and_those_far_back_are_dormant(box):
    submit(box, "first", "-n2")
    gpus_of(box, "first")
    priorities = {"low": -1, "a": 0, "b": 0, "high": 3, "c": 0, "d": 0, "e": 0, "dropped": 0}
    for name, priority in priorities.items():
        submit(box, name, "-n2", "--priority", priority, seconds=0)
    assert waiting(box) == ["high", "a", "b", "c", "d", "e", "dropped", "low"]
    assert sum("gpu_queue.host.waiting_main" in each.cmdline() for each in box.processes() if each.is_running()) == 3
    box.hostler("stop", "dropped")
    finish(box, "first", "low")
    assert list(started(box)) == ["first", "high", "a", "b", "c", "d", "e", "low"]
    assert box.json("show", "dropped")["status"] == "stopped"


@slow
@pytest.mark.parametrize(("priority", "passes"), [(0, 12), (1, 2)])
def test_small_jobs_pass_a_large_one_but_not_for_ever(box, priority, passes):
    submit(box, "long")
    gpus_of(box, "long")
    submit(box, "large", "-n2", "--priority", priority, seconds=0)
    box.hostler("sweep", "--queue", "--detach", "--name=s", "--trials=30", "jobs.py:hold", "x=1..99", "--seconds=0.1")
    wait_for(lambda: box.json("queue")["waiting"][0]["reserves"])
    box.hostler("wait", "--timeout=1", "s", status=124)
    finish(box, "long", "large", "s")
    assert passes <= list(started(box)).index("large") - 1 < passes + 8


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["-n3"], "needs 3 GPUs, and this machine has 2"),
        (["--num-gpus=3"], "--num-gpus asks for 3"),
        (["--num-gpus=0", "-n5000"], "needs 5000 CPUs|open files"),
        (["--priority=high"], "must be a whole number"),
        (["--on=docker", "--image=x"], "does not see its machine's queue"),
    ],
)
def test_a_job_that_could_never_start_is_refused(box, options, cause):
    error = box.refuses("run", "--queue", *options, "jobs.py:hold")
    assert any(each in error for each in cause.split("|"))
    assert not list(box.path.glob("runs/*/run.json"))


def test_a_note_says_where_the_queue_plays_no_part(box):
    assert "--priority does nothing" in box.hostler("run", "--priority=1", "jobs.py:hold", "--seconds=0").stderr
    assert "the plan without --queue" in box.hostler("run", "--queue", "--dry-run", "jobs.py:hold").stderr


def test_a_gpu_with_somebody_elses_process_is_busy_and_a_run_without_queue_is_warned(box):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as foreign:
        (box / "on-gpus/0").write_text(f"{foreign.pid}\n")
        assert f"process {foreign.pid}" in box.hostler("queue").stdout
        said = box.hostler("run", "--name=plain", "jobs.py:hold", "--seconds=0").stderr
        assert f"process {foreign.pid}; --queue waits" in said
        submit(box, "one", seconds=0)
        submit(box, "both", "-n2", seconds=0)
        box.hostler("wait", "one")
        assert (gpus_of(box, "one"), waiting(box)) == ("1", ["both"])
    box.hostler("wait", "both")


@slow
def test_a_run_without_queue_marks_the_gpu_that_it_uses(box):
    box.hostler("run", "--detach", "--name=plain", "jobs.py:hold")
    gpus_of(box, "plain")
    assert "run plain" in box.hostler("run", "--name=second", "jobs.py:hold", "--seconds=0").stderr
    submit(box, "queued", seconds=0)
    assert gpus_of(box, "queued") == "1"
    finish(box, "plain", "queued")


@slow
def test_a_python_caller_that_lives_on_keeps_no_mark(box):
    code = "import hostler, os; hostler.run('jobs.py:hold', {'seconds': 0}); os.system('hostler run --queue -n2 true')"
    assert "succeeded" in box.python("-c", code).stderr.splitlines()[-1]


@slow
def test_after_kill_9_a_gpu_is_handed_on_when_the_last_process_on_it_has_gone(box):
    box.write("job.sh", "setsid sleep 100 & echo $! > survivor; wait")
    box.hostler("run", "--queue", "--detach", "--name=a", "--num-gpus=2", "job.sh")
    survivor = psutil.Process(int(wait_for(lambda: (box / "survivor").exists() and (box / "survivor").read_text())))
    worker = psutil.Process(box.events("a", "worker-started")[0]["pid"])
    ours = [worker, *worker.parents()[:3]]  # With the template, the agent and the launcher.
    submit(box, "b", seconds=0)
    for number in (signal.SIGSTOP, signal.SIGKILL):  # So that none of them can end the survivor.
        for process in ours:
            process.send_signal(number)
    box.hostler("wait", "a", status=1)
    box.hostler("wait", "--timeout=1", "b", status=124)
    assert "what is left of a run" in box.hostler("queue").stdout
    survivor.kill()
    box.hostler("wait", "b")
    assert box.json("show", "a")["status"] == "lost"


@slow
@pytest.mark.parametrize("launcher", [(), ("env", "python", "-u")])
def test_the_code_and_its_config_are_frozen_at_the_submission(box, launcher):
    submit(box, "first", "-n2")
    gpus_of(box, "first")
    box.write("helper.py", "VALUE = 'old'")
    box.write("a.yaml", "old")
    box.write("train.py", "import sys, helper; print('old', helper.VALUE, open(sys.argv[2]).read(), __file__)")
    box.hostler("run", "--queue", "--detach", "--name=a", *launcher, "train.py", "--config", "a.yaml")
    box.write("helper.py", "VALUE = 'new'")
    box.write("a.yaml", "new")
    (box / "train.py").unlink()
    finish(box, "first", "a")
    assert box.hostler("logs", "a").stdout == f"old old old {box / 'train.py'}\n"


@slow
def test_a_file_that_a_command_writes_itself_is_read_as_it_is(box):
    box.write("made.py", "VALUE = 'old'")
    box.write("job.sh", "sleep 0.1; echo \"VALUE = 'new'\" > made.py; python -c 'import made; print(made.VALUE)'")
    assert box.hostler("run", "--queue", "job.sh").stdout == "new\n"


@slow
def test_a_sweep_grows_into_free_gpus_and_lets_others_in_between_trials(box):
    submit(box, "before")
    taken = gpus_of(box, "before")
    box.hostler("sweep", "--queue", "--detach", "--name=s", "jobs.py:hold", "x=0,1,2,3,4")
    assert gpus_of(box, "s-0000") != taken
    finish(box, "before")
    assert gpus_of(box, "s-0001") == taken
    submit(box, "other", seconds=0)
    (box / "go-s-0000").touch()
    gpus_of(box, "s-0002")
    (box / "go-s-0001").touch()
    gpus_of(box, "s-0003")
    for number in range(2, 5):
        (box / f"go-s-000{number}").touch()
    box.hostler("wait", "s", "other")
    assert list(started(box)) == ["before", "s-0000", "s-0001", "other", "s-0002", "s-0003", "s-0004"]
    assert box.json("show", "s")["best"]["params"] == {"x": 0}


@slow
def test_trials_that_share_a_gpu_empty_it_for_a_job_that_waits(box):
    box.env["STAND_IN_GPUS"] = "1"
    box.hostler("sweep", "--queue", "--detach", "--name=s", "--gpus-per-trial=0.5", "jobs.py:hold", "x=0,1,2,3")
    gpus_of(box, "s-0000"), gpus_of(box, "s-0001")
    (box / "go-s-0000").touch()
    gpus_of(box, "s-0002")  # Nobody else waits, so the half is used again.
    submit(box, "other")
    for number in (1, 2):
        (box / f"go-s-000{number}").touch()
    gpus_of(box, "other")
    wait_for(lambda: box.json("show", "s")["status"] == "pending")
    assert "s-0003" not in started(box)
    (box / "go-s-0003").touch()
    finish(box, "other", "s")


def test_without_gpus_each_worker_takes_a_cpu_and_ctrl_c_ends_the_wait(project):
    project.write("jobs.py", HOLD)
    project.env["HOSTLER_NODE_CPUS"] = "1"
    submit(project, "a")
    gpus_of(project, "a")
    launcher = project.start("sweep", "--queue", "--json", "--name=s", "jobs.py:hold", "x=1,2")
    assert "s waits for 1 CPU" in launcher.stderr.readline()
    launcher.send_signal(signal.SIGINT)
    assert (json.loads(launcher.stdout.read())["status"], launcher.wait()) == ("stopped", 130)
    finish(project, "a")


def test_a_runs_name_from_another_user_cannot_move_the_cursor(box):
    code = """
        import subprocess
        from hostler._core.gpu_queue.host import board
        held = board.post_ticket(board.Ticket("x", "gpu", 0, 0, 9, 1)), board.post_owner("x", "\\x1b[2J")
        subprocess.run(["hostler", "queue"])
    """
    assert "\\x1b[2J" in box.python(box.write("other.py", code)).stdout


@slow
def test_processes_that_multiprocessing_spawns_get_the_frozen_code(box):
    submit(box, "first", "-n2")
    gpus_of(box, "first")
    code = """
        import multiprocessing, helper
        def work():
            print("old", helper.VALUE)
        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process(target=work).start()
    """
    files = [box.write("train.py", code), box.write("helper.py", "VALUE = 'old'")]
    box.hostler("run", "--queue", "--detach", "--name=a", "train.py")
    for file in files:
        file.write_text(file.read_text().replace("old", "new"))
    finish(box, "first", "a")
    assert box.hostler("logs", "a").stdout == "old old\n"


@slow
def test_a_job_within_a_job_uses_its_devices(box):
    box.hostler("run", "--queue", "sh", "-c", "hostler run --queue --name=inner jobs.py:hold --seconds=0")
    assert started(box) == {"inner": "0"}


SHOW = "import os; print(os.environ['CUDA_VISIBLE_DEVICES'])"


@slow
def test_code_that_chooses_gpus_counts_within_those_that_it_was_given(box):
    box.env["STAND_IN_GPUS"] = "3"
    submit(box, "first")
    assert gpus_of(box, "first") == "0"
    box.write("picks.py", f"import os, sys; os.environ['CUDA_VISIBLE_DEVICES'] = sys.argv[1]; {SHOW}")
    assert box.hostler("run", "--queue", "picks.py", "0").stdout == "1\n"
    assert "was given 1 GPU" in box.refuses("run", "--queue", "picks.py", "2")
    assert box.hostler("run", "--queue", "--num-gpus=0", "picks.py", "0").stdout == "\n"
    starts = [f'{how} python -c "{SHOW}"' for how in ("CUDA_VISIBLE_DEVICES=0", "CUDA_VISIBLE_DEVICES=1")]
    box.write("job.sh", "\n".join([*starts, f'env -u CUDA_VISIBLE_DEVICES python -c "{SHOW}"']))
    assert box.hostler("run", "--queue", "--num-gpus=2", "job.sh").stdout.split() == ["2", "1", "2,1"]
    finish(box, "first")


@slow
def test_another_program_that_goes_to_a_gpu_of_others_fails_its_job(box):
    box.write("job.sh", "CUDA_VISIBLE_DEVICES=1 sleep 200 & echo $! > $STAND_IN_PROCESSES/1; wait")
    assert "computes on GPU 1, which this job was not given" in box.refuses("run", "--queue", "job.sh")


@pytest.mark.parametrize(
    ("state", "holds"),
    [
        ({}, False),
        ({"STAND_IN_UNIFIED": "1"}, False),
        ({"STAND_IN_MIB": "200"}, True),  # A fifth of this GPU.
        ({"STAND_IN_MIB": "600", "STAND_IN_UNIFIED": "1"}, True),
        ({"STAND_IN_WORKING": str(os.getpid())}, True),
        ({"STAND_IN_WORKING": None}, True),
        ({"STAND_IN_MODE": "3"}, True),
        ({"SECONDS_LATER": "-1e6"}, True),
    ],
)
def test_a_small_idle_process_that_has_not_just_begun_holds_no_gpu(box, state, holds):
    (box / "on-gpus/0").write_text(f"{os.getpid()}\n")
    code = """
        import os, time
        from hostler._core.gpu_queue.host import board, occupancy
        clock = time.clock_gettime
        time.clock_gettime = lambda which: clock(which) + float(os.environ["SECONDS_LATER"])
        print(0 not in occupancy.Occupancy(board.Board(), "gpu", {0}).free)
    """
    env = {"STAND_IN_MIB": "50", "STAND_IN_WORKING": "0", "SECONDS_LATER": "120"} | state
    assert box.python(box.write("look.py", code), env=env).stdout == f"{holds}\n"


@slow
def test_runs_with_a_memory_fraction_share_a_gpu_and_let_it_be_emptied_for_an_earlier_job(box):
    for name in "ab":
        submit(box, name, "--memory-fraction=0.5")
        assert gpus_of(box, name) == "0"
    submit(box, "c", "--memory-fraction=0.6")
    assert gpus_of(box, "c") == "1"
    submit(box, "whole")
    submit(box, "late", "--memory-fraction=0.4")
    finish(box, "a")
    assert waiting(box) == ["whole", "late"]
    finish(box, "b")
    assert (gpus_of(box, "whole"), gpus_of(box, "late")) == ("0", "1")
    finish(box, "c", "whole", "late")


@slow
def test_a_job_that_is_suspended_while_it_waits_lets_others_pass(box):
    submit(box, "first", "-n2")
    launcher = box.start("run", "--queue", "--name=suspended", "-n2", "jobs.py:hold", "--seconds=0")
    assert "waits for 2 GPUs" in launcher.stderr.readline()
    launcher.send_signal(signal.SIGTSTP)
    wait_for(lambda: waiting(box) == [])
    box.hostler("-c", "hostler run --queue --detach --name=later jobs.py:hold --seconds=0 <&- 2>&-", program="sh")
    finish(box, "first", "later")
    launcher.send_signal(signal.SIGCONT)
    assert launcher.wait(60) == 0
