"""Importances are in the right order, or there are none."""

import math
import random
from pathlib import Path

import pytest

from hostler._core.store.folder import Folder
from hostler._core.sweep.importances import importances, scored_points
from hostler._core.sweep.journal import SweepState, params_of
from hostler._core.sweep.points import JournalEntry
from hostler._core.sweep.spaces import spaces_from_python
from hostler._core.sweep.study import Search

SPACES = {"lr": "1e-4..1e-1:log", "layers": "1..4", "unread": "0.0..1.0"}


def importances_of_a_pruned_search(seed):
    """`lr` moves the loss by 0.56, and `layers` by 0.02."""
    search, noise = Search(spaces_from_python(SPACES), sampler="tpe", pruner="median", seed=seed), random.Random(seed)
    state = SweepState(Folder(Path("s"), "s"), "running", ["minimize"])
    for _ in range(40):
        number, params = search.ask()
        entry = state.entries[number] = JournalEntry(search.record(number), has_ended=True)
        floor = 0.56 * ((math.log10(params["lr"]) + 2.5) / 1.5) ** 2 + 0.02 * (params["layers"] - 1) / 3
        for step in range(10):
            loss = entry.reports[step] = floor + 1 / (step + 1) + noise.gauss(0, 0.01)
            if search.report(number, step, loss):
                entry.status = "pruned"
                break
        else:
            entry.status, entry.values = "succeeded", [loss]
        search.tell(number, entry.status, entry.values)
    scored = scored_points(state)
    values = {name: [params_of(state.entries[number].record)[name] for number, _ in scored] for name in SPACES}
    return list(importances(values, [own[0] for _, own in scored], "minimize", ["lr"]))


@pytest.mark.slow
def test_a_learning_sampler_and_a_pruner_do_not_hide_the_parameter_that_matters():
    found = [importances_of_a_pruned_search(seed) for seed in range(20)]
    assert sum(each in (["lr"], ["lr", "layers"]) for each in found) >= 19, found


def test_shares_are_those_of_the_variance_and_noise_gets_none():
    chance = random.Random(0)
    values = {name: [chance.random() for _ in range(200)] for name in "abc"}
    values["opt"] = [chance.choice(["adam", "sgd"]) for _ in range(200)]
    scores = [2 * a + b for a, b in zip(values["a"], values["b"], strict=True)]
    assert importances(values, scores, "maximize") == pytest.approx({"a": 0.8, "b": 0.2}, abs=0.03)
    few = {name: own[:30] for name, own in values.items()}
    by_chance = [importances(few, [chance.gauss(0, 1) for _ in range(30)], "minimize") for _ in range(100)]
    assert sum(map(bool, by_chance)) <= 8
