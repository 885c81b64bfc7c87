import shutil
import time

import pytest

from hostler._core.errors import UsageError
from hostler._core.experiment.checkpoints import CheckpointIndex, hold
from hostler._core.experiment.model_folder import ModelFolder


def test_it_follows_a_trainer_and_ends_with_it(torch, tmp_path, folder):
    torch.do("train", tmp_path / "source", {"width": 5}, max_steps=30, save_checkpoints_steps=10)
    first, *later = CheckpointIndex(ModelFolder(tmp_path / "source")).recent.committed()
    shelf = CheckpointIndex(ModelFolder(folder))

    def save(checkpoint):
        with shelf.recent.writing("folder", checkpoint.step) as draft:
            shutil.copytree(checkpoint.path, draft, dirs_exist_ok=True)

    with ModelFolder(folder).locked(trains=True):
        following = torch.start("periodic-evaluate", folder, delay=0, period=0, higher_is_better=True)
        save(first)
        while not shelf.best.latest() and not following.done():
            time.sleep(0.02)
        assert not following.done()
        for checkpoint in later:
            save(checkpoint)
        shelf.recent.rotate("folder", keep=2)
    assert [step for step, _ in following.result().logged] == [10, 20, 30]
    best = torch.do("evaluate", folder, checkpoint="best").result
    assert best["step"] == 10


def test_training_that_ended_without_a_checkpoint_is_an_error(torch, folder):
    with ModelFolder(folder).locked(trains=True):
        pass
    with pytest.raises(UsageError, match="ended without a checkpoint"):
        torch.do("periodic-eval", folder, delay=0)


def test_a_held_checkpoint_outlives_rotation(folder, tmp_path):
    recent = CheckpointIndex(ModelFolder(folder)).recent
    for step in (1, 2):
        with recent.writing("folder", step) as draft:
            (draft / "weights").write_text(str(step))
    oldest = recent.committed()[0].path
    assert hold(oldest, tmp_path / "in-time")
    recent.rotate("folder", keep=1)
    assert (tmp_path / "in-time" / "weights").read_text() == "1"
    assert not hold(oldest, tmp_path / "too-late")
