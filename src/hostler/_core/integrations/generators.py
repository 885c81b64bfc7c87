"""The global random generators: their states, and the seed that a script without one keeps over a run's attempts.

Without that seed, each attempt would draw other starting weights and another split of the data, and no checkpoint
could be seen to belong to its training.
"""

from __future__ import annotations

import json
import os
import sys
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from hostler._core.frameworks.import_hooks import when_imported

States = dict[str, Any]

_drawn: tuple[str, int] | None = None


def draw_seed(earlier_states: Mapping[str, Any], process: str) -> int:
    """Return a random seed for this process: that of an earlier attempt, if a training has kept it there."""
    global _drawn
    key = f"seed-{process}"
    kept = earlier_states.get(key)
    _drawn = key, int.from_bytes(os.urandom(4), "big") if kept is None else kept
    return _drawn[1]


def drawn_seed() -> tuple[str, int] | None:
    """Return the key under which to keep this process's seed, and the seed."""
    return _drawn


def seed_subprocess() -> None:
    """Seed each generator as it is imported, in a Python that a worker's command has started."""
    # By the arguments' last parts, which stay the same when the project moves.
    command = zlib.crc32(os.fsencode(" ".join(map(os.path.basename, sys.argv))))
    spec = json.loads(os.environ["HOSTLER_WORKER"])
    process = f"{spec['rank_info']['rank']}-{os.environ.get('LOCAL_RANK')}-{command:x}"
    seed = draw_seed(spec["integration_states"], process)

    def seed_when_imported(name: str, function: str) -> None:
        def seed_now() -> None:
            if hasattr(sys.modules[name], function):  # A module of the user's may have the same name.
                getattr(sys.modules[name], function)(seed)

        when_imported(name, seed_now, owner=__name__)

    seed_when_imported("random", "seed")
    seed_when_imported("numpy.random", "seed")
    seed_when_imported("torch", "manual_seed")


def host_states(others: Sequence[Any] = ()) -> States:
    """Return the states of Python's, NumPy's and PyTorch's generators on the CPU, and of these `torch.Generator`s."""
    states: States = {"others": [each.get_state() for each in others]}
    if random := sys.modules.get("random"):
        states["random"] = random.getstate()
    if numpy_random := sys.modules.get("numpy.random"):
        states["numpy"] = numpy_random.get_state(legacy=False)
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state()
    return states


def all_states(others: Sequence[Any] = ()) -> States:
    """Return those of `host_states`, and that of this process's accelerator."""
    states = host_states(others)
    if torch := sys.modules.get("torch"):
        for name in ("cuda", "xpu"):
            if (device := getattr(torch, name, None)) and device.is_initialized():
                states[name] = device.get_rng_state()
        if torch.backends.mps.is_available():
            states["mps"] = torch.mps.get_rng_state()
    return states


def restore(states: States | None, others: Sequence[Any] = ()) -> None:
    if not states:
        return
    for generator, state in zip(others, states["others"], strict=False):
        generator.set_state(state)
    if "random" in states:
        sys.modules["random"].setstate(states["random"])
    if "numpy" in states:
        sys.modules["numpy"].random.set_state(states["numpy"])
    if "torch" in states and (torch := sys.modules.get("torch")):
        torch.set_rng_state(states["torch"])
        for name in states.keys() & {"cuda", "xpu", "mps"}:
            if getattr(torch, name).is_available():
                getattr(torch, name).set_rng_state(states[name])
