"""`hostler.run`, and the run that it returns."""

from __future__ import annotations

import os
import pickle
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from hostler._core.api.keywords import FilePath, read_keywords, with_keywords
from hostler._core.cluster.agent_cache import AgentCache
from hostler._core.cluster.failures import Failure
from hostler._core.errors import RunFailed, UsageError
from hostler._core.files.outputs import outputs_of
from hostler._core.follow.polling import refresh, wait_for_end
from hostler._core.invocation.actions import asks_for_action, with_action, with_own_model
from hostler._core.invocation.jobs import AnyTarget, check_run_defaults, complete, job_from_python, with_printed_metrics
from hostler._core.invocation.options import action_options, run_options
from hostler._core.job.invocation import Invocation, RootOptions
from hostler._core.job.job import Job
from hostler._core.options.fields import Option, pick
from hostler._core.options.fields import names as split_names
from hostler._core.start import states
from hostler._core.start.request import LaunchRequest
from hostler._core.store.folder import Folder, find_in_any_root, read_tags
from hostler._core.store.state import RunState, read_status
from hostler._core.supervisor.workload import RunWorkload
from hostler._core.views.metric_rows import metric_rows
from hostler._core.views.names import real_name
from hostler._core.views.runs import failure_text
from hostler._core.views.summary import read_summary
from hostler._core.views.table.query import filtered, find_rows, opened, ordered, sort_keys, with_tagged_trials
from hostler._core.views.table.rows import Row, config_of
from hostler._core.workload.controller import Outcome
from hostler._core.workload.signals import pass_on

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from hostler._core.api.keyword_types import RunKeywords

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

    def _current(self) -> Folder:
        """Return the folder, brought up to date if its launcher is in a cloud or on the host of `--via`."""
        if problem := refresh(self._folder):
            warnings.warn(f"{self.name} may be out of date: {problem}", stacklevel=3)
        return self._folder

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}: {self.status}>"

    @property
    def name(self) -> str:
        """The folder's name within the root, such as "first" or "tune/0003"."""
        return self._folder.name

    @property
    def path(self) -> Path:
        """The folder that holds its record, logs and checkpoints."""
        return self._folder.path

    @property
    def status(self) -> str:
        """One of "pending", "running", "succeeded", "stopped", "failed" and "lost"."""
        return read_status(self._current())

    @property
    def tags(self) -> list[str]:
        """The tags that `--tag` or `hostler tag` have given it."""
        return read_tags(self.path)

    def wait(self: H) -> H:
        """Wait until it has ended, and return it. A failure is not raised: read `status`."""
        wait_for_end(self._folder)
        return self

    def stop(self: H) -> H:
        """Ask it to stop gracefully, wait until it has, and return it."""
        if self._folder.is_alive():
            self._folder.request_stop()
        return self.wait()


