"""Programs in the styles that people use, swept as they are. What we record must be what TensorBoard's files hold."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from integrations.runs import RATES, check_equals_cold, check_pruned_sweep, curve

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_tensorflow")]

BOARD = "--board={hostler.run_dir}/board"
ACCELERATE = ("accelerate", "launch", "--cpu", "with_accelerate.py")
STYLES = {
    "trl sft": ("loss", "trl", "sft", "--config", "sft.yaml", f"learning_rate={RATES}"),
    "LightningCLI": ("val_loss", "with_lightning_cli.py", "fit", f"model.lr={RATES}", "--config", "lightning_cli.yaml"),
    "Lightning with Hydra": ("val_loss", "with_lightning_and_hydra.py", f"model.lr={RATES}"),
    "accelerate launch": ("loss", *ACCELERATE, f"lr={RATES}", BOARD),
    "a shell script around torchrun": ("loss", "./with_torchrun.sh", f"lr={RATES}", BOARD),
    "Flax": ("loss", "with_flax.py", f"lr={RATES}", BOARD),
    "tyro": ("losses/value", "with_tyro.py", f"step_size={RATES}", BOARD),
}


def in_tensorboard(folder, tag):
    [path] = [path for path in folder.rglob("events.out.tfevents.*") if path.suffix != ".hostler"]
    return [[each.step, each.value] for each in EventAccumulator(str(path)).Reload().Scalars(tag)]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.release_with(
    "trl sft", "LightningCLI", "Lightning with Hydra", "accelerate launch", "a shell script around torchrun", "Flax"
)
def test_a_pruned_sweep_records_what_the_library_does_in_each_trials_own_folder(project, style):
    metric, *command = STYLES[style]
    if style == "trl sft":
        project.python("make_language_model.py")
    check_pruned_sweep(project, metric, *command)
    curves = [curve(project, trial, metric) for trial in ("s/0000", "s/0001")]
    for trial, recorded in zip(("s/0000", "s/0001"), curves, strict=True):
        own = in_tensorboard(project / "runs" / trial, "train/loss" if style == "trl sft" else metric)
        assert len(recorded) == 6
        assert recorded == [[step, pytest.approx(value, rel=1e-6)] for step, value in own]
    assert curves[0][-1][1] < curves[1][-1][1], "each trial has its own rate"
    if command[0].endswith(".py"):
        assert [event["warm"] for event in project.events("s/0002", "worker-mode")] == [True]
    if style in ("Lightning with Hydra", "Flax"):
        check_equals_cold(project, metric, *command)


@pytest.mark.release
def test_each_torchrun_within_a_shell_script_finds_the_others(project):
    out = project.hostler("run", "--name=a", "-n2", "with_torchrun.sh").stdout
    assert all(f"rank {rank} of 4" in out for rank in range(4))
    assert len(curve(project, "a", "loss")) == 6


def test_each_accelerate_launch_finds_the_others(project):
    out = project.hostler("run", "--name=a", "-n2", *ACCELERATE).stdout
    assert all(f"rank {rank} of 2" in out for rank in range(2))
    assert len(curve(project, "a", "loss")) == 6
