"""`--install` on this machine, with the real uv."""

import codecs
import json
import time
import zipfile
from pathlib import Path

import pytest

from hostler._core.agent.environments import _unpack
from hostler._core.errors import UsageError
from hostler._core.job.job import Job
from hostler._core.job.target import Target
from hostler._core.project.environment_spec import find_environment
from project.wheels import make_wheel, offline, repack
from support import require

slow = pytest.mark.slow
SCRIPT = """
    import importlib.util, sys, hostler, tiny
    print(tiny.VERSION, importlib.util.find_spec("pytest"), sys.prefix)
    """
PROJECT = '[project]\nname = "mine"\nversion = "1"\nrequires-python = ">=3.10"\ndependencies = ["tiny==1"]\n'
BUILDS = '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "setuptools.build_meta"\n'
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
    assert f"building the environment of {source.replace('uv.lock', 'pyproject.toml')}" in first.stderr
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
def test_a_job_that_waits_gets_the_environment_and_the_code_of_its_submission(fresh):
    repack(Path(fresh.env["UV_FIND_LINKS"]), "setuptools")
    fresh.write("pyproject.toml", PROJECT + BUILDS)
    fresh.write("src/mine/train.py", "import tiny\ndef fit():\n    return [tiny.VERSION, 'first', __file__]")
    fresh.write("src/mine/__init__.py", "")
    fresh.hostler("run", "--detach", "--name=a", "sh", "-c", "until [ -e go ]; do sleep 0.05; done")
    fresh.hostler("run", "--detach", "--name=b", "--after=a", "--install", "mine.train:fit")
    code = fresh.write("src/mine/train.py", (fresh / "src/mine/train.py").read_text().replace("first", "second"))
    assert fresh.json("run", "--install", "mine.train:fit")["result"] == ["1", "second", str(code)]
    fresh.write("pyproject.toml", PROJECT.replace("==1", "==2"))
    fresh.write("go", "")
    fresh.hostler("wait", "b")
    assert fresh.json("show", "b")["result"] == ["1", "first", str(code)]
    assert len(fresh.environments()) == 1


@slow
def test_a_folder_that_has_its_environments_files_apart_gets_that_environment(fresh):
    """Earlier releases kept them so, since their snapshots lacked them."""
    fresh.write("requirements.txt", "tiny==1")
    fresh.hostler("run", "--install", "--name=a", "train.py")
    kept = {"source": "requirements.txt", "files": {"requirements.txt": "tiny\n", "constraints.txt": "tiny==2\n"}}
    fresh.write("runs/a/install.json", json.dumps(kept))
    assert fresh.hostler("rerun", "a").stdout.startswith("2 ")


def test_a_host_of_another_kind_gets_a_uv_that_this_machine_has_downloaded(fresh):
    with zipfile.ZipFile(Path(fresh.env["UV_FIND_LINKS"], "uv-1-py3-none-macosx_11_0_arm64.whl"), "w") as wheel:
        wheel.writestr("uv-1.data/scripts/uv", "for a Mac")
        wheel.writestr("uv-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: uv\nVersion: 1\n")
        wheel.writestr("uv-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: false\n")
        wheel.writestr("uv-1.dist-info/RECORD", "uv-1.data/scripts/uv,,\n")
    code = "from hostler._core.agent.uv import uv_for; print(uv_for('darwin-arm64').decode())"
    assert fresh.python("-c", code, env={"PIP_NO_INDEX": "1"}).stdout == "for a Mac\n"


def environment_of(folder, **settings):
    return find_environment(Job(Target("file", "train.py"), cwd=str(folder)).with_settings(**settings), folder)


@pytest.mark.parametrize("name", ["requirements.txt", "train.py"])
def test_a_file_with_a_byte_order_mark_and_crlf_gives_the_same_environment(project, name):
    project.write("train.py", "")
    project.write(name, SOURCES[name])
    clean = environment_of(project.path).texts
    (project / name).write_bytes(codecs.BOM_UTF8 + SOURCES[name].replace("\n", " \r\n").encode())
    assert environment_of(project.path).texts == clean
    assert "tiny==1" in clean[name]
    assert "hostler" not in clean[name]


def test_a_host_builds_from_files_that_are_tracked_and_can_be_put_in_a_wheel(project):
    require("git")
    project.write("mine/data.yaml", "")
    project.write("pyproject.toml", PROJECT)
    archive = environment_of(project.path).archive
    _unpack(archive, copy := project / "copy")
    assert time.gmtime((copy / "pyproject.toml").stat().st_mtime).tm_year > 1980  # As flit needs it.
    tracked = project.hostler("ls-files", program="git", cwd=copy).stdout.split()  # As setuptools-scm asks.
    assert tracked == ["mine/data.yaml", "pyproject.toml"]


@pytest.mark.parametrize("name", ["requirements.txt", "needs/base.txt"])
def test_dynamic_dependencies_are_the_projects_and_an_edit_of_them_counts(project, name):
    dynamic = f'dynamic = ["dependencies"]\n[tool.setuptools.dynamic]\ndependencies.file = "{name}"'
    project.write("pyproject.toml", PROJECT.replace('dependencies = ["tiny==1"]', dynamic))
    project.write(name, "tiny\nhostler\n")
    found = environment_of(project.path)
    assert (found.kind, found.texts[name].split(), name in found.spec["deciding"]) == ("project", ["tiny"], True)


def test_hostler_and_its_settings_are_taken_out_of_the_project(project):
    project.write("train.py", "")
    more = '[tool.hostler]\nenv = "TOKEN=hunter2"\n[tool.uv.sources]\nhostler = {path = "/clone"}\n'
    project.write("pyproject.toml", PROJECT.replace('"tiny==1"', '"tiny==1", "hostler[torch]"') + more)
    text = environment_of(project.path).texts["pyproject.toml"]
    assert "tiny==1" in text and "torch>=" in text
    assert "hostler" not in text and "hunter2" not in text


def test_an_extra_without_a_project_and_a_member_without_its_workspace_are_refused(project):
    project.write("requirements.txt", "")
    with pytest.raises(UsageError, match="has no extras"):
        environment_of(project.path, extra=("gpu",))
    project.write("pyproject.toml", '[tool.uv.workspace]\nmembers = ["packages/*"]')
    with pytest.raises(UsageError, match="belongs to the workspace"):
        environment_of(project.write("packages/mine/pyproject.toml", PROJECT).parent)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("other.txt", "", "there is no pyproject.toml"),
        ("uv.lock", "", "needs its pyproject.toml"),
        ("train.py", "# /// script\n# dependencies = []\n", "end its metadata"),
        ("train.py", "# /// script\n# dependencies = [\n# ///\n", "is no TOML"),
        ("train.py", "# /// script\n# dependencies = 'tiny'\n# ///\n", "expected a list"),
        ("requirements.txt", "-r /dev/null", "outside the project|not a"),
    ],
)
def test_what_cannot_be_built_from_is_refused(project, name, text, cause):
    project.write("train.py", "")
    project.write(name, text)
    with pytest.raises(UsageError, match=cause):
        environment_of(project.path)
