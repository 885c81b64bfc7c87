"""Which uses of memory and of GPUs get a finding."""

import math
import random

import pytest

from hostler._core.cluster.failures import Failure
from hostler._core.findings.resources import ResourceWatch
from hostler._core.protocol.findings import MemorySeries


@pytest.mark.parametrize(
    ("megabytes_at", "grows"),
    [
        (lambda second: 20 * second, True),
        (lambda second: second, True),
        (lambda second: 0, False),
        (lambda second: 3000 * (second > 40), False),
        (lambda second: 3000 * (1 - math.exp(-second / 5)), False),
        (lambda second: 100 * (second % 10), False),
    ],
    ids=["leak", "slow-leak", "flat", "one-jump", "levels-off", "sawtooth"],
)
def test_memory_grows_if_it_keeps_rising(megabytes_at, grows):
    series, generator, found = MemorySeries(), random.Random(0), []
    for second in range(500):
        series.add(second, 10 * second, int((1000 + megabytes_at(second) + generator.uniform(0, 20)) * 2**20))
        found.append(series.growth())
    assert any(found) == grows


def first_idle_second(percents_at, trains_from, is_on_gpu):
    watch = ResourceWatch()
    for now in range(5, 1200, 5):
        if watch.add_gpus(0, percents_at(now), now, None, max(now - trains_from, 0), is_on_gpu):
            return now
    return None


def test_a_gpu_is_idle_soon_if_the_training_is_elsewhere_and_else_late():
    assert first_idle_second(lambda _: {"0": 0}, 0, is_on_gpu=False) <= 60
    assert first_idle_second(lambda _: {"0": 90, "1": 0}, 0, is_on_gpu=True) <= 60
    assert first_idle_second(lambda _: {"0": 0}, 9999, is_on_gpu=False) > 900
    assert first_idle_second(lambda now: {"0": 90 * (now > 600)}, 600, is_on_gpu=True) is None


def test_running_out_of_memory_is_told_from_other_failures():
    watch = ResourceWatch()
    watch.peaks = {0: 10**9, 1: 20 * 10**9}
    on_host = watch.out_of_memory(Failure(1, "MemoryError", ""), 4)
    assert on_host["rank"] == 1 and "host's memory after step 4: when last seen, rank 1 had 20" in on_host["message"]
    on_device = watch.out_of_memory(
        Failure(0, "OutOfMemoryError", "CUDA out of memory. Tried to allocate 2 GiB."), None
    )
    assert "device's memory before its first step: CUDA out of memory. Tried to allocate 2 GiB" in on_device["message"]
    assert watch.out_of_memory(Failure(0, "ValueError", "no memory of that name"), 4) is None
