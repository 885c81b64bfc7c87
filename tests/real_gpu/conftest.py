import os
import shutil

import pytest

from frameworks.gangs import add_programs
from hostler._core.machine.devices import find_hardware
from support import REPOSITORY


@pytest.fixture
def project(project):
    """A project that sees the machine's first GPU, and has the programs of these tests and of the integrations'."""
    gpus = find_hardware(os.environ).gpus
    if not gpus:
        pytest.skip("no NVIDIA GPU is visible")
    for folder in ("real_gpu", "integrations"):
        for path in (REPOSITORY / "tests" / folder / "programs").glob("*.py"):
            shutil.copy(path, project.path)
    libraries = [str(REPOSITORY / "tests/resumable/site-packages"), os.environ.get("PYTHONPATH")]
    project.env.update(
        CUDA_VISIBLE_DEVICES=gpus[0].name,
        PYTHONPATH=os.pathsep.join(filter(None, libraries)),
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        OMP_NUM_THREADS="1",
        # Else the fastest kernel is chosen by timing, and two runs of plain Python differ.
        XLA_FLAGS="--xla_gpu_autotune_level=0",
        XLA_PYTHON_CLIENT_PREALLOCATE="false",
        TORCHINDUCTOR_COMPILE_THREADS="1",
    )
    return add_programs(project)
