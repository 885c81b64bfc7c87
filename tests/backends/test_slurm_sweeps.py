"""Sweeps as several jobs, on the real Slurm. `tests/sweep/test_jobs.py` plays many more deaths in a simulation."""

import json
import random
import shlex
import shutil
import time
from contextlib import suppress

import optuna
import psutil
import pytest

from start.receiver import receiving_on
from support import REPOSITORY, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm")]

# A trial counts and saves until the file `go` is there. A second copy that ran at the same time would fail to bind.
GATED = """
    import os, socket, time, hostler

    def fit(x: float, steps: int = 1):
        gate, mine = os.environ["GATE"], socket.socket(socket.AF_UNIX)
        mine.bind(f"\\0{gate}-{x}")
        step = first = hostler.restore() or 0
        while step < steps or not os.path.exists(os.path.join(gate, "go")):
            if hostler.should_stop():
                return None
            step += 1
            hostler.checkpoint(step, step=step)
            hostler.log(step=step, first=first)
            time.sleep(0.1)
        print("job", os.environ["SLURM_JOB_ID"], "GPUs", os.environ.get("CUDA_VISIBLE_DEVICES"))
        return x * x
"""


@pytest.fixture
def slurm(on):
    cluster = on("slurm")
    yield cluster
    cluster.clear()


@pytest.fixture
def gate(project, tmp_path_factory):
    project.write("train.py", GATED)
    project.env["GATE"] = str(folder := tmp_path_factory.mktemp("gate"))
    return folder


def sweep(project, *words, space="x=1,2,3"):
    options = ["--json", "--name=a", "--on=slurm", "--sampler=grid", *words]
    return project.start("sweep", *options, "train.py:fit", space)


def ending_of(follower, status=0):
    out, err = follower.communicate(timeout=180)
    assert follower.returncode == status, err
    return json.loads(out)


def scores(summary):
    return sorted((trial["params"]["x"], trial["status"], trial["value"]) for trial in summary["trials"])


def squares(*values):
    return [(x, "succeeded", x * x) for x in values]


def job_with(project, trial, attempt=1):
    """Wait until this attempt at a trial has saved, and return its job's id."""

    def has_saved():
        kinds = [event["event"] for event in project.events(f"a/{trial:04}")]
        starts = [index for index, kind in enumerate(kinds) if kind == "attempt"]
        return len(starts) >= attempt and "metrics" in kinds[starts[-1] :]

    wait_for(has_saved, 120)
    member = [event["member"] for event in project.events("a", "trial-started") if event["number"] == trial][-1]
    return next(event["job"] for event in project.events("a", "job-joined") if event["member"] == member)


def first_steps(project, trial):
    """Return the step that each attempt at a trial began from."""
    return list(dict.fromkeys(event["values"]["first"] for event in project.events(f"a/{trial:04}", "metrics")))


def kill(project, jobs, part=""):
    """Kill those processes of some jobs whose command has this part. `scancel --signal=KILL` would warn them first."""
    doomed = []
    for process in project.processes():
        with suppress(psutil.Error):
            own = process.environ()
            ids = own.get("SLURM_JOB_ID"), f"{own.get('SLURM_ARRAY_JOB_ID')}_{own.get('SLURM_ARRAY_TASK_ID')}"
            if set(ids) & set(jobs) and part in " ".join(process.cmdline()):
                doomed.append(process)
    for process in reversed(doomed):  # The workers first, so that a launcher may yet hear of them.
        with suppress(psutil.Error):
            process.kill()


