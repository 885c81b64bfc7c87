"""The ways in which a process or a run ends."""

from __future__ import annotations

import signal
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hostler._core.protocol.events import EndStatus


# The exit status of a launcher under a scheduler that is to be started again.
RUN_AGAIN = 128 + signal.SIGTERM


@dataclass(frozen=True)
class Stop:
    """A request to end a run gracefully."""

    reason: str
    signal: int | None = None  # Gives the exit status.
    status: EndStatus = "stopped"

    @classmethod
    def by_signal(cls, number: int) -> Stop:
        if number == WARNING_SIGNAL:
            return WALL_TIME
        return cls("Ctrl-C" if number == signal.SIGINT else signal_name(number), number)

    @property
    def exit_status(self) -> int:
        return 128 + self.signal if self.signal else 0


TIME_LIMIT = Stop("its time limit")
STOP_COMMAND = Stop("hostler stop", signal.SIGTERM)
SAVED_FILE = Stop("the saving of a file")
MOVED_FOLDER = Stop("the moving or removal of its folder", signal.SIGTERM)
CLOSED_OUTPUT = Stop("the closing of its output", signal.SIGPIPE)
# By this a scheduler says that the job's time is nearly up. It kills no process that is not ready for it.
WARNING_SIGNAL = signal.SIGURG
WALL_TIME = Stop("the end of its wall time", WARNING_SIGNAL)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def describe_status(status: int) -> str:
    return f"was killed by {signal_name(-status)}" if status < 0 else f"exited with status {status}"


def error_line(error: Mapping[str, Any]) -> str:
    parts = [error["type"] if error.get("traceback") else "", error["message"]]
    return (": ".join(filter(None, parts)) or "?").splitlines()[0][:160]
