"""The agent's handle on one worker: its streams, its connection, its control file, and its processes' stacks."""

from __future__ import annotations

import fcntl
import os
import re
import signal
import socket
import struct
import sys
import termios
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from hostler._core.agent.saves import SaveWait
from hostler._core.agent.subprocesses import Subprocesses
from hostler._core.errors import UsageError
from hostler._core.job.variables import GIVEN_GPUS
from hostler._core.machine import processes
from hostler._core.machine.loop import CHUNK, Connection, Loop
from hostler._core.machine.usage import Meter, gpu_percents, work_of
from hostler._core.protocol import messages
from hostler._core.worker.connection import STOP_SIGNAL
from hostler._core.worker.control_file import ControlFile
from hostler._core.worker.stack_dumps import DUMP_NAME, STACKS_SIGNAL

if TYPE_CHECKING:
    from hostler._core.protocol.specs import WorkerSpec

_LAST_READS = 64  # A process that we may not kill could write for ever.

_DUMP_FILE = re.compile(rf".*:{DUMP_NAME} \(deleted\)")  # As /proc shows it.


class WorkerHandle:
    """One worker as its agent sees it, from before its fork until all of its processes have ended.

    It gives `relay` the worker's own messages and its output. The agent calls it on its only thread.
    """

    def __init__(
        self,
        loop: Loop,
        start: messages.StartWorkers,
        spec: WorkerSpec,
        relay: Callable[[WorkerHandle, messages.WorkerToAgent | messages.AboutWorker], None],
        held: Sequence[int],
    ) -> None:
        """`held` are the descriptors by which its devices stay taken."""
        self._held = held
        self.gang, self.rank = start.gang, spec["rank"]
        self.pid: int | None = None
        self.status: int | None = None
        self.unfinished: Sequence[str] = ()  # As in `WorkerGone`.
        self._subprocesses = Subprocesses(loop, self._on_subprocess_message, lambda: self.control.for_subprocess())
        spec["runtime"]["agent_address"] = self._subprocesses.address
        if start.lends_stdin and sys.platform == "linux":
            spec["debugger_input"] = f"/proc/{os.getpid()}/fd/0"
        self.control = ControlFile.create(spec)
        self._stop: messages.StopAtCall | None = None
        self._is_command, self._gpu = spec["is_command"], spec["gpu"]
        self._held_gpus = spec["held_gpus"]
        self._given_gpus = spec["variables"].get(GIVEN_GPUS)
        self._is_program = spec["runtime"]["is_program"]
        self._loop = loop
        self._relay: Callable[[messages.WorkerToAgent | messages.AboutWorker], None] = partial(relay, self)
        self._meter: Meter | None = None
        self._is_kill_requested = False
        self._is_pruned = False
        self._save_waits: list[SaveWait] = []
        self._oom_kills = processes.oom_kills()
        ours, theirs = socket.socketpair()
        self.connection: Connection[messages.WorkerToAgent, messages.Reply] = Connection(
            loop, ours.detach(), self._relay, pausable=True
        )
        stdin = os.dup(0) if start.stdin_rank == self.rank else os.open(os.devnull, os.O_RDONLY)
        self._outputs: dict[int, int] = {}  # The stream's number, by descriptor.
        outputs = [self._open_output(number, size) for number, size in enumerate(start.terminals, 1)]
        self._their_ends = [
            theirs.detach(),
            stdin,
            outputs[0],
            outputs[1] if outputs[1:] else os.dup(outputs[0]),
        ]

    def descriptors(self) -> list[int]:
        """Return what the worker inherits: its control file, its connection, its three streams, and its devices."""
        return [self.control.descriptor, *self._their_ends, *self._held]

    def controls(self) -> list[ControlFile]:
        return [self.control, *self._subprocesses.controls()]

    def set_stop(self, stop: messages.StopAtCall) -> bool:
        """Tell the worker's processes at which call to stop. Return whether any of them will see it."""
        self._stop = stop
        self._is_pruned = stop.is_final
        for control in self.controls():
            control.stop_at(stop.call, stop.is_final)
        # Read after the write, since a process that stops polling looks for a stop afterwards.
        return any(control.is_polling() for control in self.controls())

    def reply(self, message: messages.ReplyToWorker) -> None:
        (self._subprocesses.sender_of(message.id) or self.connection).send_encoded(message.data)

    def on_started(self, pid: int) -> None:
        self.pid, self._meter = pid, Meter(pid, self._gpu)
        self._close_their_ends()
        self._relay(messages.WorkerStarted(pid=pid))
        if self._is_kill_requested:
            self.kill()

    def report_usage(self) -> None:
        if self._meter and self.status is None and (usage := self._meter.sample()):
            self._relay(messages.WorkerUsage(usage=usage, gpus=gpu_percents(self._held_gpus)))
            if self.pid and self._given_gpus is not None:
                self._end_if_on_another_gpu(self.pid, self._given_gpus)

    def show(self, text: bytes) -> None:
        self._relay(messages.WorkerOutput(stream=2, data=text))

    def interrupt(self, by_keyboard: bool) -> None:
        """Signal the worker to stop, once the saves that it has begun have ended."""
        if self.pid is None:
            self.kill()
        elif by_keyboard or self._is_command:
            self._after_saves(partial(self.signal_group, signal.SIGINT if by_keyboard else signal.SIGTERM))
        else:
            self._after_saves(partial(self.signal, STOP_SIGNAL))

    def kill_after_saves(self) -> None:
        if self.pid is None:
            self.kill()
        else:
            self._after_saves(self.kill)

    def kill(self) -> None:
        self._is_kill_requested = True
        self.signal_group(signal.SIGKILL)

    def pass_signal(self, number: int) -> None:
        """Suspend or continue the worker. Send any other signal only if it has a handler, since it would die."""
        if number in (signal.SIGSTOP, signal.SIGCONT):
            self.signal_group(number)
        elif self.pid and processes.handles(self.pid, number):
            self.signal(number)

    def request_stacks(self) -> None:
        """Have the worker, and the Python processes that it has started, write their stacks."""
        self.pass_signal(STACKS_SIGNAL)
        if self.pid and self.status is None:
            request_dumps(self.pid)

    def stacks(self) -> dict[str, str]:
        """Return all stacks that have been written so far, as `ReadStacks` gives them."""
        below = read_dumps(self.pid) if self.pid and self.status is None else {}
        return {str(self.rank): self.control.stacks()} | {f"{self.rank}: {who}": text for who, text in below.items()}

    def work(self) -> dict[str, list[float]]:
        if not self.pid or self.status is not None:
            return {}
        below = {f"{self.rank}: {_label(pid)}": work_of(pid) for pid, _ in _offering(self.pid)}
        return {str(self.rank): work_of(self.pid)} | below

    def signal(self, number: int) -> None:
        if self.pid is not None and self.status is None:
            try:
                os.kill(self.pid, number)
            except ProcessLookupError:
                return

    def signal_group(self, number: int) -> None:
        if self.pid is not None and self.status is None:
            processes.signal_group(self.pid, number)

    def on_dead(self, status: int, template_status: int | None = None) -> None:
        """Report that the worker has ended, though processes that it started may not have."""
        self.status = status
        for wait in self._save_waits:
            wait.cancel()
        self._drain()
        oom = status != 0 and processes.oom_kills() > self._oom_kills
        self._relay(
            messages.WorkerDied(
                status=status,
                was_killed_by_us=self._is_kill_requested,
                out_of_memory=oom,
                template_status=template_status,
            )
        )

    def on_gone(self) -> None:
        self._drain()
        self._close_their_ends()
        self.connection.close()
        self._subprocesses.close()
        os.close(self.control.descriptor)
        for descriptor in self._outputs:
            self._loop.forget(descriptor)
            os.close(descriptor)
        self._relay(messages.WorkerGone(unfinished=self.unfinished))

    def flush_output(self) -> None:
        for descriptor in self._outputs:
            for _ in range(_LAST_READS):
                if not self._read(descriptor):
                    break

    def _end_if_on_another_gpu(self, pid: int, given: str) -> None:
        """Fail the worker. Only Python has its choice of devices translated, so other programs are watched."""
        from hostler._core.machine.gpu_processes import find_stray
        from hostler._core.worker.exceptions import describe_failure

        if stray := find_stray(pid, given):
            problem = (
                f"process {stray[0]} computes on GPU {stray[1]}, which this job was not given: "
                "do not set CUDA_VISIBLE_DEVICES for a program other than Python"
            )
            self._relay(messages.TargetRaised(error=describe_failure(UsageError(problem)), status=1))
            self.kill()

    def _after_saves(self, action: Callable[[], None]) -> None:
        if self._is_pruned:  # It waits for the pruner's answer, and must not get to its next step.
            action()
        elif self.pid is not None and self.status is None:
            self._save_waits.append(SaveWait(self._loop, self.pid, action))

    def _on_subprocess_message(self, message: messages.WorkerToAgent) -> None:
        if not isinstance(message, messages.StoppedPolling):
            self._relay(message)
        elif self._stop and self._is_program and not any(control.is_polling() for control in self.controls()):
            # A shell would else go on to its next command, as if the training had ended.
            self.interrupt(self._stop.by_keyboard)

    def _drain(self) -> None:
        self.flush_output()
        while self.connection.receive():
            pass
        self._subprocesses.drain()

    def _open_output(self, number: int, size: list[int] | None) -> int:
        """Return the worker's end: a terminal if the user has one, so that bars and colours are as usual."""
        if size is None:
            ours, theirs = os.pipe()
        else:
            ours, theirs = os.openpty()
            modes = termios.tcgetattr(theirs)
            modes[1] &= ~termios.OPOST
            termios.tcsetattr(theirs, termios.TCSANOW, modes)
            fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", size[1], size[0], 0, 0))
        self._outputs[ours] = number
        self._loop.read(ours, partial(self._read, ours), pausable=True)
        return theirs

    def _read(self, descriptor: int) -> bool:
        try:
            data = os.read(descriptor, CHUNK)
        except BlockingIOError:
            return False
        except OSError:  # A terminal's way to say that the last writer has left.
            data = b""
        if data:
            self._relay(messages.WorkerOutput(stream=self._outputs[descriptor], data=data))
        else:
            self._loop.forget(descriptor)
        return bool(data)

    def _close_their_ends(self) -> None:
        while self._their_ends:
            os.close(self._their_ends.pop())


