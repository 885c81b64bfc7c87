"""The template process: it imports the libraries once, then forks a worker for each request.

If the agent dies, the template kills every process below it, so that none is orphaned.
"""

from __future__ import annotations

import dataclasses
import gc
import importlib
import os
import select
import signal
import socket
import sys
import threading
import time
import warnings
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import NoReturn

from hostler._core.files import hooks
from hostler._core.frameworks import adapters
from hostler._core.job.hardware import NVIDIA_VARIABLE
from hostler._core.job.variables import temporarily
from hostler._core.machine import processes
from hostler._core.protocol import messages
from hostler._core.warm import importing
from hostler._core.warm.guard import Preloaded
from hostler._core.worker.control_file import read_payload
from hostler._core.worker_main.exit import flush_streams
from hostler._core.worker_main.signals import HELD_SIGNALS
from hostler._core.worker_main.worker import start_forked

# The parts of Hostler that only some workers use. A lone worker imports those that it needs, which keeps the start on
# many hosts quick. A template that forks several imports all, so that no trial pays for them.
_ON_DEMAND = (
    "frameworks.patches",
    "integrations.loop.torch",
    "integrations.parameters.argparse",
    "job.commands",
    "files.working_copy",
    "project.snapshot",
    "worker.saving",
    "worker_main.debugger",
    "worker_main.experiments",
)
_CANARY_SECONDS = 60
_MOST_DESCRIPTORS = 253  # In one message, on Linux.
_MOST_REHEARSALS = 4
_STRAYS_SECONDS = 0.5  # Time for helpers such as `multiprocessing`'s tracker to clean up after a worker.


def main(channel: str | int) -> NoReturn:
    gc.disable()
    hooks.prepare()
    Template(socket.socket(fileno=int(channel))).serve()


