"""This machine's agent, kept from one run to the next so that they share its templates."""

from __future__ import annotations

import atexit
import os
import resource
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import cache_from_source

from hostler._core.cluster.agent_connection import Agents


class AgentCache:
    """Holds one idle agent for `--watch` or `hostler.run`, until this process ends. Any thread may use it.

    The agent is lent to one launcher at a time. A launcher in another thread starts its own meanwhile.
    """

    def __init__(self) -> None:
        self._kept: tuple[object, Agents] | None = None
        self._lock = threading.Lock()
        atexit.register(self.close)
        os.register_at_fork(after_in_child=self._forget)

    def take(self, fingerprint: object) -> Agents | None:
        """Return the cached agent, if it is alive and was started under the same `process_fingerprint`."""
        kept = self._swap(None)
        if kept is None:
            return None
        its_fingerprint, agents = kept
        if its_fingerprint == fingerprint and not any(each.loss for each in agents.connections):
            return agents
        agents.close()
        return None

    def keep(self, fingerprint: object, agents: Agents) -> None:
        if other := self._swap((fingerprint, agents)):
            other[1].close()

    def close(self) -> None:
        if kept := self._swap(None):
            kept[1].close()

    def _swap(self, new: tuple[object, Agents] | None) -> tuple[object, Agents] | None:
        with self._lock:
            old, self._kept = self._kept, new
        return old

    def _forget(self) -> None:
        """In a forked child: the agent is the parent's."""
        self._kept, self._lock = None, threading.Lock()


def process_fingerprint(environment: Mapping[str, str]) -> object:
    """Return all that a process started now would inherit from this one, for comparison."""
    files = []
    for file in (".", 0):
        with suppress(OSError):
            found = os.stat(file)
            files.append((found.st_dev, found.st_ino))
    limits = [resource.getrlimit(getattr(resource, name)) for name in dir(resource) if name.startswith("RLIMIT_")]
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    umask = os.umask(0o077)  # It can only be read by setting it.
    os.umask(umask)
    return dict(environment), files, limits, cpus, umask, os.nice(0), os.geteuid()


def drop_doubtful_bytecode(sources: Sequence[str]) -> None:
    """Delete bytecode that may be older than its source.

    Python knows a source by its size and the second of its saving, and so misses a quick edit of one digit.
    """
    for source in sources:
        with suppress(OSError, ValueError):
            compiled = cache_from_source(source)
            if int(os.stat(compiled).st_mtime) <= int(os.stat(source).st_mtime):
                os.unlink(compiled)
