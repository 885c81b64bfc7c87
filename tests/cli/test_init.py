"""`hostler init`, and the projects that it writes."""

import shlex

import pytest


def test_nothing_is_overwritten_and_bad_words_are_refused(project):
    project.write("sweep.yaml", "mine")
    assert "sweep.yaml exists" in project.refuses("init", "--framework=torch")
    assert "cannot write in" in project.refuses("init", "--framework=torch", "sweep.yaml/new")
    assert "choose a framework" in project.refuses("init", "new")
    assert "torch" in project.refuses("init", "--framework=troch", "new")
    assert [(path.name, path.read_text()) for path in project.path.iterdir()] == [("sweep.yaml", "mine")]


@pytest.mark.parametrize(("word", "base"), [("PyTorch", "torch"), ("tensorflow", "keras"), ("tf", "keras")])
def test_a_framework_goes_by_its_other_names(project, word, base):
    assert project.hostler("init", "--framework", word, "a b").stdout.startswith("cd 'a b'\n")
    assert f"(hostler.{base}.Experiment)" in (project / "a b/train.py").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "keras", "jax"])
@pytest.mark.release
def test_the_project_learns_on_two_workers_and_is_swept_by_the_commands_that_init_prints(project, framework):
    train, sweep, _ = (
        shlex.split(line) for line in project.hostler("init", "--framework", framework).stdout.splitlines()
    )
    trained = project.json(train[1], "--preset=two", "--max-steps=100", *train[2:])
    assert (len(trained["results"]), trained["metrics"]["eval_accuracy"] > 0.8) == (2, True)
    swept = project.json(sweep[1], "--trials=2", *sweep[2:])
    assert [trial["status"] for trial in swept["trials"]] == ["succeeded"] * 2
    assert swept["best"]["value"] < 1.05  # Guessing scores the logarithm of 3.
