"""The report's data for a sweep and its trials. `sweep.js`, `trials.js` and `sweeps.js` in `assets/` draw it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hostler._core.job.values import as_text
from hostler._core.protocol.events import ErrorRecord
from hostler._core.store.files import size_of
from hostler._core.store.folder import Folder, read_tags
from hostler._core.store.state import read_state
from hostler._core.sweep.importances import FEWEST_POINTS, importances, scored_points
from hostler._core.sweep.journal import SweepState
from hostler._core.sweep.points import JournalEntry, Result
from hostler._core.sweep.spaces.kinds import Interval, Shaped, Space
from hostler._core.sweep.spaces.relations import named_leaves
from hostler._core.sweep.tasks import Task
from hostler._core.views.comparison.layout import value_texts
from hostler._core.views.curves import Curve
from hostler._core.views.history import History, SweepHistory
from hostler._core.views.logs import last_lines
from hostler._core.views.report.runs import curve_data, exact, facts, metric_pairs, param_pairs, rounded
from hostler._core.views.runs import failure_text
from hostler._core.views.sweeps import continue_command, counts_text, from_baseline_text, point_note, verdict
from hostler._core.views.table.rows import read_row

# Limits for all trials together, so that the file stays small and quick to write however many there are.
_CURVE_POINTS, _LOG_CHARACTERS, _EVENT_BYTES = 200_000, 2_000_000, 20_000_000
_MOST_READ, _BEST_READ = 300, 20  # Trials whose own events are read.
_LOG_LINES, _BUCKETS = 40, 40
_CURVE_COUNTS = ("succeeded", "running", "pruned")  # A pruned trial ends its group's mean, as it ends itself.
_MOST_TRACEBACKS, _MOST_FAILURE_TEXTS = 300, 12


def sweep_data(history: SweepHistory) -> dict[str, Any]:
    folder, sweep, began = history.folder, history.sweep, history.began or history.now
    ranked, params = sweep.ranked(), _parameters(history)
    is_single = len(sweep.directions) == 1
    leaders = [] if sweep.tasks else list(sweep.leaders(1 if is_single else None))
    first = sweep.folder_of(leaders[0]) if leaders else None
    return {
        **facts(history),
        "kind": "sweep",
        "objectives": [{"name": n, "goal": d} for n, d in zip(history.objectives, sweep.directions, strict=True)],
        **trials_data(history, ranked),
        "params": params,
        "fixed": param_pairs(_fixed(history, ranked, [param["name"] for param in params])),
        "ranked": ranked,
        "across": sweep.tasks.name or None,
        "taskParams": sweep.tasks.names,
        "parts": [_part(history, task, params) for task in _tasks(sweep)],
        "ranks": [
            {"number": result.first.record["number"], "rank": result.mean_rank, "note": point_note(result)}
            for result in (sweep.points() if sweep.tasks else ())
        ],
        "hasSeeds": bool(sweep.seeds.count),
        "slots": sorted(history.slots.items()),
        "turns": [
            [
                span.number,
                span.slot,
                round(span.began - began, 3),
                round((span.ended or history.now) - began, 3),
                span.status,
            ]
            for span in history.trial_spans
        ],
        "repeat": first.command("rerun") if first and first.exists() else None,
        "further": continue_command(first) if first and first.exists() else None,
        "resume": sweep.status in ("stopped", "failed", "lost") and folder.command("resume"),
        "reportCommand": folder.command("report").removesuffix(f" {folder.name}"),
    }


def _tasks(sweep: SweepState) -> Sequence[Task | None]:
    return sweep.all_tasks() if sweep.tasks else [None]


def _part(history: SweepHistory, task: Task | None, params: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return the data of trials whose scores can be compared: those of one task, or all if there are no tasks."""
    sweep, is_single = history.sweep, len(history.sweep.directions) == 1
    if task is None:
        points, scored = sweep.points(), scored_points(sweep)
        numbers, leaders = list(sweep.entries), list(sweep.leaders(1 if is_single else None))
    else:
        points = sweep.points_in(task)
        current = [each for each in points if not each.first.record.keys() & {"outside", "outdated"}]
        scored = [(each.point, each.means) for each in current if each.means]
        numbers = sorted(number for each in points for number in each.entries)
        leaders = [next(iter(each.scores)) for each in points[:1] if each.scores]
    trial_of = {sweep.entries[number].point: number for number in numbers}
    swept = [history.swept(trial_of[point]) for point, _ in scored]
    values = {param["name"]: [own.get(param["name"]) for own in swept] for param in params}
    logs = [param["name"] for param in params if param.get("log")]
    return {
        "task": task and sweep.tasks.title(task),
        "numbers": numbers,
        "leaders": leaders,
        "points": [_point(sweep, result) for result in points] if sweep.has_points else None,
        "verdict": verdict(sweep, points) if points else "",
        "importances": [
            list(importances(values, [own[index] for _, own in scored], direction, logs).items())
            for index, direction in enumerate(sweep.directions)
        ],
        "pointsLacking": max(FEWEST_POINTS - len(scored), 0),
        "pointsScored": len(scored),
    }


