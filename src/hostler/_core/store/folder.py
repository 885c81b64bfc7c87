"""A run's folder: where its files are, and how it is made, found and locked."""

from __future__ import annotations

import itertools
import json
import os
import re
import shlex
import shutil
import time
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from hostler._core.errors import UsageError, did_you_mean
from hostler._core.store import lock, places
from hostler._core.store.checkpoints import Checkpoints
from hostler._core.store.files import DRAFT_NAME, ignore_in_git, is_ignored_by_us, make_root, replace_file, shown_path
from hostler._core.store.layout import (
    FIRST_FILES,
    LIBRARY_CHECKPOINTS,
    NEW_FOLDER_MARK,
    TAGS,
    WANDB_CONFIG,
    WRITTEN_FILES,
    owner_of,
)
from hostler._core.store.secrets import Secrets, for_view

FORMAT = 1

_DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError)
_KINDS = ("run", "sweep", "trial", "model", "standalone")
# How every launcher, or the command that detaches or submits one, begins `events.jsonl`.
_FIRST_EVENT = (
    rb'\{"event": "(launched", "time": [\d.]+, "host": |submitted", "time": [\d.]+, "backend": |detached"'
    rb'|waiting", "time": [\d.]+, "reason": )'
)


@dataclass(frozen=True)
class Folder:
    """The folder of a run, a trial, a sweep or a model. It holds no state, so any process and thread may use it."""

    path: Path
    name: str  # Its path below the root, such as `tune/0003`.

    @cached_property
    def events(self) -> Path:
        return self.path / "events.jsonl"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def code(self) -> Path:
        return self.path / "code"

    def snapshots(self) -> list[Path]:
        """Return the copies of the code, oldest first. A resume adds one to a run, and none to a sweep."""
        later = (self.path / f"code-{number}" for number in itertools.count(1))
        return [self.code, *itertools.takewhile(Path.exists, later)]

    @property
    def call(self) -> Path:
        """The pickled function and arguments of a run started from Python."""
        return self.path / "call.pickle"

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def wandb_config(self) -> Path:
        """A trial's parameters, in the form that W&B's own agent gives them to `wandb.init`."""
        return self.path / WANDB_CONFIG

    @property
    def stop_request(self) -> Path:
        return self.path / "stop"

    @cached_property
    def submission_file(self) -> Path:
        """The `Submission`, which is there for as long as a scheduler has the job."""
        return self.path / "queue.json"

    def launcher_log(self, stream: int) -> Path:
        """What a submitted launcher has printed on its stdout (1) or its stderr (2)."""
        return self.path / ("launcher.out" if stream == 1 else "launcher.err")

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path / "checkpoints")

    @property
    def secrets(self) -> Secrets:
        return Secrets(self.path)

    @property
    def outermost(self) -> Folder:
        """A trial's sweep, an action's model, or else the run itself."""
        top, _, rest = self.name.partition("/")
        return Folder(self.path.parents[rest.count("/")], top) if rest else self

    def log(self, label: str) -> Path:
        return self.logs / f"{label}.log"

    def result(self, rank: int) -> Path:
        return self.path / f"result-{rank}.pickle"

    def command(self, verb: str, *options: str) -> str:
        """Return the command that does something to this run, from the working folder."""
        root = shown_path(self.path.parents[self.name.count("/")])
        return f"hostler {verb} " + shlex.join([*(() if root == "runs" else ("--root", root)), *options, self.name])

    def child(self, name: str) -> Folder:
        return Folder(self.path / name, f"{self.name}/{name}")

    def children(self) -> list[Folder]:
        return [self.child(path.name) for path in _run_paths(self.path)]

    def current(self) -> Folder:
        """Return this folder; or for a model, the first of its actions that still runs, or else its last."""
        if self.record()["kind"] != "model":
            return self
        if not (children := self.children()):
            raise UsageError(f"{self.name} has no runs yet; `hostler do` starts one")
        return next((child for child in children if child.is_alive()), children[-1])

    def running_parts(self) -> list[Folder]:
        """Return this folder; or for a model, all of its actions that still run, or else its last."""
        current = self.current()
        return [self] if current is self else [run for run in self.children() if run.is_alive()] or [current]

    def exists(self) -> bool:
        return os.path.isfile(self.path / "run.json")

    def is_ours(self) -> bool:
        """Tell whether Hostler made this folder, even if it is damaged now. Other tools write a `run.json` too."""
        if self.has_our_record():
            return True
        with suppress(OSError), self.events.open("rb") as file:
            return bool(re.match(_FIRST_EVENT, file.read(200)))
        return False

    def has_our_record(self) -> bool:
        with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
            record = json.loads((self.path / "run.json").read_bytes())
            is_known = record["kind"] in _KINDS or record["format"] > FORMAT
            if is_known and record["format"] >= 1 and "created" in record and ("job" in record or "hostler" in record):
                return True
        return False

    def is_alive(self) -> bool:
        return self.is_locked() or (self.submission_file.exists() and not self.is_copy())

    def is_locked(self) -> bool:
        return lock.is_held(self.path / "lock")

    def record(self, *, with_secrets: bool = False) -> dict[str, Any]:
        """Return the content of `run.json`, with the paths that are right where the folder is now.

        Its secrets are hidden, so ask for them if the job is to be run.
        """
        record = self._moved_record()
        return self.secrets.reveal(record) if with_secrets else for_view(record)

    def moves(self) -> list[places.Move]:
        """Return the moves of the project, with which `places.moved` brings the paths in events up to date."""
        with suppress(OSError, UsageError):
            owner = owner_of(self.path)
            status = os.stat(owner / "run.json")
            return _moves(Folder(owner, owner.name), status.st_ino, status.st_mtime_ns)
        return []

    def has_moved(self) -> bool:
        """Tell whether the record was written in another place."""
        with suppress(UsageError, *_DAMAGE):
            return bool(places.moves_of(self._stored_record(), self.path)[1])
        return False

    def is_copy(self) -> bool:
        """Tell whether it has been copied, and not launched since. Its job and its host are then the original's."""
        with suppress(UsageError, *_DAMAGE):
            owner = owner_of(self.path)
            return places.is_copy(Folder(owner, owner.name)._stored_record(), owner)
        return False

    def _moved_record(self) -> dict[str, Any]:
        record = self._stored_record()
        with suppress(*_DAMAGE):  # Whoever needs the damaged part says so.
            if record["kind"] == "trial":  # Its sweep knows the project.
                since = [move for move in self.moves() if move["until"] > record["created"]]
                return places.moved_record(record, since) if since else record
            before, since = places.moves_of(record, self.path)
            if since:
                return places.moved_record(record, since) | {"place": {"moves": before + since}}
        return record

    def _stored_record(self) -> dict[str, Any]:
        path = self.path / "run.json"
        try:
            record: dict[str, Any] = json.loads(path.read_bytes())
            newer = record["format"] > FORMAT
            if not newer and record["kind"] not in _KINDS:
                raise ValueError(record["kind"])
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            raise UsageError(
                f"{path} is damaged or unreadable, or another tool's; restore it, or remove the folder"
            ) from None
        if newer:
            raise UsageError(f"{self.name} has format {record['format']}, from a later Hostler: upgrade to open it")
        return record

    def write_record(self, record: Mapping[str, Any]) -> None:
        record = self.secrets.hide(record)
        if record.get("kind") != "trial":
            record = {**record, "place": {**record.get("place", {}), **places.mark_of(self.path)}}
        replace_file(self.path / "run.json", json.dumps({"format": FORMAT, **record}, indent=1).encode() + b"\n")
        (self.path / NEW_FOLDER_MARK).unlink(missing_ok=True)

    def update_record(self, changes: Mapping[str, Any], *, was_sent: bool = False) -> None:
        """Change some keys. If it `was_sent` from another machine, its project has not moved, and its paths stay."""
        self.write_record({**(self._stored_record() if was_sent else self._moved_record()), **changes})

    def write_config(self, params: Mapping[str, Any], is_for_program: bool = False) -> None:
        """Write `config.yaml`, unless the program has put its own there. One that it is to read counts as its own."""
        text = _as_yaml(params).encode()
        if not self.has_programs_config():
            self.secrets.write(self.config, text if is_for_program else text + _signature(text), params)

    def has_programs_config(self) -> bool:
        """Tell whether there is a `config.yaml` that is not exactly as Hostler wrote it."""
        try:
            data = self.config.read_bytes()
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return not data.endswith(_signature(data[: -len(_signature(b""))]))

    def delete_what_only_resumes_read(self) -> None:
        """Delete what `--resumable` has saved, and the copies of the trainings' files."""
        folder = self.path / LIBRARY_CHECKPOINTS
        for path in (*folder.glob("loop*"), folder / WRITTEN_FILES):
            shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):
            (self.path / LIBRARY_CHECKPOINTS).rmdir()

    def write_wandb_config(self, params: Mapping[str, Any]) -> None:
        entries = {"wandb_version": 1} | {name: {"value": value} for name, value in params.items()}
        self.secrets.write(self.wandb_config, _as_yaml(entries).encode(), params)

    def take_lock(self) -> lock.Lock:
        """Take the lock that makes this process the folder's only launcher."""
        try:
            held = lock.acquire(self.path / "lock")
        except OSError as error:
            raise UsageError(f"cannot lock {self.path}: {error.strerror}; use another --root") from None
        if held and self.submission_file.exists():
            held.release()
            held = None
        if held is None:
            raise UsageError(f"{self.name} is running already, or waits to; `{self.command('stop')}` ends it")
        self.stop_request.unlink(missing_ok=True)
        return held

    def keep_code_out_of_git(self) -> None:
        """Have git ignore the snapshots even in a root of the user's own, since they hold files that it ignores."""
        if not (is_ignored_by_us(self.outermost.path.parent) or (self.path / ".gitignore").exists()):
            ignore_in_git(self.path, "/code/\n/code-*/")

    def request_stop(self, kills: bool = False) -> None:
        """Ask the launcher to stop or to kill the run, wherever that launcher is."""
        try:
            with self.stop_request.open("ab") as file:
                file.write(b"kill\n" * kills)
        except OSError as error:
            raise UsageError(f"cannot write {self.stop_request}: {error.strerror}; signal its launcher") from None

    def remove(self) -> None:
        if self.path.is_symlink():
            self.path.unlink()
        else:
            # Renamed first, so that a half-deleted run is never listed.
            shutil.rmtree(self.path.rename(self.path.with_name(f".removed-{os.urandom(4).hex()}")))


