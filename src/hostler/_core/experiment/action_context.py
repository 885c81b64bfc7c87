"""The argument of every built-in action."""

from __future__ import annotations

import secrets
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from hostler._core.experiment.batches import Batches
from hostler._core.experiment.checkpoints import CheckpointManager, read_progress
from hostler._core.experiment.configuration import Configuration, Record
from hostler._core.experiment.engine import Engine, StepOptions, derive_seed
from hostler._core.experiment.experiment import Mode, set_current_engine
from hostler._core.experiment.model_folder import ModelFolder
from hostler._core.store.folder import Folder
from hostler._core.store.places import moved
from hostler._core.worker.api import context, current


class ActionContext:
    """One action's Experiment, settings, engine, data and checkpoints, and the set-up steps that actions share.

    `perform` creates one in each worker, and it is used on the main thread only. `broadcast`, `seed`, `build`,
    `load_trained` and `holding_folder` are collective: all workers must call them in the same order.
    """

    def __init__(
        self,
        configuration: Configuration,
        folder: ModelFolder,
        trained: Record | None = None,
        *,
        inherits_defaults: bool = False,
    ) -> None:
        """Make the Experiment. `trained` is the configuration of the checkpoint from which it inherits."""
        self._given, self._inherits_defaults, self.folder = configuration, inherits_defaults, folder
        self.checkpoints = CheckpointManager(folder, current().remote_files)
        self.is_chief: bool = context().is_chief
        self._configure(trained)

    def _configure(self, trained: Record | None) -> None:
        self._trained = trained
        trained = moved(trained, Folder(self.folder.path, "").moves())  # Its fields may hold the project's paths.
        self.configuration = self._given.inheriting(trained, defaults=self._inherits_defaults)
        for note in self.configuration.notes(trained):
            self.print_note(note)
        self.experiment, self.settings = self.configuration.build()
        self._batches: dict[Mode, Batches] = {}
        vars(self).pop("engine", None)
        set_current_engine(None)

    def inherit(self, progress: Mapping[str, Any]) -> bool:
        """Take a checkpoint's seed and configuration. Return True if that replaced the Experiment and its engine."""
        self.seed = progress["seed"]
        if is_new := progress.get("configuration") != self._trained:
            self._configure(progress.get("configuration"))
        return bool(is_new)

    @cached_property
    def engine(self) -> Engine:
        engine, settings = self.experiment._create_engine(), self.settings
        precision = None if settings.mixed_precision == "off" else settings.mixed_precision
        engine.options = StepOptions(settings.accumulate_steps or 1, precision, settings.clip_grad_norm or None)
        set_current_engine(engine)
        return engine

    @cached_property
    def seed(self) -> int:
        """The seed from which all others derive. An action that loads a checkpoint sets it to that checkpoint's."""
        given = context().seed
        return int(self.broadcast(secrets.randbits(31) if given is None else given))

    def broadcast(self, value: Any) -> Any:
        """Return the chief's value on every worker."""
        return self.engine.gather(value if self.is_chief else None)[0]

    def batches(self, mode: Mode) -> Batches:
        if mode not in self._batches:
            loaders = self.settings.loader_workers or 0
            self._batches[mode] = Batches(self.experiment, self.engine, mode, self.seed, loaders)
            if loaders and not self._batches[mode].loaders:
                self.print_note(f'--loader-workers has no effect on load_data("{mode}"), which is no plain dataset.')
        return self._batches[mode]

    def build(self, mode: Mode, *, training: bool) -> None:
        """Make a new model, the same on every worker."""

        def sample() -> Any:
            return self.batches(mode).sample()

        self.engine.seed(derive_seed(self.seed))
        self.engine.build(derive_seed(self.seed), sample, training=training)
        if rank := context().rank:  # From here on, dropout and augmentation should differ.
            self.engine.seed(derive_seed(self.seed, 0, rank))

    def load_trained(self, mode: Mode) -> int:
        """Make the model with the weights that `--checkpoint` names, and return their step."""
        with self.holding_folder() as held:
            name = self.checkpoints.hold_named(self.settings.checkpoint, held) if self.is_chief else None
            checkpoint = self.checkpoints.local_path(self.broadcast(name))
            progress = read_progress(checkpoint)
            self.inherit(progress)
            self.build(mode, training=False)
            self.engine.load(checkpoint, resume=False)
        self.engine.step = step = int(progress["step"])
        return step

    @contextmanager
    def holding_folder(self) -> Iterator[str]:
        """Yield a temporary folder for hard links to checkpoints, so that a trainer's rotation cannot delete them."""
        held = self.checkpoints.new_holding() if self.is_chief else ""
        try:
            held = self.broadcast(held)
            yield held
            self.engine.gather(None)  # A barrier: all workers have finished reading.
        finally:
            if self.is_chief:
                self.checkpoints.remove(held)
        self.checkpoints.forget_copy(held)

    def print_result(self, line: str) -> None:
        """Print a line of the action's result on the chief's stdout."""
        if self.is_chief:
            print(line, flush=True)

    def print_note(self, line: str) -> None:
        """Print a remark on the chief's stderr."""
        if self.is_chief:
            print(line, file=sys.stderr, flush=True)
