"""`--install` on this machine, with the real uv."""

import codecs
import json

import pytest

from hostler._core.errors import UsageError
from hostler._core.job.job import Job
from hostler._core.job.target import Target
from hostler._core.project.environment_spec import find_environment_spec
from project.wheels import make_wheel, offline

slow = pytest.mark.slow
SCRIPT = """
    import importlib.util, sys, hostler, tiny
    print(tiny.VERSION, importlib.util.find_spec("pytest"), sys.prefix)
    """
PROJECT = '[project]\nname = "mine"\nversion = "1"\nrequires-python = ">=3.10"\ndependencies = ["tiny==1"]\n'
METADATA = '# /// script\n# dependencies = [\n#   "tiny==1", "hostler",\n# ]\n# ///\n'
SOURCES = {"requirements.txt": "tiny==1\nhostler\n", "pyproject.toml": PROJECT, "train.py": METADATA}


@pytest.fixture
def fresh(project, tmp_path_factory):
    """A project with an empty cache, and versions 1 and 2 of a package to install."""
    outside = tmp_path_factory.mktemp("outside")
    for version in "12":
        make_wheel(outside / "wheels", "tiny", version)
    project.env = {name: value for name, value in project.env.items() if not name.startswith("UV_")}
    project.env |= offline(outside / "wheels") | {"XDG_CACHE_HOME": str(outside)}
    project.write("train.py", SCRIPT)
    project.environments = lambda: [path for path in outside.glob("hostler/envs/*") if path.is_dir()]
    return project


@pytest.mark.parametrize(
    "source",
    ["requirements.txt", *(pytest.param(each, marks=slow) for each in ("pyproject.toml", "uv.lock", "train.py"))],
)
def test_the_job_runs_in_the_projects_own_environment_which_is_built_once(fresh, source):
    if source == "uv.lock":
        fresh.write("pyproject.toml", PROJECT)
        fresh.hostler("lock", program="uv")
        fresh.write("pyproject.toml", PROJECT.replace("==1", ""))  # The lock counts, and not the newest version.
    elif source == "train.py":
        fresh.write(source, METADATA + (fresh / source).read_text())
    else:
        fresh.write(source, SOURCES[source])
    first, second = (fresh.hostler("run", "--install", "train.py") for _ in range(2))
    [environment] = fresh.environments()
    assert first.stdout == second.stdout == f"1 None {environment / 'venv'}\n"
    assert f"building the environment of {source}" in first.stderr
    assert "building" not in second.stderr


@slow
def test_two_jobs_at_once_build_one_environment_and_other_content_gets_another(fresh):
    fresh.write("requirements.txt", "tiny==1")
    jobs = [fresh.start("run", "--install", "tiny-program") for _ in range(3)]
    said = [job.communicate(timeout=120) for job in jobs]
    assert [out for out, _ in said] == ["program 1\n"] * 3
    assert sum("building the" in err for _, err in said) == 1
    fresh.write("requirements.txt", "tiny==2")
    assert fresh.hostler("run", "--install", "tiny-program").stdout == "program 2\n"
    assert len(fresh.environments()) == 2


@slow
def test_a_failure_shows_uvs_own_error_and_leaves_nothing_that_counts_as_built(fresh):
    fresh.write("requirements.txt", "tiny==3")
    for _ in range(2):
        said = fresh.hostler("run", "--install", "train.py", status=2).stderr
        assert "there is no version of tiny==3" in " ".join(said.split())
        assert "Traceback" not in said
    assert not (fresh / "runs").exists()


@slow
def test_a_job_that_waits_gets_the_environment_of_its_submission_and_imports_from_src(fresh):
    fresh.write("pyproject.toml", PROJECT + '[build-system]\nrequires = ["hatchling"]\n')
    fresh.write("src/mine/train.py", "import tiny\ndef fit():\n    return tiny.VERSION")
    fresh.write("src/mine/__init__.py", "")
    fresh.hostler("run", "--detach", "--name=a", "sh", "-c", "until [ -e go ]; do sleep 0.05; done")
    fresh.hostler("run", "--detach", "--name=b", "--after=a", "--install", "mine.train:fit")
    fresh.write("pyproject.toml", PROJECT.replace("==1", "==2"))
    fresh.write("go", "")
    fresh.hostler("wait", "b")
    assert fresh.json("show", "b")["result"] == "1"


def recipe_of(folder):
    return find_environment_spec(Job(Target("file", "train.py"), cwd=str(folder)))[0]


@pytest.mark.parametrize("name", SOURCES)
def test_a_file_with_a_byte_order_mark_and_crlf_gives_the_same_recipe(project, name):
    project.write("train.py", "")
    project.write(name, SOURCES[name])
    clean = recipe_of(project.path)
    (project / name).write_bytes(codecs.BOM_UTF8 + SOURCES[name].replace("\n", " \r\n").encode())
    assert recipe_of(project.path) == clean
    assert "tiny==1" in json.dumps(clean)
    assert "hostler" not in json.dumps(clean)


def test_only_what_decides_the_environment_is_sent(project):
    project.write("train.py", "")
    project.write("pyproject.toml", PROJECT)
    before = recipe_of(project.path)
    project.write("pyproject.toml", PROJECT + 'description = "new"\n[tool.hostler]\nenv = "TOKEN=hunter2"\n')
    assert recipe_of(project.path) == before


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("other.txt", "", "there is no uv.lock"),
        ("uv.lock", "", "needs its pyproject.toml"),
        ("train.py", "# /// script\n# dependencies = []\n", "end its metadata"),
        ("train.py", "# /// script\n# dependencies = [\n# ///\n", "is no TOML"),
        ("train.py", "# /// script\n# dependencies = 'tiny'\n# ///\n", "expected a list"),
        ("requirements.txt", "../lib", "does not copy"),
    ],
)
def test_what_cannot_be_built_from_is_refused(project, name, text, cause):
    project.write("train.py", "")
    project.write(name, text)
    with pytest.raises(UsageError, match=cause):
        recipe_of(project.path)
