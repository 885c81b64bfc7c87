import json

import pytest

from integrations.runs import curve, interrupt, names, result, said

pytestmark = pytest.mark.usefixtures("without_tensorflow")

# On a busy machine the imports alone may take longer than a stall timeout.
PRINTING_UNTIL_STEPPING = """
import threading

stepping = threading.Event()

def print_until_stepping():
    while not stepping.wait(1):
        print("starting", flush=True)

threading.Thread(target=print_until_stepping, daemon=True).start()
"""


@pytest.mark.slow
def test_lightning_is_recorded_and_goes_on_after_a_kill_and_ctrl_c(project):
    project.hostler("run", "--name", "whole", "with_lightning.py")
    whole = result(project)
    assert curve(project, "whole", "val_loss") == whole["val_loss"]
    assert [step for step, _ in curve(project, "whole", "loss")] == list(range(1, 24, 2))
    assert names(project, "whole") == {"loss", "val_loss", "unlogged", "epoch"}

    words = ("--restarts", 1, "with_lightning.py", "--package", "pytorch_lightning", "--trainer", '{"logger": false}')
    text = interrupt(project, "a", *words, at=13, env={"SIGKILL_AT": "6"})
    assert "resumes from step 4," in text
    assert "Lightning: stopped at step" in text
    assert "resumes from step 1" in said(project.hostler("resume", "a"))
    resumed = result(project)
    assert (resumed["weights"], resumed["steps"]) == (whole["weights"], 24)
    assert curve(project, "a", "val_loss") == whole["val_loss"]


@pytest.mark.slow
@pytest.mark.release
def test_the_ranks_that_lightning_starts_stop_and_resume_together(project):
    trainer = json.dumps({"devices": 2, "strategy": "ddp", "logger": False})
    assert "stopped at step" in interrupt(project, "a", "with_lightning.py", "--trainer", trainer, at=9)
    assert "resumes from step 1" in said(project.hostler("resume", "a"))
    assert result(project)["steps"] == 24
    assert [step for step, _ in curve(project, "a", "val_loss")] == list(range(3, 24, 4))


@pytest.mark.slow
@pytest.mark.release
def test_the_best_checkpoint_outlives_a_restart_into_another_folder(project):
    highest_loss = 'callbacks=L.callbacks.ModelCheckpoint(monitor="val_loss", mode="max"), **settings'
    text = (project / "with_lightning.py").read_text().replace("**settings", highest_loss)
    project.write("best.py", text + "print('best:', trainer.checkpoint_callback.best_model_path)")
    out = project.hostler("run", "--restarts=1", "best.py", env={"SIGKILL_AT": "13"}).stdout
    assert "version_0/checkpoints/epoch=0-step=4.ckpt" in out
    assert (project / "lightning_logs/version_1").exists()


@pytest.mark.slow
def test_a_trial_that_gets_sigterm_is_run_again(project):
    words = (
        "--name",
        "s",
        "--metric",
        "val_loss",
        "with_lightning.py",
        "lr=choice(0.01)",
        "--trainer",
        '{"logger": false}',
    )
    [trial] = project.json("sweep", *words, env={"SIGTERM_AT": "5"})["trials"]
    ended = result(project)
    assert (trial["status"], trial["value"], ended["steps"]) == ("succeeded", ended["val_loss"][-1][1], 24)


@pytest.mark.slow
@pytest.mark.release
def test_steps_that_print_and_log_nothing_are_progress(project):
    (project / "done-pause").touch()  # Each step sleeps, for 20 s in all.
    trainer = json.dumps({"logger": False, "max_epochs": 25, "limit_val_batches": 0, "log_every_n_steps": 0})
    text = (project / "with_lightning.py").read_text()
    text = text.replace('"monitor": "val_loss"', '"monitor": "loss"')
    text = text.replace("at_step(self.global_step)", "stepping.set(), at_step(self.global_step)")
    project.write("quiet.py", PRINTING_UNTIL_STEPPING + text)
    project.hostler("run", "--stall-timeout", 15, "quiet.py", "--trainer", trainer, env={"PAUSE_AT": "never"})


@pytest.mark.slow
@pytest.mark.release
def test_lightning_goes_on_from_another_runs_checkpoint(project):
    interrupt(project, "a", "with_lightning.py", at=13)
    assert "by --init-from" in said(project.hostler("run", "--name=b", "--init-from=a", "with_lightning.py"))
    ended = result(project)
    assert ended["steps"] == 24 and curve(project, "b", "loss")[0][0] >= 13

    project.hostler("run", "--init-from=b", "with_lightning.py", "--lr=0", "--trainer", '{"max_epochs": 8}')
    longer = result(project)
    assert (longer["steps"], longer["weights"]) == (32, ended["weights"])
