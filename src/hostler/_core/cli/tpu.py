"""`hostler tpu`: reroute addresses, run a script, or open a prompt."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from hostler._core.cli.command import Command, say
from hostler._core.errors import UsageError, did_you_mean
from hostler._core.job.target import parse_target
from hostler._core.job.tpu import Gateway, TpuSettings, gateway_route, read_route
from hostler._core.options.fields import option, pick, read_flags, text


@dataclass(frozen=True)
class _Preset:
    preset: str | None = option(None, text, "NAME", "take defaults from this [preset.NAME] table")


def _settings(given: dict[str, Any]) -> TpuSettings:
    from hostler._core.invocation.jobs import complete

    return pick(TpuSettings, complete(given))


def _reroute(given: dict[str, Any], addresses: list[str]) -> int:
    route = gateway_route(_settings(given))
    if not route.host:
        say("there is no gateway, so nothing is rerouted: give --tpu-host, or set TPU_HOST")
    print("\n".join([route.reroute(address) for address in addresses]))
    return 0


def _prepare(given: dict[str, Any]) -> None:
    os.environ.update(_settings(given).tpu_variables())
    read_route()  # A bad variable is refused before the slow import.
    if not importlib.util.find_spec("tensorflow"):
        raise UsageError("this needs tensorflow, which is not installed: pip install tensorflow")


def _patch() -> None:
    from hostler._core.frameworks.tpu.resolver import patch_tensorflow_interactive

    patch_tensorflow_interactive()


def _exec(given: dict[str, Any], arguments: list[str]) -> int:
    from hostler._core.frameworks.import_hooks import when_imported
    from hostler._core.worker import loading

    target = parse_target(arguments[0])
    if target.function:
        raise UsageError(f"exec runs scripts and modules: for a function use `hostler run -s tpu {target}`")
    _prepare(given)
    when_imported("tensorflow", _patch)  # Not before: the script may set variables that the import reads.
    loading.prepare_interpreter(target, arguments[1:])
    try:
        loading.run_as_main(target)
    except Exception as error:
        # As from `python`, the traceback starts in the script.
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals is not vars(sys.modules["__main__"]):
            trace = trace.tb_next
        if trace is None and isinstance(error, UsageError):
            raise
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        return 1
    return 0


def _shell(given: dict[str, Any], _arguments: list[str]) -> int:
    import code

    from hostler._core.worker.loading import new_main_module

    _prepare(given)
    from hostler._core.frameworks.tpu.connection import open_shell

    supplied, description = open_shell()
    print(description, flush=True)
    namespace = vars(new_main_module())
    namespace.update(supplied)
    sys.path.insert(0, "")
    with suppress(ImportError):
        import readline
        import rlcompleter

        readline.set_completer(rlcompleter.Completer(namespace).complete)
        readline.parse_and_bind("bind ^I rl_complete" if "libedit" in str(readline.__doc__) else "tab: complete")
    code.interact(f"At hand: {', '.join(supplied)}. Ctrl-D leaves.", local=namespace, exitmsg="")
    return 0


SUBCOMMANDS = {
    "reroute": Command(
        "tpu reroute [OPTIONS] ADDRESS...",
        "Print where each of a TPU's addresses is on the gateway.",
        [Gateway, _Preset],
        _reroute,
        1,
    ),
    "exec": Command(
        "tpu exec [OPTIONS] SCRIPT [ARGS...]",
        "Run an unmodified script, with TensorFlow's resolver rerouted.",
        [TpuSettings, _Preset],
        _exec,
        1,
        target_position=1,
    ),
    "shell": Command(
        "tpu shell [OPTIONS]",
        "Open a Python prompt that is connected to the TPU, or else to local devices.",
        [TpuSettings, _Preset],
        _shell,
        most_arguments=0,
    ),
}


def _unknown(_given: dict[str, Any], arguments: list[str]) -> int:
    hint = did_you_mean(arguments[0], SUBCOMMANDS) or f"; use one of {', '.join(SUBCOMMANDS)}"
    raise UsageError(f'there is no command "tpu {arguments[0]}"{hint}')


class _Family(Command):
    def narrow(self, arguments: Sequence[str]) -> tuple[Command, list[str]]:
        try:
            _, rest = read_flags(arguments, self.options, 1)
        except UsageError:
            rest = []
        if not rest or rest[0] not in SUBCOMMANDS:
            return self, list(arguments)
        return SUBCOMMANDS[rest[0]], [*arguments[: -len(rest)], *rest[1:]]


COMMAND = _Family(
    "tpu reroute|exec|shell [OPTIONS] ...",
    "\n".join(["commands:", *(f"  {name:12}{each.about}" for name, each in SUBCOMMANDS.items())]),
    [TpuSettings, _Preset],
    _unknown,
    1,
    target_position=1,
)
