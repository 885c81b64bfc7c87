"""The scheduler of the Kubernetes back end. It runs in the user's commands, outside the job."""

from __future__ import annotations

import dataclasses
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from hostler._core.backends.base import JobHandle, JobStatus, interrupts
from hostler._core.backends.cloud import archive
from hostler._core.backends.cloud.api_errors import ApiError
from hostler._core.backends.kubernetes import KubernetesOptions, manifests
from hostler._core.backends.kubernetes.client import Client, client_for
from hostler._core.backends.kubernetes.manifests import Manifest
from hostler._core.backends.kubernetes.status import (
    admission_problem,
    has_started,
    has_succeeded,
    index_of,
    phase_of,
    queue_of,
    status_of,
)
from hostler._core.errors import UnavailableError, UsageError
from hostler._core.job.job import Job
from hostler._core.store.folder import Folder
from hostler._core.sync.folders import SyncReceiver
from hostler._core.sync.log_sync import read_log_sync

_PART_BYTES = 1_000_000  # A Secret holds 1 MiB.
_MOST_PARTS = 24
_CLEARING_SECONDS = 20
_LOG_IS_LOST = (
    "the end of pod-0's log is lost, by rotation or with its node, and with it the run's last files and checkpoints; "
    "give --artifacts a bucket"
)


class KubernetesScheduler:
    """Creates a Job with its Service and Secrets, copies its folder back, and deletes them when it has ended."""

    def __init__(self, job: Job, options: KubernetesOptions, count: int) -> None:
        self._cwd, self._grace, self._options, self._count = job.cwd, job.settings.grace, options, count

    def describe(self, folder: Folder, variables: Mapping[str, str]) -> Manifest:
        name = manifests.object_name(folder.name, "xxxxxx")
        job = self._job(name, folder, 1, bool(variables))
        items = [
            job,
            *manifests.owned_objects(name, variables, ["(Hostler and the job, in as many Secrets as it takes)"]),
        ]
        for item in items if self._options.namespace else ():
            item["metadata"]["namespace"] = self._options.namespace
        return {"apiVersion": "v1", "kind": "List", "items": items}

    def submit(self, folder: Folder, variables: Mapping[str, str]) -> JobHandle:
        options, name = self._options, manifests.object_name(folder.name, os.urandom(3).hex())
        is_bucket = "://" in (options.artifacts or "")
        with interrupts(allowed=True):
            draft = self._job(name, folder, 1, bool(variables))
            client = client_for(options.kube_context, options.namespace)
            client.create(draft, dry_run=True)  # Before anything large is uploaded.
            data = archive.stage(folder, name, self._count, sees_artifacts=is_bucket, stop_file=manifests.STOP_FILE)
        parts = [manifests.encoded(data[start : start + _PART_BYTES]) for start in range(0, len(data), _PART_BYTES)]
        if len(parts) > _MOST_PARTS:
            raise UsageError(
                f"{folder.name} is over the {_MOST_PARTS} MB that Secrets can carry: give --artifacts a bucket"
            )
        owned_objects = manifests.owned_objects(
            name, {key: manifests.encoded(value) for key, value in variables.items()}, parts
        )
        handle = {
            "id": name,
            "submission": name,
            "context": client.context,
            "namespace": client.namespace,
            "artifacts": archive.artifacts_url(str(options.artifacts), folder) if is_bucket else None,
            "owned_objects": [f"{each['kind'].lower()}s/{each['metadata']['name']}" for each in owned_objects],
        }
        try:
            # The Job comes first and owns the rest, so that whatever deletes it deletes all.
            job = client.create(self._job(name, folder, len(parts), bool(variables)))
            owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": job["metadata"]["uid"]}
            for each in owned_objects:
                client.create(manifests.merged(each, {"metadata": {"ownerReferences": [owner]}}))
        except UsageError:
            with suppress(UsageError):
                client.delete(f"jobs/{name}")
            raise
        return handle

    def poll(self, handle: JobHandle, folder: Folder) -> JobStatus:
        client = _client(handle)
        job, pods = client.get(f"jobs/{handle['id']}"), _pods(handle)
        status = status_of(job, pods, partial(_latest_warning, client))
        if job and status.phase == "pending" and queue_of(job) and (problem := admission_problem(client, job)):
            status = dataclasses.replace(status, reason=f"{status.reason}: {problem}")
        if handle["artifacts"]:
            archive.fetch(handle, folder, status.phase == "ended")
        else:
            _fetch_by_log(handle, folder, pods, status, is_deleted=job is None)
            if job and has_succeeded(job, pods) and not _has_last_batch(folder):
                status = JobStatus("ended", _LOG_IS_LOST, is_cause=True)
        if status.phase == "ended":
            _clear_up(handle)
        return status

    def stop(self, handle: JobHandle, folder: Folder) -> None:
        """Annotate pod 0, which the kubelet shows to it as a file. Deleting the pod would lose the end of its log."""
        client, first = _client(handle), [pod for pod in _pods(handle) if index_of(pod) == 0]
        if running := [pod for pod in first if phase_of(pod) == "Running"]:
            if manifests.STOP_ANNOTATION not in running[-1]["metadata"]["annotations"]:
                client.annotate(running[-1]["metadata"]["name"], {manifests.STOP_ANNOTATION: "yes"})
        elif not first or not has_started(first[-1]):
            self.cancel(handle, folder)

    def cancel(self, handle: JobHandle, folder: Folder) -> None:
        _client(handle).delete(f"jobs/{handle['id']}")
        for pod in _pods(handle):
            _client(handle).delete(f"pods/{pod['metadata']['name']}", gracePeriodSeconds="1")

    def requeue(self, handle: JobHandle) -> None:
        """Do nothing: the container's exit status asks the Job for a new pod."""

    def _job(self, name: str, folder: Folder, parts: int, has_variables: bool) -> Manifest:
        options = self._options
        if not options.image:
            raise UsageError("--on kubernetes needs an --image, with Python and your framework in it")
        mounts = [each.split(":")[1] for each in options.volume if not each.endswith(":ro")]
        place = options.artifacts
        if place and place.startswith("/") and not (options.patch or any(map(Path(place).is_relative_to, mounts))):
            raise UsageError(
                f"--artifacts {place} would go with its pod: put it on a --volume CLAIM:/PATH, or in a bucket"
            )
        job = manifests.job(name, folder.name, options, self._grace, self._count, parts, has_variables)
        if options.patch:
            from hostler._core.options.documents import read_document

            path = Path(options.patch).expanduser()
            job = manifests.patched(job, read_document(path if path.exists() else self._cwd / path), options.patch)
        return manifests.with_cpu_count(job)


