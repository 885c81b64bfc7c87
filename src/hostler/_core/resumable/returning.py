"""Leads a later attempt back to the head of the loop at which its checkpoint was saved.

The set-up runs as usual, muted. A training that had ended is passed over, with the state of its end. Each outer loop
on the way goes straight into the pass that it was in, with the saved variables. At the innermost, everything is
restored once more, which takes back what the code on the way has changed.
"""

from __future__ import annotations

import importlib
import math
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from hostler._core.integrations.loop import steps
from hostler._core.job.text import some_of
from hostler._core.resumable import clocks, libraries, loops, output, places
from hostler._core.resumable.checkpoints import Progress, Save, not_original, python_version
from hostler._core.resumable.journal import read_entries
from hostler._core.resumable.loops import NOTHING, Loop, PassOver
from hostler._core.resumable.ranks import Ranks
from hostler._core.resumable.record import Record, moved
from hostler._core.resumable.state import memory, streams
from hostler._core.resumable.state.nodes import MismatchError, Root
from hostler._core.resumable.state.restoring import Restoration
from hostler._core.resumable.state.variables import set_locals


class Return:
    """The part of a resumed attempt from its start to the saved loop's head."""

    def __init__(self, record: Record, intact: list[Save], on_arrival: Callable[[Loop, Save, Ranks], None]) -> None:
        self._record, self._intact, self._on_arrival = record, intact, on_arrival
        self._save = intact[-1]
        self._progress: Progress = record.checkpoints.progress_of(self._save["name"])
        self._path: list[Loop] = []  # The loops that lead to the checkpoint, as far as it has come.
        self._to_pass: tuple[Loop, Save] | None = None
        self._to_cut: Loop | None = None
        self._to_repeat: Loop | None = None  # An earlier training that has no checkpoint of its end.
        self._ranks: Ranks | None = None
        self._is_edited = False
        self._label = f"way back {os.urandom(4).hex()}"
        self.originals: dict[str, list[Any]] = {}
        journal = record.journal
        if self._progress.python != python_version():
            record.refuse("its checkpoint is of Python {}.{}".format(*self._progress.python))
        others = [each for each in record.folder.parent.iterdir() if each != record.folder]
        journal.hide([entry for folder in others for entry in read_entries(folder)])
        journal.keep()
        journal.mark(self._label)
        journal.is_returning = True
        record.say(f"going back to step {self._save['step']}; until then, the script's output is not shown")
        output.mute()
        clocks.go_on_from(self._progress.readings)
        clocks.source = "first"

    def give_up(self, shows_output: bool = True) -> None:
        """Leave the files as this attempt found them."""
        output.unmute(shows_output)
        streams.disconnect_outputs()
        self._record.journal.reveal(math.inf)
        if self._record.journal.has_mark(self._label):
            self._record.journal.undo(self._label)

    def refuse(self, why: str) -> NoReturn:
        self.give_up(shows_output=False)
        self._record.refuse(why)

    def refuse_other_way(self) -> NoReturn:
        shown = self._progress.levels[min(len(self._path), len(self._progress.levels) - 1)].shown
        self.refuse(f"the code does not come to the loop that it was saved in, at {shown}, by the same statements")

    def is_first_training(self, loop: Loop) -> bool:
        return not self._record.trainings and self._is_training(loop, 0)

    def _is_training(self, loop: Loop, number: int) -> bool:
        return self._progress.trainings[number] == (places.chain_to(loop), self._record.visits[loop.site])

    def on_entry(self, loop: Loop) -> None:
        record, number = self._record, len(self._record.trainings)
        if loop.depth == 0 and number < len(self._progress.trainings) and self._is_training(loop, number):
            if number == 0:
                self._begin()
            record.trainings.append(self._progress.trainings[number])
            record.journal.stage = 2 * number + 1
            record.journal.reveal(record.journal.stage)
            ended = next((each for each in self._intact if each["has_ended"] and each["training"] == number), None)
            if number == self._save["training"]:
                self._path, clocks.source = [loop], "latest"
            elif ended:
                self._to_pass = loop, ended
            else:
                self._to_repeat = loop
        elif self._path and loop.depth == len(self._path):
            if (chain := places.chain_to(loop)) == self._progress.levels[loop.depth].chain:
                self._path.append(loop)
            elif chain in self._progress.long_loops:
                self._to_cut = loop

    def _begin(self) -> None:
        """The set-up has ended. Choose the checkpoint that all ranks have, and see whether it fits."""
        record, names = self._record, [each["name"] for each in self._intact]
        self._ranks = Ranks(-1)
        common = set(names).intersection(*self._ranks.gather("intact", names))
        self._intact = [each for each in self._intact if each["name"] in common]
        if not self._intact:
            self.refuse("no checkpoint is complete in all ranks")
        if self._save != self._intact[-1]:
            self._save = self._intact[-1]
            self._progress = record.checkpoints.progress_of(self._save["name"])
        progress, code = self._progress, record.code()
        needed = {digest for each in self._intact for digest in record.checkpoints.progress_of(each["name"]).originals}
        self.originals = {digest: parts for digest, parts in self.originals.items() if digest in needed}
        self._is_edited = any(progress.code.get(name, digest) != digest for name, digest in code.items())
        problem = ""
        # A command may pass over a program that has ended, and the next may have the same arguments.
        if self._is_edited or (record.is_subprocess and self._save["has_ended"]):
            problem = _difference(progress.facts, record.facts)
        if not problem and (missing := sorted(progress.originals.keys() - self.originals.keys())):
            problem = not_original(progress.originals[missing[0]])
        if problem := next(filter(None, self._ranks.gather("fits", problem)), ""):
            self.refuse(problem)
        self._undo(self._label)
        self._undo(self._save["name"])
        record.journal.mark(self._label)

    def _undo(self, label: str) -> None:
        assert self._ranks
        ranks = self._ranks
        streams.disconnect_outputs()
        ranks.meet("undoing")
        uncut = self._record.journal.undo(label, lambda own: [e for each in ranks.gather("logs", own) for e in each])
        ranks.meet("undone")
        if uncut:
            self._record.say(
                f"warning: {some_of(uncut)} keeps this run's lines from after the checkpoint, since others follow them"
            )

    def on_step(self) -> None:
        if loops.active and loops.active[0] not in (self._to_repeat, *self._path[:1]):
            self.refuse_other_way()

    def on_exit(self, loop: Loop, error: BaseException | None) -> None:
        if loop in self._path and error is None:
            self.refuse_other_way()
        if loop.depth == 0 and self._record.journal.stage % 2:
            self._record.journal.stage += 1

    def on_head(self, loop: Loop, has_stepped: bool) -> bool:
        if self._to_pass and self._to_pass[0] is loop:
            save, self._to_pass = self._to_pass[1], None
            self._restore(save, is_last=False)
            raise PassOver
        if loop is self._to_cut and has_stepped:
            raise PassOver
        if loop not in self._path:
            return False
        if loop.item is not NOTHING or loop.time:  # Its pass has ended without coming to the next loop.
            self.refuse_other_way()
        is_last, loop.time = len(self._path) == len(self._progress.levels), 1.0
        self._restore(self._save, is_last)
        if not is_last:
            loop.scalars = self._progress.levels[loop.depth].scalars
            set_locals(loop.frame, loop.scalars)
            return True
        assert self._ranks
        self._record.long_loops, self._record.saves = self._progress.long_loops, self._intact
        self._record.has_optimizer = self._progress.has_optimizer
        steps.go_on_from(self._progress.curve_step)
        edited = "; the code has changed, and goes on from the saved variables" if self._is_edited else ""
        where = "after" if self._save["has_ended"] else "in"
        self._record.say(f"resumed at step {self._save['step']}, {where} the loop at {places.describe(loop)}{edited}")
        self._on_arrival(loop, self._save, self._ranks)
        if self._save["has_ended"]:
            raise PassOver
        return False

    def _restore(self, save: Save, is_last: bool) -> None:
        record, active = self._record, loops.active
        progress = record.checkpoints.progress_of(save["name"])
        for module in progress.code.keys() - record.code().keys():  # The training has imported it.
            with suppress(ImportError):
                importlib.import_module(module)
        if is_last:
            self._check_files()
        try:
            objects, contents = record.checkpoints.load(save["name"], self.originals)
            contents.moved = moved(progress.places, record.places())
            files = [each._replace(path=record.journal.path_of(each.path)) for each in progress.open_files]
            if is_last:
                os.chdir(record.journal.path_of(progress.places["cwd"]))
            contents.outputs = streams.connect_outputs(files, is_real=is_last)
            live = {_key(root): each for own in places.variables(active).values() for root, each in own.items()}
            count, is_whole = places.frame_count(active[-1]), is_last or save["has_ended"]
            roots = [root for root in objects.graph.roots if _is_present(root, count, len(active), is_whole)]
            libraries.close_figures()
            live |= libraries.variables([name for scope, name in roots if scope == libraries.SCOPE])
            restoration = Restoration(objects.graph, contents, self._is_edited)
            values = restoration.restore({root: live[_key(root)] for root in roots if _key(root) in live}, roots)
            values = {root: each for root, each in values.items() if root[0] != libraries.SCOPE}
            places.assign(active[-1], values)
            for (scope, name), value in values.items():
                if isinstance(scope, int) and scope < 0 and not name.startswith("the cell"):
                    setattr(active[-1 - scope], name.split()[1], value)
            if is_last:
                self._end(progress)
            restoration.finish()
        except MismatchError as error:
            self.refuse(str(error))
        except Exception as error:
            self.refuse(f"restoring its state has failed ({type(error).__name__}: {error})")
        libraries.restore(objects.of_libraries)
        memory.wait_for(device for device, _ in objects.blocks)
        if save["has_ended"] and active[0].result is not NOTHING:
            loops.passed_results.append(active[0].result)

    def _check_files(self) -> None:
        record = self._record
        record.journal.reveal(math.inf)
        self._undo(self._label)
        gone, changed = record.journal.differing(self._progress.outputs)
        if changed:
            self.refuse(f"something else has changed {some_of(changed)} since the checkpoint")
        needed = [each.path for each in self._progress.open_files if each.path in gone]
        if needed or (gone and record.spec["scratch_folder"]):
            self.refuse(f"{some_of(needed or gone)} was written before the checkpoint, and is not there now")
        if gone:
            output.say(f"warning: {some_of(gone)} has been deleted since the checkpoint, and is not written again")

    def _end(self, progress: Progress) -> None:
        journal = self._record.journal
        output.unmute()
        clocks.go_on_from(progress.readings)
        clocks.source, journal.is_returning, journal.outputs = "present", False, progress.outputs
        journal.mark(f"resumed {self._label}")


def _key(root: Root) -> Root:
    """A loop's hidden variables are named after its line, which an edit may move."""
    return root if isinstance(root[0], str) else (root[0], root[1].partition(" of ")[0])


def _is_present(root: Root, frames: int, depth: int, is_whole: bool) -> bool:
    scope, name = root
    if isinstance(scope, str) or scope >= 0:
        return isinstance(scope, str) or scope < frames
    return -scope <= depth and (is_whole or not name.startswith("the iterator"))


def _difference(before: dict[str, str] | None, now: dict[str, str] | None) -> str:
    if before is None or now is None:
        return "the code has changed, and what it does before the training cannot be compared"
    for name, value in before.items():
        if now.get(name, value) != value:
            return f"`{name}` was {value} before the training, and is now {now[name]}"
    shapes = [{name for name, value in each.items() if value.startswith("a tensor")} for each in (before, now)]
    return next((f"only one of the old and the new code has `{name}`" for name in sorted(shapes[0] ^ shapes[1])), "")