def with_paths(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Put its path in place of each run or sweep in `after` and `from_`. The options check everything else."""

    def as_path(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [as_path(each) for each in value]
        return str(value.path) if isinstance(value, Handle) else value

    return {name: as_path(value) if name in ("after", "from_") else value for name, value in keywords.items()}


class Run(Handle):
    """A run, as `hostler.run` returns it or as it is opened by name. Each attribute is read afresh from its folder.

    Args:
        folder: The run's name or path. "@last" is the newest run, and "SWEEP/best" a sweep's best trial.
        root: The folder that holds the runs, if not the one that the commands use.

    Example:
        >>> _ = hostler.run(lambda: hostler.log(loss=0.5, step=1), name="first")
        >>> run = hostler.Run("first")
        >>> run.status, run.metrics
        ('succeeded', {'loss': 0.5})
    """

    _unrecorded: Outcome | None = None  # How it ended, if the folder lacks that because its disk was full.

    @property
    def status(self) -> str:
        """One of "pending", "running", "succeeded", "stopped", "failed" and "lost"; for a trial also "pruned"."""
        return self._unrecorded.status if self._unrecorded else super().status

    def _checked(self, folder: Folder) -> Folder:
        if folder.record()["kind"] == "sweep":
            raise UsageError(
                f'{folder.name} is a sweep: use hostler.Sweep, or name a trial, as in "{folder.name}/best"'
            )
        return folder.current()

    def _state(self) -> RunState:
        state = read_summary(self._current(), self._unrecorded)
        assert isinstance(state, RunState)
        return state

    def history(self) -> list[dict[str, Any]]:
        """Return every logged value, as a flat dict for each step: `pandas.DataFrame(run.history())`."""
        return metric_rows(self._current())

    def _repr_html_(self) -> str:
        from hostler._core.views.notebook import run_html

        return run_html(self._current())

    @property
    def params(self) -> dict[str, Any]:
        """The arguments that the run was given, by name."""
        return self._state().params

    @property
    def metrics(self) -> dict[str, Any]:
        """The last value of each metric."""
        return self._state().metrics

    @property
    def restarts(self) -> int:
        """How often it has been restarted or resumed."""
        return max(self._state().attempts - 1, 0)

    @property
    def error(self) -> dict[str, Any] | None:
        """The first failure's `rank`, `host`, `type` and `message`, or None."""
        error: dict[str, Any] | None = self._state().summary()["error"]
        return error

    @property
    def config(self) -> dict[str, Any]:
        """The parameters that its program really had, defaults included, by dotted name."""
        return config_of(self._state())

    @property
    def findings(self) -> list[dict[str, Any]]:
        """What Hostler has found wrong with it so far: each with its `kind`, `rank`, `step` and `message`."""
        return self._state().findings

    @property
    def outputs(self) -> list[Path]:
        """The files that it has written, and that no other run has replaced."""
        return list(map(Path, outputs_of(self._state().folder).kept))

    @property
    def results(self) -> list[Any]:
        """What the function returned, by rank."""
        return [self._object(rank, value) for rank, value in enumerate(self._state().results)]

    @property
    def result(self) -> Any:
        """What the function returned on the chief."""
        return self._object(0, self._state().summary()["result"])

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


def _run_options() -> list[Option]:
    return list({option.name: option for option in [*run_options(), *action_options()]}.values())


@with_keywords(_run_options())
def run(
    target: AnyTarget, args: Mapping[str, Any] | Sequence[str] | None = None, /, **options: Unpack[RunKeywords]
) -> Run:
    """Run a function, a script or a command, as `hostler run` does, and wait for it unless `detach=True`.

    Args:
        target: A function, also a closure or a notebook's; or a TARGET as text, such as "train.py:fit". With `action`
            it is an Experiment, and this call is `hostler do`.
        args: The target's arguments: values by name, or the strings of a command line.
        **options: The options that `hostler run --help all` describes, with `_` for `-`. None counts as not given.

    Returns:
        The `Run`, with its `result` and `metrics`.

    Raises:
        UsageError: An option or an argument is wrong. An outage raises its subclass `UnavailableError`.
        RunFailed: A worker died. A worker's exception is raised as it is, with a `RunFailed` as its cause.

    Example:
        >>> def fit(lr):
        ...     return lr * (hostler.context().rank + 1)
        >>> hostler.run(fit, {"lr": 0.1}, workers=2).results
        [0.1, 0.2]
    """
    given, values = read_keywords(with_paths(options), _run_options(), "hostler.run")
    check_run_defaults(given, values, asks_for_action(given))
    job, call = job_from_python(target, args, values)
    job = with_printed_metrics(job, values)
    if "action" in values:
        job = with_action(job, values, _model_name(target, job))
    else:
        job = with_own_model(job, given, values)
    request = LaunchRequest(RunWorkload(job, call, pickles=True), pick(Invocation, values), agent_cache=_AGENT_CACHE)
    folder, outcome = states.perform(request)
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
    """Find runs, as `hostler ls NAME... --where WHERE --sort SORT` does.

    Args:
        *names: Runs, models or sweeps; by default all. A model stands for its actions. A sweep stands for its trials
            if it is named, and is otherwise left out.
        where: A condition on parameters, metrics and facts, such as "lr < 0.01 and status = succeeded".
        sort: The keys to sort by, with commas between them. A "-" before a key reverses its order.
        root: The folder that holds the runs, if not the one that the commands use.

    Returns:
        The runs, oldest first unless they are sorted.

    Example:
        >>> for depth in (2, 4, 8):
        ...     _ = hostler.run(lambda depth: None, {"depth": depth})
        >>> [run.params for run in hostler.list_runs(where="depth > 2", sort="-depth")]
        [{'depth': 8}, {'depth': 4}]
    """
    if not all(isinstance(each, str) for each in (*names, where or "", sort or "")):
        raise UsageError('give names, `where` and `sort` as text, as in where="lr < 0.01 and opt = adam"')
    top, expressions = root_or_default(root), [] if where is None else [where]
    found = with_tagged_trials(top, find_rows(top, names, refresh), expressions)
    runs = [inner for row in found if row.kind not in ("sweep", "unreadable") for inner in opened(top, row)]
    table = filtered(runs, expressions)
    order = sort_keys(split_names(sort) if sort else (), table.keys.full)
    return [Run(row.folder) for row in ordered(table.rows, order, Row.value, None) if row.folder.exists()]
