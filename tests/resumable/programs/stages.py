"""Trainings in turn, with a file between them, and then folds that each make a model."""

import json
import logging
import os
import shutil
import tempfile

import interruptions
import torch
from torch import nn

shutil.rmtree("work", ignore_errors=True)
os.mkdir("work")
number = 0
while os.path.exists(f"exp{number}"):
    number += 1
os.mkdir(f"exp{number}")
os.system("rm -rf work && mkdir work")
x, scratch = torch.randn(64, 4), tempfile.TemporaryDirectory()


def fit(model, steps, name):
    optimizer, rate = torch.optim.Adam(model.parameters()), 0.05

    def set_rate():
        optimizer.param_groups[0]["lr"] = rate

    for step in range(100):
        rate *= 0.9
        set_rate()
        optimizer.zero_grad()
        loss = (model(x[torch.randint(64, (8,))]) - 1).square().mean()
        loss.backward()
        optimizer.step()
        os.environ["STEPS"] = os.environ.get("STEPS", "") + "."
        with open(f"{scratch.name}/losses", "a") as file:
            print(loss.item(), file=file)
        logging.warning("%s %d", name, step)
        if step + 1 == steps:
            torch.save(model.state_dict(), f"work/{name}.pt")
            return loss.item()
    return None


scores = {"first": fit(nn.Linear(4, 1), 8, "first")}
second = nn.Linear(4, 1)
second.load_state_dict(torch.load("work/first.pt"))
os.mkdir("work/folds")
scores["second"] = fit(second, 8, "second")
for fold in range(3):
    os.mkdir(f"work/folds/{fold}")
    model = nn.Sequential(nn.Linear(4, 2 + fold), nn.Linear(2 + fold, 1))
    logging.getLogger().addHandler(logging.FileHandler(f"work/folds/{fold}/log"))
    scores[fold] = fit(model, 7, f"folds/{fold}/model")
    with open("work/scores.tmp", "w") as file:
        json.dump(scores, file)
    os.replace("work/scores.tmp", "work/scores.json")
with open(f"{scratch.name}/losses") as file:
    interruptions.finish(second, model, scores, os.environ["STEPS"], file.read())
