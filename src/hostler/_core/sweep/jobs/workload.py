"""One of a sweep's several jobs, as a `Workload` for `start/states.py`."""

from __future__ import annotations

import dataclasses
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from hostler._core.backends.base import JobGroup, ResourceRequest
from hostler._core.cluster.cluster import Cluster
from hostler._core.cluster.launch_spec import LaunchSpec
from hostler._core.errors import UsageError
from hostler._core.protocol.events import Event
from hostler._core.store import lock
from hostler._core.store.events import moved_events
from hostler._core.store.folder import Folder
from hostler._core.supervisor.files import SharedFiles
from hostler._core.sweep.jobs.journal import SharedJournal
from hostler._core.sweep.jobs.loop import Membership, SweepJobLoop
from hostler._core.sweep.jobs.roster import Roster
from hostler._core.sweep.journal import SweepState, replay
from hostler._core.sweep.recovery import recover
from hostler._core.sweep.settings import SweepLimits
from hostler._core.sweep.slot_pool import SlotPool
from hostler._core.sweep.slots import sweep_request
from hostler._core.sweep.study import open_search
from hostler._core.sweep.workload import SweepWorkload
from hostler._core.sync.scratch import JAX_CACHE
from hostler._core.workload.base import LaunchContext


class SweepJobWorkload(SweepWorkload):
    """Has as many slots as its own allocation has room for. `-j` limits the trials of all jobs together."""

    @property
    def _limits_here(self) -> SweepLimits:
        return dataclasses.replace(self._limits, parallel=None)

    def resources(self, root: Path, stdin: bool) -> ResourceRequest:
        split = super().resources(root, stdin).split
        return dataclasses.replace(sweep_request(self.job, self._limits_here, root), split=split)

    @contextmanager
    def controller(self, context: LaunchContext, cluster: Cluster, folder: Folder) -> Iterator[SweepJobLoop]:
        assert context.job_group
        lock.require_locks_across_hosts(folder.path)
        if apart := [node.host.name for node in cluster.nodes if node.scratch]:
            raise UsageError(f"{apart[0]} does not see {folder.path}: give a --root that the cluster's nodes share")
        specs = self._prepare_slots(cluster, folder, cluster.nodes, self._slots[: self._limits.parallel])
        slots = _SlotsOfAJob(cluster, specs, self._limits.parallel or 1)

        def say_later(text: str) -> None:
            cluster.loop.post(partial(self._display.say, text))

        with ExitStack() as locks, closing(self._display):
            state, membership = self._join(folder, context.job_group, slots.count, locks)
            record = folder.record()
            seed = int(record["created"] * 1e6)  # All jobs must draw from one sequence.
            search = open_search(self.job, self._spec, self._limits, state, say_later, False, seed)
            files = SharedFiles(folder, record["top"], member=membership.number)
            with closing(search):
                loop = SweepJobLoop(cluster, state, self._spec, search, slots, self._display, files, membership)
                yield loop
            if loop.outcome.status != "pending":
                shutil.rmtree(folder.path / JAX_CACHE, ignore_errors=True)

    def _join(self, folder: Folder, group: JobGroup, slots: int, locks: ExitStack) -> tuple[SweepState, Membership]:
        """Become a member, and return the sweep as it then is. The first job also repairs what a kill has left."""
        journal, roster = SharedJournal(folder), Roster()
        events = journal.new_events()
        state = replay(folder, events, with_secrets=True)
        for event in events:
            roster.take(event)

        def take(news: list[Event]) -> None:
            for event in moved_events(news, folder.moves()):
                state.take(event)
                roster.take(event)

        with journal.turn() as news:
            take(news)
            number, is_first = roster.next_member, not (roster.has_begun or roster.has_ended)
            if is_first:
                state.take(journal.write({"event": "budget", "budget": self._budget}))
                recover(state, self._display.say)
                journal.new_events()  # Those of the repair, which the state has.
                shutil.rmtree(folder.path / JAX_CACHE, ignore_errors=True)
            state.budget = self._budget
            if not roster.has_ended:
                host, deadline = os.uname().nodename, roster.deadline
                if not roster.living(journal):  # The time limit counts only while some job runs.
                    journal.write({"event": "launched", "host": host, "pid": os.getpid()})
                    seconds = self.job.settings.time_limit
                    deadline = None if seconds is None else time.time() + seconds
                locks.enter_context(lock.wait_for(journal.lock_path(number)))
                joined: Event = {
                    "event": "job-joined",
                    "member": number,
                    "job": group.own_id,
                    "host": host,
                    "slots": slots,
                    "deadline": deadline,
                }
                roster.take(journal.write(joined))
        return state, Membership(number, is_first, journal, roster, group, locks)


class _SlotsOfAJob(SlotPool):
    def __init__(self, cluster: Cluster, specs: Sequence[LaunchSpec], parallel: int) -> None:
        super().__init__(cluster, specs)
        self._parallel = parallel

    def describe(self) -> str:
        return f"up to {self._parallel} at a time, in jobs of {self.count}"
