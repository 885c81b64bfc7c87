"""`hostler.run`, and the run that it returns."""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar

from hostler._core.api.keywords import Duration, FilePath, Pairs, Strings, given_keywords, read_keywords
from hostler._core.cluster.agent_cache import AgentCache
from hostler._core.cluster.failures import Failure
from hostler._core.errors import RunFailed, UsageError
from hostler._core.follow.polling import refresh, request_stop, wait_for_end
from hostler._core.invocation.actions import with_action, with_own_model
from hostler._core.invocation.jobs import AnyTarget, complete, job_from_python, with_printed_metrics
from hostler._core.invocation.options import action_options, run_options
from hostler._core.job.job import Job
from hostler._core.job.settings import Invocation, RootOptions
from hostler._core.options.fields import names as split_names
from hostler._core.options.fields import pick
from hostler._core.start import states
from hostler._core.store.folder import Folder, find_in_any_root
from hostler._core.store.state import read_state, read_status
from hostler._core.store.tags import read_tags
from hostler._core.supervisor.workload import RunWorkload
from hostler._core.views.metric_rows import metric_rows
from hostler._core.views.names import real_name
from hostler._core.views.runs import failure_text
from hostler._core.views.table.query import filtered, find_rows, opened, ordered, sort_keys, with_tagged_trials
from hostler._core.views.table.rows import Row
from hostler._core.workload.outcome import Outcome
from hostler._core.workload.signals import pass_on

H = TypeVar("H", bound="Handle")

_AGENT_CACHE = AgentCache()


class Handle:
    """Base class of `Run` and `Sweep`. It holds only the folder, so any process may make one."""

    def __init__(self, folder: FilePath | Folder, root: FilePath | None = None) -> None:
        """Open what exists, by its path, or by its name within `root`. That may be `@last` or `SWEEP/best`."""
        self._folder = folder if isinstance(folder, Folder) else self._checked(_find(os.fspath(folder), root))

    def _checked(self, folder: Folder) -> Folder:
        """Return the folder to read, or refuse one of the wrong kind."""
        return folder

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}: {self.status}>"

    @property
    def name(self) -> str:
        return self._folder.name

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def status(self) -> str:
        refresh(self._folder)
        return read_status(self._folder)

    @property
    def tags(self) -> list[str]:
        return read_tags(self.path)

    def wait(self: H) -> H:
        wait_for_end(self._folder)
        return self

    def stop(self: H) -> H:
        """Ask a detached one to stop, and wait until it has."""
        if self._folder.is_alive():
            request_stop(self._folder)
        return self.wait()


def as_names(after: str | Handle | Sequence[str | Handle] | None) -> Strings | None:
    """Put its path in place of each run or sweep. Anything else is left for the option to check."""
    if after is None:
        return None
    given = after if isinstance(after, Sequence) and not isinstance(after, str) else [after]
    return [str(each.path) if isinstance(each, Handle) else each for each in given]


class Run(Handle):
    """A run. Each attribute is read afresh from its folder."""

    _unrecorded: Outcome | None = None  # How it ended, if the folder lacks that because its disk was full.

    @property
    def status(self) -> str:
        return self._unrecorded.status if self._unrecorded else super().status

    def _checked(self, folder: Folder) -> Folder:
        if folder.record()["kind"] == "sweep":
            raise UsageError(
                f'{folder.name} is a sweep: use hostler.Sweep, or name a trial, as in "{folder.name}/best"'
            )
        return folder.current()

    def history(self) -> list[dict[str, Any]]:
        """Return every logged value, as a flat dict for each step: `pandas.DataFrame(run.history())`."""
        return metric_rows(self._folder)

    def _repr_html_(self) -> str:
        from hostler._core.views.notebook import run_html

        return run_html(self._folder)

    @property
    def params(self) -> dict[str, Any]:
        return read_state(self._folder).params

    @property
    def metrics(self) -> dict[str, Any]:
        """The last value of each metric."""
        return read_state(self._folder).metrics

    @property
    def restarts(self) -> int:
        return max(read_state(self._folder).attempts - 1, 0)

    @property
    def error(self) -> dict[str, Any] | None:
        """The first failure's rank, host, type and message."""
        error: dict[str, Any] | None = read_state(self._folder).summary()["error"]
        return error

    @property
    def results(self) -> list[Any]:
        """What the function returned, by rank."""
        results = read_state(self._folder).results
        if self._unrecorded:
            results[:1] = [self._unrecorded.result]
        return [self._object(rank, value) for rank, value in enumerate(results)]

    @property
    def result(self) -> Any:
        """What the function returned on the chief."""
        if self._unrecorded:
            return self._object(0, self._unrecorded.result)
        return self._object(0, read_state(self._folder).summary()["result"])

    def _object(self, rank: int, as_json: Any) -> Any:
        try:
            if self._unrecorded and rank == 0:
                return pickle.loads(self._unrecorded.pickled_result)
            return pickle.loads(self._folder.result(rank).read_bytes())
        except Exception:
            return as_json  # It could not be pickled, or its class cannot be imported here.


