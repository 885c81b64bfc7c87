"""Read metrics from a script's output."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence

from hostler._core.errors import UsageError

STEP = "step"  # Beside other names, this one is their step.
PRINTED_FORMS = "it is read from `NAME: 0.31` or `NAME=0.31`, and other forms need --metric-regex"

_ESCAPE_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
# What may stand between the name and its number: `'loss': tensor([0.31])`, `loss = np.float32(0.31)`.
_SEPARATOR = r"""["']?[ \t]*[:=][ \t]*(?:[A-Za-z][\w.]{0,30}\(\[?)?["']?"""
_NUMBER = (
    r"[+-]?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d*)?|\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?"
    r"|(?i:nan|inf(?:inity)?)\b)"
)
_NOT_FINITE = re.compile(r"(?i)(?<![A-Za-z])[+-]?(nan|inf(?:inity)?)(?![A-Za-z])")
# Numbers of several shapes, one of which a pattern for a number is likely to match.
_STAND_INS = ("0.0", "0", *(f"0.{'0' * digits}{end}" for digits in range(2, 9) for end in ("", "e-00")))
# A word just before a name makes it another's, as in `aux loss`; unless that word is a value, or only a label.
_QUALIFIER = re.compile(
    r"(?i)(?:^|[^\w:=\s]|(?<![:=])\s|:\s(?=(?:train(?:ing)?|val(?:id(?:ation)?)?|eval|test|aux|best) ))([a-z][\w/-]*) $"
)
_NO_QUALIFIER = re.compile(r"(?i)final|last|info|debug|warning|with|and|the|has|got|of|at|done|nan|inf")


class MetricScraper:
    """Finds `NAME: 0.31` or `NAME=0.31` in lines of output, or else what a regex captures.

    The launcher feeds it one chief's output, on a reader thread. It keeps to the plain name once that has appeared,
    and until then to the first `qualifier`, such as `train` in `train loss: 0.31`.
    """

    def __init__(self, metric: str | None, regex: str | None = None) -> None:
        self.qualifier: str | None = None
        self._qualifiers: dict[str, None] = {}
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
        found = [self._values_in(line) for line in text.split("\n") if self._required in line]
        self._qualifiers |= {qualifier: None for each in found for qualifier in each}
        self.qualifier = "" if "" in self._qualifiers else next(iter(self._qualifiers), None)
        return [each[self.qualifier] for each in found if self.qualifier is not None and self.qualifier in each]

    def ambiguous_names(self) -> list[str]:
        """Return the similar names that it has seen, if there are several and the plain one is not among them."""
        return (
            [f"{each} {self._required}" for each in self._qualifiers]
            if self.qualifier and len(self._qualifiers) > 1
            else []
        )

    def _values_in(self, line: str) -> dict[str, float]:
        """Return the last value under each qualifier."""
        found = {}
        for drawing in _ESCAPE_CODES.sub("", line).split("\r"):
            for match in self._pattern.finditer(drawing):
                if number := re.fullmatch(_NUMBER, (match[self._group] or "").strip()):
                    found[self._qualifier_of(match)] = float(number[0].replace(",", ""))
            if not self._required and (value := self._despite_nan(drawing)) is not None:
                found[""] = value
        return found

    def _qualifier_of(self, match: re.Match[str]) -> str:
        word = self._required and _QUALIFIER.search(match.string, max(match.start() - 60, 0), match.start())
        return word[1].lower() if word and not _NO_QUALIFIER.fullmatch(word[1]) else ""

    def _despite_nan(self, text: str) -> float | None:
        """Return the value in a line with `nan` or `inf`, which a pattern such as `[0-9.]+` would pass over."""
        for stand_in in _STAND_INS if _NOT_FINITE.search(text) else ():
            changed, places, end = "", {}, 0
            for word in _NOT_FINITE.finditer(text):
                changed += text[end : word.start()]
                places[len(changed)], end = float(word[0]), word.end()
                changed += stand_in
            for match in reversed(list(self._pattern.finditer(changed + text[end:]))):
                if number := re.fullmatch(_NUMBER, (match[self._group] or "").strip()):
                    start = match.start(self._group) + match[self._group].index(number[0])
                    return places.get(start, float(number[0].replace(",", "")))
        return None


class LossScraper:
    """Finds where a printed loss of any name becomes NaN, and where it then is a number again."""

    _PATTERN = re.compile(rf"(?i)(?<!best_)(?<!best )loss\w*[\"']?[ \t]*[:=]?[ \t]*(?:tensor\()?({_NUMBER})".encode())

    def __init__(self) -> None:
        self._is_nan = False

    def may_matter(self, lines: bytes) -> bool:
        return self._is_nan or b"nan" in lines or b"NaN" in lines

    def feed(self, line: bytes) -> float | None:
        """Return NaN, or the first number after one."""
        if not self.may_matter(line) or not (found := self._PATTERN.findall(line)):
            return None
        was_nan, self._is_nan = self._is_nan, any(each.lower().endswith(b"nan") for each in found)
        return math.nan if self._is_nan else 0.0 if was_nan else None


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
