"""Hand a run or a sweep to another launcher, and deal with it from outside afterwards.

That launcher runs in the background (`detach`) or in a scheduler's job (`submit`). For a job, the folder
keeps a `Submission`. Any process may then poll the scheduler: whichever first learns that the job is over
removes the submission, and records the ending if the launcher could not.
"""

from __future__ import annotations

import dataclasses
import fcntl
import json
import os
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from hostler._core import boot
from hostler._core.backends.base import JobStatus, ResourceRequest, Scheduler, backend_for, interrupts
from hostler._core.errors import UnavailableError, UsageError
from hostler._core.experiment.model_folder import ModelFolder
from hostler._core.job.job import Job
from hostler._core.protocol.events import ErrorRecord
from hostler._core.protocol.specs import DetachSpec
from hostler._core.store.events import append_event, ended_event
from hostler._core.store.files import size_of
from hostler._core.store.folder import Folder
from hostler._core.store.layout import ON_HOST
from hostler._core.store.lock import Lock
from hostler._core.store.state import has_ended, read_state
from hostler._core.store.submission import Submission, read_submission
from hostler._core.via.record import read_on_host
from hostler._core.worker.control_file import write_payload

if TYPE_CHECKING:
    from hostler._core.cluster.prepared_job import PreparedJob
    from hostler._core.start.request import Handover

_QUICKEST_POLL, _SLOWEST_POLL = 0.5, 10.0  # A scheduler is shared, so a long wait asks it less and less often.


