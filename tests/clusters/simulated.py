"""A sweep's jobs in one thread, on a clock that jumps from event to event.

The loops, the keeper, the journal, its locks and Optuna are the real ones. Slurm and the trials' processes are models.
"""

import heapq
import itertools
import random
import subprocess
import time
from collections import Counter, deque
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

from hostler._core.backends.slurm.sweep_jobs import SweepScheduler
from hostler._core.cluster.event_loop import Timer
from hostler._core.errors import UsageError
from hostler._core.job.job import Job
from hostler._core.protocol.endings import WALL_TIME, Stop
from hostler._core.store import lock
from hostler._core.store.events import append_event
from hostler._core.store.folder import Folder
from hostler._core.supervisor.metrics import Metrics
from hostler._core.sweep.jobs.journal import SharedJournal
from hostler._core.sweep.jobs.workload import SweepJobWorkload
from hostler._core.sweep.journal import read_sweep
from hostler._core.sweep.settings import SweepLimits
from hostler._core.sweep.spec import stored_spec
from hostler._core.workload.controller import Outcome, end_status
from support import HOSTLER


def submit_to_nowhere(top, name, *words):
    """Return the folder of a new sweep, whose jobs an `sbatch` that does nothing has taken."""
    (top / "sbatch").write_text("#!/bin/sh\necho 1")
    (top / "sbatch").chmod(0o755)
    command = [HOSTLER, "sweep", f"--name={name}", "--on=slurm", "--detach", "--seed=1", *words]
    subprocess.run(command, cwd=top, env={"PATH": top}, check=True, capture_output=True)
    (top / "runs" / name / "queue.json").unlink()
    return top / "runs" / name


class Killed(BaseException):
    """The job's launcher dies here."""


class LockIsHeld(BaseException):
    """A thread would wait here."""


class Simulation:
    """A cluster of `gpus` that runs the sweep in a folder. A trial takes `steps`, and its score is its `x`."""

    def __init__(self, path, *, gpus, seed=0, slots=1, steps=3, step_seconds=1.0, submit_limit=10**6, restarts=0):
        self.folder, self.chance = Folder(path, path.name), random.Random(seed)
        self.gpus, self.slots, self.submit_limit, self.restarts = gpus, slots, submit_limit, restarts
        self.steps, self.step_seconds, self.saves = steps, step_seconds, True
        self.now = self.began = time.time()
        self.jobs = {}  # Those that are not over, by id.
        self.current = None
        self.saved, self.alive = Counter(), {}  # By trial: its step, and the job that has processes of it.
        self.kills_at_a_write = 0.0  # The chance of one.
        self.longest_draw = 0.002
        self.counts, self.cpu = Counter(), Counter()
        self.said, self.outcomes, self.most_at_once = [], [], 0
        self._agenda, self._order, self._ids = [], itertools.count(), itertools.count(1)

    def run(self, first_jobs):
        """Return the sweep's state when no job is left."""
        (self.folder.path / ".jobs").mkdir(exist_ok=True)
        with ExitStack() as patches:
            for name, stand_in in self._stand_ins().items():
                patches.enter_context(mock.patch(name, stand_in))
            append_event(self.folder.events, {"event": "submitted", "backend": "slurm", "id": "a"})
            self.submit_one()
            SimulatedJob(self, "login").submit_quietly(first_jobs - 1)
            while self.jobs:
                self.now, _, job, callback = heapq.heappop(self._agenda)
                assert self.now < self.began + 10**5, "it does not end"
                if job is None:
                    callback()
                elif job.is_alive:
                    job.call(callback)
        return read_sweep(self.folder)

    def later(self, seconds, callback, job=None):
        heapq.heappush(self._agenda, (self.now + seconds, next(self._order), job, callback))

    def strike(self, every):
        """From now on, end one job or all of them about this often, in one of the ways that Slurm has."""
        running = [job for job in self.jobs.values() if job.phase == "running"]
        if running and self.has_a_spare:
            how = self.chance.choice(["die", "terminate", "warn"])
            for job in running if self.chance.random() < 0.25 else [self.chance.choice(running)]:
                getattr(job, how)()
        self.later(self.chance.expovariate(1 / every), lambda: self.strike(every))

    @property
    def has_a_spare(self):
        return any(job.phase == "spare" for job in self.jobs.values())

    def submit_one(self, _folder=None, _name=None, _variables=None, option=""):
        self.counts["sbatch"] += 1
        size = int(option.rpartition("-")[2]) + 1 if "array" in option else 1
        if len(self.jobs) + size > self.submit_limit:
            raise UsageError("job submit limit")
        for job in (SimulatedJob(self, str(next(self._ids))) for _ in range(size)):
            job.phase, self.jobs[job.own_id] = "spare" if "singleton" in option else "pending", job
        self.later(1, self.schedule)

    def schedule(self):
        holding = sum(job.phase in ("running", "ending") for job in self.jobs.values())
        for place, job in enumerate(self.jobs.values()):
            if job.phase == "spare" and not place and not any(each.phase == "running" for each in self.jobs.values()):
                job.phase = "pending"
            if job.phase == "pending" and holding < self.gpus:
                job.phase, job.is_alive, holding = "running", True, holding + 1
                self.counts["jobs"] += 1
                self.later(self.chance.uniform(0.5, 2), job.start, job)

    def _stand_ins(self):
        wait_for, write, turn = lock.wait_for, SharedJournal.write, SharedJournal.turn

        def wait_for_or_retry(path, **options):
            if lock.is_held(path):
                raise LockIsHeld
            self.current.locks.append(held := wait_for(path, **options))
            return held

        def write_or_die(journal, event):
            if self.has_a_spare and self.chance.random() < self.kills_at_a_write:
                with self.folder.events.open("a") as file:
                    file.write(self.chance.choice(["", '{"event": "trial-']))
                raise Killed
            return write(journal, event)

        def timed_turn(journal):
            stack, began = ExitStack(), time.process_time()
            self.counts["turns"] += 1
            stack.callback(lambda: self.cpu.update(turns=time.process_time() - began))
            return Entered(stack, stack.enter_context(turn(journal)))

        def open_trial(folder, *_):
            folder.path.mkdir(exist_ok=True)
            self.current.locks.append(held := folder.take_lock())
            folder.write_record({"kind": "trial", "created": self.now})
            return held

        def submit(queue, *task):
            self.current.add_task(queue, task)

        return {
            "time.time": lambda: self.now,
            "time.monotonic": lambda: self.now,
            "hostler._core.store.lock.wait_for": wait_for_or_retry,
            "hostler._core.cluster.event_loop.TaskQueue.submit": submit,
            "hostler._core.sweep.jobs.journal.SharedJournal.write": write_or_die,
            "hostler._core.sweep.jobs.journal.SharedJournal.turn": timed_turn,
            "hostler._core.sweep.loop.open_trial": open_trial,
            "hostler._core.sweep.loop.with_time_left": lambda spec, _: spec,
            "hostler._core.sweep.loop.trial_spec": lambda *given: SimpleNamespace(allocations=[], record=given[3]),
            "hostler._core.sweep.loop.Supervisor": lambda *given: SimulatedTrial(self.current, *given[1:3], given[-1]),
        }


