"""The digits examples, as the README runs them."""

import shutil

import pytest

from frameworks.gangs import STRATEGY, gang_of_two, slow
from support import REPOSITORY, wait_for


def example(project, framework):
    return shutil.copy(REPOSITORY / "examples" / f"digits_{framework}.py", project.path)


@pytest.mark.parametrize("framework", ["jax", slow("torch"), slow("tensorflow")])
@pytest.mark.release_with("tensorflow")
def test_two_warm_workers_pass_95_percent(project, framework):
    run = project.json("run", *gang_of_two(framework), "--name", "r", f"{example(project, framework)}:fit")
    assert run["results"][0] == run["results"][1] > 0.95
    assert [each["warm"] for each in project.events("r", "worker-mode")] == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize("framework", STRATEGY)
@pytest.mark.release
def test_an_example_launches_itself_without_a_strategy_and_resumes_after_a_stop(project, framework):
    path = example(project, framework)
    job = project.start(path, "--name", "r", "--epochs", 100_000, program="python")
    wait_for(lambda: len(project.events("r", "checkpoint")) > 1, 120)
    job.terminate()
    job.communicate()
    before = len(project.events("r", "metrics"))
    job = project.start("resume", "r")
    wait_for(lambda: len(project.events("r", "metrics")) > before + 1, 120)
    job.terminate()
    job.communicate()
    steps = [each["step"] for each in project.events("r", "metrics") if "accuracy" in each["values"]]
    assert steps == list(range(len(steps)))
    assert project.json("show", "r")["metrics"]["accuracy"] > 0.8
