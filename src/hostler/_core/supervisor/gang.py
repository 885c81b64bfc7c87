"""The state machine of a gang: the workers of one attempt, which start together and fail together.

It takes messages and timers, and sends messages. It has no process, file or thread of its own, so tests
drive it with scripted messages. `attempt.py` connects it to the real world.
"""

from __future__ import annotations

import enum
import signal
from collections.abc import Callable, Sequence
from typing import Protocol

from hostler._core.cluster.event_loop import Clock, Timer
from hostler._core.cluster.failures import NOT_FINITE, Failure, first_failure
from hostler._core.job.environment import ports_needed
from hostler._core.job.plan import Plan
from hostler._core.protocol import messages
from hostler._core.protocol.endings import Stop

# After a failure the peers are of no more use, and may be stuck in a collective for good. Only a save
# that they have begun gets all of the grace.
_KILL_AFTER_FAILURE = 2.0
# A broken connection has a cause, which is given this long to be reported before the peers are interrupted.
_WAIT_FOR_CAUSE = 1.0

GangUpdate = (
    messages.PortsReserved
    | messages.StopCallsHeld
    | messages.Joining
    | messages.Joined
    | messages.TargetReturned
    | messages.ThreadsRemain
    | messages.TargetRaised
    | messages.InterruptHidError
    | messages.WorkerDied
    | messages.WorkerGone
)


class Phase(enum.Enum):
    NEW = enum.auto()
    RESERVING_PORTS = enum.auto()
    RUNNING = enum.auto()
    ENDED = enum.auto()


class GangEffects(Protocol):
    """All that a gang does to the world."""

    def send(self, node: int, message: messages.LauncherToAgent) -> None: ...

    def start_workers(self, ports: Sequence[Sequence[int]]) -> None:
        """Send `StartWorkers` to every node."""

    def on_failing(self) -> None:
        """A worker has failed. The others are still to be ended."""

    def on_grace_over(self) -> None: ...

    def on_ended(self, failure: Failure | None) -> None:
        """No process is left. This is the last call."""


