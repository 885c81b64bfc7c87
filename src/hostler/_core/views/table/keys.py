"""The keys by which a table is filtered, sorted and grouped: parameters, metrics, and a run's own facts."""

from __future__ import annotations

from collections.abc import Sequence

from hostler._core.errors import UsageError, did_you_mean
from hostler._core.job.text import brief
from hostler._core.views.table.rows import OWN_KEYS, Row

_MOST_NAMED = 12


class Keys:
    """The keys that some rows have. A *full* key is one of `OWN_KEYS`, or begins with `params.` or `metrics.`."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.params = [f"params.{name}" for name in dict.fromkeys(name for row in rows for name in row.params)]
        self.metrics = [f"metrics.{name}" for name in dict.fromkeys(name for row in rows for name in row.metrics)]
        self._full = {*OWN_KEYS, *self.params, *self.metrics}
        self._is_empty = not rows

    def full(self, key: str) -> str:
        """Return the full key for what a user has typed."""
        if key in self._full or self._is_empty:
            return key
        if key == "tags" and not {"params.tags", "metrics.tags"} & self._full:
            return "tag"
        spellings = (key, f"params.{key}", f"metrics.{key}")
        found = [each for each in spellings if each in self._full]
        loose = {each.replace("-", "_") for each in spellings}
        found = found or [each for each in (*self.params, *self.metrics) if each.replace("-", "_") in loose]
        if len(found) > 1:
            raise UsageError(f'"{brief(key)}" is ambiguous: write {" or ".join(found)}')
        if not found:
            known = [self.short(each) for each in (*self.params, *self.metrics, *OWN_KEYS)]
            listed = "; there are " + ", ".join(known[:_MOST_NAMED]) + (", ..." if len(known) > _MOST_NAMED else "")
            hint = did_you_mean(key, known) or did_you_mean(key, self._full) or listed
            raise UsageError(f'no run here has a parameter or metric "{brief(key)}"{hint}')
        return found[0]

    def short(self, full: str) -> str:
        """Return a full key without its prefix, unless that would name something else too."""
        name = full.partition(".")[2] or full
        is_unique = sum(each in self._full for each in (name, f"params.{name}", f"metrics.{name}")) == 1
        return name if is_unique else full
