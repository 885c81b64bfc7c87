"""Observes a training from outside its script, and pauses it where the harness wants to interrupt it.

It talks to the harness through files in the folder that `OBSERVER_FOLDER` names, which is new for each attempt:

    plan.json     from the harness: the reference's fingerprints, and the step at which to pause
    steps         a line for each step of rank 0: its number in the reference, and a fingerprint of the weights
    pid-N         one for each process that has taken a step
    paused        the moment has come; the harness answers with `released`, or with a kill
    weights-RANK  written at exit: a digest of each optimizer's parameters, the one that stepped last at the end

It also changes a few libraries, so that the scripts run on a CPU, briefly, reproducibly and with no download.
"""

import atexit
import hashlib
import json
import os
import sys
import time
from pathlib import Path

SLOW_STEPS = 30  # After a signal, so that a script with fast steps does not end before the signal has reached it.


def digest(parameters, first=None):
    import torch

    summary = hashlib.sha1()
    for parameter in parameters:
        summary.update(parameter.detach().reshape(-1)[:first].contiguous().view(torch.uint8).numpy())
    return summary.hexdigest()[:16]


class Observer:
    def __init__(self, folder):
        self.folder = folder
        self.plan = json.loads((folder / "plan.json").read_text())
        self.trained = {}  # Each optimizer's parameters, or the model's if there is no optimizer.
        self.model = None
        self.step = 0
        self.is_due = False
        self.has_paused = False
        self.steps_since_due = 0
        self.writes_to_let_pass = self.plan["writes_to_let_pass"]

    def after_step(self, optimizer, args, kwargs):
        self.record(optimizer, [parameter for group in optimizer.param_groups for parameter in group["params"]])

    def before_forward(self, module, args):
        """Count the outermost module's passes, for a script that updates its weights by hand."""
        import torch

        if self.model is None:
            self.model = module
        if module is self.model and module.training and torch.is_grad_enabled():
            self.record(module, list(module.parameters()))

    def record(self, owner, parameters):
        if not self.trained:
            (self.folder / f"pid-{os.getpid()}").touch()
            atexit.register(self.write_weights)
        self.trained.pop(owner, None)
        self.trained[owner] = parameters
        if os.environ.get("RANK", "0") != "0":
            return
        fingerprint = digest(parameters[:: max(len(parameters) // 8, 1)], first=256)
        self.step = self.number_of(fingerprint)
        with open(self.folder / "steps", "a") as file:
            file.write(f"{self.step} {fingerprint}\n")
        if self.plan["pause_at"] is not None and (self.is_due or self.step >= self.plan["pause_at"]):
            self.interrupt()

    def number_of(self, fingerprint):
        """Return the number of this step in the reference. A resumed process does not begin at 1."""
        reference = self.plan["reference"]
        if reference[self.step : self.step + 1] != [fingerprint] and fingerprint in reference:
            return reference.index(fingerprint) + 1
        return self.step + 1

    def interrupt(self):
        self.is_due = True
        self.steps_since_due += 1
        if not self.has_paused and self.steps_since_due > self.plan["steps_to_wait_for_a_save"]:
            self.pause()
        elif self.has_paused and self.steps_since_due <= SLOW_STEPS:
            time.sleep(0.1)

    def pause(self):
        self.has_paused = True
        (self.folder / "paused").touch()
        while not (self.folder / "released").exists() and self.folder.exists():
            time.sleep(0.01)

    def audit(self, event, arguments):
        """Refuse downloads, and pause a save after some of its writes, or at the latest before its commit."""
        if event == "http.client.connect" and arguments[1] not in ("localhost", "127.0.0.1", "::1"):
            raise OSError(f"the benchmark allows no connection to {arguments[1]}")
        if event not in ("open", "os.rename") or not self.is_due or self.has_paused:
            return
        path = str(arguments[0])
        if "library-checkpoints" not in path or ".draft-" not in path:
            return
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            self.writes_to_let_pass -= 1
        if event == "os.rename" or self.writes_to_let_pass < 0:
            self.pause()

    def write_weights(self):
        digests = [digest(parameters) for parameters in self.trained.values()]
        (self.folder / f"weights-{os.environ.get('RANK', '0')}").write_text(json.dumps(digests))

    def attach(self, optimizer_module):
        if self.plan["has_optimizer"]:
            optimizer_module.register_optimizer_step_post_hook(self.after_step)
        else:
            sys.modules["torch.nn.modules.module"].register_module_forward_pre_hook(before_forward)


def before_forward(module, args):
    """A method would not do as this hook: a resume would restore its observer, with the earlier attempt's folder."""
    observer.before_forward(module, args)


def declare_native_operators(extension):
    """PyPI's torchvision cannot load its native part beside a CPU build of PyTorch, but needs these names."""
    import torch

    if not extension._has_ops():
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")


def accept_any_cifar(cifar):
    cifar.check_integrity = lambda path, md5=None: os.path.isfile(path)


def name_event_files_by_process(writers):
    """tensorboardX names a file by the second, so two ranks would overwrite each other's in some runs."""
    original = writers.EventsWriter.__init__

    def initialize(self, file_prefix, filename_suffix=""):
        original(self, file_prefix, f"{filename_suffix}.{os.getpid()}")

    writers.EventsWriter.__init__ = initialize


def lower_reward_threshold(gymnasium):
    """Some scripts have no option for their length, and train until CartPole counts as solved."""
    if threshold := os.environ.get("CARTPOLE_THRESHOLD"):
        gymnasium.registry["CartPole-v1"].reward_threshold = float(threshold)


class AfterImport:
    """An import hook that calls a function with a module, once that has been executed."""

    def __init__(self, actions):
        self.actions = actions

    def find_spec(self, name, path=None, target=None):
        if name not in self.actions:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module):
                execute(module)
                self.actions[name](module)

            spec.loader.exec_module = execute_and_act
        return spec


def install():
    global observer
    observer = Observer(Path(os.environ["OBSERVER_FOLDER"]))
    sys.addaudithook(observer.audit)
    actions = {
        "torch.optim.optimizer": observer.attach,
        "torchvision.extension": declare_native_operators,
        "torchvision.datasets.cifar": accept_any_cifar,
        "tensorboardX.event_file_writer": name_event_files_by_process,
        "gymnasium": lower_reward_threshold,
    }
    sys.meta_path.insert(0, AfterImport(actions))