class Gang:
    """Decides when a gang's workers start, stop and are killed, and which failure came first. It runs on the loop.

    A stop takes two steps, so that all ranks get True from the same call of `should_stop`: every node holds
    its workers' next call and reports their counts, and then all are told the call after the highest.
    """

    def __init__(self, number: int, plan: Plan, clock: Clock, effects: GangEffects) -> None:
        self.phase = Phase.NEW
        self._number, self._clock, self._effects = number, clock, effects
        self._settings, self._workers_by_node = plan.job.settings, plan.by_node()
        self._timers: list[Timer] = []
        # By node.
        self._ports: dict[int, list[int]] = {}
        self._held_calls: dict[int, int] = {}
        self._lost_nodes: set[int] = set()
        # Sets of ranks.
        self._servers = {worker.rank for worker in plan.workers if worker.serves}
        self._living = {worker.rank for worker in plan.workers}  # Some process of theirs may be left.
        self.unfinished = self._living - self._servers  # Their code has not returned.
        self._joining: set[int] = set()
        self._not_joined = set(self._living)
        self._failures: list[Failure] = []
        self._stop: Stop | None = None
        self._waiting_for_stop: list[Callable[[], None]] | None = None  # A list between the two steps of a stop.
        self._has_interrupted = False

    @property
    def has_finished(self) -> bool:
        """Tell whether all the code has returned, though processes may still be exiting."""
        return not self.unfinished

    def start(self) -> None:
        self.phase = Phase.RESERVING_PORTS
        for node, workers in enumerate(self._workers_by_node):
            self._effects.send(node, messages.ReservePorts(gang=self._number, count=ports_needed(workers)))

    def stop(self, request: Stop) -> None:
        """Stop gracefully, and kill what is left after `--grace`."""
        if self.phase is Phase.ENDED or self._stop:
            return
        self._stop, self._waiting_for_stop = request, []
        self._send_to_all(messages.HoldStopCalls(gang=self._number))
        self._call_later(self._settings.grace, self._on_grace_over)

    def kill(self) -> None:
        if self.phase is not Phase.ENDED:
            self._has_interrupted = True
            self._send_to_all(messages.KillWorkers(gang=self._number))

    def once_stop_is_set(self, callback: Callable[[], None]) -> None:
        """Call back now, or if a stop is between its two steps, after the second.

        A worker that waits for the pruner must not go on before its `should_stop` knows the answer.
        """
        if self._waiting_for_stop is None:
            callback()
        else:
            self._waiting_for_stop.append(callback)

    def handle(self, node: int, message: GangUpdate) -> None:
        if self.phase is Phase.ENDED:
            return
        match message:
            case messages.PortsReserved():
                self._on_ports(node, message.ports)
            case messages.StopCallsHeld():
                self._held_calls[node] = message.calls
                self._set_stop_if_all_are_held()
            case messages.Joining():
                if not self._joining:
                    self._call_later(self._settings.start_timeout, self._on_start_timeout)
                self._joining.add(message.rank)
            case messages.Joined():
                self._not_joined.discard(message.rank)
            case messages.TargetReturned():
                self.unfinished.discard(message.rank)
            case messages.ThreadsRemain():
                self.unfinished.add(message.rank)
            case messages.TargetRaised():
                self._on_raised(message)
            case messages.InterruptHidError():
                if self._failures and all(each.is_lost_peer for each in self._failures):
                    self._failures.append(Failure.from_exception(message.rank, message.error))
            case messages.WorkerDied():
                self._on_died(message)
            case messages.WorkerGone():
                self._living.discard(message.rank)
                if message.unfinished and not (self._stop or self._failures):
                    self._fail(Failure.from_unfinished(message.rank, message.unfinished))
                self._on_fewer_workers()
            case _:
                messages.unhandled(message)

    def on_node_lost(self, node: int, failure: Failure) -> None:
        """A node's agent is gone, and has taken its workers with it. That is a failure unless they were done."""
        if self.phase is Phase.ENDED or node in self._lost_nodes:
            return
        self._lost_nodes.add(node)
        ranks = {worker.rank for worker in self._workers_by_node[node]} & self._living
        self._living -= ranks
        if self.unfinished and ranks & (self.unfinished | self._servers):
            self._fail(failure)
        if self.phase is Phase.RUNNING:
            self._set_stop_if_all_are_held()
            self._on_fewer_workers()
        else:
            self._end()

    @property
    def was_stopped(self) -> bool:
        return self._stop is not None

    def cut_short(self, failure: Failure) -> None:
        """End a gang for a reason that no worker has reported, such as a stall, unless it is ending anyway."""
        if self.phase is Phase.RUNNING and self.unfinished and not (self._stop or self._failures):
            self._fail(failure)

    def _on_ports(self, node: int, ports: list[int]) -> None:
        self._ports[node] = ports
        if len(self._ports) < len(self._workers_by_node):
            return
        if self._stop:
            self._end()
        else:
            self.phase = Phase.RUNNING
            self._effects.start_workers([own for _, own in sorted(self._ports.items())])

    def _set_stop_if_all_are_held(self) -> None:
        answered = self._held_calls.keys() | self._lost_nodes
        if self._stop is None or self._waiting_for_stop is None or len(answered) < len(self._workers_by_node):
            return
        stop_at = messages.StopAtCall(
            gang=self._number,
            call=max(self._held_calls.values(), default=0) + 1,
            by_keyboard=self._stop.signal == signal.SIGINT,
            spare=sorted(self._living - self.unfinished),  # Servers stay up for the chief's last checkpoint.
            is_final=self._stop.status == "pruned",
        )
        self._send_to_all(stop_at)
        waiting, self._waiting_for_stop = self._waiting_for_stop, None
        for callback in waiting:
            callback()

    def _on_grace_over(self) -> None:
        self._effects.on_grace_over()
        self.kill()

    def _on_start_timeout(self) -> None:
        none_has_joined = self._joining <= self._not_joined
        if none_has_joined and not self._stop:
            self._fail(
                Failure.from_start_timeout(sorted(self._not_joined - self._joining), self._settings.start_timeout)
            )

    def _on_raised(self, message: messages.TargetRaised) -> None:
        self.unfinished.add(message.rank)
        failure = Failure.from_raised(message)
        was_told_to_end = self._stop is not None or self._has_interrupted
        if was_told_to_end and message.error["type"] in ("KeyboardInterrupt", "SystemExit"):
            return
        if self._stop and failure.is_lost_peer:  # A peer stopped first.
            return
        self._fail(failure)

    def _on_died(self, message: messages.WorkerDied) -> None:
        rank, status = message.rank, message.status
        if status == 0 and rank not in self._servers:
            self.unfinished.discard(rank)
            return
        if message.was_killed_by_us or self._stop or any(each.rank == rank for each in self._failures):
            return
        if self._has_interrupted and (status > 0 or -status in (signal.SIGINT, signal.SIGTERM)):
            return
        self._fail(Failure.from_death(message))

    def _on_fewer_workers(self) -> None:
        if not self._living:
            self._end()
        elif self._living <= self._servers:
            self.kill()
        elif len(self._living) == 1:
            self._send_to_all(messages.MarkLastWorker(gang=self._number))

    def _fail(self, failure: Failure) -> None:
        self._failures.append(failure)
        self._effects.on_failing()
        if self._stop:
            return  # The others have their grace.
        if len(self._failures) == 1:
            delay = _WAIT_FOR_CAUSE if failure.is_lost_peer else 0
            self._call_later(delay, self._interrupt_peers)
            self._call_later(delay + min(self._settings.grace, _KILL_AFTER_FAILURE), self._kill_after_saves)
            self._call_later(delay + self._settings.grace, self.kill)
        elif not failure.is_lost_peer:
            self._interrupt_peers()

    def _kill_after_saves(self) -> None:
        self._send_to_all(messages.KillWorkers(gang=self._number, after_saves=True))

    def _interrupt_peers(self) -> None:
        if self._has_interrupted:
            return
        self._has_interrupted = True
        self._send_to_all(messages.KillWorkers(gang=self._number, ranks=sorted(self._servers)))
        # A rank that is blamed for a timeout or a stall is still running.
        exiting = {each.rank for each in self._failures if each.type not in ("StartTimeout", "Stall", NOT_FINITE)}
        self._send_to_all(messages.InterruptWorkers(gang=self._number, ranks=sorted(self.unfinished - exiting)))

    def _end(self) -> None:
        self.phase = Phase.ENDED
        for timer in self._timers:
            timer.cancel()
        self._send_to_all(messages.ReleaseGang(gang=self._number))
        self._effects.on_ended(first_failure(self._failures) if self._failures else None)

    def _call_later(self, seconds: float, callback: Callable[[], object]) -> None:
        self._timers.append(self._clock.call_later(seconds, callback))

    def _send_to_all(self, message: messages.LauncherToAgent) -> None:
        for node in range(len(self._workers_by_node)):
            self._effects.send(node, message)
