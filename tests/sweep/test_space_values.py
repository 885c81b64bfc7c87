"""Spaces from Python, and the form in which all spaces are stored."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from hostler._core.errors import UsageError
from hostler._core.sweep.spaces import spaces_from_json, spaces_from_python, spaces_to_json
from hostler._core.sweep.spaces.kinds import Choice, Fixed, Group, Interval, Shaped, Steps


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("1e-4..1e-1:log", Interval(1e-4, 0.1, log=True)),
        ("1.10", Fixed("1.10", "1.10")),
        ("'a,b'", Fixed("a,b", "a,b")),
        (["a,b", 2], Choice((Fixed("a,b"), Fixed(2)))),
        (((64, 64), (8,)), Choice((Fixed((64, 64)), Fixed((8,))))),
        (np.array([0.5, 1.0]), Choice((Fixed(0.5), Fixed(1.0)))),
        (range(0, 10**12, 2), Steps(0, 2, 5 * 10**11)),
        (np.float64(0.5), Fixed(0.5)),
        (Path("data"), Fixed("data")),
        (None, Fixed(None)),
        ({0: 1.0}, Fixed({0: 1.0})),
        ({"lr": "1..3", "name": 7}, Group({"lr": Interval(1, 3), "name": Fixed(7)})),
        (FloatDistribution(0, 1, step=0.5), Interval(0.0, 1.0, 0.5)),
        (IntDistribution(1, 9, log=True), Interval(1, 9, log=True)),
        (CategoricalDistribution(["a", None]), Choice((Fixed("a"), Fixed(None)))),
    ],
)
def test_python_values_become_spaces(given, expected):
    assert repr(spaces_from_python({"k": given})["k"]) == repr(expected)


def endless():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ([], "nothing to choose"),
        (range(0), "empty"),
        ({1, 2}, "give a list"),
        ([int, float], "pass its name"),
        ("2..1", "low bound"),
        ({"inner": "0..1:log"}, "inner: a log scale"),
        (endless(), "nested deeper"),
        ([[[0] * 100] * 100] * 100, "100,000 values"),
    ],
)
def test_a_bad_python_space_is_refused_with_its_name(given, cause):
    with pytest.raises(UsageError, match=f"^k: .*{cause}"):
        spaces_from_python({"k": given})


def test_a_dotted_name_cannot_shadow_a_member_of_a_group():
    with pytest.raises(UsageError, match=r"opt\.lr: given both"):
        spaces_from_python({"opt": {"lr": [1, 2]}, "opt.lr": [3, 4]})


STORED = """[
 {"name": "v", "kind": "fixed", "value": 1.1, "text": "1.10"},
 {"name": "c", "kind": "choice", "weights": [0.25, 0.75], "options": [
   {"value": {"$tuple": [{"$float": "inf"}]}, "text": null},
   {"value": {"$dict": [[0, "a"], ["$float", "b"]]}, "text": null}]},
 {"name": "s", "kind": "steps", "start": 0, "step": 2, "count": 5},
 {"name": "g", "kind": "group", "members": [
   {"name": "i", "kind": "interval", "low": 1.0, "high": 2.0, "step": null, "log": true},
   {"name": "n", "kind": "shaped", "shape": "normal", "a": 0, "b": 1, "q": 2}]}
]"""


def test_the_stored_format_stays_as_it_is():
    spaces = {
        "v": Fixed(1.1, "1.10"),
        "c": Choice((Fixed((math.inf,)), Fixed({0: "a", "$float": "b"})), (0.25, 0.75)),
        "s": Steps(0, 2, 5),
        "g": Group({"i": Interval(1.0, 2.0, log=True), "n": Shaped("normal", 0, 1, 2)}),
    }
    assert spaces_to_json(spaces) == json.loads(STORED)
    assert repr(spaces_from_json(json.loads(STORED))) == repr(spaces)


def test_a_stored_kind_from_the_future_is_refused():
    with pytest.raises(UsageError, match=r"unknown kind spiral.*newer Hostler"):
        spaces_from_json([{"name": "k", "kind": "spiral"}])
