"""`Settings`: the options that no back end owns, and that are kept with a job and sent to its workers."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from hostler._core.errors import UsageError
from hostler._core.job.strategies import NO_STRATEGY, STRATEGIES, strategy_name
from hostler._core.job.tpu import TpuSettings
from hostler._core.options.durations import parse_duration
from hostler._core.options.fields import names, one_of, option, positive_number, switch, text, whole_number

MAX_WORKERS = 100_000
LOG_LEVELS = ("debug", "info", "warning", "error")
TRACKERS = ("mlflow", "none")
# The settings that a sweep gives each trial for its slot, with their defaults. A trial that is run alone has none.
SET_BY_A_SWEEP: Mapping[str, Any] = {"time_limit": None, "devices": (), "memory_fraction": None}

_MOST_PRIORITY = 1_000_000


def _workers(value: Any) -> int | str:
    if str(value).strip().lower() == "auto":
        return "auto"
    try:
        return int(whole_number(1, MAX_WORKERS)(value))
    except UsageError as error:
        raise UsageError(f"{error}, or auto") from None


def _log_level(value: Any) -> str:
    word = str(value).strip().lower()
    return str(one_of(LOG_LEVELS)({"warn": "warning", "fatal": "error"}.get(word, word)))


def _variables(value: Any) -> list[str]:
    pairs = [f"{k}={v}" for k, v in value.items()] if isinstance(value, Mapping) else [text(value)]
    for pair in pairs:
        if not re.fullmatch(r"[A-Za-z_][\w.-]*(=[^\0]*)?", pair):
            # The value may be a secret, so it is not shown.
            raise UsageError(f'"{pair.partition("=")[0]}" is not a variable\'s name: write NAME or NAME=VALUE')
    return pairs


def _arguments(value: Any) -> str:
    """Check arguments that are written as for a shell, or join those of a list."""
    import shlex

    line = shlex.join(map(str, value)) if isinstance(value, list | tuple) else text(value)
    try:
        shlex.split(line)
    except ValueError as error:
        raise UsageError(f"{str(error).lower()}: write the arguments as for a shell") from None
    return line


def _paths(value: Any) -> list[str]:
    return [os.path.expanduser(text(os.fspath(value) if isinstance(value, os.PathLike) else value))]


def _priority(value: Any) -> int:
    number = str(value).strip()
    if not (re.fullmatch(r"[-+]?[0-9]{1,9}", number) and abs(int(number)) <= _MOST_PRIORITY):
        raise UsageError(f'"{value}" must be a whole number from {-_MOST_PRIORITY:,} to {_MOST_PRIORITY:,}')
    return int(number)


def _via(value: Any) -> str | None:
    from hostler._core.job.hosts import parse_hosts

    if text(value).strip().lower() == "none":
        return None
    hosts = parse_hosts(text(value))
    if len(hosts) > 1 or hosts[0].slots:
        raise UsageError(
            f'"{value}": name one machine, as HOST or USER@HOST; --hosts names those behind it, and --ssh-port a port'
        )
    return str(hosts[0])


# The parts of `Settings`, one for each heading of `--help`. They need no methods, which would slow every start.
@dataclass(frozen=True, init=False, eq=False, repr=False)
class _WorkerSettings:
    """How many workers there are, and how they work together."""

    help_group = "workers and strategies"

    workers: int | str | None = option(
        None, _workers, "N|auto", "processes; auto is one per GPU", "-n", accepts='int | Literal["auto"]'
    )
    strategy: str = option(
        NO_STRATEGY.name,
        strategy_name,
        "NAME",
        ", ".join(STRATEGIES),
        "-s",
        "--distribution-strategy",
        choices=STRATEGIES,
    )
    strategy_scope: bool = switch(False, "call the function inside strategy.scope()")
    ps: int | None = option(None, whole_number(1, MAX_WORKERS), "N", "parameter servers; 1 if not given")
    seed: int | None = option(
        None, whole_number(0, 2**32 - 1), "N", "seed the global random generators", "--random-seed"
    )
    deterministic: bool = switch(False, "use deterministic kernels only")
    env: tuple[str, ...] = option((), _variables, "K[=V]", "a variable to set, or to pass on", accepts="Pairs")


@dataclass(frozen=True, init=False, eq=False, repr=False)
class _DeviceSettings:
    """The GPUs that the workers use, and how their framework is set up."""

    help_group = "GPUs and frameworks"

    devices: tuple[str, ...] = option((), names, "LIST", "which GPUs to use", accepts="int | str | Sequence[int | str]")
    num_gpus: int | None = option(None, whole_number(0, 4096), "N", "how many GPUs to use")
    memory_growth: bool = switch(True, "take GPU memory as it is needed", "--allow-growth")
    memory_fraction: float | None = option(
        None, positive_number(1), "X", "the share of its GPU's memory that a worker may take", "--memory-frac"
    )
    legacy_keras: bool = switch(False, "make tf.keras the Keras 2 of the tf-keras package")
    framework_log_level: str | None = option(
        None, _log_level, "LEVEL", ", ".join(LOG_LEVELS), "--tf-verbosity", choices=LOG_LEVELS
    )
    pin_cpus: bool = switch(True, "keep each worker on the CPUs near its GPU")


@dataclass(frozen=True, init=False, eq=False, repr=False)
class _SupervisionSettings:
    """What is done about failures, time limits and results."""

    help_group = "failures, time limits and results"

    restarts: int = option(0, whole_number(0), "N", "restart the gang after a failure, up to N times")
    time_limit: float | None = option(None, parse_duration, "T", "stop gracefully after T")
    grace: float = option(30.0, parse_duration, "T", "time between asking workers to stop and killing them")
    start_timeout: float = option(300.0, parse_duration, "T", "how long ranks wait for each other to join")
    stall_timeout: float | None = option(
        None, parse_duration, "T", "after T without progress, show all stacks and fail"
    )
    keep_checkpoint_max: int = option(5, whole_number(0), "N", "checkpoints to keep; 0 keeps all")
    save_checkpoints_steps: int | None = option(None, whole_number(1, 10**18), "N", "steps between checkpoints")
    save_checkpoints_secs: float | None = option(None, parse_duration, "T", "time between checkpoints")
    track: str = option("none", one_of(TRACKERS), "NAME", "also send the metrics to: mlflow", choices=TRACKERS)


@dataclass(frozen=True, init=False, eq=False, repr=False)
class _ScriptSettings:
    """What Hostler does within code that does not call it."""

    help_group = "scripts that do not use Hostler"

    integrations: bool = switch(True, "hook into Trainer, Lightning, Keras, W&B and their like")
    resumable: bool = switch(False, "save a PyTorch script's loop at a stop and every ten minutes, and resume it")
    resume_args: str | None = option(None, _arguments, "ARGS", "added to ARGS on every attempt but the first")
    stdin_rank: int | None = option(None, whole_number(0), "N", "the rank that reads the terminal")


@dataclass(frozen=True, init=False, eq=False, repr=False)
class _FileSettings:
    """Which of the project's files a run gets."""

    help_group = "files"

    include: tuple[str, ...] = option((), _paths, "PATH", "also put this in the snapshot", is_path=True)
    link: tuple[str, ...] = option((), _paths, "PATH", "live and shared: never frozen or compared", is_path=True)


