"""`--storage`: a copy of the search in an Optuna database, for optuna-dashboard. A resume never depends on it."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from optuna.exceptions import DuplicatedStudyError
from optuna.storages import RDBStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from hostler._core.errors import UsageError
from hostler._core.job.secrets import hidden
from hostler._core.options.redaction import has_secret_parameter

_OURS_ATTRIBUTE = "mirrored_by_hostler"


class DatabaseCopy:
    """Writes a sweep's trials to a study in a database. After a failed write it warns once, and writes no more.

    While a sweep runs, it is called only on a thread of its own, since a database may be slow.
    """

    def __init__(
        self,
        url: str,
        name: str,
        directions: list[StudyDirection],
        earlier: Sequence[FrozenTrial],
        warn: Callable[[str], None],
    ) -> None:
        self._url = url
        self._warn = warn
        self._broken = False
        self._running: dict[int, int] = {}
        try:
            self._storage = RDBStorage(url)
            self._catch_up(name, directions, earlier)
        except UsageError:
            raise
        except Exception as error:
            # Each database driver has exceptions of its own.
            raise UsageError(
                f"--storage: {self._explain(error)}; give a URL such as sqlite:///sweeps.db, "
                "and install the driver for any other database"
            ) from None

    def add(self, trial: FrozenTrial) -> None:
        self._write(lambda: self._add(trial))

    def report(self, number: int, step: int, value: float) -> None:
        self._write(lambda: self._storage.set_trial_intermediate_value(self._running[number], step, value))

    def finish(self, trial: FrozenTrial) -> None:
        end = self._storage.set_trial_state_values
        self._write(lambda: end(self._running.pop(_number(trial)), trial.state, trial.values))

    def close(self) -> None:
        self._storage.remove_session()
        self._storage.engine.dispose()

    def _catch_up(self, name: str, directions: list[StudyDirection], earlier: Sequence[FrozenTrial]) -> None:
        """Add what the database lacks of the trials from before a resume."""
        copies = self._open_study(name, directions, {_number(trial): trial for trial in earlier})
        for trial in earlier:
            copy = copies.get(_number(trial))
            # A failed trial that has been tried again gets a second copy, since Optuna cannot reopen the first.
            if copy is None or (copy.state == TrialState.FAIL and trial.state != TrialState.FAIL):
                self._add(trial)
            elif not copy.state.is_finished():
                trial_id = self._storage.get_trial_id_from_study_id_trial_number(self._study_id, copy.number)
                for step, value in trial.intermediate_values.items() - copy.intermediate_values.items():
                    self._storage.set_trial_intermediate_value(trial_id, step, value)
                if trial.state.is_finished():
                    self._storage.set_trial_state_values(trial_id, trial.state, trial.values)
                else:
                    self._running[_number(trial)] = trial_id

    def _open_study(
        self, name: str, directions: list[StudyDirection], earlier: dict[int, FrozenTrial]
    ) -> dict[int, FrozenTrial]:
        """Create or find the sweep's study, and return the trials that it already has."""
        try:
            self._study_id = self._storage.create_new_study(directions, name)
        except DuplicatedStudyError:
            self._study_id = self._storage.get_study_id_from_name(name)
        found = self._storage.get_all_trials(self._study_id, deepcopy=False)
        unknown = [
            copy
            for copy in found
            if _number(copy) not in earlier
            or hidden(copy.user_attrs.get("params")) != earlier[_number(copy)].user_attrs["params"]
        ]
        marked = _OURS_ATTRIBUTE in self._storage.get_study_user_attrs(self._study_id)
        if (
            self._storage.get_study_directions(self._study_id) != directions
            or (found and not marked)
            or any(copy.state.is_finished() for copy in unknown)
        ):
            raise UsageError(f'--storage: another search has the study "{name}"; choose another --name')
        if unknown:
            # The launcher died between a draw and its journal entry, and Optuna cannot delete one trial.
            self._storage.delete_study(self._study_id)
            return self._open_study(name, directions, earlier)
        self._storage.set_study_user_attr(self._study_id, _OURS_ATTRIBUTE, True)
        return {_number(copy): copy for copy in found}

    def _add(self, trial: FrozenTrial) -> None:
        trial_id = self._storage.create_new_trial(self._study_id, trial)
        if not trial.state.is_finished():
            self._running[_number(trial)] = trial_id

    def _write(self, work: Callable[[], object]) -> None:
        try:
            if not self._broken:
                work()
        except Exception as error:
            self._broken = True
            self._warn(f"--storage: {self._explain(error)}; the sweep goes on, and `resume` fills the gap")

    def _explain(self, error: Exception) -> str:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        without_password = r"(?<=://)([^/:@]*):.*@|(?<=password=)[^&\s]*"
        url, cause = (re.sub(without_password, _hide, text) for text in (self._url, cause))
        if has_secret_parameter(self._url):  # Drivers have other names for a password too.
            url, cause = (re.sub(r"(?<==)[^&\s]+", "***", text) for text in (url, cause))
        return f"cannot write to {url} ({cause})"


def _hide(match: re.Match[str]) -> str:
    return "***" if match[1] is None else f"{match[1]}:***@"


def _number(trial: FrozenTrial) -> int:
    number = trial.user_attrs.get("number")
    return number if isinstance(number, int) else -1
