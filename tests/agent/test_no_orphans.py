import contextlib
import signal
import textwrap

import psutil
import pytest

from support import wait_for

# A child, a daemon in a session of its own whose parent has gone, and all deaf to polite signals.
FAMILY = """
    import os, signal, subprocess, sys, time, hostler
    def fit(then: str = "wait"):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        subprocess.Popen(["sh", "-c", "sleep 600 & sleep 600"])
        subprocess.run(["sh", "-c", "setsid sleep 600 &"])
        open(f"ready{hostler.context().rank}", "w")
        if then == "wait":
            time.sleep(600)
"""


def process_of(project, launcher, role):
    if role == "launcher":
        return launcher
    (agent,) = psutil.Process(launcher.pid).children()
    (template,) = agent.children()
    return {"agent": agent, "template": template}.get(role) or template.children()[0]


@pytest.mark.parametrize("mode", ["--no-cold", "--cold"])
@pytest.mark.parametrize("victim", ["launcher", "agent", "template", "worker"])
@pytest.mark.slow
def test_nothing_outlives_a_kill_of_any_one_process(project, victim, mode):
    project.write("a.py", FAMILY)
    launcher = project.start("run", "--name", "a", "-n", "2", "--grace", "1h", mode, "a.py:fit")
    wait_for(lambda: (project / "ready0").exists() and (project / "ready1").exists())
    assert len(project.processes()) >= 11
    process_of(project, launcher, victim).kill()
    wait_for(lambda: not project.processes(), seconds=5)
    summary = project.json("show", "a")
    assert summary["status"] == ("lost" if victim == "launcher" else "failed")
    assert victim == "launcher" or "SIGKILL" in summary["error"]["message"]


@pytest.mark.parametrize("victim", ["launcher", "agent", "template"])
def test_nothing_outlives_a_kill_in_the_middle_of_the_imports(project, victim):
    project.write("slow_import.py", "import time; open('importing', 'w'); time.sleep(600)")
    project.write("a.py", "")
    launcher = project.start("run", "--preload", "slow_import", "a.py", env={"PYTHONPATH": str(project.path)})
    wait_for(lambda: (project / "importing").exists() and list(project.path.glob("runs/*/events.jsonl")))
    process_of(project, launcher, victim).kill()
    wait_for(lambda: not project.processes(), seconds=5)
    assert launcher.wait() != 0


def test_children_that_hold_the_output_open_end_with_their_worker(project):
    project.write("a.py", FAMILY)
    project.hostler("run", "-n", "2", "a.py:fit", "--then", "return")
    assert project.processes() == []


@pytest.mark.parametrize("victim", ["agent", "template"])
def test_a_restart_replaces_a_dead_agent_or_template(project, victim):
    project.write(
        "a.py", "import time, hostler\nif not hostler.context().restarts: open('ready', 'w'); time.sleep(600)"
    )
    launcher = project.start("run", "--name", "a", "--restarts", "1", "a.py")
    wait_for((project / "ready").exists)
    process_of(project, launcher, victim).kill()
    assert launcher.wait() == 0
    assert project.json("show", "a")["restarts"] == 1


def test_nothing_outlives_a_kill_of_the_agent_and_the_template_together(project):
    # This child has neither the worker's session nor its variables.
    project.write(
        "a.py",
        textwrap.dedent(FAMILY)
        + 'open("bare", "w").write(str(subprocess.Popen(["/bin/sleep", "60"], env={}, start_new_session=True).pid))',
    )
    launcher = project.start("run", "a.py:fit")
    wait_for((project / "ready0").exists)
    bare = psutil.Process(int((project / "bare").read_text()))
    bystander = project.start("600", program="sleep")
    agent, template = (process_of(project, launcher, role) for role in ("agent", "template"))
    agent.suspend()  # So neither can clean up after the other.
    template.kill()
    agent.kill()
    assert launcher.wait() == 1
    assert [process.pid for process in project.processes()] == [bystander.pid]
    with contextlib.suppress(psutil.NoSuchProcess):
        assert bare.status() == psutil.STATUS_ZOMBIE
    bystander.kill()


@pytest.mark.parametrize("victim", ["agent", "template"])
def test_two_ctrl_cs_end_a_run_whose_agent_or_template_is_stopped(project, victim):
    project.write("a.py", FAMILY)
    launcher = project.start("run", "--name", "a", "--grace", "1h", "a.py:fit")
    wait_for((project / "ready0").exists)
    process_of(project, launcher, victim).suspend()
    launcher.send_signal(signal.SIGINT)
    wait_for(lambda: project.events("a", "stopping"))
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait(60) == 130
    assert project.processes() == []
    assert project.json("show", "a")["status"] == "stopped"


def test_an_agent_waits_for_a_suspended_launcher_whatever_follows_the_announcement(project):
    code = """
        import os
        from hostler._core.agent.agent import Agent
        from hostler._core.protocol.messages import Continue, Ping, Suspend

        agent = Agent(*os.pipe())
        for sent in ([Suspend(), Ping()], [Continue()]):
            for message in sent:
                agent._on_message(message)
            for _ in range(100):
                agent._ping()
            print(agent._running)
    """
    assert project.python(project.write("a.py", code)).stdout.split() == ["True", "False"]
