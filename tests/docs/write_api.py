"""Generate the reference of the Python API from the docstrings. It reads the source, and imports no framework."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "src"
PAGE = SOURCE.parent / "docs/reference/api.md"
MODULES = ("hostler", "hostler.torch", "hostler.keras", "hostler.jax", "hostler.tpu", "hostler.entry_point")
HEAD = """\
<!-- Generated from the docstrings by tests/docs/write_api.py. Do not edit. -->

# The Python API

Every public name, as `help()` describes it. [Using it from Python](python.md) shows how they work together.
"""


def tree_of(module):
    path = SOURCE / module.replace(".", "/")
    return ast.parse((path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text())


def definition_of(module, name):
    """Return the module that defines a name, and the definition there that has a docstring."""
    nodes = list(ast.walk(tree_of(module)))
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name and ast.get_docstring(node):
            return module, node
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("hostler."):
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    return definition_of(node.module, alias.name)
    return module, None


def public_names(module):
    assignments = (node for node in tree_of(module).body if isinstance(node, ast.Assign))
    names = next(ast.literal_eval(node.value) for node in assignments if ast.unparse(node.targets[0]) == "__all__")
    return sorted(names, key=lambda name: (name[0].isupper(), name))


def signature(function):
    for argument in ast.walk(function.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return re.sub(r"^(self|cls)(, /)?(, )?", "", ast.unparse(function.args))


def members_of(module, cls, shown):
    """Return the public methods and properties, also those of the bases that are not `shown` by themselves."""
    members = {}
    for base in cls.bases:
        home, found = definition_of(module, ast.unparse(base).partition("[")[0])
        if found and (home, found.name) not in shown:
            members |= members_of(home, found, shown)
    own = (node for node in cls.body if isinstance(node, ast.FunctionDef) and ast.get_docstring(node))
    return members | {node.name: node for node in own if not re.match(r"_|on_", node.name)}


def markdown(docstring):
    """Turn the sections of a docstring into lists, and its example into a block."""
    summary, *sections = re.split(r"^(\w+):\n", inspect.cleandoc(docstring), flags=re.M)
    parts = [summary.strip()]
    for heading, text in zip(sections[::2], sections[1::2], strict=True):
        body = textwrap.dedent(text).strip()
        if heading == "Example":
            parts.append(f"```pycon\n{body}\n```")
        elif heading in ("Returns", "Yields"):
            parts.append(f"{heading}: {' '.join(body.split())}")
        else:
            entries = (entry.partition(": ") for entry in re.sub(r"\n +", " ", body).splitlines())
            verb = "raises " * (heading == "Raises")
            parts.append("\n".join(f"- {verb}`{name}`: {meaning}" for name, _, meaning in entries))
    return "\n\n".join(parts)


def member_line(function):
    is_property = any("property" in ast.unparse(each) for each in function.decorator_list)
    summary = textwrap.indent(re.split(r"\n\n\w+:\n", ast.get_docstring(function))[0], "  ").strip()
    return f"- `{function.name}{'' if is_property else f'({signature(function)})'}`: {summary}"


def page():
    found = {(module, name): definition_of(module, name) for module in MODULES for name in public_names(module)}
    shown, parts = {(home, node.name) for home, node in found.values()}, [HEAD.strip()]
    for module in MODULES:
        parts += [f"## {module}", ast.get_docstring(tree_of(module)).split("\n\n")[0]]
        for name in public_names(module):
            home, node = found[module, name]
            parts.append(f"### {module}.{name}")
            if isinstance(node, ast.FunctionDef):
                parts.append(f"`{name}({signature(node)})`")
            parts.append(markdown(ast.get_docstring(node)))
            if isinstance(node, ast.ClassDef) and (members := members_of(home, node, shown)):
                parts.append("\n".join(map(member_line, members.values())))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
