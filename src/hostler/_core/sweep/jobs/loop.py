"""The loop of one of a sweep's several jobs.

Every decision is made in a turn: the job takes the journal's lock, takes in what the others have written, decides as
a lone `SweepLoop` would, and writes that down. Draws have a lock of their own, so that a slow sampler holds up
only other draws.
"""

from __future__ import annotations

import dataclasses
import itertools
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

from hostler._core.backends.base import JobGroup
from hostler._core.cluster.cluster import Cluster, Node
from hostler._core.cluster.failures import Failure
from hostler._core.errors import UsageError
from hostler._core.protocol.endings import WALL_TIME, Stop
from hostler._core.protocol.events import Event, TrialEndedEvent
from hostler._core.protocol.findings import Finding
from hostler._core.store import lock
from hostler._core.store.events import append_event, ended_event, read_events, unpack_metrics
from hostler._core.store.state import has_ended
from hostler._core.supervisor.files import SharedFiles
from hostler._core.supervisor.metrics import Metrics
from hostler._core.sweep.jobs.journal import SharedJournal
from hostler._core.sweep.jobs.keeper import Duties, Keeper
from hostler._core.sweep.jobs.roster import Member, Roster
from hostler._core.sweep.journal import SweepState, params_of
from hostler._core.sweep.loop import SweepLoop, WaitingTrial
from hostler._core.sweep.objective import FinishedTrial, MetricFinder, Objective
from hostler._core.sweep.points import JournalEntry, trial_folder
from hostler._core.sweep.progress import Display
from hostler._core.sweep.slot_pool import SlotPool
from hostler._core.sweep.spec import SweepSpec
from hostler._core.sweep.study import Search
from hostler._core.workload.controller import Outcome

_NEWS_SECONDS = 1.0  # Between two reads of the journal while this job has nothing to write.
_MOST_LOSSES = 10  # Of one trial's jobs in a row, with nothing saved. It may be the trial that kills them.
_OF_THIS_JOB = (WALL_TIME, *map(Stop.by_signal, (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)))


@dataclass(frozen=True)
class Membership:
    """A job's part in its sweep, from the time at which it has joined."""

    number: int
    is_first: bool  # Of this submission.
    journal: SharedJournal
    roster: Roster
    group: JobGroup
    locks: ExitStack  # They are held until the launcher has done all else.


