"""What `hostler plot` draws, as plain numbers: a panel for each metric and task, with a series for each setting."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from hostler._core.errors import UsageError, naming
from hostler._core.job.text import some_of
from hostler._core.sweep.estimates import Estimate, mean_ranks
from hostler._core.sweep.scores import describe_score, is_mean
from hostler._core.views.comparison.bands import Band, Line, band_of, line_of
from hostler._core.views.comparison.cells import Cell, blocks_of, lacking_among, lacking_text
from hostler._core.views.comparison.layout import Layout, Metric, Request, Setting, lay_out, value_texts
from hostler._core.views.comparison.members import Member
from hostler._core.views.table.expressions import is_number
from hostler._core.views.table.groups import identity
from hostler._core.views.table.printing import main_metrics
from hostler._core.views.table.rows import Keys

MOST_SETTINGS, MOST_PANELS = 12, 60

_LEAST_TAIL = 0.05  # Of the x axis. Runs that go on for less beyond their group's end are not drawn there.


@dataclass
class Series:
    """One setting in one panel."""

    band: Band | None
    runs: int
    lacking: Counter[str]
    tails: list[Line] = field(default_factory=list)  # Single runs, beyond the end of the band.
    sizes: list[int] = field(default_factory=list)  # How many runs each mean has, if they are scores.


@dataclass
class Panel:
    title: str
    y_label: str
    series: list[Series]


@dataclass
class Drawing:
    """A figure's content. `panels` has a list for each metric, and every panel has the settings of `labels`."""

    labels: list[str]
    panels: list[list[Panel]]
    x_label: str
    notes: list[str]
    has_curves: bool = True  # Else each series is a few scores, with their intervals.
    x_names: list[str] | None = None  # Of the places 0, 1, 2 and so on, if the axis is no scale.


def drawing_of(
    members: Sequence[Member], request: Request, along: str | None, smoothing: str | float | None
) -> Drawing:
    keys = Keys([member.row for member in members])
    with naming("--x"):
        key = along if along in (None, "step", "time") else keys.full(str(along))
        if key and f"metrics.{along}" in keys.metrics and along not in ("step", "time"):
            key = f"metrics.{along}"
        if key not in (None, "step", "time") and not str(key).startswith(("params.", "metrics.")):
            raise UsageError(f"{along} cannot be an axis: give step, time, a metric or a parameter")
    is_parameter = key is not None and key.startswith("params.")
    layout = lay_out(members, request, key if is_parameter else None)
    if len(layout.tasks) * len(layout.metrics) > MOST_PANELS:
        raise UsageError(f"that makes over {MOST_PANELS} panels: choose tasks with --where, or fewer metrics")
    if not any(map(layout.counts, layout.members)):
        raise UsageError("none of these runs has succeeded; --where 'status = *' draws them as they are")
    layout = _with_few_settings(layout)
    if key and is_parameter:
        return _scores_along(layout, key)
    if drawing := _curves(layout, (key or "step").removeprefix("metrics."), smoothing, bool(request.metric)):
        return drawing
    if along:
        raise UsageError(f"--x {along}: these runs have logged no such curve; leave it out to draw their scores")
    return _scores_alone(layout)


def _with_few_settings(layout: Layout) -> Layout:
    """Keep as many settings as can be told apart in print: the baseline, and the best by the first metric."""
    if len(layout.settings) <= MOST_SETTINGS:
        return layout
    block = blocks_of(replace(layout, metrics=layout.metrics[:1]))[0]
    places = range(len(layout.settings))
    means = {place: [each[place].mean for each in block.columns] for place in places}
    ranks = mean_ranks(means, block.metric.direction) if block.metric.direction else {}
    best = sorted(places, key=lambda place: (layout.settings[place] is not layout.baseline, ranks.get(place, math.inf)))
    kept, left = sorted(best[:MOST_SETTINGS]), best[MOST_SETTINGS:]
    lacking = sum((each[place].lacking for each in block.columns for place in left), Counter[str]())
    note = f"The {'best' if ranks else 'first'} {MOST_SETTINGS} of {len(places)} settings."
    note += f" The others' runs: {lacking_text(lacking)}." if lacking else ""
    settings = [layout.settings[place] for place in kept]
    members = [member for setting in settings for member in setting.members]
    return replace(layout, settings=settings, members=members, notes=[*layout.notes, note])


