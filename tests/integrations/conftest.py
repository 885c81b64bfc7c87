import os
import shutil
from pathlib import Path

import pytest


@pytest.fixture
def project(project):
    """A project with the programs, none of which imports Hostler, and libraries that contact nobody."""
    for path in (Path(__file__).parent / "programs").glob("*.*"):
        shutil.copy(path, project.path)
    project.env.update(
        WANDB_MODE="offline",
        WANDB_ERROR_REPORTING="false",
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_HOME=str(project / ".cache"),
        MLFLOW_DISABLE_TELEMETRY="true",
        KERAS_BACKEND="jax",
        OMP_NUM_THREADS="1",
    )
    return project


@pytest.fixture
def without_tensorflow(project):
    """As in most of PyTorch's environments. TensorBoard would else import it, for seconds in each process."""
    hidden = project.write("site-packages/tensorflow.py", "raise ModuleNotFoundError(name='tensorflow')")
    project.env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(hidden.parent), os.environ.get("PYTHONPATH")]))
    project.env["USE_TF"] = "0"  # Transformers 4 goes by the installed distributions.
