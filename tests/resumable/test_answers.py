"""A resume goes on exactly, starts over and says why, or refuses."""

from pathlib import Path

import pytest

HEAD = """\
import os, time, interruptions, torch, hostler
model, rate = torch.nn.Linear(2, 1), 0.01
optimizer = torch.optim.SGD(model.parameters(), rate)
def train(x=None):
    optimizer.zero_grad()
    (loss := model(torch.randn(4, 2) if x is None else x).square().mean()).backward()
    optimizer.step()
    return loss.item()
"""
LOOP = """\
for step in range(12):
    hostler.log(loss=(loss := train()))
    print("step", step)
interruptions.finish(model)
"""


@pytest.fixture(autouse=True)
def _library(project):
    project.env |= {"PYTHONPATH": str(Path(__file__).parent / "site-packages"), "INTERRUPT": "kill:8"}


def killed(project, code, *options):
    project.write("a.py", HEAD + code)
    return project.hostler("run", "--name=a", "--resumable", "--save-checkpoints-steps=3", *options, "a.py", status=1)


def test_a_stop_loses_no_step_and_repeats_none(project):
    project.write("a.py", HEAD + LOOP)
    first = project.hostler("run", "--name=a", "--resumable", "a.py", env={"INTERRUPT": "stop:5"}, status=None)
    assert "stopped at step 5, which is saved" in first.stderr
    second = project.hostler("resume", "a", env={"INTERRUPT": ""})
    assert "verified: the state is the saved one, with the original's next loss" in second.stderr
    assert (first.stdout + second.stdout).splitlines() == [f"step {number}" for number in range(12)]
    assert sum("loss" in each["values"] for each in project.events("a", "metrics")) == 12
    assert not (project / "runs/a/library-checkpoints").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["loss", "loop/loss"])
@pytest.mark.release_with("loop/loss")
def test_a_curve_has_each_step_once(project, name):
    killed(project, LOOP if name == "loss" else "for _ in range(12): train()", "--seed=1")
    project.hostler("resume", "a")
    project.hostler("run", "--name=b", "--seed=1", "a.py", env={"INTERRUPT": ""})
    code = (
        "import hostler; a, b = ([row[name] for row in hostler.Run(n).history()] for n in 'ab'); print(a == b, len(a))"
    )
    assert project.python("-c", f"name = {name!r}; {code}").stdout == "True 12\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "said"),
    [
        (
            "import zlib\nown = {'z': zlib.compressobj()}\nfor _ in range(12): train(); own['z'].compress(b'x')",
            "`own['z']`",
        ),
        ("import sqlite3\nfor _ in range(12): train(); sqlite3.connect('a.db').close()", "the database a.db"),
        (
            "log = os.open('log', os.O_WRONLY | os.O_CREAT | os.O_APPEND)\nfor _ in range(12): train()",
            "log has been opened by `os.open`",
        ),
        ("list(map(train, [None] * 30))", "the step in a.py:7, `optimizer.step()` is in no"),
    ],
)
def test_what_cannot_be_saved_is_named_and_the_run_starts_over(project, code, said):
    project.env["INTERRUPT"] = "kill:25" if "map" in code else "kill:8"
    warning = next(line for line in killed(project, code).stderr.splitlines() if "cannot be resumed" in line)
    assert said in warning
    assert "starts over" in project.hostler("resume", "a").stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("for _ in range(12): train(torch.tensor([list(os.urandom(2))]) / 255)", "the next loss is"),
        ("x = torch.tensor(list(os.urandom(10**5))) / 255\nfor _ in range(12): train(x[:2])", "`x` is not what"),
        ("if not hostler.context().restarts:\n    for _ in range(12): train()", "does not come to the loop"),
    ],
)
def test_a_mismatch_is_refused(project, code, said):
    killed(project, code)
    assert said in project.hostler("resume", "a", status=2).stderr


@pytest.mark.slow
def test_edits_other_ranks_and_changed_files_get_an_answer(project):
    code = "with open('best.txt', 'w') as file:\n    file.write('ours')\n" + LOOP
    killed(project, code, "--link=a.py")  # Else a resume runs the snapshot, whatever has been edited.
    assert "is of 1 ranks, and there are now 2" in project.hostler("resume", "-n2", "a", status=2).stderr
    project.write("a.py", HEAD.replace("0.01", "0.02") + code)
    said = project.hostler("resume", "-n1", "a", status=2).stderr
    assert "`rate` was 0.01 before the training, and is now 0.02" in said
    assert (project / "best.txt").read_text() == "ours"
    project.write("a.py", "# A comment.\n" + HEAD + code + "print('the new end')\n")
    project.write("best.txt", "another run's")
    assert "has changed best.txt" in project.hostler("resume", "a", status=2).stderr
    assert (project / "best.txt").read_text() == "another run's"
    project.write("best.txt", "ours")
    done = project.hostler("resume", "a")
    assert "the code has changed" in done.stderr
    assert done.stdout.splitlines() == [*(f"step {number}" for number in range(6, 12)), "the new end"]


