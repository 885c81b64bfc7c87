"""`hostler rerun` changes only the arguments that it is given."""

import argparse
import json
import random
import shlex

import pytest

from hostler._core.errors import UsageError
from hostler._core.integrations.parameters.argparse import _describe
from hostler._core.job.overriding import overridden
from hostler._core.job.target import Target

SCRIPT, FUNCTION = Target("file", "t.py"), Target("file", "t.py", "fit")
TORCHRUN = Target("command", "torchrun", is_launcher=True)

PARSER = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("-l", "--lr", "--learning-rate", type=float)
parser.add_argument("--layers", nargs="+", type=int)
parser.add_argument("--amp", action=argparse.BooleanOptionalAction)
parser.add_argument("-q", action="store_true")
parser.add_argument("--set", action="append")
parser.add_argument("data", nargs="?")
"""


def changed(target, old, new, *parsers):
    records = [_describe(argparse, parser) for parser in parsers]
    return overridden(target, shlex.split(old), shlex.split(new), records)


@pytest.mark.parametrize(
    ("target", "old", "new", "result"),
    [
        (SCRIPT, "--lr 0.1 data.csv", "--lr 0.5", "--lr 0.5 data.csv"),
        (SCRIPT, "--model a data.csv", "--model=b", "--model=b data.csv"),
        (SCRIPT, "--set depth=50 --set lr=2", "--set lr=3 --set x=1", "--set depth=50 --set lr=3 --set x=1"),
        (SCRIPT, "--opts a=1 b=2 data", "--opts b=3", "--opts a=1 b=3 data"),
        (SCRIPT, "--layers 1 2 data", "--layers 4 5 6", "--layers 4 5 6 data"),
        (SCRIPT, "--amp data --no-x", "--amp --x", "--amp data --x"),
        (SCRIPT, "--batch-size=4 --shift -1", "--batch_size 8 --shift -2", "--batch-size 8 --shift -2"),
        (SCRIPT, "--tag a --tag b", "--tag c --tag d", "--tag c --tag d"),
        (SCRIPT, "+a=1 +b=1 c=1 ~d --cfg job", "a=2 ~b ~c d=1 e=1", "+a=2 ~c d=1 e=1 --cfg job"),
        (SCRIPT, "--x 1 -- a", "--y 2 b", "--x 1 --y 2 b -- a"),
        (FUNCTION, "--layers 1 2 3 --amp --lr 1", "--layers 4 --no-amp", "--layers 4 --no-amp --lr 1"),
        (TORCHRUN, "--nnodes 2 --standalone t.py --lr 1", "--nnodes=4 --x", "--nnodes=4 --standalone t.py --lr 1 --x"),
    ],
)
def test_by_convention(target, old, new, result):
    assert changed(target, old, new) == shlex.split(result)


@pytest.mark.parametrize("old", ["--x 1 2 3", "--x a.csv b.csv"])
def test_what_may_be_a_value_or_a_positional_argument_is_named(old):
    with pytest.raises(UsageError, match=f"whether {old.split()[2]} in"):
        changed(SCRIPT, old, f"--x {old.split()[1]}")


def test_a_subcommands_parent_gets_its_flags_before_it():
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed")
    fit = parser.add_subparsers().add_parser("fit")
    fit.add_argument("--lr"), fit.add_argument("source"), fit.add_argument("copy")
    assert changed(SCRIPT, "fit a b", "--lr 2 --seed 1 c d", parser, fit) == shlex.split("--seed 1 fit c d --lr 2")
    with pytest.raises(UsageError, match="which of `a b`"):
        changed(SCRIPT, "fit a b", "c", parser, fit)


def test_random_changes_alter_only_what_they_name_for_the_real_parser():
    exec(PARSER, names := {})
    parser, draw = names["parser"], random.Random(0)

    def line():
        n = draw.randrange(-5, 5)
        forms = [
            [f"--lr {n}", f"--lr={n}", f"-l{n}", f"--learn {n}", f"-ql {n}"],
            [f"--layers {n} 2 3", f"--layers={n}", f"--lay {n}"],
            ["--amp", "--no-amp"],
            [f"--set a={n}", f"--set=a={n}"],
            [f"--set b={n}"],
            [str(n + 5), "data.csv"],
        ]
        return " ".join(draw.choice(each) for each in draw.sample(forms, draw.randrange(7)))

    def given(arguments):
        values = {name: value for name, value in vars(parser.parse_args(arguments)).items() if value not in ([], None)}
        return dict(each.split("=") for each in values.pop("set", ())) | values | ({} if values["q"] else {"q": None})

    for _ in range(2000):
        old, new = line(), line()
        try:
            before, changes = given(shlex.split(old)), given(shlex.split(new))
        except SystemExit:  # A list has taken the file.
            continue
        expected = before | {name: value for name, value in changes.items() if value is not None}
        assert given(changed(SCRIPT, old, new, parser)) == expected, (old, new)


@pytest.mark.parametrize(
    "start",
    [["t.py"], ["job.sh"], pytest.param(["torchrun", "--nproc-per-node", "2", "t.py"], marks=pytest.mark.slow)],
)
def test_the_programs_own_parser_is_observed(project, start):
    code = "import json, os; print(json.dumps([vars(parser.parse_args()), os.getenv('WORLD_SIZE', '1')]))"
    project.write("t.py", PARSER + code)
    project.write("job.sh", 'python t.py "$@"')
    project.hostler("run", "--name=a", *start, *shlex.split("--layers 1 2 3 --lr 0.1 7 --set a=1 --set b=2"))
    more = ["--nproc_per_node=1"] * (start[0] == "torchrun")
    out = project.hostler("rerun", "a", *more, *shlex.split("-l 0.5 --layers 4 --set b=3")).stdout
    values = {"lr": 0.5, "layers": [4], "amp": None, "q": False, "set": ["a=1", "b=3"], "data": "7"}
    assert json.loads(out.splitlines()[-1]) == [values, "1"]


def test_the_printed_command_works_in_another_root(project):
    project.write("t.py", "def fit(x: int): return x")
    said = project.hostler("sweep", "--root=my runs", "t.py:fit", "x=2,1").stderr
    assert project.json(*shlex.split(said.partition("repeat it: ")[2].splitlines()[0])[1:])["result"] == 1


@pytest.mark.slow
def test_wandbs_config_gets_the_change_and_keeps_the_rest(project):
    code = "import wandb\nconfig = wandb.init(config={'lr': 0, 'x': 0}).config\nprint('loss:', config.lr + config.x)"
    project.write("t.py", code)
    project.env["WANDB_MODE"] = "offline"
    project.hostler("sweep", "--name=s", "--metric=loss", "t.py", "lr=choice(1)", "x=choice(10)")
    assert "loss: 17" in project.hostler("rerun", "--name=b", "s/best", "--lr", "7").stdout
    assert "loss: 27" in project.hostler("rerun", "b", "--x", "20").stdout
