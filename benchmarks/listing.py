"""`hostler ls` over 10,000 runs, beside reading and parsing each run's `run.json`.

The runs are copies of a real one, with other parameters and metrics. It has logged 1,000 steps.
"""

import json
import random
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from measuring import HOSTLER, Row, main, medians, run, wall_seconds

RUNS = 10_000
SCRIPT = """
import hostler
for step in range(1000):
    hostler.log(step=step, loss=1 / (step + 1), val_acc=0.123456)
"""
READ_RECORDS = "import glob, json\nfor path in glob.glob('runs/*/run.json'): json.load(open(path))"


def _copy_run(source: Path, root: Path) -> None:
    """The copies' events are hard links, so their summaries hold what differs."""
    draw = random.Random(0)
    record, summary = (source / "run.json").read_text(), json.loads((source / ".summary.json").read_text())
    for number in range(RUNS):
        (folder := root / f"run-{number:05}").mkdir(parents=True)
        (folder / "run.json").write_text(record.replace(str(source), str(folder)))  # Else it would count as moved.
        (folder / "events.jsonl").hardlink_to(source / "events.jsonl")
        flags = ["--lr", str(10 ** draw.uniform(-4, -1)), "--opt", draw.choice(["adam", "sgd"]), "--depth", "4"]
        summary["state"] |= {"params": {"args": flags}, "metrics": {"loss": draw.random(), "val_acc": draw.random()}}
        mark = summary["mark"].replace(str(source), str(folder))  # A summary counts only in its own folder.
        (folder / ".summary.json").write_text(json.dumps(summary | {"mark": mark}))


def listing(repeats: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        (top / "train.py").write_text(SCRIPT)
        run(HOSTLER, "run", "--root=source", "--name=a", "train.py", cwd=top)
        _copy_run(top / "source/a", top / "runs")
        query = (HOSTLER, "ls", "--where", "lr < 0.01 and opt = adam", "--sort=-val_acc")

        def first() -> float:
            shutil.rmtree(top / "runs/.index", ignore_errors=True)
            return wall_seconds(*query, cwd=top)

        measures = {
            "first": first,
            "again": lambda: wall_seconds(*query, cwd=top),
            "records": lambda: wall_seconds(sys.executable, "-c", READ_RECORDS, cwd=top),
        }
        taken = medians(measures, repeats)
    baseline = "parsing each run.json", taken["records"]
    yield Row("a filtered and sorted table, the first time", taken["first"], "s", *baseline, under=5)
    yield Row("with the index", taken["again"], "s", *baseline, under=1)


if __name__ == "__main__":
    main(__doc__, listing)
