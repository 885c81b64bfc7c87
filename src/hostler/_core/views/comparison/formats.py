"""A comparison as a table, in plain text, Markdown, LaTeX or CSV."""

from __future__ import annotations

import math
import re
import statistics
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from hostler._core.job.text import csv_text, pairs, printable, table
from hostler._core.sweep.estimates import Estimate, paired
from hostler._core.views.comparison.cells import Block, Cell, lacking_text
from hostler._core.views.comparison.layout import Layout, value_texts
from hostler._core.views.table.rows import OUTDATED

_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    # After `\\`, a bracket or a star would be read as its argument.
    **{sign: f"{{{sign}}}" for sign in "[]*`"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
}
_CSV_FIGURES = ("mean", "low", "high", "n")
_LACKING = ("failed", "pruned", "unfinished", "missing")


def _markdown_text(text: str) -> str:
    # Within a word, an underscore is no emphasis.
    return re.sub(r"[\\`*\[\]<>|$&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))


def _latex_text(text: str) -> str:
    def escaped(sign: str) -> str:
        if greek := re.fullmatch(r"GREEK SMALL LETTER (?!OMICRON)(\w+)", unicodedata.name(sign, "")):
            return f"$\\{greek[1].lower().replace('lamda', 'lambda')}$"  # pdfLaTeX has no such letters in text.
        return _LATEX.get(sign, sign)

    return re.sub(r"-(?=-)", "-{}", "".join(map(escaped, printable(text))))


def _latex_number(text: str) -> str:
    powers = re.sub(r"e([-+])0*(\d+)", lambda match: rf"\cdot 10^{{{match[1].strip('+')}{match[2]}}}", text)
    return "$" + powers.replace("±", r"\pm").replace("inf", r"\infty").replace("nan", r"\mathrm{NaN}") + "$"


@dataclass(frozen=True)
class _Style:
    """How a format writes a user's text, a number with its margin, and the best of those."""

    text: Callable[[str], str]
    number: Callable[[str], str]
    best: Callable[[str], str]
    mark: str  # What the notes call the best's mark.
    delta: str


_STYLES = {
    "text": _Style(str, str, "{} *".format, "*", "Δ"),
    "markdown": _Style(_markdown_text, str, "**{}**".format, "Bold", "Δ"),
    "latex": _Style(_latex_text, _latex_number, r"{{\boldmath{}}}".format, "Bold", r"$\Delta$"),
}


def table_text(layout: Layout, blocks: Sequence[Block], form: str) -> str:
    """Return the table with its notes, which in LaTeX are comments. CSV has none."""
    if form == "csv":
        return _as_csv(layout, blocks)
    style = _STYLES[form]
    columns = [[style.text(cell) for cell in column] for column in _label_columns(layout)]
    labels = len(columns)
    for block in blocks:
        columns += _block_columns(layout, block, style, names_metric=len(blocks) > 1)
    rows, notes = list(zip(*columns, strict=True)), list(map(printable, _notes(layout, blocks, style)))
    if form == "text":
        return "\n".join([table(rows), "", *notes, ""])
    from tabulate import tabulate

    sides = ["left"] * labels + ["right"] * (len(columns) - labels)
    kind = "pipe" if form == "markdown" else "latex_raw"
    text = tabulate(rows[1:], rows[0], kind, disable_numparse=True, colalign=sides)
    if form == "markdown":
        return "\n".join([text, "", *map(_markdown_text, notes), ""])
    for rule in (r"\toprule", r"\midrule", r"\bottomrule"):  # tabulate's own booktabs would escape the formulas.
        text = text.replace(r"\hline", rule, 1)
    return "\n".join([r"% Needs \usepackage{booktabs}.", *(f"% {note}" for note in notes), text, ""])


def _label_columns(layout: Layout) -> list[list[str]]:
    if layout.baseline or not layout.group_by:
        return [["setting", *(setting.label for setting in layout.settings)]]
    columns = []
    for key in layout.group_by:
        values = [setting.values[key] for setting in layout.settings]
        cells = ["" if value is None else text for value, text in zip(values, value_texts(values), strict=True)]
        columns.append(["outdated" if key.endswith(OUTDATED) else layout.keys.short(key), *cells])
    return columns


def _block_columns(layout: Layout, block: Block, style: _Style, names_metric: bool) -> list[list[str]]:
    columns, title = [], block.metric.title
    for task, cells in zip(layout.tasks, block.columns, strict=True):
        written = _number_writer([found for cell in cells if (found := cell.estimate)])
        heading = f"{title}, {task}" if task and names_metric else task or title
        columns.append([style.text(heading), *(_cell_text(cell, written, style) for cell in cells)])
        if layout.baseline:
            differences = (cell.from_baseline for cell in cells)
            columns.append([style.delta, *(style.number(written(each, "+")) if each else "" for each in differences)])
    if ranks := block.mean_ranks:
        texts = [f"{ranks[place]:.2f}" if place in ranks else "" for place in range(len(layout.settings))]
        columns.append([style.text(f"{title}, mean rank" if names_metric else "mean rank"), *texts])
    return columns


def _cell_text(cell: Cell, written: Callable[[Estimate, str], str], style: _Style) -> str:
    if (found := cell.estimate) is None:
        return lacking_text(cell.lacking)
    number = style.number(written(found, ""))
    counts = ", ".join(filter(None, [str(found.n), lacking_text(cell.lacking)]))
    return f"{style.best(number) if cell.is_best else number} ({counts})"


def _number_writer(column: Sequence[Estimate]) -> Callable[[Estimate, str], str]:
    """Return a function that writes a mean with its margin, to the digits that the column's margins leave meaning."""
    sizes = [abs(each.mean) for each in column if 0 < abs(each.mean) < math.inf]
    margins = [each.margin for each in column if each.margin]
    typical = statistics.median_low(sizes) if sizes else 1.0

    def written(found: Estimate, sign: str) -> str:
        size = abs(found.mean) if 0 < abs(found.mean) < math.inf else typical
        scale = max(size, typical) if sign else typical if typical / 30 < size < typical * 30 else size
        usual = statistics.median_low(margins) if margins and scale == typical else found.margin
        if sign and margins and size < typical * 30:  # A difference has the digits of the means beside it.
            scale, usual = typical, statistics.median_low(margins)
        decimals = max(_decimals(scale, 2), _decimals(usual, 2)) if usual else _decimals(scale, 4)
        decimals = min(decimals, _decimals(scale, 7))
        if found.margin:  # An interval must not look as if it had no width.
            decimals = max(decimals, min(_decimals(found.margin, 1), _decimals(scale, 12)))
        if 1e-4 <= scale < 1e7:
            numbers = [f"{found.mean:{sign}.{max(decimals, 0)}f}", f"{found.margin or 0:.{max(decimals, 0)}f}"]
        else:
            digits = max(decimals - _decimals(size, 1), 1)
            numbers = [f"{found.mean:{sign}.{digits}e}", f"{found.margin or 0:.1e}"]
        return numbers[0] if found.margin is None else " ± ".join(numbers)

    return written


def _decimals(number: float, digits: int) -> int:
    """Return how many decimal places give a positive number so many significant digits."""
    return digits - 1 - math.floor(math.log10(number))


def _notes(layout: Layout, blocks: Sequence[Block], style: _Style) -> list[str]:
    cells = [cell for block in blocks for column in block.columns for cell in column]
    has_intervals = any(found.margin for cell in cells if (found := cell.estimate))
    what = "the mean ± half its 95% interval" if has_intervals else "the mean"
    notes = [f"Each cell is {what}, and in brackets the number of runs."]
    notes += [f"A run's score is {'; '.join(block.metric.describe() for block in blocks)}."]
    if any(found.n > 1 and found.std == 0 for cell in cells if (found := cell.estimate)):
        notes.append("Runs that all gave the same score have no interval.")
    if any(cell.is_best for cell in cells):
        notes.append(f"{style.mark} marks the best, where it can be told from each of the others.")
    elif has_intervals and len(layout.settings) > 1 and any(block.metric.direction for block in blocks):
        notes.append("No row is marked as the best, since none with all its runs can be told from each of the others.")
    if layout.baseline:
        values = {layout.keys.short(key): value for key, value in layout.baseline.values.items() if value is not None}
        notes.append(f"Δ is the difference from the baseline, seed by seed. The baseline has {pairs(values)}.")
        if _has_unpaired_difference(layout, blocks):
            notes.append("Where a row shares fewer than two seeds with the baseline, Δ is the difference of the means.")
    return [*notes, *layout.notes]


def _has_unpaired_difference(layout: Layout, blocks: Sequence[Block]) -> bool:
    base = next(place for place, setting in enumerate(layout.settings) if setting is layout.baseline)
    sides = (
        (cell.scores, column[base].scores)
        for block in blocks
        for column in block.columns
        for cell in column
        if cell.from_baseline
    )
    return any(len(ours) + len(theirs) > 2 and not paired(ours, theirs) for ours, theirs in sides)


def _as_csv(layout: Layout, blocks: Sequence[Block]) -> str:
    settings = layout.settings
    columns: list[list[Any]] = [
        [layout.keys.short(key), *(each.values[key] for each in settings)] for key in layout.group_by
    ]
    columns = columns or [["setting", *(each.label for each in settings)]]
    for block in blocks:
        for task, cells in zip(layout.tasks, block.columns, strict=True):
            names = [*_CSV_FIGURES, *_LACKING, "best"]
            rows = [
                [*_figures(cell.estimate), *(cell.lacking[kind] for kind in _LACKING), cell.is_best] for cell in cells
            ]
            if layout.baseline:
                names += [f"difference.{name}" for name in _CSV_FIGURES]
                rows = [[*row, *_figures(cell.from_baseline)] for row, cell in zip(rows, cells, strict=True)]
            prefix = ".".join(filter(None, [block.metric.title, task]))
            columns += [[f"{prefix}.{name}", *own] for name, own in zip(names, zip(*rows, strict=True), strict=True)]
        if block.mean_ranks:
            columns.append([f"{block.metric.title}.mean_rank", *map(block.mean_ranks.get, range(len(settings)))])
    return csv_text(zip(*columns, strict=True))


def _figures(found: Estimate | None) -> list[float | None]:
    return [found.mean, *(found.interval or (None, None)), found.n] if found else [None, None, None, 0]
