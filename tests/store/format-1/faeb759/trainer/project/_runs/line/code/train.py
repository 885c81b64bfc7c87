import os
import time
from pathlib import Path

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments


class Line(torch.nn.Linear):
    def forward(self, x):
        return {"loss": ((super().forward(x) - 3 * x) ** 2).mean()}


class Pause(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if os.environ.get("PAUSE_AT") == str(state.global_step):
            Path("paused").touch()
            while Path("paused").exists():
                time.sleep(0.05)


torch.manual_seed(0)
quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": "none"}
steps = {"max_steps": 9, "logging_steps": 1, "save_steps": 4, "save_total_limit": 1}
arguments = TrainingArguments("out", learning_rate=0.1, per_device_train_batch_size=2, **quiet, **steps)
data = [{"x": torch.tensor([index / 8])} for index in range(8)]
trainer = Trainer(Line(1, 1), arguments, train_dataset=data, callbacks=[Pause])
trainer.train()
print("weights", *(each.item() for each in trainer.model.parameters()))
