import csv
import io
import json
import shlex
import sqlite3

import pexpect
import pytest

from support import HOSTLER

BOWL = "def fit(x: float, y: int = 0, note: str = ''): return (x - 1) ** 2 + y"
SCRIPT = """
    import argparse
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float)
    parser.add_argument("--tag")
    args = parser.parse_args()
    print("epoch 0 val_loss: 99 loss: -1")
    print(f"tag {args.tag}, val_loss: {args.lr} and the score is {-args.lr}", end="")
"""


def values(summary):
    return [trial["value"] for trial in summary["trials"]]


def test_a_grid_runs_each_point_once_as_an_ordinary_run(project):
    project.write("a.py", BOWL)
    summary = project.json("sweep", "--name", "s", "-j", "3", "a.py:fit", "x=0,1,3", "y=range(0,2)", "note=1.10")
    assert sorted(values(summary)) == [0, 1, 1, 2, 4, 5]
    assert [trial["label"] for trial in summary["trials"]] == [f"s/000{n}" for n in range(6)]
    assert (summary["status"], summary["best"]["value"], summary["best"]["params"]["x"]) == ("succeeded", 0, 1)
    best = project.json("show", summary["best"]["label"])
    assert (best["status"], best["result"], best["params"]) == ("succeeded", 0, {"x": 1, "y": 0, "note": "1.10"})
    assert {"config.yaml", "logs", "events.jsonl"} <= {
        path.name for path in (project / "runs" / best["name"]).iterdir()
    }
    assert project.events("s/0005", "worker-mode")[-1]["warm"]
    assert len(project.json("ls", "s")) == 6
    assert "is in use" in project.refuses("sweep", "--name", "s", "a.py:fit", "x=1,2")


@pytest.mark.parametrize(
    ("target", "params", "result", "last_line"),
    [
        (["a.py:fit", "x=3,2,4", "--y", "5"], {"x": 2, "y": 5, "note": ""}, 6, []),
        (
            ["--metric=val_loss", "s.py", "lr=7,6", "--tag", "a b"],
            {"lr": 6, "tag": "a b", "args": ["--lr=6", "--tag", "a b"]},
            None,
            ["tag a b, val_loss: 6.0 and the score is -6.0"],
        ),
    ],
)
def test_show_ranks_the_trials_and_its_command_repeats_the_best(project, target, params, result, last_line):
    project.write("a.py", BOWL)
    project.write("s.py", SCRIPT)
    project.hostler("sweep", "--name", "s", "--seed", "3", *target)
    lines = project.hostler("show", "s").stdout.splitlines()
    assert lines[3].split()[:3] == ["s/0001", "succeeded", "6"]
    command = shlex.split(lines[-1].removeprefix("repeat it: "))
    assert command == ["hostler", "rerun", "s/0001"]
    again = project.hostler(*command[1:])
    assert again.stdout.splitlines()[-1:] == last_line
    _, run = project.json("ls")
    assert (run["kind"], run["status"], run["result"]) == ("run", "succeeded", result)
    assert run["params"] == {**params, "seed": 3}


def test_a_seeded_search_gives_the_same_trials_and_finds_the_minimum(project):
    project.write("a.py", BOWL)
    first, second = (project.json("sweep", "--seed=1", "--trials=25", "a.py:fit", "x=-4.0..4") for _ in range(2))
    assert values(first) == values(second)
    assert len(set(values(first))) == 25
    assert first["best"]["value"] < 0.1


@pytest.mark.parametrize(
    ("options", "expected"), [(["--metric", "val_loss"], [1, 2]), (["--metric-regex", r"score is (\S+)"], [-1, -2])]
)
def test_an_unmodified_script_is_judged_by_its_output(project, options, expected):
    project.write("s.py", SCRIPT)
    summary = project.json("sweep", "--maximize", *options, "s.py", "lr=1,2")
    assert (values(summary), summary["best"]["value"]) == (expected, max(expected))


def test_a_script_may_get_its_trial_as_a_file_or_as_hydra_takes_it(project):
    project.write("s.py", "import sys; print(sys.argv[1:-1], open(sys.argv[-1]).read())")
    project.hostler("sweep", "--name=y", "--pass-as=yaml", "s.py", "lr=1e-5,1", "--config")
    assert project.hostler("logs", "y/0000").stdout == "['--config'] lr: 1.0e-05\n\n"
    project.write("h.py", "import sys\nif False: import hydra\nprint(sys.argv[1:])")
    project.hostler("sweep", "--name=h", "h.py", "+db.lr=1,2")
    assert project.hostler("logs", "-f", "h").stdout == "==> h/0000 <==\n['+db.lr=1']\n==> h/0001 <==\n['+db.lr=2']\n"


