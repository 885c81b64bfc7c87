import pytest

import hostler
from integrations.runs import RATES, check_pruned_sweep, curve, names

LOSSES = [[step, 1 / 3 / (1 + 0.01 * step)] for step in (10, 20, 30)]


@pytest.mark.parametrize(
    ("mode", "libraries"),
    [
        ("disabled", ["wandb", "tensorboardX"]),
        pytest.param("offline", ["wandb", "torch", "mlflow"], marks=pytest.mark.slow),
    ],
)
def test_each_name_is_recorded_once_with_the_librarys_steps(project, mode, libraries):
    project.hostler("run", "--name", "a", "with_loggers.py", "--to", *libraries, env={"WANDB_MODE": mode})
    for name in ("loss", *(f"{library}/loss" for library in libraries)):
        assert curve(project, "a", name) == LOSSES
    assert curve(project, "a", "nested.value") == [[0, 2]]
    assert curve(project, "a", "second") == [[0, 3], [1, 4]]
    assert "text" not in names(project, "a")
    assert curve(project, "a", "group/a") == ([[1, 5]] if "torch" in libraries else [])
    assert curve(project, "a", "stepless") == ([[None, 6]] if "mlflow" in libraries else [])


@pytest.mark.slow
@pytest.mark.release
def test_a_sweep_of_wandb_is_pruned(project):
    check_pruned_sweep(project, "loss", "with_loggers.py", f"lr={RATES}", "--to", "wandb")


def test_a_hook_that_fails_warns_once_and_imports_no_other_library(project):
    project.write("mlflow.py", "def log_metric(*args): pass\ndef log_metrics(*args): pass\n")
    project.write(
        "a.py",
        """
        import sys, mlflow
        for _ in range(2):
            mlflow.log_metrics(None)
        assert not {"torch", "numpy", "wandb", "keras"} & sys.modules.keys()
        """,
    )
    done = project.hostler("run", "--cold", "a.py")
    assert (done.stdout + done.stderr).count("warning: following mlflow.log_metrics failed") == 1


@pytest.mark.slow
def test_tensorflows_scalars_are_recorded_also_in_a_compiled_function(project):
    project.write(
        "a.py",
        """
        import tensorflow as tf
        train, test = (tf.summary.create_file_writer(f"board/{name}") for name in ("train", "test"))

        @tf.function
        def step(number):
            with train.as_default(step=number), tf.summary.record_if(number % 2 == 0):
                tf.summary.scalar("compiled", 10 * number)

        tf.summary.scalar("without a writer", 1, step=0)
        for number in range(3):
            step(tf.constant(number, tf.int64))
            with train.as_default():
                tf.summary.scalar("loss", number / 2, step=number)
                tf.summary.histogram("weights", [1.0, 2.0], step=number)
            with test.as_default():
                tf.summary.scalar("loss", number + 5, step=number)
        """,
    )
    assert "hostler: warning" not in project.hostler("run", "--name=a", "a.py").stderr
    assert {name: curve(project, "a", name) for name in names(project, "a")} == {
        "compiled": [[0, 0], [2, 20]],
        "loss": [[0, 0], [1, 0.5], [2, 1]],
        "test/loss": [[0, 5], [1, 6], [2, 7]],
    }


@pytest.mark.slow
@pytest.mark.release
def test_keras_has_a_stage_for_each_model_and_its_tensorboard_callback_adds_no_copies(project):
    project.write(
        "a.py",
        """
        import keras, numpy
        for fold in range(2):
            model = keras.Sequential([keras.layers.Dense(1)])
            model.compile("sgd", "mse")
            for epoch in range(2):
                board = keras.callbacks.TensorBoard("board")
                model.fit(numpy.ones((2, 1)), numpy.ones(2), initial_epoch=epoch, epochs=epoch + 1, callbacks=[board])
        """,
    )
    project.hostler("run", "--name=a", "a.py", env={"KERAS_BACKEND": "tensorflow"})
    assert names(project, "a") <= {"loss", "learning_rate"}
    rows = hostler.Run(project / "runs/a").history()
    assert [(row["stage"], row["step"]) for row in rows] == [(0, 0), (0, 1), (1, 0), (1, 1)]
