"""DDP, with a sampler for each rank, several buckets, and a log that all ranks add to."""

import interruptions
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
torch.manual_seed(0)
data = torch.randn(240, 8)
layers = [nn.Linear(8, 200), nn.BatchNorm1d(200), nn.Dropout(0.1), nn.Linear(200, 200), nn.Linear(200, 1)]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers), bucket_cap_mb=0.01)
torch.manual_seed(dist.get_rank())
sampler = DistributedSampler(data)
optimizer = torch.optim.AdamW(model.parameters())
for epoch in range(4):
    sampler.set_epoch(epoch)
    for x in DataLoader(data, 240 // 8 // dist.get_world_size(), sampler=sampler):
        optimizer.zero_grad()
        (model(x) - x.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
        with open("steps.log", "a") as file:
            file.write("a step\n")
interruptions.finish(model)
dist.destroy_process_group()
