"""Compares the batches and losses that follow a resume with those that followed its checkpoint in the original."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

_LOSSES, _BATCHES_A_LOSS = 3, 2
_TOLERANCES = {
    "cpu": 1e-3,
    "gpu": 2e-2,
}  # Relative. Another processor, or a kernel that is not deterministic, may differ.


class Recorder:
    """Writes down what follows a checkpoint."""

    def __init__(self, path: Path) -> None:
        self._path, self._losses, self._batches = path, 0, 0

    @property
    def is_done(self) -> bool:
        return self._losses >= _LOSSES

    def wants(self, kind: str) -> bool:
        return not self.is_done and (kind == "loss" or self._batches < _BATCHES_A_LOSS)

    def take(self, kind: str, value: Any, device: str) -> None:
        self._losses, self._batches = (self._losses + 1, 0) if kind == "loss" else (self._losses, self._batches + 1)
        self._note(kind, value, device)

    def _note(self, kind: str, value: Any, device: str) -> None:
        with suppress(OSError), self._path.open("a") as file:
            file.write(json.dumps([kind, value]) + "\n")


class Verifier(Recorder):
    def __init__(self, path: Path, say: Callable[[str], None], refuse: Callable[[str], None]) -> None:
        super().__init__(path)
        self._say, self._refuse, self._difference = say, refuse, 0.0
        self._expected = list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []
        self._kinds = list(dict.fromkeys(kind for kind, _ in self._expected))
        if self.is_done:
            say("not verified: the state is the saved one, but no later step was recorded to compare with")

    @property
    def is_done(self) -> bool:
        return not self._expected

    def _note(self, kind: str, value: Any, device: str) -> None:
        expected_kind, expected = self._expected.pop(0)
        unverified = f"to go on without this check, delete {self._path}"
        if kind != expected_kind or (kind == "batch" and value != expected):
            self._refuse(f"the next batch is not the one that followed the checkpoint at first; {unverified}")
        elif value != expected and not (math.isnan(value) and math.isnan(expected)):
            difference = abs(value - expected) / max(abs(expected), 1e-3)
            if not difference <= _TOLERANCES[device]:
                self._refuse(f"the next loss is {value:.6g}, but it was {expected:.6g} at first; {unverified}")
            self._difference = max(self._difference, difference)
        if self.is_done:
            how = f", to a relative difference of {self._difference:.1g}" if self._difference else ""
            self._say(
                f"verified: the state is the saved one, with the original's next {' and '.join(self._kinds)}{how}"
            )
