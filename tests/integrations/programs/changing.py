"""The ways in which a script keeps state outside its model. Each of `CHANGES` changes one, and `summary` reads all."""

import argparse
import collections
import copy
import dataclasses
import datetime
import enum
import functools
import itertools
import random
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch.nn import functional


@dataclasses.dataclass(slots=True)
class Record:
    step: int
    path: Path


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


class Meter:
    made = 0

    def __init__(self):
        Meter.made += 1
        self.total = 0.0


class Callback:
    def __init__(self):
        self.counts, self.records, self.meter, self.loss = counts, [], Meter(), functional.mse_loss
        self.average = self.optimizer = self.lock = self.stats = None
        self.is_ready, self.is_new, self.files, self.seen = False, True, {}, [0] * 500
        self.recent = collections.deque([Record(0, Path()), Record(0, Path())], maxlen=2)


class History(list):
    best = 0


def counter():
    calls, draws = 0, random.Random(1)

    def count(step=0, earlier=[]):  # noqa: B006
        nonlocal calls
        calls += step
        earlier += [draws.random()] * bool(step)
        return calls, list(earlier)

    return count


torch.manual_seed(0)
model, teacher = torch.nn.Linear(2, 2), torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
teacher_optimizer = torch.optim.Adam(teacher.parameters())
schedule = torch.optim.lr_scheduler.StepLR(teacher_optimizer, 1, 0.9)
options, phase, total, losses = argparse.Namespace(weight=1.0), Phase.EARLY, 0, []
counts, queue, temperature = np.zeros(50_000), torch.zeros(3), torch.nn.Parameter(torch.ones(1))
curves, by_class = {"losses": losses}, collections.defaultdict(lambda: [0])
table, when, best, weights = pd.DataFrame({"step": [0]}), None, None, None
ids, names = itertools.count(), iter(range(1000))
first = second = None
rows, frame = [{"label": 0} for _ in range(1000)], pd.DataFrame({"loss": np.zeros(1000), "name": ["a"] * 1000})
bank, history, recency = torch.zeros(3000, 64), History(), collections.OrderedDict(a=1, b=2)
callback, count, counted = Callback(), counter(), functools.partial(counter(), 2)


def rebind(step):
    global total, phase, when, queue, weights
    total, phase, when = total + step, Phase.LATE, datetime.date(2020, 1, step % 28 + 1)
    queue, weights = torch.cat([queue[1:], torch.tensor([float(step)])]), model.state_dict()


def rebind_two_names(step):
    global first, second
    if first is None:
        first = second = []
    first.append(step)


def change_in_place(step):
    losses.append(step / 7)
    counts[step * 2 + 1] += 1
    by_class[step % 3][0] += 1
    options.weight *= 0.9
    temperature.data *= 0.9
    table.loc[len(table)] = [step]


def change_few_items(step):
    rows[step + 1]["label"] += 1
    frame.loc[step + 1, "loss" if step % 2 else "name"] = step if step % 2 else "b"
    bank[step + 1, 3] = step
    history.best += step
    recency.move_to_end(next(iter(recency)))
    vars(callback).pop("is_new", None)


def train_teacher(step):
    teacher_optimizer.zero_grad()
    teacher(torch.arange(8.0).view(4, 2) ** (step % 3 + 1)).pow(3).sum().backward()
    teacher_optimizer.step()
    schedule.step()


def average_weights(step):
    global best
    if callback.average is None:
        callback.average = copy.deepcopy(model)
        callback.optimizer = torch.optim.SGD(callback.average.parameters(), 0.1, momentum=0.9)
    callback.optimizer.zero_grad()
    callback.average(torch.full((2,), float(step))).sum().backward()
    callback.optimizer.step()
    best = (step, callback.meter)


def record(step):
    callback.records.append(Record(step, Path(f"{step}.txt")))
    callback.recent.append(Record(step, Path()))
    callback.seen[200 + step] += 1
    callback.loss = functional.l1_loss


def replace_meter(step):
    callback.meter = Meter()
    callback.stats = collections.defaultdict(lambda: collections.defaultdict(lambda: 5))


def measure(step):
    callback.meter.total += step
    if callback.stats is not None:
        callback.stats[step % 2][step % 3] += 1


def use_resources(step):
    if not callback.is_ready:
        callback.lock, callback.is_ready = threading.Lock(), True
    with callback.lock, callback.files.setdefault("lock", threading.Lock()):
        callback.files["uses"] = callback.files.get("uses", 0) + 1


def call_closures(step):
    count(step)
    counted()
    losses.append(next(ids) + next(names))


def train(step):
    model.weight.data += step


CHANGES = [rebind, rebind_two_names, change_in_place, train_teacher, average_weights, record, replace_meter, measure]
CHANGES += [use_resources, call_closures, train, change_few_items]


def summary():
    modules = [each.state_dict() for each in (model, teacher, callback.average) if each is not None]
    tensors = [queue, temperature, *(weights or {}).values(), *(each for one in modules for each in one.values())]
    return {
        "numbers": [total, phase.name, when, options.weight, Meter.made, callback.meter.total, best and best[0]],
        "lists": [losses, curves, first, second, dict(by_class), callback.seen, table["step"].tolist()],
        "arrays": [counts.nonzero()[0].tolist(), callback.counts.sum(), [each.tolist() for each in tensors]],
        "objects": [repr(callback.records), repr(callback.recent), callback.loss.__name__, callback.files.get("uses")],
        "stats": callback.stats and {key: dict(each) for key, each in callback.stats.items()},
        "items": [
            rows,
            frame.to_dict("list"),
            bank.sum().item(),
            history.best,
            [*recency],
            hasattr(callback, "is_new"),
        ],
        "closures": [count(), counted(), next(ids), next(names)],
    }
