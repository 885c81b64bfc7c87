"""The HTML that a notebook shows for a `Run` or a `Sweep`. It is small and has no scripts, so any viewer shows it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape

from hostler._core.job.text import brief, pairs
from hostler._core.job.values import flatten
from hostler._core.options.durations import format_duration
from hostler._core.protocol.endings import error_line
from hostler._core.store.folder import Folder
from hostler._core.views.curves import Curve
from hostler._core.views.history import History, SweepHistory
from hostler._core.views.sweeps import counts_text, value_text, verdict

_MOST_ROWS = 12
_WIDTH, _HEIGHT = 220, 28
# These read on a light page and on a dark one. Text takes the notebook's own colour.
_COLOURS = {"succeeded": "#1f9d68", "failed": "#e5484d", "running": "#4c78f0", "pruned": "#c98411"}


def run_html(folder: Folder) -> str:
    history = History(folder)
    state = history.state
    facts = [pairs(dict(flatten(state.params)))]
    if state.results and state.results[0] is not None:
        facts.append(f"result: {brief(state.results[0])}")
    rows = [
        [_text(name), _text(brief(value)), _sparkline(history.curves.get(name))]
        for name, value in state.metrics.items()
    ]
    return _card(history, facts, _table(["metric", "last", ""], rows))


def sweep_html(folder: Folder) -> str:
    history = SweepHistory(folder)
    sweep = history.sweep
    is_single = len(sweep.directions) == 1
    leaders = sweep.leaders(_MOST_ROWS)
    numbers = sweep.ranked()[:_MOST_ROWS] if is_single and not (sweep.seeds.count or sweep.tasks) else list(leaders)
    names = list(dict.fromkeys(name for number in numbers for name in history.swept(number)))
    names = [name for name in names if name not in sweep.tasks.names]
    rows = []
    for number in numbers:
        trial, own, curve = leaders.get(number) or sweep.trial(number), history.swept(number), Curve()
        for step, value in sweep.entries[number].reports.items():
            curve.add(step, 0, value)
        cells = [value_text(trial), *(brief(own[name]) if name in own else "" for name in names)]
        rows.append([f"{number:04}", _status(trial.status), *map(_text, cells), _sparkline(curve)])
    headings = [
        "best" if is_single else "front",
        "status",
        "mean rank" if sweep.tasks else ", ".join(history.objectives),
        *names,
        "",
    ]
    return _card(history, [counts_text(sweep), verdict(sweep)], _table(headings, rows))


def _card(history: History, facts: Sequence[str], table: str) -> str:
    state = history.state
    lines = "".join(f"<div>{_text(fact)}</div>" for fact in [*facts, state.error and error_line(state.error)] if fact)
    # The class keeps MathJax, in its two generations, from reading a pair of dollars as a formula.
    return (
        '<div class="tex2jax_ignore mathjax_ignore" style="border-left:3px solid #4c78f0;padding:2px 14px">'
        f"<div><b>{_text(history.folder.name)}</b> &nbsp;{_status(state.status)} &nbsp;"
        f"{format_duration(history.seconds)}</div>{lines}{table}"
        f'<div style="opacity:.6">The whole report: <code>{_text(history.folder.command("report"))}</code></div></div>'
    )


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def row(tag: str, cells: Iterable[str]) -> str:
        inner = "".join(f'<{tag} style="text-align:left;padding:2px 14px 2px 0">{cell}</{tag}>' for cell in cells)
        return f"<tr>{inner}</tr>"

    body = "".join(row("td", cells) for cells in rows)
    if not body:
        return ""
    return f'<table style="margin:8px 0"><thead>{row("th", map(_text, headings))}</thead>{body}</table>'


def _sparkline(curve: Curve | None) -> str:
    shares = curve.profile(_WIDTH // 2) if curve else []
    if len(shares) < 2:
        return ""
    across = _WIDTH / (len(shares) - 1)
    points = " ".join(f"{n * across:.1f},{1 + (1 - share) * (_HEIGHT - 2):.1f}" for n, share in enumerate(shares))
    line = f'<polyline points="{points}" fill="none" stroke="#4c78f0" stroke-width="1.5"/>'
    return f'<svg width="{_WIDTH}" height="{_HEIGHT}" style="display:block">{line}</svg>'


def _status(status: str) -> str:
    return f'<span style="color:{_COLOURS.get(status, "#858d9c")}">{_text(status)}</span>'


def _text(text: str) -> str:
    return escape(text.encode(errors="replace").decode())
