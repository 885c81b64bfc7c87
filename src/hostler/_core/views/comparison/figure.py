"""Draw a comparison with matplotlib, at the size and in the fonts and colours of a printed paper."""

from __future__ import annotations

import io
import math
import textwrap
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from hostler._core.errors import UsageError
from hostler._core.job.text import printable
from hostler._core.views.comparison.cells import lacking_text
from hostler._core.views.comparison.panels import Drawing, Panel, Series

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which colour-blind readers can tell apart. The dashes tell them apart in grey.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES: tuple[Any, ...] = ("-", (0, (5, 1.5)), (0, (1.2, 1.2)), (0, (5, 1.2, 1.2, 1.2)), (0, (2.5, 1.2)))
_MARKERS = "osD^vPX"
_COLUMN_INCHES, _PAGE_INCHES, _PANEL_INCHES = 3.4, 6.8, 2.1  # The widths of a two-column paper, and a panel's height.
_LETTERS_PER_INCH = 17
_STYLE: Any = {
    "font.family": ["STIXGeneral", "DejaVu Sans"],  # The first goes with Times. Both come with matplotlib.
    "font.size": 9,
    "axes.titlesize": 9,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
    "legend.fontsize": 8,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "0.9",
    "grid.linewidth": 0.5,
    "text.parse_math": False,  # A name with `$` or `_` stays text.
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "svg.fonttype": "none",
    "svg.hashsalt": "hostler",
    "savefig.dpi": 300,
}
_NO_DATE: dict[str, dict[str, Any]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}


def require_matplotlib() -> None:
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise UsageError("a plot needs matplotlib: pip install matplotlib, or Hostler's extra `plot`") from None


def render(drawing: Drawing, form: str, warn: Callable[[str], None]) -> bytes:
    """Return the figure as a `pdf`, `svg` or `png` file. The same runs give the same bytes."""
    from matplotlib import style

    with style.context(["default", _STYLE]), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _figure(drawing).savefig(file := io.BytesIO(), format=form, metadata=_NO_DATE[form])
    if form != "svg" and any("missing from" in str(each.message) for each in caught):
        warn("the figure's fonts lack some letters of these names; an SVG leaves those to the program that shows it")
    return file.getvalue()


