"""Find what really went wrong within a worker that is a launcher or a shell script, and that only says "status 1"."""

from __future__ import annotations

import dataclasses
import re
import signal

from hostler._core.cluster.failures import Failure, first_failure
from hostler._core.protocol import messages

_LONGEST_EXIT = 45  # Seconds from a rank's failure to its launcher's exit. torchrun gives the others 30 to end.
_OF_A_LAUNCHER = ("exit", "ChildFailedError", "CalledProcessError", "ProcessRaisedException", "ProcessExitedException")
_SPAWNED_DEATH = re.compile(r"process (\d+) terminated with signal (SIG\w+)")


class SubprocessFailures:
    def __init__(self) -> None:
        self._reports: list[tuple[float, messages.SubprocessFailed]] = []
        self._has_oom_kill = False

    def add(self, report: messages.SubprocessFailed, now: float) -> None:
        self._reports = [each for each in self._reports if now - each[0] < _LONGEST_EXIT][:1000]
        self._reports.append((now, report))

    def note_death(self, death: messages.WorkerDied) -> None:
        self._has_oom_kill |= death.out_of_memory

    def behind(self, failure: Failure, now: float) -> Failure:
        """Return the failure that has led to this one, or else this one."""
        if failure.type not in _OF_A_LAUNCHER:
            return failure
        recent = [report for when, report in self._reports if now - when < _LONGEST_EXIT]
        if (spawned := _SPAWNED_DEATH.match(failure.message)) and spawned[2] in signal.Signals.__members__:
            status, worker = -signal.Signals[spawned[2]], failure.rank or 0
            recent.append(messages.SubprocessFailed(rank=worker, own_rank=int(spawned[1]), status=status))
        raised = [self._raised(report) for report in recent if report.error]
        causes = [each for each in raised if not each.is_lost_peer and each.type not in _OF_A_LAUNCHER]
        # A rank that a signal has ended has said nothing, and the others only miss it.
        silent = [each for each in recent if not each.error and all(each.own_rank != one.rank for one in raised)]
        if silent and not causes:
            first, is_oom = silent[0], self._has_oom_kill and silent[0].status == -signal.SIGKILL
            death = Failure.from_death(messages.WorkerDied(status=first.status, out_of_memory=is_oom))
            return dataclasses.replace(death, rank=first.own_rank, worker=first.rank)
        return first_failure(causes or raised) if raised else failure

    def _raised(self, report: messages.SubprocessFailed) -> Failure:
        assert report.error
        rank = report.rank if report.own_rank is None else report.own_rank
        # The worker's exit status stays that of a failure, and its restarts stay too.
        return dataclasses.replace(
            Failure.from_exception(rank, report.error), worker=report.rank, usage=False, explained=False
        )
