"""What `sweep --dry-run` says of the search: its spaces, its objective, its pruner and one trial's command."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Callable, Sequence
from typing import Any

from hostler._core.job import placeholders
from hostler._core.job.job import Job
from hostler._core.job.secrets import hidden
from hostler._core.job.text import table
from hostler._core.job.values import as_flags, as_text
from hostler._core.options.redaction import redacted
from hostler._core.protocol.events import Event
from hostler._core.store.folder import Folder
from hostler._core.sweep.journal import SweepState
from hostler._core.sweep.planner import Planner
from hostler._core.sweep.points import TrialRecord
from hostler._core.sweep.scores import describe_score
from hostler._core.sweep.settings import SweepLimits
from hostler._core.sweep.spaces import EarlyTerminate, spaces_from_json, spaces_to_json
from hostler._core.sweep.spaces.kinds import Choice, Fixed, Interval, Shaped, Steps, Swept, leaves
from hostler._core.sweep.spec import SweepSpec
from hostler._core.sweep.study import open_search
from hostler._core.sweep.trials import trial_arguments, trial_job

_MOST_OPTIONS = 12


def preview(
    folder: Folder, job: Job, spec: SweepSpec, limits: SweepLimits, earlier: Sequence[Event], say: Callable[[str], None]
) -> dict[str, Any]:
    """Return the facts as JSON. The first trial is drawn as the sweep would draw it, and nothing is written."""
    assert not callable(spec.spaces)
    options, state = spec.options, SweepState(folder, "pending", spec.directions, spec.seeds(job))
    state.tasks = spec.tasks
    state.take_earlier(earlier)
    search = open_search(job, spec, limits, state, say, with_storage=False)
    planner, drawn = Planner(state, search.prunes), None if limits.trials == 0 else search.ask()
    points = min((each for each in (limits.trials, search.size) if each is not None), default=None)
    trials = None if points is None else planner.trials_in_all(points)
    first = planner.add_point(search.record(drawn[0])) if drawn else planner.missing_trials() or planner.final_trials()
    return {
        "sampler": search.sampler,
        "trials": trials,
        "spaces": {
            key: describe(space) for key, space in leaves(spaces_from_json(hidden(spaces_to_json(spec.spaces))))
        },
        "metric": list(options.metric),
        "metric_regex": options.metric_regex,
        "directions": spec.directions,
        "score": options.score or "last",
        "pruner": "early_terminate" if isinstance(options.pruner, EarlyTerminate) else options.pruner or "none",
        "pruner_warmup": options.pruner_warmup,
        "seeds": state.seeds.of_stage(bool(options.finalists)) if options.seeds else None,
        "finalists": options.finalists,
        "across": state.tasks.name or None,
        "trial_command": _command(job, spec, first[0].folder(folder), first[0].record) if first else None,
    }


def preview_text(facts: dict[str, Any]) -> str:
    if facts["metric"]:
        goals = [
            f"{way} {describe_score(facts['score'], name)}"
            for way, name in zip(facts["directions"], facts["metric"], strict=True)
        ]
    else:
        source = (
            describe_score(facts["score"], f"match of {facts['metric_regex']}")
            if facts["metric_regex"]
            else "the result"
        )
        goals = [f"{', '.join(facts['directions'])} {source}"]
    warmup = f", from step {facts['pruner_warmup']}" if facts["pruner_warmup"] else ""
    rows = [("objective", "; ".join(goals)), ("pruner", facts["pruner"] + warmup)]
    if seeds := facts["seeds"]:
        whose = f"the {facts['finalists']} best points" if facts["finalists"] else "each point"
        rows.append(("seeds", f"{seeds[0]} to {seeds[-1]}, for {whose}"))
    if facts["across"]:
        rows.append(("tasks", f"each point runs on every {facts['across']}"))
    rows.append(("one trial", shlex.join(facts["trial_command"] or []) or "none is left to run"))
    return f"{table([('PARAMETER', 'SPACE'), *facts['spaces'].items()])}\n\n{table(rows)}"


def _command(common: Job, spec: SweepSpec, folder: Folder, record: TrialRecord) -> list[str]:
    job = trial_job(common, record)
    environment = os.environ | dict(entry.split("=", 1) for entry in job.settings.env if "=" in entry)
    argv, stand_ins = trial_arguments(job, spec, folder, record, sys.executable, environment)
    if argv is None:
        argv = [*as_flags({**job.params, **job.spellings}), *job.args]
    values = {placeholders.RUN_DIR: str(folder.path), placeholders.NAME: folder.name}
    values[placeholders.SEED] = str(job.settings.seed or 0)
    return [str(job.target), *placeholders.filled(hidden(redacted(argv, stand_ins)), values)]


def describe(space: Fixed | Swept) -> str:
    match space:
        case Fixed():
            return f"always {_spelled(space)}"
        case Choice(options, weights):
            more = f" and {len(options) - _MOST_OPTIONS:,} more" if len(options) > _MOST_OPTIONS else ""
            listed = ", ".join(map(_spelled, options[:_MOST_OPTIONS]))
            return f"one of {listed}{more}" + (", with their probabilities" if weights else "")
        case Steps(start, step, count):
            return f"from {start} to {space.at(count - 1)}, in steps of {step}"
        case Interval(low, high, step, log):
            how = ", on a log scale" if log else f", in steps of {step}" if step else ""
            return f"{'an integer' if space.is_integer else 'a float'} from {low} to {high}{how}"
        case Shaped(shape, a, b, q):
            return f"{shape}({a}, {b})" + (f", rounded to a multiple of {q}" if q else "")


def _spelled(option: Fixed) -> str:
    return as_text(option.value) if option.text is None else option.text
