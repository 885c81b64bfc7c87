import os
import random
import shutil
import stat
from pathlib import Path

import pytest

from hostler._core.errors import UsageError
from hostler._core.store.folder import Folder
from hostler._core.sync import log_sync
from hostler._core.sync.artifacts import Artifacts, Contents
from hostler._core.sync.folders import SyncReceiver, list_files, sync_snapshot
from hostler._core.sync.log_sync import LogSync, read_log_sync, too_large
from hostler._core.sync.trees import Entry, read_entries


def folder_in(path, name="a"):
    (path / name).mkdir(parents=True)
    (path / name / "run.json").write_text("{}")
    return Folder(path / name, name)


def content(folder):
    """Return all that a program can see in a folder, without the help of the code that copies it."""
    seen = {}
    for parent, folders, names in os.walk(folder.path):
        for path in (Path(parent, name) for name in (*folders, *names) if name != ".mirrored.json"):
            mode = stat.filemode(path.lstat().st_mode)
            held = os.readlink(path).replace(str(folder.path), "") if path.is_symlink() else None
            seen[str(path.relative_to(folder.path))] = mode, path.read_bytes() if mode[0] == "-" else held
    return seen


def replace_with_any_kind(path, chance, step):
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
    kind = chance.choice(["file", "link", "absolute link", "empty folder", "folder", "nothing"])
    if "link" in kind:
        path.symlink_to(path.parent / "out" if "absolute" in kind else chance.choice(["out", "model.bin", "nowhere"]))
    elif "folder" in kind:
        path.mkdir(mode=chance.choice([0o700, 0o755]))
    if kind in ("file", "folder"):
        file = path if kind == "file" else path / "a b"
        file.write_text(str(step))
        file.chmod(chance.choice([0o600, 0o644, 0o755, 0o444]))


def save(folder, step, keep=1):
    with folder.checkpoints.writing("folder", step) as draft:
        for name in ("weights", ".zarray"):
            (draft / name).write_text(str(step))
    folder.checkpoints.rotate("folder", keep)


def work(folder, chance, step):
    """Do one of the things that a run does to its folder."""
    if chance.random() < 0.4:
        replace_with_any_kind(folder.path / chance.choice("xy"), chance, step)
    path = folder.path / chance.choice(["events.jsonl", "logs/worker-0.log", "out/a b", "model.bin", "checkpoints"])
    path.parent.mkdir(exist_ok=True)
    if path.name == "checkpoints":
        save(folder, step)
    elif path.name == "model.bin" and chance.random() < 0.3:
        path.unlink(missing_ok=True)
    else:
        with path.open("ab" if path.suffix in (".jsonl", ".log") else "wb") as file:
            file.write(chance.randbytes(chance.choice([0, 10, 9000])))
        os.utime(path, ns=(step, step))


@pytest.mark.parametrize("seed", range(40))
def test_a_copy_by_artifacts_ends_up_the_same(tmp_path, seed):
    there, here, chance = folder_in(tmp_path / "there"), folder_in(tmp_path / "here"), random.Random(seed)
    artifacts, contents, copy = Artifacts(str(tmp_path / "store")), Contents(), SyncReceiver(here)
    for step in range(30):
        work(there, chance, step)
        if chance.random() < 0.5:
            contents = artifacts.push(there, contents, Contents(), only_latest=True)
        if chance.random() < 0.5:
            artifacts.pull(copy, artifacts.contents().files, checkpoints=chance.random() < 0.5)
    artifacts.push(there, contents, Contents(), only_latest=False)
    artifacts.pull(copy, artifacts.contents().files, checkpoints=True)
    assert content(here) == content(there)
    files = [name for name, (mode, _) in content(there).items() if mode[0] == "-"]
    assert len([path for path in (tmp_path / "store").rglob("*") if path.is_file()]) == len(files) + 1


