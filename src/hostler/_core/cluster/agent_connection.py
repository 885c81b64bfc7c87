"""The launcher's connections to its agents.

Each has a reader thread. It hands replies to whoever waits for them, writes workers' output, and posts
all other messages to the loop. So a pager that stops reading holds up the output, and never a time
limit or a Ctrl-C.
"""

from __future__ import annotations

import itertools
import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Protocol, TypeVar, cast

from hostler._core.backends.base import Channel
from hostler._core.cluster.event_loop import EventLoop
from hostler._core.protocol import messages

R = TypeVar("R")

_Unasked = messages.AgentGotSigterm | messages.AboutGang

_MAX_UNHANDLED = 16  # Batches of one agent's messages that may wait for the loop. Its reader then waits too.
# Metrics that follow each other faster than this are left to gather: waking two threads costs more than handling one.
_GATHERING_SECONDS = 0.002
_PLENTY = 32 * 1024  # Bytes.
_SUSPENSION_SECONDS = 5.0  # How long Ctrl-Z waits for hosts that take no data.


class GangListener(Protocol):
    """Receives the messages about one gang."""

    def on_received(self, message: messages.AboutGang) -> None:
        """See each message first, on its agent's reader thread."""

    def on_message(self, agent: AgentConnection, message: messages.AboutGang) -> None:
        """Handle each message other than `WorkerOutput`, on the loop."""

    def on_agent_lost(self, agent: AgentConnection) -> None:
        """Learn, on the loop, that some agent is gone. It need not be one of this gang's."""


class AgentConnection:
    """The connection to one agent. Any thread may send, and any but the loop may wait for a reply."""

    def __init__(self, channel: Channel) -> None:
        self.loss: str | None = None  # How the agent went, once it has.
        self._channel = channel
        self._sending = threading.Lock()
        self._ids = itertools.count()
        self._awaited: dict[str, queue.SimpleQueue[messages.Reply | None]] = {}
        self.on_progress: Callable[[str], None] = lambda text: None  # Called on the reader thread.
        self._room = threading.Semaphore(_MAX_UNHANDLED)
        self._is_closed = False

    def send(self, message: messages.LauncherToAgent) -> None:
        """Send, or do nothing if the agent is gone."""
        if self.loss is None:
            encoded = messages.encode(message)
            with self._sending:
                self._channel.send(encoded)

    def flush(self, seconds: float) -> None:
        """Wait at most this long until all that was sent has been written."""
        if self.loss is None:
            self._channel.flush(seconds)

    def request(self, request: messages.Request[R]) -> Callable[[], R]:
        """Send a request, and return a function that waits for its value. So many hosts can work at once.

        That function raises ConnectionError if the agent is lost, and another OSError if it refuses.
        """
        request.id = str(next(self._ids))
        replies = self._awaited[request.id] = queue.SimpleQueue()
        if self.loss is not None:
            replies.put(None)
        self.send(cast("messages.LauncherToAgent", request))

        def wait() -> R:
            reply = replies.get()
            del self._awaited[request.id]
            if reply is None:
                raise ConnectionError(self.loss)
            return request.value_of(reply)

        return wait

    def ask(self, request: messages.Request[R]) -> R:
        return self.request(request)()

    def close(self) -> None:
        """Have the agent end, and wait for that."""
        self._is_closed = True
        self._room.release()  # The reader may be waiting for a loop that no longer runs.
        self._channel.close()

    def read(self, on_messages: Callable[[list[_Unasked]], None]) -> None:
        """Be the reader thread, until the agent is gone. `on_messages` gets those that arrived together."""
        decoder, last_metrics = messages.Decoder[messages.AgentToLauncher](), 0.0
        try:
            while received := self._channel.receive():
                unasked: list[_Unasked] = []
                for message in decoder.feed(received):
                    if isinstance(message, messages.Reply):
                        self._awaited[message.id].put(message)
                    elif isinstance(message, messages.Progress):
                        self.on_progress(message.text)
                    elif not isinstance(message, messages.Ping):
                        unasked.append(message)
                if unasked:
                    on_messages(unasked)
                if unasked and isinstance(unasked[-1], messages.LogMetrics) and not unasked[-1].id:
                    if time.monotonic() - last_metrics < _GATHERING_SECONDS and len(received) < _PLENTY:
                        time.sleep(_GATHERING_SECONDS)
                    last_metrics = time.monotonic()
        finally:
            self._channel.close()
            self.loss = self._channel.explain_end()
            for replies in list(self._awaited.values()):
                replies.put(None)

    def post(self, loop: EventLoop, handle: Callable[[], None]) -> None:
        """From the reader thread: pass work to the loop, first waiting if that is far behind."""

        def handle_and_make_room() -> None:
            self._room.release()
            handle()

        if not self._is_closed:
            self._room.acquire()
            loop.post(handle_and_make_room)


