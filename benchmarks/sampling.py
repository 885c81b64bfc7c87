"""What a sweep's answer is worth under noise, how many trials land where others have failed, and what a draw costs.

The product's own planner and search code run here, with formulas in the place of training.
"""

import random
import statistics
import time
import warnings
from collections import Counter, deque
from functools import partial
from pathlib import Path

import optuna
from measuring import Row, main, medians

from hostler._core.store.folder import Folder
from hostler._core.sweep.journal import SweepState, history_of, params_of
from hostler._core.sweep.planner import Planner
from hostler._core.sweep.points import Seeds
from hostler._core.sweep.spaces import spaces_from_python
from hostler._core.sweep.study import Search, build_study
from hostler._core.views.comparison.cells import Cell
from hostler._core.views.comparison.verdict import judge

CUBE = dict.fromkeys(("size", "x", "y"), "0.0..1.0")
SPREADS = {
    "0.1": lambda p: 0.1,
    "0.3": lambda p: 0.3,
    "0.03 to 0.43, rising with size": lambda p: 0.03 + 0.4 * p["size"],
}
FAILING = {  # Each is 30% of the space, and borders on the best point that works.
    "size > 0.7": lambda p: p["size"] > 0.7,
    "size * x > 0.333": lambda p: p["size"] * p["x"] > 0.333,
    "size or x > 0.837": lambda p: max(p["size"], p["x"]) > 0.837,
}


def sweep(spaces, points, loss, seeds, seed, sampler=None):
    """Run a whole sweep, one trial at a time, and return its state. `loss` gets the parameters and the seed."""
    state = SweepState(Folder(Path("unused"), "s"), "running", ["minimize"], seeds)
    search, planner = Search(spaces_from_python(spaces), sampler=sampler, seed=seed), Planner(state, prunes=False)
    waiting = deque()
    while True:
        if not waiting:
            drawn = search.ask() if planner.points_drawn < points else None
            waiting += planner.add_point(search.record(drawn[0])) if drawn else planner.final_trials()
        if not waiting:
            return state
        entry = waiting.popleft()
        state.entries[entry.record["number"]] = entry
        value = loss(params_of(entry.record), entry.record.get("seed"))
        ending = {"status": "failed", "values": None} if value is None else {"status": "succeeded", "values": [value]}
        ending |= {"number": entry.record["number"], "error": None, "reason": None, "seconds": 0}
        if (result := planner.end_trial(ending)) and not result.is_final:
            point = history_of(result)
            search.tell(point.number, point.status, point.values)


def noise(repeats):
    """The truth is a bowl, whose values lie from 0 to 1.2. The noise is normal, and differs by point and seed."""

    def truth(params):
        return (params["size"] - 0.3) ** 2 + (params["x"] - 0.6) ** 2 + (params["y"] - 0.4) ** 2

    def regret(sampler, spread, points, seeds):
        regrets = []
        for seed in range(20 * repeats):
            draw = random.Random(seed).gauss

            def loss(params, _seed, draw=draw):
                return draw(truth(params), spread(params))

            regrets.append(truth(sweep(CUBE, points, loss, seeds, seed, sampler).best().params))
        return statistics.mean(regrets)

    for sampler in ("random", "tpe"):
        for name, spread in SPREADS.items():
            ours, single = regret(sampler, spread, 60, Seeds(4, 10)), regret(sampler, spread, 100, Seeds())
            title = f"true regret of 60 trials and 10 finalists of 4 seeds: {sampler}, noise {name}"
            yield Row(title, ours, "", "the best of 100 trials", single, at_most=0.7)


def intervals(repeats):
    """Scores are normal, skewed, or of two kinds, as when a fifth of the seeds never learn. Each has a mean of 0."""
    chance, count = random.Random(0), 4000 * repeats
    kinds = {
        "normal": lambda: chance.gauss(0, 1),
        "exponential": lambda: chance.expovariate(1) - 1,
        "two kinds of": lambda: chance.gauss(-4 if chance.random() < 0.2 else 1, 1),
    }

    def cell(seeds, draw):
        return Cell([(seed, draw()) for seed in range(seeds)], Counter())

    for name, draw in kinds.items():
        for seeds in (3, 5, 10):
            missed = 100 * statistics.mean(cell(seeds, draw).estimate.sign != 0 for _ in range(count))
            title, target = f"intervals of {seeds} {name} scores that miss the truth", 7 if name == "normal" else None
            yield Row(title, missed, "%", "their promise", 5, under=target)
            verdicts = (judge(cell(seeds, draw), cell(seeds, draw), "maximize")["verdict"] for _ in range(count))
            wrong = 100 * statistics.mean(verdict != "unclear" for verdict in verdicts)
            yield Row(f"verdicts on two equal programs, with {seeds} such", wrong, "%", "their promise", 5, under=6)


def failures(repeats):
    def loss(params):
        return -params["size"] - params["x"] / 2 + (params["y"] - 0.5) ** 2

    for name, fails in FAILING.items():
        ours, plain = [], []
        for seed in range(2 * repeats):
            state = sweep(
                CUBE, 70, lambda params, _, fails=fails: None if fails(params) else loss(params), Seeds(), seed
            )
            ours += [entry.status == "failed" for entry in state.entries.values()][20:]
            study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
            for number in range(70):
                params = (trial := study.ask(dict.fromkeys(CUBE, optuna.distributions.FloatDistribution(0, 1)))).params
                study.tell(trial, float("nan") if fails(params) else loss(params))
                plain += [fails(params)] * (number >= 20)
        shares = 100 * statistics.mean(ours), "%", "Optuna's TPE", 100 * statistics.mean(plain)
        yield Row(f"failures among trials 21 to 70, where {name} fails", *shares, under=10)


def cost(repeats):
    """A draw with its `tell`, after so many random trials."""
    given = {"lr": "1e-4..0.1:log", "dropout": "0.0..0.5", "layers": "1..8", "opt": "adam,sgd"}
    spaces = spaces_from_python(given)
    for trials in (2000, 10_000):
        earlier = sweep(given, trials, lambda params, _: params["dropout"], Seeds(), 0, "random").histories()
        search = Search(spaces, sampler="tpe", history=earlier)
        study = build_study(spaces, earlier)

        def ours(search=search):
            number, params = search.ask()
            search.tell(number, "succeeded", params["dropout"])

        def plain(study=study):
            trial = study.ask(study.get_trials(deepcopy=False)[0].distributions)
            study.tell(trial, trial.params["dropout"])

        took = medians({"ours": partial(_milliseconds, ours), "plain": partial(_milliseconds, plain)}, 10 * repeats)
        yield Row(f"a draw of TPE after {trials:,} trials", took["ours"], "ms", "Optuna's", took["plain"], under=25)


def _milliseconds(work):
    began = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - began)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # Optuna warns of each failed trial.
    main(__doc__, noise, intervals, failures, cost)
