"""Any command as a target, and the options for scripts that do not know Hostler. No framework is needed."""

import json
import os
import signal
import sys
import venv

import pexpect
import pytest

from support import HOSTLER, REPOSITORY, wait_for

ARGV = "import json, sys; print('ARGV', json.dumps(sys.argv[1:]))"


def arguments_seen(output):
    return [json.loads(line.partition("ARGV ")[2]) for line in output.splitlines() if "ARGV " in line]


@pytest.mark.parametrize(
    "saved",
    [
        b"#!/bin/sh\necho got $1\n",
        b"echo got $1\n",
        b"\xef\xbb\xbf#!/bin/sh\necho got $1\n",
        b"#!/bin/sh\r\necho got $1",
    ],
)
@pytest.mark.parametrize(("mode", "name"), [(0o755, "./job.sh"), (0o644, "job.sh")])
def test_a_shell_script_runs_however_it_was_saved(project, saved, mode, name):
    project.write("job.sh", "").write_bytes(saved)
    (project / "job.sh").chmod(mode)
    assert "got x" in project.hostler("run", name, "x").stdout


@pytest.mark.parametrize(
    ("command", "kind"),
    [
        (["python", "pkg/__main__.py"], "file"),
        (["python", "-m", "pkg"], "module"),
        (["-m", "pkg"], "module"),
        (["pkg"], "module"),
        (["python", "-u", "pkg/__main__.py"], "command"),
        (["env", "A=1", "python", "-m", "pkg"], "command"),
    ],
)
def test_each_way_to_name_python_code_gives_it_the_same_arguments(project, command, kind):
    project.write("pkg/__init__.py", "")
    project.write("pkg/__main__.py", ARGV)
    done = project.hostler("run", "--name=r", *command, "a b", "--x={y}", "$HOME")
    assert arguments_seen(done.stdout) == [["a b", "--x={y}", "$HOME"]]
    assert json.loads((project / "runs/r/run.json").read_text())["job"]["target"]["kind"] == kind


def test_a_name_that_is_nothing_is_refused(project):
    assert "or a program" in project.refuses("run", "no-such-thing")
    assert "no_such" in project.refuses("run", "-m", "no_such")


def test_a_commands_failure_has_its_rank_status_and_last_lines(project):
    script = 'if [ "$RANK" = 1 ]; then echo the disk is full; exit 7; fi; sleep 600'
    done = project.hostler("run", "--name=r", "-n2", "sh", "-c", script, status=None)
    assert done.returncode != 0
    error = project.json("show", "r", status=None)["error"]
    assert (error["rank"], "7" in error["message"]) == (1, True)
    assert "the disk is full" in (project / "runs/r/logs/worker-1.log").read_text()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_command_leaves_no_process_behind(project, number):
    launcher = project.start("run", "--name=r", "bash", "-c", "setsid sleep 600 & touch started; sleep 600; touch next")
    wait_for((project / "started").exists)
    launcher.send_signal(number)
    assert launcher.wait(60) != 0
    wait_for(lambda: not project.processes())
    assert not (project / "next").exists()
    assert project.json("show", "r", status=None)["status"] in ("stopped", "lost")


def test_a_python_that_a_command_starts_logs_to_the_run_and_keeps_its_sitecustomize(project):
    project.write("site/sitecustomize.py", "import builtins; builtins.ANSWER = 42")
    project.write("t.py", "import hostler; hostler.log(step=3, answer=ANSWER)")
    summary = project.json("run", "sh", "-c", "python t.py", env={"PYTHONPATH": str(project / "site")})
    assert summary["metrics"] == {"answer": 42}


def test_what_uv_run_starts_is_hooked(project):
    project.write("mlflow.py", "def log_metric(*args): pass\ndef log_metrics(*args): pass\n")
    project.write("t.py", "import mlflow; mlflow.log_metric('loss', 0.25, 3)")
    uv = ("uv", "run", "--offline", "--no-project", "--no-cache", "--python", sys.executable)
    assert project.json("run", *uv, "t.py")["metrics"] == {"loss": 0.25}


def test_placeholders_are_filled_and_other_braces_stay(project):
    project.write("t.py", ARGV)
    given = ["--out={hostler.run_dir}/m", "{hostler.name}-{hostler.seed}", "{hostler.other} {0} {{x}}"]
    for name, start in (("a", []), ("b", ["env", "python"])):
        done = project.hostler("run", f"--name={name}", "--seed=5", *start, "t.py", *given)
        assert arguments_seen(done.stdout) == [[f"--out={project / 'runs' / name}/m", f"{name}-5", given[2]]]


def test_placeholders_are_filled_in_a_config_and_in_a_sweep(project):
    project.write("f.py", "def f(out: str, x: int = 0): open(out, 'w').write(str(x)); return x")
    project.write("c.yaml", "out: '{hostler.run_dir}/x.txt'")
    project.hostler("run", "--name=r", "--config=c.yaml", "f.py:f")
    project.hostler("sweep", "--name=s", "f.py:f", "x=1,2", "out={hostler.run_dir}/x.txt")
    assert sorted(path.read_text() for path in (project / "runs").rglob("x.txt")) == ["0", "1", "2"]


def test_resume_args_are_added_to_every_attempt_but_the_first(project):
    project.write("t.py", f"{ARGV}; sys.exit(3)")
    done = project.hostler("run", "--name=r", "--restarts=1", "--resume-args=--from 'a b'", "t.py", "x", status=None)
    assert arguments_seen(done.stdout) == [["x"], ["x", "--from", "a b"]]
    assert "starts over" not in done.stderr
    again = project.hostler("resume", "r", "--restarts=0", "--", "--other", status=None)
    assert arguments_seen(again.stdout) == [["x", "--other"]]
    assert "write the arguments as for a shell" in project.refuses("run", "--resume-args='", "t.py")


