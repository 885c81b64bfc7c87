"""The life of every run and sweep: one loop, over one class for each state.

    Checking --> Creating, or Reopening --+--> Starting --> WaitingForDevices --> Running --> CopyingBack --> Ending
    (a command)                           +--> Submitted, or Relayed --> Following
                                          +--> Detached
                                          +--> Postponed --+--> WaitingForRuns --> Acquiring --+--> Starting ...
                                                           |                         ^  |      +--> Submitted ...
    TakenOver ---------------------------------------------+                         |  v
    (in the background, or in a scheduler's job)                                WaitingForHosts

A wait that is stopped goes straight to `Ending`. `_advance` has the steps that follow an error.

`Submitted`, `Relayed` and `Detached` pass the request on to another process, which runs this same loop from
`launcher_main.py`. That begins at `TakenOver`, or on the host of `--via` at `Checking`. A `Workload` supplies what
differs between a run and a sweep. Everything here runs on the caller's thread.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

from hostler._core.backends.base import Submitter, interrupts
from hostler._core.backends.registry import note_ignored_options
from hostler._core.cluster.cluster import Cluster
from hostler._core.cluster.failures import Failure
from hostler._core.cluster.prepared_job import PreparedJob
from hostler._core.errors import UnavailableError, UsageError
from hostler._core.experiment.model_folder import drop_if_unused, holding_model, model_of
from hostler._core.notices.sending import FindingNotice
from hostler._core.project.provenance import provenance
from hostler._core.protocol.endings import CLOSED_OUTPUT
from hostler._core.start import chains, copies, hosts, waiting
from hostler._core.start.request import LaunchRequest, detach
from hostler._core.store.events import append_event
from hostler._core.store.folder import Folder, add_tags
from hostler._core.store.secrets import refuse_stand_ins
from hostler._core.tracking.tracker import tracking
from hostler._core.workload.base import LaunchContext
from hostler._core.workload.console import Console
from hostler._core.workload.controller import Controller, Outcome
from hostler._core.workload.signals import Signals, pass_on

_RETRY_SECONDS = 10.0  # For a job under `--queue`, when none of its hosts can be reached.


def perform(request: LaunchRequest) -> tuple[Folder, Outcome]:
    """Take a request through its states. Return when the workload has ended, or has been left to another process."""
    state: State | Outcome = Checking() if request.origin in ("command", "via") else TakenOver()
    launch = Launch(request)
    with launch.until_the_end, launch.while_on_hosts, launch.while_running:
        launch.until_the_end.callback(request.place.give_up)
        while isinstance(state, State):
            state = _advance(launch, state)
    folder, outcome = launch.folder, state
    # A new run whose code has refused its arguments is bad usage too. Its name is wanted for the corrected command.
    if launch.is_new and outcome.failure and outcome.failure.usage and not launch.workload.has_results(folder, outcome):
        folder.remove()
        if model := model_of(launch.workload.job):
            drop_if_unused(model)
        pass_on(outcome.signals)
        raise UsageError(outcome.failure.message)
    return folder, outcome


class Launch:
    """What the states of one launch share."""

    context: LaunchContext  # From `set_up`.
    submitter: Submitter | None  # From `set_up`, in place of a cluster.

    def __init__(self, request: LaunchRequest) -> None:
        self.request, self.workload, self.is_new = request, request.workload, request.folder is None
        self.console = Console(request.invocation.json, request.invocation.verbose)
        self.locks = list(request.locks)
        # It starts later than its command, or in another process. So an error is recorded as the run's, since nobody
        # may be watching.
        self.is_deferred = False
        self.progress_before: object = None  # Under a scheduler: how far the run had come when its job started.
        self.until_the_end = ExitStack()  # Holds the locks.
        self.while_on_hosts = ExitStack()  # Holds the hosts and their agents.
        self.while_running = ExitStack()  # Holds the controller, the tracker and the signal handlers.

    @property
    def folder(self) -> Folder:
        assert self.request.folder
        return self.request.folder

    @property
    def cluster(self) -> Cluster:
        assert self.context.cluster
        return self.context.cluster

    def set_up(self) -> None:
        """Check the job, and find where to submit it or acquire its hosts."""
        request = self.request
        # Only a command that starts something new, or resumes a run, reads the files as they are now.
        is_stored = self.is_deferred or request.origin != "command" or self.workload.keeps_first_code
        prepared = PreparedJob(
            self.workload.job, (request.folder or self.workload.source_folder) if is_stored else None
        )
        context = LaunchContext(prepared, self.console, request.place, self.is_deferred, job_group=request.job_group)
        self.context, self.submitter = self.while_on_hosts.enter_context(hosts.set_up(request, context))

    def lock_model(self) -> None:
        """Lock an Experiment's model folder. A job that is still to wait leaves the training in it to others."""
        model = holding_model(self.workload.job, trains_now=not self.request.must_wait)
        self.locks += self.until_the_end.enter_context(model)


