"""`hostler.sweep`, and the sweep that it returns."""

from __future__ import annotations

import dataclasses
import pickle
import signal
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from hostler._core.api.keywords import read_keywords, with_keywords
from hostler._core.api.runs import Handle, raise_failure, with_paths
from hostler._core.errors import UsageError
from hostler._core.invocation.digests import digests_of_call
from hostler._core.invocation.jobs import AnyTarget, job_from_python
from hostler._core.invocation.options import sweep_options
from hostler._core.invocation.pickling import pickle_for_workers
from hostler._core.invocation.sweeps import earlier_sweep, new_sweep
from hostler._core.start import states
from hostler._core.start.request import LaunchRequest
from hostler._core.store.folder import Folder
from hostler._core.sweep.earlier.inheriting import EarlierSweep
from hostler._core.sweep.journal import Point, SweepState, Trial
from hostler._core.sweep.settings import SearchOptions
from hostler._core.sweep.spaces import spaces_from_json, spaces_from_python
from hostler._core.sweep.spec import OBJECTS_FILE, SweepSpec
from hostler._core.sweep.study import build_study
from hostler._core.sweep.workload import SweepWorkload
from hostler._core.views.summary import read_summary
from hostler._core.views.sweep_progress import choose_display
from hostler._core.views.sweeps import trial_rows
from hostler._core.workload.signals import pass_on

if TYPE_CHECKING:
    import optuna
    from typing_extensions import Unpack

    from hostler._core.api.keyword_types import SweepKeywords


class Sweep(Handle):
    """A sweep, as `hostler.sweep` returns it or as it is opened by name. Each attribute is read afresh from its folder.

    Args:
        folder: The sweep's name or path.
        root: The folder that holds the runs, if not the one that the commands use.

    Example:
        >>> _ = hostler.sweep(lambda x: x * x, {"x": [1, 2]}, name="squares")
        >>> sorted(trial.value for trial in hostler.Sweep("squares").trials)
        [1.0, 4.0]
    """

    def _checked(self, folder: Folder) -> Folder:
        if folder.record()["kind"] != "sweep":
            raise UsageError(f"{folder.name} is no sweep: use hostler.Run")
        return folder

    def _state(self) -> SweepState:
        state = read_summary(self._current())
        assert isinstance(state, SweepState)
        return state

    def table(self) -> list[dict[str, Any]]:
        """Return a flat dict for each trial, with its params and last metrics: `pandas.DataFrame(sweep.table())`."""
        return trial_rows(self._state())

    def _repr_html_(self) -> str:
        from hostler._core.views.notebook import sweep_html

        return sweep_html(self._current())

    @property
    def trials(self) -> list[Trial]:
        """Every trial so far, also those that still run or have failed."""
        return self._state().trials()

    @property
    def best(self) -> Trial | None:
        """The trial with the best score. It is None until a trial has a score, and with several objectives.

        Under `across` it stands for the point with the best mean rank: that is its value, and no task is in its params.
        """
        return self._state().best()

    @property
    def points(self) -> list[Point]:
        """Each point's mean over its seeds, the best first."""
        state = self._state()
        return [state.point(result) for result in state.points()]

    @property
    def pareto(self) -> list[Trial]:
        """The trials that no other beats in every objective."""
        return self._state().pareto()

    @property
    def study(self) -> optuna.Study:
        """An Optuna study with a trial for each point so far. Changing it does not change the sweep."""
        state, spaces = self._state(), spaces_from_json(self._folder.record()["search"]["spaces"])
        return build_study(state.tasks.searched(spaces), state.histories(), directions=state.directions, name=self.name)


@with_keywords(sweep_options())
def sweep(
    target: AnyTarget,
    space: Mapping[str, Any] | Callable[[optuna.Trial], Mapping[str, Any]],
    /,
    args: Mapping[str, Any] | Sequence[str] | None = None,
    **options: Unpack[SweepKeywords],
) -> Sweep:
    """Search for a target's best arguments, as `hostler sweep` does. Ctrl-C stops the search, and returns it.

    Args:
        target: A function, or a TARGET as text. Its result is minimized, unless `metric` or `maximize` say otherwise.
        space: Each parameter's values, as a list or as text such as "1e-4..1e-1:log" or "1..8". Or a function that
            takes an Optuna trial, and returns the parameters.
        args: Further arguments, which are the same for every trial.
        **options: The options that `hostler sweep --help all` describes, with `_` for `-`. None counts as not given.

    Returns:
        The `Sweep`, with its `trials` and its `best` one.

    Example:
        >>> def fit(x, goal):
        ...     return (x - goal) ** 2
        >>> hostler.sweep(fit, {"x": [1, 2, 3]}, args={"goal": 2}).best.params
        {'x': 2}
    """
    given, values = read_keywords(with_paths(options), sweep_options(), "hostler.sweep")
    if not (callable(space) or isinstance(space, Mapping)):
        raise UsageError('give the space as a mapping, such as {"lr": "1e-4..1e-1:log"}, or a function of a trial')
    display, earlier = choose_display(), earlier_sweep(values)
    args = _with_earlier_args(earlier, target, args, space) if earlier and callable(target) else args
    job, call = job_from_python(target, args, values)
    digests = None if call is None else digests_of_call(target, args if isinstance(args, Mapping) else {})
    spec = SweepSpec(space if callable(space) else spaces_from_python(space), SearchOptions(), call=digests)
    new = new_sweep(job, spec, given, display.say)
    if call and earlier and new.spec.options.code == "snapshot" and not new.spec.outdated:
        call = earlier.folder.call.read_bytes()
        new = dataclasses.replace(new, spec=dataclasses.replace(new.spec, call=earlier.search.get("call")))
    pickles = {} if call is None else {"call.pickle": call}
    if objects := new.spec.objects():
        pickles[OBJECTS_FILE] = pickle_for_workers(objects, space, "the space, sampler or pruner")[0]
    workload = SweepWorkload(new.job, new.spec, new.limits, display, pickles, new.earlier, new.earlier_trials)
    folder, outcome = states.perform(LaunchRequest(workload, new.invocation))
    if outcome.failure:
        raise_failure(folder, outcome.failure)
    pass_on([number for number in outcome.signals if number != signal.SIGINT])
    return Sweep(folder)


def _with_earlier_args(earlier: EarlierSweep, function: Any, args: Any, space: Any) -> Any:
    """Return the arguments with those of the earlier sweep's that they leave out, which only its pickle has."""
    theirs, given = earlier.job.target, args or {}
    name = getattr(getattr(function, "func", function), "__name__", None)
    if (theirs.kind, theirs.location) != ("call", name) or not isinstance(given, Mapping):
        return args
    if (known := earlier.search.get("call")) and known["args"].keys() <= given.keys():
        return args
    try:
        _, params, *_ = pickle.loads(earlier.folder.call.read_bytes())
    except Exception as error:
        raise UsageError(f"cannot load the arguments of {earlier.name}: {error}; give all of them again") from None
    return {key: value for key, value in {**params, **given}.items() if callable(space) or key not in space}
