"""Every message between launcher, agent, template and worker.

    launcher <--> agent <--> template
                    ^
                    v
                  worker

Each kind is a class, and each direction is a union of them, at the end of this file. A receiver handles
its union in a `match` that ends in `unhandled`, so mypy reports a kind that is left out, and a search for
`case Kind` finds the handler. Fields must be JSON, except for `data`, which travels as raw bytes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar, cast

from hostler._core.errors import UsageError
from hostler._core.protocol.framing import FrameDecoder, frame

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform

    from hostler._core.protocol.events import (
        MetricsDetails,
        ParserRecord,
        ResourceUse,
        RestoredEvent,
        SavedEvent,
        StageEvent,
    )
    from hostler._core.protocol.findings import FindingKind, LoopFacts, Point, Sample
    from hostler._core.protocol.specs import (  # noqa: F401
        BuildNeeds,
        DeviceUse,
        EnvironmentSpec,
        ExceptionReport,
        ExpectedData,
        FilesSpec,
        HostReport,
        QueueReport,
        TemplateSpec,
        TreeEntry,
        WorkerSpec,
    )
    from hostler._core.store.checkpoints import Kind
else:

    def dataclass_transform(**_):
        return lambda cls: cls


M = TypeVar("M")
R = TypeVar("R")

_KINDS: dict[str, type] = {}


@dataclass_transform(kw_only_default=True)
class _Fields:
    """Makes a class's annotations its keyword arguments, and has mypy check them as it does a dataclass's.

    Real dataclasses compile code for each class, which for this many would slow the start of every agent.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _KINDS[cls.__name__] = cls

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


class Message(_Fields):
    data: bytes = b""


class Request(Message, Generic[R]):
    """A message that gets one `Reply`, whose value is an `R`."""

    id: str = ""  # Set by the connection that sends it.

    def reply(self, value: R) -> Reply:
        if isinstance(value, bytes):
            return Reply(id=self.id, data=value, is_bytes=True)
        return Reply(id=self.id, value=value)

    def refuse(self, problem: str, *, usage: bool = False) -> Reply:
        return Reply(id=self.id, problem=problem, usage=usage)

    def value_of(self, reply: Reply) -> R:
        """Return the reply's value, or raise its problem as a `UsageError` or an `OSError`."""
        if reply.problem is not None:
            raise UsageError(reply.problem) if reply.usage else OSError(reply.problem)
        return cast("R", reply.data if reply.is_bytes else reply.value)


class Reply(Message):
    id: str
    value: Any = None
    is_bytes: bool = False  # The value is in `data`.
    problem: str | None = None
    usage: bool = False


class Progress(Message):
    """A line for the user about a request that takes long."""

    id: str = ""
    text: str


class Ping(Message):
    """Sent in both directions between hosts, since a network that is cut closes no connection."""


# From the launcher to an agent.


class Suspend(Message):
    """The launcher is about to be suspended by Ctrl-Z, and may be silent for any time."""


class Continue(Message):
    """The launcher is no longer suspended."""


class PrepareTemplate(Message):
    """A run begins: start importing now, before its workers are asked for."""

    template: TemplateSpec


class GangMessage(Message):
    """A message about one gang, which the launcher has given this number."""

    gang: int


class ReservePorts(GangMessage):
    count: int


class StartWorkers(GangMessage):
    template: TemplateSpec
    workers: list[WorkerSpec]
    devices: DeviceUse
    stdin_rank: int | None  # The rank that reads the agent's standard input.
    lends_stdin: bool  # Any rank may read it once it stops in a debugger.
    # For stdout, and for stderr if it is a stream of its own: a terminal's columns and rows, or None for a pipe.
    terminals: list[list[int] | None]


class HoldStopCalls(GangMessage):
    """The first step of a stop: make each worker's next `should_stop` wait. The agent sends `StopCallsHeld`."""


