"""The work on a run's files before and after each attempt. It runs where the files are: in the launcher, or an agent.

What it finds goes into the run's record, from which the launcher decides.
"""

from __future__ import annotations

import glob
import os
import shutil
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hostler._core.files.claims import EVERY_TRIAL, SOME_TRIAL
from hostler._core.files.fingerprints import QUICK_BYTES, Fingerprint, FolderPrint, compare, fingerprint, split_by_time
from hostler._core.files.frozen import is_unseen_output
from hostler._core.files.isolated import IsolatedView, TrialView, view_of
from hostler._core.files.paths import working_copy_path
from hostler._core.files.record import FileRecord
from hostler._core.files.view import View, VoidAttempt, copy_entry
from hostler._core.project.paths import is_private_name, is_within, name_of, path_of, paths_named_by, with_parents
from hostler._core.store.layout import OWN_OUTPUTS

if TYPE_CHECKING:
    from hostler._core.files.working_copy import WorkingCopy
    from hostler._core.protocol.specs import ExpectedData, FilesSpec

_MOST_HASHED_BYTES, _MOST_BYTES_OF_A_FILE = 512 * 1024 * 1024, 128 * 1024 * 1024
_MOST_HASHED_OUTPUTS = 200
_MOST_LOOKED_AT = 400  # Entries of a folder that the run has not made.
_MOST_FOUND = 20_000
_CLOCK_LAG = 0.02  # Files get their times from a coarser clock.

_moving = threading.Lock()  # Two trials that end at once may both find that a file has to be moved.


def before_attempt(
    spec: FilesSpec, expected: ExpectedData, goes_on: bool, command: str
) -> tuple[WorkingCopy | None, str | None]:
    """Check the data, and make the working copy if there is to be one. Return that, or the reason to refuse.

    If the run `goes_on`, changes of its data are only recorded.
    """
    view = view_of(spec)
    try:
        finish_working_copies(view)  # Of a launcher that was killed.
        for path, change in changes_in(expected, view):
            if change == "changed" and not goes_on:
                return None, changed_text(name_of(path, view.top), spec["mode"])
            if path not in view.record.changed:
                view.record.add("changed", path)
        if not spec["copy"]:
            return None, None
        from hostler._core.files.working_copy import WorkingCopy

        copy = WorkingCopy(view, spec["copy"])
        copy.fill([spec["cwd"]], command)
    except VoidAttempt as error:
        return None, str(error)
    return copy, None


def changed_text(name: str, mode: str) -> str:
    by = {"run": "the run", "trial": "an earlier trial", "rerun": "the first run"}[mode]
    return f"{name} has changed or is gone since {by} read it: put it back, or give `--link {name}` to use today's"


def changes_in(expected: ExpectedData, view: View) -> Iterator[tuple[str, str]]:
    """Yield each file of data that is not as it was, with `changed`, `appended` or `added`."""
    is_rerun, is_untouched = view.spec["mode"] == "rerun", set[str]()
    for name, values in expected["files"].items():
        path = path_of(name, view.top)
        if view.live.is_given(path) or (change := compare(path, Fingerprint(*values))) == "same":
            is_untouched.add(path)
        elif not (isinstance(view, TrialView) and view.claims.owner(path)):
            # What another run has written over the snapshot's file is read as it is now.
            is_live = not is_rerun and view.frozen.copy_of(path)
            yield path, "appended" if is_live else change
    for name, (time, count) in expected["folders"].items():
        folder = path_of(name, view.top)
        if count and not view.live.is_given(folder):
            older, newer = split_by_time(folder, time)
            unknown = [path for path in newer if path not in is_untouched and not view.record.has_written(path)]
            # If all are newer, the folder has been copied, and the files that have fingerprints speak for it.
            if older + len(newer) < count or (older and older + len(newer) - len(unknown) < count):
                yield (unknown[0] if unknown else folder), "changed"
            elif older and unknown:
                yield unknown[0], "added"


def finish_working_copies(view: View) -> None:
    if paths := glob.glob(glob.escape(working_copy_path(view.spec)) + "*"):
        from hostler._core.files.working_copy import WorkingCopy

        for path in paths:
            WorkingCopy(view, path).finish()


def after_attempt(
    spec: FilesSpec, expected: ExpectedData, arguments: Sequence[str], running: Collection[str], is_alone: bool
) -> None:
    """Find and keep the outputs, and complete the fingerprints. `running` are the trials that have not ended."""
    if not os.path.isdir(spec["run_dir"]):  # No worker has started there, or the run has been removed.
        return
    view = view_of(spec)
    finish_working_copies(view)
    view.record.refresh()
    with suppress(VoidAttempt):
        for path in _unseen_outputs(view, arguments):
            _take_unseen(view, path, is_alone)
    if isinstance(view, TrialView):
        with _moving:
            _move_contested(view, running)
    elif isinstance(view, IsolatedView):
        view.mend_links()
    _keep_outputs(view)
    with suppress(VoidAttempt):
        _complete_data(view, expected)


