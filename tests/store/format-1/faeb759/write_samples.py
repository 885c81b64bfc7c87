"""The script that wrote the samples beside it. Those that exist are never written again.

Run it as root, with the Python of an environment that has commit faeb759, and under a neutral host name:

    PYTHONPATH=tests unshare --uts sh -c 'hostname node && python write_samples.py [NAME...]'

Every file stays as it was written, except that the environment's paths in the Trainer's log are made neutral.
"""

import contextlib
import json
import re
import shutil
import sys
import time

from store.samples import SAMPLES, STORED_NAMES, WRITTEN_IN, Host, copy_tree, home_of, output_of
from support import Project, wait_for

# Each program waits at the point that PAUSE_AT names, until it is stopped.
SEEDS = """
    import os
    import time

    import hostler


    def fit(x: int):
        seed, first = hostler.context().seed, hostler.restore() or 0
        print(f"x is {x} with seed {seed}, from step {first}")
        for step in range(first + 1, 3):
            hostler.log(step=step, loss=((x - 2) ** 2 + seed / 4) * 2 / step)
            if os.environ.get("PAUSE_AT") == f"{x},{seed}":
                hostler.checkpoint(step, step)
                print("paused", flush=True)
                while not hostler.should_stop():
                    time.sleep(0.05)
                return
"""
COUNTING = """
    import os
    import time
    from pathlib import Path

    import hostler

    FACTOR = 10


    def fit(steps: int = 2):
        first, total = hostler.restore() or (0, int(Path("start.txt").read_text()) if Path("start.txt").exists() else 0)
        print(f"from step {first}")
        for step in range(first + 1, steps + 1):
            total += FACTOR * step
            hostler.log(step=step, total=total)
            hostler.checkpoint((step, total), step)
            with open("steps.txt", "a") as file:
                print(step, file=file)
            if os.environ.get("PAUSE_AT") == str(step):
                print("paused", flush=True)
                while not hostler.should_stop():
                    time.sleep(0.05)
                break
        return total
"""
TRAINER = """
    import os
    import time
    from pathlib import Path

    import torch
    from transformers import Trainer, TrainerCallback, TrainingArguments


    class Line(torch.nn.Linear):
        def forward(self, x):
            return {"loss": ((super().forward(x) - 3 * x) ** 2).mean()}


    class Pause(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if os.environ.get("PAUSE_AT") == str(state.global_step):
                Path("paused").touch()
                while Path("paused").exists():
                    time.sleep(0.05)


    torch.manual_seed(0)
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": "none"}
    steps = {"max_steps": 9, "logging_steps": 1, "save_steps": 4, "save_total_limit": 1}
    arguments = TrainingArguments("out", learning_rate=0.1, per_device_train_batch_size=2, **quiet, **steps)
    data = [{"x": torch.tensor([index / 8])} for index in range(8)]
    trainer = Trainer(Line(1, 1), arguments, train_dataset=data, callbacks=[Pause])
    trainer.train()
    print("weights", *(each.item() for each in trainer.model.parameters()))
"""


def of_a_run(name):
    commands = ("show", "show --json", "logs", "report", "Run")
    return [f"{command} {name}" for command in commands]


def stop_once_paused(project, name):
    wait_for(lambda: "paused" in project.hostler("logs", name, status=None).stdout, 200)
    project.hostler("stop", name.partition("/")[0])


def seeds(project):
    """A sweep with two seeds, stopped in its last trial."""
    project.write("train.py", SEEDS)
    options = ["--name=tune", "--tag=paper", "--seeds=2", "--metric=loss", "-j1", "--detach"]
    project.hostler("sweep", *options, "train.py:fit", "x=1,2,4", env={"PAUSE_AT": "4,1"})
    stop_once_paused(project, "tune/0005")
    of_the_sweep = ["show", "show --json", "show --csv", "ls --json", "ls --json --group-by=x", "report", "Sweep"]
    commands = [f"{command} tune" for command in of_the_sweep] + of_a_run("tune/best")
    return {"commands": [*commands, "logs tune/0005", "diff --json tune/0000 tune/0003"]}


