"""The entry point of a launcher that a scheduler has started, for the first time or again."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from hostler._core.cli.command import say
from hostler._core.experiment.model_folder import holding_model
from hostler._core.follow import polling
from hostler._core.job.job import Job
from hostler._core.notices.sending import send_notices
from hostler._core.protocol.endings import RUN_AGAIN, WALL_TIME
from hostler._core.start import states
from hostler._core.start.launcher_main import stored_workload
from hostler._core.start.request import Handover
from hostler._core.store import lock
from hostler._core.store.events import read_events
from hostler._core.store.folder import Folder
from hostler._core.store.state import read_state
from hostler._core.store.submission import Submission, read_submission
from hostler._core.supervisor.restarts import should_requeue


def main(path: str, name: str) -> None:
    folder = Folder(Path(path), name)
    if not folder.exists():
        sys.exit(f"error: {path} is not on this machine: give a --root that the cluster's nodes share")
    try:
        sys.exit(_launch(folder))
    except Exception as error:
        states.record_failure(folder, error)
        sys.exit(1)


def _launch(folder: Folder) -> int:
    while not (held := lock.acquire(folder.path / "lock")):
        pass  # Whoever submitted the job is still writing the submission. Each try waits a while.
    with held:
        if not (submission := read_submission(folder)):
            return 0
        job, progress_before = _job_with_time_left(folder, submission), _progress(folder)
        os.chdir(job.cwd)
        handover, workload = Handover.received(), stored_workload(folder, job, submission.limits)
        with holding_model(job):
            outcome = states.take_over(workload, folder, handover, [held], under_scheduler=True)
        has_progressed = _progress(folder) != progress_before
        restarts_left = job.settings.restarts + 1 - _wall_times(folder, submission)
        if should_requeue(outcome.stop, has_progressed, folder.stop_request.exists(), restarts_left):
            polling.record_submitted(folder, submission)
            polling.scheduler_of(folder, submission).requeue(submission.handle)
            return RUN_AGAIN
        if outcome.stop is WALL_TIME and not has_progressed:
            say(
                "it saved no checkpoint that Hostler knows of in all its wall time, and so is not queued again. If it "
                "saves and resumes by itself, --restarts N allows N more allocations; else raise --wall-time"
            )
        send_notices(handover, folder, outcome, say)
    return 1 if outcome.status == "failed" else 0


def _job_with_time_left(folder: Folder, submission: Submission) -> Job:
    """Return the job with what earlier allocations of this submission have left of its time limit."""
    job = Job.from_json(submission.job)
    if job.settings.time_limit is None:
        return job
    spent = read_state(folder).seconds - submission.seconds_before
    return job.with_settings(time_limit=max(job.settings.time_limit - spent, 0))


def _wall_times(folder: Folder, submission: Submission) -> int:
    """Return how often this submission has reached its wall time."""
    count, is_this_job = 0, False
    for event in read_events(folder.events):
        if event["event"] == "submitted":
            is_this_job = event["id"] == submission.handle.get("id")
        elif is_this_job and event["event"] == "ended" and event.get("reason") == WALL_TIME.reason:
            count += 1
    return count


def _progress(folder: Folder) -> object:
    """Return something that changes with each checkpoint, and with each trial that ends."""
    savers = [folder.outermost, folder, *folder.children()]
    trials = sum(event["event"] == "trial-ended" for event in read_events(folder.events))
    # Those that the hooks keep track of are in other folders.
    recorded = sum(event["event"] == "checkpoint" for each in savers for event in read_events(each.events))
    return trials, recorded, [latest.path for each in savers if (latest := each.checkpoints.latest())]
