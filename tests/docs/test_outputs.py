"""The JSON keys, the events and the exit statuses that the docs show are produced."""

import json
import re
import signal
import sys
from contextlib import closing

import pytest

from docs.pages import PAGES, blocks, passage, rows, spans
from support import Project, wait_for

TRAIN = """
    import os
    import time

    import hostler

    def fit(x: int = 1):
        hostler.log(loss=x, gain=x, step=0)
        hostler.checkpoint(x, step=0)
        return x

    def fail(x: int = 1):
        raise ValueError("bad")

    def die():
        print("last line", flush=True)
        os.abort()

    def wait():
        while not hostler.should_stop():
            time.sleep(0.05)
"""
# Other tests check these, since they need a library, a restart, an edit, another trial's file or Slurm.
EVENTS_TESTED_ELSEWHERE = (
    "parser",
    "config",
    "loop",
    "finding",
    "integration",
    "stage",
    "saved",
    "files-changed",
    "discarded",
    "job-joined",
)


def keys(value, prefix=""):
    """Return the path of every key, such as `trials.label`."""
    if isinstance(value, list):
        return {path for item in value for path in keys(item, prefix)}
    if not isinstance(value, dict):
        return set()
    paths = {f"{prefix}.{key}".lstrip("."): item for key, item in value.items()}
    return set(paths).union(*(keys(item, path) for path, item in paths.items()))


def keys_in_outline(outline):
    """Return the same paths from an outline in the docs, such as `{"trials": [{"label"}]}`."""
    found, path = set(), []
    for token in re.findall(r'[{}]|"\w+"', re.sub(r': "\w+"( \| "\w+")+', "", outline)):
        if token == "{":
            path.append("loss")  # What stands for KEY.
        elif token == "}":
            path.pop()
        else:
            path[-1] = token.strip('"')
            found.add(".".join(path))
    return found


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    """The JSON of commands that between them print every documented key, by label; and all of their `events`."""
    with closing(Project(tmp_path_factory.mktemp("outputs"))) as project:
        project.write("train.py", TRAIN)
        for program, answer in (("sbatch", "7"), ("squeue", "PENDING|Priority")):
            project.write(f"bin/{program}", f"#!{sys.executable}\nprint({answer!r})").chmod(0o755)
        project.env["PATH"] = f"{project / 'bin'}:{project.env['PATH']}"
        found = {}

        def note(label, *arguments, status=0):
            found.setdefault(label, []).append(project.json(*arguments, status=status))

        note("run", "run", "--name=waits", "--detach", "--queue", "train.py:wait")
        try:
            note("run", "run", "--name=after", "--detach", "--after=waits", "train.py:fit")
            note("run", "run", "--name=run", "train.py:fit", "--x=2")
            note("run", "run", "--name=failed", "train.py:fail", status=1)
            note("run", "run", "--name=died", "train.py:die", status=1)
            note("run", "resume", "failed", status=1)
            note("run", "show", "run")
            note("pending", "show", "after")
            note("sweep", "sweep", "--name=sweep", "--pruner=median", "train.py:fit", "x=1,2,3")
            note("sweep", "show", "sweep")
            note("seeds", "sweep", "--name=seeds", "--seeds=2", "--metric=loss", "train.py:fit", "x=1,2")
            note("pareto", "sweep", "--metric=loss,gain", "--directions=min,max", "train.py:fit", "x=1,2")
            note("ls", "ls")
            note("ls", "ls", "sweep")
            note("groups", "ls", "sweep", "--group-by=x")
            note("diff", "diff", "sweep/0000", "sweep/0001")
            note("dry run", "run", "--dry-run", "-n2", "train.py:fit")
            note("dry run", "run", "--dry-run", "--on=slurm", "train.py:fit")
            note("dry sweep", "sweep", "--dry-run", "train.py:fit", "x=1,2")
            note("run", "run", "--name=queued", "--detach", "--on=slurm", "train.py:fit")
            note("queue", "queue")
            if sys.platform == "linux":
                wait_for(lambda: project.events("waits", "usage"))
        finally:
            project.hostler("stop", "after", "waits")
        logs = (project / "runs").rglob("events.jsonl")
        found["events"] = [json.loads(line) for path in logs for line in path.read_text().splitlines()]
        return found


