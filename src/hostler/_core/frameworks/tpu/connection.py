"""Connecting a process to its TPU, with errors that name the cause. It serves `-s tpu` and `hostler tpu shell`."""

from __future__ import annotations

import os
import socket
from typing import Any
from urllib.error import URLError

import numpy as np
import tensorflow as tf

from hostler._core.errors import FatalRunError, UsageError
from hostler._core.frameworks.tpu.resolver import TPUClusterResolver, patch_tensorflow_interactive

_TENSORFLOWS_VARIABLES = ("KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS", "TPU_CONFIG")
_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")
_PROBE_SECONDS = 20


def is_named() -> bool:
    """Return whether an environment variable names a TPU."""
    return any(os.environ.get(variable) for variable in ("TPU_NAME", *_TENSORFLOWS_VARIABLES))


def connect() -> TPUClusterResolver:
    """Connect to the TPU that the variables name, or else to this machine's devices."""
    for variable in ("TPU_NAME", *_TENSORFLOWS_VARIABLES):
        if os.environ.get(variable) == "":  # TensorFlow would take it for a name, and look no further.
            del os.environ[variable]
    try:
        resolver = TPUClusterResolver(os.environ.get("TPU_NAME") if is_named() else "local")
    except URLError as error:
        raise UsageError(
            f"only a Google Cloud machine can find a TPU by its short name ({error.reason}): "
            "give projects/PROJECT/locations/ZONE/nodes/NAME, or grpc://ADDRESS"
        ) from None
    except UsageError:
        raise
    except (ValueError, AttributeError) as error:
        raise UsageError(
            f"TensorFlow cannot tell which TPU is meant ({error}): check TPU_CONFIG, or give --tpu"
        ) from None
    try:
        cluster = resolver.cluster_spec()
    except UsageError:
        raise
    except Exception as error:  # TensorFlow passes on the errors of the credentials and of Google's API client.
        raise FatalRunError(f"cannot resolve the TPU: {error}") from error
    if cluster:
        for address in cluster.job_tasks(resolver.get_job_name()):
            _probe(address)
        tf.config.experimental_connect_to_cluster(resolver)
    return resolver


def _probe(address: str) -> None:
    """Fail if nothing listens at a TPU worker's address. TensorFlow would wait silently, and ignore Ctrl-C."""
    if any(os.environ.get(variable) for variable in _PROXY_VARIABLES):
        return  # gRPC may reach it through a proxy, which a plain socket would not.
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _PROBE_SECONDS).close()
    except (OSError, ValueError, OverflowError) as error:
        raise FatalRunError(
            f"cannot reach the TPU worker at {address} ({error}): check that the TPU is up, and --tpu-host"
        ) from None


def build_strategy() -> Any:
    if not is_named():
        raise UsageError("-s tpu needs a TPU: give --tpu NAME or set TPU_NAME; on a TPU VM the name is local")
    resolver = connect()
    try:
        tf.tpu.experimental.initialize_tpu_system(resolver)
    except tf.errors.NotFoundError as error:
        place = f"at {master}" if (master := resolver.master()) else "on this machine"
        raise FatalRunError(
            f"there is no TPU {place}: check --tpu, and that TensorFlow there is built for TPUs ({error.message})"
        ) from error
    return tf.distribute.TPUStrategy(resolver)


def open_shell() -> tuple[dict[str, Any], str]:
    """Connect, and return the prompt's variables and a description.

    The TPU is not initialised, because that would wipe its memory.
    """
    patch_tensorflow_interactive()
    resolver = connect()
    devices = tf.config.list_logical_devices()
    lines = [
        f"cluster: {resolver.cluster_spec().as_dict()}",
        f"master: {resolver.master() or 'local'}",
        "devices:",
        *(f"  {device.name}" for device in devices),
        f"TPU cores: {sum(device.device_type == 'TPU' for device in devices)}",
    ]
    return {"tf": tf, "np": np, "resolver": resolver}, "\n".join(lines)
