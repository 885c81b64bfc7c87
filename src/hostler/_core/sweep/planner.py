"""Which trials a sweep runs for its points, and when. It is a state machine without I/O, which `SweepLoop` drives."""

from __future__ import annotations

import bisect
from collections.abc import Iterable

from hostler._core.protocol.events import TrialEndedEvent
from hostler._core.sweep.journal import SweepState
from hostler._core.sweep.points import JournalEntry, Result, Standing, TrialRecord, costs, is_beaten, ranks_over_tasks


class Planner:
    """Turns drawn points into trials, one for each seed and task, and ended trials into the results of points.

    It keeps only what can still matter: results with trials to come, and the best.
    """

    def __init__(self, state: SweepState, prunes: bool, keep_best: int | None = None) -> None:
        self._seeds, self._directions, self._prunes, self._keep_best = state.seeds, state.directions, prunes, keep_best
        self._tasks = state.tasks
        self._ended: list[Result] = []  # Only with tasks, where a point's rank depends on all others.
        self._next_number = max(state.entries, default=-1) + 1
        self._open: dict[tuple[int, bool], Result] = {}
        self._result_of: dict[int, Result] = {}  # By the number of each trial that has not ended.
        self._leaders: list[Result] = []  # Ended results, the best first.
        self._candidates: list[Result] = []  # For the final, likewise.
        self._finalists: set[int] = set()
        self._beaten: list[Result] = []
        self.points_drawn = 0  # By this sweep, and not by an earlier one.
        self._trials_added = sum(not entry.is_elsewhere for entry in state.entries.values())
        for result in (each for each in state.results() if not each.first.outdated):
            self.points_drawn += not result.is_final and "from" not in result.first.record
            self._begin(result)
            self._result_of |= {number: result for number, entry in result.entries.items() if not entry.has_ended}
            self._close_if_ended(result)

    @property
    def best(self) -> Result | None:
        return self._leaders[0] if self._leaders else None

    @property
    def is_idle(self) -> bool:
        """Whether every point so far has its result."""
        return not self._open

    def trials_in_all(self, points: int) -> int:
        """Return how many trials this sweep comes to with so many points of its own, if no more are pruned."""
        undrawn = max(points - self.points_drawn, 0)
        count = self._trials_added + undrawn * len(self._seeds.of_stage(False)) * len(self._tasks.values)
        count += sum(len(result.missing) for result in self._open.values())
        unknown = undrawn + sum(not result.is_final for result in self._open.values())
        known = sum(each.point not in self._finalists for each in self._candidates)
        return count + min(known + unknown, self._seeds.finalists or 0) * (self._seeds.count or 0)

    def mean_ranks(self) -> dict[int, float]:
        """Return the mean rank over the tasks of each point that has ended."""
        return ranks_over_tasks(self._ended, self._directions[0])

    def unfinished(self) -> list[JournalEntry]:
        return [result.entries[number] for number, result in sorted(self._result_of.items())]

    def is_searching(self, number: int) -> bool:
        """Tell whether the pruner follows a trial. It follows only a point's first seed, and no finalist."""
        result = self._result_of[number]
        return not result.is_final and number == next(iter(result.entries))

    def add_point(self, point: TrialRecord) -> list[JournalEntry]:
        """Return the new trials of a point that has just been drawn."""
        self.points_drawn += 1
        return self._add_trials(self._begin(Result(point["number"], False, self._seeds, tasks=self._tasks)), point)

    def take_trial(self, entry: JournalEntry) -> bool:
        """Add a trial that another process has planned. Return whether it is the first of a newly drawn point."""
        number, is_final = entry.record["number"], bool(entry.record.get("finalist"))
        known = self._open.get((entry.point, is_final))
        result = known or self._begin(Result(entry.point, is_final, self._seeds, tasks=self._tasks))
        result.entries[number], self._result_of[number] = entry, result
        self._next_number, self._trials_added = number + 1, self._trials_added + 1
        self.points_drawn += (is_drawn := not (known or is_final))
        return is_drawn

    def trials_at_hand(self, points: int | None) -> int | None:
        """Return how many trials could run at once with so many points in all. None stands for any number."""
        if points is None:
            return None
        of_a_point = 1 if self._prunes else len(self._seeds.of_stage(False)) * len(self._tasks.values)
        return len(self._result_of) + max(points - self.points_drawn, 0) * of_a_point

    def missing_trials(self) -> list[JournalEntry]:
        """Return new trials for the seeds that are due and have none, as after a first seed that was not pruned."""
        return [entry for result in self._open.values() for entry in self._add_trials(result, result.record)]

    def final_trials(self) -> list[JournalEntry]:
        """When the search has ended: return the new trials of those finalists that have none yet."""
        chosen = [each for each in self._candidates if each.point not in self._finalists]
        results = [(self._begin(Result(each.point, True, self._seeds)), each.first.record) for each in chosen]
        return [entry for result, record in results for entry in self._add_trials(result, record)]

    def end_trial(self, ending: TrialEndedEvent) -> Result | None:
        """Return the trial's result if that has now ended."""
        result = self._result_of.pop(ending["number"])
        result.entries[ending["number"]].end(ending)
        return result if self._close_if_ended(result) else None

    def take_beaten(self) -> list[JournalEntry]:
        """Return the trials that `--keep-best` has no more use for, each only once."""
        beaten, self._beaten = self._beaten, []
        return [entry for result in beaten for entry in result.entries.values() if not entry.is_elsewhere]

    def _begin(self, result: Result) -> Result:
        self._open[result.point, result.is_final] = result
        if result.is_final:
            self._finalists.add(result.point)
        return result

    def _add_trials(self, result: Result, point: TrialRecord) -> list[JournalEntry]:
        missing = result.missing
        if self._prunes and not result.is_final and not (result.entries and result.first.has_ended):
            missing = [] if result.entries else missing[:1]
        added = []
        for task, seed in missing:
            record = self._tasks.with_task({**point, "number": self._next_number}, task)
            if seed is not None or self._tasks:
                record["point"] = result.point
                record.pop("from", None)
            if seed is not None:
                record |= {"seed": seed} | ({"finalist": True} if result.is_final else {})
            added.append(JournalEntry(record))
            result.entries[self._next_number], self._result_of[self._next_number] = added[-1], result
            self._next_number += 1
            self._trials_added += 1
        return added

    def _close_if_ended(self, result: Result) -> bool:
        if not result.has_ended:
            return False
        del self._open[result.point, result.is_final]
        if self._tasks:
            self._ended.append(result)
            return True
        if result.standing == Standing.SEARCH_ONLY:
            self._candidates = _distinct(self._ranked_in(self._candidates, result))[: self._seeds.finalists]
        if result.scores:
            self._leaders = self._ranked_in(self._leaders, result)
            self._drop_followers()
        elif self._keep_best and result.status != "succeeded":  # One that cannot be ranked is not known to be worse.
            self._beaten.append(result)
        return True

    def _ranked_in(self, results: list[Result], new: Result) -> list[Result]:
        bisect.insort(results, new, key=lambda result: result.rank(self._directions))
        return results

    def _drop_followers(self) -> None:
        most = self._keep_best or 1
        if self._leaders[:most][-1].standing != Standing.COMPLETE:
            most += self._seeds.finalists or 0  # If finalists fail, the next points of the search are the best.
        kept = self._leaders[:most]
        for result in self._leaders[len(kept) :]:
            others = (costs(each.means or [], self._directions) for each in kept)
            own = costs(result.means or [], self._directions)
            if self._keep_best and len(own) > 1 and not is_beaten(own, others):
                kept.append(result)  # It is on the Pareto front.
            elif self._keep_best:
                self._beaten.append(result)
        self._leaders = kept


def _distinct(results: Iterable[Result]) -> list[Result]:
    """Leave out repeats of a point, which a sweep without seeds may have run."""
    first: dict[str, Result] = {}
    for result in results:
        first.setdefault(repr(result.first.record["params"]), result)
    return list(first.values())
