"""Twelve steps in one of many styles. The chief prints each step's loss, and then its weights."""

import contextlib
import json
import os
import sys

import torch
import torch.distributed as dist

STEPS = 12
losses = []


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 2))

    def forward(self, x):
        return {"loss": (self.layers(x).float() - x[:, :2]).square().mean()}


def noted(loss):
    losses.append(loss.item() / 2)
    return loss


def plain(model, optimizer, loader, style):
    inner = model
    if style == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    elif style == "compiled":
        model = torch.compile(model, backend="aot_eager", fullgraph=True)
    other = torch.optim.SGD([extra := torch.nn.Parameter(torch.ones(1))], 0.25)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, enabled=style == "float16")
    for index, batch in enumerate(loader):
        is_held = style == "ddp" and index % 2 == 0
        with model.no_sync() if is_held else contextlib.nullcontext():
            with torch.autocast("cpu", torch.float16, enabled=style == "float16"):
                loss = noted(model(**batch)["loss"]) / 2
            scaler.scale(loss).backward()
        if index % 2:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(inner.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if style == "two-optimizers":
                extra.square().sum().backward()
                other.step()
                other.zero_grad()


def with_accelerate(model, optimizer, loader, _style):
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(noted(model(**batch)["loss"]))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


def with_trainer(model, optimizer, loader, _style):
    import transformers

    model.register_forward_hook(lambda _, __, output: losses.append(output["loss"].item() / 2))
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "lr_scheduler_type": "constant"}
    arguments = transformers.TrainingArguments("out", num_train_epochs=1, save_strategy="no", use_cpu=True, **options)
    transformers.Trainer(model, arguments, train_dataset=loader.dataset, optimizers=(optimizer, None)).train()


def with_lightning(model, optimizer, loader, _style):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch, _):
            return noted(self.model(**batch)["loss"])

        def configure_optimizers(self):
            return optimizer

    module = Module()
    module.model = model
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0, "enable_checkpointing": False, "logger": False}
    lightning.Trainer(max_epochs=1, enable_progress_bar=False, **options).fit(module, loader)


def train(style):
    rank = int(os.environ.get("RANK", 0))
    torch.manual_seed(0)
    model = Model()
    if style in ("ddp", "fsdp"):
        dist.init_process_group("gloo")
    if style == "fsdp":
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    rows = torch.randn(8 * STEPS, 4, generator=torch.Generator().manual_seed(rank))
    loader = torch.utils.data.DataLoader([{"x": row} for row in rows], 4, shuffle=True)
    globals().get(f"with_{style}", plain)(model, torch.optim.AdamW(model.parameters(), 0.01), loader, style)
    weights = [getattr(each, "full_tensor", each.detach)().tolist() for each in model.parameters()]
    if rank == 0:
        print(json.dumps([[sum(losses[2 * step : 2 * step + 2]) for step in range(STEPS)], weights]))
    if dist.is_initialized():
        dist.barrier()


if __name__ == "__main__":
    train(sys.argv[1])
