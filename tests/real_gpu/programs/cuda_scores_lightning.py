"""The same with Lightning."""

import argparse

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.lr, self.layer = lr, torch.nn.Linear(8, 1)

    def training_step(self, x):
        self.loss = (self.layer(x) - x.sum(1, keepdim=True)).square().mean()
        return self.loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.01)
torch.manual_seed(0)
model = Model(parser.parse_args().lr)
trainer = lightning.Trainer(accelerator="cuda", max_epochs=2, logger=False, enable_progress_bar=False)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(320, 8), 32))
print(f"score: {model.loss.item()!r}")
