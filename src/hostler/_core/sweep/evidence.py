"""Decide, from what the trials' programs were seen to do, that a sweep is not sweeping what it says."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hostler._core.cluster.prepared_job import PreparedJob
from hostler._core.job.text import brief
from hostler._core.protocol import messages


class TrialEvidence:
    """What the processes of one trial have reported of its values."""

    def __init__(self) -> None:
        self.taken: set[str] = set()
        self.unread: dict[str, str] = {}
        self.overruled: dict[str, str] = {}
        self.changed: dict[str, tuple[Any, bool]] = {}  # With whether that was seen only at the exit.

    def add(self, seen: messages.SweptValuesSeen) -> None:
        self.taken.update(seen.taken)
        self.unread |= seen.unread or {}
        self.overruled |= seen.overruled or {}
        self.changed |= {name: (value, seen.is_at_exit) for name, value in (seen.changed or {}).items()}


class IgnoredValues:
    """Judges each trial that has run to its end."""

    def __init__(self, prepared: PreparedJob, pass_as: str | None) -> None:
        self._omits_false = pass_as in ("switches", "negatable")
        self._prepared, self._target = prepared, prepared.job.target
        self._changed: dict[str, tuple[Any, Any, Sequence[float] | None]] = {}  # Given, changed to, and the score.

    def judge(self, evidence: TrialEvidence, params: Mapping[str, Any], score: Sequence[float] | None) -> str | None:
        """Return why the sweep must stop, if it must."""
        for name in (name for name in params if not (self._omits_false and params[name] is False)):
            if why := evidence.overruled.get(name):
                return f"{self._target} overruled {name}: {why}; let the argument win, or sweep what it goes by"
            if (why := evidence.unread.get(name)) and name not in evidence.taken and not self._may_read_config_file():
                is_constant = any(re.search(rf"(?m)^\s*{re.escape(name)}\s*[:=,]", text) for text in self._texts())
                fix = "--pass-as globals sets the constants at its top" if is_constant else "check the name"
                return f"{self._target} ignored {name}: {why}; {fix}"
            if name in evidence.changed:
                now, is_at_exit = evidence.changed[name]
                given, then, earlier_score = self._changed.setdefault(name, (params[name], now, score))
                # By the exit, two schedules may well have ended at the same value.
                if given != params[name] and then == now and (not is_at_exit or score == earlier_score):
                    both = f"{brief(given)} and {brief(params[name])} both became {brief(now)}"
                    return f"{self._target} overruled {name}: {both}; let the given value win"
        return None

    def remember(self, changed: Mapping[str, Any], params: Mapping[str, Any], score: Sequence[float] | None) -> None:
        """Compare later trials with one that another process has judged."""
        for name in changed.keys() & params.keys():
            self._changed.setdefault(name, (params[name], changed[name], score))

    def _may_read_config_file(self) -> bool:
        """Tell whether the program may take its values from the `config.yaml` in the trial's folder."""
        texts = [*self._texts(), *self._prepared.job.args]
        return any("config.yaml" in text and "hostler" in text.lower() for text in texts)

    def _texts(self) -> list[str]:
        return [Path(file).read_text(errors="replace") for file in self._prepared.sources.files if os.path.isfile(file)]
