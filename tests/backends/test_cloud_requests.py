import codecs
import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler._core.backends.base import ResourceRequest, backend_for
from hostler._core.backends.cloud.containers import add_driver_libraries
from hostler._core.backends.kubernetes.manifests import merged, object_name
from hostler._core.backends.kubernetes.scheduler import status_of
from hostler._core.backends.registry import job_options
from hostler._core.backends.vertex.backend import replica_in
from hostler._core.errors import UsageError
from hostler._core.invocation.jobs import settings_of
from hostler._core.job.job import Job
from hostler._core.job.target import Target
from hostler._core.options.fields import read_flags
from hostler._core.store.folder import Folder

KUBERNETES, VERTEX = "--on=kubernetes --image=i", "--on=vertex --image=i --project=p --region=r"


TPU_SLICE = "--resource=google.com/tpu=4 --node-selector=cloud.google.com/gke-tpu-topology"


def backend_of(words):
    settings = settings_of(read_flags(words.split(), job_options())[0])
    backend = backend_for(ResourceRequest.of_run(Job(Target("file", "train.py"), settings), Path("runs")))
    backend.check()
    return backend


def request(words, variables=None):
    return backend_of(words).scheduler().describe(Folder(Path("/none/a"), "a"), variables or {})


@given(st.text(max_size=200))
def test_any_name_is_made_valid_for_a_service_and_its_pods(name):
    assert re.fullmatch(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])", f"{object_name(name, 'abc123')}-9999")


def test_a_patch_merges_mappings_and_named_items_and_replaces_the_rest():
    base = {"a": {"b": 1, "c": 2}, "named": [{"name": "x", "v": 1}], "plain": [1, 2]}
    patch = {"a": {"b": None, "d": 3}, "named": [{"name": "y"}, {"name": "x", "w": 2}], "plain": [3]}
    named = [{"name": "x", "v": 1, "w": 2}, {"name": "y"}]
    assert merged(base, patch) == {"a": {"c": 2, "d": 3}, "named": named, "plain": [3]}


def test_a_patch_file_is_read_as_it_was_saved_and_cannot_change_the_count(tmp_path):
    (path := tmp_path / "p.yaml").write_bytes(codecs.BOM_UTF8 + b"spec:\r\n\r\n  activeDeadlineSeconds: 5\r\n")
    assert request(f"{KUBERNETES} --patch={path}")["items"][0]["spec"]["activeDeadlineSeconds"] == 5
    for text, words in (
        ("spec: {completions: 9}", "spec.completions is set by"),
        ("spec:\n\tactiveDeadlineSeconds: 5", "line 2.*tab"),
        ("tolerations: []", "begin with spec"),
        ("metadata: {annotations: {kueue.x-k8s.io/job-min-parallelism: '1'}}", "must not admit fewer"),
    ):
        path.write_text(text)
        with pytest.raises(UsageError, match=words):
            request(f"{KUBERNETES} --patch={path}")


@pytest.mark.parametrize(
    ("words", "pods"),
    [
        ("", 1),
        ("-n3", 3),
        ("-n9 --gpus-per-node=4", 3),
        ("-n4 --nodes=2", 2),
        (f"-s jax {TPU_SLICE}=2x2", 1),
        (f"-s jax {TPU_SLICE}=2x2x4", 4),
    ],
)
def test_workers_are_spread_over_pods(words, pods):
    assert request(f"{KUBERNETES} {words}")["items"][0]["spec"]["completions"] == pods


@pytest.mark.parametrize(
    ("words", "pools"),
    [
        ("-n3 --machine-type=chief=n1-highmem-8", [(1, "n1-highmem-8"), (2, "n1-standard-4")]),
        ("-n4 --nodes=1 --accelerator=l4", [(1, "g2-standard-48", "NVIDIA_L4", 4)]),
        ("-n16 --accelerator=h200-141gb", [(1, "a3-ultragpu-8g", "NVIDIA_H200_141GB", 8)] * 2),
        ("--accelerator=a100 --machine-type=a2-highgpu-4g", [(1, "a2-highgpu-4g", "NVIDIA_TESLA_A100", 4)]),
        ("-s tpu --accelerator=tpu-v3", [(1, "cloud-tpu", "TPU_V3", 8)]),
        ("-s jax --machine-type=ct5lp-hightpu-4t --tpu-topology=2x2", [(1, "ct5lp-hightpu-4t", "2x2")]),
        (
            "-s parameter-server -n3 --ps=2 --accelerator=t4 --machine-type=ps=n1-highmem-2",
            [(1, "n1-standard-4"), (3, "n1-standard-8", "NVIDIA_TESLA_T4", 1), (2, "n1-highmem-2")],
        ),
    ],
)
def test_pools_come_in_vertexs_order(words, pools):
    found = request(f"{VERTEX} {words}")["customJob"]["jobSpec"]["workerPoolSpecs"]
    assert [(pool["replicaCount"], *pool["machineSpec"].values()) for pool in found] == pools


