import json
import re
import shutil

import pytest

from clusters.counting import COUNTING, wait_until_counting
from support import HOSTLER, REPOSITORY, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm")]

PLACE = """
    import os, hostler

    def fit():
        context = hostler.context()
        return [context.rank, context.local_rank, os.environ["SLURMD_NODENAME"], context.device]
"""


@pytest.fixture
def slurm(on):
    cluster = on("slurm")
    yield cluster
    cluster.clear()


def job_of(project, name="a"):
    return wait_for(lambda: project.events(name, "submitted"))[0]["id"]


def test_options_reach_sbatch_and_a_pending_job_says_why_and_is_cancelled(project, slurm):
    project.write("train.py", "")
    words = ["--partition=gentle", "--wall-time=1h", "--account=lab", "--gpus-per-node=2", "-n4", "--sbatch=hold"]
    follower = project.start("run", "--name=a", "--on=slurm", *words, "--sbatch=comment=it's $x", "train.py")
    job = job_of(project)
    asked = slurm.run("home", "squeue", "-h", "-j", job, "-o%j|%P|%l|%a|%D|%b|%k").strip()
    assert asked == "a|gentle|1:00:00|lab|2|gres:gpu:2|it's $x"
    assert project.json("show", "a")["status"] == "pending"
    assert "it is held" in project.hostler("show", "a").stdout
    assert "is running already" in project.refuses("rm", "a")
    wait_for(lambda: "is pending: it is held" in follower.stderr.readline())
    project.hostler("stop", "a")
    assert follower.wait(60) == 143
    assert (slurm.jobs(), project.json("show", "a")["status"]) == ({}, "stopped")


def test_a_job_that_waited_runs_the_code_and_config_that_were_submitted(project, slurm):
    project.write("train.py", "import sys, helper; print('submitted', helper.NAME, open(sys.argv[2]).read())")
    project.write("helper.py", "NAME = 'helper'")
    project.write("config.yaml", "lr: 1")
    project.hostler("run", "--name=a", "--detach", "--on=slurm", "--sbatch=hold", "train.py", "--config", "config.yaml")
    for name in ("train.py", "helper.py", "config.yaml"):
        project.write(name, "raise SystemExit('edited')")
    slurm.run("home", "scontrol", "release", job_of(project))
    assert project.json("show", "--follow", "a")["status"] == "succeeded"
    assert (project / "runs/a/logs/worker-0.log").read_text() == "submitted helper lr: 1\n"


def test_mistakes_are_refused_before_anything_is_queued(project, slurm):
    project.write("train.py", PLACE)
    assert "did you mean fit" in project.refuses("run", "--on=slurm", "train.py:fitt")
    assert "did you mean train.py" in project.refuses("run", "--on=slurm", "trian.py")
    assert "invalid partition" in project.refuses("run", "--on=slurm", "--partition=none", "train.py:fit").lower()
    assert (slurm.jobs(), list(project.path.glob("runs/[!.]*"))) == ({}, [])


def test_each_gpu_gets_a_worker(project, slurm):
    project.write("train.py", PLACE)
    results = project.json("run", "--on=slurm", "--nodes=2", "--gpus-per-node=2", "train.py:fit")["results"]
    assert results == [[0, 0, "n1", "cuda:0"], [1, 1, "n1", "cuda:1"], [2, 0, "n2", "cuda:0"], [3, 1, "n2", "cuda:1"]]


@pytest.mark.parametrize(
    "asked", ["--ntasks-per-node=2 --gpus-per-task=1", "--gpus=4", "--gres=gpu:2", "--gpus-per-node=2 --cpus-per-gpu=1"]
)
def test_every_way_of_asking_an_allocation_for_gpus_works(project, slurm, asked):
    project.write("train.py", PLACE)
    words = "-N2", *asked.split(), HOSTLER, "run", "--json", "--on=slurm", "train.py:fit"
    results = json.loads(project.hostler(*words, program="salloc").stdout)["results"]
    assert results == [[0, 0, "n1", "cuda:0"], [1, 1, "n1", "cuda:1"], [2, 0, "n2", "cuda:0"], [3, 1, "n2", "cuda:1"]]