def discard_outputs(spec: FilesSpec, is_second_time: bool) -> None:
    """Delete what a trial has written, before it runs again from the start. Trials then see no results of others."""
    view = TrialView(spec)
    view.claims.separate()
    if is_second_time:
        view.claims.share_nothing()
    for path in sorted({*view.record.written, *view.record.folders}, reverse=True):
        if view.is_mine(path) and not view.claims.is_input(path):
            with suppress(OSError):
                if not os.path.isdir(path) or os.path.islink(path):
                    os.unlink(path)
                    view.claims.release(path)
    empty_run_folder(spec["run_dir"], view.record)


def empty_run_folder(run_dir: str, record: FileRecord) -> None:
    from hostler._core.files.outputs import programs_files

    own = (f"{run_dir}/{name}" for name in programs_files(Path(run_dir)))
    for path in [*record.own_copies.values(), *own]:
        with suppress(OSError):
            shutil.rmtree(path) if os.path.isdir(path) and not os.path.islink(path) else os.unlink(path)
    shutil.rmtree(f"{run_dir}/{OWN_OUTPUTS}", ignore_errors=True)
    record.add("discarded", run_dir)


def _unseen_outputs(view: View, arguments: Sequence[str]) -> list[str]:
    """Return the files that native code or another program seems to have written, in the folders that the run knows."""
    record, spec = view.record, view.spec
    since = spec["began"] - _CLOCK_LAG
    named = {*record.named, *map(os.path.realpath, paths_named_by(arguments, spec["cwd"]))}
    made = {*record.written, *(each for each, new in record.folders.items() if new)}
    folders = [spec["cwd"], *record.folders, *named, *made, *(path.rpartition("/")[0] for path in made)]
    candidates, entered = list(named), set()
    for folder in folders:
        if folder in entered or len(candidates) > _MOST_FOUND or view.is_live(folder) or folder == spec["root"]:
            continue
        entered.add(folder)
        is_own = any(each in made for each in with_parents(folder))
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in islice(entries, _MOST_FOUND if is_own else _MOST_LOOKED_AT):
                if entry.path not in record.written and entry.stat(follow_symlinks=False).st_mtime >= since:
                    candidates.append(entry.path)
                    is_new = not (view.frozen.copy_of(entry.path) or os.path.exists(f"{entry.path}/run.json"))
                    if entry.is_dir(follow_symlinks=False) and is_new:
                        folders.append(entry.path)

    def is_output(path: str) -> bool:
        if not os.path.isfile(path) or os.stat(path).st_mtime < since or view.is_live(path):
            return False
        if path in record.written or path in record.appended or path in record.data:
            return False
        if spec["copy"] and is_within(path, view.top) and not view.live.is_given(path):
            # Other trials may write their own files into a folder that this one has made.
            is_claimed = isinstance(view, TrialView) and view.claims.owner(path) not in (None, view.claims.trial)
            return not is_claimed and any(each in made for each in with_parents(path)) and not os.path.islink(path)
        if isinstance(view, TrialView) and view.claims.owner(path) == SOME_TRIAL:
            return True
        if isinstance(view, TrialView) and view.claims.owner(path) and not view.claims.has_changed_unseen(path):
            return False
        if any(each in made for each in with_parents(path)):
            return True
        is_named = path in named or any(each in record.named for each in with_parents(path))
        is_likely = (is_named and not view.frozen.copy_of(path)) or is_unseen_output(path, since)
        # Another trial may have opened it again just now.
        is_being_replaced = isinstance(view, TrialView) and not os.path.getsize(path)
        is_likely |= (
            is_being_replaced and (folder := os.path.dirname(path)) != spec["cwd"] and not view.frozen.copy_of(folder)
        )
        return is_likely and not is_private_name(os.path.basename(path)) and not view.was_written_lately(path)

    return [path for path in dict.fromkeys(candidates) if is_output(path)]


def _take_unseen(view: View, path: str, is_alone: bool) -> None:
    if isinstance(view, TrialView):
        _take_unseen_of_trial(view, path, is_alone)
    elif isinstance(view, IsolatedView) and view.is_hidden(path):
        view.refuse(_unseen_text(name_of(path, view.top), "the first run's"))
    else:
        view.note_write(path, "replace")


def _take_unseen_of_trial(view: TrialView, path: str, is_alone: bool) -> None:
    """Keep the file for this trial, or have that run again if the file may be another's too."""
    claims, is_inside = view.claims, is_within(path, view.top)
    nearest = next((each for each in with_parents(path) if claims.owner(each)), path)
    is_in_own_folder = view.is_mine(nearest) and not claims.is_marked(nearest, "contested")
    if nearest != path and view.is_anothers(nearest) and nearest not in view.record.folders and not is_alone:
        return  # Only another trial has asked for that folder.
    if is_alone or not is_in_own_folder:
        view.record.add("unseen", path)  # Later trials work in copies.
    if is_inside and not (is_alone or is_in_own_folder or view.spec["copy"]):
        claims.claim(path, SOME_TRIAL)
        claims.mark_as_result(path)
        view.repeat(path)
    elif not view.is_anothers(path):
        claims.claim(path)
        claims.note_unseen(path)
        view.note_write(path, "replace")
        if not is_inside:  # No working copy will keep the next trial from writing over it.
            view.adopt(path, copy_entry)
    elif not is_alone:
        view.refuse(_unseen_text(name_of(path, view.top), "another trial's"))
    elif claims.is_marked(path, "contested"):  # The place was empty when it began.
        view.adopt(path, shutil.move)
    else:
        claims.mark(path, "contested")
        claims.mark_as_result(path)
        os.unlink(path)  # Its owner has a copy.
        view.repeat(path)


