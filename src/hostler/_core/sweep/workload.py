"""A sweep, as a `Workload` for `start/states.py`."""

from __future__ import annotations

import dataclasses
import json
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from hostler._core.backends.base import ResourceRequest
from hostler._core.cluster.cluster import Cluster, Node
from hostler._core.cluster.launch_spec import Allocation, LaunchSpec
from hostler._core.cluster.prepared_job import PreparedJob
from hostler._core.errors import UsageError
from hostler._core.gpu_queue.client.leases import Lease
from hostler._core.gpu_queue.client.placements import Placement
from hostler._core.gpu_queue.client.queued_run import likely_parts
from hostler._core.job.hardware import Hardware
from hostler._core.job.job import Job
from hostler._core.machine.processes import allow_workers, descriptors_needed, require_open_files
from hostler._core.options.fields import options_of, pick
from hostler._core.options.redaction import has_password
from hostler._core.project.snapshot import Manifest, link_snapshot
from hostler._core.protocol.events import Event
from hostler._core.store.files import replace_file
from hostler._core.store.folder import Folder, create_folder
from hostler._core.store.layout import EARLIER_TRIALS
from hostler._core.supervisor.files import SharedFiles, check_data
from hostler._core.sweep.earlier.inheriting import EarlierSweep
from hostler._core.sweep.earlier.trials import earlier_trials
from hostler._core.sweep.journal import SweepState, has_any_trial_begun, read_sweep
from hostler._core.sweep.loop import SweepLoop
from hostler._core.sweep.planner import Planner
from hostler._core.sweep.progress import Display
from hostler._core.sweep.queued_slots import QueuedSlotPool, most_trials, placements_of_trial, slots_on
from hostler._core.sweep.recovery import recover
from hostler._core.sweep.settings import SweepLimits
from hostler._core.sweep.slot_pool import SlotPool
from hostler._core.sweep.slots import Slot, spread, sweep_request
from hostler._core.sweep.spec import SweepSpec, stored_spec
from hostler._core.sweep.study import open_search
from hostler._core.sync.scratch import JAX_CACHE
from hostler._core.warm.preload import Preload
from hostler._core.workload.base import LaunchContext, Workload, kept_initial_checkpoints, stored_job
from hostler._core.workload.controller import Outcome