@pytest.mark.slow
def test_code_that_saves_by_itself_is_left_alone(project):
    code = "for _ in range(2): train()\nfor step in range(hostler.restore() or 0, 8):\n"
    killed(project, code + "    train(); print(step, file=open('log', 'a')); hostler.checkpoint(step + 1)")
    done = project.hostler("resume", "a")
    assert (project / "log").read_text().split() == list("01234567")
    assert "resumed at" not in done.stderr


@pytest.mark.slow
def test_time_stands_still_between_attempts_and_data_is_not_written(project):
    code = "x, began = torch.randn(10**6, 2), time.time()\nfor step in range(12):\n    train(x[step : step + 4])\n"
    killed(project, code + "print(time.time() - began, __import__('time').__dict__['time']() - began)")
    files = [each for each in (project / "runs/a/library-checkpoints").rglob("*") if each.is_file()]
    assert 0 < sum(each.stat().st_size for each in files) < 200_000
    own, real = map(float, project.hostler("resume", "a").stdout.split())
    assert 0 < own < real


@pytest.mark.slow
def test_a_traceback_is_as_without_the_flag(project):
    project.write("a.py", HEAD + "for step in range(3):\n    while train() < 100:\n        1 / 0\n")
    plain, flagged = (project.hostler("run", *flag, "a.py", status=1).stderr for flag in ([], ["--resumable"]))
    assert "1 / 0" in plain
    assert [each for each in flagged.splitlines() if each[:2] == "  "] == [
        e for e in plain.splitlines() if e[:2] == "  "
    ]


def test_the_flag_excludes_the_scripts_own_way(project):
    project.write("a.py", "")
    assert "not both" in project.refuses("run", "--resumable", "--resume-args=--go-on", "a.py")


@pytest.mark.slow
def test_a_while_loop_that_trains_only_in_some_passes_is_resumed(project):
    project.env["INTERRUPT"] = "kill:6"
    code = "moves = steps = 0\nwhile moves < 30:\n    moves += 1\n    if moves % 10 == 0:\n"
    killed(project, code + "        for _ in range(5): train(); steps += 1\nprint(moves, steps)")
    done = project.hostler("resume", "a")
    assert "resumed at step 5" in done.stderr
    assert done.stdout == "30 15\n"


@pytest.mark.slow
def test_a_binary_log_keeps_what_another_run_has_appended(project):
    killed(project, "log = open('log', 'ab', 0)\nfor step in range(12):\n    train(); log.write(b'%d ' % step)")
    with open(project / "log", "ab") as file:
        file.write(b"other ")
    assert "log keeps this run's lines" in project.hostler("resume", "a").stderr
    assert (project / "log").read_text() == "0 1 2 3 4 5 6 other 6 7 8 9 10 11 "


@pytest.mark.slow
@pytest.mark.parametrize(
    "code",
    [
        "log = (file := open('log', 'ab')).fileno()\nfor step in range(12): train(); os.write(log, b'%d ' % step)",
        "for step in range(12):\n    train(); log = os.open('log', os.O_WRONLY | os.O_CREAT | os.O_APPEND)\n"
        "    os.write(log, b'%d ' % step); os.close(log)",
    ],
)
@pytest.mark.release
def test_what_is_cut_off_a_log_with_unseen_writes_is_kept(project, code):
    killed(project, code)
    with open(project / "log", "ab") as file:
        file.write(b"other ")
    said = project.hostler("resume", "a").stderr
    assert (project / "log").read_text().split() == list(map(str, range(12)))
    [kept] = (project / "runs/a/cut-from-logs").iterdir()
    assert kept.read_text() == "6 other "
    assert kept.name in said


@pytest.mark.slow
@pytest.mark.parametrize("is_there_before", [False, True])
@pytest.mark.release
def test_a_log_of_arrays_has_each_once(project, is_there_before):
    if is_there_before:
        project.write("log", "")
    code = "import numpy\nlog = open('log', 'ab')\nfor step in range(12):\n    train(); numpy.save(log, [step])\n"
    killed(project, code + "with open('log', 'rb') as file:\n    print(*(numpy.load(file)[0] for _ in range(12)))")
    assert project.hostler("resume", "a").stdout.split() == list(map(str, range(12)))
