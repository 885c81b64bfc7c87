"""Text and CSV about a sweep's trials and points, for the commands."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from hostler._core.files.outputs import actual_path
from hostler._core.job.text import brief, csv_text, pairs, table
from hostler._core.job.values import flatten
from hostler._core.options.durations import format_duration
from hostler._core.store.files import shown_path
from hostler._core.store.folder import Folder, read_tags
from hostler._core.store.initial import has_checkpoint
from hostler._core.sweep.estimates import difference, is_ahead, significant_digits
from hostler._core.sweep.journal import SweepState, Trial, params_of
from hostler._core.sweep.points import Result, Standing
from hostler._core.views.runs import background_text, failure_text, findings_text, whereabouts

_NOTES = {
    Standing.UNFINISHED: "unfinished",
    Standing.SEARCH_ONLY: "search only",
    Standing.PARTLY_FAILED: "a seed failed",
}


def ranking_text(state: SweepState) -> str:
    numbers = state.ranked()
    trials = [state.trial(number) for number in numbers]
    names, params = _flat_params(trial.params for trial in trials)
    front = state.leaders() if len(state.directions) > 1 else {}
    rows = [("TRIAL", "STATUS", "VALUE", *(["SEED"] if state.seeds.count else []), *names, "TIME", "")]
    for number, trial, own in zip(numbers, trials, params, strict=True):
        entry = state.entries[number]
        cells = [brief(own[name]) if name in own else "" for name in names]
        if state.seeds.count:
            cells.insert(0, "" if trial.seed is None else str(trial.seed))
        took = "" if entry.seconds is None else format_duration(entry.seconds)
        note = "front" if number in front else entry.note()
        rows.append((trial.label, trial.status, value_text(trial), *cells, took, note))
    return table(rows)


def _flat_params(nested: Iterable[dict[str, Any]]) -> tuple[list[str], list[dict[str, Any]]]:
    """Return all dotted names, and each trial's values by those."""
    params = [dict(flatten(each)) for each in nested]
    return list(dict.fromkeys(name for each in params for name in each)), params


def details_text(state: SweepState) -> str:
    heading = f"{state.folder.name}: {state.status}, {counts_text(state)}, in {shown_path(state.folder.path)}"
    if tags := read_tags(state.folder.path):
        heading += f"; tags: {', '.join(tags)}"
    tables = [ranking_text(state), points_text(state) if state.has_points else ""] if state.entries else []
    if rows := [(name, value) for name, value in whereabouts(state.folder).items() if value]:
        heading += f"\n{table(rows)}"
    parts = [heading, *tables, _best_text(state), findings_text(state.findings).strip()]
    return "\n\n".join(filter(None, [*parts, failure_text(state.folder.name, state.error) if state.error else ""]))


def ending_text(state: SweepState) -> str:
    name = state.folder.name
    if state.status in ("pending", "running"):
        return background_text(state.folder)
    if state.error:
        return f"{counts_text(state)}\n{failure_text(name, state.error)}"
    how = f"was stopped by {state.reason} after" if state.reason else f"{state.status} in"
    heading = f"{name} {how} {format_duration(state.seconds)}: {counts_text(state)}"
    lines = [heading, _best_text(state), _tie_text(state)]
    if state.tasks or state.baseline is not None:
        lines.append(f"`{state.folder.command('table')}` compares all points")
    return "\n".join(filter(None, [*lines, state.reason and f"`{state.folder.command('resume')}` continues it"]))


def _tie_text(state: SweepState) -> str:
    """Warn if all scores are equal, since the "best" trial is then only the first."""
    scored = [entry for entry in state.entries.values() if entry.values and not entry.outdated]
    differ_in_params = any(entry.record["params"] != scored[0].record["params"] for entry in scored)
    if not differ_in_params or any(entry.values != scored[0].values for entry in scored):
        return ""
    return f"warning: all {len(scored)} trials have the same score: check that the code uses the searched parameters"


def as_csv(state: SweepState) -> str:
    return csv_text(_trial_table(state))


def trial_rows(state: SweepState) -> list[dict[str, Any]]:
    heading, *rows = _trial_table(state)
    return [dict(zip(heading, row, strict=True)) for row in rows]


