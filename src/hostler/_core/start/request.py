"""`LaunchRequest`: everything that one launch is asked to do."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from hostler._core.cluster.agent_cache import AgentCache
from hostler._core.gpu_queue.client.place import Place
from hostler._core.job.invocation import ChainOptions, Invocation
from hostler._core.options.fields import pick
from hostler._core.store.folder import Folder
from hostler._core.store.lock import Lock
from hostler._core.workload.base import Workload

# Who has started the launcher: the user's command or Python call, `--detach`, a scheduler, or the host of `--via`.
Origin = Literal["command", "background", "scheduler", "via"]

# Notices go to the next launcher in a variable and never in a file, since their URLs hold secrets.
_VARIABLE = "HOSTLER_LAUNCH_OPTIONS"


@dataclass(frozen=True)
class LaunchRequest:
    """A run or a sweep to start, to resume, or to take over from another launcher."""

    workload: Workload
    invocation: Invocation
    folder: Folder | None = None  # None for a new one.
    origin: Origin = "command"
    locks: Sequence[Lock] = ()  # Those that the process has already: the folder's, and its model's.
    finds_inputs: bool = False  # `--init-from` and `--from` are looked up only after the wait for other runs.
    place: Place = field(default_factory=Place)  # In the queue of `--queue`.
    agent_cache: AgentCache | None = None

    @classmethod
    def received(cls, workload: Workload, folder: Folder, origin: Origin, locks: Sequence[Lock]) -> LaunchRequest:
        """Return the request that another launcher has passed on. Its variable is removed, so no worker inherits it."""
        values: dict[str, Any] = json.loads(os.environ.pop(_VARIABLE, "{}"))
        # The connection of `--via` may break at any time, so its launcher never stays attached to it.
        invocation = pick(Invocation, {**values, "detach": origin == "via"})
        place = Place(**values.get("place", {}))
        for descriptor in place.descriptors:
            os.set_inheritable(descriptor, False)
        return cls(workload, invocation, folder, origin, locks, values.get("finds_inputs", False), place)

    @property
    def root(self) -> Path:
        return self.folder.outermost.path.parent if self.folder else Path(self.invocation.root)

    @property
    def waits_for_runs(self) -> bool:
        return bool(self.invocation.after) or self.finds_inputs

    def with_runs_to_wait_for(self, after: tuple[str, ...], finds_inputs: bool) -> LaunchRequest:
        invocation = dataclasses.replace(self.invocation, after=after)
        return dataclasses.replace(self, invocation=invocation, finds_inputs=finds_inputs)

    def variables(self, with_place: bool) -> dict[str, str]:
        """Return the variables from which the next launcher reads it. A place is of use only on this machine."""
        chain = vars(pick(ChainOptions, vars(self.invocation))) | {"finds_inputs": self.finds_inputs}
        values = {name: value for name, value in chain.items() if value}
        if with_place:
            values["place"] = vars(self.place)
        return {_VARIABLE: json.dumps(values)} if values else {}
