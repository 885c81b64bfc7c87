"""A run's parameters are those that its program had, and a trial's values reach it or stop the sweep."""

import json
import random

import pytest

PARSER = """
    import argparse, json, sys
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--seed", type=int, default=7)
"""


def values(summary):
    return [trial["value"] for trial in summary["trials"]]


def write(project, rest, start=PARSER):
    project.write("t.py", start + "".join(f"    {line}\n" for line in rest.split("; ")))


def test_the_config_has_defaults_types_and_what_a_file_changed(project):
    project.write("c.json", '{"depth": 50}')
    write(
        project,
        'parser.add_argument("-b", "--batch", dest="batch_size", type=int, default=4); '
        'parser.add_argument("--version"); parser.add_argument("--amp", action="store_true"); '
        'parser.add_argument("data"); parser.add_argument("--depth", default=18); args = parser.parse_args(); '
        'vars(args).update(json.load(open("c.json"))); import hostler; hostler.log(lr=0.0); args.lr = 0.0',
    )
    first = project.json("run", "--name=a", "--seed=3", "t.py", "--version=1.10", "--amp", "d.csv", "-b8")
    project.hostler("run", "--name=b", "t.py", "--version=1.1", "d.csv", "--seed={hostler.seed}")
    expected = {"lr": 0.1, "seed": 7, "batch_size": 8, "version": "1.10", "amp": True, "data": "d.csv", "depth": 50}
    assert first["config"] == expected
    rows = project.json("ls", "--where=lr > 0.05 and depth = 50")
    assert {name: value for name, value in rows[0]["params"].items() if name != "args"} == expected | {
        "hostler.seed": 3
    }
    assert rows[1]["params"]["seed"] == 0
    assert {"name": "version", "a": "1.10", "b": "1.1"} in project.json("diff", "a", "b")["params"]
    assert len(project.json("ls", "--group-by=version")) == 2


def test_a_secret_among_the_defaults_stays_out_of_the_record(project):
    write(
        project,
        'import os; parser.add_argument("--hf-token", default="hf_abcdefghijk"); '
        'parser.add_argument("--db", default="postgres://me:hunter2hunter2@db/x"); '
        'parser.add_argument("--other", default=os.environ["GIVEN"]); parser.parse_args()',
    )
    config = project.json("run", "--name=a", "--env=GIVEN=very-private", "t.py")["config"]
    assert (config["db"], config["other"]) == ("postgres://<secret>@db/x", "${GIVEN}")
    events = (project / "runs/a/events.jsonl").read_text()
    assert not any(secret in events for secret in ("hf_abc", "hunter2", "very-private"))


def test_the_arguments_of_a_resume_are_recorded(project):
    project.write("t.py", "import sys\nsys.exit(len(sys.argv) < 4)")
    project.hostler("run", "--name=a", "t.py", "--batch_size", "4", status=1)
    project.hostler("resume", "a", "--", "--batch_size", "8")
    assert project.json("ls")[0]["params"]["batch_size"] == 8
    assert "--batch_size 8" in project.hostler("show", "a").stdout


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("LR = 0.5; print('loss:', LR)", "never read its arguments; --pass-as globals"),
        ("args = parser.parse_args([]); print('loss:', args.lr, sys.argv[0])", "never read its arguments"),
        ("args, rest = parser.parse_known_args(); print(rest); print('loss:', args.lr)", "has no such option"),
        (
            "parser.add_argument('--LR', type=float); args = parser.parse_args(); print(args); "
            "vars(args).update(LR=0.5); print('loss:', args.LR)",
            "replaced 1 by 0.5",
        ),
    ],
)
def test_a_value_that_is_ignored_stops_the_sweep_at_its_first_trial(project, code, said):
    write(project, code)
    assert said in project.hostler("sweep", "--name=s", "--metric=loss", "t.py", "LR=1,2,3", status=2).stderr
    summary = project.json("show", "s")
    assert (summary["status"], summary["best"], summary["counts"].get("succeeded")) == ("failed", None, None)


def test_so_does_one_that_two_trials_have_turned_into_the_same(project):
    write(project, "args = parser.parse_args(); print(args.lr); args.lr = 0.5; print('loss:', args.lr)")
    done = project.hostler("sweep", "--metric=loss", "t.py", "lr=1,2,3", status=2)
    assert "1 and 2 both became 0.5" in done.stderr


