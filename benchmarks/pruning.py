"""The regret of `--pruner auto` at a budget of epochs, beside Optuna's own pruners, through the product's search code.

    python benchmarks/pruning.py [--seeds 4] [--lcbench FOLDER] [tuning] [other] [digits] [slow] [text]

`tuning` and `other` are the two halves of LCBench. They need `onnxruntime`, and the folder `lcbench` of
https://github.com/slds-lmu/yahpo_data. The exit status is 1 if a target is missed.
"""

import argparse
import math
import statistics
import sys

from curves import EPOCHS, OTHER_TASKS, TUNING_TASKS, Digits, LCBench, SlowStarters, Text

from hostler._core.sweep.spaces import spaces_from_python
from hostler._core.sweep.study import Search

BUDGETS = (520, 1300, 2600)
METHODS = [("random", "none"), *(("tpe", pruner) for pruner in ("none", "median", "halving", "hyperband", "auto"))]
METHODS += [(None, "auto")]
MOST_REGRET_AT_520 = 0.2


def regrets(task, sampler, pruner, seed, budgets=BUDGETS):
    """Search one trial at a time. Return the regret of the best trial that had run to its end within each budget."""
    search = Search(spaces_from_python(task.spaces), sampler=sampler, pruner=pruner, directions=["maximize"], seed=seed)
    spent, ends = 0, []
    while spent < max(budgets):
        number, params = search.ask()
        for epoch, value in enumerate(task.curve(params), start=1):
            spent += 1
            if search.report(number, epoch, value) and epoch < EPOCHS:
                search.tell(number, "pruned")
                break
        else:
            search.tell(number, "succeeded", value)
            ends.append((spent, value))
    return [task.regret(max(value for when, value in ends if when <= budget)) for budget in budgets]


def summary(values):
    return f"{statistics.mean(values):.3f} ± {statistics.stdev(values) / math.sqrt(len(values)):.3f}"


def compare(name, tasks, seeds):
    """Print a table of the mean regrets with their standard errors, and return the means by method and budget."""
    print(f"\n| {name} | {' | '.join(f'{budget:,} epochs' for budget in BUDGETS)} |\n|---|---|---|---|", flush=True)
    means = {}
    for sampler, pruner in METHODS:
        budgets = BUDGETS if pruner == "none" else BUDGETS[:2]
        rows = [
            regrets(task, sampler, pruner, 1000 * index + seed, budgets)
            for index, task in enumerate(tasks)
            for seed in range(seeds)
        ]
        columns = list(zip(*rows, strict=True))
        means[sampler, pruner] = list(map(statistics.mean, columns))
        print(
            f"| {sampler or 'its own sampler'}, --pruner {pruner} | {' | '.join([*map(summary, columns), ''][:3])} |",
            flush=True,
        )
    return means


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--lcbench", metavar="FOLDER")
    parser.add_argument("--seeds", type=int, default=4, help="for each task of LCBench; the others get five times that")
    options = parser.parse_args()
    halves = {"tuning": TUNING_TASKS, "other": OTHER_TASKS}
    others = {"digits": Digits, "slow": SlowStarters, "text": Text}
    is_met = True
    for part in options.parts or [*(halves if options.lcbench else ()), *others]:
        if part in halves and options.lcbench:
            means = compare(part, [LCBench(options.lcbench, code) for code in halves[part]], options.seeds)
            ours, unpruned = means[None, "auto"], means["tpe", "none"]
            is_met &= ours[0] <= MOST_REGRET_AT_520 and ours[1] <= unpruned[2]
        elif part in others:
            compare(part, [others[part]()], 5 * options.seeds)
        else:
            parser.error(f"{part} is no part, or needs --lcbench")
    sys.exit(0 if is_met else 1)


if __name__ == "__main__":
    main()
