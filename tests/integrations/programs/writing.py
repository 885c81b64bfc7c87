"""A training of four epochs, in any of three libraries, that writes files in the ways that scripts do."""

import argparse
import codecs
import gzip
import json
import os
import pickle
import shutil
import time
from pathlib import Path

import numpy as np
from faults import break_at

parser = argparse.ArgumentParser()
parser.add_argument("library")
parser.add_argument("--rate", type=float, default=0.05)
options = parser.parse_args()
x = np.random.RandomState(0).randn(8, 4).astype("float32")

shutil.rmtree("logs", ignore_errors=True)
os.mkdir("logs")
Path("rows.csv").write_text(f"begun at {time.time()}\n")
logs = {"set-up": open("set-up.txt", "w"), "archive": gzip.open("archive.gz", "wt")}  # noqa: SIM115
logs["codecs"] = codecs.open("logs/codecs.txt", "w", "utf-8")  # noqa: SIM115


def start(weights):
    logs["start"] = open("logs/start.txt", "w")  # noqa: SIM115
    print("header", file=logs["start"])
    if os.environ.get("SAVES_AT_START"):
        np.save("best.npy", weights)


def end_epoch(epoch, weights):
    if "late" not in logs:
        logs["late"] = open("logs/late.txt", "w")  # noqa: SIM115
        print("header", file=logs["late"])
    for file in logs.values():
        print(epoch, weights.sum(), file=file)
    with open("rows.csv", "a") as file:
        print(epoch, file=file)
    if epoch == 0:
        np.save("best.npy", weights)
        Path("best.pkl").write_bytes(pickle.dumps(weights))
    np.save(saved := f"weights-{options.rate}-{epoch}.npy", weights)
    Path("latest.npy").unlink(missing_ok=True)
    os.symlink(saved, "latest.npy")
    table = json.loads(Path("table.json").read_text()) if os.path.exists("table.json") else {}
    Path("table.json").write_text(json.dumps(table | {str(options.rate): epoch}))


def with_keras():
    import keras

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(options.rate), "mse")
    hooks = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: start(model.get_weights()[0]),
        on_epoch_begin=lambda epoch, _: break_at(epoch),
        on_epoch_end=lambda epoch, _: end_epoch(epoch, model.get_weights()[0]),
    )
    tables = [
        keras.callbacks.CSVLogger(name, append=name != "own.csv") for name in ("logs/a.csv", "all.csv", "own.csv")
    ]
    model.fit(x, x.sum(1), epochs=4, verbose=0, callbacks=[hooks, *tables])


def with_lightning():
    import lightning
    import torch

    class Model(lightning.LightningModule):
        def on_train_start(self):
            start(self.layer.weight.detach().numpy())

        def training_step(self, batch, _):
            break_at(self.current_epoch)
            self.log("loss", loss := (self.layer(batch) - 1).pow(2).mean(), on_epoch=True)
            return loss

        def on_train_epoch_end(self):
            end_epoch(self.current_epoch, self.layer.weight.detach().numpy())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), options.rate)

    lightning.seed_everything(0)
    model, kind = Model(), lightning.pytorch.loggers.CSVLogger
    logger = [kind("logs", name="", version=""), kind("versions")]
    best = lightning.pytorch.callbacks.ModelCheckpoint("logs", monitor="loss", mode="max", save_last=True)
    model.layer = torch.nn.Linear(4, 1)
    trainer = lightning.Trainer(
        max_epochs=4, accelerator="cpu", enable_progress_bar=False, logger=logger, log_every_n_steps=1, callbacks=best
    )
    trainer.fit(model, torch.utils.data.DataLoader(x, 4))
    shutil.copy(f"{logger[1].log_dir}/metrics.csv", "logs/of-its-version.csv")
    Path("logs/last.txt").write_text(str(torch.load("logs/last.ckpt", weights_only=False)["global_step"]))


def with_trainer():
    import torch
    import transformers

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": (super().forward(x) - 1).pow(2).mean()}

    class Hooks(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            start(model.weight.detach().numpy())

        def on_step_begin(self, args, state, control, **_):
            break_at(state.global_step)

        def on_step_end(self, args, state, control, **_):
            end_epoch(state.global_step - 1, model.weight.detach().numpy())

    transformers.set_seed(0)
    model, settings = Model(4, 1), {"save_steps": 1, "max_steps": 4, "use_cpu": True, "report_to": []}
    arguments = transformers.TrainingArguments(f"out-{options.rate}", learning_rate=options.rate, **settings)
    transformers.Trainer(model, arguments, train_dataset=[{"x": row} for row in x], callbacks=[Hooks()]).train()


globals()[f"with_{options.library}"]()
for each in logs.values():
    each.close()
assert gzip.decompress(Path("archive.gz").read_bytes())
found = {str(each): each.read_text() for each in (*Path("logs").glob("*.[tc][xs][tv]"), Path("set-up.txt"))}
found |= {"rows": Path("rows.csv").read_text().split("\n")[1:], "best": np.load("best.npy").tolist()}
found["pickled"] = pickle.loads(Path("best.pkl").read_bytes()).tolist()
found["checkpoints"] = sorted(map(str, Path("logs").rglob("*.ckpt")))
Path("result.json").write_text(json.dumps(found))