class State:
    """A state of a launch."""

    is_preparation = False  # Nothing has run yet, and no other process has the run.
    can_fail_the_run = True

    def step(self, launch: Launch) -> State | Outcome:
        """Do this state's work, and return the next state, or the outcome that the launch ends with."""
        raise NotImplementedError


class Checking(State):
    """Refuses a job that cannot run, before anything is written."""

    def step(self, launch: Launch) -> State:
        request = launch.request
        if request.origin == "command":
            refuse_stand_ins({"job": launch.workload.job.to_json(), **launch.workload.record()})
            if earlier := request.folder.outermost if request.folder else model_of(launch.workload.job):
                copies.settle(earlier, launch.console.say)
            request = launch.request = chains.with_runs_resolved(request, launch.console)
            if request.invocation.wants_notices:
                from hostler._core.notices.sending import check_notices

                check_notices(request.invocation)
        launch.set_up()
        if request.origin == "via":  # The command has made the folder.
            launch.lock_model()
            launch.workload.plan(launch.context)
            return _route(launch)
        note_ignored_options(launch.workload.job.settings, launch.console.say)
        return Creating() if launch.is_new else Reopening()


class Creating(State):
    """Makes the new folder, with the snapshot of the code."""

    is_preparation = True

    def step(self, launch: Launch) -> State:
        request, workload, context = launch.request, launch.workload, launch.context
        then = _plan_and_route(launch)
        copy_initial = None if request.inputs_come_later else workload.initial_checkpoints(request.root)
        launch.lock_model()
        with interrupts(allowed=False):  # A folder that the launch does not know of would never be removed.
            folder = workload.create_folder(request.root, request.invocation.name)
            launch.request = dataclasses.replace(request, folder=folder)
        launch.locks.append(launch.until_the_end.enter_context(folder.take_lock()))
        if copy_initial:
            copy_initial(folder)
        workload.write_first_files(folder)
        add_tags(folder.path, request.invocation.tag)
        folder.keep_code_out_of_git()
        workload.take_snapshot(context, folder)
        job = context.prepared.job
        about = {"job": job.to_json(), "top": str(context.prepared.top), **provenance(job.cwd)}
        folder.write_record(about | chains.record_of(request) | workload.record())  # This file makes the folder a run.
        folder.secrets.protect(folder.code)
        workload.on_folder_created(folder, starts_here=isinstance(then, Starting))
        if model := model_of(workload.job):
            add_tags(model.path, request.invocation.tag)
        return then


class Reopening(State):
    """Locks the folder of a run or a sweep that is resumed."""

    def step(self, launch: Launch) -> State:
        launch.locks.append(launch.until_the_end.enter_context(launch.folder.take_lock()))
        launch.lock_model()
        then = _plan_and_route(launch)
        launch.workload.on_resume(launch.context, launch.folder)
        secrets = launch.folder.secrets
        secrets.hide({"job": launch.workload.job.to_json()})  # The record lacks those that were given for this resume.
        secrets.protect(launch.folder.snapshots()[-1])
        return then


def _plan_and_route(launch: Launch) -> State:
    """Fit the job to its hosts, and return the state that is to follow when its folder is ready."""
    launch.workload.plan(launch.context)
    if isinstance(then := _route(launch), Starting):
        launch.workload.warm_up(launch.context)  # The templates import while the folder is made.
    return then


def _route(launch: Launch) -> State:
    """Decide where a job that has been checked goes on."""
    request = launch.request
    if launch.workload.job.settings.via:
        return Relayed()  # Any waiting is done on the host.
    if launch.submitter and not request.must_wait:
        return Submitted()
    if request.invocation.detach:
        return Detached()
    return Postponed() if request.must_wait else Starting()


class Detached(State):
    """Leaves the run to a launcher in the background."""

    is_preparation = True

    def step(self, launch: Launch) -> Outcome:
        request, context, reason = launch.request, launch.context, None
        if request.invocation.after:
            reason = waiting.runs_text(request.invocation.after)
        elif context.cluster and context.cluster.queues and not request.must_wait:
            placements = launch.workload.placements(context, context.cluster.usable_nodes)
            reason = request.place.hold(placements, context.prepared.job.settings.priority, launch.folder.name)
        launch.while_on_hosts.close()  # A scheduler may not have room for both launchers' agents.
        detach(request, launch.folder, launch.locks, context.prepared, reason)
        return Outcome("running")


