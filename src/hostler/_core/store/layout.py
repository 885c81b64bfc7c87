"""The kinds of file in a run folder, by how they are treated when the folder is copied or cleaned up.

`Folder` says where each file is. Whoever adds a kind of file must check it against every list here.
Patterns match a path from the outermost run folder, unless they say otherwise.
"""

from __future__ import annotations

import os
import re
from pathlib import Path

from hostler._core.store.files import DRAFT_NAME

SYNC_STATE_FILE = ".mirrored.json"
NEW_FOLDER_MARK = ".hostler-new"  # In a folder that Hostler has made, until it has a `run.json`.
EXPERIMENT_PROGRESS = "progress.json"  # In an Experiment's checkpoint: all that resuming needs but the model's state.
EARLIER_TRIALS = "earlier-trials.json"  # In a sweep: the trials of `--from`, as a list of events.
LIBRARY_CHECKPOINTS = "library-checkpoints"  # In a run: those of Trainer, Lightning, Keras and `--resumable`.
WRITTEN_FILES = "written-files"  # In that folder: copies of the files that each training has written.
CUT_FROM_LOGS = "cut-from-logs"  # In a run: the ends that `--resumable` has cut off logs, which may be another run's.
WANDB_CONFIG = "wandb-config.yaml"
TAGS = ".tags"  # A folder with an empty file for each tag.
STACKS_REQUEST, STACKS_REPLY = ".stacks-request", ".stacks.json"  # Of `show --stacks`.
PROGRESS = ".progress.json"  # While an attempt runs: its step, and when it last printed or reported anything.
# In a snapshot: imported and named files from outside the project, by how many folders up they begin.
OUTSIDE_CODE = ".outside"
FILE_RECORDS = ".files"  # What a run has read and written: `files/record.py`.
RERUN_INPUTS = "rerun.json"  # In there: what a rerun does not see, and the data that it expects.
OWN_OUTPUTS = "project-outputs"  # What a trial or a rerun could not write in place, laid out as the project is.
OUTPUTS_ELSEWHERE = ".hostler-outputs"  # The same, beside a path on another file system.
WORKING_COPY = ".hostler-work"  # How the name of one begins.
CLAIMS = ".claims"  # In a sweep, and in the root: which trial has written which path.
FILE_STORE = ".snapshots"  # In the root: the files that snapshots share.
WRITTEN_FILES = ".written"  # In the root: the paths that its runs have written in place.
SENT_MARK = ".hostler-snapshot"  # In a project's folder on another host: the snapshot that it was last given.
OLD_RERUNS = ".hostler-reruns"  # See `old_reruns.py`.
ENVIRONMENT_SPEC = "install.json"  # The files for `--install`, in a folder whose snapshot may lack them.
NOTICE_PROBLEMS = "notices.err"  # Why a message was not sent, or how the command of `--on-end` failed.
SECRETS = ".secrets.json"  # The values of the stand-ins in a run's other files. Only its owner may read it.
MLFLOW_RUN = "mlflow.json"  # Which run in MLflow is its copy.
ON_HOST = ".on-host.json"  # Where `--via` keeps the folder, and which of its files are only there.
VIA_LOCK = ".via.lock"
POLL_LOCK = ".queue.lock"  # Held while a scheduler is polled, and its answer is written down.
VIA_ID = ".via-id"  # In the root: what tells its runs from other projects' on a host.
VIA_MARK = ".via-mark.json"  # In the root: which folder that id is for, since a copy needs another.
JOBS = ".jobs"  # In a sweep of several jobs: their locks, and what each has printed outside `launcher.err`.
INDEX = ".index"  # In the root: the cache of `ls`.

# A worker's log. A program may have others in that folder, such as `logs/train-0.log`.
_LOG = r"logs/(?:worker|tuner|chief|master|ps|evaluator)-\d+\.log"

