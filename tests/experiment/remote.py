"""Runs actions in a process of their own, since pytest's must not import a framework."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from hostler._core.experiment.checkpoints import CheckpointIndex
from hostler._core.experiment.configuration import Configuration
from hostler._core.experiment.model_folder import ModelFolder
from hostler._core.experiment.perform import perform
from hostler._core.experiment.registry import find_action
from hostler._core.experiment.settings import EffectiveSettings
from hostler._core.worker import api
from hostler._core.worker.arguments import bind_arguments
from hostler._core.worker.parameters import read_signature
from hostler._core.worker.runtime import RankInfo
from hostler._core.worker.standalone import StandaloneRuntime


class Remote:
    """One process for a framework: `torch`, `jax`, or `keras-BACKEND`."""

    def __init__(self, name):
        self.name = name
        framework, _, backend = name.partition("-")
        self.module = f"experiment.toy_{framework}"
        self.environment = {"KERAS_BACKEND": backend or "jax", "OMP_NUM_THREADS": "1", "NO_GCE_CHECK": "true"}
        spawn = multiprocessing.get_context("spawn")
        self.pool = ProcessPoolExecutor(1, spawn, _prepare, (self.environment,))

    def call(self, function, *args, **kwargs):
        return self.pool.submit(function, *args, **kwargs).result()

    def start(self, action, folder, fields=None, *, target=None, seed=1, stop_after=None, **settings):
        target = target or f"{self.module}:Model"
        return self.pool.submit(_do, target, action, folder, fields or {}, seed, stop_after, settings)

    def do(self, *args, **kwargs):
        """Return the action's `result`, and the metrics that it `logged`, as pairs of a step and values."""
        return self.start(*args, **kwargs).result()

    def weights(self, folder, which=None):
        return self.call(_read_weights, self.module, CheckpointIndex(ModelFolder(folder)).find(which))


def saved_steps(folder):
    return [checkpoint.step for checkpoint in CheckpointIndex(ModelFolder(folder)).recent.committed()]


def run_exported(path, inputs):
    if path.endswith(".pt2"):
        import torch

        return torch.export.load(path).module()(torch.from_numpy(inputs)).detach().numpy()
    if path.endswith(".jax"):
        from jax import export

        with open(path, "rb") as file:
            return np.asarray(export.deserialize(bytearray(file.read())).call(inputs))
    import tensorflow as tf

    model = tf.saved_model.load(path)
    return model.serve(inputs).numpy()


def assert_same(weights, others, tolerance=0):
    assert weights and weights.keys() == others.keys()
    for name in weights:
        np.testing.assert_allclose(weights[name], others[name], rtol=0, atol=tolerance, err_msg=str(name))


def configure(cls, fields=(), **settings):
    return Configuration(cls, bind_arguments(read_signature(cls), (), dict(fields)), EffectiveSettings(**settings))


def as_worker(target: str, action: str, folder: str, fields: dict, settings: dict):
    module, _, name = target.partition(":")
    return perform(action, configure(getattr(import_module(module), name), fields, **settings), Path(folder))


class Recording(StandaloneRuntime):
    """Keeps what is logged, and asks to stop once a given step has been."""

    def __init__(self, root, seed=None, stop_after=None):
        super().__init__(RankInfo(seed=seed), str(root), "recorded")
        self.logged, self.stop_after = [], stop_after

    def log(self, step, values):
        self.logged.append((step, values))

    def report_checkpoint(self, step):
        """It has no run folder."""

    def should_stop(self):
        return self.stop_after is not None and any(step >= self.stop_after for step, _ in self.logged)


def _do(target, action, folder, fields, seed, stop_after, settings):
    api.install(runtime := Recording(folder.parent, seed, stop_after))
    import_module(target.partition(":")[0])  # It may add actions.
    with ModelFolder(folder).locked(trains=find_action(action).trains):
        return SimpleNamespace(result=as_worker(target, action, folder, fields, settings), logged=runtime.logged)


def read_plateau(checkpoint):
    import torch

    optimizer, plateau = torch.load(checkpoint / "optimizer.pt", weights_only=False)
    return optimizer["param_groups"][0]["lr"], plateau["last_epoch"], plateau["best"]


def _read_weights(module, checkpoint):
    return import_module(module).read_weights(checkpoint)


def _prepare(environment):
    sys.path.append(str(Path(__file__).parents[2] / "examples"))
    os.environ.update(environment)
    os.environ.pop("DISPLAY", None)
