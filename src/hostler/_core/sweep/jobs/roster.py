"""Which jobs a sweep has, and which trials each of them has, as the journal tells it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from hostler._core.cluster.failures import Failure
from hostler._core.protocol.events import Event, JobLeftEvent
from hostler._core.store import lock
from hostler._core.store.folder import Folder
from hostler._core.sweep.jobs.journal import SharedJournal
from hostler._core.workload.controller import Outcome

_MOST_FAILED_JOBS = 3  # In a row, while no other job runs. One may only have met a bad node.


@dataclass
class Member:
    """One start of one job. It holds the lock of its number for as long as it lives."""

    job: str
    slots: int
    joined: float
    trials: dict[int, int] = field(default_factory=dict)  # The slot of each that it has started and not ended.
    ended: list[int] = field(default_factory=list)


class Roster:
    """The state of the present submission. Give `take` every event of the journal, this job's own included.

    A trial belongs to the member that has started it until the trial has ended or that member has left.
    """

    def __init__(self) -> None:
        self.next_member = 1
        self._begin()

    def _begin(self) -> None:
        self.members: dict[int, Member] = {}
        self.owners: dict[int, Member] = {}  # By the number of each trial that has one.
        self.ended_trials: list[int] = []
        self.departures = 0
        self.has_begun = self.has_ended = False
        self.deadline: float | None = None
        self.most_points: int | None = None
        self.failure: Failure | None = None  # Of the sweep as a whole.
        self.failed_jobs = 0  # Since a trial last ended.
        # By trial: how many jobs in a row have ended under it before it had saved anything.
        self.unsaved: dict[str, Counter[int]] = {"wall-time": Counter(), "lost": Counter()}

    def take(self, event: Event) -> None:
        if event["event"] == "submitted":
            self._begin()
        elif event["event"] == "ended":
            self.has_ended = True
        elif event["event"] == "job-joined":
            self.members[event["member"]] = Member(event["job"], event["slots"], event["time"])
            self.next_member, self.has_begun, self.deadline = event["member"] + 1, True, event["deadline"]
        elif event["event"] == "job-left":
            self._take_departure(event)
        elif event["event"] == "job-failed":
            self.failed_jobs += 1
        elif event["event"] == "aborted":
            self.failure = self.failure or Failure.from_json(event["error"], usage=event["usage"])
        elif event["event"] == "search-size":
            self.most_points = event["points"]
        elif event["event"] == "trial-started" and (member := self.members.get(event.get("member", 0))):
            self.owners[event["number"]], member.trials[event["number"]] = member, event["slot"]
        elif event["event"] == "trial-ended" and (member := self.owners.pop(event["number"], None)):
            del member.trials[event["number"]]
            member.ended.append(event["number"])
            self.ended_trials.append(event["number"])
            self.failed_jobs = 0

    def living(self, journal: SharedJournal) -> list[int]:
        """Return the members that still hold their locks."""
        return [number for number in self.members if lock.is_held(journal.lock_path(number))]

    def _take_departure(self, event: JobLeftEvent) -> None:
        self.departures += 1
        for number in self.members.pop(event["member"]).trials:
            del self.owners[number]
            counts = self.unsaved.get(event["cause"], Counter())
            counts[number] = counts[number] + 1 if number in event["unsaved"] else 0


def record_job_failure(folder: Folder, failure: Failure) -> Outcome | None:
    """Record that this job cannot run trials. If none seems able to, end the sweep, and return its outcome."""
    journal, roster = SharedJournal(folder), Roster()
    with journal.turn() as events:
        for event in events:
            roster.take(event)
        if roster.has_ended:
            return None
        roster.take(journal.write({"event": "job-failed", "error": failure.to_json()}))
        if roster.living(journal):
            return None
        if roster.failed_jobs < _MOST_FAILED_JOBS:
            journal.write({"event": "waiting", "reason": "another job"})
            return None
        outcome = Outcome("failed", failure=failure)
        journal.write(outcome.event())
        return outcome
