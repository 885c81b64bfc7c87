"""The job archive: a zip file with Hostler, the job's manifest and perhaps its folder.

A cloud's scheduler makes it in the submitting process. Each container unpacks it first, and then runs
`container_main.py` from it.
"""

from __future__ import annotations

import dataclasses
import hashlib
import io
import json
import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hostler._core import boot
from hostler._core.backends.base import JobHandle
from hostler._core.backends.bundle import launchers_files
from hostler._core.backends.options import CloudOptions, read_options
from hostler._core.errors import UsageError
from hostler._core.experiment.registry import built_in_action
from hostler._core.job.job import Job
from hostler._core.project.relocate import relative_to_snapshot
from hostler._core.project.snapshot import Manifest
from hostler._core.store.events import append_event
from hostler._core.store.folder import Folder
from hostler._core.store.layout import NEEDED_TO_RUN
from hostler._core.store.submission import read_submission
from hostler._core.sync.artifacts import STOP, Artifacts, Contents
from hostler._core.sync.folders import SyncReceiver, list_files, superseded, with_emptied_folders
from hostler._core.sync.log_sync import MOST_BYTES, too_large
from hostler._core.sync.trees import Entries

MANIFEST, FOLDER, SITE = "manifest.json", "folder", "site"
SECRETS_KEY = "HOSTLER_SECRETS_KEY"

# For `python -c`, with the archive's URL or the start of its parts' paths, and perhaps the folder in which buckets are
# mounted. A scheduler would expand "$(" in it.
_LOADER = f"""\
import glob, io, os, sys, tempfile, zipfile
if sys.version_info < (3, 10):
    sys.exit("error: the image has Python " + sys.version.split()[0] + ", and 3.10 is needed")
place = sys.argv[1]
if sys.argv[2:] and os.path.isdir(sys.argv[2]):
    place = place.replace("gs://", sys.argv[2])
if "://" in place:
    data = __import__("fsspec").open(place).open().read()
else:
    data = b"".join(open(part, "rb").read() for part in sorted(glob.glob(place + "*")))
home = tempfile.mkdtemp(prefix="hostler-")
zipfile.ZipFile(io.BytesIO(data)).extractall(home)
os.execv(sys.executable, [sys.executable, home + "/{SITE}/hostler/_core/boot.py", "{boot.CONTAINER}", home])
"""


def container_command(python: str | None, place: str, bucket_mount: str | None = None) -> list[str]:
    return [python or "python3", "-c", _LOADER, place.replace("$", "$$"), *filter(None, [bucket_mount])]


@dataclass(frozen=True)
class JobManifest:
    """What each container is told about its job. It is written and read by the same copy of Hostler."""

    submission: str  # The id of this submission.
    name: str  # The folder's.
    queue_record: dict[str, Any]  # A `Submission`. Its job's paths count from the top of the code.
    code: str  # The snapshot's name in the folder.
    count: int  # Of containers.
    secret: str
    artifacts: str | None
    carried: Entries | None  # The folder's files in the archive. With them, changes are copied back through the log.
    stop_file: str | None  # It gets content if the job is to stop. Without one, the artifacts say so.
    sealed_secrets: str = ""  # The run's secrets, in a form that is of no use without the job's `SECRETS_KEY`.

    def unsealed_secrets(self, key: str) -> list[str]:
        values: list[str] = json.loads(_sealed(bytes.fromhex(self.sealed_secrets), key)) if self.sealed_secrets else []
        return values


def key_variable(folder: Folder) -> dict[str, str]:
    """Return the variable with a new key for the run's secrets, if it has any.

    Others may read a bucket or the description of a job. So the one gets the sealed secrets, and the other the key.
    """
    return {SECRETS_KEY: secrets.token_hex()} if folder.secrets.values else {}


def _sealed(data: bytes, key: str) -> bytes:
    """Encrypt or decrypt. A key is used for one text only."""
    return bytes(a ^ b for a, b in zip(data, hashlib.shake_256(key.encode()).digest(len(data)), strict=True))


def artifacts_url(root: str, folder: Folder) -> str:
    """Return where a folder is kept under `--artifacts`. A hash keeps runs of one name, and copies, apart."""
    if not folder.exists():
        return f"{root}/{folder.name}-{'x' * 8}"
    record = folder.record()
    mark = hashlib.sha256(f"{record['created']!r}{record.get('copy', '')}".encode()).hexdigest()[:8]
    return f"{root}/{folder.name}-{mark}"


