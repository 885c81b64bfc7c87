"""The report's data for each trial of a sweep, and for their failures. `assets/trials.js` draws it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hostler._core.protocol.events import ErrorRecord
from hostler._core.store.files import size_of
from hostler._core.store.folder import Folder, read_tags
from hostler._core.sweep.points import JournalEntry
from hostler._core.views.curves import Curve
from hostler._core.views.history import History
from hostler._core.views.logs import last_lines
from hostler._core.views.report.values import curve_data, metric_pairs, rounded
from hostler._core.views.runs import failure_text
from hostler._core.views.sweep_history import SweepHistory

# Limits for all trials together, so that the file stays small and quick to write however many there are.
_CURVE_POINTS, _LOG_CHARACTERS, _EVENT_BYTES = 200_000, 2_000_000, 20_000_000
_MOST_READ, _BEST_READ = 300, 20  # Trials whose own events are read.
_LOG_LINES, _BUCKETS = 40, 40
_MOST_TRACEBACKS, _MOST_FAILURE_TEXTS = 300, 12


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
                "created": began.get(number),
                "seconds": entry.seconds and round(entry.seconds, 3),
                "note": entry.note(),
                "seed": entry.record.get("seed"),
                "tags": read_tags(folders[number].path),
                "from": folders[number].name if entry.is_elsewhere else None,
                "metrics": metric_pairs(entry.metrics or (own.state.metrics if own else {})),
                "curve": _thinned(points, most_points),
                "curves": own and [[name, curve_data(each, None, _BUCKETS)] for name, each in own.curves.items()],
                "traceback": entry.error and places.get(_traceback(entry.error)),
                "log": _log_end(folders[number], entry, max(_LOG_CHARACTERS // len(folders), 200)),
            }
        )
    return {"trials": trials, "followed": followed, "tracebacks": tracebacks, "failures": _failures(history)}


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
