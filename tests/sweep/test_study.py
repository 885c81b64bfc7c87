"""Asking, telling, pruning, resuming and mirroring, with a loop like a sweep's but without processes."""

import gc
import itertools
import json
import math
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import optuna
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from optuna.trial import TrialState

from hostler._core.errors import UsageError
from hostler._core.sweep.journal import TrialHistory
from hostler._core.sweep.spaces import EarlyTerminate, spaces_from_arguments, spaces_from_python
from hostler._core.sweep.spaces.kinds import Choice, Fixed, Shaped, Steps
from hostler._core.sweep.study import Search, build_study

PLANE = spaces_from_python({"x": "-5.0..5.0", "y": "-5.0..5.0"})


def words(*given):
    return spaces_from_arguments(given)[0]


def bowl(params):
    return (params["x"] - 1) ** 2 + (params["y"] + 2) ** 2


def run(search, count, objective=bowl, steps=0):
    """Run trials one at a time, and return their outcomes as a journal would give them back."""
    outcomes = []
    while len(outcomes) < count and (trial := search.ask()):
        number, params = trial
        record, value, status, reports = search.record(number), objective(params), "succeeded", {}
        for step in range(steps):
            reports[step] = value + 1 / (step + 1)
            if search.report(number, step, reports[step]):
                status = "pruned"
                break
        search.tell(number, status, value)
        outcomes.append(journalled(TrialHistory(record, status, value, reports)))
    return outcomes


def journalled(outcome):
    json.dumps(outcome.record, allow_nan=False)
    return TrialHistory(**json.loads(json.dumps(asdict(outcome))))


def params(outcomes):
    return [outcome.record["params"] for outcome in outcomes]


def conditional(trial):
    if trial.suggest_categorical("opt", ["adam", "sgd"]) == "adam":
        return {"opt": "adam", "seed": trial.number}
    return {
        "opt": "sgd",
        "seed": trial.number,
        "momentum": trial.suggest_float("momentum", 0.1, 0.3, step=0.1),
    }


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


@pytest.mark.parametrize(
    ("spaces", "sampler"),
    [(words("a=1,2", "b=range(3)", "c=x"), "grid"), (words("a=1,2", "b=1..3"), "tpe"), (conditional, "tpe")],
)
def test_the_default_is_a_grid_only_for_lists(spaces, sampler):
    assert Search(spaces).sampler == sampler


@pytest.mark.parametrize("sampler", ["random", "tpe", "qmc", "CMA-ES"])
def test_a_seed_gives_the_same_trials_with_or_without_a_resume(sampler):
    whole = run(Search(PLANE, sampler=sampler, seed=1), 18)
    before = run(Search(PLANE, sampler=sampler, seed=1), 12)
    after = run(Search(PLANE, sampler=sampler, seed=1, history=before), 6)
    assert params(before + after) == params(whole)
    other = run(Search(PLANE, sampler=sampler, seed=2), 5)
    assert len({point["x"] for point in params(whole + other)}) == 23


def test_without_a_seed_searches_differ():
    assert Search(PLANE, sampler="random").ask() != Search(PLANE, sampler="random").ask()


def test_a_seeded_sampler_object_does_not_repeat_itself_after_a_resume():
    before = run(Search(PLANE, sampler=optuna.samplers.RandomSampler(0)), 4)
    after = run(Search(PLANE, sampler=optuna.samplers.RandomSampler(0), history=before), 4)
    assert len({point["x"] for point in params(before + after)}) == 8


@pytest.mark.parametrize(("direction", "sign"), [("minimize", 1), ("maximize", -1)])
def test_tpe_learns_in_the_given_direction(direction, sign):
    search = Search(PLANE, directions=[direction], seed=0)
    distances = [bowl(point) for point in params(run(search, 50, lambda point: sign * bowl(point)))]
    assert sorted(distances[-15:])[7] < sorted(distances[:10])[5] / 2


