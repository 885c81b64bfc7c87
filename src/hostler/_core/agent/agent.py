"""The agent: the process on each host that starts, signals and watches that host's workers."""

from __future__ import annotations

import gc
import os
import signal
from collections.abc import Sequence
from pathlib import Path

from hostler._core import boot
from hostler._core.agent.requests import HostRequests
from hostler._core.agent.template_pool import TemplatePool, TemplateProcess
from hostler._core.agent.worker_handle import WorkerHandle
from hostler._core.gpu_queue.host.leases import Leases
from hostler._core.job.variables import INSTALLED_PROJECT
from hostler._core.machine import processes
from hostler._core.machine.loop import Connection, Loop
from hostler._core.machine.networks import PortReservation
from hostler._core.machine.processes import allow_workers
from hostler._core.machine.usage import SAMPLE_SECONDS
from hostler._core.protocol import messages
from hostler._core.protocol.framing import PING_SECONDS, SILENCE_SECONDS
from hostler._core.worker.control_file import ControlFile

_MAX_BACKLOG = 1024 * 1024


def main(*channel: str, first_template: TemplateProcess | None = None) -> None:
    """Run an agent on a local launcher's descriptor, or on a remote one's pair, or else on the standard streams."""
    gc.freeze()  # The launcher waits for this process to exit, which then has next to nothing to collect.
    if channel:
        for descriptor in map(int, channel):
            os.set_inheritable(descriptor, False)
        Agent(*map(int, channel)).run()
        return
    reading, writing = os.dup(0), os.dup(1)
    for descriptor in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    Agent(reading, writing).run(first_template)


