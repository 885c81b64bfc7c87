"""`hostler queue`: ask machines for their queues, and lay those out as text."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from hostler._core.backends.base import ResourceRequest, backend_for
from hostler._core.cluster.agent_connection import AgentConnection, Agents
from hostler._core.cluster.event_loop import EventLoop
from hostler._core.gpu_queue.client.leases import FOR_HOSTS
from hostler._core.gpu_queue.host.board import CPU, GPU, Board
from hostler._core.gpu_queue.host.occupancy import describe_user, waiters
from hostler._core.job.hardware import Hardware
from hostler._core.job.hosts import LOCAL_HOST
from hostler._core.job.job import Job
from hostler._core.job.settings import Settings
from hostler._core.job.target import Target
from hostler._core.job.text import table
from hostler._core.options.durations import format_duration
from hostler._core.protocol import messages
from hostler._core.protocol.specs import QueueWaiter


def read_queues(settings: Settings) -> dict[str, Any]:
    """Return the devices of the hosts or of this machine, who waits for them, and which hosts did not answer."""
    backend = backend_for(ResourceRequest.of_run(Job(Target("command", ""), settings), Path()))
    devices: list[dict[str, Any]] = []
    waiting: dict[str, dict[str, Any]] = {}
    unreachable: dict[str, str] = {}
    with closing(Agents(EventLoop())) as agents:
        hosts = backend.expected_hosts() or [LOCAL_HOST]
        for host, agent in [(host, agents.connect(backend.start_agent(host, {}))) for host in hosts]:
            name = os.uname().nodename if host is LOCAL_HOST else host.name
            try:
                own, waits = _read_queue(agent)
            except OSError as error:
                unreachable[name] = str(error)
                continue
            devices += [{"host": name, **each} for each in own]
            for each in waits:
                if each["pool"] in (GPU, CPU):
                    waiting.setdefault(each["id"], _entry(each))["hosts"].append(name)
    # These have no ticket on any host yet, since they stand behind others like them.
    for each in waiters(Board()) if sys.platform == "linux" else ():
        if each["pool"].startswith(FOR_HOSTS):
            waiting.setdefault(each["id"], _entry(each))
    in_order = sorted(waiting.values(), key=lambda each: (-each["priority"], each["since"]))
    return {"devices": devices, "waiting": in_order, "unreachable": unreachable}


def _read_queue(agent: AgentConnection) -> tuple[list[dict[str, Any]], list[QueueWaiter]]:
    hardware = Hardware.from_json(agent.ask(messages.DescribeHost(packages=(), addresses=False))["hardware"])
    gpus = [gpu.position for gpu in hardware.gpus if gpu.position is not None]
    report = agent.ask(messages.DescribeQueue(gpus=gpus, cpus=hardware.threads))
    # Beside GPUs, a machine's many idle CPUs would only be noise.
    shown = [each for each in report["devices"] if each["kind"] == GPU or each["holders"] or not gpus]
    return [{**each} for each in shown], report["waiting"]


def _entry(waiter: QueueWaiter) -> dict[str, Any]:
    kind = waiter["pool"].removeprefix(FOR_HOSTS)[: len(GPU)]
    shown = {key: value for key, value in waiter.items() if key not in ("id", "pool")}
    return {**shown, "kind": kind, "hosts": []}


def queue_text(queues: Mapping[str, Any]) -> str:
    devices = [("HOST", "DEVICE", "HELD BY", "FOR")]
    for device in queues["devices"]:
        place = device["host"], f"{device['kind'].upper()} {device['index']}"
        for holder in device["holders"]:
            who = describe_user(holder)
            if holder["run"] and not holder["queued"]:
                who += ", without --queue"
            devices.append((*place, who, _since(holder["since"])))
        if not device["holders"]:
            devices.append((*place, "free", ""))
    waiting = [("WAITING", "USER", "NEEDS", "PRIORITY", "FOR", "ON", "")]
    for each in queues["waiting"]:
        needs = f"{each['count']} {each['kind'].upper()}{'s' if each['count'] > 1 else ''}"
        hosts = ", ".join(each["hosts"]) or "its hosts"
        note = "free devices are kept for it" if each["reserves"] else ""
        waiting.append(
            (each["run"] or "?", each["user"] or "?", needs, each["priority"], _since(each["since"]), hosts, note)
        )
    return f"{table(devices)}\n\n{table(waiting) if queues['waiting'] else 'nobody waits'}"


def _since(when: float | None) -> str:
    return "" if when is None else format_duration(max(round(time.time() - when), 0))
