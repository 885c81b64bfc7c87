"""A run's metrics: reading them from a script's output, and recording each name only once."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from hostler._core.cluster.event_loop import EventLoop
from hostler._core.errors import UsageError
from hostler._core.protocol.events import Event, MetricsDetails, MetricsEvent
from hostler._core.store.events import pack_metrics
from hostler._core.store.tensorboard import TensorBoardWriter

# From `hostler.log`, from a hook into another library, or read from the chief's output.
Source = Literal["logged", "captured", "printed"]

_PRECEDENCE: dict[Source, int] = {"printed": 0, "captured": 1, "logged": 2}

STEP = "step"  # Beside other names, this one is their step.
PRINTED_FORMS = "it is read from `NAME: 0.31` or `NAME=0.31`, and other forms need --metric-regex"

_ESCAPE_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
# What may stand between the name and its number: `'loss': tensor([0.31])`, `loss = np.float32(0.31)`.
_SEPARATOR = r"""["']?[ \t]*[:=][ \t]*(?:[A-Za-z][\w.]{0,30}\(\[?)?["']?"""
_NUMBER = (
    r"[+-]?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d*)?|\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?"
    r"|(?i:nan|inf(?:inity)?)\b)"
)


class Metrics(NamedTuple):
    """Values that one rank reported at one step."""

    rank: int
    step: int | None
    values: dict[str, Any]
    source: Source
    details: MetricsDetails | None = None  # Of captured ones.


class MetricRecorder:
    """Writes one run's metrics to its events and its TensorBoard files. Its `Supervisor` calls it on the loop.

    A name that has come from a more exact source is no longer taken from another, so its curve has each point once.
    """

    def __init__(self, loop: EventLoop, record: Callable[[Event], None], tensorboard: Path) -> None:
        self._loop, self._record, self._tensorboard = loop, record, TensorBoardWriter(tensorboard)
        self._precedences: dict[str, int] = {}

    def has(self, name: str) -> bool:
        return name in self._precedences

    def add(self, metrics: Metrics) -> None:
        precedence = _PRECEDENCE[metrics.source]
        values = {k: v for k, v in metrics.values.items() if self._precedences.get(k, 0) <= precedence}
        if metrics.values and not values:
            return
        self._precedences |= dict.fromkeys(values, precedence)
        event: MetricsEvent = {
            "event": "metrics",
            "rank": metrics.rank,
            "step": metrics.step,
            "values": pack_metrics(values),
        }
        if metrics.source != "logged":
            event = {**event, "source": metrics.source, **(metrics.details or {})}
        self._record(event)
        if metrics.details and metrics.details["source"] == "summary":  # It is no point of a curve.
            return
        if not self._tensorboard.has_unwritten:
            self._loop.post(self.flush)  # After the metrics that have arrived with these.
        self._tensorboard.add(metrics.rank, metrics.step, values)

    def flush(self) -> None:
        self._tensorboard.flush()


class MetricScraper:
    """Finds `NAME: 0.31` or `NAME=0.31` in lines of output, or else what a regex captures.

    The launcher feeds it a chief's output, on a reader thread. It keeps no state between calls.
    """

    def __init__(self, metric: str | None, regex: str | None = None) -> None:
        self._group: int | str = 1
        self._required = ""
        if regex is not None:
            self._pattern = _compile(regex)
            named = [name for name in (metric, "value") if name and name in self._pattern.groupindex]
            self._group = named[0] if named else min(self._pattern.groups, 1)
        elif metric:
            name = re.escape(metric)
            # The name comes before its look-behinds, so that `re` can scan for it as a literal.
            # They keep `loss` from matching `val_loss`, `val/loss`, `val-loss` and `val.loss`.
            self._pattern = re.compile(rf"{name}(?<!\w{name})(?<!\w[/.-]{name}){_SEPARATOR}({_NUMBER})")
            self._required = metric
        else:
            raise UsageError("there is no metric to read from the output; give --metric or --metric-regex")

    def feed(self, lines: bytes) -> list[float]:
        """Return the values in complete lines. Only the last value of a line counts, since progress bars redraw."""
        text = lines.decode(errors="replace")
        if self._required not in text:
            return []
        found = (self._last_in(line) for line in text.split("\n") if self._required in line)
        return [value for value in found if value is not None]

    def _last_in(self, line: str) -> float | None:
        for drawing in reversed(line.split("\r")):
            for match in reversed(list(self._pattern.finditer(_ESCAPE_CODES.sub("", drawing)))):
                if number := re.fullmatch(_NUMBER, (match[self._group] or "").strip()):
                    return float(number[0].replace(",", ""))
        return None


def scrapers_by_name(names: Sequence[str], regex: str | None) -> dict[str, MetricScraper]:
    """Return the scrapers for `run --metric`. Without names, a pattern's groups give them, or else it is `value`."""
    groups = list(_compile(regex).groupindex) if regex else []
    if regex and len(names) > 1 and not set(names) <= set(groups):
        raise UsageError("with several metrics, --metric-regex needs a group (?P<NAME>...) for each --metric")
    if regex and not names:
        names = groups or ["value"]
    return {name: MetricScraper(name, regex) for name in names}


def printed_metrics(
    scrapers: Mapping[str, MetricScraper], lines: bytes
) -> Iterator[tuple[int | None, dict[str, float]]]:
    """Yield the step and the values of each line that has any."""
    for line in lines.split(b"\n"):
        values = {name: value for name, scraper in scrapers.items() for value in scraper.feed(line)}
        step = values.pop(STEP, math.nan) if len(scrapers) > 1 else math.nan
        if values:
            yield int(step) if math.isfinite(step) else None, values


def _compile(regex: str) -> re.Pattern[str]:
    try:
        return re.compile(regex)
    except (re.error, RecursionError, OverflowError) as error:
        raise UsageError(f"--metric-regex: {error}; write one such as 'score is (\\S+)'") from None
