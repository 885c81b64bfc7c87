"""Make a sweep's journal and its trials' folders agree again, after a kill or a power cut."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable

from hostler._core.errors import UsageError
from hostler._core.protocol.events import Event
from hostler._core.store.events import append_event, ended_event
from hostler._core.store.files import shown_path
from hostler._core.store.folder import Folder
from hostler._core.store.state import has_ended
from hostler._core.sweep.journal import SweepState
from hostler._core.sweep.points import TrialRecord, trial_folder


def recover(state: SweepState, say: Callable[[str], None]) -> None:
    """Repair the folder of a sweep that is about to run, and update its state. The caller holds its lock."""
    _take_back_lost_trials(state)
    _set_aside_unknown_folders(state, say)
    _repair_trial_folders(state)


def _take_back_lost_trials(state: SweepState) -> None:
    """Journal again the last trials, if their lines were lost. Like any interrupted trial, they then run again."""
    for number in itertools.count(max(state.entries, default=-1) + 1):
        if (record := _draw_in(trial_folder(state.folder, number), number)) is None:
            return
        event: Event = {"event": "trial-asked", "record": record}
        append_event(state.folder.events, event)
        state.take(event)


def _draw_in(folder: Folder, number: int) -> TrialRecord | None:
    try:
        draw = folder.record(with_secrets=True).get("draw")
    except UsageError:
        return None
    return draw if isinstance(draw, dict) and draw.get("number") == number else None


def _set_aside_unknown_folders(state: SweepState, say: Callable[[str], None]) -> None:
    """Rename each folder whose number a new trial could get, since that would restore its checkpoints."""
    for name in sorted(os.listdir(state.folder.path)):
        if name.isdecimal() and int(name) not in state.entries:
            folder = trial_folder(state.folder, int(name))
            if folder.path.name == name:
                others = (folder.path.with_name(f"{name}-lost-{count}") for count in itertools.count(1))
                kept = folder.path.rename(next(path for path in others if not os.path.lexists(path)))
                say(f"warning: the sweep has no record of {folder.name}; its files are now in {shown_path(kept)}")


def _repair_trial_folders(state: SweepState) -> None:
    """Tidy what a killed launcher left: drafts, and trials that ended in the journal but not in their own folder."""
    for number, entry in state.entries.items():
        folder = trial_folder(state.folder, number)
        if not entry.has_ended:
            folder.checkpoints.discard_drafts()
        elif entry.status not in ("pending", "running", "lost") and folder.exists() and not has_ended(folder):
            append_event(folder.events, ended_event(entry.status, entry.reason, entry.error))