def _client(handle: JobHandle) -> Client:
    return client_for(handle["context"], handle["namespace"])


def _pods(handle: JobHandle) -> list[Manifest]:
    pods = _client(handle).find("pods", labelSelector=f"{manifests.JOB_LABEL}={handle['id']}")
    return sorted(pods, key=lambda pod: (pod["metadata"]["creationTimestamp"], phase_of(pod) != "Failed"))


def _latest_warning(client: Client, manifest: Manifest) -> str:
    with suppress(ApiError):  # Not everybody may read events.
        events = client.find("events", fieldSelector=f"involvedObject.uid={manifest['metadata']['uid']},type=Warning")
        # A pod may be quicker than its archive, and then tries again.
        events = [event for event in events if "-parcel-" not in event.get("message", "")]
        if events:
            latest = max(events, key=lambda event: event.get("lastTimestamp") or "")
            return " ".join(latest.get("message", "").removeprefix("Error creating: ").split())[:400]
    return ""


def _fetch_by_log(
    handle: JobHandle, folder: Folder, pods: Sequence[Manifest], status: JobStatus, is_deleted: bool
) -> None:
    """Apply what is new in pod 0's log. While that cannot be read, raise, so that an ended job is not cleared up.

    No error proves that the log is lost. If its node has gone, Kubernetes soon removes the pod, and that does.
    """
    first = [pod for pod in pods if index_of(pod) == 0 and has_started(pod)]
    try:
        if first:
            _read_log(_client(handle), first[-1], folder)
    except ApiError as error:
        if status.phase != "ended" or error.status in (401, 403):
            raise
        if not is_deleted:
            raise UnavailableError(
                f"its job has ended, but pod-0's log cannot be read, so it is kept ({str(error).rpartition('; ')[0]}): "
                f"try again later, or give it up with `kubectl delete job -n {handle['namespace']} {handle['id']}`"
            ) from None


def _has_last_batch(folder: Folder) -> bool:
    position = SyncReceiver(folder).position
    return bool(position and position[-1])


def _read_log(client: Client, pod: Manifest, folder: Folder) -> None:
    receiver, name = SyncReceiver(folder), pod["metadata"]["name"]
    _, after, since, *_ = receiver.position if receiver.position[:1] == [name] else (name, 0, "")
    query = {"container": manifests.CONTAINER, "timestamps": "true"} | ({"sinceTime": str(since)} if since else {})
    for batch in read_log_sync(receiver, client.log(name, **query).split(b"\n"), int(after)):
        receiver.position = [name, batch.number, batch.prefix.partition(b" ")[0].decode(), batch.is_last]
    receiver.remember()


def _clear_up(handle: JobHandle) -> None:
    """Delete the job's objects. The garbage collector would too, but after `stop` has said that nothing is left."""
    client, deadline = _client(handle), time.monotonic() + _CLEARING_SECONDS
    pods = [f"pods/{pod['metadata']['name']}" for pod in _pods(handle)]
    for path in (f"jobs/{handle['id']}", *pods, *handle.get("owned_objects", ())):
        client.delete(path)
    while _pods(handle) and time.monotonic() < deadline:
        time.sleep(0.2)
