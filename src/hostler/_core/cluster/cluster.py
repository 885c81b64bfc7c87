"""A job's hosts, each with its agent: acquired, checked, given the code, reconnected, and added to."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from hostler._core.backends.base import Backend
from hostler._core.cluster.agent_connection import AgentConnection, Agents
from hostler._core.cluster.event_loop import TaskQueue
from hostler._core.cluster.failures import Failure
from hostler._core.cluster.prepared_job import PreparedJob
from hostler._core.errors import UnavailableError, UsageError
from hostler._core.job.hardware import Hardware, choose_gpus
from hostler._core.job.hosts import LOCAL_HOST, Host
from hostler._core.job.strategies import STRATEGIES
from hostler._core.job.variables import HOLDS_DEVICES
from hostler._core.machine.networks import Address, candidates
from hostler._core.options.durations import format_duration
from hostler._core.protocol import messages
from hostler._core.store.folder import Folder
from hostler._core.sync.trees import list_entries

if TYPE_CHECKING:
    from hostler._core.protocol.specs import HostReport

R = TypeVar("R")


_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 15.0  # Between tries to reach a host that is away.

_INSTALL_AS = {"keras_tuner": "keras-tuner tensorboard", "horovod": "horovod, with HOROVOD_WITH_GLOO=1 set"}


@dataclass(eq=False)
class Node:
    """A host whose agent has answered. A reconnection gives it a new agent, and changes it only on the loop."""

    host: Host
    agent: AgentConnection
    report: HostReport
    hardware: Hardware  # With only the GPUs that the job may use.
    signals_workers: bool  # The scheduler ends a job by signalling all of its processes.
    address: Address | None = None  # At which the other nodes reach it.
    scratch: Path | None = None  # Set if it does not see the launcher's files.
    is_given_up: bool = False

    @property
    def slots(self) -> int:
        return self.host.slots or max(len(self.hardware.gpus), 1)

    def failure(self, agent: AgentConnection) -> Failure:
        """Return the failure that the loss of this agent of the node's amounts to."""
        if self.host is LOCAL_HOST:
            return Failure(None, "AgentDied", f"Hostler's agent {agent.loss}")
        return Failure(None, "HostLost", f"{self.host.name} is lost: {agent.loss}", details={"host": self.host.name})


@dataclass(frozen=True)
class _Rejection:
    """Why a host cannot run the job."""

    host: Host
    problems: Sequence[str]
    is_outage: bool = False


