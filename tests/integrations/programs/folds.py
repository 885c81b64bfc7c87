"""Three folds in Keras. Each saves its best weights under the same two names, and loads them after `fit`."""

import json
import os
from pathlib import Path

import keras
import numpy as np
from faults import break_at


class Best(keras.callbacks.Callback):
    loss, average = np.inf, None

    def on_epoch_begin(self, epoch, logs=None):
        break_at(f"{fold}.{epoch}")

    def on_epoch_end(self, epoch, logs=None):
        if logs["loss"] < self.loss:
            self.loss = logs["loss"]
            self.model.save_weights("own.weights.h5")
        self.average = self.average or keras.models.clone_model(self.model)
        pairs = zip(self.average.get_weights(), self.model.get_weights(), strict=True)
        self.average.set_weights([(old + new) / 2 for old, new in pairs])
        mean.update_state(len(self.model.history.history["loss"]) if epoch else 0)


if os.environ.get("MOST_BYTES") and os.environ.get("HOSTLER_WORKER"):
    from hostler._core.integrations.written_files import copies

    copies._MOST_BYTES = int(os.environ["MOST_BYTES"])

x, found, mean = np.random.RandomState(0).randn(16, 4).astype("float32"), [], keras.metrics.Mean()
logs = [keras.callbacks.CSVLogger("all.csv", append=True), keras.callbacks.CSVLogger("last.csv")]
for fold in range(3):
    keras.utils.set_random_seed(fold)
    model, best = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)]), Best()
    model.compile("adam", "mse")
    saving = keras.callbacks.ModelCheckpoint("best.weights.h5", "loss", save_best_only=True, save_weights_only=True)
    model.fit(x, x.sum(1), epochs=3, verbose=0, callbacks=[best, saving, *logs])
    for name in ("best.weights.h5", "own.weights.h5"):
        model.load_weights(name)
        found.append(model.get_weights()[0].tolist())
    found.append(best.average.get_weights()[0].tolist())
    os.remove("own.weights.h5")
    is_new = not os.path.exists("scores.csv")
    with open("scores.csv", "a") as table:
        table.write("fold,loss\n" * is_new + f"{fold},{best.loss}\n")
texts = {name: Path(name).read_text() for name in ("all.csv", "last.csv", "scores.csv")}
Path("result.json").write_text(json.dumps({"weights": found, "mean": float(mean.result()), **texts}))
os.remove("all.csv")
os.remove("scores.csv")
