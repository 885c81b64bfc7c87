"""Saves a suspended generator, and makes one that goes on from the same `yield`.

Python cannot copy a generator. But its variables can be read, and the garbage collector lists what its stack holds: an
iterator for each `for` that it is in, and an exit method for each `with`. From its source we compile a variant that
takes these, and passes over everything up to that `yield`.
"""

from __future__ import annotations

import ast
import copy
import functools
import gc
import inspect
import linecache
import sys
from collections.abc import Iterator, Sequence
from types import CellType, CodeType, FunctionType, TracebackType
from typing import Any, NamedTuple

from hostler._core.resumable.rewriting import first_line
from hostler._core.resumable.state.nodes import Parts, UnsavableError

_GIVEN, _IS_ON_WAY, _ITEM = "_hostler_given", "_hostler_is_on_way", "_hostler_item"
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Place(NamedTuple):
    module: str
    qualified_name: str
    number: int  # Among the generators of that name in the file.
    path: tuple[tuple[str, int], ...]  # From its body to the `yield`: each block's field, and the index in it.
    first_argument: str


class _Once:
    """An iterator that gives one item of no meaning before those of another."""

    def __init__(self, rest: Any) -> None:
        self.rest, self._has_begun = rest, False

    def __iter__(self) -> _Once:
        return self

    def __next__(self) -> Any:
        if self._has_begun:
            return next(self.rest)
        self._has_begun = True
        return None

    def send(self, value: Any) -> Any:
        return self.rest.send(value)


class _Entered:
    """A context manager for a block that has been entered already."""

    def __init__(self, leave: Any, value: Any = None) -> None:
        self.leave, self._value = leave, value

    def __enter__(self) -> Any:
        return self._value

    def __exit__(self, *error: Any) -> Any:
        return self.leave(*error)


_variants: dict[CodeType, Place] = {}


def parts_of(generator: Any) -> Parts:
    if (frame := generator.gi_frame) is None:
        return Parts("generator")
    code, what = generator.gi_code, f"the generator {generator.__qualname__}"
    if generator.gi_running:
        raise UnsavableError(f"{what}, which is running")
    place, function = _find(generator)
    held = gc.get_referents(frame if sys.version_info < (3, 11) else generator)
    held = [each for each in held if each is not None and not isinstance(each, BaseException | type | TracebackType)]
    stack: list[Any] = []
    is_at_start = code in _variants and not _variants[code].path and frame.f_locals[_IS_ON_WAY]
    if inspect.getgeneratorstate(generator) != inspect.GEN_CREATED and not is_at_start:
        paths = list(_paths_to_yields(function, frame.f_lineno))
        if len(paths) != 1:
            raise UnsavableError(
                f"{what}, which is at a `yield` that is no statement of its own, in line {frame.f_lineno}"
            )
        place = place._replace(path=paths[0])
        expected = [each for node, field in _along(function, paths[0]) for each in _held_by(node, field)]
        stack = held[len(held) - len(expected) :]
        if not all(hasattr(value, method) for value, method in zip(stack, expected, strict=True)):
            raise UnsavableError(what)
        stack = [each.__self__.leave if type(getattr(each, "__self__", 0)) is _Entered else each for each in stack]
        stack = [each.rest if type(each) is _Once else each for each in stack]
    shared = [*code.co_cellvars, *code.co_freevars]
    if sys.version_info >= (3, 11):
        shared = list(dict.fromkeys([*(name for name in code.co_varnames if name in shared), *shared]))
    cells = dict(zip(shared, (each for each in held if type(each) is CellType), strict=False))
    if len(cells) < len(shared) and place.path:
        raise UnsavableError(what)
    own = {"_iterator" if name == ".0" else name: each for name, each in frame.f_locals.items() if name not in cells}
    own = {name: each for name, each in own.items() if not name.startswith("_hostler_")}
    labels = [*own, *cells, *(f"__stack{number}" for number in range(len(stack)))]
    return Parts("generator", place[:3], [*own.values(), *cells.values(), *stack], labels, (place, shared))


def new(node: Parts, values: Sequence[Any]) -> Any:
    if node.facts is None:
        return (each for each in range(0))
    place, shared = node.data
    given = dict(zip(node.labels, values, strict=True))
    cells = {name: given.pop(name) if type(given.get(name)) is CellType else CellType() for name in shared}
    for name in cells.keys() & given.keys():  # Before its start, an argument is not in its cell yet.
        cells[name].cell_contents = given.pop(name)
    stack = [given.pop(name) for name in list(given) if name.startswith("__stack")]
    space = vars(sys.modules[place.module])
    code = _variant(place, space["__file__"], tuple(given), tuple(shared))
    function = FunctionType(code, space, closure=tuple(cells[name] for name in code.co_freevars))
    function.__qualname__, _variants[code] = place.qualified_name, place
    generator = function({"variables": given, "stack": stack, "once": _Once, "entered": _Entered})
    next(generator)
    return generator


