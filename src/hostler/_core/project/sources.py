"""Read the user's source, without running it, for its imports and its changes to the environment."""

from __future__ import annotations

import ast
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hostler._core.errors import UsageError, did_you_mean
from hostler._core.job.target import Target, is_users_code, module_files, scripts_folder
from hostler._core.project.notebooks import notebook_source

_MAX_FILES = 300
_MAX_FILE_BYTES = 1024 * 1024
_WRITING_METHODS = ("setdefault", "update", "pop", "clear")


@dataclass(frozen=True)
class Import:
    module: str


@dataclass(frozen=True)
class EnvWrite:
    name: str | None  # None if only running the code would tell.
    value: str | None = None  # Likewise.
    overwrites: bool = True


class Sources:
    """The imports and changes to the environment in a target and its local modules, in about the order of running.

    The launcher reads them once for each launch, before its loop runs.
    """

    def __init__(self, target: Target, cwd: str) -> None:
        self.steps: list[Import | EnvWrite] = []
        self.files: list[str] = []
        # Every name that the code uses.
        self.identifiers = {"__init__", *target.words, *(target.function or "").split(".")}
        self._search_path = _users_folders(target, cwd)
        self._mapped = mapped_packages()
        self._functions: dict[str, list[tuple[ast.AST, str]]] = {}
        self._seen: set[str] = set()
        path = os.path.abspath(os.path.join(cwd, target.location))
        if target.kind == "notebook":
            self.files.append(path)
            self._read_source(notebook_source(Path(path)), "")
        elif target.kind == "file":
            self._read_file(path, "")
        elif target.kind == "console":
            with suppress(OSError):  # The script is only a stub, and no part of the project.
                self._read_source(Path(scripts_folder(), target.location).read_bytes(), "")
        elif target.kind == "module":
            self._import(target.location)
            self._import(f"{target.location}.__main__")
        for module in target.modules:
            self._import(module)
        # Functions run after every module's top level, and only if something names them.
        while called := self._functions.keys() & self.identifiers:
            for function, package in (each for name in sorted(called) for each in self._functions.pop(name)):
                for child in ast.iter_child_nodes(function):
                    self._visit(child, package, certain=False)

    def check_function(self, target: Target) -> None:
        """Refuse a function whose name is nowhere in its file, for a job that would wait in a queue to find out."""
        name = (target.function or "").partition(".")[0]
        if target.kind == "module":
            found = module_files(target.location, self._search_path)
            file = found[-1][1] if found else None
        else:
            file = next(iter(self.files), None)
        if not (name and file and file.endswith((".py", ".ipynb"))):
            return
        path = Path(file)
        text = notebook_source(path) if target.kind == "notebook" else path.read_text(errors="replace")
        identifiers = set(re.findall(r"\w+", text))
        if name not in identifiers and not re.search(r"import\s+\*|__getattr__|globals\(", text):
            hint = did_you_mean(name, re.findall(r"(?:def|class)\s+(\w+)", text)) or "; check the name"
            raise UsageError(f'{target.location} has no function "{name}"{hint}')

    def _import(self, name: str) -> None:
        if name in self._seen:
            return
        self._seen.add(name)
        top = name.partition(".")[0]
        search_path = [*self._search_path, *filter(None, [self._mapped.get(top)])]
        local = None if top == "hostler" else module_files(top, search_path)
        # A folder without `__init__.py` yields to an installed package of its name.
        if local is None or local[0][1] is None:
            self.steps.append(Import(name))
        if local is None:
            return
        for module, path in module_files(name, search_path) or ():
            if path and path.endswith(".py"):
                self._read_file(path, module if path.endswith("__init__.py") else module.rpartition(".")[0])

    def _read_file(self, path: str, package: str) -> None:
        if path not in self.files and len(self.files) < _MAX_FILES:
            self.files.append(path)
            if os.access(path, os.R_OK) and os.path.getsize(path) <= _MAX_FILE_BYTES:
                self._read_source(Path(path).read_bytes(), package)

    def _read_source(self, source: str | bytes, package: str) -> None:
        try:
            for statement in ast.parse(source).body:
                self._visit(statement, package, certain=isinstance(statement, ast.Assign | ast.Expr))
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return  # The worker reports it, as Python would.

    def _visit(self, node: ast.AST, package: str, certain: bool) -> None:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            self._functions.setdefault(node.name, []).append((node, package))
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for module in _imported(node, package):
                self.identifiers.update([module, *module.split(".")])
                self._import(module)
        elif isinstance(node, ast.If) and _last_name(node.test) == "TYPE_CHECKING":
            for statement in node.orelse:
                self._visit(statement, package, certain=False)
        else:
            if isinstance(node, ast.ClassDef):
                # A library calls the methods of a class that it is handed, and the code never names them.
                methods = [each for each in node.body if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef)]
                self._functions.setdefault(node.name, []).extend((method, package) for method in methods)
            if name := _last_name(node):
                self.identifiers.add(name)
                if name == "main" and isinstance(node, ast.Attribute):  # Too common a name to tell anything alone.
                    self.identifiers.add(f"{_last_name(node.value)}.main")
            self.steps.extend(_env_writes(node, certain))
            for child in ast.iter_child_nodes(node):
                self._visit(child, package, certain and isinstance(node, ast.Expr))


