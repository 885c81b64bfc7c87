"""Random projects, commands and edits, each result checked against plain Python in a copy taken at the command.

`python sequences.py FOLDER FIRST COUNT [OPTION]` plays that many seeded sequences, and prints what it found as JSON.
With an OPTION such as `--via=h1`, about half of the runs and sweeps get it.
"""

import collections
import importlib
import json
import os
import random
import shutil
import subprocess
import sys
import time
import traceback
from pathlib import Path

from hostler._core.cli.main import COMMANDS, _dispatch, guarded

# Each way to read gives a number. `GATE` holds the program back, so that there is time for edits.
READS = {
    "import": "__import__('pkg.net', fromlist=['_']).N",
    "ignored module": "local_settings.N",
    "exec": "(lambda found: exec(open('configurator.py').read(), found) or found['N'])({})",
    "json": "json.load(open('hyper.json'))['n']",
    "template": "int(pathlib.Path(__file__).with_name('chat.jinja').read_text())",
    "link": "int(open('current.yaml').read())",
    "listing": "sum(int(open(name).read()) for name in glob.glob('configs/*.yaml'))",
    "shell": "int(subprocess.check_output('cat configs/a.yaml', shell=True))",
    "script": "int(subprocess.check_output(['sh', 'inner.sh']))",
    "data": "sum(int(open(name).read()) for name in glob.glob(options.data + '/*'))",
    "old output": "int(open('out/state.txt').read()) if os.path.exists('out/state.txt') else 0",
}
WRITES = {
    "state": "os.makedirs('out', exist_ok=True); open('out/state.txt', 'w').write(str(value))",
    "renamed": "open('model.tmp', 'w').write(str(value)); os.replace('model.tmp', 'model.txt')",
    "beside": "os.makedirs('../models', exist_ok=True); open('../models/m.txt', 'w').write(str(value))",
    "by a shell": "os.system(f'echo {value} > shell.txt')",
}
OUTPUTS = ("out/state.txt", "model.txt", "../models/m.txt", "shell.txt", "last.txt")
PROGRAM = """\
import argparse, glob, json, os, pathlib, subprocess, time
import local_settings
parser = argparse.ArgumentParser()
parser.add_argument("--x", type=int)
parser.add_argument("--data")
options = parser.parse_args()
if (gate := os.environ.get("GATE")) and options.x % 2 == 0:
    print("waits", flush=True)
    while not os.path.exists(gate):
        time.sleep(0.005)
    if os.environ.get("CRASH") and not os.path.exists(gate + "-crashed.lock"):
        open(gate + "-crashed.lock", "w").close()
        raise SystemExit(1)
value = hash((options.x, {salt}, {reads})) % 10**9
{writes}
print("value:", value)
"""
JOB = """\
#!/bin/sh
python train.py "$@" || exit
. ./env.sh
echo "$N-{salt}" > last.txt
"""
EDITED = ("pkg/net.py", "local_settings.py", "configurator.py", "hyper.json", "chat.jinja", "configs/a.yaml", "env.sh")


def text_for(name, number):
    forms = {".py": f"N = {number}\n", ".json": f'{{"n": {number}}}', ".sh": f"N={number}\n"}
    return forms.get(Path(name).suffix, str(number))


def outputs_in(project):
    return {name: (project / name).read_text() for name in OUTPUTS if (project / name).exists()}


