import json

import pytest

from clusters.containers import BARE_IMAGE
from clusters.counting import COUNTING, wait_until_counting
from support import REPOSITORY, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("kubernetes")]

CLAIM = """
apiVersion: v1
kind: PersistentVolume
metadata: {name: shared}
spec: {capacity: {storage: 1Gi}, accessModes: [ReadWriteMany], hostPath: {path: /shared}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: shared}
spec: {resources: {requests: {storage: 1Gi}}, accessModes: [ReadWriteMany], volumeName: shared}
"""
WORKLOADS = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: workloads.kueue.x-k8s.io, annotations: {api-approved.kubernetes.io: unapproved}}
spec:
  group: kueue.x-k8s.io
  scope: Namespaced
  names: {kind: Workload, plural: workloads}
  versions:
    - name: v1beta1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""
SAVING = """
    import os, random, hostler

    def fit(size: int):
        before = hostler.restore()
        hostler.checkpoint(random.Random(size).randbytes(size), step=size)
        (hostler.context().run_dir / "model.bin").write_bytes(random.randbytes(size if before is None else 0))
        return [before and len(before), os.environ.get("HOSTLER_NODE_CPUS")]
"""


@pytest.fixture
def cluster(on):
    cluster = on("kubernetes")
    yield cluster
    cluster.clear()


def shown(project, words, name="a"):
    """Wait until `show` says this."""
    wait_for(lambda: words in project.hostler("show", name).stdout)