@lru_cache(maxsize=64)
def _moves(folder: Folder, *_version: int) -> list[places.Move]:
    """Return a record's moves. Each trial asks for its sweep's, so they are kept for each version of the file."""
    with suppress(*_DAMAGE):
        return list(itertools.chain(*places.moves_of(folder._stored_record(), folder.path)))
    return []


def create_folder(root: Path, name: str | None, stem: str) -> Folder:
    """Make a new folder. Without a name, it gets one from the stem and the time."""
    root = Path(os.path.abspath(root))
    dated = dated_name(stem)
    numbered = (f"{dated}-{number}" for number in itertools.count(2))
    try:
        make_root(root)
        for candidate in [name] if name else itertools.chain([dated], numbered):
            folder = Folder(root / candidate, candidate)
            if name and _was_left_half_made(folder):
                folder.remove()
            try:
                folder.path.mkdir()
            except FileExistsError:
                continue
            (folder.path / NEW_FOLDER_MARK).touch()
            return folder
    except OSError as error:
        raise UsageError(f"cannot make a run's folder in {root}: {error.strerror}; use another --root") from None
    advice = f", continue it with `{folder.command('resume')}`, or free it with `{folder.command('rm')}`"
    raise UsageError(
        f'the name "{name}" is in use in {root}: choose another --name{advice if folder.is_ours() else ""}'
    )


