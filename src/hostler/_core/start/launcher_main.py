"""The entry point of every launcher that is not the user's own command. It makes the request, and runs the loop."""

from __future__ import annotations

import json
import os
import sys
from contextlib import redirect_stderr, suppress
from pathlib import Path
from typing import Literal, NoReturn

from hostler._core.job.job import Job
from hostler._core.protocol.endings import RUN_AGAIN
from hostler._core.protocol.specs import LauncherSpec
from hostler._core.start.request import LaunchRequest, Origin
from hostler._core.start.states import perform, record_failure
from hostler._core.store import lock
from hostler._core.store.folder import Folder
from hostler._core.supervisor.workload import RunWorkload
from hostler._core.worker.control_file import read_payload
from hostler._core.workload.base import Workload


def main(origin: Origin | Literal["sweep-job"], path: str, name: str, *descriptors: str) -> NoReturn:
    """Take over the folder at `path`, and exit when the launch has ended.

    The descriptors are those of a `LauncherSpec` and of the folder's locks. A scheduler's job inherits none, and reads
    the submission in the folder. A `sweep-job` is a scheduler's too, but one of several that share a sweep.
    """
    folder = Folder(Path(path), name)
    if not folder.exists() and origin in ("scheduler", "sweep-job"):
        sys.exit(f"error: {path} is not on this machine: give a --root that the cluster's nodes share")
    if origin == "sweep-job":
        _be_sweep_job(folder)
    try:
        request = _read_request(origin, folder, list(map(int, descriptors)))
        status = perform(request)[1].status if request else "stopped"
    except Exception as error:
        record_failure(folder, error)
        if origin == "via":  # Its parent shows the user what it prints as the reason why the job cannot start.
            with suppress(OSError):
                os.write(1, str(error).encode(errors="replace"))
        sys.exit(1)
    sys.exit({"pending": RUN_AGAIN, "failed": 1}.get(status, 0))


def _be_sweep_job(folder: Folder) -> NoReturn:
    """Run trials beside the sweep's other jobs. An error that gets this far is printed to this job's own log."""
    from hostler._core.sweep.jobs.journal import SharedLog

    with redirect_stderr(SharedLog(folder.launcher_log(2))):
        request = _read_request("scheduler", folder, [], is_shared=True)
        if not (request and request.job_group and request.job_group.is_current):
            sys.exit(0)
        sys.exit(1 if perform(request)[1].failure else 0)


def _read_request(
    origin: Origin, folder: Folder, descriptors: list[int], is_shared: bool = False
) -> LaunchRequest | None:
    """Return None if the job has been withdrawn. The folder `is_shared` among a sweep's several jobs."""
    spec: LauncherSpec | None
    if descriptors:
        spec, locks = json.loads(read_payload(descriptors[0])), list(map(lock.Lock, descriptors[1:]))
    else:
        from hostler._core.start.requeueing import submitted_spec

        # Whoever submitted the job holds it until the submission is written.
        held = lock.wait_for(folder.path / "lock", is_shared=is_shared)
        spec, locks = submitted_spec(folder), [held]
    if spec is None:
        return None
    os.environ.update(spec["variables"])
    job = Job.from_json(spec["job"])
    if origin == "via":
        from hostler._core.via.host_folder import job_on_host

        job = job_on_host(folder, job)
    if origin != "background":  # That one has inherited its working folder, which may have been renamed since.
        os.chdir(job.cwd)
    for descriptor in descriptors:  # Only now, since `job_on_host` may have started this process again.
        os.set_inheritable(descriptor, False)
    request = LaunchRequest.received(_stored_workload(folder, job, spec, is_shared), folder, origin, locks)
    return request.with_job_group() if is_shared else request


def _stored_workload(folder: Folder, job: Job, spec: LauncherSpec, is_shared: bool) -> Workload:
    if folder.record()["kind"] != "sweep":
        return RunWorkload.stored(folder, job)
    from hostler._core.sweep.jobs.workload import SweepJobWorkload
    from hostler._core.sweep.settings import SweepLimits
    from hostler._core.sweep.spec import stored_spec
    from hostler._core.sweep.workload import SweepWorkload
    from hostler._core.views.sweep_progress import PlainLines

    kind = SweepJobWorkload if is_shared else SweepWorkload
    return kind(job, stored_spec(folder), SweepLimits(**spec["limits"] or {}), PlainLines())
