"""Find one trial's objective: in its result, in what it logs, or in what it prints.

A pruner that was given no `--metric` follows the logged metric that the results turn out to follow.
"""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal

from hostler._core.store.metric_log import MetricLog
from hostler._core.supervisor.metrics import Metrics, Source
from hostler._core.supervisor.scraping import PRINTED_FORMS, LossScraper
from hostler._core.sweep.directions import is_score
from hostler._core.sweep.scores import is_mean, score_of
from hostler._core.sweep.spaces import EarlyTerminate
from hostler._core.sweep.spec import SweepSpec

Curve = Sequence[tuple[int, float]]  # A metric's finite values, each with its step.

ENOUGH_TRIALS = 5  # To judge a metric by how it ranks them.

_RESULT = "result"  # As a `--metric`, it overrules one among the defaults.
_KEPT_TRIALS = 20
_LEAST_AGREEMENT = 0.6  # For that many, as Kendall's tau: four of five pairs are in the order of their results.


@dataclass(frozen=True)
class Printed:
    """What some lines of output have: an objective's values, or with no index, news of the training's loss."""

    index: int | None
    values: Sequence[float]
    replaces_earlier: bool = False  # Those turn out to have been of a similar name.


class Objective:
    """Collects one trial's objective while it runs. `SweepLoop` calls it on the loop."""

    def __init__(
        self,
        spec: SweepSpec,
        on_value: Callable[[int, float], None],
        earlier: Mapping[int, float] | None = None,
        *,
        may_follow: Literal["first", "only", "none"] = "first",
    ) -> None:
        """`on_value` gets each step and value of the metric that is followed; `earlier` are those before a resume.

        If no option names that metric, `may_follow` says which logged one is taken for it: the first, one that is
        logged alone, or none. While there is none, all are kept in `curves`.
        """
        self.curves: dict[str, list[tuple[int, float]]] = {}
        self._may_follow = may_follow
        self._names: Sequence[str] = spec.options.metric
        self._count = len(spec.directions)
        # W&B's iterations are logged values, whatever their steps.
        self._counts_steps = isinstance(spec.options.pruner, EarlyTerminate)
        self._on_value, self._reported = on_value, len(earlier or ())
        self._best = (max if spec.directions[0] == "maximize" else min) if spec.options.score == "best" else None
        self._score = spec.options.score or "last"
        self._best_earlier = self._best(earlier.values()) if self._best and earlier else None
        self.last_printed: dict[str, float] = {}
        self.is_from_result = False  # Known after `final`.
        self.scrapers = spec.scrapers()
        self._followed: str | None = self._names[0] if self._names else None
        self._logged: dict[str, float] = {}
        self._captured: dict[str, float] = {}
        self._printed: dict[int, float] = {}
        self._remembered: Mapping[str, Any] = {}  # The last values of the trial's earlier launches.
        self._lost: set[str] = set()  # The losses that have become NaN since the objective's last value.
        self._loss_scraper = LossScraper()
        self._reporting: Source | None = None  # The source whose values the pruner gets.

    def remember(self, metrics: Mapping[str, Any]) -> None:
        """Fall back on what was recorded before a resume. A training that had ended logs nothing again."""
        self._remembered = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
        self._remembered = {k: v for k, v in self._remembered.items() if k in self._names or not k.startswith("loop/")}

    def on_metrics(self, metrics: Metrics) -> None:
        values = metrics.values
        numbers = {name: value for name, value in values.items() if isinstance(value, int | float)}
        if metrics.rank != 0:
            return
        if metrics.source == "loop":  # These are an objective only when named.
            numbers = {name: value for name, value in numbers.items() if name in self._names}
            metrics = metrics._replace(source="captured")
        if numbers.keys() & set(self._names):
            self._lost.clear()
        for name, value in numbers.items():
            if "loss" in name and value != value and not numbers.keys() & set(self._names):
                self._lost.add(name)
            elif self._lost:
                self._lost.discard(name)
        if metrics.source == "captured":
            self._captured |= {name: self._kept(self._captured.get(name), v) for name, v in numbers.items()}
        else:
            self._logged |= {name: self._kept(self._logged.get(name), v) for name, v in numbers.items()}
            if self._followed is None and not self.scrapers:
                self._choose_or_keep(metrics, numbers)
        if self._followed in numbers and not (metrics.details and metrics.details["source"] == "summary"):
            self._report(metrics.source, metrics.step, numbers[self._followed])

    def follow(self, name: str) -> Curve:
        """Pass on this metric's values from now on, unless another's are. Return those that were kept so far."""
        if self._followed is not None:
            return ()
        self._followed, kept, self.curves = name, self.curves.get(name, []), {}
        self._reported += len(kept)
        return kept

    def find_in(self, lines: bytes) -> list[Printed]:
        """On a reader thread: return what `on_printed` is to get of these lines."""
        found = []
        for part in lines.split(b"\n") if self._loss_scraper.may_matter(lines) else [lines]:
            own = []
            for index, scraper in enumerate(self.scrapers):
                before = scraper.qualifier
                if values := scraper.feed(part):
                    own.append(Printed(index, values, before not in (None, scraper.qualifier)))
            loss = self._loss_scraper.feed(part)
            found += own or ([] if loss is None else [Printed(None, [loss])])
        return found

    def on_printed(self, printed: Printed) -> None:
        index, values = printed.index, printed.values
        if index is None:
            (self._lost.add if math.isnan(values[0]) else self._lost.discard)("its printed loss")
            return
        self._lost.clear()
        if printed.replaces_earlier:
            self._printed.pop(index, None)
        for value in values:
            self._printed[index] = self._kept(self._printed.get(index), value)
        self.last_printed[self._names[index] if self._names else "value"] = values[-1]
        if index == 0:
            for value in values:
                self._report("printed", None, value)

    def final(
        self, result: Any, scores: Sequence[float | None], log: MetricLog | None = None
    ) -> tuple[list[float] | None, str | None]:
        """Return the values; or None and why not, which is None too if the trial offered no objective at all.

        `--score mean:N` needs the trial's `log`.
        """
        found: list[Any]
        if self._names:
            returned = result if isinstance(result, Mapping) else {}
            if list(self._names) == [_RESULT] and _RESULT not in {*self._logged, *returned} and len(scores) == 1:
                returned = {} if scores[0] is None else {_RESULT: scores[0]}
            seen_values = {name: self._last_value(index, name) for index, name in enumerate(self._names)}
            if (self._best or log) and None not in seen_values.values():
                returned = {}  # What is returned is most often the last value.
            found = [returned.get(name, value) for name, value in seen_values.items()]
            if missing := [
                n for n, value in zip(self._names, found, strict=True) if value is None and n not in returned
            ]:
                seen = ", ".join([*returned, *self._logged, *self._captured][:12])
                hint = f", but has {seen}" if seen else f"; {PRINTED_FORMS}"
                return None, f'it neither logged nor printed "{missing[0]}"' + hint
            if problem := next(filter(None, (self._doubt(*each, returned) for each in enumerate(self._names))), None):
                return None, problem
        elif self.scrapers:
            if (last := self._last_value(0, "value")) is None:
                return None, "no line of its output matched --metric-regex"
            if problem := self._doubt(0, "value", {}):
                return None, problem
            found = [last]
        elif scores and None not in scores:
            found, self.is_from_result = list(scores), True
        elif result is None and len(self._logged) == 1:
            found = list(self._logged.values())
        elif result is None and not self._logged and len(self._captured) == 1:
            found = list(self._captured.values())
        elif result is None and not (self._logged or self._captured) and len(self._remembered) == 1:
            found = list(self._remembered.values())
        else:
            return None, None
        if len(found) != self._count:
            return None, f"it gave {len(found)} values for {self._count}; --directions min,max declares two objectives"
        if log and not self.is_from_result:
            names = self._names or (["value"] if self.scrapers else [*self._logged, *self._captured, *self._remembered])
            means = [score_of(log.values(name), self._score) for name in names]
            self.is_from_result = None in means[: len(found)]
            found = [last if mean is None else mean for last, mean in zip(found, means, strict=False)]
        if self._best_earlier is not None and not self.is_from_result and isinstance(found[0], int | float):
            found = [self._kept(self._best_earlier, found[0])]
        if bad := [value for value in found if not (isinstance(value, int | float) and math.isfinite(value))]:
            return None, f"its objective is {'not finite' if bad[0] is None else bad[0]}, and so no score"
        return [float(value) for value in found], None

    def score_behind(self, value: float) -> str | None:
        """Return the name of the metric that an unnamed objective is, if that is plainly one to maximize."""
        last = self._captured | self._logged
        names = [name for name, own in last.items() if math.isclose(own, value, rel_tol=1e-6)]
        if not self.is_from_result and is_mean(self._score):  # It is the only metric, but none of its values.
            names = list(self._logged or self._captured)
        may_be_chance = self.is_from_result and value.is_integer()
        return names[0] if names and all(map(is_score, names)) and not may_be_chance else None

    def _doubt(self, index: int, name: str, returned: Mapping[str, Any]) -> str | None:
        """Return why a metric's last value may not be the trial's score."""
        if name in returned:
            return None
        if self._lost and not self._best:
            return f"{min(self._lost)} became nan after its last {name}, which is so no score"
        is_printed = name not in self._logged and name not in self._captured
        if is_printed and (others := self.scrapers[index].ambiguous_names()):
            return (
                f"it printed {' and '.join(others[:3])}, and no plain {name}; name one, as in --metric '{others[-1]}'"
            )
        return None

    def _kept(self, old: float | None, new: float) -> float:
        """Return which of a metric's values counts: the newer, or under `--score best` the better finite one."""
        if self._best is None or old is None or not math.isfinite(old):
            return new
        return self._best(old, new) if math.isfinite(new) else old

    def _choose_or_keep(self, metrics: Metrics, numbers: Mapping[str, float]) -> None:
        # A name that is logged alone, with no value yet, is the one to follow.
        if list(metrics.values.values()) == [None]:
            self.follow(next(iter(metrics.values)))
        elif numbers and (self._may_follow == "first" or (self._may_follow == "only" and len(self._logged) == 1)):
            self.follow(next(iter(numbers)))
        else:
            for name, value in numbers.items():
                if math.isfinite(value):
                    curve = self.curves.setdefault(name, [])
                    curve.append((self._reported + len(curve) if metrics.step is None else metrics.step, value))

    def _last_value(self, index: int, name: str) -> float | None:
        """Return what was logged, else printed, else captured. A rounded printed value is replaced by the exact one."""
        printed, captured = self._printed.get(index), self._captured.get(name)
        if name in self._logged:
            return self._logged[name]
        if printed is None and captured is None:
            return self._remembered.get(name)
        has_similar_name = bool(self.scrapers[index].qualifier)
        if printed is None or (captured is not None and (has_similar_name or _rounds_to(captured, printed))):
            return captured
        return printed

    def _report(self, source: Source, step: int | None, value: float) -> None:
        """Pass a value to the pruner. Only one source is used, since each counts steps in its own way."""
        if self._reporting is None or source == "logged" or (source, self._reporting) == ("captured", "printed"):
            self._reporting = source
        if source != self._reporting:
            return
        self._reported += 1
        if self._count == 1 and math.isfinite(value):
            self._on_value(self._reported - 1 if step is None or self._counts_steps else step, value)