@pytest.mark.slow
def test_the_api_knows_every_field_and_accelerator():
    from google.cloud.aiplatform_v1.types import CustomJob

    from hostler._core.backends.vertex.custom_job import _MACHINES

    extras = "--spot --disk-size=200 --service-account=a@b.c --time-limit=30d"
    for words in [
        *(f"--accelerator={kind}" for kind in _MACHINES),
        "--machine-type=ct5lp-hightpu-1t --tpu-topology=1x1",
    ]:
        job = CustomJob.from_json(json.dumps(request(f"{VERTEX} {words} {extras}", {"A": "b"})["customJob"]))
        assert job.job_spec.scheduling.timeout.days == 30


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ("--on=kubernetes", "needs an --image"),
        (f"{KUBERNETES} --resource=memory=lots", "as in memory=32Gi"),
        (f"{KUBERNETES} --volume=data", "CLAIM:/PATH"),
        (f"{KUBERNETES} --artifacts=/data --volume=data:/data:ro", "would go with its pod"),
        (f"{KUBERNETES} --artifacts=ftp://a/b", "gs://BUCKET/PATH"),
        (f"{KUBERNETES} --nodes=3 -n2", "work for only 2 of --nodes 3"),
        (f"{KUBERNETES} --nodes=2 -s mirrored", "work for only 1 of --nodes 2"),
        (f"{KUBERNETES} --num-gpus=2", "give --gpus-per-node 2"),
        (f"{KUBERNETES} --gpus-per-node=2 --resource=nvidia.com/gpu=1", "contradicts"),
        (f"{KUBERNETES} --nodes=1 --gpus-per-node=2 -n4 -s ddp", "a GPU for each of its 4 workers"),
        (f"{KUBERNETES} {TPU_SLICE}=4x4 -n2", "each of 4 pods"),
        (f"{KUBERNETES} {TPU_SLICE}=4x4 --nodes=5", "each of 4 pods"),
        (f"{KUBERNETES} {TPU_SLICE}=4x4 -s tpu", "each of 4 pods"),
        (f"{VERTEX} --accelerator=t4 --num-gpus=2", "give --gpus-per-node 2"),
        (f"{VERTEX} --machine-type=ct5lp-hightpu-4t --tpu-topology=4x4", "spans several machines"),
        ("--on=vertex --image=i", "needs --project and --region"),
        (f"{VERTEX} --gpus-per-node=2", "add --accelerator"),
        (f"{VERTEX} --accelerator=t4 --gpus-per-node=3", "1 or 2 or 4"),
        (f"{VERTEX} --accelerator=nvidia-l44", "did you mean nvidia-l4"),
        (f"{VERTEX} --accelerator=tpu-v2 -n2", "one replica"),
        (f"{VERTEX} --machine-type=ps=n1-standard-4", "add -s parameter-server"),
    ],
)
def test_bad_options_are_refused(words, error):
    with pytest.raises(UsageError, match=error):
        request(words)


@pytest.mark.parametrize(
    ("words", "patch", "cpus"),
    [
        ("", None, None),
        ("--resource=cpu=8", None, "8"),
        ("--resource=cpu=250m", None, "1"),
        ("--resource=cpu=8", 2.5, "3"),
    ],
)
def test_a_pod_is_told_the_cpus_that_it_requests(tmp_path, words, patch, cpus):
    if patch:
        container = {"name": "hostler", "resources": {"requests": {"cpu": patch}}}
        (path := tmp_path / "p.json").write_text(
            json.dumps({"spec": {"template": {"spec": {"containers": [container]}}}})
        )
        words += f" --patch={path}"
    (container,) = request(f"{KUBERNETES} {words}")["items"][0]["spec"]["template"]["spec"]["containers"]
    assert {each["name"]: each["value"] for each in container["env"]}.get("HOSTLER_NODE_CPUS") == cpus


