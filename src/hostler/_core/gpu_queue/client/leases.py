"""The launcher's side of `--queue`: a job's place, its tickets on each host, and the first lease that it wins."""

from __future__ import annotations

import os
import sys
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from hostler._core.cluster.agent_connection import AgentConnection
from hostler._core.cluster.cluster import Cluster, Node
from hostler._core.cluster.event_loop import TaskQueue
from hostler._core.errors import UsageError
from hostler._core.gpu_queue.client.placements import DeviceRequest, Placement, placements_text
from hostler._core.gpu_queue.host import board
from hostler._core.gpu_queue.host.board import new_id
from hostler._core.job.hardware import Hardware
from hostler._core.job.hosts import LOCAL_HOST
from hostler._core.protocol import messages

FOR_HOSTS = "hosts-"  # The start of such a pool's name.


class DeviceQueue:
    """Gets leases for a run or a sweep, all of the same size. It runs on the loop."""

    def __init__(
        self, cluster: Cluster, run: str, place: Place, find_placements: Callable[[Sequence[Node]], list[Placement]]
    ) -> None:
        self.cluster, self.run, self.find_placements = cluster, run, find_placements
        self.priority = cluster.prepared.job.settings.priority
        self.reason = placements_text(find_placements(cluster.usable_nodes))
        self._place, self._is_first = place, True
        self._leases: list[Lease] = []
        cluster.on_node_added = self._on_node_added

    def lease(self, then: Callable[[Lease | None], object], keeps_place: bool = False) -> Lease:
        """Wait for devices. `then` gets the lease once it holds them, or None if no host ever could give them.

        The first lease counts from the job's submission, and so does a later one that `keeps_place`.
        """

        def on_settled(lease: Lease | None) -> None:
            self._place.give_up()
            then(lease)

        id = self._place.id if self._is_first else new_id()
        arrival = self._place.arrival if self._is_first or keeps_place else time.time_ns() // 1000
        self._is_first = False
        self._leases = [*(each for each in self._leases if each.is_waiting), Lease(self, id, arrival, on_settled)]
        self.cluster.loop.post(self._leases[-1].post_tickets)
        return self._leases[-1]

    def _on_node_added(self, _node: Node) -> None:
        for lease in self._leases:
            lease.post_tickets()


