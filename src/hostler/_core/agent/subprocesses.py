"""The socket by which Python processes that a worker starts reach the agent, such as the ranks under a torchrun."""

from __future__ import annotations

import os
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from hostler._core.machine.loop import Connection, Loop
from hostler._core.protocol import messages
from hostler._core.worker.control_file import ControlFile

_CREDENTIALS = struct.Struct("3i")  # Process, user and group.

_Connection = Connection[messages.WorkerToAgent, messages.Reply]


class Subprocesses:
    """Listens for one worker's subprocesses, and gives each a connection and a control file of its own.

    Inherited descriptors would not do: Python's `subprocess` closes them. The socket has a name in Linux's
    abstract namespace, so no file is left behind, and only the agent's own user may use it. Elsewhere there
    is none. Its `WorkerHandle` calls it on the agent's only thread.
    """

    def __init__(
        self, loop: Loop, on_message: Callable[[messages.WorkerToAgent], None], new_control: Callable[[], ControlFile]
    ) -> None:
        self._loop, self._on_message, self._new_control = loop, on_message, new_control
        self._connected: dict[int, tuple[_Connection, ControlFile]] = {}  # By descriptor.
        self._senders: dict[str, int] = {}  # The descriptor of each request that has no reply yet.
        self._listener: socket.socket | None = None
        self.address: str | None = None
        if sys.platform == "linux":
            self.address = f"\0hostler-{os.urandom(12).hex()}"
            self._listener = socket.socket(socket.AF_UNIX)
            self._listener.bind(self.address)
            self._listener.listen()
            loop.read(self._listener.fileno(), self._accept)

    def controls(self) -> list[ControlFile]:
        return [control for _, control in self._connected.values()]

    def sender_of(self, request_id: str) -> _Connection | None:
        """Return the connection that waits for this reply, if it is a subprocess's."""
        found = self._connected.get(self._senders.pop(request_id, -1))
        return found[0] if found else None

    def drain(self) -> None:
        for descriptor, (connection, _) in list(self._connected.items()):
            while descriptor in self._connected and connection.receive():
                pass

    def close(self) -> None:
        for descriptor in list(self._connected):
            self._disconnect(descriptor)
        if self._listener:
            self._loop.forget(self._listener.fileno())
            self._listener.close()

    def _accept(self) -> None:
        assert self._listener
        with suppress(OSError), self._listener.accept()[0] as client:
            _, user, _ = _CREDENTIALS.unpack(
                client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            )
            if user != os.geteuid():
                return
            control = self._new_control()
            descriptor = os.dup(client.fileno())
            connection: _Connection = Connection(
                self._loop,
                descriptor,
                partial(self._receive, descriptor),
                partial(self._disconnect, descriptor),
                pausable=True,
            )
            self._connected[descriptor] = connection, control
            socket.send_fds(client, [b"!"], [control.descriptor])

    def _receive(self, descriptor: int, message: messages.WorkerToAgent) -> None:
        if isinstance(message, messages.Request) and message.id:
            self._senders[message.id] = descriptor
        self._on_message(message)

    def _disconnect(self, descriptor: int) -> None:
        connection, control = self._connected.pop(descriptor)
        connection.close()
        os.close(control.descriptor)
