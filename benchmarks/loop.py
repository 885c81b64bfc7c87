"""Time an Experiment's training against a hand-written loop over the same compiled step.

    python benchmarks/loop.py [--width 512 --batch-size 128] [--seconds 30] [FRAMEWORK...]

The model is that of the digits examples. Both loops shuffle the same arrays, and read and record the loss
every 100 steps: one in a file, and Hostler's through its launcher. Hostler's also checks it for NaN and polls
`should_stop`. Building, compiling and the last checkpoint are outside the timing. The loops take short turns
in one worker, so that both meet the same changes in the machine's speed.
"""

import argparse
import contextlib
import importlib
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np

from hostler._core.experiment import training
from hostler._core.experiment.action_context import ActionContext
from hostler._core.experiment.configuration import Configuration
from hostler._core.experiment.model_folder import ModelFolder
from hostler._core.experiment.settings import EffectiveSettings
from hostler._core.experiment.training import ProgressBar
from hostler._core.worker.arguments import bind_arguments
from hostler._core.worker.parameters import read_signature

FRAMEWORKS = ("torch", "jax", "keras-tensorflow", "keras-jax", "keras-torch")
EVERY, WARM_UP = 100, 300
TURN_SECONDS = 0.2


class TimeIsUp(Exception):
    pass


def shuffled_batches(experiment):
    inputs, targets = map(np.ascontiguousarray, experiment.load_data("train"))
    generator, size = np.random.default_rng(0), experiment.batch_size
    while True:
        order = generator.permutation(len(inputs))
        for start in range(0, len(order) - size + 1, size):
            rows = order[start : start + size]
            yield inputs.take(rows, 0), targets.take(rows, 0)


def by_hand_in_torch(experiment):
    import torch

    model = experiment.build_model()
    optimizer = experiment.build_optimizer(model)
    # Both loops train this very model: two differ by some percent, with their places in memory and their denormals.
    experiment.build_model, experiment.build_optimizer = lambda: model, lambda _: optimizer

    def train(batches):
        for inputs, targets in batches:
            batch = torch.from_numpy(inputs), torch.from_numpy(targets)
            metrics = experiment.train_step(model, optimizer, batch)
        return metrics["loss"].item()

    return train


def by_hand_in_jax(experiment):
    import jax

    optimizer, variables = experiment.build_optimizer(), experiment.build_model(jax.random.key(0))
    carried = variables, optimizer.init(variables["params"]), jax.numpy.uint32(0)

    def step(carried, batch):
        variables, state, count = carried
        key = jax.random.fold_in(jax.random.key(0), count)
        variables, state, metrics = experiment.train_step(variables, optimizer, state, batch, key)
        return (variables, state, count + 1), metrics

    compiled = jax.jit(step, donate_argnums=0)

    def train(batches):
        nonlocal carried
        for batch in batches:
            carried, metrics = compiled(carried, batch)
        return float(metrics["loss"])

    return train


def by_hand_in_keras(experiment):
    import keras

    model = experiment.build_model()
    model.train_on_batch(*next(shuffled_batches(experiment)))
    if keras.backend.backend() == "jax":
        return _keras_on_jax(model)
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        step = tf.function(model.train_step, jit_compile=model.jit_compile)
    else:
        import torch

        def step(batch):
            return model.train_step(tuple(map(torch.from_numpy, batch)))

    def train(batches):
        for batch in batches:
            logs = step(batch)
        return float(logs["loss"])

    return train


def _keras_on_jax(model):
    import jax

    groups = model.trainable_variables, model.non_trainable_variables, model.optimizer.variables
    state = tuple([variable.value for variable in group] for group in (*groups, model.metrics_variables))
    step = jax.jit(model.train_step, donate_argnums=0)

    def train(batches):
        nonlocal state
        for batch in batches:
            logs, state = step(state, batch)
        return float(logs["loss"])

    return train


def compare(name: str, width: int, batch_size: int, seconds: float):
    framework = name.partition("-")[0]
    sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
    experiment = importlib.import_module(f"experiment_{framework}").Digits(width=width, batch_size=batch_size)
    by_hand = {"torch": by_hand_in_torch, "jax": by_hand_in_jax, "keras": by_hand_in_keras}[framework]
    train, batches = by_hand(experiment), shuffled_batches(experiment)
    turns = []  # Seconds of Hostler's loop, then of the hand-written one.
    resumed, deadline, matched = 0.0, math.inf, 0

    def take_turn(_bar, step):
        nonlocal resumed, deadline, matched
        paused = time.perf_counter()
        if step % EVERY or paused - resumed < TURN_SECONDS:
            return
        for _ in range(matched, step, EVERY):
            print(json.dumps({"loss": train(islice(batches, EVERY))}), file=record, flush=True)
        now = time.perf_counter()
        if matched >= WARM_UP:
            turns.append((paused - resumed, now - paused, step - matched))
            deadline = min(deadline, now + seconds)
        if now > deadline:
            raise TimeIsUp
        matched, resumed = step, time.perf_counter()

    arguments = bind_arguments(read_signature(type(experiment)), (), {})
    settings = EffectiveSettings(max_steps=10**9)  # It overrules the example's epochs, so only the time ends the run.
    configuration = Configuration(lambda: experiment, arguments, settings)
    ProgressBar.advance = take_turn  # The loop calls it once between chunks.
    with open("by-hand.jsonl", "w") as record, contextlib.suppress(TimeIsUp):
        training.train(ActionContext(configuration, ModelFolder(Path("model"))))
        sys.exit("the training ended before the time was up")

    ours, theirs, steps = np.array(turns).T
    picks = np.random.default_rng(0).integers(len(turns), size=(1000, len(turns)))
    low, high = np.quantile(ours[picks].sum(1) / theirs[picks].sum(1), [0.025, 0.975])
    print(
        f"{name:17} by hand {1e6 * theirs.sum() / steps.sum():6.0f} us a step; "
        f"Hostler {ours.sum() / theirs.sum():.3f}x (95% in {low:.3f} to {high:.3f}; "
        f"median {np.median(ours / theirs):.3f}x of {len(turns)} turns)"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("frameworks", nargs="*", help=f"of {', '.join(FRAMEWORKS)}; all by default")
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=30, help="for each framework")
    options = parser.parse_args()
    if unknown := set(options.frameworks) - set(FRAMEWORKS):
        parser.error(f"{min(unknown)} is none of {', '.join(FRAMEWORKS)}")
    for name in options.frameworks or FRAMEWORKS:
        words = [f"--{key}={getattr(options, key)}" for key in ("width", "batch_size", "seconds")]
        command = [sys.executable, "-m", "hostler", "run", "--cold", f"{Path(__file__).resolve()}:compare", *words]
        variables = os.environ | {"KERAS_BACKEND": name.partition("-")[2] or "jax"}
        with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as progress:
            if subprocess.run([*command, f"--name={name}"], cwd=scratch, env=variables, stderr=progress).returncode:
                progress.seek(0)
                sys.exit(progress.read()[-2000:])


if __name__ == "__main__":
    main()