@pytest.mark.parametrize(
    ("words", "gpus"),
    [
        (f"{KUBERNETES} --resource=nvidia.com/gpu=2", [2]),
        (f"{VERTEX} --accelerator=t4 -n3 --nodes=1", [4]),
        (f"{VERTEX} --accelerator=t4 -s parameter-server -n2", [0, 1, 1, 0]),
        (f"{VERTEX} --accelerator=tpu-v3 -s tpu", [0]),
    ],
)
def test_each_host_is_expected_to_have_the_gpus_of_its_request(words, gpus):
    backend = backend_of(words)
    assert list(map(backend.expected_gpus, backend.expected_hosts())) == gpus


def test_only_vertex_reads_buckets_from_a_folder():
    assert "/gcs" not in json.dumps(request(f"{KUBERNETES} --artifacts=gs://bucket"))
    assert (backend_of(KUBERNETES).bucket_mount, backend_of(VERTEX).bucket_mount) == (None, "/gcs/")


def test_vertex_is_given_a_pinned_image_without_its_tag():
    (pool,) = request(f"{VERTEX} --image=r:5000/a:1@sha256:11")["customJob"]["jobSpec"]["workerPoolSpecs"]
    assert pool["containerSpec"]["imageUri"] == "r:5000/a@sha256:11"


def test_a_mounted_driver_is_added_to_the_library_path_once(tmp_path):
    environment = {"LD_LIBRARY_PATH": "/own"}
    add_driver_libraries(environment, str(tmp_path))
    assert environment == {"LD_LIBRARY_PATH": "/own"}
    (tmp_path / "lib64").mkdir()
    for _ in range(2):
        add_driver_libraries(environment, str(tmp_path))
    assert environment == {"LD_LIBRARY_PATH": f"/own:{tmp_path}/lib64"}


@pytest.mark.parametrize(
    ("words", "bundles", "strategy"),
    [
        ("-n2", [(1,), (1,)], "PACK"),
        ("-n4 --nodes=3", [(2,), (1,), (1,)], "STRICT_SPREAD"),
        ("-n2 --num-gpus=2", [(1, 1), (1, 1)], "PACK"),
        ("-s mirrored --num-gpus=4", [(1, 4)], "PACK"),
        ("--gpus-per-node=4", [(4, 4)], "STRICT_SPREAD"),
        ("-n6 --gpus-per-node=4", [(3, 4), (3, 4)], "STRICT_SPREAD"),
    ],
)
def test_ray_is_asked_for_the_nodes_and_gpus_of_the_options_whatever_it_has(words, bundles, strategy):
    placement = backend_of(f"--on=ray {words}").describe()
    assert ([tuple(each.values()) for each in placement["bundles"]], placement["strategy"]) == (bundles, strategy)


def test_a_replica_takes_its_place_from_the_cluster_spec():
    cluster = {"workerpool0": ["first:2222"], "workerpool1": ["a:2222", "b:2222"], "workerpool2": ["c:2222"]}
    tasks = [{"type": f"workerpool{pool}", "index": index} for pool, index in ((0, 0), (1, 0), (1, 1), (2, 0))]
    replicas = [replica_in(json.dumps({"cluster": cluster, "task": task})) for task in tasks]
    assert [(replica.index, replica.address, replica.port) for replica in replicas] == [
        (index, "first", 2222) for index in range(4)
    ]
    assert replica_in("").index == 0
    with pytest.raises(UsageError, match="CLUSTER_SPEC"):
        replica_in("[1]")


def test_an_image_without_python_is_explained():
    ended = {"exitCode": 128, "reason": "StartError", "message": 'exec: "python3": executable file not found in $PATH'}
    pod = {
        "metadata": {"annotations": {"batch.kubernetes.io/job-completion-index": "0"}},
        "status": {"phase": "Failed", "containerStatuses": [{"name": "hostler", "state": {"terminated": ended}}]},
    }
    status = status_of({"status": {"conditions": [{"type": "Failed", "status": "True"}]}}, [pod], lambda _: "")
    assert status.phase == "ended"
    assert re.match(r"pod-0 cannot start .*python3.*: check --image and --python", status.reason)
