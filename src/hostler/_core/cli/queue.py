"""`hostler queue`: show who holds each device, and who waits."""

from __future__ import annotations

from typing import Any

from hostler._core.backends.registry import job_options
from hostler._core.cli.command import Command, Report, say
from hostler._core.errors import UnavailableError
from hostler._core.options.fields import Option, options_of

_ABOUT = """\
Show who holds each device of this machine or of the hosts, and who waits, in the order in which they are served.
It shows all users' runs, and the processes that NVML sees on GPUs."""
_WHERE = ("hosts", "hostfile", "via", "ssh_port", "python")


def _queue(given: dict[str, Any], _arguments: list[str]) -> int:
    from hostler._core.gpu_queue.client.listing import queue_text
    from hostler._core.invocation.jobs import complete, settings_of
    from hostler._core.job.text import strict_json

    values = complete(given)
    settings = settings_of({name: values[name] for name in _WHERE if name in values})
    if settings.via:
        from hostler._core.via.relay import read_queues_via

        queues = read_queues_via(settings)
    else:
        from hostler._core.gpu_queue.client.listing import read_queues

        queues = read_queues(settings)
    problems = [f"{host} cannot be asked: {problem}" for host, problem in queues["unreachable"].items()]
    if not queues["devices"]:
        raise UnavailableError("; ".join(problems))
    print(strict_json(queues) if given.get("json") else queue_text(queues), flush=True)
    for problem in problems:
        say(f"warning: {problem}")
    return 0


def _options() -> list[Option]:
    return [*(option for option in job_options() if option.name in _WHERE), *options_of(Report)]


COMMAND = Command("queue [OPTIONS]", _ABOUT, _options, _queue, 0, 0)
