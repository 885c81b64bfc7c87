"""Where the main thread is in the user's code, by its statements, and which variables it has there."""

from __future__ import annotations

import ast
import builtins
import functools
import hashlib
import inspect
import os
import sys
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

from hostler._core.resumable import rewriting
from hostler._core.resumable.loops import NOTHING, Loop
from hostler._core.resumable.state.capturing import Use
from hostler._core.resumable.state.nodes import Root
from hostler._core.resumable.state.variables import is_special, locals_of, set_locals

# These call the user's function once, and keep nothing that matters.
_WRAPPERS = ("contextlib", "functools", "torch.utils._contextlib", "torch.amp.", "torch.nn.modules.module", "hostler.")
_FIRST_EVALUATED = {
    **dict.fromkeys((ast.Attribute, ast.Subscript, ast.Starred), "value"),
    ast.BinOp: "left",
    ast.Compare: "left",
    ast.UnaryOp: "operand",
    ast.Call: "args",
    ast.Tuple: "elts",
    ast.List: "elts",
    ast.BoolOp: "values",
}
_BUILTINS = frozenset({*vars(builtins), "_"})
_HEADERS = ("test", "iter", "items", "subject")


class _Statement(NamedTuple):
    node: Any
    function: str
    key: str  # The same after an edit elsewhere.
    loops: int  # How many of its function's it is in.
    is_in_handler: bool


