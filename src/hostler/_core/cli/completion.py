"""`hostler completion`: the shells' scripts, and the answers that they ask for."""

from __future__ import annotations

import importlib
from contextlib import suppress
from typing import Any

from hostler._core.cli import tpu
from hostler._core.cli.command import HELP, Command, root_of, topics
from hostler._core.cli.main import COMMANDS
from hostler._core.errors import UsageError
from hostler._core.experiment.registry import all_actions
from hostler._core.options.fields import by_flag, one_of, read_flags
from hostler._core.store.folder import list_folders

# Each passes the arguments so far, the last of which is being typed, and falls back on file names.
_SCRIPTS = {
    "bash": """\
_hostler() {
  local IFS=$'\\n' word
  COMPREPLY=()
  while read -r word; do COMPREPLY+=("$(printf %q "$word")"); done \\
    < <(hostler completion words "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null)
}
complete -o default -F _hostler hostler""",
    "zsh": """\
_hostler() {
  local -a found=(${(f)"$(hostler completion words "${(@)words[2,CURRENT]}" 2>/dev/null)"})
  if (( $#found )); then compadd -a found; else _files; fi
}
compdef _hostler hostler""",
    "fish": """\
function __hostler_words
  set -l typed (commandline -ct)
  hostler completion words (commandline -opc)[2..] "$typed" 2>/dev/null
end
complete -c hostler -a '(__hostler_words)'""",
}
_ABOUT = "Print the completion script. In ~/.bashrc, for example: source <(hostler completion bash)"


def _completion(_given: dict[str, Any], arguments: list[str]) -> int:
    if arguments[0] != "words":
        print(_SCRIPTS[one_of(_SCRIPTS)(arguments[0])])
        return 0
    *before, typed = arguments[1:] or [""]
    with suppress(UsageError):
        for word in _candidates(before, typed):
            if word.startswith(typed):
                print(word)
    return 0


def _candidates(before: list[str], typed: str) -> list[str]:
    if not before:
        return list(COMMANDS)
    if before[0] == "help":
        return _candidates([*before[1:], "--help"], typed) if before[1:] else list(COMMANDS)
    if before[0] not in COMMANDS:
        return []
    if before == ["completion"]:
        return list(_SCRIPTS)
    family: Command = importlib.import_module(f"hostler._core.cli.{before[0]}").COMMAND
    command, before[1:] = family.narrow(before[1:])
    awaited = by_flag(command.options).get(before[-1].replace("_", "-"))
    takes_value = awaited is not None and bool(awaited.metavar)
    given, positionals = read_flags(before[1 : -1 if takes_value else None], command.options, command.target_position)
    if command.target_position and len(positionals) >= command.target_position:
        return []
    if awaited and takes_value:
        return list(awaited.choices)
    if awaited is HELP:
        return [*topics(command.options), "all"] if command.common else []
    if typed.startswith("-"):
        return [option.flag for option in command.options]
    if command is tpu.COMMAND:
        return list(tpu.SUBCOMMANDS)
    if before[0] == "do" and not positionals:
        return [action.name for action in all_actions()]
    takes_a_run = "NAME" in command.usage and not (positionals and "TAG" in command.usage)
    if not takes_a_run:
        return []
    return [*(folder.name for folder in list_folders(root_of(given))), *(["@last"] if typed.startswith("@") else [])]


COMMAND = Command("completion bash|zsh|fish", _ABOUT, (), _completion, 1, target_position=1)
