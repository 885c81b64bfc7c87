"""A compiled model whose helper has a loop that is rewritten, a scripted one, and a figure that grows."""

import interruptions
import matplotlib.pyplot as plt
import torch
from torch import nn


def update(x):
    return x.tanh() + 1


def refine(x):
    for _ in range(2):
        x = update(x)
    return x


class Net(nn.Linear):
    def forward(self, x):
        return refine(super().forward(x))


first = torch.compile(Net(4, 4), backend="eager", fullgraph=True)
second = torch.jit.script(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1)))
optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], 0.01, momentum=0.5)
for step in range(32):
    optimizer.zero_grad()
    (loss := second(first(torch.randn(8, 4))).square().mean()).backward()
    optimizer.step()
    if step % 8 == 0:
        plt.scatter(step, loss.item())
plt.savefig("losses.png")
interruptions.finish(first, second)
