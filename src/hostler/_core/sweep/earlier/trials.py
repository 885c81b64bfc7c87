"""Take an earlier sweep's finished trials into a new one. They are copied, so it may go on, or be deleted."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from pathlib import Path

from hostler._core.protocol.events import Event
from hostler._core.store.folder import Folder
from hostler._core.store.state import read_state
from hostler._core.sweep.earlier.inheriting import EarlierSweep
from hostler._core.sweep.points import OTHER_ARGUMENTS, JournalEntry, Seeds, TrialRecord, group_trials
from hostler._core.sweep.spaces.data import encode
from hostler._core.sweep.spec import SweepSpec
from hostler._core.sweep.study import place_in_spaces
from hostler._core.sweep.tasks import Task, Tasks


def earlier_trials(earlier: EarlierSweep, spec: SweepSpec, root: Path, say: Callable[[str], None]) -> list[Event]:
    """Return the trials as the events of a sweep that had run them itself, numbered from 0."""
    state, sibling = earlier.state, root.absolute() / "new"
    ended = [entry for entry in state.entries.values() if entry.has_ended]
    added = encode(earlier.now_swept(spec))
    tasks, records = spec.tasks, []
    for entry in ended:
        had = encode(earlier.defaults_now_swept(spec, entry.folder(state.folder)))
        records.append({**entry.record, "params": {**had, **added, **entry.record["params"]}})
    settings = list(map(tasks.without_task, records))
    placed = place_in_spaces(spec.searched, spec.options.sampler, len(spec.directions), settings)
    placed = [tasks.with_task(new, _task_among(tasks, old)) for new, old in zip(placed, records, strict=True)]
    if tasks.key == state.tasks.key:
        keys: list[object] = [entry.point for entry in ended]
    else:  # Trials that differ only in their task are one point now, or are so no longer.
        keys = [
            (entry.outdated, json.dumps(each["params"], sort_keys=True))
            for entry, each in zip(ended, settings, strict=True)
        ]
    points = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    events: list[Event] = [{"event": "pruning-metric", "name": state.pruning_metric}] if state.pruning_metric else []
    copies = []
    for number, (entry, record) in enumerate(zip(ended, placed, strict=True)):
        folder = entry.folder(state.folder)
        record |= {key: entry.record[key] for key in ("seed", "finalist") if key in entry.record}
        record |= {"number": number, "point": points[keys[number]]}
        record["from"] = {"label": folder.name, "path": os.path.relpath(folder.path, sibling)}
        if outdated := entry.outdated or (spec.outdated and f"{spec.outdated}, in {earlier.name}"):
            record["outdated"] = outdated
        copies.append(JournalEntry(record, entry.status, has_ended=True, is_elsewhere=True))
        is_other = bool(outdated and outdated.startswith(OTHER_ARGUMENTS))
        events += _events_of(entry, record | {"outside": True, "drawn": {}} if is_other else record, folder)
    if spec.outdated and (spec.options.seeds or 0) > (earlier.options.seeds or 0) and not spec.options.finalists:
        events += _new_beginnings(copies, spec)
    outside = sum("outside" in each.record and not each.outdated for each in copies)
    note = f"; {outside} are outside these spaces, so the sampler does not learn from them" if outside else ""
    if earlier.folder.is_alive():
        note += "; it has not ended, and with --after the rest come too"
    say(f"note: {len(ended)} finished trials come from {earlier.name}{note}")
    return events


def _task_among(tasks: Tasks, record: TrialRecord) -> Task:
    """Return a trial's task as the new sweep spells it. A value that it had from ARGS has no spelling of its own."""
    own = tasks.task_of(record)
    same = (each for each in tasks.values if each.params == own.params and own.texts.items() <= each.texts.items())
    return next(same, own)


def _events_of(entry: JournalEntry, record: TrialRecord, folder: Folder) -> list[Event]:
    assert entry.status not in ("pending", "running", "lost")
    number, reports = record["number"], {} if "outdated" in record else entry.reports  # A pruner would compare them.
    metrics = entry.metrics
    if metrics is None and folder.exists():
        metrics = read_state(folder).summary()["metrics"]
    events: list[Event] = [{"event": "trial-asked", "record": record}]
    for step, value in reports.items():
        events.append({"event": "trial-report", "number": number, "step": step, "value": value})
    events.append(
        {
            "event": "trial-ended",
            "number": number,
            "status": entry.status,
            "values": entry.values,
            "error": entry.error,
            "reason": entry.reason,
            "seconds": entry.seconds or 0,
            "metrics": metrics or {},
        }
    )
    return events


def _new_beginnings(copies: list[JournalEntry], spec: SweepSpec) -> list[Event]:
    """Return a first trial for each outdated point that is to get more seeds. It then runs with all of them."""
    firsts = {each.point: each.first.record for each in group_trials(copies, Seeds()) if not each.is_pruned}
    records = [{key: value for key, value in each.items() if key != "outdated"} for each in firsts.values()]
    points = 1 + max((each.point for each in copies), default=0)
    return [
        {
            "event": "trial-asked",
            "record": record | {"number": len(copies) + index, "point": points + index, "seed": spec.first_seed},
        }
        for index, record in enumerate(records)
    ]
