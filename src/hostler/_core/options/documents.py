"""Read the YAML, JSON and TOML files that users write, within limits of size and nesting."""

from __future__ import annotations

import codecs
import json
import re
import sys
from pathlib import Path
from typing import Any

from hostler._core.errors import UsageError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_CHARACTERS = 4_000_000  # Of all values together, with YAML's aliases written out.

# Each pattern also matches a string that is never closed, so that a bad file takes linear time.
_TOML_TEXT_OR_COMMENT = (
    r'(?s)"""(?:\\.?|[^\\])*?(?:"{3,5}|\Z)'
    r"|'''.*?(?:'{3,5}|\Z)"
    r'|"(?:\\.|[^"\\\n])*"?'
    r"|'[^'\n]*'?|#[^\n]*"
)


def read_text(path: Path, max_bytes: int = MAX_BYTES, errors: str = "strict") -> str:
    """Return a file's text with plain line ends, from UTF-8 or from UTF-16 with its byte order mark."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; check the path") from None
    if len(data) > max_bytes:
        raise UsageError(f"{path} is larger than the limit of {max_bytes // 1024} KiB")
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding, errors).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8") from None


def read_document(path: Path, text: str | None = None) -> dict[str, Any]:
    """Return the mapping in a file. Its suffix gives the format: `.json`, `.toml`, or else YAML 1.2."""
    text = read_text(path) if text is None else text
    parse = {".json": _parse_json, ".toml": parse_toml}.get(path.suffix.lower(), _parse_yaml)
    try:
        document = parse(text) if text.strip() else None
        _check_size(document)
    except RecursionError:
        raise UsageError(f"{path}: nested deeper than the limit of {MAX_DEPTH} levels") from None
    except ValueError as error:
        # Text that was copied from a web page has these, and no parser names them.
        line = next((number for number, each in enumerate(text.split("\n"), 1) if "\xa0" in each), None)
        hint = f"; line {line} has a no-break space, which may have to be a plain one" if line else ""
        raise UsageError(f"{path}: {error}{hint}") from None
    if document is None:
        return {}
    if not isinstance(document, dict):
        raise UsageError(f"{path}: expected names with values, such as `lr: 0.01`")
    return {str(key): value for key, value in document.items()}


def as_toml(document: dict[str, Any]) -> str:
    """Return what was read from a TOML file as TOML again."""
    import tomlkit

    return tomlkit.dumps(document)


def _parse_json(text: str) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in pairs:
            if key in mapping:
                raise ValueError(f'"{key}" is given twice; keep one')
            mapping[key] = value
        return mapping

    return json.loads(text, object_pairs_hook=without_repeats)


def parse_toml(text: str) -> Any:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    # The parser's time and memory grow with the square of a key's parts, so those are counted first.
    if re.search(rf"(?:\.[ \t]*[\w-]+[ \t]*){{{MAX_DEPTH + 1}}}", re.sub(_TOML_TEXT_OR_COMMENT, "x", text)):
        raise RecursionError
    return tomllib.loads(text)


def _parse_yaml(text: str) -> Any:
    from ruamel.yaml import YAML
    from ruamel.yaml.constructor import SafeConstructor
    from ruamel.yaml.error import YAMLError

    class DatesStayText(SafeConstructor):
        pass

    DatesStayText.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)

    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = DatesStayText
    try:
        _check_yaml_growth(text)
        return yaml.load(text)
    except (YAMLError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        if "'\\t'" in problem:
            problem = "a tab cannot stand here: indent with spaces, and quote a value that has a tab"
        raise ValueError(f"line {mark.line + 1}: {problem}" if mark else problem) from None


def _check_yaml_growth(text: str) -> None:
    """Raise RecursionError for text that is nested too deeply, and ValueError if its aliases stand for too much.

    It counts as the parser goes, and stops at the limit. Measuring the loaded value would be too late, since
    loading copies the entries of every `<<` merge.
    """
    from ruamel.yaml import YAML
    from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent, ScalarEvent

    nodes = characters = 0
    unclosed: list[tuple[str | None, int, int]] = []  # Each collection's anchor, and the counts at its start.
    sizes: dict[str | None, tuple[int, int] | None] = {}  # By anchor; None until its collection is closed.
    for event in YAML(typ="safe", pure=True).parse(text):
        if isinstance(event, CollectionStartEvent):
            unclosed.append((event.anchor, nodes, characters))
            sizes[event.anchor] = None
            nodes += 1
        elif isinstance(event, CollectionEndEvent):
            anchor, nodes_before, characters_before = unclosed.pop()
            # An anchor that was defined again within the collection keeps that later meaning.
            sizes[anchor] = sizes[anchor] or (nodes - nodes_before, characters - characters_before)
        elif isinstance(event, ScalarEvent):
            sizes[event.anchor] = 1, len(event.value)
            nodes, characters = nodes + 1, characters + len(event.value)
        elif isinstance(event, AliasEvent):
            size = sizes.get(event.anchor, (0, 0))  # Loading reports an unknown anchor.
            if size is None:  # The collection holds itself.
                raise RecursionError
            nodes, characters = nodes + size[0], characters + size[1]
        if len(unclosed) > MAX_DEPTH:
            raise RecursionError
        if nodes > 2 * MAX_VALUES:  # A value may have a key.
            raise ValueError(f"holds more than the limit of {MAX_VALUES:,} values; use fewer aliases")
        if characters > MAX_CHARACTERS:
            raise ValueError(f"holds more than the limit of {MAX_CHARACTERS:,} characters; use fewer aliases")


def _check_size(document: Any) -> None:
    # YAML's aliases let a small file stand for a huge or endless value.
    pending, seen = [(document, 0)], 0
    while pending:
        value, depth = pending.pop()
        seen += 1
        if depth > MAX_DEPTH:
            raise RecursionError
        if seen > MAX_VALUES:
            raise ValueError(f"holds more than the limit of {MAX_VALUES:,} values")
        if isinstance(value, dict | list):
            children = value.values() if isinstance(value, dict) else value
            pending.extend((child, depth + 1) for child in children)
