"""The state that libraries keep outside any variable: random generators, settings, and pyplot's figures."""

from __future__ import annotations

import ctypes
import importlib
import os
import random
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from hostler._core.frameworks.import_hooks import is_within_import
from hostler._core.integrations import generators
from hostler._core.resumable.state.nodes import Root, UnsavableError

SCOPE = ""  # Of its variables.
_LOGGER = "the handlers of the logger "
_SCIPY = "scipy.stats."
_SIMULATORS = ("pybullet", "isaacgym", "horovod.torch")

# With the function that reads each. The one that sets it has its name after `set_`.
_SETTINGS = {
    "grad_enabled": "is_grad_enabled",
    "default_dtype": "get_default_dtype",
    "float32_matmul_precision": "get_float32_matmul_precision",
}
_CUDNN = ("enabled", "benchmark", "deterministic")
_NUMBA_BYTES = 2512  # Of its `rnd_state_t`: a twister and a spare normal value. Its `rnd_get_state` omits the spare.

_entropy = random.Random()
_environment = dict(os.environ)


def note_set_up() -> None:
    """Only the variables that change from now on are saved, since others differ rightly in each attempt."""
    _environment.clear()
    _environment.update(os.environ)


def _settings() -> dict[str, Any]:
    torch, logging, found = sys.modules["torch"], sys.modules["logging"], {}
    for name, read in _SETTINGS.items():
        with suppress(RuntimeError):  # The precision cannot be read if the code has set it in the newer way.
            found[name] = getattr(torch, read)()
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    names = {*_environment, *os.environ}
    return {
        "torch": found,
        "cudnn": {name: getattr(torch.backends.cudnn, name) for name in _CUDNN},
        "printing": dict(vars(torch._tensor_str.PRINT_OPTS)),
        "numpy": numpy.get_printoptions() | {"formatter": None} if (numpy := sys.modules.get("numpy")) else None,
        "plots": dict(dict.items(plots.rcParams), backend=None) if (plots := sys.modules.get("matplotlib")) else None,
        "hooks": {"next_id": torch.utils.hooks.RemovableHandle.next_id},
        "levels": {name: each.level for name, each in loggers.items() if isinstance(each, logging.Logger)},
        "environment": {name: os.environ.get(name) for name in names if os.environ.get(name) != _environment.get(name)},
    }


def _restore_settings(saved: dict[str, Any]) -> None:
    torch, now = sys.modules["torch"], _settings()
    changed = {
        kind: {n: v for n, v in own.items() if (now[kind] or {}).get(n) != v} for kind, own in saved.items() if own
    }
    for name, value in changed.get("torch", {}).items():
        getattr(torch, f"set_{name}")(value)
    for name, value in changed.get("cudnn", {}).items():
        setattr(torch.backends.cudnn, name, value)
    for name, level in changed.get("levels", {}).items():
        sys.modules["logging"].getLogger(name).setLevel(level)
    if changed.get("plots") and (plots := sys.modules.get("matplotlib")):
        plots.rcParams.update({name: each for name, each in changed["plots"].items() if name != "backend"})
    handle = torch.utils.hooks.RemovableHandle  # A new hook must not get the key of one that has been restored.
    handle.next_id = max(handle.next_id, saved["hooks"]["next_id"])
    vars(torch._tensor_str.PRINT_OPTS).update(saved["printing"])
    if options := changed.get("numpy"):
        sys.modules["numpy"].set_printoptions(**options)
    for name, value in saved["environment"].items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})


def pin_entropy(seed: str) -> None:
    """Have `numpy.random.default_rng()` draw the same in each attempt. A fork must not draw what its parent does.

    A library's import draws from a source of its own, since a warm attempt has no such import.
    """
    module, pid = sys.modules["numpy.random.bit_generator"], os.getpid()
    usual: Callable[[int], int] | None = getattr(module, "randbits", None)
    if usual is None:
        return
    _entropy.seed(seed)
    for_imports = random.Random(f"{seed} imports")

    def randbits(bits: int) -> int:
        if os.getpid() != pid:
            return usual(bits)
        return (for_imports if is_within_import() else _entropy).getrandbits(bits)

    vars(module)["randbits"] = randbits


def check() -> None:
    """Raise if a library has state that cannot be read."""
    if used := [name for name in _SIMULATORS if name in sys.modules]:
        raise UnsavableError(f"{used[0]} keeps its state in native code")


def state() -> dict[str, Any]:
    torch, states = sys.modules["torch"], generators.all_states()
    for name, each in states.items():  # As lists, since pickling a tensor calls `torch.save`, which code may replace.
        states[name] = bytes(each.tolist()) if isinstance(each, torch.Tensor) else each
    numba = [ctypes.string_at(each, _NUMBA_BYTES) for each in _numba_generators()]
    return {"generators": states, "numba": numba, "entropy": _entropy.getstate(), "settings": _settings()}


def restore(saved: dict[str, Any]) -> None:
    torch = sys.modules["torch"]
    generators.restore(
        {
            name: torch.tensor(list(each), dtype=torch.uint8, device="cpu") if isinstance(each, bytes) else each
            for name, each in saved["generators"].items()
        }
    )
    if saved.get("numba"):
        importlib.import_module("numba")  # The loop may have imported it.
        for address, own in zip(_numba_generators(), saved["numba"], strict=True):
            ctypes.memmove(address, own, len(own))
    _entropy.setstate(saved["entropy"])
    _restore_settings(saved["settings"])


def _numba_generators() -> list[int]:
    """Return the addresses of the generators that `random` and `numpy.random` stand for in Numba's compiled code."""
    native = sys.modules.get("numba._helperlib")
    return [native.rnd_get_py_state_ptr(), native.rnd_get_np_state_ptr()] if native else []


def variables(names: Collection[str] = ()) -> dict[Root, Any]:
    """Return the objects that the code changes and that only a library holds.

    They are pyplot's figures, the hooks of all modules, SciPy's distributions that have a generator of their own, and
    the handlers of loggers that write a file or are named. Unpickling the figures gives them back to pyplot, and the
    others are restored in place.
    """
    helpers, logging = sys.modules.get("matplotlib._pylab_helpers"), sys.modules["logging"]
    figures = [each.canvas.figure for each in helpers.Gcf.figs.values()] if helpers else []
    found: dict[Root, Any] = {(SCOPE, "pyplot's figures"): figures} if figures else {}
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    loggers = [
        each for each in loggers if any(isinstance(h, logging.FileHandler) for h in getattr(each, "handlers", ()))
    ]
    loggers += [logging.getLogger(name.removeprefix(_LOGGER)) for name in names if name.startswith(_LOGGER)]
    for name, hooks in vars(sys.modules["torch.nn.modules.module"]).items():
        if name.startswith("_global_") and isinstance(hooks, dict) and (hooks or name in names):
            found[SCOPE, name] = hooks
    if stats := sys.modules.get("scipy.stats"):
        usual = sys.modules["numpy.random"].mtrand._rand
        for name, each in vars(stats).items():
            if getattr(each, "__dict__", {}).get("_random_state", usual) is not usual or _SCIPY + name in names:
                found[SCOPE, _SCIPY + name] = each
    return found | {(SCOPE, _LOGGER + each.name): each.handlers for each in loggers}


def close_figures() -> None:
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")
