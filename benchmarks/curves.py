"""Tasks for `pruning.py`. Each gives the learning curve of any point quickly, so that many searches can be run."""

import math
import re
import statistics
from functools import cached_property

import numpy as np

EPOCHS = 52
TUNING_TASKS = (1, 3, *range(6, 35, 2))
OTHER_TASKS = tuple(code for code in range(1, 36) if code not in (*TUNING_TASKS, 5))  # YAHPO Gym leaves out task 5.


class Task:
    """`ranges` has each parameter's bounds, and whether its scale is logarithmic. Higher values are better."""

    ranges: dict[str, tuple[float, float, bool]]
    reference_points = 4000

    def curve(self, params):
        raise NotImplementedError

    def finals(self, points):
        return [list(self.curve(point))[-1] for point in points]

    @property
    def spaces(self):
        return {name: f"{low!r}..{high!r}{':log' * log}" for name, (low, high, log) in self.ranges.items()}

    def regret(self, found):
        """Return 0 for the best of many random points, and 1 for their median."""
        best, median = self._best_and_median
        return (best - found) / (best - median)

    @cached_property
    def _best_and_median(self):
        random = np.random.default_rng(0)

        def draw(low, high, log):
            value = math.exp(random.uniform(math.log(low), math.log(high))) if log else random.uniform(low, high)
            if isinstance(low, int):
                return round(value) if log else int(random.integers(low, high + 1))
            return value

        points = [{name: draw(*each) for name, each in self.ranges.items()} for _ in range(self.reference_points)]
        finals = self.finals(points)
        return max(finals), statistics.median(finals)


class LCBench(Task):
    """One data set of YAHPO Gym's surrogate of LCBench."""

    def __init__(self, folder, code):
        import onnxruntime

        self.ranges = {
            "batch_size": (16, 512, True),
            "learning_rate": (1e-4, 0.1, True),
            "momentum": (0.1, 0.99, False),
            "weight_decay": (1e-5, 0.1, False),
            "num_layers": (1, 5, False),
            "max_units": (64, 1024, True),
            "max_dropout": (0.0, 1.0, False),
        }
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._model, self._code = onnxruntime.InferenceSession(f"{folder}/model.onnx", options), code

    def curve(self, params):
        return self._accuracies([(epoch, params) for epoch in range(1, EPOCHS + 1)])

    def finals(self, points):
        return self._accuracies([(EPOCHS, point) for point in points])

    def _accuracies(self, rows):
        numbers = np.array([[epoch, *(params[name] for name in self.ranges)] for epoch, params in rows], np.float32)
        inputs = {"x_cont": numbers, "x_cat": np.full((len(rows), 1), self._code, np.int32)}
        return self._model.run(None, inputs)[0][:, 1].tolist()