def _trial_table(state: SweepState) -> list[list[Any]]:
    """Return a heading, and a row for each trial. With seeds, one that counts for its point has the point's figures."""
    trials = state.trials()
    names, params = _flat_params(trial.params for trial in trials)
    metrics = list(dict.fromkeys(name for trial in trials for name in trial.metrics))
    count = len(state.directions)

    def columns(name: str) -> list[str]:
        return [name] if count == 1 else [f"{name}_{index}" for index in range(count)]

    heading = ["label", "status", *columns("value")]
    figures: dict[int, tuple[Any, ...]] = {}
    if state.seeds.count:
        heading += ["seed", *columns("mean"), *columns("low"), *columns("high"), "n"]
        results = (
            [own for task in state.all_tasks() for own in state.points_in(task)] if state.tasks else state.points()
        )
        for result in (each for each in results if each.means):
            lows, highs = zip(*(interval or (None, None) for interval in result.intervals), strict=True)
            figures |= dict.fromkeys(result.entries, (*(result.means or ()), *lows, *highs, len(result.scores)))
    has_outdated = any(trial.outdated for trial in trials)
    heading += ["outdated"] if has_outdated else []
    heading += [f"params.{name}" if name in heading else name for name in names]
    heading += [f"metrics.{name}" if name in heading else name for name in metrics]
    rows: list[list[Any]] = [heading]
    for trial, own, (number, entry) in zip(trials, params, state.entries.items(), strict=True):
        cells: list[Any] = [trial.label, trial.status, *(entry.values or (None,) * count)]
        if state.seeds.count:
            cells += [trial.seed, *figures.get(number, (None,) * (3 * count + 1))]
        cells += [trial.outdated] if has_outdated else []
        rows.append([*cells, *map(own.get, names), *map(trial.metrics.get, metrics)])
    return rows


def value_text(trial: Trial) -> str:
    if trial.value is None:
        return ""
    values = trial.value if isinstance(trial.value, list) else [trial.value]
    return ", ".join(map(brief, values))


def counts_text(state: SweepState) -> str:
    kinds = ", ".join(f"{count} {status}" for status, count in state.counts().items())
    total = "1 trial" if len(state.entries) == 1 else f"{len(state.entries)} trials"
    if earlier := sum(entry.is_elsewhere for entry in state.entries.values()):
        kinds += f"; {earlier} by --from"
    return f"{total} ({kinds})" if kinds else total


def _best_text(state: SweepState) -> str:
    if len(state.directions) > 1:
        return "\n".join(f"on the Pareto front: {_line(trial)}" for trial in state.pareto())
    if state.tasks:
        return _best_over_tasks_text(state)
    if not (leaders := state.leaders(1)):
        return ""
    [(number, best)] = leaders.items()
    lines, folder = [f"best: {_line(best)}"], state.folder_of(number)
    if best.outdated:
        lines[0] += f", and {best.outdated}"
    elif state.entries[number].record.get("outside"):
        lines[0] += ", which is outside this sweep's spaces"
    if not best.outdated and (count := sum(bool(entry.outdated) for entry in state.entries.values())):
        lines.append(f"The {count} marked trials of --from ran other code or arguments, and are not compared with it.")
    if state.seeds.count:
        point = state.points()[0]
        if interval := interval_text(point):
            lines.append(f"That is the mean of {len(point.scores)} seeds, and its 95% interval is {interval}.")
        lines.append(verdict(state))
    if folder.exists():
        if further := continue_command(folder):
            lines.append(f"train it further, with more epochs or steps: {further}")
        lines.append(f"repeat it: {folder.command('rerun')}")
    return "\n".join(filter(None, lines))


def _best_over_tasks_text(state: SweepState) -> str:
    lines = []
    for task in state.all_tasks():
        if (points := state.points_in(task)) and (best := points[0]).means:
            params = pairs(params_of(state.tasks.without_task(best.first.record)))
            label = state.folder_of(next(iter(best.scores))).name
            line = f"best on {state.tasks.title(task)}: {brief(best.means[0])}"
            line += f", the mean of {len(best.scores)} seeds" if len(best.scores) > 1 else ""
            lines.append(f"{line}, with {params} ({label})" if params else f"{line} ({label})")
            lines += [f"  {text}"] if (text := verdict(state, points)) else []
    if first := [each for each in state.points() if each.mean_rank]:
        tied = [each for each in first if (each.standing, each.mean_rank) == (first[0].standing, first[0].mean_rank)]
        if names := "; tied with ".join(pairs(params_of(each.record)) for each in tied[:5]):
            lines.append(f"best over all tasks, with a mean rank of {first[0].mean_rank:.3g}: {names}")
    return "\n".join(filter(None, lines))


def continue_command(trial: Folder) -> str | None:
    """Return the command that trains on from a trial's last checkpoint, if it has one."""
    return trial.command("rerun", f"--init-from={trial.name}") if has_checkpoint(trial, actual_path) else None


def _line(trial: Trial) -> str:
    return f"{trial.label} = {value_text(trial)}" + (f", with {pairs(trial.params)}" if trial.params else "")


def points_text(state: SweepState) -> str:
    if not state.tasks:
        return _points_table(state, state.points())
    parts = [
        f"{state.tasks.name}={state.tasks.label(task)}\n{_points_table(state, points)}"
        for task in state.all_tasks()
        if (points := state.points_in(task))
    ]
    results = state.points()
    names, params = _flat_params(params_of(result.record) for result in results)
    rows = [("MEAN RANK", *names, "")]
    for result, own in zip(results, params, strict=True):
        cells = [brief(own[name]) if name in own else "" for name in names]
        rows.append((f"{result.mean_rank:.3g}" if result.mean_rank else "", *cells, point_note(result)))
    return "\n\n".join([*parts, table(rows)] if names else parts)


