"""Experiments, settings and actions as users declare them."""

import dataclasses
import subprocess
import sys

import numpy as np
import pytest

from experiment.remote import configure
from hostler._core.errors import UsageError
from hostler._core.experiment import registry
from hostler._core.experiment.batches import as_rows
from hostler._core.experiment.experiment import Experiment
from hostler._core.experiment.perform import perform
from hostler._core.experiment.registry import action, all_actions, find_action
from hostler._core.experiment.settings import ActionSettings
from hostler._core.options.fields import options_of, pick, read_flags


class Base(Experiment):
    lr: float = 0.1
    epochs: int = 3


@pytest.fixture
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_by_name", dict(registry._by_name))


def test_a_subclass_may_add_required_fields_and_change_defaults():
    class WorkerHandle(Base):
        lr = 0.5
        data: str

    assert dataclasses.asdict(WorkerHandle(data="x")) == {"batch_size": 32, "lr": 0.5, "epochs": 3, "data": "x"}
    assert Base().lr == 0.1


def test_a_needless_dataclass_decorator_does_no_harm():
    @dataclasses.dataclass
    class WorkerHandle(Base):
        sizes: list[int] = dataclasses.field(default_factory=list)

    assert WorkerHandle().sizes == []
    assert dataclasses.fields(WorkerHandle)[-1].default_factory is list


def test_what_the_command_line_needs_imports_nothing_heavy():
    ours = ", ".join(
        f"hostler._core.experiment.{name}" for name in ("registry", "settings", "experiment", "model_folder")
    )
    code = f"import sys, hostler.keras, hostler.torch, hostler.jax, {ours}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"numpy", "PIL", "rich", "torch", "jax", "keras"} & set(loaded.split())


def test_settings_take_text_for_durations_and_scopes():
    given, _ = read_flags(["--delay", "00:01:30", "--period=0", "--scope", "a,b"], options_of(ActionSettings), None)
    settings = pick(ActionSettings, given)
    assert (settings.delay, settings.period, tuple(settings.scope)) == (90, 0, ("a", "b"))


def test_actions_are_found_by_any_spelling():
    assert find_action("custom_train_and_eval").name == "custom-train-and-evaluate"
    with pytest.raises(UsageError, match="did you mean evaluate"):
        find_action("evalute")


def test_an_action_of_ones_own_gets_what_it_names(own_registry, folder):
    @action
    def show_limits(experiment, settings, model_dir):
        """Say how long it would train."""
        return experiment.batch_size, settings.epochs, settings.max_steps, model_dir

    assert (all_actions()[-1].name, all_actions()[-1].help) == ("show-limits", "Say how long it would train.")
    assert perform("show_limits", configure(Base), folder) == (32, 3, None, folder)
    assert perform("show-limits", configure(Base, batch_size=4, max_steps=9), folder) == (4, None, 9, folder)


def test_an_action_needs_a_free_name_and_known_parameters(own_registry):
    with pytest.raises(UsageError, match='"periodic-eval" is taken'):
        action("periodic_eval")(lambda: None)
    with pytest.raises(UsageError, match='asks for "modle"'):
        action("convert")(lambda modle: None)


def test_an_action_can_ask_for_the_trained_model(torch, folder):
    torch.do("train", folder, max_steps=2)
    np.testing.assert_equal(torch.do("read-state", folder).result, torch.weights(folder))


def test_an_experiment_without_a_framework_is_told_the_bases(folder):
    with pytest.raises(UsageError, match=r"derive it from hostler\.keras\.Experiment"):
        perform("train", configure(Base), folder)


@pytest.mark.parametrize(
    ("data", "message"), [(None, "returned NoneType"), ((np.zeros((3, 2)), np.zeros(4)), "one row for each")]
)
def test_data_of_no_known_form_is_refused(data, message):
    with pytest.raises(UsageError, match=message):
        as_rows(data, "load_data")


def test_rows_keep_their_nesting():
    rows = as_rows(({"text": ["a", "b", "c"], "ids": np.arange(3)}, [7, 8, 9]), "load_data")
    np.testing.assert_equal(rows.take(np.array([2, 0])), ({"text": ["c", "a"], "ids": [2, 0]}, [9, 7]))


@pytest.mark.parametrize("width", [1, 3000, 40_000])
def test_batches_are_the_same_however_many_are_gathered_at_once(width):
    inputs, labels = np.arange(30.0 * width).reshape(30, width), np.arange(30)
    order = np.random.default_rng(0).permutation(30).reshape(15, 2)
    batches = list(as_rows((inputs, labels), "load_data").take_each(order))
    np.testing.assert_equal(batches, [(inputs[rows], labels[rows]) for rows in order])


def test_a_users_own_step_is_never_hidden_in_silence():
    class Stepping:
        def step(self):
            return "own"

    class WithDefault(Base):
        step: float = 0.1

    class WithMethod(Stepping, Base):
        pass

    assert (Base().step, WithDefault(step=0.5).step, WithMethod().step()) == (0, 0.5, "own")
    for bases, namespace in [((Base,), {"__annotations__": {"step": float}}), ((Base, Stepping), {})]:
        with pytest.raises(UsageError, match="Own has a `step`"):
            type("Own", bases, namespace)
    with pytest.raises(UsageError, match="another name"):
        Base().step = 1
