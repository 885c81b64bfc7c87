"""Fit a new sweep to the libraries that its script uses, so that its trials get their parameters and do not collide.

All that is decided here goes into the sweep's `run.json`, and so holds for every resume.
"""

from __future__ import annotations

import ast
import dataclasses
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from hostler._core.cluster.prepared_job import PreparedJob
from hostler._core.errors import UsageError
from hostler._core.job.arguments import Value, flag_params, seed_among, values_in
from hostler._core.job.job import Job
from hostler._core.job.placeholders import NAME, PLACEHOLDER, RUN_DIR, SEED
from hostler._core.job.target import Target, module_files, scripts_folder
from hostler._core.job.values import flatten
from hostler._core.options.documents import read_document
from hostler._core.project.constants import check_constants, constants_in
from hostler._core.project.selection import Selection
from hostler._core.project.sources import Import, Sources
from hostler._core.sweep.settings import SweepLimits
from hostler._core.sweep.spaces import Space, Spaces, parse_space, script_arguments, swept_names
from hostler._core.sweep.spaces.kinds import Fixed
from hostler._core.sweep.spaces.relations import NAME as KEY_NAME
from hostler._core.sweep.spaces.relations import top_names
from hostler._core.sweep.spec import SweepSpec
from hostler._core.worker_main.worker import has_wandb_login

_HYDRA_FOLDER = "hydra.run.dir"
_MULTIRUN_FLAGS = ("-m", "--multirun")

_PATIENCE_SECONDS = 300  # The application imports its libraries first.


def adapt(
    job: Job, spec: SweepSpec, limits: SweepLimits, say: Callable[[str], None]
) -> tuple[Job, SweepSpec, SweepLimits]:
    """Return the sweep as it is to be run, and tell the user what was changed or may go wrong."""
    prepared = PreparedJob(job)
    uses = _names_used(job, prepared.sources)
    if "hydra" in uses and not job.target.binds_arguments:
        if spec.options.pass_as is None and spec.command is None:
            spec = dataclasses.replace(spec, options=dataclasses.replace(spec.options, pass_as="hydra"))
        if spec.options.pass_as == "hydra" and "hydra.main" in uses and job.target.kind != "command":
            job, spec, limits = _with_hydras_own_sweep(prepared, spec, limits, say)
    if "wandb" in uses:
        spec = dataclasses.replace(spec, sets_wandb_config=job.settings.integrations or spec.sets_wandb_config)
        environment = prepared.environment
        if spec.sets_wandb_config and "WANDB_MODE" not in environment and not has_wandb_login(environment):
            say("note: W&B has no login here, so trials that use it log offline; `wandb login` changes that")
    job, spec = _with_own_folders(job, spec, uses, say)
    names = [
        *flag_params(job.args),
        *dict(flatten(job.params)),
        *(() if callable(spec.spaces) else top_names(spec.spaces)),
    ]
    has_own_seed = any(seed_among([name]) for name in names) or SEED in repr((job.args, job.params, spec.command))
    job = dataclasses.replace(job, passes_seed=bool(spec.options.seeds) and not has_own_seed)
    if spec.options.pass_as == "globals" and not job.target.binds_arguments:
        job = _with_constants(job, spec)
    return job, spec, limits


def script_of(job: Job) -> Path | None:
    """Return the Python file that a job runs as its program."""
    target = job.target
    if target.kind == "module":
        for name in (f"{target.location}.__main__", target.location):
            if (found := module_files(name, target.first_paths(job.cwd))) and found[-1][1]:
                return Path(found[-1][1])
    paths = (Path(job.cwd, each) for each in (target.location, *job.args) if each.endswith((".py", ".ipynb")))
    return next((path for path in paths if path.is_file()), None)


def _with_constants(job: Job, spec: SweepSpec) -> Job:
    if (script := script_of(job)) is None:
        raise UsageError(f"--pass-as globals sets the constants of a Python script, and {job.target} names none")
    check_constants(script, [*job.params, *(() if callable(spec.spaces) else top_names(spec.spaces))])
    seed = seed_among(name for name, values in constants_in(script).items() if isinstance(values[0], ast.Constant))
    constants = {seed: None} if seed and job.passes_seed else {}  # Each trial fills it in.
    return dataclasses.replace(job, constants_in=os.path.relpath(script, job.cwd), constants=constants)


