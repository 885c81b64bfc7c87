"""The scheduler of the Kubernetes back end. It runs in the user's commands, outside the job.

`status_of` turns a Job and its pods into a `JobStatus` with a plain reason.
"""

from __future__ import annotations

import dataclasses
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from hostler._core.backends.base import JobHandle, JobStatus, interrupts
from hostler._core.backends.cloud import archive
from hostler._core.backends.cloud.api_errors import ApiError
from hostler._core.backends.kubernetes import KubernetesOptions, manifests
from hostler._core.backends.kubernetes.client import Client, client_for
from hostler._core.backends.kubernetes.manifests import CONTAINER, Manifest
from hostler._core.errors import UnavailableError, UsageError
from hostler._core.job.job import Job
from hostler._core.store.folder import Folder
from hostler._core.sync.folders import SyncReceiver
from hostler._core.sync.log_sync import MARK, read_log_sync

_PART_BYTES = 1_000_000  # A Secret holds 1 MiB.
_MOST_PARTS = 24
_CLEARING_SECONDS = 20
_LOG_IS_LOST = (
    "the end of pod-0's log is lost, by rotation or with its node, and with it the run's last files and checkpoints; "
    "give --artifacts a bucket"
)

LatestWarning = Callable[[Manifest], str]  # Gives the latest warning among an object's events.

_PULLING = "cannot pull its image: check --image, and the cluster's access to the registry"
_WAITS = {
    "ErrImagePull": _PULLING,
    "ImagePullBackOff": _PULLING,
    "ErrImageNeverPull": "lacks its image, and may not pull it",
    "InvalidImageName": "cannot pull its image: --image is no valid name",
    "CreateContainerConfigError": "cannot be set up",
    "CreateContainerError": "cannot be set up",
}

_KUEUE_VERSIONS = ("v1beta2", "v1beta1")


class KubernetesScheduler:
    """Creates a Job with its Service and Secrets, copies its folder back, and deletes them when it has ended."""

    def __init__(self, job: Job, options: KubernetesOptions, count: int) -> None:
        self._cwd, self._grace, self._options, self._count = job.cwd, job.settings.grace, options, count

    def describe(self, folder: Folder, variables: Mapping[str, str]) -> Manifest:
        name = manifests.object_name(folder.name, "xxxxxx")
        job = self._job(name, folder, 1, bool(variables))
        parts = ["(Hostler and the job, in as many Secrets as it takes)"]
        items = [job, *manifests.owned_objects(name, variables, parts)]
        for item in items if self._options.namespace else ():
            item["metadata"]["namespace"] = self._options.namespace
        return {"apiVersion": "v1", "kind": "List", "items": items}

    def submit(self, folder: Folder, variables: Mapping[str, str]) -> JobHandle:
        options, name = self._options, manifests.object_name(folder.name, os.urandom(3).hex())
        variables = {**variables, **archive.key_variable(folder)}
        is_bucket = "://" in (options.artifacts or "")
        with interrupts(allowed=True):
            draft = self._job(name, folder, 1, bool(variables))
            client = client_for(options.kube_context, options.namespace)
            client.create(draft, dry_run=True)  # Before anything large is uploaded.
            data = archive.stage(
                folder, name, self._count, variables, sees_artifacts=is_bucket, stop_file=manifests.STOP_FILE
            )
        parts = [manifests.encoded(data[start : start + _PART_BYTES]) for start in range(0, len(data), _PART_BYTES)]
        if len(parts) > _MOST_PARTS:
            raise UsageError(
                f"{folder.name} is over the {_MOST_PARTS} MB that Secrets can carry: give --artifacts a bucket"
            )
        encoded = {key: manifests.encoded(value) for key, value in variables.items()}
        owned_objects = manifests.owned_objects(name, encoded, parts)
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
        if job and status.phase == "pending" and queue_of(job) and (problem := _admission_problem(client, job)):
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
            return _brief(latest.get("message", "").removeprefix("Error creating: "))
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
    query = {"container": CONTAINER, "timestamps": "true"} | ({"sinceTime": str(since)} if since else {})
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


def index_of(pod: Manifest) -> int:
    return int(pod["metadata"].get("annotations", {}).get("batch.kubernetes.io/job-completion-index", -1))


def phase_of(pod: Manifest) -> str:
    return str(pod.get("status", {}).get("phase", "Pending"))


def has_started(pod: Manifest) -> bool:
    return any(key in _container_state(pod) for key in ("running", "terminated"))


def queue_of(job: Manifest) -> str | None:
    """Return the Kueue queue in which a Job waits, if it does."""
    queue: str | None = job["metadata"]["labels"].get("kueue.x-k8s.io/queue-name")
    return queue if job["spec"].get("suspend") else None


def has_succeeded(job: Manifest, pods: Sequence[Manifest]) -> bool:
    return bool(_condition(job, "Complete")) or any(index_of(pod) == 0 and phase_of(pod) == "Succeeded" for pod in pods)


