"""The adapter for JAX. In a worker it joins the other processes, and builds the mesh over their devices."""

from __future__ import annotations

import os
from typing import Any

import jax
import numpy

from hostler._core.errors import UsageError
from hostler._core.frameworks.adapters import Setup
from hostler._core.frameworks.import_hooks import when_imported
from hostler._core.frameworks.patches import jax as patches

MESH_AXIS = "data"


def configure(setup: Setup) -> None:
    if "JAX_COORDINATOR_ADDRESS" in os.environ and setup.is_alone:
        patches.fill_in_initialize(setup)
        patches.set_gloo_address(setup.address)
        when_imported("jax.experimental.multihost_utils", patches.never_reach_preemption_point)


def build_strategy(setup: Setup) -> Any:
    if setup.rank_info.world_size > 1:
        jax.distributed.initialize()
    if setup.has_gpu and jax.default_backend() == "cpu":
        raise UsageError("this JAX cannot use the GPUs: install jax[cuda], or give --num-gpus 0")
    return jax.sharding.Mesh(numpy.array(jax.devices()), (MESH_AXIS,))


def mesh_scope(mesh: Any) -> Any:
    return jax.set_mesh(mesh) if hasattr(jax, "set_mesh") else mesh


def finish(setup: Setup, ended_well: bool) -> None:
    if not ended_well:
        patches.remove_exit_handler()


def canary() -> None:
    jax.device_put(1.0).block_until_ready()