@pytest.mark.parametrize(
    "code",
    [
        "args = parser.parse_args(); args.lr *= 2; print('loss:', args.lr / 2)",
        "print('loss:', sys.argv[1].split('=')[1])",
        "from sys import argv; print('loss:', argv[-1][5:])",
        "_, rest = argparse.ArgumentParser().parse_known_args(); print('loss:', rest[0][5:])",
        "_, rest = argparse.ArgumentParser().parse_known_args(); print('loss:', parser.parse_args(rest).lr)",
        "import hostler; own = hostler.context().run_dir / 'config.yaml'; print(own.read_text().replace('lr', 'loss'))",
        "import pickle, yaml; args = parser.parse_args(); yaml.safe_dump([sys.argv, vars(args)]); "
        "print('loss:', pickle.loads(pickle.dumps(args)).lr)",
    ],
)
def test_a_value_that_is_used_in_any_way_does_not(project, code):
    write(project, code)
    assert values(project.json("sweep", "--metric=loss", "t.py", "lr=1,2")) == [1, 2]


def test_booleans_reach_any_option_as_it_takes_them(project):
    options = {
        "a": "'--a', action='store_true'",
        "b": "'--no-b', dest='b', action='store_false'",
        "c": "'--c', action=argparse.BooleanOptionalAction, default=True",
        "d": "'--d', type=bool, default=True",
        "e": "'--e', default=False",
        "f_f": "'--f-f', type=lambda text: text == 'true', nargs='?', const=True",
    }
    added = "; ".join(f"parser.add_argument({each})" for each in options.values())
    write(project, f"{added}; print('got', json.dumps(vars(parser.parse_args())))")
    chance = random.Random(0)
    first = [chance.random() < 0.5 for _ in options]
    points = [first, [not each for each in first]]
    space = ",".join(options) + "=" + ",".join(":".join(map(json.dumps, point)) for point in points)
    project.hostler("sweep", "--name=s", "t.py", space)
    project.hostler("rerun", "--name=again", "s/0001")
    for name, point in zip(("s/0000", "s/0001", "again"), (*points, points[1]), strict=True):
        got = json.loads(project.hostler("logs", name).stdout.partition("got")[2])
        assert [got[option] for option in options] == point


def test_tyro_gets_booleans_and_seeds(project):
    code = """
        import dataclasses, tyro
        @dataclasses.dataclass
        class Args:
            anneal_lr: bool = True
            seed: int = 1
            size: int = 0
        args = tyro.cli(Args)
        args.size = 5
        print("loss:", args.anneal_lr * 10 + args.seed)
    """
    project.write("t.py", code)
    summary = project.json("sweep", "--name=s", "--seeds=2", "--metric=loss", "t.py", "anneal-lr=true,false")
    assert values(summary) == [10, 11, 0, 1]
    assert project.json("show", "s/0002")["config"] == {"anneal_lr": False, "seed": 0, "size": 5}


def test_hydra_gets_seeds_and_has_its_config_resolved(project):
    project.write("c.yaml", "lr: 0.1\nseed: 42\nopt: {rate: '${lr}', count: '${count:}'}")
    code = """
        import hydra, itertools, omegaconf
        omegaconf.OmegaConf.register_new_resolver("count", lambda calls=itertools.count(): next(calls))
        @hydra.main(".", "c", version_base=None)
        def main(config):
            return config.lr * 10 + config.seed + config.opt.count
        main()
    """
    project.write("t.py", code)
    assert values(project.json("sweep", "--name=s", "--seeds=2", "t.py", "lr=1")) == [10, 11]
    assert project.json("show", "s/0001")["config"] == {"lr": 1, "seed": 1, "opt.rate": 1, "opt.count": "${count:}"}


def test_a_parameter_named_seed_gets_the_trials_unless_the_arguments_give_one(project):
    write(project, "args = parser.parse_args(); print('loss:', args.lr * 10 + args.seed)")
    assert values(project.json("sweep", "--name=s", "--seeds=2", "--metric=loss", "t.py", "lr=1")) == [10, 11]
    assert "loss: 11" in project.hostler("rerun", "s/0001").stdout
    same = project.json("sweep", "--seeds=2", "--metric=loss", "t.py", "lr=1,2", "--seed", "5")
    assert (values(same), same["best_is_ahead"], same["points"][0]["low"]) == ([15, 15, 25, 25], None, None)
    project.write("f.py", "def fit(x, random_seed=9):\n    return x + random_seed")
    assert values(project.json("sweep", "--seeds=2", "f.py:fit", "x=10")) == [10, 11]


