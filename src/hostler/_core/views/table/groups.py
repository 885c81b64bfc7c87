"""Rows in groups, with the mean and the standard deviation of each number."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from hostler._core.job.values import as_text, to_json
from hostler._core.sweep.estimates import Estimate, estimate
from hostler._core.views.table.expressions import is_number
from hostler._core.views.table.rows import DAMAGE, OUTDATED, Row

COUNT = "n"  # The key of a group's size.
FIGURES = ("mean", "std", "n")  # Those of an `Estimate` that `ls` prints.


@dataclass(frozen=True)
class Group:
    """The rows that agree in some keys."""

    shared: Mapping[str, Any]  # By full key.
    rows: list[Row]

    def spread(self, key: str) -> Estimate | None:
        """Return the figures of the rows that have a number here. One NaN makes the mean NaN."""
        return estimate([float(value) for row in self.rows if is_number(value := row.value(key))])

    def value(self, key: str) -> Any:
        """Return what the group is sorted by."""
        if key in self.shared:
            return self.shared[key]
        if key == COUNT:
            return len(self.rows)
        spread = self.spread(key)
        return spread and spread.mean

    def to_json(self, names: Mapping[str, str]) -> dict[str, Any]:
        """`names` gives the name to print for each full key, of the group's own and of those to average."""
        spreads = {name: self.spread(key) for key, name in names.items() if key not in self.shared}
        return {
            "group": to_json({names[key]: value for key, value in self.shared.items()}),
            COUNT: len(self.rows),
            "runs": [row.name for row in self.rows],
            "values": to_json(
                {name: dict(zip(FIGURES, spread, strict=False)) for name, spread in spreads.items() if spread}
            ),
        }


def counts_in_means(row: Row) -> bool:
    """Tell whether a run has a part in its group's mean. The last values of one that ended early would spoil that.

    As in its sweep's ranking, a trial counts if it has a score, even if `--trial-time-limit` ended it.
    """
    if row.kind == "sweep" or row.is_superseded:
        return False
    return row.status == "succeeded" or (row.kind == "trial" and row.status == "stopped" and row.result is not None)


def kept_apart(rows: Sequence[Row]) -> list[str]:
    """Return the key that every grouping of these rows needs, so that no mean has outdated trials and others."""
    return [f"params.{OUTDATED}"] if any(OUTDATED in row.params for row in rows) else []


def averaged_tasks(groups: Sequence[Group]) -> list[str]:
    """Return the parameters that name a sweep's tasks, and that differ within a group."""
    trials = {os.path.dirname(row.path): row for group in groups for row in group.rows if row.kind == "trial"}
    names = set()
    for row in trials.values():
        with suppress(*DAMAGE):
            if across := row.folder.outermost.record()["search"]["method"].get("across"):
                names.add(across.replace("-", "_").lstrip("+"))
    return sorted(name for name in names if any(grouped(group.rows, [f"params.{name}"])[1:] for group in groups))


def grouped(rows: Sequence[Row], keys: Sequence[str]) -> list[Group]:
    """Return the groups in the order of their first rows. By `tag`, a row is in the group of each of its tags."""
    groups: dict[tuple[Any, ...], Group] = {}
    for row in rows:
        tags: Sequence[str | None] = row.tags if "tag" in keys and row.tags else [None]
        for tag in tags:
            shared = {key: tag if key == "tag" else row.value(key) for key in keys}
            groups.setdefault(tuple(map(identity, shared.values())), Group(shared, [])).rows.append(row)
    return list(groups.values())


def identity(value: Any) -> Any:
    """Return what is equal for the same values, such as 1 and 1.0, or two NaNs, and can be hashed."""
    return value if value is None or (is_number(value) and value == value) else as_text(value)
