"""The Vertex AI back end, and its scheduler, which runs in the user's commands, outside the job."""

from __future__ import annotations

import dataclasses
import datetime
import json
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from hostler._core.backends.base import JobHandle, JobStatus, interrupts
from hostler._core.backends.cloud import archive
from hostler._core.backends.cloud.containers import Containers, ReplicaInfo
from hostler._core.backends.vertex import VertexOptions
from hostler._core.backends.vertex.client import client_for
from hostler._core.backends.vertex.custom_job import BUCKET_MOUNT, LABEL, custom_job, gpus_of_machine
from hostler._core.errors import UsageError
from hostler._core.job.hosts import Host
from hostler._core.job.settings import Settings
from hostler._core.job.strategies import STRATEGIES
from hostler._core.store.folder import Folder
from hostler._core.sync.artifacts import ARCHIVE, STOP, Artifacts

# In Vertex's order. A pool has the later names in jobs that were made through its older API.
_POOLS = (("workerpool0", "chief", "master"), ("workerpool1", "worker"), ("workerpool2", "ps"))
_PORT = 2222

_WAITS = {
    "UNSPECIFIED": "",
    "QUEUED": "Vertex AI has queued it",
    "PENDING": "Vertex AI is preparing its machines",
    "PAUSED": "Vertex AI has paused it",
}
_ENDINGS = {
    "SUCCEEDED": "its launcher ended",
    "PARTIALLY_SUCCEEDED": "its launcher ended",
    "FAILED": "it failed",
    "CANCELLED": "it was cancelled",
    "EXPIRED": "it expired",
}
# A replica's own failure is INVALID_ARGUMENT.
_TRANSIENT_CODES = {8: "RESOURCE_EXHAUSTED", 10: "ABORTED", 13: "INTERNAL", 14: "UNAVAILABLE"}
_MOST_SUCCESSORS = 3
_ERROR_DELAY = datetime.timedelta(minutes=2)  # Google says that a job gets its error about a minute after its end.
_OUT_OF_MEMORY = ("out of memory", "out-of-memory", "low on memory")


class Vertex(Containers):
    """Runs a job as a CustomJob, with a pool for each role. `CLUSTER_SPEC` tells a replica its place."""

    options: VertexOptions
    image_platform = "linux/amd64"  # Its machines need not be of this one's kind.
    bucket_mount = BUCKET_MOUNT

    def scheduler(self) -> VertexScheduler:
        return VertexScheduler(self.settings, self.options, self.expected_hosts())

    def expected_hosts(self) -> list[Host]:
        options = self.options
        # Some machines come with several GPUs, and are filled before another is asked for.
        least = gpus_of_machine(options, 1)
        hosts = self.computing_hosts("", options.gpus_per_node or (least if least > 1 else None), options.nodes)
        if STRATEGIES[self.settings.strategy].has_servers and not self.request.trial_slots:
            hosts = [Host("", role="chief"), *hosts, *[Host("", role="ps")] * (self.settings.ps or 1)]
        return [dataclasses.replace(host, name=f"replica-{index}") for index, host in enumerate(hosts)]

    def expected_gpus(self, host: Host) -> int:
        return 0 if host.role else self._gpus_per_machine

    @cached_property
    def _gpus_per_machine(self) -> int:
        return gpus_of_machine(self.options, max(host.slots or 1 for host in self.expected_hosts()))

    def replica(self) -> ReplicaInfo:
        return replica_in(os.environ.get("CLUSTER_SPEC", ""))


def replica_in(cluster_spec: str) -> ReplicaInfo:
    try:
        spec = json.loads(cluster_spec or "{}")
        if not spec.get("cluster"):  # A lone replica may be told nothing.
            return ReplicaInfo(0, "localhost", _PORT)
        pools = [[address for name in names for address in spec["cluster"].get(name, [])] for names in _POOLS]
        own = next(number for number, names in enumerate(_POOLS) if spec["task"]["type"] in names)
        address, _, port = pools[0][0].rpartition(":")
        return ReplicaInfo(sum(map(len, pools[:own])) + int(spec["task"]["index"]), address, int(port))
    except (ValueError, LookupError, TypeError, AttributeError, StopIteration):
        raise UsageError(f"CLUSTER_SPEC is not as Vertex AI documents it: {cluster_spec[:300]}") from None


