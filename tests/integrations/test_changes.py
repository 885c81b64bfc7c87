"""A checkpoint goes only to the training that saved it, and one that starts over keeps the other's."""

import json

import numpy as np
import pytest

from integrations.runs import result, said

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_tensorflow")]


def killed_at(step):
    return {"env": {"BREAKS": json.dumps({step: ["kill", 0]})}, "status": 1}


@pytest.mark.release
def test_a_later_stage_starts_over_when_what_it_builds_on_has_changed(project):
    project.hostler("run", "--name=a", "two_stages.py", env={"SIGKILL_AT": "second-7"}, status=1)
    before = (project / "second/checkpoint-6/model.safetensors").read_bytes()
    text = said(project.hostler("resume", "a", "--", "--first-rate=0.1"))
    assert "starts over, since learning_rate (from 0.02 to 0.1) changed" in text
    assert "starts over, since the starting weights changed" in text
    [kept] = project.path.glob("second/earlier-checkpoints/*/checkpoint-6/model.safetensors")
    assert kept.read_bytes() == before
    assert len(list(project.path.glob("first/**/checkpoint-8"))) == 2


@pytest.mark.release
def test_other_data_or_settings_start_over_and_the_first_ones_go_on(project):
    project.hostler("run", "--name=a", "two_stages.py", env={"SIGKILL_AT": "second-7"}, status=1)
    text = said(project.hostler("resume", "a", "--", "--noise=0.5", env={"SIGKILL_AT": "second-3"}, status=1))
    assert "resumes from step 8, in first/" in text and "starts over, since the data changed" in text
    words = ("resume", "a", "--", "--noise=0", "--alpha=2")
    assert "options.alpha (from 1.0 to 2.0)" in said(project.hostler(*words, env={"SIGKILL_AT": "second-5"}, status=1))
    assert "resumes from step 6, in second/checkpoint-6" in said(project.hostler("resume", "a", "--", "--alpha=1"))
    resumed = result(project)
    project.python("two_stages.py")
    assert resumed == result(project)


@pytest.mark.release
def test_a_script_that_resumes_itself_may_train_for_longer_but_not_at_another_rate(project):
    project.hostler("run", "--name=a", "exact_trainer.py", "--resumes", **killed_at(6))
    longer = ("resume", "a", "--", "--arguments", '{"max_steps": 50}')
    assert "goes on from out/checkpoint-4, as your code asks" in said(project.hostler(*longer, **killed_at(10)))
    text = said(project.hostler("resume", "a", "--", "--arguments", '{"max_steps": 50, "adam_beta1": 0.5}'))
    assert "starts over, since adam_beta1 (from 0.9 to 0.5) changed" in text
    assert list(project.path.glob("out/earlier-checkpoints/*/checkpoint-8/trainer_state.json"))


@pytest.mark.release
@pytest.mark.parametrize(
    ("program", "saved"), [("exact_lightning.py", "out/last.ckpt"), ("exact_keras.py", "best.weights.h5")]
)
def test_another_rate_is_named_and_the_best_model_is_kept(project, program, saved):
    project.hostler("run", "--name=a", program, "--resumes", **killed_at(14))
    file = project / saved
    before = file.read_bytes()
    assert "(from 0.02 to 0.05)" in said(project.hostler("resume", "a", "--", "--lr=0.05"))
    assert [each.read_bytes() for each in file.parent.glob(f"earlier-checkpoints/*/{file.name}")] == [before]
    resumed = result(project)
    project.python(program, "--lr=0.05")
    assert resumed["weights"] == result(project)["weights"]


@pytest.mark.parametrize("most_bytes", ["", pytest.param("10", marks=pytest.mark.release)])
def test_each_fold_finds_the_files_that_it_has_written(project, most_bytes):
    env = {"BREAKS": json.dumps({"1.2": ["kill", 0], "2.1": ["kill", 0]}), "MOST_BYTES": most_bytes}
    text = said(project.hostler("run", "--restarts=2", "folds.py", env=env))
    assert ("has been replaced, and was too large to keep" in text) == bool(most_bytes) and "warning" not in text
    resumed = result(project)
    project.python("folds.py")
    whole = result(project)
    assert resumed["weights"] == whole["weights"] and resumed["last.csv"] == whole["last.csv"]
    assert most_bytes or (resumed == whole and text.count("it resumes from") == 5)
    assert most_bytes or not (project / "earlier-checkpoints").exists()


