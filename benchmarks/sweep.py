"""Time `hostler sweep` on the digits examples, beside other ways to run the same trials.

    python benchmarks/sweep.py [--parts peers idle growth cold] [--frameworks ...] [--contenders ...]

  peers   a grid of short trials, two at a time, from the command's start to its end, imports included
  idle    what a trial that does nothing costs
  growth  trial 5,000 of a random search against trial 50, in time and in the launcher's memory
  cold    whether warm trials give the very bits that `--cold` ones do

Every contender trains with the same learning rates and as many threads, and logs and saves each epoch. Hydra's
basic launcher can run only one trial at a time, and so has all threads. The peers need hydra-core,
hydra-joblib-launcher and ray[tune]; Ray also needs `unshare` and `ip`, since it is given only loopback.
"""

import argparse
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
from measuring import HOSTLER, Row, machine, run, table
from sweep_peers import PARALLEL

HERE = Path(__file__).resolve().parent
# The least gain over a process per trial, and the most loss to plain loops.
TARGETS = {"torch": (9, 1.1), "tensorflow": (4, 1.1), "jax": (4, 1.1)}
CONTENDERS = {
    "hostler": "Hostler",
    "loops": "two plain loops",
    "optuna": "Optuna, a subprocess a trial",
    "hydra": "Hydra, basic",
    "hydra-joblib": "Hydra, joblib",
    "ray": "Ray Tune",
    "ray-reuse": "Ray Tune, reusing actors",
}
FRESH_PEERS = ("optuna", "ray")  # The others run many trials in one process.
PARTS = ("peers", "idle", "growth", "cold")


@dataclass(frozen=True)
class Timing:
    seconds: float
    cpu_seconds: float
    scores: list[float]  # By rising learning rate.


def learning_rates(count: int) -> list[float]:
    return [round(1e-3 * 30 ** (index / count), 8) for index in range(count)]


def command_of(contender: str, framework: str, epochs: int, rates: list[float], folder: Path) -> list[object]:
    listed = ",".join(map(str, rates))
    if contender.startswith("hostler"):
        options = ["--json", "--maximize", "-j", PARALLEL, *["--cold"] * (contender == "hostler-cold")]
        return [HOSTLER, "sweep", *options, f"digits_{framework}.py:fit", f"lr={listed}", "--epochs", epochs]
    threads = max(len(os.sched_getaffinity(0)) // (1 if contender == "hydra" else PARALLEL), 1)
    variables = [f"{name}={threads}" for name in ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "PJRT_NPROC")]
    python = ["env", *variables, f"SWEEP_FOLDER={folder}", f"PYTHONPATH={folder}:{HERE}", sys.executable]
    if contender.startswith("hydra"):
        joblib = ["hydra/launcher=joblib", f"hydra.launcher.n_jobs={PARALLEL}"] * (contender == "hydra-joblib")
        overrides = [f"+framework={framework}", f"+epochs={epochs}", f"+lr={listed}", *joblib]
        return [*python, HERE / "sweep_hydra.py", "--multirun", *overrides]
    peer = {"loops": "loops", "optuna": "optuna_subprocess", "ray": "ray_tune", "ray-reuse": "ray_tune_reusing"}
    command = [*python, HERE / "sweep_peers.py", peer[contender], framework, epochs, listed]
    return [*cut_off(folder), *command] if contender.startswith("ray") else command