@pytest.mark.parametrize(
    "command",
    [["t.py"], *(pytest.param(each, marks=pytest.mark.slow) for each in (["-m", "t"], ["env", "python", "t.py"]))],
    ids=" ".join,
)
def test_constants_are_set_for_every_process_and_for_a_rerun(project, command):
    code = """
        import multiprocessing
        LR, NAME = 0.5, "a"
        SIZES = (1,
                 2)
        SEED = 42
        def child(queue):
            queue.put(LR * 10 + SEED)
        if __name__ == "__main__":
            context = multiprocessing.get_context("spawn")
            queue = context.SimpleQueue()
            context.Process(target=child, args=(queue,)).start()
            print("loss:", queue.get(), repr(NAME), SIZES, __import__("sys")._getframe().f_lineno)
    """
    project.write("t.py", code)
    options = ["--name=s", "--metric=loss", "--pass-as=globals", "--seeds=2"]
    assert values(project.json("sweep", *options, *command, "LR=1", "NAME=1.10", "SIZES=[3,4]")) == [10, 11]
    assert "loss: 71 '1.10' (3, 4) 12" in project.hostler("rerun", "--name=again", "s/0001", "--LR", "7").stdout
    assert project.json("ls", "again")[0]["params"]["LR"] == 7
    assert "did you mean" in project.refuses("sweep", "--pass-as=globals", *command, "LRR=1,2")


@pytest.mark.slow
def test_wandb_config_is_recorded_and_must_be_read(project):
    start = "import wandb\nconfig = wandb.init(config={'lr': 0.5, 'depth': 3}, mode='disabled').config\n"
    project.write("t.py", start + "print('loss:', config.lr)")
    assert values(project.json("sweep", "--name=s", "--metric=loss", "t.py", "lr=1")) == [1]
    assert project.json("rerun", "s/0000", "--lr", "7")["config"] == {"lr": 7, "depth": 3}
    project.write("t.py", start + "print('loss: 0.5')")
    assert "ignored lr" in project.hostler("sweep", "--metric=loss", "t.py", "lr=1,2", status=2).stderr


TRAINER = """
    import sys, torch, transformers
    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}
    parser = transformers.HfArgumentParser(transformers.TrainingArguments)
    [args] = parser.parse_yaml_file("c.yaml") if sys.argv[1] == "yaml" else parser.parse_args_into_dataclasses()
    data = [{"x": torch.tensor([float("nan") if index == args.max_steps == 5 else index / 8])} for index in range(8)]
    transformers.Trainer(Model(1, 1), args, train_dataset=data).train()
"""


@pytest.mark.slow
def test_a_trainer_has_its_files_values_gets_seeds_and_cannot_win_with_nan(project, without_tensorflow):
    project.write("t.py", TRAINER)
    project.write("c.yaml", "learning_rate: 0.01\nmax_steps: 2\nlogging_steps: 1\nreport_to: none\noutput_dir: out")
    summary = project.json("run", "--name=a", "t.py", "yaml")
    assert summary["config"]["learning_rate"] == 0.01 > summary["metrics"]["learning_rate"]
    assert not [name for name in summary["config"] if name.startswith("trainer.")]
    assert len(project.json("ls", "--where=learning_rate > 0.006")) == 1
    fixed = ["--logging_steps=1", "--report_to=none", "--output_dir=out"]
    summary = project.json("sweep", "--name=s", "--seeds=2", "--metric=loss", "t.py", "max_steps=4,5", *fixed)
    assert [trial["status"] for trial in summary["trials"]] == ["succeeded"] * 2 + ["failed"] * 2
    assert [project.json("show", f"s/000{n}")["config"]["seed"] for n in range(2)] == [0, 1]
    assert project.json("show", "s/0002")["error"]["type"] == "NonFiniteWeights"


@pytest.mark.slow
@pytest.mark.release
def test_lightnings_hyperparameters_and_mlflows_params_are_recorded(project, without_tensorflow):
    code = """
        import argparse, lightning, mlflow, torch
        class Model(lightning.LightningModule):
            def __init__(self, lr, width=3):
                super().__init__()
                self.save_hyperparameters()
                self.weight = torch.nn.Parameter(torch.ones(1))
            def training_step(self, batch):
                return self.weight.sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), self.hparams.lr)
        parser = argparse.ArgumentParser()
        parser.add_argument("--lr", type=float, default=0.1)
        mlflow.log_params({"note": "a"})
        lightning.Trainer(max_steps=1, logger=False).fit(Model(parser.parse_args().lr * 2), [1.0])
    """
    project.write("t.py", code)
    config = project.json("run", "t.py", env={"MLFLOW_TRACKING_URI": "sqlite:///m.db"})["config"]
    assert config == {"note": "a", "lr": 0.1, "model.lr": 0.2, "width": 3}
