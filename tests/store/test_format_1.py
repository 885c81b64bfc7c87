"""Folders that the released commit c9006de wrote open, resume and report. format-1/write_samples.py wrote them."""

import importlib.util
import json
import re
import shutil
import sys
from pathlib import Path

import pytest

import hostler
from support import wait_for
from views.pages import data_in

SAMPLES = Path(__file__).parent / "format-1"

needs_python_3_11 = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="the sample's pickles hold Python 3.11's bytecode"
)
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="the sample's code imports PyTorch")


def relocated(text, project):
    """Return a sample's text as if Hostler had written it in this project, and been upgraded in place since."""
    places = {
        "/tmp/sample-env/bin/python": sys.executable,
        "/tmp/sample-env/lib": str(Path(hostler.__file__).parent.parent),
        "/tmp/sample": str(project.path),
    }
    return re.sub("|".join(places), lambda found: places[found[0]], text)


def install(project, name):
    """Copy a sample into the project's runs, and its source into the project."""
    folder = shutil.copytree(SAMPLES / name, project / "runs" / name)
    for path in folder.rglob("*.json*"):
        path.write_text(relocated(path.read_text(), project))
    shutil.copytree(min(folder.rglob("code")), project.path, dirs_exist_ok=True)
    return folder


def report(project, name):
    """Return the data that the report draws."""
    project.hostler("report", name, "-o", "report.html")
    return data_in(project / "report.html")


def listed(project, *name):
    return [(row["name"], row["status"]) for row in project.json("ls", *name)]


def trials(summary):
    return [(trial["status"], trial["params"], trial["value"]) for trial in summary["trials"]]


def logged(project, name, metric):
    events = project.events(name, "metrics")
    return [(event["step"], event["values"][metric]) for event in events if metric in event["values"]]


@pytest.mark.parametrize(
    ("name", "params", "metrics"),
    [
        ("closure", ["steps"], {"total": 30}),
        ("own-experiment", [], {"lr": 0}),
        ("torch-experiment", [], {"lr": 0}),
        ("public-objects", ["objects"], {}),
        ("framework-objects", [], {}),
    ],
)
def test_a_stopped_run_opens(project, name, params, metrics):
    install(project, name)
    shown = project.json("show", name)
    assert (shown["status"], shown["restarts"], shown["error"]) == ("stopped", 0, None)
    assert ([key for key in shown["params"] if key != "args"], shown["metrics"]) == (params, metrics)
    assert "stopped" in project.hostler("show", name).stdout
    assert listed(project) == [(name, "stopped")]
    assert "paused\n" in project.hostler("logs", name).stdout
    (run,) = report(project, name)["runs"]
    assert (run["name"], run["status"]) == (name, "stopped")
    assert dict(run["metrics"]) == {metric: str(value) for metric, value in metrics.items()}


@needs_python_3_11
def test_a_closure_that_imported_functions_by_name_resumes(project):
    install(project, "closure")
    resumed = project.json("resume", "closure")
    assert (resumed["status"], resumed["restarts"]) == ("succeeded", 1)
    assert resumed["result"] == {"first": 3, "total": 100, "rank": 0, "restarts": 1}
    assert logged(project, "closure", "total") == [(0, 0), (1, 10), (2, 30), (3, 60), (4, 100)]
    assert re.findall(r"from step \d", project.hostler("logs", "closure").stdout) == ["from step 0", "from step 3"]
    (run,) = report(project, "closure")["runs"]
    assert (run["status"], run["step"], run["metrics"]) == ("succeeded", 4, [["total", "100"]])


@needs_python_3_11
@pytest.mark.parametrize("name", ["own-experiment", pytest.param("torch-experiment", marks=needs_torch)])
def test_a_checkpoint_that_holds_a_scripts_own_experiment_is_restored(project, name):
    install(project, name)
    assert project.hostler("resume", name).stdout.splitlines() == [
        "restored {'batch_size': 8, 'lr': 0.25} ['eval', 0.25] (1, 2)",
        "is an Experiment: True",
    ]
    (run,) = report(project, name)["runs"]
    assert (run["status"], run["metrics"]) == ("succeeded", [["lr", "0.25"]])


