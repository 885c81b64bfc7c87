"""The agent's side of warm starts: its templates, which one a worker is forked from, and when one is retired."""

from __future__ import annotations

import json
import os
import signal
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from hostler._core import boot
from hostler._core.agent.worker_handle import WorkerHandle
from hostler._core.job.variables import are_for_libraries
from hostler._core.machine import processes
from hostler._core.machine.loop import CHUNK, Connection, Loop
from hostler._core.protocol import messages
from hostler._core.warm.packages import is_import
from hostler._core.worker.control_file import write_payload

if TYPE_CHECKING:
    from hostler._core.protocol.specs import TemplateSpec

# A template's process id, the agent's end of its socket, and the pipe that has its output.
TemplateProcess = tuple[int, socket.socket, int]

_KEPT_TEMPLATES = 3
_KEPT_OUTPUT = 64 * 1024


class TemplatePool:
    """An agent's templates, one for each `TemplateSpec` in recent use. The agent calls it on its only thread."""

    def __init__(self, loop: Loop, watch: processes.ChildWatch, on_gone: Callable[[WorkerHandle], None]) -> None:
        self._loop, self._watch, self._report_gone = loop, watch, on_gone
        self._by_pid: dict[int, TemplateHandle] = {}  # All that are alive.
        self._current: dict[str, TemplateHandle] = {}  # By spec: the one that new workers are forked from.
        self._unused: TemplateHandle | None = None  # One that was started before any spec was known.

    def adopt(self, process: TemplateProcess) -> None:
        self._unused = self._add(process)
        self._watch.wake()  # It may have ended before there was a handler to notice.

    def start_one(self) -> None:
        """Start an interpreter for the first spec to come, unless there is one. It imports no framework yet."""
        if not self._by_pid and not self._unused:
            self.adopt(_spawn_template({}))

    def prepare(self, spec: TemplateSpec) -> None:
        """Get a template ready for a run that begins, which may not be this agent's first."""
        key = _key(spec)
        similar = next((each for each, template in self._current.items() if template.can_grow_into(spec)), None)
        if similar and key not in self._current:
            self._current[key] = self._current.pop(similar)
            self._current[key].preload(spec)
        template = self.template_for(spec)
        if template.spec["steps"]:
            template.stale_reason = None  # The code may have been fixed.
        # The most recently used come last.
        del self._current[key]
        self._current = dict([*self._current.items(), (key, template)][-_KEPT_TEMPLATES:])
        self._retire_unused()

    def template_for(self, spec: TemplateSpec) -> TemplateHandle:
        key = _key(spec)
        template = self._current.get(key)
        if template is None or template.packages_stamp != _packages_stamp():
            template = self._current[key] = self._new_template(spec["variables"])
            template.preload(spec)
            self._retire_unused()
        return template

    def template_of(self, worker: WorkerHandle) -> TemplateHandle | None:
        return next((each for each in self._by_pid.values() if worker in each.workers.values()), None)

    def cancel_fork(self, worker: WorkerHandle) -> bool:
        """End a worker that still waits to be forked. Return False if it is past that."""
        if not any(template.cancel_fork(worker) for template in self._by_pid.values()):
            return False
        worker.kill()
        self._end_worker(worker)
        return True

    def reap(self) -> None:
        """Deal with the templates that have ended, and with their workers."""
        self._watch.wait(0)
        ended = [(self._by_pid.pop(pid), status) for pid, status in processes.reap() if pid in self._by_pid]
        for template, status in ended:
            keys = [key for key, each in self._current.items() if each is template]
            self._current = {key: each for key, each in self._current.items() if each is not template}
            output = template.close()
            processes.end_children(self._watch, spare=self._by_pid)
            if template.is_ready or status == -signal.SIGKILL or not template.spec["steps"]:
                for worker in template.workers.values():
                    worker.show(output)
                    self._end_worker(worker, template_status=status)
            else:
                self._replace(template, keys)
        # SIGCHLD also tells of a SIGSTOP, and a stopped template would never report the end of its workers.
        for pid in self._by_pid:
            os.kill(pid, signal.SIGCONT)

    def kill_all(self) -> None:
        for pid in self._by_pid:
            os.kill(pid, signal.SIGKILL)

    def _new_template(self, variables: dict[str, str]) -> TemplateHandle:
        unused, self._unused = self._unused, None
        is_usable = unused in self._by_pid.values() and are_for_libraries(variables)
        if unused and is_usable and unused.packages_stamp == _packages_stamp():
            unused.set_variables(variables)
            return unused
        return self._add(_spawn_template(variables))

    def _add(self, process: TemplateProcess) -> TemplateHandle:
        template = TemplateHandle(self._loop, process, self._on_gone)
        self._by_pid[template.pid] = template
        return template

    def _retire_unused(self) -> None:
        for template in self._by_pid.values():
            if not template.workers and template not in self._current.values():
                os.kill(template.pid, signal.SIGKILL)

    def _end_worker(self, worker: WorkerHandle, template_status: int | None = None) -> None:
        """Report the end of a worker whose template will not."""
        if worker.status is None:
            worker.on_dead(-signal.SIGKILL, template_status)
        self._on_gone(worker)

    def _on_gone(self, worker: WorkerHandle) -> None:
        self._report_gone(worker)
        self._retire_unused()

    def _replace(self, crashed: TemplateHandle, keys: Sequence[str]) -> None:
        """An import has ended the template: do without the libraries that it only tried, or else without all.

        A cold worker will show the user the error, if it happens there too.
        """
        fewer = [step for step in crashed.spec["steps"] if step[0] != "try"]
        has_tried = len(fewer) < len(crashed.spec["steps"])
        successor = self.template_for({**crashed.spec, "steps": fewer if has_tried else []})
        if not has_tried:
            successor.stale_reason = "an import crashed the template"
        self._current |= dict.fromkeys(keys, successor)
        for worker in crashed.workers.values():
            successor.fork(worker)


