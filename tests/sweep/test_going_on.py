"""`--from`, `--enqueue`, `--retry-failed`, `--keep-best`, `--score`, and training the best further."""

import shlex

import optuna
import pytest

import hostler

FIT = """
    import os, hostler

    def fit(x: float, opt: str = "adam", epochs: int = 3):
        with open("calls", "a") as file:
            print(x, opt, file=file)
        if x == 9 and not os.path.exists("fixed"):
            raise MemoryError
        first = hostler.restore() or 0
        for step in range(first, epochs):
            hostler.log(step=step, loss=abs(x - 2) + abs(step - 1), first=first)
            hostler.checkpoint(step + 1, step)
"""


@pytest.fixture(autouse=True)
def program(project):
    project.write("t.py", FIT)


def take_calls(project):
    lines = (project / "calls").read_text().splitlines()
    (project / "calls").write_text("")
    return lines


@pytest.mark.slow
def test_a_widened_grid_runs_only_its_new_points_and_outlives_the_earlier_sweep(project):
    project.hostler("sweep", "--name=a", "--metric=loss", "t.py:fit", "x=2,9,5", "opt=adam")
    take_calls(project)
    summary = project.json("sweep", "--name=b", "--from=a", "--trials=3", "t.py:fit", "opt=adam,sgd", "x=1,2.0,9")
    assert take_calls(project) == ["1.0 adam", "1.0 sgd", "2.0 sgd"]
    assert [trial["label"] for trial in summary["trials"]] == [
        "a/0000",
        "a/0001",
        "a/0002",
        "b/0003",
        "b/0004",
        "b/0005",
    ]
    assert (summary["best"]["label"], summary["best"]["metrics"]["loss"]) == ("a/0000", 1)
    assert "==> b/0003" in project.hostler("logs", "b").stdout
    project.hostler("rm", "a")
    (project / "fixed").touch()
    again = project.json("resume", "b", "--trials=9", "--retry-failed")
    assert take_calls(project) == ["9.0 adam", "9.0 sgd"]
    assert (again["best"]["label"], again["trials"][1]["label"]) == ("a/0000", "b/0001")
    project.hostler("report", "b")


@pytest.mark.slow
def test_the_sampler_learns_from_an_earlier_sweep_also_with_a_space_function(project, monkeypatch):
    monkeypatch.chdir(project.path)
    project.write("bowl.py", "def fit(x: float): return abs(x - 2)")
    earlier = hostler.sweep("bowl.py:fit", {"x": "-50.0..50.0"}, sampler="random", trials=30, seed=0)
    for space in ({"x": "-60.0..60.0"}, lambda trial: {"x": trial.suggest_float("x", -60, 60)}):
        later = hostler.sweep("bowl.py:fit", space, from_=earlier, trials=5, seed=0, enqueue={"x": 70})
        assert later.trials[30].params == {"x": 70}
        assert sorted(trial.value for trial in later.trials[31:])[2] < 10  # By chance it would be near 35.
        assert len(later.study.trials) == 35


def test_an_earlier_sweeps_best_can_become_finalists(project):
    project.hostler("sweep", "--name=a", "--metric=loss", "t.py:fit", "x=1,2,5")
    assert "add --finalists" in project.refuses("sweep", "--from=a", "--seeds=2", "t.py:fit")
    take_calls(project)
    summary = project.json("sweep", "--name=b", "--from=a", "--seeds=2", "--finalists=1", "t.py:fit")
    assert take_calls(project) == ["2.0 adam"] * 2
    assert summary["points"][0]["labels"] == ["b/0003", "b/0004"]


def test_parameters_that_are_not_named_again_stay_and_more_seeds_run_only_the_missing_ones(project):
    project.hostler("sweep", "--name=a", "--metric=loss", "--seeds=2", "t.py:fit", "x=1,2", "opt=sgd")
    take_calls(project)
    project.hostler("sweep", "--name=b", "--from=a", "t.py:fit", "x=1,2,3")
    assert take_calls(project) == ["3.0 sgd"] * 2
    summary = project.json("sweep", "--name=c", "--from=b", "--seeds=3", "--trials=0", "t.py:fit", "x=1.0..3.0")
    assert take_calls(project) == ["1.0 sgd", "2.0 sgd", "3.0 sgd"]
    assert summary["points"][0]["labels"] == ["a/0002", "a/0003", "c/0007"]
    assert "--from" in project.refuses("sweep", "--trials=0", "t.py:fit", "x=1,2")


@pytest.mark.parametrize(
    ("words", "cause"),
    [(["--from=a", "--maximize"], "another objective"), (["--from=a/0000"], "no sweep"), (["--from=z"], "no run")],
)
def test_what_cannot_be_built_on_is_refused(project, words, cause):
    project.hostler("sweep", "--name=a", "--metric=loss", "t.py:fit", "x=1,2")
    assert cause in project.refuses("sweep", *words, "t.py:fit", "x=1,2,3")


