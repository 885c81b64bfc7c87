"""The `predict` and `export` actions."""

import numpy as np
import pytest

from experiment.remote import run_exported
from experiment.toy import arrays
from hostler._core.errors import FatalRunError


@pytest.mark.slow
def test_the_predictions_are_the_evaluations_and_the_exported_model_repeats_them(framework, folder):
    accuracy = framework.do("train-and-evaluate", folder, {"width": 5}, max_steps=6).result["eval_accuracy"]
    predicted = framework.do("predict", folder, mode="eval").result
    outputs, (inputs, labels) = np.load(predicted["path"])["outputs"], arrays("eval")
    assert (predicted["examples"], outputs.shape) == (37, (37, 3))
    assert (outputs.argmax(1) == labels).mean() == pytest.approx(accuracy)
    exported = framework.do("export", folder).result["path"]
    for count in (1, 37):
        np.testing.assert_allclose(framework.call(run_exported, exported, inputs[:count]), outputs[:count], atol=1e-5)


def test_outputs_are_named_and_those_of_different_lengths_stay_apart(torch, folder):
    target = "experiment.toy_torch:ReturnsSeveral"
    torch.do("train", folder, max_steps=1)
    saved = np.load(torch.do("predict", folder, target=target, batch_size=2).result["path"])
    assert {name: array.shape for name, array in saved.items()} == {
        "outputs/logits": (5, 3),
        "outputs/pairs/batch000000": (2, 2),
        "outputs/pairs/batch000001": (2, 2),
        "outputs/pairs/batch000002": (1, 1),
    }


@pytest.mark.slow
def test_a_model_that_cannot_be_exported_says_so_and_leaves_nothing(torch, folder):
    torch.do("train", folder, max_steps=1)
    with pytest.raises(FatalRunError, match=r"cannot export this model.*an action of your own"):
        torch.do("export", folder, target="experiment.toy_torch:BranchesOnData")
    assert list((folder / "exports").iterdir()) == []