class StopAtCall(GangMessage):
    """The second step: `should_stop` is true from this call on. Workers that never call it are interrupted."""

    call: int
    by_keyboard: bool
    spare: Sequence[int]  # Ranks not to interrupt.
    is_final: bool = False  # The run will never be resumed, so there is no need to save.


class InterruptWorkers(GangMessage):
    ranks: Sequence[int]


class KillWorkers(GangMessage):
    ranks: Sequence[int] | None = None  # None for all.
    after_saves: bool = False  # A worker that is saving a file ends that first.


class SignalWorkers(GangMessage):
    name: str  # Such as `SIGUSR1`.


class DumpStacks(GangMessage):
    """Have each worker write its Python stacks, for `ReadStacks`."""


class MarkLastWorker(GangMessage):
    """All workers but one have ended."""


class ReplyToWorker(GangMessage):
    """`data` is an encoded `Reply`, for the agent to pass on."""

    rank: int
    id: str  # The request's.


class ReleaseGang(GangMessage):
    """The gang has ended: free its ports."""


class JoinQueue(GangMessage):
    """Wait for devices, and send `DevicesGranted`. Until there is a gang, its number stands for the lease."""

    ticket: Sequence[Any]  # The fields of a `Ticket`.
    run: str
    percent: int  # Of each device.


class LeaveQueue(GangMessage):
    """Withdraw the ticket, or give back the devices."""


class StopReportingGpuUse(Message):
    """A launch has ended, and this agent lives on: it no longer uses the GPUs that it has reported."""


# Requests from the launcher to an agent.


class EnterEnvironment(Request["BuildNeeds | None"]):
    """Build the environment if need be, and go on in its Python. Nothing else may be sent before the reply.

    A host that has yet to build it replies with its needs instead. It is asked again, with uv if it lacks that and then
    the project's archive in `data`.
    """

    spec: EnvironmentSpec
    uv_bytes: int = 0


class DescribeQueue(Request["QueueReport"]):
    gpus: Sequence[int]  # Their positions.
    cpus: int


class DescribeHost(Request["HostReport"]):
    packages: Sequence[str]  # Modules whose versions are wanted.
    addresses: bool


class CountStopCalls(Request[int]):
    """How often the gang's workers on this host have called `should_stop`, in all."""

    gang: int


class ReadStacks(Request[dict[str, str]]):
    """What `DumpStacks` made the workers write, by rank, and what their subprocesses wrote, as `RANK: LABEL`."""

    gang: int


class ReadWork(Request[dict[str, list[float]]]):
    """The CPU seconds and the bytes read or written so far, by each process of `ReadStacks` and its children."""

    gang: int


class ProbeAddress(Request[bool]):
    """Whether this host reaches another's address."""

    ip: str


class SeesRunFolder(Request[bool]):
    """Whether this host shares the run folder and the working folder with the launcher."""

    record: str  # The path of `run.json`.
    created: float  # Its creation time, which tells it from another run's.
    cwd: str


class InstallCode(Request[str]):
    """Make a scratch folder with these entries, and reply with its path. `data` has the files' content, compressed."""

    entries: Mapping[str, TreeEntry]
    commit: str | None


class PrepareFiles(Request["str | None"]):
    """Do `before_attempt` of `files/attempts.py` in the scratch folder, and reply with its refusal."""

    spec: FilesSpec
    expected: ExpectedData
    goes_on: bool
    command: str


class SettleFiles(Request[None]):
    """Likewise `after_attempt`."""

    spec: FilesSpec
    expected: ExpectedData
    arguments: Sequence[str]
    running: Sequence[str]
    is_alone: bool


class DiscardOutputs(Request[None]):
    """Likewise `discard_outputs`."""

    spec: FilesSpec
    is_second_time: bool


class ScratchRequest(Request[R]):
    folder: str  # Within the scratch folder.


class ListScratchEntries(ScratchRequest["Mapping[str, TreeEntry]"]):
    """What workers have written there."""


class ReadScratchFile(ScratchRequest[bytes]):
    name: str
    entry: TreeEntry  # As it was listed.
    offset: int


