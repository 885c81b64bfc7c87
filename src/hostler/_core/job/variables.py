"""Environment variables: those that settings ask for, and which of them a fork may still change."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from hostler._core.errors import UsageError

if TYPE_CHECKING:  # An agent starts sooner without it.
    from hostler._core.job.settings import Settings

# No preloaded library reads these while it is imported, so workers of one template may differ in them.
PER_WORKER = frozenset(
    """
    RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE NODE_RANK ROLE_NAME ROLE_RANK
    ROLE_WORLD_SIZE MASTER_ADDR MASTER_PORT TORCHELASTIC_RESTART_COUNT TORCHELASTIC_MAX_RESTARTS
    TORCHELASTIC_RUN_ID TORCHELASTIC_USE_AGENT_STORE TF_CONFIG KERASTUNER_TUNER_ID KERASTUNER_ORACLE_IP
    KERASTUNER_ORACLE_PORT JAX_COORDINATOR_ADDRESS JAX_COORDINATOR_BIND_ADDRESS CUDA_VISIBLE_DEVICES
    PYTORCH_NVML_BASED_CUDA_CHECK HOSTLER_RUN_NAME HOSTLER_WORKER HOROVOD_RANK HOROVOD_SIZE HOROVOD_LOCAL_RANK
    HOROVOD_LOCAL_SIZE HOROVOD_CROSS_RANK HOROVOD_CROSS_SIZE HOROVOD_GLOO_RENDEZVOUS_PORT
    HIP_VISIBLE_DEVICES HOSTLER_GIVEN_GPUS PET_NNODES PET_NODE_RANK PET_MASTER_ADDR PET_MASTER_PORT
    """.split()  # noqa: SIM905
)

# Native code reads variables where Python cannot see it, so these count as read at import.
_LIBRARY_PREFIXES = tuple(
    """
    TF_ XLA_ JAX_ PJRT_ TPU_ KERAS_ AUTOGRAPH_ TORCH PYTORCH_ ATEN_ C10_ CAFFE2_ OMP_ GOMP_ KMP_ MKL_ OPENBLAS_
    GOTO_ BLIS_ VECLIB_ NUMEXPR_ NPY_ NUMPY_ SCIPY_ SKLEARN_ PANDAS_ ARROW_ HDF5_ DNNL_ ONEDNN_ CUDA_ CUDNN_
    NVIDIA_ GRPC_ GLOG_ ABSL_ PROTOCOL_BUFFERS_
    """.split()  # noqa: SIM905
)
PROXY_VARIABLES = ("http_proxy", "https_proxy", "grpc_proxy", "HTTP_PROXY", "HTTPS_PROXY")
HASH_SEED = "PYTHONHASHSEED"
# As from W&B's own agent: a file whose values overrule those of `wandb.init(config=...)`.
WANDB_PARAMS_VARIABLE = "WANDB_SWEEP_PARAM_PATH"

# A worker has it if all devices that it sees are its run's. A job that it starts then uses them without queueing.
HOLDS_DEVICES = "HOSTLER_HOLDS_DEVICES"
# The names of the GPUs that a queued run or a trial must keep to.
GIVEN_GPUS = "HOSTLER_GIVEN_GPUS"
# Under `--install`, the folder that the project's editable packages are imported from.
INSTALLED_PROJECT = "HOSTLER_INSTALLED_PROJECT"

_OLD_JAX_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_THREAD_COUNTS = ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "PJRT_NPROC")
# Settings of the frameworks and their collectives, which every host should have alike.
_FORWARDED = ("NCCL_", "GLOO_", "UCX_", "FI_", "HOROVOD_", "TORCH_", "PYTORCH_", "TF_", "XLA_", "JAX_", "KERAS_")
_OF_THE_TPU = ("TPU_NAME", "TPU_HOST", "TPU_NODE_COUNT", "TPU_NODE_OFFSET")
_SECRET = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|KEY|AUTH|^TF_VAR_")
_OF_ONE_MACHINE = re.compile(r"^JAX_PLATFORM|_ARCH(_LIST)?$|_MPS_|_NUM_\w*(THREADS|DEVICES)$")
_PATH = re.compile(r"(^|=)~?/")


def resolve_variables(entries: Sequence[str], inherited: Mapping[str, str]) -> dict[str, str]:
    """Return the values of `--env` entries. A bare name takes its value from the inherited ones."""
    given = dict(entry.split("=", 1) for entry in entries if "=" in entry)
    passed = [entry for entry in entries if "=" not in entry and entry not in given]
    if missing := [name for name in passed if name not in inherited]:
        raise UsageError(
            f"the job needs {', '.join(missing)}, not set here: export it, or give --env {missing[0]}=VALUE"
        )
    return {name: inherited[name] for name in passed} | given


@contextmanager
def temporarily(variables: Mapping[str, str]) -> Iterator[None]:
    """Set variables of this process for the length of the block."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def forwarded_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the launcher's variables that remote hosts get without `--env`.

    Likely secrets are left out, and so is what describes this machine: its paths, its devices and its loopback.
    """
    forwarded = {}
    for name, value in environment.items():
        if not name.startswith(_FORWARDED + _OF_THE_TPU) or name in PER_WORKER or _SECRET.search(name):
            continue
        if name.endswith("_FLAGS") and _PATH.search(value):
            value = " ".join(flag for flag in value.split() if not _PATH.search(flag))
        is_own_interface = name.endswith("_IFNAME") and (value == "lo" or sys.platform != "linux")
        if not (is_own_interface or _OF_ONE_MACHINE.search(name) or _PATH.search(value)):
            forwarded[name] = value
    return forwarded


def are_for_libraries(names: Iterable[str]) -> bool:
    """Tell whether none can matter to an interpreter's own start, as `LD_LIBRARY_PATH` or `PYTHONHASHSEED` does."""
    return all(name.startswith((*_LIBRARY_PREFIXES, *_FORWARDED, "CUBLAS_")) for name in names)


