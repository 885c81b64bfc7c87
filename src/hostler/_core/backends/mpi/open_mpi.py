"""The streams of Open MPI's `mpirun`."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence

from hostler._core.backends.transport import ProcessStreams

# An agent on this machine inherits the variables of `mpirun`, and its workers are to have the usual temporary folder.
_RESTORE = '[ "$TMPDIR" != "$0" ] || TMPDIR=${0%/*}; exec "$@"'


class OpenMpiStreams(ProcessStreams):
    """The `Streams` of an `mpirun` that has a temporary folder to itself.

    Up to Open MPI 4, a user's `mpirun`s share one session folder there, and fail if two create or remove it at once.
    """

    def __init__(self, mpirun: Sequence[str], program: Sequence[str]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="mpirun-", ignore_cleanup_errors=True)
        command = [*mpirun, "sh", "-c", _RESTORE, self._folder.name, *program]
        super().__init__(command, {**os.environ, "TMPDIR": self._folder.name})

    def close(self, patience: float) -> None:
        super().close(patience)
        self._folder.cleanup()