def _points_table(state: SweepState, results: Sequence[Result]) -> str:
    records = [state.tasks.without_task(result.first.record) for result in results]
    names, params = _flat_params(map(params_of, records))
    more = [] if state.baseline is None else ["FROM BASELINE"]
    rows = [("MEAN", "95% INTERVAL", "SEEDS", *more, *names, "")]
    for result, own in zip(results, params, strict=True):
        cells = [brief(own[name]) if name in own else "" for name in names]
        if more:
            cells.insert(0, from_baseline_text(state, result))
        means = ", ".join(map(brief, result.means or ()))
        rows.append((means, interval_text(result), str(len(result.scores)), *cells, point_note(result)))
    return table(rows)


def from_baseline_text(state: SweepState, result: Result) -> str:
    if state.tasks.without_task(result.first.record)["params"] == state.baseline and not result.first.outdated:
        return "baseline"
    if (found := state.from_baseline(result)) is None:
        return ""
    if found.interval is None:
        return f"{found.mean:+.3g}"
    (low, high), digits = found.interval, significant_digits(*found.interval)
    return f"{found.mean:+.{digits}g} ({low:+.{digits}g} to {high:+.{digits}g})"


def interval_text(result: Result) -> str:
    return ", ".join(f"{brief(each[0])} to {brief(each[1])}" for each in result.intervals if each)


def point_note(result: Result) -> str:
    if result.standing == Standing.UNSCORED:
        return "" if result.status == "succeeded" else result.status.replace("running", "unfinished")
    return result.first.outdated or _NOTES.get(result.standing, "")


def verdict(state: SweepState, points: Sequence[Result] | None = None) -> str:
    """Say how far the best point can be trusted, or nothing if the sweep has no seeds or no single best.

    A sweep with tasks has a verdict only for the `points` of one.
    """
    if not (state.seeds.count and len(state.directions) == 1):
        return ""
    if not (scored := [result for result in points or state.points() if result.means]):
        return ""
    return " ".join(filter(None, [_comparison(state, scored), _failed_leader(state, scored)]))


def _comparison(state: SweepState, scored: Sequence[Result]) -> str:
    best, complete = scored[0], [result for result in scored if result.standing == Standing.COMPLETE]
    if not complete:
        return f"No point has a score for all {state.seeds.count} seeds, so this best is only provisional."
    if len(best.scores) > 1 and all(len({each[0] for each in result.scores.values()}) == 1 for result in complete):
        return "Every seed gave the same score, so there is no interval and no verdict. Does the code set its own?"
    if len(complete) < 2:
        return "No other point has a score for all seeds, so there is no runner-up." if scored[1:] else ""
    runner_up = _difference_text(best, complete[1])
    direction, sides = state.directions[0], (best.by_seed, complete[1].by_seed)
    found = difference(*(sides if direction == "maximize" else sides[::-1]))
    if (lead := found and found.interval) is None:
        why = "With one seed" if len(best.scores) == 1 else "Since neither's score depends on the seed"
        return f"{why}, the best cannot be told from the runner-up ({runner_up})."
    if lead == (0, 0):
        return f"The best cannot be told from the runner-up ({runner_up}): they tie on every seed."
    low, high = (f"{end:.{significant_digits(*lead)}g}" for end in lead)
    amount = f"it is better by {low} on every seed" if low == high else f"its lead is between {low} and {high}, at 95%"
    if lead[0] > 0:
        text = f"The best is ahead of the runner-up ({runner_up}): {amount}."
        close = next((each for each in complete[2:] if not is_ahead(best.by_seed, each.by_seed, direction)), None)
        return (
            f"{text} But it cannot be told from {_difference_text(best, close)}, which varies more." if close else text
        )
    more = f"A sweep with --from {state.folder.name} --trials 0 and more --seeds runs only the missing ones."
    more = "" if state.tasks else f" {more}"  # It would be said for each task.
    return f"The best cannot be told from the runner-up ({runner_up}): {amount}.{more}"


def _failed_leader(state: SweepState, scored: Sequence[Result]) -> str:
    """Name a point that would be the best but for a failed seed."""
    failed = next((result for result in scored[1:] if result.standing == Standing.PARTLY_FAILED), None)
    if failed is None or failed.rank(state.directions)[1] >= scored[0].rank(state.directions)[1]:
        return ""
    retry = f"`{state.folder.command('resume')} --retry-failed` runs it again"
    return f"The point with {_difference_text(scored[0], failed)} has a better mean, but a seed of it failed; {retry}."


def _difference_text(best: Result, other: Result) -> str:
    ours, theirs = (dict(flatten(params_of(each.first.record))) for each in (best, other))
    return pairs({name: value for name, value in theirs.items() if ours.get(name, ...) != value} or theirs)