def test_a_script_that_starts_over_is_said_to(project):
    project.write("t.py", "import pathlib, time; pathlib.Path('started').touch(); time.sleep(600)")
    launcher = project.start("run", "--name=r", "t.py")
    wait_for((project / "started").exists)
    launcher.send_signal(signal.SIGINT)
    assert "`hostler resume r` starts it over" in launcher.communicate(timeout=60)[1]
    project.write("t.py", "")
    said = project.hostler("resume", "r").stderr
    assert "starts over" in said
    assert "--resume-args" in said


def test_printed_values_become_metrics(project):
    project.write("t.py", "for step in range(3): print(f'loss: {1 / 2 ** step} acc={step} took [{step}]')")
    assert project.json("run", "--name=a", "--metric=loss,acc", "t.py")["metrics"] == {"loss": 0.25, "acc": 2}
    assert [event["values"]["loss"] for event in project.events("a", "metrics")] == [1, 0.5, 0.25]
    project.hostler("run", "--name=b", r"--metric-regex=(?P<loss>\S+) acc=(?P<step>\d+)", "t.py")
    assert [(event["step"], event["values"]) for event in project.events("b", "metrics")][-1] == (2, {"loss": 0.25})
    assert 'no value for "took"' in project.hostler("run", "--metric=took", "t.py").stderr
    assert project.json("run", r"--metric-regex=\[(?P<took>\d+)\]", "python", "-u", "t.py")["metrics"] == {"took": 2}
    assert "--metric-regex" in project.refuses("run", "--metric-regex=(", "t.py")


def test_stdin_goes_to_the_rank_that_is_named(project):
    project.write("t.py", "import os, sys; print('rank', os.environ['RANK'], 'read', repr(sys.stdin.read()))")
    out = project.hostler("run", "-n2", "--stdin-rank=1", "t.py", input="hello").stdout
    assert "rank 1 read 'hello'" in out
    assert "rank 0 read ''" in out
    assert "from 0 to 1" in project.refuses("run", "-n2", "--stdin-rank=2", "t.py")


DEBUGGED = """
    import os
    secret = 40 + int(os.environ["RANK"])
    if secret == 41:
        breakpoint()
    print("after", secret)
    """


def test_the_rank_that_stops_in_a_debugger_reads_a_pipe(project):
    project.write("t.py", DEBUGGED)
    out = project.hostler("run", "-n2", "t.py", input="p secret * 2\nc\n").stdout
    assert all(text in out for text in ("82", "after 40", "after 41"))


def test_the_rank_that_stops_in_a_debugger_reads_the_terminal(project):
    project.write("t.py", DEBUGGED)
    terminal = pexpect.spawn(HOSTLER, ["run", "-n2", "t.py"], cwd=project.path, env=project.env, timeout=60)
    terminal.expect_exact("(Pdb)")
    terminal.sendline("p secret * 2")
    terminal.expect_exact("82")
    terminal.sendline("c")
    terminal.expect(pexpect.EOF)
    terminal.close()
    assert terminal.exitstatus == 0


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--nproc-per-node", "-n"),
        ("--nproc_per_node", "-n"),
        ("--num_processes", "-n"),
        ("--max-restarts", "--restarts"),
    ],
)
def test_a_flag_of_another_launcher_is_answered_with_ours(project, theirs, ours):
    assert project.refuses("run", theirs, "2", "t.py").endswith(f"Hostler's is {ours}")


@pytest.mark.parametrize("target", ["t.py", "t.py:main"])
def test_a_checkpointed_object_is_of_the_class_as_it_is_now(project, target):
    source = """
        import hostler

        class Model:
            def version(self):
                return {}

        def main():
            model = hostler.restore()
            if model is None:
                hostler.checkpoint(Model(), step=1)
                raise SystemExit(1)
            print("restored", isinstance(model, Model), model.version())

        if __name__ == "__main__":
            main()
        """
    project.write("t.py", source.format(1))
    project.hostler("run", "--name=r", target, status=None)
    project.write("t.py", source.format(222))
    assert "restored True 222" in project.hostler("resume", "r").stdout


@pytest.fixture
def tool(project):
    """An environment with the console script `tool`, of a project that is installed as editable."""
    venv.create(project / "env", symlinks=True)
    python = project / "env/bin/python"
    packages = next((project / "env/lib").glob("python*/site-packages"))
    others = [path for path in sys.path if path.endswith("site-packages")]
    (packages / "paths.pth").write_text("\n".join(map(str, [project / "repo/src", REPOSITORY / "src", *others])))
    project.write("repo/src/tool_lib/__init__.py", "")
    project.write("repo/src/tool_lib/cli.py", "import sys\ndef main(): print('loss:', sys.argv[-1].split('=')[1])")
    stub = f"#!{python}\nimport sys\nfrom tool_lib.cli import main\nsys.exit(main())\n"
    project.write("env/bin/tool", stub).chmod(0o755)
    project.env["PATH"] = f"{python.parent}{os.pathsep}{project.env['PATH']}"
    return lambda *arguments: project.hostler("-m", "hostler", *arguments, program=str(python), cwd=project / "repo")


def test_a_console_script_starts_warm_and_its_project_is_in_the_snapshot(project, tool):
    summary = json.loads(tool("sweep", "--json", "--root=../runs", "--name=s", "--metric=loss", "tool", "x=3,2").stdout)
    assert summary["best"]["value"] == 2
    assert project.events("s/0001", "worker-mode")[-1]["warm"]
    assert (project / "runs/s/code/src/tool_lib/cli.py").exists()
