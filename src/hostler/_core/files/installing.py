"""Put a Python process of a run behind its view of the files."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from hostler._core import boot
from hostler._core.files import hooks, imports, libraries, locks, programs
from hostler._core.files.isolated import view_of
from hostler._core.files.programs import FILES_VARIABLE

if TYPE_CHECKING:
    from hostler._core.protocol.specs import FilesSpec

# Calls back once a module has been imported. The last argument names the callback's owner.
WhenImported = Callable[[str, Callable[[], None], str], None]


def install(spec: FilesSpec, when_imported: WhenImported) -> None:
    hooks.activate(spec)
    imports.hook()
    programs.hook_system()
    when_imported("subprocess", programs.hook_subprocess, __name__)
    when_imported("shutil", _hook_shutil, __name__)
    if spec["mode"] == "trial":
        locks.hook()
    for name in libraries.FUNCTIONS:
        when_imported(name, partial(libraries.hook, name), __name__)


def _hook_shutil() -> None:
    """`rmtree` works by the descriptors of folders, which the other hooks do not follow."""
    import functools

    shutil = sys.modules["shutil"]
    vars(shutil)["rmtree"] = functools.wraps(shutil.rmtree)(hooks.removing(shutil.rmtree))


def install_in_subprocess(when_imported: WhenImported, is_rewritten: Callable[[str], bool]) -> None:
    """As a Python starts. If its script has been edited or is to be rewritten, restart it so that we load that."""
    if sys.argv[0] == boot.command("")[1] and sys.argv[1:2] != [boot.FROZEN_SCRIPT]:
        return  # The code has started a launcher, whose workers get views of their own.
    install(json.loads(os.environ[FILES_VARIABLE]), when_imported)
    assert hooks.files
    if hooks.files.view.spec["copy"]:  # A script may have changed to the project's own folder.
        os.chdir(".")
    script = sys.argv[0]
    if script in ("", "-", "-c", "-m") or hooks.text_of(script) is None:
        return
    if os.path.isfile(script) and (hooks.for_looking(script) is not script or is_rewritten(script)):
        options = sys.orig_argv[1 : -len(sys.argv)]
        os.execv(sys.executable, [sys.executable, *options, *boot.command(boot.FROZEN_SCRIPT, *sys.argv)[1:]])


def with_actual_paths(spec: FilesSpec, text: str) -> str:
    """Return an argument for a program in a working copy, whose native code would use absolute paths as they are."""
    if not (spec["copy"] and "/" in text):
        return text
    from hostler._core.files.working_copy import within_copy

    view = hooks.files.view if hooks.files else view_of(spec)
    return within_copy(hooks.unhooked(view.with_actual_paths, text), spec, spec["copy"])


def note_training() -> None:
    """The code has logged a metric."""
    if hooks.files and hooks.files.view.may_be_preparing:
        hooks.unhooked(hooks.files.view.note_training)


def note_best_checkpoint(path: str | os.PathLike[str]) -> None:
    """A library has named its best checkpoint."""
    if files := hooks.files:
        hooks.unhooked(lambda: files.view.record.add("best", files.place(os.fspath(path)).path))
