"""What needs a real GPU that nothing else uses. Run these apart from the other tests."""

import sys

import pytest

from gpu_queue.holding import finish, started, waiting
from support import wait_for

pytestmark = pytest.mark.gpu

HOLD = """
    import os, sys, time, torch
    from pathlib import Path

    name, held = sys.argv[1], torch.ones(2**28, device="cuda")
    with open("started", "a") as file:
        print(name, os.environ["CUDA_VISIBLE_DEVICES"], file=file)
    while not Path(f"go-{name}").exists():
        time.sleep(0.01)
    """


def submit(project, name, *options):
    project.hostler("run", "--queue", "--detach", "--name", name, *options, "hold.py", name)


def test_the_queue_waits_for_a_stranger_and_then_shares_by_fractions(project):
    project.write("hold.py", HOLD)
    stranger = project.start("hold.py", "stranger", program=sys.executable)
    wait_for(lambda: started(project))
    submit(project, "a", "--memory-fraction=0.5")
    submit(project, "b", "--memory-fraction=0.5")
    submit(project, "c")
    [device] = project.json("queue")["devices"]
    assert [each["queued"] for each in device["holders"]] == [False]
    assert waiting(project) == ["a", "b", "c"]
    assert "in use" in project.hostler("run", "python", "-c", "pass").stderr
    (project / "go-stranger").touch()
    stranger.communicate()
    wait_for(lambda: len(started(project)) == 3)
    assert waiting(project) == ["c"]
    finish(project, "a", "b", "c")
    assert list(started(project))[-1] == "c"
    assert project.json("queue")["devices"][0]["holders"] == []


@pytest.mark.timeout(900)
def test_the_self_test_passes(project):
    rows = project.json("doctor", "--self-test")
    assert "ok" in [row["outcome"] for row in rows if row["name"].endswith("memory limit")]
