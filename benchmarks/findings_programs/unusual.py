"""Loops that are not one model with one falling loss."""

import collections
import copy
import random

import numpy as np
import scene
import torch
import torch.nn.functional as F
from parts import Net, Points
from torch import nn
from torch.utils.data import DataLoader


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, outputs))


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def gan(case):
    generator, critic = mlp(4, 16), mlp(16, 1)
    for_generator = torch.optim.Adam((critic if case == "gan-wrong-parameters" else generator).parameters(), 2e-4)
    for_critic = torch.optim.Adam(critic.parameters(), 2e-3)
    scene.fault_begins()
    for _ in range(scene.STEPS // 100):
        for index, (real, _) in enumerate(DataLoader(Points(), 16, shuffle=True)):
            scene.compute()
            fake = generator(torch.randn(16, 4))
            if case == "wgan":
                between = (0.5 * (real + fake)).detach().requires_grad_()
                [slope] = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
                penalty = 10 * (slope.norm(dim=1) - 1).square().mean()
                descend(for_critic, critic(fake.detach()).mean() - critic(real).mean() + penalty)
                if index % 5 == 0:
                    descend(for_generator, -critic(fake).mean())
            else:
                descend(for_critic, F.softplus(critic(fake.detach())).mean() + F.softplus(-critic(real)).mean())
                descend(for_generator, F.softplus(-critic(fake)).mean())


def dqn(case):
    """The loss rises as the values do. Each observation has 1 MB, as a stack of frames does."""
    online = mlp(4, 2)
    target, optimizer = copy.deepcopy(online), torch.optim.Adam(online.parameters(), 3e-3)
    memory = {"dqn-deque": collections.deque(maxlen=10_000), "dqn-list": [], "dqn-array": []}[case]
    frames = np.zeros((1000, 1_000_000), np.uint8) if case == "dqn-array" else None
    for step in range(scene.STEPS):
        scene.compute()
        frame = np.full(1_000_000, step % 255, np.uint8)
        if frames is not None:
            frames[step], frame = frame, None
        memory.append((torch.randn(4), float(random.random() < 0.05), frame))
        if case == "dqn-list" and len(memory) > 10_000:
            memory.pop(0)
        if step > 32:
            states, ends, _ = zip(*random.sample(memory, 32), strict=True)
            states = torch.stack(states)
            goal = 1 + 0.99 * (1 - torch.tensor(ends)) * target(states.roll(1, 0)).max(1).values.detach()
            descend(optimizer, F.mse_loss(online(states)[:, 0], goal))
        if step % 10 == 0:
            target.load_state_dict(online.state_dict())


def ppo(_case):
    policy = mlp(4, 3)
    optimizer = torch.optim.Adam(policy.parameters(), 3e-4)
    for iteration, seconds in enumerate([5, 8, 75]):  # Episodes get longer as the agent gets better.
        scene.work(seconds)
        states, returns = torch.randn(256, 4), seconds * torch.rand(256)
        for batch in torch.randperm(256).repeat(4).split(16):
            output = policy(states[batch])
            gain = (output[:, :2].log_softmax(1)[:, 0] * torch.randn(16)).mean()
            descend(optimizer, 0.5 * F.mse_loss(output[:, 2], returns[batch]) - gain)
        print(f"iteration {iteration}", flush=True)


def folds(_case):
    for _ in range(3):
        model, data = Net(), Points(64)
        optimizer = torch.optim.Adam(model.parameters(), 0.02)
        for _ in range(scene.STEPS // 12):
            for x, y in DataLoader(data, 16):
                descend(optimizer, F.cross_entropy(model(x), y))


def rate_finder(_case):
    model, loader = Net(), DataLoader(Points(), 16)
    start, optimizer = copy.deepcopy(model.state_dict()), torch.optim.SGD(model.parameters(), 1e-5)
    for x, y in loader:
        descend(optimizer, F.cross_entropy(model(x), y))
        optimizer.param_groups[0]["lr"] *= 1.18
    model.load_state_dict(start)
    optimizer.param_groups[0]["lr"] = 0.05
    for _ in range(scene.STEPS // 100 - 1):
        for x, y in loader:
            descend(optimizer, F.cross_entropy(model(x), y))


def lbfgs(_case):
    """It converges early, and later steps rightly change nothing."""
    data, model = Points(64), nn.Linear(16, 4)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(data.x), data.y) + model.weight.square().sum()
        loss.backward()
        return loss

    for _ in range(scene.STEPS):
        scene.compute()
        optimizer.step(closure)


def attack(_case):
    """Gradients for the inputs, with no optimizer."""
    model = Net()
    for _ in range(scene.STEPS // 100):
        for x, y in DataLoader(Points(), 16):
            F.cross_entropy(model(x.requires_grad_()), y).backward()
            x.data += 0.1 * x.grad.sign()


def by_hand(_case):
    model = Net()
    for _ in range(scene.STEPS // 100):
        for x, y in DataLoader(Points(), 16):
            model.zero_grad()
            F.cross_entropy(model(x), y).backward()
            for parameter in model.parameters():
                parameter.data.add_(parameter.grad, alpha=-0.05)


def annealed_vae(_case):
    """The weight of the second term grows, and so the loss does."""
    encoder, decoder = mlp(16, 8), mlp(4, 16)
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 1e-2)
    for epoch in range(scene.STEPS // 100):
        for x, _ in DataLoader(Points(), 16, shuffle=True):
            scene.compute()
            mean, log_variance = encoder(x).chunk(2, 1)
            divergence = (mean.square() + log_variance.exp() - 1 - log_variance).mean()
            decoded = decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
            descend(optimizer, F.mse_loss(decoded, x) + epoch * divergence)


if __name__ == "__main__":
    torch.manual_seed(0)
    random.seed(0)
    chosen = scene.case()
    loops = {"gan": gan, "wgan": gan, "dqn": dqn, "ppo": ppo, "folds": folds, "rate": rate_finder, "lbfgs": lbfgs}
    loops |= {"attack": attack, "by": by_hand, "annealed": annealed_vae}
    loops[chosen.split("-")[0]](chosen)
