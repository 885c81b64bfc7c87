import contextlib
import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

import psutil

from support import require, wait_for


class Cluster:
    """Two hosts. The launcher runs in the namespace `home`, from which nothing leads out."""

    options = ()  # Of a run with one worker on each host.
    sweep_options = ()  # Of a sweep with one trial on each at a time.
    is_queued = False  # The launcher runs within the engine, and outlives the command.

    def __init__(self):
        require("ip", "nsenter", "unshare", root=True)
        self.folder = Path(tempfile.mkdtemp(prefix="cluster-"))
        self.variables = {}
        self._suffix = uuid.uuid4().hex[:8]
        self._namespaces, self._servers = [], []
        self.add_namespace("home")

    def start(self):
        pass

    def clear(self):
        """Remove what an earlier test has left in the scheduler."""

    def attach(self, project):
        project.prefix = self.enter("home")
        project.env.update(self.variables)

    def add_namespace(self, name):
        subprocess.run(["ip", "netns", "add", self.namespace(name)], check=True)
        self._namespaces.append(name)
        self.run(name, "ip", "link", "set", "lo", "up")

    def namespace(self, name):
        return f"{name}-{self._suffix}"

    def enter(self, name):
        return ["nsenter", f"--net=/run/netns/{self.namespace(name)}"]

    def run(self, name, *command, check=True):
        environment = {**os.environ, **self.variables}
        words = [*self.enter(name), *map(str, command)]
        done = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=120)
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def serve(self, name, *command):
        with open(self.folder / f"server-{len(self._servers)}.log", "wb") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            words = [*self.enter(name), *map(str, command)]
            self._servers.append(psutil.Popen(words, env={**os.environ, **self.variables}, **streams))
        return self._servers[-1]

    def close(self):
        for server in self._servers:
            kill_tree(server)
        for name in self._namespaces:
            subprocess.run(["ip", "netns", "delete", self.namespace(name)], check=True)
        shutil.rmtree(self.folder, ignore_errors=True)


def kill_tree(top):
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [top, *top.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        wait_for(lambda: top.status() == psutil.STATUS_ZOMBIE)  # It need not be our own child.
        if top.ppid() == os.getpid():
            top.wait()


class LocalCluster(Cluster):
    options = ("-n", 2)
    sweep_options = ("-j", 2)
