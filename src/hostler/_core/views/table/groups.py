"""Rows in groups, with the mean and the standard deviation of each number."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hostler._core.job.values import as_text, to_json
from hostler._core.views.table.expressions import is_number
from hostler._core.views.table.rows import OUTDATED, Row

COUNT = "n"  # The key of a group's size.


class Spread(NamedTuple):
    mean: float
    std: float | None  # The sample's standard deviation, which one value does not have.
    n: int


@dataclass(frozen=True)
class Group:
    """The rows that agree in some keys."""

    shared: Mapping[str, Any]  # By full key.
    rows: list[Row]

    def spread(self, key: str) -> Spread | None:
        """Return the figures of the rows that have a number here. One NaN makes the mean NaN."""
        numbers = [float(value) for row in self.rows if is_number(value := row.value(key))]
        if not numbers:
            return None
        mean, count = sum(numbers) / len(numbers), len(numbers)
        std = math.hypot(*(each - mean for each in numbers)) / math.sqrt(count - 1) if count > 1 else None
        return Spread(mean, std, count)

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
            "values": to_json({name: spread._asdict() for name, spread in spreads.items() if spread}),
        }


def kept_apart(rows: Sequence[Row]) -> list[str]:
    """Return the key that every grouping of these rows needs, so that no mean has outdated trials and others."""
    return [f"params.{OUTDATED}"] if any(OUTDATED in row.params for row in rows) else []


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
