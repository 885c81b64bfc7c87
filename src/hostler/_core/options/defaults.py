"""Defaults for options, from `HOSTLER_*` variables and from `hostler.toml` or `[tool.hostler]`.

They are read once, in the process that the user started. A job keeps the result.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hostler._core.errors import UsageError, did_you_mean
from hostler._core.options.fields import Option, read_mapping
from hostler._core.options.redaction import options_without_secrets

DEFAULTS_FILES = ("hostler.toml", "pyproject.toml")

_REDACTED = "# Hostler has left out of this copy what may be secret.\n"


def with_defaults(given: Mapping[str, Any], every_option: Sequence[Option], *, strict: bool = True) -> dict[str, Any]:
    """Return the given values, with the defaults for the rest."""
    return merge_layers(option_layers(given, every_option, strict=strict))


def option_layers(
    given: Mapping[str, Any], every_option: Sequence[Option], *, strict: bool = True
) -> list[Mapping[str, Any]]:
    """Return the values of the file, a preset, the variables and the caller, in that order. Later ones win.

    Unless `strict`, the file may hold other options, which are skipped.
    """
    from_variables = {
        option.name: option.read(os.environ[variable], variable)
        for option in every_option
        if os.environ.get(variable := f"HOSTLER_{option.name.upper().removesuffix('_')}")
    }
    preset = given.get("preset") or os.environ.get("HOSTLER_PRESET") or None
    return [*_from_file(every_option, preset, strict), from_variables, given]


def merge_layers(layers: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Merge layers of options. A later value replaces an earlier one, except that the entries of `env` add up."""
    merged: dict[str, Any] = {}
    for layer in layers:
        merged |= {**layer, "env": merged.get("env", ()) + layer.get("env", ())}
    return merged


def copy_without_secrets(path: Path) -> str | None:
    """Return the text that a snapshot keeps of one of the `DEFAULTS_FILES`, or None if it can keep the file itself."""
    from hostler._core.options.documents import as_toml, read_document

    is_own = path.name == "hostler.toml"
    try:
        document = read_document(path)
    except UsageError:  # The secrets of an unreadable file cannot be found, so keep none of it.
        return _REDACTED if is_own or b"tool.hostler" in path.read_bytes() else None
    if is_own:
        kept = options_without_secrets(document)
    elif isinstance(tools := document.get("tool"), dict) and isinstance(tools.get("hostler"), dict):
        kept = {**document, "tool": {**tools, "hostler": options_without_secrets(tools["hostler"])}}
    else:
        return None
    return None if kept == document else _REDACTED + as_toml(kept)


def _from_file(options: Sequence[Option], preset: str | None, strict: bool) -> list[dict[str, Any]]:
    names = {option.name for option in options}

    def read(values: Mapping[str, Any], source: str) -> dict[str, Any]:
        wanted = {key: value for key, value in values.items() if strict or key.lower().replace("-", "_") in names}
        return read_mapping(wanted, options, source)

    path, table = _find_table(Path.cwd())
    presets = table.pop("preset", {})
    if not isinstance(presets, dict) or not all(isinstance(each, dict) for each in presets.values()):
        raise UsageError(f"{path}: write each preset as a [preset.NAME] table, and choose it with --preset")
    layers = [read(table, str(path))]
    if preset is not None:
        if preset not in presets:
            hint = did_you_mean(preset, presets) or f"; add a [preset.{preset}] table"
            raise UsageError(f'{path} has no preset "{preset}"{hint}')
        layers.append(read(presets[preset], f"{path}, [preset.{preset}]"))
    for layer in layers:
        for option in [option for option in options if option.name in layer]:
            if option.is_path and option.repeats:
                layer[option.name] = tuple(str(path.parent / each) for each in layer[option.name])
            elif option.is_path:
                layer[option.name] = str(path.parent / os.path.expanduser(layer[option.name]))
            if (variable := option.fallback_variable) and os.environ.get(variable):
                layer[option.name] = option.read(os.environ[variable], variable)
    return layers


def _find_table(start: Path) -> tuple[Path, dict[str, Any]]:
    """Search from this folder up to the top of its project."""
    for folder in (start, *start.parents):
        own, project = folder / "hostler.toml", folder / "pyproject.toml"
        if os.path.isfile(own) or os.path.isfile(project):
            from hostler._core.options.documents import read_document

            if own.is_file():
                return own, read_document(own)
            tools = read_document(project).get("tool")
            table = tools.get("hostler", {}) if isinstance(tools, dict) else {}
            if not isinstance(table, dict):
                raise UsageError(f"{project}: [tool.hostler] must be a table of options")
            return project, table
        if os.path.exists(folder / ".git"):
            break
    return Path("hostler.toml"), {}
