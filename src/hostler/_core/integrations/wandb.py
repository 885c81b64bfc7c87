"""Hooks into W&B: its metrics, axes and summary are recorded, and a later attempt continues the same W&B run."""

from __future__ import annotations

import atexit
import functools
import inspect
import math
import os
import sys
import weakref
from collections.abc import Mapping
from contextlib import suppress
from types import ModuleType
from typing import TYPE_CHECKING, Any

from hostler._core.integrations.capturing import TRAINERS, own_numbers, record_numbers
from hostler._core.integrations.hooking import call_after, guarded, hooked_runtime, is_called_from
from hostler._core.integrations.identity import numbers_in
from hostler._core.integrations.stages import next_key
from hostler._core.job.values import as_number, flatten
from hostler._core.protocol.events import MetricsDetails
from hostler._core.protocol.messages import WANDB_KEY_PREFIX

if TYPE_CHECKING:
    from hostler._core.worker.managed import ManagedRuntime

# Trainer and Lightning add their step under these names.
_STEP_NAMES = ("train/global_step", "trainer/global_step")
_STATISTICS = ("min", "max", "mean", "first", "last")
# The ways in which code names a run itself: arguments of `wandb.init`, its `settings`, and variables.
_NAMING = ("id", "run_id", "resume_from", "fork_from")


class _Run:
    """What is known of one W&B run in this process."""

    def __init__(self, first_step: int) -> None:
        self.key = ""  # Of the state in which later attempts find it, if `wandb.init` has made it.
        self.axes: dict[str, str] = {}  # By a metric's name, or by a prefix and `*`.
        self.statistics: dict[str, list[str]] = {}  # For the summary, by the same.
        # Counted here, since `run.step` asks W&B's service process, and is always 0 in a disabled run.
        self._step = first_step
        self._latest: dict[str, float] = {}
        self._in_row: set[str] = set()
        self._waiting: dict[str, float] = {}  # Values whose axis may yet come in the same row.
        self._totals: dict[str, dict[str, float]] = {}

    def log(self, data: Mapping[str, Any], step: int | None, commit: bool | None) -> None:
        if step is not None and step != self._step:
            self.end_row()
        current = self._step if step is None else step
        is_committed = step is None if commit is None else commit
        self._step = max(self._step, current + is_committed)
        values = dict(flatten(data))
        self._in_row.update(values)
        self._latest |= {name: number for name, value in values.items() if (number := as_number(value)) is not None}
        numbers = own_numbers({name: value for name, value in values.items() if name not in _STEP_NAMES})
        plain = {name: value for name, value in numbers.items() if not self._axis_of(name)}
        record_numbers("wandb", current, plain, {"counted": True} if step is None else None)
        self._waiting |= {name: value for name, value in numbers.items() if name not in plain}
        self._record_on_axes([name for name in self._waiting if self._axis_of(name) in self._in_row])
        if is_committed:
            self.end_row()
        if self.statistics:
            self._summarize({name: self._latest[name] for name, value in values.items() if name in self._latest})

    def end_row(self) -> None:
        self._record_on_axes(list(self._waiting))
        self._in_row.clear()

    def _axis_of(self, name: str) -> str | None:
        return name if name in self.axes.values() else _defined_for(name, self.axes)

    def _record_on_axes(self, names: list[str]) -> None:
        """As W&B does, give a value the latest one of its axis."""
        by_axis: dict[str, dict[str, float]] = {}
        for name in names:
            by_axis.setdefault(self._axis_of(name) or "", {})[name] = self._waiting.pop(name)
        for axis, numbers in by_axis.items():
            x = self._latest.get(axis, math.nan)
            details: MetricsDetails = {} if axis in _STEP_NAMES else {"axis": axis}
            if math.isfinite(x) and x % 1:
                details["x"] = x
            record_numbers("wandb", x if math.isfinite(x) else None, numbers, details)

    def _summarize(self, numbers: Mapping[str, float]) -> None:
        """Record the statistics of `define_metric` as W&B names them, such as `accuracy.max`, over all attempts."""
        for name, value in numbers.items():
            wanted = _defined_for(name, self.statistics)
            if not (wanted and math.isfinite(value) and (runtime := hooked_runtime())):
                continue
            key = f"{self.key or WANDB_KEY_PREFIX}/{name}"
            old = self._totals.get(name) or runtime.earlier_state(key) or {}
            count, mean = old.get("count", 0) + 1, old.get("mean", value)
            found = {
                "min": min(old.get("min", value), value),
                "max": max(old.get("max", value), value),
                "mean": mean + (value - mean) / count,
                "first": old.get("first", value),
                "last": value,
            }
            new = {each: found[each] for each in wanted} | ({"count": count} if "mean" in wanted else {})
            if new != self._totals.get(name):
                self._totals[name] = new
                runtime.keep_state(key, new)
                _record_summary({name: {each: found[each] for each in wanted}})


