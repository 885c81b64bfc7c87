"""Whole projects that commit faeb759 left behind, with what it printed of them.

    format-1/faeb759/NAME/project/       the project, with its runs
    format-1/faeb759/NAME/host/          for `--via`, the home folder on the host
    format-1/faeb759/NAME/sample.json    what each command printed, and the empty folders, which git does not keep

They were written in /tmp/sample and /tmp/sample-host. A test gets them under other paths of the same lengths, since run
folders record the sizes of their files, and offsets within them.
"""

import json
import os
import shlex
import sys
from pathlib import Path

from clusters.ssh import SshCluster
from views.pages import data_in

SAMPLES = Path(__file__).parent / "format-1/faeb759"
WRITTEN_IN = Path("/tmp/sample")
# Git would leave out much of a sample if these had their own names.
STORED_NAMES = {"runs": "_runs", ".gitignore": "_gitignore"}
# So that dates and tables are printed alike everywhere.
VARIABLES = {"TZ": "UTC", "COLUMNS": "120"}

_ATTRIBUTES = """
import json, sys, hostler

def of_trial(trial):
    return {key: getattr(trial, key) for key in ("label", "status", "params", "value", "metrics", "seed")}

if sys.argv[1] == "Run":
    run = hostler.Run(sys.argv[2])
    keys = ("name", "status", "params", "metrics", "result", "results", "restarts", "error", "tags")
    found = {key: getattr(run, key) for key in keys} | {"history": run.history()}
else:
    sweep = hostler.Sweep(sys.argv[2])
    found = {"status": sweep.status, "tags": sweep.tags, "table": sweep.table(), "best": of_trial(sweep.best)}
    found["trials"] = list(map(of_trial, sweep.trials))
    keys = ("params", "mean", "low", "high", "n", "labels")
    found["points"] = [{key: getattr(point, key) for key in keys} for point in sweep.points]
    found["study"] = [[trial.params, trial.values] for trial in sweep.study.trials]
print(json.dumps(found))
"""


class Host(SshCluster):
    """The host of a project's `--via`, which sees neither the project nor Hostler's source."""

    def __init__(self, project):
        super().__init__(project.path, count=1)
        self.home = home_of(project.path)

    def variables_on(self, host):
        return super().variables_on(host) | {"HOME": self.home}


def home_of(path):
    return Path(f"{path}-host")


def output_of(project, command):
    """Return what a command prints, as data or as lines. `Run NAME` and `Sweep NAME` stand for Python's classes."""
    arguments = shlex.split(command)
    if arguments[0] in ("Run", "Sweep"):
        return json.loads(project.hostler("-c", _ATTRIBUTES, *arguments, program=sys.executable, env=VARIABLES).stdout)
    out = project.hostler(*arguments, env=VARIABLES).stdout
    if arguments[0] == "report":
        return data_in(project / out.strip())
    return json.loads(out) if "--json" in arguments else out.splitlines()


def copy_tree(source, target, names, old=WRITTEN_IN, new=WRITTEN_IN):
    """Copy the files and links, with these other names, and with one path in place of another within them."""
    assert len(str(old)) == len(str(new))
    for path in source.rglob("*"):
        if "__pycache__" in path.parts or (path.is_dir() and not path.is_symlink()):
            continue
        copy = target.joinpath(*(names.get(part, part) for part in path.relative_to(source).parts))
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink():
            copy.symlink_to(os.readlink(path).replace(str(old), str(new)))
        else:
            # Checkpoints are under checksums, so they stay as they are.
            is_text = path.suffix in (".json", ".jsonl", ".log", ".out", ".err", ".yaml", "")
            content = path.read_bytes()
            copy.write_bytes(content.replace(bytes(old), bytes(new)) if is_text else content)


def install(project, name):
    """Put a sample in the project's place, and return the rest of its record."""
    own_names = {stored: own for own, stored in STORED_NAMES.items()}
    own_names[WRITTEN_IN.name] = project.path.name  # A rerun's working copy repeats the project's path.
    for part, place in (("project", project.path), ("host", home_of(project.path))):
        copy_tree(SAMPLES / name / part, place, own_names, new=project.path)
    record = json.loads((SAMPLES / name / "sample.json").read_text().replace(str(WRITTEN_IN), str(project.path)))
    for folder in record["empty folders"]:
        os.makedirs(folder, exist_ok=True)
    return record
