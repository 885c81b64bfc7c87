"""Generate the stub through which editors and type checkers see the keywords. Run it after changing an option."""

import inspect
from pathlib import Path

import hostler

STUB = Path(hostler.__file__).parent / "_core/api/keyword_types.pyi"
HEAD = """\
# Generated from the declared options by tests/api/write_keyword_types.py. Do not edit.

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

import optuna

from hostler._core.api.keywords import Duration, FilePath, Pairs, Strings
from hostler._core.api.runs import Handle
from hostler._core.api.sweeps import Sweep
"""


def keywords_of(function):
    parameters = inspect.signature(function).parameters
    return {name: each for name, each in parameters.items() if each.kind == each.KEYWORD_ONLY}


def stub_text():
    run, sweep = keywords_of(hostler.run), keywords_of(hostler.sweep)
    classes = {
        "RunKeywords(TypedDict, total=False)": run,
        "SweepKeywords(RunKeywords, total=False)": {name: each for name, each in sweep.items() if name not in run},
    }
    return HEAD + "".join(
        f"\nclass {head}:\n" + "".join(f"    {name}: {each.annotation}\n" for name, each in keywords.items())
        for head, keywords in classes.items()
    )


if __name__ == "__main__":
    STUB.write_text(stub_text())
