"""Failures, restarts and stops, in gangs whose ranks wait on each other in real collectives."""

import signal

import pytest

from frameworks.gangs import STRATEGY, gang_of_two, slow
from support import wait_for


@pytest.mark.parametrize("framework", ["torch", "jax", slow("tensorflow")])
@pytest.mark.release_with("tensorflow")
def test_each_attempt_blames_the_first_failure_and_goes_on_from_the_checkpoint(project, framework):
    options = *gang_of_two(framework), "--name", "r", "--restarts", 4
    run = project.json("run", *options, f"on_{framework}.py:loop", "--meets", "raise:1", "kill:1", "raise:0", "kill:0")
    blamed = [(each["rank"], each["type"]) for each in project.events("r", "failure")]
    assert blamed == [(1, "ValueError"), (1, "SIGKILL"), (0, "ValueError"), (0, "SIGKILL")]
    assert (run["results"], run["restarts"]) == ([4, 4], 4)


@pytest.mark.slow
@pytest.mark.parametrize("framework", STRATEGY)
@pytest.mark.release_with("jax", "tensorflow")
def test_the_screen_ends_with_the_cause_and_not_a_broken_connection(project, framework):
    err = project.hostler("run", *gang_of_two(framework), f"on_{framework}.py:loop", "--meets=raise:1", status=1).stderr
    ending = err[err.rindex("rank 1") :]
    assert "ValueError: the real cause" in ending and "worker-1.log" in ending
    assert "[0]" not in ending


@pytest.mark.slow
def test_a_killed_parameter_server_is_blamed_and_not_the_chief_that_missed_it(project):
    error = project.json("run", "-s", "parameter-server", "on_tensorflow.py:lose_a_worker", status=1)["error"]
    assert (error["rank"], error["type"]) == (2, "SIGKILL")


@pytest.mark.parametrize(
    ("framework", "meets"),
    [("jax", "poll"), *(slow(each, "spin") for each in STRATEGY)],
)
def test_sigterm_stops_a_gang_without_a_kill(project, framework, meets):
    job = project.start("run", *gang_of_two(framework), "--name", "r", f"on_{framework}.py:loop", "--meets", meets)
    wait_for(lambda: (project / "ready-0").exists() and (project / "ready-1").exists(), 120)
    job.terminate()
    _, err = job.communicate()
    assert job.returncode == 128 + signal.SIGTERM, err
    assert "have not stopped" not in err
    assert project.json("show", "r")["status"] == "stopped"


@pytest.mark.slow
def test_a_stop_as_tensorflow_starts_a_replica_needs_no_kill(project):
    project.write(
        "a.py",
        """
        import threading, time, tensorflow
        def fit(strategy):
            start = threading.Thread.start
            threading.Thread.start = lambda thread: (start(thread), open("ready", "w"), time.sleep(600))
            strategy.run(lambda: None)
        """,
    )
    job = project.start("run", "-s", "mirrored", "--name", "r", "a.py:fit")
    wait_for((project / "ready").exists, 120)
    job.terminate()
    job.communicate()
    assert [event["status"] for event in project.events("r", "worker-ended")] == [128 + signal.SIGINT]


@pytest.mark.slow
@pytest.mark.parametrize(("framework", "limit"), [("torch", 6), ("jax", 5), ("tensorflow", 12)])
@pytest.mark.release_with("jax", "tensorflow")
def test_at_the_time_limit_all_ranks_leave_after_the_same_collective(project, framework, limit):
    run = project.json("run", *gang_of_two(framework), "--time-limit", limit, f"on_{framework}.py:loop", "--meets=poll")
    assert (run["status"], run["error"]) == ("stopped", None)
    assert len(set(run["results"])) <= 1


@pytest.mark.parametrize("framework", ["jax", slow("torch"), slow("tensorflow")])
@pytest.mark.release_with("tensorflow")
def test_a_gang_that_does_not_form_names_the_missing_rank(project, framework):
    late = "import os, time\nif os.environ['RANK'] == '1':\n    time.sleep(600)\n"
    project.write("late.py", f"{late}import script_{framework}")
    error = project.json("run", "-n", 2, "--start-timeout", 0.5, "--grace", 0.5, "late.py", status=1)["error"]
    assert error["rank"] == 1
    assert "rank 1 never came" in error["message"]
