"""The agent's part in `--install`: have the environment built, so that the agent can start again in its Python."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from hostler._core.agent import environments
from hostler._core.errors import UsageError
from hostler._core.machine.loop import Connection, Loop
from hostler._core.protocol import messages


def prepare_environment(
    request: messages.EnterEnvironment,
    loop: Loop,
    send: Callable[[messages.Progress | messages.Reply], None],
    on_ready: Callable[[Path], None],
) -> None:
    """Call `on_ready` with the Python, or else reply. A child does the building, so that the agent goes on pinging."""
    if python := environments.find_built(request.spec):
        on_ready(python)
        return
    if not (request.is_last_offer or environments.find_uv()):
        send(request.reply(environments.platform()))
        return
    reading, writing = os.pipe()
    if os.fork() == 0:
        _build(request, writing)
    os.close(writing)
    problem = "the build of the environment was killed"

    def on_message(message: messages.Progress | messages.Reply) -> None:
        nonlocal problem
        if isinstance(message, messages.Reply):
            problem = str(message.problem)
        else:
            send(message)

    def on_end() -> None:
        os.close(reading)
        if python := environments.find_built(request.spec):
            on_ready(python)
        else:
            send(request.refuse(f"--install: {problem}", usage=True))

    Connection[messages.Progress | messages.Reply, messages.Ping](loop, reading, on_message, on_end)


def _build(request: messages.EnterEnvironment, writing: int) -> None:
    try:
        with open(writing, "wb", buffering=0) as agent:
            try:
                if request.data:
                    environments.keep_uv(request.data)
                environments.build(
                    request.spec,
                    lambda text: agent.write(messages.encode(messages.Progress(id=request.id, text=text))),
                )
            except (OSError, UsageError) as error:
                agent.write(messages.encode(request.refuse(str(error))))
    finally:
        os._exit(0)