@pytest.mark.parametrize("sampler", ["random", "tpe", "qmc", "cmaes"])
def test_every_sampler_stays_on_the_steps(sampler):
    spaces = words("a=range(0,10,2)", "b=range(0.3,0,-0.1)", "c=1..3", "d=1..4:log", "e=[1],inf,null")
    search = Search(spaces, sampler=sampler, seed=0)
    points = [search.ask()[1] for _ in range(3)] + params(run(search, 25, lambda point: -point["a"]))
    assert {point["a"] for point in points} <= {0, 2, 4, 6, 8}
    assert {point["b"] for point in points} <= {0.1, 0.2, 0.3}
    assert {type(point[name]) for point in points for name in "acd"} == {int}


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(st.lists(st.integers(1, 3), max_size=4), st.data())
def test_a_grid_runs_each_point_once_in_parallel_and_across_resumes(sizes, data):
    axes = {f"p{n}": range(size, 0, -1) if n % 2 else list(range(size)) for n, size in enumerate(sizes)}
    spaces = spaces_from_python(axes)
    search, journal, asked = Search(spaces), {}, []
    assert search.size == math.prod(sizes)
    while trial := search.ask():
        asked.append(trial)
        journal[trial[0]] = journalled(TrialHistory(search.record(trial[0])))
        event = data.draw(st.sampled_from(["ask again", "tell", "resume"]))
        if event == "tell":
            number, _ = data.draw(st.sampled_from(search.running()))
            search.tell(number, "failed")
            journal[number] = TrialHistory(journal[number].record, "failed")
        elif event == "resume":
            interrupted = search.running()
            search = Search(spaces, history=journal.values())
            assert search.running() == interrupted
    points = [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]
    assert asked == list(enumerate(points))


@settings(derandomize=True, database=None, deadline=None, max_examples=80)
@given(
    st.sampled_from([0.0, 0.1, -7.25, 1e9, 1 / 7]) | st.floats(-100, 100),
    st.sampled_from([0.1, -0.001, 1 / 3, 1e-5]) | st.floats(0.01, 10),
    st.integers(1, 9),
)
def test_no_float_step_is_lost_to_rounding(start, step, count):
    spaces = {"x": Steps(start, step, count)}
    outcomes = run(Search(spaces), 10, len)
    assert params(outcomes) == [{"x": spaces["x"].at(index)} for index in range(count)]
    assert [trial.params for trial in build_study(spaces, outcomes).trials] == params(outcomes)


def test_a_billion_float_steps_survive_a_resume():
    spaces = words("x=0..1000000:0.001")
    whole = run(Search(spaces, seed=0), 14, len)
    assert run(Search(spaces, seed=0, history=whole[:12]), 2, len) == whole[12:]
    assert all(round(point["x"], 3) == point["x"] for point in params(whole))


def test_a_grid_of_a_trillion_points_starts_at_once():
    search = Search(words("a=range(1000000)", "b=1..1000000"), sampler="grid")
    assert search.size == 10**12
    assert [search.ask(), search.ask()] == [(0, {"a": 0, "b": 1}), (1, {"a": 0, "b": 2})]


def test_a_grid_tells_equal_values_apart_and_drops_repeats():
    spaces = words("v=1,true,1.0,1.1,1.10,1")
    search = Search(spaces)
    outcomes = run(search, 9, lambda _: 0)
    assert [outcome.record["texts"]["v"] for outcome in outcomes] == ["1", "true", "1.0", "1.1", "1.10"]
    assert repr([point["v"] for point in params(outcomes)]) == "[1, True, 1.0, 1.1, 1.1]"
    assert build_study(spaces, outcomes).trials[4].params == {"v": "1.10"}


def test_a_grid_follows_a_conditional_space_across_a_resume():
    before = run(Search(conditional, sampler="grid"), 2, len)
    after = run(Search(conditional, sampler="grid", history=before), 9, len)
    assert params(before + after) == [
        {"opt": "adam", "seed": 0},
        *({"opt": "sgd", "seed": n, "momentum": n / 10} for n in (1, 2, 3)),
    ]
    assert build_study({}, before + after).trials[3].params == {"opt": "sgd", "momentum": 0.3}


def test_a_space_function_resumes_under_tpe():
    whole = run(Search(conditional, seed=0), 15, len)
    assert run(Search(conditional, seed=0, history=whole[:12]), 3, len) == whole[12:]


@pytest.mark.parametrize(
    "make", [lambda: optuna.samplers.GridSampler({"a": [1, 2, 3]}), optuna.samplers.BruteForceSampler]
)
@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_optunas_exhaustive_samplers_end_the_search(make):
    before = run(Search(words("a=1,2,3"), sampler=make()), 2, len)
    after = run(Search(words("a=1,2,3"), sampler=make(), history=before), 9, len)
    assert sorted(point["a"] for point in params(before + after)) == [1, 2, 3]
    assert Search(words("a=1,2,3"), sampler=make(), history=before + after).ask() is None


