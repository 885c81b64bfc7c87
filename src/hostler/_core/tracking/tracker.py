"""`--track`: a process beside the launcher copies the folder's events to the tracker.

It shares nothing with the run but the folder, so a tracker that is slow or down holds up no worker, and the
client's imports stay out of the launcher.
"""

from __future__ import annotations

import os
import select
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec

from hostler._core import boot
from hostler._core.errors import UsageError
from hostler._core.job.settings import Settings
from hostler._core.store.folder import Folder

# Once the run has ended, what is left is sent for as long as that makes progress, and no longer than this.
_PATIENCE_SECONDS, LONGEST_CATCH_UP = 20, 60
_CLIENT_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "5",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # The folder keeps what was not sent, and the next round tries again.
}


def check_tracker(settings: Settings) -> None:
    if settings.track == "mlflow" and find_spec("mlflow") is None:
        raise UsageError("--track mlflow needs MLflow: pip install mlflow-skinny, which is Hostler's extra `mlflow`")


@contextmanager
def tracking(
    folder: Folder, settings: Settings, environment: Mapping[str, str], say: Callable[[str], None]
) -> Iterator[None]:
    if settings.track == "none":
        yield
        return
    # The end of its stdin tells it that the run is over, also if this process is killed.
    with subprocess.Popen(
        boot.command(boot.MLFLOW_TRACKER, folder.path, folder.name),
        env={**_CLIENT_DEFAULTS, **environment},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        assert process.stdin and process.stdout
        try:
            yield
        finally:
            process.stdin.close()
            has_finished = False
            with suppress(KeyboardInterrupt):
                has_finished = _wait(process.stdout.fileno())
            process.kill()
            if not has_finished:
                say(f"warning: MLflow was not waited for, and may lack the last of {folder.name}; its folder has all")


def _wait(heartbeats: int) -> bool:
    """Wait for the tracker to end, for as long as it shows progress. Return whether it did."""
    deadline = time.monotonic() + LONGEST_CATCH_UP
    while (left := deadline - time.monotonic()) > 0 and select.select(
        [heartbeats], [], [], min(left, _PATIENCE_SECONDS)
    )[0]:
        if not os.read(heartbeats, 4096):
            return True
    return False
