"""A Trainer with shuffled data, dropout, a schedule and early stopping, which ends it at step 24 of 40."""

import argparse
import json
import os
from pathlib import Path

import noisy_data
import torch
from accelerate.state import AcceleratorState, DistributedType, PartialState
from faults import break_at
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

parser = argparse.ArgumentParser()
parser.add_argument("--arguments", type=json.loads, default={})
parser.add_argument("--noise", default="global")
parser.add_argument("--resumes", action="store_true")
parser.add_argument("--sharded", choices=["fsdp", "deepspeed"])
parser.add_argument("--decays", action="store_true")
options = parser.parse_args()
loss_weight, saves = 1.0, []
decays = (1 - step / 100 for step in range(100))


class Model(torch.nn.Sequential):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).pow(2).mean() * (loss_weight if self.training else 1)}


class Counting(TrainerCallback):
    epochs = 0

    def on_train_begin(self, args, state, control, **_):
        self.first_weights = None if options.sharded else model[0].weight.tolist()

    def on_save(self, args, state, control, **_):
        saves.append(state.global_step)

    def on_step_end(self, args, state, control, **_):
        global loss_weight
        loss_weight *= next(decays) if options.decays else 0.9
        break_at(state.global_step)

    def on_evaluate(self, args, state, control, **_):
        # Under FSDP each rank looks for the best checkpoint's folder while another may be making it.
        if options.sharded == "fsdp" and control.should_save:
            os.makedirs(f"out/checkpoint-{state.global_step}", exist_ok=True)

    def on_epoch_end(self, args, state, control, **_):
        self.epochs += 1
        if self.epochs == 1:
            args.max_grad_norm = 0.5


def save_or_break(state, path, *more, save=torch.save, **keywords):
    if str(path).endswith("scheduler.pt"):
        break_at(f"save-{trainer.state.global_step}")
    save(state, path, *more, **keywords)


def allow_fsdp_on_cpus():
    """Accelerate chooses FSDP only for accelerators, although PyTorch's works on CPUs."""
    original = AcceleratorState.__init__

    def initialize(self, *args, fsdp_plugin=None, **keywords):
        original(self, *args, fsdp_plugin=fsdp_plugin, **keywords)
        if fsdp_plugin:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    AcceleratorState.__init__ = initialize


torch.save = save_or_break
torch.manual_seed(0)
model = Model(torch.nn.Linear(3, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
size = int(os.environ.get("WORLD_SIZE", 1))
settings = {"max_steps": 40, "learning_rate": 0.02, "warmup_steps": 3, "per_device_train_batch_size": 2}
settings |= {"gradient_accumulation_steps": 2, "logging_steps": 3, "eval_strategy": "steps", "eval_steps": 4}
settings |= {"save_steps": 4, "save_total_limit": 1, "load_best_model_at_end": True, "metric_for_best_model": "loss"}
settings |= {"use_cpu": True, "disable_tqdm": True, "report_to": "none", "ddp_backend": "gloo" if size > 1 else None}
if options.sharded == "fsdp":
    allow_fsdp_on_cpus()
    settings |= {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}}
elif options.sharded:
    # Accelerate would take DeepSpeed without an accelerator for one process.
    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_CPU)
    config = {"zero_optimization": {"stage": 2}, "zero_allow_untested_optimizer": True}
    config |= dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    settings |= {"deepspeed": config, "use_cpu": False, "optim": "adamw_torch"}
counting = Counting()
trainer = Trainer(
    model,
    TrainingArguments("out", **settings | options.arguments),
    train_dataset=noisy_data.make(22 * size, options.noise),
    eval_dataset=noisy_data.make(4, "none"),
    callbacks=[counting, EarlyStoppingCallback(5, early_stopping_threshold=100)],
)
last = get_last_checkpoint("out") if options.resumes and os.path.isdir("out") else None
outcome = trainer.train(resume_from_checkpoint=last)
break_at("test")
objective = trainer.evaluate(metric_key_prefix="test")["test_loss"]
weights = [getattr(each, "full_tensor", each.detach)().flatten().tolist() for each in model.parameters()]
if trainer.is_world_process_zero():
    found = {"weights": weights, "objective": objective, "steps": outcome.global_step, "epochs": counting.epochs}
    found |= {"train_loss": outcome.training_loss, "best": trainer.state.best_model_checkpoint}
    found |= {"first weights": counting.first_weights, "saves": saves}
    Path("result.json").write_text(json.dumps(found | {"next draw": torch.rand(1).item()}))
