"""A loop under accelerate, with accumulation."""

import scene
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from parts import Net, Points
from torch.utils.data import DataLoader

case = scene.case()
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
scene.start_tracing()
torch.manual_seed(0)
net = Net()
loader = DataLoader(Points(3200, seconds=0.02 if case == "accelerate-starved" else 0), 16, shuffle=True)
model, optimizer = accelerator.prepare(net, torch.optim.AdamW(net.parameters(), 3e-3))
if case != "unprepared-loader":
    loader = accelerator.prepare(loader)
scene.fault_begins()
for epoch in range(scene.STEPS // len(loader)):
    for x, y in loader:
        with scene.traced(model), accelerator.accumulate(model):
            loss = F.cross_entropy((net if case == "unprepared-model" else model)(x), y)
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.print(f"epoch {epoch} loss {accelerator.gather(loss.detach()).mean():.4f}")
