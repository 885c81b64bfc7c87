import pytest

from hostler._core.sweep.objective import FinishedTrial, MetricFinder

TWO_METRICS = """
    import hostler
    def fit(quality: float, bonus: float = 0):
        for epoch in range(10):
            accuracy = quality * (epoch + 1) / 10
            hostler.log(step=epoch, loss=1 - accuracy, accuracy=accuracy)
        return accuracy + bonus
"""
# Of the last two, the first is the best of all and the second the worst.
QUALITIES = "quality=0.5,0.4,0.6,0.3,0.7,0.9,0.1"


def answers(direction, *trials):
    """Return what the finder says after each trial, which is a result and each metric's values."""
    finder = MetricFinder(direction)
    return [
        finder.add(FinishedTrial(number, result, {name: list(enumerate(values)) for name, values in logged.items()}))
        for number, (result, logged) in enumerate(trials)
    ]


def test_a_metric_whose_last_or_best_value_is_the_result_is_found_at_once():
    assert answers("minimize", (0.3, {"lr": [1, 0.1], "loss": [0.2, 0.3]})) == ["loss"]
    assert answers("maximize", (0.9, {"loss": [1, 0.2], "accuracy": [0.9, 0.8]})) == ["accuracy"]


def test_metrics_that_are_equal_by_chance_wait_for_another_trial():
    trials = [(result, {"loss": [1 - result], "accuracy": [result]}) for result in (0.5, 0.5, 0.75)]
    assert answers("maximize", *trials) == [None, None, "accuracy"]


def test_a_metric_that_runs_against_the_result_or_never_moves_is_not_taken():
    trials = [(result, {"epoch": [0, 9], "loss": [-result]}) for result in range(10, 20)]
    assert answers("maximize", *trials) == [None] * 10


# With a bonus no metric equals the result, so the first five trials have ended before the pruner hears of them.
@pytest.mark.parametrize("bonus", [0, 2])
def test_the_pruner_follows_the_metric_that_the_result_follows(project, bonus):
    project.write("a.py", TWO_METRICS)
    words = ["--name=s", "--maximize", "--pruner=median", "a.py:fit", QUALITIES, f"--bonus={bonus}"]
    assert 'the pruner follows "accuracy"' in project.hostler("sweep", *words).stderr
    assert [trial["status"] for trial in project.json("show", "s")["trials"]] == ["succeeded"] * 6 + ["pruned"]
    assert len(project.events("s/0006", "metrics")) == 1


def test_a_resume_follows_the_same_metric_and_has_its_earlier_values(project):
    project.write("a.py", TWO_METRICS)
    words = ["--name=s", "--trials=5", "--maximize", "--pruner=median", "a.py:fit", QUALITIES, "--bonus=2"]
    project.hostler("sweep", *words)
    trials = project.json("resume", "--trials=7", "s")["trials"]
    assert [trial["status"] for trial in trials] == ["succeeded"] * 6 + ["pruned"]


def test_nothing_is_pruned_by_a_metric_that_the_result_does_not_follow(project):
    project.write(
        "a.py", "import hostler\ndef fit(quality: float):\n    hostler.log(loss=-quality)\n    return quality"
    )
    err = project.hostler("sweep", "--name=s", "--maximize", "--pruner=median", "a.py:fit", QUALITIES).stderr
    assert err.count("nothing is pruned so far") == 1
    assert [trial["status"] for trial in project.json("show", "s")["trials"]] == ["succeeded"] * 7
