"""Projects that commit faeb759 left behind open as they did for it, and go on. See samples.py."""

import contextlib
import importlib.util
import re
import shutil
import uuid
from pathlib import Path

import pytest

from store.samples import WRITTEN_IN, Host, home_of, install, output_of
from support import Project

pytestmark = pytest.mark.skipif(Path("/tmp").is_symlink(), reason="the samples record paths in a real /tmp")


@pytest.fixture
def project():
    """A project whose path is as long as the samples', and whose `ssh` reaches nothing."""
    path = WRITTEN_IN.with_name(uuid.uuid4().hex[: len(WRITTEN_IN.name)])
    with contextlib.ExitStack() as stack:
        for folder in (path, home_of(path)):
            folder.mkdir()
            stack.callback(shutil.rmtree, folder)
        made = stack.enter_context(contextlib.closing(Project(path)))
        made.write(".bin/ssh", "#!/bin/sh\nexit 255").chmod(0o755)
        made.env["PATH"] = f"{path / '.bin'}:{made.env['PATH']}"
        yield made


@pytest.fixture
def host(project):
    with contextlib.closing(Host(project)) as cluster:
        cluster.start()
        cluster.attach(project)
        yield cluster
        project.close()


def figures(text):
    """Return the words that hold a digit or a path. The others are prose, which may change."""
    return {word for word in re.findall(r"[^\s,;()]+", text) if re.search(r"[\d/]", word)}


def differences(was, now, place=""):
    """Return where today's output lacks or contradicts the earlier one. It may have more keys."""
    if re.search(r"\.curves\[.*\.time$", place):  # The report now has these for every curve, and leaves out pauses.
        return [] if len(now) == len(was or now) else [f"{place} has another length"]
    if isinstance(was, dict) and isinstance(now, dict):
        missing = [f"{place}.{key} is gone" for key in was.keys() - now.keys()]
        return missing + [
            each for key in was.keys() & now.keys() for each in differences(was[key], now[key], f"{place}.{key}")
        ]
    if isinstance(was, list) and isinstance(now, list) and len(was) == len(now):
        return [each for index, item in enumerate(was) for each in differences(item, now[index], f"{place}[{index}]")]
    if isinstance(was, str) and isinstance(now, str) and " " in was:
        is_same = figures(was) <= figures(now) and bool(now)
    else:
        is_same = now == (pytest.approx(was, rel=1e-12) if isinstance(was, float) else was)
    return [] if is_same else [f"{place} was {was!r}, and is {now!r}"]


def check_opens(project, record):
    for command, was in record["printed"].items():
        now = output_of(project, command)
        if command.startswith("logs") or "--csv" in command:
            assert now == was, command
        elif isinstance(was, list) and isinstance(was[0], str):
            was = [line for line in was if not line.startswith("repeat it: ")]  # That is a rerun now.
            assert figures("\n".join(was)) - figures("\n".join(now)) == set(), command
        else:
            if command.startswith("report"):
                del was["written"]
                was.pop("importances", None)  # They are computed differently now.
                now |= now.get("parts", [{}])[0]  # A sweep without tasks has one part.
                for subject in (was, *was.get("runs", ())):
                    subject.pop("repeat", None)
            assert not (found := differences(was, now)), "\n".join([command, *found])


def history(project, name, metric):
    return [(row["step"], row[metric]) for row in output_of(project, f"Run {name}")["history"] if metric in row]


def means(summary):
    return [(point["params"]["x"], point["mean"], point["n"]) for point in summary["points"]]


def test_a_difference_is_found():
    was = {"a": [{"b": 1.5, "c": "step 3 of x"}], "d": "stopped"}
    assert differences(was, {"a": [{"b": 1.5, "c": "at step 3", "new": 0}], "d": "stopped"}) == []
    assert len(differences(was, {"a": [{"b": 1.6, "c": "step 4 of x"}], "d": "failed"})) == 3
    assert len(differences(was, {"a": []})) == 2


@pytest.mark.parametrize("name", ["seeds", "rerun", "trainer", "via"])
def test_it_opens_as_it_did(project, name):
    check_opens(project, install(project, name))