def _names_used(job: Job, sources: Sources) -> set[str]:
    """Return the packages that the code imports, and `LightningCLI` and `hydra.main` if it uses those."""
    every = [sources]
    names = set()
    if job.target.kind == "command":
        scripts = [each for each in job.args if each.endswith(".py") and os.path.isfile(os.path.join(job.cwd, each))]
        every += [Sources(Target("file", script), job.cwd) for script in scripts]
        names = {"trl"} & {job.target.location, *job.args}
    for each in every:
        names |= {step.module.partition(".")[0] for step in each.steps if isinstance(step, Import)}
        names |= {"LightningCLI", "hydra.main"} & each.identifiers
    return names


def _with_hydras_own_sweep(
    prepared: PreparedJob, spec: SweepSpec, limits: SweepLimits, say: Callable[[str], None]
) -> tuple[Job, SweepSpec, SweepLimits]:
    """Take over a sweep that the config declares. Else each of our trials would run all of it."""

    job = prepared.job
    args = tuple(each for each in job.args if each not in _MULTIRUN_FLAGS)
    asks_for_multirun, job = args != job.args, dataclasses.replace(job, args=args)
    if callable(spec.spaces) or not may_declare_a_sweep(prepared.top):
        return job, spec, limits
    fixed = {
        name: space for name, space in spec.spaces.items() if isinstance(space, Fixed) and re.fullmatch(KEY_NAME, name)
    }
    texts = {name: space.text for name, space in fixed.items() if space.text is not None}
    overrides = script_arguments({name: space.value for name, space in fixed.items()}, texts, "hydra")
    sweeper = read_sweeper(job, [*overrides, *args], prepared.environment)
    if sweeper.is_multirun:
        job = dataclasses.replace(job, args=("hydra.mode=RUN", *args))
    if not sweeper.spaces or not (sweeper.is_multirun or asks_for_multirun or not swept_names(spec.spaces)):
        return job, spec, limits
    say(f"note: the space of {', '.join(sweeper.spaces)} comes from hydra.sweeper.params")
    options = spec.options
    if not (options.maximize or options.directions):
        options = dataclasses.replace(options, directions=sweeper.directions)
    spaces, has_direction = {**sweeper.spaces, **spec.spaces}, spec.has_direction or bool(sweeper.directions)
    spec = dataclasses.replace(spec, spaces=spaces, options=options, has_direction=has_direction)
    return job, spec, dataclasses.replace(limits, trials=limits.trials or sweeper.trials)


def _with_own_folders(
    job: Job, spec: SweepSpec, uses: Collection[str], say: Callable[[str], None]
) -> tuple[Job, SweepSpec]:
    """Give each trial a folder of its own where a library's argument for that is known."""
    is_script, is_hydra = not job.target.binds_arguments, "hydra.main" in uses and not job.target.binds_arguments
    movable = {_HYDRA_FOLDER} if is_hydra else set()
    if is_script and ("transformers" in uses or "trl" in uses):
        movable.add("output_dir")
    if is_script and ("lightning" in uses or "pytorch_lightning" in uses):
        movable |= {"default_root_dir", "trainer.default_root_dir"}
    given: set[str] = set()

    def own(value: Value) -> str:
        name = value.name.replace("-", "_")
        given.add(name)
        if name not in movable or not value.text or PLACEHOLDER.search(value.text):
            return value.text
        say(f"note: each trial's {value.name} is a folder of its own in {value.text}")
        return str(PurePath(value.text, NAME))

    def rewritten(arguments: tuple[str, ...]) -> tuple[str, ...]:
        changed = {value.position: value.prefix + own(value) for value in values_in(arguments)}
        return tuple(changed.get(position, argument) for position, argument in enumerate(arguments))

    args = rewritten(job.args)
    params = {k: own(Value(0, k, "", v)) if isinstance(v, str) else v for k, v in job.params.items()}
    spec = dataclasses.replace(spec, command=spec.command and rewritten(spec.command))
    if not callable(spec.spaces):
        given |= {name.lstrip("+").replace("-", "_") for name in top_names(spec.spaces)}
        spec = dataclasses.replace(spec, spaces=_with_fixed_text(spec.spaces, own))
    if is_hydra and _HYDRA_FOLDER not in given and (spec.options.pass_as == "hydra" or spec.command is not None):
        # Among the other overrides, which Hydra wants next to each other.
        override = f"{_HYDRA_FOLDER}='{RUN_DIR}/hydra'"
        args = (*args, override) if job.target.kind == "command" or spec.command else (override, *args)
    elif is_script and "LightningCLI" in uses and not given & movable and spec.options.pass_as != "yaml":
        args = (*args, f"--trainer.default_root_dir={RUN_DIR}/lightning")
    elif job.target.kind == "console" and job.target.location == "trl" and "output_dir" not in given:
        args = (*args, f"--output_dir={RUN_DIR}/output")
    return dataclasses.replace(job, args=args, params=params), spec


