"""A launcher goes on deciding while it reconnects to a host or copies from one."""

import json
import signal
import sys

import pytest

from slow_disk import SLOW_DISK
from support import wait_for

# A worker on h2 takes its agent with it, the first time. After that, `ssh` hangs until the file `release` exists.
DYING = """
    import os, signal, time, hostler

    def fit(x: int = 0, steps: int = 10**6):
        if os.uname().nodename == "h2" and not os.path.exists(marker := os.path.expanduser(f"~/{os.environ['ONCE']}")):
            open(marker, "w").close()
            template = os.getppid()
            os.kill(int(open(f"/proc/{template}/stat").read().rpartition(")")[2].split()[1]), signal.SIGKILL)
            time.sleep(600)
        for step in range(steps):
            hostler.log(loss=1)
            if hostler.should_stop():
                break
            time.sleep(0.02)
        return x
"""
WRITING = """
    import hostler

    def fit():
        (hostler.context().run_dir / "model").write_text("weights")
        return 1
"""


@pytest.fixture
def ssh(on):
    return on("ssh")


@pytest.fixture
def dying(project, ssh):
    """Return the options of a job whose second connection to h2 hangs."""
    project.write("train.py", DYING)
    project.write(
        "bin/ssh",
        f"""
        #!/bin/sh
        case "$*" in *"-- h2 "*)
            [ -e connected ] && touch reconnecting && until [ -e release ]; do sleep 0.02; done
            touch connected
        esac
        exec {ssh.folder}/bin/ssh "$@"
        """,
    ).chmod(0o755)
    project.env["PATH"] = f"{project / 'bin'}:{project.env['PATH']}"
    return [*ssh.options, f"--env=ONCE={project.path.name}"]


@pytest.mark.slow
@pytest.mark.parametrize("reason", ["Ctrl-C", "its time limit"])
def test_a_run_is_stopped_while_a_host_reconnects(project, dying, reason):
    limit = [] if reason == "Ctrl-C" else ["--time-limit=8"]
    launcher = project.start("run", "--name=a", *dying, "--restarts=1", *limit, "train.py:fit")
    wait_for((project / "reconnecting").exists)
    if not limit:
        launcher.send_signal(signal.SIGINT)
    assert launcher.wait(40) == (0 if limit else 130)  # Sooner than the wait for a host's greeting ends.
    [ended] = project.events("a", "ended")
    assert (ended["status"], ended["reason"], len(project.events("a", "attempt"))) == ("stopped", reason, 1)


def test_a_run_restarts_on_a_host_that_is_slow_to_come_back(project, dying):
    launcher = project.start("run", "--json", *dying, "--restarts=1", "train.py:fit", "--x=4", "--steps=3")
    wait_for((project / "reconnecting").exists)
    (project / "release").touch()
    summary = json.loads(launcher.communicate()[0])
    assert (summary["results"], summary["restarts"]) == ([4, 4], 1)


def test_a_sweep_goes_on_while_a_host_reconnects_and_then_uses_it_again(project, dying):
    launcher = project.start("sweep", "--name=s", *dying, "--sampler=random", "train.py:fit", "x=1..1000", "--steps=5")
    wait_for((project / "reconnecting").exists)
    before = len(project.events("s", "trial-ended"))
    wait_for(lambda: len(project.events("s", "trial-ended")) >= before + 3)
    hosts = lambda: [event["host"] for event in project.events("s", "trial-started")]  # noqa: E731
    assert hosts().count("h2") == 1
    (project / "release").touch()
    wait_for(lambda: hosts().count("h2") > 2)
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait(60) == 130
    assert "failed" not in {event["status"] for event in project.events("s", "trial-ended")}


@pytest.mark.parametrize("gives_up", [False, True])
def test_ctrl_c_waits_for_files_to_be_copied_back_and_a_second_one_leaves_them_on_the_host(project, ssh, gives_up):
    project.write("train.py", WRITING)
    project.write("slow.py", SLOW_DISK)
    launcher = project.start("slow.py", "run", "--name=a", "--hosts=h1", "train.py:fit", program=sys.executable)
    wait_for((project / "syncing").exists)
    launcher.send_signal(signal.SIGINT)
    assert any("Ctrl-C gives that up" in line for line in launcher.stderr)
    if gives_up:
        launcher.send_signal(signal.SIGINT)
        assert launcher.wait(60) == 130
        [left] = [path for scratch in ssh.scratch_left() for path in scratch.glob("runs/a/model")]
        assert f"the files in h1:{left.parent} stay there" in launcher.stderr.read()
        assert (project.json("show", "a")["status"], left.read_text()) == ("stopped", "weights")
    else:
        (project / "release").touch()
        assert launcher.wait(60) == 0
        assert (project.json("show", "a")["status"], (project / "runs/a/model").read_text()) == ("succeeded", "weights")