def sweep_summary(history: SweepHistory) -> dict[str, Any]:
    """Return what is compared between sweeps: each objective, in each task if there are any."""
    sweep, swept = history.sweep, [param["name"] for param in _parameters(history)]
    fixed = _fixed(history, sweep.ranked(), swept)
    objectives = [each for task in _tasks(sweep) for each in _objectives_in(history, task, fixed)]
    counts = {"count": len(sweep.entries), "counts": counts_text(sweep)}
    return {**facts(history), **counts, "objectives": objectives, "swept": swept}


def _objectives_in(history: SweepHistory, task: Task | None, fixed: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """With seeds, a score is the mean of a point that competes for the best."""
    sweep = history.sweep
    scored = [result for result in (sweep.points_in(task) if task else sweep.points()) if result.means]
    rivals = [(result.means or [], list(result.entries)) for result in scored if result.standing == scored[0].standing]
    ended = {span.number: history.clock.seconds_at(span.ended or history.now) for span in history.trial_spans}
    costs = [(max(numbers) + 1, max(ended.get(number, 0) for number in numbers)) for _, numbers in rivals]
    for index, (name, goal) in enumerate(zip(history.objectives, sweep.directions, strict=True)):
        values = [means[index] for means, _ in rivals]
        best = (max if goal == "maximize" else min)(values, default=None)
        number = None if best is None else rivals[values.index(best)][1][0]
        yield {
            "name": f"{name} on {sweep.tasks.title(task)}" if task else name,
            "goal": goal,
            "best": best,
            "trial": None if number is None else sweep.folder_of(number).name,
            "params": [] if number is None else param_pairs(history.swept(number) | fixed),
            "scores": [[*cost, value] for cost, value in zip(costs, values, strict=True)],
        }


def _fixed(history: SweepHistory, ranked: Sequence[int], swept: Sequence[str]) -> dict[str, Any]:
    """Return the parameters that are not swept, as the best trial of the sweep's own has them."""
    own = (history.sweep.folder_of(number) for number in ranked if not history.sweep.entries[number].is_elsewhere)
    trial = next((folder for folder in own if folder.exists()), None)
    varying = [name.replace("-", "_") for name in swept]
    varying += ["seed", "hostler.seed"] if history.sweep.seeds.count else []
    params = read_row(trial).params if trial else {}
    prefixes = tuple(f"{name}." for name in varying)
    return {name: value for name, value in params.items() if not f"{name.replace('-', '_')}.".startswith(prefixes)}


def _point(sweep: SweepState, result: Result) -> dict[str, Any]:
    figures: dict[str, Any] = {"means": result.means, "intervals": result.intervals, "n": len(result.scores)}
    if sweep.baseline is not None:
        figures["fromBaseline"] = from_baseline_text(sweep, result)
    return {"numbers": list(result.entries), **figures, "note": point_note(result)}


def _parameters(history: SweepHistory) -> list[dict[str, Any]]:
    trials = [history.swept(number) for number in history.sweep.entries]
    spaces = {names[0]: space for _, names, space in named_leaves(history.spaces)}
    names = dict.fromkeys(name for trial in trials for name in trial)
    return [_parameter(name, spaces.get(name), trials) for name in names]


def _parameter(name: str, space: Space | None, trials: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return one parameter's value in each trial: a number, an index into `choices`, or None if the trial lacks it."""
    given = [trial[name] for trial in trials if name in trial]
    if all(type(value) in (int, float) and abs(value) < 1e308 for value in given):
        return {"name": name, "log": _is_log(space, given), "values": [trial.get(name) for trial in trials]}
    by_text = dict(sorted({as_text(value): value for value in given}.items()))
    places = {text: place for place, text in enumerate(by_text)}
    values = [places[as_text(trial[name])] if name in trial else None for trial in trials]
    choices = {"choices": value_texts(list(by_text)), "exactChoices": list(map(exact, by_text.values()))}
    return {"name": name, **choices, "values": values}


def _is_log(space: Space | None, values: Sequence[float]) -> bool:
    if min(values) <= 0:
        return False
    if isinstance(space, Interval | Shaped):
        return space.log if isinstance(space, Interval) else "log" in space.shape
    # A list or a function has no scale. Use a log scale if half of the values would crowd at one end.
    middle = sorted(set(values))[(len(set(values)) - 1) // 2]
    return max(values) >= 50 * min(values) and middle < max(values) / 5


def trials_data(history: SweepHistory, ranked: Sequence[int]) -> dict[str, Any]:
    sweep = history.sweep
    folders = {number: sweep.folder_of(number) for number in sweep.entries}
    # With several objectives the journal has no reports, and the trials' own metrics are all there is to draw.
    has_reports = any(entry.reports for entry in sweep.entries.values())
    read = _read_trials(history, ranked, folders, _EVENT_BYTES if has_reports else 10 * _EVENT_BYTES)
    followed = _followed_metric(history, read, has_reports)
    began = {span.number: span.began for span in reversed(history.trial_spans)}
    errors = (entry.error for entry in sweep.entries.values() if entry.error)
    tracebacks = list(dict.fromkeys(map(_traceback, errors)))[:_MOST_TRACEBACKS]
    places = {text: place for place, text in enumerate(tracebacks)}
    most_points = min(max(_CURVE_POINTS // max(len(folders), 1), 20), 4 * _BUCKETS)
    counted = {number for result in sweep.points() for number in result.entries}
    trials = []
    for number, entry in sweep.entries.items():
        own = read.get(number)
        points = [*entry.reports.items()] if has_reports else _logged(own, followed)
        trials.append(
            {
                "number": number,
                "point": entry.point,
                "status": entry.status,
                "values": entry.values,
                "notFinite": _not_finite_score(entry),
                "countsInMeans": number in counted and bool(entry.values or entry.status in _CURVE_COUNTS),
                "created": began.get(number),
                "seconds": entry.seconds and round(entry.seconds, 3),
                "note": entry.note(),
                "seed": entry.record.get("seed"),
                "tags": read_tags(folders[number].path),
                "from": folders[number].name if entry.is_elsewhere else None,
                "metrics": metric_pairs(_last_values(entry, folders[number], own)),
                "curve": _thinned(points, most_points),
                "curves": own and _curves(own),
                "traceback": entry.error and places.get(_traceback(entry.error)),
                "log": _log_end(folders[number], entry, max(_LOG_CHARACTERS // len(folders), 200)),
            }
        )
    return {"trials": trials, "followed": followed, "tracebacks": tracebacks, "failures": _failures(history)}


def _curves(trial: History) -> list[list[Any]]:
    curves = trial.curves_of_all_stages()
    return [[name, curve_data(curve, trial.clock.seconds_at, _BUCKETS)] for name, curve in curves.items()]


def _last_values(entry: JournalEntry, folder: Folder, own: History | None) -> dict[str, Any]:
    """The journal has null for a value that is not finite, and the trial's folder has the value."""
    if not entry.metrics:
        return own.state.metrics if own else {}
    if None not in entry.metrics.values() or not folder.exists():
        return entry.metrics
    exact_values = (own.state if own else read_state(folder)).metrics
    return {name: exact_values.get(name) if value is None else value for name, value in entry.metrics.items()}


def _not_finite_score(entry: JournalEntry) -> str | None:
    """Return `nan` or its like, if that is what a trial gave in the place of a score."""
    is_unscored = entry.error and entry.error["type"] == "NoScore"
    match = (
        re.search(r"objective is (nan|-?inf|not finite)", entry.error["message"])
        if entry.error and is_unscored
        else None
    )
    return match[1] if match else None


def _read_trials(
    history: SweepHistory, ranked: Sequence[int], folders: dict[int, Folder], most_bytes: int
) -> dict[int, History]:
    """Return the histories of the best trials, of the running and the first failed ones, and of an even sample."""
    entries = history.sweep.entries
    running, failed = ([n for n in ranked if entries[n].status == status] for status in ("running", "failed"))
    sample = ranked[:: len(ranked) // _MOST_READ + 1]
    read = {}
    for number in list(dict.fromkeys([*ranked[:_BEST_READ], *running, *failed[:_BEST_READ], *sample]))[:_MOST_READ]:
        if most_bytes > 0 and folders[number].exists():
            most_bytes -= size_of(folders[number].events)
            read[number] = History(folders[number])
    return read


def _followed_metric(history: SweepHistory, read: dict[int, History], has_reports: bool) -> str:
    """Return the name of the metric that the learning curves show."""
    objective, logged = history.objectives[0], [name for own in read.values() for name in own.curves]
    if not has_reports:
        return objective if objective in logged or not logged else logged[0]
    if history.record["search"]["method"]["metric"]:
        return objective
    return history.sweep.pruning_metric or next(iter(logged), objective)


def _logged(trial: History | None, name: str) -> list[tuple[Any, float]]:
    return [(point[1], point[3]) for point in trial.curves[name].points()] if trial and name in trial.curves else []


def _thinned(points: Sequence[tuple[Any, Any]], most: int) -> list[list[float]] | None:
    """Return the steps and the values of at most about so many of the finite points."""
    curve = Curve(most // 4)
    for step, value in points:
        if isinstance(value, int | float):
            curve.add(step, 0, value)
    kept = curve.points()
    return [[point[1] for point in kept], [rounded(point[3]) for point in kept]] if kept else None


def _log_end(trial: Folder, entry: JournalEntry, most_characters: int) -> str:
    """Return the last lines of the failed worker's log, or else of the chief's."""
    with suppress(OSError):
        failed = Path(entry.error.get("log") or "").name if entry.error else ""
        names = sorted(os.listdir(trial.logs), key=lambda name: (name != failed, name.startswith(("ps", "eval")), name))
        text = "\n".join(last_lines(trial.logs / names[0], _LOG_LINES)) if names else ""
        return text if len(text) <= most_characters else "…" + text[-most_characters:]
    return ""


def _traceback(error: ErrorRecord) -> str:
    return (error.get("traceback") or error["message"]).rstrip()


def _failures(history: SweepHistory) -> list[dict[str, Any]]:
    """Return every kind of failure, the commonest first. A kind is a type with a place, or else with a message."""
    alike: dict[str, dict[int, ErrorRecord]] = {}
    for number, entry in history.sweep.entries.items():
        if error := entry.error:
            _, is_placed, last_frame = (error.get("traceback") or "").rpartition('  File "')
            place = last_frame.partition("\n")[0] if is_placed else error["message"]
            alike.setdefault(f"{error['type']} {place}", {})[number] = error
    kinds = []
    for index, errors in enumerate(sorted(alike.values(), key=len, reverse=True)):
        first = next(iter(errors))
        text = failure_text(history.sweep.folder_of(first).name, errors[first])
        kinds.append({"numbers": list(errors), "text": text if index < _MOST_FAILURE_TEXTS else None})
    return kinds