class TemplateHandle:
    """The agent's handle on one template process, and on the workers that it has forked or is about to."""

    def __init__(self, loop: Loop, process: TemplateProcess, on_gone: Callable[[WorkerHandle], None]) -> None:
        self.pid, self._socket, self._output = process
        self.spec: TemplateSpec = {"steps": [], "variables": {}, "canary_variables": {}}
        self.is_ready = False
        self.workers: dict[int, WorkerHandle] = {}  # By the number that the template knows each by.
        self.packages_stamp = _packages_stamp()
        self.stale_reason: str | None = None  # If set, its forks start again cold.
        self._loop, self._on_gone = loop, on_gone
        self._waiting: list[int] = []
        self._is_forking = False
        self._count = 0
        self._late_modules: set[str] = set()
        self._import_output = b""
        self._connection: Connection[messages.TemplateToAgent, messages.AgentToTemplate] = Connection(
            loop, os.dup(self._socket.fileno()), self._on_message
        )
        loop.read(self._output, self._read_output)

    def set_variables(self, variables: dict[str, str]) -> None:
        self._send(messages.SetVariables(variables=variables))

    def preload(self, spec: TemplateSpec) -> None:
        self.spec, self.is_ready = spec, False
        self._send(messages.Preload(template=spec))

    def preload_more(self, modules: list[str]) -> None:
        if new := [name for name in modules if name not in self._late_modules]:
            self._late_modules.update(new)
            self._send(messages.PreloadMore(modules=new))

    def can_grow_into(self, spec: TemplateSpec) -> bool:
        """Tell whether more imports are all that it lacks, as after an edit that adds one."""
        packages = _packages(self.spec)
        if not self.is_ready or self.workers or not packages:
            return False
        return _settings(self.spec) == _settings(spec) and packages <= _packages(spec)

    def fork(self, worker: WorkerHandle) -> None:
        self._count += 1
        self.workers[self._count] = worker
        self._waiting.append(self._count)
        self._fork_next()

    def cancel_fork(self, worker: WorkerHandle) -> bool:
        number = next((each for each in self._waiting if self.workers[each] is worker), None)
        if number is not None:
            self._waiting.remove(number)
            del self.workers[number]
        return number is not None

    def close(self) -> bytes:
        """Close the template's socket, which ends it, and return what it printed and no worker has shown."""
        while self._connection.receive():
            pass
        self._read_output()
        self._connection.close()
        self._socket.close()
        self._loop.forget(self._output)
        os.close(self._output)
        return self._import_output

    def _fork_next(self) -> None:
        # One at a time, so that requests never fill the socket.
        if self.is_ready and self._waiting and not self._is_forking:
            self._is_forking = True
            number = self._waiting.pop(0)
            self._send(messages.Fork(number=number, cold_reason=self.stale_reason), self.workers[number].descriptors())

    def _send(self, message: messages.AgentToTemplate, descriptors: Sequence[int] = ()) -> None:
        """Send the message as a file, so that the socket carries one byte and never blocks the agent."""
        payload = write_payload(messages.encode(message))
        with suppress(ConnectionError):  # Its death is handled when it is reaped.
            socket.send_fds(self._socket, [b"?"], [payload, *descriptors])
        os.close(payload)

    def _on_message(self, message: messages.TemplateToAgent) -> None:
        match message:
            case messages.TemplateReady():
                self.is_ready = True
            case messages.Forked():
                self._is_forking = False
                worker = self.workers[message.number]
                worker.on_started(message.pid)
                self._read_output()
                if self._import_output:
                    worker.show(self._import_output)
                    self._import_output = b""
            case messages.ForkDied():
                self.workers[message.number].on_dead(message.status)
            case messages.ForkGone():
                self.workers[message.number].unfinished = message.unfinished
                self._on_gone(self.workers.pop(message.number))
            case _:
                messages.unhandled(message)
        self._fork_next()

    def _read_output(self) -> None:
        with suppress(BlockingIOError):
            data = os.read(self._output, CHUNK)
            self._import_output = (self._import_output + data)[-_KEPT_OUTPUT:]
            if not data:
                self._loop.forget(self._output)