def detach(
    folder: Folder,
    locks: Sequence[Lock],
    prepared: PreparedJob,
    handover: Handover,
    limits: dict[str, Any] | None,
    waits_for: str | None,
    keeps_output: bool,
) -> None:
    """Start a launcher in the background. It inherits the locks' descriptors, so the run never looks dead.

    With `keeps_output`, what it prints goes to the folder.
    """
    append_event(folder.events, {"event": "detached"})  # A resumed run must not show its earlier ending meanwhile.
    if waits_for:
        append_event(folder.events, {"event": "waiting", "reason": waits_for})
    spec: DetachSpec = {"path": str(folder.path), "name": folder.name, "job": prepared.job.to_json(), "limits": limits}
    payload, place = write_payload(json.dumps(spec).encode()), handover.place
    descriptors = [payload, *(lock.descriptor for lock in locks)]
    command = boot.command(boot.DETACHED_LAUNCHER, *descriptors)
    if place.descriptors:
        ticket = place.descriptors[0], place.id, place.pool
        python, *arguments = boot.command(boot.DORMANT_LAUNCHER, *ticket, folder.stop_request, *descriptors)
        command = [python, "-S", *arguments]  # Without the site's packages, whose start-up code takes memory.
    with ExitStack() as files:
        paths = [folder.launcher_log(stream) if keeps_output else os.devnull for stream in (1, 2)]
        output, errors = (files.enter_context(open(path, "ab")) for path in paths)
        process = subprocess.Popen(
            command,
            env={**prepared.environment, **handover.variables(with_place=True)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            pass_fds=[*descriptors, *place.descriptors],
            start_new_session=True,
        )
    os.close(payload)
    place.close()
    threading.Thread(target=process.wait, daemon=True).start()  # A Python caller lives on, and must reap it.


def submit(
    scheduler: Scheduler, folder: Folder, job: Job, variables: Mapping[str, str], limits: dict[str, Any] | None
) -> Submission:
    """Submit a launcher as a scheduler's job. The caller holds the folder's lock, which that launcher waits for."""
    submission = Submission(job.to_json(), limits, read_state(folder).seconds)
    events_size = size_of(folder.events)
    # An interrupt between submitting and writing the handle would leave a job that no folder knows of.
    with interrupts(allowed=False):
        try:
            submission.write(folder)
            submission = dataclasses.replace(submission, handle=scheduler.submit(folder, variables))
            submission.write(folder)
            if (
                size_of(folder.events) == events_size
            ):  # Else the scheduler has recorded it, before it copied the folder.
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
    if submission.via:
        from hostler._core.via.relay import ViaScheduler

        return ViaScheduler(request.job.settings)
    scheduler = backend_for(request).scheduler()
    assert scheduler
    return scheduler


def request_stop(folder: Folder, kills: bool = False) -> None:
    """Ask the launcher of a run or a sweep to stop it or to kill it, wherever that launcher is."""
    try:
        with folder.stop_request.open("ab") as file:
            file.write(b"kill\n" * kills)
    except OSError as error:
        raise UsageError(f"cannot write {folder.stop_request}: {error.strerror}; signal its launcher") from None


def cancel(folder: Folder) -> None:
    """End the folder's job now, if it has one. It blocks."""
    if submission := read_submission(folder):
        scheduler_of(folder, submission).cancel(submission.handle, folder)


def wait_for_end(folder: Folder, warn: Callable[[str], object] = lambda _: None) -> None:
    with polling_scheduler(folder, warn):
        while folder.is_alive():
            time.sleep(0.05)


def refresh(folder: Folder) -> str | None:
    """Poll the scheduler once for a folder's job, or those of its sweep or model. Return why that failed, if it did."""
    top = folder.outermost
    folders = top.children() if ModelFolder(top.path).exists() else [top]
    problems = [_refresh(each) for each in folders if each.submission_file.exists()]
    return next(filter(None, problems), None)


@contextmanager
def polling_scheduler(folder: Folder, warn: Callable[[str], object] = lambda _: None) -> Iterator[None]:
    """Keep calling `refresh` on a thread while the block reads the folder.

    `warn` is called there when the same problem comes for the second time in a row.
    """
    is_over = threading.Event()
    is_via = (folder.outermost.path / ON_HOST).exists()  # Its host is no service that everybody asks.

    def poll() -> None:
        began = time.monotonic()
        asked = began - _QUICKEST_POLL / 2
        last_problem, repeats = None, 0
        while not is_over.wait(_QUICKEST_POLL / 2):
            # Once the launcher has ended, only the scheduler's confirmation is missing.
            is_prompt = is_via or has_ended(folder) or folder.stop_request.exists()
            waited = 0 if is_prompt else time.monotonic() - began
            if time.monotonic() - asked < min(_QUICKEST_POLL + waited / 20, _SLOWEST_POLL):
                continue
            problem = refresh(folder)
            repeats = repeats + 1 if problem == last_problem else 0
            if problem and repeats == 1:
                warn(problem)
            last_problem, asked = problem, time.monotonic()

    thread = threading.Thread(target=poll, name="hostler-poll", daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
    thread.join()


def _refresh(folder: Folder) -> str | None:
    try:
        if (waiting := read_submission(folder)) and waiting.via:
            from hostler._core.via.relay import connect

            connect(folder)
        with open(folder.path / ".queue.lock", "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if submission := read_submission(folder):
                status = _poll(folder, submission)
                if status.phase == "ended":
                    _conclude(folder, submission, status)
                else:
                    _note_status(folder, submission, status)
    except (UsageError, OSError) as error:
        return str(error)
    return None


def _poll(folder: Folder, submission: Submission) -> JobStatus:
    if not submission.handle:
        is_submitting = folder.is_locked()
        if is_submitting or read_submission(folder) != submission:
            raise UnavailableError("it is being submitted")
        # A host of `--via` that has the folder may have gone on by itself, and can be asked without a handle.
        if not (submission.via and (copy := read_on_host(folder)) and copy.host == submission.via):
            return JobStatus("ended", "its submission was cut short")
    scheduler = scheduler_of(folder, submission)
    if folder.stop_request.exists():
        with suppress(UsageError):  # It may have ended meanwhile, and the poll says if the scheduler is out of reach.
            scheduler.stop(submission.handle, folder)
    return scheduler.poll(submission.handle, folder)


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