def dated_name(stem: str) -> str:
    return f"{re.sub(r'[^A-Za-z0-9_-]+', '', stem).lstrip('-')[:60] or 'run'}-{time.strftime('%Y%m%d-%H%M%S')}"


def _was_left_half_made(folder: Folder) -> bool:
    """Tell whether we made it, and its launcher was killed before it wrote `run.json`, and so before anything ran."""
    if not os.path.isfile(folder.path / NEW_FOLDER_MARK):
        return False
    names = os.listdir(folder.path)
    only_ours = all(name in FIRST_FILES or re.fullmatch(DRAFT_NAME, name) for name in names)
    return "lock" in names and only_ours and not folder.is_alive()


def find_folder(root: Path, name: str) -> Folder:
    """Return the run with this name, or with this path, within the root."""
    top = Path(os.path.abspath(root))
    for path in (Path(os.path.abspath(top / name)), Path(os.path.abspath(name))):
        if top in path.parents and (folder := Folder(path, str(path.relative_to(top)))).exists():
            return folder
    hint = did_you_mean(name, [folder.name for folder in list_folders(top)])
    raise UsageError(f'there is no run "{name}" in {root}{hint or "; `hostler ls` lists them, --root says where"}')


def find_in_any_root(root: Path, name: str) -> Folder:
    """Like `find_folder`, but a path may also lead into another root."""
    path = Path(os.path.abspath(name))
    if Folder(path, "").exists() and (os.path.isabs(name) or not (root / name).exists()):
        is_a_part = Folder(path.parent, "").is_ours()
        return Folder(path, f"{path.parent.name}/{path.name}" if is_a_part else path.name)
    return find_folder(root, name)


