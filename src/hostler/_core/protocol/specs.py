"""The structured values that messages carry. All of them are plain JSON."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypedDict


class TemplateSpec(TypedDict):
    """What an agent builds a template from."""

    # In order: ("import", MODULE), ("try", MODULE), ("set", NAME, VALUE) or ("default", NAME, VALUE).
    steps: Sequence[Sequence[str]]
    variables: dict[str, str]  # Set before the template's interpreter starts.
    canary_variables: dict[str, str]  # Set only in the fork that tests the frameworks.


class RuntimeSpec(TypedDict):
    """What `hostler.log`, `checkpoint` and `context` need to know. A worker's subprocesses inherit it."""

    rank_info: dict[str, Any]  # The fields of `RankInfo`.
    run_dir: str
    # On a host that does not see the run folder: the host's copy of the outermost folder.
    scratch_folder: str | None
    starting_state: str | None  # The checkpoint that every rank of this attempt restores first.
    initial_run_dir: str | None  # The run or sweep whose folder has the checkpoints of `--init-from`.
    keep_checkpoints: int
    save_steps: int | None  # Between periodic checkpoints.
    save_seconds: float | None
    awaits_pruner: bool  # Logging a metric waits until the pruner has seen it.
    is_program: bool  # The target is a command or a console script, so its Python subprocesses stand for the worker.
    is_trial: bool
    ignores_sigterm: bool  # The scheduler signals every process, and the launcher is to decide.
    integrations: bool  # Hook into the libraries that the code uses.
    resumable: bool
    integration_states: dict[str, Any]  # What those hooks kept in earlier attempts, by key.
    saved_files: list[str]  # The files of the latest `saved` events.
    resume_args: list[str]  # The arguments that only later attempts have.
    passed: Sequence[str]  # The names of the values that Hostler has put among a script's arguments.
    seed_to_pass: int | None  # Under `--seeds`, for the program's parameter of that name.
    given_variables: Sequence[str]  # The names of those whose values no record may have.
    pid: int  # The worker's, which fills it in.
    agent_address: str | None  # Where a subprocess connects to the agent. The agent fills it in.


class ConstantsSpec(TypedDict):
    """The script whose constants `--pass-as globals` sets."""

    path: str
    values: dict[str, Any]
    texts: dict[str, str]  # As they were typed.


class FilesSpec(TypedDict):
    """What one attempt's view of the files is made from, on one node. Its paths are real, as that node has them."""

    mode: Literal["run", "trial", "rerun"]
    top: str  # The project's folder.
    origin: str  # Where that was when the snapshot was taken.
    cwd: str
    snapshot: str  # In a scratch folder it is `top` itself.
    taken: float  # 0 if that is not known.
    first_taken: float  # The same, before any resume.
    writes_before: int  # See `Manifest`.
    has_limits: bool  # The project was too large for the snapshot.
    is_at_home: bool  # This is the user's own project, and not one that was sent to a host.
    # Of the manifest, on such a host.
    named: Sequence[str]
    too_large: Sequence[str]
    earlier_outputs: Sequence[str]
    unsent: Sequence[str]
    links: Sequence[str]  # Those of `--link`.
    root: str
    own_folder: str  # That of the run, or of its sweep or model.
    run_dir: str
    id: str  # Tells the run from any other, as a relative path.
    claims: str  # The folder of a sweep's.
    is_in_run_folder: bool  # `run_dir` is the launcher's own, and not a scratch folder's.
    running: Sequence[str]  # The other trials of its sweep, as it begins.
    constants: ConstantsSpec | None
    is_first: bool  # The run has had no attempt before.
    node: int
    began: float  # It also tells the attempts apart.
    copy: str | None  # The working copy, if it works in one.


class ExpectedData(TypedDict):
    """Fingerprints by name: those of `files/fingerprints.py`."""

    files: dict[str, Sequence[Any]]
    folders: dict[str, Sequence[Any]]


