"""The events in a run folder's `events.jsonl`, and the statuses that they lead to.

These are part of the folder's format: add kinds and keys, but never rename or remove one. Readers
pass over kinds that they do not know, since a later release may have written the folder.
"""

from __future__ import annotations

from typing import Any, Literal, TypedDict

from hostler._core.protocol.findings import Finding

EndStatus = Literal["succeeded", "stopped", "pruned", "failed"]
# `lost` is never written: it is a run without an `ended` event whose launcher is gone.
Status = Literal["pending", "running", "lost", EndStatus]


class _ErrorCause(TypedDict):
    rank: int | None  # None if no single rank is at fault.
    type: str
    message: str


class ErrorDetails(TypedDict, total=False):
    """Where a failure happened, as far as that is known."""

    host: str
    worker: str  # Its label, such as `worker-0`.
    log: str | None
    last_lines: list[str]


class ErrorRecord(_ErrorCause, ErrorDetails, total=False):
    """A failure, as events and JSON summaries hold it."""

    traceback: str | None


class _Timed(TypedDict, total=False):
    time: float  # The writer adds it if need be, so it is always there for a reader.


class DetachedEvent(_Timed):
    """A launcher in the background is about to take the run over."""

    event: Literal["detached"]


class SubmittedEvent(_Timed):
    """The run waits in a scheduler's queue."""

    event: Literal["submitted"]
    backend: str | None
    id: str | None


class WaitingEvent(_Timed):
    """Nothing runs until devices are free, another run has succeeded, or a host can be reached."""

    event: Literal["waiting"]
    reason: str  # What for, as in "2 GPUs on a or b".


class LaunchedEvent(_Timed):
    """A launcher has begun to drive the run or sweep. Each resume adds one."""

    event: Literal["launched"]
    host: str
    pid: int


class _WorkerRole(TypedDict):
    rank: int
    role: str
    index: int


class PlannedWorker(_WorkerRole, total=False):
    host: str  # Absent in a process that no launcher started.


class _AttemptDetails(TypedDict, total=False):
    note: str | None  # Why less is preloaded than the target imports.
    devices: str  # As in "GPUs 0, 1".
    resume_args: str  # What this attempt has besides the job's arguments, as for a shell.


class AttemptEvent(_Timed, _AttemptDetails):
    """A gang is starting. Each restart and each resume adds one."""

    event: Literal["attempt"]
    workers: list[PlannedWorker]


class WorkerStartedEvent(_Timed):
    event: Literal["worker-started"]
    rank: int
    pid: int


class WorkerModeEvent(_Timed):
    """A worker runs in a fork of the template (warm), or in a new interpreter, and why."""

    event: Literal["worker-mode"]
    rank: int
    warm: bool
    reason: str | None


class WorkerEndedEvent(_Timed):
    event: Literal["worker-ended"]
    rank: int
    status: int  # The exit status, or the signal's number made negative.


class _Defaults(TypedDict, total=False):
    defaults: dict[str, Any]  # Those of a function's parameters that are plain values, by dotted name.


class ParamsEvent(_Timed, _Defaults):
    """The chief has called the target with these arguments."""

    event: Literal["params"]
    params: dict[str, Any]


class ParserOption(TypedDict):
    """One option or positional argument of a program's parser."""

    name: str  # Where its value goes: argparse's `dest`.
    flags: list[str]  # Its spellings. A positional argument has none.
    takes: int | str  # How many values: a number, or argparse's `?`, `*`, `+`, `...` for the rest, `A...` a subcommand.
    repeats: bool  # A second use may add to the first.


class ParserRecord(TypedDict):
    program: str  # The name of the script's file, or of the module.
    options: list[ParserOption]
    abbreviates: bool


class ParserEvent(_Timed, ParserRecord):
    """A parser in the chief, or in a Python process of its command, has taken its arguments."""

    event: Literal["parser"]


class MetricsDetails(TypedDict, total=False):
    """What is known of values that did not come from `hostler.log`."""

    # By a hook into a library, from W&B's summary, or from the output.
    source: Literal["captured", "summary", "printed"]
    counted: bool  # The library has counted the steps, and may begin again at 0 in each attempt.
    axis: str  # The metric that the step is the value of.
    x: float  # That value, if it is no whole number.


class ConfigEvent(_Timed):
    """The parameters that the program has, by dotted name. They replace the earlier ones of their source."""

    event: Literal["config"]
    source: str  # The program's name, for its own parser or config; or a library, such as `trainer` or `wandb`.
    config: dict[str, Any]


class MetricsEvent(_Timed, MetricsDetails):
    event: Literal["metrics"]
    rank: int
    step: int | None
    values: dict[str, Any]  # NaN and infinities are text.


class StageEvent(_Timed):
    """The chief has begun a library's training, a W&B run or a plain loop. The metrics that follow belong to it."""

    event: Literal["stage"]
    kind: Literal["training", "wandb", "loop", "next-loop"]  # The last is never in the stage before it.
    key: str  # The same in each attempt.


class SavedEvent(_Timed):
    """The chief has written a file after it had logged metrics. It may be a checkpoint of the code's own."""

    event: Literal["saved"]
    file: str


class RestoredEvent(_Timed):
    """The chief has read a file of a `saved` event of an earlier attempt, or else our checkpoint of this step."""

    event: Literal["restored"]
    file: str | None
    step: int | None


class _LoopDetails(TypedDict, total=False):
    counted: bool  # As in `MetricsDetails`.
    waits: list[float]  # Since the event before: the seconds spent waiting for data, and for other ranks.