def _spare_in_snapshot(folder: Folder, left_out: Collection[str]) -> set[str]:
    """Return those of the snapshot's files that the job can start without. It fails if it reads one."""
    snapshot = folder.snapshots()[-1]
    prefix, manifest = f"{snapshot.relative_to(folder.outermost.path)}/", Manifest.read(snapshot)
    names = {name for name in left_out if name.startswith(prefix) and not name.endswith(".py")}
    if not (names and manifest.taken):
        return set()
    lacking = {name.removeprefix(prefix): [-1, -1] for name in names}
    dataclasses.replace(manifest, over_limit=manifest.over_limit | lacking).write(snapshot)
    return names


def stage(
    folder: Folder,
    submission: str,
    count: int,
    variables: Mapping[str, str],
    *,
    sees_artifacts: bool,
    stop_file: str | None = None,
) -> bytes:
    """Record the submission, put the folder where the job will find it, and return the archive."""
    record = read_submission(folder)
    assert record
    job = Job.from_json(record.job)
    _refuse_a_second_training(folder, job)
    append_event(folder.events, {"event": "submitted", "backend": job.settings.on, "id": submission})
    root = read_options(CloudOptions, job.settings).artifacts
    url = root and artifacts_url(root, folder)
    receiver = SyncReceiver(folder)
    if url and sees_artifacts:
        artifacts = Artifacts(url, folder.secrets.values)
        artifacts.remove(STOP)
        receiver.known = artifacts.push(folder, artifacts.contents(), Contents(), only_latest=False).files
    else:
        receiver.known = list_files(folder)
        left_out = too_large(receiver.known)
        if spared := _spare_in_snapshot(folder, left_out):
            receiver.known = list_files(folder)
        if needed := sorted(filter(NEEDED_TO_RUN.match, left_out - spared - superseded(receiver.known))):
            raise UsageError(
                f"{needed[0]} is beyond the {MOST_BYTES >> 20} MiB that go with a job: give --artifacts a bucket"
            )
        for name in with_emptied_folders(receiver.known, left_out):
            del receiver.known[name]
    receiver.position = []
    receiver.remember()
    sent = relative_to_snapshot(job, Path(folder.record()["top"]))
    manifest = JobManifest(
        submission,
        folder.name,
        {**vars(record), "job": sent.to_json()},
        folder.snapshots()[-1].name,
        count,
        secrets.token_hex(),
        url,
        None if url and sees_artifacts else receiver.known,
        stop_file,
        _sealed(json.dumps(folder.secrets.values).encode(), key).hex() if (key := variables.get(SECRETS_KEY)) else "",
    )
    return _pack(folder, manifest)


def fetch(handle: JobHandle, folder: Folder, has_ended: bool) -> None:
    """Bring the folder up to date from its artifacts. Checkpoints, which may be large, come at the end."""
    artifacts, receiver = Artifacts(handle["artifacts"], folder.secrets.values), SyncReceiver(folder)
    contents = artifacts.contents()
    if contents.submission == handle["submission"] and contents.files != receiver.known:
        try:
            artifacts.pull(receiver, contents.files, checkpoints=has_ended)
        finally:
            receiver.remember()


def _refuse_a_second_training(folder: Folder, job: Job) -> None:
    """Refuse to train a model that another submitted job trains. Each has its own copy, so no lock would."""

    def trains(job: Job) -> bool:
        known = job.action and job.action.model_dir and built_in_action(job.action.name or "")
        return bool(known and known.trains)

    for other in folder.outermost.children() if trains(job) else ():
        if other.path != folder.path and (record := read_submission(other)) and trains(Job.from_json(record.job)):
            raise UsageError(f"{other.name} trains this model already: stop that run, or choose another --name")


def _pack(folder: Folder, manifest: JobManifest) -> bytes:
    import zipfile

    files = {f"{SITE}/{name}": path for name, path in launchers_files(folder.record()["kind"] == "sweep").items()}
    files |= {
        f"{FOLDER}/{name}": folder.outermost.path / name
        for name, entry in (manifest.carried or {}).items()
        if entry.is_file
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(MANIFEST, json.dumps(vars(manifest)))
        for name, path in files.items():
            archive.writestr(name, path.read_bytes())
    return buffer.getvalue()
