"""Turn an OmegaConf config into plain values, without calling any resolver of the program's own."""

from __future__ import annotations

import re
import sys
from contextlib import suppress
from typing import Any

from hostler._core.job.arguments import typed

# Such a resolver may count its calls, or draw a random number.
_FOREIGN_RESOLVER = re.compile(r"\$\{\s*(?!oc\.)[\w.-]+\s*:")


def resolved(composed: Any) -> Any:
    omega = sys.modules["omegaconf"].OmegaConf
    raw = omega.to_container(composed, resolve=False)
    copy = omega.create(_escaped(raw), flags={"allow_objects": True})

    def values(node: Any, written: Any) -> Any:
        if not isinstance(written, dict | list):
            return omega.to_container(node, resolve=True) if omega.is_config(node) else node
        found: Any = written.copy()
        for key in written if isinstance(written, dict) else range(len(written)):
            with suppress(Exception):  # It is missing, or refers to what is not there yet.
                value = values(node[key], written[key])
                is_from_variable = isinstance(value, str) and "oc.env" in str(written[key])
                found[key] = written[key] if is_from_variable and isinstance(typed(value), str) else value
        return found

    return values(copy, raw)


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_escaped, value))
    return value.replace("${", "\\${") if isinstance(value, str) and _FOREIGN_RESOLVER.search(value) else value
