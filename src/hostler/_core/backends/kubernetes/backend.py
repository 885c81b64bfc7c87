"""The Kubernetes back end."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from hostler._core.backends.base import ResourceRequest
from hostler._core.backends.cloud.containers import Containers, ReplicaInfo
from hostler._core.backends.kubernetes import KubernetesOptions
from hostler._core.backends.kubernetes.manifests import (
    ARCHITECTURE,
    GPU,
    JOB_VARIABLE,
    PORT,
    TPU_TOPOLOGY,
    pairs,
    pods_of_tpu_slice,
    whole_count,
)
from hostler._core.backends.kubernetes.scheduler import KubernetesScheduler
from hostler._core.errors import UsageError
from hostler._core.job.hosts import Host
from hostler._core.job.job import Job
from hostler._core.sync.log_sync import MOST_BYTES

_WITHOUT_ARTIFACTS = (
    f"note: without --artifacts, the run comes back through pod 0's log, with at most {MOST_BYTES >> 20} MiB of "
    "checkpoints and as much of other files. What no command has fetched is lost if that pod or its node is removed, "
    "or if a log of over 10 MiB is rotated as the job ends"
)


class Kubernetes(Containers):
    """Runs a job as an Indexed Job. A pod's completion index is its place, and a headless Service names pod 0."""

    options: KubernetesOptions

    def __init__(self, request: ResourceRequest, options: KubernetesOptions) -> None:
        super().__init__(request, options)
        self.image_platform = f"linux/{pairs(options.node_selector).get(ARCHITECTURE) or 'amd64'}"

    def scheduler(self) -> KubernetesScheduler:
        return KubernetesScheduler(self.request.job, self.options, len(self.expected_hosts()))

    def expected_hosts(self) -> list[Host]:
        options = self.options
        return self.computing_hosts("pod", options.gpus_per_node, options.nodes or pods_of_tpu_slice(options))

    def expected_gpus(self, host: Host) -> int:
        return self.options.gpus_per_node or whole_count(pairs(self.options.resource).get(GPU))

    def may_have_other_gpus(self) -> bool:
        # Other vendors' GPUs and MIG instances are resources of their own.
        return bool(self.options.patch) or any("/" in name and name != GPU for name in pairs(self.options.resource))

    def check(self) -> None:
        options, resources = self.options, pairs(self.options.resource)
        if GPU in resources and options.gpus_per_node not in (None, whole_count(resources[GPU])):
            raise UsageError(f"--resource {GPU}={resources[GPU]} contradicts --gpus-per-node: give only one of them")
        pods = pods_of_tpu_slice(options)
        # The TPU's runtime waits for every host of its slice, so any other number would hang.
        if pods and pods > 1:
            problem = (
                f"a TPU slice of {pairs(options.node_selector)[TPU_TOPOLOGY]} needs a worker on each of {pods} pods"
            )
            if self.request.trial_slots:
                raise UsageError(f"{problem}, and a trial stays on one: sweep on a slice of one host")
            if len(self.expected_hosts()) != pods or (self.request.most_hosts or pods) < pods:
                raise UsageError(f"{problem}: leave out --nodes and -n, and use a strategy such as -s jax")
        super().check()

    def prepare(self, top: Callable[[], Path], say: Callable[[str], None]) -> Job:
        job = super().prepare(top, say)
        if self.must_submit() and self.options.image and not self.options.artifacts:
            say(_WITHOUT_ARTIFACTS)
        return job

    def replica(self) -> ReplicaInfo:
        job = os.environ[JOB_VARIABLE]
        return ReplicaInfo(int(os.environ["JOB_COMPLETION_INDEX"]), f"{job}-0.{job}", PORT)
