"""The manifests of the objects that make a job on Kubernetes, for `KubernetesScheduler`. It does no I/O."""

from __future__ import annotations

import base64
import math
import os
import re
import signal
import unicodedata
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from hostler._core.backends.cloud.archive import container_command
from hostler._core.backends.kubernetes import KubernetesOptions
from hostler._core.errors import UsageError

Manifest = dict[str, Any]

PORT = 29411
CONTAINER = "hostler"
JOB_VARIABLE, _CPUS_VARIABLE = "HOSTLER_KUBERNETES_JOB", "HOSTLER_NODE_CPUS"
JOB_LABEL, STOP_ANNOTATION = "hostler/job", "hostler/stop"
_MOUNT = "/var/run/hostler"
STOP_FILE = f"{_MOUNT}/stop"

_SECONDS_TO_COPY_OUT = 60
_KEPT_SECONDS = 7 * 24 * 3600  # A detached job's folder may be in its pod's log alone.
# The field by which Kubernetes tells a list's items apart. The first that all items have is taken.
_MERGE_KEYS = ("mountPath", "name")
_PARTIAL_ADMISSION = "kueue.x-k8s.io/job-min-parallelism"

GPU, TPU = "nvidia.com/gpu", "google.com/tpu"
TPU_TOPOLOGY, ARCHITECTURE = "cloud.google.com/gke-tpu-topology", "kubernetes.io/arch"


def object_name(run: str, mark: str) -> str:
    """Return a Job's name for a run. It begins with a letter, for the Service, and leaves room for a pod's index."""
    plain = unicodedata.normalize("NFKD", run).encode("ascii", "ignore").decode().lower()
    stem = re.sub(r"[^a-z0-9]+", "-", plain).strip("-")
    stem = stem if stem[:1].isalpha() else f"run-{stem}"
    return f"{stem[:42].rstrip('-')}-{mark}"


