"""Every public name has a docstring that a user can work from, and its example is true."""

import doctest
import inspect

import pytest

import hostler

# What the examples of each module take as imported.
IMPORTS = {
    "hostler": "import time",
    "hostler.entry_point": "",
    "hostler.torch": "import lightning, torch",
    "hostler.jax": "import jax, optax, numpy as np",
    "hostler.keras": "import keras, numpy as np",
    "hostler.tpu": "import tensorflow as tf",
}
WITHOUT_FRAMEWORK = ("hostler", "hostler.entry_point")
CHECK = """
    import doctest, inspect, re, sys

    import hostler, MODULE
    IMPORTS

    public = {name: getattr(MODULE, name) for name in MODULE.__all__}
    if MODULE is hostler:  # Public functions return these.
        from hostler._core.sweep.journal import Point
        from hostler._core.worker.saving import FolderSave

        public |= {"Point": Point, "FolderSave": FolderSave}


    def members_of(cls):
        ours = [base for base in cls.__mro__ if base.__module__.startswith("hostler")]
        members = {name: member for base in reversed(ours) for name, member in vars(base).items()}
        for name, member in members.items():
            member = getattr(member, "__func__", member)
            if not name.startswith("_") and (inspect.isfunction(member) or isinstance(member, property)):
                yield name, member


    def lacks(thing):
        text = thing.__doc__ or ""
        if ">>> " not in text:
            yield "an example"
        if inspect.isclass(thing):
            yield from (f"a docstring for {name}" for name, member in members_of(thing) if not member.__doc__)
            return
        own = inspect.unwrap(thing)
        declared = inspect.getargs(own.__code__)
        described = text.partition("Args:")[2].partition("Example:")[0]
        for name in filter(None, (*declared.args, declared.varargs, declared.varkw)):
            if not re.search(rf"\\b{name}[:,]", described):
                yield f"a description of {name}"
        if own.__annotations__["return"] not in ("None", "NoReturn") and "Returns:" not in text:
            yield "its result"


    runner = doctest.DocTestRunner()
    for name, thing in public.items():
        for missing in lacks(thing):
            print(name, "lacks", missing)
        names = {**globals(), "__name__": "example"}
        runner.run(doctest.DocTestParser().get_doctest(thing.__doc__, names, name, None, 0))
    """


@pytest.mark.parametrize(
    "module", [name if name in WITHOUT_FRAMEWORK else pytest.param(name, marks=pytest.mark.slow) for name in IMPORTS]
)
@pytest.mark.release_with("hostler.keras", "hostler.tpu")
def test_each_public_name_is_described_and_its_example_runs(project, module):
    project.write("check.py", CHECK.replace("MODULE", module).replace("IMPORTS", IMPORTS[module]))
    printed = project.python("check.py").stdout
    assert "lacks" not in printed and "Failed example" not in printed, printed


def test_the_example_of_main_runs_as_a_script(project):
    project.write("train.py", "import hostler\n" + doctest.script_from_examples(inspect.getdoc(hostler.main)))
    project.python("train.py", "-n", "2", "--lr", "0.01")
    assert hostler.Run("@last", project / "runs").metrics == {"loss": 0.01}
