"""The entry point of the process that checks a job on the host of `--via`, and detaches or submits it there.

What it says on stderr is shown to the user, and what it prints on stdout is the reason why the job cannot start.
"""

from __future__ import annotations

import json
import os
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from hostler._core import boot
from hostler._core.agent import environments
from hostler._core.cli.command import say
from hostler._core.errors import UsageError
from hostler._core.job.job import Job
from hostler._core.project.relocate import relocated
from hostler._core.protocol.specs import Recipe
from hostler._core.start import states
from hostler._core.start.launcher_main import stored_workload
from hostler._core.start.request import Handover
from hostler._core.store.folder import Folder
from hostler._core.store.lock import Lock
from hostler._core.via.host_folder import fill_working_folder
from hostler._core.worker.control_file import read_payload

# The one package of a sweep's launcher that is compiled, and so cannot be sent.
_NUMPY: Recipe = {"source": "the sweep's launcher", "files": {"requirements.txt": "numpy\n"}}


def main(payload: str, lock: str) -> None:
    request = json.loads(read_payload(int(payload)))
    folder = Folder(Path(request["path"]), request["name"])
    os.environ.update(request["variables"])
    try:
        job = Job.from_json(request["job"])
        if folder.record()["kind"] == "sweep" and not find_spec("numpy"):
            if not job.settings.install:
                raise UsageError(f"a sweep needs numpy, which {sys.executable} lacks: give --install, or --python")
            python = str(environments.build(_NUMPY, say))
            os.execv(python, [python, *boot.command(boot.VIA_LAUNCHER, payload, lock)[1:]])
        for descriptor in (payload, lock):
            os.set_inheritable(int(descriptor), False)
        work = fill_working_folder(folder)
        job = relocated(job, work, folder.outermost.path)
        folder.write_record(folder.record() | {"top": str(work), "job": job.to_json()})
        os.makedirs(job.cwd, exist_ok=True)
        os.chdir(job.cwd)
        workload = stored_workload(folder, job, request["limits"])
        states.pass_on_from_here(workload, folder, Handover.received(), Lock(int(lock)))
    except (UsageError, OSError) as error:
        with suppress(OSError):
            os.write(1, str(error).encode(errors="replace"))
        states.record_failure(folder, error)  # For a user who has not heard it.
        sys.exit(2)