def request_dumps(worker: int) -> None:
    for pid, _ in _offering(worker):
        if processes.handles(pid, STACKS_SIGNAL):
            with suppress(OSError):
                os.kill(pid, STACKS_SIGNAL)


def read_dumps(worker: int) -> dict[str, str]:
    """Return all that each process has written so far, by a label with its id and its `RANK`."""
    dumps = {}
    for pid, file in _offering(worker):
        with suppress(OSError):
            dumps[_label(pid)] = file.read_text(errors="replace")
    return dumps


def _label(pid: int) -> str:
    variables = []
    with suppress(OSError):
        variables = Path(f"/proc/{pid}/environ").read_bytes().decode(errors="replace").split("\0")
    return ", ".join([f"process {pid}", *(each for each in variables if each.startswith("RANK="))])


def _offering(worker: int) -> Iterator[tuple[int, Path]]:
    """Yield each process with its file. A fork, such as a data loader, shares its parent's, and is left out."""
    seen = set()
    for pid in processes.family_of(worker):
        for file in Path(f"/proc/{pid}/fd").glob("*"):
            with suppress(OSError):
                if _DUMP_FILE.fullmatch(os.readlink(file)) and (inode := file.stat().st_ino) not in seen:
                    seen.add(inode)
                    yield pid, file
