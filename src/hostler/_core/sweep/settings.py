"""The options of a sweep, beyond those of its trials. It is light, since `hostler sweep --help` is built from it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hostler._core.errors import UsageError
from hostler._core.options.durations import parse_duration
from hostler._core.options.fields import names, one_of, option, positive_number, switch, text, whole_number
from hostler._core.sweep.scores import SCORE_HELP, parse_score

LISTING_SAMPLERS = ("grid", "ablation")  # They run a list of points that is known beforehand.

_SAMPLERS = ("random", "grid", "ablation", "tpe", "qmc", "cmaes", "gp")
_PRUNERS = ("auto", "median", "halving", "hyperband", "none")
_STYLES = ("flags", "switches", "negatable", "hydra", "yaml", "globals")
_CODES = ("snapshot", "current")
_DIRECTIONS = {"min": "minimize", "max": "maximize", "minimize": "minimize", "maximize": "maximize"}


def _name_or_object(value: Any) -> Any:
    return value


def _directions(value: Any) -> list[str]:
    return [_DIRECTIONS[one_of(_DIRECTIONS)(word)] for word in names(value)]


def _points(value: Any) -> list[str]:
    """Return a point as text, also if it was given as a mapping."""
    from hostler._core.job.values import flatten
    from hostler._core.sweep.spaces import script_arguments
    from hostler._core.sweep.spaces.data import plain
    from hostler._core.sweep.spaces.parsing import parse_point

    if isinstance(value, Mapping):
        value = " ".join(script_arguments(dict(flatten(plain(value))), style="hydra"))
    parse_point(str(value))
    return [str(value)]


def _gpu_share(value: Any) -> float:
    share = 0.0 if str(value).strip() in ("0", "0.0") else float(positive_number(4096)(value))
    if share > 1 and not share.is_integer():
        raise UsageError(f'"{value}": above 1, give a whole number of GPUs')
    if 0 < share < 0.01:
        raise UsageError(f'"{value}": the least share is 0.01')
    return share


@dataclass(frozen=True)
class SweepLimits:
    """The options of a sweep that `resume` may change."""

    help_group = "trials"

    trials: int | None = option(None, whole_number(0), "N", "how many trials, or points under --seeds")
    trial_time_limit: float | None = option(None, parse_duration, "T", "stop a trial after T; it keeps its last metric")
    parallel: int | None = option(None, whole_number(1, 4096), "N", "trials at a time; else one per GPU", "-j")
    gpus_per_trial: float | None = option(None, _gpu_share, "X", "0.25 packs four on a GPU; 2 gives each two")
    storage: str | None = option(None, text, "URL", "mirror the study there, for optuna-dashboard")
    enqueue: tuple[str, ...] = option(
        (),
        _points,
        "POINT",
        "try this point first, as in 'lr=0.01 opt=adam'",
        accepts="Mapping[str, Any] | str | Sequence[Mapping[str, Any] | str]",
    )
    keep_best: int | None = option(None, whole_number(1), "K", "delete the checkpoints of all but the K best")
    retry_rounds: int = 0  # Counts `resume --retry-failed`. The journal reopens the failed trials when it goes up.


@dataclass(frozen=True)
class SearchOptions:
    """The options of a sweep that are fixed once it has started."""

    help_group = "search"

    sampler: Any = option(
        None,
        _name_or_object,
        "NAME",
        ", ".join(_SAMPLERS),
        choices=_SAMPLERS,
        accepts="str | optuna.samplers.BaseSampler",
    )
    pruner: Any = option(
        None, _name_or_object, "NAME", ", ".join(_PRUNERS), choices=_PRUNERS, accepts="str | optuna.pruners.BasePruner"
    )
    pruner_warmup: int = option(0, whole_number(0), "STEPS", "prune no trial before this step")
    metric: tuple[str, ...] = option((), names, "NAME", "the objective, logged or printed; else the result")
    metric_regex: str | None = option(None, text, "REGEX", "read the objective from the output with this")
    maximize: bool = switch(False, "higher is better; else the metric's name decides")
    directions: tuple[str, ...] = option((), _directions, "LIST", "min or max for each of several objectives")
    score: str | None = option(None, parse_score, "WHICH", SCORE_HELP, choices=("last", "best", "mean:10%"))
    across: str | None = option(None, text, "NAME", "that parameter is a task: run every point on all its values")
    seeds: int | None = option(None, whole_number(1, 1000), "N", "run each point with N seeds, and rank by the mean")
    finalists: int | None = option(None, whole_number(1, 1000), "K", "search with one seed; give the K best --seeds")
    from_: str | None = option(
        None, text, "SWEEP", "start from that sweep's results, and repeat none of them", accepts="Sweep | FilePath"
    )
    code: str | None = option(
        None,
        one_of(_CODES),
        "WHICH",
        "with --from, after an edit: snapshot or current",
        choices=_CODES,
        accepts='Literal["snapshot", "current"]',
    )
    pass_as: str | None = option(
        None,
        one_of(_STYLES),
        "STYLE",
        "for a script: flags, switches, negatable, hydra, yaml or globals",
        choices=_STYLES,
    )
