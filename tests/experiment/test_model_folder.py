import io

import pytest

from hostler._core.errors import UsageError
from hostler._core.experiment.model_folder import ModelFolder, clean
from hostler._core.experiment.settings import EffectiveSettings

FORCE = EffectiveSettings(force_confirm=True)


@pytest.fixture
def model(folder):
    with ModelFolder(folder).locked(trains=False):
        return ModelFolder(folder)


def test_one_trains_at_a_time_while_others_may_read(model):
    with model.locked(trains=True), model.locked(trains=False):
        assert model.is_training()
        with pytest.raises(UsageError, match="being trained already"), model.locked(trains=True):
            pass
    assert not model.is_training()


def test_another_folder_is_neither_locked_nor_cleaned(folder):
    folder.mkdir()
    (folder / "thesis.tex").touch()
    with pytest.raises(UsageError, match="no model folder"), ModelFolder(folder).locked(trains=False):
        pass
    with pytest.raises(UsageError, match="no model folder"):
        clean(folder, FORCE)
    assert [path.name for path in folder.iterdir()] == ["thesis.tex"]


def test_clean_spares_a_folder_in_use(model):
    with model.locked(trains=False), pytest.raises(UsageError, match="in use"):
        clean(model.path, FORCE)
    assert model.exists()


def test_clean_follows_no_link(model, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "precious").touch()
    (model.path / "data").symlink_to(tmp_path / "data")
    (tmp_path / "alias").symlink_to(model.path)
    with pytest.raises(UsageError, match="is a link"):
        clean(tmp_path / "alias", FORCE)
    assert clean(model.path, FORCE)["deleted"]
    assert not model.path.exists()
    assert (tmp_path / "data" / "precious").exists()


@pytest.mark.parametrize(("answer", "deleted"), [("y\n", True), ("\n", False), ("no\n", False)])
def test_clean_asks(model, monkeypatch, answer, deleted):
    monkeypatch.setattr("sys.stdin", io.StringIO(answer))
    assert clean(model.path, EffectiveSettings())["deleted"] == deleted == (not model.path.exists())


def test_clean_with_nobody_to_ask_names_the_option(model, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO())
    with pytest.raises(UsageError, match="--force-confirm"):
        clean(model.path, EffectiveSettings())
