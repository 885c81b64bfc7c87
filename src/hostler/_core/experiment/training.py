"""The training loop, and the three actions that run it on each worker's main thread.

The engine takes the steps in chunks, in its own tight loop. All periodic work, from reading the loss to asking
whether to stop, happens between chunks, so it adds nothing to each step of a small model. Very short chunks are run
several at a time, and their periodic work is then done together.
"""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

from hostler._core.experiment.action_context import ActionContext
from hostler._core.experiment.checkpoints import Score
from hostler._core.experiment.engine import MetricSums
from hostler._core.experiment.evaluation import describe, measure, prefixed
from hostler._core.experiment.training_progress import diverged, save_checkpoint, start_or_resume
from hostler._core.worker import background
from hostler._core.worker.api import log, should_stop

_LONGEST_SECONDS, _SHORTEST_SECONDS = 0.5, 0.1  # Bounds on the time between two rounds of periodic work.
_CHECKPOINT_SECONDS = 600.0


def train(ctx: ActionContext) -> dict[str, Any]:
    settings = ctx.settings
    evaluations = Schedule(settings.eval_every_steps, settings.eval_every_secs)
    if settings.early_stop is not None and evaluations == Schedule():
        evaluations = Schedule(settings.save_checkpoints_steps, settings.save_checkpoints_secs)
    return _Training(ctx, evaluations, only_if_needed=settings.early_stop is None).run()


def train_and_evaluate(ctx: ActionContext) -> dict[str, Any]:
    settings = ctx.settings
    return _Training(ctx, Schedule(seconds=settings.period, first_seconds=settings.delay)).run()


def custom_train_and_evaluate(ctx: ActionContext) -> dict[str, Any]:
    settings = ctx.settings
    return _Training(ctx, Schedule(settings.eval_every_steps, settings.eval_every_secs)).run()