class Cluster:
    """The nodes that a launcher runs its workers on.

    Before the loop runs, the launcher calls `start_agents`, `check` and `deliver`, which block. While it runs,
    `reconnect` and `assign_addresses` do the same work on background threads, and call back. A named host that
    cannot be reached is away: it is tried again for as long as the loop runs, and comes back as a new node.
    """

    def __init__(self, backend: Backend, prepared: PreparedJob, agents: Agents, say: Callable[[str], None]) -> None:
        self._say = say
        self.prepared, self.agents, self.loop = prepared, agents, agents.loop
        self.nodes: list[Node] = []
        self.is_local = False  # The one node is this machine, with as many slots as are asked for.
        self.on_node_added: Callable[[Node], object] = lambda node: None
        self._backend, self._settings = backend, prepared.job.settings
        self._started: list[tuple[Host, AgentConnection]] = []
        self._code: tuple[Folder, Path] | None = None
        self._away: set[Host] = set()
        self._waiting: list[Callable[[], object]] = []
        self._reconnecting: dict[Node, list[Callable[[], object]]] = {}

    @property
    def usable_nodes(self) -> list[Node]:
        return [node for node in self.nodes if not node.is_given_up]

    @property
    def queues(self) -> bool:
        """Whether the job waits for devices in its hosts' queues."""
        return self._settings.queue and not self._has_devices

    @property
    def reports_gpu_use(self) -> bool:
        """Whether the job starts at once on GPUs that others may be waiting for."""
        return not (self._settings.queue or self._has_devices)

    @property
    def _has_devices(self) -> bool:
        """Whether they have been given to the job already: by a scheduler, or by the run that has started it."""
        return self._backend.has_own_queue or (self.is_local and HOLDS_DEVICES in os.environ)

    @property
    def has_hosts_away(self) -> bool:
        return bool(self._away)

    @property
    def has_shrunk(self) -> bool:
        return len(self.usable_nodes) < len(self._started)

    def start_agents(self, cached: AgentConnection | None = None) -> None:
        """Acquire the hosts and start an agent on each, without waiting for them. A cached agent is used as it is."""
        hosts = self._backend.acquire()
        self.is_local = not hosts
        self._started = [(host, cached or self._start_agent(host)) for host in hosts or [LOCAL_HOST]]

    def check(self) -> list[str]:
        """Hear from every host, and refuse the job with all that is wrong at once. Return notes for the user."""
        examined = self._examine(self._started)
        self.nodes = [each for each in examined if isinstance(each, Node)]
        rejected = [each for each in examined if isinstance(each, _Rejection)]
        least = self._settings.min_workers
        least = 1 if self.queues else least  # Any one host may do.
        if rejected and not (least and sum(node.slots for node in self.nodes) >= least):
            raise self._error(rejected, len(examined))
        for (_, agent), each in zip(self._started, examined, strict=True):
            if isinstance(each, _Rejection):
                agent.close()
                if each.is_outage:
                    self._keep_trying(each.host, _FIRST_PAUSE)
        notes = [f"going on without {each.host.name}: {'; '.join(each.problems)}" for each in rejected]
        for package in sorted(self._remote_frameworks):
            versions = {node.report["packages"][package]: node.host.name for node in self.nodes}
            if len(versions) > 1:
                notes.append(f"{package} differs: " + ", ".join(f"{v} on {name}" for v, name in versions.items()))
        return notes

    def require(self, package: str, purpose: str, nodes: Sequence[Node]) -> None:
        """Refuse the job if any of these nodes lacks a package."""
        lacking = [node for node in nodes if node.report["packages"][package] is None]
        if lacking:
            raise self._error(
                [_Rejection(each.host, [_lacking(package, purpose)]) for each in lacking], len(self.nodes)
            )

    def deliver(self, folder: Folder, code: Path) -> None:
        """Give the snapshot to the nodes that do not see the folder, and to any that join later."""
        self._code = folder, code
        self._deliver(self.nodes)

    def choose_addresses(self, nodes: Sequence[Node]) -> dict[Node, Address]:
        """Return addresses at which these nodes reach each other. It blocks."""
        known = [(node.host.name, [Address(**each) for each in node.report["addresses"]]) for node in nodes]
        choices = candidates(known, self._settings.interface)
        chosen = next((each for each in choices if len(choices) == 1 or self._can_reach(nodes, each)), choices[0])
        return dict(zip(nodes, chosen, strict=True))

    def assign_addresses(self, then: Callable[[str | None], object], nodes: Sequence[Node] = ()) -> None:
        """Choose addresses anew in the background, as after a host has come back. `then` gets the problem, if any."""

        def assign(addresses: Mapping[Node, Address]) -> None:
            for node, address in addresses.items():
                node.address = address
            then(None)

        choose = partial(self.choose_addresses, nodes or self.usable_nodes)
        TaskQueue(self.loop, "connect").submit(choose, assign, lambda error: then(str(error)))

    def reconnect(self, nodes: Collection[Node], then: Callable[[], object]) -> None:
        """Start a new agent on each of these nodes that has lost its own. A node where that fails is given up.

        `then` is called on the loop when all are settled; at once, if none was lost.
        """
        lost = {node for node in nodes if node.agent.loss and not node.is_given_up}
        if not lost:
            then()

        def on_settled(node: Node) -> None:
            lost.remove(node)
            if not lost:
                then()

        for node in list(lost):
            if node not in self._reconnecting:
                self._reconnecting[node] = []
                self._connect_in_background(node.host, partial(self._on_reconnected, node))
            self._reconnecting[node].append(partial(on_settled, node))

    def dismiss(self, nodes: Collection[Node]) -> None:
        """End the agents of nodes that are not needed now. `reconnect` brings them back."""
        for node in nodes:
            node.scratch = None
            TaskQueue(self.loop, "connect").submit(node.agent.close)

    def wait_for_hosts(
        self, is_enough: Callable[[], bool], say: Callable[[str], None], then: Callable[[], object]
    ) -> None:
        """Call back when enough hosts are back, when none is left to wait for, or after `--start-timeout`."""

        def check(is_too_late: bool = False) -> None:
            if check in self._waiting and (is_too_late or is_enough() or not self._away):
                self._waiting.remove(check)
                then()

        self._waiting.append(check)
        check()
        if check in self._waiting:
            seconds, names = self._settings.start_timeout, ", ".join(sorted(host.name for host in self._away))
            say(f"waiting for {names} to come back, for up to {format_duration(seconds)} (--start-timeout)")
            self.loop.call_later(seconds, partial(check, is_too_late=True))

    def _keep_trying(self, host: Host, pause: float) -> None:
        def on_connected(joined: Node | UsageError) -> None:
            if isinstance(joined, UnavailableError):
                self._keep_trying(host, min(2 * pause, _LONGEST_PAUSE))
                return
            self._away.remove(host)
            if isinstance(joined, Node):
                self._add_node(joined)
            for check in list(self._waiting):
                check()

        if self._backend.takes_hosts and not self.is_local:
            self._away.add(host)
            self.loop.call_later(pause, partial(self._connect_in_background, host, on_connected))

    def _add_node(self, node: Node) -> None:
        """Put a node in the place that its host was named in, so that the ranks are where they were."""
        places = {host: place for place, (host, _) in enumerate(self._started)}
        others = [each for each in self.nodes if each.host != node.host]
        self.nodes = sorted([*others, node], key=lambda each: places.get(each.host, len(places)))
        self.on_node_added(node)

    def _on_reconnected(self, node: Node, joined: Node | UsageError) -> None:
        if isinstance(joined, UsageError):
            node.is_given_up = True
            if isinstance(joined, UnavailableError):
                self._keep_trying(node.host, _FIRST_PAUSE)
        else:
            node.agent, node.report, node.hardware = joined.agent, joined.report, joined.hardware
            node.scratch = joined.scratch
        for callback in self._reconnecting.pop(node):
            callback()

    def _connect_in_background(self, host: Host, then: Callable[[Node | UsageError], object]) -> None:
        def connect() -> Node | UsageError:
            agent = None
            try:
                agent = self._start_agent(host)
                [examined] = self._examine([(host, agent)])
                if isinstance(examined, _Rejection):
                    raise self._error([examined], 1)
                self._deliver([examined])
            except UsageError as error:
                if agent:
                    agent.close()
                return error
            return examined

        # A queue for each host, so that one that hangs delays no other.
        TaskQueue(self.loop, "connect").submit(connect, then)

    def _start_agent(self, host: Host) -> AgentConnection:
        return self.agents.connect(self._backend.start_agent(host, self.prepared.variables))

    @property
    def _remote_frameworks(self) -> Collection[str]:
        """The frameworks to check for. On this machine the worker's own ImportError says more."""
        return () if self.is_local else self.prepared.preload.frameworks

    def _needs(self) -> dict[str, str]:
        """Return the modules that must be installed, each with what needs it."""
        settings = self._settings
        needs = dict.fromkeys(self._remote_frameworks, "the target")
        needs |= {module.partition(".")[0]: "--preload" for module in settings.preload}
        if settings.legacy_keras:
            needs["tf_keras"] = "--legacy-keras"
        if package := STRATEGIES[settings.strategy].package:
            needs[package] = f"-s {settings.strategy}"
        return needs

    def _examine(self, started: Sequence[tuple[Host, AgentConnection]]) -> list[Node | _Rejection]:
        packages = list(self._needs())
        if library := STRATEGIES[self._settings.strategy].library:
            packages.append(library)
        describe = partial(messages.DescribeHost, packages=packages, addresses=not self.is_local)
        if environment := self.prepared.to_install:
            from hostler._core.cluster.installing import install_then

            reports = [install_then(agent, host, environment, self._say, describe()) for host, agent in started]
        else:
            reports = [agent.request(describe()) for _, agent in started]
        return [self._judge(host, agent, report) for (host, agent), report in zip(started, reports, strict=True)]

    def _judge(self, host: Host, agent: AgentConnection, wait: Callable[[], HostReport]) -> Node | _Rejection:
        try:
            report = wait()
        except OSError as error:
            return _Rejection(host, [str(error)], is_outage=True)
        except UsageError as error:
            return _Rejection(host, [str(error)])
        problems = [_lacking(name, why) for name, why in self._needs().items() if report["packages"][name] is None]
        theirs, ours = (".".join(map(str, version[:2])) for version in (report["python"], sys.version_info))
        if self.prepared.job.target.kind == "call" and theirs != ours:
            problems.append(f"a function pickled by Python {ours} cannot run in its {theirs}: use --python")
        hardware = Hardware.from_json(report["hardware"])
        if not self.is_local:
            hardware = dataclasses.replace(hardware, host=host.name)
        try:
            asked = self._backend.expected_gpus(host) if self._settings.num_gpus != 0 else 0
            hardware = choose_gpus(hardware, self._settings, asked or None, self.queues)
        except UsageError as error:
            problems.append(str(error))
        if problems:
            return _Rejection(host, problems)
        return Node(host, agent, report, hardware, self._backend.signals_workers)

    def _deliver(self, nodes: Sequence[Node]) -> None:
        if self.is_local or self._code is None:
            return
        folder, code = self._code
        record, created, cwd = str(folder.path / "run.json"), folder.record()["created"], self.prepared.job.cwd
        sees = self._ask_each({node: messages.SeesRunFolder(record=record, created=created, cwd=cwd) for node in nodes})
        if apart := [node for node in nodes if not sees[node]]:
            request = _code_request(code, (folder.record().get("git") or {}).get("commit"))
            for node, scratch in self._ask_each({node: request() for node in apart}).items():
                node.scratch = Path(scratch)

    def _can_reach(self, nodes: Sequence[Node], addresses: Sequence[Address]) -> bool:
        """Have each node try the next one's address."""
        following = zip(nodes, [*addresses[1:], addresses[0]], strict=True)
        return all(self._ask_each({node: messages.ProbeAddress(ip=each.ip) for node, each in following}).values())

    def _ask_each(self, requests: Mapping[Node, messages.Request[R]]) -> dict[Node, R]:
        waits = {node: node.agent.request(request) for node, request in requests.items()}
        values = {}
        for node, wait in waits.items():
            try:
                values[node] = wait()
            except OSError as error:
                is_outage = isinstance(error, ConnectionError)
                raise self._error([_Rejection(node.host, [str(error)], is_outage)], len(self.nodes)) from None
        return values

    def _error(self, rejected: Sequence[_Rejection], total: int) -> UsageError:
        kind = UnavailableError if all(each.is_outage for each in rejected) else UsageError
        if self.is_local:
            return kind("; ".join(problem for each in rejected for problem in each.problems))
        width = max(len(each.host.name) for each in rejected)
        rows = [f"  {each.host.name:{width}}  {problem}" for each in rejected for problem in each.problems]
        return kind("\n".join([f"{len(rejected)} of {total} hosts cannot run the job:", *rows]))


def _lacking(name: str, purpose: str) -> str:
    package = _INSTALL_AS.get(name, name.replace("_", "-"))
    return f"{purpose} needs {name}, which is not installed: pip install {package}"


def _code_request(code: Path, commit: str | None) -> Callable[[], messages.InstallCode]:
    """Return what makes the request, for each host, that gives it a snapshot."""
    import zlib

    entries = list_entries(code, lambda name: name.endswith("__pycache__"))
    data = zlib.compress(b"".join((code / name).read_bytes() for name, each in entries.items() if each.is_file), 1)
    return partial(messages.InstallCode, entries=entries, commit=commit, data=data)
