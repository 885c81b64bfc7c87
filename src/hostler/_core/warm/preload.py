"""Decide what a warm template may import for a job."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hostler._core.job.job import Job
from hostler._core.job.strategies import STRATEGIES
from hostler._core.job.variables import matters_at_import
from hostler._core.project.sources import EnvWrite, Import, Sources
from hostler._core.warm.packages import FRAMEWORKS, SAFE_PACKAGES, TRIED_PACKAGES, Step, is_import

_RANK_READERS = ("lightning", "pytorch_lightning", "torchmetrics")  # As they are imported.
_THEIR_VARIABLES = ("HF_", "HUGGINGFACE_", "TRANSFORMERS_", "TOKENIZERS_", "TRL_", "ACCELERATE_", "FLAX_", "TIMM_")
# The framework that each package brings, which is preloaded in any case.
_BUILT_ON = {
    **dict.fromkeys(("lightning", "pytorch_lightning", "torchvision", "torchaudio", "timm"), "torch"),
    **dict.fromkeys(("accelerate", "transformers", "trl", "peft", "hostler.torch"), "torch"),
    **dict.fromkeys(("flax", "equinox", "haiku", "hostler.jax"), "jax"),
    "hostler.keras": "keras",
}
# Modules that a package imports only once the code uses one of these names.
_LATE_IMPORTS = {
    "torch._dynamo": ("torch", {"optim", "DistributedDataParallel", "Trainer"}),
    "tensorflow.keras.layers": ("tensorflow", {"keras"}),
}
_SIGNS_OF_DDP = frozenset({"init_process_group", "init_device_mesh", "Trainer"})
_DDP_LIBRARIES = frozenset({"accelerate", "deepspeed", "lightning", "pytorch_lightning", "trl"})
_STARTS_MPI = frozenset({"mpi4py", "horovod"})


@dataclass(frozen=True)
class Preload:
    """What a job's templates import, as the launcher has decided from its source."""

    steps: tuple[Step, ...]
    frameworks: frozenset[str]  # All that the target uses, preloaded or not.
    variables: dict[str, str]  # A script's own, needed before it runs because its strategy comes first.
    may_learn: bool  # Late imports are safe to add: the code leaves the libraries' variables alone.
    cold_reason: str | None
    note: str | None  # Why less is preloaded than the target uses.
    packages: frozenset[str] = frozenset()  # All that the code imports.
    uses_ddp: bool = False  # It trains with PyTorch on several workers, whichever other frameworks it imports.


def choose_preload(job: Job, sources: Sources, inherited: Mapping[str, str]) -> Preload:
    """Take the safe imports in their order, up to the first variable whose value only running the code would tell."""
    package = STRATEGIES[job.settings.strategy].package
    found = [*sources.steps, *(Import(name) for name in (package, *job.settings.preload) if name)]
    environment = dict(inherited)
    steps: list[Step] = []
    used, skipped = set(), set()
    unknown: str | None = None  # The first variable that only running the code would give.
    may_try = True
    for step in found:
        if isinstance(step, EnvWrite):
            if step.name is None or (step.value is None and matters_at_import(step.name)):
                unknown = unknown or step.name or "variables"
            elif step.value is None:
                may_try = may_try and not step.name.startswith(_THEIR_VARIABLES)
            elif matters_at_import(step.name) or step.name.startswith(_THEIR_VARIABLES):
                if step.overwrites or step.name not in environment:
                    environment[step.name] = step.value
                if unknown is None:
                    steps.append(("set" if step.overwrites else "default", step.name, step.value))
            continue
        module = _BUILT_ON.get(step.module) or _BUILT_ON.get(_top(step.module)) or step.module
        if _top(module) in SAFE_PACKAGES or module in job.settings.preload:
            if unknown is None:
                steps.append(("import", module))
            elif _top(module) not in used:
                skipped.add(_top(module))
            used.add(_top(module))
        if (
            may_try
            and unknown is None
            and _top(step.module) in TRIED_PACKAGES
            and step.module not in job.settings.preload
        ):
            steps.append(("try", step.module))
    if unknown is None:
        steps += [
            ("import", m)
            for m, (owner, names) in _LATE_IMPORTS.items()
            if owner in used and names & sources.identifiers
        ]

    variables = {}
    if package and not job.target.binds_arguments:
        variables = {step[1]: environment[step[1]] for step in steps if not is_import(step)}
        steps = [step for step in steps if is_import(step)]
    keras_backend = environment.get("KERAS_BACKEND") or "tensorflow"
    brought = {"keras": keras_backend, "keras_tuner": keras_backend, "tf_keras": "tensorflow", "optax": "jax"}
    return Preload(
        steps=tuple(steps),
        frameworks=FRAMEWORKS & {brought.get(name, name) for name in used},
        variables=variables,
        may_learn=unknown is None,
        cold_reason=_cold_reason(job, sources),
        note=f"the code sets {unknown} before it imports {', '.join(sorted(skipped))}" if skipped else None,
        packages=frozenset(_top(step.module) for step in found if isinstance(step, Import)),
        uses_ddp=bool(_SIGNS_OF_DDP & sources.identifiers)
        or any(isinstance(step, Import) and _top(step.module) in _DDP_LIBRARIES for step in found),
    )


def without_rank_readers(steps: Sequence[Step]) -> Sequence[Step]:
    """Return the steps for a gang of several workers, whose ranks differ."""
    return [step for step in steps if step[0] != "try" or _top(step[1]) not in _RANK_READERS]


def _cold_reason(job: Job, sources: Sources) -> str | None:
    if job.settings.cold:
        return "--cold was given"
    if reason := STRATEGIES[job.settings.strategy].why_not_forked:
        return reason
    if job.target.kind == "command":
        return "the target is a command"
    imports_mpi = any(isinstance(step, Import) and _top(step.module) in _STARTS_MPI for step in sources.steps)
    return "MPI does not survive a fork" if imports_mpi else None


def _top(module: str) -> str:
    return module.partition(".")[0]
