"""`hostler show --follow`, in a real tmux and in a pipe."""

import json
import re
import shlex

import pytest

from support import HOSTLER, require, wait_for

MARKUP = "[bold]x[/]\x1b[2J:smile:"
TARGETS = """
    import pathlib, time, hostler

    def fit(steps: int = 10**6, label: str = "x", x: int = 0):
        print("said", label, flush=True)
        for step in range(steps):
            hostler.log(step=step, loss=x + 1 / (step + 1), **{label: step})
            if x in (1, 2) or pathlib.Path("enough").exists() or hostler.should_stop():
                break
            time.sleep(0.05)
        return x
    """


@pytest.fixture
def targets(project):
    project.write("t.py", TARGETS)
    yield project
    (project / "enough").touch()


class Terminal:
    def __init__(self, project, columns, *words):
        self._project = project
        command = f"{shlex.join([HOSTLER, *words])}; echo status $?; exec cat"
        self.tmux("new-session", "-d", "-x", columns, "-y", 24, "sh", "-c", f"trap : INT; {command}")

    def tmux(self, *words):
        own_server = ("-u", "-f", "/dev/null", "-S", "tmux.socket")
        return self._project.hostler(*own_server, *words, program="tmux", env={"LC_ALL": "C.UTF-8"}).stdout

    def screen(self, *patterns):
        """Wait for one screen that has them all. Lines that have scrolled away count as part of it."""
        screens = [""]

        def has_all():
            screens.append(self.tmux("capture-pane", "-p", "-S", "-"))
            return all(re.search(pattern, screens[-1], re.MULTILINE) for pattern in patterns)

        try:
            wait_for(has_all)
        finally:
            print(screens[-1])
        return screens[-1]


@pytest.fixture(params=[80, 200])
def follow(request, targets):
    require("tmux")
    opened = []
    yield lambda name: opened.append(Terminal(targets, request.param, "show", "-f", name)) or opened[-1]
    for terminal in opened:
        terminal.tmux("kill-server")


@pytest.mark.slow
def test_a_detached_run_shows_its_pace_curves_and_workers_and_ctrl_c_leaves_it_running(targets, follow):
    targets.hostler("run", "--name=a", "--detach", "-n2", "t.py:fit", "--steps=1000000", f"--label={MARKUP}")
    terminal = follow("a")
    screen = terminal.screen(
        r"^a  running ",
        r"step [\d,]+ of 1,000,000, .*about .* left",
        r"^loss +\S+ +█[▁-█]{20,}",
        r"^\[bold\]x\[/\].*:smile: +\d+ +▁[▁-█]+█",
        *(rf"^{rank} .* running +\d+% +\d+M +said \[bold\]" for rank in (0, 1)),
    )
    assert screen.count("a  running") == 1
    terminal.tmux("send-keys", "C-c")
    assert "Traceback" not in terminal.screen("status 130")
    assert targets.json("show", "a")["status"] == "running"
    targets.hostler("stop", "a")


@pytest.mark.slow
@pytest.mark.parametrize("follow", [80], indirect=True)
def test_a_running_run_shows_its_finding(targets, follow):
    targets.write("nan.py", "import t\nt.fit(x=float('nan'))")
    targets.hostler("run", "--name=a", "--detach", "nan.py")
    follow("a").screen(r"^a  running ", r'^non-finite: "loss" has been nan since step 0')
    targets.hostler("stop", "a")


@pytest.mark.slow
def test_a_sweep_shows_its_slots_and_leaders_and_then_its_results(targets, follow):
    targets.hostler("sweep", "--name=s", "--detach", "-j2", "t.py:fit", "x=2,1,3,4")
    terminal = follow("s")
    terminal.screen(
        r"trial 2 of 4",
        r"2 running  2 succeeded",
        *(rf"^[01] +000{x - 1} .*[▁-█]{{5}}.* x={x}" for x in (3, 4)),
        r"^0001 +1 +x=1\n0000 +2 +x=2",
    )
    (targets / "enough").touch()
    assert terminal.screen("status 0").startswith(targets.hostler("show", "s").stdout.splitlines()[0])


def test_off_a_terminal_there_are_plain_lines_and_json_waits_for_the_result(targets):
    targets.hostler("run", "--name=a", "--detach", "t.py:fit", "--x=7")
    following = targets.start("show", "-f", "--json", "a")
    assert re.fullmatch(r"[\d:]{8}  a: (pending|running)[^\x1b]*\n", following.stderr.readline())
    (targets / "enough").touch()
    assert json.load(following.stdout)["result"] == 7
    assert following.wait() == 0
