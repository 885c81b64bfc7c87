"""The launcher's part in `--install`: have each agent enter the project's environment before anything else."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from hostler._core.agent.environments import uv_for
from hostler._core.cluster.agent_connection import AgentConnection
from hostler._core.errors import UsageError
from hostler._core.job.hosts import LOCAL_HOST, Host
from hostler._core.protocol import messages
from hostler._core.protocol.specs import EnvironmentSpec

R = TypeVar("R")


def install_then(
    agent: AgentConnection, host: Host, spec: EnvironmentSpec, say: Callable[[str], None], request: messages.Request[R]
) -> Callable[[], R]:
    """Like `agent.request`, but the agent first enters the environment. So all hosts build theirs at once."""
    agent.on_progress = say if host is LOCAL_HOST else lambda text: say(f"{host.name}: {text}")
    result: Future[R] = Future()

    def work() -> None:
        try:
            if platform := agent.ask(messages.EnterEnvironment(spec=spec, is_last_offer=False)):
                agent.ask(messages.EnterEnvironment(spec=spec, is_last_offer=True, data=uv_for(platform)))
            result.set_result(agent.ask(request))
        except (OSError, UsageError) as error:
            result.set_exception(error)

    threading.Thread(target=work, name="hostler-install", daemon=True).start()
    return result.result