def _figure(drawing: Drawing) -> Figure:
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    panels = [panel for row in drawing.panels for panel in row]
    tasks = len(drawing.panels[0])
    in_a_row = tasks if tasks > 1 else len(panels)
    columns = in_a_row if in_a_row <= 3 else 2 if in_a_row == 4 else 3
    rows_each = math.ceil(in_a_row / columns)
    rows, width = rows_each * len(panels) // in_a_row, _COLUMN_INCHES if columns == 1 else _PAGE_INCHES
    letters = int(width * _LETTERS_PER_INCH)
    labels = [_wrapped(_with_count(drawing, place), letters - 8) for place in range(len(drawing.labels))]
    widest = max(len(line) for label in labels for line in label.split("\n"))
    legend_columns = max(min(letters // (widest + 8), len(labels)), 1)
    note = _wrapped(" ".join([*drawing.notes, *_lacking_notes(drawing)]), int(letters * 1.25))
    legend_lines = math.ceil(len(labels) / legend_columns) * max(label.count("\n") + 1 for label in labels)
    note_inches = 0.125 * (note.count("\n") + 1) + 0.04 if note else 0
    height = rows * _PANEL_INCHES + 0.16 * legend_lines + 0.1 + note_inches
    figure = Figure(figsize=(width, height), layout="constrained")
    engine: Any = figure.get_layout_engine()
    engine.set(rect=(0, note_inches / height, 1, 1 - note_inches / height))
    grid = figure.add_gridspec(rows, columns)
    for index, panel in enumerate(panels):
        block, place = divmod(index, in_a_row)
        axes = figure.add_subplot(grid[block * rows_each + place // columns, place % columns])
        _draw_panel(axes, panel, drawing, has_y_label=tasks == 1 or place % columns == 0, letters=letters // columns)
    handles = [Line2D([], [], **_look(place, drawing)) for place in range(len(labels))]
    # The texts are set afterwards, since a legend leaves out those that begin with an underscore.
    legend = figure.legend(
        handles, ["x"] * len(labels), loc="outside upper center", ncols=legend_columns, frameon=False
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
    figure.text(0.5, 0.03 / height, note, ha="center", va="bottom", fontsize=7, color="0.3")
    return figure


def _wrapped(text: str, letters: int) -> str:
    return textwrap.fill(printable(text), max(letters, 12), break_on_hyphens=False)


def _with_count(drawing: Drawing, place: int) -> str:
    own = (panel.series[place] for row in drawing.panels for panel in row)
    counts = sorted({size for series in own for size in series.sizes or [series.runs]})
    return f"{drawing.labels[place]} (n={counts[0]}{f' to {counts[-1]}' if counts[1:] else ''})"


def _lacking_notes(drawing: Drawing) -> list[str]:
    notes = (
        f"{label}{f' on {panel.title}' if panel.title else ''}: {lacking_text(series.lacking)}"
        for row in drawing.panels
        for panel in row
        for label, series in zip(drawing.labels, panel.series, strict=True)
        if series.lacking
    )
    return [f"Not drawn: {text}."] if (text := "; ".join(dict.fromkeys(notes))) else []


def _look(place: int, drawing: Drawing) -> dict[str, Any]:
    look = {"color": _COLOURS[place % len(_COLOURS)], "linestyle": _DASHES[place % len(_DASHES)], "linewidth": 1.2}
    if drawing.has_curves:
        return look
    marker = {"marker": _MARKERS[place % (len(_MARKERS) - 1)], "markersize": 4}
    return look | marker | ({} if drawing.x_names is None else {"linestyle": "none"})


def _draw_panel(axes: Axes, panel: Panel, drawing: Drawing, has_y_label: bool, letters: int) -> None:
    from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

    for place, series in enumerate(panel.series):
        # Scores at the same place would hide each other.
        shift = 0.5 * ((place + 0.5) / len(panel.series) - 0.5) if drawing.x_names and drawing.x_label else 0
        _draw_series(axes, series, _look(place, drawing), drawing.has_curves, shift)
    axes.set_title(_wrapped(panel.title, letters - 8))
    axes.set_xlabel(_wrapped(drawing.x_label, letters - 8))
    axes.set_ylabel(_wrapped(panel.y_label, 32) if has_y_label else "")
    places = np.concatenate([[], *(series.band.x for series in panel.series if series.band)])
    if drawing.x_names is not None:
        names = [_wrapped(name, letters // len(drawing.x_names)) for name in drawing.x_names]
        axes.set_xticks(range(len(names)) if drawing.x_label else [], names if drawing.x_label else [])
        axes.set_xlim(-0.5, len(names) - 0.5)
        axes.grid(visible=False, axis="x")
        return
    if not drawing.has_curves and len(places) and 0 < 30 * places.min() <= places.max():
        axes.set_xscale("log")
        if places.max() < 300 * places.min():  # It may hold only one power of ten.
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], integer=bool((places % 1 == 0).all())))
        axes.margins(x=0 if drawing.has_curves else 0.05)
    axes.xaxis.set_major_formatter(FuncFormatter(_tick))


def _tick(value: float, _place: int) -> str:
    size, suffix = next((each for each in ((1e9, "B"), (1e6, "M"), (1e3, "k")) if abs(value) >= each[0]), (1, ""))
    return f"{value / size:g}{suffix}"


def _draw_series(axes: Axes, series: Series, look: dict[str, Any], is_curve: bool, shift: float) -> None:
    for x, y in series.tails:
        axes.plot(x, y, color=look["color"], linestyle=look["linestyle"], linewidth=0.5, alpha=0.6)
    if (band := series.band) is None:
        return
    if is_curve and len(band.x) > 1:
        axes.fill_between(band.x, band.low, band.high, color=look["color"], alpha=0.15, linewidth=0)
        axes.plot(band.x, band.mean, **look)
    else:
        axes.vlines(band.x + shift, band.low, band.high, color=look["color"], linewidth=0.8)
        look = {"marker": "o", "markersize": 4, **look}
        axes.plot(band.x + shift, band.mean, **look)