class Entered:
    def __init__(self, stack, value):
        self._stack, self._value = stack, value

    def __enter__(self):
        return self._value

    def __exit__(self, *error):
        return self._stack.__exit__(*error)


class SimulatedJob:
    """A job. To its launcher it is the event loop, the display and the `JobGroup`."""

    def __init__(self, world, own_id):
        self.world, self.own_id, self.phase, self.is_alive = world, own_id, "pending", False
        self.locks, self.controller, self._stack, self._tasks = [], None, ExitStack(), {}

    def start(self):
        world, record = self.world, self.world.folder.record()
        job = Job.from_json(record["job"]).with_settings(restarts=world.restarts)
        workload = SweepJobWorkload(job, stored_spec(world.folder), SweepLimits(**record["budget"]), self)
        slot = SimpleNamespace(nodes=[], plan=SimpleNamespace(notes=[]))
        workload._prepare_slots = lambda *_: [slot] * world.slots
        prepared = SimpleNamespace(job=job, environment={})
        cluster = SimpleNamespace(loop=self, agents=None, nodes=[], prepared=prepared)
        context = SimpleNamespace(job_group=self)
        self.controller = self._stack.enter_context(workload.controller(context, cluster, world.folder))
        self.controller.start()

    def call(self, callback):
        self.world.current, began = self, time.process_time()
        try:
            callback()
        except Killed:
            self.die()
        self.world.cpu["launchers"] += time.process_time() - began
        if self.is_alive and self.controller and self.controller.has_ended:
            self.world.outcomes.append(self.controller.outcome)
            self.die()

    def die(self):
        """Its locks are free at once. Its workers, and its place in Slurm, last a little longer."""
        if self.is_alive:
            self.is_alive, self.phase = False, "ending"
            if self.controller:
                self.controller._close()
            self._stack.close()
            for held in self.locks:
                held.release()
            self.world.later(self.world.chance.uniform(0.1, 4), self._vanish)

    def terminate(self):
        self.phase = "ending"
        self._signal(Stop.by_signal(15))

    def warn(self):
        self._signal(WALL_TIME)

    def _signal(self, stop):
        if self.controller:
            self.post(lambda: self.controller.stop(stop))
        else:
            self.die()

    def _vanish(self):
        self.world.alive = {trial: job for trial, job in self.world.alive.items() if job is not self}
        del self.world.jobs[self.own_id]
        self.world.schedule()

    # The event loop, and its `TaskQueue`s.

    def post(self, callback):
        self.world.later(0, callback, self)

    def call_later(self, seconds, callback):
        timer = Timer(self.world.now + seconds, callback)
        self.world.later(seconds, timer.fire, self)
        return timer

    def add_task(self, queue, task):
        tasks = self._tasks.setdefault(queue, deque())
        tasks.append(task)
        if len(tasks) == 1:
            self.call_later(self.world.chance.uniform(0, 0.01), lambda: self._work(tasks))

    def _work(self, tasks):
        work, then, on_error = (*tasks[0], None, None)[:3]
        began = time.process_time()
        try:
            result = work()
        except LockIsHeld:
            self.call_later(0.02, lambda: self._work(tasks))
            return
        except UsageError as error:
            result, then = error, on_error
        name = getattr(work, "__name__", "other")
        self.world.cpu[name] += time.process_time() - began

        def finish():
            tasks.popleft()
            if tasks:
                self.post(lambda: self._work(tasks))
            if then:
                then(result)

        self.call_later(self.world.chance.uniform(0, self.world.longest_draw if name == "ask" else 0.002), finish)

    # The `JobGroup`.

    def phases(self):
        self.world.counts["squeue"] += 1
        return {own_id: job.phase for own_id, job in self.world.jobs.items()}

    def submit(self, count, spares):
        SweepScheduler.submit_more(self.world, None, "", {}, count, spares)

    def submit_quietly(self, count):
        try:
            self.submit(count, 0)
        except UsageError:
            return

    def withdraw(self, ids=None):
        self.world.counts["scancel"] += 1
        for own_id in list(self.world.jobs) if ids is None else ids:
            if own_id in self.world.jobs and self.world.jobs[own_id].phase in ("pending", "spare"):
                del self.world.jobs[own_id]
        self.world.later(1, self.world.schedule)

    # The `Display`.

    def say(self, text):
        self.world.said.append(text)

    def refresh(self, *_):
        pass

    trial_ended = close = refresh