@pytest.mark.parametrize(
    "command",
    ["", "command: ['${env}', python, '${program}', '${args_no_equals}']", "command: [sh, run.sh, '${args}']"],
)
@pytest.mark.slow
def test_a_wandb_file_runs_unchanged_until_its_target(project, command):
    project.write("s.py", SCRIPT)
    project.write("run.sh", 'python s.py "$@"')
    project.write(
        "sweep.yaml",
        f"""
        program: s.py
        method: grid
        project: anything
        metric: {{name: val_loss, goal: minimize, target: 2}}
        parameters:
          lr: {{values: [3, 2, 1]}}
        {command}
        """,
    )
    assert values(project.json("sweep", "sweep.yaml")) == [3, 2]
    assert values(project.json("sweep", "--trials", "1", "sweep.yaml")) == [3]


def test_several_objectives_give_a_pareto_front(project):
    project.write(
        "a.py", "import hostler\ndef fit(x: int):\n    hostler.log(cost=x, gain=min(x, 2))\n    return x, min(x, 2)"
    )
    for metrics in ([], ["--metric", "cost,gain"]):
        summary = project.json("sweep", *metrics, "--directions", "min,max", "a.py:fit", "x=1,2,3")
        assert (summary["best"], [trial["value"] for trial in summary["pareto"]]) == (None, [[1, 1], [2, 2]])


@pytest.mark.parametrize("poll", ["hostler.should_stop()", "False"])
def test_a_pruned_trial_ends_at_once_and_is_never_the_best(project, poll):
    project.write(
        "a.py",
        f"""
        import hostler
        def fit(x: int):
            for step in range(30):
                if {poll}:
                    return -1
                hostler.log(loss=x + 1 / (step + 1), step=step)
            return x
        """,
    )
    summary = project.json("sweep", "--name=s", "--pruner=median", "a.py:fit", "x=1,2,3,4,5,9,0")
    assert [trial["status"] for trial in summary["trials"]] == ["succeeded"] * 5 + ["pruned", "succeeded"]
    assert (summary["best"]["value"], summary["trials"][5]["value"]) == (0, None)
    assert len(project.events("s/0005", "metrics")) == 1
    assert project.json("show", "s/0005")["status"] == "pruned"


def test_trials_get_their_own_gpus_within_the_inherited_set(project):
    project.write(
        "a.py",
        """
        import fcntl, os, subprocess, time
        def fit(i: int):
            mine = os.environ["CUDA_VISIBLE_DEVICES"]
            lock = open(f"gpu{mine}", "w")
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # It holds the device after the trial's own end, and will not leave when asked.
            subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 600"], pass_fds=[lock.fileno()], start_new_session=True)
            time.sleep(0.1)
            return int(mine)
        """,
    )
    summary = project.json("sweep", "a.py:fit", "i=range(6)", env={"CUDA_VISIBLE_DEVICES": "2,5"})
    assert {trial["status"] for trial in summary["trials"]} == {"succeeded"}
    assert set(values(summary)) == {2, 5}


def test_a_share_of_a_gpu_limits_memory_and_two_make_a_gang(project):
    names = [
        "CUDA_VISIBLE_DEVICES",
        "XLA_CLIENT_MEM_FRACTION",
        "WORLD_SIZE",
        "HOSTLER_RUN_NAME",
        "OMP_NUM_THREADS",
    ]
    project.write("a.py", f"import os\ndef fit(i): return [os.environ.get(name) for name in {names}]")
    gpus = {"CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b,GPU-c,GPU-d", "OMP_NUM_THREADS": None}
    project.hostler("sweep", "--name=p", "--gpus-per-trial=0.25", "a.py:fit", "i=1,2", env=gpus)
    *settings, threads = project.json("show", "p/0001")["result"]
    assert (settings, threads.isdigit()) == (["GPU-b", "0.2031", None, "p/0001"], True)
    project.hostler("sweep", "--name=g", "--gpus-per-trial=2", "-n2", "a.py:fit", "i=1,2", env=gpus)
    assert [result[:3] for result in project.json("show", "g/0001")["results"]] == [["GPU-c,GPU-d", None, "2"]] * 2
    assert len(project.json("sweep", "--dry-run", "--gpus-per-trial=0.5", "a.py:fit", "i=1,2", env=gpus)["slots"]) == 8


