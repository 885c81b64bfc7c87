"""The commands, with a real TensorFlow server where the gateway's port would be."""

import socket
from pathlib import Path

import pytest

from support import Project, wait_for
from tpu.tpu_api import NODE

pytestmark = pytest.mark.slow

ON_WORKER = "/job:worker/replica:0/task:0/device:CPU:0"


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def port(tmp_path):
    """That of a server, and one that the built-in rules can give. A server takes one client in its life."""
    free = next(port for port in range(21001, 21256) if not is_open(port))
    owner = Project(tmp_path)
    serve = f"import tensorflow as tf; tf.distribute.Server({{'worker': ['127.0.0.1:{free}']}}).join()"
    server = owner.start("-c", serve, program="python")
    try:
        wait_for(lambda: is_open(free))
        yield free
    finally:
        server.kill()
        owner.close()


@pytest.fixture
def site(api, project, port):
    """The TPU's own address is on loopback too, so that a fault in rerouting could send nothing elsewhere."""
    api.node["networkEndpoints"] = [{"ipAddress": "127.9.0.7", "port": 8470}]
    project.write("hostler.toml", f'tpu-host = "127.0.0.1"\ntpu-rules = ["127.9.0.*:8470 -> {port - 7} + D"]')
    project.write("two_cores.py", (Path(__file__).parent / "two_cores.py").read_text())
    return project


def test_an_unmodified_script_computes_behind_the_rerouted_port(api, project, port):
    api.node["networkEndpoints"].insert(0, {"ipAddress": f"10.21.0.{port - 21000}", "port": 8470})
    project.write(
        "a.py",
        f"""
        import sys
        assert __name__ == "__main__" and "tensorflow" not in sys.modules
        import tensorflow as tf
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(sys.argv[1], zone="zone-a", project="lab")
        assert resolver.cluster_spec().as_dict() == {{"worker": ["127.0.0.1:{port}"]}}
        tf.config.experimental_connect_to_cluster(resolver)
        product = tf.multiply(6, 7)
        print(int(product), product.device, *sys.argv[2:])
        sys.exit(3)
        """,
    )
    words = ("tpu", "exec", "--tpu-host", "127.0.0.1", "a.py", "pod", "--help")
    assert project.hostler(*words, env={"TPU_NODE_COUNT": "1"}, status=3).stdout == f"42 {ON_WORKER} --help\n"


def test_exec_shows_the_scripts_traceback_alone(project):
    project.write("a.py", "from hostler.tpu import TPUClusterResolver\nraise KeyError(TPUClusterResolver.__name__)")
    trace = project.hostler("tpu", "exec", "a.py", status=1).stderr.partition("Traceback")[2]
    assert trace.count("File ") == 1
    assert trace.endswith("KeyError: 'TPUClusterResolver'\n")


@pytest.mark.release
def test_the_shell_is_connected(site, port):
    typed = "x = tf.constant(np.arange(4)) * 2\nprint('sum', x.numpy().sum(), x.device, resolver.master())\n"
    out = site.hostler("tpu", "shell", env={"TPU_NAME": NODE}, input=typed).stdout
    assert out.startswith(f"cluster: {{'worker': ['127.0.0.1:{port}']}}\nmaster: grpc://127.0.0.1:{port}\ndevices:\n")
    assert f"  {ON_WORKER}\nTPU cores: 0\n" in out
    assert f"sum 12 {ON_WORKER} grpc://127.0.0.1:{port}" in out


@pytest.mark.release
def test_without_a_name_the_shell_has_local_devices(project):
    out = project.hostler("tpu", "shell", input="print('sum', int(tf.add(1, 2)))\n").stdout
    assert out.startswith("cluster: {}\nmaster: local\ndevices:\n  /device:CPU:0\nTPU cores: 0\n")
    assert "sum 3" in out


@pytest.mark.release
def test_no_tpu_is_an_error(site, port):
    site.write("a.py", "def fit(): open('ran', 'w')")
    assert "give --tpu NAME or set TPU_NAME" in site.refuses("-s", "tpu", "run", "a.py:fit")

    def failure(*words, **env):
        return site.json("run", "-s", "tpu", *words, "a.py:fit", env=env, status=1)["error"]["message"]

    assert "there is no TPU on this machine" in failure(TPU_NAME="local")
    assert f"there is no TPU at grpc://127.0.0.1:{port}" in failure("--tpu", NODE, TPU_NAME="local")
    assert "cannot reach the TPU worker at 127.9.0.7:8470" in failure("--tpu", NODE, "--tpu-host=none")
    assert not (site / "ran").exists()


