"""A host that comes back is used again."""

import json
import signal

import pytest

from clusters.base import kill_tree
from hostler._core.supervisor.restarts import pause_before_restart
from support import wait_for

COUNTING = """
    import time, hostler
    def fit(until_workers: int = 2):
        context, first = hostler.context(), hostler.restore() or 0
        for step in range(first, 10**6):
            hostler.log(step=step, workers=context.world_size)
            if context.restarts and context.world_size == until_workers:
                return first
            hostler.checkpoint(step + 1, step)
            time.sleep(0.05)
"""


@pytest.fixture
def ssh(on, project):
    project.write("train.py", COUNTING)
    cluster = on("ssh")
    yield cluster
    for host, server in cluster.servers.items():
        if server.poll() is not None:
            cluster.start_host(host)


def wait_for_line(launcher, words):
    assert any(words in line for line in launcher.stderr)


def test_restarts_without_progress_back_off():
    assert [pause_before_restart(count) for count in (1, 2, 3, 4, 10**6)] == [0, 0.5, 1, 2, 30]


def test_a_run_waits_for_its_host(project, ssh):
    launcher = project.start("run", "--json", "--name=a", *ssh.options, "--restarts=1", "train.py:fit")
    wait_for(lambda: project.events("a", "checkpoint"))
    kill_tree(ssh.servers["h2"])
    wait_for_line(launcher, "waiting for h2 to come back")
    ssh.start_host("h2")
    summary = json.loads(launcher.stdout.read())
    assert (summary["status"], summary["restarts"], len(summary["results"])) == ("succeeded", 1, 2)
    assert summary["result"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("command", [["run", "--restarts=1"], ["sweep"]])
def test_a_job_waits_no_longer_than_the_start_timeout(project, ssh, command):
    space = ["until_workers=8,9"] * (command == ["sweep"])
    launcher = project.start(*command, "--name=a", "--hosts=h1", "--start-timeout=2", "train.py:fit", *space)
    wait_for(lambda: list(project.path.glob("runs/a/**/state.pickle")))
    kill_tree(ssh.servers["h1"])
    said = launcher.communicate(timeout=60)[1]
    assert launcher.returncode == 1 and "waiting for h1" in said and "h1 is lost" in said


@pytest.mark.slow
def test_a_run_that_began_without_a_host_grows_after_a_checkpoint_with_no_restart_used(project, ssh):
    kill_tree(ssh.servers["h1"])
    launcher = project.start("run", "--json", "--name=a", *ssh.options, "--min-workers=1", "train.py:fit")
    wait_for(lambda: project.events("a", "checkpoint"))
    ssh.start_host("h1")
    summary = json.loads(launcher.communicate(timeout=60)[0])
    hosts = [[worker["host"] for worker in event["workers"]] for event in project.events("a", "attempt")]
    assert (summary["status"], hosts, project.events("a", "failure")) == ("succeeded", [["h2"], ["h1", "h2"]], [])
    assert summary["result"] > 0


@pytest.mark.slow
def test_a_sweep_takes_a_host_that_was_down_at_the_start_and_takes_it_back_after_a_loss(project, ssh):
    project.write("trial.py", "import time\ndef fit(x: int):\n time.sleep(0.2)\n return x")
    kill_tree(ssh.servers["h2"])
    launcher = project.start("sweep", "--name=s", *ssh.options, "--min-workers=1", "trial.py:fit", "x=1..9999")

    def trials_on_h2():
        return [event["host"] for event in project.events("s", "trial-started")].count("h2")

    wait_for(lambda: project.events("s", "trial-ended"))
    ssh.start_host("h2")
    wait_for(trials_on_h2)
    kill_tree(ssh.servers["h2"])
    wait_for_line(launcher, "hostler: going on without h2")
    before = trials_on_h2()
    ssh.start_host("h2")
    wait_for(lambda: trials_on_h2() > before + 1)
    launcher.send_signal(signal.SIGINT)
    launcher.communicate(timeout=60)
    assert "failed" not in {event["status"] for event in project.events("s", "trial-ended")}


@pytest.mark.slow
def test_a_trial_spans_hosts_and_runs_again_when_a_lost_one_is_back(project, ssh):
    project.write(
        "span.py",
        """
        import time, torch, torch.distributed as dist, hostler
        def fit(x: int):
            dist.all_reduce(total := torch.tensor(x))
            hostler.log(total=total.item())
            while x == 2 and not hostler.context().restarts:
                time.sleep(1)
            return total.item()
        """,
    )
    words = "--json", "--name=s", "--hosts=h1:1,h2:1", "-n2", "-s", "ddp", "span.py:fit", "x=1,2,3"
    launcher = project.start("sweep", *words)
    wait_for(lambda: project.events("s/0001", "metrics"))
    kill_tree(ssh.servers["h2"])
    wait_for_line(launcher, "waiting for h2")
    ssh.start_host("h2")
    assert [trial["value"] for trial in json.loads(launcher.communicate()[0])["trials"]] == [2, 4, 6]
    assert [each["host"] for each in project.events("s/0002", "attempt")[0]["workers"]] == ["h1", "h2"]
