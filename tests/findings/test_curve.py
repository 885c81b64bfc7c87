"""The loop's curve is thinned, and divided into stages."""

import json
import math
import random

import pytest

from hostler._core.findings.curve import LoopCurve
from hostler._core.findings.stages import LoopStages


def test_a_million_steps_take_under_ten_megabytes():
    curve, generator, step, steps = LoopCurve(), random.Random(0), 0, []
    while step < 10**6:
        step += (count := 1 if step < 20_000 else 10)  # By then a row is for more steps than that.
        if row := curve.add({"step": step, "steps": count, "values": {}}):
            steps.append(row[0])
    names = [f"{name}{end}" for name in ("loss", "lr", "grad_norm") for end in ("", "_2", "_3", "_4")]
    values = {name: -generator.random() / 1e9 for name in names}
    _, widest = curve.add({"step": step, "steps": 10**4, "values": values, "seconds": [0.123456, 0.012345, 0.0]})
    event = {"event": "loop", "time": 1798776261.953446, "rank": 0, "step": step, "values": widest, "counted": True}
    assert len(steps) * len(json.dumps(event | {"waits": [12.345678, 12.345678]}) + "\n") < 10**7
    assert steps[:1000] == list(range(1, 1001)) and steps[-1] > 998_000


def test_a_row_is_the_mean_of_its_steps_but_for_lone_nans():
    curve = LoopCurve()
    curve.add({"step": 10**5, "steps": 10**5, "values": {"loss": 9.0}})
    for step, (loss, count) in enumerate([(1.0, 3), (math.nan, 1), (5.0, 1)]):
        assert curve.add({"step": step, "steps": count, "values": {"loss": loss}, "seconds": [2.0, 0.5, 0]}) is None
    assert curve.take() == (2, {"loop/loss": 2.0, "loop/step_seconds": 1.2, "loop/data_wait": 0.25})


@pytest.mark.parametrize(
    ("between", "is_new", "follows_curve", "kind"),
    [
        ("", True, False, "next-loop"),
        ("metrics", True, True, "next-loop"),
        ("", False, False, None),
        ("metrics", True, False, None),
        ("other_stage", True, True, None),
    ],
    ids=["no-metrics", "own-curve", "same-model", "a-score-a-round", "marked-by-a-library"],
)
def test_a_next_training_is_a_stage_unless_that_would_cut_a_curve(between, is_new, follows_curve, kind):
    stages = LoopStages()
    assert stages.begin({"key": "a", "is_new": False, "follows_curve": False})["kind"] == "loop"
    for name in between.split():
        getattr(stages, f"on_{name}")()
    assert (stages.begin({"key": "b", "is_new": is_new, "follows_curve": follows_curve}) or {}).get("kind") == kind