def _curves(layout: Layout, along: str, smoothing: str | float | None, is_named: bool) -> Drawing | None:
    """Return the curves, or None if there is no more than one value of a run to draw."""
    metrics = layout.metrics if is_named else [_logged_form(metric, layout) for metric in layout.metrics]
    smoothings = [(each.score if is_mean(each.score) else 0.0) if smoothing is None else smoothing for each in metrics]
    lines: dict[tuple[int, int], Line] = {}
    axes = set()
    for member in filter(layout.counts, layout.members):
        log = member.read_log()
        for index, metric in enumerate(metrics):
            if line := line_of(log, metric.name, along, smoothings[index], member.row.name):
                lines[id(member), index] = line
                axes.add((series := log.last_series(metric.name)) and series.axis)
    if all(len(x) < 2 for x, _ in lines.values()):
        return None
    drawn = {index for _, index in lines}
    if is_named and (bare := [metric.name for index, metric in enumerate(metrics) if index not in drawn]):
        raise UsageError(f"--metric: these runs have no curve of {some_of(bare)}; draw that in a figure of its own")
    panels = [
        [
            Panel(name, metric.title, [_series(each.by_task[task], index, lines, layout) for each in layout.settings])
            for task, name in enumerate(layout.tasks)
        ]
        for index, metric in enumerate(metrics)
    ]
    every = [series for row in panels for panel in row for series in panel.series]
    notes = ["Means, with 95% intervals."] if any(series.runs > 1 for series in every) else []
    notes += list(dict.fromkeys(_smoothing_note(each) for each in smoothings if each))
    notes += ["Thin lines are single runs, where others of their group have none."] * any(each.tails for each in every)
    notes += ["A gap is a value that is not finite."] if any(np.isnan(y).any() for _, y in lines.values()) else []
    x_label = {"step": " or ".join(sorted(each or "step" for each in axes)), "time": "time (s)"}.get(along, along)
    return Drawing([each.label for each in layout.settings], panels, x_label, [*notes, *layout.notes])


def _logged_form(metric: Metric, layout: Layout) -> Metric:
    """Return the logged metric that a result is the last value of, or else the main one."""
    rows = [member.row for member in layout.members if layout.counts(member)]
    if metric.name != "result" or not (names := [key.removeprefix("metrics.") for key in main_metrics(rows)]):
        return metric
    name = next((name for name in names if all(row.metrics.get(name) == row.result for row in rows)), names[0])
    return replace(metric, name=name, title=name)


def _smoothing_note(smoothing: str | float) -> str:
    if isinstance(smoothing, str):
        return f"Smoothed by {describe_score(smoothing, 'each run')}."
    return f"Smoothed with a weight of {smoothing:g}."


def _series(members: Sequence[Member], metric: int, lines: dict[tuple[int, int], Line], layout: Layout) -> Series:
    counted = [member for member in members if (id(member), metric) in lines]
    own, lacking = [lines[id(member), metric] for member in counted], lacking_among(members, counted, layout)
    if not own:
        return Series(None, 0, lacking)
    band = band_of(own)
    if not len(band.x):
        return Series(None, len(own), lacking, own)
    least = band.x[-1] + _LEAST_TAIL * (max(x[-1] for x, _ in own) - band.x[0])
    return Series(band, len(own), lacking, [(x[x >= band.x[-1]], y[x >= band.x[-1]]) for x, y in own if x[-1] > least])


def _scores_along(layout: Layout, key: str) -> Drawing:
    """Return each setting's score at each value of a parameter."""
    values = list({identity(own): own for each in layout.members if (own := each.row.value(key)) is not None}.values())
    is_scale = all(map(is_number, values))
    values = sorted(values) if is_scale else values
    parts = [
        Setting(
            each.values,
            [[one for one in own if identity(one.row.value(key)) == identity(value)] for own in each.by_task],
        )
        for each in layout.settings
        for value in values
    ]
    x, count = values if is_scale else list(range(len(values))), len(values)
    panels: list[list[Panel]] = []
    for block in blocks_of(replace(layout, settings=parts, baseline=None)):
        panels.append([])
        for task, (name, cells) in enumerate(zip(layout.tasks, block.columns, strict=True)):
            # A sampler need not have tried each value with each setting.
            tried = [
                (x[place % count], cell) if parts[place].by_task[task] else None for place, cell in enumerate(cells)
            ]
            series = [
                _scores(list(filter(None, tried[start : start + count]))) for start in range(0, len(tried), count)
            ]
            panels[-1].append(Panel(name, block.metric.title, series))
    labels, names = [each.label for each in layout.settings], None if is_scale else value_texts(values)
    return Drawing(labels, panels, layout.keys.short(key), _score_notes(layout), False, names)


def _scores_alone(layout: Layout) -> Drawing:
    panels = [
        [
            Panel(name, block.metric.title, [_scores([pair]) for pair in enumerate(cells)])
            for name, cells in zip(layout.tasks, block.columns, strict=True)
        ]
        for block in blocks_of(layout)
    ]
    if not any(series.runs for row in panels for panel in row for series in panel.series):
        raise UsageError(
            f"no run here has a number for {some_of([each.name for each in layout.metrics])}: see --metric"
        )
    labels = [each.label for each in layout.settings]
    return Drawing(labels, panels, "", _score_notes(layout), False, [""] * len(labels))


def _scores(cells: Sequence[tuple[float, Cell]]) -> Series:
    found: list[tuple[float, Estimate]] = [(x, each) for x, cell in cells if (each := cell.estimate)]
    lacking = sum((cell.lacking for _, cell in cells), Counter[str]())
    columns = np.array([(x, each.mean, *(each.interval or (math.nan, math.nan))) for x, each in found], float).T
    sizes = [each.n for _, each in found]
    return Series(Band(*columns) if found else None, sum(sizes), lacking, sizes=sizes)


def _score_notes(layout: Layout) -> list[str]:
    scores = "; ".join(metric.describe() for metric in layout.metrics)
    return [f"A run's score is {scores}. Several seeds give a mean, with its 95% interval.", *layout.notes]