class LoopEvent(_Timed, _LoopDetails):
    """The `loop/` metrics of the chief's steps since the event before."""

    event: Literal["loop"]
    rank: int
    step: int
    values: dict[str, Any]


class _OfTrial(TypedDict, total=False):
    trial: str  # In a sweep's events: the first that has had it.


class FindingEvent(_Timed, Finding, _OfTrial):
    event: Literal["finding"]


class ResourceUse(TypedDict):
    cpu: float  # In cores.
    memory: int  # Bytes.
    gpu: int | None  # Percent.
    gpu_memory: int | None


class UsageEvent(_Timed, ResourceUse):
    event: Literal["usage"]
    rank: int


class CheckpointEvent(_Timed):
    event: Literal["checkpoint"]
    step: int | None


class SavingEvent(_Timed):
    """The chief has waited this long for a save."""

    event: Literal["saving"]
    seconds: float


class IntegrationEvent(_Timed):
    """What a hook into a library must know in later attempts, such as the last checkpoint that it saw complete."""

    event: Literal["integration"]
    key: str
    state: Any  # It replaces the earlier one of that key.


class FilesChangedEvent(_Timed):
    """These files were added or changed after the command, and have been read as they then were."""

    event: Literal["files-changed"]
    files: list[str]


class DiscardedEvent(_Timed):
    """A trial has met another's files. Nothing before this counts, and it runs again from the start."""

    event: Literal["discarded"]


class ResultEvent(_Timed):
    event: Literal["result"]
    rank: int
    value: Any


class StoppingEvent(_Timed):
    event: Literal["stopping"]
    reason: str


class FailureEvent(_Timed, ErrorRecord):
    """An attempt has failed. A restart may follow."""

    event: Literal["failure"]


class _EndDetails(TypedDict, total=False):
    reason: str | None  # Why it was stopped.
    error: ErrorRecord | None
    usage: bool  # The error is one of bad usage, so the exit status is 2.


class EndedEvent(_Timed, _EndDetails):
    event: Literal["ended"]
    status: EndStatus


class LimitsEvent(_Timed):
    """A sweep's limits for this launch, such as its number of trials."""

    event: Literal["budget"]
    budget: dict[str, Any]


class TrialAskedEvent(_Timed):
    """The sampler has drawn a trial's parameters."""

    event: Literal["trial-asked"]
    record: dict[str, Any]


class _StartedBy(TypedDict, total=False):
    member: int  # In a sweep of several jobs.


class TrialStartedEvent(_Timed, _StartedBy):
    event: Literal["trial-started"]
    number: int
    slot: int
    host: str
    devices: str


class TrialReportEvent(_Timed):
    """A trial's objective at one step, as the pruner sees it."""

    event: Literal["trial-report"]
    number: int
    step: int
    value: float


class PruningMetricEvent(_Timed):
    """The sweep has found which logged metric its result follows. Trials report that one from now on."""

    event: Literal["pruning-metric"]
    name: str


class _LastMetrics(TypedDict, total=False):
    metrics: dict[str, Any]
    changed: dict[str, Any]  # What the program made of parameters that it did not keep as they were given.


class TrialEndedEvent(_Timed, _LastMetrics):
    """A trial has ended. One that was interrupted has no such event, and runs again on a resume."""

    event: Literal["trial-ended"]
    number: int
    status: EndStatus
    values: list[float] | None
    error: ErrorRecord | None
    reason: str | None
    seconds: float


class JobJoinedEvent(_Timed):
    """One of a sweep's several jobs has started. It is a member until it has left; a requeued job is a new one."""

    event: Literal["job-joined"]
    member: int
    job: str  # The scheduler's id.
    host: str
    slots: int
    deadline: float | None  # Of `--time-limit`.


class JobLeftEvent(_Timed):
    """No process of a member runs a trial any more, so others may take up those that it has not ended."""

    event: Literal["job-left"]
    member: int
    cause: Literal["idle", "stopped", "wall-time", "lost"]
    unsaved: list[int]  # Its unfinished trials that saved no checkpoint in it, if it has ended no trial either.


class JobFailedEvent(_Timed):
    """One of a sweep's several jobs could not run trials."""

    event: Literal["job-failed"]
    error: ErrorRecord


class SearchSizeEvent(_Timed):
    """The jobs of this submission draw no more than this many points in all."""

    event: Literal["search-size"]
    points: int


class AbortedEvent(_Timed):
    """One of a sweep's several jobs has found that none can go on."""

    event: Literal["aborted"]
    error: ErrorRecord
    usage: bool


Event = (
    DetachedEvent
    | SubmittedEvent
    | WaitingEvent
    | LaunchedEvent
    | AttemptEvent
    | WorkerStartedEvent
    | WorkerModeEvent
    | WorkerEndedEvent
    | ParamsEvent
    | ParserEvent
    | ConfigEvent
    | MetricsEvent
    | StageEvent
    | SavedEvent
    | RestoredEvent
    | LoopEvent
    | FindingEvent
    | UsageEvent
    | CheckpointEvent
    | SavingEvent
    | IntegrationEvent
    | FilesChangedEvent
    | DiscardedEvent
    | ResultEvent
    | StoppingEvent
    | FailureEvent
    | EndedEvent
    | LimitsEvent
    | TrialAskedEvent
    | TrialStartedEvent
    | TrialReportEvent
    | PruningMetricEvent
    | TrialEndedEvent
    | JobJoinedEvent
    | JobLeftEvent
    | JobFailedEvent
    | SearchSizeEvent
    | AbortedEvent
)
