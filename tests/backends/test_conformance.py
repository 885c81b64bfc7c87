"""What must hold on every back end."""

import json
import signal

import psutil
import pytest

from clusters.counting import COUNTING, wait_until_counting
from support import REPOSITORY, wait_for

SLOW_KINDS = ("mpi", "slurm", "ray", "kubernetes", "vertex", "via", "via-slurm")
KINDS = [
    "local",
    "ssh",
    *(pytest.param(kind, marks=pytest.mark.slow) for kind in SLOW_KINDS),
]
AWKWARD = ['it\'s "a b" $HOME;*', "", "64(x2)", "line\nbreak\\", "\u00fc\u4e16", "--name"]
SECRET = "hunter" + "2" * 9


@pytest.fixture(params=KINDS)
def cluster(request, on):
    return on(request.param)


def test_words_variables_output_metrics_and_results_arrive_unchanged(project, cluster):
    project.write("helper/tools.py", "VALUE = 7")
    project.write(
        "train.py",
        """
        import json, os, sys, hostler
        from helper import tools

        context = hostler.context()
        print(json.dumps([context.rank, sys.argv[1:], [os.environ[f"V{n}"] for n in range(6)], tools.VALUE]))
        sys.stdout.buffer.write(bytes(range(14, 256)) + b"\\n")
        assert os.environ["TOKEN"] == "hunter" + "2" * 9
        hostler.log({f"from_{context.rank}": os.environ["WORLD_SIZE"]})
        (context.run_dir / f"made-by-{context.rank}").write_bytes(bytes(range(256)) * 10_000)
        """,
    )
    variables = [f"--env=V{index}={value}" for index, value in enumerate(AWKWARD)] + [f"--env=TOKEN={SECRET}"]
    shown = project.hostler("run", "--name=a", *cluster.options, *variables, "train.py", *AWKWARD, errors="replace")
    for rank in (0, 1):
        line = json.dumps([rank, AWKWARD, AWKWARD, 7])
        assert f"[{rank}] {line}\n" in shown.stdout
        assert (project / f"runs/a/logs/worker-{rank}.log").read_bytes() == b"%s\n%s\n" % (
            line.encode(),
            bytes(range(14, 256)),
        )
        assert (project / f"runs/a/made-by-{rank}").read_bytes() == bytes(range(256)) * 10_000
    summary = project.json("show", "a")
    assert (summary["status"], summary["metrics"]) == ("succeeded", {"from_0": "2", "from_1": "2"})
    # The other variables' values are also arguments, which are recorded.
    files = {path: path.read_bytes() for path in (project / "runs").rglob("*") if path.is_file()}
    assert b'"TOKEN"' in files[project / "runs/a/run.json"]
    assert [path for path, content in files.items() if SECRET.encode() in content] == []


@pytest.mark.release_with("vertex", "via-slurm")
def test_the_first_failure_is_the_last_thing_on_the_screen(project, cluster):
    project.write(
        "train.py",
        """
        import time, hostler

        def fit():
            time.sleep(100 * hostler.context().is_chief)
            raise KeyError("the cause")
        """,
    )
    shown = project.hostler("run", "--name=a", *cluster.options, "train.py:fit", status=1).stderr
    assert shown.splitlines()[-2:] == ["KeyError: 'the cause'", "log: runs/a/logs/worker-1.log"]
    host = project.events("a", "attempt")[0]["workers"][1]["host"]
    assert project.json("show", "a")["error"] == {"rank": 1, "host": host, "type": "KeyError", "message": "'the cause'"}


@pytest.mark.release_with("vertex", "via-slurm")
def test_a_restart_gives_every_rank_the_last_checkpoint(project, cluster):
    project.write("train.py", COUNTING)
    summary = project.json("run", *cluster.options, "--restarts=1", "train.py:fit", "--steps=9", "--crash-at=7")
    assert (summary["results"], summary["restarts"]) == ([[7, 9], [7, 9]], 1)
    assert len(list(project.path.glob("runs/*/checkpoints/*"))) <= 6


@pytest.mark.release_with("vertex", "via-slurm", "ray", "kubernetes")
def test_a_folder_that_both_ranks_fill_is_whole_on_both_after_a_resume(project, cluster):
    project.write(
        "train.py",
        """
        import hostler

        def fit():
            context = hostler.context()
            if context.restarts:
                return {path.name: path.stat().st_size for path in context.latest_checkpoint.iterdir()}
            with hostler.checkpoint_folder(1) as folder:
                (folder / f"shard-{context.rank}").write_bytes(bytes(3_000_000 + context.rank))
            raise RuntimeError("later")
        """,
    )
    project.hostler("run", "--name=a", *cluster.options, "train.py:fit", status=1)
    assert project.json("resume", "a")["results"] == [{"shard-0": 3_000_000, "shard-1": 3_000_001}] * 2


