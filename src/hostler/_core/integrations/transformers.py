"""Hooks into Transformers' `Trainer`, and so into its subclasses, such as TRL's."""

from __future__ import annotations

import functools
import itertools
import logging
import math
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any

from hostler._core.files.installing import note_best_checkpoint
from hostler._core.frameworks.patches import transformers as patches
from hostler._core.integrations import generators, identity
from hostler._core.integrations.capturing import capture_from_trainer
from hostler._core.integrations.data_order import DataOrder, Probe, probe
from hostler._core.integrations.hooking import guarded, hooked_runtime, say
from hostler._core.integrations.identity import Facts, as_facts, numbers_in, torch_layers
from hostler._core.integrations.save_places import pattern_in
from hostler._core.integrations.stages import begin_training
from hostler._core.integrations.training import (
    Group,
    Plan,
    Training,
    capture_only,
    has_own_sigterm_handler,
    keep_earlier_checkpoints,
    obstacle,
    torch_group,
)
from hostler._core.integrations.users_code import is_users_class, names_used_by
from hostler._core.integrations.variables.following import Variables
from hostler._core.integrations.variables.owners import users_method
from hostler._core.integrations.variables.walking import Library, Root, numbered, settings_of, with_inner_parts

_LIBRARY = "Trainer"
_MODULE = "transformers.trainer"
# Accelerate's names for the ways of training in which the Trainer's own save is known to be complete.
_SAVED_KINDS = ("NO", "MULTI_CPU", "MULTI_GPU", "FSDP", "DEEPSPEED")
_SETTINGS = ("learning_rate", "weight_decay", "warmup_steps", "max_steps", "num_train_epochs", "seed", "data_seed")
# The arguments that say where and how fast a training runs, and what it reports and saves.
_NO_PARAMETERS = re.compile(
    r"(log|save|hub|push|ddp|fsdp|deepspeed|torch_|report|trackio|do_|include_|skip_memory|gradient_acc|per_device).*"
    r"|.*(_dir|_rank|_checkpointing.*|_from_checkpoint|_num_proc)|dataloader_(?!drop_last).*"
    r"|run_name|project|disable_tqdm|use_cpu|use_cache|debug|eval_accumulation_steps|enable_jit_checkpoint"
)


def _on_numbered_cpu(storage: Any, location: str) -> Any:
    """With several ranks on CPUs, older Trainers load the optimizer onto `cpu:0`, which PyTorch does not know."""
    return storage if location.startswith("cpu:") else None