def root_or_default(root: FilePath | None) -> Path:
    """Return the root that was given, or else the one that the commands would use."""
    return Path(os.path.expanduser(root) if root else complete({}).get("root", RootOptions.root))


def _find(name: str, root: FilePath | None) -> Folder:
    top = root_or_default(root)
    return find_in_any_root(top, real_name(top, os.path.expanduser(name)))


def run(
    target: AnyTarget,
    args: Mapping[str, Any] | Sequence[str] | None = None,
    /,
    *,
    # Folders and output.
    name: str | None = None,
    tag: Strings | None = None,
    config: FilePath | None = None,
    detach: bool | None = None,
    verbose: bool | None = None,
    root: FilePath | None = None,
    preset: str | None = None,
    # Workers and strategies.
    workers: int | Literal["auto"] | None = None,
    strategy: str | None = None,
    strategy_scope: bool | None = None,
    ps: int | None = None,
    seed: int | None = None,
    deterministic: bool | None = None,
    env: Pairs | None = None,
    # GPUs and frameworks.
    devices: int | str | Sequence[int | str] | None = None,
    num_gpus: int | None = None,
    memory_growth: bool | None = None,
    memory_fraction: float | None = None,
    legacy_keras: bool | None = None,
    framework_log_level: str | None = None,
    pin_cpus: bool | None = None,
    # Failures, time limits and results.
    restarts: int | None = None,
    time_limit: Duration | None = None,
    grace: Duration | None = None,
    start_timeout: Duration | None = None,
    stall_timeout: Duration | None = None,
    keep_checkpoint_max: int | None = None,
    track: str | None = None,
    # Code that does not know Hostler.
    integrations: bool | None = None,
    resume_args: str | None = None,
    stdin_rank: int | None = None,
    metric: Strings | None = None,
    metric_regex: str | None = None,
    # Warm start.
    cold: bool | None = None,
    preload: Strings | None = None,
    # Several hosts.
    interface: str | None = None,
    min_workers: int | None = None,
    on: str | None = None,
    hosts: Strings | None = None,
    hostfile: FilePath | None = None,
    python: FilePath | None = None,
    gpus_per_node: int | None = None,
    nodes: int | None = None,
    # Shared machines and chains.
    queue: bool | None = None,
    priority: int | None = None,
    via: str | None = None,
    install: bool | None = None,
    after: str | Handle | Sequence[str | Handle] | None = None,
    notify: Strings | None = None,
    on_end: str | None = None,
    # TPUs.
    tpu: str | None = None,
    tpu_timeout: Duration | None = None,
    tpu_host: str | Literal[False] | None = None,
    tpu_rules: Strings | None = None,
    # ssh.
    ssh_port: int | None = None,
    # Slurm.
    partition: str | None = None,
    account: str | None = None,
    wall_time: Duration | None = None,
    sbatch: Strings | None = None,
    # Docker.
    docker_option: Strings | None = None,
    # Container images.
    image: str | None = None,
    build: bool | None = None,
    push: bool | None = None,
    base_image: str | None = None,
    docker: FilePath | None = None,
    # Kubernetes.
    kube_context: str | None = None,
    namespace: str | None = None,
    resource: Pairs | None = None,
    node_selector: Pairs | None = None,
    volume: Strings | None = None,
    kueue: str | None = None,
    patch: FilePath | None = None,
    # Clouds.
    artifacts: FilePath | None = None,
    service_account: str | None = None,
    # Vertex AI.
    project: str | None = None,
    region: str | None = None,
    machine_type: Pairs | None = None,
    accelerator: str | None = None,
    tpu_topology: str | None = None,
    disk_size: int | None = None,
    spot: bool | None = None,
    vertex_endpoint: str | None = None,
    # An Experiment's actions.
    action: str | None = None,
    max_steps: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    accumulate_steps: int | None = None,
    mixed_precision: str | None = None,
    clip_grad_norm: float | None = None,
    loader_workers: int | None = None,
    save_checkpoints_steps: int | None = None,
    save_checkpoints_secs: Duration | None = None,
    background_saves: bool | None = None,
    save_summary_steps: int | None = None,
    log_step_count_steps: int | None = None,
    init_from: FilePath | None = None,
    early_stop: int | None = None,
    best_metric: str | None = None,
    higher_is_better: bool | None = None,
    checkpoint: int | FilePath | None = None,
    mode: str | None = None,
    n_eval_steps: int | None = None,
    delay: Duration | None = None,
    period: Duration | None = None,
    eval_every_steps: int | None = None,
    eval_every_secs: Duration | None = None,
    window: bool | None = None,
    n_runs: int | None = None,
    n_profile_steps: int | None = None,
    use_dummy_inputs: bool | None = None,
    test_variables_changed: bool | None = None,
    test_update_ops: bool | None = None,
    scope: Strings | None = None,
    force_confirm: bool | None = None,
    # Other names for some of the above.
    distribution_strategy: str | None = None,
    random_seed: int | None = None,
    allow_growth: bool | None = None,
    memory_frac: float | None = None,
    tf_verbosity: str | None = None,
    time: Duration | None = None,
    **others: NoReturn,
) -> Run:
    """Run a function, or a TARGET given as text, with the options of `hostler run` as keywords.

    With `action`, the target is an Experiment, and this is `hostler do`. A keyword that is None counts as not given.

    A worker's exception is raised here, caused by a `RunFailed` that holds its remote traceback. A wrong option or
    argument raises `UsageError`, and an outage its subclass `UnavailableError`.
    """
    after = as_names(after)
    options = given_keywords(locals(), "target", "args")
    known = {option.name: option for option in [*run_options(), *action_options()]}
    values = read_keywords(options, list(known.values()), "hostler.run")
    job, call = job_from_python(target, args, values)
    job = with_printed_metrics(job, {name: values[name] for name in options.keys() & {"metric", "metric_regex"}})
    if "action" in values:
        job = with_action(job, values, _model_name(target, job))
    else:
        job = with_own_model(job, options, values)
    folder, outcome = states.start(RunWorkload(job, call, pickles=True), pick(Invocation, values), _AGENT_CACHE)
    if outcome.failure:
        raise_failure(folder, outcome.failure)
    pass_on(outcome.signals)
    ended = Run(folder)
    if not outcome.is_recorded:
        ended._unrecorded = outcome
    return ended


