"""Experiments on several workers and devices, through the real launcher."""

from pathlib import Path

import pytest

import hostler
from experiment.remote import as_worker, assert_same, saved_steps
from hostler._core.errors import FatalRunError
from hostler._core.experiment.model_folder import ModelFolder

slow = pytest.mark.slow
SPANNING = [
    ("torch", "ddp"),
    pytest.param("jax", "jax", marks=slow),
    pytest.param("keras-tensorflow", "multi-worker", marks=slow),
    pytest.param("keras-jax", "jax", marks=slow),
    pytest.param("keras-torch", "ddp", marks=slow),
]


@pytest.fixture
def launch(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))

    def run(remote, action, folder, fields, settings, function=as_worker, target=None, **options):
        for name, value in remote.environment.items():
            monkeypatch.setenv(name, value)
        target = target or f"{remote.module}:Model"
        params = {"target": target, "action": action, "folder": str(folder), "fields": fields, "settings": settings}
        return hostler.run(function, params, root=tmp_path / "runs", seed=1, **options)

    return run


def train_each(target, folder, fields, settings, action):
    """Train several of a module's Experiments in one launch. Return each one's error, or None."""
    module, _, names = target.partition(":")
    errors = {}
    for name in names.split(","):
        try:
            as_worker(f"{module}:{name}", action, f"{folder}/{name}", fields, settings)
            errors[name] = None
        except FatalRunError as error:
            errors[name] = str(error)
    return errors


def with_processes_reversed(**params):
    """As on a TPU pod, JAX numbers the processes in another order than the ranks."""
    import jax

    from hostler._core.worker.api import current

    jax.distributed.initialize(process_id=1 - hostler.context().rank)
    current().strategy = jax.sharding.Mesh(jax.devices(), ("data",))
    as_worker(**params)
    return as_worker(**{**params, "action": "evaluate"})


def on_two_cpus(**params):
    import tensorflow as tf

    from hostler._core.worker.api import current

    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    current().strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    return as_worker(**params)


@pytest.mark.parametrize(
    ("name", "strategy"), [*SPANNING, pytest.param("keras-tensorflow", None, marks=[slow, pytest.mark.release])]
)
@pytest.mark.release_with("keras-jax", "keras-torch")
def test_two_devices_learn_and_measure_what_one_does(remotes, launch, tmp_path, name, strategy):
    # Batches of 18 leave 1 of the 37 evaluation examples, for two devices.
    remote, fields, settings = remotes(name), {"stochastic": False, "batch_size": 18}, {"max_steps": 12}
    alone = remote.do("train-and-evaluate", tmp_path / "alone", fields, **settings).result
    options = {"workers": 2, "strategy": strategy} if strategy else {"function": on_two_cpus}
    run = launch(remote, "train-and-evaluate", tmp_path / "shared", fields, settings, **options)
    assert run.results == [pytest.approx(alone, rel=1e-5)] * (2 if strategy else 1)
    assert_same(remote.weights(tmp_path / "alone"), remote.weights(tmp_path / "shared"), tolerance=1e-6)


@slow
def test_the_chief_is_rank_0_whatever_jax_calls_its_process(remotes, launch, tmp_path):
    jax, fields, settings = remotes("jax"), {"stochastic": False}, {"max_steps": 4}
    jax.do("train", tmp_path / "alone", fields, **settings)
    run = launch(jax, "train", tmp_path / "two", fields, settings, with_processes_reversed, workers=2, preload="jax")
    assert run.results == [pytest.approx(jax.do("evaluate", tmp_path / "alone", fields).result, rel=1e-5)] * 2


@slow
@pytest.mark.parametrize(("name", "strategy"), SPANNING[:3])
@pytest.mark.release_with("jax", "keras-tensorflow")
def test_two_workers_that_are_killed_restart_to_the_same_bits(remotes, launch, tmp_path, name, strategy):
    remote, settings = remotes(name), {"max_steps": 20, "save_checkpoints_steps": 4}
    for label, die_after in (("whole", -1), ("killed", 100)):
        fields = {"form": "examples", "die_after": die_after}
        run = launch(remote, "train", tmp_path / label, fields, settings, workers=2, strategy=strategy, restarts=1)
        assert run.restarts == (label == "killed")
        assert saved_steps(tmp_path / label) == [4, 8, 12, 16, 20]
    assert_same(remote.weights(tmp_path / "whole"), remote.weights(tmp_path / "killed"))


@slow
@pytest.mark.parametrize(
    ("name", "sound", "drifting"),
    [("torch", ["Gan", "Unfreezes", "CallsItsLayers"], ["Drifts"]), ("keras-torch", ["WithOwnTorchStep"], [])],
)
@pytest.mark.release_with("keras-torch")
def test_steps_that_bypass_ddp_learn_what_one_worker_does(remotes, launch, tmp_path, name, sound, drifting):
    remote, fields, settings = remotes(name), {"stochastic": False}, {"max_steps": 9}
    options = {"target": f"{remote.module}:{','.join(sound + drifting)}", "workers": 2, "strategy": "ddp"}
    errors = launch(remote, "train", tmp_path, fields, settings, train_each, **options).result
    for each in sound:
        assert errors[each] is None
        remote.do("train", tmp_path / f"{each}-alone", fields, target=f"{remote.module}:{each}", **settings)
        assert_same(remote.weights(tmp_path / f"{each}-alone"), remote.weights(tmp_path / each), tolerance=1e-6)
    for each in drifting:
        assert "differs between workers 0 and 1 at step 9; nothing was saved" in errors[each]
        assert saved_steps(tmp_path / each) == []


@slow
@pytest.mark.parametrize(
    ("name", "strategy", "option", "tolerance"),
    [
        ("torch", "ddp", {"accumulate_steps": 3}, 1e-6),
        ("jax", "jax", {"accumulate_steps": 3}, 1e-6),
        ("keras-tensorflow", "multi-worker", {"mixed_precision": "float16"}, 2e-5),
    ],
)
@pytest.mark.release_with("jax", "keras-tensorflow")
def test_two_workers_clip_as_one_does_through_a_resume(remotes, launch, tmp_path, name, strategy, option, tolerance):
    remote, fields, settings = remotes(name), {"stochastic": False}, {"clip_grad_norm": 0.1, **option}
    remote.do("train", tmp_path / "alone", fields, max_steps=9, **settings)
    with ModelFolder(tmp_path / "shared").locked(trains=True):
        launch(remote, "train", tmp_path / "shared", fields, {"max_steps": 5, **settings}, workers=2, strategy=strategy)
    remote.do("train", tmp_path / "shared", max_steps=9)
    assert_same(remote.weights(tmp_path / "alone"), remote.weights(tmp_path / "shared"), tolerance)
