import pytest

from experiment.remote import assert_same, saved_steps
from hostler._core.errors import FatalRunError, UsageError
from hostler._core.experiment.checkpoints import CheckpointIndex
from hostler._core.experiment.model_folder import ModelFolder


def steps_with(metric, done):
    return [step for step, values in done.logged if metric in values]


def test_chores_keep_their_own_beats(torch, folder):
    beats = {"save_summary_steps": 4, "log_step_count_steps": 5, "eval_every_steps": 6}
    done = torch.do("custom-train-and-evaluate", folder, max_steps=14, **beats)
    assert steps_with("loss", done) == [4, 8, 12, 14]
    assert steps_with("steps_per_second", done) == [5, 10]
    assert steps_with("eval_loss", done) == [6, 12, 14]


def test_strides_that_are_taken_together_keep_every_beat(torch, folder):
    done = torch.do("train", folder, max_steps=400, save_summary_steps=7, log_step_count_steps=11)
    assert steps_with("loss", done) == [*range(7, 400, 7), 400]
    assert steps_with("steps_per_second", done) == list(range(11, 400, 11))


def test_a_logged_loss_is_the_mean_since_the_last(torch, tmp_path):
    each = torch.do("train", tmp_path / "a", max_steps=9, save_summary_steps=1).logged
    [(_, together)] = torch.do("train", tmp_path / "b", max_steps=9).logged
    assert together["loss"] == pytest.approx(sum(values["loss"] for _, values in each) / 9)


@pytest.mark.parametrize(("form", "per_epoch"), [("arrays", 6), ("stream", 7)])
def test_epochs_count_across_runs_and_each_is_evaluated(torch, tmp_path, form, per_epoch):
    torch.do("train", tmp_path / "a", {"form": form}, max_steps=per_epoch)
    done = torch.do("custom-train-and-evaluate", tmp_path / "a", {"form": form}, epochs=3)
    assert steps_with("eval_loss", done) == [per_epoch, 2 * per_epoch, 3 * per_epoch]
    torch.do("train", tmp_path / "b", {"form": form}, epochs=3)
    assert_same(torch.weights(tmp_path / "a"), torch.weights(tmp_path / "b"))


def test_an_epochs_order_does_not_depend_on_the_epochs_shuffled_with_it(torch, tmp_path):
    for steps in (15, 220):  # Into the third epoch, then past the 32 that are shuffled together.
        torch.do("train", tmp_path / "a", max_steps=steps)
    torch.do("train", tmp_path / "b", max_steps=220)
    assert_same(torch.weights(tmp_path / "a"), torch.weights(tmp_path / "b"))


def test_finished_training_takes_no_more_steps(torch, folder):
    first, again = (torch.do("train", folder, epochs=1).result for _ in range(2))
    assert first == again
    assert saved_steps(folder) == [6]


@pytest.mark.parametrize(("delay", "period", "steps"), [(0, 0, [1, 2, 3]), (0, 3600, [1, 3]), (3600, 0, [3])])
def test_evaluations_wait_for_the_delay_and_the_period(torch, folder, delay, period, steps):
    done = torch.do("train-and-evaluate", folder, max_steps=3, delay=delay, period=period)
    assert steps_with("eval_loss", done) == steps


def test_old_checkpoints_go_but_the_best_stays(torch, folder):
    # The loss falls, so wanting it high makes the first evaluation the best.
    saving = {"save_checkpoints_steps": 10, "keep_checkpoint_max": 2, "eval_every_steps": 10}
    done = torch.do("custom-train-and-evaluate", folder, max_steps=50, higher_is_better=True, **saving)
    assert saved_steps(folder) == [40, 50]
    best = torch.do("evaluate", folder, checkpoint="best").result
    assert (best["step"], best["eval_loss"]) == (10, done.result["best_eval_loss"])
    assert torch.do("evaluate", folder, checkpoint="40").result["step"] == 40
    with pytest.raises(UsageError, match="steps 10, 40, 50"):
        torch.do("evaluate", folder, checkpoint="20")


def test_checkpoints_can_be_timed(torch, folder):
    torch.do("train", folder, max_steps=3, save_checkpoints_secs=0)
    assert saved_steps(folder) == [1, 2, 3]


def test_early_stopping_counts_through_a_resume(torch, folder):
    settings = {"early_stop": 3, "save_checkpoints_steps": 10, "higher_is_better": True}
    assert torch.do("train", folder, max_steps=20, **settings).result["step"] == 20
    assert torch.do("train", folder, max_steps=500, **settings).result["step"] == 40


def test_a_run_that_is_asked_to_stop_saves_first(torch, folder):
    done = torch.do("custom-train-and-evaluate", folder, eval_every_steps=5, stop_after=10)
    assert done.result["step"] == saved_steps(folder)[-1] == 10


def test_weights_that_the_last_step_broke_are_not_saved(torch, folder):
    with pytest.raises(FatalRunError, match=r"holds NaN or infinity at step 1; nothing was saved"):
        torch.do("train", folder, {"lr": float("inf"), "stochastic": False}, max_steps=1)
    assert CheckpointIndex(ModelFolder(folder)).recent.committed() == []


def test_unseeded_runs_differ(torch, tmp_path):
    first, second = (torch.do("train", tmp_path / name, seed=None, max_steps=1).result for name in "ab")
    assert first["loss"] != second["loss"]


@pytest.mark.parametrize(
    ("action", "settings", "message"),
    [
        ("evaluate", {}, "has no checkpoint: train first"),
        ("train", {"init_from": "nobody"}, '"nobody" is no checkpoint'),
        ("train-and-eval", {"max_steps": 1, "best_metric": "f1"}, "--best-metric from loss, accuracy"),
        ("test", {"scope": ("nothing",)}, 'starts with "nothing"'),
    ],
)
def test_what_cannot_be_done_says_why(torch, folder, action, settings, message):
    with pytest.raises(UsageError, match=message):
        torch.do(action, folder, **settings)


def test_each_check_can_be_turned_off_except_that_of_the_loss(torch, folder):
    assert torch.do("test", folder, {"fault": "frozen"}, test_update_ops=False).result["statistics_updated"] == 0
    assert torch.do("test", folder, {"fault": "detached"}, test_variables_changed=False).result["steps"] == 10
    with pytest.raises(FatalRunError, match="the loss is nan at step 5"):
        torch.do("test", folder, {"fault": "nan", "form": "stream"}, test_variables_changed=False)


def test_inputs_are_timed_and_drawn_without_a_model(torch, folder):
    timed = torch.do("profile-inputs", folder, n_profile_steps=9, batch_size=4).result
    assert timed["examples"] == 36
    assert 0 < timed["latency_ms"]["median"] <= timed["latency_ms"]["max"]
    assert len(torch.do("vis-inputs", folder, batch_size=3).result["pictures"]) == 3
