"""The constants at the top of a script, which `--pass-as globals` sets in a trial's own copy of its text."""

from __future__ import annotations

import ast
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from hostler._core.errors import UsageError, did_you_mean
from hostler._core.project.notebooks import notebook_source


def constants_in(path: Path) -> dict[str, list[ast.expr]]:
    """Return what is assigned to each name outside functions, classes and loops, but for values made from that name."""
    try:
        return _assigned(ast.parse(_source(path)))
    except (SyntaxError, ValueError, OSError) as error:
        raise UsageError(f"--pass-as globals cannot read {path.name}: {error}") from None


def check_constants(path: Path, names: Sequence[str]) -> None:
    found = constants_in(path)
    for name in names:
        if name not in found:
            hint = did_you_mean(name, found) or f"; add a line such as `{name} = 1` at its top"
            raise UsageError(f"{path.name} has no constant {name}{hint}")
        if len(found[name]) > 1:
            lines = " and ".join(str(each.lineno) for each in found[name][:2])
            raise UsageError(f"{path.name} sets {name} in lines {lines}, so it cannot be swept: keep one")


def with_constants(path: Path, values: Mapping[str, Any], texts: Mapping[str, str]) -> bytes:
    """Return the file with these values, and every line where it was. `texts` are the values as they were typed."""
    lines = _source(path).encode().splitlines(keepends=True)
    found = _assigned(ast.parse(b"".join(lines).decode()))
    places = sorted(((found[name][0], name) for name in values if name in found), key=_position, reverse=True)
    for node, name in places:
        is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
        value = texts[name] if is_text and name in texts else values[name]
        literal = _literal(tuple(value) if isinstance(node, ast.Tuple) and isinstance(value, list) else value)
        first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
        text = f"({literal}{chr(10) * (last - first)})" if last > first else literal
        joined = lines[first][: node.col_offset] + text.encode() + lines[last][node.end_col_offset :]
        lines[first : last + 1] = joined.splitlines(keepends=True)
    source = b"".join(lines)
    if path.suffix == ".ipynb":
        return json.dumps({"cells": [{"cell_type": "code", "source": source.decode()}]}).encode()
    return source.decode().encode(_encoding(path))


def _source(path: Path) -> str:
    return notebook_source(path) if path.suffix == ".ipynb" else decode_source(path.read_bytes())


def _encoding(path: Path) -> str:
    import tokenize

    with path.open("rb") as file:
        return tokenize.detect_encoding(file.readline)[0]


def _position(place: tuple[ast.expr, str]) -> tuple[int, int]:
    return place[0].lineno, place[0].col_offset


def _literal(value: Any) -> str:
    return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else ascii(value)


def _assigned(tree: ast.Module) -> dict[str, list[ast.expr]]:
    found: dict[str, list[ast.expr]] = {}
    for name, value in _assignments(tree.body):
        if not any(isinstance(each, ast.Name) and each.id == name for each in ast.walk(value)):
            found.setdefault(name, []).append(value)
    return found


def _assignments(body: Sequence[ast.stmt]) -> Iterator[tuple[str, ast.expr]]:
    for statement in body:
        if isinstance(statement, ast.If) and "__main__" in ast.dump(statement.test):
            yield from _assignments(statement.body)
        elif isinstance(statement, ast.AnnAssign) and statement.value:
            yield from _pairs(statement.target, statement.value)
        elif isinstance(statement, ast.Assign) and len(statement.targets) == 1:
            yield from _pairs(statement.targets[0], statement.value)


def _pairs(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    if isinstance(target, ast.Name):
        yield target.id, value
    elif isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
        for inner, item in zip(target.elts, value.elts, strict=True):
            yield from _pairs(inner, item)