def _with_fixed_text(spaces: Spaces, change: Callable[[Value], str]) -> Spaces:
    changed = dict(spaces)
    for name, space in spaces.items():
        if isinstance(space, Fixed) and isinstance(space.value, str):
            text = change(Value(0, name.lstrip("+"), "", space.value))
            changed[name] = space if text == space.value else Fixed(text)
    return changed


@dataclass(frozen=True)
class HydraSweeper:
    """The part of a composed config's `hydra` node that is about sweeping."""

    is_multirun: bool
    spaces: dict[str, Space]
    directions: tuple[str, ...]
    trials: int | None


def may_declare_a_sweep(top: Path) -> bool:
    """Tell whether any YAML file of the project mentions one. If none does, the application need not be started."""
    chosen = Selection(root="")
    chosen.add_project(str(top), str(top), ())
    files = (Path(path) for path in chosen.files if path.endswith((".yaml", ".yml")) and os.path.isfile(path))
    return any(re.search(rb"sweeper|MULTIRUN", path.read_bytes()) for path in files if os.access(path, os.R_OK))


def read_sweeper(job: Job, overrides: Sequence[str], environment: Mapping[str, str]) -> HydraSweeper:
    """Have the application print its config, since only Hydra can compose that. Its `main` is not called."""
    node = _hydra_node(job, overrides, environment)
    sweeper = node.get("sweeper") or {}
    params, direction = sweeper.get("params") or {}, sweeper.get("direction") or ()
    return HydraSweeper(
        is_multirun=str(node.get("mode")).upper().endswith("MULTIRUN"),
        spaces={name: parse_space(name, _as_override(value)) for name, value in params.items()},
        directions=tuple(str(each).lower() for each in ([direction] if isinstance(direction, str) else direction)),
        trials=sweeper.get("n_trials"),
    )


def _hydra_node(job: Job, overrides: Sequence[str], environment: Mapping[str, str]) -> dict[str, Any]:
    target = job.target
    if target.kind == "module":
        start = ["-m", target.location]
    else:
        start = [os.path.join(scripts_folder(), target.location) if target.kind == "console" else target.location]
    command = [sys.executable, *start, *overrides, "--cfg=hydra"]
    try:
        done = subprocess.run(
            command,
            cwd=job.cwd,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PATIENCE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise UsageError(f"`{target} --cfg=hydra` has not ended in {_PATIENCE_SECONDS} s; try it by hand") from None
    # The script may print lines of its own before and after.
    found = re.search(rb"^hydra:\n(?:[ -].*\n|\n)*", done.stdout, re.MULTILINE)
    if done.returncode or not found:
        lines = [line for line in done.stderr.decode(errors="replace").splitlines() if line.strip()]
        said = " ".join(lines[-1:] if "Traceback" in "".join(lines) else lines[:2])[:400]
        raise UsageError(f"cannot read Hydra's sweep, since `{target} --cfg=hydra` failed: {said}; try it by hand")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "hydra.yaml")
        path.write_bytes(found[0])
        return dict(read_document(path)["hydra"])


def _as_override(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return str(value)
