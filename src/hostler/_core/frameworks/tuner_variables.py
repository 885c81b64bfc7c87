"""KerasTuner's environment variables for a task of a `TF_CONFIG` cluster. They make the chief the oracle.

A worker sets them before the user's code runs.
"""

from __future__ import annotations

import os
import socket
import sys

from hostler._core.job.outside_cluster import Task


def set_tuner_variables(task: Task) -> None:
    """Set those variables that the user has not set. Do nothing in a cluster without a chief."""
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
