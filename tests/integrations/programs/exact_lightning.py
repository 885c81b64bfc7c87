"""Lightning with shuffled data, dropout, two schedules and early stopping, which ends it at step 24."""

import argparse
import json
import os
import threading
from pathlib import Path

import lightning
import noisy_data
import torch
import torchmetrics
from faults import break_at
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--trainer", type=json.loads, default={})
parser.add_argument("--loader", type=json.loads, default={"shuffle": True})
parser.add_argument("--noise", default="global")
parser.add_argument("--lr", type=float, default=0.02)
parser.add_argument("--resumes", action="store_true")
parser.add_argument("--unseeded", action="store_true")
parser.add_argument("--sharded", action="store_true")
options = parser.parse_args()
validations = []


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
        self.worst, self.mean, self.losses = torchmetrics.MaxMetric(), torchmetrics.MeanMetric(), []

    def configure_model(self):
        if options.sharded and not hasattr(self.layers, "unshard"):
            torch.distributed.fsdp.fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

    def loss(self, batch):
        return (self.layers(batch["x"]) - batch["labels"]).pow(2).mean()

    def on_train_start(self):
        self.worst.reset()
        self.first_weights = None if options.sharded else self.layers[0].weight.tolist()

    def on_train_epoch_start(self):
        self.lock = threading.Lock()
        if self.current_epoch == 1 and not options.sharded:
            self.trainer.gradient_clip_val = 0.5

    def training_step(self, batch, _):
        break_at(self.global_step)
        self.log("loss", loss := self.loss(batch), on_epoch=True, sync_dist=True)
        self.mean(loss.detach())
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        with self.lock:
            self.losses.append(loss.item())
        return loss

    def validation_step(self, batch, _):
        self.log("val_loss", loss := self.loss(batch), sync_dist=True)
        self.worst(loss)

    def on_validation_epoch_end(self):
        validations.append(self.global_step)
        self.log("worst", self.worst.compute(), sync_dist=True)

    def test_step(self, batch, _):
        break_at("test")
        self.log("test_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer, schedules = torch.optim.Adam(self.parameters(), options.lr), torch.optim.lr_scheduler
        plateau = schedules.ReduceLROnPlateau(optimizer, factor=0.9, patience=0, threshold=0.9)
        decay = {"scheduler": schedules.ExponentialLR(optimizer, 0.97), "interval": "step"}
        return [optimizer], [decay, {"scheduler": plateau, "monitor": "val_loss"}]


class Saving(ModelCheckpoint):
    def _save_checkpoint(self, trainer, filepath):
        super()._save_checkpoint(trainer, filepath)
        if trainer.is_global_zero and os.path.isfile(filepath) and filepath.endswith("last.ckpt"):
            complete = Path(filepath).read_bytes()
            Path(filepath).write_bytes(complete[:100])
            break_at(f"save-{trainer.global_step}")
            Path(filepath).write_bytes(complete)


if not options.unseeded:
    lightning.seed_everything(0)
size = int(os.environ.get("WORLD_SIZE", 1))
settings = {"max_epochs": 9, "accumulate_grad_batches": 2, "log_every_n_steps": 3, "devices": size, "logger": False}
if options.sharded:
    settings["strategy"] = lightning.pytorch.strategies.ModelParallelStrategy(size, 1)
callbacks = [EarlyStopping("val_loss", min_delta=100, patience=3), Saving("out", monitor="val_loss", save_last=True)]
trainer = lightning.Trainer(
    callbacks=callbacks, enable_progress_bar=False, **{"accelerator": "cpu"} | settings | options.trainer
)
model, validation = Model(), DataLoader(noisy_data.make(4, "none"), 2)
data = DataLoader(noisy_data.make(22 * size, options.noise), 2, **options.loader)
last = "out/last.ckpt" if options.resumes and os.path.exists("out/last.ckpt") else None
trainer.fit(model, data, validation, ckpt_path=last)
weights = [getattr(each, "full_tensor", each.detach)().flatten().tolist() for each in model.parameters()]
found = {"weights": weights, "steps": trainer.global_step, "losses": model.losses, "next draw": torch.rand(1).item()}
found |= {"validations": validations, "first weights": model.first_weights}
found |= {"metrics": {name: value.item() for name, value in trainer.callback_metrics.items()}}
found |= {
    "best": os.path.basename(trainer.checkpoint_callback.best_model_path),
    "saved": sorted(map(os.path.basename, Path("out").glob("*.ckpt"))),
}
[tested] = trainer.test(model, validation, ckpt_path="best", verbose=False)
if trainer.is_global_zero:
    Path("result.json").write_text(json.dumps(found | {"objective": tested["test_loss"]}))