def test_each_command_prints_the_keys_of_its_outline(printed):
    (block,) = blocks(PAGES["run-folder.md"], "")
    outlines = dict(re.findall(r"^(\w[\w ]*): +(.*(?:\n .*)*)", block, re.M))
    assert outlines.keys() == {"run", "ls", "groups", "dry run", "sweep"}
    for label, outline in outlines.items():
        shown = keys_in_outline(outline)
        assert shown - keys(printed[label]) == set(), label
        for each in printed[label]:
            assert {key for key in shown if "." not in key} <= keys(each), label
    assert all(sweep["best"].keys() == sweep["trials"][0].keys() for sweep in printed["sweep"])


def test_the_keys_that_the_text_adds(printed):
    assert "waiting_for" in keys(printed["pending"])
    assert {"pareto.label", "pareto.value"} <= keys(printed["pareto"])
    points = keys_in_outline("{" + passage("run-folder.md", "and the sweep has\n`", "`") + "}")
    assert {*points, "points.mean", "trials.seed", "best_is_ahead"} <= keys(printed["seeds"])
    assert {*spans(passage("run-folder.md", "A sweep's dry run also has", ".\n")), "slots"} <= keys(
        printed["dry sweep"]
    )
    parts = {key for row in rows("comparing-runs.md", "part") for key in spans(row[1])}
    assert {*parts, "params.name", "params.a", "params.b"} <= keys(printed["diff"])


@pytest.mark.skipif(sys.platform != "linux", reason="the queue needs Linux")
def test_the_queue_prints_the_keys_of_its_devices(printed):
    shown = keys_in_outline(passage("queue.md", "With `--json`:\n\n```", "```"))
    assert "devices.holders.pid" in shown
    assert {key for key in shown if not key.startswith("waiting.")} <= keys(printed["queue"])


def test_each_event_has_its_fields(printed):
    for kinds, fields in rows("run-folder.md", "event"):
        if spans(kinds)[0] in EVENTS_TESTED_ELSEWHERE or (sys.platform != "linux" and "usage" in kinds):
            continue
        events = [event for event in printed["events"] if event["event"] in spans(kinds)]
        assert {event["event"] for event in events} == set(spans(kinds))
        assert all(isinstance(event["time"], float) for event in events)
        shown = {field for field in spans(fields) if field.islower()}
        assert shown - {path.split(".")[-1] for path in keys(events)} == set(), kinds


def test_exit_statuses_of_endings(project):
    project.write("train.py", TRAIN)
    project.write("exits.py", "raise SystemExit(7)")
    assert project.json("run", "--time-limit=0.2", "train.py:wait")["status"] == "stopped"
    project.hostler("run", "exits.py", status=1)
    project.hostler("sweep", "train.py:fail", "x=1,2", status=1)
    project.hostler(status=2)
    for words in (["rnu"], ["run"], ["run", "missing.py"], ["run", "train.py:fit", "--x=a"], ["show", "missing"]):
        project.refuses(*words)


@pytest.mark.parametrize(("cause", "status"), [("SIGINT", 130), ("SIGTERM", 143), ("SIGHUP", 129), ("stop", 143)])
def test_exit_statuses_of_stops(project, cause, status):
    project.write("train.py", TRAIN)
    launcher = project.start("run", "--name=a", "train.py:wait")
    wait_for(lambda: project.events("a", "params"))
    if cause == "stop":
        project.hostler("stop", "a")
    else:
        launcher.send_signal(signal.Signals[cause])
    assert launcher.wait(60) == status