@pytest.mark.parametrize("seed", range(40))
def test_a_copy_by_the_log_ends_up_the_same_though_lines_are_lost(tmp_path, seed, monkeypatch):
    monkeypatch.setattr(log_sync, "_REPEAT_AFTER", 0)
    there, here, chance = folder_in(tmp_path / "there"), folder_in(tmp_path / "here"), random.Random(seed)
    writer, copy, log, after = LogSync(there, {}), SyncReceiver(here), [], 0
    for step in range(30):
        work(there, chance, step)
        log += [b"TIME unended output " + line for line in writer.lines(is_last=False) if chance.random() < 0.8]
        after = max((batch.number for batch in read_log_sync(copy, log, after)), default=after)
        assert all(
            (there.path / name).read_bytes().startswith(data)
            for name, (_, data) in content(here).items()
            if ".log" in name
        )
    assert [batch.is_last for batch in read_log_sync(copy, log + writer.lines(is_last=True), after)] == [True]
    assert content(here) == content(there)


def test_a_checkpoint_outlives_its_rotation_while_it_is_sent(tmp_path):
    folder = folder_in(tmp_path)
    save(folder, 1)
    with sync_snapshot(folder, {}, lambda _: ()) as view:
        save(folder, 2)
        assert view.changed["checkpoints/000000-folder-step1/weights"].read_text() == "1"
    assert sorted(os.listdir(folder.path)) == ["checkpoints", "run.json"]


def test_a_checkpoint_that_cannot_be_fetched_whole_does_not_appear(tmp_path):
    there, here, artifacts = folder_in(tmp_path / "there"), folder_in(tmp_path / "here"), Artifacts(str(tmp_path / "s"))
    save(there, 1)
    files = artifacts.push(there, Contents(), Contents(), only_latest=False).files
    artifacts.remove("checkpoints/000000-folder-step1/weights")
    with pytest.raises(UsageError, match="cannot use"):
        artifacts.pull(SyncReceiver(here), files, checkpoints=True)
    assert here.checkpoints.names() == []


def test_an_action_takes_its_model_and_neither_locks_nor_other_actions(tmp_path):
    model = folder_in(tmp_path, "m")
    for name in ("0000-train", "0001-evaluate"):
        folder_in(tmp_path, f"m/{name}").take_lock().release()
    (model.path / ".in-use.lock").touch()
    assert set(list_files(model.child("0001-evaluate"))) == {
        "run.json",
        ".in-use.lock",
        "0001-evaluate/",
        "0001-evaluate/run.json",
    }


def test_small_files_and_whole_latest_checkpoints_get_the_room():
    sizes = {"events.jsonl": 99, "a": 6, "b": 3, "c": 4, "checkpoints/0-state/s": 1, "checkpoints/1-state/s": 2}
    sizes |= {"checkpoints/2-folder/x": 5, "checkpoints/2-folder/y": 5}
    left_out = {"a", "checkpoints/0-state/s", "checkpoints/2-folder/x", "checkpoints/2-folder/y"}
    assert too_large({name: Entry(size) for name, size in sizes.items()}, 10) == left_out


def test_files_that_were_submitted_take_no_room_in_the_log(tmp_path):
    initial = {"checkpoints/initial/0-state/s": Entry(5 << 20), "code/data": Entry(5 << 20)}
    new = {"checkpoints/0-state/s": Entry(6 << 20), "model": Entry(6 << 20)}
    assert LogSync(folder_in(tmp_path), initial).too_large(initial | new) == set()


def test_a_file_that_was_changed_here_outlives_its_removal_there(tmp_path):
    there, here, artifacts = folder_in(tmp_path / "there"), folder_in(tmp_path / "here"), Artifacts(str(tmp_path / "s"))
    copy, contents = SyncReceiver(here), Contents()
    for name in ("kept", "gone"):
        (there.path / name).write_text("theirs")
    contents = artifacts.push(there, contents, Contents(), only_latest=False)
    artifacts.pull(copy, contents.files, checkpoints=True)
    (here.path / "kept").write_text("edited here")
    for name in ("kept", "gone"):
        (there.path / name).unlink()
    artifacts.pull(copy, artifacts.push(there, contents, Contents(), only_latest=False).files, checkpoints=True)
    assert sorted(os.listdir(here.path)) == ["kept", "run.json"]


def test_an_index_of_format_1_reads_as_plain_files(tmp_path):
    folder = folder_in(tmp_path)
    (record := folder.path / "run.json").chmod(0o644)
    assert read_entries({"run.json": [2, record.stat().st_mtime_ns]}) == list_files(folder)
