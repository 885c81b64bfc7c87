"""The report's data for a sweep, which `assets/sweep.js` draws, and for one of several, for `assets/sweeps.js`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hostler._core.job.text import brief
from hostler._core.job.values import as_text
from hostler._core.sweep.importances import importances
from hostler._core.sweep.points import Result
from hostler._core.sweep.spaces.kinds import Interval, Shaped, Space
from hostler._core.sweep.spaces.relations import named_leaves
from hostler._core.views.repeat_command import continue_command, repeat_command
from hostler._core.views.report.runs import facts
from hostler._core.views.report.trials import trials_data
from hostler._core.views.report.values import exact, param_pairs
from hostler._core.views.sweep_history import SweepHistory
from hostler._core.views.sweeps import counts_text, point_note, verdict
from hostler._core.views.table.rows import read_row


def sweep_data(history: SweepHistory) -> dict[str, Any]:
    folder, sweep, began = history.folder, history.sweep, history.began or history.now
    ranked, params = sweep.ranked(), _parameters(history)
    is_single = len(sweep.directions) == 1
    leaders = list(sweep.leaders(1 if is_single else None))
    first = sweep.folder_of(leaders[0]) if leaders else None
    return {
        **facts(history),
        "kind": "sweep",
        "objectives": [{"name": n, "goal": d} for n, d in zip(history.objectives, sweep.directions, strict=True)],
        **trials_data(history, ranked),
        "params": params,
        "fixed": param_pairs(_fixed(history, ranked, [param["name"] for param in params])),
        "ranked": ranked,
        "leaders": leaders,
        "points": [_point(result) for result in sweep.points()] if sweep.seeds.count else None,
        "verdict": verdict(sweep),
        "importances": [list(shares.items()) for shares in importances(sweep, history.spaces)],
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
        "repeat": repeat_command(first) if first and first.exists() else None,
        "further": continue_command(first) if first and first.exists() else None,
        "resume": sweep.status in ("stopped", "failed", "lost") and folder.command("resume"),
        "reportCommand": folder.command("report").removesuffix(f" {folder.name}"),
    }


def sweep_summary(history: SweepHistory) -> dict[str, Any]:
    """Return what is compared between sweeps. With seeds, a score is the mean of a point that competes for the best."""
    sweep, began = history.sweep, history.began or history.now
    scored = [result for result in sweep.points() if result.means]
    rivals = [(result.means or [], list(result.entries)) for result in scored if result.standing == scored[0].standing]
    ended = {span.number: (span.ended or history.now) - began for span in history.trial_spans}
    costs = [(max(numbers) + 1, max(ended.get(number, 0) for number in numbers)) for _, numbers in rivals]
    swept = [param["name"] for param in _parameters(history)]
    fixed, objectives = _fixed(history, sweep.ranked(), swept), []
    for index, (name, goal) in enumerate(zip(history.objectives, sweep.directions, strict=True)):
        values = [means[index] for means, _ in rivals]
        best = (max if goal == "maximize" else min)(values, default=None)
        number = None if best is None else rivals[values.index(best)][1][0]
        objectives.append(
            {
                "name": name,
                "goal": goal,
                "best": best,
                "trial": None if number is None else sweep.folder_of(number).name,
                "params": [] if number is None else param_pairs(history.swept(number) | fixed),
                "scores": [[*cost, value] for cost, value in zip(costs, values, strict=True)],
            }
        )
    counts = {"count": len(sweep.entries), "counts": counts_text(sweep)}
    return {**facts(history), **counts, "objectives": objectives, "swept": swept}


def _fixed(history: SweepHistory, ranked: Sequence[int], swept: Sequence[str]) -> dict[str, Any]:
    """Return the parameters that are not swept, as the best trial of the sweep's own has them."""
    own = (history.sweep.folder_of(number) for number in ranked if not history.sweep.entries[number].is_elsewhere)
    trial = next((folder for folder in own if folder.exists()), None)
    varying = [name.replace("-", "_") for name in swept]
    varying += ["seed", "hostler.seed"] if history.sweep.seeds.count else []
    params = read_row(trial).params if trial else {}
    prefixes = tuple(f"{name}." for name in varying)
    return {name: value for name, value in params.items() if not f"{name.replace('-', '_')}.".startswith(prefixes)}


def _point(result: Result) -> dict[str, Any]:
    figures = {"means": result.means, "intervals": result.intervals, "n": len(result.scores)}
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
    choices = {"choices": [brief(text) for text in by_text], "exactChoices": list(map(exact, by_text.values()))}
    return {"name": name, **choices, "values": values}


def _is_log(space: Space | None, values: Sequence[float]) -> bool:
    if min(values) <= 0:
        return False
    if isinstance(space, Interval | Shaped):
        return space.log if isinstance(space, Interval) else "log" in space.shape
    # A list or a function has no scale. Use a log scale if half of the values would crowd at one end.
    middle = sorted(set(values))[(len(set(values)) - 1) // 2]
    return max(values) >= 50 * min(values) and middle < max(values) / 5
