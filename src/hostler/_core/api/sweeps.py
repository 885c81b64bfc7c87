"""`hostler.sweep`, and the sweep that it returns."""

from __future__ import annotations

import signal
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from hostler._core.api.keywords import Duration, FilePath, Pairs, Strings, given_keywords, read_keywords
from hostler._core.api.runs import Handle, as_names, raise_failure
from hostler._core.errors import UsageError
from hostler._core.invocation.actions import with_own_model
from hostler._core.invocation.jobs import AnyTarget, job_from_python
from hostler._core.invocation.options import sweep_options
from hostler._core.invocation.pickling import pickle_for_workers
from hostler._core.invocation.sweeps import search_options
from hostler._core.job.settings import Invocation
from hostler._core.options.fields import pick
from hostler._core.start import states
from hostler._core.store.folder import Folder
from hostler._core.sweep.adapting import adapt
from hostler._core.sweep.earlier import with_earlier_sweep
from hostler._core.sweep.journal import Point, Trial, read_sweep
from hostler._core.sweep.settings import SweepLimits
from hostler._core.sweep.spaces import spaces_from_json, spaces_from_python
from hostler._core.sweep.spec import OBJECTS_FILE, SweepSpec
from hostler._core.sweep.study import build_study
from hostler._core.sweep.workload import SweepWorkload
from hostler._core.views.sweep_progress import choose_display
from hostler._core.views.sweeps import trial_rows
from hostler._core.workload.signals import pass_on

if TYPE_CHECKING:
    import optuna


class Sweep(Handle):
    """A sweep. Each attribute is read afresh from its folder."""

    def _checked(self, folder: Folder) -> Folder:
        if folder.record()["kind"] != "sweep":
            raise UsageError(f"{folder.name} is no sweep: use hostler.Run")
        return folder

    def table(self) -> list[dict[str, Any]]:
        """Return a flat dict for each trial, with its params and last metrics: `pandas.DataFrame(sweep.table())`."""
        return trial_rows(read_sweep(self._folder))

    def _repr_html_(self) -> str:
        from hostler._core.views.notebook import sweep_html

        return sweep_html(self._folder)

    @property
    def trials(self) -> list[Trial]:
        return read_sweep(self._folder).trials()

    @property
    def best(self) -> Trial | None:
        """None until a trial has a score, and with several objectives."""
        return read_sweep(self._folder).best()

    @property
    def points(self) -> list[Point]:
        """Each point's mean over its seeds, the best first."""
        state = read_sweep(self._folder)
        return [state.point(result) for result in state.points()]

    @property
    def pareto(self) -> list[Trial]:
        """The trials that no other beats in every objective."""
        return read_sweep(self._folder).pareto()

    @property
    def study(self) -> optuna.Study:
        """An Optuna study with a trial for each point so far. Changing it does not change the sweep."""
        state, spaces = read_sweep(self._folder), spaces_from_json(self._folder.record()["search"]["spaces"])
        return build_study(spaces, state.histories(), directions=state.directions, name=self.name)


def sweep(
    target: AnyTarget,
    space: Mapping[str, Any] | Callable[[optuna.Trial], Mapping[str, Any]],
    /,
    args: Mapping[str, Any] | Sequence[str] | None = None,
    *,
    # Trials.
    trials: int | None = None,
    trial_time_limit: Duration | None = None,
    parallel: int | None = None,
    gpus_per_trial: float | None = None,
    storage: str | None = None,
    enqueue: Mapping[str, Any] | str | Sequence[Mapping[str, Any] | str] | None = None,
    keep_best: int | None = None,
    # The search.
    sampler: str | optuna.samplers.BaseSampler | None = None,
    pruner: str | optuna.pruners.BasePruner | None = None,
    pruner_warmup: int | None = None,
    metric: Strings | None = None,
    metric_regex: str | None = None,
    maximize: bool | None = None,
    directions: Strings | None = None,
    score: Literal["last", "best"] | None = None,
    seeds: int | None = None,
    finalists: int | None = None,
    from_: Sweep | FilePath | None = None,
    pass_as: str | None = None,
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
) -> Sweep:
    """Search a space, with the options of `hostler sweep` as keywords. `args` are the same for every trial.

    A keyword that is None counts as not given. Ctrl-C stops the search, and returns what it has found.
    """
    from_ = from_.path if isinstance(from_, Sweep) else from_
    after = as_names(after)
    options = given_keywords(locals(), "target", "space", "args")
    values = read_keywords(
        options,
        sweep_options(),
        "hostler.sweep",
    )
    if not (callable(space) or isinstance(space, Mapping)):
        raise UsageError('give the space as a mapping, such as {"lr": "1e-4..1e-1:log"}, or a function of a trial')
    spec = SweepSpec(space if callable(space) else spaces_from_python(space), search_options(values))
    display = choose_display()
    job, call = job_from_python(target, args, values)
    job = with_own_model(job, options, values)
    job, spec, limits = adapt(job, spec, pick(SweepLimits, values), display.say)
    invocation = pick(Invocation, values)
    spec, earlier = with_earlier_sweep(job, spec, Path(invocation.root), display.say)
    pickles = {} if call is None else {"call.pickle": call}
    if objects := spec.objects():
        pickles[OBJECTS_FILE] = pickle_for_workers(objects, space, "the space, sampler or pruner")[0]
    workload = SweepWorkload(job, spec, limits, display, pickles, earlier)
    folder, outcome = states.start(workload, invocation)
    if outcome.failure:
        raise_failure(folder, outcome.failure)
    pass_on([number for number in outcome.signals if number != signal.SIGINT])
    return Sweep(folder)
