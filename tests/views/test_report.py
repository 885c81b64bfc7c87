"""`hostler report`: which runs it takes, where it writes, and the commands that it offers. No browser is needed."""

import shlex
import shutil
import signal

import pytest

from support import REPOSITORY, wait_for
from views.pages import data_in, reported

WAITING = """
    import os, time

    def fit():
        while not os.path.exists("go"):
            time.sleep(0.02)
    """


def test_the_file_goes_to_the_runs_folder_or_where_it_is_sent_and_over_no_source(targets):
    targets.hostler("run", "--name=a", "t.py:fit")
    assert targets.hostler("report", "a").stdout == "runs/a/report.html\n"
    assert targets.hostler("report", "a", "-o", "new folder/b.html").stdout == "new folder/b.html\n"
    assert (targets / "new folder/b.html").read_text().startswith("<!doctype html>")
    assert "end its name in .html" in targets.refuses("report", "a", "-o", "t.py")
    assert "cannot write" in targets.refuses("report", "a", "-o", "t.py/b.html")
    assert "def fit" in (targets / "t.py").read_text()


def test_open_gives_the_file_to_the_users_browser(targets):
    targets.hostler("run", "--name=a", "t.py:fit")
    targets.write("browse", '#!/bin/sh\necho "$1" > opened').chmod(0o755)
    targets.hostler("report", "a", "--open", env={"BROWSER": str(targets / "browse")})
    assert (targets / "opened").read_text() == (targets / "runs/a/report.html").as_uri() + "\n"


@pytest.mark.slow
def test_it_takes_the_runs_that_ls_lists(targets):
    assert "nothing to report" in targets.refuses("report")
    targets.hostler("run", "--name=a1", "t.py:fit")
    targets.hostler("run", "--name=a2", "t.py:fit", "--lr=0.5")
    targets.hostler("sweep", "--name=s", "t.py:fit", "lr=0.3,0.2,0.4")

    def names(*arguments):
        data = reported(targets, *arguments)
        return [each["name"] for each in data["runs"] + data["sweeps"]]

    assert names() == ["a1", "a2", "s"]
    assert (targets / "runs/report.html").exists()
    assert names("a*") == ["a1", "a2"]
    assert names("--where", "lr < 0.3") == ["a1"]
    assert names("s", "--sort=-result", "--limit=2") == ["s/0002", "s/0000"]
    assert names("s/best", "a1", "@last") == ["s/0001", "a1", "s"]
    assert "did you mean width?" in targets.refuses("report", "--group-by=widht")
    assert "nothing to report" in targets.refuses("report", "--where", "lr > 7")


@pytest.mark.slow
def test_every_command_that_repeats_an_action_runs_on_the_weights_that_it_had(project):
    shutil.copy(REPOSITORY / "tests/experiment/toy_numpy.py", project.path)
    actions = [
        ("--max-steps=4", "train"),
        ("evaluate",),
        ("--max-steps=8", "train-and-evaluate"),
        ("--checkpoint=best", "--no-window", "vis-predictions"),
        ("show-slopes",),
        ("--delay=0", "periodic-evaluate"),
    ]
    first = [project.json("do", "--name=m", "--seed=1", *action, "toy_numpy.py:Line")["result"] for action in actions]
    commands = [run["repeat"] for run in reported(project, "m")["runs"]]
    assert commands[2] is None  # It went on from the first training.
    again = [command and project.json(*shlex.split(command)[1:])["result"] for command in commands]
    assert (again[1], again[3]["step"], again[4]) == (first[1], 8, first[4])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_follow_leaves_a_page_that_stands_alone_and_the_run_goes_on(project, number):
    project.write("w.py", WAITING)
    run = project.start("run", "--name=a", "w.py:fit")
    wait_for(lambda: project.events("a", "attempt"))
    following = project.start("report", "a", "--follow", "-o", "out/r.html")
    assert following.stdout.readline() == "out/r.html\n"
    assert data_in(project / "out/r.html")["live"]["file"] == "r.html.live.js"
    following.send_signal(number)
    assert following.wait() == 128 + number
    assert [path.name for path in (project / "out").iterdir()] == ["r.html"]
    assert data_in(project / "out/r.html")["live"] is None
    project.write("go", "")
    assert run.wait() == 0
    assert reported(project, "a", "--follow")["live"] is None
