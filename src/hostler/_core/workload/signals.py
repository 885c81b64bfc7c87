"""Turn the launcher's signals into calls on its loop."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from hostler._core.cluster.agent_connection import Agents
from hostler._core.protocol.endings import WARNING_SIGNAL, Stop

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)


class Controllable(Protocol):
    """What signals act on: a `Controller`, a `Cleanup` or a `Follower`."""

    @property
    def is_stopping(self) -> bool: ...

    def stop(self, request: Stop) -> None: ...

    def kill(self) -> None: ...

    def send_signal(self, name: str) -> None: ...


class Signals:
    """Passes signals to a target, on the loop. The first Ctrl-C stops it, and a later one kills it."""

    def __init__(self, agents: Agents, target: Controllable) -> None:
        self.target = target
        self.received: list[int] = []  # Termination signals, including those that came after the loop had ended.
        self._agents = agents
        self._has_stopped = False

    @contextmanager
    def catching(self, under_scheduler: bool = False) -> Iterator[None]:
        """Install the handlers. Enter before a launch is announced or recorded: whoever sees it may signal at once.

        Only the main thread has signals, so elsewhere this does nothing. Under a scheduler, its warning of
        the wall time stops the target too, and so does a SIGTERM to any agent.
        """
        numbers = [*_STOPPING, *_PASSED_ON, signal.SIGTSTP]
        if under_scheduler:
            numbers.append(WARNING_SIGNAL)
            self._agents.on_sigterm = lambda: self._act(signal.SIGTERM)
        previous = {}
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                # SIGHUP and SIGTSTP stay ignored if the parent ignored them, as `nohup` does.
                if number not in (signal.SIGHUP, signal.SIGTSTP) or signal.getsignal(number) != signal.SIG_IGN:
                    previous[number] = signal.signal(number, self._on_signal)
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _on_signal(self, number: int, _frame: object) -> None:
        if number in _STOPPING:
            self.received.append(number)
        self._agents.loop.post(lambda: self._act(number))

    def _act(self, number: int) -> None:
        if number in _PASSED_ON:
            self.target.send_signal(signal.Signals(number).name)
        elif number == signal.SIGTSTP:
            self.target.send_signal("SIGSTOP")
            self._agents.announce_suspension()
            os.kill(os.getpid(), signal.SIGSTOP)
            self._agents.announce_continuation()
            self.target.send_signal("SIGCONT")
        elif number == signal.SIGINT and (self._has_stopped or self.target.is_stopping):
            self.target.kill()
        else:
            self._has_stopped = True
            self.target.stop(Stop.by_signal(number))


def pass_on(received: Sequence[int]) -> None:
    """Raise the first signal again, now that the workers have ended, so that a Python caller gets its usual effect."""
    if received:
        signal.raise_signal(received[0])
