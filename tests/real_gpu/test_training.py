"""Runs, sweeps and Experiments on a real GPU."""

import os
import shutil

import pytest

from frameworks.gangs import STRATEGY, WHOLE_BATCH_WEIGHTS
from hostler._core.machine.devices import find_hardware
from support import REPOSITORY, require_package

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("framework", STRATEGY)
def test_warm_workers_train(project, framework):
    require_package(framework)
    project.env["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.name for gpu in find_hardware(os.environ).gpus[:2])
    options = "-s", STRATEGY[framework], "--restarts", 1, "--name", "r", "--env", "NVIDIA_TF32_OVERRIDE=0"
    run = project.json("run", *options, f"on_{framework}.py:train")
    assert (run["result"]["weights"], run["restarts"]) == (WHOLE_BATCH_WEIGHTS, 0)
    assert {each["warm"] for each in project.events("r", "worker-mode")} == {True}


@pytest.mark.parametrize("program", ["cuda_scores", "cuda_scores_jax", "cuda_scores_trainer", "cuda_scores_lightning"])
def test_warm_trials_share_a_gpu_and_score_as_plain_python_does(project, program):
    rates = [0.001, 0.002, 0.003, 0.004, 0.005, 0.006]
    options = "--name=s", "--gpus-per-trial=0.25", "--metric=score"
    trials = project.json("sweep", *options, f"{program}.py", "lr=" + ",".join(map(str, rates)))["trials"]
    scores = [trial["value"] for trial in trials]
    assert len(set(scores) - {None}) == len(rates)
    for place in (0, -1):
        assert f"score: {scores[place]!r}" in project.python(f"{program}.py", "--lr", rates[place]).stdout
    modes = [each for number in range(len(rates)) for each in project.events(f"s/{number:04}", "worker-mode")]
    assert {each["warm"] for each in modes} == {True}, modes


@pytest.mark.parametrize("example", ["torch", "jax", "nnx", "keras-on-torch", "keras-on-jax"])
def test_an_experiment_learns_in_two_pieces(project, example):
    name, _, project.env["KERAS_BACKEND"] = example.partition("-on-")
    shutil.copytree(REPOSITORY / "examples", project.path, dirs_exist_ok=True)
    target = f"experiment_{name}.py:Digits"
    project.hostler("do", "--name=m", "train", target, "--epochs=4")
    result = project.json("do", "--name=m", "train-and-evaluate", target, "--epochs=10")["result"]
    assert result["eval_accuracy"] > 0.95


def test_pytorch_cannot_take_more_than_its_fraction(project):
    project.write(
        "greedy.py",
        """
        import torch
        torch.empty(torch.cuda.get_device_properties(0).total_memory // 4, dtype=torch.uint8, device="cuda")
        """,
    )
    assert project.json("run", "--memory-fraction", 0.1, "greedy.py", status=1)["error"]["type"] == "OutOfMemoryError"


def test_a_background_save_has_the_cuda_tensors_of_its_call(project):
    project.write(
        "a.py",
        """
        import torch, hostler
        def fit():
            weights = torch.zeros(2**24, device=hostler.context().device)
            torch.cuda._sleep(10**9)
            weights += 1
            hostler.checkpoint({"weights": weights, "on_host": torch.ones(1)}, background=True)
            weights.zero_()
            restored = hostler.restore()
            hostler.log({"mean": restored["weights"].bfloat16().mean()})
            return [restored["weights"].min(), *(each.device.type for each in restored.values())]
        """,
    )
    run = project.json("run", "a.py:fit")
    assert (run["result"], run["metrics"]["mean"]) == ([1, "cuda", "cpu"], 1)
