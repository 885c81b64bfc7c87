"""The same in JAX."""

import argparse

import jax

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.01)
lr = parser.parse_args().lr
x = jax.random.normal(jax.random.key(0), (32, 8))
step = jax.jit(jax.value_and_grad(lambda weights: ((x @ weights - x.sum(1)) ** 2).mean()))
weights = jax.numpy.zeros(8)
for _ in range(100):
    loss, gradient = step(weights)
    weights -= lr * gradient
assert loss.device.platform == "gpu"
print(f"score: {loss.item()!r}")
