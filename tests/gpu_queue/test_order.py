"""The rules of the queue, and the reading of its board."""

import contextlib
import os
import socket
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler._core.gpu_queue.host import board
from hostler._core.gpu_queue.host.board import GPU, Board, Ticket, must_reserve, turns

ALL = 0b1111


def ticket(name, count, among=ALL, reserves=False):
    return Ticket(name, GPU, 0, 0, count, among, reserves)


def granted(*arguments):
    return {turn.ticket.id: turn.positions for turn in turns(*arguments)}


@pytest.mark.parametrize(
    ("counts", "places"),
    [
        ([1] * 9, [0, 1, 2, 3]),
        ([4, 4, 4, 4, 4, 2, 4, 1, 2, 1, 1], [0, 1, 2, 3, 5, 7, 9]),
        (range(30, 0, -1), range(8)),
    ],
)
def test_the_front_has_the_first_jobs_and_those_that_would_pass_them(counts, places):
    tickets = [ticket(place, count) for place, count in enumerate(counts)]
    assert [each.id for each in board.front(tickets)] == list(places)


def test_a_small_job_passes_a_large_one_until_that_reserves():
    [turn] = turns([ticket("large", 4), ticket("small", 1)], {2, 3})
    assert (turn.ticket.id, turn.positions, turn.passes.id) == ("small", [2], "large")
    assert granted([ticket("large", 4, reserves=True), ticket("small", 1)], {2, 3}) == {}


def test_only_devices_that_a_job_could_use_are_reserved_for_it():
    assert granted([ticket("left", 2, 0b0011, reserves=True), ticket("any", 1)], {1, 3}) == {"any": [3]}


def test_nothing_is_reserved_for_a_job_that_needs_a_gpu_in_use_outside_the_queue():
    assert granted([ticket("large", 4, reserves=True), ticket("small", 1)], {1, 2, 3}, {0}) == {"small": [1]}


TICKETS = st.lists(st.tuples(st.integers(1, 4), st.integers(1, ALL), st.booleans()), max_size=12)


@given(TICKETS, st.sets(st.integers(0, 3)))
def test_each_free_device_goes_to_at_most_one_ticket_that_may_use_it(shapes, free):
    given_out = turns([ticket(str(index), *shape) for index, shape in enumerate(shapes)], free)
    taken = [position for turn in given_out for position in turn.positions]
    assert len(taken) == len(set(taken))
    for turn in given_out:
        assert len(turn.positions) == turn.ticket.count
        assert set(turn.positions) <= free & turn.ticket.positions


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 9)), min_size=60, max_size=90))
def test_the_first_in_the_queue_is_passed_a_bounded_number_of_times(jobs):
    waiting = [ticket(str(index), count) for index, (count, _) in enumerate(jobs)]
    busy_until, passes, now = dict.fromkeys(range(4), 0), dict.fromkeys((each.id for each in waiting), 0), 0
    while waiting:
        for turn in turns(waiting, {position for position, end in busy_until.items() if end <= now}):
            waiting = [each for each in waiting if each.id != turn.ticket.id]
            busy_until |= dict.fromkeys(turn.positions, now + jobs[int(turn.ticket.id)][1])
            if turn.passes:
                passes[turn.passes.id] += 1
        waiting = [each._replace(reserves=must_reserve(each, passes[each.id], 0)) for each in waiting]
        now += 1
        assert now < 1000
    assert max(passes.values()) <= 24 + 2  # Those that start at one moment all pass.


@pytest.mark.skipif(sys.platform != "linux", reason="abstract sockets are Linux's")
@given(st.lists(st.tuples(st.sampled_from([b"wait/", b"hold/", b"name/", b""]), st.binary(max_size=80)), max_size=5))
def test_a_ticket_is_read_back_whatever_else_has_been_bound(names):
    own = Ticket(board.new_id(), f"pool{os.getpid()}", -1_000_000, 2**52, 64, 2**64 - 1, True)
    with contextlib.ExitStack() as sockets:
        for kind, rest in names:
            other = sockets.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            with contextlib.suppress(OSError):
                other.bind(b"\0" + board._PREFIX.encode() + kind + b"1/x/" + rest)
        sockets.enter_context(board.post_ticket(own))
        sockets.enter_context(board.post_owner(own.id, "\u4e16 a/b" * 40))
        seen = Board()
    assert seen.tickets(own.pool) == [own]
    assert seen.owners[own.id].run.startswith("\u4e16 a/b")
    assert Board().tickets(own.pool) == []
