"""A short training on a GPU, whose score has every bit of its last loss."""

import argparse

import torch

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.01)
lr = parser.parse_args().lr
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Dropout(0.1), torch.nn.Linear(64, 1)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr)
for _ in range(100):
    x = torch.randn(32, 8, device="cuda")
    optimizer.zero_grad()
    (loss := (model(x) - x.sum(1, keepdim=True)).square().mean()).backward()
    optimizer.step()
print(f"score: {loss.item()!r}")
