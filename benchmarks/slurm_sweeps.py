"""Measure sweeps that run as several Slurm jobs.

    python benchmarks/slurm_sweeps.py [--repeats 1] [busy] [scale] [scale_with_tpe]

`busy` starts a real Slurm, so it needs root, and what `.ci/run` installs. Its GPUs are only declared, and trials sleep.
The other parts run the real launchers' loops, journal and Optuna on a simulated cluster, and count their CPU time.
The exit status is 1 if a target is missed.
"""

import contextlib
import heapq
import sys
import tempfile
import time
from pathlib import Path

from hosts import project_on
from measuring import HOSTLER, Row, main, medians

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from clusters.simulated import Simulation, submit_to_nowhere
from clusters.slurm import SlurmCluster
from support import Project, wait_for

TRIALS, TRIAL_SECONDS = 48, 5
FREE_AT = (0, 10, 20, 30)  # When each GPU comes free.
TRAIN = f"""
    import time

    def fit(x: int):
        time.sleep({TRIAL_SECONDS})
        return x
"""
WITH_SUBMITIT = f"""
    import submitit, train

    executor = submitit.SlurmExecutor("submitit")
    executor.update_parameters(gpus_per_node=1, cpus_per_gpu=1, array_parallelism={len(FREE_AT)}, time=10)
    jobs = executor.map_array(train.fit, range({TRIALS}))
    assert [job.result() for job in jobs] == list(range({TRIALS}))
"""


def ideal_seconds():
    """Return how long a scheduler takes that loses no time."""
    free = list(FREE_AT)
    for _ in range(TRIALS):
        heapq.heapreplace(free, free[0] + TRIAL_SECONDS)
    return max(free)


def seconds_on_a_busy_cluster(program, *words):
    """Give a command while others hold every GPU. Return the time from the first free GPU to the command's end."""
    clusters = []
    with project_on(lambda _: clusters.append(SlurmCluster()) or clusters[0]) as project:
        slurm = clusters[0]
        project.write("train.py", TRAIN)
        project.write("with_submitit.py", WITH_SUBMITIT)
        others = slurm.hold_gpus(len(FREE_AT))
        command = project.start(*words, program=program)
        wait_for(lambda: "PENDING" in slurm.jobs().values())
        time.sleep(3)
        began = time.perf_counter()
        for job, seconds in zip(others, FREE_AT, strict=True):
            time.sleep(max(began + seconds - time.perf_counter(), 0))
            slurm.run("home", "scancel", job)
        printed = command.communicate()[1]
        if command.returncode:
            raise SystemExit(printed)
        return time.perf_counter() - began


def busy(repeats):
    sweep = "sweep", "--on=slurm", f"-j{len(FREE_AT)}", "--gpus-per-trial=1", "--sbatch=cpus-per-gpu=1"
    search = "--sampler=grid", "train.py:fit", f"x=1..{TRIALS}"
    measures = {
        "hostler": lambda: seconds_on_a_busy_cluster(HOSTLER, *sweep, *search),
        "submitit": lambda: seconds_on_a_busy_cluster(sys.executable, "with_submitit.py"),
    }
    times = medians(measures, repeats, warm_up=False)
    name = f"{TRIALS} trials of {TRIAL_SECONDS} s on {len(FREE_AT)} GPUs that come free one by one"
    yield Row(name, times["hostler"], "s", "an ideal schedule", ideal_seconds(), at_most=1.1)
    yield Row("the same", times["hostler"], "s", "submitit's job array", times["submitit"])


def simulated(sampler, jobs, trials, trial_seconds=20):
    """The simulated clock stands still while a launcher works, so the CPU times say how short a trial may be."""
    with tempfile.TemporaryDirectory() as name, contextlib.closing(Project(name)) as project:
        project.write("train.py", "def fit(x): ...")
        words = f"-j{jobs}", f"--trials={trials}", f"--sampler={sampler}", "train.py:fit", "x=0.0..1.0"
        world = Simulation(submit_to_nowhere(project.path, "a", *words), gpus=jobs, steps=1, step_seconds=trial_seconds)
        if (counts := world.run(first_jobs=jobs).counts()) != {"succeeded": trials}:
            raise SystemExit(f"of {trials} trials: {counts}")
    share = "a trial's time over the jobs", 1000 * trial_seconds / jobs
    what = f"{jobs} jobs, {trials} trials of {trial_seconds} s, {sampler}"
    ideal = world.counts["seconds of steps"] / jobs
    yield Row(f"{what}: simulated time", world.now - world.began, "s", "no idle GPU", ideal)
    yield Row("the journal's lock, for each trial", 1000 * world.cpu["turns"] / trials, "ms", *share, at_most=1)
    yield Row("the sampler, for each trial", 1000 * world.cpu["ask"] / trials, "ms", *share, at_most=1)
    each_job = 1000 * world.cpu["launchers"] / jobs / trials
    yield Row("one job's CPU time, for each trial of the sweep", each_job, "ms", *share, at_most=1)
    yield Row("turns at the journal", world.counts["turns"], "", "trials", trials)
    calls = sum(world.counts[command] for command in ("sbatch", "squeue", "scancel"))
    yield Row("Slurm commands of all jobs", calls, "", "minutes", (world.now - world.began) / 60)


def scale(_repeats):
    yield from simulated("random", jobs=200, trials=10_000)


def scale_with_tpe(_repeats):
    yield from simulated("tpe", jobs=50, trials=2_000)


if __name__ == "__main__":
    main(__doc__, busy, scale, scale_with_tpe, repeats=1)
