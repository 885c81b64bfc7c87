"""Seeding Python's and NumPy's global generators, so that a warm worker and a cold one draw the same numbers."""

from __future__ import annotations

import random
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from hostler._core.frameworks.import_hooks import around_imports, when_imported

# The modules that are known to draw as they are imported. If a generator has moved by just their draws, no other
# thread has used it, however busy that was.
_JAX, _RICH = "jax._src.clusters.k8s_cluster", "rich.style"


def seed_generators(seed: int | None, preloadable: Collection[str]) -> None:
    """Seed both generators. Without a seed they get a random one, or all forks of a template would draw alike."""
    random.seed(seed)
    when_imported("numpy.random", partial(_seed_numpy, seed), owner=__name__)
    when_imported("torch._dynamo", _hide_from_compiler, owner=__name__)
    around_imports(preloadable, partial(_draws_undone, seed))


def _hide_from_compiler() -> None:
    """Compiled code imports modules too, and Dynamo would compile the functions here that are given arrays."""
    with suppress(AttributeError):  # The function is private to PyTorch.
        for function in (_plain, _undo_in_numpy):
            sys.modules["torch._dynamo"].eval_frame.skip_code(function.__code__)


@contextmanager
def _draws_undone(seed: int | None, module: str) -> Iterator[None]:
    """Restore the generators after an import, unless another thread may have drawn from them meanwhile.

    Some imports draw numbers, JAX's for one. A warm worker imported them before the seed was set, so a cold worker
    must not see those draws either. But a thread whose draws were undone would get the same numbers twice.
    """
    was_alone, missing = _watch_threads(module), {_JAX, _RICH} - sys.modules.keys()
    state, numpy_random = random.getstate(), _numpy_random()
    numpy_state = numpy_random and numpy_random.get_state(legacy=False)
    try:
        yield
    finally:
        new = missing & sys.modules.keys()
        _undo_in_python(state, was_alone, _RICH in new)
        _undo_in_numpy(numpy_state, seed, was_alone, _JAX in new)


def _undo_in_python(state: Any, was_alone: Callable[[], bool], has_imported_rich: bool) -> None:
    expected = None
    if has_imported_rich:
        (copy := random.Random()).setstate(state)
        copy.getrandbits(24)
        expected = copy.getstate()
    if (now := random.getstate()) != state and (now == expected or was_alone()):
        random.setstate(state)


def _undo_in_numpy(state: Any, seed: int | None, was_alone: Callable[[], bool], has_imported_jax: bool) -> None:
    """`state` is None if this import has brought NumPy too, whose generator then began at the seed."""
    if not (numpy_random := _numpy_random()):
        return
    state, expected = state or numpy_random.RandomState(seed).get_state(legacy=False), None
    if has_imported_jax:
        with suppress(ValueError):  # The code has chosen another kind of generator.
            (copy := numpy_random.RandomState()).set_state(state)
            copy.rand(5)
            expected = _plain(copy.get_state(legacy=False))
    if (now := _plain(numpy_random.get_state(legacy=False))) != _plain(state) and (now == expected or was_alone()):
        numpy_random.set_state(state)


def _watch_threads(module: str) -> Callable[[], bool]:
    """Return a function that tells whether no other thread has run since this import began."""
    # `tf.data` calls Python on threads that Python does not list, while Keras imports its parts as it needs them.
    if "." in module and "tensorflow" in sys.modules:
        return lambda: False
    own = threading.get_ident()
    clocks = {each.native_id: _clock(each.native_id) for each in threading.enumerate() if each.ident != own}
    return lambda: all(was and _clock(each) == was for each, was in clocks.items())


def _clock(thread: int | None) -> int | None:
    """Return the nanoseconds for which a thread has run, or None if it has ended or that cannot be read."""
    if sys.platform != "linux" or thread is None:
        return None
    try:
        # Linux's id for this clock. `pthread_getcpuclockid` may crash for a thread that has ended.
        return time.clock_gettime_ns(~thread << 3 | 6)
    except OSError:
        return None


def _plain(state: Any) -> Any:
    """Return a NumPy generator's state with bytes for its arrays, so that it can be compared."""
    if isinstance(state, dict):
        return list(map(_plain, state.values()))
    return state.tobytes() if hasattr(state, "tobytes") else state


def _seed_numpy(seed: int | None) -> None:
    if numpy_random := _numpy_random():
        numpy_random.seed(seed)


def _numpy_random() -> Any:
    module = sys.modules.get("numpy.random")
    return module if hasattr(module, "get_state") else None
