"""Saving and loading a Keras model, for the engine and the callback: Keras's own file, and the seeds that it omits."""

from __future__ import annotations

import json
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import keras

from hostler._core.experiment.engine import checkpoint_mismatch
from hostler._core.frameworks.patches import keras as patches

_FULL_MODEL, _WEIGHTS, _SEEDS, _BUILD = "model.keras", "model.weights.h5", "seeds.json", "build.json"
_OPTIMIZERS = "optimizers.json"  # For each, the numbers of the weights that it trains.


def save_model(model: keras.Model, folder: Path | None) -> None:
    """Save the model. Every worker must call this, and only the chief passes a folder."""
    if folder is None:
        if keras.backend.backend() == "tensorflow":  # There, reading some variables takes all workers.
            with tempfile.TemporaryDirectory() as scratch:
                save_model(model, Path(scratch))
        return
    try:
        model.save(folder / _FULL_MODEL)
    except (NotImplementedError, TypeError):  # It has a part without `get_config`.
        (folder / _FULL_MODEL).unlink(missing_ok=True)
        model.save_weights(folder / _WEIGHTS)
    _save_seeds(model, folder)


def save_weights(model: keras.Model, folder: Path | None) -> None:
    """Save what `resume_from_weights` needs. Every worker must call this, and only the chief passes a folder."""
    if folder is None:
        with tempfile.TemporaryDirectory() as scratch:  # Reading some variables takes all workers.
            save_weights(model, Path(scratch))
        return
    with _as_built(model):
        model.save_weights(folder / _WEIGHTS)
    _save_seeds(model, folder)
    numbers = {id(each): number for number, each in enumerate(model.weights)}
    trained = {
        name: [numbers.get(id(each)) for each in patches.trained_by(one)] for name, one in optimizers_of(model).items()
    }
    (folder / _OPTIMIZERS).write_text(json.dumps(trained))
    (folder / _BUILD).write_text(json.dumps(keras.saving.serialize_keras_object(model.get_build_config())))


def resume_from_weights(model: keras.Model, folder: Path) -> None:
    """Load the weights, the optimizer and the seeds as `fit` begins, when the variables may not exist yet."""
    with model.distribute_strategy.scope() if hasattr(model, "distribute_strategy") else nullcontext():
        if not model.built and (config := json.loads((folder / _BUILD).read_text())):
            model.build_from_config(keras.saving.deserialize_keras_object(config))
        file, weights = folder / _OPTIMIZERS, model.weights
        trained = json.loads(file.read_text()) if file.exists() else {"optimizer": [None]}
        for name, optimizer in optimizers_of(model).items():
            if (numbers := trained.get(name)) and not optimizer.built:
                optimizer.build(model.trainable_variables if None in numbers else [weights[each] for each in numbers])
    with _as_built(model):
        load_model(model, folder, resume=True)


def optimizers_of(model: keras.Model) -> dict[str, Any]:
    """Return the optimizers that Keras saves with it, by their places: attributes of its layers, also in a list."""
    found: dict[int, tuple[str, Any]] = {}
    for number, layer in enumerate(patches.layers_of(model)):
        for name, value in vars(layer).items():
            items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
            for index, each in enumerate(items):
                if isinstance(each, keras.optimizers.Optimizer):
                    found.setdefault(id(each), (f"{number}.{name}.{index}" if number or index else name, each))
    return dict(found.values())


@contextmanager
def _as_built(model: keras.Model) -> Iterator[None]:
    """Let Keras save or load a model that trains without ever being called, as a GAN does."""
    was_built, model.built = model.built, True
    try:
        yield
    finally:
        model.built = was_built


def _save_seeds(model: keras.Model, folder: Path) -> None:
    (folder / _SEEDS).write_text(json.dumps([keras.ops.convert_to_numpy(seed).tolist() for seed in _seeds(model)]))


def load_model(model: keras.Model, folder: Path, *, resume: bool) -> None:
    """Load the weights. With `resume`, also load the seeds, and the optimizer's state if the optimizer is built."""
    file = folder / _FULL_MODEL if (folder / _FULL_MODEL).exists() else folder / _WEIGHTS
    try:
        with nullcontext() if resume else patches.optimizer_hidden(model), warnings.catch_warnings():
            warnings.filterwarnings("error" if resume else "ignore", "Skipping variable loading for optimizer")
            model.load_weights(file)
        if resume:
            for seed, value in zip(_seeds(model), json.loads((folder / _SEEDS).read_text()), strict=True):
                seed.assign(keras.ops.convert_to_tensor(value, seed.dtype))
    except (ValueError, OSError, UserWarning) as error:
        raise checkpoint_mismatch(folder, error) from None


def _seeds(model: keras.Model) -> list[Any]:
    weights = set(map(id, model.weights))
    return [variable for variable in model.variables if id(variable) not in weights]
