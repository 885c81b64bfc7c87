"""`--install` gives what `uv run` or `pip install -r` gives, for each layout of a project. All tools are real."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from project.wheels import BARE_PYTHON, make_wheel, repack
from support import require

pytestmark = pytest.mark.slow
release = pytest.mark.release
IN_CI = ("a stale lock", "a workspace's member", "an extra", "an extra index")

# It prints the installed packages, and the VERSION of each module that it is given.
LOOK = """
    import importlib, importlib.metadata, json, shutil, subprocess, sys
    found = importlib.metadata.distributions(path=[each for each in sys.path if each.startswith(sys.prefix)])
    program = shutil.which("mine-program") and subprocess.check_output(["mine-program"], text=True)
    values = [importlib.import_module(name).VERSION for name in sys.argv[1:]]
    print(json.dumps([sorted(f"{each.name}=={each.version}" for each in found), values, program]))
    """
BUILDS = '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "setuptools.build_meta"\n'
MODULE = "VERSION = 'first'\ndef main():\n    print(VERSION)\n"
EXTENSION = """
    #include <Python.h>
    static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "fast"};
    PyMODINIT_FUNC PyInit_fast(void) {
        PyObject *made = PyModule_Create(&module);
        PyModule_AddStringConstant(made, "VERSION", "first");
        return made;
    }
    """
SETUP = """
    from setuptools import Extension, setup
    setup(
        name="mine", version="1", packages=["mine"], package_dir={"mine": "code"}, install_requires=["tiny<2"],
        ext_modules=[Extension("mine.fast", ["fast.c"])], entry_points={"console_scripts": ["mine-program=mine:main"]},
    )
    """


def pyproject(name, *needs, more=""):
    return (
        f'[project]\nname = "{name}"\nversion = "1"\nrequires-python = ">=3.10"\ndependencies = {list(needs)}\n{more}'
    )


WORKSPACE = {
    "pyproject.toml": '[tool.uv.workspace]\nmembers = ["packages/*"]\n',
    "packages/app/pyproject.toml": pyproject("app", "lib", more="[tool.uv.sources]\nlib = {workspace = true}\n"),
    "packages/lib/pyproject.toml": pyproject("lib", "tiny<3", more=BUILDS),
    "packages/lib/src/lib/__init__.py": MODULE,
    "packages/other/pyproject.toml": pyproject("other", "small"),
}
CONFLICTING = """
[project.optional-dependencies]
cpu = ["tiny==1"]
cu128 = ["tiny==2", "small"]
[tool.uv]
conflicts = [[{extra = "cpu"}, {extra = "cu128"}]]
"""
SCRIPTS = '[project.scripts]\nmine-program = "mine:main"\n'


def with_library(source):
    return {
        "pyproject.toml": pyproject("mine", "lib", more=f"[tool.uv.sources]\nlib = {source}\n"),
        "lib-folder/pyproject.toml": pyproject("lib", more=BUILDS),
        "lib-folder/lib/__init__.py": MODULE,
    }


# Each has its files, and may have the modules to import, the working folder, options and variables.
FOR_UV = {
    "a stale lock": {"files": {"pyproject.toml": pyproject("mine", "tiny==2")}, "locked": "tiny==1"},
    "an ignored lock": {
        "files": {"pyproject.toml": pyproject("mine", "tiny"), ".gitignore": "uv.lock"},
        "locked": "tiny==1",
    },
    "a workspace's root": {"files": WORKSPACE, "modules": ["lib"]},
    "a workspace's member": {"files": WORKSPACE, "modules": ["lib"], "cwd": "packages/app"},
    "an extra": {"files": {"pyproject.toml": pyproject("mine", more=CONFLICTING)}, "options": ["--extra=cu128"]},
    "groups": {"files": {"pyproject.toml": pyproject("mine", "tiny", more='[dependency-groups]\ndev = ["small"]\n')}},
    "a package in src": {
        "files": {"pyproject.toml": pyproject("mine", "tiny", more=SCRIPTS + BUILDS), "src/mine/__init__.py": MODULE},
        "modules": ["mine"],
    },
    "an editable path": {"files": with_library('{path = "lib-folder", editable = true}'), "modules": ["lib"]},
    "a copied path": {"files": with_library('{path = "lib-folder"}'), "modules": ["lib"]},
    "a named index": {
        "files": {"pyproject.toml": pyproject("mine", "tiny", more='[[tool.uv.index]]\nname = "x"\nurl = "OLD"\n')}
    },
}
FOR_PIP = {
    "setup.py": {
        "files": {"requirements.txt": "-e .", "setup.py": SETUP, "fast.c": EXTENSION, "code/__init__.py": MODULE},
        "modules": ["mine", "mine.fast"],
    },
    "a local folder": {
        "files": {
            "requirements.txt": "./lib",
            "lib/pyproject.toml": pyproject("lib", more=BUILDS),
            "lib/own.py": MODULE,
        },
        "modules": ["own"],
    },
    "includes": {
        "files": {"requirements.txt": "-r more/base.pip", "more/base.pip": "tiny\n-c pins", "more/pins": "tiny<3"}
    },
    "an extra index": {"files": {"requirements.txt": "--extra-index-url OLD\ntiny"}},
    "PIP_INDEX_URL": {"files": {"requirements.txt": "tiny"}, "env": {"PIP_INDEX_URL": "OLD"}},
    "the file's index": {"files": {"requirements.txt": "-i OLD\ntiny"}},
    "pip.conf": {
        "files": {"requirements.txt": "tiny", "pip.conf": "[install]\nindex_url = OLD"},
        "env": {"PIP_INDEX_URL": None, "PIP_CONFIG_FILE": "TOP/pip.conf"},
    },
}


def cases(layouts):
    return [pytest.param(each, id=name, marks=() if name in IN_CI else release) for name, each in layouts.items()]


@pytest.fixture(scope="module")
def indexes(tmp_path_factory):
    """Two indexes in folders: one with all versions, and one with an old `tiny` alone."""
    folder = tmp_path_factory.mktemp("indexes")
    for name, wheels in {"all": ["tiny 1", "tiny 2", "tiny 3", "small 1"], "old": ["tiny 1"]}.items():
        (folder / name).mkdir()
        for package, version in map(str.split, wheels):
            make_wheel(folder / name / package, package, version)
    repack(folder / "all/setuptools", "setuptools")
    for page in folder.glob("*/*"):
        links = "".join(f'<a href="{wheel.name}">{wheel.name}</a>' for wheel in page.glob("*.whl"))
        (page / "index.html").write_text(f"<!DOCTYPE html><html><body>{links}</body></html>")
    return folder


@pytest.fixture
def lay_out(project, indexes, tmp_path_factory):
    require("git", "gcc")
    outside = tmp_path_factory.mktemp("outside")

    def filled(text):
        return text and text.replace("OLD", (indexes / "old").as_uri()).replace("TOP", str(project.path))

    def write(layout, index_variable):
        project.env = {name: value for name, value in project.env.items() if not name.startswith(("UV_", "PIP_"))}
        project.env |= {"XDG_CACHE_HOME": str(outside), "PIP_CONFIG_FILE": "/dev/null", "UV_NO_SYSTEM_CONFIG": "1"}
        project.env |= {"XDG_CONFIG_HOME": str(outside), "UV_OFFLINE": "1", index_variable: (indexes / "all").as_uri()}
        project.env |= {name: filled(value) for name, value in layout.get("env", {}).items()}
        project.hostler("init", "-q", program="git")
        if locked := layout.get("locked"):
            project.write("pyproject.toml", pyproject("mine", locked))
            project.hostler("lock", program="uv")
        for name, text in layout["files"].items():
            project.write(name, filled(text))
        project.write(f"{layout.get('cwd', '.')}/look.py", LOOK)
        return shutil.copytree(project.path, outside / "reference")

    return write


def check_like(project, layout, expected):
    """Also edit the code, which no environment may hide."""
    look = "run", "--install", *layout.get("options", ()), "look.py", *layout.get("modules", ())
    cwd = project / layout.get("cwd", ".")
    assert json.loads(project.hostler(*look, cwd=cwd).stdout) == json.loads(expected)
    assert json.loads(expected)[0]
    for name, text in layout["files"].items():
        if "first" in text:
            project.write(name, text.replace("first", "second"))
    if "first" in expected:
        assert json.loads(project.hostler(*look, cwd=cwd).stdout) == json.loads(expected.replace("first", "second"))


@pytest.mark.parametrize("layout", cases(FOR_UV))
def test_a_project_gets_what_uv_run_gives(project, lay_out, layout):
    reference = lay_out(layout, "UV_DEFAULT_INDEX") / layout.get("cwd", ".")
    look = "run", f"--python={sys.executable}", *layout.get("options", ()), "look.py", *layout.get("modules", ())
    check_like(project, layout, project.hostler(*look, program="uv", cwd=reference).stdout)


@pytest.mark.parametrize("layout", cases(FOR_PIP))
def test_requirements_get_what_pip_gives(project, lay_out, layout):
    reference = lay_out(layout, "PIP_INDEX_URL")
    programs = reference.with_name("venv") / "bin"
    project.hostler("-m", "venv", "--without-pip", programs.parent, program=BARE_PYTHON)
    install = "-m", "pip", f"--python={programs / 'python'}", "install", "--disable-pip-version-check"
    project.python(*install, "-r", "requirements.txt", cwd=reference)
    look, env = ("look.py", *layout.get("modules", ())), {"PATH": f"{programs}:{project.env['PATH']}"}
    check_like(project, layout, project.hostler(*look, program=programs / "python", cwd=reference, env=env).stdout)


def test_an_editable_fork_of_a_preloaded_library_is_imported_by_workers_and_by_their_pythons(project, lay_out):
    files = {"requirements.txt": "-e fork", "fork/pyproject.toml": pyproject("sympy", more=BUILDS)}
    lay_out({"files": files | {"fork/src/sympy/__init__.py": MODULE}}, "PIP_INDEX_URL")
    project.write("train.py", "import sympy\ndef fit():\n    return sympy.VERSION")
    assert project.json("run", "--install", "-n2", "train.py:fit")["results"] == ["first", "first"]
    project.write("fork/src/sympy/__init__.py", MODULE.replace("first", "second"))
    project.write("job.sh", "PYTHONPATH=. python -c 'import sympy; sympy.main()'")
    assert project.hostler("run", "--install", "job.sh").stdout == "second\n"


@release
def test_a_python_that_is_too_old_for_hostler_is_refused(project, lay_out):
    candidates = [
        *Path.home().glob(".pyenv/versions/3.9*/bin"),
        *(each.parent for each in Path("/usr/bin").glob("python3.9")),
    ]
    if not candidates:
        pytest.skip("needs Python 3.9")
    lay_out(
        {"files": {"pyproject.toml": pyproject("mine", "tiny").replace("3.10", "3.9"), ".python-version": "3.9"}},
        "UV_DEFAULT_INDEX",
    )
    env = {"PATH": f"{project.env['PATH']}:{candidates[0]}"}
    assert "asks for Python 3.9" in project.refuses("run", "--install", "look.py", env=env)
