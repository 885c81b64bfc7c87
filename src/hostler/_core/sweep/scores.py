"""`--score`: how a metric's values become the one number that a run is judged by."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

from hostler._core.errors import UsageError

SCORE_HELP = "the metric's last value, its best, or the mean of its last values: mean:20, mean:10%"


def parse_score(value: Any) -> str:
    """Return `last`, `best`, `mean:N` or `mean:N%`, spelled so that equal ones are equal text."""
    text = str(value).strip().lower()
    if text in ("last", "best"):
        return text
    if (match := re.fullmatch(r"mean:(\d{1,9})", text, re.ASCII)) and int(match[1]):
        return f"mean:{int(match[1])}"
    if (match := re.fullmatch(r"mean:(\d{1,3}(?:\.\d{1,3})?)%", text, re.ASCII)) and 0 < float(match[1]) <= 100:
        return f"mean:{float(match[1]):g}%"
    raise UsageError(f'"{value}" is no score: write last, best, mean:N with N from 1 up, or mean:N% with N up to 100')


def is_mean(score: str | None) -> bool:
    return score is not None and score.startswith("mean:")


def window(score: str, count: int) -> int:
    """Return how many of so many values a `mean:` score takes."""
    size = score.removeprefix("mean:")
    wanted = math.ceil(round(count * float(size[:-1]) / 100, 9)) if size.endswith("%") else int(size)
    return min(wanted, count)


def score_of(values: Sequence[float], score: str, direction: str | None = None) -> float | None:
    """Return the score of a metric's values, in the order of their logging. Only `best` needs the direction."""
    if not values:
        return None
    if is_mean(score):
        last = values[-window(score, len(values)) :]
        if len(set(last)) == 1:
            return last[0]
        return math.fsum(each / len(last) for each in last) if all(map(math.isfinite, last)) else sum(last)
    if score == "best":
        return (max if direction == "maximize" else min)(filter(math.isfinite, values), default=values[-1])
    return values[-1]


def describe_score(score: str | None, name: str) -> str:
    """Return a phrase such as "the mean of the last 20 values of reward"."""
    if score and is_mean(score):
        size = score.removeprefix("mean:")
        return f"the mean of the last {size if size.endswith('%') else f'{size} values'} of {name}"
    return f"the {score or 'last'} {name}"