class PutScratchEntry(ScratchRequest[None]):
    name: str
    entry: TreeEntry
    offset: int


class RemoveScratchEntries(ScratchRequest[None]):
    names: list[str]


class SettleScratchFolder(ScratchRequest[None]):
    """The launcher has these entries, so the host may delete them."""

    arrived: Mapping[str, TreeEntry]
    is_needed: bool  # A restart will use them.


# From an agent to the launcher.


class AgentGotSigterm(Message):
    """A scheduler is taking this host away."""


class PortsReserved(GangMessage):
    ports: list[int]


class DevicesGranted(GangMessage):
    positions: list[int]


class GpusAreTaken(GangMessage):
    """The gang has been started on GPUs that others use too."""

    users: list[tuple[int, str]]  # For each position, as text.


class StopCallsHeld(GangMessage):
    calls: int  # The most calls of `should_stop` that a worker on this host has made.


class WorkerMessage(Message):
    """A message from one worker or about it. The agent fills in whose it is."""

    gang: int = -1
    rank: int = -1


class WorkerStarted(WorkerMessage):
    pid: int


class WorkerOutput(WorkerMessage):
    stream: int  # 1 for stdout, 2 for stderr.


class WorkerUsage(WorkerMessage):
    usage: ResourceUse
    gpus: dict[str, int] | None = None  # How busy each GPU is that it holds, in percent.


class WorkerDied(WorkerMessage):
    """The worker's process has ended, though processes that it started may not have."""

    status: int  # The exit status, or the signal's number made negative.
    was_killed_by_us: bool = False
    out_of_memory: bool = False
    template_status: int | None = None  # Set if it died because its template did.


class WorkerGone(WorkerMessage):
    """The worker and all processes that it started have ended. This is the last message about it."""

    unfinished: Sequence[str] = ()  # The processes that were still at work when it succeeded, and were ended.


# From a worker to the launcher, by way of the agent.


class StartMode(WorkerMessage):
    warm: bool
    reason: str | None  # Why it is cold.


class Joining(WorkerMessage):
    """The worker has begun to wait for the other ranks."""


class Joined(WorkerMessage):
    pass


class ParserRan(WorkerMessage):
    parser: ParserRecord


class ConfigSeen(WorkerMessage):
    source: str
    values: dict[str, Any]


class SweptValuesSeen(WorkerMessage):
    """What has become of a trial's values in one of its processes. `integrations/parameters/swept.py` has the terms."""

    taken: Sequence[str] = ()
    unread: dict[str, str] | None = None  # This and the next have what was seen, in words.
    overruled: dict[str, str] | None = None
    changed: dict[str, Any] | None = None
    is_at_exit: bool = False


class WeightsChecked(WorkerMessage):
    """What is wrong with the weights of a process's last training, if anything."""

    problem: str | None
    is_hopeless: bool  # The training goes on, though they have long been so.
    own_rank: int  # Here and below: in its process group, since a worker may be a launcher of several.


class LoopRan(WorkerMessage):
    own_rank: int
    size: int  # Of its process group.
    pid: int
    points: list[Point]
    facts: LoopFacts | None  # If they have changed.
    memory: int


class ReplicasSampled(WorkerMessage):
    own_rank: int
    samples: list[Sample]


class Found(WorkerMessage):
    """A finding that only a look inside the process can make."""

    own_rank: int
    finding: FindingKind
    step: int | None
    text: str


class SubprocessFailed(WorkerMessage):
    """A Python process of a command has raised. Or its launcher says which has ended first, and with what status."""

    own_rank: int | None
    error: ExceptionReport | None = None
    status: int = 1


class CheckpointSaved(WorkerMessage):
    step: int | None


class MarkCurves(WorkerMessage):
    """An event that tells which metrics belong together. It travels with them, since their order matters."""

    event: StageEvent | SavedEvent | RestoredEvent


class BackgroundSave(WorkerMessage):
    """A background save has begun, or has ended in any way."""

    has_ended: bool


class WaitedForSave(WorkerMessage):
    seconds: float


