"""A sweep as several jobs, in a simulation. `tests/backends/test_slurm_sweeps.py` has the real Slurm."""

import json
import shutil
from collections import Counter

import pytest

from clusters.simulated import Simulation, submit_to_nowhere
from hostler._core.backends.base import backend_for
from hostler._core.errors import UsageError
from hostler._core.job.job import Job
from hostler._core.job.settings import Settings
from hostler._core.job.target import Target
from hostler._core.options.fields import pick
from hostler._core.store.folder import Folder
from hostler._core.store.lock import require_locks_across_hosts
from hostler._core.store.state import read_status
from hostler._core.sweep.jobs.journal import SharedJournal
from hostler._core.sweep.settings import SweepLimits
from hostler._core.sweep.slots import sweep_request

# The options and spaces of each kind of sweep, and how many points it has.
KINDS = {
    "grid": ("--sampler=grid", "x=1..12", 12),
    "pruned seeds": ("--sampler=tpe --pruner=median --seeds=2 --enqueue=x=0.5 --keep-best=1", "x=0.0..1.0", 14),
    "finalists": ("--sampler=random --seeds=3 --finalists=2 --metric=loss", "x=0.0..1.0", 8),
    "tasks": ("--sampler=qmc --across=data", "x=0.0..1.0 data=a,b", 6),
}
OTHER_KINDS = {
    "cmaes halving": ("--sampler=cmaes --pruner=halving", "x=0.0..1.0 data=0.0..1.0", 16),
    "gp hyperband": ("--sampler=gp --pruner=hyperband", "x=0.0..1.0", 14),
    "auto": ("--pruner=auto", "x=0.0..1.0", 16),
    "ablation": ("--sampler=ablation", "x=1,2,3,4,5", 5),
}
WITH_A_TARGET = """
program: train.py
method: random
metric: {name: loss, goal: minimize, target: 0.2}
parameters: {x: {min: 0.0, max: 1.0}}
"""


@pytest.fixture(scope="module")
def new_sweep(tmp_path_factory):
    """Gives the folder of a sweep with `-j 4` that has not begun."""
    top = tmp_path_factory.mktemp("sweeps")
    (top / "train.py").write_text("def fit(x, data=None): ...")
    (top / "sweep.yaml").write_text(WITH_A_TARGET)

    def arguments_of(kind):
        if kind == "target":
            return "--seeds=2", "--finalists=1", "--trials=100", "sweep.yaml"
        options, spaces, points = (KINDS | OTHER_KINDS)[kind]
        trials = [] if kind in ("grid", "ablation") else [f"--trials={points}"]
        return *options.split(), *trials, "train.py:fit", *spaces.split()

    def make(kind):
        if not (first := top / "runs" / kind.split()[0]).exists():
            submit_to_nowhere(top, first.name, "-j4", *arguments_of(kind))
        return shutil.copytree(first, tmp_path_factory.mktemp("runs") / "a")

    return make


def events_of(world, kind):
    lines = (line for line in world.folder.events.read_text().splitlines() if line.endswith("}"))
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def play(path, kind, seed, longest_draw=0.002):
    world = Simulation(path, gpus=3 + seed % 3, seed=seed, slots=1 + seed % 2, restarts=100)
    world.kills_at_a_write, world.longest_draw = 0.02, longest_draw
    world.later(1, lambda: world.strike(every=5))
    state = world.run(first_jobs=4)
    assert (state.status, len(events_of(world, "ended"))) == ("succeeded", 1), world.said
    assert [outcome.status for outcome in world.outcomes if outcome.status != "pending"] == ["succeeded"]
    assert sorted(event["number"] for event in events_of(world, "trial-ended")) == list(range(len(state.entries)))
    points = state.points()
    assert len({point.record["params"]["x"] for point in points}) == len(points) == (KINDS | OTHER_KINDS)[kind][2]
    assert not any(result.missing for result in state.results())
    for number, entry in state.entries.items():
        assert entry.status == read_status(state.folder_of(number))
        assert entry.status == "pruned" or entry.values == [pytest.approx(entry.record["params"]["x"])]
    if kind == "finalists":
        best = sorted(point.record["params"]["x"] for point in points)[:2]
        finalists = Counter(each.record["params"]["x"] for each in state.entries.values() if "finalist" in each.record)
        assert finalists == dict.fromkeys(best, 3)
    return world


