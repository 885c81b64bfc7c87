"""What is made of the ranks' times, digests and stacks."""

import random

import pytest

from hostler._core.findings.replicas import ReplicaWatch
from hostler._core.findings.stacks import Reading, hang
from hostler._core.findings.timing import TimingWatch


def timed(seconds_of, size, **devices):
    """`seconds_of` gives a rank's seconds for data and for other work at a step. All then wait for the slowest."""
    watch, found = TimingWatch(), set()
    for step in range(300):
        own = [seconds_of(rank, step) for rank in range(size)]
        total = max(map(sum, own)) + 0.01
        for rank, (data, work) in enumerate(own):
            point = {"step": step, "steps": 1, "values": {}, "seconds": [total, data, total - data - work]}
            if watch.add(rank, size, point) and (finding := watch.judge(**devices)):
                found.add((finding["kind"], finding["rank"]))
    return found


@pytest.mark.parametrize(("size", "slow"), [(2, 0), (2, 1), (8, 5)])
def test_the_slow_rank_is_named(size, slow):
    assert timed(lambda rank, _: (0, 0.3 if rank == slow else 0.1), size) == {("straggler", slow)}
    assert timed(lambda rank, _: (0.3 if rank == slow else 0, 0.1), size) == {("straggler", slow)}


@pytest.mark.parametrize("seed", range(5))
def test_ranks_that_are_slow_in_turns_or_now_and_then_are_not(seed):
    generator = random.Random(seed)
    assert timed(lambda *_: (0.01, generator.uniform(0.02, 0.3)), 4) == set()
    assert timed(lambda rank, step: (0, 9 if rank == 0 and step % 50 == seed else 0.1), 2) == set()


def test_waiting_for_data_counts_if_it_is_most_of_a_step_that_is_not_tiny():
    assert timed(lambda *_: (0.3, 0.1), 2) == {("input-bound", None)}
    assert timed(lambda *_: (0.05, 0.1), 1) == timed(lambda *_: (0.009, 0), 1) == set()


@pytest.mark.parametrize("seconds_of", [lambda *_: (0.3, 0.1), lambda rank, _: (0, 0.01 if rank else 0.3)])
def test_nobody_waits_while_all_gpus_work(seconds_of):
    assert timed(seconds_of, 2, is_on_gpu=True, least_busy=98) == set()
    assert len(timed(seconds_of, 2, is_on_gpu=True, least_busy=30)) == 1


def sampled(of, digest_of, steps, size=3, **more):
    watch = ReplicaWatch()
    samples = [{"of": of, "ranks": list(range(size)), "step": step, "place": "t.py:1", **more} for step in range(steps)]
    # One rank's samples may all come before another's.
    found = [watch.add(r, each | {"digest": digest_of(r, each["step"])}) for r in range(size) for each in samples]
    return {(each["kind"], each["rank"]) for each in found if each}


def test_the_same_batches_count_unless_the_input_is_one_constant():
    assert sampled("inputs", lambda _, step: step, 16) == {("same-data", None)}
    assert sampled("inputs", lambda rank, step: 3 * step + rank, 16) == sampled("inputs", lambda *_: 7, 16) == set()


@pytest.mark.parametrize("period", [2, 32, 128])
def test_weights_that_are_averaged_now_and_then_may_differ(period):
    assert sampled("weights", lambda rank, step: rank * (step % period), 144, cause="no-wrapper") == set()


def test_the_rank_whose_weights_alone_differ_is_named():
    assert sampled("weights", lambda rank, _: rank == 2, 30, cause="") == {("ranks-differ", 2)}
    assert sampled("weights", lambda rank, _: rank, 144, cause="no-wrapper") == {("ranks-differ", None)}


IN_LOOP = '  File "/project/train.py", line 84 in main\n'
IN_COLLECTIVE = (
    '  File "/env/site-packages/torch/distributed/distributed_c10d.py", line 9 in all_reduce\n'
    '  File "/project/train.py", line 90 in main\n'
)


def test_a_hang_is_the_rank_that_is_elsewhere_and_does_nothing():
    def found(cores, moved, stack=IN_LOOP):
        readings = {0: Reading(IN_COLLECTIVE, 1.0, 0), 1: Reading(stack, cores, moved), 2: Reading(IN_COLLECTIVE, 0, 0)}
        return hang(readings, 180, 7, False, lambda *_: "next(batches)")

    assert found(0, 0)["rank"] == 1
    assert "rank 1 has been in train.py:84, `next(batches)`, for 3m" in found(0, 0)["message"]
    assert "the other ranks wait in all_reduce" in found(0, 0)["message"]
    assert found(0.5, 0) is found(0, 1e6) is found(0, 0, '  File "/lib/bdb.py", line 1 in trace\n' + IN_LOOP) is None


def test_of_two_waiting_ranks_the_one_outside_its_backward_pass_is_named():
    in_backward = '  File "/env/site-packages/torch/autograd/graph.py", line 9 in _engine_run_backward\n' + IN_LOOP
    readings = {0: Reading(in_backward, 0, 0), 1: Reading(IN_COLLECTIVE, 0, 0)}
    assert hang(readings, 180, 7, False, lambda *_: "")["rank"] == 1
