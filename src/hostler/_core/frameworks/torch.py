"""The adapter for PyTorch. In a worker it applies the settings, and creates the process group."""

from __future__ import annotations

import logging
import os
from typing import Any

import torch
import torch.distributed as dist

from hostler._core.errors import UsageError
from hostler._core.frameworks.adapters import Setup
from hostler._core.frameworks.patches import torch as patches
from hostler._core.job.environment import LOOPBACK


def configure(setup: Setup) -> None:
    settings = setup.settings
    if (seed := setup.drawn_seed if settings.seed is None else settings.seed) is None:
        torch.default_generator.seed()
    else:
        torch.manual_seed(seed)
    if settings.deterministic:
        torch.use_deterministic_algorithms(True)
    if settings.framework_log_level:
        logging.getLogger("torch").setLevel(settings.framework_log_level.upper())
    if settings.memory_fraction and setup.rank_info.device.startswith("cuda") and torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(settings.memory_fraction, torch.device(setup.rank_info.device))
    if "MASTER_PORT" in os.environ and setup.is_alone and dist.is_available():
        patches.keep_store_on_loopback(LOOPBACK)
        patches.wrap_init_process_group(setup)


def build_strategy(setup: Setup) -> Any:
    if setup.has_gpu:
        if not torch.cuda.is_available():
            raise UsageError("this PyTorch cannot use the GPUs: install a CUDA build, or give --num-gpus 0")
        torch.cuda.set_device(setup.rank_info.device)
    dist.init_process_group("nccl" if setup.has_gpu else "gloo")
    return dist.group.WORLD


def finish(setup: Setup, ended_well: bool) -> None:
    if ended_well and setup.settings.strategy == "ddp" and dist.is_initialized():
        dist.destroy_process_group()


def canary() -> None:
    # Large enough to run on several threads, where an OpenMP pool that was forked hangs.
    torch.ones(1 << 16).sum().item()
    if torch.cuda.is_available():
        torch.ones(1, device="cuda").sum().item()
