"""Keep the folder of a submitted run up to date, whether a scheduler has it or the host of `--via`."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hostler._core.backends import submissions
from hostler._core.backends.base import Submitter
from hostler._core.job.job import Job
from hostler._core.store.folder import Folder
from hostler._core.store.layout import ON_HOST
from hostler._core.store.state import has_ended
from hostler._core.store.submission import Submission

_QUICKEST_POLL, _SLOWEST_POLL = 0.5, 10.0  # A scheduler is shared, so a long wait asks it less and less often.


def refresh(folder: Folder) -> str | None:
    """Bring a folder up to date if it has been submitted. Return why that failed, if it did."""
    return submissions.refresh(folder, _submitter_of)


def cancel(folder: Folder) -> None:
    """End the folder's job now, if it has one. It blocks."""
    submissions.cancel(folder, _submitter_of)


def _submitter_of(folder: Folder, submission: Submission) -> Submitter:
    if not submission.via:
        return submissions.scheduler_of(folder, submission)
    from hostler._core.via.relay import Relay, connect

    connect(folder, is_hasty=True)
    return Relay(Job.from_json(submission.job).settings)


def wait_for_end(folder: Folder, warn: Callable[[str], object] = lambda _: None) -> None:
    with polling_scheduler(folder, warn):
        while folder.is_alive():
            time.sleep(0.05)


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
