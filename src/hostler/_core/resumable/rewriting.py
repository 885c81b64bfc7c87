"""Compiles a module of the user's so that the loops which may train report to `loops.py`.

Only the bytecode changes. Lines and source stay as they are, for tracebacks, debuggers and TorchScript. A loop is
chosen by the names that it calls, so that one in a model or a kernel stays as it is for compilers.
"""

from __future__ import annotations

import ast
import os
import re
import sys
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any

from hostler._core.job.target import is_users_code

# The functions of `loops.py` that the code calls. Each is a built-in, since Dynamo takes no module for one.
HELPERS = {name: f"__hostler_{name}__" for name in ("loop", "items", "head", "returning", "results", "clock")}

_STEPS = re.compile(r"backward|step|.*_step|.*(train|fit|learn|optimi[sz]e|epoch).*", re.IGNORECASE)
_MAY_STEP = re.compile(r".*(update|step|run|main|loop|iter.+|backward|tune|solve|scaler).*", re.IGNORECASE)
_COMPILERS = re.compile(r".*\b([nc]?jit|vectorize|guvectorize|compile|script)\b.*", re.DOTALL)
_CLOCK_MODULES = frozenset({"time", "datetime", "timeit", "uuid"})
_CLOCKS = re.compile(
    r"time(_ns)?|perf_counter|monotonic|default_timer|timer|(utc)?now|today|strftime|(local|gm|c|asc)time|uuid[14]"
)
_OURS = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))) + "/"
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)

sources: dict[str, bytes] = {}  # Of the modules that have been loaded, by their paths.
executed: dict[str, Any] = {}  # The latest module of each path. Code may leave one out of `sys.modules`.
sure_loops: set[tuple[str, int]] = set()  # Those whose calls say that they train, by path and line.


def is_users(path: str) -> bool:
    return is_users_code(path) and not path.startswith((_OURS, "<")) and not path.endswith("sitecustomize.py")


def rewritten(code: CodeType, source: bytes) -> CodeType:
    """Return the code to run in place of a module's."""
    path = code.co_filename
    sources[path] = source
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They have been given for the original.
        tree = ast.parse(source)
        if not (rewriter := _Rewriter(tree, code)).visit(tree) or not rewriter.has_changed:
            return code
        try:
            return compile(ast.fix_missing_locations(tree), path, "exec", dont_inherit=True)
        except SyntaxError:  # Python allows only so many nested blocks.
            return code


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Yield what lies within a node, without the bodies of the functions and classes that it defines."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, (*FUNCTIONS, ast.ClassDef, ast.Lambda)):
            yield from own_nodes(child)


def first_line(function: ast.FunctionDef) -> int:
    """Return the line that the function's code object has."""
    return min([function.lineno, *(each.lineno for each in function.decorator_list)])