def test_every_public_name_and_object_comes_back_from_a_call_and_a_checkpoint(project):
    install(project, "public-objects")
    expected = {
        "changed": [],
        "run": [True, "earlier"],
        "sweep": [True, "search"],
        "trial": [True, "search/0000", "succeeded", {"x": 4}, 8],
        "error": [True, "bad"],
        "settings": [7, 5],
    }
    assert project.json("resume", "public-objects")["result"] == [expected, expected]
    assert report(project, "public-objects")["runs"][0]["status"] == "succeeded"


@pytest.mark.slow
def test_every_public_name_for_a_framework_comes_back_from_a_checkpoint(project):
    install(project, "framework-objects")
    assert "restored 9 changed []\n" in project.hostler("resume", "framework-objects").stdout


def test_a_model_folder_opens(project):
    install(project, "model")
    actions = [("model/0000-train", "succeeded"), ("model/0001-evaluate", "succeeded"), ("model/0002-train", "stopped")]
    assert (listed(project), listed(project, "model")) == ([("model", "stopped")], actions)
    shown = project.json("show", "model")
    assert (shown["name"], shown["params"]) == ("model/0002-train", {"lr": 0.125})
    assert shown["result"] == {"step": 3, "loss": losses()[2]}
    assert project.json("show", "model/0001-evaluate")["result"]["eval_loss"] == losses()[2]
    assert "0001-evaluate" in project.hostler("show", "model").stdout
    assert "paused\n" in project.hostler("logs", "model").stdout
    drawn = report(project, "model")
    assert (drawn["kind"], [(run["name"], run["status"]) for run in drawn["runs"]]) == ("model", actions)


@needs_torch
@pytest.mark.slow
def test_a_model_folder_resumes_with_its_weights_and_its_optimizers_state(project):
    install(project, "model")
    resumed = project.json("resume", "model")
    assert (resumed["name"], resumed["status"], resumed["result"]["step"]) == ("model/0002-train", "succeeded", 6)
    assert logged(project, "model/0002-train", "loss") == [(n, pytest.approx(losses()[n - 1])) for n in (3, 4, 5, 6)]
    evaluated = project.json("do", "--name=model", "evaluate", "train.py:Slope")
    assert (evaluated["name"], evaluated["result"]["eval_loss"]) == ("model/0003-evaluate", pytest.approx(losses()[6]))
    assert [run["status"] for run in report(project, "model")["runs"]] == ["succeeded"] * 4


def losses():
    """Return the sample model's loss after 0 to 6 steps of gradient descent with momentum."""
    weight, velocity, found = 0, 0, []
    for _ in range(7):
        found.append((weight - 1) ** 2)
        velocity = 0.25 * velocity + 2 * (weight - 1)
        weight -= 0.125 * velocity
    return found


def test_a_sweep_from_python_opens(project):
    install(project, "python-sweep")
    shown = project.json("show", "python-sweep")
    assert trials(shown) == [
        ("succeeded", {"x": 0}, 81),
        ("succeeded", {"x": 3, "bonus": 1}, 37),
        ("stopped", {"x": 6}, None),
    ]
    assert (shown["status"], shown["best"]["label"]) == ("stopped", "python-sweep/0001")
    assert listed(project) == [("python-sweep", "stopped")]
    assert [status for _, status in listed(project, "python-sweep")] == ["succeeded", "succeeded", "stopped"]
    assert project.hostler("logs", "python-sweep/0001").stdout == "trying 3 after None\n"
    drawn = report(project, "python-sweep")
    assert ([trial["values"] for trial in drawn["trials"]], drawn["parts"][0]["leaders"]) == ([[81], [37], None], [1])


