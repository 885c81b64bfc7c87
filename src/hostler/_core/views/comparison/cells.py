"""The figures of a comparison: for each setting, task and metric, a mean with its interval, and what it lacks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hostler._core.store.metric_log import MetricLog, as_number
from hostler._core.sweep.estimates import Estimate, Scores, difference, estimate, is_ahead, mean_ranks
from hostler._core.sweep.scores import score_of
from hostler._core.views.comparison.layout import Layout, Metric
from hostler._core.views.comparison.members import MISSING, Member
from hostler._core.views.table.expressions import is_number

_KINDS = {"failed": "failed", "lost": "failed", "pruned": "pruned", MISSING: MISSING, "pending": MISSING}


@dataclass
class Cell:
    """The scores of one setting on one task."""

    scores: Scores
    lacking: Counter[str]  # The runs without a part in the mean: failed, pruned, unfinished or missing.
    from_baseline: Estimate | None = None
    is_best: bool = False

    @property
    def estimate(self) -> Estimate | None:
        return estimate([score for _, score in self.scores])

    @property
    def mean(self) -> float | None:
        return found.mean if (found := self.estimate) else None


@dataclass
class Block:
    """One metric's part of the table."""

    metric: Metric
    columns: list[list[Cell]]  # For each task, a cell for each setting.
    mean_ranks: dict[int, float] = field(default_factory=dict)  # By the setting's place.


def blocks_of(layout: Layout) -> list[Block]:
    scores = {id(member): scores_of(member, layout.metrics) for member in layout.members if layout.counts(member)}
    blocks = []
    for index, metric in enumerate(layout.metrics):
        own = {key: score for key, each in scores.items() if (score := each[index]) is not None}
        columns = [
            [_cell(each.by_task[task], own, layout) for each in layout.settings] for task in range(len(layout.tasks))
        ]
        current = [place for place, setting in enumerate(layout.settings) if not setting.is_outdated]
        for column in columns:
            _compare([column[place] for place in current], layout, metric)
        blocks.append(Block(metric, columns))
        if metric.direction and len(columns) > 1 and len(current) > 1:
            ranked = [column for task, column in enumerate(columns) if _is_wanted(layout, task)] or columns
            means = {place: [each[place].mean for each in ranked] for place in current}
            blocks[-1].mean_ranks = mean_ranks(means, metric.direction)
    return blocks


def _is_wanted(layout: Layout, task: int) -> bool:
    """Tell whether a task counts for the ranks. One that a sweep has only from an earlier sweep does not."""
    return any(member.is_of_own_task for setting in layout.settings for member in setting.by_task[task])


def scores_of(member: Member, metrics: Sequence[Metric]) -> list[float | None]:
    log: MetricLog | None = None
    found: list[float | None] = []
    for metric in metrics:
        name, row = metric.name, member.row
        is_as_swept = member.source is not None and metric.score == member.source.score
        is_own = metric.is_of_run and name not in row.metrics
        if name in member.objectives and (is_as_swept or is_own):
            found.append(member.objectives[name])
        elif metric.score == "last" or is_own:
            found.append(_number(row.metrics.get(name, row.value(name) if is_own else None)))
        else:
            log = log or member.read_log()
            score = score_of(log.values(name), metric.score, metric.direction)
            # What a run has only returned has one value, which is its best and its mean too.
            is_returned = score is None and row.created and name not in member.objectives
            found.append(_number(row.metrics.get(name)) if is_returned else score)
    return found


def _number(value: Any) -> float | None:
    return value if isinstance(value, float) else as_number(value) if is_number(value) else None


def lacking_among(members: Sequence[Member], counted: Sequence[Member], layout: Layout) -> Counter[str]:
    """Return how many of the runs have no part in the mean, by the reason. With no run at all, one is missing."""
    ids = set(map(id, counted))
    others = [member for member in members if id(member) not in ids]
    kinds = (MISSING if layout.counts(each) else _KINDS.get(each.row.status, "unfinished") for each in others)
    return Counter(kinds if members else [MISSING])


def lacking_text(lacking: Counter[str]) -> str:
    return ", ".join(f"{count} {kind}" for kind, count in sorted(lacking.items()))


def _cell(members: Sequence[Member], scores: dict[int, float], layout: Layout) -> Cell:
    counted = [member for member in members if id(member) in scores]
    return Cell([(each.seed, scores[id(each)]) for each in counted], lacking_among(members, counted, layout))


def _compare(cells: Sequence[Cell], layout: Layout, metric: Metric) -> None:
    """Set the differences from the baseline, and mark the best if it is ahead of each other, and lacks no run."""
    if layout.baseline:
        base = cells[next(place for place, each in enumerate(layout.settings) if each is layout.baseline)]
        for cell in cells:
            cell.from_baseline = None if cell is base else difference(cell.scores, base.scores)
    scored = [(found.mean, cell) for cell in cells if (found := cell.estimate) and found.mean == found.mean]
    if metric.direction and len(scored) > 1:
        _, best = (max if metric.direction == "maximize" else min)(scored, key=lambda pair: pair[0])
        others = (cell for _, cell in scored if cell is not best)
        best.is_best = not best.lacking and all(is_ahead(best.scores, cell.scores, metric.direction) for cell in others)
