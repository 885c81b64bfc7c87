"""An ordinary PyTorch script. It has no checkpoint code, and does not import Hostler."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.02)
parser.add_argument("--epochs", type=int, default=30)
args = parser.parse_args()

torch.manual_seed(0)
x = torch.randn(4000, 8)
y = x.sin().sum(1, keepdim=True)
loader = DataLoader(TensorDataset(x[:3200], y[:3200]), batch_size=32, shuffle=True)
model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 1))
optimizer = torch.optim.SGD(model.parameters(), args.lr)
for _ in range(args.epochs):
    for inputs, targets in loader:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
with torch.no_grad():
    print(f"val_loss: {nn.functional.mse_loss(model(x[3200:]), y[3200:]):.6f}")