class Sequence:
    def __init__(self, folder, seed, remote_option):
        self.chance, self.folder, self.remote_option = random.Random(seed), folder, remote_option
        self.project, self.gate = folder / "home/project", Path(f"/dev/shm/hostler-gate-{os.getpid()}-{seed}")
        self.story, self.counts = [], collections.Counter()
        self.runs = {}  # By name: the copy that was taken at its command, its x, and its option for another host.
        self.kept = {}  # By the name of a trial or a rerun: what its outputs must hold.
        self.left_behind = []  # Projects that were copied, each with its files.
        self.reads = self.chance.sample(sorted(READS), self.chance.randint(2, 6))
        self.writes = self.chance.sample(sorted(WRITES), self.chance.randint(1, 3))
        self.target = self.chance.choice(["train.py", "train.py", "job.sh"])
        self.make_project()

    def write(self, name, text):
        (self.project / name).parent.mkdir(parents=True, exist_ok=True)
        (self.project / name).write_text(text)

    def write_programs(self):
        reads, writes = ", ".join(READS[each] for each in self.reads), "\n".join(WRITES[each] for each in self.writes)
        self.write("train.py", PROGRAM.format(salt=self.chance.randrange(10), reads=reads, writes=writes))
        self.write("job.sh", JOB.format(salt=self.chance.randrange(10)))

    def make_project(self):
        for name in (*EDITED, "configs/b.yaml", "data/a.txt", "data/b.txt"):
            self.write(name, text_for(name, self.chance.randrange(10)))
        self.write("pkg/__init__.py", "")
        self.write("inner.sh", '. ./env.sh; echo "$N"\n')
        self.write_programs()
        (self.project / "current.yaml").symlink_to("configs/a.yaml")
        self.ignored = ["local_settings.py", *self.chance.sample(["data/", "out/", "*.txt"], self.chance.randint(0, 2))]
        self.write(".gitignore", "\n".join(self.ignored))
        if self.chance.random() < 0.4:
            self.write("out/state.txt", "5")
        if self.chance.random() < 0.5:
            subprocess.run("git init -q && git add pkg configs train.py", shell=True, cwd=self.project, check=True)

    def edit(self):
        for _ in range(self.chance.randint(1, 3)):
            kind, name = (
                self.chance.choice(["file"] * 4 + ["programs", "link", "add", "touch"]),
                self.chance.choice(EDITED),
            )
            self.story.append(f"edit {kind} {name}")
            if kind == "file":
                if self.chance.random() < 0.5:
                    (self.project / name).unlink()  # As most editors save.
                self.write(name, text_for(name, self.chance.randrange(10)))
            elif kind == "programs":
                self.write_programs()
            elif kind == "link":
                (self.project / "current.yaml").unlink()
                (self.project / "current.yaml").symlink_to(self.chance.choice(["configs/a.yaml", "configs/b.yaml"]))
            elif kind == "add":
                self.write(f"configs/{self.chance.randrange(100)}.yaml", "3")
            else:
                os.utime(self.project / "data/a.txt")

    def hostler(self, *words, statuses=(0,)):
        """Give a command in a fork of this process, which has imported Hostler already."""
        self.story.append("hostler " + " ".join(map(str, words)))
        if (pid := os.fork()) == 0:
            try:
                os.chdir(self.project)
                for descriptor, name in ((1, "out"), (2, "err")):
                    os.dup2(os.open(self.folder / name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
                sys.argv = ["hostler", *map(str, words)]
                status = guarded(lambda: _dispatch(sys.argv[1:]))
                sys.stdout.flush()
                os._exit(status)
            finally:
                traceback.print_exc()
                os._exit(99)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        self.errors = (self.folder / "err").read_text()
        assert status in statuses, f"status {status}: {self.errors}"
        return status, (self.folder / "out").read_text()

    def show(self, name):
        return json.loads(self.hostler("show", "--json", name)[1])

    def take_copy(self, is_remote):
        copy = self.folder / f"copy-{len(self.story)}-{len(self.runs)}"
        shutil.copytree(
            self.project.parent, copy, symlinks=True, ignore=shutil.ignore_patterns("runs", ".git", "__py*")
        )
        if is_remote and {"out/", "*.txt"} & set(self.ignored):  # What git ignores does not travel unless it is named.
            shutil.rmtree(copy / self.project.name / "out", ignore_errors=True)
        return copy / self.project.name

    def alone(self, copy, x):
        """Return the value and the written files of plain Python, in a copy of the copy."""
        scratch = self.folder / "alone"
        shutil.rmtree(scratch, ignore_errors=True)
        shutil.copytree(copy.parent, scratch, symlinks=True)
        command = [sys.executable, "-S", "train.py"] if self.target == "train.py" else ["sh", "job.sh"]
        done = subprocess.check_output([*command, f"--x={x}", "--data=data"], cwd=scratch / copy.name, text=True)
        names = [name for name in OUTPUTS if any(name in WRITES[each] for each in self.writes)]
        names += ["last.txt"] * (self.target == "job.sh")
        return int(done.split()[-1]), {name: (scratch / copy.name / name).read_text() for name in names}

    def wait_at_gate(self, name):
        deadline = time.monotonic() + 120
        log = self.project / "runs" / name / "logs/worker-0.log"
        while not (log.exists() and "waits" in log.read_text()):
            assert time.monotonic() < deadline, f"{name} has not come to the gate"
            time.sleep(0.01)

    def close_gate(self):
        for path in (self.gate, Path(f"{self.gate}-crashed.lock")):
            path.unlink(missing_ok=True)

    def check_kept(self, name):
        held = sorted(Path(path).read_text() for path in self.show(name)["outputs"])
        assert held == sorted(self.kept[name].values()), f"{name} has {held}, and not {self.kept[name]}"

    def check_isolated(self, name, copy, x):
        value, self.kept[name] = self.alone(copy, x)
        assert self.hostler("logs", name)[1].split()[-1] == str(value), f"{name} has the wrong value"
        self.check_kept(name)

    def remote(self):
        return [self.remote_option] if self.remote_option and self.chance.random() < 0.6 else []

    def run(self):
        name, x, remote = f"r{len(self.story)}", 2 * self.chance.randrange(50), self.remote()
        ways = ["foreground", "detach", "queue", "after", "restart", "resume"]
        way = self.chance.choice(ways[:2] if remote else ways)
        self.counts[way + " elsewhere" * bool(remote)] += 1
        options = ["--metric=value", *remote] + ([] if way == "foreground" else ["--detach"])
        options += [] if way == "foreground" or remote else [f"--env=GATE={self.gate}"]
        options += {"queue": ["--queue"], "restart": ["--restarts=1", "--env=CRASH=1"]}.get(way, [])
        self.close_gate()
        if way == "after":
            # If the command named the gate, that would count as its output, which a rerun does not see.
            waiting = ["sh", "-c", 'until [ -e "$GATE" ]; do sleep 0.01; done']
            self.hostler("run", "--detach", f"--name=before-{name}", f"--env=GATE={self.gate}", *waiting)
            options.append(f"--after=before-{name}")
        copy, before = self.take_copy(remote), outputs_in(self.project)
        self.hostler("run", f"--name={name}", *options, self.target, f"--x={x}", "--data=data")
        if way == "resume" or (way == "detach" and not remote and self.chance.random() < 0.5):
            self.wait_at_gate(name)
        if way == "resume":
            self.hostler("stop", name)
        if way != "foreground":
            self.edit()
        self.gate.touch()
        if way == "resume":
            copy = self.take_copy(remote)
            self.hostler("resume", f"--env=GATE={self.gate}", name)
        self.hostler("wait", name)
        if remote and "via" in remote[0]:
            self.hostler("fetch", name)
        value, files = self.alone(copy, x)
        shown = self.show(name)
        assert shown["metrics"] == {"value": value}, f"{name} has the wrong value"
        assert outputs_in(self.project) == (before if remote else before | files), f"{name} has left the wrong files"
        assert sorted(Path(path).read_text() for path in shown["outputs"]) == sorted(files.values()), shown["outputs"]
        self.runs[name] = copy, x, remote

    def sweep(self):
        name, remote = f"s{len(self.story)}", self.remote()
        way = "plain" if remote else self.chance.choice(["plain", "parallel", "edited", "resumed"])
        self.counts[f"sweep, {way}" + " elsewhere" * bool(remote)] += 1
        options = [f"--name={name}", "--metric=value", "-j2" if way == "parallel" else "-j1", *remote]
        options += ["--detach", f"--env=GATE={self.gate}"] if way in ("edited", "resumed") else []
        copy, before = self.take_copy(remote), outputs_in(self.project)
        self.close_gate()
        self.hostler("sweep", *options, self.target, "x=1,2,3", "--data=data")
        if way in ("edited", "resumed"):
            self.wait_at_gate(f"{name}/0001")
            if way == "resumed":
                self.hostler("stop", name)
            self.edit()
            self.gate.touch()
            self.hostler(*(["resume", f"--env=GATE={self.gate}"] if way == "resumed" else ["wait"]), name)
        for number in range(3):
            self.check_isolated(f"{name}/{number:04}", copy, number + 1)
            self.runs[f"{name}/{number:04}"] = copy, number + 1, remote
        assert outputs_in(self.project) == before, f"{name} has changed the project's files"

    def rerun(self):
        if not self.runs:
            return self.run()
        original, name = self.chance.choice(sorted(self.runs)), f"again{len(self.story)}"
        (copy, x, remote), before = self.runs[original], outputs_in(self.project)
        changes = [f"--x={(x := self.chance.randrange(100))}"] if self.chance.random() < 0.5 else []
        self.gate.touch()
        self.counts["rerun"] += 1
        options = [f"--name={name}", *([] if remote else [f"--env=GATE={self.gate}"])]
        os.environ["CRASH"] = ""
        if self.hostler("rerun", *options, original, *changes, statuses=(0, 2))[0]:
            named = [
                each for each in ("data/a.txt", "data/b.txt", "out/state.txt") if f"{each} has changed" in self.errors
            ]
            assert named, self.errors
            assert (copy / named[0]).read_text() != (self.project / named[0]).read_text(), self.errors
            self.counts[f"refused for {named[0]}"] += 1
            return None
        self.check_isolated(name, copy, x)
        assert outputs_in(self.project) == before, f"{name} has changed the project's files"
        self.runs[name] = copy, x, remote
        return None

    def change_data(self):
        self.story.append("change data")
        self.write("data/b.txt", str(self.chance.randrange(10)))

    def remove(self):
        if self.runs:
            name = self.chance.choice(sorted(self.runs)).partition("/")[0]
            self.hostler("rm", name)
            self.counts["rm"] += 1
            for known in (self.runs, self.kept):
                for each in [each for each in known if each.partition("/")[0] == name]:
                    del known[each]

    def move(self):
        new, is_copy = self.folder / f"home{len(self.story)}", self.chance.random() < 0.5
        self.story.append("copy" if is_copy else "move")
        self.counts[self.story[-1]] += 1
        subprocess.run(
            ["cp", "-a", self.project.parent, new] if is_copy else ["mv", self.project.parent, new], check=True
        )
        if is_copy:
            self.left_behind.append((self.project.parent, files_in(self.project.parent)))
        self.project = new / self.project.name

    def play(self):
        steps = [self.run] * 4 + [self.sweep] * 2 + [self.rerun] * 4 + [self.change_data, self.remove, self.move]
        self.chance.choice([self.run, self.run, self.sweep])()
        for _ in range(self.chance.randint(1, 3)):
            self.edit()
            self.chance.choice(steps)()
        for name in self.kept:
            self.check_kept(name)
        for folder, files in self.left_behind:
            assert files_in(folder) == files, "a command in the copy has touched the original"


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def play(folder, first, count, remote_option=None):
    for name in (*(f"cli.{each}" for each in COMMANDS), "sweep.workload", "rerun.workload", "supervisor.supervisor"):
        importlib.import_module(f"hostler._core.{name}")
    importlib.import_module("optuna")
    counts, problems = collections.Counter(), []
    for seed in range(int(first), int(first) + int(count)):
        sequence = Sequence(Path(folder, str(seed)), seed, remote_option)
        try:
            sequence.play()
            shutil.rmtree(sequence.folder)
        except (AssertionError, OSError) as error:
            problems.append({"seed": seed, "problem": repr(error), "story": sequence.story})
            print(seed, repr(error), file=sys.stderr, flush=True)
            sequence.gate.touch()
            time.sleep(1)  # What is still running ends by itself.
        sequence.close_gate()
        counts += sequence.counts
    print(json.dumps({"counts": counts, "problems": problems}))


if __name__ == "__main__":
    play(*sys.argv[1:])
