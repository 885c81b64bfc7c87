"""`hostler ls`: list the runs, with their parameters and metrics."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hostler._core.cli.command import Command, root_of, say
from hostler._core.cli.selecting import Selection, filtered_table
from hostler._core.errors import UsageError, naming
from hostler._core.job.text import printable, strict_json
from hostler._core.options.fields import names, option, switch
from hostler._core.views.table import printing
from hostler._core.views.table.groups import COUNT, Group, averaged_tasks, counts_in_means, grouped, kept_apart
from hostler._core.views.table.query import Table, ordered, sort_keys
from hostler._core.views.table.rows import Row

_ABOUT = """\
List the runs, oldest first, with the parameters that differ and the main metrics. NAME may be a glob, and that of
a sweep or a model lists the runs within it. A KEY is a parameter, a metric, or one of name, status, tag, created,
seconds and result. EXPR is comparisons joined by and or or: 'lr < 0.01 and opt = adam'."""
_WIDTH_WITHOUT_TERMINAL, _MOST_NAMED = 120, 6


@dataclass(frozen=True)
class _Options(Selection):
    columns: tuple[str, ...] = option((), names, "A,B", "show these keys, whatever the width")
    json: bool = switch(False, "print JSON")
    csv: bool = switch(False, "print CSV, with every parameter and metric")


def _ls(given: dict[str, Any], arguments: list[str]) -> int:
    if given.get("json") and given.get("csv"):
        raise UsageError("give --json or --csv, not both")
    table = filtered_table(given, arguments)
    with naming("--columns"):
        columns = list(map(table.keys.full, given.get("columns", ())))
    (_print_groups if given.get("group_by") else _print_rows)(given, table, columns)
    if unreadable := [row.name for row in table.rows if row.kind == "unreadable"]:
        say(printable(f"note: {', '.join(unreadable[:_MOST_NAMED])} cannot be read; `hostler show` says why"))
    if not table.rows and not given.get("json"):
        where = root_of(given).joinpath(*arguments[:1])
        say(f"none of the {table.total:,} runs matches" if table.total else f"there are no runs in {where}")
    return 0


def _print_rows(given: dict[str, Any], table: Table, columns: list[str]) -> None:
    with naming("--sort"):
        order = sort_keys(given.get("sort", ()), table.keys.full)
    rows = ordered(table.rows, order, Row.value, given.get("limit"))
    if given.get("json"):
        print(strict_json([row.to_json() for row in rows]))
    elif given.get("csv"):
        print(printing.rows_csv(rows, table.keys, columns), end="")
    elif rows:
        named = [*(key for key, _ in order), *table.filtered_by]
        _print_text(*printing.rows_text(rows, table.keys, columns, named, _width()))


def _print_groups(given: dict[str, Any], table: Table, columns: list[str]) -> None:
    keys, rows = table.keys, table.rows
    with naming("--group-by"):
        by = list(dict.fromkeys([*map(keys.full, given["group_by"]), *kept_apart(rows)]))
    with naming("--sort"):
        order = sort_keys(given.get("sort", ()), lambda key: key if key == COUNT else keys.full(key))
    if "status" not in (*by, *table.filtered_by):
        rows = [row for row in rows if counts_in_means(row)]
        if left_out := len(table.rows) - len(rows):
            why = "being sweeps or not having succeeded"
            if any(row.is_superseded for row in table.rows):
                why += ", or having chosen a finalist"
            say(f"note: {left_out:,} left out, {why}; --where 'status = *' counts all")
    groups = grouped(rows, by)
    for name in averaged_tasks(groups):
        say(printable(f"note: scores of different tasks are averaged; add {name} to --group-by to keep them apart"))
    groups = ordered(groups, [(key, False) for key in by], Group.value, None)
    groups = ordered(groups, order or [(by[0], False)], Group.value, given.get("limit"))
    result = ["result"] if any(group.spread("result") for group in groups) else []
    numbers = [*result, *printing.main_metrics(rows), "seconds"]
    averaged = [key for key in columns or numbers if key not in by]
    if given.get("json"):
        print(strict_json([group.to_json({key: keys.short(key) for key in (*by, *averaged)}) for group in groups]))
    elif given.get("csv"):
        print(printing.groups_csv(groups, keys, by, averaged), end="")
    elif groups:
        _print_text(*printing.groups_text(groups, keys, [*columns, *(key for key, _ in order)], averaged, _width()))


def _print_text(text: str, left_out: Sequence[str]) -> None:
    print(text, flush=True)
    if left_out:
        more = f" and {len(left_out) - _MOST_NAMED} more" if len(left_out) > _MOST_NAMED else ""
        say(printable(f"no room for {', '.join(left_out[:_MOST_NAMED])}{more}; --columns chooses, and --csv has all"))


def _width() -> int:
    return shutil.get_terminal_size((_WIDTH_WITHOUT_TERMINAL, 0)).columns


COMMAND = Command("ls [OPTIONS] [NAME...]", _ABOUT, [_Options], _ls)
