"""The Python source in a notebook, which the launcher scans and a worker runs."""

from __future__ import annotations

import ast
import json
import re
from pathlib import Path

from hostler._core.errors import UsageError
from hostler._core.options.documents import read_text

MAX_BYTES = 128 * 1024 * 1024  # Outputs, with their pictures, are part of the file.

_EXPORT = re.compile(r"^[ \t]*#[ \t]*\|?[ \t]*export[si]?[ \t]*$", re.MULTILINE | re.IGNORECASE)
_MAGIC = re.compile(r"^([ \t]*)(?:%[A-Za-z]|![^=]|\w+[ \t]*=[ \t]*[!%]).*$", re.MULTILINE)
_MAGICS_AROUND_PYTHON = ("time", "capture", "prun")


def notebook_source(path: Path) -> str:
    """Return the exported cells, or all code cells if none is marked, less IPython's magics."""
    text = read_text(path, MAX_BYTES)
    try:
        cells = ["".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise UsageError(f"{path} is not a notebook in format 4; open it in Jupyter and save it again") from None
    cells = [cell.replace("\r\n", "\n") for cell in cells]
    exported = [cell for cell in cells if _EXPORT.search(cell)]
    return "\n\n".join(_without_magics(cell) for cell in exported or cells) + "\n"


def _without_magics(cell: str) -> str:
    if cell_magic := re.match(r"(?:\s*#.*\n)*\s*%%(\w+).*\n?", cell):
        cell = cell[cell_magic.end() :] if cell_magic[1] in _MAGICS_AROUND_PYTHON else ""
    try:
        # Valid Python stays as it is, though a line of a string may look like a magic.
        ast.parse(cell)
    except SyntaxError:
        return _MAGIC.sub(r"\1pass", re.sub(r"(?m)^([ \t]*)%time[ \t]+", r"\1", cell))
    return cell
