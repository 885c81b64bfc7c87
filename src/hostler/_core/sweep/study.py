"""The sweep's interface to Optuna: ask for trials, report their metrics, and tell how they ended.

Nothing here touches a process or the run folder. Optuna is slow to import, so it and `sweep.optuna` are imported on
first use.
"""

from __future__ import annotations

import secrets
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from hostler._core.errors import UsageError
from hostler._core.job.job import Job
from hostler._core.sweep.journal import SweepState, TrialHistory, params_of, score
from hostler._core.sweep.points import OTHER_ARGUMENTS, TrialRecord
from hostler._core.sweep.settings import LISTING_SAMPLERS
from hostler._core.sweep.spaces import EarlyTerminate, SpaceFunction, Spaces
from hostler._core.sweep.spaces.data import encode
from hostler._core.sweep.spaces.kinds import Shaped, leaves
from hostler._core.sweep.spaces.listing import ablation_points, on_grid, point_at
from hostler._core.sweep.spaces.parsing import parse_point
from hostler._core.sweep.spaces.relations import count_points

if TYPE_CHECKING:
    import optuna

    from hostler._core.sweep.optuna.database_copy import DatabaseCopy
    from hostler._core.sweep.optuna.in_memory_study import InMemoryStudy
    from hostler._core.sweep.settings import SweepLimits
    from hostler._core.sweep.spec import SweepSpec

Defer = Callable[[Callable[[], None]], None]

# From this point on TPE draws while the point before still runs, since one more result then changes little.
_DRAW_AHEAD_FROM = 100


