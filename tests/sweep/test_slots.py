from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler._core.errors import UsageError
from hostler._core.job.hardware import Gpu, Hardware
from hostler._core.job.job import Job
from hostler._core.job.settings import Settings
from hostler._core.job.target import Target
from hostler._core.sweep.settings import SweepLimits
from hostler._core.sweep.slots import divide, spread


def slots(gpus, workers=None, **budget):
    host = Hardware("h", tuple(Gpu(str(index)) for index in range(gpus)), 16)
    return divide(Job(Target("file", "a.py"), Settings(workers=workers)), SweepLimits(**budget), host)


def names(divided):
    return [",".join(gpu.name for gpu in slot.gpus) for slot in divided.hardware]


@pytest.mark.parametrize(
    ("gpus", "options", "expected"),
    [
        (0, {}, [""]),
        (0, {"parallel": 3}, ["", "", ""]),
        (3, {}, ["0", "1", "2"]),
        (3, {"parallel": 2}, ["0", "1"]),
        (5, {"workers": 2}, ["0,1", "2,3"]),
        (4, {"gpus_per_trial": 2.0}, ["0,1", "2,3"]),
        (2, {"gpus_per_trial": 0.4}, ["0", "1", "0", "1"]),
        (2, {"gpus_per_trial": 0.0, "parallel": 3}, ["", "", ""]),
    ],
)
def test_gpus_are_handed_out(gpus, options, expected):
    assert names(slots(gpus, **options)) == expected


@pytest.mark.parametrize(("gpus", "options"), [(2, {"parallel": 3}), (0, {"gpus_per_trial": 0.5}), (1, {"workers": 2})])
def test_what_does_not_fit_is_refused(gpus, options):
    with pytest.raises(UsageError, match="--gpus-per-trial"):
        slots(gpus, **options)


@given(st.integers(4, 16), st.floats(0.01, 1) | st.sampled_from([0.1, 1 / 3, 2.0, 4.0]))
def test_no_gpu_is_promised_more_than_once(gpus, share):
    divided = slots(gpus, gpus_per_trial=share)
    uses = Counter(gpu for slot in divided.hardware for gpu in slot.gpus)
    assert max(uses.values()) * (divided.job.settings.memory_fraction or 1) <= 1 + 1e-6
    assert divided.hardware[0].threads == max(16 // len(divided.hardware), 1)


@given(st.lists(st.integers(1, 4), min_size=2, max_size=6), st.integers(1, 8), st.booleans())
def test_hosts_that_are_too_small_for_a_trial_are_joined(sizes, workers, has_gpus):
    job = Job(Target("file", "a.py"), Settings(workers=workers))
    hosts = [
        (Hardware(f"h{index}", tuple(Gpu(str(gpu)) for gpu in range(size * has_gpus)), 8), None if has_gpus else size)
        for index, size in enumerate(sizes)
    ]
    if sum(sizes) < workers:
        with pytest.raises(UsageError, match="too few slots"):
            spread(job, SweepLimits(), hosts)
        return
    found = spread(job, SweepLimits(), hosts)
    assert {len(slot.plan().workers) for slot in found} == {workers}
    used = Counter(list(slot.parts)[worker.node] for slot in found for worker in slot.plan().workers)
    assert all(count <= sizes[node] for node, count in used.items())
    gpus = [(node, gpu) for slot in found for node, part in slot.parts.items() for gpu in part.gpus]
    assert len(set(gpus)) == len(gpus) == workers * len(found) * has_gpus
