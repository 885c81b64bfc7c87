"""The launcher's part in `--install`: have each agent enter the project's environment before anything else."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from hostler._core.agent.uv import uv_for
from hostler._core.cluster.agent_connection import AgentConnection
from hostler._core.errors import UsageError
from hostler._core.job.hosts import LOCAL_HOST, Host
from hostler._core.project.environment_spec import Environment
from hostler._core.protocol import messages

R = TypeVar("R")

_packing = threading.Lock()  # Every host's thread asks at once, and one is to do the work.
_uv_for = functools.cache(uv_for)


def install_then(
    agent: AgentConnection,
    host: Host,
    environment: Environment,
    say: Callable[[str], None],
    request: messages.Request[R],
) -> Callable[[], R]:
    """Like `agent.request`, but the agent first enters the environment. So all hosts build theirs at once."""
    agent.on_progress = say if host is LOCAL_HOST else lambda text: say(f"{host.name}: {text}")
    result: Future[R] = Future()
    spec = environment.spec

    def work() -> None:
        try:
            if needs := agent.ask(messages.EnterEnvironment(spec=spec)):
                with _packing:
                    uv = _uv_for(needs["needs_uv"]) if needs["needs_uv"] else b""
                    data = uv + environment.archive
                agent.ask(messages.EnterEnvironment(spec=spec, uv_bytes=len(uv), data=data))
            result.set_result(agent.ask(request))
        except (OSError, UsageError) as error:
            result.set_exception(error)

    threading.Thread(target=work, name="hostler-install", daemon=True).start()
    return result.result
