"""Trainer, Lightning and Keras, stopped and killed at random steps, end exactly as an unbroken run does.

`BREAKS_SEED` chooses other steps.
"""

import json
import os
import random
import re
import shutil
import signal

import pytest

from integrations.runs import curve, names, result, said
from support import require_package, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

TRAINER, LIGHTNING, KERAS = "exact_trainer.py", "exact_lightning.py", "exact_keras.py"
TWO = ("-n", 2)
ON_TENSORFLOW, ON_TORCH = ("--env=KERAS_BACKEND=tensorflow",), ("--env=KERAS_BACKEND=torch",)
BY_EPOCH = {"eval_strategy": "epoch", "save_strategy": "epoch", "logging_strategy": "epoch", "eval_on_start": True}
OWN_SAVES = {"eval_strategy": "epoch", "save_steps": 3, "load_best_model_at_end": False, "max_steps": 27}
WORKERS = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
TIMES = re.compile(r"runtime|per_second|seconds|^loop/")


def case(name, *command, is_release=True):
    return pytest.param(command, id=name, marks=[pytest.mark.release] * is_release)


CASES = [
    case("trainer", TRAINER, "--resumes", is_release=False),
    case("trainer-2-ranks", *TWO, TRAINER),
    case("trainer-by-epoch", TRAINER, "--noise=own", "--arguments", json.dumps(BY_EPOCH)),
    case("trainer-workers", TRAINER, "--arguments", json.dumps(OWN_SAVES | WORKERS)),
    case("trainer-stream", "--save-checkpoints-steps=1", TRAINER, "--noise=stream"),
    case("trainer-fsdp", *TWO, TRAINER, "--sharded=fsdp"),
    case("trainer-deepspeed", *TWO, "--env=DS_ACCELERATOR=cpu", TRAINER, "--sharded=deepspeed"),
    case("lightning", LIGHTNING, "--resumes"),
    case("lightning-2-ranks", *TWO, LIGHTNING),
    case("lightning-workers", LIGHTNING, "--loader", '{"shuffle": true, "num_workers": 1, "persistent_workers": true}'),
    case(
        "lightning-within-epochs", LIGHTNING, "--noise=own", "--trainer", '{"val_check_interval": 6, "min_steps": 24}'
    ),
    case("lightning-stream", "--save-checkpoints-secs=0", LIGHTNING, "--noise=stream", "--loader={}"),
    case("lightning-fsdp", *TWO, LIGHTNING, "--sharded"),
    case("keras", KERAS, "--resumes"),
    case("keras-2-ranks", *TWO, *ON_TENSORFLOW, KERAS, "--data=tf.data"),
    case("keras-tensorflow", "--save-checkpoints-steps=1", *ON_TENSORFLOW, KERAS),
    case("keras-torch-generator", "--save-checkpoints-steps=2", *ON_TORCH, KERAS, "--data=generator"),
]


def unbroken(project, command):
    """Return the result and the curves of an unbroken run, and delete what it has saved."""
    project.hostler("run", "--name=whole", *command)
    shutil.rmtree(project / "out", ignore_errors=True)
    (project / "best.weights.h5").unlink(missing_ok=True)
    return result(project), curves(project, "whole")


def curves(project, run):
    """Steps that a restart has gone back over must have given the same values again."""
    found = {}
    for name in (each for each in names(project, run) if not TIMES.search(each)):
        found[name] = list(dict.fromkeys(map(tuple, curve(project, run, name))))
    return found


def run_with_breaks(project, breaks, *words):
    """Run, and resume after each stop, until the run succeeds. Return what was said."""
    text = ""
    while True:
        process = project.start(*words, env={"BREAKS": json.dumps(breaks)})
        stops = len(project.events("a", "stopping"))
        wait_for(lambda: (project / "paused").exists() or process.poll() is not None, 400)  # noqa: B023
        if process.poll() is None:
            process.send_signal(signal.SIGINT)
            wait_for(lambda: len(project.events("a", "stopping")) > stops)  # noqa: B023
            (project / "paused").unlink()
        text += "".join(process.communicate(timeout=200))
        assert process.returncode in (0, 130) and not re.search("hostler: warning: (?!GPU .* is in use)", text), text
        if process.returncode == 0:
            return text
        words = ("resume", "a")


def check_breaks(project, command):
    whole, whole_curves = unbroken(project, command)
    assert 20 < whole["steps"] < 40  # Early stopping has ended it, or `max_steps` in mid-epoch.
    choices = random.Random(f"{os.environ.get('BREAKS_SEED', 0)} {command}")
    ranks = 2 if command[:2] == TWO else 1
    stop, *kills = choices.sample(range(1, 22), 4)
    breaks = {step: ("kill", choices.randrange(ranks)) for step in kills} | {stop: ("stop", 0)}
    breaks |= {f"save-{choices.choice([12, 24])}": ("kill", 0), "test": ("kill", 0)}
    text = run_with_breaks(project, breaks, "run", "--name=a", "--restarts=5", *command)
    assert all((project / f"done-break-{each}").exists() for each in (stop, *kills, "test"))
    assert "stopped at step" in text and not re.search("starts over, since (?!this training has no)", text), text
    assert result(project) == whole, f"{breaks}\n{text}"
    assert curves(project, "a") == whole_curves, f"{breaks}\n{text}"
    return text


@pytest.mark.parametrize("command", CASES)
def test_a_broken_training_ends_as_an_unbroken_one(project, request, command):
    project.env |= dict(each.removeprefix("--env=").split("=") for each in command if str(each).startswith("--env="))
    if project.env["KERAS_BACKEND"] != "tensorflow":
        request.getfixturevalue("without_tensorflow")
    if "--sharded=deepspeed" in command:
        require_package("deepspeed", ".ci/lowest installs it")
    check_breaks(project, command)
    if any("--sharded" in str(each) for each in command):
        assert [*project.path.glob("out/**/__1_0.distcp"), *project.path.glob("out/**/*zero_pp_rank_1_*")]


@pytest.mark.release_with("keras", "trainer")
@pytest.mark.usefixtures("without_tensorflow")
@pytest.mark.parametrize("library", ["lightning", "keras", "trainer"])
def test_a_resume_puts_back_what_the_set_up_and_the_start_hooks_write_again(project, library):
    env = {"BREAKS": json.dumps({2: ["kill", 0], 3: ["kill", 0]}), "SAVES_AT_START": "1"}
    text = said(project.hostler("run", "--name=a", "--restarts=2", "writing.py", library, env=env))
    assert text.count("it resumes from") == 2 and "hostler: warning" not in text
    assert not (project / "runs/a/library-checkpoints/written-files").exists()
    resumed = result(project)
    project.python("writing.py", library)
    assert resumed == result(project)


@pytest.mark.release
def test_a_gan_goes_on_with_both_its_optimizers(project):
    project.env["KERAS_BACKEND"] = "tensorflow"
    assert "resumes from step 8" in run_with_breaks(
        project, {2: ("kill", 0)}, "run", "--name=a", "--restarts=1", "gan.py"
    )
    resumed = result(project)
    project.python("gan.py")
    assert resumed == result(project)


@pytest.mark.release
@pytest.mark.usefixtures("without_tensorflow")
@pytest.mark.parametrize("program", [TRAINER, LIGHTNING, KERAS])
def test_the_hooks_do_not_change_the_result(project, program):
    command = (program,) if program == KERAS else (program, "--noise=own")
    whole, _ = unbroken(project, ("--save-checkpoints-steps=2", *command))
    project.python(*command)
    assert result(project) == whole
