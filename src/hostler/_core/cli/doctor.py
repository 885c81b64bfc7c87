"""`hostler doctor`: report the frameworks, patches, devices and back ends of this machine."""

from __future__ import annotations

import importlib.util
import os
import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hostler import __version__
from hostler._core.backends.local.backend import LocalChannel
from hostler._core.backends.registry import BUILT_IN, job_options, plugins
from hostler._core.cli.command import Command, Report, root_of
from hostler._core.cluster.agent_connection import Agents
from hostler._core.cluster.event_loop import EventLoop
from hostler._core.errors import UsageError
from hostler._core.frameworks.patches import doctor_rows
from hostler._core.job.settings import Settings
from hostler._core.job.text import strict_json, table
from hostler._core.machine.devices import find_hardware
from hostler._core.options.fields import Option, options_of, switch
from hostler._core.project.provenance import installed_version
from hostler._core.protocol.messages import DescribeHost

# Module, what to install, and what needs it.
_FRAMEWORKS = (
    ("tensorflow", "tensorflow", "TensorFlow's strategies"),
    ("keras", "keras", "Keras"),
    ("tf_keras", "tf-keras", "--legacy-keras"),
    ("keras_tuner", "keras-tuner", "-s keras-tuner"),
    ("tensorboard", "tensorboard", "KerasTuner"),
    ("torch", "torch", "-s ddp"),
    ("jax", "jax", "-s jax"),
    ("horovod", "horovod", "-s horovod"),
    ("googleapiclient", "google-api-python-client", "a TPU by its name"),
)

_FOR_SELF_TEST = ("workers", "env", "devices", "num_gpus", "interface")

Finding = tuple[str, bool | None, str]
_LABELS = {True: "ok", False: "missing", None: "untested"}


@dataclass(frozen=True)
class _DoctorOptions(Report):
    self_test: bool = switch(False, "run short real jobs, here or where the options below say")


def _self_test_options() -> list[Option]:
    """Return the options that say where the self-test's jobs run."""
    of_any_backend = {option.name for option in options_of(Settings)}
    return [each for each in job_options() if each.name in _FOR_SELF_TEST or each.name not in of_any_backend]


def _self_test(given: dict[str, Any]) -> int:
    from hostler._core.cli.self_test import self_test
    from hostler._core.invocation.jobs import complete

    rows = self_test(complete(given), _self_test_options(), root_of(given))
    if given.get("json"):
        print(strict_json([row._asdict() for row in rows]))
    else:
        print(table([("hostler", "ok", f"{__version__}, Python {sys.version.split()[0]}, {sys.platform}"), *rows]))
    return int(any(row.outcome == "FAILED" for row in rows))


def _doctor(given: dict[str, Any], _arguments: list[str]) -> int:
    if given.pop("self_test", False):
        return _self_test(given)
    if stray := [option.flag for option in _self_test_options() if option.name in given]:
        raise UsageError(f"{stray[0]} says where the self-test runs: add --self-test, or leave it out")
    findings: list[Finding] = [
        ("hostler", True, __version__),
        ("python", True, f"{sys.version.split()[0]} at {sys.executable}"),
        *_frameworks(),
        *doctor_rows(),
        *_devices(),
        ("warm start", sys.platform == "linux", "on Linux only"),
        *_backends(),
        _root(root_of(given)),
    ]
    if given.get("json"):
        print(strict_json([{"name": name, "found": bool(ok), "detail": detail} for name, ok, detail in findings]))
    else:
        print(table([(name, _LABELS[found], detail) for name, found, detail in findings]))
    return 0


def _frameworks() -> list[Finding]:
    findings: list[Finding] = []
    for module, package, purpose in _FRAMEWORKS:
        if importlib.util.find_spec(module):
            findings.append((package, True, installed_version(module)))
        else:
            findings.append((package, False, f"for {purpose}: pip install {package}"))
    return findings


def _devices() -> list[Finding]:
    hardware = find_hardware(os.environ)
    gpus = [
        (f"GPU {gpu.name}", True, f"{gpu.memory / 2**30:.0f} GiB" if gpu.memory else "of unknown size")
        for gpu in hardware.gpus
    ]
    gpus += [(hardware.other_device, True, "")] if hardware.other_device else []
    why = hardware.why_no_more_gpus or "the driver reports none"
    return [("CPUs", True, str(hardware.threads)), *(gpus or [("GPUs", False, why)])]


def _backends() -> list[Finding]:
    findings = [_local_backend()]
    for name, spec in {**BUILT_IN, **plugins()}.items():
        if isinstance(spec, str):
            findings.append((f"back end {name}", False, spec))
        elif spec.check:
            findings.append((f"back end {name}", *spec.check()))
        elif name not in BUILT_IN:
            findings.append((f"back end {name}", True, spec.implementation))
    return findings


def _local_backend() -> Finding:
    with closing(Agents(EventLoop())) as agents:
        try:
            report = agents.connect(LocalChannel({}, stdin=False)).ask(DescribeHost(packages=[], addresses=False))
        except OSError as error:
            return "back end local", False, f"Hostler's agent {error}"
    return "back end local", True, f"an agent started on {report['hardware']['host']}"


def _root(root: Path) -> Finding:
    nearest = next(folder for folder in (root.absolute(), *root.absolute().parents) if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        return "root", False, f"cannot write in {nearest}: use another --root"
    space = os.statvfs(nearest)
    return "root", True, f"{root}, with {space.f_bavail * space.f_frsize / 2**30:.0f} GiB free"


COMMAND = Command(
    "doctor [OPTIONS]",
    "Report what this machine has, and what it lacks. With --self-test, try the frameworks on the devices.",
    lambda: [*options_of(_DoctorOptions), *_self_test_options()],
    _doctor,
    0,
    0,
    common=("self_test", "json", "root", "on", "hosts", "workers"),
)