class VertexScheduler:
    """Stages the archive in the bucket, creates a CustomJob, and copies its folder back from the bucket."""

    def __init__(self, settings: Settings, options: VertexOptions, hosts: Sequence[Host]) -> None:
        self._settings, self._options, self._hosts = settings, options, hosts

    def describe(self, folder: Folder, variables: Mapping[str, str]) -> dict[str, Any]:
        return self._create_request(folder, "x" * 12, self._options.artifacts or "gs://BUCKET", variables)

    def submit(self, folder: Folder, variables: Mapping[str, str]) -> JobHandle:
        options, submission = self._options, os.urandom(6).hex()
        variables = {**variables, **archive.key_variable(folder)}
        request = self._create_request(folder, submission, options.artifacts or "", variables)
        if "://" not in (options.artifacts or ""):
            raise UsageError(
                "--on vertex needs a bucket for the code and the results: add --artifacts gs://BUCKET/PATH"
            )
        url = archive.artifacts_url(str(options.artifacts), folder)
        endpoint = options.vertex_endpoint or f"{options.region}-aiplatform.googleapis.com"
        with interrupts(allowed=True):
            client, artifacts = client_for(endpoint), Artifacts(url)
            artifacts.write(
                ARCHIVE, archive.stage(folder, submission, len(self._hosts), variables, sees_artifacts=True)
            )
        try:
            name = client.create(request["parent"], request["customJob"], self._settings.start_timeout)
        except BaseException:
            artifacts.remove(ARCHIVE)
            raise
        return _named({"submission": submission, "artifacts": url, "endpoint": endpoint, "successors": 0}, name)

    def poll(self, handle: JobHandle, folder: Folder) -> JobStatus:
        job = client_for(handle["endpoint"]).get(handle["name"])
        status = _status_of(job)
        if job and _awaits_its_error(job) and not _launcher_has_ended(handle):
            status = JobStatus("running", "it has failed, and Vertex AI has not yet said why")
        if job and self._should_resubmit(job, handle, folder):
            return JobStatus(
                "pending", f"{status.reason}; it is submitted again", successor=self._successor(job, handle)
            )
        archive.fetch(handle, folder, status.phase == "ended")
        if status.phase == "ended":
            for name in (ARCHIVE, STOP):
                Artifacts(handle["artifacts"]).remove(name)
        return status

    def stop(self, handle: JobHandle, folder: Folder) -> None:
        """Ask a running job to stop through its artifacts, since a cancelled one is promised no time to save."""
        artifacts = Artifacts(handle["artifacts"])
        if artifacts.read(STOP) is None:
            artifacts.write(STOP, b"yes")
        if _status_of(client_for(handle["endpoint"]).get(handle["name"])).phase == "pending":
            self.cancel(handle, folder)

    def cancel(self, handle: JobHandle, folder: Folder) -> None:
        client_for(handle["endpoint"]).cancel(handle["name"])

    def requeue(self, handle: JobHandle) -> None:
        """Do nothing: Vertex AI restarts a preempted job by itself."""

    def _create_request(
        self, folder: Folder, submission: str, root: str, variables: Mapping[str, str]
    ) -> dict[str, Any]:
        options = self._options
        if missing := [f"--{name}" for name in ("image", "project", "region") if not getattr(options, name)]:
            raise UsageError(f"--on vertex needs {' and '.join(missing)}")
        place = f"{archive.artifacts_url(root, folder)}/{ARCHIVE}"
        job = custom_job(folder.name, submission, self._settings, options, self._hosts, place, variables)
        return {"parent": f"projects/{options.project}/locations/{options.region}", "customJob": job}

    def _should_resubmit(self, job: dict[str, Any], handle: JobHandle, folder: Folder) -> bool:
        if job["state"] != "JOB_STATE_FAILED" or job.get("error", {}).get("code") not in _TRANSIENT_CODES:
            return False
        return (
            not (_launcher_has_ended(handle) or folder.stop_request.exists())
            and handle["successors"] < _MOST_SUCCESSORS
        )

    def _successor(self, job: dict[str, Any], handle: JobHandle) -> JobHandle:
        """Submit a failed job again from the service's own copy of it, which has the variables' values."""
        count = handle["successors"] + 1
        again = {
            "displayName": job["displayName"],
            "labels": {LABEL: f"{handle['submission']}-{count}"},
            "jobSpec": job["jobSpec"],
        }
        name = client_for(handle["endpoint"]).create(handle["name"].rpartition("/customJobs/")[0], again, 10)
        return _named({**handle, "successors": count}, name)


def _launcher_has_ended(handle: JobHandle) -> bool:
    contents = Artifacts(handle["artifacts"]).contents()
    return contents.submission == handle["submission"] and contents.status is not None


def _awaits_its_error(job: dict[str, Any]) -> bool:
    """Tell whether a job has just failed, and still lacks the error that decides whether it is submitted again."""
    if job["state"] != "JOB_STATE_FAILED" or job.get("error", {}).get("code") or "endTime" not in job:
        return False
    ended = datetime.datetime.fromisoformat(f"{job['endTime'][:19]}+00:00")
    return datetime.datetime.now(datetime.timezone.utc) < ended + _ERROR_DELAY


def _named(handle: JobHandle, name: str) -> JobHandle:
    return {**handle, "name": name, "id": name.rpartition("/")[2]}


def _status_of(job: dict[str, Any] | None) -> JobStatus:
    if job is None:
        return JobStatus("ended", "it was deleted", was_cancelled=True)
    # A state that is newer than the client comes as a number.
    state = str(job["state"]).removeprefix("JOB_STATE_")
    said = " ".join(job.get("error", {}).get("message", "").split())[:800]
    if state in _WAITS:
        return JobStatus("pending", said or _WAITS[state])
    if state not in _ENDINGS:
        return JobStatus("running")
    if any(words in said.lower() for words in _OUT_OF_MEMORY):
        return JobStatus("ended", f"a replica ran out of memory: use a larger --machine-type ({said})", is_cause=True)
    return JobStatus("ended", said or _ENDINGS[state], state == "CANCELLED")