class SweepWorkload(Workload):
    """A search whose trials run in slots that divide the cluster's nodes."""

    keeps_first_code = True

    def __init__(
        self,
        job: Job,
        spec: SweepSpec,
        limits: SweepLimits,
        display: Display,
        pickles: Mapping[str, bytes] | None = None,
        earlier: EarlierSweep | None = None,
        trials: Sequence[Event] = (),
    ) -> None:
        """For a new sweep, `pickles` keep a Python caller's function and objects. The rest is of `--from`."""
        spec.check(job, limits)
        self.job, self._spec, self._limits, self._display = job, spec, limits, display
        self._pickles, self._earlier, self._earlier_trials = pickles or {}, earlier, trials
        if earlier and spec.options.code == "snapshot":
            self.source_folder = earlier.folder
        self._slots: list[Slot] = []

    @classmethod
    def resumed(
        cls, folder: Folder, changes: Mapping[str, Any], display: Display, retries_failed: bool = False
    ) -> SweepWorkload:
        """Return a folder's sweep, with the options that were given for this resume."""
        limit_names = {option.name for option in options_of(SweepLimits)}
        job = stored_job(folder, {name: value for name, value in changes.items() if name not in limit_names})
        state = read_sweep(folder, with_secrets=True)
        before, limits = pick(SweepLimits, state.budget), pick(SweepLimits, {**state.budget, **changes})
        still_enqueued = () if state.status == "succeeded" else before.enqueue
        enqueue = tuple(dict.fromkeys((*still_enqueued, *changes.get("enqueue", ()))))
        limits = dataclasses.replace(limits, enqueue=enqueue, retry_rounds=before.retry_rounds + retries_failed)
        if retries_failed:
            note = f"failed trials to run again, with the code that the sweep began with: {len(state.to_retry())}"
            display.say(f"note: {note}")
        return cls(job, stored_spec(folder), limits, display)

    def resources(self, root: Path, stdin: bool) -> ResourceRequest:
        request = sweep_request(self.job, self._limits, root)
        split = request.split and dataclasses.replace(request.split, trials_at_hand=self._trials_at_hand)
        return dataclasses.replace(request, split=split)

    def plan(self, context: LaunchContext) -> None:
        if not context.cluster and _without_password(self._limits) != vars(self._limits):
            raise UsageError(
                "a queued sweep would keep the password of --storage in a file: give it as a variable, by --env"
            )
        if context.cluster and context.cluster.queues:
            job, placements = self._trials_job(context.prepared), self.placements(context, context.cluster.nodes)
            likely = slots_on(job, self._limits, placements[0], likely_parts(placements[0]))
            self._slots = likely[:1] * most_trials(job, self._limits, placements, len(likely))
            _allow_open_files(self._slots, context.cluster.is_local)
        elif context.cluster:
            nodes, seeds = context.cluster.nodes, self._spec.seeds(self.job)
            self._slots = spread(self._trials_job(context.prepared), self._limits_here, _capacities(nodes))
            most = seeds.trials_for(self._limits.trials + len(self._limits.enqueue)) if self._limits.trials else None
            most = most and most * len(self._spec.tasks.values)
            _allow_open_files(self._slots[:most], context.cluster.is_local)
            if any(slot.hosts for slot in self._slots):
                for node, address in context.cluster.choose_addresses(nodes).items():
                    node.address = address

    def placements(self, context: LaunchContext, nodes: Sequence[Node]) -> list[Placement]:
        return placements_of_trial(context.prepared.job, self._limits, nodes)

    def update_inputs(self, folder: Folder) -> None:
        root = folder.outermost.path.parent
        if self._spec.options.from_ and (root / self._spec.options.from_).exists():
            earlier = EarlierSweep(root, self._spec.options.from_)
            _write_earlier_trials(folder, earlier_trials(earlier, self._spec, root, lambda _: None))

    def initial_checkpoints(self, root: Path) -> Callable[[Folder], object] | None:
        """Take the very checkpoint that an earlier sweep began from. Its run may have gone on since."""
        if self._earlier and self.job.init_from and self.job.init_from == self._earlier.job.init_from:
            return kept_initial_checkpoints(self._earlier.folder) or super().initial_checkpoints(root)
        return super().initial_checkpoints(root)

    def create_folder(self, root: Path, name: str | None) -> Folder:
        return create_folder(root, name, self.job.target.stem)

    def first_files(self) -> Mapping[str, bytes]:
        return self._pickles

    def write_first_files(self, folder: Folder) -> None:
        super().write_first_files(folder)
        if self._spec.options.from_:
            _write_earlier_trials(folder, self._earlier_trials)

    def take_snapshot(self, context: LaunchContext, folder: Folder) -> None:
        if self.source_folder is None:
            return super().take_snapshot(context, folder)
        link_snapshot(snapshot := self.source_folder.snapshots()[-1], folder.code)
        return Manifest.read(snapshot).write(folder.code)

    def record(self) -> dict[str, Any]:
        record = {"kind": "sweep", "search": self._spec.to_json(self.job), "budget": self._budget}
        return record | ({"git": self.source_folder.record().get("git")} if self.source_folder else {})

    def values_that_name_paths(self) -> list[Any]:
        search = self._spec.to_json(self.job)
        return [search.get("spaces"), self._spec.command]

    def on_folder_created(self, folder: Folder, starts_here: bool) -> None:
        if not starts_here:
            # A bad sampler or `--storage` is refused now, while somebody is watching.
            state = SweepState.before_events(folder, with_secrets=True)
            open_search(self.job, self._spec, self._limits, state, self._display.say).close()

    def on_resume(self, context: LaunchContext, folder: Folder) -> None:
        """Take no snapshot: all trials of a sweep run its first, so that they can be compared."""
        if not context.travels and (problem := check_data(folder, self.job, folder.record()["top"])):
            raise UsageError(problem)

    def limits(self) -> dict[str, Any]:
        return vars(self._limits)

    @contextmanager
    def controller(self, context: LaunchContext, cluster: Cluster, folder: Folder) -> Iterator[SweepLoop]:
        remove_jax_cache = partial(shutil.rmtree, folder.path / JAX_CACHE, ignore_errors=True)
        remove_jax_cache()  # A kill may have left half an entry.
        top = Path(folder.record()["top"])
        slots: SlotPool
        if cluster.queues:
            specs_on = partial(self._specs_on, cluster, folder, top)
            slots = QueuedSlotPool(self.device_queue(context, cluster, folder), len(self._slots), specs_on)
        else:  # The templates import while Optuna is imported here.
            slots = SlotPool(cluster, self._prepare_slots(cluster, folder, cluster.nodes, self._slots))
        state = read_sweep(folder, with_secrets=True)
        state.take({"event": "budget", "budget": self._budget})
        recover(state, self._display.say)

        def say_later(text: str) -> None:
            cluster.loop.post(partial(self._display.say, text))

        search = open_search(self.job, self._spec, self._limits, state, say_later)
        with closing(search), closing(self._display):
            sweep = SweepLoop(cluster, state, self._spec, search, slots, self._display, SharedFiles(folder, str(top)))
            del state  # A long sweep's history is large, and the loop has taken what it needs.
            if not cluster.queues:
                cluster.on_node_added = partial(self._use_new_node, cluster, sweep)
            yield sweep
        remove_jax_cache()

    def has_results(self, folder: Folder, outcome: Outcome) -> bool:
        return read_sweep(folder).has_results or has_any_trial_begun(folder)

    @property
    def _budget(self) -> dict[str, Any]:
        return _without_password(self._limits)

    @property
    def _limits_here(self) -> SweepLimits:
        """The limits by which this launcher's own nodes are divided."""
        return self._limits

    def _trials_at_hand(self, folder: Folder) -> int | None:
        """Return how many trials could run at once if the sweep began now, or None for any number."""
        state = read_sweep(folder, with_secrets=True)
        state.take({"event": "budget", "budget": self._budget})
        search = open_search(self.job, self._spec, self._limits, state, lambda _: None, with_storage=False)
        points = min((each for each in (search.size, self._limits.trials) if each is not None), default=None)
        count = Planner(state, search.prunes).trials_at_hand(points)
        return None if count is None else count + search.enqueued_left

    def _trials_job(self, prepared: PreparedJob) -> Job:
        seeds = self._spec.seeds(self.job)
        return prepared.job.with_settings(seed=seeds.first) if seeds.count else prepared.job

    def _prepare_slots(
        self, cluster: Cluster, folder: Folder, nodes: Sequence[Node], slots: Sequence[Slot]
    ) -> list[LaunchSpec]:
        """Return the spec of each slot, and have each node's template begin to import."""
        top = Path(folder.record()["top"])
        specs = [self._spec_of(cluster, folder, top, nodes, slot) for slot in slots]
        first_on_each_node = {spec.nodes[0]: spec for spec in reversed(specs)}
        for spec in first_on_each_node.values():
            spec.prepare_templates()
        return specs

    def _specs_on(self, cluster: Cluster, folder: Folder, top: Path, lease: Lease) -> list[LaunchSpec]:
        """Return the spec of each slot that a lease's devices have room for."""
        slots = slots_on(self._trials_job(cluster.prepared), self._limits, lease.placement, lease.parts)
        specs = (self._spec_of(cluster, folder, top, list(lease.parts), slot) for slot in slots)
        return [dataclasses.replace(spec, lease=lease) for spec in specs]

    def _spec_of(self, cluster: Cluster, folder: Folder, top: Path, nodes: Sequence[Node], slot: Slot) -> LaunchSpec:
        prepared = cluster.prepared
        return LaunchSpec(
            slot.plan(),
            tuple(Allocation(nodes[node], hardware) for node, hardware in slot.parts.items()),
            prepared.preload if slot.hosts else _with_compilation_cache(prepared, folder, nodes[min(slot.parts)]),
            top,
            is_trial=True,
            shares_host=slot.shares_host,
            reports_gpu_use=cluster.reports_gpu_use,
            awaits_pruner=self._spec.options.pruner not in (None, "none"),
        )

    def _use_new_node(self, cluster: Cluster, sweep: SweepLoop, node: Node) -> None:
        """Give the sweep the slots of a node that was added, as far as `-j` allows. It may complete idle ones."""
        job, limits = self._trials_job(cluster.prepared), dataclasses.replace(self._limits, parallel=None)

        def add_slots(problem: str | None) -> None:
            try:
                if problem:
                    raise UsageError(problem)
                idle = [each for each in cluster.usable_nodes if each not in sweep.nodes_in_use]
                slots = spread(job, limits, _capacities(idle)) if node in idle else []
                if self._limits.parallel is not None:
                    slots = slots[: self._limits.parallel - sweep.slot_count]
                specs = self._prepare_slots(cluster, sweep.folder, idle, slots)
            except UsageError as error:
                self._display.say(f"going on without {node.host.name}: {error}")
                specs = []
            sweep.add_slots(specs)

        sweep.expect_slots()
        if any(slot.hosts for slot in self._slots):
            cluster.assign_addresses(add_slots)
        else:
            add_slots(None)