def called_name(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _calls(node: ast.AST) -> list[ast.Call]:
    return [each for each in ast.walk(node) if isinstance(each, ast.Call)]


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _codes(each)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, tree: ast.Module, code: CodeType) -> None:
        self.has_changed, self._path = False, code.co_filename
        self._shared = {
            (each.co_name, each.co_firstlineno): each.co_cellvars + each.co_freevars for each in _codes(code)
        }
        self._cells: tuple[str, ...] = ()
        self._is_rewritable, self._depth = True, 0
        self._imported: set[str] = set()  # From the user's other modules, which may do anything.
        self._has_clocks = False
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    package = (getattr(node, "module", None) or alias.name).partition(".")[0]
                    self._has_clocks |= package in _CLOCK_MODULES or alias.name == "*"
                    if getattr(node, "level", 0) or self._is_in_project(package):
                        self._imported.add((alias.asname or alias.name).partition(".")[0])
        named = [each for each in ast.walk(tree) if isinstance(each, (*FUNCTIONS, ast.ClassDef))]
        calls = [(each.name, set(map(called_name, _calls(each)))) for each in named]
        self._stepping: set[str] = set()  # This module's functions and classes that lead to a step.
        while more := {name for name, own in calls if any(map(self._steps, own))} - self._stepping:
            self._stepping |= more

    def _is_in_project(self, package: str) -> bool:
        if package in sys.stdlib_module_names or package in ("torch", "numpy", "hostler"):
            return False
        folders = [each for each in (os.path.dirname(self._path), *sys.path) if is_users_code(each)]
        return any(os.path.exists(os.path.join(folder, package + end)) for folder in folders for end in ("", ".py"))

    def _steps(self, name: str) -> bool:
        return name in self._stepping or bool(_STEPS.fullmatch(name))

    def _may_step(self, call: ast.Call) -> bool:
        first: Any = call.func
        while isinstance(first, ast.Attribute):
            first = first.value
        return bool(_MAY_STEP.fullmatch(called_name(call))) or getattr(first, "id", None) in self._imported

    def _visit_scope(self, node: Any, is_rewritable: bool, cells: tuple[str, ...] = ()) -> Any:
        outer = self._is_rewritable, self._cells, self._depth
        self._is_rewritable, self._cells, self._depth = is_rewritable, cells, 0
        self.generic_visit(node)
        self._is_rewritable, self._cells, self._depth = outer
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        if any(_COMPILERS.fullmatch(ast.unparse(each)) for each in node.decorator_list) or node.name == "forward":
            return node
        is_generator = any(isinstance(each, ast.Yield | ast.YieldFrom) for each in own_nodes(node))
        cells = self._shared.get((node.name, first_line(node)), ())
        return self._visit_scope(node, not is_generator, cells)

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> Any:
        return self._visit_scope(node, False)

    def visit_ClassDef(self, node: ast.ClassDef) -> Any:
        return self._visit_scope(node, False)

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        if self._has_clocks and _CLOCKS.fullmatch(called_name(node)):
            node.func = self._helper("clock", node, node.func)
        return node

    def visit_Return(self, node: ast.Return) -> Any:
        self.generic_visit(node)
        if self._depth:
            node.value = self._helper("returning", node, node.value or ast.Constant(None))
        return node

    def visit_For(self, node: ast.For | ast.While) -> Any:
        calls = _calls(node)
        is_sure = any(self._steps(called_name(each)) for each in calls)
        has_loop_after = any(self._steps(called_name(call)) for each in node.orelse for call in _calls(each))
        if not self._is_rewritable or has_loop_after or not (is_sure or any(map(self._may_step, calls))):
            return self.generic_visit(node)
        if is_sure:
            sure_loops.add((self._path, node.lineno))
        returns = any(isinstance(each, ast.Return) for each in own_nodes(node))
        self._depth += 1
        self.generic_visit(node)
        self._depth -= 1
        header = ast.Pass(
            lineno=node.lineno, end_lineno=node.lineno, col_offset=node.col_offset, end_col_offset=node.col_offset
        )
        if isinstance(node, ast.For):
            node.iter = self._helper("items", header, node.iter)
        else:
            node.test = ast.copy_location(ast.BoolOp(ast.Or(), [self._helper("head", header), node.test]), node.test)
        arguments: list[ast.expr] = [ast.Constant(node.lineno)]
        if cells := [each for each in self._cells if each != "__class__"]:  # Only a closure gives their cells away.
            arguments.append(_placed(ast.parse(f"lambda: ({', '.join(cells)},)", mode="eval").body, header))
        statements = [
            ast.copy_location(ast.With([ast.withitem(self._helper("loop", header, *arguments))], [node]), header)
        ]
        if returns and not self._depth:  # A training that is passed over returns what it did.
            statements.append(
                _placed(ast.parse("if {results}(): return {results}().pop()".format(**HELPERS)).body[0], header)
            )
        return statements

    visit_While = visit_For

    def _helper(self, name: str, like: ast.AST, *arguments: ast.expr) -> ast.expr:
        self.has_changed = True
        call: ast.Call = _placed(ast.parse(f"{HELPERS[name]}()", mode="eval").body, like)
        call.args = list(arguments)
        return call


def _placed(node: Any, like: ast.AST) -> Any:
    for each in ast.walk(node):
        ast.copy_location(each, like)
    return node
