"""The entry point of an agent on another host. It forks the first template, which saves an interpreter's start.

The fork is made before the agent has handlers, descriptors or modules of its own. It can stand in for a
new interpreter only if that would have started alike, so only variables that libraries read may differ.
"""

from __future__ import annotations

import gc
import os
import socket
import sys
import threading
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hostler._core.agent.template_pool import TemplateProcess


def main(changed_variables: Collection[str], has_installed: bool) -> None:
    """`backends/bootstrap.py` calls this, and says whether it has just unpacked Hostler on this host."""
    gc.disable()
    # No shell has activated the environment here, so its programs would not be found.
    programs, folders = os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath).split(os.pathsep)
    if programs not in folders:
        os.environ["PATH"] = os.pathsep.join([programs, *folders])
    from hostler._core.agent import template

    # Installing Hostler imports modules that a cold worker would not have.
    can_fork = not has_installed and _is_like_a_new_interpreter(changed_variables)
    first_template = _fork_template(template.main) if can_fork else None
    from hostler._core.agent import agent

    gc.enable()
    agent.main(first_template=first_template)
    if not has_installed:  # Else an exit handler may have a copy to remove.
        os._exit(0)  # The launcher waits for this, and there is nothing to tear down.


def _is_like_a_new_interpreter(changed_variables: Collection[str]) -> bool:
    from hostler._core.job.variables import are_for_libraries
    from hostler._core.warm.packages import SAFE_PACKAGES

    # A host's `sitecustomize` may have imported a library, or started a thread.
    is_untouched = SAFE_PACKAGES.isdisjoint(sys.modules) and threading.active_count() == 1
    return sys.platform == "linux" and is_untouched and are_for_libraries(changed_variables)


def _fork_template(serve: Callable[[int], object]) -> TemplateProcess:
    ours, theirs = socket.socketpair()
    output, their_output = os.pipe()
    if pid := os.fork():
        theirs.close()
        os.close(their_output)
        return pid, ours, output
    try:
        nothing = os.open(os.devnull, os.O_RDONLY)
        for target, descriptor in enumerate((nothing, their_output, their_output)):
            os.dup2(descriptor, target)
        for descriptor in (nothing, their_output, output, ours.detach()):
            os.close(descriptor)
        serve(theirs.detach())
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)
