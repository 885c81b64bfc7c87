import json
import shutil

import pytest

import hostler
from support import wait_for

WAITING = """
    import os, time, hostler
    def fit(lr: float = 1):
        print("hello from", hostler.context().rank)
        hostler.log(loss=lr, step=3)
        while not (os.path.exists("go") or hostler.should_stop()):
            time.sleep(0.01)
        print("bye")
        return lr
"""


def test_a_detached_run_is_listed_followed_stopped_resumed_and_removed(project):
    project.write("a.py", WAITING)
    assert project.hostler("run", "--detach", "--name", "a", "-n", "2", "a.py:fit", "--lr=0.5").stdout == "a\n"
    follower = project.start("logs", "-f", "a")
    assert {follower.stdout.readline(), follower.stdout.readline()} == {"[0] hello from 0\n", "[1] hello from 1\n"}
    assert project.hostler("ls").stdout.splitlines()[1].split()[:2] == ["a", "running"]
    assert "is in use" in project.refuses("run", "--name", "a", "a.py")
    assert "running already" in project.refuses("resume", "a")
    assert "hostler stop a" in project.refuses("rm", "a")

    assert "a: stopped" in project.hostler("stop", "a").stderr
    assert sorted(follower.stdout) == ["[0] bye\n", "[1] bye\n"]
    shown = " ".join(project.hostler("show", "a").stdout.split())
    assert "status stopped (by hostler stop)" in shown
    assert "params lr=0.5 metrics loss=0.5 (step 3)" in shown

    assert project.json("resume", "--detach", "a")["status"] in ("pending", "running")
    project.write("go", "")
    wait_for(lambda: project.json("show", "runs/a")["status"] == "succeeded")
    assert project.hostler("logs", "a", "--rank", "1", "-f").stdout == "hello from 1\nbye\n" * 2
    assert "no rank 2" in project.refuses("logs", "a", "--rank", "2")
    assert "did you mean a" in project.refuses("rm", "a", "aa")
    project.hostler("rm", "a")
    assert list(project.path.glob("runs/[!.]*")) == []


def test_the_folder_records_what_the_run_was_made_with(project):
    project.write("a.py", "import helper")
    project.write("helper.py", "")
    for words in (
        ["init", "-q"],
        ["add", "."],
        ["-c", "user.name=t", "-c", "user.email=t@example.org", "commit", "-qm."],
    ):
        project.hostler(*words, program="git")
    project.hostler("run", "--name", "a", "a.py")
    record = json.loads((project / "runs/a/run.json").read_text())
    assert record["git"] == {
        "commit": project.hostler("rev-parse", "HEAD", program="git").stdout.strip(),
        "dirty": False,
    }
    assert (record["format"], record["packages"]["pytest"]) == (1, pytest.__version__)
    assert sorted(path.name for path in (project / "runs/a/code").iterdir()) == ["a.py", "helper.py"]


def test_a_dry_run_prints_the_plan_and_starts_nothing(project):
    project.write("a.py", "open('ran', 'w')")
    plan = project.json("run", "--dry-run", "-s", "parameter-server", "-n", "2", "--ps", "1", "a.py")
    assert [worker["role"] for worker in plan["workers"]] == ["chief", "worker", "worker", "ps"]
    assert plan["workers"][1] == {"rank": 1, "local_rank": 1, "role": "worker", "host": "localhost"}
    assert plan["request"] is None
    assert "RANK" in project.hostler("--dry-run", "run", "a.py").stdout
    assert [path.name for path in project.path.iterdir()] == ["a.py"]


def test_a_wrong_command_gets_a_hint(project):
    assert "did you mean run?" in project.refuses("rnu")
    assert "`hostler run a.py`" in project.refuses("a.py")
    assert project.hostler("--version").stdout == f"hostler {hostler.__version__}\n"


@pytest.mark.parametrize(
    "words", [["-c", "import hostler"], ["-m", "hostler", "--help"], ["-m", "hostler", "sweep", "-h"]]
)
def test_help_and_import_load_no_library(project, words):
    lines = project.python("-X", "importtime", *words).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}
    assert "hostler" in imported
    assert not imported & {"torch", "tensorflow", "keras", "jax", "optuna", "numpy", "rich", "ruamel"}


def test_every_public_name_exists():
    assert all(callable(getattr(hostler, name)) for name in hostler.__all__)


def test_doctor_says_what_is_there_and_what_is_missing(project):
    findings = {each["name"]: each for each in project.json("doctor")}
    assert findings["back end local"]["found"]
    assert not findings["GPUs"]["found"]
    assert "GPU 5" in project.hostler("doctor", env={"CUDA_VISIBLE_DEVICES": "2,5"}).stdout