@pytest.mark.parametrize("sampler", ["random", "grid"])
def test_a_search_that_needs_no_history_keeps_none(sampler):
    search = Search(words("x=range(100)", "y=range(100)"), sampler=sampler)

    def objects_after(count):
        run(search, count, steps=2)
        gc.collect()
        return len(gc.get_objects())

    early = objects_after(50)
    assert objects_after(500) - early < 100


class Witness(optuna.samplers.RandomSampler):
    def before_trial(self, study, trial):
        self.seen = study.trials[:-1]


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, None, "0.1", [1, 2], {"loss": 1}, 10**400])
def test_what_is_no_finite_number_is_never_a_score(value):
    sampler = Witness()
    search = Search(PLANE, sampler=sampler, pruner="median")
    for status in ("succeeded", "pruned"):
        number, _ = search.ask()
        record = search.record(number)
        assert not search.report(number, 0, value)
        assert search.tell(number, status, value) is None
    search.ask()
    assert [(trial.values, trial.intermediate_values) for trial in sampler.seen] == [(None, {})] * 2
    assert build_study(PLANE, [TrialHistory(record, "succeeded", value)]).trials[0].state == TrialState.FAIL


@pytest.mark.parametrize(("status", "result"), [("succeeded", [2.0]), ("stopped", [2.0]), ("failed", None)])
def test_a_stopped_trial_keeps_its_value_and_a_failed_one_does_not(status, result):
    search = Search(PLANE)
    assert search.tell(search.ask()[0], status, 2) == result


def test_several_objectives_give_a_pareto_front():
    spaces, directions = words("x=1,2,3", "y=0,1"), ["minimize", "maximize"]
    outcomes = run(Search(spaces, directions=directions), 9, lambda p: [p["x"] + p["y"], p["x"]])
    front = build_study(spaces, outcomes, directions=directions).best_trials
    assert [trial.params for trial in front] == [{"x": x, "y": 0} for x in (1, 2, 3)]


@pytest.mark.parametrize("pruner", ["median", "halving", "hyperband", EarlyTerminate(min_iter=2)])
def test_a_pruner_decides_the_same_with_or_without_a_resume(pruner):
    def search(history=()):
        return Search(PLANE, sampler="random", pruner=pruner, seed=0, history=history)

    whole = run(search(), 30, steps=10)
    assert {outcome.status for outcome in whole[15:]} == {"succeeded", "pruned"}
    assert min(whole, key=lambda outcome: outcome.values).status == "succeeded"
    assert run(search(whole[:15]), 15, steps=10) == whole[15:]


@pytest.mark.parametrize(
    ("pruner", "status"), [("none", "succeeded"), (optuna.pruners.ThresholdPruner(upper=0), "pruned")]
)
def test_a_pruner_can_be_off_or_an_object(pruner, status):
    outcomes = run(Search(PLANE, sampler="random", pruner=pruner), 10, steps=3)
    assert {outcome.status for outcome in outcomes} == {status}


@pytest.mark.parametrize(("direction", "sign"), [("minimize", 1), ("maximize", -1)])
@pytest.mark.parametrize("strict", [False, True])
def test_early_terminate_counts_logged_values_not_steps(direction, sign, strict):
    search = Search(PLANE, pruner=EarlyTerminate(min_iter=2, strict=strict), directions=[direction])

    def decisions(*losses):
        number, _ = search.ask()
        return [search.report(number, 100 * step, sign * loss) for step, loss in enumerate(losses)]

    assert decisions(9, 5, 4) == [False, False, False]
    assert decisions(9, 8) == [False, True]
    assert decisions(1, 9) == [False, strict]


def test_the_study_has_every_trial_with_its_reports():
    outcomes = run(Search(PLANE, pruner="median", seed=0), 12, steps=3)
    study = build_study(PLANE, [*outcomes[:-1], TrialHistory(outcomes[-1].record)], name="digits")
    assert isinstance(study, optuna.Study)
    assert [trial.params for trial in study.trials] == params(outcomes)
    assert {trial.state.name for trial in study.trials} == {"COMPLETE", "PRUNED", "RUNNING"}
    assert study.trials[0].intermediate_values == {int(s): v for s, v in outcomes[0].reports.items()}
    assert study.best_value == min(o.values for o in outcomes[:-1] if o.status == "succeeded")


