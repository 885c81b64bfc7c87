"""The `predict` and `export` actions, which write a trained model's outputs, or the model, for use without Hostler.

With several workers, all do the same work and the chief keeps its files: under TensorFlow's strategies, reading some
variables takes all workers.
"""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hostler._core.errors import FatalRunError, UsageError
from hostler._core.experiment.action_context import ActionContext
from hostler._core.experiment.nests import count_rows, map_leaves, to_numpy
from hostler._core.store.files import replacing


def predict(ctx: ActionContext) -> dict[str, Any]:
    mode = ctx.settings.mode or "infer"
    step = ctx.load_trained(mode)
    by_name: dict[str, list[NDArray[Any]]] = {}
    examples = 0
    for batch in ctx.batches(mode).full_batches():
        examples += count_rows(batch)
        for name, array in _named(ctx.engine.predict(map_leaves(to_numpy, batch)), "outputs"):
            by_name.setdefault(name, []).append(array)
    arrays: dict[str, Any] = dict(_joined(by_name))
    path = ctx.folder.predictions / f"{mode}-step{step}.npz"
    if ctx.is_chief:
        with replacing(path) as draft, draft.open("wb") as file:
            np.savez(file, **arrays)
    ctx.print_result(f"the outputs for {examples} examples are in {path}")
    return {"step": step, "examples": examples, "path": ctx.broadcast(str(path))}


def _named(outputs: Any, name: str) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yield each output by its path. One without rows, such as an auxiliary loss, belongs to no example."""
    if isinstance(outputs, Mapping | tuple | list):
        for key, part in outputs.items() if isinstance(outputs, Mapping) else enumerate(outputs):
            yield from _named(part, f"{name}/{key}")
    elif (array := np.asarray(outputs)).ndim:
        yield name, array.astype(np.float32) if array.dtype.kind == "V" else array  # NumPy's files lack bfloat16.


def _joined(by_name: Mapping[str, list[NDArray[Any]]]) -> Iterator[tuple[str, NDArray[Any]]]:
    """Join each output's batches. Those that were padded to different lengths stay apart."""
    for name, batches in by_name.items():
        if len({batch.shape[1:] for batch in batches}) == 1:
            yield name, np.concatenate(batches)
        else:
            yield from ((f"{name}/batch{number:06}", batch) for number, batch in enumerate(batches))


def export(ctx: ActionContext) -> dict[str, Any]:
    mode = ctx.settings.mode or "infer"
    step = ctx.load_trained(mode)
    # A framework takes a size of 1 for a constant, and the exported model must accept any number of examples.
    batch = map_leaves(lambda leaf: leaf[[0, -1]] if leaf.ndim else leaf, ctx.batches(mode).sample())
    folder = ctx.folder.exports / f"step{step}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=folder.parent) as scratch:
        (draft := Path(scratch, folder.name)).mkdir()
        try:
            name = ctx.engine.export(batch, draft).name
        except UsageError:
            raise
        except Exception as error:
            reason = " ".join(f"{type(error).__name__}: {error}".split())[:600]
            raise FatalRunError(
                f"the framework cannot export this model ({reason}): write an action of your own"
            ) from error
        if ctx.is_chief:
            shutil.rmtree(folder, ignore_errors=True)
            draft.rename(folder)
    ctx.print_result(f"the model of step {step} is in {folder / name}")
    return {"step": step, "path": ctx.broadcast(str(folder / name))}
