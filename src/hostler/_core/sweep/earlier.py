"""`--from`: take an earlier sweep's finished trials into a new one. They are copied, so it may go on, or be deleted."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from hostler._core.errors import UsageError, naming
from hostler._core.job.job import Job
from hostler._core.options.fields import pick
from hostler._core.protocol.events import Event
from hostler._core.store.folder import Folder, find_in_any_root
from hostler._core.store.state import read_state
from hostler._core.sweep.journal import SweepState, read_sweep
from hostler._core.sweep.points import JournalEntry
from hostler._core.sweep.settings import SearchOptions
from hostler._core.sweep.spaces import Space, Spaces, spaces_from_json
from hostler._core.sweep.spaces.relations import check_relations, parents_first, read_key, top_names
from hostler._core.sweep.spec import SweepSpec, flags_given
from hostler._core.sweep.study import place_in_spaces

_OBJECTIVE = ("metric", "metric_regex", "maximize", "directions")


def with_earlier_sweep(
    job: Job, spec: SweepSpec, root: Path, say: Callable[[str], None]
) -> tuple[SweepSpec, list[Event]]:
    """Return the spec with the earlier sweep's objective, seeds and spaces where it names none, and its trials."""
    if spec.options.from_ is None:
        return spec, []
    with naming("--from"):
        source = find_in_any_root(root, spec.options.from_)
        if source.record()["kind"] != "sweep":
            raise UsageError(f"{source.name} is no sweep; --init-from starts from a run's checkpoint")
        has_secrets = bool(source.secrets.values) or not source.secrets.path.exists()  # They may be another user's.
        record = source.record(with_secrets=has_secrets)
        state = read_sweep(source, with_secrets=has_secrets)
        spec = _agreeing_with(state, spec)
    theirs = Job.from_json(record["job"])
    if (theirs.target, theirs.args, theirs.params) != (job.target, job.args, job.params):
        say(f"warning: {source.name} ran another target or other arguments; its results count all the same")
    if not callable(spec.spaces):
        earlier = spaces_from_json(record["search"]["spaces"])
        taken = _unnamed_spaces(earlier, spec.spaces, job) if theirs.target == job.target or not spec.spaces else {}
        if taken:
            say(f"note: as in {source.name}: {', '.join(taken)}")
        spec = dataclasses.replace(spec, spaces={**spec.spaces, **taken})
    ended = [entry for entry in state.entries.values() if entry.has_ended]
    events = _events(state, ended, spec, root.absolute() / "new")
    outside = sum(event["event"] == "trial-asked" and "outside" in event["record"] for event in events)
    note = f"; {outside} are outside these spaces, so the sampler does not learn from them" if outside else ""
    if source.is_alive():
        note += "; it has not ended, and with --after the rest come too"
    say(f"note: {len(ended)} finished trials come from {source.name}{note}")
    return spec, events


def _unnamed_spaces(earlier: Spaces, ours: Spaces, job: Job) -> dict[str, Space]:
    """Return the earlier spaces that this sweep does not replace. Dropping a fixed one would change every trial."""
    named = {name.replace("-", "_") for name in top_names(ours)} | flags_given(job)
    taken: dict[str, Space] = {}
    for key in parents_first(earlier):
        if not named & {name.replace("-", "_") for name in read_key(key).names}:
            with suppress(UsageError):  # Its condition cannot hold any more.
                if read_key(key).parent:
                    check_relations({**ours, **taken, key: earlier[key]})
                taken[key] = earlier[key]
    return taken


def _agreeing_with(state: SweepState, spec: SweepSpec) -> SweepSpec:
    search, name = state.folder.record()["search"], state.folder.name
    theirs, ours = pick(SearchOptions, search["method"]), spec.options
    if not any(getattr(ours, option) for option in _OBJECTIVE):
        ours = dataclasses.replace(ours, **{option: getattr(theirs, option) for option in _OBJECTIVE})
    ours = dataclasses.replace(ours, score=ours.score or theirs.score)
    if theirs.seeds:
        ours = dataclasses.replace(ours, seeds=ours.seeds or theirs.seeds, finalists=ours.finalists or theirs.finalists)
    spec = dataclasses.replace(spec, options=ours, first_seed=state.seeds.first)
    is_same_score = (ours.score or "last") == (theirs.score or "last")
    if (ours.metric, spec.directions) != (theirs.metric, state.directions) or not is_same_score:
        goal = f"{', '.join(state.directions)} the {theirs.score or 'last'} {', '.join(theirs.metric) or 'result'}"
        raise UsageError(f"{name} had another objective, to {goal}; leave out --metric, --maximize and --score")
    if theirs.seeds and (ours.seeds or 0) < theirs.seeds:
        raise UsageError(f"{name} has {theirs.seeds} seeds for a point; give at least as many, or leave out --seeds")
    if theirs.seeds and ours.finalists and not theirs.finalists:
        raise UsageError(f"{name} ran every point with all its seeds; leave out --finalists")
    if ours.seeds and not (theirs.seeds or ours.finalists):
        raise UsageError(f"{name} ran each point once, which is no mean; add --finalists to give its best more seeds")
    return spec


def _events(state: SweepState, ended: list[JournalEntry], spec: SweepSpec, sibling: Path) -> list[Event]:
    """Return the trials as the events of a sweep that had run them itself, numbered from 0."""
    placed = place_in_spaces(spec.spaces, spec.options.sampler, len(spec.directions), (each.record for each in ended))
    points = {point: number for number, point in enumerate(dict.fromkeys(each.point for each in ended))}
    events: list[Event] = []
    if state.pruning_metric:
        events.append({"event": "pruning-metric", "name": state.pruning_metric})
    for number, (entry, record) in enumerate(zip(ended, placed, strict=True)):
        folder = entry.folder(state.folder)
        record |= {key: entry.record[key] for key in ("seed", "finalist") if key in entry.record}
        record |= {"number": number, "from": {"label": folder.name, "path": os.path.relpath(folder.path, sibling)}}
        events.append({"event": "trial-asked", "record": record | {"point": points[entry.point]}})
        for step, value in entry.reports.items():
            events.append({"event": "trial-report", "number": number, "step": step, "value": value})
        assert entry.status not in ("pending", "running", "lost")
        events.append(
            {
                "event": "trial-ended",
                "number": number,
                "status": entry.status,
                "values": entry.values,
                "error": entry.error,
                "reason": entry.reason,
                "seconds": entry.seconds or 0,
                "metrics": _metrics(entry, folder),
            }
        )
    return events


def _metrics(entry: JournalEntry, folder: Folder) -> dict[str, object]:
    if entry.metrics is None and folder.exists():
        return dict(read_state(folder).summary()["metrics"])
    return entry.metrics or {}