class Template:
    """Does what its agent's messages say, on its only thread, since a fork would lose any other.

    Each message arrives as one byte with descriptors: a file that holds it, then those that a worker needs.
    """

    def __init__(self, channel: socket.socket) -> None:
        channel.set_inheritable(False)
        self._channel = channel
        self._agent = os.getppid()
        self._record = Preloaded(dict(os.environ))
        self._canary_variables: dict[str, str] = {}
        self._workers: dict[int, int] = {}  # The agent's number for each, by process id.
        # By process id. With these a worker's devices stay taken until its last descendant has been ended.
        self._held: dict[int, list[int]] = {}
        self._has_forked = False
        self._watch = processes.ChildWatch()
        self._handled = [number for number in HELD_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
        for number in self._handled:
            signal.signal(number, self._on_signal)
        processes.adopt_orphans()
        # The channel's end tells of the agent's death too, but nobody reads it during a long import.
        processes.signal_on_parents_death(signal.SIGTERM)

    def serve(self) -> NoReturn:
        while True:
            readable, _, _ = select.select([self._channel.fileno(), self._watch.descriptor], [], [])
            if self._watch.descriptor in readable:
                self._watch.wait(0)
                self._report_ended()
            if self._channel.fileno() in readable:
                self._receive()

    def _receive(self) -> None:
        try:
            _, descriptors, _, _ = socket.recv_fds(self._channel, 1, _MOST_DESCRIPTORS)
        except ConnectionError:
            descriptors = []
        if not descriptors:
            self._end()
        [message] = messages.Decoder[messages.AgentToTemplate]().feed(read_payload(descriptors[0]))
        os.close(descriptors.pop(0))
        match message:
            case messages.Fork():
                if self._has_forked:
                    _import_own_parts()
                self._has_forked = True
                record = dataclasses.replace(self._record, cold_reason=self._record.cold_reason or message.cold_reason)
                descriptors, held = descriptors[:5], descriptors[5:]
                self._held[self._fork_worker(message.number, record, *descriptors)] = held
            case messages.SetVariables():
                os.environ.update(message.variables)
                self._record.environment.update(message.variables)
            case messages.Preload():
                if message.template["steps"]:
                    _import_own_parts()
                self._canary_variables = message.template["canary_variables"]
                with self._seeing_gpus_without_cuda():
                    importing.preload(self._record, message.template["steps"], adapters.loaded)
                self._try_canary(may_use_gpu=True)
                if self._record.has_tried and self._record.cold_reason:
                    os._exit(1)  # The agent starts another, with the frameworks alone.
                self._send(messages.TemplateReady())
            case messages.PreloadMore():
                with self._seeing_gpus_without_cuda():
                    self._preload_more(message.modules)
                self._try_canary(may_use_gpu=False)  # Trials may hold all of its memory by now.
            case _:
                messages.unhandled(message)
        for descriptor in descriptors:
            os.close(descriptor)

    @property
    def _has_gpus(self) -> bool:
        return bool(self._canary_variables.get(NVIDIA_VARIABLE))

    def _preload_more(self, modules: Sequence[str]) -> None:
        """Import what a worker has imported late, but not a module that starts CUDA, as bitsandbytes does."""
        for _ in range(_MOST_REHEARSALS):
            harmless = self._count_harmless(modules) if self._has_gpus else len(modules)
            importing.preload_more(self._record, modules[:harmless], adapters.loaded)
            if not (modules := modules[harmless + 1 :]):
                break

    def _count_harmless(self, modules: Sequence[str]) -> int:
        """Have a fork import the modules, since that cannot be undone. Return how many come before a harmful one."""
        from hostler._core.warm import cuda

        reading, writing = os.pipe()
        if (pid := self._fork()) == 0:
            try:
                for stream in (1, 2):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
                for name in modules:
                    with suppress(Exception):
                        importlib.import_module(name)
                    if cuda.is_started() or threading.active_count() > 1:
                        break
                    os.write(writing, b".")
            finally:
                os._exit(0)
        os.close(writing)
        self._wait_for_fork(pid)
        os.set_blocking(reading, False)
        with open(reading, "rb") as marks:
            return len(marks.read() or b"")

    def _seeing_gpus_without_cuda(self) -> AbstractContextManager[None]:
        """Have PyTorch ask NVML whether a worker has a GPU. Keras asks at its import, and CUDA survives no fork."""
        return temporarily(self._canary_variables and {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", **self._canary_variables})

    def _fork_worker(self, number: int, record: Preloaded, control: int, connection: int, *streams: int) -> int:
        if pid := self._fork():
            self._workers[pid] = number
            self._send(messages.Forked(number=number, pid=pid))
            return pid
        for target, descriptor in enumerate(streams):
            os.dup2(descriptor, target)
            os.close(descriptor)
        try:
            start_forked(connection, control, record)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(1)

    def _fork(self) -> int:
        """Fork a child that is a session of its own, with none of the template's descriptors or handlers."""
        flush_streams()
        template = os.getpid()
        before = signal.pthread_sigmask(signal.SIG_BLOCK, HELD_SIGNALS)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of BLAS's idle threads, which it starts again after a fork.
            pid = os.fork()
        if pid:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
            return pid
        os.setsid()
        # While a worker lives it holds its own orphans, so any that reach the template are a dead one's.
        processes.adopt_orphans()
        processes.signal_on_parents_death(signal.SIGKILL)
        if os.getppid() != template:
            os._exit(1)
        self._watch.close()
        self._channel.close()
        self._let_go(list(self._held))
        for number in self._handled:
            if signal.getsignal(number) == self._on_signal:
                signal.signal(number, signal.SIG_DFL)
        gc.enable()
        return 0

    def _try_canary(self, may_use_gpu: bool) -> None:
        """Have a fork use each framework once. If it fails or hangs, all workers start cold."""
        if self._record.cold_reason:
            return
        if self._has_gpus and self._record.brought_by_package:
            from hostler._core.warm import cuda

            # A framework would not fail for this, but fall back to the CPU.
            if cuda.is_started():
                self._record.cold_reason = "an import started CUDA, which does not survive a fork"
                return
        if not adapters.loaded():
            return
        if (pid := self._fork()) == 0:
            self._be_canary(may_use_gpu)
        if self._wait_for_fork(pid):
            self._record.cold_reason = "a framework failed its trial operation in a fork"

    def _wait_for_fork(self, pid: int) -> int:
        """Return the wait status of a fork that is no worker. One that hangs is killed."""
        deadline = time.monotonic() + _CANARY_SECONDS
        while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
            if time.monotonic() > deadline:
                os.kill(pid, signal.SIGKILL)
            self._watch.wait(1)
        self._watch.wake()
        return ended[1]

    def _be_canary(self, may_use_gpu: bool) -> NoReturn:
        try:
            os.environ.update(self._canary_variables)
            os.environ.update(TF_FORCE_GPU_ALLOW_GROWTH="true", XLA_PYTHON_CLIENT_PREALLOCATE="false")
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            if self._has_gpus:
                from hostler._core.warm import cuda

                if not cuda.starts_in_a_fork():
                    os._exit(1)
                if not may_use_gpu:
                    os.environ[NVIDIA_VARIABLE] = ""
            for adapter in adapters.loaded():
                adapter.canary()
            os._exit(0)
        finally:
            os._exit(1)

    def _report_ended(self) -> None:
        numbers: dict[int, int] = {}
        unfinished: dict[int, list[str]] = {}
        # More workers may end while we look at what one has left.
        while ended := {pid: status for pid, status in processes.reap() if pid in self._workers}:
            for pid, status in ended.items():
                numbers[pid] = self._workers.pop(pid)
                self._send(messages.ForkDied(number=numbers[pid], status=status))
                if sys.platform != "linux":
                    processes.signal_group(pid, signal.SIGKILL)
            succeeded = [pid for pid, status in ended.items() if status == 0]
            unfinished |= self._unfinished_work(succeeded, {*self._workers, *numbers})
        if numbers:
            processes.end_children(self._watch, self._workers, _STRAYS_SECONDS)
        self._let_go(numbers)
        for pid, number in numbers.items():
            self._send(messages.ForkGone(number=number, unfinished=unfinished.get(pid, [])))

    def _unfinished_work(self, succeeded: list[int], workers: set[int]) -> dict[int, list[str]]:
        """Return, by worker, the names of the processes that it has left at work."""
        owners = {}
        for pid in set(processes.own_children()) - workers if succeeded else ():
            with suppress(OSError):  # Each worker is a session, though a process may have left that.
                owners[pid] = session if (session := os.getsid(pid)) in workers else succeeded[0]
        found: dict[int, list[str]] = {}
        if orphans := [pid for pid, owner in owners.items() if owner in succeeded]:
            from hostler._core.agent.leftovers import find_unfinished

            for pid, names in find_unfinished(orphans).items():
                found.setdefault(owners[pid], []).extend(names)
        return found

    def _let_go(self, workers: Iterable[int]) -> None:
        for descriptor in (descriptor for pid in workers for descriptor in self._held.pop(pid)):
            os.close(descriptor)

    def _send(self, message: messages.TemplateToAgent) -> None:
        with suppress(ConnectionError):
            self._channel.sendall(messages.encode(message))

    def _on_signal(self, _number: int, _frame: object) -> None:
        """End if the agent has died. Other signals went to the whole job, and are the launcher's to act on."""
        if os.getppid() != self._agent:
            self._end()

    def _end(self) -> NoReturn:
        for pid in self._workers:
            processes.signal_group(pid, signal.SIGKILL)
        processes.end_children(self._watch)
        os._exit(0)


def _import_own_parts() -> None:
    for name in _ON_DEMAND:
        importlib.import_module(f"hostler._core.{name}")