def _rounds_to(exact: float, printed: float) -> bool:
    if not (math.isfinite(exact) and math.isfinite(printed)):
        return False
    last_digit = Decimal(repr(printed)).normalize().as_tuple().exponent
    assert isinstance(last_digit, int)
    return abs(exact - printed) <= 0.5000001 * 10.0 ** min(last_digit, 0)


@dataclass(frozen=True)
class FinishedTrial:
    """A trial's result, and the curves that its chief logged, by name."""

    number: int
    result: float
    curves: Mapping[str, Curve]
    point: int = 0


class MetricFinder:
    """Compares finished trials' results with their metrics. `SweepLoop` calls it on the loop.

    The first metric logged would not do: under `--maximize` it is often a loss, and the best trials would be pruned.
    """

    def __init__(self, direction: str) -> None:
        self.trials: deque[FinishedTrial] = deque(maxlen=_KEPT_TRIALS)
        self._best = max if direction == "maximize" else min

    def add(self, trial: FinishedTrial) -> str | None:
        """Return the metric's name, if the trials so far tell it."""
        self.trials.append(trial)
        # A trial that logged nothing, such as one that gave up at once, is no evidence about any metric.
        trials = [each for each in self.trials if each.curves]
        names = [name for name in trial.curves if all(name in each.curves for each in trials)]
        equal = [name for name in names if all(self._is_result(each, name) for each in trials)]
        # Several may equal one result by chance.
        if len(equal) == 1 or (equal and len({each.result for each in trials}) > 1):
            return equal[0]
        if len(trials) < ENOUGH_TRIALS or not names:
            return None
        closest = max(names, key=lambda name: _agreement(trials, name))
        # With more trials, a lower agreement is enough.
        least = _LEAST_AGREEMENT * math.sqrt(ENOUGH_TRIALS / len(trials))
        return closest if _agreement(trials, closest) >= least else None

    def _is_result(self, trial: FinishedTrial, name: str) -> bool:
        """Tell whether the result is the metric's last or best value, to the precision of a float32."""
        values = [value for _, value in trial.curves[name]]
        return any(math.isclose(trial.result, value, rel_tol=1e-6) for value in (values[-1], self._best(values)))


def _agreement(trials: Sequence[FinishedTrial], name: str) -> float:
    """Return 1 if the metric's last values rank the trials as their results do, and -1 for the reverse."""
    signs = []
    for first, second in itertools.combinations(trials, 2):
        if first.result != second.result:
            ours, theirs = first.curves[name][-1][1], second.curves[name][-1][1]
            signs.append(0 if ours == theirs else 1 if (ours < theirs) == (first.result < second.result) else -1)
    return sum(signs) / len(signs) if signs else 0