@pytest.mark.parametrize(
    "kind", ["grid", "pruned seeds", *(pytest.param(each, marks=pytest.mark.slow) for each in ("finalists", "tasks"))]
)
def test_each_trial_ends_once_whenever_jobs_die(new_sweep, kind):
    worlds = [play(new_sweep(kind), kind, seed) for seed in range(3)]
    assert any(event["cause"] == "lost" for world in worlds for event in events_of(world, "job-left"))


@pytest.mark.slow
@pytest.mark.stress
@pytest.mark.parametrize("kind", KINDS)
def test_each_trial_ends_once_under_many_more_seeds(new_sweep, kind):
    for seed in range(3, 150):
        print("seed", seed)
        play(new_sweep(kind), kind, seed, longest_draw=2 if seed % 4 > 1 else 0.002)


@pytest.mark.slow
@pytest.mark.release
@pytest.mark.parametrize("kind", OTHER_KINDS)
def test_every_sampler_and_pruner_outlives_its_jobs(new_sweep, kind):
    for seed in range(2):
        play(new_sweep(kind), kind, seed, longest_draw=1)


def test_a_search_that_reaches_its_target_waits_for_another_jobs_draw(new_sweep):
    for seed in range(4):
        world = Simulation(new_sweep("target"), gpus=4, seed=seed, steps=1, step_seconds=0.5)
        world.longest_draw = 3
        state = world.run(first_jobs=4)
        assert (state.status, list(state.counts())) == ("succeeded", ["succeeded"])
        best = min(state.points(), key=lambda point: point.record["params"]["x"]).record["params"]["x"]
        finalists = [each.record["params"]["x"] for each in state.entries.values() if "finalist" in each.record]
        assert finalists == [best] * 2
        asked = [event["record"] for event in events_of(world, "trial-asked")]
        assert "finalist" in asked[-1]


def test_the_pruner_learns_from_trials_of_all_jobs(new_sweep):
    world = Simulation(new_sweep("pruned seeds"), gpus=4)
    assert world.run(first_jobs=4).counts().get("pruned")
    assert [event["name"] for event in events_of(world, "pruning-metric")] == ["loss"]


def test_no_more_than_j_trials_run_and_no_job_is_idle_for_long(new_sweep):
    world = Simulation(new_sweep("grid"), gpus=10, slots=3, step_seconds=20)
    assert world.run(first_jobs=6).counts() == {"succeeded": 12}
    assert world.most_at_once == 4
    last = {event["member"]: event["time"] for event in events_of(world, "job-joined")}
    members = {event["number"]: event["member"] for event in events_of(world, "trial-started")}
    last |= {members[event["number"]]: event["time"] for event in events_of(world, "trial-ended")}
    assert max(event["time"] - last[event["member"]] for event in events_of(world, "job-left")) < 2


def test_a_quiet_sweep_asks_the_scheduler_once_a_minute(new_sweep):
    world = Simulation(new_sweep("grid"), gpus=4, step_seconds=60)
    world.run(first_jobs=4)
    assert world.counts["squeue"] < (world.now - world.began) / 60 + 15
    assert (world.counts["sbatch"], world.counts["jobs"]) == (4, 4)


@pytest.mark.parametrize("limit", [2, 4])
def test_under_a_limit_on_submitted_jobs_one_is_a_spare(new_sweep, limit):
    world = Simulation(new_sweep("grid"), gpus=4, submit_limit=limit)
    world.later(8, lambda: [job.die() for job in world.jobs.values()])
    assert world.run(first_jobs=4).counts() == {"succeeded": 12}
    assert any("job submit limit" in line for line in world.said)


