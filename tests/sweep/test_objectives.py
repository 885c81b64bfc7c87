"""An objective is never wrong: not by a NaN, a direction, a similar name, a default or a stop."""

import math
import random

import pytest

from hostler._core.supervisor.scraping import MetricScraper
from hostler._core.sweep.directions import is_score, name_in_pattern
from support import wait_for


def printing(project, *lines):
    prints = "".join(f"print(f{line!r})\n" for line in lines)
    project.write("t.py", f"import sys\nx = float(sys.argv[1][4:])\nnan = 'nan' if x == 1 else x\n{prints}")


def values(summary):
    return [trial["value"] for trial in summary["trials"]]


@pytest.mark.parametrize(
    ("option", "lines"),
    [
        (r"--metric-regex=loss ([\d.]+)", ["loss {x}", "loss {nan}"]),
        ("--metric=val_loss", ["val_loss: {x}", "step 5 train loss {nan}"]),
    ],
)
def test_no_trial_wins_with_a_value_from_before_its_nan(project, option, lines):
    printing(project, *lines)
    assert values(project.json("sweep", option, "t.py", "x=1,2")) == [None, 2]


def test_a_pattern_finds_nan_wherever_it_would_find_a_number():
    chance = random.Random(0)
    for _ in range(200):
        number, shape = chance.choice(
            [(r"[\d.]+", "f"), (r"\d+\.\d{4}", ".4f"), (r"\d\.\d+e[-+]\d+", ".2e"), (r"\S+", "g")]
        )
        loss, other = (chance.choice([math.nan, math.inf, 0.5]) for _ in range(2))
        line = f"info {other:{shape}}: loss {loss:{shape}} done\n".encode()
        [found] = MetricScraper("loss", rf"info {number}: loss (?P<loss>{number})").feed(line)
        assert repr(found) == repr(loss)


def test_a_loss_that_recovers_or_is_followed_by_the_objective_does_no_harm(project):
    printing(project, "loss: nan", "val_loss: {x}", "best_loss: nan", "loss nan", "loss 0.5")
    assert values(project.json("sweep", "--metric=val_loss", "t.py", "x=1,2")) == [1, 2]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["loss: 0.1  aux loss: 0.9"], 0.1),
        (["aux loss: 0.01", "epoch 3 loss: 0.1", "val loss: 0.9"], 0.1),
        (["opt: adam loss: 0.1", "aux loss: 0.9"], 0.1),
        (["Epoch 1: train loss: 0.5", "Epoch 1: val loss: 0.1"], None),
        (["train loss: 0.5", "train loss: 0.1"], 0.1),
        (["loss: 0.5", "Final loss: 0.1"], 0.1),
        (["train loss: 0.5, val loss: 0.1"], None),
    ],
)
def test_a_similar_name_is_another_metric(project, lines, expected):
    printing(project, *lines)
    assert values(project.json("sweep", "--metric=loss", "t.py", "x=1", status=None)) == [expected]


def test_names_tell_scores():
    scores = [
        "val_accuracy",
        "eval/f1",
        "valAcc",
        "charts/episodic_return",
        "AUC",
        "mAP",
        "rollout/ep_rew_mean",
        "acc1",
    ]
    others = ["loss", "accuracy_loss", "reward_std", "top1_error", "score", "fid", "accumulation", "return_mse"]
    assert [name for name in (*scores, *others) if is_score(name)] == scores
    assert is_score(name_in_pattern(r"loss [\d.]+, test accuracy:\s+([\d.]+)"))
    assert not is_score(name_in_pattern(r"accuracy .* loss: (\S+)"))


def test_a_score_is_maximized_unless_a_direction_is_given(project):
    printing(project, "val_accuracy: {x}", "loss: {x}")
    first = project.hostler("sweep", "--name=a", "--metric=val_accuracy", "t.py", "x=1,2").stderr.splitlines()[0]
    assert "maximize val_accuracy" in first and project.json("show", "a")["best"]["value"] == 2
    assert (
        project.json("sweep", "--name=b", "--metric=val_accuracy", "--directions=min", "t.py", "x=1,2")["best"]["value"]
        == 1
    )
    assert project.json("sweep", "--from=b", "--metric=val_accuracy", "t.py", "x=3")["best"]["value"] == 1
    project.write("hostler.toml", 'metric = "val_accuracy"\nmaximize = true')
    assert project.json("sweep", "--metric=loss", "t.py", "x=1,2")["best"]["value"] == 1


def test_an_unnamed_objective_that_turns_out_to_be_a_score_is_not_minimized(project):
    project.write("t.py", "import hostler\ndef fit(x: float):\n    hostler.log(accuracy=x, loss=1 - x)\n    return x")
    assert "give --maximize" in project.hostler("sweep", "t.py:fit", "x=0.1,0.9", status=2).stderr
    assert project.json("sweep", "--maximize", "t.py:fit", "x=0.1,0.9")["best"]["value"] == 0.9


def test_a_default_metric_is_named_and_serves_runs_too(project):
    project.write("hostler.toml", 'metric = "train_loss"')
    project.write("t.py", "def fit(x: float):\n    print('train_loss:', -x)\n    return x")
    said = project.hostler("sweep", "t.py:fit", "x=1,2").stderr
    assert "minimize train_loss (the default metric)" in said and "--metric result" in said
    assert project.json("sweep", "--metric=result", "t.py:fit", "x=1,2")["best"]["value"] == 1
    assert project.json("run", "t.py:fit", "--x=3")["metrics"] == {"train_loss": -3}


def test_a_trial_that_is_stopped_after_its_last_value_keeps_it(project):
    code = """
        import os, time, hostler
        def fit(x: float):
            if not hostler.restore():
                hostler.log(val_loss=x)
                hostler.checkpoint({"done": True})
                open(hostler.context().run_dir / "testing", "w").close()
                time.sleep(600)
    """
    project.write("t.py", code)
    launcher = project.start("sweep", "--name=s", "--metric=val_loss", "t.py:fit", "x=1")
    wait_for((project / "runs/s/0000/testing").exists)
    project.hostler("stop", "s")
    launcher.wait()
    assert values(project.json("resume", "s")) == [1]
