"""The controller of one run or trial: its attempts, its limits, and its record."""

from __future__ import annotations

import dataclasses
import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import cast

from hostler._core.cluster.agent_connection import Agents
from hostler._core.cluster.event_loop import TaskQueue
from hostler._core.cluster.failures import GROWING, NO_HOSTS_LEFT, Failure
from hostler._core.cluster.launch_spec import LaunchSpec
from hostler._core.job.hardware import devices_text
from hostler._core.job.hosts import LOCAL_HOST
from hostler._core.job.text import some_of
from hostler._core.options.durations import format_duration
from hostler._core.protocol import messages
from hostler._core.protocol.endings import Stop, error_line
from hostler._core.protocol.events import AttemptEvent, Event, FindingEvent, LoopEvent, PlannedWorker
from hostler._core.protocol.findings import Finding, finding_line
from hostler._core.protocol.messages import INITIAL_STATE_KEY
from hostler._core.store.events import unpack_metrics
from hostler._core.store.files import shown_path
from hostler._core.store.folder import Folder
from hostler._core.store.layout import STACKS_REQUEST
from hostler._core.store.secrets import scrubber
from hostler._core.store.state import RunState, starts_over, write_summary
from hostler._core.supervisor.attempt import Attempt, AttemptResult, RunContext
from hostler._core.supervisor.cleanup import Cleanup
from hostler._core.supervisor.files import MET_ANOTHER_TRIAL, RunFiles, SharedFiles
from hostler._core.supervisor.metrics import MetricRecorder, Metrics
from hostler._core.supervisor.mirrors import RunMirrors
from hostler._core.supervisor.restarts import counts_as_progress, pause_before_restart, should_restart_attempt
from hostler._core.supervisor.scraping import PRINTED_FORMS, STEP, printed_metrics, scrapers_by_name
from hostler._core.supervisor.stacks import write_reply
from hostler._core.workload.console import Console
from hostler._core.workload.controller import Controller, Outcome, end_status

_EVENTS_PER_SUMMARY = 5000
_EVENTS_WORTH_A_SUMMARY = 30  # At the end, so that `ls` need not read them.
_SIGTERM_SECONDS = 0.05  # How much later than a worker we may hear of a scheduler's SIGTERM.
_INITIAL_IS_UNREAD = (
    "the code never read the checkpoint of --init-from, and so did not start from it. hostler.restore() reads only "
    "what hostler.checkpoint saved, context().latest_checkpoint also a checkpoint_folder, and Trainer, Lightning and "
    "Keras each their own"
)

# Gets the spec of the attempt that failed, and calls back on the loop with that of the next, or with None.
Replan = Callable[[LaunchSpec, Callable[[LaunchSpec | None], None]], None]


@dataclass(frozen=True)
class Observer:
    """How a sweep follows one of its trials. All but `on_chief_lines` are called on the loop."""

    on_metrics: Callable[[Metrics], None] | None = None
    on_chief_lines: Callable[[bytes], None] | None = None  # Complete lines of output, on the reader thread.
    on_swept_values: Callable[[messages.SweptValuesSeen], None] = lambda seen: None
    on_finding: Callable[[Finding], None] = lambda finding: None
    on_files_changed: Callable[[list[str]], None] = lambda files: None
    on_warning: Callable[[str], None] | None = None
    conclude: Callable[[Outcome], Outcome] = lambda outcome: outcome  # Returns the outcome that is recorded.
    on_end: Callable[[], None] = lambda: None


