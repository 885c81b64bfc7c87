"""Intervals, differences, ranks and scores, against SciPy and by simulation."""

import math
import random
import statistics
from collections import Counter

import pytest
from scipy import stats

from hostler._core.errors import UsageError
from hostler._core.sweep.estimates import difference, estimate, mean_ranks, seeds_to_tell
from hostler._core.sweep.scores import parse_score, score_of
from hostler._core.views.comparison.cells import Cell
from hostler._core.views.comparison.verdict import judge


@pytest.mark.parametrize("count", [2, 3, 4, 5, 10, 31, 1000])
def test_an_interval_is_students(count):
    values = [random.Random(index).gauss(3, 2) for index in range(count)]
    expected = stats.t.interval(0.95, count - 1, statistics.mean(values), stats.sem(values))
    assert estimate(values).interval == pytest.approx(expected, rel=1e-8)


def test_equal_values_and_a_nan_have_no_interval():
    assert estimate([0.1, 0.1, 0.1]) == (0.1, 0, 3, None)
    assert math.isnan(estimate([1, math.nan]).mean) and estimate([1, math.inf]).interval is None


@pytest.mark.parametrize("seeds", [3, 5, 10])
def test_intervals_cover_the_truth_and_equal_programs_seldom_get_a_verdict(seeds):
    draw, covered, verdicts = random.Random(seeds).gauss, [], Counter()
    for _ in range(2500):
        luck = [draw(5, 2) for _ in range(seeds)]  # What a seed does to both programs.
        a, b = (Cell([(seed, draw(own, 1)) for seed, own in enumerate(luck)], Counter()) for _ in range(2))
        found = judge(a, b, "maximize")
        covered.append(found["a"]["low"] <= 5 <= found["a"]["high"])
        verdicts[found["verdict"]] += 1
    assert 0.93 <= statistics.mean(covered) <= 0.97
    assert verdicts["unclear"] >= 0.94 * 2500


def test_a_difference_is_paired_by_seed_or_else_welchs():
    ours, theirs = [1.0, 5.2, 9.1, 3.3], [0.8, 5.1, 8.8, 3.2]
    paired = difference(list(enumerate(ours)), list(enumerate(theirs))[::-1])
    assert paired.interval == pytest.approx(tuple(stats.ttest_rel(ours, theirs).confidence_interval()))
    apart = difference(list(enumerate(ours)), list(enumerate(theirs, start=10)))
    welch = stats.ttest_ind(ours, theirs, equal_var=False)
    error = apart.mean / welch.statistic
    assert apart.margin == pytest.approx(stats.t.ppf(0.975, int(welch.df)) * error)
    assert (paired.sign, apart.sign) == (1, 0)


def test_the_seeds_that_would_tell_do_so_four_times_in_five():
    count = seeds_to_tell(estimate([-0.5, 0.5, 1.5]))
    draw = random.Random(0).gauss
    told = [estimate([draw(0.5, 1) for _ in range(count)]).sign == 1 for _ in range(500)]
    assert 0.75 < statistics.mean(told) < 0.86


def test_ranks_ignore_a_tasks_scale_and_ties_share_theirs():
    means = {"a": [1, 1000], "b": [2, 900], "c": [2, 950], "lacks one": [9, None]}
    assert mean_ranks(means, "maximize") == {"a": 2, "b": 2.25, "c": 1.75}


def test_a_score_is_the_mean_of_the_last_values():
    values = [float(each) for each in range(1, 11)]
    scores = ("last", "MEAN:2", "mean:99", "mean:30%", "mean:0.1%")
    assert [score_of(values, parse_score(each)) for each in scores] == pytest.approx([10, 9.5, 5.5, 9, 10])
    assert math.isnan(score_of([math.nan, 1.0], "mean:2"))
    for text in ("mean", "mean:0", "mean:-1", "mean:1.5", "mean:101%", "median:3"):
        with pytest.raises(UsageError, match="mean:N"):
            parse_score(text)
