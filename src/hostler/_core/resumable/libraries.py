"""The state that libraries keep outside any variable: random generators, PyTorch's modes, and pyplot's figures."""

from __future__ import annotations

import os
import random
import sys
from typing import Any

from hostler._core.integrations import generators
from hostler._core.resumable.state.nodes import Root, UnsavableError

FIGURES: Root = ("", "pyplot's figures")
_SIMULATORS = ("pybullet", "isaacgym", "horovod.torch")

_entropy = random.Random()


def pin_entropy(seed: str) -> None:
    """Have `numpy.random.default_rng()` draw the same in each attempt. A fork must not draw what its parent does."""
    module, pid = sys.modules["numpy.random.bit_generator"], os.getpid()
    if usual := getattr(module, "randbits", None):
        _entropy.seed(seed)
        vars(module)["randbits"] = lambda bits: _entropy.getrandbits(bits) if os.getpid() == pid else usual(bits)


def state() -> dict[str, Any]:
    if used := [name for name in _SIMULATORS if name in sys.modules]:
        raise UnsavableError(f"{used[0]} keeps its state in native code")
    torch, states = sys.modules["torch"], generators.all_states()
    for name, each in states.items():  # As lists, since pickling a tensor calls `torch.save`, which code may replace.
        states[name] = bytes(each.tolist()) if isinstance(each, torch.Tensor) else each
    modes = torch.is_grad_enabled(), torch.get_default_dtype()
    return {"generators": states, "entropy": _entropy.getstate(), "modes": modes}


def restore(saved: dict[str, Any]) -> None:
    torch = sys.modules["torch"]
    generators.restore(
        {
            name: torch.tensor(list(each), dtype=torch.uint8, device="cpu") if isinstance(each, bytes) else each
            for name, each in saved["generators"].items()
        }
    )
    _entropy.setstate(saved["entropy"])
    torch.set_grad_enabled(saved["modes"][0])
    torch.set_default_dtype(saved["modes"][1])


def figures() -> dict[Root, Any]:
    """Return pyplot's open figures as a variable, the current one last. Unpickling gives them back to pyplot."""
    helpers = sys.modules.get("matplotlib._pylab_helpers")
    found = [each.canvas.figure for each in helpers.Gcf.figs.values()] if helpers else []
    return {FIGURES: found} if found else {}


def close_figures() -> None:
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")