_runs: weakref.WeakKeyDictionary[Any, _Run] = weakref.WeakKeyDictionary()
_has_made_a_run = False


def _run_of(run: Any) -> _Run:
    if run not in _runs:
        _runs[run] = _Run(getattr(run, "starting_step", 0) or 0)
    return _runs[run]


def _defined_for(name: str, definitions: Mapping[str, Any]) -> Any:
    """Return the definition of this very name, or else that of the longest prefix."""
    if name in definitions or not definitions:
        return definitions.get(name)
    patterns = [each for each in definitions if each.endswith("*") and name.startswith(each[:-1])]
    return definitions[max(patterns, key=len)] if patterns else None


def hook_runs(module: ModuleType) -> None:
    # A disabled run is of a subclass, whose methods do not call the others.
    kind = getattr(module, "NoopRun", None) or module.Run
    call_after(kind, "log", _on_log)
    call_after(kind, "define_metric", _on_define_metric)
    call_after(kind, "finish", _on_finish)
    if "__exit__" in vars(kind):
        call_after(kind, "__exit__", lambda run, error_type, *_: _on_finish(run, int(error_type is not None)))


def _on_log(
    run: Any, data: Mapping[str, Any], step: Any = None, commit: bool | None = None, *_: Any, **__: Any
) -> None:
    _run_of(run).log(data, step, commit)


def _on_define_metric(
    run: Any,
    name: str,
    step_metric: Any = None,
    step_sync: Any = None,
    hidden: Any = None,
    summary: str | None = None,
    *_: Any,
    **__: Any,
) -> None:
    own = _run_of(run)
    if step_metric:
        own.axes[name] = getattr(step_metric, "name", step_metric)
        atexit.register(own.end_row)
    if summary:
        own.statistics[name] = [each for each in summary.lower().split(",") if each in _STATISTICS]


def _on_finish(run: Any, exit_code: int | None = None, *_: Any, **__: Any) -> None:
    own = _run_of(run)
    own.end_row()
    if own.key and not exit_code and (runtime := hooked_runtime()):
        runtime.keep_state(_open_key(runtime), None)


def hook_summary(module: ModuleType) -> None:
    call_after(module.SummaryDict, "update", _on_summary)  # Assignments call it too.


def hook_disabled_summary(module: ModuleType) -> None:
    kind = module.SummaryDisabled
    call_after(kind, "update", lambda summary, *given, **more: _on_summary(summary, dict(*given, **more)))
    for name in ("__setitem__", "__setattr__"):
        call_after(kind, name, lambda summary, key, value: _on_summary(summary, {key: value}))


def _on_summary(summary: Any, d: Mapping[str, Any]) -> None:
    # W&B itself fills the summary as it resumes a run, and in a disabled one as it logs and reads.
    if not is_called_from("wandb.sdk.wandb_init", "wandb.sdk.lib."):
        while parent := vars(summary).get("_parent"):
            d, summary = {summary._parent_key: d}, parent
        _record_summary(d)


def _record_summary(values: Mapping[str, Any]) -> None:
    numbers = own_numbers({name: value for name, value in flatten(values) if not name.startswith("_")})
    if numbers and (runtime := hooked_runtime()):
        runtime.capture(None, numbers, {"source": "summary"})


