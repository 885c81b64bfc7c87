"""The widgets that the live views of runs and sweeps share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.console import RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from hostler._core.job.text import printable
from hostler._core.options.durations import format_duration
from hostler._core.views.curves import Curve
from hostler._core.views.history import History
from hostler._core.views.live.pace import Pace

_STYLES = {"running": "cyan", "succeeded": "green", "failed": "red", "lost": "magenta", "pruned": "yellow"}
_BLOCKS, _ASCII_BLOCKS = "▁▂▃▄▅▆▇█", "_.-=+*#"
_USAGE_HEADINGS = {"cpu": "CPU", "memory": "memory", "gpu": "GPU", "gpu_memory": "GPU mem"}


def status_text(status: str) -> Text:
    return Text(status, _STYLES.get(status, "dim"))


def heading(history: History, pace: Pace, width: int) -> list[RenderableType]:
    status: str = history.state.status
    if status == "running" and history.is_stopping:
        status = "stopping"
    took, target = format_duration(round(history.seconds)), printable(str(history.job.target)) if history.job else ""
    title = Text.assemble((history.folder.name, "bold"), "  ", status_text(status), f"  {took}  ", (target, "dim"))
    bar = Table.grid(padding=(0, 2))
    phrases = line(", ".join(pace.phrases()))
    if pace.total:
        bar.add_row(ProgressBar(pace.total, pace.done or 0, width=width // 4, complete_style="cyan"), phrases)
    return [line(title), bar if pace.total else phrases]


def line(text: str | Text, style: str = "") -> Text:
    made = Text(text, style) if isinstance(text, str) else text
    made.no_wrap, made.overflow = True, "ellipsis"
    return made


def sparkline(curve: Curve, width: int, is_ascii: bool) -> Text:
    blocks = _ASCII_BLOCKS if is_ascii else _BLOCKS
    return Text("".join(blocks[round(share * (len(blocks) - 1))] for share in curve.profile(width)), "cyan")


def usage_cells(samples: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """Return, by heading, what some workers use together."""
    known = [sample for sample in samples if sample]
    cells = {}
    for name, title in _USAGE_HEADINGS.items():
        values = [sample[name] for sample in known if sample.get(name) is not None]
        if not values:
            cells[title] = ""
        elif name.endswith("memory"):
            cells[title] = f"{sum(values) / 2**30:.1f}G" if sum(values) >= 2**30 else f"{sum(values) / 2**20:.0f}M"
        else:
            cells[title] = f"{sum(values) / len(values) if name == 'gpu' else 100 * sum(values):.0f}%"
    return cells


def table(rows: Sequence[Mapping[str, str | Text]], most: int) -> list[RenderableType]:
    """Return a table of at most `most` rows, without empty columns. The last column is cut to the remaining width."""
    if not rows:
        return []
    shown = rows if len(rows) <= most else rows[: max(most - 1, 1)]
    *names, last = rows[0]
    names = [name for name in names if any(row[name] for row in shown)]
    columns = [Column(name, no_wrap=True, max_width=32) for name in names]
    columns.append(Column(last if any(row[last] for row in shown) else "", no_wrap=True, ratio=1))
    made = Table(*columns, box=None, pad_edge=False, expand=True, header_style="dim")
    for row in shown:
        made.add_row(*(line(row[name]) for name in [*names, last]))
    return ["", made, *([line(f"and {len(rows) - len(shown)} more", "dim")] if len(shown) < len(rows) else [])]
