"""`history()` and the curves: which values a run has after its restarts, and in which stages."""

import itertools
import math
import random

import pytest

import hostler
from hostler._core.store.events import append_event, pack_metrics
from hostler._core.store.folder import Folder
from hostler._core.views.history import History
from hostler._core.views.metric_rows import metric_rows

# The step that each kind of code logs for an iteration, given the one at which its process began.
COUNTERS = {
    "global": lambda index, start: index,
    "from zero in each process": lambda index, start: index - start,
    "from zero in each epoch": lambda index, start: index % 7,
    "counted by W&B": lambda index, start: index - start,
    "none": lambda index, start: None,
}


@pytest.fixture
def folder(tmp_path):
    folder = Folder(tmp_path, "a")
    folder.write_record({"kind": "standalone", "argv": ["a.py"]})
    return folder


def logged(step, **values):
    return {"event": "metrics", "rank": 0, "step": step, "values": pack_metrics(values)}


def values_of(curve):
    return [point[3] for point in curve.points()]


def events_of_crashing_loop(draw, counter, losses):
    """Yield the events of a loop that saves now and then, crashes three times, and goes on from its last save."""
    period, saves_first, start = draw.choice([1, 3, 5]), draw.random() < 0.5, 0
    is_own_file, details = draw.random() < 0.5, {"source": "captured", "counted": True} if "W&B" in counter else {}
    for last in [*sorted(draw.sample(range(6, len(losses) - 1), 3)), len(losses) - 1]:
        yield {"event": "attempt", "workers": []}
        if began := start:
            yield {
                "event": "restored",
                "file": "last.pt" if is_own_file else None,
                "step": None if is_own_file else start,
            }
        for index in range(began, last + 1):
            work = [logged(COUNTERS[counter](index, began), loss=losses[index], rate=0.1) | details]
            if (index + 1) % period == 0:
                start = index + 1
                work.append(
                    {"event": "saved", "file": "last.pt"} if is_own_file else {"event": "checkpoint", "step": start}
                )
            yield from reversed(work) if saves_first else work


@pytest.mark.parametrize("counter", COUNTERS)
def test_a_run_with_crashes_has_the_values_of_an_unbroken_one(folder, counter):
    for seed in range(25):
        draw = random.Random(seed)
        losses = [draw.random() for _ in range(30)]
        folder.events.write_text("")
        followed = History(folder)
        for event in events_of_crashing_loop(draw, counter, losses):
            append_event(folder.events, event)
            if draw.random() < 0.1:
                followed.update()
        followed.update()
        rows = metric_rows(folder)
        assert [(row["loss"], row["rate"]) for row in rows] == [(loss, 0.1) for loss in losses], seed
        assert values_of(followed.curves["loss"]) == values_of(History(folder).curves["loss"]) == losses, seed
        if counter in ("global", "counted by W&B"):
            assert [row["step"] for row in rows] == list(range(30)), seed


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ([(0, 0.9), (1, 0.8), (2, math.nan)], [(1, 0.7)], [0.9, 0.7]),
        ([(None, 0.9), (None, 0.8)], [(None, 0.7)], [0.9, 0.8, 0.7]),
        ([(None, 0.9), (None, 0.8)], [(None, 0.9), (None, 0.7)], [0.9, 0.7]),
        ([(0, 0.9), (1, 0.8), (0, 0.7)], [(0, 0.6)], [0.9, 0.8, 0.6]),
    ],
)
def test_where_no_checkpoint_was_seen_only_what_comes_again_is_dropped(folder, before, after, expected):
    for points in (before, after):
        for event in [{"event": "attempt", "workers": []}, *(logged(step, loss=loss) for step, loss in points)]:
            append_event(folder.events, event)
    curve = History(folder).curves["loss"]
    assert [row["loss"] for row in metric_rows(folder)] == values_of(curve) == expected
    assert (curve.gaps, curve.not_finite) == ([], 0)


@pytest.mark.parametrize("skips_the_first", [False, True])
def test_a_restart_in_the_second_training_leaves_the_first(folder, skips_the_first):
    attempt = {"event": "attempt", "workers": []}
    sft, dpo = ({"event": "stage", "kind": "training", "key": key} for key in ("sft", "dpo"))
    first = [attempt, sft, logged(1, loss=4), logged(2, loss=3), dpo, logged(1, loss=2), logged(2, loss=9)]
    for event in itertools.chain(
        first, [attempt], [] if skips_the_first else [sft, logged(2, loss=3)], [dpo, logged(2, loss=1)]
    ):
        append_event(folder.events, event)
    rows = [(row["stage"], row["step"], row["loss"]) for row in metric_rows(folder)]
    assert rows == [(0, 1, 4), (0, 2, 3), (1, 1, 2), (1, 2, 1)]
    curves = History(folder).curves_of_all_stages()
    assert {name: values_of(each) for name, each in curves.items()} == {
        "loss (stage 0)": [4, 3],
        "loss (stage 1)": [2, 1],
    }


SAVES = {
    "ours": ("hostler.restore() or 0", "hostler.checkpoint(index + 1)"),
    "a file": ("int(last.read_text()) if last.exists() else 0", "last.write_text(str(index + 1))"),
    "a renamed folder": (
        "int(open('3/n').read()) if os.path.isdir('3') else 0",
        "os.mkdir('new'); Path('new/n').write_text(str(index + 1)); os.rename('new', str(index + 1))",
    ),
}


@pytest.mark.parametrize("way", SAVES)
def test_a_counter_that_begins_again_loses_nothing_before_the_checkpoint(project, way):
    load, save = SAVES[way]
    project.write(
        "a.py",
        f"""
        import hostler, os
        from pathlib import Path
        last, attempt = Path("last"), hostler.context().restarts
        for step, index in enumerate(range({load}, 7)):
            hostler.log(step=step, value=10 * index + attempt)
            if index == 2:
                {save}
            assert attempt or index < 4
        """,
    )
    project.hostler("run", "--name=a", "--restarts=1", "a.py")
    assert [row["value"] for row in hostler.Run(project / "runs/a").history()] == [0, 10, 20, 31, 41, 51, 61]


def test_a_trials_printed_metric_is_in_its_history_unless_it_is_logged_too(project):
    project.write(
        "a.py",
        """
        import hostler
        def fit(logs):
            for step in (1, 2, 4):
                print("loss:", 8 / step, flush=True)
                if logs:
                    hostler.log(step=step, loss=8.5 / step)
        """,
    )
    project.hostler("sweep", "--name=s", "--metric=loss", "a.py:fit", "logs=0,1")
    found = [[row["loss"] for row in hostler.Run(project / f"runs/s/000{number}").history()] for number in (0, 1)]
    assert found == [[8, 4, 2], [8.5, 4.25, 2.125]]
