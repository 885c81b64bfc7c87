"""Keep a queued run or a trial on the GPUs that it was given, whatever its code puts in `CUDA_VISIBLE_DEVICES`.

The name of a given GPU stays, since the code may have read it from the variable. Any other number counts within the
given ones. So a value may be translated again by each process that inherits it. See also `in_own_places`.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from hostler._core.errors import UsageError
from hostler._core.job.hardware import AMD_VARIABLE, NVIDIA_VARIABLE, device_names
from hostler._core.job.variables import GIVEN_GPUS

_VARIABLES = (NVIDIA_VARIABLE, AMD_VARIABLE)


def confine() -> None:
    """Translate the values that this process has started with, and all that it sets later."""
    given = device_names(os.environ[GIVEN_GPUS])
    everything = ",".join(given)
    environ_class: Any = type(os.environ)
    write, delete = environ_class.__setitem__, environ_class.__delitem__

    def write_translated(self: Any, name: Any, value: Any) -> None:
        if name in _VARIABLES and isinstance(value, str):
            value = translated(name, value, given)
        write(self, name, value)

    def delete_but_hide_others(self: Any, name: Any) -> None:
        delete(self, name)
        if name == NVIDIA_VARIABLE:
            os.putenv(name, everything)

    environ_class.__setitem__, environ_class.__delitem__ = write_translated, delete_but_hide_others
    os.environ.setdefault(NVIDIA_VARIABLE, everything)
    for name in _VARIABLES:
        if (value := os.environ.get(name, "")) != translated(name, value, given):
            os.environ[name] = value


def translated(variable: str, value: str, given: Sequence[str]) -> str:
    """Return a value that names only given GPUs. A job that was given none stays on CPUs."""
    if not (names := device_names(value)):
        return value
    own = []
    for name in names if given else ():
        if name not in given and not (name.isdecimal() and int(name) < len(given)):
            count = f"{len(given)} GPUs, which it may number from 0" if given[1:] else "1 GPU, which it may call 0"
            raise UsageError(
                f"the code sets {variable}={value}, and this job was given {count}: "
                "take that out, or ask for more with --num-gpus or --gpus-per-trial"
            )
        own.append(name if name in given else given[int(name)])
    return ",".join(dict.fromkeys(own))
