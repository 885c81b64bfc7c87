"""Random graphs of objects: one that is restored halfway into a new copy must end as one that is left alone."""

import collections
import functools
import itertools
import pickle
import random
import sys
import types

import numpy as np
import torch

from hostler._core.resumable.state import memory, parts, pickled
from hostler._core.resumable.state.capturing import Capture
from hostler._core.resumable.state.restoring import Contents, Restoration

pickled.LONG = 6
parts.users_modules = lambda: {"__main__": globals()}


class Plain:
    def __getstate__(self):
        return {}

    def counts(self, limit):
        self.__hidden = 0
        for outer in range(limit):
            inner = 0
            while inner < 3:
                inner += 1
                if inner == 2:
                    continue
                try:
                    self.__hidden += 1
                    yield outer, inner, self.__hidden
                finally:
                    limit += 1
            else:
                yield limit


class Slotted:
    __slots__ = ("item", "unset")


class Child(Plain):
    def counts(self, limit):
        def scaled(value):
            return value, limit

        for each in super().counts(limit):
            limit += 1
            yield scaled(each)
        try:
            next(iter(()))
        except StopIteration:
            yield "last"
        yield from (scaled(each) for each in "abc" if each != "b")


def counter():
    count = 0

    def add():
        nonlocal count
        count += 1
        return count

    return add


ITERATORS = [
    lambda: Plain().counts(2),
    lambda: Child().counts(1),
    lambda: enumerate(zip(itertools.cycle("xyz"), range(9), strict=False)),
    lambda: iter(counter(), 7),
    lambda: map(functools.partial(pow, 2), reversed([1, 2, 3, 4])),
    lambda: iter(np.random.default_rng(0).random, None),
    lambda: iter(random.Random(0).random, None),
]


def change(pool, draw):
    """Do one random thing to the pool, and return what can be seen of it."""
    one, other, number = draw.choice(pool), draw.choice(pool), draw.randrange(100)
    match draw.randrange(8):
        case 0:
            kinds = [list, dict, collections.OrderedDict, collections.deque, Plain, Slotted, types.SimpleNamespace]
            pool.append(draw.choice([*kinds, lambda: np.zeros(8, "float32"), lambda: torch.zeros(8)])())
        case 1:
            pool.append(draw.choice(ITERATORS)())
        case 2 if isinstance(one, np.ndarray | torch.Tensor) and len(one) > 1:
            pool.append(
                draw.choice([one[1:], one[::2], one.numpy() if torch.is_tensor(one) else torch.from_numpy(one)])
            )
        case 3 if len(pool) > 3:
            place = draw.randrange(len(pool))
            if not isinstance(pool[place], np.ndarray | torch.Tensor):  # Views that only a long list holds are copied.
                pool[place] = draw.choice([other, (other, number)])
        case _ if isinstance(one, np.ndarray | torch.Tensor):
            one += number
        case _ if isinstance(one, list | collections.deque):
            one.append(draw.choice([other, number]))
        case _ if isinstance(one, dict):
            one[number % 9] = other
        case _ if hasattr(one, "__next__"):
            return next(one, None)
        case _ if not isinstance(one, tuple):
            one.item = other
    return None


def shown(value, seen):
    if isinstance(value, int):
        return value
    if isinstance(value, tuple):
        return [shown(each, seen) for each in value]
    if id(value) in seen:
        return f"#{seen[id(value)]}"
    seen[id(value)] = len(seen)
    if isinstance(value, np.ndarray | torch.Tensor):
        return value.tolist()
    inner = value.items() if isinstance(value, dict) else value if isinstance(value, list | collections.deque) else ()
    inner = [*inner, *([value.item] if hasattr(value, "item") else [])]
    return "iterator" if hasattr(value, "__next__") else (type(value).__name__, [shown(each, seen) for each in inner])


def restored(pool, live):
    describer = parts.Describer()
    describer.walked.add(id(pool))
    while True:
        capture, walked = Capture(describer).add({"read": {(0, "pool"): pool}}), len(describer.walked)
        try:
            pickles = capture.dumps(capture.pickled)
            break
        except Exception:
            assert len(describer.walked) > walked
    blocks = [b"".join(each.pieces()) for each in capture.blocks]
    contents = Contents(capture.views, lambda number: memory.from_bytes(blocks[number]), pickles)
    graph = pickle.loads(pickle.dumps(capture.graph))
    return Restoration(graph, contents).restore({(0, "pool"): live}, [(0, "pool")])[0, "pool"]


def play(seed, steps, restores=()):
    pool, draw, seen = [[], {}], random.Random(seed), []
    for step in range(steps):
        if step in restores:
            pool = restored(pool, play(seed, 30)[0])
        seen.append(change(pool, draw))
    return pool, seen


for seed in range(int(sys.argv[1])):
    (expected, its_items), (pool, items) = play(seed, 200), play(seed, 200, restores=(60, 90, 150))
    assert items == its_items, seed
    assert shown(pool, {}) == shown(expected, {}), seed
