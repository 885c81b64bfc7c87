"""A dataset's `collate`, and the processes that read it."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from experiment.remote import assert_same
from hostler._core.errors import UsageError
from hostler._core.experiment.batches import load_in_processes
from support import wait_for

PADS = "experiment.toy_torch:Pads"


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_collate_makes_the_batches_of_training_and_evaluation(torch, folder):
    torch.do("train", folder, target=PADS, max_steps=3)
    assert torch.do("evaluate", folder, target=PADS).result["examples"] == 37
    with pytest.raises(UsageError, match="a row for each of the 16 examples"):
        torch.do("evaluate", folder, {"fault": "time first"}, target=PADS)


@pytest.mark.slow
def test_neither_a_resume_nor_the_number_of_loaders_changes_the_training(framework, tmp_path):
    what = {"target": PADS} if framework.name == "torch" else {"fields": {"form": "examples"}}
    whole = framework.do("train-and-evaluate", tmp_path / "whole", loader_workers=1, max_steps=14, **what).result
    framework.do("train", tmp_path / "pieces", loader_workers=2, max_steps=4, **what)
    pieces = framework.do("train-and-evaluate", tmp_path / "pieces", loader_workers=3, max_steps=14, **what).result
    assert_same(framework.weights(tmp_path / "whole"), framework.weights(tmp_path / "pieces"))
    assert pieces["eval_loss"] == whole["eval_loss"]
    assert psutil.Process(framework.call(os.getpid)).children() == []


def test_loaders_read_the_batches_that_the_worker_would(torch, tmp_path):
    fields = {"form": "examples", "stochastic": False}
    results = [
        torch.do("train-and-evaluate", tmp_path / str(count), fields, loader_workers=count, max_steps=8).result
        for count in (0, 2)
    ]
    assert results[0] == pytest.approx(results[1], rel=1e-6)


def test_loaders_take_turns_outlast_a_signal_and_end_with_their_generator():
    batches = load_in_processes(lambda number: (number, os.getpid(), bytes(1 << 20)), 100, 2)
    pids = [next(batches)[1] for _ in range(2)]
    for pid in pids:
        os.kill(pid, signal.SIGTERM)
    assert [next(batches)[:2] for _ in range(4)] == [(number, pids[number % 2]) for number in range(2, 6)]
    batches.close()
    assert not any(map(psutil.pid_exists, pids))


def test_a_loaders_error_or_death_reaches_the_worker():
    with pytest.raises(ZeroDivisionError) as caught:
        list(load_in_processes(lambda number: 1 / (number - 3), 5, 2))
    assert "1 / (number - 3)" in str(caught.value.__cause__)
    with pytest.raises(RuntimeError, match="a loader worker died"):
        list(load_in_processes(lambda number: os.kill(os.getpid(), signal.SIGKILL), 5, 2))


def test_loaders_end_when_their_worker_is_killed():
    code = """if True:
        import os
        from hostler._core.experiment.batches import load_in_processes
        batches = load_in_processes(lambda _: (os.getpid(), bytes(1 << 20)), 100, 2)
        print(next(batches)[0], next(batches)[0], flush=True)
        os.kill(os.getpid(), 9)
    """
    pids = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=30).stdout.split()
    assert len(pids) == 2
    wait_for(lambda: all(has_ended(int(pid)) for pid in pids))
