"""Sweeps of scripts that do not know Hostler: their parameters arrive, and their trials do not collide."""

import json
import shlex

import pytest

from support import wait_for

SWITCHES = """
    import argparse
    parser = argparse.ArgumentParser()
    parser.add_argument("--aug", action={})
    parser.add_argument("--sizes", type=int, nargs="+", default=[0])
    args = parser.parse_args()
    print("loss:", 100 * bool(args.aug) + sum(args.sizes))
    """
# The first trial waits, so that the test can edit a file before the second begins.
READS_A_FILE = """
    import pathlib, sys, time
    print("loss:", pathlib.Path("base.yaml").read_text().split()[1], "with", len(sys.argv), "arguments")
    pathlib.Path("started").touch()
    while not pathlib.Path("edited").exists():
        time.sleep(0.01)
    """


def values(summary):
    return sorted(trial["value"] for trial in summary["trials"])


def test_a_switch_that_refuses_a_value_names_the_option_for_it(project):
    project.write("t.py", SWITCHES.format("'store_true'"))
    unobserved = project.hostler("sweep", "--no-integrations", "--metric=loss", "t.py", "aug=true,false", status=1)
    assert "--pass-as switches" in unobserved.stderr
    assert values(project.json("sweep", "--metric=loss", "t.py", "aug=true,false", "sizes=[1,2],[4]")) == [
        3,
        4,
        103,
        104,
    ]
    summary = project.json("sweep", "--metric=loss", "--pass-as=switches", "t.py", "aug=true,false", "sizes=[1,2],[4]")
    assert values(summary) == [3, 4, 103, 104]


def test_a_negatable_switch_is_turned_off(project):
    project.write("t.py", SWITCHES.format("argparse.BooleanOptionalAction, default=True"))
    assert values(project.json("sweep", "--metric=loss", "--pass-as=negatable", "t.py", "aug=true,false")) == [0, 100]


def test_spaces_may_come_last_in_a_command_and_the_best_is_repeated(project):
    project.write("t.py", "import sys; assert sys.argv[1:3] == ['--tag', 'a=b']; print('loss:', sys.argv[3][4:])")
    done = project.hostler("sweep", "--name=s", "--metric=loss", "python", "-u", "t.py", "--tag", "a=b", "x=3,2")
    assert project.json("show", "s")["best"]["params"] == {"x": 2}
    command = next(line[line.index("hostler rerun") :] for line in done.stderr.splitlines() if "hostler rerun" in line)
    assert "loss: 2" in project.hostler(*shlex.split(command)[1:]).stdout


def test_a_sweep_whose_trials_all_tie_says_so(project):
    project.write("t.py", "import sys\nprint('loss: 1', sys.argv)")
    assert "all 2 trials have the same score" in project.hostler("sweep", "--metric=loss", "t.py", "x=1,2").stderr


def sweep_across_an_edit(project, *command):
    project.write("t.py", READS_A_FILE)
    project.write("base.yaml", "loss: 1")
    sweep = project.start("sweep", "--json", "--name=s", "-j1", "--metric=loss", *command)
    wait_for((project / "started").exists)
    project.write("base.yaml", "loss: 22")
    (project / "edited").touch()
    out, err = sweep.communicate(timeout=60)
    return values(json.loads(out)), err


@pytest.mark.parametrize("launcher", [(), ("env", "python")])
def test_a_config_that_an_argument_names_is_frozen(project, launcher):
    found, said = sweep_across_an_edit(project, *launcher, "t.py", "--config", "base.yaml", "x=1,2")
    assert found == [1, 1]
    assert "changed" not in said


@pytest.mark.parametrize(
    "command", [("t.py", "x=1,2"), ("--no-integrations", "env", "python", "t.py", "--config", "base.yaml", "x=1,2")]
)
def test_so_is_one_that_only_the_code_names_also_without_integrations(project, command):
    assert sweep_across_an_edit(project, *command)[0] == [1, 1]


def test_a_sweep_from_python_imports_a_package_on_the_python_path(project):
    project.write("src/lib/__init__.py", "def double(x): return 2 * x")
    project.write("job.py", "import lib\ndef f(x): return lib.double(x)")
    code = "import hostler, job; print(hostler.sweep(job.f, {'x': [1, 2]}).best.value)"
    assert project.python("-c", code, env={"PYTHONPATH": str(project / "src")}).stdout.split()[-1] == "2.0"
