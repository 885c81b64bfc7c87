"""`--init-from` starts a run or a sweep from another run's checkpoint, or says why it cannot."""

import json
import os

import pytest

TRAINING = """
    import hostler
    def fit(until: int = 4, fails: bool = False, rate: int = 1):
        first, total = hostler.restore() or (0, 0)
        for step in range(first + 1, until + 1):
            total += rate
            hostler.checkpoint((step, total), step, best=step == 1)
        if fails and not hostler.context().restarts:
            raise ValueError
        return {"first": first, "loss": total}
    def in_folders():
        latest = hostler.context().latest_checkpoint
        text = ((latest / "text").read_text() if latest else "") + "x"
        if latest:
            (latest / "text").write_text("changed")
        with hostler.checkpoint_folder(len(text)) as path:
            (path / "text").write_text(text)
        return text
    def from_nothing():
        pass
"""


@pytest.fixture
def project(project):
    project.write("a.py", TRAINING)
    project.hostler("run", "--name=a", "--keep-checkpoint-max=2", "a.py:fit")
    return project


@pytest.mark.parametrize(
    ("source", "first"),
    [
        ("a", 4),
        ("runs/a/checkpoints/best", 1),
        ("a:best", 1),
        ("a:3", 3),
        ("runs/a", 4),
        ("runs/a/checkpoints/000002-state-step3", 3),
    ],
)
def test_every_rank_goes_on_from_the_named_checkpoint(project, source, first):
    results = project.json("run", "-n2", "--init-from", source, "a.py:fit", "--until=6")["results"]
    assert results == [{"first": first, "loss": 6}] * 2


def test_a_run_needs_the_other_no_more(project):
    project.hostler("run", "--name=b", "--init-from=a", "a.py:fit", "--fails=true", status=1)
    project.hostler("rm", "a")
    assert project.json("resume", "b")["result"]["first"] == 4


def test_a_restart_prefers_the_runs_own_checkpoint(project):
    ended = project.json("run", "--init-from=a", "--restarts=1", "a.py:fit", "--fails=true", "--until=6")
    assert ended["result"]["first"] == 6


def test_folders_follow_it_from_python_too(project):
    project.hostler("run", "--name=f", "a.py:in_folders")
    code = "import hostler; print(hostler.run('a.py:in_folders', init_from='f').result)"
    assert project.python("-c", code).stdout == "xx\n"
    assert [path.read_text() for path in project.path.glob("runs/f/checkpoints/*/text")] == ["x"]


def test_every_trial_of_a_sweep_starts_from_it_and_a_run_from_a_trial(project):
    sweep = project.json("sweep", "--name=s", "--init-from=a", "--metric=loss", "a.py:fit", "rate=10,20", "until=5")
    assert sorted(trial["value"] for trial in sweep["trials"]) == [14, 24]
    best = sweep["best"]["label"]
    assert project.json("run", "--init-from", best, "a.py:fit", "--until=6")["result"] == {"first": 5, "loss": 15}
    assert "name one of its trials" in project.refuses("run", "--init-from=s", "a.py:fit")


def test_a_run_neither_takes_nor_ignores_it_in_a_defaults_file(project):
    project.write("hostler.toml", 'init_from = "a"')
    assert "give --init-from a" in project.refuses("run", "a.py:fit")
    assert "give --init-from a" in project.python("-c", "import hostler; hostler.run('a.py:fit')", status=1).stderr
    assert project.json("run", "--init-from=a", "a.py:fit", "--until=6")["result"]["first"] > 0


@pytest.mark.parametrize(("source", "words"), [("aa", "did you mean a?"), ("a:2", "steps 1, 3, 4")])
def test_a_missing_checkpoint_is_refused_before_anything_is_made(project, source, words):
    assert words in project.refuses("run", "--init-from", source, "a.py:fit")
    assert [path.name for path in project.path.glob("runs/[!.]*")] == ["a"]


def test_code_that_never_reads_it_does_not_succeed(project):
    assert "never read the checkpoint" in project.refuses("run", "--name=b", "--init-from=a", "a.py:from_nothing")
    assert json.loads(project.hostler("show", "--json", "b", status=None).stdout)["status"] == "failed"
    assert f"the first failure was on {os.uname().nodename}" in project.hostler("show", "b").stdout