def status_of(job: Manifest | None, pods: Sequence[Manifest], latest_warning: LatestWarning) -> JobStatus:
    """Return the status of a Job, which is None if it was deleted. The pods come oldest first."""
    if job is None and any(map(_may_be_saving, pods)):
        return JobStatus("running", "it is being deleted")
    if job is None:
        return JobStatus("ended", "it was deleted", was_cancelled=True)
    if has_succeeded(job, pods):
        return JobStatus("ended", "its launcher ended")
    if failed := _condition(job, "Failed"):
        return _failure(pods, failed)
    if _condition(job, "FailureTarget"):
        return JobStatus("running")
    if job["spec"].get("suspend"):
        queue = queue_of(job)
        return JobStatus(
            "pending", f"it waits for admission by the Kueue queue {queue}" if queue else "it is suspended"
        )
    latest = {index_of(pod): pod for pod in pods}
    for index in range(job["spec"]["completions"]):
        pod = latest.get(index)
        if pod is None:
            said = latest_warning(job)
            return JobStatus("pending", f"pod-{index} cannot be made: {said}" if said else "")
        if phase_of(pod) == "Pending":
            said = _pending_reason(pod, latest_warning)
            return JobStatus("pending", said and f"pod-{index} {said}")
        if eviction := _eviction(pod):
            return JobStatus("running" if phase_of(pod) == "Running" else "pending", f"pod-{index} {eviction}")
    return JobStatus("running")


def _may_be_saving(pod: Manifest) -> bool:
    """Tell whether this is pod 0, still running within its grace period.

    A `deletionTimestamp` is the end of that period. A pod on a lost node would stay beyond it.
    """
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    return index_of(pod) == 0 and phase_of(pod) == "Running" and pod["metadata"].get("deletionTimestamp", now) >= now


def _pending_reason(pod: Manifest, latest_warning: LatestWarning) -> str:
    if unplaced := _condition(pod, "PodScheduled", "False"):
        said = unplaced.get("message", "").partition(" preemption:")[0]
        return f"has no node to run on: {said or unplaced.get('reason')}"
    waiting = _container_state(pod).get("waiting", {})
    if problem := _WAITS.get(waiting.get("reason")):
        # A kubelet alternates between a pull and a pause, which is no news.
        said = re.sub(r'^Back-off pulling image "[^"]*"(: ErrImagePull: )?', "", waiting.get("message", ""))
        return f"{problem} ({_brief(said)})" if said else problem
    said = latest_warning(pod) if waiting else ""
    return said and f"has not started: {said}"


def _eviction(pod: Manifest) -> str:
    if disruption := _condition(pod, "DisruptionTarget"):
        verb = "preempted" if "Preemption" in disruption.get("reason", "") else "evicted"
        return f"was {verb} ({_brief(disruption.get('message') or disruption.get('reason', ''))})"
    return ""


def _failure(pods: Sequence[Manifest], condition: Manifest) -> JobStatus:
    for pod in pods:
        if _container_state(pod).get("terminated", {}).get("reason") == "OOMKilled":
            container = next(each for each in pod["spec"]["containers"] if each["name"] == CONTAINER)
            limits = container["resources"].get("limits", {})
            limit = f" at its limit of {limits['memory']}" if "memory" in limits else ""
            advice = "ask for more, as in --resource memory=64Gi"
            return JobStatus(
                "ended", f"pod-{index_of(pod)} ran out of memory{limit}, and was killed: {advice}", is_cause=True
            )
    if condition.get("reason") == "DeadlineExceeded":
        return JobStatus("ended", "it reached its activeDeadlineSeconds")
    for pod in reversed(pods):
        who, ended = f"pod-{index_of(pod)}", _container_state(pod).get("terminated", {})
        if ended.get("exitCode") in (0, 143) or phase_of(pod) != "Failed":
            continue
        if ended.get("reason") in ("StartError", "ContainerCannotRun"):
            return JobStatus(
                "ended", f"{who} cannot start ({_brief(ended.get('message', ''))}): check --image and --python"
            )
        if eviction := _eviction(pod):
            return JobStatus("ended", f"{who} {eviction}; with --artifacts it would have been replaced")
        lines = (ended.get("message") or pod["status"].get("message") or "").strip().splitlines()
        last = next((line for line in reversed(lines) if " " in line and MARK.decode() not in line), "")
        how = f"exited with status {ended['exitCode']}" if ended else "failed"
        if last:
            how += f": {_brief(last.removeprefix('error: '))}"
        return JobStatus("ended", f"{who} {how}")
    return JobStatus("ended", "a pod failed, and is gone; if it was evicted, --artifacts would have had it replaced")


def _condition(manifest: Manifest, kind: str, status: str = "True") -> Manifest | None:
    conditions = manifest.get("status", {}).get("conditions") or []
    return next((each for each in conditions if (each["type"], each["status"]) == (kind, status)), None)


def _container_state(pod: Manifest) -> dict[str, Any]:
    statuses = pod.get("status", {}).get("containerStatuses") or []
    return next((dict(each.get("state", {})) for each in statuses if each["name"] == CONTAINER), {})


def _brief(text: str) -> str:
    return " ".join(text.split())[:400]


def _admission_problem(client: Client, job: Manifest) -> str:
    """Return Kueue's own words, or nothing if it has none or the user may not read them."""
    selector = f"kueue.x-k8s.io/job-uid={job['metadata']['uid']}"
    for version in _KUEUE_VERSIONS:
        try:
            workloads = client.find(f"kueue.x-k8s.io/{version}:workloads", labelSelector=selector)
        except ApiError as error:
            if error.status == 404:
                continue
            return ""
        unreserved = (_condition(workload, "QuotaReserved", "False") for workload in workloads)
        return _brief(next((each.get("message", "") for each in unreserved if each), ""))
    return "the cluster seems to have no Kueue"
