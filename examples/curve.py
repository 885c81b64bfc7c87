"""Fit a curve by gradient descent, with NumPy alone: `hostler run examples/curve.py:fit --lr 1`."""

import time

import numpy as np

import hostler


def fit(lr: float = 0.1, degree: int = 3, epochs: int = 30, pause: float = 0.0) -> float:
    x = np.linspace(-1, 1, 200)
    features, y = np.polynomial.legendre.legvander(x, degree), np.sin(5 * x)
    state = hostler.restore() or {"epoch": 0, "weights": np.zeros(degree + 1)}
    weights = state["weights"]
    for epoch in range(state["epoch"], epochs):
        errors = features @ weights - y
        weights = weights - lr * features.T @ errors / len(x)
        hostler.log(step=epoch, loss=np.mean(errors**2))
        hostler.checkpoint({"epoch": epoch + 1, "weights": weights}, step=epoch)
        if hostler.should_stop():
            break
        time.sleep(pause)
    return float(np.mean((features @ weights - y) ** 2))