class _Training:
    """One training, from the first step or the latest checkpoint to a limit or a stop."""

    def __init__(self, ctx: ActionContext, evaluations: Schedule, *, only_if_needed: bool = False) -> None:
        """Build or restore the model. `evaluations` without steps or seconds means after each epoch.

        With `only_if_needed`, there are none unless the optimizer depends on them.
        """
        self._ctx, self._settings, self._engine = ctx, ctx.settings, ctx.engine
        should_stop()  # After the first call, Ctrl-C sets the stop flag and does not interrupt.
        self._progress = start_or_resume(ctx)
        self._data = ctx.batches("train")
        self._planned_evaluations, self._evaluations = evaluations, Schedule()
        self._evaluates = self._evaluates_epochs = False
        if not only_if_needed or self._engine.needs_evaluations:
            self._start_evaluating()
        steps, seconds = self._settings.save_checkpoints_steps, self._settings.save_checkpoints_secs
        self._saves = Schedule(steps, _CHECKPOINT_SECONDS if steps is None and seconds is None else seconds)
        self._summaries = Schedule(self._settings.save_summary_steps)
        self._reports = Schedule(self._settings.log_step_count_steps)

        self._saved_step = self._progress.step or None
        self._evaluation: tuple[int, dict[str, float]] | None = None
        self._unsummarised = MetricSums()
        self._unreported_steps, self._unreported_seconds = 0, 0.0
        self._most_steps, self._steps_per_second = 1, 1.0
        self._now, self._is_stopped = 0.0, False

    def _start_evaluating(self) -> None:
        self._evaluates, self._evaluations = True, self._planned_evaluations
        self._evaluates_epochs = self._evaluations == Schedule()
        self._ctx.batches("eval")  # Bad data should show now, not after hours.

    def run(self) -> dict[str, Any]:
        progress, settings = self._progress, self._settings
        if settings.max_steps is None and settings.epochs is None and settings.early_stop is None:
            self._ctx.print_note("With neither --max-steps nor --epochs, training goes on until it is stopped.")
        self._sync_workers()
        for schedule in (self._saves, self._evaluations, self._summaries, self._reports):
            schedule.restart(progress.step, self._now)
        with closing(ProgressBar(progress.step, self._last_step(), visible=self._ctx.is_chief)) as bar:
            while not self._has_ended():
                until_epoch = progress.position.epoch + 1 if self._evaluates_epochs else settings.epochs
                self._train_on(self._data.for_training(progress.position, until_epoch), bar)
            self._finish()
        return {"step": progress.step, **progress.metrics, **self._evaluated()}

    def _train_on(self, batches: Iterator[Any], bar: ProgressBar) -> None:
        is_exhausted = False
        while not is_exhausted and not self._has_ended():
            step = self._progress.step
            is_exhausted = not self._train_chunks(self._next_chunks(), batches, bar)
            # Only a step shows whether the Experiment's own `train_step` leaves its scheduler to us.
            if starts_evaluating := self._engine.needs_evaluations and not self._evaluates:
                self._start_evaluating()
                self._evaluations.restart(step, self._now)
            if not self._is_stopped:
                self._evaluate_and_save(ends_epoch=is_exhausted)
            if starts_evaluating:
                return  # These batches do not end with the epoch.

    def _train_chunks(self, chunks: list[int], batches: Iterator[Any], bar: ProgressBar) -> bool:
        """Train on chunks of these sizes, and return whether there were enough batches."""
        started, chunk_sums = self._now, []
        try:
            for chunk in chunks:
                if (metric_sums := self._engine.train(islice(batches, chunk))).steps:
                    chunk_sums.append(metric_sums)
            self._sync_workers()
            if steps := sum(metric_sums.steps for metric_sums in chunk_sums):
                self._steps_per_second = steps / max(self._now - started, 1e-9)
                self._most_steps = max(self._most_steps, 4 * steps)
        finally:  # The summaries that led up to an error are the ones that the user will want.
            for metric_sums in chunk_sums:
                self._record_steps(metric_sums, bar)
        bar.advance(self._progress.step)
        return steps == sum(chunks)

    def _sync_workers(self) -> None:
        """Share the chief's clock and any worker's stop flag, so that all workers make the same decisions."""
        answers = self._engine.gather([time.monotonic(), should_stop()])
        self._now, self._is_stopped = answers[0][0], self._is_stopped or any(stop for _, stop in answers)

    def _has_ended(self) -> bool:
        progress, settings = self._progress, self._settings
        reached = (
            (progress.step, settings.max_steps),
            (progress.position.epoch, settings.epochs),
            (progress.evaluations_without_gain, settings.early_stop),
        )
        return self._is_stopped or any(limit is not None and count >= limit for count, limit in reached)

    def _next_chunks(self) -> list[int]:
        """Return the sizes of the next chunks. Each ends where a summary, a report or other periodic work is due."""
        step, rate = self._progress.step, self._steps_per_second
        bounds = [schedule.steps_left(step, self._now, rate) for schedule in (self._saves, self._evaluations)]
        if self._settings.max_steps is not None:
            bounds.append(self._settings.max_steps - step)
        last = step + max(1, math.ceil(min(self._most_steps, rate * _LONGEST_SECONDS, *bounds)))
        enough, ends = min(last, step + rate * _SHORTEST_SECONDS), [step]
        while len(ends) == 1 or ends[-1] < enough:
            ends.append(int(min(last, self._summaries.next_multiple(ends[-1]), self._reports.next_multiple(ends[-1]))))
        return [end - start for start, end in pairwise(ends)]

    def _record_steps(self, metric_sums: MetricSums, bar: ProgressBar) -> None:
        """Advance the step count by one chunk, check its loss, and log what is due."""
        progress = self._progress
        first, progress.step = progress.step + 1, progress.step + metric_sums.steps
        step = progress.step
        self._unreported_steps += metric_sums.steps
        self._unreported_seconds += metric_sums.steps / self._steps_per_second
        self._unsummarised += metric_sums
        # These are means, so a single NaN among the steps shows.
        progress.metrics = self._engine.metrics(self._unsummarised)
        if not math.isfinite(loss := progress.metrics["loss"]):
            when = f"at step {step}" if first == step else f"between steps {first} and {step}"
            raise diverged(self._ctx, f"the loss became {'NaN' if math.isnan(loss) else 'infinite'} {when}")

        to_log: dict[str, float] = {}
        if self._summaries.is_due(step, self._now):
            self._summaries.restart(step, self._now)
            to_log.update(progress.metrics)
        if to_log or not self._summaries.steps:
            self._unsummarised = MetricSums()
        if self._reports.is_due(step, self._now):
            self._reports.restart(step, self._now)
            to_log["steps_per_second"] = speed = self._unreported_steps / self._unreported_seconds
            self._unreported_steps, self._unreported_seconds = 0, 0.0
            bar.report(step, {**progress.metrics, "steps/s": speed})
        if to_log and self._ctx.is_chief:
            log(to_log, step=step)

    def _evaluate_and_save(self, *, ends_epoch: bool) -> None:
        step = self._progress.step
        evaluates = self._evaluations.is_due(step, self._now) or (ends_epoch and self._evaluates_epochs)
        saves = self._saves.is_due(step, self._now)
        # Evaluation comes first, so that the checkpoint knows of it.
        is_best = evaluates and self._evaluate()
        if evaluates:
            self._report_evaluation()
        if saves or is_best:
            self._save(is_best=is_best, in_background=self._settings.background_saves)
        if saves or evaluates:
            self._sync_workers()
        if evaluates:
            self._evaluations.restart(step, self._now)
        if saves:
            self._saves.restart(step, self._now)

    def _evaluate(self) -> bool:
        """Evaluate, and return whether this is the best evaluation so far."""
        progress = self._progress
        metrics, _ = measure(self._ctx, "eval", progress.step)
        self._evaluation = progress.step, metrics
        if progress.evaluated_step == progress.step:  # It was counted before this run resumed.
            return False
        progress.evaluated_step, score = progress.step, Score.of(metrics, self._settings)
        if is_best := score.beats(progress.best):
            progress.best, progress.evaluations_without_gain = score, 0
        else:
            progress.evaluations_without_gain += 1
        return is_best

    def _report_evaluation(self) -> None:
        """Give the latest evaluation to the schedulers.

        The extra evaluation at a run's end is left out, or a resumed training would differ from an unbroken one.
        """
        assert self._evaluation
        step, metrics = self._evaluation
        if self._progress.reported_step != step:
            self._progress.reported_step = step
            self._engine.report_evaluation(metrics, Score.of(metrics, self._settings))

    def _save(self, *, is_best: bool, in_background: bool = False) -> None:
        save_checkpoint(self._ctx, self._progress, is_best=is_best, in_background=in_background)
        self._saved_step = self._progress.step

    def _finish(self) -> None:
        progress = self._progress
        if self._unsummarised.steps and self._ctx.is_chief:
            log(progress.metrics, step=progress.step)
        is_evaluated = self._evaluation is not None and self._evaluation[0] == progress.step
        # A run that was asked to stop has little time: it only saves.
        is_best = self._evaluates and not is_evaluated and not self._is_stopped and self._evaluate()
        if is_best or self._saved_step != progress.step:
            self._save(is_best=is_best)
        if progress.evaluations_without_gain >= (self._settings.early_stop or math.inf):
            self._ctx.print_note(f"Stopped early: no gain in {progress.evaluations_without_gain} evaluations.")
        background.finish()
        self._engine.gather(None)  # The checkpoint is committed before any worker returns.

    def _evaluated(self) -> dict[str, float]:
        if self._evaluation is None:
            return {}
        best = self._progress.best
        return prefixed(self._evaluation[1]) | ({f"best_eval_{best.metric}": best.value} if best else {})

    def _last_step(self) -> int | None:
        limits = [self._settings.max_steps]
        if self._settings.epochs is not None and (per_epoch := self._data.steps_per_epoch):
            position = self._progress.position
            left = (self._settings.epochs - position.epoch) * per_epoch - position.batch
            limits.append(self._progress.step + max(left, 0))
        return min((limit for limit in limits if limit is not None), default=None)


