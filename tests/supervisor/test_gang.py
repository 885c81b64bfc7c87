"""The gang's state machine, with scripted agents whose messages arrive in seeded random orders."""

import random
import signal
from collections import deque

import pytest

from hostler._core.cluster.event_loop import Timer
from hostler._core.cluster.failures import Failure
from hostler._core.job.hosts import Host
from hostler._core.job.job import Job
from hostler._core.job.plan import plan
from hostler._core.job.settings import Settings
from hostler._core.job.target import Target
from hostler._core.protocol import messages
from hostler._core.protocol.endings import TIME_LIMIT
from hostler._core.supervisor.gang import Gang, Phase

SEEDS = range(200)
# What a worker's code does if nothing ends it first.
RETURNS, RAISES, CRASHES, LOSES_PEER = "returns", "raises", "crashes", "loses its peer"
WAITS = "waits until it is interrupted"
POLLS = "calls should_stop until that is true"
HANGS = "ends only when it is killed"
NEVER_JOINS, WAITS_TO_JOIN = "never joins", "waits for the others to join"


def raised(rank, kind, text=""):
    error = {"type": kind, "message": text, "traceback": "", "usage": False, "explained": False}
    return messages.TargetRaised(rank=rank, error=error, status=1)


class World:
    """Agents, workers and a clock. Each connection keeps its order; all else is shuffled.

    Time passes only when nothing else can happen, as timers are far slower than messages.
    """

    def __init__(self, seed, script, strategy="off"):
        """`script` is given the plan's workers and a generator, and returns what each rank does."""
        self.random = random.Random(seed)
        hosts = [Host(f"h{index}", self.random.randint(1, 3)) for index in range(self.random.randint(2, 4))]
        self.plan = plan(Job(Target("file", "train.py"), Settings(strategy=strategy)), 0, hosts)
        self.behaviour = script(self.plan.workers, self.random)
        self.to_agent = [deque() for _ in hosts]
        self.to_gang = [deque() for _ in hosts]
        self.now, self.timers, self.surprises = 0, [], []
        self.running, self.lost, self.held = set(), set(), set()
        self.calls = dict.fromkeys(self.behaviour, 0)
        self.stop_at, self.stopped_at, self.killed = {}, {}, set()
        self.endings, self.starts, self.sent, self.grace_was_over = [], 0, [], False
        self.gang = Gang(7, self.plan, self, self)

    def call_later(self, seconds, callback):
        self.timers.append(Timer(self.now + seconds, callback))
        return self.timers[-1]

    def send(self, node, message):
        assert not self.endings, f"{message} came after the end"
        self.sent.append((node, message))
        self.to_agent[node].append(message)

    def start_workers(self, ports):
        assert ports == [[node] for node in range(len(self.to_agent))]
        self.starts += 1
        for queue in self.to_agent:
            queue.append("start")

    def on_failing(self):
        assert not self.endings

    def on_grace_over(self):
        self.grace_was_over = True

    def on_ended(self, failure):
        self.endings.append(failure)

    def lose(self, node):
        self.lost.add(node)
        self.running -= set(self.ranks_on(node))
        self.to_gang[node].append("lost")

    def ranks_on(self, node):
        return [worker.rank for worker in self.plan.workers if worker.node == node]

    def run(self, *surprises):
        """Play to the end, with each surprise at a random moment. Return the failure, having checked the basics."""
        self.gang.start()
        self.surprises = sorted(((self.random.randrange(40), index, act) for index, act in enumerate(surprises)))
        for step in range(20_000):
            if self.endings:
                break
            if self.surprises and self.surprises[0][0] <= step:
                self.surprises.pop(0)[2]()
            elif moves := self._moves():
                move, subject = self.random.choice(moves)
                move(subject)
            elif self.surprises:
                self.surprises.pop(0)[2]()
            else:
                timer = min(each for each in self.timers if each.callback)
                self.now, callback = timer.due, timer.callback
                timer.cancel()
                callback()
        [failure] = self.endings
        assert self.gang.phase is Phase.ENDED
        assert self.starts <= 1
        assert not self.running, "it ended with workers alive"
        assert not any(timer.callback for timer in self.timers)
        released = [node for node, message in self.sent if isinstance(message, messages.ReleaseGang)]
        assert released == list(range(len(self.to_agent)))
        # Whatever comes late changes nothing: `send` would object.
        self.gang.stop(TIME_LIMIT)
        self.gang.kill()
        self.gang.handle(0, messages.WorkerGone(rank=0))
        self.gang.on_node_lost(0, Failure(None, "HostLost", ""))
        assert self.endings == [failure]
        return failure

    def _moves(self):
        moves = [(self._agent_receives, n) for n, queue in enumerate(self.to_agent) if queue and n not in self.lost]
        moves += [(self._gang_receives, node) for node, queue in enumerate(self.to_gang) if queue]
        return moves + [(self._worker_acts, rank) for rank in sorted(self.running) if self._can_act(rank)]

    def _can_act(self, rank):
        if self.behaviour[rank] == POLLS:
            return rank not in self.held and (self.calls[rank] < 50 or rank in self.stop_at)
        return self.behaviour[rank] in (RETURNS, RAISES, CRASHES, LOSES_PEER)

    def _gang_receives(self, node):
        message = self.to_gang[node].popleft()
        if message == "lost":
            self.gang.on_node_lost(node, Failure(None, "HostLost", f"h{node} is lost"))
        else:
            self.gang.handle(node, message)

    def _worker_acts(self, rank):
        behaviour = self.behaviour[rank]
        if behaviour == POLLS:
            self.calls[rank] += 1
            if self.calls[rank] < self.stop_at.get(rank, 10**9):
                return
            self.stopped_at[rank] = self.calls[rank]
        if behaviour in (RETURNS, POLLS):
            self._exit(rank, 0, messages.TargetReturned(rank=rank, value=None, scores=[]))
        elif behaviour == CRASHES:
            self._exit(rank, -signal.SIGSEGV)
        elif behaviour == RAISES:
            self._exit(rank, 1, raised(rank, "ValueError"))
        else:
            self._exit(rank, 1, raised(rank, "RuntimeError", "Connection reset by peer"))

    def _exit(self, rank, status, *first):
        self.running.remove(rank)
        died = messages.WorkerDied(rank=rank, status=status, was_killed_by_us=rank in self.killed)
        self.to_gang[self.plan.workers[rank].node] += [*first, died, messages.WorkerGone(rank=rank)]

    def _interrupt(self, rank):
        if self.behaviour[rank] != HANGS:
            self._exit(rank, 130, raised(rank, "KeyboardInterrupt"))

    def _agent_receives(self, node):
        message, reply = self.to_agent[node].popleft(), self.to_gang[node].append
        running = [rank for rank in self.ranks_on(node) if rank in self.running]
        match message:
            case "start":
                self.running.update(self.ranks_on(node))
                for rank in self.ranks_on(node):
                    if self.behaviour[rank] == WAITS_TO_JOIN:
                        reply(messages.Joining(rank=rank))
            case messages.ReservePorts():
                reply(messages.PortsReserved(gang=7, ports=[node]))
            case messages.HoldStopCalls():
                self.held.update(running)
                reply(messages.StopCallsHeld(gang=7, calls=max((self.calls[rank] for rank in running), default=0)))
            case messages.StopAtCall():
                for rank in running:
                    self.held.discard(rank)
                    self.stop_at[rank] = message.call
                    if not self.calls[rank] and rank not in message.spare:
                        self._interrupt(rank)
            case messages.InterruptWorkers():
                for rank in set(running) & set(message.ranks):
                    self._interrupt(rank)
            case messages.KillWorkers():
                for rank in running:
                    if message.ranks is None or rank in message.ranks:
                        self.killed.add(rank)
                        self._exit(rank, -signal.SIGKILL)


