"""What the watchers of a loop share: this process's rank, the user's line, and sending a finding."""

from __future__ import annotations

import linecache
import os

from hostler._core.integrations.hooking import runtime_spec, send, torch_group
from hostler._core.integrations.users_code import users_frames
from hostler._core.protocol import messages
from hostler._core.protocol.findings import FindingKind, place_text

_sent: set[str] = set()


def rank_and_size() -> tuple[int, int]:
    if distributed := torch_group():
        return int(distributed.get_rank()), int(distributed.get_world_size())
    own = os.environ.get("RANK", "")
    return int(own) if own.isdecimal() else runtime_spec()["rank_info"]["rank"], 1


def users_line() -> str:
    """Return the innermost line of the user's own code that this thread is in."""
    for frame in users_frames():
        if not (path := frame.f_code.co_filename).startswith("<"):
            return place_text(path, frame.f_lineno, linecache.getline(path, frame.f_lineno))
    return "the training loop"


def report_finding(kind: FindingKind, step: int | None, text: str) -> None:
    if kind not in _sent:
        _sent.add(kind)
        send(messages.Found(finding=kind, own_rank=rank_and_size()[0], step=step, text=text))
