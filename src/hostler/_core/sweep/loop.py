"""The controller of a sweep: it asks for parameters, starts a trial in each free slot, and tells how it went."""

from __future__ import annotations

import dataclasses
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from hostler._core.cluster.cluster import Cluster, Node
from hostler._core.cluster.event_loop import TaskQueue
from hostler._core.cluster.failures import NO_HOSTS_LEFT, Failure
from hostler._core.cluster.launch_spec import LaunchSpec
from hostler._core.errors import UsageError
from hostler._core.job.text import some_of
from hostler._core.job.values import to_json
from hostler._core.protocol.endings import TIME_LIMIT, Stop
from hostler._core.protocol.events import FindingEvent, TrialEndedEvent
from hostler._core.protocol.findings import Finding, finding_line
from hostler._core.store.files import shown_path
from hostler._core.store.lock import Lock
from hostler._core.store.metric_log import read_metric_log
from hostler._core.store.state import RunState, read_state
from hostler._core.supervisor.cleanup import Cleanup
from hostler._core.supervisor.files import MET_ANOTHER_TRIAL, WRONG_FILE, SharedFiles
from hostler._core.supervisor.restarts import should_rerun_trial
from hostler._core.supervisor.supervisor import Observer, Supervisor
from hostler._core.sweep.evidence import IgnoredValues, TrialEvidence
from hostler._core.sweep.journal import SweepState, as_trial, has_any_trial_begun, history_of, params_of
from hostler._core.sweep.objective import ENOUGH_TRIALS, FinishedTrial, MetricFinder, Objective
from hostler._core.sweep.planner import Planner
from hostler._core.sweep.points import JournalEntry, Result, costs, trial_folder
from hostler._core.sweep.progress import Active, Display, Progress
from hostler._core.sweep.scores import is_mean
from hostler._core.sweep.settings import LISTING_SAMPLERS
from hostler._core.sweep.slot_pool import SlotPool
from hostler._core.sweep.spaces import swept_names
from hostler._core.sweep.spec import SweepSpec
from hostler._core.sweep.study import Search, describe_search
from hostler._core.sweep.trials import delete_checkpoints, open_trial, trial_spec, with_switches_hint, with_time_left
from hostler._core.workload.controller import Controller, Outcome, end_status

PRUNED = Stop("the pruner", status="pruned")

BY_ITS_SWEEP = "its sweep"  # The reason of a trial that is interrupted, and runs again on a resume.
_TO_RUN_AGAIN = Stop("its sweep, to run again without the files of other trials")
_MOST_FRESH_STARTS = 3
_GIVE_UP_AFTER = 5  # Points with a failure, if no trial has done better yet.
_SAMPLER_PATIENCE = 0.5  # How long a sweep that was told to end waits for the sampler's thread.


@dataclass(frozen=True)
class WaitingTrial:
    """A trial that has its parameters, and no slot yet."""

    entry: JournalEntry
    reruns: int = 0
    fresh_starts: int = 0  # After it had met another trial's files.

    @property
    def number(self) -> int:
        return int(self.entry.record["number"])

    @property
    def params(self) -> dict[str, Any]:
        return params_of(self.entry.record)


@dataclass(frozen=True)
class _RunningTrial:
    drawn: WaitingTrial
    slot: int
    lock: Lock
    objective: Objective
    supervisor: Supervisor
    state: RunState  # The supervisor keeps it up to date.
    evidence: TrialEvidence