@pytest.mark.parametrize(
    ("spaces", "options", "cause"),
    [
        (PLANE, {"sampler": "grid"}, "^x: a grid cannot hold a continuous range"),
        ({"n": Shaped("normal", 0, 1, 1)}, {"sampler": "grid"}, "^n: a grid cannot hold"),
        ({"w": Choice((Fixed(1),), (1,))}, {"sampler": "grid"}, "^w: a grid has no probabilities"),
        (lambda t: {"x": t.suggest_float("x", 0, 1)}, {"sampler": "grid"}, "^x: a grid cannot hold"),
        (lambda t: t.suggest_int("x", 0, 1), {}, "returned a int; return a dict"),
        (lambda t: {"x": t.suggest_int("x", 1, 0)}, {}, "raised ValueError"),
        (lambda t: {"x": object()}, {}, "^x: a value of type object"),
        (PLANE, {"sampler": "randm"}, "did you mean random"),
        (PLANE, {"sampler": optuna.samplers.TPESampler}, "sampler object"),
        (PLANE, {"pruner": "asha"}, "use one of auto, median, halving"),
        (PLANE, {"pruner": 3}, "pruner object"),
        (PLANE, {"directions": ["up"]}, "minimize or maximize"),
        (PLANE, {"directions": ["minimize"] * 2, "pruner": "median"}, "one objective"),
        (PLANE, {"directions": ["minimize"] * 2, "sampler": "cmaes"}, "one objective"),
    ],
)
def test_a_search_that_cannot_work_is_refused(spaces, options, cause):
    with pytest.raises(UsageError, match=cause):
        Search(spaces, **options).ask()