class TargetReturned(WorkerMessage):
    """`data` is the pickled result, if a Python caller wants it."""

    value: Any
    scores: list[float | None]  # The numbers in the result, for a sweep.


class ThreadsRemain(WorkerMessage):
    """The target has returned, but threads that it started keep the worker from exiting."""


class ScriptReturned(WorkerMessage):
    """A script's `main` has returned this to a library that called it. The script itself goes on."""

    value: Any
    scores: list[float | None]


class TargetRaised(WorkerMessage):
    """`data` is the pickled exception, if a Python caller wants it."""

    error: ExceptionReport
    status: int  # What the process will exit with.
    dying_peers: Sequence[int] = ()  # Added by the agent: ranks on its host that were already exiting.


class InterruptHidError(WorkerMessage):
    """The worker was interrupted while it was handling this error, as in a `finally` block."""

    error: ExceptionReport


class AbandonCheckpointFolder(WorkerMessage):
    """The block of `checkpoint_folder` raised."""


# Requests from a worker to the launcher.


class WorkerRequest(WorkerMessage, Request[R]):
    pass


class LogMetrics(WorkerRequest[None]):
    """Only a trial with a pruner waits for the reply. Other workers send this without an `id`, and get none."""

    step: int | None
    values: dict[str, Any]
    details: MetricsDetails | None = None  # If a hook took them from another library.
    nested_rank: int | None = None  # The sender's rank under a launcher that the worker is, such as torchrun.


class TargetCalled(WorkerRequest[None]):
    """With an `id`, the launcher writes `config.yaml` and then replies, so that the program's own comes later."""

    params: dict[str, Any]
    config: dict[str, Any]  # The same, in a form that can be read back exactly.
    defaults: dict[str, Any]


# The key of the `integration` event which says that the checkpoint of `--init-from` has been read, and by what.
INITIAL_STATE_KEY = "init-from"
# Those with this prefix are about W&B's runs, and not about anything to resume a training from.
WANDB_KEY_PREFIX = "wandb-"


class KeepIntegrationState(WorkerRequest[None]):
    key: str
    state: Any


class BeginShardedSave(WorkerRequest[None]):
    """The reply comes when all ranks have sent this, and refuses if their digests differ."""

    is_chief: bool
    ranks: int
    digest: str  # Of the state's sharded tensors.


class EnterCheckpointFolder(WorkerRequest[str]):
    """The reply is the name of the draft folder that the ranks share."""

    step: int | None


class LeaveCheckpointFolder(WorkerRequest[None]):
    is_ruined: bool = False  # The weights are not finite, so it is not committed.


class FileRequest(WorkerRequest[R]):
    """From a worker whose host does not see the run folder."""

    path: str  # Counted from the outermost run folder.


class ListCheckpoints(FileRequest[list[str]]):
    pass


class FindDamage(FileRequest["str | None"]):
    """What is wrong with a committed checkpoint."""


class ListFiles(FileRequest["Mapping[str, TreeEntry]"]):
    """What is in a folder; or a file itself, as `.`."""


class ReadFile(FileRequest[bytes]):
    offset: int


class WriteFile(FileRequest[None]):
    """A piece of an entry within the folder at `path`."""

    name: str
    entry: TreeEntry
    offset: int


class AppendToFile(FileRequest[None]):
    """More of a file within a checkpoint's draft, whose size is not known yet."""


class CommitCheckpoint(FileRequest[None]):
    checkpoint_kind: Kind
    step: int | None
    is_best: bool
    keep: int
    spare: list[str]


class CallCheckpointManager(FileRequest[Any]):
    """Run a method of an Experiment's `CheckpointManager` where the model folder is."""

    method: str
    arguments: Sequence[Any]


# From a worker to its agent alone.


class LateImports(Message):
    """Modules that the template could import for the workers to come."""

    modules: list[str]


class TemplateIsStale(Message):
    """The worker had to start again cold, and so will the next ones."""

    reason: str


class StoppedPolling(Message):
    """From a subprocess: it has seen the stop, and will not call `should_stop` again."""


