"""Which curves of a loss get a finding."""

import math
import random

import pytest

from hostler._core.findings.losses import LossWatch

FALLING = [0.3 + 2 * 0.95**step for step in range(100)]


def kinds(values, *, seconds=0.1, has_loader=True, pauses=()):
    watch, now, found = LossWatch("the loss"), 0.0, []
    watch.is_supervised, watch.tolerance = has_loader, 5 if has_loader else 20
    for step, value in enumerate(values, start=1):
        now += (taken := 30.0 if step in pauses else seconds)
        found.append(
            watch.add_point({"step": step, "steps": 1, "values": {"loss": value}, "seconds": [taken, 0, 0]}, now)
        )
    return {each["kind"] for each in [*found, watch.at_end()] if each}


@pytest.mark.parametrize("seed", range(20))
def test_a_noisy_falling_loss_with_spikes_and_lone_nans_gets_none(seed):
    generator, values = random.Random(seed), []
    scale, rate = 10 ** generator.uniform(-4, 4), generator.uniform(0.99, 0.9999)
    for step in range(1000):
        spike = 1000 if step % 300 in range(150, 150 + seed) else 1
        noisy = scale * spike * (0.1 + rate**step) * generator.lognormvariate(0, 0.5)
        values.append(math.nan if generator.random() < 0.01 and step < 990 else noisy)
    assert kinds(values) == set()


@pytest.mark.parametrize("seed", range(10))
def test_a_loss_that_swings_far_above_its_level_diverges(seed):
    generator = random.Random(seed)
    swings = [level for _ in range(8) for level in [*[generator.uniform(100, 900)] * 40, *[4.0] * 15]]
    assert kinds(FALLING + swings) == {"diverging"}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (FALLING + [math.nan] * 10, {"non-finite"}),
        (FALLING + [math.inf] * 3, {"non-finite"}),
        (FALLING + [math.nan] * 9 + FALLING, set()),
        (FALLING + [1.02**step for step in range(400)], {"diverging"}),
        (FALLING + [0.3 + 900 * 0.98**step for step in range(600)], set()),
        (FALLING + [50.0] * 30 + [4.0] * 400, set()),
        ([0.99**step for step in range(600)] + [1.0] * 300, {"diverging"}),
        ([-0.01 * step for step in range(100)] + [50.0] * 300, set()),
    ],
    ids=["nan", "ends-infinite", "nan-ends", "rises", "recovers", "settles-higher", "back-at-start", "signed"],
)
def test_a_rise_or_a_nan_counts_if_it_stays(values, expected):
    assert kinds(values) == expected


def test_data_that_was_gathered_in_a_pause_may_have_another_scale():
    values = [1.0] * 64 + [300.0] * 64
    assert kinds(values, has_loader=False, pauses=[65]) == set()
    assert kinds(values, has_loader=False, pauses=[30]) == kinds(values, pauses=[65]) == {"diverging"}


def test_a_loss_that_is_logged_once_an_epoch_needs_few_epochs():
    watch = LossWatch('"loss"')
    found = [watch.add_logged(n, value, 60.0 * (n + 1)) for n, value in enumerate([2, 1, 0.8, 0.7, *[500.0] * 6])]
    assert [each["kind"] for each in found if each][:1] == ["diverging"]