def test_doctor_takes_podman_for_docker(project):
    podman = project.write("podman", "#!/bin/sh")
    podman.chmod(0o755)
    findings = project.json("doctor", env={"PATH": str(podman.parent)})
    assert {"name": "back end docker", "found": True, "detail": str(podman)} in findings


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("r", ["run", "report", "resume", "rerun", "rm"]),
        ("run --time", ["--time-limit"]),
        ("run -s mi", ["mirrored"]),
        ("run a.py --time", []),
        ("tpu ''", ["reroute", "exec", "shell"]),
        ("tpu --tpu-host gw e", ["exec"]),
        ("tpu reroute --tpu", ["--tpu-host", "--tpu-rules"]),
        ("tpu exec a.py --tpu", []),
        ("show m", ["my\\ run"]),
    ],
)
def test_bash_completes_commands_options_values_and_names(project, typed, offered):
    project.write("runs/my run/run.json", "{}")
    script = (
        f"source <(hostler completion bash); COMP_WORDS=(hostler {typed}); COMP_CWORD={len(typed.split())}; "
        '_hostler; for word in "${COMPREPLY[@]}"; do echo "$word"; done'
    )
    assert project.hostler("-c", script, program="bash").stdout.splitlines() == offered


@pytest.mark.skipif(not shutil.which("fish"), reason="fish is not installed")
def test_fish_completes(project):
    script = "hostler completion fish | source; complete -C 'hostler run --time'"
    assert project.hostler("-c", script, program="fish", env={"HOME": str(project.path)}).stdout.split() == [
        "--time-limit"
    ]


@pytest.mark.skipif(not shutil.which("zsh"), reason="zsh is not installed")
def test_zsh_completes(project):
    import pexpect

    shell = pexpect.spawn("zsh", ["-f"], cwd=project.path, env={**project.env, "TERM": "dumb"}, timeout=60)
    shell.sendline("autoload compinit; compinit -uD; source <(hostler completion zsh); echo $((6*7))")
    shell.expect("42")
    shell.send("hostler run --time\t")
    assert shell.expect("-limit") == 0
    shell.close(force=True)


def test_the_commands_that_it_suggests_work_as_they_stand(project):
    project.write("a.py", WAITING)
    err = project.hostler("run", "--root", "else where", "--name", "my run", "--time-limit=0", "a.py:fit").stderr
    project.write("go", "")
    assert "succeeded" in project.hostler("-c", err.split("`")[1] + " --time-limit=1h", program="sh").stderr


def test_odd_values_are_recorded_and_shown(project):
    project.write(
        "a.py",
        """
        class Shy:
            def __repr__(self):
                raise ValueError
        def fit(note: str):
            loop = [Shy()]
            loop += [loop, loop]
            return loop
        """,
    )
    summary = project.json("run", "--name=a", "a.py:fit", "--note", "\x1b[2J\udcff")
    assert "Shy object" in summary["result"][0]
    assert "note=\\x1b[2J\\udcff" in project.hostler("show", "a").stdout


def test_too_many_workers_for_the_limit_of_open_files_is_bad_usage(project):
    project.write("a.py", "")
    assert "lower -n" in project.refuses("-c", "ulimit -n 200; hostler run -n 99 a.py", program="sh")
    project.hostler("-c", "ulimit -Sn 64; hostler run -n 20 a.py", program="sh")


def test_more_runs_are_removed_than_files_may_be_open(project):
    project.write("empty.py", "")
    project.hostler("run", "--name=0", "empty.py")
    for number in range(1, 100):
        shutil.copytree(project / "runs/0", project / f"runs/{number}")
    project.prefix = ["prlimit", "--nofile=50"]
    project.hostler("rm", *range(100))
    assert project.json("ls") == []


def test_a_resume_whose_snapshot_cannot_be_written_is_refused(project):
    project.write("train.py", "raise SystemExit(3)")
    project.hostler("run", "--name=a", "train.py", status=1)
    project.write("train.py", "#" * 200_000)
    project.prefix = ["prlimit", "--fsize=100000"]
    assert "cannot copy the code" in project.refuses("resume", "a")
    assert [
        path.name for path in sorted(project.path.glob("runs/a/*")) if "code" in path.name or "draft" in path.name
    ] == [".code.json", "code"]
    assert project.json("show", "a")["restarts"] == 0


def test_no_command_claims_more_than_it_has_done(project):
    project.write("a.py", "")
    said = project.hostler("run", "--name=a", "--queue", "--detach", "a.py").stderr
    assert "waits" not in said
    project.hostler("wait", "a")
    assert "nothing was fetched" in project.hostler("fetch", "a").stderr
    (project / "runs/b").symlink_to(project / "runs/a")
    assert "removed the link b; the run is still in" in project.hostler("rm", "b").stderr
    assert project.json("show", "a")["status"] == "succeeded"


def test_windows_is_pointed_to_wsl(project):
    pretend = "import sys, hostler; from hostler._core.cli.main import main; sys.platform = 'win32'"
    pretend += "; sys.modules['fcntl'] = None"
    [line] = project.python("-c", f"{pretend}; main('ls')", status=2).stderr.splitlines()
    assert "WSL" in line
    assert "WSL" in project.python("-c", f"{pretend}; hostler.run", status=1).stderr.splitlines()[-1]
