"""Measure what snapshots and the hooks on files cost in a large repository, beside an empty folder and plain Python.

    python benchmarks/files.py [--repeats 5] [launch] [trial] [loader]

The repository has 5,000 tracked files of 50 MB in 100 folders, and 100,000 untracked files of data beside them.
It needs git. The exit status is 1 if a target is missed.
"""

import atexit
import functools
import json
import os
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

from measuring import HOSTLER, Row, main, medians, run, wall_seconds

TRIALS = 200
LOADER = """
import sys, time
paths = [f"data/{number % 100}/{number}.bin" for number in range(100_000)]
began = time.perf_counter()
for path in paths:
    with open(path, "rb") as file:
        file.read()
print((time.perf_counter() - began) / len(paths) * 1e6)
"""


@functools.cache
def folders():
    """Return an empty folder and the repository, each with a program that does nothing."""
    top = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, top)
    for folder in (top / "empty", top / "large"):
        folder.mkdir()
        (folder / "idle.py").write_text("def fit(x: int = 0):\n    return x\n")
    (top / "large/loader.py").write_text(LOADER)
    for count, name, size in ((5000, "src/{}/{}.py", 10_000), (100_000, "data/{}/{}.bin", 100)):
        for number in range(count):
            path = top / "large" / name.format(number % 100, number)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(os.urandom(size // 2).hex().encode())
    time.sleep(2)  # Git and Hostler both read again a file that is only just written.
    for words in (["init", "-q"], ["add", "src", "idle.py"], ["commit", "-qm."]):
        run("git", "-c", "user.name=b", "-c", "user.email=b@example.com", *words, cwd=top / "large")
    return top / "empty", top / "large"


def kilobytes(folder):
    return int(run("du", "-sk", folder).split()[0])


def launch(repeats):
    empty, large = folders()
    command = partial(wall_seconds, HOSTLER, "run", "idle.py:fit")
    first = command(cwd=large)
    before = kilobytes(large / "runs")
    command(cwd=large)
    added = kilobytes(large / "runs") - before
    took = medians({"empty": partial(command, cwd=empty), "large": partial(command, cwd=large)}, repeats)
    yield Row("the first launch", first, "s", "in an empty folder", took["empty"])
    yield Row("what a later one takes longer", took["large"] - took["empty"], "s", "that", took["empty"], under=0.2)
    yield Row("what it adds to the disk", added / 1000, "MB", "the first", before / 1000, under=1)


def trial(repeats):
    def milliseconds(folder):
        command = ["sweep", "--json", "-j1", "--sampler=random", f"--trials={TRIALS}", "idle.py:fit", "x=1..1000000"]
        events = Path(json.loads(run(HOSTLER, *command, cwd=folder))["path"], "events.jsonl").read_text().splitlines()
        ends = [event["time"] for event in map(json.loads, events) if event["event"] == "trial-ended"]
        return (ends[-1] - ends[0]) / (len(ends) - 1) * 1000

    took = medians({folder.name: partial(milliseconds, folder) for folder in folders()}, min(repeats, 3), warm_up=False)
    yield Row("a trial that does nothing", took["large"], "ms", "in an empty folder", took["empty"], under=25)


def loader(repeats):
    def microseconds(*command):
        return float(run(*command, "loader.py", cwd=folders()[1]))

    python = Path(HOSTLER).with_name("python")
    took = medians({"ours": partial(microseconds, HOSTLER, "run"), "plain": partial(microseconds, python)}, repeats)
    extra = took["ours"] - took["plain"]
    yield Row(
        "what the hooks add to each file that a loader opens", extra, "us", "the open and read", took["plain"], under=3
    )


if __name__ == "__main__":
    main(__doc__, launch, trial, loader)
