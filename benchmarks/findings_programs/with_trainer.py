"""Transformers' Trainer."""

import scene
import torch
import torch.nn.functional as F
from parts import Net, Points
from transformers import Trainer, TrainingArguments

case = scene.case()


class Model(Net):
    calls = 0

    def forward(self, x, labels):
        self.calls += 1
        if case != "trainer-masked-labels" or self.calls >= scene.FAULT_STEP:
            scene.fault_begins()
        logits = super().forward(x)
        if case == "trainer-masked-labels" and self.calls >= scene.FAULT_STEP:
            labels = torch.full_like(labels, -100)
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


def collate(samples):
    x, labels = torch.utils.data.default_collate(samples)
    return {"x": x, "labels": labels}


model = Model()
arguments = TrainingArguments(
    f"out-{case}",
    max_steps=scene.STEPS // 2,
    gradient_accumulation_steps=2,
    learning_rate=3e-3,
    warmup_steps=20,
    logging_steps=25,
    eval_strategy="steps",
    eval_steps=100,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
    use_cpu=True,
)
Trainer(
    model,
    arguments,
    collate,
    Points(seconds=0.04 if case == "trainer-starved" else 0),
    Points(80),
    optimizers=(torch.optim.AdamW(Model().parameters()) if case == "trainer-other-model" else None, None),
).train()
