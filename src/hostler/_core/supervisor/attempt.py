"""One attempt at a run: a `Gang`, connected to the agents, the console and the run folder."""

from __future__ import annotations

import dataclasses
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from hostler._core.cluster.agent_connection import AgentConnection, Agents
from hostler._core.cluster.event_loop import TaskQueue
from hostler._core.cluster.failures import GROWING, Failure
from hostler._core.cluster.launch_spec import LaunchSpec
from hostler._core.errors import UsageError
from hostler._core.findings.stacks import Reading, labels_by_rank
from hostler._core.findings.watch import Effects, LoopWatch
from hostler._core.job.hardware import Hardware
from hostler._core.options.redaction import redacted
from hostler._core.protocol import messages
from hostler._core.protocol.events import Event, LoopEvent
from hostler._core.protocol.findings import Finding
from hostler._core.store.folder import Folder
from hostler._core.supervisor.files import RunFiles
from hostler._core.supervisor.folder_checkpoints import FolderCheckpoints, ShardedSaves
from hostler._core.supervisor.gang import Gang, Phase
from hostler._core.supervisor.metrics import Metrics
from hostler._core.supervisor.output import Output
from hostler._core.supervisor.record_guard import RecordGuard
from hostler._core.supervisor.stacks import read_stacks, read_work
from hostler._core.supervisor.stalls import StallWatch, stall_failure
from hostler._core.supervisor.subprocess_failures import SubprocessFailures
from hostler._core.sync import remote_files
from hostler._core.sync.trees import within
from hostler._core.workload.console import Console

_NARROWEST_TERMINAL = 20
_WATCHING_SECONDS = 8


@dataclass(frozen=True)
class RunContext:
    """What all attempts at one run share. The callbacks are called on the loop, unless they say otherwise."""

    agents: Agents
    folder: Folder
    console: Console | None  # None for a trial, which prints nothing.
    disk: TaskQueue  # For all slow work on the run folder, so that it happens in order.
    record: Callable[[Event], None]
    say: Callable[[str], None]
    warn: Callable[[str], None]  # The user hears this of a trial too.
    on_worker_started: Callable[[], None]
    on_metrics: Callable[[Metrics], None]
    on_loop: Callable[[LoopEvent], None]
    on_finding: Callable[[Finding], None]
    on_swept_values: Callable[[messages.SweptValuesSeen], None]
    on_chief_lines: Callable[[bytes], None] | None  # Complete lines of output, on the reader thread.
    files: RunFiles
    on_write_error: Callable[[OSError], None]
    integration_states: dict[str, Any]  # Attempts add to it.
    saved_files: list[str]  # It is kept up to date with the events.


@dataclass(frozen=True)
class AttemptResult:
    failure: Failure | None = None
    has_begun: bool = False  # The target got its arguments, and was called.
    result: Any = None  # The chief's, as JSON.
    scores: Sequence[float | None] = ()  # The numbers in the chief's result.
    pickled_result: bytes = b""  # The chief's, for a Python caller.
    has_saved: bool = False


