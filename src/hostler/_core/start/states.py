"""The driver: the one way to start, resume, detach or submit a run or a sweep.

    start:      new folder      --+--> run it here
    resume:     existing folder --+--> wait for the runs of `--after` ------+
                                  +--> detach it: `mains/detached.py` ------+
                                  +--> submit it: `mains/queued.py` --------+--> take_over: run it, or submit it
                                  +--> `--via`: `mains/via_launcher.py` --> pass_on_from_here: detach or submit it there

A `Workload` supplies what differs between a run and a sweep. All of this runs on the caller's thread, which
is also the one that runs the loop.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from hostler._core.backends.registry import note_ignored_options
from hostler._core.cluster.agent_cache import AgentCache
from hostler._core.cluster.failures import Failure
from hostler._core.cluster.prepared_job import PreparedJob
from hostler._core.errors import UnavailableError, UsageError
from hostler._core.experiment.model_folder import drop_if_unused, holding_model, model_of
from hostler._core.job.settings import Invocation
from hostler._core.project.provenance import provenance
from hostler._core.start import chains
from hostler._core.start.request import Handover
from hostler._core.start.running import make_controller, run_here
from hostler._core.start.setting_up import setting_up
from hostler._core.store.events import append_event
from hostler._core.store.files import replace_file
from hostler._core.store.folder import Folder
from hostler._core.store.lock import Lock
from hostler._core.store.tags import add_tags
from hostler._core.workload.base import Launch, Workload
from hostler._core.workload.console import Console
from hostler._core.workload.outcome import Outcome
from hostler._core.workload.signals import pass_on

_RETRY_SECONDS = 10.0  # For a job in a queue, when none of its hosts can be reached.


def start(workload: Workload, invocation: Invocation, cache: AgentCache | None = None) -> tuple[Folder, Outcome]:
    """Make a new folder, and return it when the workload has ended or has been detached."""
    root, console = Path(invocation.root), Console(invocation.json, invocation.verbose)
    handover = chains.new_handover(workload, invocation, console)
    request = workload.request(root, stdin=True)
    launch = Launch(PreparedJob(workload.job), console, handover, detaches=invocation.detach)
    with setting_up(request, launch, cache) as launch, ExitStack() as held:
        note_ignored_options(workload.job.settings, console.say)
        workload.plan(launch)
        copy_initial = None if handover.finds_inputs else workload.initial_checkpoints(root)
        model_locks = held.enter_context(holding_model(workload.job, trains_now=not handover.delays_start))
        folder = workload.create_folder(launch, root, invocation.name)
        with _removed_on_error(folder):
            lock = held.enter_context(folder.claim())
            if copy_initial:
                copy_initial(folder)
            add_tags(folder.path, invocation.tag)
            _fill_new_folder(launch, workload, folder)
            wait = _dispatch(launch, workload, folder, [lock, *model_locks], held)
        if model := model_of(workload.job):
            add_tags(model.path, invocation.tag)
        outcome = wait()
    if outcome.failure and outcome.failure.usage and not workload.has_results(folder, outcome):
        folder.remove()  # Its name is wanted for the corrected command.
        if model := model_of(workload.job):
            drop_if_unused(model)
        pass_on(outcome.signals)
        raise UsageError(outcome.failure.message)
    return folder, outcome


def resume(workload: Workload, folder: Folder, invocation: Invocation) -> Outcome:
    """Continue in an existing folder, and return when the workload has ended or has been detached."""
    console = Console(invocation.json, invocation.verbose)
    handover = chains.resumed_handover(workload, folder, invocation, console)
    prepared = PreparedJob(workload.job, folder if workload.keeps_first_code else None)
    request = workload.request(folder.outermost.path.parent, stdin=True)
    launch = Launch(prepared, console, handover, detaches=invocation.detach)
    with setting_up(request, launch) as launch, ExitStack() as held:
        note_ignored_options(workload.job.settings, console.say)
        model = holding_model(workload.job, trains_now=not handover.delays_start)
        locks = [held.enter_context(folder.claim()), *held.enter_context(model)]
        workload.plan(launch)
        workload.on_resume(launch, folder)
        return _dispatch(launch, workload, folder, locks, held)()


def pass_on_from_here(workload: Workload, folder: Folder, handover: Handover, lock: Lock) -> None:
    """Check a workload that `--via` has brought to this machine, and detach or submit it."""
    launch = Launch(PreparedJob(workload.job, folder), Console(), handover, detaches=True, is_relayed=True)
    with setting_up(workload.request(folder.outermost.path.parent, stdin=False), launch) as launch, ExitStack() as held:
        locks = [lock, *held.enter_context(holding_model(workload.job, trains_now=not handover.delays_start))]
        workload.plan(launch)
        _dispatch(launch, workload, folder, locks, held)()


def take_over(
    workload: Workload, folder: Folder, handover: Handover, locks: Sequence[Lock], *, under_scheduler: bool = False
) -> Outcome:
    """Run a workload that another process has detached or submitted. The caller holds the folder's locks."""
    launch = Launch(PreparedJob(workload.job, folder), Console(), handover, under_scheduler=under_scheduler)
    return _start_later(launch, workload, folder, locks, follows=False)


def record_failure(folder: Folder, error: Exception) -> Outcome:
    """End the run with the launcher's own error, which nobody might see otherwise."""
    usage, host = isinstance(error, UsageError), os.uname().nodename
    failure = Failure(None, type(error).__name__, str(error), usage=usage, details={"host": host})
    outcome = Outcome("failed", failure=failure)
    with suppress(OSError):  # The folder may have been removed.
        append_event(folder.events, outcome.event())
    return outcome


