"""Keras's `fit` on TensorFlow."""

import numpy as np
import scene
import tensorflow as tf

case = scene.case()
generator = np.random.default_rng(0)
x = generator.normal(size=(800, 16)).astype("float32")
y = x[:, :4].argmax(1)


class Device(tf.keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        scene.compute()


def schedule(epoch, rate):
    if epoch == 2:
        scene.fault_begins()
    return 1000 * rate if case == "keras-growing-rate" and epoch == 2 else rate


tf.keras.utils.set_random_seed(0)
model = tf.keras.Sequential([tf.keras.layers.Dense(32, "relu"), tf.keras.layers.Dense(4)])
model.compile(tf.keras.optimizers.Adam(3e-3), tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True))
callbacks = [Device(), tf.keras.callbacks.LearningRateScheduler(schedule)]
model.fit(x, y, batch_size=16, epochs=scene.STEPS // 50, callbacks=callbacks, verbose=2)