class SweepLoop(Controller):
    """Keeps a sweep's slots full, with a `Supervisor` for each trial. It runs on the loop.

    The pruner is asked on the loop too, since a worker waits for its answer. The sampler may be slow, and so
    may the `--storage` database and the deleting of checkpoints. Those run on two other threads.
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
    ) -> None:
        super().__init__(cluster.loop, state.folder)
        self._cluster, self._spec, self._search, self._display = cluster, spec, search, display
        self._limits, self._files = state.budget, files
        self._changed_files: set[str] = set()  # Those that the user has been told of.
        self._sampler, self._writes = TaskQueue(self.loop, "sampler"), TaskQueue(self.loop, "writes")
        search.defer_slow_work(self._sampler.submit, self._writes.submit)
        self._last_writes: Cleanup | None = None
        self._slots, self._has_begun = slots, False
        slots.say, slots.on_change = self._say, self._fill
        self._expected_slots = 0  # Calls of `add_slots` that are still to come.
        self._is_waiting_for_hosts, self._idle_polls = False, 0
        self._seeds, self._planner = state.seeds, Planner(state, search.prunes, state.budget["keep_best"])
        self._waiting = deque(map(WaitingTrial, self._planner.unfinished()))
        self._running: dict[int, _RunningTrial] = {}
        # Points that are enqueued on a resume run even if the sweep has had all of its trials.
        least, trials = self._planner.points_drawn + search.enqueued_left, state.budget["trials"]
        self._most_points: int | None = None if trials is None else max(trials, least)
        self._is_asking = self._is_exhausted = self._is_ending = False
        self._failure: Failure | None = None  # Of the sweep as a whole.
        self._early_failures: dict[int, Failure] = {}  # This launch's by point, until any trial has done better.
        self._fresh_starts: set[int] = set()  # Trials that have ended, and are to run again from nothing.
        self._notes_said: set[str] = set()
        self._has_scores = any(entry.values and not entry.outdated for entry in state.entries.values())
        self._kinds_found = {each["kind"] for each in state.findings}
        self._ignored_values = IgnoredValues(cluster.prepared, spec.options.pass_as)
        self._pruning_metric = state.pruning_metric
        # Trials that have reported already have fixed the metric, since the pruner compares with those reports.
        is_fixed = state.pruning_metric or spec.scrapers() or any(entry.reports for entry in state.entries.values())
        self._metric_finder = MetricFinder(spec.directions[0]) if search.prunes and not is_fixed else None
        swept = None if callable(spec.spaces) else list(swept_names(spec.spaces))
        self._progress = Progress(spec.directions, swept, None, slots.count, deadline=None)
        self._earlier_failure: Failure | None = None  # The first of the launches before this one.
        for entry in state.entries.values():
            if entry.has_ended and not entry.is_elsewhere:
                self._progress.add(entry.status, entry.seconds)
                if entry.error and not self._earlier_failure:
                    self._earlier_failure = Failure.from_json(entry.error, usage=False)
        self._update_progress()

    @property
    def slot_count(self) -> int:
        """How many slots are not given up."""
        return self._slots.count

    @property
    def nodes_in_use(self) -> set[Node]:
        return self._slots.nodes_in_use

    def expect_slots(self) -> None:
        """Do not give up for lack of slots before the next `add_slots`."""
        self._expected_slots += 1

    def add_slots(self, slots: Sequence[LaunchSpec]) -> None:
        self._expected_slots -= 1
        self._slots.add(slots)
        self._progress.slots = self.slot_count
        self._fill()

    def stop(self, request: Stop) -> None:
        if self.has_ended or self.is_stopping:
            return
        if self._is_ending:  # All trials are done, so the outcome stands.
            self._hurry(request)
            return
        self.stop_request = request
        self._display.say(f"stopping, by {request.reason}: no new trial starts; Ctrl-C kills those that run")
        self._interrupt_trials(request.signal)

    def kill(self) -> None:
        for trial in self._running.values():
            trial.supervisor.kill()
        if self._last_writes:
            self._last_writes.kill()

    def send_signal(self, name: str) -> None:
        for trial in self._running.values():
            trial.supervisor.send_signal(name)

    def _wait_to_begin(self) -> None:
        self._slots.want(True)
        if self._slots.waiting_for:
            self.note_waiting(self._slots.waiting_for)
        else:
            self._launch()

    def _begin(self) -> None:
        self._has_begun = True
        self._announce()
        if (seconds := self._seconds_left()) is not None:
            self._progress.deadline = time.monotonic() + seconds
            self._start_time_limit(seconds)
        self._add_trials(self._planner.missing_trials())
        self._delete_beaten_checkpoints()
        self.loop.post(self._fill)

    def _announce(self) -> None:
        for note in self._slots.specs[0].plan.notes:
            self._display.say(f"note: {note}")
        how = f"{describe_search(self._search.sampler)} to {self._spec.describe_objective()}, {self._slots.describe()}"
        self._display.say(f"{self.folder.name}: {how}, in {shown_path(self.folder.path)}")
        self._record({"event": "budget", "budget": self._limits})

    def _seconds_left(self) -> float | None:
        return self._cluster.prepared.job.settings.time_limit

    def _poll(self) -> None:
        self._display.refresh(self._progress)
        # Only at the second poll, since there is a moment between any two trials.
        self._idle_polls = self._idle_polls + 1 if self._slots.waiting_for and not self._running else 0
        if self._idle_polls == 2 and self._has_begun and self._slots.waiting_for:
            self._record({"event": "waiting", "reason": self._slots.waiting_for})
        super()._poll()

    def _on_write_error(self, error: OSError) -> None:
        """End the sweep. Unlike a run's events, its journal is the only record of its trials."""
        self._abort(Failure(None, "OSError", f"cannot write {self.folder.events}: {error.strerror}"))

    def _abort(self, failure: Failure) -> None:
        if self._failure is None:
            self._failure = failure
            # Later, since this may be called while a trial is in the middle of ending.
            self.loop.post(partial(self._interrupt_trials, None))

    def _interrupt_trials(self, number: int | None) -> None:
        # A copy, since a trial that is between two attempts ends at once.
        for trial in list(self._running.values()):
            trial.supervisor.stop(Stop(BY_ITS_SWEEP, number))
        self.loop.post(self._fill)

    # Starting trials.

    @property
    def _is_cut_short(self) -> bool:
        return self.is_stopping or self._failure is not None

    @property
    def _may_draw_more(self) -> bool:
        if self._is_exhausted or (self._most_points is not None and self._planner.points_drawn >= self._most_points):
            return False
        return self._spec.goal is None or not self._progress.reaches(self._spec.goal)

    @property
    def _trials_running(self) -> int:
        return len(self._running)

    @property
    def _has_room(self) -> bool:
        return bool(self._slots.free)

    @property
    def _may_draw_ahead(self) -> bool:
        return self._search.may_draw_ahead

    def _fill(self) -> None:
        """Take the next step, whatever has changed: start trials, ask for a point, or end the sweep."""
        if self._is_ending:
            return
        if self._slots.is_hopeless:
            self._abort(NO_HOSTS_LEFT)
        if not (self._has_begun or self._is_cut_short):
            self._launch()  # It has been given its first devices.
        if self._planner.is_idle and not (self._is_asking or self._may_draw_more or self._is_cut_short):
            self._begin_final()
        has_work = bool(self._waiting) or self._is_asking or self._may_draw_more
        if has_work and not self._is_cut_short:
            self._slots.set_aside_disconnected()
            while self._has_room and self._waiting and not self._is_cut_short:
                self._start_trial(self._waiting.popleft())
            has_use_for_one = self._has_room or (self._may_draw_ahead and not self._waiting)
            if has_use_for_one and self._may_draw_more and not (self._is_asking or self._is_cut_short):
                self._is_asking = True
                self._draw()
            if self._slots.last_lost and not (self._has_slots() or self._is_waiting_for_hosts):
                self._is_waiting_for_hosts = True
                then = partial(self._after_waiting_for_hosts, self._slots.last_lost)
                self._cluster.wait_for_hosts(self._has_slots, self._display.say, then)
        self._slots.want(not self._is_cut_short and bool(self._waiting or self._is_asking or self._may_draw_more))
        if not self._running and (self._is_cut_short or not has_work):
            self._on_idle()

    def _on_idle(self) -> None:
        """Begin to end, now that no trial runs and none is to start."""
        self._is_ending = True
        self._sampler.submit(lambda: None, lambda _: self._wait_for_database())  # After the last `tell`.
        if self._is_cut_short:
            self._hurry(self.stop_request or Stop(BY_ITS_SWEEP))

    def _draw(self) -> None:
        self._sampler.submit(self._search.ask, self._on_drawn, self._on_sampler_error)

    def _on_drawn(self, drawn: tuple[int, dict[str, Any]] | None) -> None:
        self._is_asking = False
        if drawn is None:
            self._is_exhausted = True
        elif not self._is_cut_short:  # Else it is dropped, and a resume draws it again.
            self._add_trials(self._planner.add_point(self._search.record(drawn[0])))
        self._update_progress()
        self._fill()

    def _begin_final(self) -> None:
        if entries := self._planner.final_trials():
            count = len({entry.point for entry in entries})
            self._display.say(f"the search has ended; new finalists: {count}, each with {self._seeds.count} seeds")
            self._add_trials(entries)
            self._update_progress()

    def _add_trials(self, entries: Sequence[JournalEntry]) -> None:
        for entry in entries:
            self._record({"event": "trial-asked", "record": entry.record})
            self._waiting.append(WaitingTrial(entry))

    @property
    def _points_in_all(self) -> int | None:
        points = self._planner.points_drawn if self._is_exhausted else self._search.size
        return min((each for each in (points, self._most_points) if each is not None), default=None)

    def _update_progress(self) -> None:
        points = self._points_in_all
        self._progress.total = None if points is None else self._planner.trials_in_all(points)
        if (best := self._planner.best) and len(self._spec.directions) == 1:
            self._progress.best = as_trial(best.entries[next(iter(best.scores))], self.folder, best.means)

    def _on_sampler_error(self, error: Exception) -> None:
        self._is_asking = False
        if not isinstance(error, UsageError):
            raise error
        self._abort(Failure(None, "UsageError", str(error), usage=True))

    def _has_slots(self) -> bool:
        return bool(self.slot_count or self._expected_slots)

    def _say(self, text: str) -> None:
        if not self._is_ending:
            self._display.say(text)

    def _after_waiting_for_hosts(self, last_lost: Node) -> None:
        self._is_waiting_for_hosts = False
        if not (self._has_slots() or self.is_stopping):
            self._abort(last_lost.failure(last_lost.agent))

    def _start_trial(self, drawn: WaitingTrial) -> None:
        number, folder, slot = drawn.number, trial_folder(self.folder, drawn.number), self._slots.free[0]
        try:
            record, environment = drawn.entry.record, self._cluster.prepared.environment
            spec = trial_spec(self._slots.specs[slot], self._spec, folder, record, environment)
            earlier = read_state(folder) if folder.exists() else RunState(folder, "pending")
            lock = open_trial(folder, spec, self._spec, record)
            if earlier.attempts:
                spec = with_time_left(spec, folder)
            objective, evidence = self._new_objective(drawn), TrialEvidence()
            objective.remember(earlier.metrics)
            observer = Observer(
                on_metrics=objective.on_metrics,
                on_swept_values=evidence.add,
                on_finding=partial(self._on_finding, folder.name),
                on_chief_lines=partial(self._scrape, number, objective) if objective.scrapers else None,
                on_files_changed=partial(self._on_files_changed, folder.name),
                on_warning=lambda text: self._say_once(text, f"warning: {text}"),
                conclude=partial(self._conclude_trial, number),
                on_end=partial(self._on_trial_end, number),
            )
            supervisor = Supervisor(
                self._cluster.agents, folder, spec, None, self._replan_trial, earlier, self._files, observer
            )
            if self._files.running:
                self._files.has_neighbours |= {*self._files.running, folder.path.name}
            self._files.running.add(folder.path.name)
            supervisor.start()
        except UsageError as error:
            self._abort(Failure(None, "UsageError", str(error), usage=True))
            return
        except OSError as error:
            self._abort(Failure(None, "OSError", f"cannot write in {self.folder.path}: {error.strerror}"))
            return
        self._slots.free.popleft()
        self._running[number] = _RunningTrial(drawn, slot, lock, objective, supervisor, earlier, evidence)
        hosts = ",".join(each.hardware.host for each in spec.allocations)
        devices = ",".join(gpu.name for each in spec.allocations for gpu in each.hardware.gpus)
        self._progress.active[number] = Active(folder.name, drawn.params, devices)
        self._record({"event": "trial-started", "number": number, "slot": slot, "host": hosts, "devices": devices})

    def _new_objective(self, drawn: WaitingTrial) -> Objective:
        on_value, earlier = partial(self._on_value, drawn.number), drawn.entry.reports
        if self._metric_finder:
            return Objective(
                self._spec, on_value, earlier, may_follow="none" if self._search.compares_trials else "only"
            )
        objective = Objective(self._spec, on_value, earlier)
        if self._pruning_metric:
            objective.follow(self._pruning_metric)
        return objective

    def _replan_trial(self, spec: LaunchSpec, then: Callable[[LaunchSpec | None], None]) -> None:
        """Plan a trial's restart in its own slot, if that slot's nodes are there or can be reconnected."""
        nodes = spec.nodes
        if spec.lease:  # A new agent would not hold its devices.
            then(spec if spec.lease.is_intact else None)
            return
        self._cluster.reconnect(nodes, lambda: then(None if any(node.is_given_up for node in nodes) else spec))

    # Following trials.

    def _scrape(self, number: int, objective: Objective, lines: bytes) -> None:
        """On a reader thread: look for the objective in what a trial printed."""
        for found in objective.find_in(lines):
            self.loop.post(partial(objective.on_printed, found))
            if found.index is not None:
                self.loop.post(partial(self._record_printed, number, found.index, found.values))

    def _record_printed(self, number: int, index: int, values: Sequence[float]) -> None:
        if trial := self._running.get(number):
            trial.supervisor.record_printed((self._spec.options.metric or ["value"])[index], values)

    def _on_finding(self, label: str, finding: Finding) -> None:
        """The sweep has the first of each kind, and each trial its own."""
        if finding["kind"] not in self._kinds_found:
            self._kinds_found.add(finding["kind"])
            self._record(event := cast("FindingEvent", {"event": "finding", "trial": label, **finding}))
            self._display.say(finding_line(event))
            self.on_finding(event)

    def _on_files_changed(self, label: str, files: list[str]) -> None:
        if new := [name for name in files if name not in self._changed_files]:
            self._changed_files.update(new)
            self._display.say(f"note: from {label} on, trials read {some_of(new)}, which changed after the command")

    def _on_value(self, number: int, step: int, value: float) -> None:
        trial = self._running.get(number)
        if trial is None or trial.drawn.entry.has_ended or trial.supervisor.stop_request is PRUNED:
            return
        if self._report(number, step, value):
            trial.supervisor.stop(PRUNED)

    def _report(self, number: int, step: int, value: float) -> bool:
        """Record a running trial's value, and return whether to prune it."""
        self._progress.active[number].last_value = value
        self._record({"event": "trial-report", "number": number, "step": step, "value": value})
        entry = self._running[number].drawn.entry
        entry.reports[step] = value
        return self._planner.is_searching(number) and self._search.report(entry.point, step, value)

    def _look_for_pruning_metric(self, finder: MetricFinder, finished: FinishedTrial) -> None:
        """Learn from a trial that is about to end. Once the metric is known, the pruner gets its earlier values."""
        had_enough = len(finder.trials) >= ENOUGH_TRIALS
        if (name := finder.add(finished)) is None:
            if not had_enough and len(finder.trials) == ENOUGH_TRIALS:
                self._display.say(
                    "warning: nothing is pruned so far, since no logged metric rises and falls with the result; "
                    "log one that does, or name the objective with --metric"
                )
            return
        self._pruning_metric, self._metric_finder = name, None
        self._record({"event": "pruning-metric", "name": name})
        self._display.say(f'note: the pruner follows "{name}", as the result does; --metric names another objective')
        for trial in finder.trials:
            if trial is not finished:
                reports = dict(trial.curves.get(name, ()))
                self._search.report_late(trial.point, reports)
                for step, value in reports.items():
                    self._record({"event": "trial-report", "number": trial.number, "step": step, "value": value})
        self._follow(name)

    def _follow(self, name: str) -> None:
        # A trial is pruned only within a call of `hostler.log`, so these answers are not acted on.
        for number, running in self._running.items():
            for step, value in running.objective.follow(name):
                self._report(number, step, value)

    # Ending trials.

    @property
    def _has_gone_well(self) -> bool:
        """Tell whether any trial has ended other than by failing."""
        return self._progress.counts.total() > self._progress.counts["failed"]

    def _has_any_begun(self) -> bool:
        return self._has_gone_well or has_any_trial_begun(self.folder)

    def _conclude_trial(self, number: int, outcome: Outcome) -> Outcome:
        """Journal a trial's end, and return the outcome for its own folder. `resume` trusts the journal."""
        trial, failure = self._running[number], outcome.failure
        if self._should_rerun(failure, trial.drawn):
            self._waiting.appendleft(dataclasses.replace(trial.drawn, reruns=trial.drawn.reruns + 1))
            return dataclasses.replace(outcome, status="stopped")
        if failure and failure.type == WRONG_FILE:  # No other trial would fare better.
            self._abort(failure)
            return outcome
        if self._must_start_afresh(trial, outcome):
            self._fresh_starts.add(number)
            trial.supervisor.note_discarded()
            return dataclasses.replace(outcome, status="stopped", failure=None, stop=_TO_RUN_AGAIN)
        for name in trial.supervisor.files.inputs_from_trials:
            self._say_once(
                f"input {name}",
                f"note: trials share {name}, which one of them has made, as if it were a download; "
                "if it depends on the parameters, put them in its name",
            )
        for name in trial.supervisor.files.databases_apart:
            self._say_once(
                f"database {name}",
                f"note: several trials have made {name}, so some have their own in project-outputs/; "
                "to have them share one, create it before the sweep",
            )
        # Refused arguments mean that the sweep is wrong, unless another trial's were accepted or still may be.
        if failure and _is_refusal(outcome) and self._trials_running == 1 and not self._has_any_begun():
            self._abort(failure)
            return outcome
        if failure is None and outcome.stop and outcome.stop.reason == BY_ITS_SWEEP:
            return outcome
        if failure and self._spec.options.pass_as in (None, "flags") and self._spec.command is None:
            outcome = dataclasses.replace(outcome, failure=with_switches_hint(failure, trial.drawn.params))
        values = None
        if outcome.status in ("succeeded", "stopped"):
            values, no_score = self._score(trial, outcome)
            if mistake := self._mistake_shown_by(trial, outcome, values):
                no_score, values = Failure(None, "UsageError", mistake, usage=True, explained=True), None
                self._abort(no_score)
            if no_score:
                outcome = dataclasses.replace(outcome, status="failed", failure=no_score)
        if self._metric_finder and values and trial.objective.curves and self._planner.is_searching(number):
            finished = FinishedTrial(number, values[0], trial.objective.curves, trial.drawn.entry.point)
            self._look_for_pruning_metric(self._metric_finder, finished)
        self._tell(trial, outcome, values)
        return outcome

    def _should_rerun(self, failure: Failure | None, drawn: WaitingTrial) -> bool:
        return should_rerun_trial(failure, drawn.reruns)

    def _mistake_shown_by(self, trial: _RunningTrial, outcome: Outcome, values: list[float] | None) -> str | None:
        """Return why no trial of this sweep would give a right score, if this one has shown that."""
        if outcome.stop and not values:  # It may not have got as far as reading its arguments.
            return None
        if values and not self._spec.has_direction and (name := trial.objective.score_behind(values[0])):
            return (
                f'the objective turns out to be "{name}", for which higher is better, and the sweep was to minimize '
                "it; give --maximize, or --directions min if lower is better"
            )
        return self._ignored_values.judge(trial.evidence, trial.drawn.params, values)

    def _must_start_afresh(self, trial: _RunningTrial, outcome: Outcome) -> bool:
        """Tell whether a trial may have gone by another's files, as one that finds its work done and gives no score."""
        if trial.drawn.fresh_starts >= _MOST_FRESH_STARTS:
            return False
        if outcome.failure:
            return outcome.failure.type == MET_ANOTHER_TRIAL
        if outcome.stop or not trial.supervisor.files.has_seen_another_trial or not self._has_scores:
            return False
        return trial.objective.final(outcome.result, outcome.scores)[0] is None

    def _score(self, trial: _RunningTrial, outcome: Outcome) -> tuple[list[float] | None, Failure | None]:
        """Return a trial's objective values, or the failure of having none."""
        folder, score = trial.supervisor.folder, self._spec.options.score
        # The folder has the values of earlier launches too, and tells which of them a restart went back over.
        log = read_metric_log(folder) if is_mean(score) else None
        values, problem = trial.objective.final(outcome.result, outcome.scores, log)
        if values is None and problem is None:
            advice = "it gave no objective: return a number, or name a metric with --metric"
            # A grid or a random search needs no objective to run its trials.
            if outcome.stop or self._search.sampler not in ("random", *LISTING_SAMPLERS):
                problem = advice
            else:
                self._say_once("unranked", f"note: {folder.name} cannot be ranked; {advice}")
        if score not in (None, "last") and trial.objective.is_from_result:
            self._say_once("score", f"warning: the result is the score; for --score {score}, name a logged --metric")
        if (
            self._spec.has_default_metric
            and values
            and len(outcome.scores) == 1
            and outcome.scores[0] not in (None, *values)
        ):
            self._say_once(
                "default",
                f"note: trials are ranked by the default metric {self._spec.options.metric[0]}, and not by what they "
                "return; --metric result ranks by that",
            )
        if problem is None:
            return values, None
        if outcome.stop:
            problem = f"it was stopped by {outcome.stop.reason}, and {problem}"
        host = self._slots.specs[trial.slot].allocations[0].hardware.host
        return None, Failure(0, "NoScore", problem, details={"host": host, "log": str(folder.log("worker-0"))})

    def _tell(self, trial: _RunningTrial, outcome: Outcome, values: list[float] | None) -> None:
        entry, ending = trial.drawn.entry, outcome.event()
        event: TrialEndedEvent = {
            "event": "trial-ended",
            "number": trial.drawn.number,
            "status": ending["status"],
            "values": values,
            "error": ending["error"],
            "reason": ending["reason"],
            "seconds": round(outcome.seconds, 3),
            "metrics": to_json(trial.objective.last_printed | trial.state.metrics),
        }
        if trial.evidence.changed:
            event["changed"] = to_json({name: value for name, (value, _) in trial.evidence.changed.items()})
        self._record(event)
        self._take_ending(event)
        self._add_trials(self._planner.missing_trials())
        self._update_progress()
        self._display.trial_ended(self._progress, as_trial(entry, self.folder), entry.note())
        # Refused arguments fail at once, so five such failures do not end a sweep while a trial still trains.
        if outcome.failure and not self._has_gone_well and not (_is_refusal(outcome) and self._has_any_begun()):
            self._early_failures.setdefault(entry.point, outcome.failure)
            if len(self._early_failures) >= _GIVE_UP_AFTER:
                self._abort(next(iter(self._early_failures.values())))

    def _take_ending(self, event: TrialEndedEvent) -> None:
        if (result := self._planner.end_trial(event)) and not result.is_final:
            self._tell_sampler(result)
        self._has_scores |= bool(event["values"])
        self._progress.add(event["status"], event["seconds"])

    def _tell_sampler(self, result: Result) -> None:
        ranks, directions = self._planner.mean_ranks(), self._spec.directions
        result.mean_rank = ranks.get(result.point)
        point = history_of(result, directions)
        self._search.tell(point.number, point.status, point.values)
        if ranks:
            self._search.rescore({number: costs([rank], directions)[0] for number, rank in ranks.items()})

    def _on_trial_end(self, number: int) -> None:
        if number in self._fresh_starts:
            self._fresh_starts.remove(number)
            trial = self._running[number]
            name = trial.supervisor.folder.name
            self._say_once("afresh", f"note: {name} has met another trial's files, and runs again without them")
            self._writes.submit(partial(_discard, trial), partial(self._start_afresh, number))
            return
        trial = self._running.pop(number)
        trial.lock.release()
        self._files.running.discard(name := trial.supervisor.folder.path.name)
        self._files.has_neighbours.discard(name)
        del self._progress.active[number]
        self._delete_beaten_checkpoints()
        self._slots.give_back(trial.slot)
        self.loop.post(self._fill)

    def _start_afresh(self, number: int, appended: list[str]) -> None:
        drawn, name = self._running[number].drawn, self._running[number].supervisor.folder.name
        if appended:  # Its lines cannot be told from those of other writers.
            self._say(f"warning: {name} runs again, and any lines that it has added to {some_of(appended)} stay there")
        drawn.entry.reports.clear()
        self._waiting.appendleft(dataclasses.replace(drawn, fresh_starts=drawn.fresh_starts + 1))
        self._on_trial_end(number)

    def _delete_beaten_checkpoints(self) -> None:
        for entry in self._planner.take_beaten():
            self._writes.submit(partial(delete_checkpoints, entry.folder(self.folder)))

    def _say_once(self, topic: str, text: str) -> None:
        if topic not in self._notes_said:
            self._notes_said.add(topic)
            self._display.say(text)

    def _hurry(self, request: Stop) -> None:
        """Stop waiting for the sampler soon, and say so if the database is waited for."""
        if self._last_writes:
            self._last_writes.stop(request)
        else:
            self._set_timer("sampler", _SAMPLER_PATIENCE, partial(self._wait_for_database, request))

    def _wait_for_database(self, request: Stop | None = None) -> None:
        if self._last_writes is None:
            self._last_writes = Cleanup(self.loop, self._writes, (), self._display.say, self._end)
            self._last_writes.start()
        if request:
            self._last_writes.stop(request)

    def _end(self) -> None:
        if self._last_writes and self._last_writes.was_given_up and self._search.has_database:
            self._display.say(f"warning: --storage lacks some results; `{self.folder.command('resume')}` adds them")
        stop, failure = self.stop_request, self._failure
        if not (failure or stop or self._has_gone_well):
            failure = next(iter(self._early_failures.values()), self._earlier_failure)
        if failure:
            failure = failure.with_details({"host": os.uname().nodename})
        if stop is TIME_LIMIT and self._progress.counts.total() == self._progress.total:
            stop = None  # It had done all of its trials.
        self._finish(Outcome(end_status(stop, failure), stop, failure))
        if self._failure and not failure:  # The last event could not be written.
            self.outcome = Outcome("failed", stop, self._failure)
        self._display.close()


def _discard(trial: _RunningTrial) -> list[str]:
    """Delete what a trial has made, so that it resumes from none of it. Return the files that it has appended to."""
    trial.supervisor.files.discard(is_second_time=trial.drawn.fresh_starts > 0)
    delete_checkpoints(trial.supervisor.folder)
    return trial.supervisor.files.appended()


def _is_refusal(outcome: Outcome) -> bool:
    """Tell whether a trial failed because its target does not take its arguments."""
    return bool(outcome.failure and outcome.failure.usage and not outcome.has_begun)
