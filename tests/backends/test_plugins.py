"""A back end from another package with an entry point: the example in docs/contributing/extending.md."""

import json
import re

import pytest

from support import REPOSITORY

TRAIN = """
    import os, hostler

    def fit(x: int = 0, **more):
        return [os.nice(0), more] if more else os.nice(0)

    if __name__ == "__main__":
        hostler.main(fit)
    """


def install(project, name, target):
    project.write(f"site/{name}-1.0.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    project.write(f"site/{name}-1.0.dist-info/entry_points.txt", f"[hostler.backends]\n{name} = {target}\n")


@pytest.fixture
def base(project):
    """Installs the package, and gives the niceness that a worker has without it."""
    page = (REPOSITORY / "docs/contributing/extending.md").read_text()
    for code, name in re.findall(r"```python\n(# (hostler_nice/\S+)\n.*?)```", page, re.S):
        project.write(f"site/{name}", code)
    install(project, "nice", re.search(r'^nice = "(.+)"$', page, re.M)[1])
    project.env["PYTHONPATH"] = str(project / "site")
    project.write("train.py", TRAIN)
    return int(project.python("-c", "import os; print(os.nice(0))").stdout)


def test_it_runs_a_job_with_an_option_from_a_flag_a_variable_or_a_file(project, base):
    assert project.json("run", "--name=a", "--on=nice", "--niceness=2", "train.py:fit")["result"] == min(base + 2, 19)
    settings = json.loads((project / "runs/a/run.json").read_text())["job"]["settings"]
    assert (settings["on"], settings["niceness"]) == ("nice", 2)
    project.write("hostler.toml", 'on = "nice"\nniceness = 3')
    assert project.json("sweep", "train.py:fit", "x=1,2")["best"]["value"] == min(base + 3, 19)
    assert project.json("run", "train.py:fit", env={"HOSTLER_NICENESS": "4"})["result"] == min(base + 4, 19)
    assert "from 0 to 19" in project.refuses("run", "--niceness=20", "train.py:fit")


def test_its_option_is_a_keyword(project, base):
    code = "import hostler; print(hostler.run('train.py:fit', on='nice', niceness=5).result)"
    assert int(project.python("-c", code).stdout) == min(base + 5, 19)


def test_help_doctor_and_the_note_know_it(project, base):
    assert re.search(r"^nice:\n  --niceness N", project.hostler("run", "--help", "nice").stdout)
    assert "nice" in project.hostler("completion", "words", "run", "--on", "").stdout.split()
    assert any(row["name"] == "back end nice" and row["found"] for row in project.json("doctor"))
    assert "ignores --niceness (for nice)" in project.hostler("run", "--dry-run", "--niceness=1", "train.py").stderr
    assert "did you mean nice" in project.refuses("run", "--on=nicer", "train.py")


def test_a_function_with_kwargs_gets_a_flag_of_the_same_name_only_after_two_dashes(project, base):
    done = project.python("train.py", "--json", "--on=nice", "--niceness=1", "--", "--niceness=7")
    assert json.loads(done.stdout)["result"] == [min(base + 1, 19), {"niceness": "7"}]


def test_a_broken_one_fails_only_when_it_is_chosen(project, base):
    clashing = (project / "site/hostler_nice/__init__.py").read_text().replace("niceness", "seed")
    project.write("site/clashing.py", clashing)
    for name, target, said in [
        ("gone", "no_such_module:SPEC", "No module named"),
        ("old", "hostler_nice.backend:Nice", "no BackendSpec"),
        ("clashing", "clashing:SPEC", "--seed is taken"),
    ]:
        install(project, name, target)
        assert said in project.refuses("run", f"--on={name}", "train.py")
    assert project.json("run", "--seed=99", "train.py:fit")["result"] == base
    assert not next(row for row in project.json("doctor") if row["name"] == "back end gone")["found"]
