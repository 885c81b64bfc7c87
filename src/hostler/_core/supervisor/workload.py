"""A run, as a `Workload` for `start/states.py`."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hostler._core.backends.base import ResourceRequest
from hostler._core.cluster.cluster import Cluster, Node
from hostler._core.cluster.launch_spec import Allocation, LaunchSpec
from hostler._core.errors import UsageError
from hostler._core.experiment.model_folder import create_action_folder, model_of
from hostler._core.files.record import FileRecord
from hostler._core.gpu_queue.client.placements import Placement
from hostler._core.gpu_queue.client.queued_run import QueuedRun, likely_parts, placements_of_run, plan_on
from hostler._core.job.job import Job
from hostler._core.job.plan import plan
from hostler._core.job.strategies import STRATEGIES
from hostler._core.job.text import some_of
from hostler._core.job.values import script_params, to_json
from hostler._core.project.snapshot import Manifest, changed_between
from hostler._core.protocol.endings import SAVED_FILE
from hostler._core.store.files import shown_path
from hostler._core.store.folder import Folder, create_folder
from hostler._core.store.layout import ENVIRONMENT_SPEC, FILE_RECORDS, RERUN_INPUTS
from hostler._core.store.state import read_state
from hostler._core.supervisor.file_watcher import FileWatcher
from hostler._core.sync.trees import file_sizes
from hostler._core.workload.base import LaunchContext, Workload
from hostler._core.workload.controller import Outcome

if TYPE_CHECKING:
    from hostler._core.supervisor.supervisor import Supervisor


class RunWorkload(Workload):
    """One run, on all of the cluster's nodes."""

    def __init__(
        self, job: Job, call: bytes | None = None, pickles: bool = False, watcher: FileWatcher | None = None
    ) -> None:
        """`call` is a Python caller's pickled function, and with `pickles` that caller gets objects back.

        With a `watcher`, the run is stopped when one of its source files is saved.
        """
        self.job, self._call, self._pickles, self._watcher = job, call, pickles, watcher
        self._spec: LaunchSpec | None = None
        self._planned_on: Sequence[Node] = ()

    @classmethod
    def stored(cls, folder: Folder, job: Job) -> RunWorkload:
        workload = cls(job, pickles=folder.record()["pickles"])
        workload.keeps_first_code = (folder.path / FILE_RECORDS / RERUN_INPUTS).exists()
        return workload

    def resources(self, root: Path, stdin: bool) -> ResourceRequest:
        return ResourceRequest.of_run(self.job, root, stdin)

    def plan(self, context: LaunchContext) -> None:
        if self._watcher:
            self._watcher.watch(context.prepared.sources.files)
        if (cluster := context.cluster) is None:
            return
        spec = self._spec = self._plan_on(context, cluster)
        for note in spec.plan.notes:
            context.console.say(f"note: {note}")
        strategy = STRATEGIES[spec.plan.job.settings.strategy]
        if strategy.library:
            cluster.require(strategy.library, f"-s {strategy.name}", spec.nodes)
        if cluster.queues:
            return  # Its hosts are not known yet.
        if len(cluster.nodes) > 1:
            for node, address in cluster.choose_addresses(cluster.nodes).items():
                node.address = address

    def warm_up(self, context: LaunchContext) -> None:
        if self._spec and not self._spec.awaits_devices:  # A template would try a GPU that is somebody else's.
            self._spec.prepare_templates()

    def placements(self, context: LaunchContext, nodes: Sequence[Node]) -> list[Placement]:
        return placements_of_run(context.prepared.job, nodes)

    def create_folder(self, root: Path, name: str | None) -> Folder:
        if self.job.action and (model := model_of(self.job)):
            return create_action_folder(model, str(self.job.action.name))
        return create_folder(root, name, self.job.target.stem)

    def first_files(self) -> Mapping[str, bytes]:
        return {} if self._call is None else {"call.pickle": self._call}

    def record(self) -> dict[str, Any]:
        return {"kind": "run", "pickles": self._pickles}

    def on_folder_created(self, folder: Folder, starts_here: bool) -> None:
        folder.write_config(to_json(script_params(self.job.params, self.job.args), exact=True))

    def on_resume(self, context: LaunchContext, folder: Folder) -> None:
        """Take another snapshot: a run continues with the code as it is now, since that may have been fixed."""
        prepared, earlier = context.prepared, folder.snapshots()[-1]
        if not context.travels:
            self.check_data(folder, folder.record()["top"])
        if self.keeps_first_code:
            return
        draft = folder.path / f".draft-{os.urandom(6).hex()}"  # A part of a snapshot must not pass for all of it.
        new = folder.path / f"code-{len(folder.snapshots())}"
        try:
            folder.keep_code_out_of_git()
            prepared.take_snapshot(folder, draft, (), context.travels, context.console.say).write(new)
            (folder.path / ENVIRONMENT_SPEC).unlink(missing_ok=True)
            draft.rename(new)
        except OSError as error:
            raise UsageError(f"cannot copy the code into {folder.path}: {error.strerror}; make room there") from None
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        if str(prepared.top) != folder.record()["top"]:  # It has become a part of a repository.
            folder.update_record({"top": str(prepared.top)})
        elif Manifest.read(earlier).taken:
            own = FileRecord(str(folder.path), str(prepared.top))
            changed = [path for path in changed_between(earlier, new, prepared.top) if not own.has_written(str(path))]
            for words, is_there in ("with today's", True), ("without", False):
                if names := [shown_path(path) for path in changed if os.path.lexists(path) == is_there]:
                    context.console.say(f"note: it goes on {words} {some_of(names)}")

    def check_data(self, folder: Folder, top: str) -> None:
        """Refuse at once what its first attempt would, since the command may not wait for that."""
        from hostler._core.supervisor.files import check_data

        if problem := check_data(folder, self.job, top):
            raise UsageError(problem)

    def limits(self) -> None:
        return None

    @contextmanager
    def controller(self, context: LaunchContext, cluster: Cluster, folder: Folder) -> Iterator[Supervisor]:
        # Imported only now, while the templates start.
        from hostler._core.supervisor.files import SharedFiles
        from hostler._core.supervisor.supervisor import Observer, Supervisor

        assert self._spec
        folder.checkpoints.discard_drafts()
        files = SharedFiles(folder, str(context.prepared.top))
        make = partial(Supervisor, cluster.agents, folder, self._spec, context.console)
        if cluster.queues:
            queued = QueuedRun(self.device_queue(context, cluster, folder))
            supervisor = make(queued.replan, read_state(folder), files, Observer(on_end=queued.release))
            queued.on_waiting = supervisor.note_waiting
        else:
            supervisor = make(partial(self._replan, context, cluster), read_state(folder), files)
            cluster.on_node_added = partial(self._on_node_added, context, supervisor)
        if self._watcher:
            # A module that is imported by a computed name is among these.
            top = context.prepared.top
            self._watcher.watch(str(top / name) for name in file_sizes(folder.code) if name.endswith(".py"))
            cluster.loop.post(partial(_stop_at_a_save, supervisor, self._watcher))
        yield supervisor

    def has_results(self, folder: Folder, outcome: Outcome) -> bool:
        return outcome.has_begun

    def _on_node_added(self, context: LaunchContext, supervisor: Supervisor, node: Node) -> None:
        wanted = self.job.settings.workers
        if not isinstance(wanted, int) or sum(each.slots for each in self._planned_on) < wanted:
            context.console.say(f"{node.host.name} is there, and is used from the next checkpoint or restart")
            supervisor.grow()

    def _plan_on(self, context: LaunchContext, cluster: Cluster) -> LaunchSpec:
        """Plan the run on all nodes that can be used, or under `--queue` on devices like those that it will get."""
        prepared, nodes = context.prepared, cluster.usable_nodes
        job, workers = prepared.job, prepared.job.settings.workers
        if cluster.queues:
            placement = self.placements(context, nodes)[0]
            parts = likely_parts(placement)
            planned = plan_on(job, placement, parts)
        else:
            if cluster.has_shrunk and isinstance(workers, int):
                job = job.with_settings(workers=min(workers, sum(node.slots for node in nodes)))
            hosts = () if cluster.is_local else [node.host for node in nodes]
            planned = plan(job, [len(node.hardware.gpus) for node in nodes], hosts)
            parts = {node: node.hardware for node in nodes[: len(planned.by_node())]}
        self._planned_on = nodes
        return LaunchSpec(
            planned,
            tuple(Allocation(node, hardware) for node, hardware in parts.items()),
            prepared.preload,
            prepared.top,
            self._pickles,
            context.keeps_agent,
            shares_host=cluster.queues,
            awaits_devices=cluster.queues,
            reports_gpu_use=cluster.reports_gpu_use,
        )

    def _replan(
        self, context: LaunchContext, cluster: Cluster, spec: LaunchSpec, then: Callable[[LaunchSpec | None], None]
    ) -> None:
        """Before a restart: reconnect lost nodes, and plan anew if any is given up or has been added."""

        def after_own_nodes() -> None:
            has_new_nodes = any(node not in self._planned_on for node in cluster.usable_nodes)
            if has_new_nodes or any(node.is_given_up for node in spec.nodes):
                cluster.reconnect(cluster.nodes, wait_for_enough)
            else:
                then(spec)

        def wait_for_enough() -> None:
            cluster.wait_for_hosts(partial(self._has_enough_slots, cluster, spec), context.console.say, after_all_nodes)

        def after_all_nodes() -> None:
            nodes = cluster.usable_nodes
            if len(nodes) > 1 and any(node.address is None for node in nodes):
                cluster.assign_addresses(after_addresses)
            else:
                after_addresses(None)

        def after_addresses(problem: str | None) -> None:
            if problem:
                context.console.say(f"there is no restart: {problem}")
            then(None if problem else self._plan_again(context, cluster, spec))

        cluster.reconnect(spec.nodes, after_own_nodes)

    def _has_enough_slots(self, cluster: Cluster, spec: LaunchSpec) -> bool:
        before = sum(worker.computes for worker in spec.plan.workers)
        return sum(node.slots for node in cluster.usable_nodes) >= min(self.job.settings.min_workers or before, before)

    def _plan_again(self, context: LaunchContext, cluster: Cluster, spec: LaunchSpec) -> LaunchSpec | None:
        say, before = context.console.say, sum(worker.computes for worker in spec.plan.workers)
        if not self._has_enough_slots(cluster, spec):
            say(f"too few slots are left for a restart; --min-workers lets one go on with fewer than {before}")
            return None
        try:
            again = self._plan_on(context, cluster)
        except UsageError as error:
            say(f"there is no restart: {error}")
            return None
        usable = {node.host for node in cluster.usable_nodes}
        if lost := ", ".join(node.host.name for node in spec.nodes if node.host not in usable):
            say(f"going on without {lost}, with {len(again.plan.workers)} of {len(spec.plan.workers)} workers")
        return again


def _stop_at_a_save(supervisor: Supervisor, watcher: FileWatcher) -> None:
    if watcher.saved():
        supervisor.stop(SAVED_FILE)
    elif not supervisor.has_ended:
        supervisor.loop.call_later(watcher.pause, partial(_stop_at_a_save, supervisor, watcher))
