"""A small task and its model, for the PyTorch programs."""

import time

import scene
import torch
from torch import nn


class Points(torch.utils.data.Dataset):
    """Noisy points in four classes. Reading one takes `seconds`."""

    def __init__(self, count=1600, seconds=0.0, seed=0):
        generator = torch.Generator().manual_seed(seed)
        centres = torch.randn(4, 16, generator=generator)
        self.y = torch.randint(4, (count,), generator=generator)
        self.x = centres[self.y] + 1.5 * torch.randn(count, 16, generator=generator)
        self.seconds = seconds

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        if self.seconds:
            time.sleep(self.seconds)
        return self.x[index], self.y[index]


class Net(nn.Module):
    def __init__(self, seconds=scene.STEP_SECONDS):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, 32), nn.ReLU())
        self.head = nn.Linear(32, 4)
        self.seconds = seconds

    def forward(self, x):
        scene.compute(self.seconds)
        return self.head(self.body(x))
