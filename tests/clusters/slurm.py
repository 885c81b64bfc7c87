import os
import textwrap
import time

from clusters.base import Cluster
from support import require, wait_for


def start_slurm(cluster, namespace, prefix, name):
    """Start a controller and two nodes on the machine of this name. `prefix` comes before each server's command."""
    folder = cluster.folder
    (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
    (folder / "slurm.conf").write_text(
        textwrap.dedent(f"""
            ClusterName=t
            SlurmctldHost={name}(127.0.0.1)
            SlurmUser=root
            AuthType=auth/none
            CredType=cred/none
            ProctrackType=proctrack/linuxproc
            TaskPlugin=task/none
            JobAcctGatherType=jobacct_gather/none
            MpiDefault=none
            SelectType=select/cons_tres
            SelectTypeParameters=CR_CPU
            SlurmdParameters=config_overrides
            SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
            PreemptType=preempt/partition_prio
            PreemptMode=REQUEUE
            ReturnToService=2
            StateSaveLocation={folder}/state
            SlurmdSpoolDir={folder}/%n
            SlurmctldPidFile={folder}/ctld.pid
            SlurmdPidFile={folder}/%n.pid
            GresTypes=gpu
            NodeName=n1 NodeHostname={name} NodeAddr=127.0.0.1 Port=17001 CPUs=4 Gres=gpu:2
            NodeName=n2 NodeHostname={name} NodeAddr=127.0.0.1 Port=17002 CPUs=4 Gres=gpu:2
            PartitionName=main Nodes=ALL Default=YES PriorityTier=1
            PartitionName=gentle Nodes=ALL PriorityTier=1 GraceTime=60
            PartitionName=urgent Nodes=ALL PriorityTier=2
        """)
    )
    cluster.run(namespace, "ip", "addr", "add", "127.0.0.2/8", "dev", "lo")  # Else it cannot resolve 127.0.0.1.
    cluster.serve(namespace, *prefix, "/usr/sbin/slurmctld", "-D")
    for node in ("n1", "n2"):
        cluster.serve(namespace, *prefix, "/usr/sbin/slurmd", "-D", "-N", node)
    wait_for(lambda: cluster.run(namespace, "sinfo", "-hN", "-p", "main", "-o%t", check=False).split() == ["idle"] * 2)


class SlurmCluster(Cluster):
    """Jobs of the partition `urgent` preempt those of `main`."""

    options = ("--on", "slurm", "--nodes", 2, "-n", 2)
    sweep_options = ("--on", "slurm", "--nodes", 2)
    is_queued = True

    def __init__(self):
        require("slurmctld", "slurmd", "sbatch")
        super().__init__()
        self.variables = {"SLURM_CONF": str(self.folder / "slurm.conf")}

    def start(self):
        start_slurm(self, "home", [], os.uname().nodename.partition(".")[0])

    def clear(self):
        for job in self.jobs():
            self.run("home", "scancel", job)
        wait_for(lambda: not self.jobs())

    def jobs(self):
        """Return the state of each job that has not ended, by its number."""
        return dict(line.split() for line in self.run("home", "squeue", "-h", "-o%i %T").splitlines())

    def hold_gpus(self, count):
        """Start other people's jobs, with one GPU each, and return their numbers."""
        words = "--parsable", "--gpus=1", "-o/dev/null", "--wrap=exec sleep 600"
        jobs = [self.run("home", "sbatch", *words).strip() for _ in range(count)]
        wait_for(lambda: all(self.jobs().get(job) == "RUNNING" for job in jobs))
        return jobs

    def hasten(self, job):
        """Slurm holds a requeued job for two minutes, so that no late word of its last run is taken for the next."""
        wait_for(lambda: self.jobs().get(job) == "PENDING", 120)
        wait_for(lambda: not list(self.folder.glob(f"n?/*_{job}.*")))  # The sockets of its steps.
        time.sleep(2)  # A node also refuses a job that starts within the second of its end.
        self.run("home", "scontrol", "update", f"JobId={job}", "StartTime=now")