def hook_init(wandb: ModuleType) -> None:
    """Wrap `wandb.init`. Setting `WANDB_RUN_ID` would instead make one run of all that a script makes."""
    if not hasattr(wandb, "init"):  # W&B's folder of logs, which Python takes for a package.
        return
    original = wandb.init
    signature = inspect.signature(original)

    @functools.wraps(original)
    def init(*args: Any, **kwargs: Any) -> Any:
        runtime, key, earlier = None, "", None
        with guarded("continuing the W&B run"), suppress(TypeError):  # W&B reports wrong arguments.
            given = signature.bind(*args, **kwargs).arguments
            if runtime := hooked_runtime():
                key = _next_key(runtime, given)
                if not _names_its_run(given) and (earlier := _earlier_run(runtime, key)):
                    args, kwargs = (), {**given, "id": earlier["id"], "resume": "allow"}
                    kwargs["project"] = given.get("project") or earlier["project"]
        run = original(*args, **kwargs)
        with guarded("continuing the W&B run"):
            if runtime and key and not _run_of(run).key:  # Else W&B has returned the run that is active.
                _note_run(runtime, run, key, earlier)
        return run

    vars(wandb)["init"] = init


def _next_key(runtime: ManagedRuntime, arguments: Mapping[str, Any]) -> str:
    more = [_open_key(runtime)]
    if (multiprocessing := sys.modules.get("multiprocessing")) and multiprocessing.parent_process():
        # The processes of a pool all come from one line, and take their tasks in any order.
        config = arguments.get("config") or {}
        more += [repr(numbers_in(getattr(config, "__dict__", config)) if not isinstance(config, str) else config)]
        more += [str(arguments.get("name")), str(arguments.get("group"))]
    return WANDB_KEY_PREFIX + next_key(runtime, more)


def _open_key(runtime: ManagedRuntime) -> str:
    """Return the key of the state that holds this rank's latest W&B run, until the code has finished that."""
    return f"{WANDB_KEY_PREFIX}open-{runtime.rank_info.rank}-{os.environ.get('LOCAL_RANK') or 0}"


def _names_its_run(arguments: Mapping[str, Any]) -> bool:
    """Tell whether the code decides which run it is. Lightning gives `resume="allow"` and no id, which does not."""
    settings = arguments.get("settings") or {}

    def given(name: str) -> Any:
        in_settings = settings.get(name) if isinstance(settings, Mapping) else getattr(settings, name, None)
        return arguments.get(name) or in_settings or os.environ.get(f"WANDB_{name.upper()}")

    return any(map(given, _NAMING)) or given("resume") not in (None, "", "allow")


def _earlier_run(runtime: ManagedRuntime, key: str) -> Any:
    """Return the state of the run that an earlier attempt made here.

    A script that skips its first training makes its one run on another line, and then gets the one that was left open.
    """
    if found := runtime.earlier_state(key):
        return found
    left_open = runtime.earlier_state(_open_key(runtime))
    is_only_process = not runtime.is_subprocess and runtime.is_in_own_process
    is_other_line = left_open and left_open["key"].split("-")[1] != key.split("-")[1]
    return left_open if is_other_line and is_only_process and not _has_made_a_run else None


def _note_run(runtime: ManagedRuntime, run: Any, key: str, earlier: Mapping[str, Any] | None) -> None:
    global _has_made_a_run
    _has_made_a_run = True
    own = _run_of(run)
    own.key = earlier["key"] if earlier else key
    state = {"key": own.key, "id": run.id, "project": None if run.disabled else run.project}
    for each in (key, _open_key(runtime)):
        runtime.keep_state(each, state)
    if not is_called_from(*TRAINERS):  # A trainer has begun its own stage.
        runtime.mark_curves({"event": "stage", "kind": "wandb", "key": own.key})
    if earlier and run.resumed:
        _allow_new_values(run.config)


def _allow_new_values(config: Any) -> None:
    """Let code set what the server has from an earlier attempt, such as a folder with the time in its name.

    W&B would raise at a value that differs, and the code did not ask to resume.
    """
    original, reference = type(config)._sanitize, weakref.ref(config)

    def sanitize(self: Any, key: Any, val: Any, allow_val_change: Any = None) -> Any:
        return original(self, key, val, self is reference() or allow_val_change)

    type(config)._sanitize = sanitize
