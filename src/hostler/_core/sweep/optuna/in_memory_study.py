"""The Optuna study that the sampler learns from and the pruner compares with.

A learning sampler sees failures as the worst trials, since Optuna's ignore them and go on drawing where they fail.
TPE sees only a sample, since its time grows with each trial that it gets.
"""

from __future__ import annotations

import bisect
import copy
import math
from collections import deque
from collections.abc import Container, Mapping, Sequence
from operator import attrgetter
from typing import Any, cast

import optuna
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from hostler._core.errors import naming
from hostler._core.sweep.journal import TrialHistory
from hostler._core.sweep.optuna.pruners import is_stateful
from hostler._core.sweep.spaces.data import decode, encode, plain

# Hyperband assigns its brackets by a hash of the study's name, so a seed repeats only under one name.
_STUDY_NAME = "hostler"

# The sample. TPE takes no more than 25 trials for its good ones.
_BEST, _FRONT, _LATEST, _SPREAD, _FAILURES = 25, 50, 125, 125, 50

_NUMBER = attrgetter("number")


class InMemoryStudy:
    """An Optuna study in memory, addressed by the numbers of the sweep's points. `Search` and its `Drawer` use it.

    `report` and `should_prune` may run on one thread while a draw or `tell` runs on another. Optuna's storage locks
    each access and replaces a trial on every change, so the pruner always sees consistent trials.
    """

    def __init__(
        self,
        directions: Sequence[optuna.study.StudyDirection],
        sampler: optuna.samplers.BaseSampler,
        pruner: optuna.pruners.BasePruner | None,
        history: SamplerHistory | None = None,
        warmup: int = 0,
    ) -> None:
        """With a `history`, the sampler sees the ended trials as that gives them."""
        self._storage = optuna.storages.InMemoryStorage()
        self._pruner, self._history, self._warmup = pruner, history, warmup
        self._study_id = self._storage.create_new_study(directions, _STUDY_NAME)
        self._samplers_view, self._pruners_view = _StorageForSampler(self._storage), _StorageWithEndings(self._storage)
        self._study, self._pruners_study = (
            optuna.Study(_STUDY_NAME, cast("optuna.storages.BaseStorage", view), sampler, pruner)
            for view in (self._samplers_view, self._pruners_view)
        )
        self._running: dict[int, int] = {}
        self._ended: dict[int, int] = {}  # Like `_running`, the storage's ids by the sweep's numbers.
        self._unseen: dict[int, int] = {}  # Those that were told, and are not in the history yet.
        self._told: dict[int, int] = {}  # Optuna's numbers by the sweep's.
        self.sampler_stopped = False

    def prepare_draw(self, withheld: int | None) -> None:
        """Show the sampler the trials that have been told. The withheld one is shown as if it were still running."""
        if self._history is None:
            return
        for number in self._unseen.keys() - {withheld}:
            self._history.add(self._storage.get_trial(self._unseen.pop(number)))
        running = [copy.copy(self._storage.get_trial(each)) for each in (self._running | self._unseen).values()]
        for trial in running:
            trial.state = TrialState.RUNNING
        self._samplers_view.shown = sorted([*self._history.for_sampler(), *running], key=lambda trial: trial.number)

    def rescore(self, values: Mapping[int, float]) -> None:
        if self._history:
            self._history.rescored = {self._told[number]: values[number] for number in values.keys() & self._told}

    def ended_sample(self) -> list[FrozenTrial]:
        """Return ended trials to learn failures from, or none if the sampler is not one that learns."""
        return self._history.sample() if self._history else []

    def begin_draw(self, number: int, sampler: optuna.samplers.BaseSampler) -> optuna.Trial:
        """Start a trial without parameters. If this number has one already, that is emptied."""
        self._study.sampler = sampler
        if number in self._running:
            self.go_back_to(number, optuna.trial.create_trial(state=TrialState.RUNNING))
            return optuna.Trial(self._study, self._running[number])
        trial = self._study.ask()
        self._running[number] = self._storage.get_trial_id_from_study_id_trial_number(self._study_id, trial.number)
        return trial

    def drawn(self, number: int) -> FrozenTrial:
        return copy.copy(self._storage.get_trial(self._running[number]))

    def go_back_to(self, number: int, earlier: FrozenTrial) -> None:
        """Give a trial the values of an earlier draw. Optuna has no call that takes a draw back."""
        trial = self._storage.get_trial(self._running[number])
        trial.params, trial.distributions = dict(earlier.params), dict(earlier.distributions)
        trial.user_attrs, trial.system_attrs = dict(earlier.user_attrs), dict(earlier.system_attrs)

    def attributes(self, number: int) -> dict[str, Any]:
        """Return what a space function and the sampler have stored, as it goes into the trial's record."""
        trial = self.drawn(number)
        with naming("the trial's attributes"):
            extras = {
                "user_attrs": encode(plain(trial.user_attrs)),
                "trial_attrs": encode(plain(trial.system_attrs)),
                "study_attrs": encode(plain(self._storage.get_study_system_attrs(self._study_id))),
            }
        return {key: extra for key, extra in extras.items() if extra}

    def hide_from_sampler(self, number: int) -> None:
        self._samplers_view.hidden.add(self.drawn(number).number)

    def restore(self, trial: TrialHistory, as_drawn: FrozenTrial) -> None:
        """Add a trial from before a resume, with its reports, as running."""
        self._running[trial.number] = self._storage.create_new_trial(self._study_id, as_drawn)
        if trial.record.get("outside"):
            self.hide_from_sampler(trial.number)
        for key, value in decode(trial.record.get("study_attrs", {})).items():
            self._storage.set_study_system_attr(self._study_id, key, value)
        if self._pruner is not None:
            for step, value in trial.usable_reports().items():
                self.report(trial.number, step, value)
                if is_stateful(self._pruner):
                    self.should_prune(trial.number, step)

    def report(self, number: int, step: int, value: float) -> None:
        self._storage.set_trial_intermediate_value(self._running[number], step, value)

    def should_prune(self, number: int, step: int) -> bool:
        if step < self._warmup:
            return False
        trial = self._storage.get_trial(self._running[number])
        return self._pruner is not None and bool(self._pruner.prune(self._pruners_study, trial))

    def show_end_to_pruner(self, number: int, state: TrialState, values: list[float] | None) -> None:
        """Let the pruner compare with a trial that has ended, while its `tell` still waits for the sampler."""
        ended = copy.copy(self._storage.get_trial(self._running[number]))
        ended.state, ended.values = state, values
        self._pruners_view.ended[ended.number] = ended
        self._ended[number] = self._running[number]

    def show_reports_to_pruner(self, number: int, reports: Mapping[int, float]) -> None:
        """Let the pruner compare with the reports of a trial that has ended, which Optuna would no longer take."""
        own_number = self._storage.get_trial_number_from_id(self._ended[number])
        # In this order, since `tell` moves the ending from the first to the second.
        ended = copy.copy(self._pruners_view.ended.get(own_number) or self._storage.get_trial(self._ended[number]))
        ended.intermediate_values = dict(reports)
        self._pruners_view.with_late_reports[own_number] = ended

    def tell(self, number: int, state: TrialState, values: list[float] | None) -> None:
        trial_id = self._ended[number] = self._running.pop(number)
        trial = self._storage.get_trial(trial_id)
        self._samplers_view.shown, self._told[number] = None, trial.number
        if self._history and trial.number not in self._samplers_view.hidden:
            self._unseen[number] = trial_id
        try:
            self._study.tell(trial.number, values if state == TrialState.COMPLETE else None, state)
        except RuntimeError as error:
            # An exhaustive sampler says that it is done by calling `Study.stop`, which raises under `tell`.
            if "Study.stop" not in str(error):
                raise
            self.sampler_stopped = True
        finally:
            self._pruners_view.ended.pop(trial.number, None)


