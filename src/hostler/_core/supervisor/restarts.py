"""The restart policy: every decision on whether something that has ended is started again. Pure.

| what ended | starts again if | asked by |
|---|---|---|
| an attempt | it failed, and `--restarts` has one left; or it was ended so that a host could join | `Supervisor` |
| a trial | its machine failed, rather than its code | `SweepLoop` |
| a launcher under a scheduler | the scheduler stopped it, and it can get further | `start/requeueing.py` |

A submitted launcher that is to run again exits with `RUN_AGAIN`. A container's main process, and the
scheduler behind it, act on that status and decide nothing themselves.
"""

from __future__ import annotations

import signal

from hostler._core.cluster.failures import Failure
from hostler._core.protocol.endings import WALL_TIME, Stop

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0
_MOST_RERUNS_OF_A_TRIAL = 3
_NOT_THE_TRIALS_FAULT = ("AgentDied", "HostLost", "TemplateDied", signal.SIGTERM.name)


def should_restart_attempt(failure: Failure | None, stop: Stop | None, restarts_left: int) -> bool:
    """Restart after a failure, unless it would only happen again: bad usage, or a `FatalRunError`."""
    return failure is not None and not (failure.usage or failure.explained) and stop is None and restarts_left > 0


def pause_before_restart(failures_without_progress: int) -> float:
    """Return no pause for the first restart, and one that doubles for those that follow without progress."""
    if failures_without_progress < 2:
        return 0.0
    return min(_FIRST_PAUSE * 2.0 ** min(failures_without_progress - 2, 16), _LONGEST_PAUSE)


def counts_as_progress(has_saved: bool, seconds: float) -> bool:
    """Tell whether an attempt has got somewhere. One that never saves has if it ran for longer than any pause."""
    return has_saved or seconds > _LONGEST_PAUSE


def should_rerun_trial(failure: Failure | None, reruns: int) -> bool:
    return failure is not None and failure.type in _NOT_THE_TRIALS_FAULT and reruns < _MOST_RERUNS_OF_A_TRIAL


def should_requeue(stop: Stop | None, has_progressed: bool, was_stopped_by_user: bool, restarts_left: int = 0) -> bool:
    """Requeue after a preemption. After the wall time, code that saved nothing that we know of uses up a restart."""
    if was_stopped_by_user:
        return False
    return has_progressed or restarts_left > 0 if stop is WALL_TIME else stop == Stop.by_signal(signal.SIGTERM)