class Submitted(State):
    """Leaves the run to a launcher in a scheduler's job."""

    is_preparation = True

    def step(self, launch: Launch) -> State | Outcome:
        from hostler._core.backends.submissions import submit
        from hostler._core.follow.follower import Follower

        assert launch.submitter
        request, folder, prepared = launch.request, launch.folder, launch.context.prepared
        follower = Follower(folder, launch.console)
        variables = prepared.variables | request.variables(with_place=False)
        submission = submit(launch.submitter, folder, prepared.job, variables, launch.workload.limits())
        for lock in launch.locks:
            lock.release()
        announcement = f"{folder.name} is {submission.describe()}"
        if request.origin == "command" and not request.invocation.detach:
            return Following(partial(follower.follow, announcement))
        launch.console.say(announcement)
        return Outcome("running")


class Relayed(Submitted):
    """Leaves the run to a launcher on the host of `--via`, which gets a copy of the folder.

    The steps are those of a submission. The submitter is the `Relay` that `hosts.set_up` has made.
    """


@dataclass
class Following(State):
    """Shows the output of the launcher that has the run now, and passes on Ctrl-C, until that launcher has ended."""

    follow: Callable[[], Outcome]
    can_fail_the_run = False

    def step(self, launch: Launch) -> Outcome:
        return self.follow()


class TakenOver(State):
    """The first state of a launcher that `--detach` or a scheduler has started."""

    def step(self, launch: Launch) -> State:
        launch.is_deferred = True
        if launch.request.is_the_only_job:
            from hostler._core.start.requeueing import progress

            launch.progress_before = progress(launch.folder)
            launch.lock_model()
        return WaitingForRuns()


class Postponed(State):
    """Gives back the hosts of a job that has to wait. They were only needed to check it."""

    def step(self, launch: Launch) -> State:
        launch.workload.job = launch.context.prepared.job  # With this job, `--build` does not build a second time.
        launch.while_on_hosts.close()
        launch.is_deferred = True
        return WaitingForRuns()


class WaitingForRuns(State):
    """Waits for the runs of `--after`, if there are any, and then looks up what it takes from them."""

    def step(self, launch: Launch) -> State:
        request = launch.request
        if outcome := waiting.wait_for_runs(launch.folder, request.invocation.after, launch.console):
            return Ending(outcome)
        if request.must_wait:
            launch.request = request.with_runs_to_wait_for((), inputs_come_later=False)
            launch.lock_model()
        if request.inputs_come_later:
            chains.find_inputs(launch.workload, launch.folder, launch.console)
        return Acquiring()


class Acquiring(State):
    """Gets the hosts of a deferred job, or finds its scheduler."""

    is_preparation = True

    def step(self, launch: Launch) -> State:
        launch.set_up()
        try:
            return _plan_and_route(launch)
        except UsageError as error:
            # The job fitted when it was checked. If it does not now, the cause is a host that cannot be reached.
            if launch.context.cluster and launch.cluster.has_hosts_away:
                raise UnavailableError(str(error)) from None
            raise


class WaitingForHosts(State):
    """Pauses a job under `--queue` after an outage of its hosts. `_advance` leads here."""

    def step(self, launch: Launch) -> State:
        outcome = waiting.pause(launch.folder, "a host that can be reached", _RETRY_SECONDS, launch.console)
        return Ending(outcome) if outcome else Acquiring()


class Starting(State):
    """Gives the code to the hosts that do not see the folder, and makes the controller."""

    is_preparation = True

    def step(self, launch: Launch) -> State:
        cluster, folder = launch.cluster, launch.folder
        cluster.deliver(folder, folder.snapshots()[-1])
        controller = launch.while_running.enter_context(launch.workload.controller(launch.context, cluster, folder))
        return WaitingForDevices(controller, Signals(cluster.agents, controller))


