"""A script's command line as named parameters."""

import random
import shlex

import pytest

from hostler._core.job.arguments import flag_params, overridden, values_in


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


def test_an_override_takes_the_place_of_its_flag():
    line = shlex.split("--nproc 2 t.py --layers 1 2 --batch-size=4 lr=1")
    changes = shlex.split("--batch_size 8 --new --nproc=4 --layers 3 lr=2")
    assert shlex.join(overridden(line, changes)) == "--nproc=4 t.py --layers 3 --batch_size 8 lr=2 --new"
    assert overridden(["--switch", "data"], ["--switch"]) == ["--switch", "data"]


def test_random_overrides_change_only_what_they_name():
    draw = random.Random(0)

    def line():
        values = {name: draw.randrange(-5, 5) for name in draw.sample("abcdef", draw.randrange(5))}
        forms = [draw.choice([[f"--{k}", str(v)], [f"--{k}={v}"], [f"{k}={v}"]]) for k, v in values.items()]
        return [argument for form in forms for argument in form], values

    for _ in range(300):
        (first, old), (second, new) = line(), line()
        assert overridden(first, []) == first
        assert flag_params(overridden(first, second)) == old | new