def _to_stderr(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _call_now(work: Callable[[], None]) -> None:
    work()


class Search:
    """One sweep's sampler and pruner. To resume, give it the same arguments and the trials so far.

    Its trials are Optuna's, and so are points: under `--seeds`, each stands for several of the sweep's trials.
    `size` is the number of points that a grid leaves to this sweep, if that is known. `sampler` is the sampler's name.

    `SweepLoop` calls `ask` on the sampler's thread, and the rest on the launcher's loop. No lock is held while the
    sampler or a space function runs, so a slow `ask` does not delay `report`. The threads share Optuna's in-memory
    storage, which is locked for one read or write at a time, and dicts in which they change different trials' entries.
    """

    def __init__(
        self,
        spaces: Spaces | SpaceFunction,
        *,
        sampler: str | optuna.samplers.BaseSampler | None = None,
        pruner: str | optuna.pruners.BasePruner | EarlyTerminate | None = None,
        directions: Sequence[str] = ("minimize",),
        seed: int | None = None,
        history: Iterable[TrialHistory] = (),
        warmup: int = 0,
        enqueued: Sequence[str] = (),
        may_repeat: bool = True,
        storage: str | None = None,
        name: str = "sweep",
        warn: Callable[[str], None] = _to_stderr,
    ) -> None:
        """With `may_repeat`, a sampler that has tried every point goes on with repeats. Otherwise the search ends."""
        _silence_optuna()
        from optuna.samplers import BaseSampler

        from hostler._core.sweep.optuna import auto, distributions, drawing, pruners, samplers

        self._directions = _checked(directions)
        objectives = len(self._directions)
        self._seed = secrets.randbits(64) if seed is None else seed
        self._pruner = pruners.make_pruner(pruner, objectives, warmup)
        self._warmup, self._may_repeat, self._warn = warmup, may_repeat, warn
        self.prunes = self._pruner is not None
        self.compares_trials = self._pruner is not None and pruners.compares_trials(self._pruner)
        self._is_pruner_stateful = self._pruner is not None and pruners.is_stateful(self._pruner)
        self._sampler_for = samplers.sampler_for_trial
        self._own_sampler = sampler if isinstance(sampler, BaseSampler) else None
        self.sampler = (
            type(sampler).__name__ if self._own_sampler else samplers.sampler_name(sampler, spaces, objectives)
        )
        if sampler is None and self.sampler == "tpe" and isinstance(self._pruner, auto.AutoPruner):
            self.sampler = samplers.FOR_AUTO_PRUNER
        self._function: SpaceFunction | None = spaces if callable(spaces) else None
        self._spaces: Spaces = {} if callable(spaces) else spaces
        for parameter, space in leaves(self._spaces):
            if isinstance(space, Shaped) and space.shape == "beta":
                samplers.require(f"{parameter}: the beta distribution", "scipy")

        self.size: int | None = None
        self._grid: samplers.GridSampler | None = None
        self._ablated: list[Any] | None = None  # The parameters of an ablation's points.
        if self.sampler == "ablation":
            self._spaces = on_grid(self._spaces)
            self._grid = samplers.AblationSampler(self._spaces)
            self._ablated = [encode(point_at(self._spaces, each)[0]) for each in ablation_points(self._spaces)]
            self.size = len(self._ablated)
        elif self.sampler == "grid":
            self._spaces = on_grid(self._spaces)
            self._grid = samplers.GridSampler(self._spaces)
            self.size = None if self._function else count_points(self._spaces)
        self._converter = distributions.TrialConverter(self._spaces, objectives)
        self._drawer = drawing.Drawer(self._function or self._spaces, self._converter.searched)

        self._for_sampler: Defer = _call_now
        self._for_database: Defer = _call_now
        self._next_number = 0
        self._has_run_out = False
        self._running: dict[int, TrialHistory] = {}
        needs_history = self._pruner is not None or self.sampler not in ("random", *LISTING_SAMPLERS)
        self._study = self._new_study() if needs_history else None
        earlier = sorted(history, key=lambda trial: trial.number)
        self._restore(earlier)
        done = {trial.record.get("enqueued") for trial in earlier}
        self._enqueued = deque(text for text in dict.fromkeys(enqueued) if text not in done)
        self._database: DatabaseCopy | None = None
        if storage is not None:
            self.open_database(storage, name, earlier)

    def open_database(self, url: str, name: str, history: Sequence[TrialHistory]) -> None:
        """Copy the search to a database from now on, after the trials so far. No draw may be under way."""
        from hostler._core.sweep.optuna.database_copy import DatabaseCopy

        shown = [self._converter.for_display(trial) for trial in history]
        self._database = DatabaseCopy(url, name, self._directions, shown, self._warn)

    def defer_slow_work(self, for_sampler: Defer, for_database: Defer) -> None:
        """From now on, give what may be slow to two queues that keep its order. `ask` must run in the first."""
        self._for_sampler, self._for_database = for_sampler, for_database

    @property
    def has_database(self) -> bool:
        return self._database is not None

    @property
    def enqueued_left(self) -> int:
        return len(self._enqueued)

    @property
    def may_draw_ahead(self) -> bool:
        """Whether the next point may be drawn before a slot is free. It is then the same point as it would be later."""
        return self.sampler == "tpe" and self._next_number >= _DRAW_AHEAD_FROM

    def ask(self) -> tuple[int, dict[str, Any]] | None:
        """Return a new trial's number and parameters, or None if there are no more points."""
        # Where no history is needed, each trial has a study of its own, which is dropped at once.
        study, number = self._study or self._new_study(), self._next_number
        study.prepare_draw(withheld=number - 1 if self.may_draw_ahead else None)
        record = self._draw_enqueued(study, number)
        if record is None and not (self._has_run_out or study.sampler_stopped):
            record = self._draw(study, number)
            self._has_run_out = record is None
        if record is None:
            return None
        if record.get("outside"):
            study.hide_from_sampler(number)
        self._note_point(record)
        self._next_number += 1
        self._running[number] = TrialHistory(record)
        if self._database:
            self._for_database(partial(self._database.add, self._converter.for_display(self._running[number])))
        return number, params_of(record)

    def take_drawn(self, record: TrialRecord) -> None:
        """Add a running trial that another process has drawn. No draw may be under way in this one."""
        self._restore([trial := TrialHistory(record)])
        if record.get("enqueued") in self._enqueued:
            self._enqueued.remove(record["enqueued"])
        if self._database:
            self._for_database(partial(self._database.add, self._converter.for_display(trial)))

    def record(self, number: int) -> TrialRecord:
        """Return a running trial's record, which the caller must write to the journal before the next `ask`."""
        return self._running[number].record

    def running(self) -> list[tuple[int, dict[str, Any]]]:
        """Return the trials that were asked for and not yet told. After a resume, these are the ones to run again."""
        return [(number, params_of(trial.record)) for number, trial in self._running.copy().items()]

    def report(self, number: int, step: int, value: object, *, is_elsewhere: bool = False) -> bool:
        """Record a running trial's metric at a step, and return whether to prune the trial.

        Of a trial that `is_elsewhere`, another process decides that.
        """
        usable = score(value, 1)
        if usable is None or step < 0 or number not in self._running:
            return False
        if self._database:
            self._for_database(partial(self._database.report, number, step, usable[0]))
        trial = self._running[number]
        # Only the furthest report is kept here: it is the value of a pruned trial.
        if step >= max(trial.usable_reports(), default=0):
            self._running[number] = replace(trial, reports={step: usable[0]})
        if self._study is None or self._pruner is None:
            return False
        self._study.report(number, step, usable[0])
        return (self._is_pruner_stateful or not is_elsewhere) and self._study.should_prune(number, step)

    def report_late(self, number: int, reports: Mapping[int, float]) -> None:
        """Give the pruner the reports of a point whose first trial has ended since this search was made."""
        if number in self._running:
            for step, value in reports.items():
                self.report(number, step, value)
        elif self._study:
            self._study.show_reports_to_pruner(number, {step: value for step, value in reports.items() if step >= 0})

    def tell(self, number: int, status: str, values: object = None) -> list[float] | None:
        """End a trial as succeeded, stopped (it keeps its values), pruned or failed.

        Return its score, or None if it has none and so can never be the best.
        """
        trial = replace(self._running[number], status=status, values=values)
        if not trial.ended:
            raise ValueError(f"a trial cannot end as {status!r}")
        del self._running[number]
        state, result = self._converter.state_and_values(trial)
        if self._study:
            self._study.show_end_to_pruner(number, state, result)
            self._for_sampler(partial(self._study.tell, number, state, result))
        if self._database:
            self._for_database(partial(self._database.finish, self._converter.for_display(trial)))
        return None if status == "pruned" else result

    def rescore(self, values: Mapping[int, float]) -> None:
        """Replace the values of trials that have been told. A rank changes whenever another trial ends."""
        if self._study:
            self._for_sampler(partial(self._study.rescore, values))

    def close(self) -> None:
        if self._database:
            self._database.close()

    def _draw_enqueued(self, study: InMemoryStudy, number: int) -> TrialRecord | None:
        while self._enqueued:
            text = self._enqueued.popleft()
            sampler = self._random_sampler() if self._grid else self._next_sampler()
            try:
                record = self._drawer.propose_given(study, number, sampler, parse_point(text))
            except UsageError as error:  # Only a space function can refuse a point this late.
                self._warn(f"--enqueue '{text}' is left out: {error}")
                continue
            if self._drawer.is_tried(record):
                self._warn(f"--enqueue '{text}' is left out, since that point has been tried")
                continue
            if record.get("outside"):
                self._warn(f"--enqueue '{text}' is outside the spaces: it runs, but the sampler does not learn from it")
            return record | {"enqueued": text}
        return None

    def _draw(self, study: InMemoryStudy, number: int) -> TrialRecord | None:
        from optuna.samplers import GridSampler

        if self._grid:
            while not self._grid.finished:
                record = self._drawer.propose(study, number, self._grid)
                record["dials"] = self._grid.advance()  # The grid index, under its name in old journals.
                if not self._drawer.is_tried(record):
                    return record
            return None
        if isinstance(self._own_sampler, GridSampler):
            # It gives trial N point N, and starts to repeat itself when it has no more.
            record = self._drawer.propose(study, number, self._own_sampler)
            return record if record.get("trial_attrs", {}).get("grid_id", number) == number else None
        untried = self._drawer.propose_untried(study, number, self._next_sampler(), self._random_sampler)
        if untried is None and self._may_repeat:
            return self._drawer.propose(study, number, self._next_sampler())
        return untried

    def _note_point(self, record: TrialRecord) -> None:
        if str(record.get("outdated")).startswith(OTHER_ARGUMENTS):
            return  # With this sweep's arguments it has not been tried.
        is_new, is_outside = not self._drawer.is_tried(record), bool(record.get("outside"))
        if self._ablated is not None and record["params"] not in self._ablated:
            is_outside = True
        if self.size is not None and "from" in record:
            self.size -= is_new and not is_outside
        elif self.size is not None:
            self.size += is_outside
        self._drawer.note_tried(record)

    def _restore(self, earlier: Sequence[TrialHistory]) -> None:
        for trial in earlier:
            self._note_point(trial.record)
            if not trial.ended:
                self._running[trial.number] = trial
            if self._study:
                self._study.restore(trial, self._converter.for_sampler(trial.record))
                if trial.ended:
                    self._study.tell(trial.number, *self._converter.state_and_values(trial))
        if not earlier:
            return
        self._next_number = earlier[-1].number + 1
        if self._grid and (on_grid := [trial.record["dials"] for trial in earlier if "dials" in trial.record]):
            self._grid.continue_after(on_grid[-1])
        if self._own_sampler:
            # With its first seed, it would draw the first trials again.
            self._own_sampler.reseed_rng()

    def _next_sampler(self) -> optuna.samplers.BaseSampler:
        own = self._own_sampler or self._grid
        return own or self._sampler_for(self.sampler, self._seed, self._next_number, self._warmup)

    def _random_sampler(self) -> optuna.samplers.BaseSampler:
        return self._sampler_for("random", self._seed, -2 - self._next_number)  # Apart from the sampler's own draws.

    def _new_study(self) -> InMemoryStudy:
        from hostler._core.sweep.optuna.in_memory_study import InMemoryStudy, SamplerHistory
        from hostler._core.sweep.optuna.samplers import LEARNING

        history = (
            SamplerHistory(self._directions, self.sampler not in ("cmaes", "gp")) if self.sampler in LEARNING else None
        )
        return InMemoryStudy(self._directions, self._next_sampler(), self._pruner, history, self._warmup)


def describe_search(sampler: str) -> str:
    return "an ablation" if sampler == "ablation" else f"a {sampler} search"


def open_search(
    job: Job,
    spec: SweepSpec,
    limits: SweepLimits,
    state: SweepState,
    say: Callable[[str], None],
    with_storage: bool = True,
    default_seed: int | None = None,
) -> Search:
    """Return a sweep's search, where its trials so far have left it."""
    options = spec.options
    return Search(
        spec.searched,
        sampler=options.sampler,
        pruner=options.pruner,
        directions=spec.directions,
        seed=default_seed if job.settings.seed is None else job.settings.seed,
        history=state.histories(),
        warmup=options.pruner_warmup,
        enqueued=limits.enqueue,
        may_repeat=not (options.seeds or options.from_ or options.across),
        storage=limits.storage if with_storage else None,
        name=state.folder.name,
        warn=lambda text: say(f"warning: {text}"),
    )


def place_in_spaces(
    spaces: Spaces | SpaceFunction, sampler: object, objectives: int, records: Iterable[TrialRecord]
) -> list[TrialRecord]:
    """Return the sampler's part of the records of another sweep's trials, as a search of these spaces needs it."""
    _silence_optuna()
    from hostler._core.sweep.optuna.drawing import in_these_spaces
    from hostler._core.sweep.optuna.samplers import sampler_name

    if (
        not callable(spaces)
        and isinstance(sampler, str | None)
        and sampler_name(sampler, spaces, objectives) in LISTING_SAMPLERS
    ):
        spaces = on_grid(spaces)
    return [in_these_spaces(spaces, record) for record in records]


def build_study(
    spaces: Spaces | SpaceFunction,
    history: Iterable[TrialHistory],
    *,
    directions: Sequence[str] = ("minimize",),
    name: str = "sweep",
) -> optuna.Study:
    """Return an Optuna study with every trial so far. For a space function, `spaces` may be empty."""
    _silence_optuna()
    import optuna

    from hostler._core.sweep.optuna.distributions import TrialConverter

    histories = sorted(history, key=lambda trial: trial.number)
    if any("dials" in trial.record for trial in histories) and not callable(spaces):
        spaces = on_grid(spaces)
    converter = TrialConverter(spaces, len(directions))
    study = optuna.create_study(study_name=name, directions=_checked(directions))
    study.add_trials(map(converter.for_display, histories))
    return study


def _checked(directions: Sequence[str]) -> list[optuna.study.StudyDirection]:
    from optuna.study import StudyDirection

    if not directions or not set(directions) <= {"minimize", "maximize"}:
        raise UsageError(f"the directions are {directions!r}; give minimize or maximize for each objective")
    return [StudyDirection[direction.upper()] for direction in directions]


def _silence_optuna() -> None:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
