"""The keeper: the one job at a time that asks the scheduler, finds the jobs that have died, and submits new ones."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial

from hostler._core.backends.base import JobGroup, JobPhase
from hostler._core.cluster.event_loop import EventLoop, TaskQueue
from hostler._core.errors import UsageError
from hostler._core.store import lock
from hostler._core.sweep.jobs.journal import SharedJournal
from hostler._core.sweep.jobs.roster import Member, Roster

_LOCKS_SECONDS = 2.0  # Between two looks at the members' locks.
_SOONEST, _LATEST = 1.0, 60.0  # Between two polls of the scheduler: after a change, and while there is none.
_LONGEST_BACKOFF = 600.0  # Between two submissions, while jobs fail.
_LONGEST_DOUBT = 900.0


@dataclass(frozen=True)
class Verdict:
    """What follows from one look at the locks and the scheduler."""

    dead: list[int]  # Members of which no process is left.
    doubtful: list[int]  # Members that are alive by only one of the two.
    to_submit: int
    to_withdraw: list[str]
    spares: int
    is_in_flux: bool  # Some job is starting or ending, so it is worth looking again soon.


def judge(
    members: Mapping[int, Member], locked: Collection[int], phases: Mapping[str, JobPhase], wanted: int, slots: int
) -> Verdict:
    """Compare the jobs that there are with the `wanted` number of trials at a time. A new job has so many `slots`.

    A free lock alone does not make a member dead: its workers may outlive their launcher, and NFS frees the locks
    of a host that is only cut off.
    """
    latest = {member.job: number for number, member in members.items()}  # A requeued job has its old id.
    listed = {number for job, number in latest.items() if phases.get(job) in ("running", "ending")}
    working = {member.job: member for number, member in members.items() if number in locked and number in listed}
    pending = [job for job, phase in phases.items() if phase == "pending"]
    # These may yet run trials, at once or after they are requeued.
    changing = [job for job, phase in phases.items() if phase in ("running", "ending") and job not in working]
    needed = math.ceil(max(wanted - sum(member.slots for member in working.values()), 0) / slots)
    return Verdict(
        dead=[number for number in members if number not in locked and number not in listed],
        doubtful=[number for number in members if (number in locked) != (number in listed)],
        to_submit=max(needed - len(pending) - len(changing), 0),
        to_withdraw=pending[needed:],
        spares=sum(phase == "spare" for phase in phases.values()),
        is_in_flux=bool(changing),
    )


@dataclass(frozen=True)
class Duties:
    """What a keeper asks of its loop, and tells it."""

    wanted: Callable[[], int | None]  # How many trials could run now; None if the jobs are to be left as they are.
    on_dead: Callable[[list[int]], None]
    on_stuck: Callable[[Member], None]
    on_settled: Callable[[], None]
    warn: Callable[[str], None]


class Keeper:
    """Keeps the sweep's jobs at the number that it has work for. It runs on the loop, and waits on a thread."""

    def __init__(
        self, loop: EventLoop, journal: SharedJournal, roster: Roster, group: JobGroup, slots: int, duties: Duties
    ) -> None:
        self.is_busy = False
        self.has_doubts = True  # Until its first poll, and while some member is neither alive nor dead.
        self._journal, self._roster, self._group, self._slots, self._duties = journal, roster, group, slots, duties
        self._tasks = TaskQueue(loop, "keeper")
        self._looked = self._polled = self._submitted = -math.inf
        self._pause = _SOONEST
        self._last_seen: object = None
        self._doubted_since: dict[int, float] = {}

    def look(self, is_urgent: bool = False) -> None:
        """Look at the locks if that is due, and poll the scheduler if they or the sweep have changed."""
        now = time.monotonic()
        if self.is_busy or now < self._looked + (_SOONEST / 4 if is_urgent else _LOCKS_SECONDS):
            return
        self.is_busy, self._looked = True, now
        members = dict(self._roster.members)
        work = partial(self._survey, members, (self._roster.departures, self._duties.wanted()))
        self._tasks.submit(work, partial(self._on_surveyed, members), self._on_error)

    def _survey(self, members: Collection[int], needs: object) -> tuple[set[int], dict[str, JobPhase]] | None:
        """On the keeper's thread. The locks come first, since a member takes its lock after its job has started."""
        locked = {number for number in members if lock.is_held(self._journal.lock_path(number))}
        seen = needs, set(members) - locked
        self._pause = self._pause if seen == self._last_seen else _SOONEST
        if time.monotonic() < self._polled + self._pause:
            return None
        self._last_seen, self._polled, self._pause = seen, time.monotonic(), min(2 * self._pause, _LATEST)
        return locked, self._group.phases()

    def _on_surveyed(self, members: dict[int, Member], found: tuple[set[int], dict[str, JobPhase]] | None) -> None:
        if found is None:
            self._settle()
            return
        (locked, phases), wanted, now = found, self._duties.wanted(), time.monotonic()
        verdict = judge(members, locked, phases, wanted or 0, self._slots)
        self._duties.on_dead(verdict.dead)
        self._doubted_since = {number: self._doubted_since.get(number, now) for number in verdict.doubtful}
        self.has_doubts = bool(verdict.doubtful)
        for number, since in self._doubted_since.items():
            if now > since + _LONGEST_DOUBT:
                self._duties.on_stuck(members[number])
        is_too_soon = now < self._submitted + min(2 ** min(self._roster.failed_jobs, 10) - 1, _LONGEST_BACKOFF)
        if not (verdict.is_in_flux or verdict.doubtful or (is_too_soon and verdict.to_submit)):
            self._pause = _LATEST
        # A job that has been cancelled submits nothing, or `scancel` could never end a sweep.
        if wanted is None or is_too_soon or phases.get(self._group.own_id) != "running":
            self._settle()
            return
        self._submitted = now if verdict.to_submit else self._submitted
        self._tasks.submit(partial(self._adjust, verdict), lambda _: self._settle(), self._on_error)

    def _adjust(self, verdict: Verdict) -> None:
        if verdict.to_withdraw:
            self._group.withdraw(verdict.to_withdraw)
        self._group.submit(verdict.to_submit, verdict.spares)

    def _on_error(self, error: Exception) -> None:
        if not isinstance(error, UsageError | OSError):
            raise error
        self.has_doubts = bool(self._doubted_since)
        self._duties.warn(f"the sweep goes on with the jobs that it has, and asks for more later: {error}")
        self._settle()

    def _settle(self) -> None:
        self.is_busy = False
        self._duties.on_settled()