@pytest.mark.parametrize("target", ["train.py:fit", "train:fit"])
def test_trials_run_the_code_as_it_was_and_still_find_their_data(project, target):
    project.write("lib/__init__.py", "")
    project.write("lib/late.py", "from pathlib import Path\nK = 100\nDATA = Path(__file__).parent / 'k.txt'")
    project.write("lib/k.txt", "10")
    project.write("here.txt", "20")
    project.write(
        "train.py",
        """
        import inspect, os, pathlib
        def fit(x: int):
            from lib import late
            assert "late.K" in inspect.getsource(fit)
            beside = pathlib.Path(__file__).with_name("here.txt").read_text()
            pathlib.Path("train.py").write_text("raise SystemExit(1)")
            pathlib.Path("lib/late.py").unlink(missing_ok=True)
            return x + late.K + int(late.DATA.read_text()) + int(open("here.txt").read()) + int(beside)
        """,
    )
    assert values(project.json("sweep", "--name=s", "--trials=2", target, "x=1,2,3")) == [151, 152]
    assert values(project.json("resume", "--trials=9", "s")) == [151, 152, 153]


def test_the_template_learns_late_imports_and_is_rebuilt_after_an_install(project):
    project.write("site-packages/.keep", "")
    project.write(
        "a.py",
        """
        import importlib, os, sys, numpy
        def fit(i: int):
            had = "numpy.polynomial" in sys.modules
            importlib.import_module("numpy." + "polynomial")
            if i == 2:
                os.mkdir("site-packages/new-1.0.dist-info")
            return [had, os.getppid(), "x"]
        """,
    )
    project.hostler("sweep", "--name=s", "a.py:fit", "i=1,2,3", env={"PYTHONPATH": str(project / "site-packages")})
    had, templates, _ = zip(*(project.json("show", f"s/000{n}")["result"] for n in range(3)), strict=True)
    assert had == (False, True, False)
    assert templates[0] == templates[1] != templates[2]


def test_csv_keeps_text_as_text(project):
    project.write("a.py", "def fit(status: str, x: int): return x")
    project.hostler("sweep", "--name=s", "a.py:fit", 'status="=1+1","a,b"', "x=-1")
    assert list(csv.reader(io.StringIO(project.hostler("show", "--csv", "s").stdout))) == [
        ["label", "status", "value", "params.status", "x"],
        ["s/0000", "succeeded", "-1.0", "'=1+1", "-1"],
        ["s/0001", "succeeded", "-1.0", "a,b", "-1"],
    ]


def test_storage_mirrors_the_study_across_a_resume(project):
    project.write("a.py", BOWL)
    project.hostler("sweep", "--name=s", "--trials=2", f"--storage=sqlite:///{project / 'db'}", "a.py:fit", "x=0.0..1")
    project.hostler("resume", "--trials=3", "s")
    database = sqlite3.connect(project / "db")
    assert database.execute("select state from trials").fetchall() == [("COMPLETE",)] * 3
    database.close()


def test_a_terminal_gets_a_live_table(project):
    project.write(
        "a.py",
        "import time, hostler\ndef fit(x, note):\n    hostler.log(loss=0.125)\n    time.sleep(0.7)\n    return x",
    )
    words = ["sweep", "--name=s", "a.py:fit", "x=2,4,3", 'note=choice("[red]")']
    terminal = pexpect.spawn(HOSTLER, words, cwd=project.path, env={**project.env, "TERM": "xterm"}, timeout=60)
    for text in ("0.125", "1/3 done, best 2, ", "left", "best: s/0000", "note=[red]", "repeat it"):
        terminal.expect_exact(text)
    terminal.read()
    assert terminal.wait() == 0


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["a.py:fit", "xx=1,2"], "did you mean --x"),
        (["a.py:fit", "x=a,b"], "is not a number"),
        (["a.py:fit", "x=2..1"], "x=2..1"),
        (["a.py:fit"], "name what to search"),
        (["a.py:fit", "x=1,2", "--x", "3"], "both searched and given"),
        (["--sampler=grid", "a.py:fit", "x=0.0..1"], "x"),
        (["--sampler=tep", "a.py:fit", "x=1,2"], "did you mean tpe"),
        (["--metric-regex=(", "a.py:fit", "x=1,2"], "--metric-regex"),
        (["--storage=nonsense", "a.py:fit", "x=1,2"], "storage"),
        (["sweep.yaml"], "scheduler"),
    ],
)
def test_bad_usage_is_told_briefly_and_leaves_the_name_free(project, words, said):
    project.write("a.py", BOWL)
    project.write("sweep.yaml", json.dumps({"program": "a.py", "scheduler": {}, "parameters": {"x": {"value": 1}}}))
    assert said in project.refuses("sweep", "--name=s", *words)
    assert not (project / "runs/s").exists()
