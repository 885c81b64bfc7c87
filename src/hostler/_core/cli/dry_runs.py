"""`--dry-run`: print the plan and the back end's request, starting and contacting nothing."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hostler._core.backends.base import Backend, ResourceRequest, Submitter, backend_for
from hostler._core.backends.options import GpuNodeOptions, read_options
from hostler._core.backends.registry import note_ignored_options
from hostler._core.cli.command import say
from hostler._core.job.hardware import Hardware, choose_gpus
from hostler._core.job.hosts import Host
from hostler._core.job.invocation import Invocation
from hostler._core.job.job import Job
from hostler._core.job.plan import plan
from hostler._core.job.text import strict_json
from hostler._core.machine.devices import find_hardware
from hostler._core.protocol.events import Event
from hostler._core.store.folder import Folder
from hostler._core.store.secrets import given_secrets, without
from hostler._core.sweep.settings import SweepLimits
from hostler._core.sweep.slots import spread, sweep_request
from hostler._core.sweep.spec import SweepSpec
from hostler._core.sweep.study import describe_search
from hostler._core.views.runs import plan_summary, plan_text, request_text

_MASK = "***"


def dry_run(job: Job, invocation: Invocation) -> int:
    backend = backend_for(ResourceRequest.of_run(job, Path(invocation.root)))
    backend.check()
    hosts = backend.expected_hosts()
    planned = plan(job, 0 if hosts else len(_local_hardware(job).gpus), hosts)
    note_ignored_options(job.settings, say)
    for note in (*_assumptions(job, hosts), *planned.notes):
        say(f"note: {note}")
    request = _request(backend, invocation)
    print(
        strict_json(plan_summary(planned, request)) if invocation.json else plan_text(planned) + request_text(request)
    )
    return 0


def dry_sweep(job: Job, spec: SweepSpec, limits: SweepLimits, earlier: Sequence[Event], invocation: Invocation) -> int:
    from hostler._core.views.sweep_preview import preview, preview_text

    spec.check(job, limits)
    backend = backend_for(sweep_request(job, limits, Path(invocation.root)))
    backend.check()
    hosts = backend.expected_hosts()
    unseen = [(Hardware.assumed(host.name, _gpus_needed(host, job, limits)), host.slots) for host in hosts]
    slots = spread(job, limits, unseen or [(_local_hardware(job), None)])
    name = invocation.name or job.target.stem
    facts = preview(Folder(Path(invocation.root, name).absolute(), name), job, spec, limits, earlier, say)
    planned, request = slots[0].plan(), _request(backend, invocation)
    note_ignored_options(job.settings, say)
    for note in _assumptions(job, hosts):
        say(f"note: {note}")
    if invocation.json:
        devices = [[gpu.name for part in slot.parts.values() for gpu in part.gpus] for slot in slots]
        print(strict_json(plan_summary(planned, request) | facts | {"slots": devices}))
    else:
        count = f"{facts['trials']:,} trials" if facts["trials"] is not None else "trials until it is stopped"
        print(f"{describe_search(facts['sampler'])} of {count}, {len(slots)} at a time; each is")
        print(f"{plan_text(planned)}\n\n{preview_text(facts)}{request_text(request)}")
    return 0


def _gpus_needed(host: Host, job: Job, limits: SweepLimits) -> int:
    """Return how many GPUs to assume for a host that is not contacted: those that the options ask for."""
    if gpus := read_options(GpuNodeOptions, job.settings).gpus_per_node:
        return gpus
    return (host.slots or 1) if limits.gpus_per_trial else 0


def _local_hardware(job: Job) -> Hardware:
    if job.settings.via:
        return Hardware.assumed(job.settings.via, len(job.settings.devices) or job.settings.num_gpus or 0)
    given = dict(entry.split("=", 1) for entry in job.settings.env if "=" in entry)
    return choose_gpus(find_hardware({**os.environ, **given}), job.settings)


def _assumptions(job: Job, hosts: Sequence[Host]) -> list[str]:
    unknown = [host.name for host in hosts if host.slots is None and not host.role]
    named = ", ".join(unknown[:8]) + (", ..." if len(unknown) > 8 else "")
    notes = [f"the slots of {named} count as 1 here; a real run gives each GPU one"] if unknown else []
    if job.settings.queue:
        notes.append("this is the plan without --queue; a real run checks that the job fits, and gets only its share")
    return notes


def _request(backend: Backend, invocation: Invocation) -> Any:
    job = backend.request.job
    secrets = given_secrets({"job": job.to_json()})
    scheduler: Submitter | None = backend.scheduler() if backend.must_submit() else None
    if job.settings.via:
        from hostler._core.via.relay import Relay

        scheduler = Relay(job.settings)
    if scheduler is None:
        return without(backend.describe(), secrets)
    name = invocation.name or job.target.stem
    if job.action and job.action.model_dir:
        name = f"{os.path.basename(job.action.model_dir)}/0000-{job.action.name}"
    masked = {entry.partition("=")[0]: _MASK for entry in job.settings.env}
    return without(scheduler.describe(Folder(backend.request.root / name, name), masked), secrets)
