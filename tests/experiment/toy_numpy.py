"""An Experiment on NumPy alone, which starts in a moment: for tests of commands. They copy this file."""

import json
import os
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import hostler
from hostler._core.experiment.engine import EXAMPLES, Engine, MetricSums, Variable


class Line(hostler.Experiment):
    """Fit a plane, by gradient descent with noise."""

    batch_size: int = 10
    lr: float = 0.1
    pause: float = 0.0
    die_at: int = -1
    fail_at: int = -1
    shaken: bool = False
    scale: float = 1.0

    def load_data(self, mode):
        count = {"train": 40, "eval": 13, "infer": 3}[mode]
        inputs = np.random.default_rng(count).normal(size=(count, 3))
        return self.scale * inputs, inputs @ [1.0, 2.0, 3.0]

    def _create_engine(self):
        return Descent(self)


class Descent(Engine):
    replicas = 1

    def __init__(self, line):
        self.line, self.steps = line, 0

    def build(self, seed, sample, *, training):
        self.model = np.random.normal(size=3)

    def convert_batch(self, batch):
        return batch

    def train(self, batches):
        metric_sums = MetricSums()
        for inputs, targets in batches:
            metric_sums += self.evaluate([(inputs, targets)])
            self.steps += 1
            if self.steps == self.line.die_at and not hostler.context().restarts:
                os.kill(os.getpid(), signal.SIGKILL)
            if self.steps == self.line.fail_at:
                raise ValueError("a bad batch")
            time.sleep(self.line.pause)
            gradient = (inputs @ self.model - targets) @ inputs / len(inputs)
            self.model = self.model - self.line.lr * (gradient + self.line.shaken * np.random.normal(size=3))
        return metric_sums

    def evaluate(self, batches):
        metric_sums = MetricSums()
        for inputs, targets in batches:
            errors = (inputs @ self.model - targets) ** 2
            metric_sums += MetricSums(
                1, {"loss": errors.sum(), "closeness": (1 / (1 + errors)).sum(), EXAMPLES: len(errors)}
            )
        return metric_sums

    def predict(self, batch):
        return batch[0] @ self.model

    def variables(self):
        return [Variable("plane/slopes", (3,), "float64", "trainable", self.model.copy)]

    def save(self, folder):
        np.save(folder / "slopes.npy", self.model)

    def load(self, folder, *, resume):
        self.model = np.load(folder / "slopes.npy")

    def gather(self, value):
        return [value]

    @contextmanager
    def tracing(self, path):
        yield
        Path(path).write_text(json.dumps({"traceEvents": []}))

    def operation(self, event):
        return None


@hostler.action
def show_slopes(model):
    """Return the trained slopes."""
    return model.tolist()


@hostler.action("variables")
def read_variables():
    return {name: value for name, value in os.environ.items() if name.startswith(("TF_", "XLA_"))}


@hostler.action(trains=True)
def tune():
    print("tuning", flush=True)
    while not hostler.should_stop():
        time.sleep(0.01)


if __name__ == "__main__":
    hostler.main(Line)
