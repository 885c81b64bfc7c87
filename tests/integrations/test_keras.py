import pytest

from integrations.runs import RATES, check_pruned_sweep, curve, interrupt, result, said

TWO_WORKERS = ("-n", 2, "--restarts", 1, "with_keras.py")
ON_TENSORFLOW = {"KERAS_BACKEND": "tensorflow"}

FOLDS = """
    import json, os, keras, numpy as np
    from pathlib import Path
    from faults import at_step

    def train(fold):
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
        model.compile("sgd", "mse")
        faults = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: at_step(10 * fold + epoch))
        model.fit(np.ones((2, 1)), np.full((2, 1), fold), epochs=4, verbose=0, callbacks=[faults])
        Path(f"fold-{fold}").write_text(json.dumps(float(model.get_weights()[0][0, 0]) / fold))
        at_step(10 * fold + 9)

    for fold in (1, 2):
        if not os.path.exists(f"fold-{fold}"):
            train(fold)
    while left := [fold for fold in (3, 4, 5) if not os.path.exists(f"fold-{fold}")]:
        train(left[0])
    """


@pytest.mark.slow
def test_keras_is_recorded_and_goes_on_after_a_kill_as_if_unbroken(project):
    project.hostler("run", "--name", "whole", "with_keras.py")
    whole = result(project)
    for name in ("loss", "val_loss"):
        assert curve(project, "whole", name) == [list(point) for point in enumerate(whole["history"][name])]
    done = project.hostler("run", "--restarts", 1, "with_keras.py", env={"SIGKILL_AT": "10"})
    assert "resumes from step 8," in said(done)
    assert result(project) == whole
    assert [line.partition(",")[0] for line in (project / "history.csv").read_text().split()] == ["epoch", *"012345"]


@pytest.mark.slow
def test_a_model_is_never_given_the_state_of_another(project):
    project.write("folds.py", FOLDS)
    text = said(project.hostler("run", "--restarts", 3, "folds.py", env={"SIGKILL_AT": "22 39 52"}))
    assert "resumes from step 2," in text
    assert "it may not be the training that ended" in text
    assert "cannot be told from another" in text
    weights = [result(project, f"fold-{fold}") for fold in range(1, 6)]
    assert weights == pytest.approx([weights[0]] * 5, rel=1e-5)


@pytest.mark.slow
@pytest.mark.release
def test_two_workers_stop_together_and_a_damaged_checkpoint_is_not_used(project):
    assert "Keras: stopped at step" in interrupt(project, "a", *TWO_WORKERS, at=9, env=ON_TENSORFLOW)
    [weights] = (project / "runs/a/library-checkpoints").glob("*/*/model.weights.h5")
    weights.write_bytes(weights.read_bytes()[:100])
    text = said(project.hostler("resume", "a", env={"SIGKILL_AT": "14", **ON_TENSORFLOW}))
    assert "is gone or has changed" in text
    assert "resumes from step 12," in text
    assert len(result(project)["history"]["loss"]) == 6


@pytest.mark.slow
@pytest.mark.release
def test_two_workers_share_the_folder_of_backup_and_restore(project):
    text = said(
        project.hostler("run", "--name", "a", *TWO_WORKERS, "--backup", env={"SIGKILL_AT": "14", **ON_TENSORFLOW})
    )
    assert "resumes from step 12," in text
    assert len(result(project)["history"]["loss"]) == 6


@pytest.mark.slow
@pytest.mark.release
def test_trials_that_back_up_to_one_folder_in_the_code_train_as_they_would_alone(project):
    words = ("--name=s", "-j2", "--seed=0", "--metric=val_loss", "with_keras.py", "lr=0.1,0.01", "--backup")
    value = project.json("sweep", *words)["trials"][1]["value"]
    assert project.json("rerun", "s/0001")["metrics"]["val_loss"] == pytest.approx(value)


@pytest.mark.slow
def test_a_sweep_of_keras_is_pruned(project):
    check_pruned_sweep(project, "val_loss", "with_keras.py", f"lr={RATES}")


@pytest.mark.slow
@pytest.mark.release
def test_keras_goes_on_from_another_runs_checkpoint(project):
    project.hostler("run", "--name=whole", "with_keras.py")
    whole = result(project)
    project.hostler("run", "--name=a", "with_keras.py", env={"SIGKILL_AT": "10"}, status=1)
    assert "from step 8, by --init-from" in said(project.hostler("run", "--init-from=a", "with_keras.py"))
    assert result(project) == whole

    project.write("longer.py", (project / "with_keras.py").read_text().replace("epochs=6", "epochs=8"))
    assert "from step 24" in said(project.hostler("run", "--init-from=whole", "longer.py", "--lr=0"))
    assert result(project)["weights"] == whole["weights"]
