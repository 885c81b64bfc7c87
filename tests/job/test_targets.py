import json

import pytest

AWKWARD = ['it\'s "a b" $HOME;*', "", "--name", "-n", "--work", "é\n"]
REPORT = "import json, os, sys\nprint(json.dumps([__name__, sys.argv, sys.path[0], __file__, os.getcwd()]))\n"


def notebook(*cells):
    code = [{"cell_type": "code", "source": cell.splitlines(keepends=True)} for cell in cells]
    return json.dumps({"nbformat": 4, "cells": [{"cell_type": "markdown", "source": "words"}, *code]})


@pytest.mark.parametrize("workers", [[], ["--restarts=1"]], ids=["cold", "warm"])
@pytest.mark.parametrize(
    ("target", "as_python"), [("pkg/a.py", ["pkg/a.py"]), ("pkg.a", ["-m", "pkg.a"]), ("pkg", ["-m", "pkg"])]
)
def test_a_script_or_module_runs_just_as_under_python(project, target, as_python, workers):
    project.write("pkg/a.py", REPORT)
    project.write("pkg/__main__.py", REPORT)
    assert project.hostler("run", *workers, target, *AWKWARD).stdout == project.python(*as_python, *AWKWARD).stdout


@pytest.mark.parametrize("target", ["pkg/a.py:fit", "pkg.a:fit", "pkg.a:later", "pkg.a:Model.fit"])
def test_a_function_gets_its_arguments_and_gives_its_result(project, target):
    project.write(
        "pkg/a.py",
        """
        import asyncio
        def fit(lr: float, note: str = "x"):
            return [lr, note]
        async def later(lr: float, note: str = "x"):
            await asyncio.sleep(0)
            return [lr, note]
        class Model:
            fit = staticmethod(fit)
        assert __name__ != "__main__"
        """,
    )
    summary = project.json("run", target, "--lr", "-2", "--note", AWKWARD[0])
    assert summary["result"] == [-2.0, AWKWARD[0]]
    assert summary["params"] == {"lr": -2.0, "note": AWKWARD[0]}


def test_a_notebook_runs_its_exported_cells_or_else_all(project):
    cells = ["%matplotlib inline\n!ls\nx = 7 \\\n% 4", "%%bash\nexit 3", "%%time\nprint(__name__, x)"]
    project.write("all.ipynb", notebook(*cells))
    assert project.hostler("run", "all.ipynb").stdout == "__main__ 3\n"
    project.write("some.ipynb", notebook("#export\nk = 2", "1 / 0", "#| export\ndef fit(n: int):\n    return k // n"))
    assert project.json("run", "some.ipynb:fit", "--n", "1")["result"] == 2
    assert "return k // n" in project.hostler("run", "some.ipynb:fit", "--n", "0", status=1).stderr


def test_a_config_file_gives_arguments_and_a_runs_own_repeats_it(project):
    project.write("a.py", "def fit(lr: float, n: int = 0, top: float = 0): return [lr, n, str(top)]")
    project.write("c.yaml", "lr: 1e-4\nn: 1\ntop: .inf")
    first = project.json("run", "--name", "a", "--config", "c.yaml", "a.py:fit", "--n", "2")
    assert first["result"] == [1e-4, 2, "inf"]
    assert project.json("run", "--config", "runs/a/config.yaml", "a.py:fit")["result"] == first["result"]
    project.write("s.py", "import sys; print(sys.argv[1:])")
    out = project.hostler("run", "--name", "s", "--config", "c.yaml", "s.py", "x").stdout
    assert out == "['--lr=0.0001', '--n=1', '--top=inf', 'x']\n"
    assert project.hostler("run", "--config", "runs/s/config.yaml", "s.py").stdout == out


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["trian.py"], "did you mean train.py"),
        (["trian"], "did you mean train.py"),
        (["train.py:fti"], "did you mean fit"),
        (["train.py:"], "after the colon"),
        (["train.py:number"], "name a function"),
        (["train.py:fit"], "fit needs --lr"),
        (["-n", "2", "--restarts", "3", "train.py:fit", "--lr", "x"], '--lr: "x" is not a number'),
        (["bad.ipynb"], "not a notebook"),
        (["--config", "none.yaml", "train.py"], "cannot read none.yaml"),
        (["--config", "empty.yaml", "train.py"], "empty.yaml is empty"),
        (["--env", "NOT_SET_ANYWHERE", "train.py"], "needs NOT_SET_ANYWHERE"),
        (["--root", "train.py", "train.py"], "use another --root"),
        (["--preload", "no_such_module", "train.py"], "not installed"),
        ([], "something is missing"),
    ],
)
def test_bad_usage_is_told_briefly_and_leaves_the_name_free(project, words, said):
    project.write("train.py", "number = 1\ndef fit(lr: float): open('trained', 'w')")
    project.write("bad.ipynb", "[]")
    project.write("empty.yaml", "")
    assert said in project.refuses("run", "--name", "a", *words)
    assert not (project / "trained").exists()
    assert not (project / "runs/a").exists()


def test_help_after_the_target_is_the_targets(project):
    project.write("a.py", "def fit(batch_size: int = 3): ...\nif __name__ == '__main__': print('my own help')")
    assert "--batch-size int  default: 3" in project.hostler("run", "-n", "2", "a.py:fit", "--help").stdout
    assert project.hostler("run", "a.py", "--help").stdout == "my own help\n"
    assert not (project / "runs").exists()


def test_variables_arrive_unchanged_and_only_their_names_are_kept(project):
    project.write("a.py", "import os\ndef fit(): return os.environ['A'] == '64(x2)' and os.environ['B'] == 'hush hush'")
    assert project.json("run", "--name", "a", "--env", "A=64(x2)", "--env", "B", "a.py:fit", env={"B": "hush hush"})[
        "result"
    ]
    kept = "".join(path.read_text() for path in (project / "runs/a").glob("*.*"))
    assert "64(x2)" not in kept
    assert "hush" not in kept
    assert json.loads((project / "runs/a/run.json").read_text())["job"]["settings"]["env"] == ["A", "B"]


def test_users_files_named_like_ours_do_not_disturb_the_launcher(project):
    for name in ("selectors", "socket", "queue"):
        project.write(f"{name}.py", "raise SystemExit('the wrong one')")
    project.write("sub/a.py", "print('ran')")
    assert project.python("-m", "hostler", "run", "sub/a.py").stdout == "ran\n"


def test_the_summary_is_strict_json_and_the_only_output(project):
    project.write(
        "a.py",
        """
        import hostler
        def fit():
            rank = hostler.context().rank
            print("chatter")
            hostler.log({"loss": float("nan"), "by": rank}, step=1, val={"acc": 0.5})
            return [{"x": float("inf")}, range(2)][rank]
        """,
    )
    assert project.json("run", "--name", "a", "-n", "2", "a.py:fit") == {
        "name": "a",
        "path": str(project / "runs/a"),
        "status": "succeeded",
        "params": {},
        "result": {"x": None},
        "results": [{"x": None}, "range(0, 2)"],
        "restarts": 0,
        "resumes": 0,
        "metrics": {"loss": None, "by": 0, "val/acc": 0.5},
        "error": None,
        "outputs": [],
        "replaced_outputs": [],
        "best_checkpoint": None,
        "changed_files": [],
        "config": {},
        "step": 1,
        "idle_seconds": None,
        "reason": None,
        "findings": [],
    }
