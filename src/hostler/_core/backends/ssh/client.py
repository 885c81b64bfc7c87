"""Running the system's `ssh` so that it asks nothing, and leaves the user's own sessions alone."""

from __future__ import annotations

import os
import re
import shlex
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hostler._core.backends.bootstrap import cache_folder
from hostler._core.backends.transport import ProcessStreams
from hostler._core.job.hosts import Host
from hostler._core.store.files import replacing

CONNECT_SECONDS = 10

# The user's master connection is used if there is one. Ours must not become it, or its end would end their sessions.
_NO_MASTER = ("ControlMaster=no", "ControlPersist=no")
# No prompt, no terminal, and none of what a user's config sets up for interactive logins.
_OPTIONS = ("BatchMode=yes", "RequestTTY=no", "RemoteCommand=none", "ClearAllForwardings=yes", *_NO_MASTER)

# ssh passes none of its options to the ssh that it starts for a jump host, which would then send empty passwords. It
# starts that by `$SHELL -c "exec ..."`, so this script stands in for the shell and adds them. A ProxyCommand of our own
# would not do: it replaces ProxyJump, which the name of the user's master connection may depend on.
_SHELL = """#!/bin/sh
rest=${2#exec }
program=${rest%% *}
case $2:$program in
    "exec "*:ssh | "exec "*:*/ssh) set -- -c "exec $program $HOSTLER_JUMP_OPTIONS ${rest#* }" ;;
esac
exec "$HOSTLER_SHELL" "$@"
"""


class SshStreams(ProcessStreams):
    """The streams of an `ssh_command`."""

    # After a jump host's own error, these only say that the way through it has closed.
    _CONSEQUENCES = re.compile(
        r"Connection closed by UNKNOWN|(kex|ssh)_exchange_identification|stdio forwarding failed"
    )

    def __init__(self, command: Sequence[str]) -> None:
        # What comes before the last line may be a login's banner.
        super().__init__(command, {**os.environ, **_variables_for_jumps()}, error_lines=1)

    def _causes(self, lines: list[str]) -> list[str]:
        return [line for line in lines if not self._CONSEQUENCES.match(line)] or lines


def ssh_command(
    host: Host, port: int | None, command: Sequence[str], options: Sequence[str] = (), seconds: int = CONNECT_SECONDS
) -> list[str]:
    """`seconds` is how long the host may take to answer at all."""
    flags = _flags([*_OPTIONS, f"ConnectTimeout={seconds}", *options])
    if port:
        flags += ["-p", str(port)]
    if host.user:
        flags += ["-l", host.user]
    return ["ssh", *flags, "--", host.name, shlex.join(command)]


def _flags(options: Sequence[str]) -> list[str]:
    return [each for option in options for each in ("-o", option)]


def _variables_for_jumps() -> dict[str, str]:
    if not (script := _shell_script()):
        return {}
    has_answers = os.environ.get("SSH_ASKPASS_REQUIRE") in ("force", "prefer")  # A program of the user's gives them.
    options = " ".join(_flags(_NO_MASTER if has_answers else ["BatchMode=yes", *_NO_MASTER]))
    return {"SHELL": script, "HOSTLER_SHELL": os.environ.get("SHELL") or "/bin/sh", "HOSTLER_JUMP_OPTIONS": options}


def _shell_script() -> str | None:
    """Return the script's path, unless the cache cannot hold a program."""
    if not (cache := cache_folder()):
        return None
    path = Path(cache, f"ssh-shell-{zlib.crc32(_SHELL.encode()):x}")
    with suppress(OSError):
        if not path.exists():
            with replacing(path) as draft:
                draft.write_text(_SHELL)
                draft.chmod(0o755)
    return str(path) if os.access(path, os.X_OK) else None
