"""`--seeds` and `--finalists`: the planner and the commands."""

import csv
import io
import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hostler
from hostler._core.store.folder import Folder
from hostler._core.sweep.journal import SweepState
from hostler._core.sweep.planner import Planner
from hostler._core.sweep.points import JournalEntry, Seeds

# "lucky" has the best single trial, and the worse mean.
NOISY = """
    import hostler
    SCORES = {"steady": [1.0, 1.1, 0.9, 1.0], "lucky": [0.1, 3.0, 2.9, 3.1], "close": [0.95, 1.4, 0.8, 1.0]}

    def fit(opt: str):
        return SCORES.get(opt, [0.01])[hostler.context().seed]
"""


@given(st.integers(1, 3), st.sampled_from([None, 1, 2]), st.booleans(), st.integers(1, 5), st.randoms())
def test_whatever_the_order_and_the_resumes_each_seed_runs_once(count, finalists, prunes, points, chance):
    seeds = Seeds(count, finalists, 7)
    state = SweepState(Folder(Path("s"), "s"), "running", ["minimize"], seeds)
    planner, beaten = Planner(state, prunes, keep_best=1), set()

    def journal(entries):
        for entry in entries:
            assert entry.record["number"] == len(state.entries)
            state.entries[entry.record["number"]] = JournalEntry(entry.record)

    while True:
        if chance.random() < 0.2:
            planner = Planner(state, prunes, keep_best=1)
        journal(planner.missing_trials())
        if (drawn := planner.points_drawn) < points and (planner.is_idle or chance.random() < 0.5):
            journal(planner.add_point({"number": drawn, "params": {"x": drawn}}))
        elif planner.is_idle:
            journal(planner.final_trials())
        if not planner.unfinished():
            break
        number = chance.choice(planner.unfinished()).record["number"]
        status = chance.choice(["succeeded"] * 4 + ["failed"] + ["pruned"] * (prunes and planner.is_searching(number)))
        ending = {"event": "trial-ended", "number": number, "status": status, "error": None, "reason": None}
        ending |= {"values": [chance.random()] if status == "succeeded" else None, "seconds": 1}
        state.take(ending)
        planner.end_trial(ending)
        beaten |= {entry.record["number"] for entry in planner.take_beaten()}

    results = state.results()
    for result in results:
        given_seeds = [entry.record["seed"] for entry in result.entries.values()]
        assert given_seeds == ([7] if result.is_pruned else seeds.of_stage(result.is_final))
    searched = sorted((each for each in results if each.means and not each.is_final), key=lambda each: each.means)
    assert {each.point for each in results if each.is_final} == {each.point for each in searched[: finalists or 0]}
    assert planner.trials_in_all(points) == len(state.entries)
    assert not beaten & state.leaders(1).keys()


def test_points_are_ranked_by_their_means_and_a_failed_seed_ranks_last(project):
    project.write("t.py", NOISY)
    summary = project.json("sweep", "--name=s", "--seeds=3", "-j2", "t.py:fit", "opt=lucky,fragile,steady")
    assert [(each["params"]["opt"], each["n"]) for each in summary["points"]] == [
        ("steady", 3),
        ("lucky", 3),
        ("fragile", 1),
    ]
    first = summary["points"][0]
    assert (first["low"], first["mean"], first["high"]) == pytest.approx((0.7516, 1, 1.2484), abs=1e-4)
    assert first["labels"] == ["s/0006", "s/0007", "s/0008"]
    assert (summary["best"]["label"], summary["best"]["value"]) == ("s/0006", first["mean"])
    assert [trial["seed"] for trial in summary["trials"]] == [0, 1, 2] * 3
    assert "opt=fragile has a better mean, but a seed of it failed" in project.hostler("show", "s").stdout
    assert summary["best_is_ahead"] is False
    rows = list(csv.DictReader(io.StringIO(project.hostler("show", "s", "--csv").stdout)))
    assert (rows[7]["seed"], rows[7]["value"], float(rows[7]["mean"]), rows[7]["n"]) == ("1", "1.1", first["mean"], "3")


@pytest.mark.parametrize(("other", "words"), [("close", "cannot be told from"), ("lucky", "is ahead of")])
def test_it_says_whether_the_best_can_be_told_from_the_runner_up(project, other, words):
    project.write("t.py", NOISY)
    said = project.hostler("sweep", "--seeds=3", "--seed=1", "t.py:fit", f"opt=steady,{other}").stderr
    assert f"The best {words} the runner-up (opt={other})" in said


def test_a_finalists_figure_leaves_out_the_seed_of_the_search(project, monkeypatch):
    project.write("t.py", NOISY)
    monkeypatch.chdir(project.path)
    sweep = hostler.sweep("t.py:fit", {"opt": ["lucky", "steady", "close"]}, seeds=3, finalists=2)
    assert [(each.params["opt"], each.n) for each in sweep.points] == [("close", 3), ("lucky", 3), ("steady", 1)]
    assert (sweep.best.value, sweep.best.seed, len(sweep.trials)) == (pytest.approx(3.2 / 3), 1, 9)
    assert len(sweep.study.trials) == 3


def test_a_script_gets_its_seed_from_one_template_and_the_printed_command_repeats_it(project):
    project.write("s.py", "import os, random, sys\nprint(sys.argv[2], os.getppid(), hash('a'), 'v:', random.random())")
    summary = project.json(
        "sweep", "--name=s", "--seeds=2", "--seed=5", "--metric=v", "s.py", "x=1,2", "--s={hostler.seed}"
    )
    lines = [project.hostler("logs", trial["label"]).stdout.split() for trial in summary["trials"]]
    assert [line[0] for line in lines] == ["--s=5", "--s=6"] * 2
    assert len({line[1] for line in lines}) == 1
    assert [trial["value"] for trial in summary["trials"]] == [random.Random(seed).random() for seed in (5, 6)] * 2
    assert project.hostler("rerun", "s/0001").stdout.split()[2:] == lines[1][2:]


def test_code_that_ignores_the_seed_is_pointed_out_and_one_failing_point_ends_no_sweep(project):
    project.write("t.py", "def fit(x: int): return 1 / x")
    assert "Every seed gave the same score" in project.hostler("sweep", "--seeds=5", "t.py:fit", "x=0,1").stderr


def test_a_point_that_is_pruned_gets_no_further_seeds(project):
    project.write("t.py", "import hostler\ndef fit(x: int):\n for step in range(20): hostler.log(step=step, loss=x)")
    summary = project.json("sweep", "--seeds=2", "--pruner=auto", "--metric=loss", "t.py:fit", "x=1,2,0")
    ran = sorted((trial["params"]["x"], trial["seed"], trial["status"]) for trial in summary["trials"])
    assert ran == [*((x, seed, "succeeded") for x in (0, 1) for seed in (0, 1)), (2, 0, "pruned")]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--finalists=2", "--trials=5"], "needs --seeds"),
        (["--finalists=2", "--seeds=2"], "say when with --trials"),
        (["--finalists=2", "--seeds=2", "--directions=min,max"], "single objective"),
        (["--score=best", "--metric=a,b"], "single objective"),
        (["--pruner-warmup=3"], "add --pruner"),
    ],
)
def test_options_that_cannot_work_are_refused(project, words, cause):
    project.write("t.py", "def fit(x: float): return x")
    assert cause in project.refuses("sweep", *words, "t.py:fit", "x=0.0..1.0")
