import math

from hypothesis import given
from hypothesis import strategies as st

from hostler._core.views.curves import Curve


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=200), st.integers(1, 8))
def test_thinning_keeps_the_ends_and_the_extremes_in_order(values, stretches):
    curve = Curve(stretches)
    for value in values:
        curve.add(None, 0, value)
    steps, kept = zip(*((step, value) for _, step, _, value in curve.points()), strict=True)
    assert list(kept) == [values[step] for step in sorted(set(steps))]
    assert (steps[0], steps[-1], min(kept), max(kept)) == (0, len(values) - 1, min(values), max(values))
    assert len(kept) <= 4 * stretches + 2
    assert all(0 <= share <= 1 for share in curve.profile(10))


@given(st.lists(st.floats(-9, 9), min_size=1, max_size=200), st.integers(1, 8))
def test_a_thinned_copy_keeps_the_extremes_and_leaves_the_curve_as_it_was(values, buckets):
    curve = Curve()
    for value in values:
        curve.add(None, 0, value)
    kept = [point[3] for point in curve.thinned(buckets).points()]
    assert (min(kept), max(kept), kept[-1]) == (min(values), max(values), values[-1])
    assert len(kept) <= 4 * buckets + 2
    assert [point[3] for point in curve.points()] == values


def test_values_that_are_not_finite_form_gaps():
    curve = Curve()
    for step, value in enumerate([1, math.inf, 2, *[math.nan] * 4]):
        curve.add(step, 0, value)
    assert [(gap.steps, gap.count, gap.text) for gap in curve.gaps] == [((1, 1), 1, "inf"), ((3, 6), 4, "nan")]
