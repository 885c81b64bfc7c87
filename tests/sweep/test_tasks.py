"""`--sampler ablation`, `--across` and `--score mean:N`, alone and with `--from`."""

import pytest

import hostler

# On "large" every score is a thousand times higher, and the other `lr` is the better one.
AGENT = """
    import hostler

    def fit(env: str = "small", lr: float = 1, clip: bool = True, width: int = 8):
        seed = hostler.context().seed or 0
        score = seed + (lr if env == "small" else -lr) + (not clip) * (1 + seed / 10) + width / 1000
        for step, swing in enumerate((-50, 9, -9)):
            hostler.log(step=step, reward=(score + swing) * (1000 if env == "large" else 1))
    """
OBJECTIVE = ("--metric=reward", "--score=mean:2")


def own_trials(summary):
    """Return those that the sweep has run itself."""
    return [each for each in summary["trials"] if each["label"].startswith(f"{summary['name']}/")]


@pytest.mark.slow
def test_an_ablation_varies_one_parameter_at_a_time_and_from_adds_only_what_is_missing(project):
    project.write("a.py", AGENT)
    words = ("--sampler=ablation", "--across=env", "--seeds=2", *OBJECTIVE, "a.py:fit")
    first = project.json("sweep", "--name=a", *words, "env=small,large", "lr=1,2", "clip=true,false")
    assert (first["across"], len(first["trials"]), first["best"]["params"]) == ("env", 12, {"lr": 1, "clip": False})
    assert {(each["params"]["lr"], each["params"]["clip"]): each["mean_rank"] for each in first["points"]} == {
        (1, False): 1,
        (1, True): 2.5,
        (2, True): 2.5,
    }
    best = first["points"][0]
    assert (best["mean"], best["tasks"]["large"]["mean"]) == (None, pytest.approx(558))
    gain = {"mean": 1.05, "low": 1.05 - 0.6353, "high": 1.05 + 0.6353, "n": 2}
    assert best["tasks"]["small"]["difference"] == pytest.approx(gain, abs=1e-4)
    text = project.hostler("show", "a").stdout
    assert "+1.05 (+0.415 to +1.69)" in text and "best over all tasks, with a mean rank of 1: lr=1 clip=false" in text
    assert "a best trial for each env" in project.refuses("show", "a/best")
    assert project.json("ls")[0]["result"] is None

    seeds = project.json("sweep", "--name=b", "--from=a", "--seeds=3", "a.py:fit")
    assert [each["seed"] for each in own_trials(seeds)] == [2] * 6
    row = project.json("sweep", "--name=c", "--from=b", "a.py:fit", "width=8,16")
    added = [{"env": env, "lr": 1, "clip": True, "width": 16} for env in ("small", "large")]
    assert [each["params"] for each in own_trials(row)] == added * 3
    assert [each["tasks"]["small"]["n"] for each in row["points"]] == [3] * 4
    task = project.json("sweep", "--name=d", "--from=a", "a.py:fit", "env=small,large,third")
    assert [each["params"]["env"] for each in own_trials(task)] == ["third"] * 6


def test_a_learning_sampler_runs_each_point_on_every_task_and_goes_by_its_rank(project, monkeypatch):
    monkeypatch.chdir(project.path)
    space = {"env": ["small", "large"], "x": "0.0..1.0"}
    sweep = hostler.sweep(lambda env, x: x * (1 if env == "small" else 1000), space, across="env", trials=3, seed=0)
    assert [point.mean_rank for point in sweep.points] == [1, 2, 3]
    assert sweep.best.params == {"x": min(trial.params["x"] for trial in sweep.trials)}
    assert [set(trial.params) for trial in sweep.study.trials] == [{"x"}] * 3


@pytest.mark.slow
def test_a_mean_score_has_the_values_of_every_attempt_once(project):
    code = """
        import hostler

        def fit(x: int):
            for step in range(hostler.restore() or 0, 4):
                hostler.log(step=step, loss=step if hostler.context().restarts or step < 2 else 100)
                assert step < 2 or hostler.context().restarts
                hostler.checkpoint(step + 1, step=step)
        """
    project.write("r.py", code)
    assert (
        project.json("sweep", "--restarts=1", "--metric=loss", "--score=mean:100%", "r.py:fit", "x=1")["best"]["value"]
        == 1.5
    )


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (("--across=evn", "a.py:fit", "env=a,b"), "did you mean env?"),
        (("--across=lr", "a.py:fit", "lr=0.1..1.0"), "a plain list"),
        (("--across=env", "--pruner=auto", "a.py:fit", "env=a,b"), "leave out --pruner"),
        (("--sampler=ablation", "a.py:fit", "lr=0.1..1.0"), "list its values"),
        (("--score=mean:0", "a.py:fit", "lr=1,2"), "mean:N"),
        (("a.py:fit",), "or give --seeds"),
    ],
)
def test_bad_usage_names_its_fix(project, words, error):
    project.write("a.py", AGENT)
    assert error in project.refuses("sweep", *words)
