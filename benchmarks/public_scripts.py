"""Interrupt unchanged public training scripts under `--resumable`, and compare their results with an unbroken run's.

CHECKOUTS is a folder with a git clone, bare or not, of each repository in public_programs/scripts.toml, named
OWNER+NAME. The scripts are read from the commits that the table names. They need, in the environment or in a folder
given with --packages: torchvision, gymnasium 0.29.1, sentencepiece, tyro, tensorboard, tensorboardX, matplotlib,
scikit-learn, pandas, transformers, datasets and accelerate. Data sets are small stand-ins, and nothing is downloaded.

Each script is interrupted at five seeded steps, and resumed after each: by SIGINT, by SIGTERM, by SIGKILL of its
workers, and twice by SIGKILL in the middle of a save. Its outcome is one of:

  exact    the weights and the project's files are those of the unbroken run, and each resume used the checkpoint
  cannot   Hostler said that the run cannot be resumed
  refused  Hostler ended with status 2 and a reason
  WRONG    anything else
"""

import argparse
import hashlib
import json
import os
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import tomllib
from measuring import HOSTLER, machine
from public_programs import comparing, stand_ins

PROGRAMS = Path(__file__).resolve().parent / "public_programs"
TABLE = tomllib.loads((PROGRAMS / "scripts.toml").read_text())
RUN = "public"
SPLIT_SEED = 0
SAVES = 14  # In an unbroken run.
INTERRUPTIONS = ("SIGINT", "SIGTERM", "kill", "kill in a save", "kill in a save")
ATTEMPT_SECONDS = 600
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "MPLBACKEND": "agg",
    "WANDB_MODE": "disabled",
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "NO_GCE_CHECK": "true",
    "TPU_SKIP_MDS_QUERY": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "USE_TF": "0",
}


@dataclass(frozen=True)
class Script:
    """An entry of scripts.toml, which describes the fields."""

    name: str
    repository: str
    command: str
    folder: str = "."
    sources: list[str] = field(default_factory=list)
    data: list[dict[str, Any]] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    has_optimizer: bool = True

    @property
    def commit(self) -> str:
        return TABLE["commits"][self.repository]


@dataclass(frozen=True)
class Moment:
    """When and how to interrupt. A kill in a save waits for the first save after `step`."""

    step: int
    how: str
    writes_to_let_pass: int


@dataclass(frozen=True)
class Attempt:
    """What one `hostler run` or `hostler resume` did."""

    status: int
    output: str
    interruption: str | None  # As it happened, which is a plain kill if no save came.
    steps: list[int]
    fingerprints: list[str]
    weights: dict[str, list[str]]
    seconds: float  # From the first step to the last.

    def lines(self, pattern: str) -> list[str]:
        return [line for line in self.output.splitlines() if re.search(pattern, line)]

    def failure(self) -> str:
        last = (self.lines(r"Error\b|error:") or self.lines(r"\S") or ["no output"])[-1]
        return f"status {self.status}: {last.strip()[:300]}"


@dataclass(frozen=True)
class Reference:
    """The results of an unbroken run without `--resumable`."""

    fingerprints: list[str]
    weights: dict[str, list[str]]
    files: dict[str, str]
    seconds: float


class NoReferenceError(Exception):
    """The script does not run here, or not reproducibly, so that it says nothing about Hostler."""


def halves() -> dict[str, list[Script]]:
    scripts = [Script(name, **entry) for name, entry in sorted(TABLE["scripts"].items())]
    random.Random(SPLIT_SEED).shuffle(scripts)
    return {"development": scripts[::2], "held-out": scripts[1::2]}


def moments(script: Script, steps: int, seed: int) -> list[Moment]:
    """Return one moment in each of five equal parts of the first 80% of the training, after its first tenth."""
    generator = random.Random(f"{script.name} {seed}")
    kinds = generator.sample(INTERRUPTIONS, len(INTERRUPTIONS))
    shares = [0.1 + 0.7 * (part + generator.random()) / len(kinds) for part in range(len(kinds))]
    return [
        Moment(max(round(share * steps), 1), how, generator.choice([0, 1, 1000]))
        for share, how in zip(shares, kinds, strict=True)
    ]


