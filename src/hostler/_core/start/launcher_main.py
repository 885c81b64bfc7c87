"""The entry point of a launcher in the background. `detach` in `launch/submit.py` starts it."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from hostler._core.job.job import Job
from hostler._core.protocol.specs import DetachSpec
from hostler._core.start import states
from hostler._core.start.request import Handover
from hostler._core.store.folder import Folder
from hostler._core.store.lock import Lock
from hostler._core.supervisor.workload import RunWorkload
from hostler._core.worker.control_file import read_payload
from hostler._core.workload.base import Workload


def main(payload: str, *locks: str) -> None:
    """The arguments are descriptors: of the `DetachSpec`, and of the locks, which are held until this process ends."""
    spec: DetachSpec = json.loads(read_payload(int(payload)))
    os.close(int(payload))
    for lock in locks:
        os.set_inheritable(int(lock), False)
    folder = Folder(Path(spec["path"]), spec["name"])
    handover = Handover.received()
    try:
        workload = stored_workload(folder, Job.from_json(spec["job"]), spec["limits"])
    except Exception as error:
        states.record_failure(folder, error)
    else:
        states.take_over(workload, folder, handover, [Lock(int(lock)) for lock in locks])
    handover.place.give_up()


def stored_workload(folder: Folder, job: Job, limits: dict[str, Any] | None) -> Workload:
    if folder.record()["kind"] != "sweep":
        return RunWorkload.stored(folder, job)
    from hostler._core.sweep.settings import SweepLimits
    from hostler._core.sweep.spec import stored_spec
    from hostler._core.sweep.workload import SweepWorkload
    from hostler._core.views.sweep_progress import PlainLines

    return SweepWorkload(job, stored_spec(folder), SweepLimits(**limits or {}), PlainLines())
