"""When a run's files are copied to and from the hosts that do not see its folder."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from hostler._core.cluster.agent_connection import AgentConnection
from hostler._core.cluster.cluster import Cluster, Node
from hostler._core.cluster.event_loop import EventLoop, TaskQueue, Timer
from hostler._core.store.folder import Folder
from hostler._core.supervisor.cleanup import Cleanup
from hostler._core.sync.mirror import Mirror, Writers
from hostler._core.sync.scratch import RUNS, WORK

_PAUSE_SECONDS = 10
_PAUSE_PER_COPYING = 4  # So that a large file that keeps changing takes a fifth of the time at most.


class RunMirrors:
    """One run's or trial's mirrors. Its `Supervisor` calls it on the loop, and it copies on a thread of its own."""

    def __init__(self, loop: EventLoop, folder: Folder, is_trial: bool, say: Callable[[str], None]) -> None:
        self._loop, self._say = loop, say
        self._written = folder if is_trial else folder.outermost  # An action may write anywhere in its model's folder.
        self._own_part = folder.name.removeprefix(self._written.name).lstrip("/")
        self._tasks, self._writers = TaskQueue(loop, "mirrors"), Writers()
        self._by_agent: dict[AgentConnection, Mirror] = {}
        self._attempt_is_over = threading.Event()
        self._timer: Timer | None = None  # Of the next fetch. None while one is under way.
        self._earliest, self._is_wanted = 0.0, False
        self.current: list[Mirror] = []  # Those of the latest attempt.

    def begin_attempt(self, nodes: Sequence[Node], then: Callable[[str | None], object]) -> None:
        """Send the run's files to the nodes, and from then on fetch their changes. `then` gets the problem, if any."""
        mirrors = self.current = [self._mirror_of(node) for node in nodes if node.scratch]
        is_over = self._attempt_is_over = threading.Event()

        def send() -> str | None:
            for mirror in mirrors:
                try:
                    mirror.send(self._own_part, is_over)
                except ConnectionError:
                    pass  # The attempt fails for its lost host.
                except OSError as error:
                    return f"cannot copy the run's files to {mirror.host}: {error}"
            return None

        if mirrors:
            self._tasks.submit(send, then)
            self._on_fetched(is_over, 0)
        else:
            then(None)

    def fetch_soon(self) -> None:
        """Fetch the hosts' changes as soon as the last copy's pause allows."""
        self._is_wanted = True
        if self._timer:
            self._plan_fetch(self._attempt_is_over)

    def _on_fetched(self, is_over: threading.Event, seconds_spent: float) -> None:
        if not is_over.is_set():
            self._earliest = time.monotonic() + _PAUSE_PER_COPYING * seconds_spent
            self._plan_fetch(is_over)

    def _plan_fetch(self, is_over: threading.Event) -> None:
        if self._timer:
            self._timer.cancel()
        pause = max(self._earliest - time.monotonic(), 0 if self._is_wanted else _PAUSE_SECONDS)
        self._timer = self._loop.call_later(pause, partial(self._begin_fetch, is_over))

    def _begin_fetch(self, is_over: threading.Event) -> None:
        self._timer, self._is_wanted = None, False
        if not is_over.is_set():
            self._tasks.submit(partial(_fetch, self.current, is_over), partial(self._on_fetched, is_over))

    def end_attempt(self) -> None:
        """Cut short a copy that is under way. The clean-up then makes the last."""
        self._attempt_is_over.set()

    def _mirror_of(self, node: Node) -> Mirror:
        assert node.scratch
        if node.agent not in self._by_agent:  # A new agent has a new scratch folder.
            source, say = f"{RUNS}/{self._written.name}", lambda text: self._loop.post(partial(self._say, text))
            mirror = Mirror(node.agent, node.host.name, node.scratch, source, self._written.path, say, self._writers)
            self._by_agent[node.agent] = mirror
        return self._by_agent[node.agent]


def copy_back_working_folders(cluster: Cluster, folder: Folder, say: Callable[[str], None]) -> Cleanup | None:
    """Begin to fetch what workers wrote in their working folders on hosts that do not see ours, if there are any."""

    def say_later(text: str) -> None:
        cluster.loop.post(partial(say, text))

    copies = []
    for node in cluster.nodes:
        if node.scratch and not node.agent.loss:
            name, destination = node.host.name, folder.path / f"from-{node.host.name}"
            copies.append(Mirror(node.agent, name, node.scratch, WORK, destination, say_later))
    if not (copies and folder.exists()):
        return None
    cleanup = Cleanup(cluster.loop, TaskQueue(cluster.loop, "disk"), copies, say)
    cleanup.start()
    return cleanup


def _fetch(mirrors: Sequence[Mirror], is_over: threading.Event) -> float:
    """Return the seconds that it took."""
    began = time.monotonic()
    for mirror in mirrors:
        with suppress(OSError):  # The next turn tries again, and the last one reports.
            mirror.fetch(is_over)
    return time.monotonic() - began
