"""What must hold in every framework."""

import json
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from experiment.remote import Remote, assert_same, saved_steps
from hostler._core.errors import FatalRunError, UsageError


@pytest.mark.slow
def test_the_digits_example_learns(framework, folder):
    target = f"experiment_{framework.name.partition('-')[0]}:Digits"
    result = framework.do("train-and-evaluate", folder, target=target).result
    assert result["eval_accuracy"] > 0.95
    assert json.loads(json.dumps(result)) == result


@pytest.mark.parametrize("form", ["examples", "stream", "native"])
@pytest.mark.slow
def test_training_in_pieces_ends_with_the_same_bits(framework, tmp_path, form):
    if form == "native" and framework.name == "jax":
        form = "arrays"
    framework.do("train", tmp_path / "whole", {"form": form}, max_steps=17)
    framework.do("train", tmp_path / "pieces", {"form": form}, max_steps=3)
    # The seed comes from the checkpoint, and evaluations draw no random numbers of training's.
    framework.do("custom-train-and-eval", tmp_path / "pieces", {"form": form}, seed=None, max_steps=17)
    assert_same(framework.weights(tmp_path / "whole"), framework.weights(tmp_path / "pieces"))


@pytest.mark.slow
@pytest.mark.release_with("keras-tensorflow")
def test_training_that_is_killed_resumes_to_the_same_bits(framework, tmp_path):
    settings = {"max_steps": 20, "save_checkpoints_steps": 4}
    doomed = Remote(framework.name)
    with doomed.pool, pytest.raises(BrokenProcessPool):
        doomed.do("train", tmp_path / "killed", {"form": "examples", "die_after": 170}, **settings)
    assert saved_steps(tmp_path / "killed") in ([4], [4, 8])  # The last save may still have been in the background.
    for name in ("killed", "whole"):
        # A field that is not given again keeps its value from the checkpoint.
        framework.do("train", tmp_path / name, {"form": "examples", "die_after": -1}, **settings)
    assert_same(framework.weights(tmp_path / "whole"), framework.weights(tmp_path / "killed"))


def test_a_trained_model_is_evaluated_drawn_and_borrowed(framework, folder):
    framework.do("train", folder, max_steps=5)
    whole, uneven = (framework.do("eval", folder, batch_size=size).result for size in (37, 18))
    assert whole["examples"] == 37
    assert uneven == pytest.approx(whole, rel=1e-5)

    drawn = framework.do("vis-predictions", folder).result
    assert len(drawn["pictures"]) == 5
    assert np.asarray(Image.open(drawn["sheet"])).std() > 0

    framework.do("train", folder.parent / "heir", seed=2, init_from="model", max_steps=0)
    assert_same(framework.weights(folder), framework.weights(folder.parent / "heir"))
    with pytest.raises(UsageError, match="does not fit this model"):
        framework.do("eval", folder, {"width": 9})


def test_a_nan_loss_is_an_error_and_is_never_saved(framework, folder):
    with pytest.raises(FatalRunError, match=r"NaN.*latest checkpoint is of step 3"):
        framework.do("train", folder, {"form": "stream", "fault": "nan"}, max_steps=9, save_checkpoints_steps=3)
    assert saved_steps(folder) == [3]
    assert all(np.isfinite(weight).all() for weight in framework.weights(folder).values())


def test_a_sound_model_passes_the_test_and_leaves_no_checkpoint(framework, folder):
    result = framework.do("test", folder).result
    assert result["variables_changed"] >= 2
    assert result["statistics_updated"] >= 1
    assert not (folder / "checkpoints").exists()


@pytest.mark.parametrize(("fault", "culprit"), [("detached", "hidden"), ("frozen", "norm")])
def test_the_test_names_a_planted_fault_and_nothing_else(framework, folder, fault, culprit):
    with pytest.raises(FatalRunError) as verdict:
        framework.do("test", folder, {"fault": fault})
    named = [line.partition(":")[0] for line in str(verdict.value).splitlines()[1:]]
    assert named
    assert all(culprit in name for name in named)


def test_variables_are_counted_by_scope(framework, folder):
    result = framework.do("list-trainable-variables", folder, {"stochastic": False}, scope=("hidden", "no")).result
    assert result["scopes"] == {"hidden": 48, "no": 0}
    assert result["total"] == 48 + 24 + (0 if framework.name == "jax" else 3)
    [listed] = result["variables"]
    assert (sorted(listed["shape"]), listed["dtype"]) == ([6, 8], "float32")


def test_a_profile_has_a_trace_and_the_frameworks_own_operations(framework, folder):
    result = framework.do("profile", folder, n_runs=2, n_profile_steps=3, use_dummy_inputs=True).result
    events = json.loads(Path(result["trace"]).read_text())["traceEvents"]
    assert all({"ph", "pid"} <= event.keys() for event in events)
    assert all(event["ts"] >= 0 <= event["dur"] for event in events if event["ph"] == "X")
    names = {event["name"] for event in events if event["ph"] == "X"}
    assert len(result["top_operations"]) >= 3
    assert all(any(one["name"] in name for name in names) for one in result["top_operations"])
    assert 0 < result["data_wait_share"] < 1


def test_a_keras_metric_that_is_no_mean_does_not_depend_on_the_batches(remotes, folder):
    keras, target = remotes("keras-tensorflow"), "experiment.toy_keras:Ranked"
    keras.do("train", folder, target=target, max_steps=3)
    whole, in_threes = (keras.do("eval", folder, target=target, batch_size=size).result for size in (37, 3))
    assert 0 < whole["eval_auc"] < 1
    assert in_threes == pytest.approx(whole, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["jax", "tensorflow", "torch"])
def test_a_keras_metric_that_counts_in_integers_is_exact(remotes, folder, backend):
    keras, target = remotes(f"keras-{backend}"), "experiment.toy_keras:Counted"
    keras.do("train", folder, target=target, max_steps=1)
    result = keras.do("eval", folder, target=target, batch_size=13).result
    assert result["eval_pixels"] == 3
    assert 0 < result["eval_accuracy"] < 1


def test_a_jax_step_that_adds_a_variable_is_refused_since_it_could_not_be_resumed(remotes, folder):
    with pytest.raises(UsageError, match="average/hidden/w differs"):
        remotes("jax").do("train", folder, target="experiment.toy_jax:GrowsAVariable", max_steps=1)


@pytest.mark.slow
def test_the_nnx_example_learns_in_pieces(remotes, folder):
    jax, target = remotes("jax"), "experiment_nnx:Digits"
    assert jax.do("test", folder, target=target).result["statistics_updated"] == 2
    jax.do("train", folder, target=target, epochs=1)
    assert jax.do("train-and-evaluate", folder, target=target, epochs=8).result["eval_accuracy"] > 0.95


@pytest.mark.slow
def test_the_gan_example_learns_the_pixels_statistics(torch, folder):
    before, after = (
        torch.do("train-and-evaluate", folder, target="experiment_gan:Gan", epochs=epochs).result for epochs in (0, 40)
    )
    assert after["eval_loss"] < before["eval_loss"] / 3
