"""Sweeps of a script that takes its parameters from the real `wandb.config`."""

import shlex

import pytest

SCRIPT = """
    import wandb

    with wandb.init(project="example", config={"lr": 0.5, "width": 8}) as run:
        print(f"used lr={run.config.lr} width={run.config.width} offline={run.offline}")
        run.log({"val_loss": (run.config.lr - 0.01) ** 2})
    """
SWEEP = """
program: t.py
method: grid
metric: {name: val_loss, goal: minimize}
parameters:
  lr: {values: [0.9, 0.01]}
  width: {values: [64]}
"""


@pytest.fixture(autouse=True)
def without_a_login(project):
    project.env = {name: value for name, value in project.env.items() if not name.startswith(("WANDB_", "NETRC"))}
    # Should the sweep not go offline, it finds nothing at this address.
    project.env |= {"HOME": str(project.path), "WANDB_ERROR_REPORTING": "false", "WANDB_BASE_URL": "http://127.0.0.1:9"}
    project.write("t.py", SCRIPT)


@pytest.mark.slow
@pytest.mark.parametrize("more", ["", "command: ['${env}', '${interpreter}', '${program}']"])
def test_the_parameters_reach_the_config_and_the_log_is_the_metric(project, more):
    project.write("sweep.yaml", SWEEP + more)
    said = project.hostler("sweep", "--name=s", "sweep.yaml").stderr
    assert "offline" in said
    summary = project.json("show", "s")
    assert sorted(trial["value"] for trial in summary["trials"]) == [0, (0.9 - 0.01) ** 2]
    assert summary["best"]["params"] == {"lr": 0.01, "width": 64}
    command = next(line[line.index("hostler rerun") :] for line in said.splitlines() if "hostler rerun" in line)
    assert "used lr=0.01 width=64 offline=True" in project.hostler(*shlex.split(command)[1:]).stdout


def test_spaces_on_the_command_line_reach_the_config_too(project):
    assert project.json("sweep", "--metric=val_loss", "t.py", "lr=0.01,1.01")["best"]["value"] == 0


def test_with_a_login_the_trials_stay_online_in_the_files_project(project):
    printed = "'val_loss: 1', os.environ.get('WANDB_MODE'), os.environ['WANDB_PROJECT'], sys.argv"
    project.write("t.py", f"import os, sys; print({printed})")
    project.write(".netrc", "machine api.wandb.ai\n  login user\n  password 0123")
    project.write("sweep.yaml", SWEEP + "project: mine")
    project.hostler("sweep", "--name=s", "sweep.yaml")
    assert "None mine" in (project / "runs/s/0000/logs/worker-0.log").read_text()


def test_a_bare_yes_is_a_boolean_as_in_wandb(project):
    project.write("sweep.yaml", SWEEP + "  a: {values: [yes, 'no', Off]}\napiVersion: v1\nkind: sweep")
    assert project.json("sweep", "--dry-run", "sweep.yaml")["spaces"]["a"].lower() == "one of true, no, false"


@pytest.mark.parametrize("key", ["job", "scheduler"])
def test_keys_of_launch_are_refused_as_such(project, key):
    project.write("sweep.yaml", f"{SWEEP}{key}: x")
    assert "W&B Launch" in project.refuses("sweep", "sweep.yaml")
