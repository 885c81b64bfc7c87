"""Records the options of the program's own argparse parsers, so that `hostler rerun` knows how it reads arguments."""

from __future__ import annotations

import functools
import json
import os
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from hostler._core import boot
from hostler._core.integrations.hooking import guarded
from hostler._core.protocol import messages
from hostler._core.worker import api
from hostler._core.worker.connection import WorkerConnection, connect
from hostler._core.worker.managed import WORKER_VARIABLE, ManagedRuntime

if TYPE_CHECKING:
    from hostler._core.protocol.events import ParserOption, ParserRecord

_MOST_PARSERS = 16  # Of one process. Some code builds a parser at every step.

_reported: list[ParserRecord] = []


def hook(module: ModuleType) -> None:
    """Wrap the method that all ways to parse end in. Subclasses, such as jsonargparse's, replace the public ones."""
    parse = module.ArgumentParser._parse_known_args

    @functools.wraps(parse)
    def parse_and_report(parser: Any, arguments: list[str], *more: Any, **keywords: Any) -> Any:
        result = parse(parser, arguments, *more, **keywords)
        with guarded("recording the options of the program's parser"):
            is_for_other_text = arguments and not any(each in sys.argv for each in arguments)
            if not is_for_other_text and len(_reported) < _MOST_PARSERS and os.environ.get("RANK", "0") == "0":
                _report(_describe(module, parser))
        return result

    module.ArgumentParser._parse_known_args = parse_and_report


def _describe(module: ModuleType, parser: Any) -> ParserRecord:
    keep_the_last = (module._StoreAction, module._StoreConstAction, module.BooleanOptionalAction)
    options: list[ParserOption] = [
        {
            "name": str(action.dest),
            "flags": list(action.option_strings),
            "takes": 1 if action.nargs is None else action.nargs,
            "repeats": not isinstance(action, keep_the_last),
        }
        for action in parser._actions
    ]
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    program = (
        spec.name.removesuffix(".__main__") if spec and spec.name != boot.STAND_IN else os.path.basename(sys.argv[0])
    )
    return {"program": program, "options": options, "abbreviates": bool(parser.allow_abbrev)}


def _report(parser: ParserRecord) -> None:
    if parser in _reported:
        return
    _reported.append(parser)
    message = messages.ParserRan(parser=parser)
    if isinstance(runtime := api.installed(), ManagedRuntime):
        runtime.send(message)
    # A subprocess does not get its runtime here, since that reads a rank which the program may not have set yet.
    elif connected := connect(json.loads(os.environ.get(WORKER_VARIABLE, "{}")).get("agent_address")):
        try:
            WorkerConnection(connected[0], None).send(message)
        finally:
            os.close(connected[0])
            os.close(connected[1].descriptor)
