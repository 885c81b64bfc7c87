"""A loop on a GPU with the fault that its argument names. It ends when the test makes the file `enough`."""

import itertools
import os
import sys
import time

import torch

fault = sys.argv[1]
device = "cpu" if fault == "idle-gpu" else "cuda"
model, kept = torch.nn.Linear(64, 4).to(device), []
optimizer = torch.optim.SGD(model.parameters(), 0 if fault == "not-learning" else 0.01)
for step in itertools.count():
    x, labels = torch.randn(32, 64, device=device), torch.zeros(32, dtype=torch.long, device=device)
    if step > 20 and fault == "non-finite":
        x /= 0
    if step > 20 and fault == "bad-label":
        labels += 4
    if step > 20 and fault == "out-of-memory":
        torch.empty(2**40, device=device)
    if fault == "memory-growth":
        kept.append(torch.ones(2**17, device=device))
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(x), labels).backward()
    optimizer.step()
    time.sleep(0.02)
    if os.path.exists("enough"):
        break
