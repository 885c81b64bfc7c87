"""What is recorded of W&B, and which W&B run an attempt reports to. Nothing here reaches W&B's server."""

import pytest

import hostler
from hostler._core.store.folder import Folder
from hostler._core.views.history import History

RESUMING = """
    import os, wandb
    from pathlib import Path
    run = wandb.init()
    with open("ids", "a") as file:
        print(run.id, file=file)
    wandb.define_metric("val/*", step_metric="epoch")
    wandb.define_metric("val/acc", summary="max")
    last = Path("last")
    start = int(last.read_text()) if last.exists() else 0
    for index in range(start, 6):
        wandb.log({"loss": 1 / (index + 1)})
        wandb.log({"val/acc": [0.1, 0.9, 0.3, 0.4, 0.5, 0.6][index]}, commit=False)
        wandb.log({"epoch": index / 2})
        if index == 2:
            last.write_text("3")
        assert start or index < 4
    run.summary["best"] = 7
    run.summary.update({"test": {"acc": 0.8}, "loss": 0.01, "note": "text"})
    run.finish()
"""


@pytest.mark.parametrize("mode", ["disabled", pytest.param("offline", marks=pytest.mark.slow)])
def test_a_script_that_resumes_itself_has_one_wandb_run_with_all_points_on_their_axes(project, mode):
    project.write("a.py", RESUMING)
    done = project.hostler("run", "--name=a", "--restarts=1", "a.py", env={"WANDB_MODE": mode})
    assert "hostler: warning" not in done.stderr
    first, second = (project / "ids").read_text().split()
    assert first == second
    run = hostler.Run(project / "runs/a")
    points = {name: [(row["step"], row[name]) for row in run.history() if name in row] for name in ("loss", "val/acc")}
    assert points["loss"] == [(2 * index, 1 / (index + 1)) for index in range(6)]
    assert points["val/acc"] == [(0, 0.1), (0.5, 0.9), (1, 0.3), (1.5, 0.4), (2, 0.5), (2.5, 0.6)]
    assert run.metrics == {"loss": 0.01, "val/acc": 0.6, "epoch": 2.5, "val/acc.max": 0.9, "best": 7, "test.acc": 0.8}
    assert History(Folder(project / "runs/a", "a")).curves["val/acc"].axis == "epoch"


def test_trials_and_a_scripts_own_runs_stay_apart_and_the_summary_ranks(project):
    project.write(
        "a.py",
        """
        import hostler, wandb
        def fit(x):
            attempt = hostler.context().restarts
            for fold in range(attempt, 3):  # The second attempt skips what the first has finished.
                with wandb.init(id="own" if fold == 2 else None) as run:
                    with open("ids", "a") as file:
                        print(run.id, file=file)
                    run.log({"loss": fold + 0.5})
                    assert attempt or fold < 1
                    run.summary["best"] = abs(x - 2)
        """,
    )
    words = ("--name=s", "-j1", "--restarts=1", "--metric=best", "a.py:fit", "x=1,2")
    sweep = project.json("sweep", *words, env={"WANDB_MODE": "disabled"})
    assert ([trial["value"] for trial in sweep["trials"]], sweep["best"]["params"]) == ([1, 0], {"x": 2})
    ids = (project / "ids").read_text().split()
    assert [ids.index(each) for each in ids] == [0, 1, 1, 3, 4, 5, 5, 3] and ids[3] == "own"
    rows = hostler.Run(project / "runs/s/0000").history()
    assert [(row["stage"], row["loss"]) for row in rows if "loss" in row] == [(0, 0.5), (1, 1.5), (2, 2.5)]


@pytest.mark.slow
def test_two_trainers_are_two_stages_of_one_wandb_run_across_a_restart(project, without_tensorflow):
    project.write(
        "a.py",
        """
        import json, torch, transformers, wandb

        class Line(torch.nn.Linear):
            def forward(self, x):
                assert len(open("ids").readlines()) > 1 or (stage, trainer.state.global_step) != (1, 3)
                return {"loss": (super().forward(x) - stage).pow(2).mean()}

        class Note(transformers.TrainerCallback):
            def on_train_begin(self, *_, **__):
                if stage == 0:
                    with open("ids", "a") as file:
                        print(wandb.run.id, file=file)

        losses = []
        for stage in (0, 1):
            torch.manual_seed(stage)
            arguments = transformers.TrainingArguments(
                f"out-{stage}", max_steps=4, save_steps=2, logging_steps=1, use_cpu=True, report_to="wandb"
            )
            data = [{"x": torch.ones(1)}] * 8
            trainer = transformers.Trainer(Line(1, 1), arguments, train_dataset=data, callbacks=[Note()])
            trainer.train()
            losses += [[stage, each["step"], each["loss"]] for each in trainer.state.log_history if "loss" in each]
        print(json.dumps(losses))
        """,
    )
    done = project.hostler("run", "--name=a", "--restarts=1", "a.py")
    first, second = (project / "ids").read_text().split()
    assert first == second
    rows = [
        [row["stage"], row["step"], row["loss"]] for row in hostler.Run(project / "runs/a").history() if "loss" in row
    ]
    assert [row[:2] for row in rows] == [[stage, step] for stage in (0, 1) for step in (1, 2, 3, 4)]
    assert str(rows) in done.stdout


@pytest.mark.slow
def test_ranks_that_the_script_spawns_are_hooked_and_kept_apart(project):
    project.write(
        "a.py",
        """
        import multiprocessing, os

        def train(rank):
            import wandb
            os.environ["RANK"] = str(rank)
            wandb.init().log({"loss": rank + 0.5})

        if __name__ == "__main__":
            for rank in (0, 1):
                (process := multiprocessing.get_context("spawn").Process(target=train, args=(rank,))).start()
                process.join()
        """,
    )
    assert project.json("run", "--name=a", "a.py", env={"WANDB_MODE": "disabled"})["metrics"] == {"loss": 0.5}
    assert [event["rank"] for event in project.events("a", "metrics")] == [0, 1]


@pytest.mark.slow
def test_a_continued_run_may_set_what_the_server_has_of_its_config(project):
    # Only W&B's server says that a run is resumed, and sends its config. Here the script stands in for it.
    project.write(
        "a.py",
        """
        import hostler, wandb
        attempt = hostler.context().restarts
        wandb.sdk.wandb_run.Run.resumed = bool(attempt)
        run = wandb.init(config={"folder": "out-0"})
        run.config.folder = f"out-{attempt}"
        assert attempt
        print(run.config.folder)
        """,
    )
    assert "out-1" in project.hostler("run", "--restarts=1", "a.py").stdout.splitlines()
