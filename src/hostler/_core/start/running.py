"""The driver's last step: run a workload's controller in this process, until it has ended."""

from __future__ import annotations

import dataclasses
from contextlib import ExitStack
from functools import partial

from hostler._core.cluster.cluster import Cluster
from hostler._core.cluster.event_loop import TaskQueue
from hostler._core.protocol.endings import CLOSED_OUTPUT
from hostler._core.store.folder import Folder
from hostler._core.supervisor.cleanup import Cleanup
from hostler._core.sync.pieces import MOST_STRAY_BYTES
from hostler._core.sync.scratch import WORK
from hostler._core.tracking.tracker import tracking
from hostler._core.workload.base import Launch, Workload
from hostler._core.workload.console import Console
from hostler._core.workload.controller import Controller
from hostler._core.workload.outcome import Outcome
from hostler._core.workload.signals import Signals


def make_controller(launch: Launch, workload: Workload, folder: Folder, held: ExitStack) -> Controller:
    assert launch.cluster
    launch.cluster.deliver(folder, folder.snapshots()[-1])
    return held.enter_context(workload.controller(launch, launch.cluster, folder))


def run_here(launch: Launch, folder: Folder, controller: Controller) -> Outcome:
    assert launch.cluster
    cluster, console, prepared = launch.cluster, launch.console, launch.prepared
    loop, signals = cluster.loop, Signals(cluster.agents, controller)
    # The tracker is left last, after the signal handlers, so that a Ctrl-C can cut short the wait for it.
    with ExitStack() as tracked, signals.catching(launch.under_scheduler):
        console.on_closed = partial(loop.post, partial(controller.stop, CLOSED_OUTPUT))
        controller.start()
        tracked.enter_context(tracking(folder, prepared.job.settings, prepared.environment, console.say))
        loop.run_until(lambda: controller.has_ended)
        _copy_back_working_files(cluster, folder, console, signals, controller)
        launch.release()
    console.end_line()
    return dataclasses.replace(controller.outcome, signals=tuple(signals.received))


def _copy_back_working_files(
    cluster: Cluster, folder: Folder, console: Console, signals: Signals, controller: Controller
) -> None:
    """Fetch what workers wrote in their working folder on hosts that do not see ours, before the agents end."""
    apart = [(node, node.scratch) for node in cluster.nodes if node.scratch and not node.agent.loss]
    if not apart or not folder.exists():
        return
    from hostler._core.sync.mirror import Mirror

    def say(text: str) -> None:
        cluster.loop.post(partial(console.say, text))

    copies = []
    for node, scratch in apart:
        destination = folder.path / f"from-{node.host.name}"
        copies.append(Mirror(node.agent, node.host.name, scratch, WORK, destination, say, most_bytes=MOST_STRAY_BYTES))
    cleanup = signals.target = Cleanup(cluster.loop, TaskQueue(cluster.loop, "disk"), copies, console.say)
    cleanup.start()
    if controller.stop_request:
        cleanup.stop(controller.stop_request)
    cluster.loop.run_until(lambda: cleanup.has_ended)
