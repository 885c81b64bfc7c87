"""The strategies: for each, its roles, its variables and what it can do.

The launcher and the workers read these records, and never test a strategy's name. The only other code that knows a
strategy is its framework's adapter in `frameworks/`, which builds the object that the user's function gets.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from hostler._core.errors import UsageError, did_you_mean


@dataclass(frozen=True)
class Strategy:
    """One value of `--strategy`."""

    name: str
    package: str | None  # What must be installed, and is imported.
    spans_processes: bool
    class_name: str | None = None  # In `tf.distribute`.
    # Must be installed only if the plan keeps the strategy. It is never preloaded.
    library: str | None = None

    # Roles.
    worker_role: str = "worker"  # Of the processes that compute.
    has_chief: bool = False  # One more process coordinates, without a GPU.
    has_servers: bool = False  # `--ps` more hold the variables. All but the chief then serve until it is done.

    # Capabilities.
    needs_own_gpu: bool = False  # Its collectives fail if two workers share a GPU.
    sees_all_gpus: bool = False  # Its scripts pick a GPU by local rank, so the others must not be hidden.
    uses_all_gpus: bool = False  # Its one process computes on every GPU that it sees.
    has_scope: bool = True
    uses_tpu: bool = False
    for_several_processes: str | None = None  # The strategy to suggest to someone who gives this one `-n`.
    # Each of these is None, or the text that tells the user why not.
    why_not_alone: str | None = None  # With one worker it is turned off.
    why_not_forked: str | None = None
    why_not_parallel_trials: str | None = None
    why_not_from_tf_config: str | None = None

    # Variables, besides those of its framework.
    default_variables: Mapping[str, str] = field(default_factory=dict)  # The user's own values win.
    fixed_variables: Mapping[str, str] = field(default_factory=dict)
    rendezvous: Literal["oracle", "gloo"] | None = None  # A service by which its workers find each other.

    @property
    def is_single_process(self) -> bool:
        """Whether it cannot have several workers. Without a strategy there may be any number."""
        return self.package is not None and not self.spans_processes


NO_STRATEGY = Strategy("off", None, False)

STRATEGIES = {
    strategy.name: strategy
    for strategy in (
        NO_STRATEGY,
        Strategy("one-device", "tensorflow", False, "OneDeviceStrategy", for_several_processes="multi-worker"),
        Strategy(
            "mirrored",
            "tensorflow",
            False,
            "MirroredStrategy",
            uses_all_gpus=True,
            for_several_processes="multi-worker",
        ),
        Strategy(
            "central-storage",
            "tensorflow",
            False,
            "CentralStorageStrategy",
            uses_all_gpus=True,
            for_several_processes="multi-worker",
        ),
        Strategy("multi-worker", "tensorflow", True, "MultiWorkerMirroredStrategy", needs_own_gpu=True),
        Strategy(
            "parameter-server",
            "tensorflow",
            True,
            "ParameterServerStrategy",
            has_chief=True,
            has_servers=True,
            fixed_variables={"GRPC_FAIL_FAST": "use_caller"},
        ),
        Strategy(
            "tpu",
            "tensorflow",
            False,
            "TPUStrategy",
            uses_tpu=True,
            why_not_forked="a TPU does not survive a fork",
            why_not_parallel_trials="each trial initialises the TPU, and so would wipe the others",
        ),
        Strategy(
            "ddp",
            "torch",
            True,
            needs_own_gpu=True,
            has_scope=False,
            why_not_from_tf_config="TF_CONFIG cannot describe a ddp job: unset it, or use `hostler run`",
        ),
        Strategy(
            "jax",
            "jax",
            True,
            needs_own_gpu=True,
            why_not_from_tf_config="TF_CONFIG cannot describe a jax job: unset it, or use `hostler run`",
        ),
        Strategy("keras-tuner", "keras_tuner", True, worker_role="tuner", has_chief=True, rendezvous="oracle"),
        Strategy(
            "horovod",
            None,
            True,
            library="horovod",
            rendezvous="gloo",
            needs_own_gpu=True,
            sees_all_gpus=True,
            why_not_alone="Horovod has a single slot",
            why_not_forked="MPI does not survive a fork",
            why_not_from_tf_config="TF_CONFIG cannot describe a Horovod job: unset it, or use multi-worker",
            default_variables={"HOROVOD_STALL_CHECK_TIME_SECONDS": "6", "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "60"},
        ),
    )
}


def _squeezed(name: str) -> str:
    return name.strip().lower().replace("-", "").replace("_", "")


_SPELLINGS = {_squeezed(name): name for name in STRATEGIES} | {
    _squeezed(f"{package}.distribute.{experimental}{strategy.class_name}"): strategy.name
    for strategy in STRATEGIES.values()
    if strategy.class_name
    for package in ("tf", "tensorflow")
    for experimental in ("", "experimental.")
}


def strategy_name(value: Any) -> str:
    """Return our name for any spelling of a strategy, TensorFlow's class paths included."""
    word = _squeezed(str(value))
    if word not in _SPELLINGS:
        stem = str(value).rpartition(".")[2].removesuffix("Strategy")
        hint = did_you_mean(stem, STRATEGIES) or f"; use one of {', '.join(STRATEGIES)}"
        raise UsageError(f'there is no strategy "{value}"{hint}')
    return _SPELLINGS[word]