def test_a_sweep_with_seeds_resumes_its_trial_from_its_checkpoint(project):
    install(project, "seeds")
    resumed = project.json("resume", "tune")
    assert (resumed["status"], means(resumed)) == ("succeeded", [(2, 0.125, 2), (1, 1.125, 2), (4, 4.125, 2)])
    assert project.hostler("logs", "tune/0005").stdout.endswith("x is 4 with seed 1, from step 1\n")
    assert history(project, "tune/0005", "loss") == [(1, 8.5), (2, 4.25)]


def test_a_sweep_builds_on_one_with_seeds_and_a_trial_is_rerun_from_its_code(project):
    install(project, "seeds")
    more = project.json("sweep", "--name=more", "--from=tune", "train.py:fit", "x=1,2,3")
    new = [(trial["params"]["x"], trial["seed"]) for trial in more["trials"] if trial["label"].startswith("more/")]
    assert sorted(new) == [(3, 0), (3, 1), (4, 1)]  # The last is the one that was stopped.
    assert sorted(means(more)) == [(1, 1.125, 2), (2, 0.125, 2), (3, 1.125, 2), (4, 4.125, 2)]
    (project / "train.py").unlink()
    assert project.json("rerun", "tune/0001")["metrics"] == {"loss": 1.25}


def test_a_rerun_resumes_in_its_working_copy_with_the_first_runs_code(project):
    install(project, "rerun")
    assert project.json("resume", "again")["result"] == 1100  # The project's code would give 1088.
    assert history(project, "again", "total") == [(1, 1010), (2, 1030), (3, 1060), (4, 1100)]
    (steps,) = project.path.glob(".hostler-reruns/**/steps.txt")
    assert (steps.read_text(), (project / "steps.txt").read_text()) == ("1\n2\n3\n4\n", "1\n2\n")
    project.hostler("rm", "again")
    assert not steps.exists()
    assert (project / "start.txt").exists()
    assert project.json("show", "first")["result"] == 1030


def test_a_rerun_is_rerun_and_another_run_starts_from_its_checkpoint(project):
    install(project, "rerun")
    # A checkout has made the data newer than the runs.
    assert project.json("rerun", "--link=start.txt", "again")["result"] == 1100
    assert project.json("run", "--init-from=again", "train.py:fit", "--steps=4")["result"] == 1088


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="the sample's code imports Transformers")
@pytest.mark.slow
def test_a_resumed_trainer_resumes_again_to_the_unbroken_weights(project):
    """A training finds its checkpoints by a key in the run's events, so `training_key` must give the same as it did.

    At faeb759 that key also covered the frames of importlib and the last line of an editable install's boot.py.
    """
    record = install(project, "trainer")
    done = project.hostler("resume", "line", env={"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"})
    assert "resumes from step 6" in done.stdout + done.stderr
    assert list(map(float, done.stdout.splitlines()[-1].split()[1:])) == pytest.approx(record["unbroken weights"])
    steps = history(project, "line", "loss")
    assert [step for step, _ in steps] == list(range(1, 10))
    assert steps[:6] == [(row["step"], row["loss"]) for row in record["printed"]["Run line"]["history"]]
    assert project.json("show", "line")["resumes"] == 2


def test_a_run_from_another_machine_resumes_on_this_one(project):
    install(project, "via")
    assert project.json("resume", "--via=none", "--env=PAUSE_AT=0", "far")["result"] == 100
    assert history(project, "far", "total") == [(1, 10), (2, 30), (3, 60), (4, 100)]


@pytest.mark.slow
def test_a_run_resumes_on_its_host_and_is_deleted_there(project, host):
    install(project, "via")
    assert project.json("resume", "--env=PAUSE_AT=0", "far")["result"] == 100
    assert project.hostler("logs", "far").stdout == "from step 0\npaused\nfrom step 2\n"
    assert (project / "runs/far/from-h1/steps.txt").read_text() == "1\n2\n3\n4\n"
    (on_host,) = host.home.glob("hostler-runs/*/runs/far")
    project.hostler("rm", "far")
    assert not on_host.exists()


@pytest.mark.slow
def test_a_run_that_ended_on_its_host_before_the_upgrade_is_copied_back(project, host):
    check_opens(project, install(project, "via-unseen"))
    assert not (project / "runs/far/queue.json").exists()