class Lease:
    """Devices that are waited for, and then held until `release`.

    A job that fits several hosts has a ticket on each. One that spans hosts takes its share of one after the other, in
    an order that all jobs agree on, so that no two can wait for each other.
    """

    def __init__(self, queue: DeviceQueue, id: str, arrival: int, then: Callable[[Lease | None], object]) -> None:
        self.id, self.is_waiting = id, True
        self.number: int | None = None  # By which the agents know it.
        self.placement: Placement = ()
        self._queue, self._cluster, self._arrival, self._then = queue, queue.cluster, arrival, then
        self._asked: dict[AgentConnection, DeviceRequest] = {}
        self._granted: dict[Node, tuple[AgentConnection, Hardware]] = {}

    @property
    def parts(self) -> dict[Node, Hardware]:
        return {request.node: self._granted[request.node][1] for request in self.placement}

    @property
    def agents(self) -> list[AgentConnection]:
        """The agents that hold the devices. A node that has been reconnected has another, which holds nothing."""
        return [self._granted[request.node][0] for request in self.placement]

    @property
    def is_intact(self) -> bool:
        return self.number is not None and not any(agent.loss for agent in self.agents)

    def release(self) -> None:
        """Stop waiting, or give the devices back. No gang may be left on them."""
        self.is_waiting = False
        self._leave()

    def post_tickets(self) -> None:
        """Begin to wait, or begin again with the hosts that are there now."""
        if not self.is_waiting:
            return
        self._leave()
        self._asked, self._granted, self.placement = {}, {}, ()
        self.number = self._cluster.agents.register(self)
        nodes = self._cluster.usable_nodes
        if lost := [node for node in nodes if node.agent.loss]:
            self._cluster.reconnect(lost, self.post_tickets)
        try:
            placements = self._queue.find_placements([node for node in nodes if node not in lost])
        except UsageError:
            if not (lost or self._cluster.has_hosts_away):
                self.release()
                self._then(None)
            return
        self.placement = placements[0] if len(placements[0]) > 1 else ()
        for request in [self._next_share()] if self.placement else [request for (request,) in placements]:
            self._ask(request)

    def is_wanted_by_others(self, own_ids: Sequence[str], then: Callable[[bool], object]) -> None:
        """Find out in the background whether anybody else waits for such devices on its host."""
        ask = partial(self.agents[0].ask, messages.DescribeQueue(gpus=(), cpus=0))
        pool = self.placement[0].pool
        TaskQueue(self._cluster.loop, "queue").submit(
            ask,
            lambda report: then(any(each["pool"] == pool and each["id"] not in own_ids for each in report["waiting"])),
            lambda _: then(True),
        )

    # The `GangListener`.

    def on_received(self, message: messages.AboutGang) -> None:
        pass

    def on_message(self, agent: AgentConnection, message: messages.AboutGang) -> None:
        if not (self.is_waiting and isinstance(message, messages.DevicesGranted) and agent in self._asked):
            return
        request = self._asked.pop(agent)
        self._granted[request.node] = agent, request.hardware(message.positions)
        self.placement = self.placement or (request,)
        if len(self._granted) < len(self.placement):
            self._ask(self._next_share())
            return
        assert self.number is not None
        while self._asked:
            self._asked.popitem()[0].send(messages.LeaveQueue(gang=self.number))
        if len(self.placement) == 1:
            self._settle(self.number, None)
        else:
            self._cluster.assign_addresses(partial(self._settle, self.number), list(self.parts))

    def on_agent_lost(self, agent: AgentConnection) -> None:
        if agent in self._involved() or any(agent is request.node.agent for request in self.placement):
            self.post_tickets()

    def _settle(self, number: int, problem: str | None) -> None:
        if self.is_waiting and number == self.number:
            self.is_waiting = False
            if problem:
                self.release()
            self._then(None if problem else self)

    def _next_share(self) -> DeviceRequest:
        missing = (request for request in self.placement if request.node not in self._granted)
        return min(missing, key=lambda request: request.node.report["machine"])

    def _ask(self, request: DeviceRequest) -> None:
        assert self.number is not None
        self._asked[request.node.agent] = request
        ticket = request.ticket(self.id, self._queue.priority, self._arrival)
        request.node.agent.send(
            messages.JoinQueue(gang=self.number, ticket=ticket, run=self._queue.run, percent=request.percent)
        )

    def _involved(self) -> list[AgentConnection]:
        return [*self._asked, *(agent for agent, _ in self._granted.values())]

    def _leave(self) -> None:
        if self.number is not None:
            for agent in self._involved():
                agent.send(messages.LeaveQueue(gang=self.number))
            self._cluster.agents.unregister(self.number)
            self.number = None


@dataclass
class Place:
    """A job's place in the queue: when it arrived, and its ticket if it has been detached."""

    id: str = field(default_factory=board.new_id)
    arrival: int = field(default_factory=lambda: time.time_ns() // 1000)
    pool: str = ""
    descriptors: Sequence[int] = ()  # Of the ticket, and of its owner's name.

    def hold(self, placements: Sequence[Placement], priority: int, run: str) -> str:
        """Post the ticket, and say what the job waits for."""
        if sys.platform != "linux":
            return placements_text(placements)
        ticket = placements[0][0].ticket(self.id, priority, self.arrival)
        if placements[0][0].node.host is not LOCAL_HOST:
            requests = [
                (request.node.host, request.pool, request.count, request.positions)
                for placement in placements
                for request in placement
            ]
            pool = f"{FOR_HOSTS}{ticket.pool}-{zlib.crc32(repr((os.getuid(), requests)).encode()):x}"
            ticket = ticket._replace(pool=pool, count=sum(request.count for request in placements[0]), among=1)
        self.pool = ticket.pool
        self.descriptors = [board.post_ticket(ticket).detach(), board.post_owner(self.id, run).detach()]
        return placements_text(placements)

    def close(self) -> None:
        """Close this process's copy of the ticket."""
        for descriptor in self.descriptors:
            os.close(descriptor)
        self.descriptors = ()

    def give_up(self) -> None:
        """Close the ticket, and wake the jobs that are now at the front."""
        if self.descriptors:
            self.close()
            board.wake_front(self.pool)
