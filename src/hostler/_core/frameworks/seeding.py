"""Seeding Python's and NumPy's global generators, so that a warm worker and a cold one draw the same numbers."""

from __future__ import annotations

import random
import sys
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from hostler._core.frameworks.import_hooks import around_imports, when_imported


def seed_generators(seed: int | None, preloadable: Collection[str]) -> None:
    """Seed both generators. Without a seed they get a random one, or all forks of a template would draw alike."""
    random.seed(seed)
    when_imported("numpy.random", partial(_seed_numpy, seed), owner=__name__)
    around_imports(preloadable, partial(_draws_undone, seed))


@contextmanager
def _draws_undone(seed: int | None, module: str) -> Iterator[None]:
    """Restore the generators after an import, unless another thread may have drawn from them meanwhile.

    Some imports draw numbers, JAX's for one. A warm worker imported them before the seed was set, so a cold worker
    must not see those draws either. But a thread whose draws were undone would get the same numbers twice.
    """
    # `tf.data` calls Python on threads that Python does not list, while Keras imports its parts as it needs them.
    has_unseen_threads = "." in module and "tensorflow" in sys.modules
    clocks = _other_threads_clocks()
    state, earlier = random.getstate(), _numpy_random()
    numpy_state = earlier.get_state(legacy=False) if earlier else None
    try:
        yield
    finally:
        has_python_drawn = random.getstate() != state
        has_numpy_drawn = earlier and _plain(earlier.get_state(legacy=False)) != _plain(numpy_state)
        were_others_idle = all(before is not None and _clock(each) == before for each, before in clocks.items())
        if were_others_idle and not has_unseen_threads:
            if has_python_drawn:
                random.setstate(state)
            if has_numpy_drawn:
                earlier.set_state(numpy_state)
            elif not earlier:
                _seed_numpy(seed)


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
    """Return a NumPy generator's state with lists for its arrays, so that it can be compared."""
    if isinstance(state, dict):
        return {name: _plain(value) for name, value in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state


def _seed_numpy(seed: int | None) -> None:
    if numpy_random := _numpy_random():
        numpy_random.seed(seed)


def _numpy_random() -> Any:
    module = sys.modules.get("numpy.random")
    return module if hasattr(module, "get_state") else None
