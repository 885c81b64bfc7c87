"""The engine of `hostler.keras.Experiment` on the TensorFlow back end."""

from __future__ import annotations

import dataclasses
import json
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from hostler._core.errors import UsageError
from hostler._core.experiment.engine import StepOptions, checked_strategy
from hostler._core.experiment.nests import map_leaves, to_numpy
from hostler._core.frameworks.experiments.keras_engine import KerasEngine
from hostler._core.frameworks.patches import tensorflow as patches
from hostler._core.worker.api import context

# An operation's event is named `scope/name:Type`. C++ functions have two colons.
_OPERATION = re.compile(r"[^: ]+:(?P<type>[A-Z_]\w*)")


class KerasOnTensorFlow(KerasEngine):
    """Runs the model's steps under the run's `tf.distribute` strategy, and splits each batch among local replicas."""

    def __init__(self, experiment: Any) -> None:
        self.experiment = experiment
        self._strategy = checked_strategy(tf.distribute.Strategy, "multi-worker") or tf.distribute.get_strategy()
        self._workers = context().world_size
        if self._workers > 1 and not isinstance(self._strategy, tf.distribute.MultiWorkerMirroredStrategy):
            raise UsageError(f"an Experiment cannot run under {type(self._strategy).__name__}: use -s multi-worker")
        self.replicas = self._strategy.num_replicas_in_sync
        self._local_replicas = self.replicas // self._workers

    def build(self, seed: int, sample: Callable[[], Any], *, training: bool) -> None:
        batch = sample()  # Outside the scope: a pipeline's own variables are not to be mirrored.
        with self._strategy.scope():
            super().build(seed, lambda: batch, training=training)

    def apply_options(self, optimizer: Any, options: StepOptions) -> None:
        if self.replicas > 1 and options.accumulate_steps > 1:
            raise UsageError(
                "Keras cannot accumulate gradients on several TensorFlow devices: "
                "leave out --accumulate-steps, or set KERAS_BACKEND to jax or torch"
            )
        if self.replicas > 1 and (options.clip_grad_norm or options.mixed_precision == "float16"):
            _average_before_applying(optimizer)
            if options.clip_grad_norm:  # Each replica clips the mean, and Keras then sums those.
                options = dataclasses.replace(options, clip_grad_norm=options.clip_grad_norm / self.replicas)
        super().apply_options(optimizer, options)

    def build_metrics(self, batch: Any) -> None:
        with self._strategy.scope():
            super().build_metrics(batch)

    def prepare_steps(self) -> None:
        self._train, self._test = self._compile(self.model.train_step), self._compile(self.model.test_step)
        self._take_metrics = tf.function(self._read_and_reset_metrics, autograph=False)

    def _compile(self, step: Any) -> Any:
        strategy, count = self._strategy, self._local_replicas

        def on_replicas(batch: Any) -> Any:
            def part(replica: Any) -> Any:
                index = replica.replica_id_in_sync_group % count
                return map_leaves(lambda leaf: tf.split(leaf, count)[index], batch)

            parts = strategy.experimental_distribute_values_from_function(part) if count > 1 else batch
            return strategy.experimental_local_results(strategy.run(step, args=(parts,)))[0]

        on_tpu = isinstance(strategy, tf.distribute.TPUStrategy)
        if self.model.run_eagerly:
            if on_tpu:
                raise UsageError("a TPU runs compiled steps only: leave run_eagerly out of model.compile")
            return on_replicas
        on_replicas = tf.autograph.experimental.do_not_convert(on_replicas)
        if on_tpu:  # The strategy compiles the step itself, and best for fixed shapes.
            return tf.function(on_replicas)
        return tf.function(on_replicas, reduce_retracing=True, jit_compile=self.model.jit_compile)

    def _read_and_reset_metrics(self) -> list[Any]:
        parts = [self._strategy.experimental_local_results(one.value) for one in self.model.metrics_variables]
        totals = [tf.add_n([part.read_value() for part in each]) for each in parts]
        self.model.reset_metrics()
        return totals

    def convert_batch(self, batch: Any) -> Any:
        return map_leaves(lambda leaf: leaf if tf.is_tensor(leaf) else to_numpy(leaf), batch)

    def run(self, batches: Iterable[Any], *, training: bool) -> tuple[int, Mapping[str, Any], list[Any]]:
        step, steps, logs = self._train if training else self._test, 0, {}
        for batch in batches:
            logs = step(map_leaves(tf.convert_to_tensor, batch) if self.model.run_eagerly else batch)
            steps += 1
        own = {str(index): total.numpy() for index, total in enumerate(self._take_metrics())}
        return steps, logs, list(self.sum_over_workers(own).values())

    def load(self, folder: Path, *, resume: bool) -> None:
        with self._strategy.scope():
            super().load(folder, resume=resume)
            self.model.reset_metrics()

    def gather(self, value: Any) -> list[Any]:
        if self._workers == 1:
            return [value]
        line = np.frombuffer(json.dumps(value).encode() + b"\n", np.uint8).astype(np.int32)
        copies = self._strategy.experimental_distribute_values_from_function(lambda _: tf.constant(line))
        lines = self._strategy.gather(copies, axis=0).numpy().astype(np.uint8).tobytes().splitlines()
        return [json.loads(text) for text in lines[:: self._local_replicas]]

    @contextmanager
    def tracing(self, path: Path) -> Iterator[None]:
        with tempfile.TemporaryDirectory() as scratch:
            with tf.profiler.experimental.Profile(scratch):
                yield
            planes = patches.profile_planes(next(Path(scratch).rglob("*.xplane.pb")).read_bytes())
        path.write_text(json.dumps({"traceEvents": list(_events(planes))}))

    def operation(self, event: Mapping[str, Any]) -> str | None:
        match = _OPERATION.fullmatch(event["name"])
        return match["type"] if match else None


def _average_before_applying(optimizer: Any) -> None:
    """Give all replicas the mean of their gradients, which leaves the sum as it is.

    Keras clips each replica's gradients, and checks them for overflow, before it sums them.
    """
    apply = optimizer.apply

    def apply_mean(grads: Any, trainable_variables: Any = None) -> Any:
        present = [gradient for gradient in grads if gradient is not None]
        means = iter(tf.distribute.get_replica_context().all_reduce(tf.distribute.ReduceOp.MEAN, present))
        return apply([None if gradient is None else next(means) for gradient in grads], trainable_variables)

    optimizer.apply = apply_mean


def _events(planes: list[Any]) -> Iterator[dict[str, Any]]:
    origin = min((line.timestamp_ns for plane in planes for line in plane.lines), default=0)
    for process, plane in enumerate(planes, 1):
        yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": plane.name}}
        for thread, line in enumerate(plane.lines, 1):
            place = {"pid": process, "tid": thread}
            yield {"ph": "M", "name": "thread_name", **place, "args": {"name": line.name}}
            for event in line.events:
                start = (line.timestamp_ns - origin) / 1e3 + event.offset_ps / 1e6
                name = plane.event_metadata[event.metadata_id].name
                yield {"ph": "X", "name": name, **place, "ts": start, "dur": event.duration_ps / 1e6}