def test_enqueued_points_run_first_and_once_also_on_a_resume(project):
    words = "--name=s", "--metric=loss", "--enqueue=x=3 opt=sgd", "--enqueue=x=7 opt=adam"
    ended = project.hostler("sweep", *words, "t.py:fit", "x=1,3", "opt=adam,sgd")
    assert take_calls(project) == ["3.0 sgd", "7.0 adam", "1.0 adam", "1.0 sgd", "3.0 adam"]
    assert "'x=7 opt=adam' is outside the spaces" in ended.stderr
    for bad, cause in (("y=1", "no parameter y"), ("x=1,2", "several values"), ("x", "NAME=VALUE")):
        assert cause in project.refuses("resume", "s", f"--enqueue={bad}")
    ended = project.hostler("resume", "s", "--trials=5", "--enqueue=x=1 opt=sgd", "--enqueue=x=2 opt=sgd")
    assert take_calls(project) == ["2.0 sgd"]
    assert "has been tried" in ended.stderr
    project.hostler("resume", "s")
    assert take_calls(project) == []


@pytest.mark.slow
def test_failed_trials_run_again_only_when_asked(project):
    storage = f"sqlite:///{project / 'db'}"
    project.hostler("sweep", "--name=s", "--metric=loss", f"--storage={storage}", "t.py:fit", "x=9,1")
    project.hostler("resume", "s", "--retry-failed")
    project.hostler("resume", "s")
    assert take_calls(project) == ["9.0 adam", "1.0 adam", "9.0 adam"]
    (project / "fixed").touch()
    summary = project.json("resume", "s", "--retry-failed")
    assert [(trial["label"], trial["value"]) for trial in summary["trials"]] == [("s/0000", 8), ("s/0001", 2)]
    assert optuna.load_study(study_name="s", storage=storage).trials[-1].value == 8
    project.hostler("run", "--name=r", "t.py:fit", "--x=1")
    assert "is for sweeps" in project.refuses("resume", "r", "--retry-failed")


def test_only_the_best_keep_their_checkpoints_and_the_best_trains_further(project):
    ended = project.hostler("sweep", "--name=s", "--metric=loss", "--keep-best=2", "t.py:fit", "x=5,4,2,6,3")

    def kept():
        return sorted(path.parent.name for path in project.path.glob("runs/s/*/*checkpoints"))

    assert kept() == ["0002", "0004"]
    project.hostler("resume", "s", "--keep-best=1")
    assert kept() == ["0002"]
    command = shlex.split(ended.stderr.partition("epochs or steps: ")[2].splitlines()[0])
    assert project.json(*command[1:], "--epochs=5")["metrics"] == {"loss": 3, "first": 3}


def test_trials_without_a_score_keep_their_checkpoints(project):
    project.hostler("sweep", "--name=s", "--keep-best=1", "t.py:fit", "x=1,2")
    assert len(list(project.path.glob("runs/s/*/checkpoints"))) == 2


@pytest.mark.parametrize("target", ["t.py:fit", "s.py"])
def test_the_best_value_can_be_the_score(project, target):
    project.write("s.py", "import sys; sys.argv[1]; print('loss: 2\\nloss: 1\\nloss: nan\\nloss: 2')")
    [trial] = project.json("sweep", "--metric=loss", "--score=best", target, "x=choice(3)")["trials"]
    assert (trial["value"], trial["metrics"]["loss"]) == (1, 2)


def test_a_pruned_trial_shows_its_last_metric_and_none_is_pruned_in_the_warmup(project):
    words = "--name=s", "--metric=loss", "--pruner=auto", "--pruner-warmup=7", "t.py:fit", "x=2,5", "--epochs=20"
    pruned = project.json("sweep", *words)["trials"][1]
    assert (pruned["status"], pruned["value"], pruned["metrics"]["loss"]) == ("pruned", None, 9)
    assert "9 at step 7" in project.hostler("show", "s").stdout


def test_a_dry_run_shows_the_search_and_the_command_that_the_first_trial_gets(project):
    project.write("s.py", "import sys\nprint(sys.argv[1:], 'acc: 1')")
    options = "--name=s", "--seed=4", "--trials=1", "--metric=acc", "--maximize", "--pruner=median"
    words = *options, "s.py", "lr=1e-4..1e-1:log", "w,d=64:2,128:4", "--out={hostler.run_dir}"
    text = project.hostler("sweep", "--dry-run", *words).stdout
    for phrase in (
        "a float from 0.0001 to 0.1, on a log scale",
        "one of 64:2, 128:4",
        "maximize the last acc",
        "median",
    ):
        assert phrase in text
    assert not (project / "runs").exists()
    project.hostler("sweep", *words)
    assert str(shlex.split(text.partition("one trial")[2])[1:]) in project.hostler("logs", "s/0000").stdout