def _find(generator: Any) -> tuple[Place, ast.FunctionDef]:
    code, frame = generator.gi_code, generator.gi_frame
    if place := _variants.get(code):
        return place._replace(path=()), _definitions(code.co_filename, code.co_name)[place.number][1]
    found = [
        (number, function)
        for number, (line, function) in enumerate(_definitions(code.co_filename, code.co_name))
        if line == code.co_firstlineno
        and (code.co_name != "<genexpr>" or _targets(function) <= {*code.co_varnames, *code.co_cellvars})
    ]
    if len(found) != 1 or sys.modules.get(frame.f_globals.get("__name__")) is None:
        raise UnsavableError(f"the generator {generator.__qualname__}, whose source cannot be found")
    first = code.co_varnames[0] if code.co_argcount else ""
    return Place(frame.f_globals["__name__"], generator.__qualname__, found[0][0], (), first), found[0][1]


@functools.cache
def _definitions(path: str, name: str) -> list[tuple[int, ast.FunctionDef]]:
    """Return the functions of this name with their first lines. A generator expression is written out as one."""
    found = []
    for node in ast.walk(ast.parse("".join(linecache.getlines(path)))):
        if isinstance(node, ast.FunctionDef) and node.name == name:
            found.append((first_line(node), node))
        elif isinstance(node, ast.GeneratorExp) and name == "<genexpr>":
            inner: ast.stmt = ast.Expr(ast.Yield(node.elt))
            for clause in reversed(node.generators):
                for test in reversed(clause.ifs):
                    inner = ast.If(test, [inner], [])
                items = ast.Name("_iterator", ast.Load()) if clause is node.generators[0] else clause.iter
                inner = ast.For(clause.target, items, [inner], [])
            function = _parsed("def expression(): pass", node)
            function.body = [inner]
            found.append((node.lineno, ast.fix_missing_locations(function)))
    return found


def _targets(function: ast.FunctionDef) -> set[str]:
    loops = (each for each in ast.walk(function) if isinstance(each, ast.For))
    return {each.id for loop in loops for each in ast.walk(loop.target) if isinstance(each, ast.Name)}


def _paths_to_yields(node: Any, line: int) -> Iterator[tuple[tuple[str, int], ...]]:
    for field in ("body", "orelse", "handlers"):
        for index, statement in enumerate(getattr(node, field, ())):
            if isinstance(getattr(statement, "value", None), ast.Yield | ast.YieldFrom):
                if statement.lineno <= line <= statement.end_lineno and not isinstance(statement, ast.AugAssign):
                    yield ((field, index),)
            elif not isinstance(statement, _SCOPES) and not (field == "handlers" and statement.name):
                yield from (((field, index), *each) for each in _paths_to_yields(statement, line))


def _along(function: Any, path: Sequence[tuple[str, int]]) -> Iterator[tuple[Any, str | None]]:
    """Yield each statement on the path, with the field through which the path leaves it."""
    for (field, index), following in zip(path, [*path[1:], (None, 0)], strict=True):
        function = getattr(function, field)[index]
        yield function, following[0]


def _held_by(statement: Any, field: str | None) -> list[str]:
    """Return a method of each value that the statement keeps on the stack."""
    if isinstance(statement, ast.With):
        return ["__call__"] * len(statement.items)
    is_delegating = field is None and isinstance(statement.value, ast.YieldFrom)
    return ["__next__"] if is_delegating or (isinstance(statement, ast.For) and field == "body") else []


def _parsed(text: str, like: Any) -> Any:
    statement = ast.parse(text).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, like)
    return statement


