"""Act as one task of a cluster that someone else started and described in `TF_CONFIG`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from hostler._core.errors import UsageError
from hostler._core.frameworks import adapters
from hostler._core.frameworks.adapters import Setup
from hostler._core.job.job import Job
from hostler._core.job.outside_cluster import Task, set_tuner_variables
from hostler._core.job.strategies import STRATEGIES
from hostler._core.job.variables import resolve_variables, setting_variables
from hostler._core.worker import api
from hostler._core.worker.runtime import RankInfo
from hostler._core.worker.standalone import StandaloneRuntime
from hostler._core.worker_main.execution import Execution


@contextmanager
def as_cluster_task(
    job: Job, task: Task | None, root: str | None = None, name: str | None = None
) -> Iterator[Execution]:
    """Set this process up as the task. For a task that only serves, this never returns."""
    settings = job.settings
    strategy = STRATEGIES[settings.strategy]
    if strategy.why_not_from_tf_config:
        raise UsageError(strategy.why_not_from_tf_config)
    os.environ.update(resolve_variables(settings.env, os.environ))
    os.environ.update(setting_variables(settings, os.environ))
    for variable, value in strategy.fixed_variables.items():
        os.environ.setdefault(variable, value)
    rank_info = RankInfo(seed=settings.seed)
    if task:
        rank_info = RankInfo(task.rank, 0, task.world_size, task.role, seed=settings.seed)
        set_tuner_variables(task)
    runtime = StandaloneRuntime(rank_info, root, name)
    runtime.keep_checkpoints = settings.keep_checkpoint_max
    api.install(runtime)
    setup = Setup(settings, rank_info)
    adapters.configure(setup)
    if task and strategy.has_servers and task.role in ("worker", "ps"):
        adapters.serve()
    try:
        yield Execution(job, setup, runtime)
    except Exception as error:
        runtime.error = error
        raise