def _spawn_template(variables: Mapping[str, str]) -> TemplateProcess:
    """Start a template as a new interpreter. `remote_main.py` has the other way, a fork."""
    ours, theirs = socket.socketpair()
    output, their_output = os.pipe()
    theirs.set_inheritable(True)
    command = boot.command(boot.TEMPLATE, theirs.fileno())
    actions: list[Any] = [(os.POSIX_SPAWN_DUP2, their_output, 1), (os.POSIX_SPAWN_DUP2, their_output, 2)]
    actions.append((os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0))
    pid = os.posix_spawn(command[0], command, {**os.environ, **variables}, file_actions=actions)
    theirs.close()
    os.close(their_output)
    return pid, ours, output


def _key(spec: TemplateSpec) -> str:
    hides_gpus = "" in spec["canary_variables"].values()  # Keras chooses its device as it is imported.
    return json.dumps([spec["steps"], spec["variables"], hides_gpus], sort_keys=True)


def _settings(spec: TemplateSpec) -> object:
    """Return the variables, and the steps up to the last that sets one. Among those, the order counts."""
    steps = spec["steps"]
    last = max((index for index, step in enumerate(steps, 1) if not is_import(step)), default=0)
    return spec["variables"], steps[:last]


def _packages(spec: TemplateSpec) -> set[str]:
    return {step[1].partition(".")[0] for step in spec["steps"] if is_import(step)}


def _packages_stamp() -> list[int]:
    """Return something that changes when a package is installed, upgraded or removed."""
    folders = [folder for folder in sys.path if folder.endswith(("site-packages", "dist-packages"))]
    return [os.stat(folder).st_mtime_ns for folder in folders if os.path.isdir(folder)]
