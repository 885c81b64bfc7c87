"""A language model with `get_batch`, accumulation and clipping, and DDP if there are several ranks."""

import math
import os
import time

import scene
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

case = scene.case()
scene.start_tracing()
is_parallel = int(os.environ.get("WORLD_SIZE", 1)) > 1
rank = int(os.environ.get("RANK", 0))
if is_parallel:
    dist.init_process_group("gloo")
torch.manual_seed(1337 + (0 if case == "one-seed" else rank))
text = torch.tensor(list(b"the quick brown fox jumps over the lazy dog, and then it sleeps. " * 200)) % 32


def get_batch():
    if case == "slow-get-batch":
        time.sleep(0.2)
    starts = torch.randint(len(text) - 9, (4,))
    rows = torch.stack([text[start : start + 9] for start in starts])
    return rows[:, :-1], rows[:, 1:]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.mix, self.head = nn.Embedding(32, 16), nn.Linear(16, 16), nn.Linear(16, 32, bias=False)
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.head.weight, std=0.02)

    def forward(self, tokens, targets):
        scene.compute(scene.STEP_SECONDS)
        return F.cross_entropy(self.head(F.gelu(self.mix(self.embedding(tokens)))).flatten(0, 1), targets.flatten())


model = Model()
optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
if is_parallel:
    model = nn.parallel.DistributedDataParallel(model)
steps = scene.STEPS // 2
for step in range(steps):
    if case != "rate-typo" or step == 30:
        scene.fault_begins()
    rate = 1e-2 * min((step + 1) / 20, 0.55 + 0.45 * math.cos(math.pi * step / steps))
    for group in optimizer.param_groups:
        group["lr"] = rate * (1000 if case == "rate-typo" and step >= 30 else 1)
    batches = [get_batch() for _ in range(2)]
    with scene.traced(model):
        for micro_step, batch in enumerate(batches):
            if is_parallel:
                model.require_backward_grad_sync = micro_step == (2 if case == "never-synced" else 1)
            loss = model(*batch) / 2
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
    if step % 10 == 0 and rank == 0:
        print(f"iter {step}: loss {2 * loss.item():.4f}", flush=True)
