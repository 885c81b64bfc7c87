"""Rules for the source that import-linter does not check."""

import ast
import graphlib
import re

from support import REPOSITORY

SOURCE = REPOSITORY / "src"
CORE = SOURCE / "hostler/_core"
MODULES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in CORE.rglob("*.py")
}


def imported_by(path):
    """Yield our modules that a file imports anywhere: at its top, in a function, or for types only."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module in MODULES:
            for alias in node.names:
                yield inner if (inner := f"{node.module}.{alias.name}") in MODULES else node.module


def test_no_modules_import_each_other_in_a_circle():
    graph = {name: set(imported_by(path)) for name, path in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_the_map_names_every_folder_and_only_files_that_exist():
    text = "".join((REPOSITORY / f"docs/contributing/{name}.md").read_text() for name in ("architecture", "extending"))
    named = set(re.findall(r"`([\w/]+(?:\.py|/))`", text))
    folders = {f"{path.parent.name}/" for path in CORE.glob("*/__init__.py")}
    assert folders - {name.partition("/")[0] + "/" for name in named} == set()
    paths = [name for name in named if "/" in name.rstrip("/") and "NAME" not in name]
    assert [name for name in paths if not ((CORE / name).exists() or (REPOSITORY / name).exists())] == []


def test_a_host_imports_neither_the_launcher_nor_what_few_workers_use(project):
    code = "import sys, hostler._core.agent.agent, hostler._core.agent.template; print(*sys.modules)"
    unwanted = r"cloudpickle|logging|hashlib|tempfile|.*\.(backends|cluster|start|patches|job\.invocation)\b"
    unwanted += r"|.*\.project\.(?!opening|paths|relocate)"
    assert [name for name in project.python("-c", code).stdout.split() if re.match(unwanted, name)] == []
