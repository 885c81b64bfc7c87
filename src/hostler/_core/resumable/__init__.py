"""`--resumable`: stop and resume a PyTorch script that has no code for that.

`rewriting.py` has the user's loops report to `loops.py`. At the head of a training loop, `saving.py` captures all that
the variables reach, by `state/`. In a later attempt the script runs from its start again, and `returning.py` leads it
back to that head and restores the state. `journal.py` puts the files back as they were at the save.
"""

from __future__ import annotations

import atexit
import builtins
import os
import sys
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType

from hostler._core.frameworks.import_hooks import when_imported
from hostler._core.integrations.hooking import is_helper, is_launcher, say
from hostler._core.resumable import loops, rewriting
from hostler._core.worker import loading


def install() -> None:
    """Rewrite each module of the user's from now on. In a process that the training has started, loops only run."""
    vars(builtins).update({builtin: getattr(loops, name) for name, builtin in rewriting.HELPERS.items()})
    usual, execute = SourceFileLoader.get_code, SourceFileLoader.exec_module

    def get_code(self: SourceFileLoader, fullname: str) -> CodeType | None:
        code = usual(self, fullname)
        return _rewritten(code, self.get_data(self.path)) if code and rewriting.is_users(self.path) else code

    def exec_module(self: SourceFileLoader, module: ModuleType) -> None:
        if rewriting.is_users(self.path):
            rewriting.executed[self.path] = module
        execute(self, module)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]
    SourceFileLoader.exec_module = exec_module  # type: ignore[method-assign, assignment]
    loading.rewritten = _rewritten
    if _is_started_by_the_code():
        when_imported("torch", _warn_at_first_step, __name__)


def is_rewritten(script: str) -> bool:
    """Tell whether a script that Python is about to run by itself must be loaded by us."""
    return rewriting.is_users(os.path.abspath(script)) and not is_launcher() and not is_helper()


def end(error: BaseException | None) -> None:
    """The program has ended, by this error if any."""
    if loops.session:
        loops.session.end(error)


def end_at_exit() -> None:
    atexit.register(lambda: end(getattr(sys, "last_value", None)))


def _rewritten(code: CodeType, source: bytes) -> CodeType:
    if not rewriting.is_users(code.co_filename) or is_launcher():
        return code
    if not rewriting.sources:  # None of the user's code has run yet.
        from hostler._core.resumable import places, session
        from hostler._core.resumable.state import parts

        parts.users_modules = places.users_modules
        if not _is_started_by_the_code():
            session.begin(code.co_filename)
    return rewriting.rewritten(code, source)


def _is_started_by_the_code() -> bool:
    return is_helper() or "--multiprocessing-fork" in sys.argv


def _warn_at_first_step() -> None:
    def on_step(*_: object) -> None:
        from hostler._core.integrations.loop.reporting import rank_and_size, users_line

        if not warned and rank_and_size()[0] == 0:
            say(f"warning: this run cannot be resumed, since a process that it starts trains, in {users_line()}")
        warned.append(True)

    warned: list[bool] = []
    if module := sys.modules.get("torch.optim.optimizer"):
        module.register_optimizer_step_post_hook(on_step)
