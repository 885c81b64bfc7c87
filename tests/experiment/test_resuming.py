"""A training that goes on uses the values that it is given now, and loses none of its state."""

import json
import math
import shutil

import numpy as np
import pytest

from experiment.remote import assert_same, read_plateau
from hostler._core.errors import UsageError
from hostler._core.experiment.checkpoints import CheckpointIndex
from hostler._core.experiment.model_folder import ModelFolder

TORCH = "experiment.toy_torch"


def latest(folder):
    return CheckpointIndex(ModelFolder(folder)).find(None)


def as_released(folder):
    """Remove from the latest checkpoint what the first release did not write."""
    (latest(folder) / "crc32.json").unlink()
    shutil.rmtree(folder / "checkpoints/.sizes")
    progress = json.loads((latest(folder) / "progress.json").read_text())
    for key in ("configuration", "hyperparameters", "reported_step", "accumulate_steps"):
        del progress[key]
    (latest(folder) / "progress.json").write_text(json.dumps(progress))
    (latest(folder) / "step.pt").unlink(missing_ok=True)


def next_step(torch, folder, step, **fields):
    return torch.do("train", folder, fields, target=f"{TORCH}:Scheduled", max_steps=step, save_summary_steps=1).result


@pytest.mark.slow
def test_a_new_learning_rate_is_used(framework, folder):
    def hidden_weights():
        return framework.weights(folder)[{"torch": "hidden.weight", "jax": "params/hidden/w"}.get(framework.name, 0)]

    target = "experiment.toy_jax:Injected" if framework.name == "jax" else None
    framework.do("train", folder, target=target, max_steps=2)
    before = hidden_weights()
    framework.do("train", folder, {"lr": 0.0}, target=target, max_steps=4)
    np.testing.assert_equal(hidden_weights(), before)


@pytest.mark.parametrize(
    ("schedule", "change", "rate"),
    [
        ("none", {"lr": 0.0001}, 0.0001),
        ("halving", {"lr": 0.4}, 0.2),
        ("halving", {"length": 2}, 0.01 / 4),
        ("chained", {"lr": 0.4}, 0.02),
        ("cosine", {"length": 12}, 0.01 * (1 + math.cos(math.pi / 3)) / 2),
        ("by hand", {"momentum": 0.25}, 0.01 / 16),
    ],
)
def test_a_schedule_goes_on_from_its_step_with_the_new_values(torch, folder, schedule, change, rate):
    next_step(torch, folder, 4, schedule=schedule)
    used = next_step(torch, folder, 5, **change)
    assert (used["lr"], used["momentum"]) == pytest.approx((rate, change.get("momentum", 0.5)))


def test_a_checkpoint_of_the_first_release_keeps_its_rate_unless_fields_are_given(torch, folder):
    next_step(torch, folder, 1, lr=0.3)
    as_released(folder)
    assert torch.do("evaluate", folder).result["step"] == 1
    assert next_step(torch, folder, 2)["lr"] == pytest.approx(0.3)
    as_released(folder)
    assert next_step(torch, folder, 3, lr=0.2)["lr"] == pytest.approx(0.2)


def test_gradients_that_a_step_has_accumulated_are_kept(torch, tmp_path):
    for name, steps in (("pieces", 6), ("pieces", 12), ("whole", 12)):
        torch.do("train", tmp_path / name, target=f"{TORCH}:Accumulates", max_steps=steps)
    assert_same(torch.weights(tmp_path / "whole"), torch.weights(tmp_path / "pieces"))


@pytest.mark.parametrize("name", ["Plateau", "PlateauThroughSuper"])
def test_a_plateau_scheduler_steps_once_on_each_epochs_evaluation(torch, tmp_path, name):
    whole = torch.do("train", tmp_path / "whole", target=f"{TORCH}:{name}", epochs=3)
    losses = [values["eval_loss"] for _, values in whole.logged if "eval_loss" in values]
    assert torch.call(read_plateau, latest(tmp_path / "whole")) == (0.01 / 4, 3, losses[0])
    for limit in ({"max_steps": 4}, {"max_steps": 12}, {"epochs": 3}):  # Within an epoch, and at the end of one.
        torch.do("train", tmp_path / "pieces", target=f"{TORCH}:{name}", **limit)
    assert_same(torch.weights(tmp_path / "whole"), torch.weights(tmp_path / "pieces"))


def test_a_plateau_scheduler_that_wants_a_rise_needs_such_a_metric(torch, folder):
    settings = {"target": f"{TORCH}:Plateau", "epochs": 1}
    with pytest.raises(UsageError, match="add --best-metric NAME --higher-is-better"):
        torch.do("train", folder, {"mode": "max"}, **settings)
    result = torch.do(
        "train", folder, {"mode": "max"}, best_metric="accuracy", higher_is_better=True, **settings
    ).result
    assert torch.call(read_plateau, latest(folder))[2] == result["eval_accuracy"]


def test_a_plateau_scheduler_that_the_experiment_steps_is_left_to_it(torch, folder):
    assert "eval_loss" not in torch.do("train", folder, target=f"{TORCH}:StepsItsPlateau", epochs=1).result
    torch.do("custom-train-and-evaluate", folder, target=f"{TORCH}:StepsItsPlateau", epochs=3)
    assert torch.call(read_plateau, latest(folder))[1] == 18


def test_optaxs_plateau_is_given_the_loss(remotes, folder):
    remotes("jax").do("train", folder, target="experiment.toy_jax:Plateau", max_steps=3)
    assert np.load(latest(folder) / "optimizer.npz")["state/1/scale"] == 0.25


def test_an_action_gets_the_model_in_evaluation_mode_unless_it_trains(torch, folder):
    torch.do("train", folder, {"width": 5}, max_steps=1)
    assert set(torch.do("read-mode", folder).result) == {False}
    assert set(torch.do("read-mode-to-train", folder).result) == {True}


@pytest.mark.slow
def test_a_background_save_holds_the_weights_of_its_step(framework, tmp_path):
    for name, in_background in (("background", True), ("blocking", False)):
        framework.do("train", tmp_path / name, max_steps=5, save_checkpoints_steps=1, background_saves=in_background)
    for step in "12345":
        assert_same(framework.weights(tmp_path / "background", step), framework.weights(tmp_path / "blocking", step))


def test_a_changed_checkpoint_gives_way_to_the_one_before_unless_it_is_named(torch, folder):
    torch.do("train", folder, max_steps=2, save_checkpoints_steps=1)
    weights = latest(folder) / "model.pt"
    weights.write_bytes(weights.read_bytes()[::-1])
    assert torch.do("evaluate", folder).result["step"] == 1
    with pytest.raises(UsageError, match="does not match its checksum"):
        torch.do("evaluate", folder, checkpoint="2")