# From an agent to a template.


class SetVariables(Message):
    """For a template that was started before its variables were known."""

    variables: dict[str, str]


class Preload(Message):
    template: TemplateSpec


class PreloadMore(Message):
    modules: list[str]


class Fork(Message):
    """It comes with the worker's descriptors: its control file, its connection, and its three streams."""

    number: int  # By which the template will speak of this worker.
    cold_reason: str | None


# From a template to its agent.


class TemplateReady(Message):
    pass


class Forked(Message):
    number: int
    pid: int


class ForkDied(Message):
    number: int
    status: int


class ForkGone(Message):
    number: int
    unfinished: Sequence[str]  # As in `WorkerGone`.


HostRequest = (
    DescribeHost
    | DescribeQueue
    | ProbeAddress
    | SeesRunFolder
    | InstallCode
    | ListScratchEntries
    | ReadScratchFile
    | PutScratchEntry
    | RemoveScratchEntries
    | SettleScratchFolder
    | PrepareFiles
    | SettleFiles
    | DiscardOutputs
)
LauncherToAgent = (
    Ping
    | Suspend
    | Continue
    | PrepareTemplate
    | ReservePorts
    | StartWorkers
    | HoldStopCalls
    | StopAtCall
    | InterruptWorkers
    | KillWorkers
    | SignalWorkers
    | DumpStacks
    | MarkLastWorker
    | ReplyToWorker
    | ReleaseGang
    | JoinQueue
    | LeaveQueue
    | StopReportingGpuUse
    | EnterEnvironment
    | CountStopCalls
    | ReadStacks
    | ReadWork
    | HostRequest
)
RunFolderRequest = ListCheckpoints | FindDamage | ListFiles | ReadFile | WriteFile | AppendToFile | CommitCheckpoint
WorkerToLauncher = (
    StartMode
    | Joining
    | Joined
    | TargetCalled
    | ParserRan
    | ConfigSeen
    | WeightsChecked
    | LoopRan
    | ReplicasSampled
    | Found
    | SubprocessFailed
    | SweptValuesSeen
    | CheckpointSaved
    | MarkCurves
    | BackgroundSave
    | WaitedForSave
    | TargetReturned
    | ThreadsRemain
    | ScriptReturned
    | TargetRaised
    | InterruptHidError
    | AbandonCheckpointFolder
    | LogMetrics
    | KeepIntegrationState
    | BeginShardedSave
    | EnterCheckpointFolder
    | LeaveCheckpointFolder
    | RunFolderRequest
    | CallCheckpointManager
)
WorkerToAgent = WorkerToLauncher | LateImports | TemplateIsStale | StoppedPolling
AboutWorker = WorkerStarted | WorkerOutput | WorkerUsage | WorkerDied | WorkerGone
AboutGang = DevicesGranted | GpusAreTaken | PortsReserved | StopCallsHeld | AboutWorker | WorkerToLauncher
AgentToLauncher = Ping | Progress | Reply | AgentGotSigterm | AboutGang
AgentToTemplate = SetVariables | Preload | PreloadMore | Fork
TemplateToAgent = TemplateReady | Forked | ForkDied | ForkGone


def encode(message: Message) -> bytes:
    header = {"kind": type(message).__name__, **vars(message)}
    return frame(header, header.pop("data", b""))


class Decoder(Generic[M]):
    """Turns a stream back into messages. `M` is the union of those that the sender may send."""

    def __init__(self) -> None:
        self._frames = FrameDecoder()

    @property
    def is_mid_message(self) -> bool:
        return self._frames.is_mid_frame

    def feed(self, received: bytes) -> Iterator[M]:
        for header, data in self._frames.feed(received):
            kind: Callable[..., M] = _KINDS[header.pop("kind")]
            yield kind(data=data, **header)


def unhandled(message: NoReturn) -> NoReturn:
    """End a `match` over a union. mypy reports the call if any member can reach it."""
    raise AssertionError(f"no handler for {message!r}")
