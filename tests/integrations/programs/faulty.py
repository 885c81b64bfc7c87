"""A plain loop, with one fault or one oddity that its first argument names."""

import copy
import hashlib
import math
import os
import sys
import time

import torch
import torch.distributed as dist


class Data(torch.utils.data.Dataset):
    def __init__(self, how):
        self.rows, self.how = torch.randn(640, 4, generator=torch.Generator().manual_seed(1)), how

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        if self.how == "slow-data":
            time.sleep(0.005)
        return self.rows[index], self.rows[index].sum(0, keepdim=True)


def train(how: str = "well", steps: int = 80):
    torch.manual_seed(0)
    rank, data = int(os.environ.get("RANK", 0)), Data(how)
    if (is_parallel := int(os.environ.get("WORLD_SIZE", 1)) > 1) and not dist.is_initialized():
        dist.init_process_group("gloo")
    inner = model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1))
    if is_parallel:
        model = torch.nn.parallel.DistributedDataParallel(inner)
    held = copy.deepcopy(model) if how == "other-model" else model
    optimizer = torch.optim.SGD(held.parameters(), 0.01)
    sampler = torch.utils.data.DistributedSampler(data) if is_parallel and how != "no-sampler" else None
    batches = (batch for _ in range(1000) for batch in torch.utils.data.DataLoader(data, 8, sampler=sampler))
    scaler, losses = torch.amp.GradScaler("cpu", enabled=how == "scaled"), []
    for step in range(1, steps + 1):
        x, y = next(batches)
        if rank == 1 and how == "straggles":
            time.sleep(0.05)
        if rank == 1 and step == 5 and how in ("raises", "hangs", "killed"):
            os.kill(os.getpid(), 9) if how == "killed" else time.sleep(600 if how == "hangs" else 0)
            raise ValueError("a bad batch")
        if step == 5 and how == "too-large":
            torch.empty(2**50)
        loss = ((inner if how == "bypass" else model)(x) - y).square().mean()
        loss = loss * (math.nan if how == "nan" and step > 20 else 1e4 if how == "rises" and step > 30 else 1)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if how != "no-step":
            scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    print("losses", *losses)
    print(
        "weights", hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in inner.parameters())).hexdigest()
    )


def spawned(rank, how):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store-{os.getppid()}", rank=rank, world_size=2)
    train(how)


if __name__ == "__main__":
    if sys.argv[1:2] == ["spawn"]:
        torch.multiprocessing.spawn(spawned, (sys.argv[2],), 2)
    else:
        train(*sys.argv[1:2], *map(int, sys.argv[2:]))