def is_users_module(name: str, target: Target, cwd: str) -> bool:
    return module_files(name.partition(".")[0], _users_folders(target, cwd)) is not None


def _users_folders(target: Target, cwd: str) -> list[str]:
    return list(filter(is_users_code, [*target.first_paths(cwd), *sys.path]))


def _imported(node: ast.Import | ast.ImportFrom, package: str) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    parents = package.split(".")[: len(package.split(".")) - node.level + 1] if node.level else []
    base = ".".join(filter(None, [*parents, node.module]))
    return [base, *(f"{base}.{alias.name}" for alias in node.names if alias.name != "*")] if base else []


def _last_name(node: ast.AST) -> str | None:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else None


def _literal(node: ast.AST | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def _env_writes(node: ast.AST, certain: bool) -> Iterator[EnvWrite]:
    if isinstance(node, ast.Assign | ast.AugAssign | ast.Delete):
        value = _literal(node.value) if certain and isinstance(node, ast.Assign) else None
        for target in [node.target] if isinstance(node, ast.AugAssign) else node.targets:
            if isinstance(target, ast.Subscript) and _last_name(target.value) == "environ":
                yield EnvWrite(_literal(target.slice), value)
            elif isinstance(node, ast.AugAssign) and _last_name(target) == "environ":
                yield EnvWrite(None)
    elif isinstance(node, ast.Call):
        function = _last_name(node.func)
        key, default = (*map(_literal, node.args), None, None)[:2]
        on_environ = isinstance(node.func, ast.Attribute) and _last_name(node.func.value) == "environ"
        if function == "load_dotenv":
            yield EnvWrite(None)
        elif function == "putenv" or (on_environ and function in _WRITING_METHODS):
            yield EnvWrite(key, default if certain and function == "setdefault" else None, overwrites=False)


def mapped_packages() -> dict[str, str]:
    """Return the folder above each package that setuptools finds by an import hook, and not by `sys.path`."""
    finders = [module for name, module in list(sys.modules.items()) if name.startswith("__editable___")]
    return {
        name: os.path.dirname(path)
        for finder in finders
        for name, path in getattr(finder, "MAPPING", {}).items()
        if os.path.basename(path) == name
    }


def editable_folders() -> list[str]:
    """Return the folders that editable packages are imported from, also those that are gone now."""
    folders: list[str] = []
    for site in (Path(each) for each in sys.path if each.endswith("-packages")):
        for file in sorted(site.glob("*.pth")):
            with suppress(OSError):
                folders += filter(os.path.isabs, file.read_text(errors="replace").splitlines())
    return list(dict.fromkeys([*folders, *mapped_packages().values()]))
