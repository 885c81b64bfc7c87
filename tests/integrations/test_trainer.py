import json
import random

import pytest

from integrations.runs import RATES, check_equals_cold, check_pruned_sweep, curve, interrupt, names, result, said

pytestmark = pytest.mark.usefixtures("without_tensorflow")


@pytest.mark.slow
def test_a_trainer_is_recorded_and_goes_on_after_ctrl_c_as_if_unbroken(project):
    project.hostler("run", "--name", "whole", "with_trainer.py", "--report_to", "tensorboard")
    whole = result(project)
    for name in ("loss", "eval_loss"):
        assert curve(project, "whole", name) == [[log["step"], log[name]] for log in whole["history"] if name in log]
    assert not [name for name in names(project, "whole") if "/" in name]

    assert "Trainer: stopped at step" in interrupt(project, "a", "with_trainer.py", "--output_dir", "other", at=13)
    assert [path.name for path in (project / "other").glob("checkpoint-*")] == ["checkpoint-10"]
    assert "resumes from step 1" in said(project.hostler("resume", "a"))
    resumed = result(project)
    assert resumed["weights"] == whole["weights"]
    assert resumed["history"][-1]["train_loss"] == pytest.approx(whole["history"][-1]["train_loss"])


@pytest.mark.slow
@pytest.mark.release
def test_a_trainer_goes_on_from_another_runs_checkpoint(project):
    project.hostler("run", "with_trainer.py", "--output_dir", "whole")
    whole = result(project)["weights"]
    interrupt(project, "a", "with_trainer.py", at=13)
    done = project.hostler("run", "--name=b", "--init-from=a", "with_trainer.py", "--output_dir", "other")
    assert "by --init-from" in said(done) and curve(project, "b", "loss")[0][0] > 13
    assert result(project)["weights"] == whole

    words = "with_trainer.py", "--output_dir", "longer", "--max_steps", 34, "--lr", 0
    assert "from step 30" in said(project.hostler("run", "--init-from=b", *words))
    assert result(project)["weights"] == whole


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.release
def test_two_workers_killed_at_twenty_moments_end_with_the_unbroken_weights(project):
    words = ("-n", 2, "with_trainer.py", "--save_steps", 3, "--ddp_backend", "gloo")
    project.hostler("run", *words)
    whole = result(project)["weights"]
    moments = [[step, rank, "step"] for step in range(1, 30, 2) for rank in (0, 1)]
    moments += [[step, *where] for step in range(3, 31, 3) for where in ((0, "optimizer"), (0, "rng"), (1, "rng"))]
    # One for each step and kind, since two ranks that die together count once.
    kills = list({(each[0], each[2] == "step"): each for each in random.Random(0).sample(moments, 60)}.values())[:20]
    assert {moment for _, _, moment in kills} == {"step", "optimizer", "rng"}
    run = project.start("run", "--restarts", 20, *words, "--output_dir", "other", env={"KILLS": json.dumps(kills)})
    out, err = run.communicate(timeout=800)
    assert run.returncode == 0, out + err
    assert len(list(project.path.glob("done-*"))) == 20
    assert "is gone" not in out + err
    assert result(project)["weights"] == whole


@pytest.mark.slow
@pytest.mark.release
def test_the_ranks_of_a_torchrun_stop_together_and_resume(project):
    command = ("torchrun", "--nproc-per-node=2", "with_trainer.py", "--ddp_backend", "gloo")
    assert "Trainer: stopped at step" in interrupt(project, "a", *command, at=13)
    assert "resumes from step 1" in said(project.hostler("resume", "a"))
    assert [step for step, _ in curve(project, "a", "loss")] == list(range(2, 31, 2))


@pytest.mark.slow
@pytest.mark.release
def test_a_sweep_of_a_trainer_is_pruned(project):
    check_pruned_sweep(project, "eval_loss", "with_trainer.py", f"lr={RATES}", "--output_dir", "out")
    check_equals_cold(project, "eval_loss", "with_trainer.py", f"lr={RATES}", "--output_dir", "out")
    assert sorted(path.name for path in (project / "out/s").iterdir()) == ["0000", "0001", "0002"]
