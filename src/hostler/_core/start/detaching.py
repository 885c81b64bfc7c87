"""`--detach`: start a launcher in the background."""

from __future__ import annotations

import json
import os
import subprocess
import threading
from collections.abc import Sequence
from contextlib import ExitStack

from hostler._core import boot
from hostler._core.cluster.prepared_job import PreparedJob
from hostler._core.protocol.specs import LauncherSpec
from hostler._core.start.request import LaunchRequest
from hostler._core.store.events import append_event
from hostler._core.store.folder import Folder
from hostler._core.store.lock import Lock
from hostler._core.worker.control_file import write_payload


def detach(
    request: LaunchRequest, folder: Folder, locks: Sequence[Lock], prepared: PreparedJob, waits_for: str | None
) -> None:
    """Start a launcher that takes the request over. It inherits the locks, so the run never looks dead."""
    append_event(folder.events, {"event": "detached"})  # A resumed run must not show its earlier ending meanwhile.
    if waits_for:
        append_event(folder.events, {"event": "waiting", "reason": waits_for})
    spec: LauncherSpec = {"job": prepared.job.to_json(), "limits": request.workload.limits(), "variables": {}}
    payload, place = write_payload(json.dumps(spec).encode()), request.place
    descriptors = [payload, *(lock.descriptor for lock in locks)]
    arguments = ["background", folder.path, folder.name, *descriptors]
    command = boot.command(boot.LAUNCHER, *arguments)
    if place.descriptors:
        ticket = place.descriptors[0], place.id, place.pool
        python, *rest = boot.command(boot.QUEUE_WAITER, *ticket, folder.stop_request, *arguments)
        command = [python, "-S", *rest]  # Without the site's packages, whose start-up code takes memory.
    with ExitStack() as files:
        # The user's machine follows a run of `--via` by the output in its folder.
        paths = [folder.launcher_log(stream) if request.origin == "via" else os.devnull for stream in (1, 2)]
        output, errors = (files.enter_context(open(path, "ab")) for path in paths)
        process = subprocess.Popen(
            command,
            env={**prepared.environment, **request.variables(with_place=True)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            pass_fds=[*descriptors, *place.descriptors],
            start_new_session=True,
        )
    os.close(payload)
    place.close()
    threading.Thread(target=process.wait, daemon=True).start()  # A Python caller lives on, and must reap it.
