"""Two ranks: DDP, FSDP, and other ways to share a training. Without a launcher it spawns them."""

import contextlib
import itertools
import os
import queue
import random
import socket
import time

import scene
import torch
import torch.distributed as dist
import torch.nn.functional as F
from parts import Net, Points
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

LATE = ("rank-1-starves", "lone-barrier", "rank-1-too-large", "rank-1-nan", "slows-down")


def wrapped(net, case):
    if case.startswith("fsdp"):
        return fully_shard(net, mesh=init_device_mesh("cpu", (2,)))
    if case == "tensor-parallel":
        plan = {"body.0": ColwiseParallel(), "head": RowwiseParallel()}
        return parallelize_module(net, init_device_mesh("cpu", (2,)), plan)
    if case in ("own-all-reduce", "ensemble", "no-wrapper", "local-sgd"):
        return net
    return DistributedDataParallel(net)


def train(rank, case):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    scene.start_tracing()
    torch.manual_seed(rank if case == "ensemble" else 0)
    fault = case.removeprefix("fsdp-").removeprefix("spawn-").removeprefix("torchrun-").removeprefix("shell-")
    data = Points(3200, seconds=0.02 if fault == "all-starved" or (fault == "slow-disk" and rank == 1) else 0)
    if fault in ("no-sampler", "tensor-parallel", "ensemble"):
        loader = DataLoader(data, batch_size=16, shuffle=True)
    else:
        sampler = DistributedSampler(data, rank=0 if fault == "wrong-rank" else rank)
        loader = DataLoader(data, batch_size=16, sampler=sampler)
    net = Net()
    model = wrapped(net, case)
    if fault == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=3e-3)
    else:
        optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    batches = (batch for _ in itertools.count() for batch in loader)
    jitter = random.Random(rank)

    for step in range(1, 300 if fault.startswith("long-") else scene.STEPS):
        is_late = step >= scene.FAULT_STEP
        if is_late or fault not in LATE:
            scene.fault_begins()
        if fault == "rank-1-starves" and is_late and rank == 1:
            batches = iter(queue.Queue().get, None)
        x, y = next(batches)
        if fault == "rank-1-nan" and is_late and rank == 1:
            x = x / 0
        if fault == "rank-1-too-large" and is_late and rank == 1:
            x = x.repeat(2**34, 1)
        if fault == "long-compilation" and step == 2 and rank == 1:
            scene.work(100)
        if rank == 1 and (fault == "slow-device" or (fault == "slows-down" and is_late)):
            net.seconds = 3 * scene.STEP_SECONDS
        if fault == "uneven-lengths":
            net.seconds = jitter.choice([0.2, 0.5, 1, 2.5]) * scene.STEP_SECONDS

        is_held = fault == "accumulation" and step % 4
        with scene.traced(model), model.no_sync() if is_held else contextlib.nullcontext():
            logits = model.module(x) if fault == "bypass" else model(x)
            loss = F.cross_entropy(logits, y)
            loss.backward()
            if fault == "own-all-reduce":
                for parameter in net.parameters():
                    dist.all_reduce(parameter.grad)
            if fault == "chief-clips" and rank == 0:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            if not is_held:
                optimizer.step()
                optimizer.zero_grad()

        if fault == "local-sgd" and step % 32 == 0:
            for parameter in net.parameters():
                dist.all_reduce(parameter.data.div_(2))
        if fault == "chief-logs-images" and rank == 0:
            time.sleep(0.25)
        if fault == "chief-saves" and rank == 0 and step % 100 == 0:
            time.sleep(5)
        if fault == "lone-barrier" and is_late and rank == 0:
            dist.barrier()
        if fault == "long-evaluation-of-chief" and step == scene.FAULT_STEP:
            if rank == 0:
                scene.work(100)
            dist.barrier()
        if step % 50 == 0:
            total = loss.detach().clone()
            dist.all_reduce(total)
            if rank == 0:
                print(f"step {step} loss {total.item() / 2:.4f}", flush=True)
    dist.barrier()  # Gloo's threads can deadlock if the group goes while they still hold a tensor.
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ and os.environ.get("WORLD_SIZE") == "2":
        train(int(os.environ["RANK"]), scene.case())
    else:
        with socket.create_server(("127.0.0.1", 0)) as free:
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free.getsockname()[1]))
        torch.multiprocessing.spawn(train, (scene.case(),), nprocs=2)
