"""Search spaces: their types, their parsers, and how a trial's parameters are passed to a script.

These are pure functions and frozen values, apart from reading a sweep file. They do not need Optuna to be loaded.
"""

from hostler._core.sweep.spaces.arguments import script_arguments
from hostler._core.sweep.spaces.kinds import Space, Spaces, spaces_from_json, spaces_to_json
from hostler._core.sweep.spaces.parsing import SpaceFunction, parse_space, spaces_from_arguments, spaces_from_python
from hostler._core.sweep.spaces.relations import swept_names
from hostler._core.sweep.spaces.wandb_file import (
    EarlyTerminate,
    SweepFile,
    expand_command,
    python_target,
    read_sweep_file,
)

__all__ = [
    "EarlyTerminate",
    "Space",
    "SpaceFunction",
    "Spaces",
    "SweepFile",
    "expand_command",
    "parse_space",
    "python_target",
    "read_sweep_file",
    "script_arguments",
    "spaces_from_arguments",
    "spaces_from_json",
    "spaces_from_python",
    "spaces_to_json",
    "swept_names",
]
