"""A framework that cannot use the job's GPU fails it. These are real builds for CPUs, over a stand-in driver."""

import sys

import pytest

from support import torch_built_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the driver's stand-in is for Linux")
slow = pytest.mark.slow

TRAINS = {
    "torch": "import torch; torch.optim.SGD(torch.nn.Linear(1, 1).parameters())",
    "jax": "import jax; jax.numpy.ones(2) + 1",
    "tensorflow": "import tensorflow as tf\nwith tf.GradientTape(): pass",
}


@pytest.fixture
def box(project, driver):
    """A project on a machine with one GPU, whose driver supports CUDA 12.8."""
    project.env |= {"LD_LIBRARY_PATH": str(driver), "STAND_IN_GPUS": "1"}
    del project.env["CUDA_VISIBLE_DEVICES"]
    return project


@pytest.mark.slow
def test_a_build_for_cpus_is_refused_at_its_import_unless_cpus_are_chosen(box):
    box.write("a.py", "import jax\nopen('began', 'w')")
    assert "is built for CPUs only" in box.refuses("run", "a.py")
    assert not (box / "began").exists()
    box.hostler("run", "--num-gpus=0", "a.py")
    box.hostler("run", "--env=JAX_PLATFORMS=cpu", "a.py")


@slow
def test_a_build_that_needs_a_newer_driver_is_refused_with_both_versions_and_an_index(box):
    box.write("a.py", TRAINS["torch"])
    error = box.refuses("run", "--queue", "a.py", env=torch_built_for("13.0"))
    assert "built for CUDA 13.0, and the driver supports CUDA 12.8" in error and "/whl/cu128" in error
    box.hostler("run", "a.py", env=torch_built_for("12.9"))


@slow
def test_a_driver_that_does_not_start_is_refused(box):
    box.write("a.py", TRAINS["torch"])
    assert "error 999" in box.refuses("run", "a.py", env=torch_built_for("12.6") | {"STAND_IN_CUDA_ERROR": "999"})


@slow
@pytest.mark.parametrize(
    "framework", ["jax", *(pytest.param(each, marks=pytest.mark.release) for each in ("torch", "tensorflow"))]
)
def test_a_python_that_a_shell_starts_fails_once_it_trains(box, framework):
    box.write("a.py", TRAINS[framework])
    assert "is built for CPUs only" in box.hostler("run", "sh", "-c", "python a.py", status=1).stderr


@slow
def test_a_framework_for_cpus_may_serve_another_that_has_the_gpu(box):
    box.write("a.py", "import jax, torch; jax.numpy.ones(2) + 1")
    box.hostler("run", "a.py", env=torch_built_for("12.6"))
