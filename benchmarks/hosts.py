"""Measure what many hosts cost the launcher.

    python benchmarks/hosts.py [--repeats 5] [start] [planning] [agents]

The hosts are the tests' network namespaces, so it needs root, and what `.ci/run` installs. All share this machine's
CPUs. The exit status is 1 if a target is missed.
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from measuring import HOSTLER, Row, cpu_seconds, main, medians

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from clusters.ray import RayCluster
from clusters.slurm import SlurmCluster
from clusters.ssh import MpiCluster, SshCluster
from support import Project, wait_for

HOSTS = 16
WATCHED_SECONDS = 10
LOGGING = """
    import time, hostler

    while not hostler.should_stop():
        print("a step")
        hostler.log(loss=1.0)
        time.sleep(1)
"""


@contextlib.contextmanager
def project_on(make_cluster):
    with tempfile.TemporaryDirectory() as name, contextlib.closing(make_cluster(name)) as cluster:
        cluster.start()
        with contextlib.closing(Project(name)) as project:
            cluster.attach(project)
            yield project


def host_list(count):
    return ",".join(f"h{number}" for number in range(1, count + 1))


def start(repeats):
    yield Row(f"an empty job on {HOSTS} hosts", *beside_bare_ssh(None, repeats), at_most=1.4)
    yield Row("the same with ssh's quickest key exchange", *beside_bare_ssh(SshCluster.key_exchange, repeats))


def beside_bare_ssh(key_exchange, repeats):
    def make_cluster(hidden):
        cluster = SshCluster(hidden, HOSTS)
        cluster.key_exchange = key_exchange
        return cluster

    with project_on(make_cluster) as project:
        project.write("empty.py", "")

        def seconds(*commands):
            began = time.perf_counter()
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            processes = [project.start(*words, program=program, **quiet) for program, *words in commands]
            if any([process.wait() for process in processes]):  # noqa: C419
                raise SystemExit(f"{commands[0]} failed")
            return time.perf_counter() - began

        bare = [("ssh", host, f"{sys.executable} -c 'import asyncio'") for host in host_list(HOSTS).split(",")]
        ours = HOSTLER, "run", f"--hosts={host_list(HOSTS)}", "empty.py"
        took = medians({"ours": lambda: seconds(ours), "bare": lambda: seconds(*bare)}, repeats)
    return took["ours"], "s", "parallel ssh", took["bare"]


def planning(repeats):
    with tempfile.TemporaryDirectory() as name:
        project = Project(name)
        project.write("empty.py", "")

        def seconds(hosts):
            began = time.perf_counter()
            project.hostler("run", "--dry-run", "--json", f"--hosts={hosts}", "empty.py")
            return time.perf_counter() - began

        took = medians({"many": lambda: seconds("n[1-1250]:8"), "one": lambda: seconds("n1")}, repeats)
    yield Row("`--dry-run` of 10,000 workers", took["many"], "s", "of one", took["one"], under=1)


def held(project, *options):
    """Return the private megabytes and the percent of a core of the launcher, with the engine's clients."""
    name = f"run-{time.monotonic_ns()}"
    project.hostler("run", "--detach", f"--name={name}", *options, "logging_job.py")
    workers = wait_for(lambda: project.events(name, "attempt"))[0]["workers"]
    wait_for(lambda: len({event["rank"] for event in project.events(name, "metrics")}) == len(workers))
    launcher = psutil.Process(project.events(name, "launched")[0]["pid"])
    watched = [launcher, *launcher.children(recursive=True)]
    before = cpu_seconds(watched)
    time.sleep(WATCHED_SECONDS)
    share = 100 * (cpu_seconds(watched) - before) / WATCHED_SECONDS
    megabytes = sum(each.memory_full_info().pss for each in watched) / 1e6
    project.hostler("stop", name)
    return megabytes, share


def agents(_repeats):
    def listed(on):
        return lambda count: (f"--on={on}", f"--hosts={host_list(count)}")

    def asked(on):
        return lambda count: (f"--on={on}", f"--nodes={count}", f"-n{count}")

    for kind, make_cluster, most, options in (
        ("ssh", lambda hidden: SshCluster(hidden, HOSTS), HOSTS, listed("ssh")),
        ("MPI", lambda hidden: MpiCluster(hidden, HOSTS), HOSTS, listed("mpi")),
        ("Slurm", lambda _: SlurmCluster(), 2, asked("slurm")),
        ("Ray", lambda _: RayCluster(), 2, asked("ray")),
    ):
        with project_on(make_cluster) as project:
            project.write("logging_job.py", LOGGING)
            one, many = held(project, *options(1)), held(project, *options(most))
        for what, unit, first, last in zip(("memory", "share of a core"), ("MB", "%"), one, many, strict=True):
            yield Row(f"{kind}: {what} for each further agent", (last - first) / (most - 1), unit, "with one", first)


if __name__ == "__main__":
    main(__doc__, start, planning, agents)
