"""accelerate, with accumulation and a schedule."""

import interruptions
import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters())
loader = DataLoader(torch.randn(128, 8), 4, shuffle=True)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50)
model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
for _ in range(4):
    for x in loader:
        with accelerator.accumulate(model):
            accelerator.backward((model(x) - x.sum(1, keepdim=True)).square().mean())
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
interruptions.finish(model)
accelerator.end_training()