def test_it_begins_on_the_one_free_gpu_grows_and_gives_back_what_it_has_no_use_for(project, slurm, gate):
    project.write("train.py", GATED.replace('"go"', 'f"go-{x:g}"'))
    others = slurm.hold_gpus(3)
    words = "-j3", "--gpus-per-trial=1", "--sbatch=cpus-per-gpu=1", "--storage=sqlite:///copy.db"
    follower = sweep(project, *words, "--on-end=echo >> ended")
    first = job_with(project, 0)
    assert project.json("show", "a")["status"] == "running"
    slurm.run("home", "scancel", others[0])
    second = job_with(project, 1)
    for x in (1, 3):
        (gate / f"go-{x}").touch()
    # The first job ends and its pending peer is cancelled, while a trial goes on undisturbed. Two spares stay.
    wait_for(lambda: first not in slurm.jobs() and len(slurm.jobs()) == 2 + 1 + 2, 120)
    assert slurm.jobs()[second] == "RUNNING"
    (gate / "go-2").touch()
    assert scores(ending_of(follower)) == squares(1, 2, 3)
    assert (first_steps(project, 1), sorted(slurm.jobs())) == ([0], sorted(others[1:]))
    assert project.hostler("logs", "a/0000").stdout.split()[:3] == ["job", first, "GPUs"]
    assert [len(event["devices"]) for event in project.events("a", "trial-started")] == [1] * 3
    assert (project / "ended").read_text() == "\n"
    copy = optuna.load_study(study_name="a", storage=f"sqlite:///{project / 'copy.db'}")
    assert [trial.value for trial in copy.trials] == [1, 4, 9]


def test_a_trial_goes_on_from_its_checkpoint_when_its_job_or_every_job_is_killed(project, slurm, gate):
    follower = sweep(project, "-j2", space="x=1,2")
    jobs = [job_with(project, trial) for trial in (0, 1)]
    slurm.run("home", "scancel", jobs[0])
    jobs[0] = job_with(project, 0, attempt=2)
    assert first_steps(project, 1) == [0]
    kill(project, jobs)
    job_with(project, 0, attempt=3), job_with(project, 1, attempt=2)
    (gate / "go").touch()
    assert scores(ending_of(follower)) == squares(1, 2)
    assert [len(first_steps(project, trial)) for trial in (0, 1)] == [3, 2]
    assert slurm.jobs() == {}


def test_it_is_stopped_and_resumed_as_one(project, slurm, gate):
    follower = sweep(project, "-j2")
    job_with(project, 0), job_with(project, 1)
    project.hostler("stop", "a")
    assert (ending_of(follower, 143)["status"], slurm.jobs()) == ("stopped", {})
    (gate / "go").touch()
    project.hostler("resume", "--detach", "a")
    project.hostler("wait", "a")
    assert scores(project.json("show", "a")) == squares(1, 2, 3)
    assert len(first_steps(project, 0)) == 1 or first_steps(project, 0)[1] > 0


def test_where_requeueing_is_forbidden_a_run_goes_on_in_a_new_job(project, slurm, gate):
    words = "--name=a", "--on=slurm", "--sbatch=no-requeue", "--on-end=echo >> ended"
    follower = project.start("run", "--json", *words, "train.py:fit", "--x=3")
    wait_for(lambda: project.events("a", "metrics"))
    slurm.run("home", "scancel", "--batch", "--signal=URG", project.events("a", "submitted")[0]["id"])
    wait_for(lambda: any(event["values"]["first"] for event in project.events("a", "metrics")))
    (gate / "go").touch()
    assert ending_of(follower)["result"] == 9
    assert len({event["id"] for event in project.events("a", "submitted")}) == 2
    assert (project / "ended").read_text() == "\n"


@pytest.mark.release
@pytest.mark.parametrize("requeues", [True, False])
def test_at_its_wall_time_a_job_is_requeued_or_replaced(project, slurm, gate, requeues):
    follower = sweep(project, "-j1", *([] if requeues else ["--sbatch=no-requeue"]), space="x=1,2")
    job = job_with(project, 0)
    slurm.run("home", "scancel", "--batch", "--signal=URG", job)
    if requeues:
        slurm.hasten(job)
    assert (job_with(project, 0, attempt=2) == job) == requeues
    (gate / "go").touch()
    assert scores(ending_of(follower)) == squares(1, 2)
    assert first_steps(project, 0)[1] > 0


@pytest.mark.release
def test_preempted_jobs_save_and_go_on(project, slurm, gate):
    follower = sweep(project, "-j2")
    jobs = [job_with(project, trial) for trial in (0, 1)]
    slurm.run("home", "sbatch", "-p", "urgent", "-N2", "--exclusive", "-o/dev/null", "--wrap=true")
    for job in jobs:
        slurm.hasten(job)
    job_with(project, 0, attempt=2), job_with(project, 1, attempt=2)
    (gate / "go").touch()
    assert scores(ending_of(follower)) == squares(1, 2, 3)
    assert [event["cause"] for event in project.events("a", "job-left")][:2] == ["stopped"] * 2


