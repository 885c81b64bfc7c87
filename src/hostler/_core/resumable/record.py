"""What one process knows of its trainings, over all of a run's attempts. Saving and returning share it."""

from __future__ import annotations

import os
import sys
import zlib
from collections import Counter
from pathlib import Path
from types import CodeType
from typing import Any, NoReturn

from hostler._core.files import hooks
from hostler._core.files.paths import original_of
from hostler._core.integrations.hooking import runtime_spec
from hostler._core.resumable import output, places
from hostler._core.resumable.checkpoints import RankCheckpoints, Save
from hostler._core.resumable.journal import Journal
from hostler._core.resumable.ranks import Ranks, rank_and_size
from hostler._core.store.layout import LIBRARY_CHECKPOINTS
from hostler._core.worker import api
from hostler._core.worker.managed import ManagedRuntime


class Record:
    """A process's checkpoints and journal, and the trainings that it has come to."""

    def __init__(self, script: str) -> None:
        self.spec = runtime_spec()
        self.rank, self.size = rank_and_size()
        self.is_subprocess = self.spec["pid"] != os.getpid()
        # A command may run several programs. Their arguments' last parts stay the same when the project moves.
        arguments = [os.path.basename(each) for each in (script, *sys.argv[1:]) if not each.startswith("--local")]
        self._arguments = f"{zlib.crc32(os.fsencode(' '.join(arguments))):08x}"
        given = [os.environ.get(name) for name in self.spec["given_variables"]]
        self._variables = zlib.crc32(os.fsencode(repr(given)))
        self.key = f"loop-{self._arguments}" if self.is_subprocess else "loop"
        self.folder = Path(self.spec["run_dir"], LIBRARY_CHECKPOINTS, self.key, f"rank-{self.rank}")
        self.checkpoints, self.journal = RankCheckpoints(self.folder), Journal(self.folder, Path(self.spec["run_dir"]))
        states = self.spec["integration_states"]
        self.earlier = (
            states.get(f"{self.key}-{self.rank}") or states.get(self.key) or {"saves": [], "ranks": self.size}
        )
        self.saves: list[Save] = list(self.earlier["saves"])
        self.trainings: list[tuple[tuple[str, ...], int]] = []
        self.visits: Counter[tuple[CodeType, int]] = Counter()  # Of each loop that is in no other.
        self.long_loops: set[tuple[str, ...]] = set()
        self.has_optimizer = False  # Else each backward pass counts as a step.
        self.facts: dict[str, str] | None = None

    @property
    def runtime(self) -> ManagedRuntime:
        runtime = api.current()
        assert isinstance(runtime, ManagedRuntime)
        return runtime

    def code(self) -> dict[str, str]:
        """Return digests of what decides the set-up: each module, and the arguments with the variables of `--env`."""
        return places.code_digests() | {"": f"{self._arguments} {self._variables:08x}"}

    def places(self) -> dict[str, str]:
        assert hooks.files
        own = {"run": self.spec["run_dir"], "copy": hooks.files.view.spec["copy"] or "", "top": hooks.files.view.top}
        return own | {"cwd": self.journal.name_of(original_of(os.getcwd()))}

    def is_the_only_one(self) -> bool:
        """Tell whether no attempt has run the same command twice, so that its checkpoints can be told apart."""
        if not self.is_subprocess:
            return True
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            (self.folder / f".begun.{self.spec['rank_info']['restarts']}").touch(exist_ok=False)
        except FileExistsError:
            (self.folder / ".twice").touch()
        return not (self.folder / ".twice").exists()

    def keep(self, ranks: Ranks) -> None:
        """Write the saves into the run's events. Ranks that are no group have a list each."""
        if ranks.rank == 0:
            key = self.key if ranks.size == self.size else f"{self.key}-{self.rank}"
            self.runtime.keep_state(key, {"saves": self.saves, "ranks": self.size})

    def say(self, text: str) -> None:
        if self.rank == 0:
            output.say(text)

    def refuse(self, why: str) -> NoReturn:
        """End the attempt as a usage error. An exception could be caught, and the code would go on."""
        assert hooks.files
        hooks.unhooked(hooks.files.view.refuse, f"cannot resume, since {why}. `hostler rerun` starts the run over")
        raise AssertionError


def moved(before: dict[str, str], now: dict[str, str]) -> Any:
    """Return the function that gives a saved value as it is to be now: a path may have to follow the project."""
    changes = [(before[name], now[name]) for name in ("copy", "run", "top") if before[name] not in (now[name], "")]

    def move(value: Any) -> Any:
        if isinstance(value, str | Path):
            for old, new in changes:
                if f"{value}/".startswith(f"{old}/"):
                    return type(value)(new + str(value)[len(old) :])
        return value

    return move if changes else lambda value: value