@functools.cache
def _variant(place: Place, path: str, variables: tuple[str, ...], shared: tuple[str, ...]) -> CodeType:
    *owners, name = place.qualified_name.split(".")
    line, original = _definitions(path, name)[place.number]
    function = copy.deepcopy(original)
    for call in (each for each in ast.walk(function) if isinstance(each, ast.Call)):
        if ast.unparse(call) == "super()":  # It would take the variant's argument for `self`.
            call.args = _parsed(f"__class__, {place.first_argument}", call).value.elts
    declarations = [each for each in ast.walk(function) if isinstance(each, ast.Global)]
    body = _on_way(function.body, place.path) if place.path else function.body
    head = [f"nonlocal {each}" for each in shared if each != "__class__"] + list(map(ast.unparse, declarations))
    head += [f"{each} = {_GIVEN}['variables'].pop({each!r})" for each in variables] + [f"{_IS_ON_WAY} = True"]
    head += [] if place.path else ["yield", f"{_IS_ON_WAY} = False"]
    start = ast.Pass(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)
    variant = _parsed(f"def variant({_GIVEN}): pass", start)
    variant.body = [*(_parsed(each, start) for each in head), *map(_WithoutDeclarations().visit, body)]
    # The class gives private names their prefix, and the outer function makes the shared variables free ones.
    owner = next((each for each in reversed(owners) if each.isidentifier() and each[0] != each[0].lower()), "Owner")
    outer = _parsed(f"def outer({', '.join(shared)}):\n class {owner}: pass", start)
    outer.body[0].body = [variant]
    code = compile(ast.fix_missing_locations(ast.Module([outer], [])), path, "exec", dont_inherit=True)
    for _ in range(3):
        code = next(each for each in code.co_consts if isinstance(each, CodeType))
    return code.replace(co_name=name)


class _WithoutDeclarations(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Global | ast.Nonlocal):
            return ast.copy_location(ast.Pass(), node)
        if isinstance(node, ast.AnnAssign):  # A free variable cannot be annotated.
            return ast.copy_location(ast.Assign([node.target], node.value) if node.value else ast.Pass(), node)
        return node if isinstance(node, _SCOPES) else self.generic_visit(node)


def _on_way(block: list[Any], path: Sequence[tuple[str, int]]) -> list[Any]:
    """Return a block that leads straight to the path's `yield` the first time, and is as it was from then on."""
    index = path[0][1]
    statement = block[index]

    def either(first_time: str, usual: ast.expr | None) -> ast.expr:
        choice: ast.IfExp = _parsed(f"{first_time} if {_IS_ON_WAY} else None", statement).value
        choice.orelse = usual or choice.orelse
        return choice

    def from_stack(wrapper: str, usual: ast.expr) -> ast.expr:
        return either(f"{_GIVEN}[{wrapper!r}]({_GIVEN}['stack'].pop(0))", usual)

    def later_only(statements: list[Any]) -> list[Any]:
        guard = _parsed(f"if not {_IS_ON_WAY}: pass", statement)
        guard.body = statements
        return [guard] if statements else []

    def assignment(target: ast.expr, name: str) -> ast.stmt:
        return ast.copy_location(ast.Assign([target], ast.Name(name, ast.Load())), statement)

    after, assignments = [], []
    if len(path) == 1:
        value = statement.value
        value.value = (
            from_stack("once", value.value) if isinstance(value, ast.YieldFrom) else either("None", value.value)
        )
        after = [_parsed(f"{_IS_ON_WAY} = False", statement)]
    elif isinstance(statement, ast.Try) and path[1][0] == "handlers":
        caught = statement.handlers[path[1][1]].type
        kind = ast.unparse(caught.elts[0] if isinstance(caught, ast.Tuple) else caught) if caught else "BaseException"
        statement.body.insert(0, _parsed(f"if {_IS_ON_WAY}: raise {kind}.__new__({kind})", statement))
        handler = statement.handlers[path[1][1]]
        handler.body = _on_way(handler.body, path[2:])
        path = path[:1]
    elif isinstance(statement, ast.Try) and path[1][0] == "orelse":
        statement.body = later_only(statement.body)
    elif isinstance(statement, ast.For) and path[1][0] == "orelse":
        statement.iter = either("()", statement.iter)
    elif isinstance(statement, ast.For):
        assignments = [assignment(statement.target, _ITEM)]
        statement.target, statement.iter = ast.Name(_ITEM, ast.Store()), from_stack("once", statement.iter)
    elif isinstance(statement, ast.With):
        for item in statement.items:
            item.context_expr = from_stack("entered", item.context_expr)
            if isinstance(item.optional_vars, ast.Name):  # Entering gives it its saved value again.
                name = item.optional_vars.id
                item.context_expr.body.args.append(_parsed(f"locals().get({name!r})", statement).value)  # type: ignore[attr-defined]
    elif isinstance(statement, ast.If | ast.While):
        statement.test = either(str(path[1][0] == "body"), statement.test)
    if len(path) > 1:
        inner = _on_way(getattr(statement, path[1][0]), path[1:])
        setattr(statement, path[1][0], [*later_only(assignments), *inner])
    return [*later_only(block[:index]), statement, *after, *block[index + 1 :]]