@pytest.mark.parametrize("asked", ["--gpus=3", "--ntasks=3 --gpus-per-task=1"])
def test_nodes_may_have_different_numbers_of_gpus(project, slurm, asked):
    project.write("train.py", PLACE)
    words = "-N2", *asked.split(), HOSTLER, "run", "--json", "--on=slurm", "train.py:fit"
    results = json.loads(project.hostler(*words, program="salloc").stdout)["results"]
    assert results == [[0, 0, "n1", "cuda:0"], [1, 1, "n1", "cuda:1"], [2, 0, "n2", "cuda:0"]]


@pytest.mark.parametrize(("asked", "cpus"), [(["gres=gpu:2"], "4"), (["gpus=2", "cpus-per-gpu=1"], "2")])
def test_a_gpu_gets_cpus_for_its_loaders_unless_the_user_says_how_many(project, slurm, asked, cpus):
    project.write("train.py", "import os\ndef fit():\n return os.environ['SLURM_JOB_CPUS_PER_NODE']")
    words = [f"--sbatch={each}" for each in asked]
    assert project.json("run", "--on=slurm", *words, "train.py:fit")["results"] == [cpus] * 2


@pytest.mark.parametrize(("option", "problem"), [("--nodes=2", "has 1"), ("--gpus-per-node=2", "no GPU is visible")])
def test_an_allocation_that_has_less_than_was_asked_for_is_refused(project, slurm, option, problem):
    project.write("train.py", "")
    ended = project.hostler("-N1", HOSTLER, "run", "--on=slurm", option, "train.py", program="salloc", status=2)
    assert problem in ended.stderr


def test_a_worker_has_the_jobs_variables_and_not_those_of_our_step(project, slurm):
    project.write("train.py", "import os\ndef fit():\n return dict(os.environ)")
    seen = project.json("run", "--on=slurm", "--sbatch=cpus-per-task=3", "train.py:fit")["result"]
    assert (seen["SLURM_JOB_ID"], seen["SLURM_CPUS_PER_TASK"]) == (job_of(project, seen["HOSTLER_RUN_NAME"]), "3")
    assert [name for name in seen if re.match("SLURM_(STEP|NTASKS|PROCID|LOCALID)", name)] == []


def test_a_users_defaults_for_squeue_do_not_hide_the_job(project, slurm):
    project.write("train.py", "")
    project.env |= {"SQUEUE_PARTITION": "urgent", "SQUEUE_USERS": "nobody", "SCANCEL_PARTITION": "urgent"}
    project.hostler("run", "--name=a", "--detach", "--on=slurm", "--sbatch=hold", "train.py")
    assert "it is held" in project.hostler("show", "a").stdout
    project.hostler("stop", "a")
    assert slurm.jobs() == {}


@pytest.mark.release
def test_lightnings_trials_get_a_log_folder_each(project, slurm):
    shutil.copytree(REPOSITORY / "tests/integrations/programs", project.path, dirs_exist_ok=True)
    project.hostler("sweep", "--name=s", "--on=slurm", "--metric=val_loss", "with_lightning.py", "lr=0.01,0.02")
    # Each has the version that it would have alone, and not the id of the job, which all trials share.
    saved = sorted(project.path.glob("runs/s/*/project-outputs/lightning_logs/version_0/checkpoints/*.ckpt"))
    assert [path.relative_to(project.path).parts[2] for path in saved] == ["0000", "0001"]
    assert saved[0].read_bytes() != saved[1].read_bytes()


@pytest.mark.parametrize("launch", [("salloc", "-N2", "-n3"), ("srun", "-N2", "-n3")], ids=lambda words: words[0])
def test_a_users_own_allocation_or_srun_gives_the_ranks(project, slurm, launch):
    project.write("train.py", PLACE)
    backend = ["--on=slurm"] * (launch[0] == "salloc")
    shown = project.hostler(*launch[1:], HOSTLER, "run", "--json", *backend, "train.py:fit", program=launch[0])
    assert json.loads(shown.stdout)["results"] == [[0, 0, "n1", "cpu"], [1, 1, "n1", "cpu"], [2, 0, "n2", "cpu"]]


