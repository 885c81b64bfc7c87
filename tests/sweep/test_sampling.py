"""Paired and conditional spaces, given points, repeats, failures, and `--pruner auto`, without processes."""

import math
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler._core.errors import UsageError
from hostler._core.sweep.journal import TrialHistory
from hostler._core.sweep.optuna.distributions import locate, pick
from hostler._core.sweep.spaces import read_sweep_file, spaces_from_arguments, spaces_from_python
from hostler._core.sweep.spaces.kinds import Choice, Fixed, Interval, Shaped, Steps
from hostler._core.sweep.spaces.relations import check_point, check_relations
from hostler._core.sweep.study import Search


def words(text):
    spaces = spaces_from_arguments(text.split())[0]
    check_relations(spaces)
    return spaces


def run(search, count, loss=lambda params: 0):
    """Return each trial's parameters, with None from `loss` as a failure."""
    points = []
    while len(points) < count and (drawn := search.ask()):
        value = loss(drawn[1])
        search.tell(drawn[0], "failed" if value is None else "succeeded", value)
        points.append(drawn[1])
    return points


def test_pairs_and_conditions_are_spelled_alike_everywhere(tmp_path):
    (file := tmp_path / "sweep.yaml").write_text(
        "parameters:\n  m[opt=sgd]:\n    values: [0.5, 0.9]\n  opt: {values: [adam, sgd]}\n"
        "  w,d:\n    values: [[64, 2], [128, 4]]\n"
    )
    in_python = spaces_from_python({"m[opt=sgd]": [0.5, 0.9], "opt": "adam,sgd", "w,d": [(64, 2), (128, 4)]})
    optimizers = [{"opt": "adam"}, {"opt": "sgd", "m": 0.5}, {"opt": "sgd", "m": 0.9}]
    expected = [each | {"w": w, "d": d} for each in optimizers for w, d in ((64, 2), (128, 4))]
    for spaces in (words("m[opt=sgd]=0.5,0.9 opt=adam,sgd w,d=64:2,128:4"), in_python, read_sweep_file(file).spaces):
        search = Search(spaces)
        assert search.size == 6
        assert sorted(sorted(each.items()) for each in run(search, 99)) == sorted(sorted(e.items()) for e in expected)


@pytest.mark.parametrize("options", [{"sampler": "tpe"}, {"sampler": "qmc"}, {"sampler": "cmaes"}, {"pruner": "auto"}])
def test_one_name_may_have_a_space_for_each_condition(options):
    spaces = words("opt=adam,sgd,rms lr[opt=sgd]=1.0..2.0 lr[opt=adam,rms]=0.0..0.1 decay=0.0..1.0 n=1..3")
    points = run(Search(spaces, seed=0, **options), 25, lambda params: params["decay"])
    assert {(each["opt"] == "sgd", each["lr"] >= 1) for each in points} == {(True, True), (False, False)}


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(1, 3), st.sets(st.integers(0, 2), min_size=1)), max_size=4))
def test_a_grid_with_conditions_has_as_many_points_as_it_says(rows):
    sizes, spaces = [3], {"p0": range(3)}
    for parent, size, allowed in rows:
        values = parent < len(sizes) and ",".join(str(each) for each in allowed if each < sizes[parent])
        spaces[f"p{len(sizes)}" + (f"[p{parent}={values}]" if values else "")] = range(size)
        sizes.append(size)
    search = Search(spaces_from_python(dict(reversed(spaces.items()))))
    points = run(search, 999)
    assert len({repr(each) for each in points}) == len(points) == search.size


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("w,d=1:2,3", "give 2 values"),
        ("w,d=1..4:2,3:4", "single values"),
        ("w,d=1:2,3:4 w=5", "given twice"),
        ("opt=a,b m[op=a]=1,2", "did you mean opt"),
        ("opt=a,b m[opt=c]=1,2", "never c"),
        ("opt=a,b m[opt!=a]=1,2", "write a condition as"),
        ("lr=0.1..0.2 m[lr=0.1]=1,2", "a list of values"),
        ("opt=a,b m[opt=a]=1,2 m[opt=a,b]=3,4", "given twice"),
        ("a[b=1]=1,2 b[a=1]=1,2", "depends on itself"),
    ],
)
def test_a_pairing_or_a_condition_that_cannot_work_is_refused(text, cause):
    with pytest.raises(UsageError, match=cause):
        words(text)