class _StorageForSampler:
    """A storage that lists only the trials which the sampler is to learn from."""

    def __init__(self, storage: optuna.storages.BaseStorage) -> None:
        self._storage = storage
        self.shown: list[FrozenTrial] | None = None  # In the place of the storage's own.
        self.hidden: set[int] = set()  # By Optuna's number.

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        trials = self._storage.get_all_trials(study_id, False, states) if self.shown is None else self.shown
        trials = [
            each for each in trials if (states is None or each.state in states) and each.number not in self.hidden
        ]
        return copy.deepcopy(trials) if deepcopy else trials

    def __getattr__(self, name: str) -> Any:
        return getattr(self._storage, name)


class _StorageWithEndings:
    """A storage in which some trials have ended already. Only Optuna's `tell` may end them in the storage itself."""

    def __init__(self, storage: optuna.storages.BaseStorage) -> None:
        self._storage = storage
        self.ended: dict[int, FrozenTrial] = {}  # By Optuna's number.
        self.with_late_reports: dict[int, FrozenTrial] = {}

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        if not (ended := self.ended.copy() | self.with_late_reports):
            return self._storage.get_all_trials(study_id, deepcopy, states)
        trials = (ended.get(trial.number, trial) for trial in self._storage.get_all_trials(study_id, deepcopy))
        return [trial for trial in trials if states is None or trial.state in states]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._storage, name)


