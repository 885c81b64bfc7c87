"""Data for PyTorch whose loading is random in one of several ways."""

import random

import torch

_own = random.Random(1)


def example(index, noise=0.0):
    x = torch.tensor([index % 5, index % 3, index % 7]) / 4 + noise
    return {"x": x, "labels": x[:1] - 2 * x[1:2]}


class Indexed(torch.utils.data.Dataset):
    def __init__(self, length, noise):
        self.length, self.noise = length, noise

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.noise == "global":
            return example(index, 0.1 * torch.rand(3) + 0.1 * random.random())
        return example(index, 0.1 * _own.random() if self.noise == "own" else 0.0)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        for index in _own.sample(range(self.length), self.length):
            yield example(index)


def make(length, noise):
    return Stream(length) if noise == "stream" else Indexed(length, noise)
