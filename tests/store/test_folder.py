import json
import shutil

import pytest

from hostler._core.errors import UsageError
from hostler._core.store.checkpoints import Checkpoints
from hostler._core.store.events import EventWriter, last_event, read_events
from hostler._core.store.folder import create_folder, find_folder


def test_a_torn_line_is_ignored_and_takes_no_other_with_it(tmp_path):
    path = tmp_path / "events.jsonl"
    path.write_bytes(b'{"event": "a", "time": 1}\n{"event": "b", "ti')
    assert [event["event"] for event in read_events(path)] == ["a"]
    assert last_event(path) is None
    writer = EventWriter(path)
    writer.write({"event": "c", "text": "x" * 50_000})
    writer.close()
    assert [event["event"] for event in read_events(path)] == ["a", "c"]
    assert last_event(path)["event"] == "c"


def test_made_up_names_never_collide(tmp_path):
    assert len({create_folder(tmp_path, None, "<lambda>").name for _ in range(5)}) == 5


def test_a_name_cannot_lead_out_of_the_root(tmp_path):
    create_folder(tmp_path, "outside", "").write_record({})
    (tmp_path / "runs").mkdir()
    for name in ("../outside", str(tmp_path / "outside"), ".", ""):
        with pytest.raises(UsageError, match="there is no run"):
            find_folder(tmp_path / "runs", name)


def test_a_later_format_is_refused(tmp_path):
    folder = create_folder(tmp_path, "a", "")
    (folder.path / "run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UsageError, match="upgrade"):
        folder.record()


def test_the_latest_checkpoint_is_the_last_saved_whatever_its_step(tmp_path):
    store = Checkpoints(tmp_path)
    for step in (9, 10, 10, 2):
        with store.writing("state", step):
            store.rotate("state", 2)
    with pytest.raises(KeyboardInterrupt), store.writing("state", 11):
        raise KeyboardInterrupt
    assert [each.step for each in store.committed()] == [10, 10, 2]
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("name", ["run", "sweep"])
def test_folders_of_format_1_open_whole(project, request, name):
    samples = request.path.parent / "format-1"
    shutil.copytree(samples / name, project / "runs" / name)
    expected = json.loads((samples / f"{name}.json").read_text())
    shown = project.json("show", name)
    for trial in [*shown["trials"], shown["best"]] if name == "sweep" else ():
        assert trial.pop("metrics") == project.json("show", trial["label"])["metrics"]  # Later releases added it.
    assert name == "sweep" or shown.pop("resumes") <= shown["restarts"]  # This too.
    for key in ("outputs", "replaced_outputs", "best_checkpoint", "changed_files") if name == "run" else ():
        assert not shown.pop(key)
    assert (shown.pop("findings"), shown.pop("reason")) == ([], None)
    added = {key: shown.pop(key) for key in (("counts",) if name == "sweep" else ("config", "step", "idle_seconds"))}
    assert added.get("counts") == {"succeeded": 2, "failed": 1} or added["config"] == expected["params"]
    assert shown == {**expected, "path": str(project / "runs" / name)}
    assert name in project.hostler("show", name).stdout


def test_a_name_whose_launcher_was_killed_before_it_began_is_free(tmp_path):
    half_made = create_folder(tmp_path, "a", "")
    with half_made.take_lock(), pytest.raises(UsageError, match="is in use"):
        create_folder(tmp_path, "a", "")
    assert create_folder(tmp_path, "a", "") == half_made
    for name in ("lock", "data.csv"):
        (half_made.path / name).touch()
    with pytest.raises(UsageError, match="is in use"):
        create_folder(tmp_path, "a", "")
