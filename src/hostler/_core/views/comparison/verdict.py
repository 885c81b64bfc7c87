"""Whether an edit has helped: two sweeps of one point each, compared seed by seed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from hostler._core.errors import UsageError
from hostler._core.job.text import printable
from hostler._core.job.values import to_json
from hostler._core.store.folder import Folder
from hostler._core.sweep.estimates import MOST_SEEDS, Estimate, difference, paired, seeds_to_tell, significant_digits
from hostler._core.views.comparison.cells import Cell, blocks_of, lacking_text
from hostler._core.views.comparison.layout import Metric, Request, lay_out
from hostler._core.views.comparison.members import members_of
from hostler._core.views.table.rows import read_row


def verdict_on(a: Folder, b: Folder) -> dict[str, Any]:
    """Return the keys that `diff --json` gains: none for single runs, and `no_verdict` if sweeps cannot have one."""
    if any(each.record()["kind"] != "sweep" for each in (a, b)):
        return {}
    try:
        (metric, first), (other, second) = _scores(a), _scores(b)
    except UsageError as error:
        return {"no_verdict": str(error)}
    if metric != other:
        return {"no_verdict": f"{a.name} is scored by {metric.describe()}, and {b.name} by {other.describe()}"}
    if metric.direction is None:
        return {
            "no_verdict": f"nothing says whether higher {metric.name} is better: sweep with --metric and --maximize"
        }
    if first.keys() != second.keys():
        return {"no_verdict": "they have run on different tasks"}
    if all(_ignores_seeds(cell) for side in (first, second) for cell in side.values()):
        return {"no_verdict": "every seed gave the same score. Does the code set its own?"}
    found = {task: judge(first[task], second[task], metric.direction) for task in first}
    about = {"metric": metric.title, "score": metric.score, "direction": metric.direction}
    if list(found) == [""]:
        return {"verdict": found[""].pop("verdict"), "comparison": about | found[""]}
    # A chance verdict in one of many tasks must not become the verdict of all.
    verdicts = {each["verdict"] for each in found.values()}
    return {"verdict": verdicts.pop() if len(verdicts) == 1 else "unclear", "comparison": about | {"tasks": found}}


def _scores(sweep: Folder) -> tuple[Metric, dict[str, Cell]]:
    """Return what a sweep is scored by, and its one point's cell in each task."""
    members = members_of(sweep.path.parent, read_row(sweep))
    layout = lay_out(members, Request())
    places = [place for place, setting in enumerate(layout.settings) if not setting.is_outdated]
    if len(places) != 1:
        raise UsageError(f"{sweep.name} has {len(places)} points, and not one; `hostler table` compares those")
    if len(layout.metrics) > 1:
        raise UsageError(f"{sweep.name} has several objectives; `hostler table` compares each")
    if any(len(own) < 2 for own in layout.settings[places[0]].by_task):
        raise UsageError(f"{sweep.name} has only one seed; sweep with --seeds 5")
    [block] = blocks_of(layout)
    return block.metric, {task: column[places[0]] for task, column in zip(layout.tasks, block.columns, strict=True)}


def _ignores_seeds(cell: Cell) -> bool:
    return len(cell.scores) > 1 and len({score for _, score in cell.scores}) == 1


def judge(a: Cell, b: Cell, direction: str) -> dict[str, Any]:
    """Return the verdict on the second side, with its figures. Runs that failed might have been the worst."""
    found, is_complete = difference(b.scores, a.scores), not (a.lacking or b.lacking)
    sign = found.sign * (1 if direction == "maximize" else -1) if found and is_complete else 0
    return {
        "verdict": {1: "better", -1: "worse", 0: "unclear"}[sign],
        "a": _figures(a.estimate) | {"lacking": dict(a.lacking)},
        "b": _figures(b.estimate) | {"lacking": dict(b.lacking)},
        "difference": _figures(found),
        "paired": bool(paired(b.scores, a.scores)),
        "seeds_needed": seeds_to_tell(found) if found and is_complete and not sign else None,
    }


def _figures(found: Estimate | None) -> dict[str, Any]:
    low, high = (found and found.interval) or (None, None)
    return dict(
        to_json({"mean": found.mean if found else None, "low": low, "high": high, "n": found.n if found else 0})
    )


def verdict_text(found: Mapping[str, Any]) -> str:
    if "verdict" not in found:
        return printable(f"no verdict: {found['no_verdict']}") if "no_verdict" in found else ""
    about, a, b = found["comparison"], found["a"], found["b"]
    what = Metric(about["metric"], about["score"], about["direction"], about["metric"]).describe()
    claim = f"{b} cannot be told from {a}" if found["verdict"] == "unclear" else f"{b} is {found['verdict']} than {a}"
    if found["verdict"] == "unclear" and "tasks" in about:
        claim = f"{b} is neither better than {a} on every task, nor worse on every task"
    lines = [f"verdict: {found['verdict']}. {claim}, by {what}."]
    for task, own in about.get("tasks", {"": about | {"verdict": found["verdict"]}}).items():
        lines += [f"on {task}: {own['verdict']}"] if task else []
        lines += [f"  {line}" for line in _details(own, a, b)]
    return "\n".join(map(printable, lines))


def _details(own: Mapping[str, Any], a: str, b: str) -> list[str]:
    sides, gap = ((a, own["a"]), (b, own["b"])), own["difference"]
    lines = ["; ".join(f"{name}: {_mean_text(side)}" for name, side in sides)]
    if gap["low"] is not None:
        how = f"seed by seed, over {gap['n']} seeds" if own["paired"] else "of the means, for lack of shared seeds"
        digits = significant_digits(gap["low"], gap["high"])
        mean, low, high = (f"{gap[name]:+.{digits}g}" for name in ("mean", "low", "high"))
        lines.append(f"difference, {how}: {mean}, with a 95% interval of {low} to {high}")
    if lacking := [f"{name} has {lacking_text(Counter(side['lacking']))}" for name, side in sides if side["lacking"]]:
        lines.append(
            f"{' and '.join(lacking)}, which could change the answer; `hostler resume --retry-failed` runs them"
        )
    elif own["seeds_needed"]:
        lines.append(
            f"If that difference is real, about {own['seeds_needed']} seeds would tell. "
            "A sweep --from each of the two, with that many --seeds, runs only the missing ones."
        )
    elif own["verdict"] == "unclear" and gap["low"] is not None:
        is_same = gap["low"] == gap["high"]
        lines.append(
            "They tie on every seed." if is_same else f"It would take over {MOST_SEEDS:,} seeds to tell one so small."
        )
    return lines


def _mean_text(side: Mapping[str, Any]) -> str:
    margin = "" if side["low"] is None else f" ± {side['high'] - side['mean']:.2g}"
    return "no score" if side["mean"] is None else f"{side['mean']:.5g}{margin} ({side['n']} seeds)"