class Agent:
    """Does what the launcher's messages say, and relays the workers' messages and output to it.

    It decides nothing, knows no framework, and has one thread. When the launcher's connection closes or
    falls silent, it kills every process below it.
    """

    def __init__(self, reading: int, writing: int | None = None) -> None:
        """With a separate descriptor for `writing`, the launcher is on another host."""
        self._is_remote = writing is not None
        self._loop = Loop()
        self._launcher: Connection[messages.LauncherToAgent, messages.AgentToLauncher] = Connection(
            self._loop, reading, self._on_message, self._on_launcher_gone, writing=writing
        )
        self._requests = HostRequests()
        self._child_watch = processes.ChildWatch()
        self._templates = TemplatePool(self._loop, self._child_watch, self._on_worker_gone)
        self._leases = Leases(self._loop, self._launcher.send, self._templates.start_one)
        self._gangs: dict[int, dict[int, WorkerHandle]] = {}  # The workers by gang and rank.
        self._reservations: dict[int, PortReservation] = {}
        self._got_sigterm = False
        self._silent_seconds: float = 0
        self._is_launcher_suspended = False  # Its other threads may still send something after `Suspend`.
        self._running = True
        self._next_python: tuple[Path, messages.Reply] | None = None  # Under `--install`, with the reply that is due.

    def run(self, first_template: TemplateProcess | None = None) -> None:
        self._loop.read(self._child_watch.descriptor, self._templates.reap)
        self._loop.every(SAMPLE_SECONDS, self._report_usage)
        if self._is_remote:
            self._loop.every(PING_SECONDS, self._ping)
        processes.adopt_orphans()
        # A scheduler signals every process of a job. The launcher decides, and the agent must outlive the workers.
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._on_signal)
        if first_template:
            self._templates.adopt(first_template)
        try:
            while self._running:
                self._loop.turn()
                if self._got_sigterm:
                    self._got_sigterm = False
                    self._launcher.send(messages.AgentGotSigterm())
                if self._next_python:
                    self._start_again(*self._next_python)
                self._loop.pause(self._launcher.backlog > _MAX_BACKLOG)
        finally:
            for gang in self._gangs.values():
                for worker in gang.values():
                    worker.kill()
            self._templates.kill_all()
            processes.end_children(self._child_watch)
            self._leases.close()
            self._requests.close()

    def _on_message(self, message: messages.LauncherToAgent) -> None:
        self._silent_seconds = 0
        match message:
            case messages.Ping():
                pass
            case messages.Suspend():
                self._is_launcher_suspended = True
                self._leases.suspend()
            case messages.Continue():
                self._is_launcher_suspended = False
                self._leases.resume()
            case messages.PrepareTemplate():
                self._templates.prepare(message.template)
            case messages.ReservePorts():
                self._reserve_ports(message)
            case messages.StartWorkers():
                self._start_workers(message)
            case messages.HoldStopCalls():
                calls = max((control.hold() for control in self._controls(message.gang)), default=0)
                self._launcher.send(messages.StopCallsHeld(gang=message.gang, calls=calls))
            case messages.StopAtCall():
                self._stop_workers(message)
            case messages.InterruptWorkers():
                for worker in self._workers(message.gang, message.ranks):
                    if not self._templates.cancel_fork(worker):
                        worker.interrupt(by_keyboard=False)
            case messages.KillWorkers():
                for worker in self._workers(message.gang, message.ranks):
                    if not self._templates.cancel_fork(worker):
                        (worker.kill_after_saves if message.after_saves else worker.kill)()
            case messages.SignalWorkers():
                for worker in self._workers(message.gang):
                    worker.pass_signal(signal.Signals[message.name])
            case messages.DumpStacks():
                for worker in self._workers(message.gang):
                    worker.request_stacks()
            case messages.MarkLastWorker():
                for worker in self._workers(message.gang):
                    worker.control.mark_last()
            case messages.ReplyToWorker():
                for worker in self._workers(message.gang, [message.rank]):
                    worker.reply(message)
            case messages.ReleaseGang():
                self._gangs.pop(message.gang, None)
                self._reservations.pop(message.gang).release()
            case messages.EnterEnvironment():
                self._enter_environment(message)
            case messages.JoinQueue():
                self._leases.join(message)
            case messages.LeaveQueue():
                self._leases.leave(message.gang)
            case messages.StopReportingGpuUse():
                self._leases.stop_reporting_use()
            case messages.CountStopCalls():
                self._launcher.send(message.reply(sum(each.calls() for each in self._controls(message.gang))))
            case messages.ReadWork():
                work = {who: done for each in self._workers(message.gang) for who, done in each.work().items()}
                self._launcher.send(message.reply(work))
            case messages.ReadStacks():
                stacks = {who: text for each in self._workers(message.gang) for who, text in each.stacks().items()}
                self._launcher.send(message.reply(stacks))
            case _:
                self._launcher.send(self._requests.answer(message))

    def _enter_environment(self, request: messages.EnterEnvironment) -> None:
        from hostler._core.agent.environments import prepare_environment

        def on_ready(python: Path) -> None:
            self._next_python = python, request.reply(None)

        prepare_environment(request, self._loop, self._launcher.send, on_ready)

    def _start_again(self, python: Path, reply: messages.Reply) -> None:
        """Become an agent in another Python, with its environment activated."""
        if descriptors := self._launcher.hand_over(reply):
            processes.end_children(self._child_watch)
            path = os.pathsep.join([str(python.parent), os.environ.get("PATH", os.defpath)])
            variables = {**os.environ, "VIRTUAL_ENV": str(python.parents[1]), "PATH": path}
            variables.pop(INSTALLED_PROJECT, None)  # That of a run whose code has started this job.
            os.execve(python, [str(python), *boot.command(boot.AGENT, *descriptors)[1:]], variables)

    def _workers(self, gang: int, ranks: Sequence[int] | None = None) -> list[WorkerHandle]:
        return [worker for rank, worker in self._gangs.get(gang, {}).items() if ranks is None or rank in ranks]

    def _controls(self, gang: int) -> list[ControlFile]:
        return [control for worker in self._workers(gang) for control in worker.controls()]

    def _reserve_ports(self, message: messages.ReservePorts) -> None:
        allow_workers(message.count + sum(len(each.ports) for each in self._reservations.values()))
        reservation = self._reservations[message.gang] = PortReservation(message.count)
        self._launcher.send(messages.PortsReserved(gang=message.gang, ports=reservation.ports))

    def _start_workers(self, message: messages.StartWorkers) -> None:
        held = self._leases.descriptors_for(message.devices)
        template = self._templates.template_for(message.template)
        for spec in message.workers:
            worker = WorkerHandle(self._loop, message, spec, self._relay, held)
            self._gangs.setdefault(worker.gang, {})[worker.rank] = worker
            template.fork(worker)
        if users := self._leases.other_users():
            self._launcher.send(messages.GpusAreTaken(gang=message.gang, users=list(users.items())))

    def _stop_workers(self, message: messages.StopAtCall) -> None:
        for worker in self._workers(message.gang):
            will_see_it = worker.set_stop(message)
            if not will_see_it and worker.rank not in message.spare and not self._templates.cancel_fork(worker):
                worker.interrupt(message.by_keyboard)

    def _relay(self, worker: WorkerHandle, message: messages.WorkerToAgent | messages.AboutWorker) -> None:
        match message:
            case messages.LateImports():
                if template := self._templates.template_of(worker):
                    template.preload_more(message.modules)
            case messages.TemplateIsStale():
                if template := self._templates.template_of(worker):
                    template.stale_reason = message.reason
            case messages.StoppedPolling():
                pass  # It matters only from a subprocess, and its `WorkerHandle` deals with that.
            case _:
                if isinstance(message, messages.TargetRaised):
                    worker.flush_output()
                    # A killed worker's peers can report their broken connections before it has been reaped.
                    peers = [peer for peer in self._workers(worker.gang) if peer is not worker]
                    message.dying_peers = [peer.rank for peer in peers if peer.pid and processes.is_dying(peer.pid)]
                message.gang, message.rank = worker.gang, worker.rank
                self._launcher.send(message)

    def _on_worker_gone(self, worker: WorkerHandle) -> None:
        worker.on_gone()
        del self._gangs[worker.gang][worker.rank]

    def _on_signal(self, number: int, _frame: object) -> None:
        if number == signal.SIGTERM:
            self._got_sigterm = True

    def _ping(self) -> None:
        self._launcher.send(messages.Ping())
        self._silent_seconds += PING_SECONDS
        if self._launcher.has_received or self._is_launcher_suspended:
            self._silent_seconds = 0
        self._launcher.has_received = False
        if self._silent_seconds >= SILENCE_SECONDS:
            self._on_launcher_gone()

    def _report_usage(self) -> None:
        for gang in self._gangs.values():
            for worker in gang.values():
                worker.report_usage()

    def _on_launcher_gone(self) -> None:
        self._running = False
