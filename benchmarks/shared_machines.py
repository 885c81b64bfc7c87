"""Measure the queue, --via and --install.

    python benchmarks/shared_machines.py [--repeats 5] [handover] [occupancy] [waiting] [following] [installing]

The GPUs are the tests' stand-in, and jobs sleep. The last two parts need root, and what `.ci/run` installs. The exit
status is 1 if a target is missed.
"""

import contextlib
import heapq
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
from hosts import project_on
from measuring import Row, cpu_seconds, main, medians

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from clusters.ssh import SshCluster
from project.wheels import BARE_PYTHON, as_options, make_wheel, offline
from support import Project, build_driver, wait_for

GPUS, WAITING_JOBS, WATCHED_SECONDS = 4, 100, 30
JOB = """
    import os, time

    def work(seconds: float, gate: str = ""):
        began = time.time()
        while gate and not os.path.exists(gate):
            time.sleep(0.01)
        time.sleep(seconds)
        return [began, time.time()]
"""


@contextlib.contextmanager
def box():
    with tempfile.TemporaryDirectory() as name, contextlib.closing(Project(name)) as project:
        project.env |= {"LD_LIBRARY_PATH": str(build_driver(project.path)), "STAND_IN_GPUS": str(GPUS)}
        del project.env["CUDA_VISIBLE_DEVICES"]
        project.write("job.py", JOB)
        yield project


def submit(project, name, gpus, *arguments):
    project.hostler("run", "--queue", "--detach", f"--name={name}", f"--num-gpus={gpus}", "job.py:work", *arguments)


def run_behind_a_gate(project, jobs):
    """Queue jobs of some GPUs and seconds while all GPUs are held. Return when that ended, and each job's times."""
    submit(project, "gate", GPUS, "--seconds=0", "--gate=open")
    for index, (gpus, seconds) in enumerate(jobs):
        submit(project, index, gpus, f"--seconds={seconds}")
    time.sleep(2)
    (project / "open").touch()
    project.start("wait", *range(len(jobs))).wait()
    return project.json("show", "gate")["result"][1], [
        project.json("show", each)["result"] for each in range(len(jobs))
    ]


def plain_start(project):
    began = time.time()
    return project.json("run", "job.py:work", "--seconds=0")["result"][0] - began


def handover(repeats):
    with box() as project:
        opened, times = run_behind_a_gate(project, [(GPUS, 1)] * 4 * repeats)
        gaps = [began - ended for ended, (began, _) in zip([opened, *(end for _, end in times)], times, strict=False)]
        start = "a run's start without the queue", statistics.median(plain_start(project) for _ in range(repeats))
    yield Row("from one job's last line to the next one's first", statistics.median(gaps), "s", *start, under=1)
    yield Row(f"the longest of those {len(gaps)}", max(gaps), "s", *start, under=1)


def ideal_seconds(jobs):
    """Return how long a scheduler takes that loses no time, and starts each job that fits, in their order."""
    waiting, running, now = list(jobs), [], 0.0
    while waiting or running:
        for gpus, seconds in list(waiting):
            if gpus <= GPUS - sum(each for _, each in running):
                waiting.remove((gpus, seconds))
                heapq.heappush(running, (now + seconds, gpus))
        now, _ = heapq.heappop(running)
    return now


def occupancy(_repeats):
    chooser = random.Random(0)
    mixed = [(chooser.choice([1, 1, 1, 1, 2, 2, 4]), round(chooser.uniform(5, 10), 1)) for _ in range(60)]
    for name, jobs in (("60 jobs of 1 to 4 GPUs and 5 to 10 s", mixed), ("32 jobs of one GPU and 5 s", [(1, 5)] * 32)):
        with box() as project:
            opened, times = run_behind_a_gate(project, jobs)
        took = max(end for _, end in times) - opened
        yield Row(name, took, "s", "an ideal scheduler", ideal_seconds(jobs), at_most=1 / 0.95)


def waiting(_repeats):
    with box() as project:
        submit(project, "gate", GPUS, "--seconds=1000")
        wait_for(lambda: project.events("gate", "params"))
        running = project.processes()
        for index in range(WAITING_JOBS):
            submit(project, index, 1 + index % GPUS, "--seconds=0")
        time.sleep(3)
        processes = [each for each in project.processes() if each not in running]
        before = cpu_seconds(processes)
        time.sleep(WATCHED_SECONDS)
        share = 100 * (cpu_seconds(processes) - before) / WATCHED_SECONDS
        memory = sum(each.memory_full_info().pss for each in processes) / 1e6
        sleepers = [project.start("-c", "import time; time.sleep(5)", program=sys.executable) for _ in range(10)]
        time.sleep(2)
        bare = sum(psutil.Process(each.pid).memory_full_info().pss for each in sleepers) / 1e6 * WAITING_JOBS / 10
        project.hostler("stop", *range(WAITING_JOBS), "gate")
    yield Row(f"memory of {WAITING_JOBS} waiting jobs", memory, "MB", "as many idle Pythons", bare, under=1000)
    yield Row("their share of a core", share, "%", "the same", 0, under=5)


def following(repeats):
    clusters = []
    with project_on(lambda hidden: clusters.append(SshCluster(hidden, 1)) or clusters[0]) as project:
        project.write("job.py", "import time\nwhile True:\n    print(time.time())\n    time.sleep(0.05)")
        project.hostler("run", "--via=h1", "--detach", "--name=a", "job.py")

        def seconds_to_a_line_after(moment, follower):
            next(line for line in follower.stdout if float(line) > moment)
            return time.time() - moment

        def new_follower():
            began, follower = time.time(), project.start("logs", "-f", "a")
            seconds = seconds_to_a_line_after(began, follower)
            follower.kill()
            return seconds

        def bare_ssh():
            began = time.time()
            project.hostler("h1", "true", program="ssh")
            return time.time() - began

        times = medians({"new": new_follower, "ssh": bare_ssh}, repeats)
        follower, after_cuts = project.start("logs", "-f", "a"), []
        for turn in range(repeats):
            seconds_to_a_line_after(time.time(), follower)
            clusters[0].cut_off("home")
            time.sleep(17 + 0.7 * turn)
            clusters[0].reconnect("home")
            after_cuts.append(seconds_to_a_line_after(time.time(), follower))
        follower.kill()
        project.hostler("stop", "a")
    baseline = "ssh HOST true", times["ssh"]
    yield Row("a new `logs -f`, to its first new line", times["new"], "s", *baseline, under=2)
    yield Row("the same from the end of a cut, at the longest", max(after_cuts), "s", *baseline, under=2)


def installing(repeats):
    with project_on(lambda hidden: SshCluster(hidden, 1)) as project, tempfile.TemporaryDirectory() as wheels:
        make_wheel(Path(wheels), "tiny", "1")
        project.write("requirements.txt", "tiny")
        project.write("job.py", "")

        def launch(*options):
            began = time.perf_counter()
            project.hostler(
                "run", "--hosts=h1", "--python", BARE_PYTHON, *as_options(offline(wheels)), *options, "job.py"
            )
            return time.perf_counter() - began

        times = medians({"install": lambda: launch("--install"), "prepared": launch}, repeats)
    baseline = "on a prepared host", times["prepared"]
    yield Row("a second launch with --install", times["install"], "s", *baseline, under=times["prepared"] + 1)


if __name__ == "__main__":
    main(__doc__, handover, occupancy, waiting, following, installing)