@dataclass
class Schedule:
    """When a task such as saving or evaluating is next due: by steps, by time, or never."""

    steps: int | None = None  # At multiples of this, so that a resumed run is due at the same steps.
    seconds: float | None = None
    first_seconds: float | None = None  # The wait before the first time, where it differs.
    _due_step: float = math.inf
    _due_time: float = math.inf
    _last_step: int | None = None

    def restart(self, step: int, now: float) -> None:
        """Count from here: training has started, or the task has just been done."""
        self._due_step = self.next_multiple(step)
        if self.seconds is not None:
            is_first = self._last_step is None and self.first_seconds is not None
            self._due_time = now + ((self.first_seconds or 0) if is_first else self.seconds)
        self._last_step = step

    def next_multiple(self, step: int) -> float:
        """Return the first multiple of `steps` after this step, or infinity if the schedule has no `steps`."""
        return step - step % self.steps + self.steps if self.steps else math.inf

    def is_due(self, step: int, now: float) -> bool:
        return step != self._last_step and (step >= self._due_step or now >= self._due_time)

    def steps_left(self, step: int, now: float, steps_per_second: float) -> float:
        """Estimate how many steps fit in before the task is due."""
        return min(self._due_step - step, (self._due_time - now) * steps_per_second)


class ProgressBar:
    """Shows the chief's progress: a bar on a terminal, and plain lines elsewhere.

    The training loop redraws it. It has no thread of its own, which would compete with the loop for the GIL.
    """

    def __init__(self, step: int, total: int | None, *, visible: bool) -> None:
        self._visible, self._total, self._bar = visible, total, None
        if visible and sys.stderr.isatty():
            from rich import console, progress

            self._bar = progress.Progress(
                progress.BarColumn(bar_width=20),
                progress.MofNCompleteColumn(),
                progress.TimeRemainingColumn(elapsed_when_finished=True),
                progress.TextColumn("{task.description}", markup=False),
                console=console.Console(stderr=True),
                auto_refresh=False,
                redirect_stdout=sys.stdout.isatty(),
            )
            self._task = self._bar.add_task("", total=total, completed=step)
            self._bar.start()

    def advance(self, step: int) -> None:
        if self._bar:
            self._bar.update(self._task, completed=step, refresh=True)

    def report(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._bar:
            self._bar.update(self._task, description=describe(metrics))
        elif self._visible:
            of_total = f"/{self._total}" if self._total else ""
            print(f"step {step}{of_total}  {describe(metrics)}", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
