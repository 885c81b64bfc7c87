"""Turn a Job and its pods into a `JobStatus` with a plain reason, for `KubernetesScheduler.poll`."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Sequence
from typing import Any

from hostler._core.backends.base import JobStatus
from hostler._core.backends.cloud.api_errors import ApiError
from hostler._core.backends.kubernetes.client import Client
from hostler._core.backends.kubernetes.manifests import CONTAINER, Manifest
from hostler._core.sync.log_sync import MARK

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

_VERSIONS = ("v1beta2", "v1beta1")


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
            limits = next(each for each in pod["spec"]["containers"] if each["name"] == CONTAINER)["resources"].get(
                "limits", {}
            )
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


def admission_problem(client: Client, job: Manifest) -> str:
    """Return Kueue's own words, or nothing if it has none or the user may not read them."""
    selector = f"kueue.x-k8s.io/job-uid={job['metadata']['uid']}"
    for version in _VERSIONS:
        try:
            workloads = client.find(f"kueue.x-k8s.io/{version}:workloads", labelSelector=selector)
        except ApiError as error:
            if error.status == 404:
                continue
            return ""
        conditions = [each for workload in workloads for each in workload.get("status", {}).get("conditions") or ()]
        unreserved = (each for each in conditions if (each["type"], each["status"]) == ("QuotaReserved", "False"))
        return " ".join(next((each.get("message", "") for each in unreserved), "").split())[:400]
    return "the cluster seems to have no Kueue"
