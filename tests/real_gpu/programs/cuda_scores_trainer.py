"""The same with Transformers' Trainer."""

import argparse

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.01)
settings = {"max_steps": 20, "save_strategy": "no", "disable_tqdm": True, "report_to": "none", "bf16": True}
arguments = TrainingArguments("out", learning_rate=parser.parse_args().lr, **settings)
torch.manual_seed(0)
data = [{"input_ids": row, "labels": row} for row in (torch.arange(32)[:, None] + torch.arange(8)) % 16]
config = GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=data)
loss = trainer.train().training_loss
assert trainer.model.device.type == "cuda"
print(f"score: {loss!r}")
