"""Submit a launcher as a job, and keep the folder's `Submission` up to date.

Any process may poll the job. Whichever first learns that it is over removes the submission, and records the ending if
the launcher could not.
"""

from __future__ import annotations

import dataclasses
import fcntl
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from hostler._core.backends.base import JobStatus, ResourceRequest, Scheduler, Split, Submitter, backend_for, interrupts
from hostler._core.errors import UnavailableError, UsageError
from hostler._core.experiment.model_folder import ModelFolder
from hostler._core.job.job import Job
from hostler._core.protocol.events import ErrorRecord
from hostler._core.store.events import append_event, ended_event
from hostler._core.store.files import size_of
from hostler._core.store.folder import Folder
from hostler._core.store.layout import POLL_LOCK
from hostler._core.store.state import has_ended, read_state
from hostler._core.store.submission import Submission, read_submission

CUT_SHORT = JobStatus("ended", "its submission was cut short")

FindSubmitter = Callable[[Folder, Submission], Submitter]


def submit(
    submitter: Submitter, folder: Folder, job: Job, variables: Mapping[str, str], limits: dict[str, Any] | None
) -> Submission:
    """Submit a launcher. The caller holds the folder's lock, which that launcher waits for."""
    submission = Submission(job.to_json(), limits, read_state(folder).seconds)
    events_size = size_of(folder.events)
    # An interrupt between submitting and writing the handle would leave a job that no folder knows of.
    with interrupts(allowed=False):
        try:
            submission.write(folder)
            for stream in (1, 2) if folder.secrets.values else ():  # The program may print one.
                folder.launcher_log(stream).touch(0o600)
                folder.launcher_log(stream).chmod(0o600)
            submission = dataclasses.replace(submission, handle=submitter.submit(folder, variables))
            submission.write(folder)
            # A submitter that copies the folder has recorded the event itself.
            if size_of(folder.events) == events_size:
                record_submitted(folder, submission)
        finally:
            if not submission.handle:
                folder.submission_file.unlink(missing_ok=True)
                with suppress(FileNotFoundError):
                    os.truncate(folder.events, events_size)
    return submission


def record_submitted(folder: Folder, submission: Submission) -> None:
    append_event(
        folder.events, {"event": "submitted", "backend": submission.backend, "id": submission.handle.get("id")}
    )


def scheduler_of(folder: Folder, submission: Submission) -> Scheduler:
    request = ResourceRequest.of_run(Job.from_json(submission.job), folder.outermost.path.parent)
    if submission.handle.get("is_group"):
        request = dataclasses.replace(request, split=Split(request, 1, 1))  # Its size matters only for submitting.
    scheduler = backend_for(request).scheduler()
    assert scheduler
    return scheduler


def cancel(folder: Folder, find: FindSubmitter = scheduler_of) -> None:
    """End the folder's job now, if it has one. It blocks."""
    if submission := read_submission(folder):
        find(folder, submission).cancel(submission.handle, folder)


def refresh(folder: Folder, find: FindSubmitter = scheduler_of) -> str | None:
    """Poll a folder's job once, or those of its sweep or model. Return why that failed, if it did."""
    top = folder.outermost
    folders = top.children() if ModelFolder(top.path).exists() else [top]
    problems = [_refresh(each, find) for each in folders if each.submission_file.exists()]
    return next(filter(None, problems), None)


def _refresh(folder: Folder, find: FindSubmitter) -> str | None:
    try:
        if folder.is_copy():  # The job is the original's, and so is neither to be stopped nor to be cleaned up.
            folder.submission_file.unlink(missing_ok=True)
        if not (submission := read_submission(folder)):
            return None
        find(folder, submission)  # It may connect, and commands must not wait for each other's lock in an outage.
        with open(folder.path / POLL_LOCK, "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if submission := read_submission(folder):
                status = _poll(folder, submission, find(folder, submission))
                if status.phase == "ended":
                    _conclude(folder, submission, status)
                else:
                    _note_status(folder, submission, status)
    except (UsageError, OSError) as error:
        return str(error)
    return None


def _poll(folder: Folder, submission: Submission, submitter: Submitter) -> JobStatus:
    if not submission.handle:
        is_submitting = folder.is_locked()
        if is_submitting or read_submission(folder) != submission:
            raise UnavailableError("it is being submitted")
        if not submission.via:  # Its host may have gone on by itself, and can be asked without a handle.
            return CUT_SHORT
    if folder.stop_request.exists():
        with suppress(UsageError):  # It may have ended meanwhile, and the poll says if the scheduler is out of reach.
            submitter.stop(submission.handle, folder)
    return submitter.poll(submission.handle, folder)


def _note_status(folder: Folder, submission: Submission, status: JobStatus) -> None:
    handle = status.successor or submission.handle
    updated = dataclasses.replace(submission, handle=handle, phase=status.phase, reason=status.reason)
    if updated != submission:
        updated.write(folder)


def _conclude(folder: Folder, submission: Submission, status: JobStatus) -> None:
    """The job is over: record the run's ending, unless its launcher has, and remove the submission."""
    backend = submission.backend
    if status.is_recorded or (has_ended(folder) and not status.is_cause):
        pass
    elif folder.stop_request.exists():
        append_event(folder.events, ended_event("stopped", "hostler stop"))
    elif status.was_cancelled:
        append_event(folder.events, ended_event("stopped", f"its cancellation in {backend}"))
    else:
        message = f"the {backend} job {submission.handle.get('id', '')} is over, and the run is not: {status.reason}"
        log = str(folder.launcher_log(2)) if folder.launcher_log(2).exists() else None
        error: ErrorRecord = {"rank": None, "host": backend, "type": "JobEnded", "message": message, "log": log}
        append_event(folder.events, ended_event("failed", error=error))
    folder.stop_request.unlink(missing_ok=True)
    folder.submission_file.unlink()
