"""What a training changes in a script's variables is carried over to its next attempt."""

import importlib.util
import itertools
import pickle
import random
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from hostler._core.integrations.variables import following
from hostler._core.integrations.variables.following import Variables
from hostler._core.integrations.variables.walking import Library

torch = pytest.importorskip("torch")
pd = pytest.importorskip("pandas")


class Attempt:
    """Runs the script's set-up, and stands in for the training and its library, which saves only the weights."""

    has_own_progress, is_from_other_run = True, False

    def __init__(self, monkeypatch, earlier=None, set_up=lambda script: None):
        spec = importlib.util.spec_from_file_location("changing", Path(__file__).parent / "programs/changing.py")
        self.script = script = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "changing", script)
        monkeypatch.setattr(following, "users_globals", lambda: {"changing": {}})
        monkeypatch.setattr(following, "users_frames", list)
        spec.loader.exec_module(script)
        self.data, self.said, self.progress = [], [], None
        self.warn = self.cannot_resume = self.said.append
        script.optimizer = torch.optim.SGD(script.model.parameters(), 0.1)
        set_up(script)
        roots = [("model", script.model, ()), ("callback", script.callback, ())]
        self.variables = Variables(self, lambda: Library(roots, [script.model, script.optimizer], self.data))
        self.variables.start()
        if earlier:
            weights, self.progress = pickle.loads(earlier)
            script.model.load_state_dict(weights)

    def save(self):
        return pickle.dumps((self.script.model.state_dict(), {"variables": self.variables.changes()}))


@pytest.mark.parametrize("seed", range(20))
def test_any_changes_with_any_breaks_end_as_without_breaks(monkeypatch, seed):
    choices, whole = random.Random(seed), Attempt(monkeypatch).script
    steps = list(enumerate(choices.choices(range(len(whole.CHANGES)), k=40), 1))
    for step, change in steps:
        whole.CHANGES[change](step)
    attempt = Attempt(monkeypatch)
    for step, change in steps:
        attempt.script.CHANGES[change](step)
        if choices.random() < 0.1 or step == 40:
            saved, said = attempt.save(), attempt.said
            (attempt := Attempt(monkeypatch, saved)).variables.restore()
            assert said == attempt.said == []
    assert attempt.script.summary() == whole.summary()


def test_what_the_training_has_not_changed_belongs_to_the_attempt(monkeypatch):
    first = Attempt(monkeypatch, set_up=lambda script: vars(script).update(folder="monday", data=[{"x": [1]}] * 999))
    first.script.train(1)
    assert not any(first.variables.changes().values())


def test_tables_and_estimators_are_saved_only_when_they_have_changed(monkeypatch):
    def set_up(script):
        columns = {"text": ["a", "b"], "kind": pd.Categorical(["x", "y"]), "count": pd.array([1, None], "Int64")}
        script.wide = pd.DataFrame(columns | {"day": pd.date_range("2020", periods=2, tz="UTC"), "any": [[1], None]})
        script.grouped = script.wide.set_index(["text", "kind"])
        script.scaler = pytest.importorskip("sklearn.preprocessing").StandardScaler().fit([[0], [2]])

    first = Attempt(monkeypatch, set_up=set_up)
    first.script.grouped.loc["a"], first.script.wide["text"].tolist()
    assert not any(first.variables.changes().values())
    first.script.scaler.partial_fit([[7]])
    second = Attempt(monkeypatch, first.save(), set_up)
    scaler = second.script.scaler
    second.variables.restore()
    assert scaler.mean_ == 3


def test_a_mapped_file_is_opened_again(monkeypatch, tmp_path):
    first = Attempt(monkeypatch)
    first.script.callback.stats = np.memmap(tmp_path / "losses", "uint8", "w+", shape=1_000_000)
    first.script.callback.stats[0] = 1
    saved = first.save()
    assert len(saved) < 10_000
    (second := Attempt(monkeypatch, saved)).variables.restore()
    second.script.callback.stats[1] = 2
    assert (tmp_path / "losses").read_bytes()[:3] == b"\1\2\0"


STRUCTURES = {
    "has changed the model's hooks": lambda script: script.model.register_forward_hook(script.train),
    "has replaced an optimizer": lambda script: vars(script).update(optimizer=script.teacher_optimizer),
    "has added a group": lambda script: script.optimizer.add_param_group({"params": [script.temperature]}),
}


@pytest.mark.parametrize("change", STRUCTURES)
def test_a_change_that_no_checkpoint_has_rules_out_a_resume(monkeypatch, change):
    attempt = Attempt(monkeypatch)
    STRUCTURES[change](attempt.script)
    attempt.save()
    assert len(attempt.said) == 1 and change in attempt.said[0]


def test_another_runs_script_gives_only_its_callbacks_state(monkeypatch):
    first = Attempt(monkeypatch)
    first.script.rebind(3)
    first.script.measure(4)
    second = Attempt(monkeypatch, first.save())
    second.is_from_other_run = True
    second.variables.restore()
    assert (second.script.total, second.script.callback.meter.total) == (0, 4)


def test_what_loading_reads_is_restored_before_the_batches_are_taken_again(monkeypatch):
    first = Attempt(monkeypatch)
    first.script.rebind(3)
    first.script.change_in_place(4)
    second = Attempt(monkeypatch, first.save())
    second.data.append(second.script.change_in_place)
    second.variables.restore(only_loading=True)
    assert (second.script.options.weight, second.script.losses, second.script.total) == (0.9, [4 / 7], 0)


ITERATORS = {
    "loader": lambda: iter(torch.utils.data.DataLoader(range(9))),
    "cycle": lambda: itertools.cycle(torch.utils.data.DataLoader(range(9))),
    "generator": lambda: (each for each in range(9)),
    "zip": lambda: zip(torch.utils.data.DataLoader(range(9)), range(9), strict=True),
}


@pytest.mark.parametrize("make", ITERATORS.values(), ids=ITERATORS)
def test_an_iterator_that_cannot_be_saved_rules_out_a_resume_once_it_has_advanced(monkeypatch, make):
    attempt = Attempt(monkeypatch, set_up=lambda script: next(vars(script).setdefault("unlabelled", make())))
    attempt.save()
    assert attempt.said == []
    next(attempt.script.unlabelled)
    attempt.save()
    assert attempt.said == ["unlabelled is an iterator, whose place cannot be saved"]


def test_a_variable_that_is_too_large_rules_out_a_resume(monkeypatch):
    monkeypatch.setattr(following, "_MOST_BYTES", 2000)
    attempt = Attempt(monkeypatch)
    attempt.script.losses.append(bytes(3000))
    attempt.save()
    assert [each.partition(" has over ")[0] for each in attempt.said] == ["losses"]


def test_a_list_that_cannot_be_saved_is_named(monkeypatch):
    first = Attempt(monkeypatch)
    first.script.curves["locks"] = [threading.Lock()]
    first.script.callback.records.append((1, threading.Lock()))
    (second := Attempt(monkeypatch, first.save())).variables.restore()
    assert second.said == [
        "these could not be restored, and are as your set-up has made them: callback.records, curves"
    ]
