"""With this folder on PYTHONPATH, a PyTorch that is built for CPUs says that it is built for STAND_IN_TORCH_CUDA."""

import os
import sys

from hostler._core.frameworks.import_hooks import when_imported


def _set_version():
    sys.modules["torch.version"].cuda = os.environ["STAND_IN_TORCH_CUDA"]


when_imported("torch.version", _set_version)