def _write_earlier_trials(folder: Folder, events: Sequence[Event]) -> None:
    replace_file(folder.path / EARLIER_TRIALS, json.dumps(list(map(folder.secrets.hide, events))).encode())


def _allow_open_files(slots: Sequence[Slot], is_local: bool) -> None:
    """Raise the limit on open files for all these slots at once, or refuse them if the hard limit is too low."""
    workers = sum(len(slot.plan().workers) for slot in slots)
    # The launcher holds each trial's lock, events and TensorBoard file, and each worker's log. An agent needs
    # more, and only a local one is known to have our limit.
    needed = descriptors_needed(workers) if is_local else descriptors_needed(0) + 3 * len(slots) + workers
    require_open_files(needed, f"{len(slots)} trials at a time", "-j")
    allow_workers(workers)


def _capacities(nodes: Sequence[Node]) -> list[tuple[Hardware, int | None]]:
    return [(node.hardware, node.host.slots) for node in nodes]


def _with_compilation_cache(prepared: PreparedJob, folder: Folder, node: Node) -> Preload:
    """Have JAX trials share compiled programs. Compiling is what a warm trial still pays for, and most are alike."""
    preload = prepared.preload
    if "jax" not in preload.frameworks or "JAX_COMPILATION_CACHE_DIR" in prepared.environment:
        return preload
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str((node.scratch or folder.path) / JAX_CACHE),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    return dataclasses.replace(preload, variables=cache | preload.variables)


def _without_password(limits: SweepLimits) -> dict[str, Any]:
    """Return the limits as they are written down. A URL with a password is left out, and given again on `resume`."""
    return {**vars(limits), "storage": None if limits.storage and has_password(limits.storage) else limits.storage}