class SimulatedTrial:
    """Stands in for a `Supervisor`. It saves and logs at each step."""

    def __init__(self, job, folder, spec, observer):
        self.job, self.world, self.folder, self.observer = job, job.world, folder, observer
        self.x, self.stop_request = float(spec.record["params"]["x"]), None
        self.files = SimpleNamespace(inputs_from_trials=(), databases_apart=(), has_seen_another_trial=False)

    def start(self):
        self.job.post(self._start_workers)  # A real one first waits for its ports.

    def _start_workers(self):
        world, name = self.world, self.folder.name
        assert name not in world.alive, f"{name} runs twice"
        world.alive[name] = self.job
        world.most_at_once = max(world.most_at_once, len(world.alive))
        append_event(self.folder.events, {"event": "launched", "host": "", "pid": 0})
        self._next_step()

    def stop(self, request):
        self.stop_request = self.stop_request or request

    def _next_step(self):
        seconds = self.world.step_seconds * self.world.chance.uniform(0.5, 1.5)
        self.job.call_later(seconds, lambda: self._step(seconds))

    def _step(self, seconds):
        world, name = self.world, self.folder.name
        world.counts["seconds of steps"] += seconds
        if not self.stop_request and world.saved[name] < world.steps:
            world.saved[name] += 1
            if world.saves:
                append_event(self.folder.events, {"event": "checkpoint", "step": world.saved[name]})
            values = {"other": -self.x, "loss": self.x + world.steps - world.saved[name]}
            append_event(
                self.folder.events, {"event": "metrics", "rank": 0, "step": world.saved[name], "values": values}
            )
            self.observer.on_metrics(Metrics(0, world.saved[name], values, "logged"))
        if world.saved[name] < world.steps and not self.stop_request:
            self._next_step()
            return
        del world.alive[name]
        stop = self.stop_request
        outcome = Outcome(end_status(stop, None), stop, None, True, self.x, [self.x], seconds)
        append_event(self.folder.events, self.observer.conclude(outcome).event())
        self.observer.on_end()
