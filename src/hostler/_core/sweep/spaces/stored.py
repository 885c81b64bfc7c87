"""Spaces as they stand in a sweep's run.json. Old sweeps must resume: add to this format, never change it."""

from __future__ import annotations

from typing import Any

from hostler._core.errors import UsageError
from hostler._core.sweep.spaces.data import decode, encode
from hostler._core.sweep.spaces.kinds import Choice, Fixed, Group, Interval, Shaped, Space, Spaces, Steps


def spaces_to_json(spaces: Spaces) -> list[dict[str, Any]]:
    """Return spaces as strict JSON: a list, because their order is the order of a grid."""
    return [{"name": name, **_to_json(space)} for name, space in spaces.items()]


def spaces_from_json(stored: list[dict[str, Any]]) -> dict[str, Space]:
    """Undo `spaces_to_json`."""
    try:
        return {entry["name"]: _from_json(entry) for entry in stored}
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(
            f"cannot read the saved search spaces ({error}); they are damaged, or need a newer Hostler"
        ) from None


def _to_json(space: Space) -> dict[str, Any]:
    match space:
        case Fixed():
            return {"kind": "fixed", **_option_to_json(space)}
        case Choice(options, weights):
            stored = [_option_to_json(option) for option in options]
            return {"kind": "choice", "options": stored, "weights": list(weights) if weights else None}
        case Steps(start, step, count):
            return {"kind": "steps", "start": start, "step": step, "count": count}
        case Interval(low, high, step, log):
            return {"kind": "interval", "low": low, "high": high, "step": step, "log": log}
        case Shaped(shape, a, b, q):
            return {"kind": "shaped", "shape": shape, "a": a, "b": b, "q": q}
        case Group(members):
            return {"kind": "group", "members": spaces_to_json(members)}


def _from_json(entry: dict[str, Any]) -> Space:
    match entry["kind"]:
        case "fixed":
            return _option_from_json(entry)
        case "choice":
            weights = tuple(entry["weights"]) if entry["weights"] else None
            return Choice(tuple(map(_option_from_json, entry["options"])), weights)
        case "steps":
            return Steps(entry["start"], entry["step"], entry["count"])
        case "interval":
            return Interval(entry["low"], entry["high"], entry["step"], entry["log"])
        case "shaped":
            return Shaped(entry["shape"], entry["a"], entry["b"], entry["q"])
        case "group":
            return Group({member["name"]: _from_json(member) for member in entry["members"]})
    raise ValueError(f"unknown kind {entry['kind']}")


def _option_to_json(option: Fixed) -> dict[str, Any]:
    return {"value": encode(option.value), "text": option.text}


def _option_from_json(entry: dict[str, Any]) -> Fixed:
    return Fixed(decode(entry["value"]), entry["text"])
