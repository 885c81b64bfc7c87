"""The table of back ends, ours and those of other packages, and the options that they declare together.

The commands and the Python API call it to parse options, and `backend_for` to find a job's back end. It imports only
the declarations, so it is light enough for `--help`.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from hostler._core.backends import docker, external, kubernetes, local, mpi, ray, slurm, ssh, vertex
from hostler._core.backends.options import BackendSpec
from hostler._core.errors import UsageError, did_you_mean
from hostler._core.job.invocation import Invocation
from hostler._core.job.settings import Settings
from hostler._core.options.fields import Option, by_flag, options_of, text

ENTRY_POINT_GROUP = "hostler.backends"

BUILT_IN = {
    "local": local.SPEC,
    "ssh": ssh.SPEC,
    "slurm": slurm.SPEC,
    "mpi": mpi.SPEC,
    "ray": ray.SPEC,
    "docker": docker.SPEC,
    "kubernetes": kubernetes.SPEC,
    "vertex": vertex.SPEC,
}


def all_backends() -> dict[str, BackendSpec]:
    """Return the back ends that `--on` can name and that can be loaded."""
    return BUILT_IN | {name: spec for name, spec in plugins().items() if isinstance(spec, BackendSpec)}


def chosen_backend(settings: Settings) -> tuple[str, BackendSpec]:
    """Return the back end that `--on` names, or else the one that the hosts or the environment imply."""
    from hostler._core.job.outside_cluster import given_rank

    if settings.on:
        return settings.on, _named(settings.on)
    if settings.backend_options.get("hosts"):
        return "ssh", ssh.SPEC
    if given_rank(os.environ):
        return "external", external.SPEC
    return "local", local.SPEC


def _named(name: str) -> BackendSpec:
    spec = BUILT_IN.get(name) or plugins().get(name)
    if spec is None:
        known = [*BUILT_IN, *plugins()]
        hint = did_you_mean(name, known) or f"; use one of {', '.join(known)}"
        raise UsageError(f'--on: there is no back end "{name}"{hint}')
    if isinstance(spec, str):
        raise UsageError(f"--on {name}: {spec}")
    return spec


def job_options() -> list[Option]:
    """Return every option that is kept with a job: those of `Settings`, `--on`, and those of all back ends."""
    backends = all_backends()
    on = Option(
        "on",
        None,
        _backend_name,
        "BACKEND",
        f"where to run: {', '.join(backends)}",
        choices=tuple(backends),
        group="hosts",
    )
    return [*options_of(Settings), on, *options_of_backends(backends)]


def options_of_backends(backends: Mapping[str, BackendSpec]) -> list[Option]:
    """Return the options of these back ends, each once."""
    found: dict[str, Option] = {}
    for name, spec in backends.items():
        for option in _declared(name, spec):
            found.setdefault(option.name, option)
    return list(found.values())


def note_ignored_options(settings: Settings, say: Callable[[str], None]) -> None:
    """Say which options have no effect on this job. That is no error, since one defaults file serves all jobs."""
    name, spec = chosen_backend(settings)
    values, own = settings.backend_options, {option.name for option in _declared(name, spec)}
    own.add("gpus_per_node")  # A back end that cannot ask for GPUs still insists on them.
    if settings.via:
        own |= {"python", "ssh_port"}
    takers: dict[str, list[str]] = {}
    for other, other_spec in all_backends().items():
        for option in _declared(other, other_spec):
            if option.name not in own and values.get(option.name, option.default) != option.default:
                takers.setdefault(option.flag, []).append(other)
    if takers:
        ignored = ", ".join(f"{flag} (for {', '.join(names)})" for flag, names in takers.items())
        say(f"note: the {name} back end ignores {ignored}")
    if settings.priority and not settings.queue:
        say("note: --priority does nothing without --queue")
    if settings.extra and not settings.install:
        say("note: --extra does nothing without --install")


def plugins() -> Mapping[str, BackendSpec | str]:
    """Return the back ends of other packages, each as its spec, or as the reason why it cannot be used.

    A broken one must not break the commands that do not use it, so its error waits until `--on` names it.
    """
    return _load_plugins(tuple(sys.path))


@functools.cache
def _load_plugins(search_path: tuple[str, ...]) -> dict[str, BackendSpec | str]:
    if not any(map(_may_have_plugins, search_path)):
        return {}
    from importlib.metadata import entry_points

    from hostler._core.experiment.settings import ActionChoice, ActionSettings

    found: dict[str, BackendSpec | str] = {}
    taken = by_flag([*options_of(Settings, Invocation, ActionChoice, ActionSettings), *options_of_backends(BUILT_IN)])
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
        if entry.name in BUILT_IN:
            continue
        try:
            spec = entry.load()
            if not isinstance(spec, BackendSpec):
                raise TypeError("it is no BackendSpec")
            flags = by_flag(_declared(entry.name, spec))
            for flag, option in flags.items():
                # The same declaration is a shared option, which it has inherited.
                if flag == "--on" or dataclasses.replace(taken.get(flag, option), group=option.group) != option:
                    raise ValueError(f"its option {flag} is taken")
        except Exception as error:  # Another package's code may raise anything.
            found[entry.name] = f"cannot load {entry.value}: {error}; upgrade or uninstall its package"
        else:
            found[entry.name] = spec
            taken |= flags
    return found


def _may_have_plugins(folder: str) -> bool:
    """Look for our group in a folder's `entry_points.txt` files.

    Asking `importlib.metadata` at once would add some 50 ms to every command, mostly for its own import.
    """
    try:
        packages = [name for name in os.listdir(folder or ".") if name.endswith((".dist-info", ".egg-info"))]
    except OSError:
        return os.path.isfile(folder)  # A zip file, which only `importlib.metadata` can look into.
    for package in packages:
        with suppress(OSError), open(os.path.join(folder, package, "entry_points.txt"), "rb") as file:
            if ENTRY_POINT_GROUP.encode() in file.read():
                return True
    return False


@functools.cache
def _declared(name: str, spec: BackendSpec) -> list[Option]:
    return options_of(spec.options, group=name)


def _backend_name(value: Any) -> str:
    return text(value).strip().lower()