@dataclass(frozen=True, init=False, eq=False, repr=False)
class _WarmStartSettings:
    """Whether workers are forks of a template, and what that imports."""

    help_group = "warm-start options"

    cold: bool = switch(False, "start every worker as a new interpreter")
    preload: tuple[str, ...] = option((), names, "MODULES", "more modules for the warm template to import")


@dataclass(frozen=True, init=False, eq=False, repr=False)
class _ClusterSettings:
    """How hosts are started and reach each other."""

    help_group = "hosts"

    interface: str | None = option(None, text, "NAME", "the network interface that workers reach each other by")
    min_workers: int | None = option(None, whole_number(1), "N", "continue without lost hosts while N workers are left")


@dataclass(frozen=True, init=False, eq=False, repr=False)
class _SharingSettings:
    """How a job waits for a shared machine, and is set up there."""

    help_group = "sharing machines"

    queue: bool = switch(False, "wait for free devices, here or on whichever host has them first")
    priority: int = option(0, _priority, "N", "in the queue, higher goes first")
    via: str | None = option(None, _via, "HOST", "run the launcher on HOST, by ssh, and follow it from here")
    install: bool = switch(False, "build the project's environment on each host with uv, and run in it")
    extra: tuple[str, ...] = option(
        (), names, "NAME", "under --install, also install this extra of the project", accepts="str | Sequence[str]"
    )


@dataclass(frozen=True)
class Settings(
    _WorkerSettings,
    _DeviceSettings,
    _SupervisionSettings,
    _ScriptSettings,
    _FileSettings,
    _WarmStartSettings,
    _ClusterSettings,
    _SharingSettings,
    TpuSettings,
):
    """The options that are kept with a job, and that mean the same on every back end.

    The back ends declare their own, and `--on`, in `backends/`. Their values are only carried here, those of all
    back ends alike, since `resume --on OTHER` may need them. `backends.options.read_options` gives them types.
    """

    on: str | None = None  # The back end's name, if one was chosen.
    backend_options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("include", "link"):  # A resume may be given in another folder.
            object.__setattr__(self, name, tuple(dict.fromkeys(map(os.path.abspath, getattr(self, name)))))
        if self.save_checkpoints_steps is not None and self.save_checkpoints_secs is not None:
            raise UsageError("give --save-checkpoints-steps or --save-checkpoints-secs, not both")
        if self.resumable and (self.resume_args or not self.integrations):
            other = "--resume-args" if self.resume_args else "--no-integrations"
            raise UsageError(f"give --resumable or {other}, not both")

    @property
    def least_workers(self) -> int:
        """The number that `-n` gives, and 1 if it gives none."""
        return self.workers if isinstance(self.workers, int) else 1

    @classmethod
    def from_flat(cls, values: Mapping[str, Any]) -> Settings:
        """Undo `flat`. Every name that is not a field is taken for a back end's option."""
        others = {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}
        own: dict[str, Any] = {name: others.pop(name) for name in _FIELD_NAMES if name in others}
        return cls(**own, backend_options=others)

    def flat(self) -> dict[str, Any]:
        """Return all values by their options' names, as `run.json` and `queue.json` hold them."""
        own = dict(vars(self))
        return {**own.pop("backend_options"), **own}


_FIELD_NAMES = [each.name for each in fields(Settings) if each.name != "backend_options"]