@pytest.mark.release_with("vertex", "ray")
def test_a_detached_run_stops_at_one_call_and_resumes(project, cluster):
    project.write("train.py", COUNTING)
    project.hostler("run", "--name=a", "--detach", *cluster.options, "train.py:fit")
    wait_until_counting(project)
    assert project.json("show", "a")["status"] == "running"
    assert "is running already" in project.refuses("resume", "a")
    project.hostler("stop", "a")
    summary = project.json("show", "a")
    (_, last), other = summary["results"]
    assert (summary["status"], other) == ("stopped", [0, last])
    wait_for(lambda: not project.processes(), 10)
    project.write("train.py", "import hostler\ndef fit():\n return hostler.restore()")
    resumed = project.json("resume", "a")
    assert (resumed["status"], resumed["results"]) == ("succeeded", [last, last])


@pytest.mark.release_with("vertex", "via-slurm", "ray", "kubernetes")
def test_the_live_view_follows_a_detached_run_to_its_end(project, cluster):
    project.write("train.py", COUNTING)
    project.hostler("run", "--name=a", "--detach", *cluster.options, "train.py:fit", "--steps=20")
    summary = project.json("show", "--follow", "a")
    assert (summary["status"], summary["results"]) == ("succeeded", [[0, 20], [0, 20]])


@pytest.mark.release_with("vertex", "via-slurm", "ray", "kubernetes")
def test_ctrl_c_stops_the_job_in_good_order(project, cluster):
    project.write("train.py", COUNTING)
    launcher = project.start("run", "--name=a", *cluster.options, "train.py:fit")
    wait_until_counting(project)
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait(60) == 128 + signal.SIGINT
    summary = project.json("show", "a")
    assert summary["status"] == "stopped"
    assert summary["results"][0] == summary["results"][1] != None  # noqa: E711


@pytest.mark.parametrize("victim", ["launcher", "agent"])
@pytest.mark.release_with("vertex")
def test_nothing_is_left_after_kill_9(project, cluster, victim):
    project.write("train.py", COUNTING)
    project.start("run", "--name=a", *cluster.options, "train.py:fit")
    wait_until_counting(project)
    if victim == "launcher":
        process = psutil.Process(project.events("a", "launched")[0]["pid"])
    else:
        process = psutil.Process(project.events("a", "worker-started")[0]["pid"]).parent().parent()
    assert process in project.processes() or cluster.options[:2] == ("--on", "ray")
    process.kill()
    wait_for(lambda: not project.processes(), 90 if cluster.is_queued else 20)
    assert project.json("show", "a")["status"] == (
        "lost" if victim == "launcher" and not cluster.is_queued else "failed"
    )


@pytest.mark.release_with("vertex", "via-slurm")
def test_a_sweep_uses_every_slot_and_its_trials_are_warm(project, cluster):
    project.write(
        "train.py",
        """
        import time, hostler

        def fit(x: int):
            time.sleep(0.3)
            hostler.checkpoint(x)
            (hostler.context().run_dir / "own").write_text(str(x))
            print("trial", x)
            return (x - 3) ** 2
        """,
    )
    summary = project.json("sweep", "--name=s", *cluster.sweep_options, "train.py:fit", "x=1,2,3,4,5,6")
    assert (summary["best"]["params"], len(summary["trials"])) == ({"x": 3}, 6)
    assert {event["slot"] for event in project.events("s", "trial-started")} == {0, 1}
    for trial in summary["trials"]:
        folder = project / "runs" / trial["label"]
        assert (folder / "own").read_text() == str(trial["params"]["x"])
        assert (folder / "logs/worker-0.log").read_text() == f"trial {trial['params']['x']}\n"
        assert len(list(folder.glob("checkpoints/*/state.pickle"))) == 1
        assert project.events(trial["label"], "worker-mode")[0]["warm"]


@pytest.mark.release_with("vertex", "via-slurm")
def test_a_closure_runs_from_python(project, cluster):
    words = [str(word) for word in cluster.options]
    options = {
        flag.replace("-n", "workers", flag == "-n").lstrip("-"): value
        for flag, value in zip(words[::2], words[1::2], strict=True)
    }
    code = f"""
        import fractions, hostler
        half = fractions.Fraction(1, 2)
        print(hostler.run(lambda: half + hostler.context().rank, **{options!r}).results)
    """
    assert project.python(project.write("caller.py", code)).stdout == "[Fraction(1, 2), Fraction(3, 2)]\n"


def test_a_dry_run_contacts_nothing(project, cluster):
    project.write("train.py", "")
    project.prefix = ["unshare", "--net"]
    planned = project.json("run", "--dry-run", "--env=TOKEN=hunter2", *cluster.options, "train.py")
    assert [worker["rank"] for worker in planned["workers"]] == [0, 1]
    assert "hunter2" not in json.dumps(planned)
    assert not (project / "runs").exists()


@pytest.mark.slow
@pytest.mark.release
def test_pytorch_trains_the_digits(project, cluster):
    project.write("digits.py", (REPOSITORY / "examples/digits_torch.py").read_text())
    assert project.json("run", *cluster.options, "-s", "ddp", "digits.py:fit", "--epochs=10")["result"] > 0.9