def each_of(*behaviours):
    return lambda workers, generator: {worker.rank: generator.choice(behaviours) for worker in workers}


def one_and_the_rest(one, *others):
    """One random rank does the first, and each of the rest any of the others."""

    def script(workers, generator):
        return each_of(*others)(workers, generator) | {generator.choice(workers).rank: one}

    return script


def rank_that(world, behaviour):
    return next(rank for rank, own in world.behaviour.items() if own == behaviour)


def test_workers_that_all_return_succeed_without_being_signalled():
    for seed in SEEDS:
        world = World(seed, each_of(RETURNS))
        assert (world.run(), world.killed, world.now) == (None, set(), 0), seed


@pytest.mark.parametrize(("cause", "kind"), [(RAISES, "ValueError"), (CRASHES, "SIGSEGV")])
def test_the_cause_is_blamed_whenever_it_arrives_and_stuck_peers_are_killed(cause, kind):
    for seed in SEEDS:
        world = World(seed, one_and_the_rest(cause, LOSES_PEER, WAITS, HANGS, RETURNS, POLLS))
        failure = world.run()
        assert (failure.rank, failure.type) == (rank_that(world, cause), kind), seed
        assert world.killed == {rank for rank, own in world.behaviour.items() if own == HANGS}, seed
        assert world.now <= 3, seed


