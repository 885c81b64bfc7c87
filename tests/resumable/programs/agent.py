"""A class with a `while` loop, a replay buffer, a simulator in Python, two optimizers and a scaler."""

import collections
import dataclasses
import enum
import functools
import random
import threading
import weakref

import interruptions
import numpy as np
import torch
from torch import nn

Transition = collections.namedtuple("Transition", "state reward")


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


@dataclasses.dataclass(frozen=True)
class Key:
    cell: int


@functools.lru_cache(maxsize=2)
def bonus(cell, scale=1):
    return random.random() * scale


class World:
    made = 0

    def __init__(self):
        self.generator, self.state = np.random.default_rng(), np.zeros(4, "float32")
        self.first_two = self.state[:2]

    def move(self, action):
        World.made += 1
        self.state *= 0.9
        self.first_two += action + self.generator.normal()
        return self.state.copy(), float(self.state.sum())


class Agent:
    def __init__(self):
        self.actor, self.critic, self.world = nn.Linear(4, 1), nn.Linear(4, 1), World()
        self.optimizers = [torch.optim.RMSprop(each.parameters()) for each in (self.actor, self.critic)]
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=3)
        self.memory, self.visits = collections.deque(maxlen=1500), collections.defaultdict(int)
        self.frames, self.random = np.zeros((40_000, 4), "float32"), random.Random(1)
        self.noise, self.phase = torch.Generator().manual_seed(2), Phase.EARLY
        self.sums = {}
        self.own, self.uses = threading.local(), weakref.WeakKeyDictionary({self.actor: 0})

    def learn(self):
        self.own.lessons, self.uses[self.actor] = getattr(self.own, "lessons", 0) + 1, self.uses[self.actor] + 2
        batch = self.random.sample(self.memory, 8)
        states, rewards = torch.tensor(np.stack([each.state for each in batch])), [each.reward for each in batch]
        for net, optimizer in zip((self.actor, self.critic), self.optimizers, strict=True):
            optimizer.zero_grad()
            self.scaler.scale((net(states)[:, 0] - torch.tensor(rewards)).square().mean()).backward()
            self.scaler.step(optimizer)
            self.sums[id(net)] = self.sums.get(id(net), 0) + bonus(0) + bonus(len(self.memory) // 900, scale=2)
        self.scaler.update()

    def run(self):
        state, moves = self.world.state, 0
        while True:
            action = self.actor(torch.from_numpy(state)).tanh() + torch.randn(1, generator=self.noise)
            state, reward = self.world.move(action.item())
            self.memory.append(Transition(state, reward))
            self.frames[moves * 7] = state
            self.visits[Key(int(reward))] += self.phase.value
            moves += 1
            if moves % 100 == 0:
                self.learn()
                self.phase = Phase.LATE if moves > 500 else self.phase
            if moves == 2000:
                return moves, reward


agent = Agent()
outcome = agent.run()
interruptions.finish(
    agent.actor,
    agent.critic,
    outcome,
    World.made,
    dict(agent.visits),
    agent.frames.sum(),
    list(agent.sums.values()),
    agent.own.lessons,
    agent.uses[agent.actor],
)
