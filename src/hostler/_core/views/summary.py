"""The summary of a run or a sweep, as the commands, the Python objects and the notices all read it.

A folder that has been submitted is first brought up to date with `follow.polling.refresh`, except by its own launcher.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hostler._core.files.outputs import outputs_of
from hostler._core.store.folder import Folder
from hostler._core.store.state import RunState, read_state, shown_error
from hostler._core.views import runs
from hostler._core.views.table.rows import config_of

if TYPE_CHECKING:
    from hostler._core.sweep.journal import SweepState
    from hostler._core.workload.controller import Outcome


def read_summary(folder: Folder, outcome: Outcome | None = None) -> RunState | SweepState:
    """Return what a folder's events add up to.

    A launcher also gives the `outcome` that it has seen, since the folder lacks its ending if the disk was full.
    """
    state: RunState | SweepState
    if folder.exists() and folder.record()["kind"] == "sweep":
        from hostler._core.sweep.journal import read_sweep

        state = read_sweep(folder)
    else:
        state = read_state(folder)
        if outcome and not outcome.is_recorded:
            state.results[:1] = [outcome.result]
    if outcome:
        error = outcome.failure.to_json() if outcome.failure else None
        state.status, state.error = outcome.status, shown_error(folder, error)
    return state


def summary_json(state: RunState | SweepState) -> dict[str, Any]:
    """Return what `--json` prints."""
    if not isinstance(state, RunState):
        return state.summary()
    outputs = outputs_of(state.folder)
    files = {"outputs": outputs.kept, "replaced_outputs": outputs.replaced, "best_checkpoint": outputs.best_checkpoint}
    return state.summary() | files | {"changed_files": state.changed_files, "config": config_of(state)}


def failed_trials_text(state: RunState | SweepState) -> str:
    """Return what must follow a sweep's status, which is "succeeded" as long as any trial did."""
    failed = 0 if isinstance(state, RunState) else state.counts().get("failed", 0)
    return "" if isinstance(state, RunState) or not failed else f"; {failed} of {len(state.entries)} trials failed"


def ending_text(state: RunState | SweepState) -> str:
    """Say in a few lines how it ended, or where it goes on."""
    if isinstance(state, RunState):
        return runs.ending_text(state)
    from hostler._core.views import sweeps

    return sweeps.ending_text(state)
