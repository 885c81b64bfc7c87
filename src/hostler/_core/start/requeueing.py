"""A launcher in a scheduler's job: what it is to run, and whether the job is to be started again when it ends."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from contextlib import suppress

from hostler._core.backends.base import backend_for
from hostler._core.backends.cloud.containers import check_files
from hostler._core.backends.submissions import record_submitted, scheduler_of
from hostler._core.cluster.failures import Failure
from hostler._core.errors import UnavailableError, UsageError
from hostler._core.job.job import Job
from hostler._core.protocol.endings import WALL_TIME
from hostler._core.protocol.specs import LauncherSpec
from hostler._core.start.request import LaunchRequest
from hostler._core.store import lock
from hostler._core.store.events import last_event, read_events
from hostler._core.store.folder import Folder
from hostler._core.store.layout import POLL_LOCK
from hostler._core.store.state import read_state
from hostler._core.store.submission import Submission, read_submission
from hostler._core.supervisor.restarts import should_requeue
from hostler._core.workload.controller import Outcome


def submitted_spec(folder: Folder) -> LauncherSpec | None:
    """Return what was submitted, with the part of its time limit that earlier allocations have left."""
    if not (submission := read_submission(folder, with_secrets=True)):
        return None
    job = Job.from_json(submission.job)
    if job.settings.time_limit is not None:
        spent = read_state(folder).seconds - submission.seconds_before
        job = job.with_settings(time_limit=max(job.settings.time_limit - spent, 0))
    return {"job": job.to_json(), "limits": submission.limits, "variables": {}}


def progress(folder: Folder) -> object:
    """Return something that changes with each checkpoint, and with each trial that ends."""
    savers = [folder.outermost, folder, *folder.children()]
    trials = sum(event["event"] == "trial-ended" for event in read_events(folder.events))
    # Those that the hooks keep track of are in other folders.
    recorded = sum(event["event"] == "checkpoint" for each in savers for event in read_events(each.events))
    return trials, recorded, [latest.path for each in savers if (latest := each.checkpoints.latest())]


def requeue_if_due(
    request: LaunchRequest, outcome: Outcome, progress_before: object, say: Callable[[str], None]
) -> bool:
    """Have the job started again if its scheduler has stopped it and it can get further. Return whether it is."""
    folder = request.folder
    assert folder
    if not (outcome.stop and (submission := read_submission(folder))):
        return False
    has_progressed = progress(folder) != progress_before
    restarts_left = Job.from_json(submission.job).settings.restarts + 1 - _wall_times(folder, submission)
    if should_requeue(outcome.stop, has_progressed, folder.stop_request.exists(), restarts_left):
        record_submitted(folder, submission)
        try:
            scheduler_of(folder, submission).requeue(submission.handle)
        except UnavailableError:  # It may have been requeued after all.
            raise
        except UsageError as refusal:
            successor = _submit_successor(request, folder)
            say(f"{folder.name} goes on as {successor.describe()}, since {refusal}")
        return True
    if outcome.stop is WALL_TIME and not has_progressed:
        say(
            "it saved no checkpoint that Hostler knows of in all its wall time, and so is not queued again. If it "
            "saves and resumes by itself, --restarts N allows N more allocations; else raise --wall-time"
        )
    return False


def _submit_successor(request: LaunchRequest, folder: Folder) -> Submission:
    """Submit a new job in the place of this one. It waits for the folder's lock, which this launcher holds."""
    scheduler = backend_for(request.workload.resources(request.root, stdin=False)).scheduler()
    with lock.wait_for(folder.path / POLL_LOCK):  # Else a poll could write the old handle back.
        submission = read_submission(folder, with_secrets=True)
        assert scheduler and submission
        handle = scheduler.submit(folder, request.variables(with_place=False))
        handle["earlier"] = [*submission.handle.get("earlier", ()), submission.handle.get("id")]
        submission = dataclasses.replace(submission, handle=handle, phase="pending")
        submission.write(folder)
        record_submitted(folder, submission)
    return submission


def end_sweep_job(request: LaunchRequest, outcome: Outcome, say: Callable[[str], None]) -> Outcome:
    """End one of a sweep's several jobs while trials remain. Return the sweep's outcome if it cannot go on."""
    from hostler._core.sweep.jobs.roster import record_job_failure

    group = request.job_group
    assert request.folder and group
    if outcome.failure:
        say(f"warning: job {group.own_id} cannot run trials: {outcome.failure.message}")
        if ending := record_job_failure(request.folder, outcome.failure):
            with suppress(UsageError):
                group.withdraw()
            return ending
    elif outcome.stop is WALL_TIME:
        with suppress(UsageError):  # Another job, or a spare, then submits a new one.
            group.requeue()
    return outcome


def final_outcome(folder: Folder, outcome: Outcome) -> Outcome:
    """Return the outcome as it will stand. In a cloud, a run whose files cannot be copied back has not succeeded."""
    if outcome.status == "succeeded":
        check_files()
        if (ending := last_event(folder.events)) and ending["event"] == "ended" and (error := ending.get("error")):
            return dataclasses.replace(outcome, status="failed", failure=Failure.from_json(error, usage=False))
    return outcome


def _wall_times(folder: Folder, submission: Submission) -> int:
    """Return how often this submission has reached its wall time."""
    count, is_this_job = 0, False
    for event in read_events(folder.events):
        if event["event"] == "submitted":
            is_this_job = event["id"] in (submission.handle.get("id"), *submission.handle.get("earlier", ()))
        elif is_this_job and event["event"] == "ended" and event.get("reason") == WALL_TIME.reason:
            count += 1
    return count
