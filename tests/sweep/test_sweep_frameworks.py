"""Sweeps of real training code: the three frameworks, gangs, Hydra, and the callbacks under a pruner."""

import shutil

import pytest

from support import REPOSITORY

slow = pytest.mark.slow

KERAS = """
    import keras
    import numpy as np

    import hostler.keras

    def fit(lr: float, epochs: int = 4):
        keras.utils.set_random_seed(0)
        inputs = np.random.default_rng(0).normal(size=(64, 3)).astype("float32")
        data = inputs, inputs.sum(1, keepdims=True)
        model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(lr), "mse")
        callbacks = [hostler.keras.Callback()]
        history = model.fit(*data, validation_data=data, epochs=epochs, batch_size=16, verbose=0, callbacks=callbacks)
        return {"epochs": len(history.epoch), "weights": model.get_weights()[0].tolist()}
"""
LIGHTNING = """
    import lightning
    import torch

    import hostler.torch

    class Module(lightning.LightningModule):
        def __init__(self, lr):
            super().__init__()
            self.linear, self.lr, self.epochs = torch.nn.Linear(3, 1), lr, 0

        def training_step(self, inputs):
            return (self.linear(inputs) - inputs.sum(1, keepdim=True)).square().mean()

        def validation_step(self, inputs):
            self.log("val_loss", self.training_step(inputs), sync_dist=True)

        def on_train_epoch_start(self):
            self.epochs += 1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr)

    def fit(lr: float, epochs: int = 4):
        torch.manual_seed(0)
        module, loader = Module(lr), torch.utils.data.DataLoader(torch.randn(64, 3), 16)
        quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
        callback, devices = hostler.torch.LightningCallback(), hostler.context().world_size
        place = dict(accelerator="cpu", devices=devices)
        trainer = lightning.Trainer(max_epochs=epochs, callbacks=[callback], **place, **quiet)
        trainer.fit(module, loader, loader, ckpt_path=callback.latest_checkpoint)
        return {"epochs": module.epochs, "weights": module.linear.weight.tolist()}
"""


def sweep_digits(project, framework, name, *options):
    shutil.copy(REPOSITORY / f"examples/digits_{framework}.py", project / "digits.py")
    words = ("--name", name, "--maximize", *options, "digits.py:fit", "lr=0.003,0.02", "--epochs", "2")
    return project.json("sweep", *words)["trials"]


def logged(project, trial):
    return [event["values"] for event in project.events(trial["label"], "metrics")]


@slow
@pytest.mark.parametrize("framework", ["torch", "tensorflow", "jax"])
@pytest.mark.release_with("tensorflow", "jax")
def test_a_warm_trial_gives_the_bits_of_a_cold_one(project, framework):
    warm, cold = sweep_digits(project, framework, "warm"), sweep_digits(project, framework, "cold", "--cold")
    assert warm[0]["value"] != warm[1]["value"]
    for ours, theirs in zip(warm, cold, strict=True):
        assert [project.events(trial["label"], "worker-mode")[-1]["warm"] for trial in (ours, theirs)] == [True, False]
        assert sum("loss" in values for values in logged(project, ours)) == 2
        assert (ours["value"], logged(project, ours)) == (theirs["value"], logged(project, theirs))


@slow
def test_each_trial_can_be_a_gang_and_two_gangs_do_not_meet(project):
    gangs = sweep_digits(project, "torch", "gangs", "-j", "2", "-n", "2", "-s", "ddp")
    for gang, alone in zip(gangs, sweep_digits(project, "torch", "alone"), strict=True):
        assert project.json("show", gang["label"])["results"] == [gang["value"]] * 2
        assert gang["value"] == pytest.approx(alone["value"], abs=0.01)


def test_a_hydra_application_is_swept_unchanged(project):
    project.write("conf/config.yaml", "defaults: [{optimizer: sgd}, _self_]\nmodel: {width: 1}")
    project.write("conf/optimizer/sgd.yaml", "{lr: 1.0, cost: 10}")
    project.write("conf/optimizer/adam.yaml", "{lr: 1.0, cost: 0}")
    application = """
        import hydra

        @hydra.main(version_base=None, config_path="conf", config_name="config")
        def main(config):
            print("loss:", config.optimizer.cost + config.optimizer.lr * config.model.width + config.extra)

        main()
    """
    project.write("app.py", application)
    spaces = ("optimizer=sgd,adam", "optimizer.lr=0.5", "model.width=range(2,4)", "+extra=100")
    summary = project.json("sweep", "--metric", "loss", "-j", "2", "app.py", *spaces)
    assert sorted(trial["value"] for trial in summary["trials"]) == [101, 101.5, 111, 111.5]


@slow
@pytest.mark.parametrize(
    ("code", "options"),
    [
        (KERAS, {}),
        pytest.param(
            KERAS, {"workers": 2, "strategy": "multi-worker", "strategy_scope": True}, marks=pytest.mark.release
        ),
        pytest.param(LIGHTNING, {}, marks=pytest.mark.release),
        (LIGHTNING, {"workers": 2, "strategy": "ddp"}),
    ],
    ids=["keras", "keras-on-two", "lightning", "lightning-on-two"],
)
def test_a_pruner_ends_a_fit_through_its_callback_on_every_rank(project, code, options):
    project.write("a.py", code)
    script = f"""
        import hostler, optuna
        pruner = optuna.pruners.MedianPruner(n_startup_trials=1)
        hostler.sweep("a.py:fit", {{"lr": [0.1, 0.0]}}, name="s", metric="val_loss", pruner=pruner, **{options!r})
    """
    project.python(project.write("search.py", script), env={"KERAS_BACKEND": "tensorflow"})
    good, bad = (project.json("show", f"s/000{number}") for number in range(2))
    assert (good["status"], bad["status"]) == ("succeeded", "pruned")
    assert [event["step"] for event in project.events("s/0000", "metrics")] == [0, 1, 2, 3]
    assert good["result"]["epochs"] == 4 > bad["result"]["epochs"]
    for run in (good, bad):
        assert run["results"] == [run["result"]] * (2 if options else 1)
        assert list((project / "runs" / run["name"] / "checkpoints").glob("*/model.*"))