def test_a_resume_gets_its_weights_back_from_another_run_and_keeps_that_ones_entry(project):
    project.hostler("run", "--name=a", "writing.py", "keras", **killed_at(1))
    best, rows = np.load(project / "best.npy").tolist(), (project / "own.csv").read_text()
    project.hostler("run", "--name=b", "writing.py", "keras", "--rate=0.1")
    others = {each: each.read_bytes() for each in project.path.glob("weights-0.1-*")}
    assert result(project)["best"] != best and len(others) == 4
    assert "something else has replaced best.pkl" in said(project.hostler("resume", "a"))
    resumed = result(project)
    assert resumed["best"] == resumed["pickled"] == best
    assert others == {each: each.read_bytes() for each in others}
    assert (project / "own.csv").read_text().startswith(rows)
    assert [len((project / name).read_text().split()) for name in ("own.csv", "all.csv")] == [5, 9]
    assert result(project, "table.json") == {"0.05": 3, "0.1": 3}


def test_a_training_that_reads_a_generator_starts_over(project):
    words = ("run", "--restarts=1", "exact_trainer.py", "--decays")
    assert "it starts over, since decays is an iterator" in said(project.hostler(*words, env=killed_at(6)["env"]))
    resumed = result(project)
    project.python("exact_trainer.py", "--decays")
    assert resumed == result(project)


@pytest.mark.release
def test_a_script_that_resumes_itself_is_told_of_its_generator(project):
    words = ("run", "--restarts=1", "exact_trainer.py", "--decays", "--resumes")
    assert "as your set-up has made them: decays" in said(project.hostler(*words, env=killed_at(6)["env"]))


@pytest.mark.parametrize("through", [(), pytest.param(("sh", "-c", 'python "$0" "$@"'), marks=pytest.mark.release)])
def test_a_script_without_a_seed_starts_alike_in_each_attempt(project, through):
    words = ("run", "--restarts=1", *through, "exact_lightning.py", "--unseeded")
    assert "resumes from step 12," in said(project.hostler(*words, env=killed_at(14)["env"]))
    assert len(result(project)["losses"]) == 44


@pytest.mark.release
@pytest.mark.parametrize("program", ["exact_trainer.py", "exact_lightning.py", "exact_keras.py"])
def test_a_period_adds_checkpoints(project, program):
    words = ("run", "--restarts=1", "--save-checkpoints-steps=5", program)
    assert "resumes from step 10," in said(project.hostler(*words, env=killed_at(11)["env"]))
    assert "not both" in project.refuses("run", "--save-checkpoints-steps=5", "--save-checkpoints-secs=1", program)


SAMPLED = """\
    import json, os, lightning, numpy, torch
    from faults import break_at

    lightning.seed_everything(0)
    noise = numpy.random.default_rng(0)

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

        def training_step(self, batch, _):
            break_at(self.global_step)
            return (self.layer(batch + noise.normal()) - 1).pow(2).mean()

    first = int(os.environ.get("FIRST_ROW", 0))
    sampler = torch.utils.data.SubsetRandomSampler(numpy.arange(first, first + 16))
    trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", enable_progress_bar=False, logger=False)
    trainer.fit(model := Model(), torch.utils.data.DataLoader(torch.arange(20.0)[:, None] / 20, 4, sampler=sampler))
    with open("result.json", "w") as file:
        json.dump({"weight": model.layer.weight.item()}, file)
    """


def test_a_samplers_rows_count_as_data_and_a_global_generator_is_restored(project):
    project.write("sampled.py", SAMPLED)
    project.hostler("run", "--name=a", "sampled.py", **killed_at(10))
    other = killed_at(2) | {"env": killed_at(2)["env"] | {"FIRST_ROW": "4"}}
    assert "starts over, since the data changed" in said(project.hostler("resume", "a", **other))
    assert "resumes from step 8" in said(project.hostler("resume", "a"))
    resumed = result(project)
    project.python("sampled.py")
    assert resumed == result(project)