class SweepJobLoop(SweepLoop):
    """Runs trials of a sweep in this job's slots, until none is left for it or the job has to end.

    Its outcome is `pending` unless it is the one that ends the sweep. Only the keeper does that, since only the keeper
    writes to `--storage` and `--track`.
    """

    def __init__(
        self,
        cluster: Cluster,
        state: SweepState,
        spec: SweepSpec,
        search: Search,
        slots: SlotPool,
        display: Display,
        files: SharedFiles,
        membership: Membership,
    ) -> None:
        super().__init__(cluster, state, spec, search, slots, display, files)
        self._me, self._journal, self._roster = membership, membership.journal, membership.roster
        self._state, self._parallel = state, int(state.budget["parallel"])
        self._keeper: Keeper | None = None
        self._on_in_charge: Callable[[], object] = lambda: None
        self._draw_lock: lock.Lock | None = None
        self._unwritten: list[Event] = []  # Reports, which are written together if they come quickly.
        self._is_leaving = False  # The sweep goes on without this job.
        self._own_failure: Failure | None = None
        self._stuck: set[str] = set()  # Jobs that will never leave by themselves.
        self._next_news = 0.0
        self._waiting = deque(each for each in self._waiting if each.number not in self._roster.owners)
        files.running.update(map(self._name_of, self._roster.owners))
        files.just_started = self._just_started
        if not membership.is_first:
            self._planner.take_beaten()  # Their checkpoints have been deleted.
        for number in self._roster.ended_trials:
            self._learn_from(state.entries[number])

    def once_in_charge(self, callback: Callable[[], object]) -> None:
        self._on_in_charge = callback

    def stop(self, request: Stop) -> None:
        if request not in _OF_THIS_JOB:
            super().stop(request)
        elif not (self._is_ending or self.is_stopping):
            self.stop_request = request
            self._display.say(f"job {self._me.group.own_id} stops, by {request.reason}; its trials go on in another")
            self._interrupt_trials(request.signal)

    def record_ending(self, outcome: Outcome) -> Outcome:
        return outcome  # `_finish` has recorded what this job may.

    # The journal.

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with ExitStack() as turn:
            if not (self._journal.has_turn or self._is_leaving):
                self._read_news()  # Most of them, while others may still write.
                try:
                    events = turn.enter_context(self._journal.turn())
                except OSError as error:
                    self._on_write_error(error)
                else:
                    self._take_all(events)
                    unwritten, self._unwritten = self._unwritten, []
                    for event in unwritten:
                        self._record(event)
            yield

    def _record(self, event: Event) -> None:
        if event["event"] == "trial-report" and not self._journal.has_turn:
            if not self._unwritten:
                self.loop.post(self._write_reports)
            self._unwritten.append(event)
            return
        with self._turn():
            if event["event"] == "trial-started":
                taken = {slot for member in self._roster.members.values() for slot in member.trials.values()}
                slot = next(index for index in itertools.count() if index not in taken)
                event = {**event, "slot": slot, "member": self._me.number}
            if self._journal.has_turn and not self._roster.has_ended:
                try:
                    self._roster.take(self._journal.write(event))
                except OSError as error:
                    self._on_write_error(error)

    def _write_reports(self) -> None:
        if self._unwritten:
            with self._turn():
                pass

    def _on_write_error(self, error: OSError) -> None:
        self._fail_this_job(Failure(None, "OSError", f"cannot write {self.folder.events}: {error.strerror}"))

    def _read_news(self) -> None:
        with suppress(OSError):  # The next turn finds out if that lasts.
            self._take_all(self._journal.new_events())

    def _take_all(self, events: list[Event]) -> None:
        for event in events:
            self._take(event)
        if events:
            self._update_progress()

    def _take(self, event: Event) -> None:
        """Learn of what another job has done."""
        if event["event"] == "job-left":
            self._take_up_trials_of(self._roster.members[event["member"]])
        self._roster.take(event)
        if event["event"] == "trial-asked":
            entry = self._state.entries[event["record"]["number"]] = JournalEntry(event["record"])
            if self._planner.take_trial(entry):
                self._search.take_drawn(self._state.tasks.without_task(entry.record) | {"number": entry.point})
            self._waiting.append(WaitingTrial(entry))
        elif event["event"] == "trial-started":
            self._waiting = deque(each for each in self._waiting if each.number != event["number"])
            self._files.running.add(self._name_of(event["number"]))
            self._files.has_neighbours.update(map(self._name_of, self._running))
        elif event["event"] == "trial-report":
            self._take_report(self._state.entries[event["number"]], event["step"], event["value"])
        elif event["event"] == "trial-ended":
            self._take_ending_elsewhere(event)
        elif event["event"] == "pruning-metric":
            self._pruning_metric, self._metric_finder = event["name"], None
            self.loop.post(lambda: self._follow(event["name"]))
        elif event["event"] == "finding":
            self._kinds_found.add(event["kind"])
        elif event["event"] == "search-size":
            self._most_points = event["points"]
        elif event["event"] == "aborted" and self._roster.failure:
            super()._abort(self._roster.failure)

    def _take_report(self, entry: JournalEntry, step: int, value: float) -> None:
        entry.reports[step] = value
        if entry.has_ended:
            if not entry.record.get("finalist"):
                self._search.report_late(entry.point, entry.reports)
        elif self._planner.is_searching(entry.record["number"]):
            self._search.report(entry.point, step, value, is_elsewhere=True)

    def _take_ending_elsewhere(self, event: TrialEndedEvent) -> None:
        self._delete_beaten_checkpoints()
        self._take_ending(event)
        self._planner.take_beaten()  # The other job deletes those.
        self._files.running.discard(self._name_of(event["number"]))
        self._learn_from(self._state.entries[event["number"]])

    def _learn_from(self, entry: JournalEntry) -> None:
        """Count another job's trial towards the signs that the whole sweep is wrong."""
        self._ignored_values.remember(entry.changed, params_of(entry.record), entry.values)
        if entry.error and not self._has_gone_well:
            self._early_failures.setdefault(entry.point, Failure.from_json(entry.error, usage=False))

    def _take_up_trials_of(self, member: Member) -> None:
        for number in sorted(member.trials, reverse=True):
            self._files.running.discard(self._name_of(number))
            self._waiting.appendleft(WaitingTrial(self._state.entries[number]))

    def _name_of(self, number: int) -> str:
        return trial_folder(self.folder, number).path.name

    def _just_started(self) -> list[str]:
        """On a trial's disk thread: return the trials whose start the loop has not read yet."""
        try:
            events = self._journal.peek()
        except OSError:
            return []
        started = (event for event in events if event["event"] == "trial-started")
        return [self._name_of(event["number"]) for event in started if event.get("member") != self._me.number]

    # Starting trials.

    def _launch(self) -> None:
        self.is_launched = True
        with self._turn():
            if self._roster.most_points is not None:
                self._most_points = self._roster.most_points
            elif self._most_points is not None:
                self._record({"event": "search-size", "points": self._most_points})
            if self._roster.failure:
                super()._abort(self._roster.failure)
            self._begin()

    def _announce(self) -> None:
        if self._me.is_first:
            super()._announce()

    def _seconds_left(self) -> float | None:
        return None if self._roster.deadline is None else max(self._roster.deadline - time.time(), 0)

    def _poll(self) -> None:
        super()._poll()
        is_idle = not self._running
        if self._is_ending or not (is_idle or time.monotonic() >= self._next_news):
            return
        self._next_news = time.monotonic() + _NEWS_SECONDS
        self._read_news()
        self._try_to_be_keeper()
        self._fill_free_slots()
        if self._keeper and not self._is_ending:
            self._keeper.look(is_urgent=is_idle)

    def _fill_free_slots(self) -> None:
        if not self._running or (self._has_room and (self._waiting or self._may_draw_more)):
            self._fill()

    @property
    def _is_cut_short(self) -> bool:
        return super()._is_cut_short or self._roster.has_ended

    @property
    def _trials_running(self) -> int:
        own = self._roster.members.get(self._me.number)
        return len(self._running) + len(self._roster.owners) - (len(own.trials) if own else 0)

    @property
    def _has_room(self) -> bool:
        return super()._has_room and self._trials_running < self._parallel

    @property
    def _may_draw_ahead(self) -> bool:
        return False  # Every job would.

    def _fill(self) -> None:
        if self._is_ending:
            return
        with self._turn():
            if not self._is_cut_short:
                self._add_trials(self._planner.missing_trials())  # A job may have died between two seeds' lines.
                if self._waits_for_a_last_draw():
                    return  # The next poll comes back here.
            super()._fill()
            if not (self._running or self._is_asking or self._is_ending or self._has_room) and self._slots.free:
                self._on_idle()  # The other jobs have all that `-j` allows.

    def _waits_for_a_last_draw(self) -> bool:
        """Tell whether the search has reached its target while another job draws a point, which will still be run."""
        if self._spec.goal is None or self._is_asking or self._may_draw_more or not self._planner.is_idle:
            return False
        return lock.is_held(self._journal.lock_path("draw"))

    def _draw(self) -> None:
        path = self._journal.lock_path("draw")
        self._sampler.submit(lambda: lock.wait_for(path), self._on_draw_lock, self._on_draw_lock_error)

    def _on_draw_lock(self, held: lock.Lock) -> None:
        self._draw_lock = held
        with self._turn():
            is_wanted = self._may_draw_more and self._has_room and not (self._waiting or self._is_cut_short)
        if is_wanted:
            super()._draw()
        else:
            self._end_draw()
            self._fill()

    def _on_draw_lock_error(self, error: Exception) -> None:
        self._end_draw()
        self._fail_this_job(Failure(None, type(error).__name__, f"cannot lock in {self.folder.path}: {error}"))

    def _on_drawn(self, drawn: tuple[int, dict[str, Any]] | None) -> None:
        with self._turn():
            if drawn is None:
                self._record({"event": "search-size", "points": self._planner.points_drawn})
            held, self._draw_lock = self._draw_lock, None  # The next draw may begin within this turn.
            super()._on_drawn(drawn)
            if held:
                held.release()

    def _on_sampler_error(self, error: Exception) -> None:
        self._end_draw()
        super()._on_sampler_error(error)

    def _end_draw(self) -> None:
        self._is_asking = False
        if self._draw_lock:
            self._draw_lock.release()

    def _add_trials(self, entries: Sequence[JournalEntry]) -> None:
        self._state.entries |= {entry.record["number"]: entry for entry in entries}
        super()._add_trials(entries)

    def _start_trial(self, drawn: WaitingTrial) -> None:
        if problem := self._why_hopeless(drawn.number):
            self._abort(Failure(None, "JobEnded", f"{trial_folder(self.folder, drawn.number).name} {problem}"))
            return
        with suppress(OSError):  # NFS would else remember that the trial's folder was not there.
            os.close(os.open(self.folder.path, os.O_RDONLY | os.O_DIRECTORY))
        super()._start_trial(drawn)

    def _why_hopeless(self, number: int) -> str | None:
        restarts, unsaved = self._cluster.prepared.job.settings.restarts, self._roster.unsaved
        if unsaved["wall-time"][number] > restarts:
            return (
                "saved no checkpoint that Hostler knows of in all of a job's wall time: raise --wall-time. If it "
                "saves and resumes by itself, --restarts N allows N more jobs"
            )
        if (losses := unsaved["lost"][number]) >= _MOST_LOSSES + restarts:
            return f"has lost {losses} jobs in a row without a checkpoint: see whether it takes too much memory"
        return None

    # Following and ending trials.

    def _on_finding(self, label: str, finding: Finding) -> None:
        with self._turn():
            super()._on_finding(label, finding)

    def _look_for_pruning_metric(self, finder: MetricFinder, finished: FinishedTrial) -> None:
        """Go by the latest trials of all jobs, since each job may run only one."""
        known = {trial.number: trial for trial in finder.trials}
        entries = (self._state.entries[number] for number in self._roster.ended_trials[-100:])
        searched = {entry.point: entry for entry in reversed(list(entries)) if not entry.record.get("finalist")}
        finder.trials.clear()
        for entry in list(searched.values())[: finder.trials.maxlen]:
            if entry.values and entry.point != finished.point:
                finder.trials.appendleft(known.get(entry.record["number"]) or self._as_finished(entry, entry.values[0]))
        super()._look_for_pruning_metric(finder, finished)

    def _as_finished(self, entry: JournalEntry, result: float) -> FinishedTrial:
        objective = Objective(self._spec, lambda step, value: None, may_follow="none")
        for event in read_events(entry.folder(self.folder).events):
            if event["event"] == "metrics" and "source" not in event:
                objective.on_metrics(Metrics(event["rank"], event["step"], unpack_metrics(event["values"]), "logged"))
        return FinishedTrial(entry.record["number"], result, objective.curves, entry.point)

    def _conclude_trial(self, number: int, outcome: Outcome) -> Outcome:
        with self._turn():
            return super()._conclude_trial(number, outcome)

    def _should_rerun(self, failure: Failure | None, drawn: WaitingTrial) -> bool:
        """A scheduler signals a job's processes one by one, so a worker may die a moment before its launcher."""
        if failure and (self.stop_request in _OF_THIS_JOB or (failure.type == "SIGKILL" and not drawn.reruns)):
            return True
        return super()._should_rerun(failure, drawn)

    def _on_trial_end(self, number: int) -> None:
        self._files.record.refresh()  # Other jobs add to what the sweep knows of its data.
        super()._on_trial_end(number)

    # Keeping the jobs.

    def _try_to_be_keeper(self) -> None:
        if self._keeper or self._is_asking or self._must_leave or self._roster.has_ended:
            return
        with suppress(OSError):
            if held := lock.acquire(self._journal.lock_path("keeper"), tries=1):
                self._me.locks.enter_context(held)
                duties = Duties(self._wanted, self._bury, self._on_stuck, self._fill_free_slots, self._warn)
                self._keeper = Keeper(self.loop, self._journal, self._roster, self._me.group, self.slot_count, duties)
                self._open_database()
                self._on_in_charge()

    def _open_database(self) -> None:
        if url := self._limits["storage"]:
            with self._turn():  # The keeper before may have copied trials that this job has not read of yet.
                histories = self._state.histories()
            try:
                self._search.open_database(url, self.folder.name, histories)
            except UsageError as error:
                self._warn(f"{error}; the sweep goes on, and `resume` fills the gap")

    def _warn(self, text: str) -> None:
        self._say_once(text, f"warning: {text}")

    def _wanted(self) -> int | None:
        if self._is_cut_short or self._is_ending:
            return None
        count = self._planner.trials_at_hand(self._points_in_all if self._may_draw_more else 0)
        return self._parallel if count is None else min(count, self._parallel)

    def _bury(self, numbers: list[int]) -> None:
        """Record that these members have died, so that their trials go on."""
        for number in numbers:
            with self._turn():
                if (member := self._roster.members.get(number)) and not self._roster.has_ended:
                    self._say(f"job {member.job} has died; its trials go on in another")
                    self._close_folders_of(member)
                    self._take_up_trials_of(member)
                    self._record_departure(number, "lost")

    def _on_stuck(self, member: Member) -> None:
        problem = (
            f"the scheduler and the locks in {self.folder.path} disagree on whether job {member.job} is alive, so its "
            "trials might run twice: see that it has ended and that the file system has freed its locks, and resume"
        )
        self._abort(Failure(None, "JobEnded", problem))
        self._stuck.add(member.job)

    def _close_folders_of(self, member: Member) -> None:
        """Write the endings that a dead member owes to its trials' own folders."""
        for number in (*member.ended[-member.slots :], *member.trials):
            entry, folder = self._state.entries[number], trial_folder(self.folder, number)
            with suppress(OSError):
                if has_ended(folder):
                    continue
                if entry.has_ended and entry.status not in ("pending", "running", "lost"):
                    append_event(folder.events, ended_event(entry.status, entry.reason, entry.error))
                else:
                    append_event(folder.events, ended_event("stopped", "the end of its job"))

    def _record_departure(self, number: int, cause: Literal["idle", "stopped", "wall-time", "lost"]) -> None:
        member = self._roster.members[number]
        unsaved = [] if member.ended else [each for each in member.trials if not self._has_saved(each, member.joined)]
        self._record({"event": "job-left", "member": number, "cause": cause, "unsaved": unsaved})

    def _has_saved(self, number: int, since: float) -> bool:
        events = read_events(trial_folder(self.folder, number).events)
        return any(event["event"] == "checkpoint" and event["time"] >= since for event in events)

    # Ending.

    @property
    def _must_leave(self) -> bool:
        return self.stop_request in _OF_THIS_JOB or self._own_failure is not None

    def _abort(self, failure: Failure) -> None:
        with self._turn():
            if not (self._roster.failure or self._own_failure):
                self._record({"event": "aborted", "error": failure.to_json(), "usage": failure.usage})
            super()._abort(failure)

    def _fail_this_job(self, failure: Failure) -> None:
        self._own_failure = self._own_failure or failure
        super()._abort(failure)

    def _after_waiting_for_hosts(self, last_lost: Node) -> None:
        self._is_waiting_for_hosts = False
        if not (self._has_slots() or self.is_stopping):
            self._fail_this_job(last_lost.failure(last_lost.agent))

    def _on_idle(self) -> None:
        """In a turn: leave the sweep, end it, or wait a moment for the keeper's lock or for a job that is dying."""
        self._try_to_be_keeper()
        is_complete = self._planner.is_idle and not (self._may_draw_more or self._is_cut_short)
        is_last = sum(member.job not in self._stuck for member in self._roster.members.values()) <= 1
        if self._roster.has_ended or self._must_leave:
            self._leave()
        elif is_complete or (self._is_cut_short and is_last):
            if not self._keeper or self._keeper.is_busy:
                return
        elif self._keeper and (self._keeper.is_busy or self._keeper.has_doubts or self._has_a_member_died()):
            return
        else:
            self._leave()
        super()._on_idle()

    def _has_a_member_died(self) -> bool:
        return len(self._roster.living(self._journal)) < len(self._roster.members)

    def _leave(self) -> None:
        if self._me.number in self._roster.members:
            self._record_departure(
                self._me.number,
                "wall-time" if self.stop_request is WALL_TIME else "stopped" if self._is_cut_short else "idle",
            )
            if not self._roster.members:
                self._record({"event": "waiting", "reason": "another job"})
        self._is_leaving = True

    def _finish(self, outcome: Outcome) -> None:
        if not self._is_leaving:
            with self._turn():
                living = self._roster.living(self._journal)
                for number in self._roster.members.keys() - living:
                    self._close_folders_of(self._roster.members[number])
                self._record(outcome.event())
        if self._roster.has_ended and not self._is_leaving:
            self.outcome = outcome
            with suppress(OSError):
                self.folder.stop_request.unlink()
        else:
            self.outcome = Outcome("pending", self.stop_request, self._own_failure)
        self._close()
        if self._roster.has_ended:
            with suppress(UsageError):  # A job that starts after all finds the ending, and tries again.
                self._me.group.withdraw()

    def _end(self) -> None:
        super()._end()
        if self._is_leaving or not self._roster.has_ended:
            self.outcome = dataclasses.replace(self.outcome, status="pending", failure=self._own_failure)
