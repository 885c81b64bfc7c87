"""The typed keywords of `hostler.run` and `hostler.sweep`."""

import datetime
import keyword
import re
from pathlib import Path

import pytest

import hostler
from api.write_keyword_types import STUB, keywords_of, stub_text
from hostler._core.invocation.options import action_options, run_options, sweep_options
from hostler._core.options.fields import by_flag
from support import REPOSITORY

DECLARED = {hostler.run: [*run_options(), *action_options()], hostler.sweep: sweep_options()}


def option_by_keyword(function):
    flags = by_flag(option for option in DECLARED[function] if option.name not in ("json", "dry_run"))
    names = {flag[2:].replace("-", "_"): option for flag, option in flags.items() if flag.startswith("--")}
    return {name + "_" * keyword.iskeyword(name): option for name, option in names.items()}


@pytest.mark.parametrize("function", DECLARED)
def test_the_keywords_are_the_declared_options_and_their_aliases(function):
    keywords = keywords_of(function)
    assert keywords.keys() == option_by_keyword(function).keys()
    assert {each.default for each in keywords.values()} == {None}


def test_run_and_sweep_give_an_option_the_same_type():
    assert [name for name, each in keywords_of(hostler.run).items() if each != keywords_of(hostler.sweep)[name]] == []


def test_the_stub_for_editors_is_up_to_date():
    assert STUB.read_text() == stub_text(), "run `python tests/api/write_keyword_types.py`"


def test_a_notebook_completes_the_keywords():
    jedi = pytest.importorskip("jedi")
    for typed, completed in [("run('t.py', time_l", "time_limit="), ("sweep('t.py', {}, fina", "finalists=")]:
        found = jedi.Interpreter(typed, [{"run": hostler.run, "sweep": hostler.sweep}]).complete()
        assert completed in [each.name for each in found]


def test_a_keywords_type_fits_its_option():
    examples = {"bool": True, "int": 100, "float": 0.5, "Duration": datetime.timedelta(1), "FilePath": Path("/a")}
    for name, option in option_by_keyword(hostler.sweep).items():
        types = keywords_of(hostler.sweep)[name].annotation.split(" | ")
        assert ("bool" in types) == (not option.metavar), name
        assert bool(re.search("Strings|Pairs|Sequence", " ".join(types))) == option.repeats, name
        for each in examples.keys() & set(types):
            option.read(examples[each], name)


def test_an_alias_works_and_none_is_not_given(project):
    project.write("train.py", "import hostler\nhostler.log(seed=hostler.context().seed)")
    assert hostler.run("train.py", random_seed=7, workers=None, max_steps=None).metrics == {"seed": 7}
    with pytest.raises(hostler.UsageError, match="did you mean workers"):
        hostler.run("train.py", wrokers=None)


@pytest.mark.slow
@pytest.mark.release
def test_mypy_checks_the_keywords(project):
    calls = """
        import hostler
        hostler.run("t.py", workers=2, strategy="ddp", env={"A": 1}, time_limit="1h", hosts=["a:2"], random_seed=1)
        hostler.sweep("t.py", {"x": [1]}, trials=3, gpus_per_trial=0.5, metric="loss")
        hostler.run("t.py", wrokers=2)
        hostler.run("t.py", restarts="many")
        hostler.sweep("t.py", {"x": [1]}, maximize=3.5)
        hostler.run("t.py", trials=3)
        """
    options = ["--config-file", REPOSITORY / "pyproject.toml", "--follow-imports=silent", "--cache-dir=/dev/null"]
    path = project.write("calls.py", calls)
    said = project.python("-m", "mypy", *options, path, env={"MYPYPATH": str(REPOSITORY / "src")}, status=1).stdout
    assert re.findall(r"calls.py:(\d+): error", said) == ["4", "5", "6", "7"]
