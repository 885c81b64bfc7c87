"""Keras with shuffled data, dropout, a schedule and early stopping, which ends it at step 24 of 54."""

import argparse
import contextlib
import json
import os
from pathlib import Path

import keras
import numpy as np
from faults import break_at

parser = argparse.ArgumentParser()
parser.add_argument("--data", default="arrays")
parser.add_argument("--lr", type=float, default=0.02)
parser.add_argument("--resumes", action="store_true")
options = parser.parse_args()


class Counting(keras.callbacks.Callback):
    steps = 0

    def on_train_batch_begin(self, batch, logs=None):
        break_at(self.steps)
        self.steps += 1


def batches():
    while True:
        chosen = np.random.choice(len(x), 4)
        yield x[chosen], y[chosen]


scope = contextlib.nullcontext()
if "TF_CONFIG" in os.environ or options.data == "tf.data":
    import tensorflow as tf
if "TF_CONFIG" in os.environ:
    scope = tf.distribute.MultiWorkerMirroredStrategy().scope()
keras.utils.set_random_seed(0)
x = np.random.rand(24, 3).astype("float32")
y = x[:, :1] - 2 * x[:, 1:2]
data = {"x": x, "y": y, "batch_size": 4, "validation_data": (x, y)}
if options.data == "generator":
    data = {"x": batches(), "steps_per_epoch": 6, "validation_data": (x, y)}
elif options.data == "tf.data":
    examples = tf.data.Dataset.from_tensor_slices((x, y))
    data = {"x": examples.shuffle(24).batch(4), "validation_data": examples.batch(12)}
with scope:
    model = keras.Sequential(
        [keras.Input((3,)), keras.layers.Dense(8), keras.layers.Dropout(0.2), keras.layers.Dense(1)]
    )
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(options.lr, 54)), "mse", metrics=["mae"])
decayed, epochs = keras.Variable(1.0), []
callbacks = [
    keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: [epochs.append(epoch), decayed.assign(decayed / 2)]),
    counting := Counting(),
    keras.callbacks.EarlyStopping(min_delta=100, patience=3, restore_best_weights=True),
]
if "TF_CONFIG" not in os.environ:
    callbacks.append(keras.callbacks.ModelCheckpoint("best.weights.h5", save_best_only=True, save_weights_only=True))
callbacks += [keras.callbacks.BackupAndRestore("backup")] if options.resumes else []
history = model.fit(**data, epochs=9, verbose=0, callbacks=callbacks)
break_at("test")
found = {"weights": [each.tolist() for each in model.get_weights()], "history": history.history}
found |= {"steps": counting.steps, "updates": int(model.optimizer.iterations.numpy()), "next draw": np.random.rand()}
found |= {"epochs": epochs, "decayed": float(decayed.numpy())}
if os.environ.get("RANK", "0") == "0":
    Path("result.json").write_text(json.dumps(found | {"objective": min(history.history["val_loss"])}))
