"""A loop whose tensors pass for a GPU's that is some steps behind. It prints each time that it would have waited."""

import sys

import torch

step, is_training = 0, True


def has_arrived(tensor):
    return getattr(tensor, "host_step", step) <= step - 3


def watched(name):
    original = getattr(torch.Tensor, name)

    def read(self, *args):
        if is_training and not has_arrived(self):
            print(f"waited in {name}, from {sys._getframe(1).f_code.co_name}")
        return original(self, *args)

    return read


class Event:
    def record(self, _stream):
        self.step = step

    def query(self):
        return self.step <= step - 3

    def synchronize(self):
        if is_training and not self.query():
            print("waited for an event")


def empty(*args, pin_memory=False, original=torch.empty, **kwargs):
    tensor = original(*args, **kwargs)
    if pin_memory:
        tensor.host_step = step
    return tensor


torch.manual_seed(0)
model, x = torch.nn.Linear(4, 1), torch.randn(8, 4)
optimizer, losses = torch.optim.SGD(model.parameters(), 0.01, foreach=False), []
for name in ("item", "tolist", "numpy", "cpu", "__float__", "__int__", "__bool__"):
    setattr(torch.Tensor, name, watched(name))
torch.Tensor.is_cuda, torch.Tensor.is_cpu = True, False
torch.empty, torch.cuda.Event, torch.cuda.current_stream = empty, Event, lambda device: None

for step in range(1, 81):
    loss = (model(x) - 1).square().mean()
    optimizer.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=False)
    optimizer.step()
    losses.append(loss.detach())
    if step % 20 == 0:  # An optimizer that comes and goes.
        torch.optim.SGD(model.parameters(), 0.0, foreach=False).step()
    if step == 80:
        loss.item()  # To show that a wait is seen.
is_training = False
print(*(each.item() for each in losses))
