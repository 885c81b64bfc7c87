"""Functions, a loader, a schedule, an average, an open log, and a best model in a folder named by the time."""

import argparse
import copy
import csv
import datetime
import logging
import os
import random
from multiprocessing import Pool

import interruptions
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

import hostler

seen = 0


def train(model, average, loader, optimizer, schedule, table, epoch):
    global seen
    assert Pool  # It is a method of an object that belongs to the process.
    model.train()
    total = 0.0
    for number, (x, y) in enumerate(tqdm(loader)):
        loss = nn.functional.mse_loss(model(x + np.random.normal() * random.random()), y) / 2
        loss.backward()
        total, seen = total + loss, seen + len(x)
        if number % 2:
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            for own, theirs in zip(average.parameters(), model.parameters(), strict=True):
                own.data.lerp_(theirs.data, 0.1)
            table.writerow([epoch, number, loss.item()])
            hostler.log(loss=loss.item())
    return total.item()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()
    folder = f"out/{datetime.datetime.now():%H%M%S%f}"
    os.makedirs(folder)
    logging.basicConfig(filename=f"{folder}/train.log", level=logging.INFO, format="%(message)s")
    logging.info("begins")
    x = torch.randn(20_000, 8)
    loader = DataLoader(TensorDataset(x[:112], x[:112].sum(1, keepdim=True)), 8, shuffle=True)
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 1))
    average, best, history = copy.deepcopy(model), model, []
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.99**step)
    with open(f"{folder}/steps.csv", "w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["epoch", "batch", "loss"])
        for epoch in range(args.epochs):
            logging.info("epoch %d", epoch)
            if epoch in (1, 3):
                model[0].bias.register_hook(lambda gradient: gradient * 0.5)
                model[3].register_forward_hook(lambda module, given, result: result * 0.9)
            history.append(train(model, average, loader, optimizer, schedule, table, epoch))
            with open("history.txt", "a") as lines:
                print(epoch, history[-1], file=lines)
            if history[-1] == min(history):
                best = copy.deepcopy(model)
                torch.save(best.state_dict(), f"{folder}/best.pt")
    interruptions.finish(model, average, best, history, seen)


if __name__ == "__main__":
    main()
