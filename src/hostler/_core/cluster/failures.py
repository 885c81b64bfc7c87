"""Failures, and how to pick from all that went wrong in a gang the one that came first."""

from __future__ import annotations

import dataclasses
import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

from hostler._core.options.durations import format_duration
from hostler._core.protocol import messages
from hostler._core.protocol.endings import describe_status, signal_name
from hostler._core.protocol.events import ErrorDetails, ErrorRecord
from hostler._core.protocol.specs import ExceptionReport

NOT_FINITE = "NonFiniteWeights"

_MOST_NAMED = 8
_LOST_PEER = re.compile(
    r"connection (reset|closed|refused)|closed by (remote )?peer|socket closed|broken pipe|failed to recv"
    r"|remote process exited|ncclRemoteError|coordination service|collective ops is aborted"
    r"|UnavailableError|UNAVAILABLE|DistNetworkError|DistStoreError",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Failure:
    """One thing that went wrong: an exception, a death, a lost host or a timeout."""

    rank: int | None  # None if no single rank is at fault.
    type: str
    message: str
    traceback: str | None = None
    raised: bool = False  # The code raised it, so its process lived to tell.
    usage: bool = False  # It is bad usage, so the exit status is 2.
    explained: bool = False  # The message says all, so the traceback is not shown.
    dying_peers: Sequence[int] = ()  # Ranks that were already exiting when this was reported.
    exception: bytes = b""  # Pickled, for a Python caller.
    worker: int | None = None  # The worker that `rank` is a process of, if that is a launcher.
    details: ErrorDetails = field(default_factory=lambda: ErrorDetails())

    @classmethod
    def from_exception(cls, rank: int, error: ExceptionReport) -> Failure:
        return cls(rank, **error, raised=True)

    @classmethod
    def from_raised(cls, message: messages.TargetRaised) -> Failure:
        if message.error["type"] == "SystemExit":
            return cls(message.rank, "exit", describe_status(message.status), dying_peers=message.dying_peers)
        return cls(message.rank, **message.error, raised=True, dying_peers=message.dying_peers, exception=message.data)

    @classmethod
    def from_death(cls, death: messages.WorkerDied) -> Failure:
        if death.template_status is not None:
            return cls(None, "TemplateDied", f"the warm template {describe_status(death.template_status)}")
        message = describe_status(death.status)
        if death.out_of_memory and death.status in (-signal.SIGKILL, 128 + signal.SIGKILL):
            message += ", and it looks like the kernel's OOM killer: the machine ran out of memory"
        elif death.status == -signal.SIGKILL:
            message += " from outside (the OOM killer does that too, but the kernel counted no such kill)"
        return cls(death.rank, signal_name(-death.status) if death.status < 0 else "exit", message)

    @classmethod
    def from_start_timeout(cls, missing: Sequence[int], seconds: float) -> Failure:
        if missing:
            cause = f"{'rank' if len(missing) == 1 else 'ranks'} {', '.join(map(str, missing))} never came"
        else:
            cause = "the ranks cannot reach each other"
        message = f"the gang did not form in {format_duration(seconds)}: {cause}; --start-timeout allows more"
        return cls(min(missing, default=None), "StartTimeout", message)

    @classmethod
    def from_unfinished(cls, rank: int, names: Sequence[str]) -> Failure:
        shown = ", ".join(names[:_MOST_NAMED]) + (" and more" if names[_MOST_NAMED:] else "")
        message = (
            f"it ended without waiting for {shown}, which had to be killed: end a shell script with `wait`, "
            "or call `wait()` on each Popen. Kill one that is only a helper"
        )
        return cls(rank, "UnfinishedProcess", message, explained=True)

    @classmethod
    def from_weights(cls, checked: messages.WeightsChecked) -> Failure:
        advice = "lower the learning rate, clip the gradients, or look for NaN in the data"
        message = f"the training has left no usable model: {checked.problem}; {advice}"
        return cls(checked.own_rank, NOT_FINITE, message, explained=True, worker=checked.rank)

    @classmethod
    def from_json(cls, error: ErrorRecord, usage: bool) -> Failure:
        details = cast("ErrorDetails", {k: v for k, v in error.items() if k in ErrorDetails.__annotations__})
        return cls(error["rank"], error["type"], error["message"], error.get("traceback"), usage=usage, details=details)

    @property
    def is_lost_peer(self) -> bool:
        """Tell whether this reads like the effect of another rank's failure."""
        return self.raised and bool(_LOST_PEER.search(f"{self.type} {self.message}"))

    def with_details(self, details: ErrorDetails) -> Failure:
        """Return a copy with those of the details that it does not have yet."""
        return dataclasses.replace(self, details={**details, **self.details})

    def to_json(self) -> ErrorRecord:
        traceback = None if self.explained else self.traceback
        return {"rank": self.rank, "type": self.type, "message": self.message, "traceback": traceback, **self.details}


# Not a fault: an attempt is ended with this so that the next can use a host that has come back.
GROWING = Failure(None, "Growing", "a host has come back")
NO_HOSTS_LEFT = Failure(None, "HostLost", "no host that is left can run the job", explained=True)


def first_failure(failures: Sequence[Failure]) -> Failure:
    """Return the likely cause among failures in the order of their arrival.

    That order is not enough, since a peer's report of a broken connection can arrive before its cause.
    """
    first = next((each for each in failures if not each.is_lost_peer), failures[0])
    return next((each for each in failures if each.rank in first.dying_peers and not each.raised), first)