def _model_name(target: AnyTarget, job: Job) -> str:
    """Return the name that `hostler do` would give the same Experiment."""
    if job.target.function:
        return f"{job.target.stem}-{job.target.function}"
    file = getattr(sys.modules.get(getattr(target, "__module__", "")), "__file__", None)
    return f"{Path(file).stem}-{job.target.stem}" if file else job.target.stem


def raise_failure(folder: Folder, failure: Failure) -> None:
    """Raise the worker's own exception if it can be unpickled, and else `RunFailed`."""
    report = RunFailed(failure_text(folder.name, failure.to_json()))
    try:
        original = None if failure.explained and not failure.usage else pickle.loads(failure.exception)
    except Exception:
        original = None
    if isinstance(original, Exception):
        raise original from report
    raise report


def list_runs(
    *names: str, where: str | None = None, sort: str | None = None, root: FilePath | None = None
) -> list[Run]:
    """Return the runs that `hostler ls NAME... --where WHERE --sort SORT` lists, oldest first unless sorted.

    A model stands for its actions. A sweep stands for its trials if it is named, and is otherwise left out.
    """
    if not all(isinstance(each, str) for each in (*names, where or "", sort or "")):
        raise UsageError('give names, `where` and `sort` as text, as in where="lr < 0.01 and opt = adam"')
    top, expressions = root_or_default(root), [] if where is None else [where]
    found = with_tagged_trials(top, find_rows(top, names, refresh), expressions)
    runs = [inner for row in found if row.kind not in ("sweep", "unreadable") for inner in opened(top, row)]
    table = filtered(runs, expressions)
    order = sort_keys(split_names(sort) if sort else (), table.keys.full)
    return [Run(row.folder) for row in ordered(table.rows, order, Row.value, None)]