@contextmanager
def _removed_on_error(folder: Folder) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        folder.remove()
        if isinstance(error, OSError):
            raise UsageError(f"cannot write in {folder.path}: {error.strerror}; use another --root") from None
        raise


def _fill_new_folder(launch: Launch, workload: Workload, folder: Folder) -> None:
    prepared = launch.prepared
    for name, data in workload.first_files().items():
        replace_file(folder.path / name, data)
    workload.take_snapshot(launch, folder)
    prepared.keep_recipe(folder)
    # Last, since this file makes the folder a run.
    about = {"job": prepared.job.to_json(), "top": str(prepared.top), **provenance(prepared.job.cwd)}
    folder.write_record(about | chains.record_of(launch.handover) | workload.record())
    workload.on_folder_created(launch, folder)


def _dispatch(
    launch: Launch, workload: Workload, folder: Folder, locks: Sequence[Lock], held: ExitStack
) -> Callable[[], Outcome]:
    """Get ready to run here, or detach or submit. Return the function that waits for the outcome.

    The caller removes a new folder if this function fails, and keeps it if the wait does. Hence the two steps.
    """
    if launch.runs_here:
        run = partial(run_here, launch, folder, make_controller(launch, workload, folder, held))
        return lambda: _with_notices(launch, folder, run())
    # Imported late, so that a run that stays here starts its agents sooner.
    from hostler._core.follow import polling
    from hostler._core.follow.follower import Follower

    prepared, handover, limits = launch.prepared, launch.handover, workload.limits_to_pass_on(launch)
    if launch.scheduler and (prepared.job.settings.via or not handover.delays_start):
        follower = Follower(folder, launch.console)
        variables = prepared.variables | handover.variables(with_place=False)
        submission = polling.submit(launch.scheduler, folder, prepared.job, variables, limits)
        for lock in locks:
            lock.release()
        announcement = f"{folder.name} is {submission.describe()}"
        if launch.detaches:
            launch.console.say(announcement)
            return lambda: Outcome("running")
        return partial(follower.follow, announcement)
    reason = chains.waiting_reason(handover)
    if launch.detaches and launch.cluster and launch.cluster.queues and not handover.delays_start:
        ways = workload.ways_to_fit(launch, launch.cluster.usable_nodes)
        reason = handover.place.hold(ways, prepared.job.settings.priority, folder.name)
    launch.release()  # A scheduler may not have room for both launchers' agents.
    if launch.detaches:
        polling.detach(folder, locks, prepared, handover, limits, reason, keeps_output=launch.is_relayed)
        return lambda: Outcome("running")
    workload.job = prepared.job  # Its image has been built.
    later = Launch(PreparedJob(workload.job, folder), launch.console, handover)
    return partial(_start_later, later, workload, folder, locks, follows=True)


def _start_later(launch: Launch, workload: Workload, folder: Folder, locks: Sequence[Lock], follows: bool) -> Outcome:
    """Wait for what has to come first, and then run or submit a workload whose folder is complete.

    `follows` tells whether the command that was given is still waiting for the outcome.
    """
    from hostler._core.start import waiting

    handover, console, root = launch.handover, launch.console, folder.outermost.path.parent
    try:
        with ExitStack() as held:
            outcome = waiting.wait_for_runs(folder, handover.after, console)
            if handover.delays_start and not outcome:
                locks = [*locks, *held.enter_context(holding_model(workload.job))]
                if handover.finds_inputs:
                    chains.find_inputs(workload, folder, console)
            ready = dataclasses.replace(handover, after=(), finds_inputs=False)
            has_waited = launch.under_scheduler or handover.delays_start or workload.job.settings.queue
            while not outcome:
                launch = dataclasses.replace(
                    launch, prepared=PreparedJob(workload.job, folder), handover=ready, has_waited=has_waited
                )
                with ExitStack() as acquired:
                    try:
                        set_up = acquired.enter_context(setting_up(workload.request(root, stdin=follows), launch))
                        set_up = dataclasses.replace(set_up, detaches=bool(set_up.scheduler) and not follows)
                        _plan_on_hosts_that_answer(set_up, workload)
                        wait = _dispatch(set_up, workload, folder, locks, acquired)
                    except UnavailableError:
                        if not workload.job.settings.queue:
                            raise
                    else:
                        return wait()
                outcome = waiting.pause(folder, "a host that can be reached", _RETRY_SECONDS, console)
    except Exception as error:
        outcome = record_failure(folder, error)
    return _with_notices(launch, folder, outcome)


def _plan_on_hosts_that_answer(launch: Launch, workload: Workload) -> None:
    """The job has fitted its hosts before, so if it does not now, that is for lack of those that are away."""
    try:
        workload.plan(launch)
    except UsageError as error:
        if launch.cluster and launch.cluster.has_hosts_away:
            raise UnavailableError(str(error)) from None
        raise


def _with_notices(launch: Launch, folder: Folder, outcome: Outcome) -> Outcome:
    """Send those that were asked for. Under a scheduler the caller does, unless the job is queued again."""
    if (launch.handover.notify or launch.handover.on_end) and not launch.under_scheduler:
        from hostler._core.notices.sending import send_notices

        send_notices(launch.handover, folder, outcome, launch.console.say)
    return outcome