@pytest.mark.release
def test_cancelling_all_its_jobs_ends_it(project, slurm, gate):
    follower = sweep(project, "-j2")
    job_with(project, 0), job_with(project, 1)
    slurm.run("home", "scancel", f"--name={project.events('a', 'submitted')[0]['id']}")
    assert (ending_of(follower, 143)["reason"], slurm.jobs()) == ("its cancellation in slurm", {})


@pytest.mark.release
def test_a_limit_on_submitted_jobs_slows_it_and_no_more(project, slurm, gate):
    """Slurm enforces such limits only with an accounting database, so a wrapper of `sbatch` does, in Slurm's words."""
    refusal = "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"
    wrapper = f"""
        #!/bin/bash
        last=0; for each; do [[ $each == --array=0-* ]] && last=${{each#*-*-*-}}; done
        if (( $(squeue -hr | wc -l) + last + 1 > 3 )); then echo {shlex.quote(refusal)} >&2; exit 1; fi
        exec {shutil.which("sbatch")} "$@"
    """
    (gate / "sbatch").write_text(wrapper.strip())
    (gate / "sbatch").chmod(0o755)
    project.env["PATH"] = f"{gate}:{project.env['PATH']}"
    follower = sweep(project, "-j8", space="x=1,2,3,4,5")
    job_with(project, 0), job_with(project, 1)
    wait_for(lambda: "job submit limit" in (project / "runs/a/launcher.err").read_text())
    (gate / "go").touch()
    assert scores(ending_of(follower)) == squares(1, 2, 3, 4, 5)


@pytest.mark.release
def test_jobs_that_cannot_run_trials_are_not_replaced_for_ever(project, slurm, gate):
    follower = sweep(project, "-j2", "--python=/nowhere/python")
    err = follower.communicate(timeout=180)[1]
    assert "cannot run the job" in err.splitlines()[-2] + err.splitlines()[-1]
    assert (follower.returncode, slurm.jobs()) == (2, {})


@pytest.mark.release
@pytest.mark.parametrize(
    ("words", "jobs"),
    [
        (["--gpus-per-trial=1"], 0),
        (["-j2", "--nodes=1", "--gpus-per-trial=1"], 0),
        (["-j2", "--gpus-per-trial=0.5"], 1),
        (["-j2", "--gpus-per-node=2"], 1),
        (["-j2", "--sbatch=gres=gpu:2"], 1),
    ],
)
def test_a_job_with_room_for_several_trials_runs_them(project, slurm, gate, words, jobs):
    follower = sweep(project, *words, space="x=1,2")
    wait_for(lambda: project.events("a/0001" if "-j2" in words else "a/0000", "metrics"))
    (gate / "go").touch()
    assert scores(ending_of(follower)) == squares(1, 2)
    assert len(project.events("a", "job-joined")) == jobs
    assert all(event["devices"] for event in project.events("a", "trial-started"))


@pytest.mark.release
def test_a_pruner_seeds_and_an_earlier_sweep_work_across_jobs(project, slurm):
    code = """
        import time, hostler

        def fit(x: float):
            for step in range(5):
                hostler.log(step=step, other=-x, loss=x + 1 / (step + 1))
                time.sleep(0.1)
            return x + 0.2
    """
    project.write("train.py", code)
    words = "--on=slurm", "-j3", "--pruner=median", "--seeds=2", "--seed=1"
    first = project.json("sweep", "--name=a", *words, "--trials=16", "train.py:fit", "x=0.0..1.0")
    assert project.events("a", "pruning-metric")[0]["name"] == "loss"
    assert (len(first["points"]), "pruned" in first["counts"], first["points"][0]["n"]) == (16, True, 2)
    second = project.json("sweep", "--name=b", *words, "--from=a", "--trials=4", "train.py:fit", "x=0.0..1.0")
    assert len({point["params"]["x"] for point in second["points"]}) == 20


