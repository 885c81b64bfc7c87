import signal

import pytest

from clusters.containers import BARE_IMAGE
from clusters.counting import COUNTING, wait_until_counting
from support import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("vertex")]


@pytest.fixture
def cluster(on):
    return on("vertex")


def test_refusals_for_quota_lost_answers_and_stockouts_are_outlasted(project, cluster):
    project.write("train.py", "import os\nprint(os.environ['WORD'], 'TF_CONFIG' in os.environ)")
    before = len(cluster.jobs())
    cluster.arrange("quota", "lost-answer,stockout")
    shown = project.hostler(
        "run", "--name=a", "--on=vertex", f"--image={BARE_IMAGE}", "--env=WORD=$(CLUSTER_SPEC)$$", "train.py"
    )
    assert shown.stdout == "$(CLUSTER_SPEC)$$ False\n"
    assert "exceed quota limits: cpus; trying again" in shown.stderr
    assert [job["state"] for job in cluster.jobs()[before:]] == ["JOB_STATE_FAILED", "JOB_STATE_SUCCEEDED"]


def test_mistakes_are_refused_and_a_waiting_job_is_cancelled(project, cluster):
    project.write("train.py", "")
    assert "check --project" in project.refuses("run", "--on=vertex", "--project=other", "train.py")
    odd = ["--accelerator=abacus", "--machine-type=n1-standard-4"]
    assert "ABACUS" in project.refuses("run", "--on=vertex", *odd, "train.py")
    assert not list(project.path.glob("runs/[!.]*"))
    cluster.arrange("queued")
    machine = ["--accelerator=h200-141gb", "--disk-size=200"]
    follower = project.start("run", "--name=a", "--on=vertex", *machine, "--spot", "train.py")
    wait_for(lambda: "is pending: Vertex AI has queued it" in follower.stderr.readline())
    follower.send_signal(signal.SIGINT)
    assert follower.wait(60) == 130
    job = cluster.jobs()[-1]
    assert (job["state"], job["jobSpec"]["scheduling"]["strategy"]) == ("JOB_STATE_CANCELLED", "SPOT")
    assert not list(cluster.folder.glob("gcs/**/parcel.zip"))


def test_a_preempted_job_goes_on_from_the_bucket_and_a_kill_for_memory_is_named(project, cluster):
    project.write("train.py", COUNTING)
    follower = project.start(
        "run", "--name=counted", *cluster.options, f"--artifacts={cluster.bucket()}/team", "train.py:fit"
    )
    wait_until_counting(project, "counted")
    cluster.befall("preempted")
    wait_until_counting(project, "counted", attempt=2)
    cluster.befall("starved")
    assert "a replica ran out of memory" in follower.communicate(timeout=120)[1]
    saved = project.events("counted", "result")[0]["value"][1]
    steps = [event["step"] for event in project.events("counted", "metrics") if event["rank"] == 0]
    assert steps == list(range(1, len(steps) + 1))
    assert len(steps) > saved > 0
    assert any("/team/counted-" in name and name.endswith("/state.pickle") for name in cluster.stored())


def test_a_run_starts_from_anothers_checkpoint_and_a_restarted_replica_does_not_repeat_a_failed_run(project, cluster):
    project.write("train.py", COUNTING)
    project.hostler("run", "--name=a", "train.py:fit", "--steps=3")
    words = ["--name=b", "--on=vertex", "--init-from=a", "train.py:fit", "--crash-at=5"]
    project.hostler("run", *words, status=None)
    assert [event["step"] for event in project.events("b", "metrics")] == [4, 5]
    assert (len(project.events("b", "attempt")), project.events("b", "ended")[-1]["status"]) == (1, "failed")


@pytest.mark.release
def test_each_role_runs_in_its_own_pool(project, cluster):
    project.write(
        "train.py",
        """
        import tensorflow as tf

        def fit(strategy):
            with strategy.scope():
                total = tf.Variable(0.0)
            coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
            add = tf.function(lambda: total.assign_add(1.0))
            for _ in range(5):
                coordinator.schedule(add)
            coordinator.join()
            return [float(total.numpy()), total.device]
        """,
    )
    machines = ["--machine-type=n1-standard-8", "--machine-type=ps=n1-highmem-2"]
    total, device = project.json("run", "--name=a", "--on=vertex", "-s", "parameter-server", *machines, "train.py:fit")[
        "result"
    ]
    assert total == 5
    assert "/job:ps/" in device
    places = {worker["role"]: worker["host"] for worker in project.events("a", "attempt")[0]["workers"]}
    assert places == {"chief": "replica-0", "worker": "replica-1", "ps": "replica-2"}
    pools = cluster.jobs()[-1]["jobSpec"]["workerPoolSpecs"]
    assert [pool["machineSpec"]["machineType"] for pool in pools] == ["n1-standard-4", "n1-standard-8", "n1-highmem-2"]


def test_a_secret_reaches_the_job_and_neither_the_bucket_nor_the_request(project, cluster):
    project.write("a.py", "def fit(x: int, token: str):\n    print(token)\n    return token.count('hunter2')")
    project.write("c.yaml", "token: hunter2hunter2")
    project.json("sweep", "--name=s", "--on=vertex", "--config=c.yaml", "--trials=1", "a.py:fit", "x=1,2")
    assert [trial["value"] for trial in project.json("resume", "--trials=2", "s")["trials"]] == [2, 2]
    stored = [path.read_bytes() for path in cluster.folder.glob("gcs/**/*") if path.is_file()]
    assert stored and not any(b"hunter2hunter2" in data for data in [*stored, str(cluster.jobs()).encode()])
    assert "hunter2hunter2" in (project / "runs/s/0001/config.yaml").read_text()
