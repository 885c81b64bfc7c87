"""The Python names, parameters and attributes that the docs show exist."""

import ast
import json
import re

import pytest

import hostler
from docs import write_api
from docs.pages import PAGES, rows, spans, tables

# A file, a key of `ls`, placeholders in commands, and a group of entry points.
NOT_PYTHON = r"hostler\.(toml|seed|outdated|backends)|\{hostler\.\w+"
NAMES = sorted(
    {name for text in PAGES.values() for name in re.findall(r"\bhostler(?:\.\w+)+", re.sub(NOT_PYTHON, "", text))}
)
FRAMEWORKS = ("hostler.torch", "hostler.jax", "hostler.keras", "hostler.tpu")
# The API's page follows the code, so what programs may count on is listed here.
IN_A_WORKER = (
    "hostler.context()",
    "hostler.log(metrics=None, /, *, step=None, **more)",
    "hostler.checkpoint(state, step=None, *, background=False, best=False)",
    "hostler.restore()",
    "hostler.checkpoint_folder(step=None)",
    "hostler.should_stop()",
)
OPENING = (
    "hostler.Run(name_or_path, root=None)",
    "hostler.Sweep(name_or_path, root=None)",
    "hostler.list_runs(*names, where=None, sort=None, root=None)",
)
ATTRIBUTES = {
    "context": "rank local_rank world_size restarts role device is_chief seed strategy run_dir latest_checkpoint",
    "run": "name status path params metrics result results restarts config findings outputs error tags history "
    "wait stop",
    "sweep": "name path status trials best pareto points study table tags wait stop",
    "sweep.best": "label status params value metrics seed",
}


def missing(project, names):
    program = f"""
        import pkgutil

        for name in {names}:
            try:
                pkgutil.resolve_name(name)
            except (ImportError, AttributeError):
                print(name)
        """
    return project.python(project.write("names.py", program)).stdout.split()


def first_names(text):
    return [re.match(r"\w+", span)[0] for span in spans(text)]


def calls_of(signature):
    """Return calls that give each parameter of a documented signature its default: by name, and by position."""
    name, _, parameters = signature.partition("(")
    declared = ast.parse(f"def f({parameters}: ...").body[0].args
    positional = [each.arg for each in (*declared.posonlyargs, *declared.args)]
    required = positional[: len(positional) - len(declared.defaults)]
    defaults = dict(zip(positional[len(required) :], map(ast.unparse, declared.defaults), strict=True))
    only_by_name = [f"{a.arg}={ast.unparse(d)}" for a, d in zip(declared.kwonlyargs, declared.kw_defaults, strict=True)]
    by_name = [f"{each.arg}={defaults[each.arg]}" for each in declared.args if each.arg in defaults]
    return [f"{name}({', '.join([*required, *given, *only_by_name])})" for given in (by_name, defaults.values())]


def test_the_names_exist(project):
    names = [name for name in NAMES if not name.startswith(FRAMEWORKS)]
    assert len(names) > 15
    assert missing(project, [*names, "hostler.no_such_name"]) == ["hostler.no_such_name"]


@pytest.mark.slow
def test_the_frameworks_names_and_methods_exist(project):
    names = [name for name in NAMES if name.startswith(FRAMEWORKS)]
    heading, *methods = tables(PAGES["experiments.md"])[0]
    for column, base in enumerate(heading[1:], 1):
        cells = " ".join(row[column] for row in methods)
        names += [f"{base.strip('`')}.{method}" for method in re.findall(r"`(\w+)\(", cells)]
    names += [
        f"hostler.tpu.{name}" for name in ("TPUClusterResolver", "patch_tensorflow", "patch_tensorflow_interactive")
    ]
    optional = [name for row in rows("experiments.md", "method") for name in first_names(row[0])]
    optional.remove("collate")  # The bases have none of their own. The tests of the loaders override it.
    names += [f"hostler.{framework}.Experiment.{name}" for framework in ("torch", "jax") for name in optional]
    assert len(names) > 30
    assert missing(project, names) == []


def test_the_calls_take_their_parameters_and_the_objects_have_their_attributes(project):
    in_a_worker = [call for each in IN_A_WORKER for call in calls_of(each)]
    opening = [call for each in OPENING for call in calls_of(each)]
    attributes = {owner: names.split() for owner, names in ATTRIBUTES.items()}
    program = f"""
        import json

        import hostler

        attributes = {attributes}

        def fit(x=1):
            for call in {in_a_worker}:
                eval(call, {{"hostler": hostler, "state": x}})
            return sum(not hasattr(hostler.context(), name) for name in attributes["context"])

        run, sweep = hostler.run(fit, name="run"), hostler.sweep(fit, {{"x": [1]}}, name="sweep")
        for call in {opening}:
            eval(call, {{"hostler": hostler, "name_or_path": "sweep" if "Sweep" in call else "run"}})
        del attributes["context"]
        lacking = [name for owner, names in attributes.items() for name in names if not hasattr(eval(owner), name)]
        print(json.dumps([run.result, lacking]))
        """
    assert min(map(len, attributes.values())) > 5
    assert json.loads(project.python(project.write("calls.py", program)).stdout) == [0, []]


def test_the_errors_have_their_bases():
    assert issubclass(hostler.UnavailableError, hostler.UsageError)
    assert issubclass(hostler.UsageError, ValueError)


def test_the_apis_page_follows_the_docstrings():
    assert PAGES["api.md"] == write_api.page(), "run tests/docs/write_api.py"
