"""A script's command line as named parameters."""

import shlex

import pytest

from hostler._core.job.arguments import flag_params, values_in


@pytest.mark.parametrize(
    ("line", "params"),
    [
        ("--lr 1e-3 --batch-size=16 --amp", {"lr": 0.001, "batch_size": 16, "amp": True}),
        ("--shift -1 -n 2 --id 007 --on False", {"shift": -1, "n": 2, "id": "007", "on": False}),
        ("fit --layers 64 32 --opt.name=a=b", {"arg1": "fit", "layers": [64, 32], "opt.name": "a=b"}),
        ("model.lr=0.1 +extra=x --set k=v", {"model.lr": 0.1, "extra": "x", "set": "k=v"}),
        ("--nproc 2 train.py --big 1e999", {"nproc": 2, "arg1": "train.py", "big": "1e999"}),
    ],
)
def test_flags_are_read_by_convention(line, params):
    assert flag_params(shlex.split(line)) == params


def test_each_value_has_its_place_and_the_name_that_tells_its_purpose():
    line = shlex.split("fit --out-dir a b.csv --amp -c=c.yaml +lr=1 --set work_dir=d")
    assert list(values_in(line)) == [
        (0, "", "", "fit"),
        (2, "out-dir", "", "a"),
        (3, "", "", "b.csv"),
        (5, "c", "-c=", "c.yaml"),
        (6, "lr", "+lr=", "1"),
        (8, "work_dir", "work_dir=", "d"),
    ]
