import contextlib

from clusters.base import LocalCluster
from clusters.clouds import KubernetesCluster, VertexCluster
from clusters.ray import RayCluster
from clusters.slurm import SlurmCluster
from clusters.ssh import LoginNodeCluster, MpichCluster, MpiCluster, SshCluster, ViaCluster


class Pool:
    """Starts each kind of cluster when a test first wants it, and keeps it for the other tests of that group."""

    def __init__(self, hidden):
        self._makers = {
            "local": LocalCluster,
            "ssh": lambda: SshCluster(hidden),
            "via": lambda: ViaCluster(hidden),
            "via-slurm": lambda: LoginNodeCluster(hidden),
            "mpi": lambda: MpiCluster(hidden),
            "mpich": lambda: MpichCluster(hidden),
            "slurm": SlurmCluster,
            "ray": RayCluster,
            "kubernetes": KubernetesCluster,
            "vertex": VertexCluster,
        }
        self._group, self._started, self._running = None, {}, contextlib.ExitStack()

    def __call__(self, kind):
        if kind not in self._started:
            cluster = self._running.enter_context(contextlib.closing(self._makers[kind]()))
            cluster.start()
            self._started[kind] = cluster
        return self._started[kind]

    def enter_group(self, group):
        """Stop the last group's clusters, whose servers use the CPU even when they are idle."""
        if group != self._group:
            self.close()
        self._group = group

    def close(self):
        self._started.clear()
        self._running.close()
