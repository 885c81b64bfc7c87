"""Every strategy really trains, to the weights that one process gets from the whole batch."""

import json

import numpy as np
import pytest

from frameworks.gangs import STRATEGY, WHOLE_BATCH_WEIGHTS, for_release, gang_of_two, slow
from frameworks.programs.regression import X, Y, trained_weights


@pytest.mark.parametrize("framework", ["jax", slow("torch")])
def test_with_the_strategy_off_one_process_trains_alone(project, framework):
    result = project.json("run", f"on_{framework}.py:train")["result"]
    assert (result["weights"], result["replicas"]) == (WHOLE_BATCH_WEIGHTS, 1)


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_two_workers_reach_the_whole_batchs_weights_listening_on_loopback_only(project, framework):
    results = project.json("run", *gang_of_two(framework), f"on_{framework}.py:train")["results"]
    assert results == [{"weights": WHOLE_BATCH_WEIGHTS, "replicas": 2, "listens": ["127.0.0.1"]}] * 2


@pytest.mark.parametrize(
    ("name", "replicas", "class_name"),
    [
        ("tf.distribute.OneDeviceStrategy", 1, "OneDeviceStrategy"),
        ("mirrored", 2, "MirroredStrategy"),
        for_release("tf.distribute.experimental.CentralStorageStrategy", 2, "CentralStorageStrategy"),
    ],
)
@pytest.mark.slow
def test_one_process_trains_on_its_logical_devices_inside_the_scope(project, name, replicas, class_name):
    options = "-s", name, "--strategy-scope", "--env", "LOGICAL_CPUS=2"
    result = project.json("run", *options, "on_tensorflow.py:train")["result"]
    assert result["weights"] == WHOLE_BATCH_WEIGHTS
    assert (result["replicas"], result["class"], result["in_scope"]) == (replicas, class_name, True)


@pytest.mark.slow
def test_the_scope_of_a_mesh_makes_it_the_current_one(project):
    assert project.json("run", "-s", "jax", "--strategy-scope", "on_jax.py:scope")["result"] == ["data"]


@pytest.mark.parametrize("options", [("-n", 2), for_release(("--cold",))])
@pytest.mark.slow
def test_the_chief_trains_through_parameter_servers_and_all_end_with_it(project, options):
    run = project.json("run", *options, "-s", "parameter-server", "on_tensorflow.py:train")
    assert (run["status"], run["result"]["weights"]) == ("succeeded", WHOLE_BATCH_WEIGHTS)
    assert "/job:ps/" in run["result"]["stored_on"]


@pytest.mark.parametrize(("options", "keras"), [((), "keras"), for_release(("--legacy-keras",), "tf_keras")])
@pytest.mark.slow
def test_keras_fits_validates_and_predicts_on_two_workers_as_on_one(project, options, keras):
    run = project.json("run", *gang_of_two("tensorflow"), *options, "on_tensorflow.py:keras_fit")
    predictions = X @ np.array(trained_weights())
    errors = (predictions - Y.ravel())[:11]
    assert len(run["results"]) == 2
    for result in run["results"]:
        assert (result["keras"], result["weights"]) == (keras, WHOLE_BATCH_WEIGHTS)
        assert [result["first"]["loss"], result["first"]["mae"]] == pytest.approx([(Y**2).mean(), abs(Y).mean()], 1e-4)
        assert result["last"]["val_mae"] == pytest.approx(abs(errors).mean(), 1e-4)
        assert result["predictions"] == pytest.approx(predictions[:9].tolist(), abs=1e-4)
        if keras == "keras":
            assert result["last"]["val_loss"] == pytest.approx((errors**2).mean(), 1e-4)


@pytest.mark.slow
def test_legacy_keras_fits_on_parameter_servers(project):
    run = project.json("run", "-s", "parameter-server", "--legacy-keras", "on_tensorflow.py:keras_fit_on_servers")
    assert run["result"] == WHOLE_BATCH_WEIGHTS


@pytest.mark.slow
def test_keras_3_on_parameter_servers_points_to_legacy_keras(project):
    assert "--legacy-keras" in project.refuses("run", "-s", "parameter-server", "on_tensorflow.py:keras_fit_on_servers")