def _unseen_text(name: str, whose: str) -> str:
    return (
        f"native code or another program has written over {name}, which was {whose}, and Hostler cannot redirect it: "
        "give it a relative path, or one under {hostler.run_dir}"
    )


def _move_contested(view: TrialView, running: Collection[str]) -> None:
    """Move each file that two trials have written out of the project, so that none passes for the sweep's result."""
    claims, views = view.claims, {view.claims.trial: view}
    for path in sorted({*view.record.written, *view.record.own_copies}):
        owner = claims.owner(path)
        is_free = owner == claims.trial or (owner not in running and view.spec["is_in_run_folder"])
        # A scratch folder does not last, and the trials of a later one would have the same paths.
        must_go = claims.is_marked(path, "contested") or not view.spec["is_in_run_folder"]
        if not (owner and is_free and os.path.lexists(path) and must_go):
            continue
        run_dir = f"{os.path.dirname(view.spec['run_dir'])}/{owner}"
        if claims.is_input(path) or not os.path.isdir(run_dir) or owner == EVERY_TRIAL:
            continue
        if owner not in views:
            own_id = f"{view.spec['id'].rpartition('/')[0]}/{owner}"
            views[owner] = TrialView({**view.spec, "run_dir": run_dir, "id": own_id, "copy": None})
        if not views[owner].record.own_copy_of(path):
            views[owner].take(path, keeps_content=False)
            claims.mark(path, "contested")
    for each in views.values():
        each.mend_links()


def _keep_outputs(view: View) -> None:
    """Fingerprint what the run has left in place, so that its record can tell when another replaces it."""
    record = view.record
    for index, path in enumerate(sorted(record.written)):
        with suppress(OSError):
            status, known = os.stat(path), record.kept.get(path)
            if os.path.isfile(path) and not record.own_copy_of(path):
                is_from_attempt = record.written[path] == view.spec["began"]
                if known is None or (is_from_attempt and known[:2] != (status.st_size, status.st_mtime_ns)):
                    record.add("kept", path, *fingerprint(path, QUICK_BYTES if index < _MOST_HASHED_OUTPUTS else 0))
                    if index < _MOST_HASHED_OUTPUTS:  # For a run that was submitted after the file had been opened.
                        view.frozen.writes.add(path, "wrote")
    for path in record.appended:
        view.frozen.writes.add(path, "appended")


def _complete_data(view: View, expected: ExpectedData) -> None:
    record, room = view.record, _MOST_HASHED_BYTES
    for path, read in list(record.data.items()):
        name = name_of(path, view.top)
        earlier = Fingerprint(*expected["files"][name]) if name in expected["files"] else None
        if earlier and earlier[:2] == read[:2] and (earlier.digest.startswith("all:") or view.spec["mode"] == "trial"):
            if earlier != read:
                record.add("read", path, *earlier)
            continue
        if earlier and view.spec["mode"] != "run":
            for _, change in changes_in({"files": {name: earlier}, "folders": {}}, view):
                if change == "changed":
                    view.refuse(changed_text(name, view.spec["mode"]))
        is_new = earlier is None and read.time > view.spec["first_taken"] * 1e9 and view.spec["is_at_home"]
        if (is_new and view.spec["first_taken"]) or compare(path, read) != "same":
            is_anothers = isinstance(view, TrialView) and view.claims.owner(path)
            if path not in record.changed and not is_anothers:
                record.add("changed", path)
        if read.digest.startswith("samples:") and read.size <= min(room, _MOST_BYTES_OF_A_FILE):
            with suppress(OSError):
                if (whole := fingerprint(path, read.size))[:2] == read[:2]:
                    room -= read.size
                    record.add("read", path, *whole)
    for folder, known in list(record.data_folders.items()):
        if known.files is None:
            values: Any = expected["folders"].get(name_of(folder, view.top))
            values = values if values and values[1] is not None else None
            record.add(
                "read-folder", folder, *(values or FolderPrint(known.time, split_by_time(folder, known.time)[0]))
            )


def as_expected(files: Mapping[str, Fingerprint], folders: Mapping[str, FolderPrint], top: str) -> ExpectedData:
    return {
        "files": {name_of(path, top): each for path, each in files.items()},
        "folders": {name_of(path, top): each for path, each in folders.items()},
    }
