"""Which faults get their finding in time, and which healthy programs get one, beside TraceML.

    python benchmarks/findings.py [--at-once 30] [--traceml FOLDER] [NAME...]

The programs are in findings_programs/, and `cases.py` there has their labels. A NAME is a case, a kind of finding, a
program, or `healthy`. A fault counts if its finding names the right rank within a minute of its start, or two for a
hang. Steps mostly sleep, so that many programs can run at once. A GPU is the tests' stand-in for NVML.

With `--traceml`, TraceML runs in place of Hostler, from the FOLDER of `pip install --target FOLDER traceml-ai`.
The exit status is 1 if a target is missed.
"""

import argparse
import contextlib
import itertools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from findings_programs.cases import CASES, Case
from measuring import HOSTLER, machine

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from support import build_driver, torch_built_for

PROGRAMS = Path(__file__).resolve().parent / "findings_programs"
LONGEST_SECONDS = 900
QUIET = {"stdin": subprocess.DEVNULL, "stderr": subprocess.STDOUT}
# What stands between `hostler run` and the program.
COMMANDS = {
    "alone": [],
    "-n": ["-n2"],
    "torchrun": ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"],
    "accelerate": ["accelerate", "launch", "--multi_gpu", "--num_processes=2", "--main_process_port={port}"],
    "shell": ["sh"],
    "spawn": [],
    "gpu": ["--num-gpus=1"],
    "busy-gpu": ["--num-gpus=1"],
}
WARM = ("alone", "-n")  # These start as the trials of a sweep, which imports the libraries once.
STARTING = threading.Lock()  # TraceML gives up if its aggregator is slow to start.
TRACEML_KINDS = {"INPUT_BOUND": "input-bound", "STRAGGLER": "straggler"}


class Found(NamedTuple):
    kind: str
    rank: int | None
    seconds: float  # Since the fault began.
    message: str


class Outcome(NamedTuple):
    case: Case
    found: list[Found]
    error: str | None = None  # The program did not get as far as it should.

    @property
    def is_right(self):
        if self.case.kind is None:
            return not self.found and not self.error
        return any(
            each.kind == self.case.kind and self.case.rank in (None, each.rank) and each.seconds <= allowed(self.case)
            for each in self.found
        )


def allowed(case):
    return 120 if case.kind == "hang" else 60


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def events_of(folder, kind):
    path = folder / "events.jsonl"
    lines = (path.read_text() if path.exists() else "").split("\n")[:-1]
    return [json.loads(line) for line in lines if f'"event": "{kind}"' in line]


def read_run(folder):
    """Return when a run's fault began, its findings, and its ending."""
    logs = "".join(path.read_text(errors="replace") for path in folder.glob("logs/*"))
    began = min(map(float, re.findall(r"the fault begins at (\d+\.\d+)", logs)), default=None)
    found = [
        Found(each["kind"], each["rank"], each["time"] - (began or each["time"]), each["message"])
        for each in events_of(folder, "finding")
    ]
    return began, found, next(iter(events_of(folder, "ended")), None)


def with_hostler(cases, project):
    """Run cases that have one program and one launcher. A faulty one is killed once its outcome is known."""
    first, environment, root = cases[0], dict(os.environ), project.parent / "runs"
    before = [each.format(port=free_port()) for each in COMMANDS[first.launcher]]
    if len(cases) == 1:
        command, folders = ["run", *before, first.program, f"--case={first.name}"], {first: root / first.name}
    else:  # A sweep gives up if its first trials all fail, so the very first does nothing.
        command = ["sweep", f"-j{len(cases)}", "--sampler=grid", "--pruner=none", "--metric=ended", *before]
        command += [first.program, f"case=none,{','.join(each.name for each in cases)}"]
        folders = {case: root / first.name / f"{number:04}" for number, case in enumerate(cases, start=1)}
    if first.launcher.endswith("gpu"):
        del environment["CUDA_VISIBLE_DEVICES"]
        busy = "0" if first.launcher == "gpu" else "90"
        environment |= {"LD_LIBRARY_PATH": str(project.parent), "STAND_IN_GPUS": "1", "STAND_IN_BUSY": busy}
        environment |= torch_built_for("12.6")
    command[1:1] = [f"--name={first.name}", f"--root={root}", f"--time-limit={LONGEST_SECONDS}"]
    with open(project.parent / f"{first.name}.txt", "w") as output:
        launcher = subprocess.Popen([HOSTLER, *command], cwd=project, env=environment, stdout=output, **QUIET)
    while folders:
        has_exited = launcher.poll() is not None
        for case, folder in list(folders.items()):
            began, found, ending = read_run(folder)
            is_known = (
                case.kind and began and (Outcome(case, found).is_right or time.time() > began + allowed(case) + 5)
            )
            if is_known and not ending:
                for worker in events_of(folder, "worker-started"):
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(worker["pid"], signal.SIGKILL)
            if is_known or ending or has_exited:
                del folders[case]
                has_run = began if case.kind else ending and ending["status"] == "succeeded"
                yield Outcome(case, found, None if has_run else str(ending and (ending["error"] or ending["status"])))
        time.sleep(3)
    launcher.wait()