def test_a_given_point_must_meet_its_conditions_and_may_be_partial():
    spaces = words("opt=adam,sgd m[opt=sgd]=0.0..1.0 w,d=64:2,128:4")
    with pytest.raises(UsageError, match="applies only as"):
        check_point(spaces, {"m": Fixed(0.5)})
    assert Search(spaces, enqueued=["opt=sgd m=0.25 d=4"]).ask()[1] == {"opt": "sgd", "w": 128, "d": 4, "m": 0.25}


@given(st.floats(0.01, 0.99))
@pytest.mark.parametrize(
    "space",
    [
        Shaped("normal", 1, 2),
        Shaped("log_normal", 0, 1, 0.5),
        Shaped("beta", 2, 3),
        Choice((Fixed(1), Fixed(True)), (0.3, 0.7)),
    ],
)
def test_a_value_is_found_where_it_was_drawn(space, drawn):
    value = pick(space, drawn)
    number, found = locate(space, value)
    assert found == value
    assert pick(space, number).value == pytest.approx(value.value)


@pytest.mark.parametrize(
    ("space", "value"), [(Interval(1, 8), 2.5), (Interval(0.0, 1.0), 2), (Steps(0, 2, 5), 3), (Interval(0, 1), True)]
)
def test_a_value_outside_its_space_is_not_found(space, value):
    assert locate(space, Fixed(value)) is None


@pytest.mark.parametrize("sampler", ["tpe", "random", "qmc", "cmaes"])
def test_no_point_is_repeated_while_others_are_left(sampler):
    def points(**options):
        search = Search(words("a=1..6 b=1..4"), sampler=sampler, seed=0, **options)
        return [repr(each) for each in run(search, 30, lambda params: params["a"])]

    assert (len(set(points()[:24])), len(points())) == (24, 30)
    assert len(points(may_repeat=False)) == 24


@pytest.mark.parametrize("options", [{}, {"pruner": "auto"}])
def test_few_trials_land_where_others_have_failed_and_the_best_is_near_the_border(options):
    search = Search(words("size=0.0..1.0 lr=1e-4..1.0:log"), seed=0, **options)
    points = run(search, 70, lambda params: None if params["size"] > 0.7 else -params["size"])
    assert statistics.mean(each["size"] > 0.7 for each in points[20:]) <= 0.1
    assert max(each["size"] for each in points if each["size"] <= 0.7) > 0.6


def test_tpe_draws_the_same_ahead_of_a_result_as_after_it_and_after_a_resume():
    spaces, history = words("x=0.0..1.0"), []
    random = Search(spaces, sampler="random", seed=0)
    for number in range(600):
        params = random.ask()[1]
        history.append(TrialHistory(random.record(number), "succeeded", abs(params["x"] - 0.3)))
    ahead, after = (Search(spaces, seed=0, history=history) for _ in range(2))
    first = TrialHistory(ahead.record(ahead.ask()[0]), "succeeded", -1)
    after.tell(after.ask()[0], "succeeded", -1)
    drawn = ahead.ask()
    assert drawn == after.ask() == Search(spaces, seed=0, history=[*history, first]).ask()
    assert drawn[1]["x"] == pytest.approx(0.3, abs=0.1)


def search_curves(curve, epochs, budget):
    """Return the trials' statuses, and the best final value."""
    search = Search(words("x=0.02..2.0:log y=0.0..1.0"), pruner="auto", directions=["maximize"], seed=0)
    statuses, finals = [], []
    while budget > 0:
        number, params = search.ask()
        reached = next((at for at in range(1, epochs) if search.report(number, at, curve(params, at))), epochs)
        statuses.append("succeeded" if reached == epochs else "pruned")
        finals += search.tell(number, statuses[-1], curve(params, reached)) or []
        budget -= reached
    return statuses, max(finals)


@pytest.mark.parametrize("epochs", [20, 400])
def test_auto_prunes_most_trials_whatever_their_length(epochs):
    def curve(params, at):
        return (1 - abs(math.log(params["x"] / 0.2)) / 5 - abs(params["y"] - 0.6)) * (1 - math.exp(-9 * at / epochs))

    statuses, best = search_curves(curve, epochs, 12 * epochs)
    assert statuses.count("pruned") > len(statuses) / 2
    assert best > 0.93


def test_auto_finds_settings_that_learn_slowest():
    def curve(params, at):
        return (0.9 - 0.08 * math.log(params["x"] / 0.02)) * (1 - math.exp(-params["x"] * at))

    assert search_curves(curve, 52, 1000)[1] > 0.77  # The best is 0.779, and the fastest ends at 0.53.
