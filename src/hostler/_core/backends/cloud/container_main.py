"""The main process of each container in a cloud's job, which the job archive's loader starts."""

from __future__ import annotations

import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from hostler._core import boot
from hostler._core.backends.base import ResourceRequest, backend_for
from hostler._core.backends.cloud.archive import MANIFEST, JobManifest
from hostler._core.backends.cloud.containers import RENDEZVOUS_VARIABLE, Containers, ReplicaInfo, add_driver_libraries
from hostler._core.backends.cloud.run_dir import ContainerRunDir
from hostler._core.backends.rendezvous import RendezvousServer, SocketStreams, dial
from hostler._core.errors import UsageError
from hostler._core.job.job import Job
from hostler._core.protocol.endings import RUN_AGAIN, describe_status
from hostler._core.protocol.events import ErrorRecord
from hostler._core.store.events import append_event, ended_event
from hostler._core.store.state import has_ended

_EXIT_REQUEST = b"\xff"  # No message of a launcher's begins so.
_EXIT_REQUEST_SECONDS = 5
_LINGERING_SECONDS = 12  # A follower reads the log at least this often.
_POLL_SECONDS = 0.1


def main(home: str) -> None:
    manifest = JobManifest(**json.loads(Path(home, MANIFEST).read_bytes()))
    try:
        sys.exit(_ContainerMain(Path(home), manifest).run())
    except UsageError as error:
        sys.exit(f"error: {error}")


class _ContainerMain:
    """Runs the launcher as a child process in the first container, and an agent in each of the others."""

    def __init__(self, home: Path, manifest: JobManifest) -> None:
        self._home, self._manifest = home, manifest
        self._job = Job.from_json(manifest.queue_record["job"])
        self._is_warned = False
        signal.signal(signal.SIGTERM, self._on_warning)
        os.environ.pop("TF_CONFIG", None)  # It describes the scheduler's containers, and not the workers.
        add_driver_libraries(os.environ)
        for name in self._job.settings.env:
            os.environ.setdefault(name, "")  # Not every scheduler passes on an empty value.

    def run(self) -> int:
        backend = backend_for(ResourceRequest.of_run(self._job, self._home))
        assert isinstance(backend, Containers)
        replica = backend.replica()
        if replica.index:
            return self._run_agents(replica)
        host = backend.expected_hosts()[0].name
        run_dir = ContainerRunDir(self._home, self._manifest, self._job, host, backend.bucket_mount)
        status = run_dir.restore()
        try:
            if status is None:
                status = self._run_launcher(run_dir)
                status = run_dir.final_sync(None if status == RUN_AGAIN else status) or status
            if status != RUN_AGAIN:
                self._ask_others_to_exit(replica)
        finally:
            run_dir.print_last_batch()
        if status == RUN_AGAIN and not self._manifest.artifacts:
            time.sleep(_LINGERING_SECONDS)
            raise UsageError("the launcher's container was taken away; with --artifacts another one would continue")
        return status

    def _on_warning(self, *_: object) -> None:
        self._is_warned = True

    def _run_launcher(self, run_dir: ContainerRunDir) -> int:
        """Run the launcher until the job ends, and return the container's exit status.

        If another container is evicted, the launcher stops. It is then started again, to wait for the replacement.
        """
        folder, status = run_dir.folder, RUN_AGAIN
        check = self._home / "check-files"
        rendezvous = json.dumps(
            {"secret": self._manifest.secret, "stop": str(folder.stop_request), "check": str(check)}
        )

        def answer() -> None:
            if check.exists():
                run_dir.fail_if_files_are_lost()
                check.unlink()

        while status == RUN_AGAIN and not (self._is_warned or run_dir.is_asked_to_stop):
            with folder.launcher_log(1).open("ab") as output, folder.launcher_log(2).open("ab") as errors:
                command, variables = (
                    boot.command(boot.LAUNCHER, "scheduler", folder.path, folder.name),
                    {**os.environ, RENDEZVOUS_VARIABLE: rendezvous},
                )
                launcher = subprocess.Popen(
                    command, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=errors
                )
            status = self._wait(launcher, answer)
        if run_dir.is_asked_to_stop and status != 1:
            return 0
        if status == RUN_AGAIN or (self._is_warned and status == -signal.SIGTERM):
            return RUN_AGAIN
        if has_ended(folder):
            return 1 if status else 0
        error: ErrorRecord = {
            "rank": None,
            "host": os.uname().nodename,
            "type": "LauncherDied",
            "message": f"the launcher {describe_status(status)}",
            "log": str(folder.launcher_log(2)),
        }
        append_event(folder.events, ended_event("failed", error=error))
        return 1

    def _wait(self, process: subprocess.Popen[bytes], meanwhile: Callable[[], None] = lambda: None) -> int:
        """Wait for a child, and pass SIGTERM on repeatedly: one that comes before its workers start is ignored."""
        while True:
            with suppress(subprocess.TimeoutExpired):
                return process.wait(5 * _POLL_SECONDS)
            meanwhile()
            if self._is_warned:
                process.terminate()

    def _run_agents(self, replica: ReplicaInfo) -> int:
        """Connect to the first container, and run an agent for each launcher there, until told to exit."""
        while not self._is_warned:
            if not (connection := dial(replica.address, replica.port, self._manifest.secret, replica.index, "")):
                time.sleep(2 * _POLL_SECONDS)
                continue
            with connection:
                first = self._first_byte(connection)
                if first == _EXIT_REQUEST:
                    return 0
                if first:
                    self._wait(
                        subprocess.Popen(
                            boot.command(boot.AGENT), stdin=connection.fileno(), stdout=connection.fileno()
                        )
                    )
        return RUN_AGAIN

    def _first_byte(self, connection: socket.socket) -> bytes:
        """Wait for the launcher's first byte, without consuming it.

        The launcher sends nothing until all containers have connected, which may take longer than an agent would wait.
        """
        SocketStreams(connection)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            connection.setsockopt(socket.IPPROTO_TCP, option, 5)
        with suppress(OSError):
            while not self._is_warned:
                if select.select([connection], [], [], _POLL_SECONDS)[0]:
                    return connection.recv(1, socket.MSG_PEEK)
        return b""

    def _ask_others_to_exit(self, replica: ReplicaInfo) -> None:
        """Tell the other containers that the job is over. The scheduler ends any that do not hear it."""
        deadline = time.monotonic() + _EXIT_REQUEST_SECONDS
        with suppress(OSError), closing(RendezvousServer(self._manifest.secret, replica.port)) as server:
            for index in range(1, self._manifest.count):
                if peer := server.take(index, deadline):
                    peer[1].write(_EXIT_REQUEST)
                    peer[1].close(0)