@dataclass
class WaitingForDevices(State):
    """Starts the controller, and waits until it has its first devices. Without `--queue` it has them at once."""

    controller: Controller
    signals: Signals

    def step(self, launch: Launch) -> State:
        controller, loop, prepared = self.controller, launch.cluster.loop, launch.context.prepared
        # The tracker is left after the signal handlers, so that a Ctrl-C can cut short the wait for it.
        tracker = launch.while_running.enter_context(ExitStack())
        under_scheduler = launch.request.origin == "scheduler"
        launch.while_running.enter_context(self.signals.catching(under_scheduler))
        launch.console.on_closed = partial(loop.post, partial(controller.stop, CLOSED_OUTPUT))
        controller.has_files_elsewhere = lambda: any(node.scratch for node in launch.cluster.nodes)
        controller.on_finding = FindingNotice(launch.request.invocation, launch.folder, launch.console.say).send
        controller.start()
        copying = tracking(launch.folder, prepared.job.settings, prepared.environment, launch.console.say)
        controller.once_in_charge(partial(tracker.enter_context, copying))
        loop.run_until(lambda: controller.is_launched or controller.has_ended)
        return Running(controller, self.signals)


@dataclass
class Running(State):
    """Runs the event loop, on which a `Supervisor` or a `SweepLoop` starts workers, until that has ended."""

    controller: Controller
    signals: Signals

    def step(self, launch: Launch) -> State:
        launch.cluster.loop.run_until(lambda: self.controller.has_ended)
        return CopyingBack(self.controller, self.signals)


@dataclass
class CopyingBack(State):
    """Copies back what workers wrote in their working folders on other hosts, and gives the hosts back."""

    controller: Controller
    signals: Signals

    def step(self, launch: Launch) -> State:
        from hostler._core.supervisor.mirrors import copy_back_working_folders

        outcome = self.controller.outcome
        if cleanup := copy_back_working_folders(launch.cluster, launch.folder, launch.console.say):
            self.signals.target = cleanup
            if self.controller.stop_request:
                cleanup.stop(self.controller.stop_request)
            launch.cluster.loop.run_until(lambda: cleanup.has_ended)
            if outcome.status == "succeeded":  # Not without its files, which may be its results.
                outcome = cleanup.judge(outcome)
        outcome = self.controller.record_ending(outcome)
        launch.while_on_hosts.close()
        launch.while_running.close()
        launch.console.end_line()
        return Ending(dataclasses.replace(outcome, signals=tuple(self.signals.received)))


@dataclass
class Ending(State):
    """Sends the notices, unless the job is requeued in its scheduler, or its sweep goes on in other jobs."""

    outcome: Outcome
    can_fail_the_run = False

    def step(self, launch: Launch) -> Outcome:
        outcome, invocation, say = self.outcome, launch.request.invocation, launch.console.say
        if launch.request.job_group and outcome.status == "pending":
            from hostler._core.start.requeueing import end_sweep_job

            if (outcome := end_sweep_job(launch.request, outcome, say)).status == "pending":
                return outcome
        if launch.request.is_the_only_job:
            from hostler._core.start.requeueing import requeue_if_due

            try:
                if requeue_if_due(launch.request, outcome, launch.progress_before, say):
                    return Outcome("pending")
            except (UsageError, OSError) as error:
                outcome = record_failure(launch.folder, error)
        if invocation.wants_notices:
            from hostler._core.notices.sending import send_notices

            if launch.request.is_the_only_job:
                from hostler._core.start.requeueing import final_outcome

                outcome = final_outcome(launch.folder, outcome)
            send_notices(invocation, launch.folder, outcome, say)
        return outcome


def _advance(launch: Launch, state: State) -> State | Outcome:
    """Take one step. An error is the caller's, but once the launch is deferred it is the run's."""
    try:
        return state.step(launch)
    except BaseException as error:
        if not launch.is_deferred:
            if launch.is_new and launch.request.folder and state.is_preparation:
                launch.folder.remove()
                if isinstance(error, OSError):
                    path = launch.folder.path
                    raise UsageError(f"cannot write in {path}: {error.strerror}; use another --root") from None
            raise
        if not (state.can_fail_the_run and isinstance(error, Exception)):
            raise
        launch.while_running.close()
        launch.while_on_hosts.close()
        if state.is_preparation and isinstance(error, UnavailableError) and launch.workload.job.settings.queue:
            return WaitingForHosts()
        if launch.request.job_group:  # It may be this job's alone.
            return Ending(Outcome("pending", failure=failure_of(error)))
        return Ending(record_failure(launch.folder, error))


def failure_of(error: Exception) -> Failure:
    usage, host = isinstance(error, UsageError), os.uname().nodename
    return Failure(None, type(error).__name__, str(error), usage=usage, details={"host": host})


def record_failure(folder: Folder, error: Exception) -> Outcome:
    """End the run with the launcher's own error, which nobody might see otherwise."""
    outcome = Outcome("failed", failure=failure_of(error))
    with suppress(OSError):  # The folder may have been removed.
        append_event(folder.events, outcome.event())
    return outcome
