"""The options of all actions. This module is light to import, because `hostler do --help` is built from it.

Pickles in old run folders import it through `_core/lifecycle.py`, so its names must stay.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal

from hostler._core.errors import UsageError
from hostler._core.options.durations import parse_duration
from hostler._core.options.fields import names, one_of, option, switch, text, whole_number

_MODES = ("train", "eval", "infer")
_COUNT, _POSITIVE = whole_number(0, 10**18), whole_number(1, 10**18)
_PRECISIONS = ("bfloat16", "float16", "off")


def _norm(value: Any) -> float:
    try:
        if 0 <= (norm := float(str(value))) < math.inf:
            return norm
    except ValueError:
        pass
    raise UsageError(f'"{value}" must be a number above 0, or 0 for no clipping')


@dataclass(frozen=True)
class ActionChoice:
    """The `--action` option, with which `run` and `sweep` choose an action."""

    action: str | None = option(None, text, "ACTION", "what to do with an Experiment; see `hostler do --help`")


@dataclass(frozen=True, kw_only=True)
class ActionSettings:
    """The options of the actions, as the user gives them."""

    max_steps: int | None = option(None, _COUNT, "N", "train until this step, counting earlier runs")
    epochs: int | None = option(None, _COUNT, "N", "train until this many passes over the data are done")
    batch_size: int | None = option(None, _POSITIVE, "N", "replaces the Experiment's batch_size")
    accumulate_steps: int | None = option(None, _POSITIVE, "N", "update once in N steps, from their mean gradient")
    mixed_precision: Literal["bfloat16", "float16", "off"] | None = option(
        None, one_of(_PRECISIONS), "TYPE", "compute in bfloat16 or float16; or off", choices=_PRECISIONS, accepts="str"
    )
    clip_grad_norm: float | None = option(None, _norm, "X", "limit the gradients' global norm; 0 for no limit")
    loader_workers: int | None = option(None, whole_number(0, 256), "N", "processes of a worker that read a dataset")
    background_saves: bool = switch(True, "write checkpoints while the training goes on")
    save_summary_steps: int = option(100, _COUNT, "N", "steps between logged training metrics; 0 for none")
    log_step_count_steps: int = option(100, _COUNT, "N", "steps between reports of speed; 0 for none")
    init_from: str | None = option(
        None, text, "RUN", "start from another run's checkpoint; an Experiment takes its weights", accepts="FilePath"
    )
    early_stop: int | None = option(None, _POSITIVE, "N", "end after this many evaluations without gain")
    best_metric: str = option("loss", text, "NAME", "the evaluation metric that decides what is best")
    higher_is_better: bool = switch(False, "a gain is a rise in the best metric, not a fall")

    checkpoint: str | None = option(
        None, text, "WHICH", "the one to use: latest, best, a step, a name or a path", accepts="int | FilePath"
    )
    mode: Literal["train", "eval", "infer"] | None = option(
        None, one_of(_MODES), "MODE", "which data to use: train, eval or infer", choices=_MODES, accepts="str"
    )
    n_eval_steps: int | None = option(None, _COUNT, "N", "most batches in an evaluation; else all, if the data ends")
    delay: float = option(60.0, parse_duration, "T", "time before the first evaluation")
    period: float = option(540.0, parse_duration, "T", "least time between evaluations")
    eval_every_steps: int | None = option(None, _POSITIVE, "N", "steps between evaluations; else each epoch")
    eval_every_secs: float | None = option(None, parse_duration, "T", "time between evaluations")

    window: bool = switch(True, "also show pictures in a window, where there is a display")
    n_runs: int = option(10, _COUNT, "N", "warm-up steps of a profile; steps of a test")
    n_profile_steps: int = option(20, _POSITIVE, "N", "steps that a profile measures")
    use_dummy_inputs: bool = switch(False, "profile on a batch of zeros, without the input pipeline")
    test_variables_changed: bool = switch(True, "test that every trainable variable learns")
    test_update_ops: bool = switch(True, "test that state, such as batch-norm statistics, updates")
    scope: tuple[str, ...] = option((), names, "LIST", "prefixes of the variables to count, list or test")
    force_confirm: bool = switch(False, "clean without asking")

    def __post_init__(self) -> None:
        if self.eval_every_steps is not None and self.eval_every_secs is not None:
            raise UsageError("give --eval-every-steps or --eval-every-secs, not both")


@dataclass(frozen=True, kw_only=True)
class EffectiveSettings(ActionSettings):
    """What an action gets in a worker: its own options, and those of the launcher's that concern it."""

    keep_checkpoint_max: int = 5
    save_checkpoints_steps: int | None = None
    save_checkpoints_secs: float | None = None


Settings = EffectiveSettings  # Its name in the pickles of format 1.
