"""The types of the keywords of `hostler.run` and `hostler.sweep`, and the reading of their values.

Both functions spell every option out, because only a real signature is completed by editors and notebooks alike. A
test keeps the signatures in step with the declared options. Their `**others` is annotated `NoReturn`, so that a type
checker refuses a misspelt keyword. At run time it takes the options of other packages' back ends, and lets an unknown
keyword get a `UsageError` with a suggestion.
"""

from __future__ import annotations

import datetime
import os
from collections.abc import Mapping, Sequence
from typing import Any

from hostler._core.invocation.jobs import complete
from hostler._core.options.fields import Option, read_mapping

Duration = float | str | datetime.timedelta  # Seconds, or text such as "1h30m".
FilePath = str | os.PathLike[str]
Strings = str | Sequence[str]  # For an option that repeats.
Pairs = Strings | Mapping[str, object]  # NAME=VALUE entries, or the same as a mapping.

_FOR_COMMANDS_ONLY = {"json": False, "dry_run": False}


def given_keywords(parameters: Mapping[str, Any], *not_options: str) -> dict[str, Any]:
    """Return the options that a caller gave, from the `locals()` of a function that has just been entered."""
    named = {name: value for name, value in parameters.items() if name not in (*not_options, "others")}
    given: dict[str, Any] = parameters["others"]
    return {name: value for name, value in named.items() if value is not None} | given


def read_keywords(given: Mapping[str, Any], options: Sequence[Option], caller: str) -> dict[str, Any]:
    """Parse the given keywords, and add the defaults for the rest."""
    known = [option for option in options if option.name not in _FOR_COMMANDS_ONLY]
    return complete(read_mapping(given, known, caller)) | _FOR_COMMANDS_ONLY