@pytest.mark.parametrize("partition", ["main", "gentle"])
def test_a_preempted_job_saves_and_goes_on(project, slurm, partition):
    project.write("train.py", COUNTING)
    follower = project.start("run", "--name=a", *slurm.options, f"--partition={partition}", "train.py:fit")
    wait_until_counting(project)
    slurm.run("home", "sbatch", "-p", "urgent", "-N2", "--exclusive", "-o/dev/null", "--wrap=true")
    slurm.hasten(job_of(project))
    wait_until_counting(project, attempt=2)
    project.hostler("stop", "a")
    assert follower.wait(60) == 143
    before, _, after, _ = (event["value"] for event in project.events("a", "result"))
    assert after[0] == before[1] > 0


@pytest.mark.parametrize("words", ["run a.py:fit --x=1", "sweep a.py:fit x=1,2"])
def test_code_that_ends_just_before_the_launcher_gets_slurms_sigterm_has_not_succeeded(project, slurm, words):
    code = """
        import atexit, json, os, signal, time

        def signal_the_launcher():
            time.sleep(0.5)
            events = map(json.loads, open("runs/a/events.jsonl"))
            os.kill([event["pid"] for event in events if event["event"] == "launched"][-1], signal.SIGTERM)
            time.sleep(0.5)

        def fit(x: int):
            atexit.register(signal_the_launcher)
            return 79
    """
    project.write("a.py", code)
    command, *rest = words.split()
    project.hostler(command, "--name=a", "--detach", "--on=slurm", "--nodes=1", *rest)
    ended = wait_for(lambda: project.events("a" if command == "run" else "a/0000", "ended"))
    assert ended[0]["status"] == "stopped"
    project.hostler("stop", "a", status=None)


@pytest.mark.release
def test_at_the_wall_time_warning_it_saves_and_is_queued_again(project, slurm):
    project.write("train.py", COUNTING)
    project.hostler("run", "--name=a", "--detach", *slurm.options, "--wall-time=2m", "train.py:fit")
    wait_for(lambda: project.events("a", "ended"), 120)
    slurm.hasten(job_of(project))
    wait_until_counting(project, attempt=2)
    slurm.run("home", "scancel", job_of(project))
    wait_for(lambda: not slurm.jobs())
    assert project.events("a", "ended")[0]["reason"] == "the end of its wall time"
    assert project.json("show", "a")["status"] == "stopped"
    before, _, after, _ = (event["value"] for event in project.events("a", "result"))
    assert after[0] == before[1] > 0


def test_a_job_that_saves_nothing_that_we_know_of_is_queued_again_only_within_its_restarts(project, slurm):
    project.write("train.py", "import time\nprint('up')\ntime.sleep(100)")
    follower = project.start("run", "--name=a", "--on=slurm", "--restarts=1", "train.py")
    assert follower.stdout.readline() == "up\n"
    slurm.run("home", "scancel", "--batch", "--signal=URG", job_of(project))
    slurm.hasten(job_of(project))
    assert follower.stdout.readline() == "up\n"
    slurm.run("home", "scancel", "--batch", "--signal=URG", job_of(project))
    assert "--restarts N allows N more" in follower.communicate(timeout=60)[1]


def test_a_preempted_sweep_counts_each_trial_once(project, slurm):
    project.write("train.py", COUNTING)
    words = [*slurm.sweep_options, "--metric=count", "train.py:fit", "steps=60,61,5"]
    follower = project.start("sweep", "--json", "--name=a", *words)
    wait_for(lambda: project.events("a/0000", "checkpoint") and project.events("a/0001", "checkpoint"))
    slurm.run("home", "sbatch", "-p", "urgent", "-N2", "--exclusive", "-o/dev/null", "--wrap=true")
    slurm.hasten(job_of(project))
    summary = json.loads(follower.communicate(timeout=120)[0])
    assert [trial["status"] for trial in summary["trials"]] == ["succeeded"] * 3
    assert project.json("show", "a/0000")["result"][0] > 0
