"""Two Trainers, of which the second goes on from the first one's weights."""

import argparse
import json
from pathlib import Path

import noisy_data
import torch
from faults import at_step
from transformers import Trainer, TrainerCallback, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--first-rate", type=float, default=0.02)
parser.add_argument("--alpha", type=float, default=1.0)
parser.add_argument("--noise", type=float, default=0.0)
options = parser.parse_args()


class Model(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).pow(2).mean()}


class Weighted(Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs)["loss"] ** options.alpha


class Faults(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        at_step(f"{args.output_dir}-{state.global_step}")


torch.manual_seed(0)
model, settings = Model(3, 1), {"max_steps": 8, "save_steps": 2, "save_total_limit": 1, "use_cpu": True}
settings |= {"disable_tqdm": True, "report_to": "none"}
data = [noisy_data.example(index) for index in range(64)]
Trainer(model, TrainingArguments("first", learning_rate=options.first_rate, **settings), train_dataset=data).train()
data[33] = noisy_data.example(33, options.noise)
Weighted(model, TrainingArguments("second", learning_rate=0.01, **settings), None, data, callbacks=[Faults]).train()
Path("result.json").write_text(json.dumps([each.tolist() for each in model.parameters()]))
