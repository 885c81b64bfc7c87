"""The options by which `ls`, `report`, `table` and `plot` choose runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hostler._core.cli.command import refreshed, root_of
from hostler._core.errors import naming
from hostler._core.job.invocation import RootOptions
from hostler._core.options.fields import names, option, pick, text, whole_number

if TYPE_CHECKING:
    from hostler._core.views.comparison.layout import Request
    from hostler._core.views.comparison.members import Member
    from hostler._core.views.table.query import Table
    from hostler._core.views.table.rows import Row


@dataclass(frozen=True)
class _Filter(RootOptions):
    where: tuple[str, ...] = option((), lambda value: [text(value)], "EXPR", "only runs where, say, 'lr < 0.01'")


@dataclass(frozen=True)
class Comparing(_Filter):
    metric: tuple[str, ...] = option((), names, "M,N", "the metrics; else a sweep's objective, or the main one")
    group_by: tuple[str, ...] = option((), names, "A,B", "average runs that agree in these; else in all but the seed")
    across: str | None = option(None, text, "KEY", "that parameter is a task: keep its values apart")


@dataclass(frozen=True)
class Selection(_Filter):
    sort: tuple[str, ...] = option((), names, "[-]KEY", "sort by a parameter or a metric; a minus sign descends")
    limit: int | None = option(None, whole_number(1), "N", "only the first N; without --sort, the newest N")
    group_by: tuple[str, ...] = option((), names, "A,B", "the mean and spread of the runs that agree in these")


def selected_rows(given: dict[str, Any], arguments: Sequence[str]) -> list[Row]:
    """Return the rows that `ls` would list, without putting them in groups."""
    from hostler._core.views.table.query import ordered, sort_keys
    from hostler._core.views.table.rows import Row

    table = filtered_table(given, arguments)
    with naming("--group-by"):
        for key in given.get("group_by", ()):
            table.keys.full(key)
    with naming("--sort"):
        order = sort_keys(given.get("sort", ()), table.keys.full)
    return ordered(table.rows, order, Row.value, given.get("limit"))


def filtered_table(given: dict[str, Any], arguments: Sequence[str]) -> Table:
    from hostler._core.views.table.query import filtered, find_rows, with_tagged_trials

    root, where = root_of(given), given.get("where", ())
    rows = with_tagged_trials(root, find_rows(root, arguments, refreshed), where)
    with naming("--where"):
        return filtered(rows, where)


def compared(given: dict[str, Any], arguments: Sequence[str]) -> tuple[list[Member], Request]:
    """Return the runs that `table` or `plot` was given, and how it was told to compare them."""
    from hostler._core.views.comparison.layout import Request
    from hostler._core.views.comparison.members import find_members

    return find_members(root_of(given), arguments, refreshed), pick(Request, given)