def hook(module: ModuleType) -> None:
    sys.modules["torch"].serialization.register_package(97, lambda _: None, _on_numbered_cpu)
    patches.add_default_callback(module, HostlerMetricsCallback)
    original = module.Trainer.train

    @functools.wraps(original)
    def train(self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        begin_training(self)
        training = None
        with guarded(f"{_LIBRARY}: preparing to save and resume"):
            training = _new_training(self, bool(resume_from_checkpoint))
        if training is None:
            return original(self, resume_from_checkpoint, *args, **kwargs)
        with training:
            loop, named = _Loop(self, training), _named_checkpoint(self, resume_from_checkpoint)
            found = loop.begin(named)
            # With `True` and no checkpoint, the Trainer's own error is right, unless this run has yet to save one.
            is_missing = resume_from_checkpoint is True and not named and not training.is_restarted
            try:
                with loop.attached():
                    return original(self, found or is_missing or None, *args, **kwargs)
            finally:
                if best := getattr(self.state, "best_model_checkpoint", None):
                    note_best_checkpoint(best)

    module.Trainer.train = train


def _ignore(*_: Any, **__: Any) -> None:
    pass


class _Callback:
    """A `TrainerCallback` that ignores each event. It cannot inherit from that, which this module must not import."""

    # These come at every step, and `__getattr__` is slow.
    on_step_begin = on_substep_end = on_pre_optimizer_step = on_optimizer_step = on_step_end = staticmethod(_ignore)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("on_"):
            raise AttributeError(name)
        return _ignore


class HostlerMetricsCallback(_Callback):
    """Records what a Trainer logs, also outside `train`. It comes before the callbacks of `report_to`."""

    def on_log(self, args: Any, state: Any, control: Any, logs: Mapping[str, Any] | None = None, **_: Any) -> None:
        with guarded(f"{_LIBRARY}: recording metrics"):
            if state.is_world_process_zero:
                capture_from_trainer(_LIBRARY, state.global_step, logs or {})


class _Loop(_Callback):
    """Saves, stops and resumes one call of `train`. It is the last callback, and wraps some of the Trainer's methods.

    It stops before a step, when the one before has been logged, evaluated and saved. Setting `should_training_stop`
    would instead end the epoch and the training as if they were complete, and callbacks would publish the model.
    """

    def __init__(self, trainer: Any, training: Training) -> None:
        self._trainer, self._training = trainer, training
        self._has_own_optimizer = trainer.optimizer is not None
        self._order = DataOrder(training.check_for_stop)
        self._variables = Variables(training, self._library)
        self._probe, self._checkpoint = Probe(), ""
        self._write = functools.partial(patches.save_into, trainer)
        self._loader: Any = None
        self._batches: Iterator[Any] | None = None  # The epoch's, if they are not those that the Trainer has made.
        self._began = time.time()
        self._last_logs: tuple[Any, float | None] = (None, None)  # The gradient's norm, and the rate.
        self._is_in_epoch = self._is_exhausted = self._is_resuming = self._has_ended = self._skips_evaluation = False
        self._load_later: Callable[[], object] = _ignore
        self._rest_of_save: ExitStack | None = None  # While the Trainer may save, and then call the code's `on_save`.
        self._has_own_on_save = self._has_hook("on_save")
        training.write_progress = self._progress
        training.write_note = lambda: repr(patches.loss_total(trainer))

    def begin(self, named: str | None) -> str | None:
        """Return the checkpoint to resume from."""
        trainer, args = self._trainer, self._trainer.args
        plan = Plan(
            lambda: _describe(trainer),
            lambda: self._facts(named),
            _patterns(trainer),
            named,
            limits=("max_steps", "num_train_epochs"),
        )
        found = self._training.begin(torch_group(args.device) if args.world_size > 1 else Group(), plan)
        self._checkpoint = found or ""
        return found

    @contextmanager
    def attached(self) -> Iterator[None]:
        trainer, handler = self._trainer, self._trainer.callback_handler
        wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
            (trainer, "get_batch_samples", self._get_batches),
            (trainer, "_maybe_log_save_evaluate", self._after_step),
            (trainer, "_save_checkpoint", self._save_own),
            (trainer, "_evaluate", self._evaluate),
            (trainer, "_load_rng_state", self._load_generators),
            (handler, "on_train_begin", self._begin_training),
            (handler, "on_epoch_begin", self._begin_epoch),
            (handler, "on_epoch_end", self._end_epoch),
            (sys.modules[_MODULE], "speed_metrics", self._speed_metrics),
        ]
        if self._training.progress:
            wrappers.append((handler, "on_step_end", self._end_step))
            if self._has_hook("on_train_begin") and not self._training.is_from_other_run:
                wrappers.append((trainer, "_load_from_checkpoint", self._load_weights))
        with ExitStack() as stack:
            for owner, name, wrapper in wrappers:
                stack.enter_context(patches.replaced(owner, name, wrapper))
            trainer.add_callback(self)
            stack.callback(trainer.pop_callback, self)
            logging.getLogger(_MODULE).addFilter(self._is_worth_logging)
            stack.callback(logging.getLogger(_MODULE).removeFilter, self._is_worth_logging)
            yield

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        self._training.show_progress()

    def _has_hook(self, name: str) -> bool:
        return any(users_method(each, name) for each in self._trainer.callback_handler.callbacks)

    def _load_weights(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Let the code's `on_train_begin` see the starting weights, as in the first attempt. It may copy them."""
        if self._trainer.is_fsdp_enabled:
            original(*args, **kwargs)
        else:
            self._load_later = functools.partial(original, *args, **kwargs)

    def _begin_training(self, original: Callable[..., Any], *args: Any) -> Any:
        trainer, training = self._trainer, self._training
        trainer.control = original(*args)
        self._load_later()
        training.after_start_hooks()
        self._loader, self._began = trainer.callback_handler.train_dataloader, time.time()
        self._order = DataOrder(training.check_for_stop, [self._loader])
        if training.is_from_other_run and not self._has_own_optimizer:
            with guarded(f"{_LIBRARY}: setting the learning rate after --init-from"):
                _use_own_learning_rate(trainer)
        if not has_own_sigterm_handler():  # Not sooner: `enable_jit_checkpoint` installs one at this event.
            training.start_polling()
        if training.is_resumable:
            with guarded(f"{_LIBRARY}: reading the script's variables"):
                self._variables.start()
        if training.saved_step:
            self._skips_evaluation = trainer.args.eval_on_start
            if math.isfinite(total := float(training.resumed_note)):
                patches.set_loss_total(trainer, total)
        if training.progress:
            self._resume(training.progress)
        return trainer.control

    def _resume(self, progress: Mapping[str, Any]) -> None:
        """Restore all that lies before the Trainer's next event. An epoch that goes on is left to `_get_batches`."""
        trainer, training = self._trainer, self._training
        self._began -= progress["seconds"]
        has_ended = progress["has_ended"] and not training.is_from_other_run
        # With other workers, only the Trainer's own count of steps can say where the data goes on.
        is_exact = training.has_own_progress and progress["batch_size"] == trainer.args.train_batch_size
        if not is_exact or trainer.args.ignore_data_skip or (training.is_from_other_run and progress["has_ended"]):
            self._variables.restore()
            trainer.control.should_training_stop = self._has_ended = has_ended
            return
        patches.set_loss_sums(trainer, progress["losses"])
        self._order.load(progress["order"])
        self._is_resuming, self._last_logs = True, progress["last_logs"]
        is_at_end = self._order.epochs[-1].batches >= _length(self._loader) or has_ended
        self._is_in_epoch = progress["is_in_epoch"]
        if self._is_in_epoch and not is_at_end:
            return
        self._go_through_data(progress)
        trainer.control.should_training_stop = has_ended
        if self._is_in_epoch:
            self._skips_evaluation, skips = False, self._skips_evaluation
            patches.end_epoch(trainer, self._order.epochs[-1].number, *self._last_logs)
            self._skips_evaluation = skips
        self._has_ended = trainer.control.should_training_stop

    def _go_through_data(self, progress: Mapping[str, Any], goes_on: bool = False) -> None:
        order, loading = self._order, self._probe.needs(progress["stream"])
        if loading != "history":
            self._variables.restore(only_loading=True)
        for epoch in order.epochs:
            with order.skipping(epoch, goes_on and epoch is order.epochs[-1], loading):
                order.go_to(epoch, "start")
                _set_epoch(self._loader, epoch.number)
                self._batches = iter(self._loader)
                order.take_batches(epoch, self._batches.__next__)
        if progress["has_evaluated"] and self._trainer.args.dataloader_persistent_workers:
            for name in _validation_sets(self._trainer):
                list(itertools.islice(self._trainer.get_eval_dataloader(name), 1))  # It draws a seed only once.
        self._variables.restore()
        type(self._trainer)._load_rng_state(self._trainer, self._checkpoint)  # It knows more kinds of device.
        generators.restore(progress["generators"], order.own_generators)
        self._is_resuming = False

    def _begin_epoch(self, original: Callable[..., Any], *args: Any) -> Any:
        if self._has_ended:
            return self._trainer.control
        control = original(*args)
        if not self._is_resuming:
            epochs, state = self._order.epochs, self._trainer.state
            steps = -(-_length(self._loader) // self._trainer.args.gradient_accumulation_steps)
            self._order.begin_epoch(epochs[-1].number + 1 if epochs else state.global_step // steps)
            self._order.mark("start")
            self._batches, self._is_in_epoch = None, True
        return control

    def _get_batches(self, original: Callable[..., Any], epoch_iterator: Any, *args: Any, **kwargs: Any) -> Any:
        if self._has_ended:
            return [], None
        if self._is_resuming:
            assert self._training.progress
            self._go_through_data(self._training.progress, goes_on=True)
        elif self._batches is None:
            self._batches = epoch_iterator
            self._note_trainers_skipping()
        return original(self._counted(), *args, **kwargs)

    def _note_trainers_skipping(self) -> None:
        """Count the batches that the Trainer passes over, in the first epoch after a checkpoint without progress."""
        epoch, args, length = self._order.epochs[-1], self._trainer.args, _length(self._loader)
        if len(self._order.epochs) == 1 and not args.ignore_data_skip:
            steps = -(-length // args.gradient_accumulation_steps)
            epoch.batches = self._trainer.state.global_step % steps * args.gradient_accumulation_steps
        elif self._training.progress and length == sys.maxsize:
            _set_epoch(self._loader, epoch.number)  # A resumed Trainer counts a stream's epochs from 0.

    def _counted(self) -> Iterator[Any]:
        assert self._batches is not None
        while True:
            self._order.before_batch()
            self._is_exhausted = (batch := next(self._batches, self)) is self
            if self._is_exhausted:
                return
            yield batch

    def _end_step(self, original: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        if self._order.was_loaded and _length(self._loader) == sys.maxsize:  # It would count a stream's epochs anew.
            epoch = self._order.epochs[-1]
            batches = epoch.batches - self._is_exhausted
            state.epoch = epoch.number + batches / (state.max_steps * args.gradient_accumulation_steps)
        return original(args, state, control)

    def _end_epoch(self, original: Callable[..., Any], *args: Any) -> Any:
        self._is_in_epoch = False
        return self._trainer.control if self._has_ended else original(*args)

    def _after_step(self, original: Callable[..., Any], loss: Any, grad_norm: Any, *args: Any, **kwargs: Any) -> None:
        """A Trainer calls this after each step, and after each epoch."""
        if self._has_ended:
            return
        self._last_logs = grad_norm, kwargs.get("learning_rate")
        self._rest_of_save = ExitStack() if self._has_own_on_save else None
        with self._rest_of_save or nullcontext():
            original(loss, grad_norm, *args, **kwargs)
        self._rest_of_save = None
        training, step = self._training, self._trainer.state.global_step
        if self._is_last_step():
            if not self._is_in_epoch and training.is_resumable and training.has_period and step != training.saved_step:
                training.save(step, self._write)
        elif training.should_stop():
            training.stop(step, self._write)
            raise KeyboardInterrupt
        elif training.is_save_due(step):
            training.save(step, self._write)

    def _save_own(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        trainer, training = self._trainer, self._training
        folder = Path(trainer.args.output_dir) / f"checkpoint-{trainer.state.global_step}"
        training.before_own_save(folder)
        with ExitStack() as stack:
            stack.enter_context(
                patches.rotating_afterwards(trainer)
            )  # The one before must stay until this is recorded.
            original(*args, **kwargs)
            if training.is_resumable and not trainer.args.save_only_model:
                stack.enter_context(self._adopting(folder))
            if self._rest_of_save:  # The progress must have what `on_save` changes.
                self._rest_of_save.push(stack.pop_all())

    @contextmanager
    def _adopting(self, folder: Path) -> Iterator[None]:
        """Resume from a checkpoint from the end of the block on, unless that has deleted a part of it."""
        parts = [each for each in folder.glob("*") if each.suffix in (".pt", ".pth", ".bin", ".safetensors", ".json")]
        yield
        if self._training.group.all(all(each.exists() for each in parts)):
            self._training.adopt(self._trainer.state.global_step, folder)

    def _evaluate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Leave out that of `eval_on_start` after a resume. It would use up some of early stopping's patience."""
        skips, self._skips_evaluation = self._skips_evaluation, False
        return None if skips else original(*args, **kwargs)

    def _load_generators(self, original: Callable[..., Any], checkpoint: Any) -> None:
        if not (self._training.progress and self._order.was_loaded):
            original(checkpoint)

    def _speed_metrics(self, original: Callable[..., Any], split: str, start_time: float, **kwargs: Any) -> Any:
        is_whole = split == "train" and self._training.progress and "num_steps" in kwargs
        return original(split, self._began if is_whole else start_time, **kwargs)

    def _is_worth_logging(self, record: logging.LogRecord) -> bool:
        return not (self._has_ended and "not to be a single sample" in str(record.msg))

    def _is_last_step(self) -> bool:
        state = self._trainer.state
        return bool(self._trainer.control.should_training_stop or state.global_step >= state.max_steps)

    def _progress(self) -> dict[str, Any]:
        grad_norm, rate = self._last_logs
        return {
            "has_ended": self._is_last_step(),
            "is_in_epoch": self._is_in_epoch,
            "has_evaluated": any(key.startswith("eval_") for each in self._trainer.state.log_history for key in each),
            "batch_size": self._trainer.args.train_batch_size,
            "seconds": time.time() - self._began,
            "last_logs": (grad_norm.item() if hasattr(grad_norm, "item") else grad_norm, rate),
            "losses": patches.loss_sums(self._trainer),
            "order": self._order.state(),
            "stream": self._probe.stream,
            "variables": self._variables.changes(),
            "generators": generators.all_states(self._order.own_generators),
        }

    def _library(self) -> Library:
        trainer = self._trainer
        saved = [
            trainer.model,
            trainer.state,
            trainer.control,
            *with_inner_parts([trainer.optimizer, trainer.lr_scheduler]),
        ]
        data = [trainer.train_dataset, trainer.data_collator]
        return Library(list(self._roots()), saved, data, self._probe.examples is None)

    def _roots(self) -> Iterator[Root]:
        trainer = self._trainer
        yield "model", trainer.model, ()
        yield "trainer", trainer, names_used_by(sys.modules[_MODULE].Trainer)
        yield settings_of("args", trainer.args)
        yield settings_of("config", getattr(trainer.model, "config", None))
        yield settings_of("label_smoother", trainer.label_smoother)
        if not is_users_class(type(trainer.data_collator)):
            yield settings_of("data_collator", trainer.data_collator)
        if is_users_class(type(trainer.train_dataset)):
            yield "data", trainer.train_dataset, ()
        for name, each in numbered(trainer.callback_handler.callbacks):
            if is_users_class(type(each)) or hasattr(each, "early_stopping_patience"):
                yield name, each, ()

    def _facts(self, named: str | None) -> Facts:
        trainer, args, model = self._trainer, self._trainer.args, self._trainer.model
        validation_sets = [(each, None) for each in _validation_sets(trainer).values()]
        self._probe, validation = probe([(trainer.train_dataset, trainer.data_collator)], validation_sets)
        fields = {name: getattr(args, name, None) for name in args.__dataclass_fields__}
        facts = as_facts({k: v for k, v in fields.items() if not _NO_PARAMETERS.fullmatch(k)}, with_texts=True)
        facts["the batch size"] = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        facts |= as_facts(dict(numbers_in(getattr(getattr(model, "config", None), "__dict__", {}))), "config.")
        for name, adapter in getattr(model, "peft_config", {}).items():
            facts |= as_facts(dict(numbers_in(vars(adapter))), f"{name}.")
        deepspeed = getattr(getattr(args, "hf_deepspeed_config", None), "config", {})
        facts |= as_facts({name: deepspeed.get(name) for name in ("optimizer", "scheduler")}, "deepspeed.", True)
        for each in trainer.callback_handler.callbacks:
            facts |= as_facts({k: v for k, v in vars(each).items() if re.fullmatch(r"early_stopping_[a-z]+", k)})
        facts |= as_facts(
            vars(trainer.data_collator) if hasattr(trainer.data_collator, "__dict__") else {}, "collator."
        )
        facts |= identity.optimizer_facts([trainer.optimizer], [trainer.lr_scheduler])
        facts |= identity.settings_read_by(trainer, model, getattr(trainer, "compute_loss_func", None))
        if self._probe.examples:
            facts[identity.DATA] = self._probe.examples
        if validation.examples:
            facts[identity.VALIDATION] = validation.examples
        # Some scripts load the model from the checkpoint that they resume from.
        if not named or os.path.abspath(str(getattr(model, "name_or_path", ""))) != os.path.abspath(named):
            models = [each for each in vars(trainer).values() if isinstance(each, sys.modules["torch"].nn.Module)]
            facts[identity.WEIGHTS] = identity.torch_weights(dict.fromkeys(models))
        return facts


def _validation_sets(trainer: Any) -> dict[str | None, Any]:
    given = trainer.eval_dataset
    return dict(given) if isinstance(given, dict) else {} if given is None else {None: given}


def _patterns(trainer: Any) -> list[str]:
    return [pattern_in(trainer.args.output_dir, "checkpoint-*")]


def _length(loader: Any) -> int:
    try:
        return len(loader) or sys.maxsize
    except TypeError:
        return sys.maxsize


def _set_epoch(loader: Any, epoch: int) -> None:
    for each in (loader, getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)):
        if each is not None and hasattr(each, "set_epoch"):
            each.set_epoch(epoch)


def _named_checkpoint(trainer: Any, given: Any) -> str | None:
    if given is True and os.path.isdir(trainer.args.output_dir):
        given = sys.modules["transformers.trainer_utils"].get_last_checkpoint(trainer.args.output_dir)
    return str(given) if given and given is not True else None


def _use_own_learning_rate(trainer: Any) -> None:
    """Scale the loaded schedule to this run's `learning_rate`. Else all trials of a sweep would have the old one."""
    scheduler, rate = trainer.lr_scheduler, trainer.args.learning_rate
    [before] = set(scheduler.base_lrs)
    scheduler.base_lrs = [rate] * len(scheduler.base_lrs)
    for group, schedule in zip(trainer.optimizer.param_groups, scheduler.lr_lambdas, strict=True):
        # Computed anew, since a schedule that had ended at 0 may now be longer.
        group["initial_lr"], group["lr"] = rate, rate * schedule(scheduler.last_epoch)
    if rate != before and trainer.is_world_process_zero():
        say(f"{_LIBRARY}: the learning rate changes from {before:g} to {rate:g}")


def _new_training(trainer: Any, resumes_itself: bool) -> Training | None:
    if not (runtime := hooked_runtime()):
        return None
    kind = trainer.accelerator.distributed_type.name
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    where = obstacle()
    if trainer.hp_search_backend is not None:
        where = "in hyperparameter_search"
    elif kind not in _SAVED_KINDS:
        where = f"under {kind}"
    elif getattr(parallelism, "tp_enabled", False) or getattr(trainer.model, "tp_size", None):
        where = "under tensor parallelism"
    elif not patches.LOOP.applies():
        where = "under this version of Transformers"
    if where:
        capture_only(_LIBRARY, where, trainer.is_world_process_zero())
        if trainer.is_world_process_zero() and not resumes_itself:
            keep_earlier_checkpoints(runtime, _LIBRARY, _patterns(trainer))
        return None
    return Training(runtime, _LIBRARY, "at a stop")


def _describe(trainer: Any) -> object:
    args, data = trainer.args, trainer.train_dataset
    # By its total, so that a run can go on with other workers.
    batch_size = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    config = getattr(getattr(trainer.model, "config", None), "__dict__", {})
    try:
        examples = len(data)
    except TypeError:
        examples = None
    settings = [getattr(args, name, None) for name in _SETTINGS]
    return type(trainer).__name__, torch_layers(trainer.model), numbers_in(config), settings, batch_size, examples