def with_traceml(cases, project, folder):
    """TraceML gives its verdict at a run's end, so it is not held to a time."""
    [case] = cases
    command = [sys.executable, Path(folder, "bin/traceml"), "run", case.program.replace(".sh", ".py")]
    command += [f"--nproc-per-node={1 if case.launcher == 'alone' else 2}", f"--run-name={case.name}"]
    command += [f"--master-port={free_port()}", f"--aggregator-port={free_port()}", "--aggregator-bind-host=127.0.0.1"]
    command += [f"--logs-dir={project.parent / 'traceml'}", "--args", f"--case={case.name}"]
    environment = os.environ | {"PYTHONPATH": folder, "FINDINGS_TRACEML": "1"}
    log = project.parent / f"{case.name}.txt"
    with STARTING, open(log, "w") as output:
        launcher = subprocess.Popen(command, cwd=project, env=environment, stdout=output, **QUIET)
        while launcher.poll() is None and "Aggregator ready" not in log.read_text():
            time.sleep(0.2)
    path = project.parent / "traceml" / case.name / "final_summary.json"
    if launcher.wait() or not path.exists():
        yield Outcome(case, [], "no summary")
        return
    verdict = json.loads(path.read_text())["primary_diagnosis"]
    rank = re.search(r"\b[rR](\d+)\b", verdict["summary"])
    kinds = [kind for word, kind in TRACEML_KINDS.items() if word in verdict["kind"]]
    yield Outcome(case, [Found(kind, rank and int(rank[1]), 0, verdict["summary"]) for kind in kinds])


def is_for_traceml(case):
    """Without a GPU, it diagnoses the speed of PyTorch loops whose steps are marked."""
    is_marked = case.program not in ("unusual.py", "with_jax.py", "with_tensorflow.py") and "gpu" not in case.launcher
    return is_marked and case.kind in (None, *TRACEML_KINDS.values())


def batches(cases, at_once, is_warm):
    for (_, launcher), group in itertools.groupby(cases, lambda case: (case.program, case.launcher)):
        alike, size = list(group), at_once if is_warm and launcher in WARM else 1
        yield from (alike[start : start + size] for start in range(0, len(alike), size))


def describe(outcome):
    case = outcome.case
    head = f"{'right' if outcome.is_right else 'WRONG'} {case.name} ({case.kind or 'healthy'})"
    lines = [f"  {each.kind}, rank {each.rank}, after {each.seconds:.0f} s: {each.message}" for each in outcome.found]
    return "\n".join([head, *lines, *([f"  did not run: {outcome.error}"] if outcome.error else [])])


def summarise(outcomes):
    """Print the counts, and return whether the targets are met."""
    print("\n| kind | programs | right | the slowest, in seconds |\n|---|---|---|---|")
    for kind in sorted({each.case.kind or "healthy" for each in outcomes}):
        own = [each for each in outcomes if (each.case.kind or "healthy") == kind]
        seconds = [found.seconds for each in own if each.is_right for found in each.found if found.kind == kind]
        slowest = f"{max(seconds):.0f}" if seconds else ""
        print(f"| {kind} | {len(own)} | {sum(each.is_right for each in own)} | {slowest} |")
    faulty = [each.is_right for each in outcomes if each.case.kind]
    healthy = [each.is_right for each in outcomes if not each.case.kind]
    print(f"\n{sum(faulty)} of {len(faulty)} faults named; {sum(healthy)} of {len(healthy)} healthy ones left alone")
    return sum(faulty) >= 0.9 * len(faulty) and all(healthy)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--at-once", type=int, default=30, help="how many programs may run at a time")
    parser.add_argument("--traceml", metavar="FOLDER")
    parser.add_argument("--keep", metavar="FOLDER", help="a new folder for the runs, which are otherwise removed")
    options = parser.parse_args()
    names = set(options.names)
    cases = [each for each in CASES if not names or names & {each.name, each.kind or "healthy", each.program}]
    cases = [each for each in cases if not options.traceml or is_for_traceml(each)]
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", WANDB_MODE="offline")
    os.environ.update(NO_GCE_CHECK="true", TPU_SKIP_MDS_QUERY="1", GLOO_SOCKET_IFNAME="lo")
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    print(f"{machine()}\n", flush=True)
    places, outcomes = threading.Semaphore(options.at_once), []

    def run(batch):
        left = len(batch)
        try:
            found = with_traceml(batch, project, options.traceml) if options.traceml else with_hostler(batch, project)
            for outcome in found:
                outcomes.append(outcome)
                print(describe(outcome), flush=True)
                left -= 1
                places.release()
        finally:
            for _ in range(left):
                places.release()

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.at_once) as pool:
        project = Path(shutil.copytree(PROGRAMS, Path(options.keep or scratch).resolve() / "project"))
        build_driver(project.parent)
        running = []
        for batch in batches(cases, options.at_once, is_warm=not options.traceml):
            for _ in batch:
                places.acquire()
            running.append(pool.submit(run, batch))
        for each in running:
            each.result()
    sys.exit(0 if summarise(outcomes) or options.traceml else 1)


if __name__ == "__main__":
    main()
