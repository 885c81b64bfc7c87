"""Where each rank of a live run is, for `show --stacks` and for a stall.

The command and the launcher may be on different hosts, so the request and the reply are files in the run folder.
"""

from __future__ import annotations

import json
import re
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

from hostler._core.cluster.agent_connection import AgentConnection
from hostler._core.errors import UsageError
from hostler._core.protocol import messages
from hostler._core.store.files import RequestFile, replace_file
from hostler._core.store.folder import Folder
from hostler._core.store.layout import STACKS_REPLY, STACKS_REQUEST

R = TypeVar("R")

_DUMP_SECONDS, _PATIENCE_SECONDS = 0.5, 15
_COLLECTIVE = re.compile(r"distributed|collective|multihost|mpi_ops")
_OUR_FRAME = re.compile(r'  File "(<frozen |.*/hostler/_core/)')
_NO_STACK = "  (its code has not begun, has returned, or is not Python)"


def ask_agents(agents: Sequence[AgentConnection], make_request: Callable[[], messages.Request[R]]) -> list[R]:
    values = []
    for wait in [agent.request(make_request()) for agent in agents]:
        with suppress(OSError):  # A lost host is reported as such.
            values.append(wait())
    return values


def read_stacks(agents: Sequence[AgentConnection], gang: int) -> dict[str, str]:
    """Return fresh stacks by rank, and those of a rank's subprocesses as `RANK: LABEL`. It blocks."""

    def written() -> dict[str, str]:
        replies = ask_agents(agents, lambda: messages.ReadStacks(gang=gang))
        return {who: text for reply in replies for who, text in reply.items()}

    before = written()
    for agent in agents:
        agent.send(messages.DumpStacks(gang=gang))
    time.sleep(_DUMP_SECONDS)
    return {who: text.removeprefix(before.get(who, "")) for who, text in written().items()}


def read_work(agents: Sequence[AgentConnection], gang: int) -> dict[str, list[float]]:
    return {
        who: work for reply in ask_agents(agents, lambda: messages.ReadWork(gang=gang)) for who, work in reply.items()
    }


def by_place(stacks: Mapping[int, str]) -> list[tuple[str, list[int]]]:
    """Return each place with the ranks that are there. The last is the likeliest to hold the others up."""
    groups: dict[str, list[int]] = defaultdict(list)
    for rank, dump in sorted(stacks.items()):
        groups[_frames(dump)].append(rank)
    # Of groups as large, the odd one is that which does not wait in a collective.
    return sorted(groups.items(), key=lambda group: (-len(group[1]), not _COLLECTIVE.search(group[0])))


def places_text(places: Sequence[tuple[str, Sequence[int]]]) -> str:
    return "\n".join(f"{ranks_text(ranks)}, most recent call first:\n{stack}" for stack, ranks in places)


def stacks_text(stacks: Mapping[str, str]) -> str:
    inner = {who: _frames(dump) for who, dump in stacks.items() if not who.isdecimal()}
    own = {int(who): dump for who, dump in stacks.items() if who.isdecimal()}
    own = {rank: dump for rank, dump in own.items() if dump or not any(who.startswith(f"{rank}:") for who in inner)}
    lines = [f"below rank {who}, most recent call first:\n{frames}" for who, frames in inner.items()]
    return "\n".join(filter(None, [places_text(by_place(own)), *lines])) or "no worker is running just now"


def ranks_text(ranks: Sequence[int]) -> str:
    listed = ", ".join(map(str, ranks[:16])) + (", ..." if len(ranks) > 16 else "")
    return f"ranks {listed}" if len(ranks) > 1 else f"rank {listed}"


def request_stacks(runs: Sequence[Folder]) -> dict[str, dict[str, str]]:
    """In a command: ask the runs' launchers, and return the stacks by run. One that ends meanwhile has none."""
    try:
        for run in runs:
            (run.path / STACKS_REPLY).unlink(missing_ok=True)
            (run.path / STACKS_REQUEST).touch()
    except OSError as error:
        raise UsageError(f"cannot write {error.filename}: {error.strerror}; only a run's owner can ask it") from None
    found, deadline = {}, time.monotonic() + _PATIENCE_SECONDS
    for run in runs:
        reply = RequestFile(run.path / STACKS_REPLY)
        while not reply.exists() and run.is_locked() and time.monotonic() < deadline:
            time.sleep(0.05)
        (run.path / STACKS_REQUEST).unlink(missing_ok=True)
        try:
            found[run.name] = json.loads((run.path / STACKS_REPLY).read_bytes())
        except FileNotFoundError:
            if run.is_locked():
                raise UsageError(f"the launcher of {run.name} did not answer: it may be suspended") from None
            found[run.name] = {}
    return found


def write_reply(run: Folder, stacks: Mapping[str, str]) -> None:
    with suppress(OSError):
        replace_file(run.path / STACKS_REPLY, json.dumps(stacks).encode())


def _frames(dump: str) -> str:
    frames = dump.rpartition("(most recent call first):\n")[2].splitlines()
    # Hosts keep the code in different folders, so only a file's name tells where a rank is.
    own = [re.sub(r'"[^"]*/', '"', frame) for frame in frames if frame.strip() and not _OUR_FRAME.match(frame)]
    return "\n".join(own) or _NO_STACK