@pytest.mark.release
def test_it_is_one_sweep_through_a_login_node(project, on):
    cluster = on("via-slurm")
    code = """
        import time, hostler

        def fit(x: int):
            if x == 1 and not hostler.restore():
                hostler.checkpoint(True, step=1)
                while not hostler.should_stop():
                    time.sleep(0.1)
            print("x is", x)
            return x * x
    """
    project.write("train.py", code)
    with receiving_on(cluster, "h1") as (port, messages):
        notify = f"--notify=json://127.0.0.1:{port}"
        words = "--name=a", "--detach", "--via=h1", "--on=slurm", "-j2", "--sampler=grid", notify
        project.hostler("sweep", *words, "train.py:fit", "x=1,2,3")
        wait_for(lambda: project.json("show", "a")["counts"] == {"running": 1, "succeeded": 2}, 120)
        project.hostler("stop", "a")
        assert project.json("show", "a")["status"] == "stopped"
        project.hostler("resume", "--detach", notify, "a")
        project.hostler("wait", "a")
        assert [each["title"] for each in messages()] == ["a stopped", "a succeeded"]
    assert (scores(project.json("show", "a")), len(project.events("a", "job-joined"))) == (squares(1, 2, 3), 3)
    assert project.hostler("logs", "a/0002").stdout == "x is 3\n"


@pytest.mark.release
@pytest.mark.parametrize("command", ["run", "sweep"])
def test_a_script_without_checkpoint_code_ends_in_a_later_job_as_if_unbroken(project, slurm, gate, command):
    step = "        optimizer.step()\n"
    pause = f"{step}        time.sleep(0 if os.path.exists(os.environ['GATE'] + '/go') else 0.05)\n"
    script = (REPOSITORY / "examples/plain_torch.py").read_text().replace(step, pause)
    project.write("plain.py", script.replace("import argparse", "import argparse, os, time"))
    words, name = ["--name=a", "--on=slurm", "--resumable", "--save-checkpoints-steps=20"], "a"
    if command == "sweep":
        words, name = [*words, "-j1", "--sampler=grid", "--metric=val_loss", "plain.py", "lr=0.02,0.03"], "a/0000"
    else:
        words.append("plain.py")
    follower = project.start(command, "--json", *words)
    wait_for(lambda: project.events(name, "checkpoint"), 120)
    (job,) = (job for job, state in slurm.jobs().items() if state == "RUNNING")
    slurm.run("home", "scancel", "--batch", "--signal=URG", job)
    slurm.hasten(job)
    (gate / "go").touch()
    assert ending_of(follower)["status"] == "succeeded"
    assert [event["status"] for event in project.events(name, "ended")] == ["stopped", "succeeded"]
    unbroken = project.hostler("run", "--name=b", "--env=OMP_NUM_THREADS=1", "plain.py").stdout
    printed = (project / "runs" / name / "logs/worker-0.log").read_text()
    assert "resumed at step" in printed + (project / "runs/a/launcher.err").read_text()
    assert [line for line in printed.splitlines() if line.startswith("val_loss")] == unbroken.splitlines()


@pytest.mark.stress
@pytest.mark.parametrize("seed", range(3))
def test_no_trial_is_lost_or_run_twice_at_once_whenever_jobs_die(project, slurm, gate, seed):
    chance, values = random.Random(seed), range(12)
    project.write("train.py", GATED.replace("steps: int = 1", "steps: int = 25"))
    others = slurm.hold_gpus(1)
    (gate / "go").touch()
    space = "x=" + ",".join(map(str, values))
    follower = sweep(project, "-j4", "--gpus-per-trial=1", "--sbatch=cpus-per-gpu=1", space=space)
    kills = 0
    while follower.poll() is None and kills < 12:
        time.sleep(chance.uniform(0.5, 5))
        running = sorted(job for job, state in slurm.jobs().items() if state == "RUNNING" and job not in others)
        # A spare that has only just started is the last job but one, and two such deaths in a row end a sweep.
        has_spare = "singleton" in slurm.run("home", "squeue", "-h", "-o%E")
        if running and has_spare:
            victims = running if chance.random() < 0.3 else [chance.choice(running)]
            if (part := chance.choice([None, "", "sweep-job"])) is None:
                slurm.run("home", "scancel", *victims, check=False)
            else:
                kill(project, victims, part)
            kills += 1
    assert scores(ending_of(follower)) == squares(*values)
    assert sorted(event["number"] for event in project.events("a", "trial-ended")) == list(values)
    assert any(first_steps(project, trial)[-1] > 0 for trial in values)
    assert {project.json("show", f"a/{trial:04}")["status"] for trial in values} == {"succeeded"}