def cut_off(folder: Path) -> list[object]:
    """Ray reports on its use, and asks the clouds' metadata servers where it is unless it finds this file."""
    (folder / "home").mkdir()
    (folder / "home" / "ray_bootstrap_config.yaml").write_text("{}\n")
    variables = {
        "HOME": folder / "home",
        "RAY_TMPDIR": folder,
        "RAY_USAGE_STATS_ENABLED": 0,
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,
    }
    namespace = ["unshare", "-rn" if os.geteuid() else "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    return [*namespace, "env", *(f"{name}={value}" for name, value in variables.items())]


def time_sweep(contender: str, framework: str, epochs: int, rates: list[float]) -> Timing:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        (folder / "scores").mkdir()
        shutil.copy(HERE.parent / "examples" / f"digits_{framework}.py", folder)
        command = command_of(contender, framework, epochs, rates, folder)
        began, used = time.perf_counter(), children_cpu_seconds()
        output = run(*command, cwd=folder)
        seconds, cpu_seconds = time.perf_counter() - began, children_cpu_seconds() - used
        if contender.startswith("hostler"):
            scores = {trial["params"]["lr"]: trial["value"] for trial in json.loads(output)["trials"]}
        else:
            scores = {float(path.name): float(path.read_text()) for path in (folder / "scores").iterdir()}
    if missing := [lr for lr in rates if scores.get(lr) is None]:
        raise SystemExit(f"{contender} gave no score for the learning rates {missing} in {framework}:\n{output}")
    return Timing(seconds, cpu_seconds, [scores[lr] for lr in rates])


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def against_peers(framework: str, options: argparse.Namespace) -> list[Row]:
    rates, taken = learning_rates(options.trials), {}
    time_sweep("loops", framework, 1, learning_rates(PARALLEL))  # Fills the file cache.
    for name in options.contenders:
        timing = time_sweep(name, framework, options.epochs, rates)
        taken[name] = timing.seconds
        # Ray and joblib do not wait for their workers, whose CPU time is then not counted.
        cpu = "" if name.startswith(("ray", "hydra-joblib")) else f", {timing.cpu_seconds:.1f} s of CPU"
        print(
            f"{framework}, {CONTENDERS[name]}: {timing.seconds:.1f} s{cpu}; best {max(timing.scores):.4f}", flush=True
        )
    if (ours := taken.pop("hostler", None)) is None:
        return []
    gain, loss = TARGETS[framework]
    bounds = {"loops": loss}
    if fresh := [name for name in FRESH_PEERS if name in taken]:
        bounds[min(fresh, key=taken.__getitem__)] = round(1 / gain, 3)
    measure = f"{len(rates)} trials, {framework}"
    return [Row(measure, ours, "s", CONTENDERS[name], seconds, bounds.get(name)) for name, seconds in taken.items()]


def watch_idle_sweep(trials: int) -> tuple[list[float], list[float]]:
    """Return, for each trial of a random search that runs one at a time, when it ended and the launcher's MB then."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "idle.py").write_text("def fit(x: float):\n    return x\n")
        options = ["--name", "idle", "--sampler", "random", "--trials", str(trials)]
        command = [HOSTLER, "sweep", *options, "idle.py:fit", "x=0.0..1.0"]
        ends, megabytes = [], []
        with psutil.Popen(command, cwd=scratch, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as sweep:
            for line in sweep.stderr:
                if f"idle/{len(ends):04}" in line and len(ends) < trials:
                    ends.append(time.perf_counter())
                    megabytes.append(sweep.memory_info().rss / 1e6)
        if sweep.returncode or len(ends) < trials:
            raise SystemExit(f"the sweep ended with status {sweep.returncode}, after {len(ends)} of {trials} trials")
    return ends, megabytes


def idle_trial() -> list[Row]:
    ends, _ = watch_idle_sweep(201)
    began = time.perf_counter()
    for _ in range(20):
        run(sys.executable, "-c", "pass")
    bare = (time.perf_counter() - began) / 20
    return [Row("a trial that does nothing", 1e3 * (ends[-1] - ends[0]) / 200, "ms", "python", 1e3 * bare, under=25)]


def growth(late: int) -> list[Row]:
    early, around = 50, 40
    ends, megabytes = watch_idle_sweep(late + around + 1)

    def milliseconds(trial: int) -> float:
        return 1e3 * statistics.median(ends[n + 1] - ends[n] for n in range(trial - around, trial + around))

    # The bounds leave room for the noise of a clock and of an allocator, and no more.
    return [
        Row(f"trial {late:,}", milliseconds(late), "ms", f"trial {early}", milliseconds(early), 1.1),
        Row(f"the launcher at trial {late:,}", megabytes[late], "MB", f"trial {early}", megabytes[early], 1.05),
    ]


def is_warm_as_cold(framework: str, epochs: int) -> bool:
    rates = learning_rates(PARALLEL)
    warm, cold = (time_sweep(name, framework, epochs, rates).scores for name in ("hostler", "hostler-cold"))
    print(f"{framework}: warm trials are {'identical to' if warm == cold else 'NOT the same as'} cold ones", flush=True)
    return warm == cold


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--frameworks", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--trials", type=int, default=24)
    parser.add_argument("--epochs", type=int, default=3, help="of each trial")
    parser.add_argument("--late-trial", type=int, default=5000, help="the one that `growth` compares with trial 50")
    options = parser.parse_args()
    if options.trials < PARALLEL or options.epochs < 1 or options.late_trial < 50:
        parser.error(f"the least are {PARALLEL} trials, 1 epoch and a late trial of 50")
    os.environ.update(NO_GCE_CHECK="true", TPU_SKIP_MDS_QUERY="1", CUDA_VISIBLE_DEVICES="")
    print(machine(), flush=True)
    rows: list[Row] = []
    for framework in options.frameworks if "peers" in options.parts else ():
        rows += against_peers(framework, options)
    rows += idle_trial() if "idle" in options.parts else []
    rows += growth(options.late_trial) if "growth" in options.parts else []
    alike = [is_warm_as_cold(framework, options.epochs) for framework in options.frameworks if "cold" in options.parts]
    if rows:
        print(f"\n{table(rows)}")
    if not (all(alike) and all(row.is_met for row in rows)):
        sys.exit(1)


if __name__ == "__main__":
    main()