def rerun(project):
    """A run, an edit, and a rerun with more steps that is stopped."""
    project.write("train.py", COUNTING)
    project.write("start.txt", "1000")
    time.sleep(3)  # So that the data is plainly older than the run.
    project.hostler("run", "--name=first", "--seed=5", "train.py:fit")
    project.write("train.py", COUNTING.replace("FACTOR = 10", "FACTOR = 7"))
    project.hostler("rerun", "--name=again", "--detach", "first", "--steps=4", env={"PAUSE_AT": "3"})
    stop_once_paused(project, "again")
    return {"commands": [*of_a_run("again"), "diff --json first again", "diff first again", "report first again"]}


def trainer(project):
    """An unchanged Trainer script that is stopped, resumed after an edit, and stopped again."""
    project.env.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1")
    project.write("train.py", TRAINER)
    unbroken = project.python("train.py").stdout.splitlines()[-1].split()[1:]
    shutil.rmtree(project / "out")
    for attempt, (step, command) in enumerate([(2, ["run", "--name=line", "train.py"]), (6, ["resume", "line"])]):
        launcher = project.start(*command, env={"PAUSE_AT": str(step)})
        wait_for((project / "paused").exists, 200)
        launcher.terminate()
        wait_for(lambda before=attempt: len(project.events("line", "stopping")) > before)
        time.sleep(2)
        (project / "paused").unlink()
        launcher.communicate()
        if not attempt:
            project.write("train.py", f"{TRAINER}    # An edit.\n")
    log = project / "runs/line/logs/worker-0.log"
    log.write_text(re.sub(r'File "/\S+/(src|site-packages)/', 'File "/env/lib/', log.read_text()))
    return {"commands": of_a_run("line"), "unbroken weights": list(map(float, unbroken))}


def via(project):
    """A run on another machine that was stopped, and has been copied back."""
    project.write("train.py", COUNTING)
    project.hostler("run", "--name=far", "--via=h1", "--detach", "--env=PAUSE_AT=2", "train.py:fit", "--steps=4")
    stop_once_paused(project, "far")
    return {"commands": of_a_run("far")}


def via_unseen(project):
    """A run on another machine that has ended since this one last asked."""
    project.write("train.py", COUNTING)
    project.hostler("run", "--name=far", "--via=h1", "--detach", "train.py:fit")
    wait_for(lambda: not project.processes())
    return {"commands": of_a_run("far")}


def keep(project, name, record):
    places = {"project": project.path, "host": home_of(project.path)}
    shutil.rmtree(places["host"] / ".cache", ignore_errors=True)  # Hostler itself, which is sent again when needed.
    for part, place in places.items():
        copy_tree(place, SAMPLES / name / part, STORED_NAMES)
    folders = [path for place in places.values() for path in place.rglob("*") if path.is_dir()]
    record["empty folders"] = sorted(str(path) for path in folders if not any(path.iterdir()))
    record["printed"] = {
        command: output_of(project, command) for command in ["ls", "ls --json", *record.pop("commands")]
    }
    printed = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in record.pop("printed").items())
    (SAMPLES / name / "sample.json").write_text(f'{json.dumps(record)[:-1]}, "printed": {{\n{printed}\n}}}}\n')


WRITERS = {"seeds": seeds, "rerun": rerun, "trainer": trainer, "via": via, "via-unseen": via_unseen}

if __name__ == "__main__":
    for name in sys.argv[1:] or WRITERS:
        if not (SAMPLES / name).exists():
            with contextlib.ExitStack() as stack:
                for folder in (WRITTEN_IN, home_of(WRITTEN_IN)):
                    folder.mkdir()
                    stack.callback(shutil.rmtree, folder)
                project = Project(WRITTEN_IN)
                if name.startswith("via"):
                    host = stack.enter_context(contextlib.closing(Host(project)))
                    host.start()
                    host.attach(project)
                stack.callback(project.close)
                keep(project, name, WRITERS[name](project))
