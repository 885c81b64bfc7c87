"""Text about the points of a sweep with `--seeds`: their table, and whether the best can be told from the next."""

from __future__ import annotations

from collections.abc import Sequence

from hostler._core.job.text import brief, pairs, table
from hostler._core.job.values import flatten
from hostler._core.sweep.journal import SweepState, params_of
from hostler._core.sweep.points import Result, Standing

_NOTES = {
    Standing.UNFINISHED: "unfinished",
    Standing.SEARCH_ONLY: "search only",
    Standing.PARTLY_FAILED: "a seed failed",
}


def points_text(state: SweepState) -> str:
    results = state.points()
    params = [dict(flatten(params_of(result.first.record))) for result in results]
    names = list(dict.fromkeys(name for each in params for name in each))
    rows = [("MEAN", "95% INTERVAL", "SEEDS", *names, "")]
    for result, own in zip(results, params, strict=True):
        cells = [brief(own[name]) if name in own else "" for name in names]
        means = ", ".join(map(brief, result.means or ()))
        rows.append((means, interval_text(result), str(len(result.scores)), *cells, point_note(result)))
    return table(rows)


def interval_text(result: Result) -> str:
    return ", ".join(f"{brief(each[0])} to {brief(each[1])}" for each in result.intervals if each)


def point_note(result: Result) -> str:
    if result.standing == Standing.UNSCORED:
        return "" if result.status == "succeeded" else result.status.replace("running", "unfinished")
    return _NOTES.get(result.standing, "")


def verdict(state: SweepState) -> str:
    """Say how far the best point can be trusted, or nothing if the sweep has no seeds or no single best."""
    if not (state.seeds.count and len(state.directions) == 1):
        return ""
    if not (scored := [result for result in state.points() if result.scores]):
        return ""
    return " ".join(filter(None, [_comparison(state, scored), _failed_leader(state, scored)]))


def _comparison(state: SweepState, scored: Sequence[Result]) -> str:
    best, complete = scored[0], [result for result in scored if result.standing == Standing.COMPLETE]
    if not complete:
        return f"No point has a score for all {state.seeds.count} seeds, so this best is only provisional."
    if len(best.scores) > 1 and all(len({each[0] for each in result.scores.values()}) == 1 for result in complete):
        return "Every seed gave the same score, so the intervals mean nothing. Does the code set a seed of its own?"
    if len(complete) < 2:
        return "No other point has a score for all seeds, so there is no runner-up." if scored[1:] else ""
    runner_up = _difference_text(best, complete[1])
    if (lead := state.lead()) is None:
        return f"With one seed, the best cannot be told from the runner-up ({runner_up})."
    if lead == (0, 0):
        return f"The best cannot be told from the runner-up ({runner_up}): they tie on every seed."
    low, high = (f"{end:.3g}" for end in lead)
    amount = f"it is better by {low} on every seed" if low == high else f"its lead is between {low} and {high}, at 95%"
    if lead[0] > 0:
        return f"The best is ahead of the runner-up ({runner_up}): {amount}."
    more = f"A sweep with --from {state.folder.name} --trials 0 and more --seeds runs only the missing ones."
    return f"The best cannot be told from the runner-up ({runner_up}): {amount}. {more}"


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
