"""Lightning's Trainer."""

import lightning
import scene
import torch
import torch.nn.functional as F
from parts import Net, Points
from torch.utils.data import DataLoader

case = scene.case()


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.outputs = Net(), []

    def training_step(self, batch, _):
        if case != "lightning-growing-rate" or self.global_step >= scene.FAULT_STEP:
            scene.fault_begins()
        logits = self.net(batch[0])
        if case == "lightning-kept-outputs":
            self.outputs.append(logits.repeat(1, 6000))
        self.log("train_loss", loss := F.cross_entropy(logits, batch[1]))
        return loss

    def validation_step(self, batch, _):
        self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 3e-3)
        gamma = 1000 if case == "lightning-growing-rate" else 0.5
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [scene.FAULT_STEP], gamma)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


lightning.seed_everything(0)
trainer = lightning.Trainer(
    max_steps=scene.STEPS, accelerator="cpu", logger=False, enable_progress_bar=False, enable_checkpointing=False
)
data = Points(seconds=0.02 if case == "lightning-starved" else 0)
trainer.fit(Model(), DataLoader(data, 16, shuffle=True), DataLoader(Points(80), 16))
