import pytest

from clusters.base import kill_tree
from clusters.counting import COUNTING, wait_until_counting

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]


@pytest.fixture
def ray(clusters):
    """A cluster that no later test gets. Ask for it before `project`, which then looks for processes while it runs."""
    yield clusters("ray")
    clusters.close()


def test_a_job_that_cannot_be_placed_says_what_is_free(project, on):
    on("ray")
    project.write("train.py", "")
    said = project.hostler("run", "--on=ray", "-n5", "--start-timeout=1", "train.py", status=2).stderr
    assert "no room for 5 x {'CPU': 1}" in said
    assert "if its new nodes have some, add --gpus-per-node" in said


def test_a_pool_of_gpus_that_is_scaled_to_zero_is_asked_for_gpus(project, on):
    on("ray")
    project.write("train.py", "")
    code = """
        import hostler, ray
        from ray.core.generated.autoscaler_pb2 import ClusterConfig
        from ray.experimental import internal_kv

        ray.init()
        key, namespace = ray._raylet.GCS_AUTOSCALER_CLUSTER_CONFIG_KEY, ray._raylet.GCS_AUTOSCALER_STATE_NAMESPACE
        pools = ClusterConfig(node_group_configs=[{"resources": {"CPU": 8, "GPU": 1}, "max_count": 4}])
        internal_kv._internal_kv_put(key, pools.SerializeToString(), namespace=namespace)
        try:
            hostler.run("train.py", on="ray", workers=2, start_timeout=1)
        except hostler.UnavailableError as error:
            print(error)
        finally:
            internal_kv._internal_kv_del(key, namespace=namespace)
        """
    assert "no room for 2 x {'CPU': 1, 'GPU': 1}" in project.python(project.write("scaling.py", code)).stdout


def test_workers_are_packed_under_one_agent_a_node(project, on):
    on("ray")
    project.write("train.py", "import hostler\ndef fit():\n return hostler.context().local_rank")
    assert project.json("run", "--on=ray", "-n4", "train.py:fit")["results"] == [0, 1, 0, 1]


def test_a_job_goes_on_without_a_node_that_is_killed(ray, project):
    ray.attach(project)
    project.write("train.py", COUNTING)
    launcher = project.start("run", "--name=a", *ray.options, "--restarts=1", "--min-workers=1", "train.py:fit")
    wait_until_counting(project)
    kill_tree(ray.second_node)
    wait_until_counting(project, attempt=2)
    project.hostler("stop", "a")
    assert "with 1 of 2 workers" in launcher.communicate()[1]
    assert project.events("a", "failure")[0]["type"] == "HostLost"
    assert project.json("show", "a")["result"][0] > 0