# Names written before `run.json`. A folder with nothing else has run nothing.
FIRST_FILES = (
    NEW_FOLDER_MARK,
    EARLIER_TRIALS,
    ENVIRONMENT_SPEC,
    SECRETS,
    TAGS,
    "lock",
    "code",
    ".code.json",
    FILE_RECORDS,
    ".gitignore",
    "checkpoints",
    "config.yaml",
    "call.pickle",
    "search.pickle",
)
# Names that mean something on one machine only, and are never copied.
LOCAL_FILES = (
    "lock",
    "stop",
    "queue.json",
    POLL_LOCK,
    SYNC_STATE_FILE,
    ON_HOST,
    VIA_LOCK,
    CLAIMS,
    JOBS,
    TAGS,
    STACKS_REQUEST,
    STACKS_REPLY,
)
# A name of something that is being written or is a cache, and is never copied.
TEMPORARY = re.compile(r"\.(draft|held|fetching|sending|hostler-work)-.*|\.jax-cache|__pycache__|\..+\.(part|\d+)")
# A file that is only ever appended to, so that copying its new end is enough.
APPENDED = re.compile(
    rf"(.*/)?(events\.jsonl|launcher\.(out|err)|{_LOG}|\.files/\d+\.jsonl|events\.out\.tfevents\.[^/]+)"
)
# The start of a path within a committed checkpoint. The groups are its parent, its serial number and its kind.
CHECKPOINT = re.compile(r"((?:.*/)?checkpoints/(?:[^/]+/)?)(\d+)-(state|folder)(?:-step-?\d+)?(?=/)")
# The start of a path that a job cannot run without.
NEEDED_TO_RUN = re.compile(
    r"checkpoints/|earlier-trials\.json$"
    r"|([^/]+/)?(code(-\d+)?/|\.code(-\d+)?\.json$|\.files/rerun\.json$|(call|search)\.pickle$|install\.json$)"
)

# The rest is for hosts that do not see the run folder. Within one run's own folder: what is never sent to them.
HOSTLERS_OWN = re.compile(
    r"run\.json|events\.jsonl|lock|stop|queue\.json|\.queue\.lock|\.(mirrored|summary|secrets|progress)\.json|mlflow\.json"
    r"|launcher\.(out|err)|wandb-config\.yaml|(call|search|result-\d+)\.pickle|code(-\d+)?|from-[^/]+"
    rf"|{_LOG}|tensorboard/(rank-\d+/)?events\.out\.tfevents\.[\d.]+\.hostler"
    r"|install\.json|notices\.err|\.code(-\d+)?\.json|\.claims|\.hostler-work-[^/]*|\.on-host\.json|\.via\.lock"
    r"|earlier-trials\.json|checkpoints/\.sizes|\.tags|\.jobs|\.stacks(-request|\.json)"
    # These come and go while the folder is being sent: a cloud's sync, and the drafts of files.
    rf"|\.sending-[^/]+|(.*/)?{DRAFT_NAME}"
)
# What a program there must not write, since its copy would replace the run's own file here.
RECORD_FILES = ("run.json", "events.jsonl", "lock")
# Checkpoints travel when they are saved or read, so such a host has only copies and drafts of them.
FETCHED_CHECKPOINT = re.compile(
    r"([^/]+/)?(checkpoints/(best/)?(\d+-(state|folder)(-step-?\d+)?|\.draft-[^/]+)|\.held-[^/]+)"
    r"|checkpoints/initial|(.*/)?\.fetching-[^/]+"
)
# What a worker there downloads as it starts.
FETCHED_INPUT = re.compile(r"([^/]+/)?(call\.pickle|(wandb-)?config\.yaml|args\.json)")


def owner_of(run: Path) -> Path:
    """Return the folder that has a run's code, secrets and place: its own, or for a trial its sweep's."""
    return run.parent if run.name.isdecimal() and os.path.exists(run.parent / "run.json") else run