class Agents:
    """All of a launcher's agent connections. It passes each message to the listener of the gang that it is about.

    `connect` may be called on any thread, and the rest only on the one that runs the loop.
    """

    def __init__(self, loop: EventLoop) -> None:
        self.loop = loop
        self.connections: list[AgentConnection] = []
        self.on_sigterm: Callable[[], object] = lambda: None  # Called on the loop when an agent has got SIGTERM.
        self._listeners: dict[int, GangListener] = {}
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._is_closed = False

    @property
    def is_idle(self) -> bool:
        return not self._listeners

    def connect(self, channel: Channel) -> AgentConnection:
        agent = AgentConnection(channel)
        threading.Thread(target=self._read, args=[agent], name="hostler-agent", daemon=True).start()
        with self._lock:
            # A host that is away is tried again and again.
            self.connections = [*(each for each in self.connections if each.loss is None), agent]
            is_too_late = self._is_closed
        if is_too_late:  # A reconnection has outlasted the launcher.
            agent.close()
        return agent

    def close(self) -> None:
        """End all agents, in parallel since each may take a moment."""
        with self._lock:
            self._is_closed = True
            threads = [threading.Thread(target=agent.close) for agent in self.connections]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    def announce_suspension(self) -> None:
        """Send `Suspend`, and wait until it is written: the threads that write are about to be suspended too."""
        for agent in self.connections:
            agent.send(messages.Suspend())
        deadline = time.monotonic() + _SUSPENSION_SECONDS
        for agent in self.connections:
            agent.flush(max(deadline - time.monotonic(), 0))

    def announce_continuation(self) -> None:
        for agent in self.connections:
            agent.send(messages.Continue())

    def register(self, listener: GangListener) -> int:
        """Return the number that messages about the listener's gang will have."""
        number = next(self._numbers)
        self._listeners[number] = listener
        return number

    def unregister(self, number: int) -> None:
        del self._listeners[number]

    def _read(self, agent: AgentConnection) -> None:
        try:
            agent.read(partial(self._route, agent))
        except BaseException as error:
            self.loop.post_error(error)
        self.loop.post(partial(self._on_lost, agent))

    def _route(self, agent: AgentConnection, arrived: list[_Unasked]) -> None:
        batch: list[messages.AboutGang] = []
        for message in arrived:
            if batch and not isinstance(message, messages.LogMetrics):  # What its listener posts must come later.
                agent.post(self.loop, partial(self._dispatch, agent, batch))
                batch = []
            if isinstance(message, messages.AgentGotSigterm):
                self.loop.post(lambda: self.on_sigterm())
            elif listener := self._listeners.get(message.gang):
                listener.on_received(message)
                if not isinstance(message, messages.WorkerOutput):
                    batch.append(message)
        if batch:
            agent.post(self.loop, partial(self._dispatch, agent, batch))

    def _dispatch(self, agent: AgentConnection, batch: list[messages.AboutGang]) -> None:
        for message in batch:
            if listener := self._listeners.get(message.gang):
                listener.on_message(agent, message)

    def _on_lost(self, agent: AgentConnection) -> None:
        for listener in list(self._listeners.values()):
            listener.on_agent_lost(agent)