class Digits(Task):
    """Real training of a small network on scikit-learn's digits. Its curve is minus the validation loss."""

    reference_points = 300

    def __init__(self):
        from sklearn.datasets import load_digits

        self.ranges = {
            "learning_rate": (1e-3, 3.0, True),
            "momentum": (0.0, 0.99, False),
            "weight_decay": (1e-6, 1e-2, True),
            "width": (8, 128, True),
            "batch_size": (64, 512, True),
        }
        images, labels = load_digits(return_X_y=True)
        order = np.random.default_rng(0).permutation(len(labels))
        self._images, self._labels = (images[order] / 16).astype(np.float32), labels[order]

    def curve(self, params):
        random, width, size = np.random.default_rng(0), params["width"], params["batch_size"]
        shapes = [((64, width), 64**-0.5), (width, 0), ((width, 10), width**-0.5), (10, 0)]
        weights = [(scale * random.standard_normal(shape)).astype(np.float32) for shape, scale in shapes]
        speeds = [np.zeros_like(each) for each in weights]

        def forward(images):
            hidden = np.maximum(images @ weights[0] + weights[1], 0)
            logits = hidden @ weights[2] + weights[3]
            odds = np.exp(logits - logits.max(1, keepdims=True))
            return hidden, odds / odds.sum(1, keepdims=True)

        for _ in range(EPOCHS):
            with np.errstate(all="ignore"):  # High learning rates diverge.
                for batch in np.array_split(random.permutation(1024), 1024 // size):
                    hidden, error = forward(self._images[batch])
                    error[np.arange(len(batch)), self._labels[batch]] -= 1
                    error /= len(batch)
                    back = (error @ weights[2].T) * (hidden > 0)
                    gradients = self._images[batch].T @ back, back.sum(0), hidden.T @ error, error.sum(0)
                    for weight, speed, gradient in zip(weights, speeds, gradients, strict=True):
                        speed[...] = params["momentum"] * speed + gradient + params["weight_decay"] * weight
                        weight -= params["learning_rate"] * speed
                chances = forward(self._images[1024:])[1][np.arange(len(self._labels) - 1024), self._labels[1024:]]
            yield float(np.log(np.nan_to_num(chances) + 1e-7).mean())


class Text(Task):
    """Real training of a small language model on Python's reference manual, by Adam with a decaying rate.

    It predicts a letter from the three before it. Its curve is minus the validation loss.
    """

    reference_points = 200

    def __init__(self):
        from pydoc_data.topics import topics

        self.ranges = {
            "learning_rate": (1e-4, 0.3, True),
            "beta": (0.0, 0.99, False),
            "weight_decay": (1e-4, 1.0, True),
            "dropout": (0.0, 0.6, False),
            "width": (8, 96, True),
        }
        letters = np.array([max(ord(each) - 96, 0) for each in re.sub("[^a-z]+", " ", topics["specialnames"].lower())])
        windows = np.random.default_rng(0).permutation(np.lib.stride_tricks.sliding_window_view(letters, 4))[:5000]
        self._contexts = np.eye(27, dtype=np.float32)[windows[:, :3]].reshape(-1, 81)
        self._labels = windows[:, 3]

    def curve(self, params):
        random, width, beta, kept = np.random.default_rng(0), params["width"], params["beta"], 1 - params["dropout"]
        shapes = [((81, width), 0.5), ((width, 27), width**-0.5)]
        weights = [(scale * random.standard_normal(shape)).astype(np.float32) for shape, scale in shapes]
        means, squares = ([np.zeros_like(each) for each in weights] for _ in range(2))

        def chances(hidden):
            logits = hidden @ weights[1]
            odds = np.exp(logits - logits.max(1, keepdims=True))
            return odds / odds.sum(1, keepdims=True)

        for step in range(1, 8 * EPOCHS + 1):
            batch = random.integers(4000, size=96)
            mask = (random.random((96, width), np.float32) < kept) / np.float32(kept)
            hidden = np.maximum(self._contexts[batch] @ weights[0], 0) * mask
            error = chances(hidden)
            error[np.arange(96), self._labels[batch]] -= 1
            gradients = self._contexts[batch].T @ ((error @ weights[1].T) * (hidden > 0) * mask), hidden.T @ error
            rate = params["learning_rate"] * (1 + math.cos(math.pi * step / (8 * EPOCHS))) / 2
            for weight, mean, square, gradient in zip(weights, means, squares, gradients, strict=True):
                mean += (1 - beta) * (gradient - mean)
                square += 0.01 * (gradient**2 - square)
                change = mean / (1 - beta**step) / (np.sqrt(square / (1 - 0.99**step)) + 1e-8)
                weight -= rate * (change + params["weight_decay"] * weight)
            if step % 8 == 0:
                held_out = chances(np.maximum(self._contexts[4000:] @ weights[0], 0))
                yield float(np.log(held_out[np.arange(1000), self._labels[4000:]] + 1e-7).mean())


class SlowStarters(Task):
    """Made up, so that the best settings learn slowest: with a lower `rate` a curve rises later, and higher."""

    def __init__(self):
        self.ranges = {"rate": (0.02, 2.0, True), "a": (0.0, 1.0, False), "b": (0.0, 1.0, False)}

    def curve(self, params):
        rate = params["rate"]
        top = 0.9 - 0.08 * math.log(rate / 0.02) - 0.2 * (params["a"] - 0.3) ** 2 - 0.2 * (params["b"] - 0.6) ** 2
        return [top * (1 - math.exp(-rate * epoch)) for epoch in range(1, EPOCHS + 1)]
