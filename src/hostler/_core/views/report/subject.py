"""What a report is about, and the histories that have been read for it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from hostler._core.store.folder import Folder
from hostler._core.store.state import read_status
from hostler._core.views.history import History, SweepHistory
from hostler._core.views.table.rows import Row

H = TypeVar("H", bound=History)


@dataclass
class Subject:
    """The runs, models and sweeps of one report. It keeps their histories, so that `--follow` reads each event once."""

    folders: Sequence[Folder]
    group_by: Sequence[str] = ()
    listed: Mapping[str, Row] = field(default_factory=dict)  # By name, the rows of the query that chose the folders.
    left_out: int = 0  # How many more the query chose.
    _runs: dict[Folder, History] = field(default_factory=dict, init=False)
    _sweeps: dict[Folder, SweepHistory] = field(default_factory=dict, init=False)

    def history(self, run: Folder) -> History:
        return _up_to_date(self._runs, run, History)

    def sweep_history(self, sweep: Folder) -> SweepHistory:
        return _up_to_date(self._sweeps, sweep, SweepHistory)

    def unfinished(self) -> list[Folder]:
        """Return the folders that still run or wait to, or of which an action does."""
        return [folder for folder in self.folders if read_status(folder.current()) in ("pending", "running")]


def _up_to_date(known: dict[Folder, H], folder: Folder, kind: type[H]) -> H:
    if folder in known:
        known[folder].update()
    else:
        known[folder] = kind(folder)
    return known[folder]
