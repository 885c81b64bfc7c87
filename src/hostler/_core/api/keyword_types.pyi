# Generated from the declared options by tests/api/write_keyword_types.py. Do not edit.

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

import optuna

from hostler._core.api.keywords import Duration, FilePath, Pairs, Strings
from hostler._core.api.runs import Handle
from hostler._core.api.sweeps import Sweep

class RunKeywords(TypedDict, total=False):
    name: str | None
    tag: Strings | None
    config: FilePath | None
    detach: bool | None
    verbose: bool | None
    after: str | Handle | Sequence[str | Handle] | None
    notify: Strings | None
    on_end: str | None
    root: FilePath | None
    preset: str | None
    workers: int | Literal["auto"] | None
    strategy: str | None
    distribution_strategy: str | None
    strategy_scope: bool | None
    ps: int | None
    seed: int | None
    random_seed: int | None
    deterministic: bool | None
    env: Pairs | None
    devices: int | str | Sequence[int | str] | None
    num_gpus: int | None
    memory_growth: bool | None
    allow_growth: bool | None
    memory_fraction: float | None
    memory_frac: float | None
    legacy_keras: bool | None
    framework_log_level: str | None
    tf_verbosity: str | None
    pin_cpus: bool | None
    restarts: int | None
    time_limit: Duration | None
    grace: Duration | None
    start_timeout: Duration | None
    stall_timeout: Duration | None
    keep_checkpoint_max: int | None
    save_checkpoints_steps: int | None
    save_checkpoints_secs: Duration | None
    track: str | None
    integrations: bool | None
    resumable: bool | None
    resume_args: str | None
    stdin_rank: int | None
    include: Strings | None
    link: Strings | None
    cold: bool | None
    preload: Strings | None
    interface: str | None
    min_workers: int | None
    queue: bool | None
    priority: int | None
    via: str | None
    install: bool | None
    extra: str | Sequence[str] | None
    tpu: str | None
    tpu_timeout: Duration | None
    tpu_host: str | Literal[False] | None
    tpu_rules: Strings | None
    on: str | None
    ssh_port: int | None
    hosts: Strings | None
    hostfile: FilePath | None
    python: FilePath | None
    partition: str | None
    account: str | None
    wall_time: Duration | None
    time: Duration | None
    sbatch: Strings | None
    gpus_per_node: int | None
    nodes: int | None
    docker_option: Strings | None
    image: str | None
    build: bool | None
    push: bool | None
    base_image: str | None
    docker: FilePath | None
    kube_context: str | None
    namespace: str | None
    resource: Pairs | None
    node_selector: Pairs | None
    volume: Strings | None
    kueue: str | None
    patch: FilePath | None
    artifacts: FilePath | None
    service_account: str | None
    project: str | None
    region: str | None
    machine_type: Pairs | None
    accelerator: str | None
    tpu_topology: str | None
    disk_size: int | None
    spot: bool | None
    vertex_endpoint: str | None
    metric: Strings | None
    metric_regex: str | None
    init_from: FilePath | None
    action: str | None
    max_steps: int | None
    epochs: int | None
    batch_size: int | None
    accumulate_steps: int | None
    mixed_precision: str | None
    clip_grad_norm: float | None
    loader_workers: int | None
    background_saves: bool | None
    save_summary_steps: int | None
    log_step_count_steps: int | None
    early_stop: int | None
    best_metric: str | None
    higher_is_better: bool | None
    checkpoint: int | FilePath | None
    mode: str | None
    n_eval_steps: int | None
    delay: Duration | None
    period: Duration | None
    eval_every_steps: int | None
    eval_every_secs: Duration | None
    window: bool | None
    n_runs: int | None
    n_profile_steps: int | None
    use_dummy_inputs: bool | None
    test_variables_changed: bool | None
    test_update_ops: bool | None
    scope: Strings | None
    force_confirm: bool | None

class SweepKeywords(RunKeywords, total=False):
    trials: int | None
    trial_time_limit: Duration | None
    parallel: int | None
    gpus_per_trial: float | None
    storage: str | None
    enqueue: Mapping[str, Any] | str | Sequence[Mapping[str, Any] | str] | None
    keep_best: int | None
    sampler: str | optuna.samplers.BaseSampler | None
    pruner: str | optuna.pruners.BasePruner | None
    pruner_warmup: int | None
    maximize: bool | None
    directions: Strings | None
    score: str | None
    across: str | None
    seeds: int | None
    finalists: int | None
    from_: Sweep | FilePath | None
    code: Literal["snapshot", "current"] | None
    pass_as: str | None
