"""Seeding Python's and NumPy's global generators, so that a warm worker and a cold one draw the same numbers."""

from __future__ import annotations

import random
import sys
import threading
import time
from collections.abc import Collection, Iterator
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
        for function in (_plain, _after_jax):
            sys.modules["torch._dynamo"].eval_frame.skip_code(function.__code__)


@contextmanager
def _draws_undone(seed: int | None, module: str) -> Iterator[None]:
    """Restore the generators after an import, unless another thread may have drawn from them meanwhile.

    Some imports draw numbers, JAX's for one. A warm worker imported them before the seed was set, so a cold worker
    must not see those draws either. But a thread whose draws were undone would get the same numbers twice.
    """
    # `tf.data` calls Python on threads that Python does not list, while Keras imports its parts as it needs them.
    has_unseen_threads = "." in module and "tensorflow" in sys.modules
    clocks, missing = _other_threads_clocks(), {_JAX, _RICH} - sys.modules.keys()
    state, earlier = random.getstate(), _numpy_random()
    numpy_state = earlier.get_state(legacy=False) if earlier else None
    try:
        yield
    finally:
        numpy_random, new = _numpy_random(), missing & sys.modules.keys()
        after, numpy_after = random.getstate(), numpy_random and _plain(numpy_random.get_state(legacy=False))
        is_alone = not has_unseen_threads and all(was and _clock(each) == was for each, was in clocks.items())
        if after != state and (is_alone or (_RICH in new and after == _after_rich(state))):
            random.setstate(state)
        if is_alone and not earlier:
            _seed_numpy(seed)
        elif numpy_random and (is_alone or _JAX in new):
            numpy_state = numpy_state or numpy_random.RandomState(seed).get_state(legacy=False)
            if numpy_after != _plain(numpy_state) and (
                is_alone or numpy_after == _after_jax(numpy_random, numpy_state)
            ):
                numpy_random.set_state(numpy_state)


def _after_rich(state: Any) -> Any:
    generator = random.Random()
    generator.setstate(state)
    generator.getrandbits(24)
    return generator.getstate()


def _after_jax(numpy_random: Any, state: Any) -> Any:
    with suppress(ValueError):  # The code has chosen another kind of generator.
        generator = numpy_random.RandomState()
        generator.set_state(state)
        generator.rand(5)
        return _plain(generator.get_state(legacy=False))
    return None


def _other_threads_clocks() -> dict[int | None, int | None]:
    own = threading.get_ident()
    return {each.native_id: _clock(each.native_id) for each in threading.enumerate() if each.ident != own}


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
    """Return a NumPy generator's state as nested lists, so that it can be compared."""
    if isinstance(state, dict):
        return list(map(_plain, state.values()))
    return state.tolist() if hasattr(state, "tolist") else state


def _seed_numpy(seed: int | None) -> None:
    if numpy_random := _numpy_random():
        numpy_random.seed(seed)


def _numpy_random() -> Any:
    module = sys.modules.get("numpy.random")
    return module if hasattr(module, "get_state") else None
