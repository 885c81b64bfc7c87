"""The adapter for TensorFlow. In a worker it applies the settings, and builds a strategy or runs a server."""

from __future__ import annotations

import importlib.util
import os
from typing import Any

import tensorflow as tf

from hostler._core.errors import UsageError
from hostler._core.frameworks.adapters import Setup
from hostler._core.frameworks.patches import tensorflow as patches


def configure(setup: Setup) -> None:
    settings = setup.settings
    if settings.legacy_keras and not importlib.util.find_spec("tf_keras"):
        raise UsageError("--legacy-keras needs the tf-keras package: pip install tf-keras")
    if settings.seed is not None:
        tf.random.set_seed(settings.seed)
    if settings.deterministic:
        tf.config.experimental.enable_op_determinism()
    if settings.framework_log_level:
        tf.get_logger().setLevel(settings.framework_log_level.upper())
    if settings.memory_fraction and setup.has_gpu:
        _limit_memory(settings.memory_fraction, setup.gpu_memory)
    if "TF_CONFIG" in os.environ:
        patches.report_joining(setup)
    if settings.strategy == "tpu" or settings.tpu or settings.tpu_host:
        from hostler._core.frameworks.tpu.resolver import patch_tensorflow_interactive

        patch_tensorflow_interactive()  # For the resolvers that the user's code makes.
    patches.reduce_nests_and_scalars()


def build_strategy(setup: Setup) -> Any:
    name = setup.settings.strategy
    if name == "tpu":
        from hostler._core.frameworks.tpu import connection

        return connection.build_strategy()
    gpus = tf.config.list_physical_devices("GPU")
    if setup.has_gpu and not gpus:
        raise UsageError("this TensorFlow cannot use the GPUs: install tensorflow[and-cuda], or give --num-gpus 0")
    if name == "one-device":
        return tf.distribute.OneDeviceStrategy(_local_devices()[0])
    if name == "mirrored":
        return tf.distribute.MirroredStrategy(_local_devices())
    if name == "central-storage":
        return tf.distribute.experimental.CentralStorageStrategy(_local_devices())
    if name == "multi-worker":
        return tf.distribute.MultiWorkerMirroredStrategy()
    if "TF_CONFIG" not in os.environ:
        raise UsageError("parameter servers need a cluster: set TF_CONFIG, or use `hostler run -s parameter-server`")
    with setup.joining():
        return tf.distribute.ParameterServerStrategy(tf.distribute.cluster_resolver.TFConfigClusterResolver())


def serve() -> None:
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    server = tf.distribute.Server(
        resolver.cluster_spec(),
        job_name=resolver.task_type,
        task_index=resolver.task_id,
        protocol=resolver.rpc_layer or "grpc",
    )
    server.join()


def finish(setup: Setup, ended_well: bool) -> None:
    if not ended_well:
        patches.release_replica_threads()


def canary() -> None:
    tf.add(1.0, 1.0).numpy()


def _local_devices() -> list[str]:
    """Return all logical GPUs, or else all logical CPUs. By default TensorFlow would use only the first CPU."""
    return [each.name for each in tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")]


def _limit_memory(fraction: float, total: int | None) -> None:
    if total is None:
        raise UsageError("TensorFlow's memory limit needs the GPU's size from NVML: leave out --memory-fraction")
    limit = tf.config.LogicalDeviceConfiguration(memory_limit=int(fraction * total) >> 20)
    for gpu in tf.config.list_physical_devices("GPU"):
        tf.config.set_logical_device_configuration(gpu, [limit])
