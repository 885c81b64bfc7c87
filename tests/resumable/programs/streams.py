"""Endless generators around loaders with workers, which draw their own noise, and a file that is read by lines."""

import itertools

import interruptions
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

jitter = np.random.default_rng(5)


class Noisy(Dataset):
    def __init__(self):
        self.x, self.calls = torch.randn(20_000, 4), 0

    def __len__(self):
        return 36

    def __getitem__(self, index):
        self.calls += 1
        return self.x[index] + torch.randn(4) + jitter.normal() + self.calls / 100


class Counting(IterableDataset):
    def __iter__(self):
        for number in range(10 + 20 * get_worker_info().id):
            yield torch.rand(4) + number / 10


def endless(loader):
    while True:
        yield from loader


def numbers():
    for _ in itertools.count():
        with open("numbers.txt") as file:
            for line in file:
                if line.strip():
                    yield float(line)


def shards():
    for name in itertools.cycle("abc"):
        mapped = np.memmap(name, mode="r")
        for index in range(5):
            yield torch.full([4], mapped[index] / 100)


for letter in "abc":
    np.full(5, ord(letter), "uint8").tofile(letter)
with open("numbers.txt", "w") as written:
    written.writelines(f"{number / 7:<900}\n" for number in range(25))
sources = [
    endless(DataLoader(Noisy(), 4, shuffle=True, num_workers=2)),
    (batch * 2 for _ in itertools.count() for batch in persistent),  # noqa: F821
    endless(DataLoader(Counting(), 4, num_workers=2)),
    shards(),
]
next(sources[-1])
persistent = DataLoader(Noisy(), 4, shuffle=True, num_workers=1, persistent_workers=True)
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
for step, scale in zip(range(32), numbers(), strict=False):
    optimizer.zero_grad()
    (sum(model(next(each)).square().mean() for each in sources) * scale / (step + 1)).backward()
    optimizer.step()
interruptions.finish(model)