def job(
    name: str, run: str, options: KubernetesOptions, grace: float, count: int, parts: int, has_variables: bool
) -> Manifest:
    sources: list[Manifest] = [{"secret": {"name": _part_name(name, part)}} for part in range(parts)]
    stop = {"path": "stop", "fieldRef": {"fieldPath": f"metadata.annotations['{STOP_ANNOTATION}']"}}
    volumes = [
        {"name": "hostler", "projected": {"sources": [*sources, {"downwardAPI": {"items": [stop]}}]}},
        {"name": "shm", "emptyDir": {"medium": "Memory"}},  # The default 64 MiB are too few for NCCL and data loaders.
    ]
    mounts = [{"name": "hostler", "mountPath": _MOUNT, "readOnly": True}, {"name": "shm", "mountPath": "/dev/shm"}]
    claims: dict[str, str] = {}
    for claim, path, *flags in (each.split(":") for each in options.volume):
        if claim not in claims:
            claims[claim] = f"volume-{len(claims)}"
            volumes.append({"name": claims[claim], "persistentVolumeClaim": {"claimName": claim}})
        mounts.append({"name": claims[claim], "mountPath": path, "readOnly": bool(flags)})
    container = {
        "name": CONTAINER,
        "image": options.image,
        "command": container_command(options.python, f"{_MOUNT}/part-"),
        "env": [{"name": JOB_VARIABLE, "value": name}],
        "envFrom": [{"secretRef": {"name": _variables_name(name)}}] if has_variables else [],
        "resources": _resources(options),
        "volumeMounts": mounts,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    pod = {
        "restartPolicy": "Never",
        "subdomain": name,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": math.ceil(grace) + _SECONDS_TO_COPY_OUT,
        "serviceAccountName": options.service_account,
        "nodeSelector": pairs(options.node_selector),
        "containers": [_without_empty(container)],
        "volumes": volumes,
    }
    # An evicted pod is replaced, and any other failure ends the job: the launcher does the restarts.
    asked = {"containerName": CONTAINER, "operator": "In", "values": [128 + signal.SIGTERM]}
    rules: list[Manifest] = [{"action": "Ignore", "onExitCodes": asked}]
    if options.artifacts:
        rules.append({"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]})
    spec = {
        "completionMode": "Indexed",
        "completions": count,
        "parallelism": count,
        "backoffLimit": 0,
        "podFailurePolicy": {"rules": rules},
        "successPolicy": {"rules": [{"succeededIndexes": "0"}]},
        "ttlSecondsAfterFinished": _KEPT_SECONDS,
        "template": {"metadata": {"labels": _labels(name)}, "spec": _without_empty(pod)},
    }
    metadata = {"name": name, "labels": _labels(name), "annotations": {"hostler/run": run}}
    manifest = {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}
    if options.kueue:
        queued = {"metadata": {"labels": {"kueue.x-k8s.io/queue-name": options.kueue}}, "spec": {"suspend": True}}
        return dict(merged(manifest, queued))
    return manifest


def owned_objects(name: str, variables: Mapping[str, str] | None, parts: Sequence[str]) -> list[Manifest]:
    """Return the Service and the Secrets, whose values come encoded. Pods wait for the archive, so that comes last."""

    def made(kind: str, own_name: str, **fields: Any) -> Manifest:
        return {"apiVersion": "v1", "kind": kind, "metadata": {"name": own_name, "labels": _labels(name)}, **fields}

    service = {
        "clusterIP": "None",
        "selector": {JOB_LABEL: name},
        "publishNotReadyAddresses": True,
        "ports": [{"name": "launcher", "port": PORT}],
    }
    secrets = {_variables_name(name): dict(variables)} if variables else {}
    secrets |= {_part_name(name, part): {f"part-{part:03}": data} for part, data in enumerate(parts)}
    return [
        made("Service", name, spec=service),
        *(made("Secret", own, immutable=True, data=data) for own, data in secrets.items()),
    ]


def encoded(value: str | bytes) -> str:
    return base64.b64encode(os.fsencode(value)).decode()


def merged(base: Any, patch: Any) -> Any:
    """Apply a patch. Mappings merge, and null deletes. Lists of named items merge by name, and others are replaced."""
    if isinstance(patch, dict):
        base = base if isinstance(base, dict) else {}
        changed = {key: merged(base.get(key), value) for key, value in patch.items() if value is not None}
        return {key: value for key, value in (base | changed).items() if key in changed or key not in patch}
    if isinstance(base, list) and isinstance(patch, list) and patch:
        for key in _MERGE_KEYS:
            if all(isinstance(item, dict) and isinstance(item.get(key), str) for item in base + patch):
                items = {item[key]: item for item in base}
                return list((items | {item[key]: merged(items.get(item[key]), item) for item in patch}).values())
    return patch


def patched(manifest: Manifest, patch: Manifest, source: str) -> Manifest:
    if unknown := sorted(patch.keys() - manifest.keys()):
        raise UsageError(
            f'{source}: a Job has no "{unknown[0]}": begin with spec, and put a pod\'s fields in spec.template.spec'
        )
    result: Manifest = merged(manifest, patch)
    fixed = [
        ("kind",),
        ("metadata", "name"),
        ("metadata", "namespace"),
        ("spec", "template", "metadata", "labels", JOB_LABEL),
    ]
    for path in (*fixed, *(("spec", field) for field in ("completionMode", "completions", "parallelism"))):
        if _at(result, path) != _at(manifest, path):
            raise UsageError(f"{source}: {'.'.join(path)} is set by Hostler's options: leave it out")
    if _at(result, ("metadata", "annotations", _PARTIAL_ADMISSION)):
        raise UsageError(
            f"{source}: the launcher waits for all pods, so Kueue must not admit fewer: leave out {_PARTIAL_ADMISSION}"
        )
    return result


def with_cpu_count(manifest: Manifest) -> Manifest:
    """Tell the agents how many CPUs their pod has requested. A request sets no quota, so they see all of the node's."""
    containers = _at(manifest, ("spec", "template", "spec", "containers"))
    own = [each for each in containers if _at(each, ["name"]) == CONTAINER] if isinstance(containers, list) else []
    if not (own and (cpus := whole_count(_at(own[0], ("resources", "requests", "cpu"))))):
        return manifest
    told = {"name": CONTAINER, "env": [{"name": _CPUS_VARIABLE, "value": str(cpus)}]}
    return dict(merged(manifest, {"spec": {"template": {"spec": {"containers": [told]}}}}))


def _at(value: Any, path: Sequence[str]) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _resources(options: KubernetesOptions) -> Manifest:
    """Return a pod's resources. All are limits, and so requests too, except CPUs, where a limit only throttles."""
    limits = ({GPU: str(options.gpus_per_node)} if options.gpus_per_node else {}) | pairs(options.resource)
    requests = {"cpu": limits.pop("cpu")} if "cpu" in limits else {}
    return _without_empty({"requests": requests, "limits": limits})


def _labels(name: str) -> dict[str, str]:
    return {"app.kubernetes.io/managed-by": "hostler", JOB_LABEL: name}


def _variables_name(name: str) -> str:
    return f"{name}-env"


def _part_name(name: str, part: int) -> str:
    return f"{name}-parcel-{part}"


def _without_empty(fields: Mapping[str, Any]) -> Manifest:
    return {name: value for name, value in fields.items() if value not in (None, [], {})}


def pairs(entries: Sequence[str]) -> dict[str, str]:
    return dict(entry.split("=", 1) for entry in entries)


def whole_count(quantity: object) -> int:
    """Return a quantity such as 2, 1.5 or 1500m, rounded up. Any other gives 0, and is left to the API server."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?)(m?)", str(quantity))
    return math.ceil(Fraction(found[1]) / (1000 if found[2] else 1)) if found else 0


def pods_of_tpu_slice(options: KubernetesOptions) -> int | None:
    """Return how many pods a TPU slice on GKE takes: one for each of its hosts. Without a slice it is None."""
    topology = pairs(options.node_selector).get(TPU_TOPOLOGY, "")
    chips_per_pod = whole_count(pairs(options.resource).get(TPU))
    if not (chips_per_pod and re.fullmatch(r"[1-9]\d{0,2}(x[1-9]\d{0,2}){1,2}", topology)):
        return None
    return math.ceil(math.prod(map(int, topology.split("x"))) / chips_per_pod)