@pytest.mark.parametrize(("how", "advice"), [("warn", "raise --wall-time"), ("die", "has lost 10 jobs in a row")])
def test_a_trial_that_never_saves_is_not_started_for_ever(new_sweep, how, advice):
    world = Simulation(new_sweep("grid"), gpus=1, steps=10**6)
    world.saves = False

    def end_the_job():
        for job in set(world.alive.values()):
            getattr(job, how)()
        world.later(10, end_the_job)

    world.later(10, end_the_job)
    state = world.run(first_jobs=4)
    assert (state.status, advice in state.error["message"]) == ("failed", True)


def test_a_reader_waits_for_a_line_that_has_not_arrived_in_full(tmp_path):
    (tmp_path / ".jobs").mkdir()
    journal, line = SharedJournal(Folder(tmp_path, "a")), b'{"event": "waiting", "time": 1, "reason": "x"}\n'
    (tmp_path / "events.jsonl").write_bytes(line + b"\0" * 9 + line[9:] + line)
    assert len(journal.new_events()) == 1
    (tmp_path / "events.jsonl").write_bytes(line * 3 + line[:-1])
    assert len(journal.new_events()) == 2
    with journal.turn() as events:  # Its writer has died, and the next one's newline will make it count.
        assert len(events) == 1
        journal.write({"event": "detached"})
    assert (journal.new_events(), len(SharedJournal(journal.folder).new_events())) == ([], 5)


@pytest.mark.parametrize("option", ["localflock", "local_lock=all", "nolock"])
def test_a_file_system_whose_locks_stay_on_one_host_is_refused(tmp_path, option):
    mounts = tmp_path / "mounts"
    inner = f"s:/a {tmp_path}/a\\040b nfs rw,{option} 0 0\ns:/b {tmp_path}/a\\040b/c nfs rw,local_lock=none 0 0\n"
    mounts.write_text(f"/dev/sda / ext4 rw 0 0\n{inner}")
    for path in ("a", "a b/c/runs"):
        require_locks_across_hosts(tmp_path / path, mounts)
    with pytest.raises(UsageError, match=f"is mounted with {option}"):
        require_locks_across_hosts(tmp_path / "a b/runs", mounts)


@pytest.mark.parametrize(
    ("options", "jobs", "nodes", "gpus"),
    [
        ({"gpus_per_trial": 1}, None, 1, 1),
        ({"parallel": 4, "nodes": 2, "gpus_per_trial": 2}, None, 2, 4),
        ({"parallel": 3, "gpus_per_trial": 2}, 3, 1, 2),
        ({"parallel": 8, "gpus_per_trial": 0.25}, 2, 1, 1),
        ({"parallel": 5, "gpus_per_node": 4}, 2, 1, 4),
        ({"parallel": 3, "workers": 4, "gpus_per_node": 2}, 3, 2, 2),
        ({"parallel": 3, "workers": 2}, 3, 1, None),
    ],
)
def test_a_job_asks_for_the_gpus_of_its_trials(tmp_path, monkeypatch, options, jobs, nodes, gpus):
    monkeypatch.delenv("SLURM_JOB_NODELIST", raising=False)
    settings = Settings(on="slurm", workers=options.get("workers"), backend_options=options)
    request = sweep_request(Job(Target("file", "a.py"), settings), pick(SweepLimits, options), tmp_path)
    described = backend_for(request).scheduler().describe(Folder(tmp_path / "a", "a"), {})
    asked = [each for each in described["command"] if each.startswith(("--nodes", "--gpus"))]
    assert described.get("jobs") == jobs
    assert asked == [f"--nodes={nodes}", *([f"--gpus-per-node={gpus}"] if gpus else [])]


def test_a_dry_run_shows_the_slots_of_all_jobs(project):
    project.write("train.py", "def fit(x): ...")
    shown = project.json("sweep", "--dry-run", "--on=slurm", "-j3", "--gpus-per-trial=2", "train.py:fit", "x=1,2")
    assert (shown["slots"], shown["request"]["jobs"]) == ([["0", "1"]] * 3, 3)