class WorkerSpec(TypedDict):
    """Everything that one worker starts from. Paths are as its own host has them."""

    rank: int
    job: dict[str, Any]  # From `Job.to_json`.
    is_command: bool  # The target is executed, and so runs none of our signal handlers.
    argv: Sequence[str] | None  # A script's arguments, in place of those that the job's params would give.
    serves: bool  # It is a TensorFlow server, and never runs the target.
    variables: dict[str, str]
    cpus: Sequence[int]  # To pin it to; none for no pinning.
    gpu: str | None
    held_gpus: Sequence[str]  # The names of those that are kept for it.
    gpu_memory: int | None
    gpu_count: int  # On its host.
    proxy_exceptions: Sequence[str]  # The job's own addresses, if its host has a proxy set.
    debugger_input: str | None  # A path to the terminal's input, for a rank that has none. The agent fills it in.
    address: str  # At which the other workers reach it.
    frameworks: Sequence[str]  # Those that the target's source imports.
    cold_reason: str | None  # Why it must not run in a fork of the template.
    call_file: str  # The function and arguments that a Python caller pickled.
    files_to_fetch: Sequence[str]
    pickles: bool  # A Python caller wants the result and the exception as objects.
    reports_late_imports: bool
    files: FilesSpec
    runtime: RuntimeSpec


class EnvironmentSpec(TypedDict):
    """What an environment is built from."""

    kind: Literal["script", "project", "requirements"]
    source: str  # The file that uv starts with. All names count from the project's top.
    extras: Sequence[str]
    inputs: Sequence[str]  # The source, and the files that it includes.
    digests: dict[str, str]  # Of all of the project's files.
    deciding: Sequence[str]  # A change in one of these needs a new environment.


class BuildNeeds(TypedDict):
    """What a host lacks for a build, besides the project's files."""

    needs_uv: str | None  # Its platform, if it has no uv.


class DeviceUse(TypedDict):
    """What a gang holds of one machine's devices."""

    lease: int | None  # The launcher's number for it.
    gpus: Sequence[int]  # Without a lease: the positions of those to report as in use.
    run: str


class QueueUser(TypedDict):
    """Who is on a device: a run, or a process that Hostler did not start."""

    user: str | None
    run: str | None
    pid: int | None
    since: float | None
    queued: bool


class QueueDevice(TypedDict):
    kind: str
    index: int
    holders: list[QueueUser]


class QueueWaiter(TypedDict):
    id: str
    user: str | None
    run: str | None
    pool: str
    count: int
    priority: int
    since: float
    reserves: bool


class QueueReport(TypedDict):
    """One machine's queue. The first of those who wait is the first to be served."""

    devices: list[QueueDevice]
    waiting: list[QueueWaiter]


class HostReport(TypedDict):
    """What an agent says of its host."""

    hardware: dict[str, Any]  # For `Hardware.from_json`.
    python: Sequence[int]
    executable: str
    platform: str
    machine: str  # The same for all agents that share a queue, by whatever name they were reached.
    inherited: dict[str, str]  # Its variables and NCCL's settings. Most values are left out: they may be secret.
    cold_reason: str | None  # Why no worker there can be a fork.
    packages: dict[str, str | None]  # The version of each that was asked about; None if it is not installed.
    addresses: list[dict[str, Any]]  # The fields of each `Address`.


class ExceptionReport(TypedDict):
    """An exception that ended a worker's code."""

    type: str
    message: str
    traceback: str
    usage: bool  # It is a `UsageError`.
    explained: bool  # Its message says all, so the traceback is not shown.


TreeEntry = Sequence[Any]  # The fields of an `Entry` of `sync/trees.py`.


class LauncherSpec(TypedDict):
    """What `start/launcher_main.py` needs besides the run's folder."""

    job: dict[str, Any]
    limits: dict[str, Any] | None  # A sweep's.
    variables: dict[str, str]  # To add to its environment.
