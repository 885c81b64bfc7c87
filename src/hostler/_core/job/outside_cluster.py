"""This process's place in a cluster that someone else started: by `TF_CONFIG`, or by `mpirun` or `srun`."""

from __future__ import annotations

import json
import os
import re
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from hostler._core.errors import UsageError

_ROLE_ORDER = ("chief", "master", "worker", "ps", "evaluator")

# Rank, size and local rank. MPI's come first, since `mpirun` in an allocation starts its daemons with `srun`.
_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)
_NAMES_OF_THE_LAUNCH = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMI_JOBID", "SLURM_JOB_ID", "SLURM_STEP_ID")
# A batch script and an interactive shell are steps of Slurm's own, with the allocation's count of tasks.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


@dataclass(frozen=True)
class Task:
    """One process of a `TF_CONFIG` cluster."""

    cluster: dict[str, list[str]]
    role: str
    index: int

    @property
    def world_size(self) -> int:
        return sum(map(len, self.cluster.values())) + (self.role not in self.cluster)

    @property
    def rank(self) -> int:
        roles = list(dict.fromkeys((*_ROLE_ORDER, *self.cluster, self.role)))
        return self.index + sum(len(self.cluster.get(role, ())) for role in roles[: roles.index(self.role)])

    @property
    def tuner_id(self) -> str:
        return {"chief": "chief", "worker": f"tuner{self.index}"}.get(self.role, f"{self.role}-{self.index}")


def parse_tf_config(text: str | None) -> Task | None:
    """Return the task, or None if the text describes no cluster."""
    try:
        config = json.loads((text or "").strip() or "{}")
        if not config.get("cluster"):
            return None
        cluster = {role: _addresses(addresses) for role, addresses in config["cluster"].items()}
        task = Task(cluster, str(config["task"]["type"]), int(config["task"].get("index", 0)))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise UsageError(
            'TF_CONFIG must be JSON such as {"cluster": {"worker": ["host:port"]}, '
            '"task": {"type": "worker", "index": 0}}: correct it, or unset it'
        ) from None
    # An evaluator may stand outside the cluster.
    if task.role != "evaluator" and not 0 <= task.index < len(cluster.get(task.role, ())):
        raise UsageError(f"TF_CONFIG's cluster has no {task.role} {task.index}: correct its task or its cluster")
    return task


def _addresses(value: list[str] | dict[str, str]) -> list[str]:
    addresses = list(value.values()) if isinstance(value, dict) else value
    if not isinstance(addresses, list) or not all(address.rpartition(":")[2].isdigit() for address in addresses):
        raise ValueError
    return addresses


@dataclass(frozen=True)
class GivenRank:
    rank: int
    size: int
    local_rank: int
    launch: str  # The same for all ranks, and fit for a file's name.


def given_rank(environment: Mapping[str, str]) -> GivenRank | None:
    """Return the rank in these variables. It is None for a lone process, and within a worker of Hostler's."""

    def number(name: str) -> int | None:
        return int(environment[name]) if re.fullmatch(r"[0-9]{1,10}", environment.get(name, "")) else None

    if "HOSTLER_RUN_NAME" in environment:
        return None
    for names in _VARIABLES:
        rank, size, local_rank = map(number, names)
        is_shell = names[0] == "SLURM_PROCID" and (number("SLURM_STEP_ID") or 0) >= _FIRST_SPECIAL_STEP
        if rank is not None and size is not None and not is_shell:
            launch = re.sub(r"[^\w.-]", "-", "-".join(environment.get(name, "") for name in _NAMES_OF_THE_LAUNCH))
            if names[0] == "PMI_RANK" and local_rank is None:  # `srun --mpi=pmi2`.
                local_rank = number("SLURM_LOCALID")
            return GivenRank(rank, size, local_rank or 0, launch) if size > max(rank, 1) else None
    return None


def set_tuner_variables(task: Task) -> None:
    """Set those of KerasTuner's variables that the user has not set. They make the chief, if any, the oracle."""
    if not task.cluster.get("chief"):
        return
    host, _, port = task.cluster["chief"][0].rpartition(":")
    if "KERASTUNER_ORACLE_IP" not in os.environ:
        os.environ["KERASTUNER_ORACLE_IP"] = _address(host)
    os.environ.setdefault("KERASTUNER_ORACLE_PORT", port)
    os.environ.setdefault("KERASTUNER_TUNER_ID", task.tuner_id)


def _address(host: str) -> str:
    try:
        return host if host.startswith("[") else socket.gethostbyname(host)
    except (OSError, UnicodeError):
        print(f"hostler: warning: the chief's host {host} does not resolve; KerasTuner gets its name", file=sys.stderr)
        return host