class Attempt:
    """Handles every message about one gang: it records it, serves it, or passes it to the `Gang`.

    A `Supervisor` makes one for each start and restart. It runs on the loop, except for `on_received`.
    """

    def __init__(
        self, run: RunContext, spec: LaunchSpec, restarts: int, on_end: Callable[[AttemptResult], None]
    ) -> None:
        self._run, self._spec, self._restarts, self._on_end = run, spec, restarts, on_end
        self._loop, self._folder, self._settings = run.agents.loop, run.folder, spec.plan.job.settings
        # As they are now: a reconnection gives a node another agent, which knows nothing of this gang.
        self._agents = spec.lease.agents if spec.lease else [node.agent for node in spec.nodes]
        self._node_of = {agent: node for node, agent in enumerate(self._agents)}
        self._result = AttemptResult()
        self._record_guard = RecordGuard(run.folder)
        self._stalls: StallWatch | None = None
        self._unfinished_saves: Counter[int] = Counter()  # By rank.
        self._bad_weights: dict[int, Failure | None] = {}  # By rank.
        self._subprocess_failures = SubprocessFailures()
        effects = Effects(run.on_loop, run.record, run.on_finding, self._read_ranks)
        self.watch = LoopWatch(self._loop, run.folder, effects, self._settings.integrations)
        self._uses_checkpoint_folders = self._is_to_grow = False
        self._grows_after_step: int | None = None
        self._sharded_saves = ShardedSaves(self._loop, self._settings.start_timeout)
        workers = spec.plan.workers
        width = len(str(len(workers) - 1))
        self._outputs = [
            Output(
                self._folder.log(worker.label),
                run.console,
                worker.rank,
                f"[{worker.rank:{width}}] ".encode() if len(workers) > 1 else b"",
                run.on_chief_lines if worker.rank == 0 else None,
            )
            for worker in workers
        ]
        # It renames, syncs and deletes, so once it is in use it is called only through `run.disk`.
        self._checkpoint_folders = FolderCheckpoints(
            run.disk,
            self._folder.checkpoints,
            [worker.rank for worker in workers if not worker.serves],
            self._settings.keep_checkpoint_max,
            lambda step: self._loop.post(partial(self._on_checkpoint, step)),
        )

    def start(self) -> None:
        self._number = self._run.agents.register(self)
        self.gang = Gang(self._number, self._spec.plan, self._loop, self)
        self.gang.start()
        for agent in self._agents:
            if agent.loss:  # Before this listener was there to hear of it.
                self._loop.post(partial(self.on_agent_lost, agent))

    def end_after_next_checkpoint(self) -> None:
        """End with `GROWING` once the code has saved and then gone on. A save may also be its last."""
        self._is_to_grow = True

    def send_signal(self, name: str) -> None:
        for agent in self._agents:
            agent.send(messages.SignalWorkers(gang=self._number, name=name))

    def read_stacks(self) -> dict[str, str]:
        """On a background thread, since it waits for the agents."""
        return read_stacks(self._agents, self._number)

    # The `GangListener`.

    def on_received(self, message: messages.AboutGang) -> None:
        if not isinstance(message, messages.WorkerUsage):
            self.watch.note_progress()
            if self._stalls:
                self._stalls.note_progress()
        match message:
            case messages.WorkerOutput():
                self._outputs[message.rank].feed(message.stream, message.data)
            case messages.TargetRaised() if message.error["type"] != "SystemExit":
                is_stop = message.error["type"] == "KeyboardInterrupt" and self.gang.was_stopped
                heading = "hostler: the stop ended the code here, which is not an error:\n" if is_stop else ""
                self._outputs[message.rank].log_only((heading + message.error["traceback"]).encode(errors="replace"))
            case messages.WorkerGone():
                self._outputs[message.rank].close()

    def on_message(self, agent: AgentConnection, message: messages.AboutGang) -> None:
        record, disk, folders = self._run.record, self._run.disk, self._checkpoint_folders
        match message:
            case messages.LogMetrics():
                self._on_metrics(agent, message)
            case messages.WorkerStarted():
                self._run.on_worker_started()
                record({"event": "worker-started", "rank": message.rank, "pid": message.pid})
                self._explain(f"rank {message.rank} is process {message.pid}")
            case messages.StartMode():
                record({"event": "worker-mode", "rank": message.rank, "warm": message.warm, "reason": message.reason})
                self._explain(f"rank {message.rank} starts " + ("warm" if message.warm else f"cold: {message.reason}"))
            case messages.WorkerUsage():
                record({"event": "usage", "time": time.time(), "rank": message.rank, **message.usage})
                self.watch.on_usage(message)
            case messages.LoopRan():
                self.watch.on_loop(message)
            case messages.ReplicasSampled():
                self.watch.on_replicas(message)
            case messages.Found():
                self.watch.on_found(message)
            case messages.SubprocessFailed():
                self._subprocess_failures.add(message, time.monotonic())
            case messages.CheckpointSaved():
                self._on_checkpoint(message.step)
            case messages.MarkCurves():
                if message.event["event"] == "stage":
                    self.watch.before_stage()
                record(message.event)
            case messages.BackgroundSave():
                self._unfinished_saves[message.rank] += -1 if message.has_ended else 1
            case messages.WaitedForSave():
                record({"event": "saving", "seconds": round(message.seconds, 6)})
            case messages.KeepIntegrationState():
                self._run.integration_states[message.key] = message.state
                record({"event": "integration", "key": message.key, "state": message.state})
                _reply(agent, message, message.reply(None))
            case messages.TargetCalled():
                self._on_target_called(agent, message)
            case messages.ParserRan():
                if message.rank == 0:
                    record({"event": "parser", "time": time.time(), **message.parser})
            case messages.ConfigSeen():
                values = redacted(message.values, self._spec.stand_ins)
                record({"event": "config", "source": message.source, "config": values})
            case messages.SweptValuesSeen():
                self._run.on_swept_values(message)
            case messages.WeightsChecked():
                self._on_weights_checked(message)
            case messages.ScriptReturned():
                self._result = dataclasses.replace(self._result, result=message.value, scores=message.scores)
                record({"event": "result", "rank": 0, "value": message.value})
            case messages.TargetReturned():
                self._on_target_returned(message)
                self.gang.handle(self._node_of[agent], message)
            case messages.WorkerDied():
                record({"event": "worker-ended", "rank": message.rank, "status": message.status})
                self._subprocess_failures.note_death(message)
                if message.status == 0 and message.rank in self.gang.unfinished:
                    self._tell_checkpoint_folders(partial(folders.finish, message.rank))
                self.gang.handle(self._node_of[agent], message)
            case (
                messages.PortsReserved()
                | messages.StopCallsHeld()
                | messages.Joining()
                | messages.Joined()
                | messages.ThreadsRemain()
                | messages.TargetRaised()
                | messages.InterruptHidError()
                | messages.WorkerGone()
            ):
                self.gang.handle(self._node_of[agent], message)
            case messages.BeginShardedSave():
                answer = partial(_on_all_ranks_there, agent, message)
                self._sharded_saves.arrive(message.is_chief, message.ranks, message.digest, answer)
            case messages.EnterCheckpointFolder():
                self._uses_checkpoint_folders = True
                disk.submit(partial(folders.enter, message.rank, message.step, partial(_on_entered, agent, message)))
            case messages.LeaveCheckpointFolder():
                disk.submit(partial(folders.leave, message.rank, partial(_on_left, agent, message), message.is_ruined))
            case messages.AbandonCheckpointFolder():
                disk.submit(partial(folders.leave, message.rank, None))
            case messages.GpusAreTaken():
                self._warn_of_other_users(self._spec.allocations[self._node_of[agent]].hardware, message.users)
            case messages.WorkerOutput() | messages.DevicesGranted():
                pass  # `on_received` has written the one, and a `Lease` gets the other.
            case _:
                disk.submit(partial(self._serve_file_request, agent, message))

    def on_agent_lost(self, agent: AgentConnection) -> None:
        node = self._node_of.get(agent)
        if node is None or self.gang.phase is Phase.ENDED:
            return
        for worker in self._spec.plan.workers:
            if worker.node == node:
                self._outputs[worker.rank].close()
        self.gang.on_node_lost(node, self._spec.allocations[node].node.failure(agent))

    # The `GangEffects`.

    def send(self, node: int, message: messages.LauncherToAgent) -> None:
        self._agents[node].send(message)

    def start_workers(self, ports: Sequence[Sequence[int]]) -> None:
        specs = self._spec.worker_specs(
            self._folder,
            ports,
            self._restarts,
            self._run.integration_states,
            self._run.files.specs,
            self._run.saved_files,
        )
        terminals, stdin_rank = self._terminals(), None
        if self._run.console:
            stdin_rank = 0 if len(specs) == 1 else self._settings.stdin_rank
        lends_stdin = self._run.console is not None and stdin_rank is None
        uses = self._spec.device_uses(self._folder.outermost.name if self._spec.is_trial else self._folder.name)
        nodes = zip(self._agents, self._spec.plan.by_node(), self._spec.template_specs(), uses, strict=True)
        for agent, workers, template, devices in nodes:
            own = [specs[worker.rank] for worker in workers]
            agent.send(
                messages.StartWorkers(
                    gang=self._number,
                    template=template,
                    workers=own,
                    devices=devices,
                    stdin_rank=stdin_rank,
                    lends_stdin=lends_stdin,
                    terminals=terminals,
                )
            )

    def on_failing(self) -> None:
        self._tell_checkpoint_folders(self._checkpoint_folders.abandon_all)

    def on_grace_over(self) -> None:
        self._run.say("the workers have not stopped, and are killed; --grace gives them longer")

    def on_ended(self, failure: Failure | None) -> None:
        self._run.agents.unregister(self._number)
        self._tell_checkpoint_folders(self._checkpoint_folders.close)
        if self._stalls:
            self._stalls.close()
        if not (failure or self.gang.was_stopped) and (ranks := sorted(+self._unfinished_saves)):
            failure = Failure(ranks[0], "UnfinishedSave", "ended before its background save had", explained=True)
        failure = failure and self._subprocess_failures.behind(failure, time.monotonic())
        failure = self._record_guard.check() or failure or next(filter(None, self._bad_weights.values()), None)
        self.watch.close(failure)
        self._on_end(dataclasses.replace(self._result, failure=failure and self._located(failure)))

    def _terminals(self) -> list[list[int] | None]:
        """Return the `terminals` of `StartWorkers`."""
        console = self._run.console
        sizes: list[list[int] | None] = console.sizes if console else [None, None]
        if len(self._outputs) > 1:
            indent = self._outputs[0].indent
            return [[max(size[0] - indent, _NARROWEST_TERMINAL), size[1]] if size else None for size in sizes]
        if console is None or console.is_one_file:
            return sizes[:1]  # One stream for both keeps their order.
        return sizes

    def _warn_of_other_users(self, hardware: Hardware, users: Sequence[tuple[int, str]]) -> None:
        names = {gpu.position: gpu.name for gpu in hardware.gpus}
        for position, who in users:
            shown = who if who.isprintable() else ascii(who)  # Another user has chosen a part of it.
            self._run.warn(
                f"GPU {names[position]} of {hardware.host} is in use by {shown}; --queue waits for a free one"
            )

    def _on_weights_checked(self, message: messages.WeightsChecked) -> None:
        failure = Failure.from_weights(message) if message.problem else None
        if not message.is_hopeless:
            self._bad_weights[message.own_rank] = failure
        elif failure and self._spec.is_trial:
            self.gang.cut_short(failure)

    def _on_checkpoint(self, step: int | None) -> None:
        self._result = dataclasses.replace(self._result, has_saved=True)
        self._run.record({"event": "checkpoint", "step": step})
        if self._is_to_grow and self._grows_after_step is None:
            self._grows_after_step = step

    def _on_metrics(self, agent: AgentConnection, message: messages.LogMetrics) -> None:
        rank = message.rank if message.nested_rank is None else message.nested_rank
        # A sweep's pruner may stop the gang here.
        self._run.on_metrics(
            Metrics(rank, message.step, message.values, "captured" if message.details else "logged", message.details)
        )
        if self._grows_after_step is not None and message.step is not None and message.step > self._grows_after_step:
            self.gang.cut_short(GROWING)
        if message.id:
            self.gang.once_stop_is_set(partial(_reply, agent, message, message.reply(None)))

    def _on_target_called(self, agent: AgentConnection, message: messages.TargetCalled) -> None:
        self._result = dataclasses.replace(self._result, has_begun=True)
        if message.rank == 0:
            params = redacted(message.params, self._spec.stand_ins)
            self._run.record({"event": "params", "params": params, "defaults": message.defaults})
        if message.id:
            with suppress(OSError):
                self._folder.write_config(redacted(message.config, self._spec.stand_ins))
            _reply(agent, message, message.reply(None))
        if (seconds := self._settings.stall_timeout) and not self._stalls:
            self._stalls = StallWatch(self._loop, self._agents, self._number, seconds, partial(self._on_stall, seconds))
            self._stalls.start()

    def _on_target_returned(self, message: messages.TargetReturned) -> None:
        has_script_result = message.rank == 0 and message.value is None and self._result.result is not None
        if not has_script_result:
            if message.rank == 0:
                self._result = dataclasses.replace(
                    self._result, result=message.value, scores=message.scores, pickled_result=message.data
                )
            self._run.record({"event": "result", "rank": message.rank, "value": message.value})
        if message.data or self._restarts:
            self._run.disk.submit(partial(self._keep_pickled_result, message))
        self._tell_checkpoint_folders(partial(self._checkpoint_folders.finish, message.rank))
        self._sharded_saves.on_returned(message.rank)

    def _keep_pickled_result(self, message: messages.TargetReturned) -> None:
        """On the disk's thread: write the result for a Python caller, or remove that of an earlier attempt."""
        try:
            self._folder.result(message.rank).unlink(missing_ok=True)
            if message.data:
                self._folder.secrets.write(self._folder.result(message.rank), message.data)
        except OSError as error:
            self._loop.post(partial(self._run.on_write_error, error))

    def _tell_checkpoint_folders(self, call: Callable[[], None]) -> None:
        """Call them on the disk's thread. Most runs have none, and so are spared the start of that thread."""
        if self._uses_checkpoint_folders:
            self._run.disk.submit(call)
        else:
            call()

    def _on_stall(self, seconds: float, stacks: dict[str, str]) -> None:
        if self._stalls and not self.gang.unfinished:  # A thread may yet turn out to keep a worker from its exit.
            self._stalls.note_progress()
            self._stalls.start()
            return
        ranks = [worker.rank for worker in self._spec.plan.workers if not worker.serves]
        labels = self._labels(stacks, self.watch.ranks)
        failure = stall_failure(
            dict.fromkeys(ranks, "") | {rank: stacks[each] for rank, each in labels.items()}, seconds
        )
        worker = int(labels[failure.rank].partition(":")[0]) if failure.rank in labels else failure.rank
        self.gang.cut_short(dataclasses.replace(failure, worker=worker))

    def _labels(self, stacks: Mapping[str, str], known: Mapping[tuple[int, int], int]) -> dict[int, str]:
        running = {who: text for who, text in stacks.items() if int(who.partition(":")[0]) in self.gang.unfinished}
        return labels_by_rank(running, known, self._spec.plan.job.target.is_program)

    def _read_ranks(self, known: Mapping[tuple[int, int], int]) -> dict[int, Reading]:
        """On a background thread: watch the ranks for some seconds."""
        before, began = read_work(self._agents, self._number), time.monotonic()
        time.sleep(_WATCHING_SECONDS)
        after, seconds, stacks = read_work(self._agents, self._number), time.monotonic() - began, self.read_stacks()
        return {
            rank: Reading(stacks[who], *((b - a) / seconds for a, b in zip(before[who], after[who], strict=True)))
            for rank, who in self._labels(stacks, known).items()
            if who in before and who in after
        }

    def _serve_file_request(
        self, agent: AgentConnection, request: messages.RunFolderRequest | messages.CallCheckpointManager
    ) -> None:
        """On the disk's thread: do what a worker asks from a host that does not see the run folder."""
        top = self._folder.outermost.path
        try:
            match request:
                case messages.CallCheckpointManager():
                    from hostler._core.experiment.checkpoints import run_for_worker

                    reply = request.reply(run_for_worker(within(top, request.path), request.method, request.arguments))
                case _:
                    reply = remote_files.serve(top, request)
        except UsageError as error:
            reply = request.refuse(str(error), usage=True)
        except OSError as error:
            reply = request.refuse(f"on the launcher's machine: {error}")
        _reply(agent, request, reply)

    def _located(self, failure: Failure) -> Failure:
        """Add the failure's host and log."""
        if failure.rank is None:
            return failure.with_details({"host": self._spec.allocations[0].hardware.host})
        worker = self._spec.plan.workers[failure.rank if failure.worker is None else failure.worker]
        host, log = self._spec.allocations[worker.node].hardware.host, str(self._folder.log(worker.label))
        failure = failure.with_details({"host": host, "worker": worker.label, "log": log})
        return failure if failure.raised else failure.with_details({"last_lines": self._outputs[worker.rank].tail()})

    def _explain(self, text: str) -> None:
        if self._run.console:
            self._run.console.explain(text)


def _reply(agent: AgentConnection, request: messages.WorkerMessage, reply: messages.Reply) -> None:
    agent.send(messages.ReplyToWorker(gang=request.gang, rank=request.rank, id=reply.id, data=messages.encode(reply)))


def _on_entered(agent: AgentConnection, request: messages.EnterCheckpointFolder, draft: str | OSError) -> None:
    _reply(agent, request, request.refuse(str(draft)) if isinstance(draft, OSError) else request.reply(draft))


def _on_left(agent: AgentConnection, request: messages.LeaveCheckpointFolder, error: Exception | None = None) -> None:
    is_usage = isinstance(error, UsageError)
    _reply(agent, request, request.refuse(str(error), usage=is_usage) if error else request.reply(None))


def _on_all_ranks_there(agent: AgentConnection, request: messages.BeginShardedSave, problem: str | None) -> None:
    _reply(agent, request, request.refuse(problem, usage=True) if problem else request.reply(None))