class Project:
    """A fresh copy of a script with its data, and the attempts to run it."""

    _making_data = threading.Lock()

    def __init__(self, script: Script, label: str, options: argparse.Namespace) -> None:
        self.script, self.options = script, options
        self.home = options.work / script.name / label
        self.root = self.home / "project"
        self.folder = self.root / script.folder
        self.run = self.folder / "runs" / RUN
        self.attempts = 0
        shutil.rmtree(self.home, ignore_errors=True)
        self.folder.mkdir(parents=True)
        self._copy_sources()
        for entry in script.data:
            self._copy_data(**entry)

    def _copy_sources(self) -> None:
        """Copy the Python files one by one, since `git archive` fails in a clone that lacks its large files."""
        git = ["git", "-C", str(self.options.checkouts / self.script.repository.replace("/", "+"))]
        paths = self.script.sources or [self.script.folder]
        for name in subprocess.check_output([*git, "ls-tree", "-r", "--name-only", self.script.commit, *paths]).split(
            b"\n"
        ):
            if name.endswith(b".py"):
                path = self.root / name.decode()
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(subprocess.check_output([*git, "show", f"{self.script.commit}:{name.decode()}"]))
        author = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@localhost"]
        for command in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "Copy the sources"]):
            subprocess.run(["git", *command], cwd=self.root, check=True)

    def _copy_data(self, kind: str, path: str, **sizes: Any) -> None:
        made = self.options.cache / "data" / f"{kind}-{key_of(sizes)}"
        with self._making_data:
            if not made.exists():
                made.parent.mkdir(parents=True, exist_ok=True)
                draft = Path(tempfile.mkdtemp(dir=made.parent))
                getattr(stand_ins, kind)(draft / "data", **sizes)
                draft.rename(made)
        target = (self.folder / path).resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (made / "data").is_dir() else shutil.copy)(made / "data", target)

    def saved(self, pattern: str) -> list[Path]:
        """Return the folders under `library-checkpoints/` whose names match."""
        walk = os.walk(self.run / "library-checkpoints")
        return [Path(parent, name) for parent, names, _ in walk for name in names if re.match(pattern, name)]

    def attempt(self, flags: list[str], reference: list[str], moment: Moment | None = None) -> Attempt:
        """Start the run with these flags, or resume it, and wait until it has ended."""
        self.attempts += 1
        output = self.home / f"attempt-{self.attempts}/output.log"
        folder = output.with_name("site-packages")  # By this name, Hostler does not take its files for the script's.
        folder.mkdir(parents=True)
        waits = moment is not None and moment.how == "kill in a save"
        plan = {
            "reference": reference,
            "has_optimizer": self.script.has_optimizer,
            "pause_at": moment and moment.step,
            "writes_to_let_pass": moment.writes_to_let_pass if waits else 0,
            "steps_to_wait_for_a_save": 2 * period(len(reference)) if waits else 0,
        }
        (folder / "plan.json").write_text(json.dumps(plan))
        arguments = ["run", "--name", RUN, "--seed", "1", *flags, *shlex.split(self.script.command)]
        with open(output, "w") as log:
            launcher = subprocess.Popen(
                [HOSTLER, *(arguments if self.attempts == 1 else ["resume", RUN])],
                cwd=self.folder,
                env=self._environment(folder),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            interruption = self._supervise(launcher, folder, moment)
        steps = folder / "steps"
        lines = [line.split() for line in steps.read_text().splitlines()] if steps.exists() else []
        began = min((path.stat().st_mtime for path in folder.glob("pid-*")), default=0)
        return Attempt(
            launcher.returncode,
            output.read_text(errors="replace"),
            interruption,
            [int(step) for step, _ in lines],
            [fingerprint for _, fingerprint in lines],
            {path.name: json.loads(path.read_text() or "[]") for path in sorted(folder.glob("weights-*"))},
            steps.stat().st_mtime - began if lines else 0,
        )

    def _environment(self, folder: Path) -> dict[str, str]:
        own = self.script.environment
        libraries = [self.options.work / "site-packages", *self.options.packages]
        libraries += [(self.folder / own["PYTHONPATH"]).resolve()] if "PYTHONPATH" in own else []
        return {
            **os.environ,
            **ENVIRONMENT,
            **own,
            "PATH": os.pathsep.join([str(Path(HOSTLER).parent), os.environ["PATH"]]),
            "PYTHONPATH": os.pathsep.join(map(str, libraries)),
            "HF_HOME": str(self.home / "huggingface"),
            "OBSERVER_FOLDER": str(folder),
        }

    def _supervise(self, launcher: subprocess.Popen[bytes], folder: Path, moment: Moment | None) -> str | None:
        interruption, deadline = None, time.monotonic() + ATTEMPT_SECONDS
        while launcher.poll() is None:
            if time.monotonic() > deadline or self.options.cancelled.is_set():
                kill_workers(folder)
                launcher.kill()
                launcher.wait()
                return "timeout"
            if moment and not interruption and (folder / "paused").exists():
                interruption = self._interrupt(launcher, folder, moment.how)
                (folder / "released").touch()
            time.sleep(0.01)
        return interruption

    def _interrupt(self, launcher: subprocess.Popen[bytes], folder: Path, how: str) -> str:
        if how.startswith("SIG"):
            launcher.send_signal(signal.Signals[how])
            time.sleep(0.3)
            return how
        is_saving = bool(self.saved(r"\.draft-"))
        kill_workers(folder)
        return "kill in a save" if is_saving else "kill"

    def files(self) -> dict[str, str]:
        return comparing.describe(self.root, self.run)


def kill_workers(folder: Path) -> None:
    for path in folder.glob("pid-*"):
        with suppress(ProcessLookupError):
            os.kill(int(path.name.removeprefix("pid-")), signal.SIGKILL)


def key_of(value: Any) -> str:
    return hashlib.sha1(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def period(steps: int) -> int:
    return max(steps // SAVES, 2)


def reference_of(script: Script, options: argparse.Namespace, label: str = "unbroken") -> Reference:
    path = options.cache / f"{script.name}-{label}-{key_of([asdict(script), script.commit])}.json"
    if not path.exists():
        project = Project(script, label, options)
        done = project.attempt([], [])
        if done.status or not done.weights:
            raise NoReferenceError(f"the unbroken run took {len(done.steps)} steps, and ended with {done.failure()}")
        path.write_text(json.dumps(asdict(Reference(done.fingerprints, done.weights, project.files(), done.seconds))))
    return Reference(**json.loads(path.read_text()))


def has_same_weights(expected: dict[str, list[str]], found: dict[str, list[str]]) -> bool:
    """The last attempt may have skipped earlier trainings, so it is compared with the reference's last optimizers."""
    return expected.keys() == found.keys() and all(
        digests and digests == expected[rank][-len(digests) :] for rank, digests in found.items()
    )


def compare(project: Project, attempts: list[Attempt], reference: Reference) -> list[str]:
    """Return what differs from the reference. Only if something does, a second unbroken run shows what always does."""
    is_same = has_same_weights(reference.weights, attempts[-1].weights)
    files = comparing.differences(reference.files, project.files())
    if is_same and not files:
        return []
    second = reference_of(project.script, project.options, "unbroken-again")
    if second.weights != reference.weights:
        raise NoReferenceError("two unbroken runs end with different weights")
    unstable = comparing.differences(reference.files, second.files)
    problems = [] if is_same else ["the final weights differ" if attempts[-1].weights else "no final weights were seen"]
    known = set(reference.fingerprints)
    for number, attempt in enumerate(attempts, 1):
        strays = [index for index, each in enumerate(attempt.fingerprints, 1) if each not in known]
        if strays and not is_same:
            problems.append(f"attempt {number} left the reference at its own step {strays[0]}")
            break
    for name, how in files.items():
        if name not in unstable or (how == "is missing" and name in second.files):
            problems.append(f"{name} {how}")
    return problems


def judge(script: Script, options: argparse.Namespace) -> tuple[str, str]:
    """Return a script's outcome, and the details."""
    reference = reference_of(script, options)
    steps = len(reference.fingerprints)
    if options.references:
        return "ran", f"{steps} steps in {reference.seconds:.1f} s"
    project = Project(script, "interrupted", options)
    flags = [] if options.start_over else ["--resumable", "--save-checkpoints-steps", str(period(steps))]
    attempts: list[Attempt] = []
    problems: list[str] = []
    for number, moment in enumerate([*moments(script, steps, options.seed), None], 1):
        had_checkpoint = number > 1 and '"event": "checkpoint"' in (project.run / "events.jsonl").read_text()
        attempts.append(last := project.attempt(flags, reference.fingerprints, moment))
        if last.status == 2 and last.lines(r"^(hostler: )?error: \S"):
            return "refused", f"attempt {number}, {last.failure()}"
        if last.interruption == "timeout":
            return "WRONG", f"attempt {number} did not end in {ATTEMPT_SECONDS} s"
        if last.status and not last.interruption:
            return "WRONG", f"attempt {number} failed with {last.failure()}"
        if had_checkpoint and not last.lines("hostler: resumed at step"):
            problems.append(f"attempt {number} did not go on from the checkpoint")
        if last.status == 0:
            break

    def lines(pattern: str) -> list[str]:
        return [line for attempt in attempts for line in attempt.lines(pattern)]

    resumes = len(lines("hostler: resumed at step"))
    if not resumes and not options.start_over:
        problems.append("no attempt went on from a checkpoint")
    differences = compare(project, attempts, reference)
    course = ", ".join(
        f"{each.steps[0]}-{each.steps[-1]} {each.interruption or 'end'}" if each.steps else "no step"
        for each in attempts
    )
    verified, unverified = len(lines("hostler: verified")), len(lines("hostler: not verified"))
    summary = f"steps {course}; {resumes} resumed, {verified} verified, {unverified} not verified"
    if reasons := lines("cannot be resumed"):
        return "cannot", "; ".join([reasons[0], *differences[:3], summary])
    problems += differences
    more = [f"and {len(problems) - 6} more"] if len(problems) > 6 else []
    return "WRONG" if problems else "exact", "; ".join([*problems[:6], *more, summary])


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("checkouts", type=absolute, metavar="CHECKOUTS")
    add("names", nargs="*", metavar="NAME", help="the scripts to run, in the place of --half")
    add("--half", choices=list(halves()))
    add("--list", action="store_true", help="print both halves, and run nothing")
    add("-j", "--parallel", type=int, default=1, metavar="N", help="scripts at a time")
    add("--keep", type=absolute, metavar="FOLDER", help="keep the projects and the logs there")
    add("--packages", type=absolute, action="append", default=[], metavar="FOLDER", help="a further site-packages")
    add("--cache", type=absolute, metavar="FOLDER", help="for data and unbroken runs (default: CHECKOUTS/.cache)")
    add("--seed", type=int, default=0, help="of the moments")
    add("--references", action="store_true", help="make only the unbroken runs")
    add("--start-over", action="store_true", help="leave out --resumable, as a check of the harness")
    options = parser.parse_intermixed_args()
    if not options.list and bool(options.names) == bool(options.half):
        parser.error("give either the names of scripts or --half")
    if unknown := set(options.names) - set(TABLE["scripts"]):
        parser.error(f"there is no script {min(unknown)}; --list shows them")
    named = [Script(name, **TABLE["scripts"][name]) for name in options.names]
    options.scripts = halves()[options.half] if options.half else named
    for repository in {script.repository for script in options.scripts}:
        if not (clone := options.checkouts / repository.replace("/", "+")).exists():
            parser.error(f"{clone} is missing; clone https://github.com/{repository} there")
    options.cache = options.cache or options.checkouts / ".cache"
    return options


def absolute(path: str) -> Path:
    return Path(path).resolve()


def main() -> None:
    options = parse_options()
    if options.list:
        for half, scripts in halves().items():
            print(f"{half} ({len(scripts)}): {' '.join(sorted(script.name for script in scripts))}")
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job would pass on "ignore".
    os.environ.update(ENVIRONMENT)
    options.cache.mkdir(parents=True, exist_ok=True)
    options.cancelled = threading.Event()

    def report(script: Script) -> str:
        try:
            outcome, details = judge(script, options)
        except NoReferenceError as error:
            outcome, details = "no reference", str(error)
        print(f"| {script.name} | {outcome} | {details} |", flush=True)
        return outcome

    print(f"{machine()}\n\n| script | outcome | details |\n|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.parallel) as pool:
        options.work = options.keep or absolute(scratch)
        # By the folder's name, Hostler takes the observer for a library, and not for the user's code.
        shutil.copytree(PROGRAMS / "library", options.work / "site-packages", dirs_exist_ok=True)
        try:
            outcomes = Counter(pool.map(report, options.scripts))
        finally:
            options.cancelled.set()
    print(
        f"\n{len(options.scripts)} scripts: " + ", ".join(f"{count} {name}" for name, count in outcomes.most_common())
    )
    sys.exit(1 if outcomes["WRONG"] or outcomes["no reference"] else 0)


if __name__ == "__main__":
    main()
