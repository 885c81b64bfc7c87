"""Back ends and strategies own their names and options."""

import ast
import json
import re

import pytest

from hostler._core.backends.registry import BUILT_IN
from hostler._core.frameworks import patches
from hostler._core.invocation.jobs import settings_of
from hostler._core.job.job import Job
from hostler._core.job.strategies import STRATEGIES
from hostler._core.job.target import Target
from support import REPOSITORY

CORE = REPOSITORY / "src/hostler/_core"
BACKENDS = {*BUILT_IN, "external"}


def own_files(name):
    """A strategy's are its record, and the adapter and the patches of its framework."""
    if name in BACKENDS:
        return ("backends/registry.py", f"backends/{name}/")
    package = STRATEGIES[name].library or STRATEGIES[name].package
    return ("job/strategies.py", f"frameworks/{package}.py", f"frameworks/patches/{package}.py")


def constants(node):
    """Return a node's own text, or that of its items or keys."""
    items = node.keys if isinstance(node, ast.Dict) else getattr(node, "elts", [node])
    return [each.value for each in items if isinstance(each, ast.Constant) and isinstance(each.value, str)]


def names_tested(source):
    """Yield the names in comparisons and `case` patterns, and in tables of several that one could be looked up in."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare):
            found = {value for side in (node.left, *node.comparators) for value in constants(side)}
            # These are also the names of a framework, of Ray's address for a new cluster, and of a precision.
            if not re.search(r"strategy|STRATEGIES|\.on\b|backend", ast.unparse(node)):
                found -= {"jax", "local", "off"}
        elif isinstance(node, ast.MatchValue):
            found = set(constants(node.value))
        else:
            found = set(constants(node)) & {*BACKENDS, *STRATEGIES} - {"jax"}
            found = found if len(found) > 1 else set()
        yield from ((node.lineno, name) for name in found & {*BACKENDS, *STRATEGIES})


def test_no_name_is_tested_outside_its_own_files():
    leaks = [
        f"{path.relative_to(CORE)}:{line}: {name}"
        for path in CORE.rglob("*.py")
        for line, name in names_tested(path.read_text())
        if not str(path.relative_to(CORE)).startswith(own_files(name))
    ]
    assert leaks == []


@pytest.mark.parametrize(
    "source",
    [
        's.on != "local"',
        'name in ("vertex",)',
        '"jax" == s.strategy',
        'A = {"ssh": 1, "mpi": 2}',
        'match x:\n case "ddp": 1',
    ],
)
def test_the_scan_finds_a_leak(source):
    assert list(names_tested(source))


@pytest.mark.parametrize("command", [["run"], ["run", "--dry-run"], ["sweep"], ["sweep", "--dry-run"]], ids=" ".join)
def test_options_of_other_back_ends_get_one_note(project, command):
    project.write("train.py", "def fit(x: int):\n    return x")
    project.write("hostler.toml", 'partition = "gpu"\nspot = false')
    ignored = ["--on=local", "--kueue=q", "--build", "--artifacts=gs://bucket"]
    said = project.hostler(*command, *ignored, "train.py:fit", "x=1,2" if "sweep" in command else "--x=1").stderr
    [note] = [line for line in said.splitlines() if "note:" in line]
    assert "--partition (for slurm)" in note
    assert set(re.findall(r"--[\w-]+", note)) == {"--partition", "--kueue", "--build", "--artifacts"}


def test_hosts_are_refused_by_a_back_end_that_would_not_use_them_unless_they_are_only_defaults(project):
    project.write("train.py", "")
    assert "takes no --hosts" in project.refuses("run", "--on=local", "--hosts=a:2", "train.py")
    project.write("hostler.toml", 'hosts = "a:2"')
    assert project.json("run", "--on=local", "train.py")["status"] == "succeeded"


def test_a_back_ends_own_options_get_no_note(project):
    project.write("train.py", "")
    assert "ignores" not in project.hostler("run", "--dry-run", "train.py").stderr
    own = ["--on=slurm", "--partition=gpu", "--nodes=2", "--python=python3"]
    assert "ignores" not in project.hostler("run", "--dry-run", *own, "train.py").stderr


def test_settings_are_stored_flat_with_the_released_keys():
    released = json.loads((REPOSITORY / "tests/store/format-1/slurm-run/run.json").read_text())["job"]
    stored = json.loads(json.dumps(Job.from_json(released).to_json()))
    for part in ("target", "settings"):
        stored[part] = {name: stored[part][name] for name in released[part]}
    assert {name: stored[name] for name in released} == released
    assert Job(Target("file", "t.py"), settings_of({})).to_json()["settings"].keys() >= released["settings"].keys()


def test_a_resume_on_another_back_end_keeps_its_options_and_drops_the_hosts():
    job = Job(Target("file", "t.py"), settings_of({"hosts": ("a:2",), "partition": "gpu"}))
    moved = Job.from_json(job.to_json()).resumed_with({"on": "slurm", "nodes": 2}).settings.flat()
    assert [moved[name] for name in ("on", "hosts", "partition", "nodes")] == ["slurm", (), "gpu", 2]


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import hostler._core.cli.run as run; run.COMMAND.options", r"\.backend$|backends\.base|importlib\.metadata"),
        ("import hostler._core.agent.agent, hostler._core.worker_main.worker", r"_core\.backends"),
    ],
)
def test_declarations_are_light_and_workers_do_without(project, code, unwanted):
    modules = project.python("-c", f"{code}; import sys; print(*sys.modules)").stdout.split()
    assert [name for name in modules if re.search(unwanted, name)] == []


def test_doctor_lists_the_patches_and_whether_each_was_tested_on_the_installed_version(project):
    for package, version in (("torch", "2.13.0+cu999"), ("jax", "99.0")):
        metadata = f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n"
        project.write(f"packages/{package}-{version}.dist-info/METADATA", metadata)
    findings = project.json("doctor", env={"PYTHONPATH": str(project / "packages")})
    listed = {row["name"].removeprefix("patch "): row for row in findings if row["name"].startswith("patch ")}
    assert listed.keys() == {patch.name for patch in patches.all_patches()}
    tested, untested = listed["torch-init-process-group"], listed["jax-initialize"]
    assert (tested["found"], untested["found"]) == (True, False)
    assert tested["detail"].endswith("; applies to the installed 2.13.0+cu999")
    assert re.search(r"; tested on jax [\d.]+; the installed 99.0 is untested", untested["detail"])
