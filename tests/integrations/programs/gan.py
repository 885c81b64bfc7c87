"""A GAN in Keras on TensorFlow: a model that is never called, with an optimizer of its own and a global one."""

import json
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from faults import break_at


class GAN(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = (keras.Sequential([keras.Input((4,)), keras.layers.Dense(n)]) for n in (4, 1))
        self.rules, self.seed = [keras.optimizers.Adam(0.01)], keras.random.SeedGenerator(1)

    def train_step(self, x):
        with tf.GradientTape(persistent=True) as tape:
            fake = self.critic(self.generator(keras.random.normal(tf.shape(x), seed=self.seed)))
            losses = tf.nn.softplus(fake) + tf.nn.softplus(-self.critic(x)), tf.nn.softplus(-fake)
        for optimizer, part, loss in zip((*self.rules, other), (self.critic, self.generator), losses, strict=True):
            optimizer.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)
        return {"loss": tf.reduce_mean(losses[0])}


def begin_epoch(epoch, logs):
    break_at(epoch)
    samples["noise"].append(keras.random.normal((1,), seed=seed))


keras.utils.set_random_seed(0)
model, other, seed, samples = GAN(), keras.optimizers.Adam(0.01), keras.random.SeedGenerator(2), {"noise": []}
model.compile()
callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=begin_epoch)]
model.fit(np.random.randn(32, 4).astype("float32"), batch_size=8, epochs=4, verbose=0, callbacks=callbacks)
found = [each.numpy().tolist() for each in (*model.weights, *samples["noise"])]
Path("result.json").write_text(json.dumps(found))