def matters_at_import(name: str, seen_read: Collection[str] = ()) -> bool:
    return name not in PER_WORKER and (name.startswith(_LIBRARY_PREFIXES) or name in seen_read)


def thread_variables(threads: int, inherited: Collection[str]) -> dict[str, str]:
    """Return the thread counts for one of several processes on a host, unless the user chose them."""
    if "OMP_NUM_THREADS" in inherited:
        return {}
    return {name: str(max(threads, 1)) for name in _THREAD_COUNTS if name not in inherited}


def names_hash_seed(settings: Settings) -> bool:
    """Tell whether `--env` gives Python's hash seed, which `--seed` then leaves alone."""
    return any(entry.partition("=")[0] == HASH_SEED for entry in settings.env)


def setting_variables(settings: Settings, inherited: Collection[str]) -> dict[str, str]:
    """Return the variables that carry the settings to the frameworks."""
    from hostler._core.job.settings import LOG_LEVELS
    from hostler._core.job.strategies import STRATEGIES

    variables = settings.tpu_variables()
    if settings.memory_fraction is not None:
        # JAX refuses to start if both of its names are set.
        name = _OLD_JAX_FRACTION if _OLD_JAX_FRACTION in inherited else "XLA_CLIENT_MEM_FRACTION"
        variables[name] = str(settings.memory_fraction)
    if not settings.memory_growth:
        variables |= {"TF_FORCE_GPU_ALLOW_GROWTH": "false", "XLA_PYTHON_CLIENT_PREALLOCATE": "true"}
    elif settings.memory_fraction is None:
        growth = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        variables |= {name: value for name, value in growth.items() if name not in inherited}
    if settings.seed is not None and not names_hash_seed(settings):
        variables[HASH_SEED] = str(settings.seed)
    elif settings.resumable and not names_hash_seed(settings) and HASH_SEED not in inherited:
        variables[HASH_SEED] = "0"  # A set of strings must have the same order in each attempt.
    if settings.deterministic:
        variables |= {"TF_DETERMINISTIC_OPS": "1", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    if settings.legacy_keras:
        variables["TF_USE_LEGACY_KERAS"] = "1"
    defaults = STRATEGIES[settings.strategy].default_variables
    variables |= {name: value for name, value in defaults.items() if name not in inherited}
    if level := settings.framework_log_level:
        variables["TF_CPP_MIN_LOG_LEVEL"] = str(max(LOG_LEVELS.index(level) - 1, 0))
        variables["TORCH_CPP_LOG_LEVEL"] = "INFO" if level == "debug" else level.upper()
        variables["JAX_LOGGING_LEVEL"] = level.upper()
    return variables
