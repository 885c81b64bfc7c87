"""The `clean` action. It runs in the command's own process, which has the terminal for the confirmation."""

from __future__ import annotations

import shutil
import sys
from pathlib import Path
from typing import Any

from hostler._core.errors import UsageError
from hostler._core.experiment.model_folder import ModelFolder
from hostler._core.experiment.settings import ActionSettings


def clean(model_dir: Path, settings: ActionSettings) -> dict[str, Any]:
    """Delete a model folder. Symbolic links in it are deleted, and their targets are not."""
    folder, deleted = ModelFolder(model_dir), False
    if model_dir.is_symlink():
        raise UsageError(f"{model_dir} is a link: clean the folder itself, {model_dir.resolve()}")
    if not model_dir.exists():
        print(f"{model_dir} does not exist: there is nothing to clean", file=sys.stderr)
    elif not folder.exists():
        raise UsageError(f"{model_dir} is no model folder: `hostler rm` deletes other runs")
    elif Path.cwd().is_relative_to(model_dir.resolve()):
        raise UsageError(f"the current folder is inside {model_dir}: leave it first")
    else:
        with folder.lock_for_removal():
            deleted = settings.force_confirm or _confirm(model_dir)
            if deleted:
                shutil.rmtree(model_dir)
        print(f"{'deleted' if deleted else 'kept'} {model_dir}", file=sys.stderr)
    return {"path": str(model_dir), "deleted": deleted}


def _confirm(model_dir: Path) -> bool:
    print(f"Delete {model_dir}, with all its checkpoints and runs? [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if not answer:
        print(file=sys.stderr)
        raise UsageError("nobody is there to confirm: add --force-confirm")
    return answer.strip().lower() in ("y", "yes")
