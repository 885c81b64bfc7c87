"""A JAX loop that logs its loss."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import scene

import hostler

case = scene.case()
generator = np.random.default_rng(0)
truth, weights = generator.normal(size=16), jnp.zeros(16)


@jax.jit
def update(weights, x, y, rate):
    loss, slope = jax.value_and_grad(lambda weights: jnp.mean((x @ weights - y) ** 2))(weights)
    return weights - rate * slope, loss


for step in range(scene.STEPS):
    scene.compute()
    is_late = step >= scene.FAULT_STEP
    if is_late:
        scene.fault_begins()
    x = generator.normal(size=(32, 16))
    y = x @ truth + generator.normal(size=32)
    weights, loss = update(weights, x, y, 5.0 if case == "jax-high-rate" and is_late else 0.02)
    if case == "jax-stuck" and is_late:
        threading.Event().wait()
    if step % 10 == 0:
        hostler.log(step=step, loss=float(loss))
