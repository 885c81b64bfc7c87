import json
import os
import sys

import pytest

from support import REPOSITORY


def without(project, *packages):
    """Hide packages from all processes, as if they were not installed."""
    project.write("hidden/sitecustomize.py", f"import sys\nsys.modules.update(dict.fromkeys({packages}))")
    return {"PYTHONPATH": os.pathsep.join(["hidden", str(REPOSITORY / "src")])}


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.release
def test_all_frameworks_pass_on_cpus_and_nothing_is_left(project):
    rows = {row["name"]: row["outcome"] for row in project.json("doctor", "--self-test")}
    for framework in ("torch", "jax", "tensorflow"):
        checks = ("restarts after a kill", "a warm fork equals a cold start", "all-reduce", "packed trials")
        assert [rows[f"{framework}: {check}"] for check in checks] == ["ok"] * 4
        assert rows[f"{framework}: memory limit"] == "skipped"
    checks = ("changes no weight", "makes no GPU wait", "breaks no compiled graph")
    assert [rows[f"torch: watching {check}"] for check in checks] == ["ok", "skipped", "ok"]
    assert [path.name for path in project.path.glob("runs/*")] in ([], [".gitignore"])


def test_what_is_missing_is_skipped_and_a_failure_says_what_to_try(project):
    env = without(project, "torch", "tensorflow") | {"CUDA_VISIBLE_DEVICES": "0"}  # This JAX cannot use it.
    ended = project.hostler("-m", "hostler", "doctor", "--self-test", program=sys.executable, env=env, status=1)
    rows = {line.split("  ")[0]: line for line in ended.stdout.splitlines()}
    assert "skipped" in rows["torch"] and "1 host, 1 GPU" in rows["a job starts"]
    assert "FAILED" in (row := rows["jax: computes on each device"]) and "install jax[cuda]" in row
    assert "the jobs' logs are in runs/.self-test-" in ended.stderr


def test_bad_options_are_refused(project):
    assert "add --self-test" in project.refuses("doctor", "--on=slurm")
    assert "no GPU is visible" in project.refuses("doctor", "--self-test", "--num-gpus=1")
    assert [path.name for path in project.path.glob("runs/*")] in ([], [".gitignore"])


@pytest.mark.slow
def test_the_checks_of_the_driver_pass_on_its_stand_in_even_without_figures_for_memory(project, driver):
    env = without(project, "torch", "tensorflow", "jax") | {"LD_LIBRARY_PATH": str(driver), "STAND_IN_GPUS": "2"}
    env |= {
        "CUDA_VISIBLE_DEVICES": None,
        "STAND_IN_LAST_IS_FASTEST": "1",
        "STAND_IN_UNIFIED": "1",
        "STAND_IN_BUSY": "7",
    }
    ended = project.hostler("-m", "hostler", "doctor", "--self-test", "--json", program=sys.executable, env=env)
    rows = {row["name"]: row["detail"] for row in json.loads(ended.stdout) if row["outcome"] == "ok"}
    assert rows["CUDA and NVML number the GPUs alike"] == "2 GPUs"
    assert rows["NVML gives each GPU's utilization"] == "at most 7% before the checks"
    assert rows["code that asks for GPU 0 keeps to its own"] == "2 trials on 2 GPUs"
    assert {"a start of CUDA is seen before a fork", "the queue sees who is on each GPU"} <= rows.keys()
