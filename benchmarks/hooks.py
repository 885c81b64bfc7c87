"""The time of a step that is spent in Hostler's hooks: in a plain loop, under a Trainer, and under Lightning.

The hooks are timed from inside one run, since the difference between two runs is far below their noise. The clock is
the thread's CPU time, less what it takes to time a function that does nothing. The models are tiny and log every
10 steps.
"""

import inspect
import json
import tempfile
import time
from pathlib import Path

from measuring import HOSTLER, Row, main, run

STEPS = 1000
LIMITS = {"a plain loop": 100, "Trainer": 200, "Lightning": 200}  # Microseconds.


class Stopwatch:
    """Runs while a hook does, but not while that calls the library's function which it wraps."""

    def __init__(self):
        self.seconds, self._since, self._own_cost = 0.0, None, 0.0
        self.ticks = []  # At each step: the seconds in the hooks so far, and in all.
        nothing = self.timed(lambda: None)
        for _ in range(10_000):
            nothing()
        self._own_cost = self.seconds / 10_000

    def tick(self):
        self.ticks.append((self.seconds, time.thread_time()))

    def _switch(self, runs):
        was_running = self._since is not None
        if runs and not was_running:
            self._since = time.thread_time()
        elif was_running and not runs:
            self.seconds, self._since = self.seconds + time.thread_time() - self._since - self._own_cost, None
        return was_running

    def timed(self, function, runs=True, wraps=False):
        def call(*args, **kwargs):
            if wraps:
                args = (args[0], self.timed(args[1], runs=False), *args[2:])
            before = self._switch(runs)
            try:
                return function(*args, **kwargs)
            finally:
                self._switch(before)

        return call

    def time_methods(self, *owners):
        for owner in owners:
            for name, method in list(vars(owner).items()):
                if inspect.isfunction(method):
                    setattr(owner, name, self.timed(method, wraps="original" in inspect.signature(method).parameters))


def _layers():
    import torch

    return torch.nn.Sequential(torch.nn.Linear(784, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))


def _loader():
    import torch

    return torch.utils.data.DataLoader(torch.rand(32 * STEPS, 784), batch_size=32)


def _plain(watch):
    import torch

    model = _layers()
    optimizer = torch.optim.Adam(model.parameters())
    for x in _loader():
        watch.tick()
        optimizer.zero_grad()
        (model(x)[:, 0] - x[:, 0]).pow(2).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def _trainer(watch):
    import torch
    import transformers as hf

    from hostler._core.integrations import transformers as hooks

    class Clock(hf.TrainerCallback):
        def on_step_end(self, *_, **__):
            watch.tick()

    watch.time_methods(hooks._Callback, hooks._Loop, hooks.HostlerMetricsCallback)
    model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=256, n_embd=32, n_layer=1, n_head=2))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(256, (8 * STEPS, 32))]
    args = hf.TrainingArguments("out", max_steps=STEPS, logging_steps=10, save_strategy="no", disable_tqdm=True)
    hf.Trainer(model, args, train_dataset=data, callbacks=[Clock]).train()


def _lightning(watch):
    import lightning
    import torch

    from hostler._core.integrations import lightning as hooks

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = _layers()

        def training_step(self, x, _):
            watch.tick()
            self.log("loss", loss := (self.layers(x)[:, 0] - x[:, 0]).pow(2).mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    watch.time_methods(hooks._Fit)
    hooks.capture_from_trainer = watch.timed(hooks.capture_from_trainer)
    trainer = lightning.Trainer(max_epochs=1, logger=False, log_every_n_steps=10, enable_progress_bar=False)
    trainer.fit(Model(), _loader())


def measure(library: str):
    """Return the microseconds of a step in the hooks, and in all."""
    from hostler._core.integrations import data_order
    from hostler._core.integrations.loop import torch as hooks

    watch = Stopwatch()
    hooks._observe = watch.timed(hooks._observe)
    data_order.DataOrder.before_batch = watch.timed(data_order.DataOrder.before_batch)
    {"a plain loop": _plain, "Trainer": _trainer, "Lightning": _lightning}[library](watch)
    ticks = watch.ticks[1:]  # The first step has the hooks' set-up.
    return [1e6 * (last - first) / (len(ticks) - 1) for first, last in zip(ticks[0], ticks[-1], strict=True)]


def _row(library, repeats):
    with tempfile.TemporaryDirectory() as scratch:
        command = (HOSTLER, "run", "--json", "--env=OMP_NUM_THREADS=1", f"{Path(__file__).resolve()}:measure")
        results = [json.loads(run(*command, f"--library={library}", cwd=scratch))["result"] for _ in range(repeats)]
    hooks, step = sorted(results)[len(results) // 2]
    return [Row(f"{library}: a step's time in the hooks", hooks, "µs", "the step", step, under=LIMITS[library])]


def plain(repeats):
    return _row("a plain loop", repeats)


def trainer(repeats):
    return _row("Trainer", repeats)


def lightning(repeats):
    return _row("Lightning", repeats)


if __name__ == "__main__":
    main(__doc__, plain, trainer, lightning)