@pytest.mark.parametrize(
    ("spaces", "sampler", "package"),
    [(PLANE, "qmc", "scipy"), (PLANE, "gp", "torch"), ({"b": Shaped("beta", 1, 1)}, "random", "scipy")],
)
def test_a_missing_package_is_named_with_its_install_command(monkeypatch, spaces, sampler, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(UsageError, match=f"pip install {package}"):
        Search(spaces, sampler=sampler)


def test_optuna_is_imported_late_and_says_nothing():
    result = python(
        "import sys\n"
        "from hostler._core.sweep.spaces import spaces_from_python\n"
        "from hostler._core.sweep.study import Search\n"
        "spaces = spaces_from_python({'x': '0.0..1.0', 'y': '0.0..1.0', 'z': 'a,b'})\n"
        "print('optuna' in sys.modules)\n"
        "search = Search(spaces, sampler='cmaes')\n"
        "for number in range(3): search.tell(search.ask()[0], 'succeeded', number)\n"
    )
    assert (result.stdout, result.stderr) == ("False\n", "")


@pytest.mark.slow
def test_the_gp_sampler_finds_a_minimum():
    result = python(
        "from hostler._core.sweep.spaces import spaces_from_python\n"
        "from hostler._core.sweep.study import Search\n"
        "search = Search(spaces_from_python({'x': '-5.0..5.0'}), sampler='gp', seed=0)\n"
        "for _ in range(14):\n"
        "    number, params = search.ask()\n"
        "    print(*search.tell(number, 'succeeded', (params['x'] - 1) ** 2))\n"
    )
    assert min(map(float, result.stdout.split()[10:])) < 0.01


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/sweeps.db"


def summary(study):
    return [(t.number, t.state, t.params, t.values, t.intermediate_values) for t in study.trials]


def test_the_mirror_matches_the_study_across_resumes(url):
    def search(history, storage=url):
        return Search(PLANE, pruner="median", seed=0, history=history, storage=storage, name="digits")

    history = run(search([], storage=None), 3, steps=2)
    first = search(history)
    history += run(first, 5, steps=2)
    records = [first.record(first.ask()[0]) for _ in range(2)]
    first.close()

    # One trial ended in the journal but not in the mirror; the other was interrupted.
    history.append(TrialHistory(records[0], "succeeded", 0.5, {0: 0.7}))
    second = search([*history, TrialHistory(records[1])])
    second.report(9, 0, 0.3)
    second.tell(9, "pruned")
    history += [TrialHistory(records[1], "pruned", None, {0: 0.3}), *run(second, 2, steps=2)]
    second.close()
    assert summary(optuna.load_study(study_name="digits", storage=url)) == summary(build_study(PLANE, history))


def test_a_draw_that_was_never_journalled_leaves_the_mirror(url):
    search = Search(PLANE, storage=url)
    history = run(search, 2)
    search.ask()
    history += run(Search(PLANE, storage=url, history=history), 1)
    assert summary(optuna.load_study(study_name="sweep", storage=url)) == summary(build_study(PLANE, history))


def test_the_study_of_another_search_is_left_alone(url):
    run(Search(PLANE, storage=url), 1)
    optuna.create_study(study_name="theirs", storage=url).ask()
    for name in ("sweep", "theirs"):
        with pytest.raises(UsageError, match=f'another search has the study "{name}"'):
            Search(PLANE, storage=url, name=name)
        assert len(optuna.load_study(study_name=name, storage=url).trials) == 1


@pytest.mark.parametrize("bad", ["sweeps.db", "", "nosuchdb://me:secret@/db", "sqlite:///{}/missing/sweeps.db"])
def test_a_bad_url_is_refused_at_once_without_its_password(bad, tmp_path):
    with pytest.raises(UsageError, match=r"--storage: cannot write to .*sqlite:///sweeps\.db") as error:
        Search(PLANE, storage=bad.format(tmp_path))
    assert "secret" not in str(error.value)


def test_a_database_that_breaks_costs_one_warning_and_no_trial(url, tmp_path):
    warnings = []
    search = Search(PLANE, storage=url, warn=warnings.append)
    database = sqlite3.connect(tmp_path / "sweeps.db")
    database.execute("DROP TABLE trial_intermediate_values")
    database.close()
    assert len(run(search, 3, steps=2)) == 3
    assert len(warnings) == 1
    assert "the sweep goes on" in warnings[0]


@pytest.mark.parametrize("stored", [False, True])
def test_a_slow_ask_does_not_delay_a_report(url, stored):
    is_asking, may_answer = threading.Event(), threading.Event()

    def space(trial):
        if trial.number == 1:
            is_asking.set()
            assert may_answer.wait(60)
        return {"x": trial.suggest_float("x", 0, 1)}

    search = Search(space, pruner=optuna.pruners.ThresholdPruner(upper=1), storage=url if stored else None)
    first, _ = search.ask()
    with ThreadPoolExecutor(1) as sampler:
        asked = sampler.submit(search.ask)
        assert is_asking.wait(60)
        assert [search.report(first, 0, 0.5), search.report(first, 1, 2)] == [
            False,
            True,
        ]
        assert not asked.done()
        may_answer.set()
        assert asked.result()[0] == 1
    search.close()


@pytest.mark.parametrize("pruner", ["median", "hyperband"])
def test_reports_on_one_thread_and_trials_on_another_all_reach_the_database(url, pruner):
    warnings = []
    search = Search(PLANE, pruner=pruner, storage=url, warn=warnings.append)
    reporting, _ = search.ask()
    with ThreadPoolExecutor(1) as database, ThreadPoolExecutor(1) as sampler:
        search.defer_slow_work(lambda work: work(), database.submit)
        others = sampler.submit(run, search, 20)
        for step in range(100):
            search.report(reporting, step, 1.0)
            assert reporting in dict(search.running())
        assert len(others.result()) == 20
        search.tell(reporting, "succeeded", 1.0)
    search.close()
    trials = optuna.load_study(study_name="sweep", storage=url).trials
    assert (warnings, [trial.state for trial in trials]) == ([], [TrialState.COMPLETE] * 21)
    assert len(trials[0].intermediate_values) == 100


def test_the_pruner_compares_with_a_trial_whose_tell_still_waits_for_the_sampler():
    search, waiting = Search(PLANE, pruner=optuna.pruners.MedianPruner(n_startup_trials=1)), []
    search.defer_slow_work(waiting.append, waiting.append)
    (good, _), (bad, _) = search.ask(), search.ask()
    search.report(good, 0, 0.0)
    assert not search.report(bad, 0, 9.0)
    search.tell(good, "succeeded", 0.0)
    assert search.report(bad, 0, 9.0)
    waiting.pop()()
    assert search.report(bad, 0, 9.0)