def list_folders(root: Path) -> list[Folder]:
    return [Folder(path, path.name) for path in _run_paths(Path(os.path.abspath(root)))]


def _run_paths(parent: Path) -> list[Path]:
    try:
        return sorted(path.parent for path in parent.glob("[!.]*/run.json"))
    except PermissionError:
        raise UsageError(f"{parent} may not be read, and is likely another user's: give your own --root") from None


def _signature(text: bytes) -> bytes:
    return b"# Written by Hostler: %08x\n" % zlib.crc32(text)


def _as_yaml(params: Mapping[str, Any]) -> str:
    """Write values as YAML in JSON's syntax, so that a trial imports no library. Floats also suit YAML 1.1."""

    def spell(value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ", ".join(f"{spell(key)}: {spell(item)}" for key, item in value.items()) + "}"
        if isinstance(value, list):
            return "[" + ", ".join(map(spell, value)) + "]"
        if isinstance(value, str):
            return json.dumps(value, ensure_ascii=not value.isprintable())
        return re.sub(r"^(-?\d+)e", r"\1.0e", json.dumps(value))

    def key(name: str) -> str:
        plain = re.fullmatch(r"[A-Za-z_][\w.-]*", name) and not re.fullmatch(r"(?i)true|false|null|yes|no|on|off", name)
        return name if plain else spell(name)

    return "".join(f"{key(name)}: {spell(value)}\n" for name, value in params.items()) or "{}\n"


def read_tags(run: Path | str) -> list[str]:
    """Return a run's tags. Each is an empty file, so that two commands can tag one run at once, also over NFS."""
    try:
        return sorted(name for name in os.listdir(f"{run}/{TAGS}") if not name.startswith("."))
    except OSError:
        return []


def add_tags(run: Path, tags: Iterable[str]) -> None:
    for tag in tags:
        (run / TAGS).mkdir(exist_ok=True)
        (run / TAGS / tag).touch()


def remove_tags(run: Path, tags: Iterable[str]) -> None:
    for tag in tags:
        (run / TAGS / tag).unlink(missing_ok=True)
