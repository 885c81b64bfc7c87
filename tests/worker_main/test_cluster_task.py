"""One task of a cluster that someone else started: `hostler.entry_point`, and `hostler.main`."""

import json

import pytest

from frameworks.gangs import WHOLE_BATCH_WEIGHTS, add_programs
from hostler._core.machine.networks import PortReservation

ENTRY = "-m", "hostler.entry_point", "--module-name", "task", "--function-name", "fit"
TRAIN = """
    import json, hostler, on_tensorflow

    def fit(label: str, strategy=None):
        print(json.dumps({"label": label, "rank": hostler.context().rank, **on_tensorflow.train(strategy)}))

    if __name__ == "__main__":
        hostler.main(fit)
    """
TUNER = """
    import os, hostler

    def fit():
        print(*(os.environ.get(f"KERASTUNER_{name}") for name in ("ORACLE_IP", "ORACLE_PORT", "TUNER_ID")))

    if __name__ == "__main__":
        hostler.main(fit)
    """


def tf_config(cluster, role, index=0):
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": role, "index": index}})}


@pytest.fixture
def addresses():
    reservation = PortReservation(3)
    yield [f"127.0.0.1:{port}" for port in reservation.ports]
    reservation.release()


def task_words(way, strategy):
    if way == "main":
        return "task.py", "--distribution_strategy", strategy, "--label=x"
    return *ENTRY, "--distribution-strategy-type", strategy, "--label=x"


def test_flags_are_bound_and_those_that_a_cloud_adds_are_only_a_warning(project):
    project.write("task.py", "def fit(epochs: int, rate=0.5):\n    print(repr(epochs), repr(rate))")
    done = project.python(*ENTRY, "--epochs", 3, "--job-dir=/out", "--rate=-1")
    assert done.stdout == "3 -1.0\n"
    assert "warning" in done.stderr and "--job-dir" in done.stderr


@pytest.mark.parametrize(
    ("signature", "expected"),
    [
        ("", {}),
        ("**kwargs", {"kwargs": {"distribution_strategy": None, "distribution_strategy_type": None, "a_b": "1"}}),
        ("distribution_strategy", {"distribution_strategy": None}),
        ("a_b: int, /, *, distribution_strategy_type", {"a_b": 1, "distribution_strategy_type": None}),
    ],
)
def test_the_function_gets_what_it_names(project, signature, expected):
    project.write("task.py", f"import json\ndef fit({signature}):\n    print(json.dumps(locals()))")
    assert json.loads(project.python(*ENTRY, "--a-b=1").stdout) == expected


@pytest.mark.slow
@pytest.mark.release
def test_a_class_path_gives_the_strategy_its_type_and_its_scope(project):
    project.write(
        "task.py",
        """
        import tensorflow as tf
        from hostler.entry_point import DistributionStrategyType

        def fit(distribution_strategy, distribution_strategy_type):
            assert distribution_strategy_type is DistributionStrategyType.MIRRORED
            assert tf.distribute.get_strategy() is distribution_strategy
            print(distribution_strategy_type.value, type(distribution_strategy).__name__)
        """,
    )
    words = "--distribution-strategy-type", "tf.distribute.MirroredStrategy", "--use-distribution-strategy-scope"
    assert project.python(*ENTRY, *words).stdout == "tf.distribute.MirroredStrategy MirroredStrategy\n"


@pytest.mark.parametrize(
    ("words", "env", "problem"),
    [
        (ENTRY[:4], {}, "name the module and the function"),
        ((*ENTRY[:5], "fti"), {}, "did you mean fit"),
        ((*ENTRY, "--module-name=tsak"), {}, 'no module "tsak"'),
        (ENTRY, {}, "needs --epochs"),
        ((*ENTRY, "--epochs=many"), {}, "--epochs"),
        ((*ENTRY, "--distribution-strategy-type=os.system"), {}, "no strategy"),
        ((*ENTRY, "--distribution-strategy-type=ddp"), {}, "hostler run"),
        (ENTRY, {"TF_CONFIG": "{"}, "TF_CONFIG must be JSON"),
    ],
)
def test_bad_usage_is_named_without_a_traceback(project, words, env, problem):
    project.write("task.py", "def fit(epochs: int): pass")
    assert problem in project.refuses(*words, program="python", env=env)


def test_the_functions_exception_fails_the_task(project):
    project.write("task.py", "def fit():\n    raise KeyError('lost')")
    assert "KeyError: 'lost'" in project.python(*ENTRY, status=1).stderr


@pytest.mark.parametrize("words", [ENTRY, ("task.py",), ("-m", "hostler", "run", "task.py:fit")])
def test_any_tf_config_with_a_chief_gives_kerastuners_variables(project, words):
    project.write("task.py", TUNER)
    cluster = {"chief": ["localhost:2222"], "worker": ["localhost:2223", "localhost:2224"], "ps": ["localhost:2225"]}
    for role, index, name in (("chief", 0, "chief"), ("worker", 1, "tuner1"), ("ps", 0, "ps-0")):
        assert project.python(*words, env=tf_config(cluster, role, index)).stdout == f"127.0.0.1 2222 {name}\n"
    assert project.python(*words, env=tf_config({"worker": ["localhost:1"]}, "worker")).stdout == "None None None\n"


def test_the_users_own_tuner_variables_win(project):
    project.write("task.py", TUNER)
    env = tf_config({"chief": ["localhost:2222"]}, "chief") | {"KERASTUNER_ORACLE_PORT": "9"}
    assert project.python(*ENTRY, env=env).stdout == "127.0.0.1 9 chief\n"


@pytest.mark.slow
@pytest.mark.parametrize("way", ["entry_point", "main"])
@pytest.mark.release
def test_two_tasks_train_as_one_multi_worker_cluster(project, addresses, way):
    add_programs(project).write("task.py", TRAIN)
    words = task_words(way, "tf.distribute.experimental.MultiWorkerMirroredStrategy")
    cluster = {"chief": addresses[:1], "worker": addresses[1:2]}
    tasks = [project.start(*words, program="python", env=tf_config(cluster, role)) for role in cluster]
    for rank, task in enumerate(tasks):
        out, err = task.communicate()
        assert task.returncode == 0, err
        result = json.loads(out)
        assert (result["label"], result["rank"], result["replicas"]) == ("x", rank, 2)
        assert result["weights"] == WHOLE_BATCH_WEIGHTS


@pytest.mark.slow
@pytest.mark.parametrize("way", ["entry_point", "main"])
@pytest.mark.release
def test_only_the_chief_of_a_parameter_server_cluster_runs_the_function(project, addresses, way):
    add_programs(project).write("task.py", TRAIN)
    cluster = {role: [address] for role, address in zip(("chief", "worker", "ps"), addresses, strict=True)}
    words = task_words(way, "ParameterServer")
    chief, *servers = (project.start(*words, program="python", env=tf_config(cluster, role)) for role in cluster)
    out, err = chief.communicate()
    serving = [server.poll() is None for server in servers]
    for server in servers:
        server.terminate()
    assert chief.returncode == 0, err
    assert json.loads(out)["weights"] == WHOLE_BATCH_WEIGHTS
    assert serving == [True, True] and [server.communicate()[0] for server in servers] == ["", ""]
