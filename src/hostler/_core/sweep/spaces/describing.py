"""A search space in words, for `--dry-run`."""

from __future__ import annotations

from hostler._core.job.values import as_text
from hostler._core.sweep.spaces.kinds import Choice, Fixed, Interval, Shaped, Steps, Swept

_MOST_OPTIONS = 12


def describe(space: Fixed | Swept) -> str:
    match space:
        case Fixed():
            return f"always {_spelled(space)}"
        case Choice(options, weights):
            more = f" and {len(options) - _MOST_OPTIONS:,} more" if len(options) > _MOST_OPTIONS else ""
            listed = ", ".join(map(_spelled, options[:_MOST_OPTIONS]))
            return f"one of {listed}{more}" + (", with their probabilities" if weights else "")
        case Steps(start, step, count):
            return f"from {start} to {space.at(count - 1)}, in steps of {step}"
        case Interval(low, high, step, log):
            how = ", on a log scale" if log else f", in steps of {step}" if step else ""
            return f"{'an integer' if space.is_integer else 'a float'} from {low} to {high}{how}"
        case Shaped(shape, a, b, q):
            return f"{shape}({a}, {b})" + (f", rounded to a multiple of {q}" if q else "")


def _spelled(option: Fixed) -> str:
    return as_text(option.value) if option.text is None else option.text
