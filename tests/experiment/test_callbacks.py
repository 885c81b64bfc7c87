import pytest

from experiment.own_loops import in_a_run, keras_fit, lightning_fit
from experiment.remote import assert_same


@pytest.mark.parametrize(
    ("name", "fit"),
    [
        ("keras-tensorflow", keras_fit),
        ("torch", lightning_fit),
        ("keras-jax", keras_fit),
        ("keras-torch", keras_fit),
    ],
)
@pytest.mark.release_with("keras-jax", "keras-torch")
@pytest.mark.slow
def test_a_callback_reports_stops_and_resumes(remotes, tmp_path, name, fit):
    whole, logged = remotes(name).call(in_a_run, fit, tmp_path / "whole")
    assert [step for step, _ in logged] == [0, 1, 2, 3]
    assert all({"loss", "val_loss"} <= values.keys() for _, values in logged)

    _, before = remotes(name).call(in_a_run, fit, tmp_path / "pieces", stop_after=1)
    resumed, after = remotes(name).call(in_a_run, fit, tmp_path / "pieces")
    assert (before, after) == (logged[:2], logged[2:])
    assert_same(whole, resumed)
