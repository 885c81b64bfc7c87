"""One process with a data loader and epochs, as in most tutorials."""

import copy
import itertools
import queue
import socket
import threading
import time

import numpy as np
import scene
import torch
import torch.nn.functional as F
from parts import Net, Points
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, default_collate

case = scene.case()
scene.start_tracing()
torch.manual_seed(1)


class Stuck(Points):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        if self.reads > 16 * scene.FAULT_STEP:
            scene.fault_begins()
            threading.Event().wait()
        return super().__getitem__(index)


class Cached(Points):
    """Decodes each sample once, and keeps it."""

    def __init__(self):
        super().__init__()
        self.decoded = {}

    def __getitem__(self, index):
        if index not in self.decoded:
            self.decoded[index] = torch.ones(50_000)
        return super().__getitem__(index)


def slow_collate(samples):
    time.sleep(0.25)
    return default_collate(samples)


slow = {"slow-decoding": 0.02, "too-few-workers": 0.03, "prefetched": 0.004, "some-loading": 0.002}
data = {"stuck-worker": Stuck, "filling-cache": Cached}.get(case, lambda: Points(seconds=slow.get(case, 0)))()
loader = DataLoader(
    data,
    batch_size=1 if case == "batch-of-one" else 16,
    shuffle=True,
    num_workers=1 if case in ("too-few-workers", "prefetched", "stuck-worker") else 0,
    collate_fn=slow_collate if case == "slow-collate" else None,
)
model = Net()
if case == "frozen-body":
    model.body.requires_grad_(False)
optimizer = torch.optim.Adam(model.head.parameters() if case == "linear-probe" else model.parameters(), lr=3e-3)
if case == "copied-model":
    model = copy.deepcopy(model)
if case == "replaced-head":
    model.body.requires_grad_(False)
    model.head = torch.nn.Linear(32, 4)
average = torch.optim.swa_utils.AveragedModel(model) if case == "averaged-weights" else None

scheduler = None
if case == "growing-rate":
    scheduler = lr_scheduler.MultiStepLR(optimizer, [scene.FAULT_STEP], gamma=1000)
elif case == "warm-restarts":
    scheduler = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, T_0=100)
elif case in ("slow-warm-up", "unstepped-warm-up"):
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 5000, 1))
elif case == "decay-to-zero":
    scheduler = lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=scene.STEPS - 10)
is_scaled = case in ("skipped-steps", "overflowing-forward")
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40, growth_interval=20, enabled=is_scaled)
accumulation = 150 if case == "long-accumulation" else 1
losses, predictions, lock = [], {}, threading.Lock()

AT_ONCE = {"copied-model", "replaced-head", "unstepped-warm-up", "zeroed-too-soon", "no-step", "on-the-cpu"}
AT_ONCE |= {"slow-decoding", "slow-collate", "too-few-workers", "kept-losses", "kept-predictions"}
step = 0
for epoch in itertools.count():
    for x, y in loader:
        step += 1
        is_late = step >= scene.FAULT_STEP
        if case in AT_ONCE or (is_late and case != "stuck-worker"):
            scene.fault_begins()
        if (case == "corrupt-sample" and step == scene.FAULT_STEP) or (case == "skipped-batches" and step % 40 < 3):
            x[0, 0] = float("nan")
        if case == "overflowing-forward" and is_late:
            x = x * 1e6
        if case == "loss-spikes" and step % 200 in range(100, 108):
            x, y = 30 * x, y.roll(1)
        if case == "new-tasks":
            y = (y + step // 200) % 4
        if case == "unscaled-shard" and is_late:
            x, y = 255 * x, y.roll(1)
        if case == "huge-batch" and is_late:
            x = x.repeat(2**34, 1)
        if case == "huge-table" and is_late:
            distances = np.ones((2**20, 2**20))

        with scene.traced(model):
            with torch.autocast("cpu", torch.float16, enabled=is_scaled):
                logits = model(x)
            loss = F.cross_entropy(logits.float(), y)
            if case == "log-of-zero" and is_late:
                loss = -(F.one_hot(y, 4) * (100 * logits).softmax(1).log()).sum(1).mean()
            if case == "root-of-zero" and is_late:
                loss = loss + (logits[:, None] - logits).square().sum(2).sqrt().mean()
            if case == "skipped-batches" and not loss.isfinite():
                continue
            scaler.scale(loss / accumulation).backward()
            if case == "reversed-gradients" and is_late:
                for parameter in model.parameters():
                    parameter.grad.neg_()
            if case == "zeroed-too-soon":
                optimizer.zero_grad()
            if step % accumulation == 0:
                if case != "no-step":
                    scaler.step(optimizer)
                    scaler.update()
                optimizer.zero_grad()
        if scheduler and case != "unstepped-warm-up":
            scheduler.step()
        if average:
            average.update_parameters(model)

        if case == "kept-losses":
            losses.append(F.mse_loss(logits[:, :1].expand(-1, 30_000) * 2, torch.zeros(16, 30_000)))
        else:
            losses.append(loss.item())
        if case == "kept-predictions":
            predictions[step] = logits.detach().repeat(1, 6000).numpy()
        if case == "deadlock" and is_late:
            lock.acquire()
        if case == "dead-producer" and is_late:
            queue.Queue().get()
        if case == "silent-server" and is_late:
            with socket.create_server(("127.0.0.1", 0)) as server:
                socket.create_connection(server.getsockname()).recv(1)
        if case == "long-evaluation" and step == scene.FAULT_STEP:
            scene.work(100)
        if case == "long-upload" and step == scene.FAULT_STEP:
            with open("/dev/null", "wb", buffering=0) as link:
                for _ in range(200):
                    link.write(bytes(200_000))
                    time.sleep(0.5)
        if case == "frequent-evaluation" and step % 50 == 0:
            with torch.no_grad():
                for held_out, _ in DataLoader(Points(160, seconds=0.04), batch_size=32):
                    model(held_out)
        if step % 50 == 0:
            print(f"epoch {epoch} step {step} loss {loss.item():.4f}", flush=True)
    if step >= (300 if case in ("long-evaluation", "long-upload", "frequent-evaluation") else scene.STEPS):
        break
