"""What the tests of real frameworks share."""

import shutil
from pathlib import Path

import pytest

from frameworks.programs import regression

# The strategy that spans processes, by framework.
STRATEGY = {"torch": "ddp", "jax": "jax", "tensorflow": "multi-worker"}
WHOLE_BATCH_WEIGHTS = pytest.approx(regression.trained_weights(), abs=1e-5)


def add_programs(project):
    for path in (Path(__file__).parent / "programs").glob("*.py"):
        shutil.copy(path, project.path)
    return project


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def for_release(*values):
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.release])


def gang_of_two(framework):
    return "-n", 2, "-s", STRATEGY[framework]