@needs_python_3_11
def test_a_sweep_from_python_resumes_with_its_space_function_and_its_sampler(project):
    install(project, "python-sweep")
    resumed = project.json("resume", "python-sweep")
    # The sample's sampler counts x up in threes, and its space has a bonus where x is odd.
    assert trials(resumed) == [
        ("succeeded", {"x": 0}, 81),
        ("succeeded", {"x": 3, "bonus": 1}, 37),
        ("succeeded", {"x": 6}, 9),
        ("succeeded", {"x": 9, "bonus": 3}, 3),
        ("succeeded", {"x": 12}, 9),
    ]
    assert "trying 6 after a save\n" in project.hostler("logs", "python-sweep/0002").stdout
    drawn = report(project, "python-sweep")
    assert (drawn["status"], drawn["parts"][0]["leaders"]) == ("succeeded", [3])


def stand_in_for_slurm(project, state):
    """Give the project commands that report this state of a job without GPUs, and an `srun` that runs here."""
    project.write("bin/squeue", f"#!/bin/sh\necho '{state}'").chmod(0o755)
    project.write("bin/scontrol", "#!/bin/sh\necho '  Nodes=localhost CPU_IDs=0 Mem=0 GRES='").chmod(0o755)
    project.write("bin/srun", '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\nexec "$@"').chmod(0o755)
    project.env["PATH"] = f"{project / 'bin'}:{project.env['PATH']}"


def batch_script(project, name):
    return project.write("batch.sh", relocated((SAMPLES / f"{name}.sh").read_text(), project))


def check_finished_job(project, name, job):
    shown = project.json("show", name)
    assert shown["status"] == "succeeded"
    if name == "slurm-run":
        assert (shown["results"], shown["metrics"]) == ([9, 10], {"square": 9})
        assert f"x is 3 in job {job}\n" in project.hostler("logs", name).stdout
        assert report(project, name)["runs"][0]["result"] == "9"
    else:
        assert trials(shown) == [("succeeded", {"x": x}, x * x) for x in (1, 2, 3)]
        assert project.hostler("logs", f"{name}/0001").stdout == f"x is 2 in job {job}\n"
        assert [trial["values"] for trial in report(project, name)["trials"]] == [[1], [4], [9]]
    assert not (project / "runs" / name / "queue.json").exists()


@pytest.mark.parametrize("name", ["slurm-run", "slurm-sweep"])
def test_a_submitted_job_is_pending_and_can_be_resumed_when_it_is_over(project, name):
    install(project, name)
    stand_in_for_slurm(project, "PENDING|Priority")
    assert listed(project) == [(name, "pending")]
    assert "pending" in project.hostler("show", name).stdout
    project.hostler("logs", name)
    assert report(project, name)["title"] == name
    stand_in_for_slurm(project, "CANCELLED|None")
    assert listed(project) == [(name, "stopped")]
    allocation = {"SLURM_JOB_ID": "4242", "SLURM_JOB_NODELIST": "localhost", "SLURM_NTASKS": "1"}
    project.hostler("resume", name, env=allocation)
    check_finished_job(project, name, "4242")


@pytest.mark.slow
@pytest.mark.xdist_group("slurm")
@pytest.mark.parametrize("name", ["slurm-run", "slurm-sweep"])
def test_a_job_that_was_submitted_to_a_real_slurm_before_an_upgrade_is_resumed(project, on, name):
    folder = install(project, name)
    slurm = on("slurm")
    options = json.loads(relocated((SAMPLES / f"{name}.sbatch.json").read_text(), project))
    job = project.hostler("--hold", *options, batch_script(project, name), program="sbatch").stdout.strip()
    for record in (folder / "queue.json", folder / "events.jsonl"):
        record.write_text(record.read_text().replace('"4242"', f'"{job}"'))
    assert listed(project) == [(name, "pending")]
    slurm.run("home", "scontrol", "release", job)
    wait_for(lambda: not slurm.jobs(), 120)
    assert listed(project) == [(name, "failed")]
    project.hostler("resume", name)
    job = project.events(name, "submitted")[-1]["id"]
    check_finished_job(project, name, job)