def trained(output):
    return [json.loads(line.partition("trained ")[2]) for line in output.splitlines() if "trained " in line]


@pytest.mark.parametrize(
    ("framework", "named"),
    [
        ("torch", False),
        ("jax", False),
        slow("tensorflow", False),
        slow("torch", True),
        slow("jax", True),
        for_release("tensorflow", True),
    ],
)
def test_a_script_written_for_the_frameworks_own_launcher_runs_unchanged(project, framework, named):
    options = gang_of_two(framework) if named else ("-n", 2)
    results = trained(project.hostler("run", *options, f"script_{framework}.py").stdout)
    assert [(each["weights"], each["replicas"]) for each in results] == [(WHOLE_BATCH_WEIGHTS, 2)] * 2


@pytest.mark.slow
def test_a_script_that_builds_the_strategy_again_waits_for_a_late_chief(project):
    project.write(
        "late.py",
        """
        import time, hostler
        time.sleep(2 * hostler.context().is_chief)
        import script_tensorflow
        """,
    )
    results = trained(project.hostler("run", *gang_of_two("tensorflow"), "late.py").stdout)
    assert [each["weights"] for each in results] == [WHOLE_BATCH_WEIGHTS] * 2


@pytest.mark.slow
def test_a_parameter_server_script_runs_unchanged(project):
    results = trained(project.hostler("run", "-s", "parameter-server", "script_tensorflow.py").stdout)
    assert [each["weights"] for each in results] == [WHOLE_BATCH_WEIGHTS]


@pytest.mark.slow
def test_two_tuners_share_one_search_and_all_learn_its_best(project):
    results = project.json("run", "-n", 2, "-s", "keras-tuner", "tuning.py:search")["results"]
    assert [(each["best"], each["listens"]) for each in results] == [(0.3, ["127.0.0.1"]), (0.3, []), (0.3, [])]
    tuners, rates = zip(*map(str.split, (project / "trials.txt").read_text().splitlines()), strict=True)
    assert set(tuners) == {"tuner0", "tuner1"}
    assert sorted(map(float, rates)) == [0.001, 0.01, 0.03, 0.3]


@pytest.mark.slow
def test_the_oracle_does_not_outlive_its_tuners(project):
    error = project.json("run", "-s", "keras-tuner", "tuning.py:search", "--fails", status=1)["error"]
    assert (error["rank"], error["message"]) == (1, "exited with status 3")


@pytest.mark.slow
def test_a_strategy_that_cannot_be_built_says_why(project):
    project.write("early.py", "import tensorflow as tf\ntf.ones(1)\ndef fit(strategy):\n    print('ran')")
    done = project.hostler("run", *gang_of_two("tensorflow"), "early.py:fit", status=1)
    assert "cannot build the multi-worker strategy" in done.stderr and "program startup" in done.stderr
    assert "ran" not in done.stdout


@pytest.mark.parametrize("framework", ["jax", slow("torch"), slow("tensorflow")])
def test_a_framework_that_cannot_use_the_gpu_is_no_silent_fallback(project, framework):
    words = "run", "-s", STRATEGY[framework], f"on_{framework}.py:train"
    assert "--num-gpus 0" in project.refuses(*words, env={"CUDA_VISIBLE_DEVICES": "GPU-absent"})


@pytest.mark.slow
def test_twenty_jobs_at_once_do_not_collide_on_ports(project):
    project.write(
        "meet.py",
        """
        import os, pathlib, socket, time
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        if os.environ["RANK"] == "0":
            with socket.create_server(address):
                pathlib.Path(f"port-{address[1]}").touch(exist_ok=False)
                while len(list(pathlib.Path().glob("port-*"))) < 20:
                    time.sleep(0.1)
        """,
    )
    jobs = [project.start("run", "-n", 2, "--time-limit", 200, "meet.py") for _ in range(20)]
    assert [job.wait() for job in jobs] == [0] * 20
    assert len(list(project.path.glob("port-*"))) == 20