class SamplerHistory:
    """Collects ended trials, on the sampler's thread. What it gives does not depend on the order of their ends."""

    def __init__(self, directions: Sequence[StudyDirection], is_like_tpe: bool) -> None:
        """A sampler like TPE needs only a sample, and learns from pruned trials."""
        self._signs = [-1 if direction == StudyDirection.MAXIMIZE else 1 for direction in directions]
        self._is_like_tpe = is_like_tpe
        self._ended: list[FrozenTrial] = []
        self._best: list[FrozenTrial] = []
        self._failed: deque[FrozenTrial] = deque(maxlen=_FAILURES)
        self.rescored: dict[int, float] = {}  # In the place of the values that were told, by Optuna's number.

    def add(self, trial: FrozenTrial) -> None:
        bisect.insort(self._ended, trial, key=_NUMBER)
        if trial.state == TrialState.FAIL:
            self._failed.append(trial)
        elif trial.values and len(self._signs) == 1:
            bisect.insort(self._best, trial, key=self._rank)
            del self._best[_BEST:]
        elif trial.values and not any(self._is_as_good(other, trial) for other in self._best):
            self._best = [*(other for other in self._best if not self._is_as_good(trial, other)), trial]

    def sample(self) -> list[FrozenTrial]:
        """Return all trials while they are few. Later: the best, the latest, failures, and a share of the rest."""
        older = self._ended[:-_LATEST]
        spread = older[:: math.ceil(len(older) / _SPREAD) or 1]
        best = self._best[:: math.ceil(len(self._best) / _FRONT) or 1]
        chosen = {trial.number: trial for trial in (*spread, *self._ended[-_LATEST:], *best, *self._failed)}
        return [chosen[number] for number in sorted(chosen)]

    def for_sampler(self) -> list[FrozenTrial]:
        trials = self.sample() if self._is_like_tpe else list(self._ended)
        trials = list(map(self._with_present_value, trials))
        scores = [trial.values for trial in trials if trial.state == TrialState.COMPLETE]
        if not self._failed or not scores:
            return trials
        worst = [sign * _beyond([sign * values[i] for values in scores]) for i, sign in enumerate(self._signs)]
        return [self._as_the_worst(trial, worst) if trial.state == TrialState.FAIL else trial for trial in trials]

    def _with_present_value(self, trial: FrozenTrial) -> FrozenTrial:
        if trial.state == TrialState.COMPLETE and trial.number in self.rescored:
            trial = copy.copy(trial)
            trial.values = [self.rescored[trial.number]]
        return trial

    def _as_the_worst(self, failed: FrozenTrial, values: list[float]) -> FrozenTrial:
        trial = copy.copy(failed)
        if self._is_like_tpe and len(values) == 1:  # Any complete trial would rank above the pruned ones.
            trial.state, trial.intermediate_values = TrialState.PRUNED, {}
        else:
            trial.state, trial.values = TrialState.COMPLETE, values
        return trial

    def _rank(self, trial: FrozenTrial) -> tuple[float, float, int]:
        """Return a sort key that ranks as TPE does: complete trials first, and then those that were pruned latest."""
        reached = math.inf if trial.state == TrialState.COMPLETE else trial.last_step or 0
        return -reached, self._signs[0] * trial.values[0], trial.number

    def _is_as_good(self, one: FrozenTrial, other: FrozenTrial) -> bool:
        return all(sign * a <= sign * b for sign, a, b in zip(self._signs, one.values, other.values, strict=True))


def _beyond(costs: Sequence[float]) -> float:
    """Return a cost that is a little worse than all of these."""
    return max(costs) + (0.1 * max(costs) - 0.1 * min(costs) or 1)