def test_options_reach_the_job_and_a_queued_one_leaves_nothing_when_stopped(project, cluster):
    project.write("train.py", "")
    project.write("patch.yaml", "spec:\n  template:\n    spec:\n      containers: [{name: hostler, workingDir: /w}]")
    words = "--nodes=3 --gpus-per-node=2 --resource=memory=1Gi --resource=cpu=2 --resource=google.com/tpu=4"
    words += (
        " --node-selector=pool=main --volume=data:/data:ro --service-account=trainer --kueue=team --patch=patch.yaml"
    )
    name = "7 Über_Läufe"
    project.hostler(
        "run", "--on=kubernetes", "--detach", f"--name={name}", *words.split(), "--env=T=hunter2", "train.py"
    )
    (job,) = cluster.objects("jobs")
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert job["metadata"]["name"].startswith("run-7-uber-laufe-")
    assert (job["spec"]["completions"], job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"]) == (3, "team")
    assert (pod["serviceAccountName"], pod["nodeSelector"], container["workingDir"]) == (
        "trainer",
        {"pool": "main"},
        "/w",
    )
    limits = {"nvidia.com/gpu": "2", "memory": "1Gi", "google.com/tpu": "4"}
    assert container["resources"] == {"limits": limits, "requests": {"cpu": "2"}}
    assert {"name": "volume-0", "mountPath": "/data", "readOnly": True} in container["volumeMounts"]
    assert "hunter2" not in json.dumps(job) + (project / "runs" / name / "queue.json").read_text()
    assert {each["metadata"]["ownerReferences"][0]["uid"] for each in cluster.objects("services,secrets")} == {
        job["metadata"]["uid"]
    }
    shown(project, "waits for admission by the Kueue queue team: the cluster seems to have no Kueue", name)
    cluster.apply(WORKLOADS)
    cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")
    unreserved = {"type": "QuotaReserved", "status": "False", "message": "LocalQueue team doesn't exist"}
    workload = {
        "apiVersion": "kueue.x-k8s.io/v1beta1",
        "kind": "Workload",
        "metadata": {"name": "w", "labels": {"kueue.x-k8s.io/job-uid": job["metadata"]["uid"]}},
        "status": {"conditions": [unreserved]},
    }
    cluster.apply(json.dumps(workload))
    shown(project, "the Kueue queue team: LocalQueue team doesn't exist", name)
    cluster.kubectl("patch", "job", job["metadata"]["name"], "-p", '{"spec": {"suspend": false}}')
    shown(project, 'serviceaccount "trainer" not found', name)
    project.hostler("stop", name)
    assert (cluster.objects(), project.json("show", name)["status"]) == ([], "stopped")


@pytest.mark.parametrize(
    ("option", "reason"),
    [
        ("--gpus-per-node=3", "has no node to run on: 0/1 nodes are available: 1 Insufficient nvidia.com/gpu"),
        ("--image=example/none", "cannot pull its image"),
    ],
)
def test_a_pending_job_says_why(project, cluster, option, reason):
    project.write("train.py", "")
    follower = project.start("run", "--name=a", "--on=kubernetes", "--nodes=2", option, "train.py")
    wait_for(lambda: reason in follower.stderr.readline())
    assert project.json("show", "a")["status"] == "pending"
    project.hostler("stop", "a")
    assert (follower.wait(60), cluster.objects()) == (143, [])


def test_mistakes_are_refused_and_leave_nothing(project, cluster):
    project.write("train.py", "")
    project.write("patch.yaml", "spec: {template: {spec: {toleratons: []}}}")
    for option, words in {
        "--patch=patch.yaml": 'unknown field "spec.template.spec.toleratons"',
        "--namespace=other": "cannot create resource",
        "--kube-context=other": "check KUBECONFIG and --kube-context",
    }.items():
        assert words in project.refuses("run", "--on=kubernetes", option, "train.py")
    words, wrong = ["--on=kubernetes", f"--artifacts={cluster.bucket()}"], {"AWS_SECRET_ACCESS_KEY": "wrong"}
    assert "cannot use s3://bucket/train-" in project.refuses("run", *words, "train.py", env=wrong)
    assert "no such file" in project.refuses("run", "--on=kubernetes", "train.py", env={"KUBECONFIG": "/none"})
    project.prefix = ["unshare", "--net"]
    assert "cannot reach https://127.0.0.1:6443" in project.refuses("run", "--on=kubernetes", "train.py")
    assert (cluster.objects(), list(project.path.glob("runs/[!.]*"))) == ([], [])


@pytest.mark.parametrize(
    ("index", "store"), [pytest.param(1, None, marks=pytest.mark.release), (0, "bucket"), (0, "volume")]
)
@pytest.mark.release_with("volume")
def test_an_evicted_pod_saves_and_its_successor_goes_on(project, cluster, index, store):
    project.write("train.py", COUNTING)
    words = [f"--artifacts={cluster.bucket()}"] if store == "bucket" else []
    if store == "volume":
        cluster.apply(CLAIM)
        words = ["--volume=shared:/mnt/shared", "--artifacts=/mnt/shared/runs"]
    follower = project.start("run", "--name=a", *cluster.options, *words, "train.py:fit")
    wait_until_counting(project)
    cluster.evict(cluster.running_pod(index))
    wait_until_counting(project, attempt=2)
    project.hostler("stop", "a")
    assert (follower.wait(60), cluster.objects()) == (143, [])
    before, _, after, _ = (event["value"] for event in project.events("a", "result"))
    assert after[0] == before[1] > 0
    assert list(project.path.glob(f"runs/a/checkpoints/*-step{after[1]}/state.pickle"))


@pytest.mark.release
def test_a_job_that_is_suspended_as_kueue_does_it_saves_and_goes_on(project, cluster):
    project.write("train.py", COUNTING)
    cluster.apply(CLAIM)
    words = ["--volume=shared:/mnt/shared", "--artifacts=/mnt/shared/runs"]
    follower = project.start("run", "--name=a", *cluster.options, *words, "train.py:fit")
    wait_until_counting(project)
    job = cluster.kubectl("get", "jobs", "-oname").strip()
    cluster.kubectl("patch", job, "-p", '{"spec": {"suspend": true}}')
    wait_for(lambda: not cluster.objects("pods"))
    cluster.kubectl("patch", job, "-p", '{"spec": {"suspend": false}}')
    wait_until_counting(project, attempt=2)
    project.hostler("stop", "a")
    assert follower.wait(60) == 143
    before, _, after, _ = (event["value"] for event in project.events("a", "result"))
    assert after[0] == before[1] > 0


@pytest.mark.release
def test_without_artifacts_the_launchers_eviction_ends_the_run(project, cluster):
    project.write("train.py", COUNTING)
    follower = project.start("run", "--name=a", "--on=kubernetes", "train.py:fit")
    wait_until_counting(project)
    cluster.evict(cluster.running_pod(0))
    assert "--artifacts" in follower.communicate(timeout=120)[1].splitlines()[-2]
    assert (follower.returncode, cluster.objects()) == (1, [])
    assert list(project.path.glob("runs/a/checkpoints/*/state.pickle"))


def test_a_kill_for_memory_is_named(project, cluster):
    project.write("train.py", COUNTING)
    follower = project.start("run", "--name=a", *cluster.options, "--resource=memory=1Gi", "train.py:fit")
    wait_until_counting(project)
    cluster.kubectl("annotate", "pod", cluster.running_pod(1), "test/kill=OOMKilled")
    assert "pod-1 ran out of memory at its limit of 1Gi" in follower.communicate(timeout=120)[1]
    assert follower.returncode == 1


def test_a_detached_run_comes_home_whole_though_its_log_was_rotated(project, cluster):
    project.write(
        "train.py",
        """
        import os, pathlib, random, time

        pathlib.Path("made.txt").write_text("here")
        print(random.Random(0).randbytes(700_000).hex())
        print("halfway", flush=True)
        while not os.path.exists("/dev/shm/go"):
            time.sleep(0.05)
        print("the end")
        """,
    )
    project.hostler("run", "--name=a", "--detach", "--on=kubernetes", f"--image={BARE_IMAGE}", "train.py")
    pod = cluster.running_pod(0)
    wait_for(lambda: "#hostler" in (log := cluster.kubectl("logs", pod)) and "halfway" in log)
    cluster.kubectl("annotate", "pod", pod, "test/rotate=1")
    wait_for(lambda: "halfway" not in cluster.kubectl("logs", pod))
    (cluster.folder / "pods" / pod / "shm/go").touch()
    lines = project.hostler("logs", "-f", "a").stdout.splitlines()
    assert (len(lines[0]), lines[1:]) == (1_400_000, ["halfway", "the end"])
    assert (project / "runs/a/from-pod-0/made.txt").read_text() == "here"


def test_a_finished_job_is_kept_until_its_log_has_been_read(project, cluster):
    project.write("train.py", "def fit():\n    return 7")
    said = project.hostler("run", "--name=a", "--detach", "--on=kubernetes", "train.py:fit").stderr
    assert "note: without --artifacts" in said
    cluster.kubectl("wait", "--for=condition=Complete", "jobs", "--all", "--timeout=100s")
    try:
        for status in ("500", "404"):
            (cluster.folder / "log-status").write_text(status)
            assert "so it is kept" in project.hostler("show", "a").stderr
            assert cluster.objects("jobs")
    finally:
        (cluster.folder / "log-status").unlink()
    assert (project.json("show", "a")["result"], cluster.objects()) == (7, [])


def test_a_run_whose_last_files_were_rotated_away_fails_and_says_so(project, cluster):
    project.write("train.py", SAVING)
    project.write("patch.yaml", "spec: {template: {metadata: {annotations: {test/eager: 'yes'}}}}")
    words = ["--name=a", "--detach", "--on=kubernetes", "--patch=patch.yaml", "train.py:fit", "--size=8000000"]
    project.hostler("run", *words)
    cluster.kubectl("wait", "--for=condition=Complete", "jobs", "--all", "--timeout=100s")
    summary = project.json("show", "a", status=None)
    assert summary["status"] == "failed"
    assert "the end of pod-0's log is lost" in summary["error"]["message"]


def test_a_run_starts_from_anothers_checkpoint_on_the_cpus_that_it_requested_and_its_own_comes_back(project, cluster):
    project.write("train.py", SAVING)
    project.hostler("run", "--name=a", "train.py:fit", "--size=4500000")
    words = ["--on=kubernetes", "--init-from=a", "--resource=cpu=1500m", "train.py:fit", "--size=4600000"]
    assert project.json("run", "--name=b", *words)["result"] == [4_500_000, "2"]
    assert list(project.path.glob("runs/b/checkpoints/*-step4600000/state.pickle"))


@pytest.mark.release
def test_a_sweep_needs_only_numpy_in_the_image_and_resumes(project, cluster):
    project.write("train.py", "def fit(x: float):\n    return x * x")
    words = ["--on=kubernetes", f"--image={BARE_IMAGE}", "--trials=12"]
    first = project.json("sweep", "--name=s", *words, "train.py:fit", "x=-1.0..1.0")["trials"]
    second = project.json("resume", "--trials=14", "s")["trials"]
    assert (second[:12], [trial["status"] for trial in second]) == (first, ["succeeded"] * 14)
    error = project.hostler(
        "run", *words[:2], f"--artifacts={cluster.bucket()}", "train.py:fit", "--x=1", status=1
    ).stderr
    assert "pod-0 exited with status 1: s3:// needs a package: pip install s3fs" in error


@pytest.mark.release
def test_a_models_actions_share_its_checkpoints(project, cluster):
    project.write("line.py", (REPOSITORY / "tests/experiment/toy_numpy.py").read_text())
    for steps in (4, 8):
        project.hostler("do", "--name=m", "--on=kubernetes", f"--max-steps={steps}", "train", "line.py:Line")
    assert sorted(path.name for path in project.path.glob("runs/m/checkpoints/0*")) == [
        "000000-folder-step4",
        "000001-folder-step8",
    ]
    there, here = (
        project.json("do", "--name=m", f"--on={on}", "evaluate", "line.py:Line") for on in ("kubernetes", "local")
    )
    assert there["result"] == here["result"]
    words = ["do", "--name=m", "--on=kubernetes", "--detach", "--kueue=team", "train", "line.py:Line"]
    project.hostler(*words)
    assert "m/0004-train trains this model already" in project.refuses(*words)


def test_a_run_whose_model_does_not_fit_in_the_log_has_not_succeeded(project, cluster):
    project.write("large.py", "open('model', 'wb').write(bytes(9 << 20))")
    notice = "--on-end=test -e model && cat > told.json"
    error = project.json("run", "--name=large", "--on=kubernetes", notice, "large.py", status=1)["error"]
    assert json.loads((project / "runs/large/from-pod-0/told.json").read_text())["status"] == "failed"
    assert "from-pod-0/model" in error["message"] and "--artifacts" in error["message"]
    assert project.json("show", "large")["status"] == "failed"