def test_a_stop_is_no_failure_and_reaches_all_ranks_at_the_same_call():
    compared = 0
    for seed in SEEDS:
        world = World(seed, each_of(POLLS, POLLS, WAITS, RETURNS))
        assert world.run(lambda world=world: world.gang.stop(TIME_LIMIT)) is None, seed
        assert len(set(world.stopped_at.values())) <= 1, seed
        assert (world.killed, world.grace_was_over) == (set(), False), seed
        compared += len(world.stopped_at) > 1
    assert compared > 20


def test_a_worker_that_ignores_a_stop_is_killed_after_the_grace_and_not_before():
    started = 0
    for seed in SEEDS:
        world = World(seed, one_and_the_rest(HANGS, POLLS, WAITS))
        assert world.run(lambda world=world: world.gang.stop(TIME_LIMIT)) is None, seed
        if world.starts:
            started += 1
            assert (world.killed, world.now, world.grace_was_over) == ({rank_that(world, HANGS)}, 30, True), seed
    assert 100 < started < len(SEEDS)  # Some stops came before the workers had started.


def test_a_reply_that_waits_for_a_stop_goes_out_only_after_every_node_was_told():
    def stop_and_wait(world, told):
        world.gang.stop(TIME_LIMIT)
        stops = lambda: sum(isinstance(message, messages.StopAtCall) for _, message in world.sent)  # noqa: E731
        world.gang.once_stop_is_set(lambda: told.append(stops()))

    for seed in SEEDS:
        world, told = World(seed, each_of(POLLS)), []
        world.run(lambda world=world, told=told: stop_and_wait(world, told))
        assert told == [len(world.to_agent)] or not (world.starts or told), seed


def test_a_lost_host_fails_the_gang_at_any_moment():
    for seed in SEEDS:
        world = World(seed, each_of(WAITS, HANGS, POLLS))
        assert world.run(lambda world=world: world.lose(1)).message == "h1 is lost", seed


def test_servers_are_killed_only_once_the_chief_is_gone():
    def script(workers, _generator):
        return {worker.rank: HANGS if worker.serves else RETURNS for worker in workers}

    for seed in SEEDS:
        world = World(seed, script, strategy="parameter-server")
        assert (world.run(), world.now) == (None, 0), seed
        assert world.killed == set(range(1, len(world.plan.workers))), seed


def test_a_rank_that_never_joins_is_named():
    for seed in SEEDS:
        world = World(seed, one_and_the_rest(NEVER_JOINS, WAITS_TO_JOIN))
        failure = world.run()
        assert (failure.type, failure.rank, world.now) == ("StartTimeout", rank_that(world, NEVER_JOINS), 300), seed


def test_whatever_happens_the_gang_ends_once_and_succeeds_only_if_asked_to_stop_or_all_returned():
    for seed in range(1000):
        world = World(seed, each_of(RETURNS, RETURNS, RAISES, CRASHES, LOSES_PEER, WAITS, POLLS, HANGS))
        stops = []

        def stop(world=world, stops=stops):
            stops.append(True)
            world.gang.stop(TIME_LIMIT)

        losses = [lambda world=world, node=node: world.lose(node) for node in range(seed % 3)]
        if world.run(stop, *losses) is None:
            assert stops or set(world.behaviour.values()) == {RETURNS}, seed
