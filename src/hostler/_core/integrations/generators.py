"""The global random generators: their states, and the seed that a script without one keeps over a run's attempts.

Without that seed, each attempt would draw other starting weights and another split of the data, and no checkpoint
could be seen to belong to its training.
"""

from __future__ import annotations

import json
import os
import sys
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from hostler._core.frameworks.import_hooks import when_imported

if TYPE_CHECKING:
    from hostler._core.worker.managed import ManagedRuntime

States = dict[str, Any]

_drawn: tuple[str, int] | None = None
_in_globals: dict[str, Any] = {}  # The generators that the user's modules hold, by their variables.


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


def keep_seed(runtime: ManagedRuntime) -> None:
    """Have later attempts draw this process's seed again."""
    if _drawn and runtime.earlier_state(_drawn[0]) is None:
        runtime.keep_state(*_drawn)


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


class _CachedState:
    """A Mersenne Twister's state, with a copy of the memory that it was read from.

    Python and NumPy make an object for each of its 624 numbers whenever they are asked, and a trainer's hooks ask
    before every batch. Most steps draw from neither. The bytes are only compared, so their layout does not matter, but
    the state must lie in the `owners` themselves, and not behind a pointer.
    """

    def __init__(self, read: Callable[..., Any], owners: Sequence[Any], **options: Any) -> None:
        import ctypes

        self.read, self._owners = read, owners  # This keeps their memory alive.
        self._memory: list[tuple[bytes, memoryview]] = []
        for each in owners:
            header = object.__basicsize__  # It has the reference count.
            view = memoryview((ctypes.c_char * (type(each).__basicsize__ - header)).from_address(id(each) + header))
            self._memory.append((view.tobytes(), view))
        self.state = read(**options)

    def is_current(self, read: Callable[..., Any]) -> bool:
        for copy, view in self._memory:
            if not copy.startswith(view):  # Unlike `==`, this compares all bytes at once.
                return False
        return read is self.read


_cached: dict[str, _CachedState] = {}
_IS_ID_AN_ADDRESS = sys.implementation.name == "cpython"


def _python_state(random: Any) -> Any:
    read, cached = random.getstate, _cached.get("random")
    # The spare of a pair of normal values is an attribute, and so lies elsewhere.
    if not (cached and cached.is_current(read) and cached.state[2] is read.__self__.gauss_next):
        if type(owner := getattr(read, "__self__", None)) is not random.Random or not _IS_ID_AN_ADDRESS:
            return read()
        cached = _cached["random"] = _CachedState(read, [owner])
    return cached.state


def _numpy_state(numpy_random: Any) -> Any:
    read, cached = numpy_random.get_state, _cached.get("numpy")
    if not (cached and cached.is_current(read)):
        owner = getattr(read, "__self__", None)  # It has the spare normal value, and the pointer to the twister.
        twister = getattr(owner, "_bit_generator", None)
        if type(twister) is not numpy_random.MT19937 or not _IS_ID_AN_ADDRESS:
            return read(legacy=False)
        cached = _cached["numpy"] = _CachedState(read, [owner, twister], legacy=False)
    return cached.state


def state_of(value: Any) -> Any:
    """Return the state of a random generator, and None for anything else."""
    match type(value).__module__.partition(".")[0], type(value).__name__:
        case "random", "Random":
            return value.getstate()
        case ("numpy", "RandomState") | ("torch", "Generator"):
            return value.get_state()
        case "numpy", "Generator":
            return value.bit_generator.state
    return None


def set_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        (getattr(generator, "set_state", None) or generator.setstate)(state)


def follow_globals(modules: Mapping[str, Any]) -> None:
    """From now on, treat the generators in these modules' variables like Python's own."""
    _in_globals.clear()
    for module, space in modules.items():
        _in_globals.update({f"{module}.{name}": each for name, each in list(space.items()) if _is_generator(each)})


def _is_generator(value: Any) -> bool:
    return type(value).__name__ in ("Random", "RandomState", "Generator") and state_of(value) is not None


def host_states(others: Sequence[Any] = ()) -> States:
    """Return the states of Python's, NumPy's and PyTorch's generators on the CPU, and of these `torch.Generator`s.

    Two results may share a state, so do not change one.
    """
    states: States = {"others": [each.get_state() for each in others] if others else []}
    if _in_globals:
        states["globals"] = {name: state_of(each) for name, each in _in_globals.items()}
    if random := sys.modules.get("random"):
        states["random"] = _python_state(random)
    if numpy_random := sys.modules.get("numpy.random"):
        states["numpy"] = _numpy_state(numpy_random)
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.default_generator.get_state()
    return states


def all_states(others: Sequence[Any] = ()) -> States:
    """Return those of `host_states`, and those of this process's accelerators."""
    states = host_states(others)
    if "torch" in states:
        from hostler._core.worker.state import torch_generators

        states |= torch_generators.device_states()
    return states


def restore(states: States | None, others: Sequence[Any] = ()) -> None:
    if not states:
        return
    for generator, state in zip(others, states["others"], strict=False):
        generator.set_state(state)
    for name, state in states.get("globals", {}).items():
        if name in _in_globals:
            set_state(_in_globals[name], state)
    if "random" in states:
        sys.modules["random"].setstate(states["random"])
    if "numpy" in states:
        sys.modules["numpy"].random.set_state(states["numpy"])
    if "torch" in states and "torch" in sys.modules:
        from hostler._core.worker.state import torch_generators

        torch_generators.restore(states)
