"""How many batches an evaluation takes."""

import shutil
from pathlib import Path

import pytest

SORTED = """
    import itertools
    import numpy as np
    from toy_numpy import Line

    class Sorted(Line):
        form: str = "arrays"

        def load_data(self, mode):
            if mode != "eval":
                return super().load_data(mode)
            inputs, targets = np.zeros((2000, 3)), np.arange(2000.0) // 1000  # Only the second half has a loss.
            starts = itertools.cycle(range(0, 2000, 10)) if self.form == "endless" else range(0, 2000, 10)
            batches = ((inputs[start : start + 10], targets[start : start + 10]) for start in starts)
            return (inputs, targets) if self.form == "arrays" else batches
"""


@pytest.mark.parametrize(
    ("form", "options", "loss"),
    [("arrays", [], 0.5), ("generator", [], 0.5), ("generator", ["--n-eval-steps=125"], 0.2), ("endless", [], 0)],
)
def test_all_batches_count_unless_a_limit_is_given_or_the_data_is_endless(project, form, options, loss):
    shutil.copy(Path(__file__).parent / "toy_numpy.py", project.path)
    project.write("a.py", SORTED)
    words = ("train-and-evaluate", "--name=m", "--max-steps=1", *options, "a.py:Sorted", f"--form={form}")
    done = project.hostler("do", *words)
    assert project.json("show", "m")["metrics"]["eval_loss"] == pytest.approx(loss)
    assert ("takes its first 100 batches" in done.stderr) == (form == "endless")