def test_missing_credentials_and_a_damaged_tpu_config_are_told_without_a_traceback(api, project):
    code = f"""
        import os
        from hostler._core.errors import FatalRunError, UsageError
        from hostler._core.frameworks.tpu.connection import connect

        for variables in ({{"TPU_CONFIG": "[", "TPU_NAME": ""}}, {{"TPU_NAME": "{NODE}"}}):
            os.environ.update(variables)
            try:
                connect()
            except (UsageError, FatalRunError) as error:
                print(error)
        """
    env = {"GOOGLE_APPLICATION_CREDENTIALS": str(project / "none.json")}
    config, credentials = project.python(project.write("a.py", code), env=env).stdout.splitlines()
    assert "check TPU_CONFIG" in config
    assert "none.json" in credentials


@pytest.mark.release
def test_a_run_shows_its_retries(closed_api, project):
    project.write("a.py", "def fit(): pass")
    words = ("run", "-s", "tpu", "--tpu", NODE)
    patient = project.start(*words, "a.py:fit")
    assert any("refused the connection; retrying in 0.5 s" in line for line in patient.stderr)
    patient.kill()
    err = project.hostler(*words, "--tpu-timeout=2", "a.py:fit", status=1).stderr
    assert "refused every connection for 2s" in err
    assert "Traceback" not in err


def test_a_function_gets_the_strategy_connected_and_initialised(site, port):
    site.write(
        "a.py",
        """
        import tensorflow as tf, two_cores
        def fit(strategy):
            own = tf.distribute.cluster_resolver.TPUClusterResolver()
            cores = isinstance(strategy, tf.distribute.TPUStrategy) and strategy.num_replicas_in_sync
            return [cores, two_cores.initialised, own.master(), tf.add(1, 1).device]
        """,
    )
    run = site.json("run", "--name=a", "--restarts=1", "-s", "tf.distribute.TPUStrategy", "--tpu", NODE, "a.py:fit")
    master = f"grpc://127.0.0.1:{port}"
    assert run["result"] == [2, [master], master, ON_WORKER]
    assert [(event["warm"], event["reason"]) for event in site.events("a", "worker-mode")] == [
        (False, "a TPU does not survive a fork")
    ]


@pytest.mark.release
def test_the_entry_point_takes_the_class_path(site):
    site.write(
        "task.py",
        """
        import two_cores
        def fit(distribution_strategy, distribution_strategy_type):
            print(distribution_strategy.num_replicas_in_sync, distribution_strategy_type.value)
        """,
    )
    words = ("--module-name=task", "--function-name=fit")
    kind = "--distribution-strategy-type=tf.distribute.experimental.TPUStrategy"
    out = site.python("-m", "hostler.entry_point", *words, kind, env={"TPU_NAME": NODE}).stdout
    assert out == "2 tf.distribute.TPUStrategy\n"


@pytest.mark.release
def test_a_keras_experiments_steps_become_tpu_graphs(site):
    site.write(
        "a.py",
        """
        import keras, numpy as np, two_cores
        from hostler._core.frameworks.experiments.keras_on_tensorflow import KerasOnTensorFlow

        class Model:
            def build_model(self):
                model = keras.Sequential([keras.Input((6,)), keras.layers.BatchNormalization(), keras.layers.Dense(1)])
                model.compile("adam", "mse", metrics=["mae"], jit_compile=True)
                return model

        def trace():
            batch = np.ones((8, 6), "float32"), np.ones((8, 1), "float32")
            engine = KerasOnTensorFlow(Model())
            engine.build(0, lambda: batch, training=True)
            engine._take_metrics.get_concrete_function()
            graphs = [step.get_concrete_function(batch).graph.as_graph_def() for step in (engine._train, engine._test)]
            nodes = [node for graph in graphs for function in graph.library.function for node in function.node_def]
            nodes += [node for graph in graphs for node in graph.node]
            return [node.attr["num_replicas"].i for node in nodes if node.op == "TPUReplicateMetadata"]
        """,
    )
    assert site.json("run", "-s", "tpu", "--tpu", NODE, "a.py:trace")["result"] == [2, 2]


@pytest.mark.release
def test_a_keras_experiment_trains_and_saves_with_its_variables_on_the_worker(site):
    site.write(
        "a.py",
        f"""
        import keras, numpy as np, tensorflow as tf, hostler.keras, two_cores

        class OnTheWorkersCpu(tf.distribute.OneDeviceStrategy):
            def __init__(self, resolver):
                super().__init__("{ON_WORKER}")
        tf.distribute.TPUStrategy = OnTheWorkersCpu

        class Line(hostler.keras.Experiment):
            batch_size: int = 16
            def load_data(self, mode):
                inputs = np.random.default_rng(0).normal(size=(64, 2)).astype("float32")
                return inputs, inputs.sum(1, keepdims=True)
            def build_model(self):
                model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
                assert model.weights[0].value.device == "{ON_WORKER}"
                model.compile(keras.optimizers.SGD(0.2), "mse")
                return model
        """,
    )
    options = ("-s", "tpu", "--tpu", NODE, "--epochs=5", "--save-summary-steps=4")
    run = site.json("do", *options, "train", "a.py:Line")
    assert max(value for name, value in run["metrics"].items() if name.endswith("loss")) < 1e-2
    assert list((site / "runs").rglob("model.keras"))
