"""`hostler.keras.Experiment`: the base class for Keras 3. It chooses the engine for Keras's back end."""

from __future__ import annotations

from importlib import import_module

import keras

from hostler._core.errors import UsageError
from hostler._core.experiment import experiment
from hostler._core.experiment.engine import Engine

_ENGINES = {"tensorflow": "KerasOnTensorFlow", "torch": "KerasOnTorch", "jax": "KerasOnJax"}


class Experiment(experiment.Experiment):
    """An Experiment for Keras 3, on any of its back ends. Define `load_data` and `build_model`.

    Its fields are its command-line arguments. Batches are as for `fit`: `(x, y)` or `(x, y, weights)`.

    Args:
        batch_size: Examples in one step, over all workers together.

    Example:
        >>> class Line(hostler.keras.Experiment):
        ...     def load_data(self, mode):
        ...         x = np.linspace(-1, 1, 64)[:, None]
        ...         return x, 3 * x
        ...     def build_model(self):
        ...         model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        ...         model.compile("sgd", "mse")
        ...         return model
        >>> hostler.run(Line, action="train", max_steps=5).result["step"]
        5
    """

    def build_model(self) -> keras.Model:
        """Return the model, compiled with its optimizer, loss and metrics.

        For a training step of your own, override the model's `train_step`, as you would for `fit`.
        """
        raise experiment.missing_method(self, "build_model(self)")

    def _create_engine(self) -> Engine:
        backend = keras.backend.backend()
        if backend not in _ENGINES:
            raise UsageError(f"Keras cannot train on {backend}: set KERAS_BACKEND to {', '.join(_ENGINES)}")
        module = import_module(f"hostler._core.frameworks.experiments.keras_on_{backend}")
        engine: Engine = getattr(module, _ENGINES[backend])(self)
        return engine