@functools.cache
def _tree(path: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(rewriting.sources[path])


@functools.cache
def _statements(path: str) -> list[_Statement]:
    found: list[_Statement] = []
    counts: Counter[str] = Counter()

    def visit(parent: Any, function: str, loops: int, is_in_handler: bool) -> None:
        for name in ("body", "handlers", "cases", "orelse", "finalbody"):
            is_inside = name == "body" and isinstance(parent, ast.For | ast.While)
            is_handler = is_in_handler or name in ("handlers", "finalbody")
            for node in getattr(parent, name, ()):
                if isinstance(node, (*rewriting.FUNCTIONS, ast.ClassDef)):
                    visit(node, node.name, 0, False)
                    continue
                if isinstance(node, ast.stmt):
                    shown = [getattr(node, each) for each in ("target", *_HEADERS) if hasattr(node, each)]
                    shown = [each for part in shown for each in (part if isinstance(part, list) else [part])]
                    text = " ".join(map(ast.unparse, shown if hasattr(node, "body") else [node]))
                    counts[key := f"{function}: {type(node).__name__} {text}"] += 1
                    found.append(_Statement(node, function, f"{key} #{counts[key]}", loops + is_inside, is_handler))
                visit(node, function, loops + is_inside, is_handler)

    visit(_tree(path), "<module>", 0, False)
    return found


@functools.cache
def _statement_at(path: str, function: str, line: int, is_loop: bool) -> _Statement | None:
    around = [each for each in _statements(path) if each.node.lineno <= line <= each.node.end_lineno]
    if is_loop:
        around = [each for each in around if each.node.lineno == line and isinstance(each.node, ast.For | ast.While)]
    return next((each for each in reversed(around) if each.function == function), None)


def _statement_of(frame: FrameType, loop: Loop | None = None) -> _Statement | None:
    line = loop.line if loop else frame.f_lineno
    return _statement_at(frame.f_code.co_filename, frame.f_code.co_name, line, loop is not None)


def _stack(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def _users_frames(frame: FrameType) -> list[FrameType]:
    return [each for each in _stack(frame) if each.f_code.co_filename in rewriting.sources]


def chain_to(loop: Loop) -> tuple[str, ...]:
    """Return the statement that each of the user's frames is at, down to the loop's own."""
    found = [
        (frame, _statement_of(frame, loop if frame is loop.frame else None)) for frame in _users_frames(loop.frame)
    ]
    return tuple(f"{os.path.basename(frame.f_code.co_filename)} {own.key if own else ''}" for frame, own in found)


def describe(loop: Loop) -> str:
    return f"{os.path.basename(loop.frame.f_code.co_filename)}:{loop.line}"


def is_in_import(loop: Loop) -> bool:
    tops = (each for each in _users_frames(loop.frame) if each.f_code.co_name == "<module>")
    return any(each.f_globals["__name__"] != "__main__" for each in tops)


def has_return(loop: Loop) -> bool:
    statement = _statement_of(loop.frame, loop)
    return statement is None or any(isinstance(each, ast.Return) for each in rewriting.own_nodes(statement.node))


def can_return_to(loops: Sequence[Loop]) -> bool:
    """Tell whether going into each of the loops in turn leads to the last, with nothing half done on the stack."""
    frames = _stack(loops[-1].frame)
    for frame, callee in zip(
        frames[frames.index(loops[0].frame) :], [*frames[frames.index(loops[0].frame) + 1 :], None], strict=True
    ):
        if frame.f_code.co_filename not in rewriting.sources:
            if not str(frame.f_globals.get("__name__")).startswith(_WRAPPERS):
                return False
            continue
        own = [each for each in loops if each.frame is frame]
        statement = _statement_of(frame, None if callee else loops[-1])
        outer = _statement_of(frame, loops[0]) if frame is loops[0].frame else None
        if (
            statement is None
            or frame.f_code.co_flags & inspect.CO_GENERATOR
            or (statement.is_in_handler and not (outer and outer.is_in_handler))
        ):
            return False
        if statement.loops - (outer.loops if outer else 0) != len(own) - (callee is None):
            return False
        callees = {each.f_code.co_name for each in frames[frames.index(frame) + 1 :]}
        if callee and not _calls_first(statement.node, callees):
            return False
    return True


def _calls_first(statement: Any, names: set[str]) -> bool:
    """Tell whether a statement has computed nothing that it still needs when it calls one of these functions."""
    if not isinstance(statement, ast.Expr | ast.Assign | ast.AnnAssign | ast.Return | ast.If):
        return False
    node: Any = statement.test if isinstance(statement, ast.If) else statement.value
    calls = [each for each in ast.walk(node) if isinstance(each, ast.Call)] if node else []
    ours = [each for each in calls if rewriting.called_name(each) in names] or calls
    while len(ours) == 1 and node is not ours[0] and type(node) in _FIRST_EVALUATED:
        if isinstance(node, ast.Call) and ours[0] in ast.walk(node.func):
            node = node.func
        else:
            node = getattr(node, _FIRST_EVALUATED[type(node)])
            node = next(iter(node), None) if isinstance(node, list) else node
    return len(ours) == 1 and node is ours[0]


def _names(node: Any) -> Iterator[tuple[str, bool]]:
    """Yield each name in the order of evaluation, with whether it is assigned."""
    if isinstance(node, ast.Name):
        yield node.id, isinstance(node.ctx, ast.Store)
        return
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        yield node.target.id, False
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr) and node.value:
        children.insert(0, node.value)
    elif isinstance(node, ast.For):
        children.insert(0, node.iter)
    for child in children:
        is_scope = isinstance(child, (*rewriting.FUNCTIONS, ast.Lambda, ast.comprehension))
        yield from (each for each in _names(child) if not (is_scope and each[1]))


@functools.cache
def _first_uses(loop: Any) -> dict[str, bool]:
    found: dict[str, bool] = {}
    for part in (loop.target if isinstance(loop, ast.For) else loop.test, *loop.body):
        for name, is_assigned in _names(part):
            found.setdefault(name, is_assigned)
    return found


def users_modules() -> dict[str, Any]:
    spaces = {name: vars(each) for name, each in list(sys.modules.items()) if type(each) is type(sys)}
    spaces.pop("__mp_main__", None)  # It is another name of `__main__`, which only some attempts have.
    found = {name: each for name, each in spaces.items() if each.get("__file__") in rewriting.sources}
    listed = set(map(id, found.values()))
    apart = {
        path: vars(module)
        for path, module in rewriting.executed.items()
        if path in rewriting.sources and id(vars(module)) not in listed
    }
    return found | {f"{each['__name__']} in {os.path.basename(path)}": each for path, each in apart.items()}


def _scopes(loop: Loop) -> dict[str | int, tuple[FrameType | None, dict[str, Any]]]:
    scopes: dict[str | int, tuple[FrameType | None, dict[str, Any]]] = {}
    for number, frame in reversed(list(enumerate(_users_frames(loop.frame)))):
        if frame.f_code.co_name != "<module>":
            scopes[number] = frame, locals_of(frame)
    for module, space in users_modules().items():
        scopes[module] = None, {name: value for name, value in space.items() if not is_special(name)}
    added = vars(builtins).items()
    scopes["builtins"] = None, {name: each for name, each in added if name not in _BUILTINS and not is_special(name)}
    return scopes


def variables(loops: Sequence[Loop], has_ended: bool = False) -> dict[Use, dict[Root, Any]]:
    """Return all variables at the last loop's head, or at its end, by how the loops use them."""
    found: dict[Use, dict[Root, Any]] = {"read": {}, "unused": {}, "assigned": {}}
    scopes = _scopes(loops[-1])
    numbers = {frame: scope for scope, (frame, _) in scopes.items() if frame}
    uses: dict[Root, Use] = {}
    for loop in loops:  # The innermost that names a variable decides.
        statement = _statement_of(loop.frame, loop)
        for name, is_assigned in _first_uses(statement.node).items() if statement else ():
            scope = numbers.get(loop.frame)
            scope = scope if scope is not None and name in scopes[scope][1] else loop.frame.f_globals["__name__"]
            uses[scope, name] = "read" if not is_assigned else "assigned" if loop is loops[-1] else "unused"
    for scope, (_, own) in scopes.items():
        for name, value in own.items():
            found[uses.get((scope, name), "unused")][scope, name] = value
    for loop in loops:
        hidden = {"result": loop.result} if has_ended else {"iterator": loop.iterator}
        hidden |= {} if loop is loops[-1] else {"item": loop.item}
        for name, value in hidden.items():
            if value is not NOTHING:
                found["unused" if name == "item" else "read"][-1 - loop.depth, f"the {name} of {describe(loop)}"] = (
                    value
                )
        if loop.cells:
            for name, cell in zip(loop.cells.__code__.co_freevars, loop.cells.__closure__, strict=True):
                found["unused"][-1 - loop.depth, f"the cell {name}"] = cell
    return found


def assign(loop: Loop, values: dict[Root, Any]) -> None:
    """Set the variables of modules, and of the frames down to a loop's."""
    frames, modules = _users_frames(loop.frame), users_modules() | {"builtins": vars(builtins)}
    for scope in dict.fromkeys(scope for scope, _ in values):
        own = {name: value for (each, name), value in values.items() if each == scope}
        if isinstance(scope, str):
            modules[scope].update(own)
        elif scope >= 0:
            code = frames[scope].f_code
            names = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
            set_locals(frames[scope], {name: value for name, value in own.items() if name in names})


def frame_count(loop: Loop) -> int:
    return len(_users_frames(loop.frame))


def code_digests() -> dict[str, str]:
    """Return a digest of each module that has been loaded. Comments and layout do not count."""
    found = {name: space["__file__"] for name, space in users_modules().items()}
    return {name: _code_digest(path) for name, path in found.items()}


@functools.cache
def _code_digest(path: str) -> str:
    return hashlib.sha256(ast.unparse(_tree(path)).encode()).hexdigest()[:16]
