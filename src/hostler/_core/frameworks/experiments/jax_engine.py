"""The engine of `hostler.jax.Experiment`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import export

from hostler._core.errors import UsageError
from hostler._core.experiment.engine import (
    EXAMPLES,
    MetricSums,
    StepOptions,
    Variable,
    checked_metrics,
    checkpoint_mismatch,
)
from hostler._core.experiment.nests import count_rows
from hostler._core.frameworks.experiments.jax_runtime import OnJax

_VARIABLES, _OPTIMIZER = "variables.npz", "optimizer.npz"
_ACCUMULATED, _EXPORTED = "accumulated.npz", "model.jax"
_KINDS: dict[str, Literal["trainable", "statistic", "constant"]] = {"params": "trainable", "constants": "constant"}


class JaxEngine(OnJax):
    """Runs a JAX Experiment for the actions, on a worker's main thread.

    The compiled step also derives its random key and sums its metrics, so the loop makes one call for each step and
    never waits for the device.
    """

    def __init__(self, experiment: Any) -> None:
        super().__init__()
        self._experiment = experiment
        self._names: dict[str, list[str]] = {}  # Of the sums, by step; known once that has been traced.
        self._train, self._evaluate = self.compile(self._flat_train_step), self.compile(self._eval_step)

    @property
    def model(self) -> Any:
        return self.local(self._variables)

    def build(self, seed: int, sample: Callable[[], Any], *, training: bool) -> None:
        self._seed = seed
        if self.options.mixed_precision == "float16":
            raise UsageError(
                "a JAX Experiment has no loss scaling, which float16 needs: use --mixed-precision bfloat16"
            )
        if self.options.mixed_precision:
            self._experiment.forward = InBfloat16(self._experiment.forward)
        variables = self._experiment.build_model(jax.random.key(seed))
        if not isinstance(variables, Mapping) or "params" not in variables:
            raise UsageError('build_model must return the variables in a dict, as {"params": ...}')
        self._variables = self.replicate(dict(variables))
        if training:
            self._optimizer = self._experiment.build_optimizer()
            if not hasattr(self._optimizer, "init"):
                raise UsageError("build_optimizer must return an Optax optimizer, such as optax.adam(1e-3)")
            self._optimizer = with_options(self._optimizer, self.options)
            state = jax.jit(self._optimizer.init)(variables["params"])
            self._training_state = self.replicate({"state": state, "step": np.uint32(0)})
            self._first_hyperparameters = self.hyperparameters()

    def _key(self, step: Any) -> jax.Array:
        return jax.random.fold_in(jax.random.key(self._seed + 1), step)

    @contextmanager
    def _traced_step(self, step: Any) -> Iterator[None]:
        """Let `Experiment.step` be an argument of the step that is being compiled, and not a constant in it."""
        counted, self.step = self.step, step.astype(np.int32)
        try:
            yield
        finally:
            self.step = counted

    def _train_step(self, carried: Any, batch: Any) -> Any:
        variables, learning, sums = carried
        step = learning["step"]
        with self._traced_step(step):
            variables, state, metrics = self._experiment.train_step(
                variables, self._optimizer, learning["state"], batch, self._key(step)
            )
        if self.options.mixed_precision and not self._experiment.forward.was_called:
            raise UsageError("--mixed-precision applies to self.forward, which train_step never calls: leave it out")
        sums = sums + self._weighted_metrics(metrics, batch, "train_step")
        return variables, {"state": state, "step": step + 1}, sums

    def _flat_train_step(self, leaves: list[Any], batch: Any) -> list[Any]:
        """Run `_train_step` on a flat list of arrays.

        Flattening and rebuilding the dicts and Optax's states on every call would be a tenth of a tiny model's step.
        """
        before = self._structure.unflatten(leaves)
        after = self._train_step(before, batch)
        for given, returned in zip_longest(_by_path(before), _by_path(after)):
            if given != returned:
                name = (returned or given).partition("/")[2]
                raise UsageError(f"train_step must return the same variables and state that it gets: {name} differs")
        return list(jax.tree.leaves(after))

    def _eval_step(self, sums: Any, variables: Any, batch: Any, step: Any) -> Any:
        with self._traced_step(step):
            metrics = self._experiment.eval_step(variables, batch, self._key(0))
        return sums + self._weighted_metrics(metrics, batch, "eval_step")

    def _weighted_metrics(self, metrics: Any, batch: Any, method: str) -> jax.Array:
        # Passing through `jax.grad` sorts a dict, and the loss should be shown first.
        named = {"loss": 0, **checked_metrics(metrics, method), EXAMPLES: 1}
        self._names[method] = list(named)
        return count_rows(batch) * jnp.array(list(named.values()), "float32")

    def train(self, batches: Iterable[Any]) -> MetricSums:
        batches = iter(self.placed(batches))
        if not (first := list(islice(batches, 1))):
            return MetricSums()
        if "train_step" not in self._names:
            jax.eval_shape(self._train_step, (self._variables, self._training_state, 0.0), first[0])
        leaves, self._structure = jax.tree.flatten((self._variables, self._training_state, self._zeros("train_step")))
        step, before = self._train, self.step
        for batch in chain(first, batches):
            leaves = step(leaves, batch)
            self.step += 1
        self._variables, self._training_state, sums = self._structure.unflatten(leaves)
        return self._metric_sums(self.step - before, sums, "train_step")

    def evaluate(self, batches: Iterable[Any]) -> MetricSums:
        sums, steps, step = None, 0, self.as_argument(np.uint32(self.step))
        for batch in self.placed(batches):
            if "eval_step" not in self._names:
                jax.eval_shape(self._eval_step, 0.0, self._variables, batch, step)
            sums = self._evaluate(sums if steps else self._zeros("eval_step"), self._variables, batch, step)
            steps += 1
        return self._metric_sums(steps, sums, "eval_step") if steps else MetricSums()

    def _zeros(self, method: str) -> Any:
        return self.as_argument(np.zeros(len(self._names[method]), np.float32))

    def _metric_sums(self, steps: int, sums: Any, method: str) -> MetricSums:
        return MetricSums(steps, dict(zip(self._names[method], np.asarray(self.local(sums)).tolist(), strict=True)))

    def predict(self, batch: Any) -> Any:
        inputs, _ = self._experiment.split_batch(jax.device_put(batch))
        return jax.device_get(self._experiment.forward(self.model, inputs, False, self._key(0)))

    def export(self, batch: Any, folder: Path) -> Path:
        variables, (rows,) = jax.device_get(self.model), export.symbolic_shape("examples")

        def forward(inputs: Any) -> Any:
            return self._experiment.forward(jax.tree.map(jnp.asarray, variables), inputs, False, self._key(0))

        def of_any_number(leaf: jax.Array) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((rows, *leaf.shape[1:]) if leaf.ndim else (), leaf.dtype)

        inputs, _ = self._experiment.split_batch(jax.device_put(batch))
        exported = export.export(jax.jit(forward))(jax.tree.map(of_any_number, inputs))
        (folder / _EXPORTED).write_bytes(exported.serialize())
        return folder / _EXPORTED

    def variables(self) -> list[Variable]:
        def describe(name: str, array: jax.Array) -> Variable:
            kind = _KINDS.get(name.partition("/")[0], "statistic")
            short = name.removeprefix("params/")
            return Variable(short, array.shape, str(array.dtype), kind, lambda: np.array(array))

        return [describe(name, array) for name, array in _by_path(self.model).items()]

    def save(self, folder: Path | None) -> None:
        if folder:
            _write(self._files(), folder)

    def begin_save(self, folder: Path) -> Callable[[], None]:
        # The next step may reuse the arrays' memory.
        copies = {
            name: {path: np.array(each) for path, each in arrays.items()} for name, arrays in self._files().items()
        }
        return partial(_write, copies, folder)

    def _files(self) -> dict[str, dict[str, Any]]:
        """Return the arrays in each file of a checkpoint."""
        learning, accumulated = self._split_state()
        files = {_VARIABLES: _by_path(self.model), _OPTIMIZER: _by_path(learning)}
        if accumulated and accumulated.mini_step:
            files[_ACCUMULATED] = _by_path(accumulated)
        return files

    def load(self, folder: Path, *, resume: bool) -> None:
        self._variables = self.replicate(_read(folder / _VARIABLES, like=self._variables))
        if resume:
            learning, accumulated = self._split_state()
            if accumulated and (folder / _ACCUMULATED).exists():
                accumulated = _read(folder / _ACCUMULATED, like=accumulated)
                last = self.options.accumulate_steps - 1  # It may be lower than it was.
                accumulated = accumulated._replace(mini_step=np.minimum(accumulated.mini_step, last))
            self._join_state(_read(folder / _OPTIMIZER, like=learning), accumulated)

    def _split_state(self) -> tuple[Any, Any]:
        """Return the training's state as it is without `--accumulate-steps`, and what that option adds, or None.

        They are saved apart, so that a resumed training can change the option.
        """
        learning = self.local(self._training_state)
        if self.options.accumulate_steps == 1:
            return learning, None
        return {**learning, "state": learning["state"].inner_opt_state}, learning["state"]._replace(inner_opt_state=())

    def _join_state(self, learning: Any, accumulated: Any) -> None:
        state = accumulated._replace(inner_opt_state=learning["state"]) if accumulated else learning["state"]
        self._training_state = self.replicate({**learning, "state": state})

    def hyperparameters(self) -> dict[str, Any]:
        """Return those of `optax.inject_hyperparams`. Other optimizers keep theirs out of their state."""
        leaves = _by_path(self._split_state()[0])
        return {name: np.asarray(leaf, float).tolist() for name, leaf in leaves.items() if "/hyperparams/" in name}

    def restore_hyperparameters(self, names: Collection[str]) -> None:
        if names:
            learning, accumulated = self._split_state()
            leaves = _by_path(learning)
            leaves |= {name: np.asarray(self._first_hyperparameters[name], leaves[name].dtype) for name in names}
            self._join_state(jax.tree.structure(learning).unflatten(leaves.values()), accumulated)


def _by_path(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def _write(files: Mapping[str, Mapping[str, Any]], folder: Path) -> None:
    for name, arrays in files.items():
        np.savez(folder / name, **arrays)


def _read(file: Path, like: Any) -> Any:
    if not file.is_file():
        raise checkpoint_mismatch(file.parent, f"it has no {file.name}")
    with np.load(file) as archive:
        saved = dict(archive)
    wanted = _by_path(like)
    shapes = [{name: array.shape for name, array in arrays.items()} for arrays in (saved, wanted)]
    for name in {**wanted, **saved}:
        there, here = (each.get(name, "absent") for each in shapes)
        if there != here:
            raise checkpoint_mismatch(file.parent, f"{name} is {there} there, and {here} here")
    # NumPy's files know bfloat16 and its like only as raw bytes.
    leaves = [
        saved[name].view(array.dtype) if saved[name].dtype.kind == "V" else saved[name].astype(array.dtype)
        for name, array in wanted.items()
    ]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def with_options(optimizer: Any, options: StepOptions) -> Any:
    """Return an optimizer that accumulates and clips as the options say."""
    if options.clip_grad_norm:
        optimizer = _clipping(optimizer, options.clip_grad_norm)
    if options.accumulate_steps > 1:
        accumulating = optax.MultiSteps(optimizer, options.accumulate_steps)
        optimizer = optax.GradientTransformationExtraArgs(accumulating.init, accumulating.update)
    return optimizer


def _clipping(optimizer: Any, norm: float) -> Any:
    """Add clipping to an optimizer. Unlike `optax.chain` this keeps the state's layout, so a resume may change it."""
    clip, inner = optax.clip_by_global_norm(norm), optax.with_extra_args_support(optimizer)

    def update(gradients: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        return inner.update(clip.update(gradients, optax.EmptyState())[0], state, params, **extra)

    return optax.GradientTransformationExtraArgs(inner.init, update)


class InBfloat16:
    """An Experiment's `forward`, which gets its weights and inputs in bfloat16. Its results become float32."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._forward = forward
        self.was_called = False

    def __call__(self, variables: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self.was_called = True
        # Statistics keep their precision: their small updates would be rounded away.
        weights = {name: _cast(variables[name], jnp.bfloat16) for name in ("params", "constants") if name in variables}
        return _cast(self._forward({**variables, **weights}, _cast(inputs, jnp.bfloat16), *args, **kwargs), jnp.float32)


def _cast(tree: Any, dtype: Any) -> Any:
    def cast(leaf: Any) -> Any:
        return leaf.astype(dtype) if hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    return jax.tree.map(cast, tree)