class Supervisor(Controller):
    """Runs attempts until one ends the run. `RunWorkload` makes one for a run, and `SweepLoop` one for each trial.

    It is always in one of three states: an attempt runs, the clean-up after it runs, or the next is being prepared,
    by a pause, `replan` and the copying of files. Without a console it prints nothing.
    """

    def __init__(
        self,
        agents: Agents,
        folder: Folder,
        spec: LaunchSpec,
        console: Console | None,
        replan: Replan,
        earlier: RunState,
        files: SharedFiles,
        observer: Observer | None = None,
    ) -> None:
        super().__init__(agents.loop, folder)
        self._spec, self._console, self._replan = spec, console, replan
        self._watches_its_place = not spec.is_trial
        self.files, self._observer = RunFiles(folder, files), observer or Observer()
        self._scrapers = scrapers_by_name(spec.plan.job.printed_metrics, spec.plan.job.metric_regex)
        self._settings = spec.plan.job.settings
        self._restarts, self._last_restart = earlier.attempts, earlier.attempts + self._settings.restarts
        self._metrics = MetricRecorder(self._record, folder.path / "tensorboard")
        self._run = RunContext(
            agents,
            folder,
            console,
            TaskQueue(agents.loop, "disk"),
            self._record,
            self._say,
            self._observer.on_warning or (lambda text: self._say(f"warning: {text}")),
            partial(self._start_time_limit, self._settings.time_limit),
            self._on_metrics,
            self._on_loop,
            self._on_finding,
            self._observer.on_swept_values,
            self._scrape if self._scrapers else self._observer.on_chief_lines,
            self.files,
            self._on_write_error,
            dict(earlier.integration_states),
            earlier.saved_files,
        )
        self._state, self._events_since_summary = earlier, 0
        self._mirrors = RunMirrors(agents.loop, folder, spec.is_trial, self._say)
        self._failures_without_progress = 0
        self._attempt: Attempt | None = None
        self._cleanup: Cleanup | None = None
        self._last_result = AttemptResult()
        self._has_begun, self._is_recorded = False, True
        self._late_stop: Stop | None = None  # One that came when the attempt's code had ended already.
        self._is_preparing = self._has_attempted = False
        self._void: Failure | None = None  # Why the last attempt does not count, for its files.
        self._said: set[str] = set()
        self._began = time.monotonic()

    def stop(self, request: Stop) -> None:
        if self.has_ended:
            return
        if self._cleanup:
            self._late_stop = request
            self._cleanup.stop(request)
        elif self.is_stopping:
            return
        elif self._attempt is None:
            self._note_stop(request)
            if not self._is_preparing:
                self._end(None)
        elif self._attempt.gang.has_finished:
            if self._late_stop is None:
                self._set_timer("exit", self._settings.grace, self._attempt.gang.kill)
            self._late_stop = request
        else:
            self._attempt.gang.stop(request)
            self._note_stop(request)
            grace = format_duration(self._settings.grace)
            self._say(f"stopping, by {request.reason}; killing in {grace}, or at Ctrl-C")

    def kill(self) -> None:
        if self._attempt:
            self._attempt.gang.kill()
        elif self._cleanup:
            self._cleanup.kill()

    def send_signal(self, name: str) -> None:
        if self._attempt:
            self._attempt.send_signal(name)

    def note_discarded(self) -> None:
        self._record({"event": "discarded"})

    def record_printed(self, name: str, values: Sequence[float]) -> None:
        """Record the values of a metric that a sweep has read from this trial's output."""
        for value in values:
            self._metrics.add(Metrics(0, None, {name: value}, "printed"))

    def grow(self) -> None:
        """Have the attempt that runs give way, after its next checkpoint, to one that `replan` puts on more hosts."""
        if self._attempt:
            self._attempt.end_after_next_checkpoint()

    def _wait_to_begin(self) -> None:
        if self._spec.awaits_devices:
            self._replan(self._spec, self._on_devices)
        else:
            self._launch()

    def _on_devices(self, spec: LaunchSpec | None) -> None:
        if spec is None:
            self._end(NO_HOSTS_LEFT)
        else:
            self._spec = spec
            self._launch()

    def _begin(self) -> None:
        self._began = time.monotonic()
        self._announce()
        # A trial's time limit starts with its first worker, so that it does not pay for the template's imports.
        if not self._spec.is_trial:
            self._start_time_limit(self._settings.time_limit)
        self._prepare_attempt()

    def _poll(self) -> None:
        super()._poll()  # It has also refreshed what NFS knows of the folder.
        with suppress(OSError):
            if (request := self.folder.path / STACKS_REQUEST).exists():
                request.unlink()
                read = self._attempt.read_stacks if self._attempt else dict
                TaskQueue(self.loop, "stacks").submit(lambda: write_reply(self.folder, read()))

    def _announce(self) -> None:
        if self._console is None:
            return
        workers = self._spec.plan.workers
        text = "1 worker" if len(workers) == 1 else f"{len(workers)} workers"
        text += f" on {self._devices()}"
        if self._spec.lease and len(self._spec.nodes) == 1 and (host := self._spec.nodes[0].host) is not LOCAL_HOST:
            text += f" of {host.name}"
        if self._spec.steps():
            text += ", from a warm template"
        self._console.say(f"{self.folder.name}: {text}, in {shown_path(self.folder.path)}")
        if self._spec.preload.note:
            self._console.explain(f"not all is preloaded: {self._spec.preload.note}")

    def _devices(self) -> str:
        return devices_text(self._spec.devices())

    def _prepare_attempt(self) -> None:
        self._mirrors.begin_attempt(self._spec.nodes, self._prepare_files)

    def _prepare_files(self, problem: str | None) -> None:
        if self.has_ended:  # It was stopped while files were being copied.
            return
        if problem:
            self._end(Failure(None, "OSError", problem))
        elif self.files.plan(self._spec, is_first=not self._restarts):
            self._is_preparing = True
            self._run.disk.submit(partial(self.files.before, self._has_attempted), self._start_attempt)
        else:
            self._start_attempt(None)

    def _start_attempt(self, refusal: Failure | None) -> None:
        self._is_preparing = False
        if self.is_stopping:  # Its working copy must not stay.
            self._run.disk.submit(self.files.after, lambda _: self._end(None))
            return
        if refusal:
            self._end(refusal)
            return
        self._has_attempted = True
        self._attempt_began = time.monotonic()
        hosts = [allocation.hardware.host for allocation in self._spec.allocations]
        workers: list[PlannedWorker] = [
            {"rank": each.rank, "role": each.role, "index": each.index, "host": hosts[each.node]}
            for each in self._spec.plan.workers
        ]
        event: AttemptEvent = {"event": "attempt", "workers": workers, "note": self._spec.preload.note}
        event["devices"] = self._devices()
        if self._restarts and self._settings.resume_args:
            event["resume_args"] = self._settings.resume_args
        self._record(event)
        self._attempt = Attempt(self._run, self._spec, self._restarts, self._on_workers_gone)
        self._attempt.start()
        self.files.keep_updated(partial(self.loop.post, partial(self._end_void_attempt, self._attempt)))
        if self._restarts and starts_over(self._spec.plan.job, self.folder, self._run.integration_states):
            self._say(
                "note: the script starts over, since it has no checkpoint"
                if self._settings.resumable
                else "note: the script starts over, unless it resumes by itself, since Hostler knows of nothing that "
                "it saved; --resumable saves a PyTorch script's loop, and --resume-args gives it arguments for resuming"
            )

    def _end_void_attempt(self, attempt: Attempt) -> None:
        if attempt is self._attempt:  # The record has the reason.
            attempt.gang.cut_short(Failure(None, MET_ANOTHER_TRIAL, "its files have become wrong", explained=True))

    def _note_changed_files(self) -> None:
        if files := [name for name in self.files.changed if name not in self._state.changed_files]:
            self._record({"event": "files-changed", "files": files})
            self._say(f"note: it has read {some_of(files)}, which changed after the command")
            self._observer.on_files_changed(files)
        for name in self.files.databases_apart:
            self._say(f"note: {name} was made by another program meanwhile, so this run's is in its project-outputs/")

    def _scrape(self, lines: bytes) -> None:
        """On a reader thread: look for the metrics of `--metric` in what the chief printed."""
        for step, values in printed_metrics(self._scrapers, lines):
            self.loop.post(partial(self._on_metrics, Metrics(0, step, values, "printed")))

    def _on_workers_gone(self, result: AttemptResult) -> None:
        if self.is_stopping or not any(node.signals_workers for node in self._spec.nodes):
            self._on_attempt_ended(result)
        else:
            self.loop.call_later(_SIGTERM_SECONDS, partial(self._end_attempt_under_scheduler, result))

    def _end_attempt_under_scheduler(self, result: AttemptResult) -> None:
        """Count an attempt as stopped if the scheduler's SIGTERM may have ended it.

        A scheduler signals a job's processes one by one, so code with its own handler can exit, with any status, before
        the launcher has heard. To continue a finished run is less harm than to call an unfinished one a success.
        """
        if (request := self.stop_request or self._late_stop) and request.signal == signal.SIGTERM:
            if not self.is_stopping:
                self._note_stop(request)
            result = dataclasses.replace(result, failure=None)
        self._on_attempt_ended(result)

    def _on_attempt_ended(self, result: AttemptResult) -> None:
        self._attempt, self._last_result = None, result
        self._has_begun |= result.has_begun
        self._mirrors.end_attempt()
        has_progressed = counts_as_progress(result.has_saved, time.monotonic() - self._attempt_began)
        self._failures_without_progress = 1 if has_progressed else self._failures_without_progress + 1
        if result.failure and result.failure.type == GROWING.type:
            self._last_restart += 1  # It uses up none of `--restarts`.
        elif result.failure:
            self._record({"event": "failure", "time": time.time(), **result.failure.to_json()})
        goes_on, copies = self._is_restart_due(result.failure), self._mirrors.current
        self._cleanup = Cleanup(self.loop, self._run.disk, copies, self._say, self._on_cleaned_up, goes_on)
        self._cleanup.start(self._settle_files, partial(self._judge_files, result.failure))
        if request := self.stop_request or self._late_stop:
            self._cleanup.stop(request)

    def _settle_files(self) -> None:
        """On the disk's thread."""
        if self.folder.checkpoints.path.exists():
            self.folder.checkpoints.discard_drafts()
        self.files.after()

    def _judge_files(self, failure: Failure | None) -> None:
        """On the disk's thread. A failure that a restart may mend does not yet count against the files."""
        self._void = self.files.judge(
            has_failed=bool(failure) and not self._is_restart_due(failure) and not self.is_stopping
        )

    def _on_cleaned_up(self) -> None:
        assert self._cleanup
        was_given_up, left_behind, self._cleanup = self._cleanup.was_given_up, self._cleanup.failure, None
        failure, self._void = self._void or self._last_result.failure, None
        self._note_changed_files()
        if not (failure or self.stop_request):
            failure = left_behind  # Its results may be among those files.
        is_restart_due = self._is_restart_due(failure)
        # A late stop counts only if it has cost the run something: a restart, or its files.
        if self._late_stop and not self.is_stopping and (is_restart_due or was_given_up):
            self._note_stop(self._late_stop)
            self._end(None if is_restart_due else failure)
        elif failure and is_restart_due:
            pause = pause_before_restart(self._failures_without_progress)
            self._set_timer("restart", pause, partial(self._replan, self._spec, partial(self._restart, failure)))
        else:
            self._end(None if failure and failure.type == GROWING.type else failure)

    def _is_restart_due(self, failure: Failure | None) -> bool:
        return should_restart_attempt(failure, self.stop_request, self._last_restart - self._restarts)

    def _restart(self, failure: Failure, spec: LaunchSpec | None) -> None:
        if self.has_ended:  # It was stopped while hosts were being reconnected.
            return
        if spec is None:
            self._end(failure)
            return
        self._spec = spec
        self._restarts += 1
        self._prepare_attempt()
        if failure.type == GROWING.type:
            self._say(f"going on from the last checkpoint, with {len(spec.plan.workers)} workers")
            return
        who = "the run" if failure.rank is None else f"rank {failure.rank}"
        self._say(f"{who} failed ({error_line(failure.to_json())}); restart {self._restarts} of {self._last_restart}")

    def _end(self, failure: Failure | None) -> None:
        self._mirrors.end_attempt()
        self._flush()
        is_unread = self._spec.plan.job.init_from and INITIAL_STATE_KEY not in self._run.integration_states
        if is_unread and not (failure or self.stop_request):
            failure = Failure(None, "UsageError", _INITIAL_IS_UNREAD, usage=True)
        failure = failure and failure.with_details({"host": os.uname().nodename})
        unseen = [name for name in self._scrapers if name != STEP and not self._metrics.has(name)]
        if unseen and not (failure or self.stop_request):
            self._say(f'warning: the output had no value for "{unseen[0]}"; {PRINTED_FORMS}')
        stop, last, seconds = self.stop_request, self._last_result, time.monotonic() - self._began
        outcome = Outcome(end_status(stop, failure), stop, failure, self._has_begun, last.result, last.scores, seconds)
        self._finish(self._observer.conclude(dataclasses.replace(outcome, pickled_result=last.pickled_result)))
        self.outcome = dataclasses.replace(self.outcome, is_recorded=self._is_recorded)
        if self._events_since_summary >= _EVENTS_WORTH_A_SUMMARY and self._is_recorded:
            write_summary(self._state)
        # With other hosts, copying their files back may yet fail.
        if self.outcome.status == "succeeded" and not self._mirrors.current:
            self.folder.delete_what_only_resumes_read()
        self._observer.on_end()

    def _note_stop(self, request: Stop) -> None:
        self.stop_request = request
        self._record({"event": "stopping", "reason": request.reason})

    def _on_metrics(self, metrics: Metrics) -> None:
        self._metrics.add(metrics)
        if self._attempt and metrics.rank == 0:
            self._attempt.watch.on_metrics(metrics.step, metrics.values)
        if self._observer.on_metrics:
            self._observer.on_metrics(metrics)

    def _on_loop(self, event: LoopEvent) -> None:
        self._record(event)
        if self._observer.on_metrics:
            self._observer.on_metrics(Metrics(0, event["step"], unpack_metrics(event["values"]), "loop"))

    def _on_finding(self, finding: Finding) -> None:
        """Each kind is made once in a run."""
        if all(each["kind"] != finding["kind"] for each in self._state.findings) and finding["kind"] not in self._said:
            self._said.add(finding["kind"])
            finding = scrubber(self.folder.path)(finding)
            self._record(cast("FindingEvent", {"event": "finding", **finding}))
            self._say(finding_line(finding))
            self._observer.on_finding(finding)
            if self._attempt and not self._attempt.watch.is_closed:  # Else the notice of the ending has it.
                self.on_finding(finding)

    def _flush(self) -> None:
        super()._flush()
        self._metrics.flush()

    def _on_recorded(self, event: Event) -> None:
        self._state.take(event)
        if event["event"] == "checkpoint":
            self._mirrors.fetch_soon()  # A restart from it must find the files that were written before it.
        self._events_since_summary += 1
        if self._events_since_summary >= _EVENTS_PER_SUMMARY and event["event"] in ("metrics", "loop"):
            self._events_since_summary = 0
            self._flush()
            if self._is_recorded:
                write_summary(self._state)

    def _on_write_error(self, error: OSError) -> None:
        self._is_recorded = False
        where = shown_path(self.folder.path)
        self._say(f"warning: cannot write in {where}: {error.strerror}; the run goes on, but its record is incomplete")

    def _say(self, text: str) -> None:
        """Say something, unless it has been said before."""
        if self._console and text not in self._said:
            self._said.add(text)
            self._console.say(text)
