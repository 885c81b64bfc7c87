"""The commands and options that the docs show are taken: as flags, keywords, variables and keys of a defaults file.

Only the public surface is used here, and nothing depends on the layout of `--help`.
"""

import importlib.metadata
import json
import keyword
import re
import shlex
import sys

import pytest

import hostler
from docs.pages import PAGES, blocks, flags, passage, rows, spans, tables

SWITCHES = """
    --strategy-scope --deterministic --memory-growth --allow-growth --legacy-keras --cold --watch --queue --install
    --resumable
    --integrations --dry-run --detach --json --csv --verbose --build --push --spot --maximize --window --force-confirm
    --higher-is-better --background-saves --use-dummy-inputs --test-variables-changed --test-update-ops --follow -f
    --open --stacks --remove --self-test -m --help
    """.split()  # noqa: SIM905
# A value for each option that would refuse "1".
VALUES = {
    **dict.fromkeys(("--env", "--sbatch", "--docker-option"), "a"),
    **dict.fromkeys(("--resource", "--node-selector", "--enqueue"), "a=1"),
    **dict.fromkeys(("--strategy", "-s", "--distribution-strategy", "--mixed-precision"), "off"),
    "--action": "train",
    "--artifacts": "/a",
    "--directions": "min",
    "--disk-size": "100",
    "--framework": "torch",
    "--framework-log-level": "debug",
    "--hosts": "localhost",
    "--link": ".",
    "--machine-type": "aa",
    "--mode": "train",
    "--notify": "json://127.0.0.1",
    "--on": "local",
    "--pass-as": "flags",
    "--pruner": "none",
    "--sampler": "random",
    "--code": "snapshot",
    "--until": "finding",
    "--score": "best",
    "--format": "csv",
    "--tpu-rules": "10.0.0.*:8470 -> D",
    "--tpu-topology": "2x2",
    "--track": "mlflow",
    "--volume": "a:/a",
}
# Flags that the docs show of other programs: the user's, a launcher's, a container engine's or a plug-in's.
OTHERS_FLAGS = """
    --lr --aug --ema --expr --flag --no-flag --layers --note --optim.lr --table --table.a --output_dir --out_dir
    --default_root_dir --trainer.default_root_dir --master-port --nnodes --multirun --userns --version -v
    --hostler-NAME --hostler-niceness -r -c -e -E -I --amp --no-amp --set --nproc-per-node --LR
    """.split()  # noqa: SIM905
# The command that a page's tables of options are about, where it is not `run`.
COMMAND_OF_PAGE = {"sweeps.md": "sweep", "experiments.md": "do", "comparing-runs.md": "ls", "report.md": "report"}
# The arguments after this many positional ones are the user's.
LAST_POSITIONAL = {"run": 1, "sweep": 1, "rerun": 1, "do": 2}
COMMANDS_ONLY = ("--json", "--dry-run", "--watch")
UNKNOWN = "--no-such-flag"
MAIN = """
    import hostler

    class Recipe(hostler.Experiment):
        pass

    hostler.main(Recipe)
"""


def positive(flag):
    return re.sub("^--no-", "--", flag).replace("_", "-")


def value_of(flag):
    return True if positive(flag) in SWITCHES else VALUES.get(positive(flag), "1")


def keyword_of(flag):
    name = flag[2:].replace("-", "_")
    return f"{name}_" if keyword.iskeyword(name) else name


def every_spelling(flag):
    """Return arguments that give an option with dashes and with underscores, and with its value in each place."""
    flag, value, arguments = positive(flag), value_of(flag), []
    for spelled in dict.fromkeys([flag, flag[:2] + flag[2:].replace("-", "_")]):
        if value is not True:
            arguments += [spelled, value, f"{spelled}={value}"]
        elif flag.startswith("--"):
            arguments += [spelled, f"{spelled}=true", f"--no-{spelled[2:]}"]
        else:
            arguments += [spelled]
    return arguments


def options_by_command():
    """Return the flags in the tables of options, by the command that they are about."""
    found = {}
    for page, text in PAGES.items():
        for table in tables(text):
            if table[0][0] == "option":
                cells = " ".join(row[0] for row in table)
                found.setdefault(COMMAND_OF_PAGE.get(page, "run"), set()).update(map(positive, flags(cells)))
    found["do"].update(positive(flag) for row in rows("experiments.md", "action") for flag in flags(row[2]))
    return found


def command_lines():
    """Return each `hostler` command of the shell blocks, and of the inline code that is more than a synopsis."""
    found = []
    for page, text in PAGES.items():
        lines = "\n".join(blocks(text, "sh")).replace("\\\n", "").replace("$seed", "1").splitlines()
        lines += re.findall(r"^\$ (.*)", "\n".join(blocks(text, "console")), re.M)
        lines += [span for span in spans(text) if not re.search(r"[\[|]|\.\.\.| SHELL$|--on nice", span)]
        for part in (part for line in lines for part in re.split(" && | > ", line)):
            if match := re.match(r"\s*(?:mpirun -n \d+ )?hostler (.*)", part):
                found.append((page, shlex.split(match[1], comments=True)))
    return found


OPTIONS = options_by_command()
COMMAND_LINES = command_lines()
COMMANDS = sorted({arguments[0] for _, arguments in COMMAND_LINES} | {"completion", "tag"})
ONLY_OF_RUN = {"--watch", "--stdin-rank"}
OPTIONS["sweep"] |= OPTIONS["run"] - ONLY_OF_RUN | OPTIONS["do"]
LONG_FLAGS = {
    hostler.run: sorted(f for f in OPTIONS["run"] | OPTIONS["do"] if len(f) > 2 and f not in COMMANDS_ONLY),
    hostler.sweep: sorted(f for f in OPTIONS["sweep"] if len(f) > 2 and f not in COMMANDS_ONLY),
}


@pytest.fixture
def here(project, monkeypatch):
    """A project that is also this process's working folder."""
    monkeypatch.chdir(project.path)
    return project


@pytest.fixture
def complaint(here, monkeypatch, capsys):
    """A function that returns the error for a command's arguments, or None if they are all taken.

    It adds an unknown flag at the end, so nothing is started. It calls the installed program in this process, since
    there are thousands of calls.
    """
    (program,) = importlib.metadata.entry_points(group="console_scripts", name="hostler")

    def complain(*arguments):
        monkeypatch.setattr(sys, "argv", ["hostler", *arguments, UNKNOWN])
        with pytest.raises(SystemExit) as ended:
            sys.exit(program.load()())
        error = capsys.readouterr().err
        assert ended.value.code == 2, error
        return None if UNKNOWN in error else error

    assert "--wrokers" in complain("run", "--wrokers=2")
    assert "many" in complain("run", "--workers=many")
    return complain


def refusal(function, **keywords):
    """Return the error for a target that cannot be one, which comes only after the options have been read."""
    with pytest.raises(hostler.UsageError) as caught:
        function(42, *([{"x": [1]}] if function is hostler.sweep else []), **keywords)
    return str(caught.value)


def before_the_target(arguments):
    """Return the start of a command line that is Hostler's to read."""
    positionals, index = 0, 1
    while index < len(arguments):
        argument = arguments[index]
        positionals += not argument.startswith("-")
        if argument == "--" or positionals == LAST_POSITIONAL.get(arguments[0]) or arguments[index - 1] == "exec":
            break
        takes_value = argument.startswith("-") and "=" not in argument and value_of(argument) is not True
        index += 2 if takes_value and not re.fullmatch(r"-\w\d+", argument) else 1
    return arguments[:index] + [value_of(arguments[-1])] * (index > len(arguments))


def test_the_pages_are_read():
    """Every other test here would pass on empty lists."""
    assert len(COMMAND_LINES) > 150
    assert len(COMMANDS) >= 20
    assert {"-n", "--restarts", "--partition", "--volume"} <= OPTIONS["run"]
    assert {"--trials", "--from"} <= OPTIONS["sweep"]
    assert {"--epochs", "--window"} <= OPTIONS["do"]


def test_every_command_line_is_taken(complaint):
    errors = [(page, *arguments, complaint(*before_the_target(arguments))) for page, arguments in COMMAND_LINES]
    assert [" ".join(each) for each in errors if each[-1]] == []


@pytest.mark.parametrize("command", OPTIONS)
def test_a_command_takes_the_options_in_its_tables(complaint, command):
    assert [error for flag in OPTIONS[command] if (error := complaint(command, *every_spelling(flag)))] == []


def test_every_flag_in_the_text_is_taken_by_some_command(complaint):
    shown = {flag for page, text in PAGES.items() if page != "coming-from.md" for flag in flags(text)}
    shown |= {flag for table in tables(PAGES["coming-from.md"]) for row in table for flag in flags(row[-1])}
    refused = [
        flag
        for flag in sorted(shown - {*OTHERS_FLAGS, "--help"})
        if all(complaint(command, *every_spelling(flag)) for command in ("sweep", *COMMANDS))
    ]
    assert refused == []


@pytest.mark.parametrize(
    ("flag", "page", "heading"), [("--on", "hosts.md", "`--on`"), ("--strategy", "strategies.md", "strategy")]
)
def test_every_choice_is_taken(complaint, flag, page, heading):
    choices = [choice for row in rows(page, heading) for choice in spans(row[0])]
    assert len(choices) > 5
    assert [error for choice in choices if (error := complaint("run", flag, choice))] == []


def test_every_duration_is_taken(complaint):
    durations = spans(passage("running.md", "Durations are", "\n"))
    written = [re.sub("hh|mm|ss", "10", each) for each in durations]
    assert [complaint("run", "--time-limit", each) for each in written] == [None] * 7


def test_every_command_and_action_is_listed(project):
    def words_of(*arguments):
        return set(re.findall(r"[\w-]+", project.hostler(*arguments).stdout))

    for arguments in (["--help"], ["-h"], ["help"]):
        assert set(COMMANDS) - words_of(*arguments) == set()
    assert {"reroute", "exec", "shell"} <= words_of("help", "tpu")
    actions = {action for row in rows("experiments.md", "action") for action in spans(row[0])}
    assert actions - words_of("completion", "words", "do", "") == set()
    for flag in ("-v", "-V", "--version"):
        assert project.python("-m", "hostler", flag).stdout == f"hostler {hostler.__version__}\n"
    for shell in ("bash", "zsh", "fish"):
        assert "hostler completion words" in project.hostler("completion", shell).stdout
    assert "resume" in words_of("completion", "words", "res")


def test_an_action_has_its_short_name_and_underscores(project):
    project.write("train.py", MAIN.replace("hostler.main(Recipe)", ""))
    for row in rows("experiments.md", "action"):
        for action in [action for action in spans(row[0]) if "evaluate" in action]:
            project.hostler("do", "--dry-run", action.replace("evaluate", "eval").replace("-", "_"), "train.py:Recipe")


def test_a_script_that_calls_main_takes_the_options(project):
    project.write("train.py", MAIN)
    shown = [flag for flag in LONG_FLAGS[hostler.run] if flag not in ("--metric", "--metric-regex")]
    aliases = ["-n", "-s", "--random_seed", "--distribution_strategy"]
    arguments = [argument for flag in (*shown, *aliases) for argument in every_spelling(flag)]
    arguments += [f"--distribution_strategy={name}" for name in ("Horovod", "ParameterServer")]
    prefixed = [f"--hostler-{flag[2:]}={value_of(flag)}" for flag in shown]
    for given in ([*arguments, "-v"], [*prefixed, "--version"]):
        assert project.python("train.py", *given).stdout == f"hostler {hostler.__version__}\n"
    project.python("train.py", UNKNOWN, "--version", status=2)


def test_the_entry_point_takes_its_flags(project):
    (shown,) = [block for block in blocks(PAGES["strategies.md"], "", "sh") if "hostler.entry_point" in block]
    project.write("trainer/task.py", "def fit(epochs: int):\n    print(epochs + 1)")
    # A later flag wins, so that this needs no TensorFlow.
    arguments = [*shlex.split(shown.replace("\\\n", ""))[1:], "--distribution_strategy_type=none"]
    ended = project.python(*arguments)
    assert (ended.stdout, ended.stderr) == ("11\n", "")


@pytest.mark.parametrize("function", LONG_FLAGS)
def test_a_function_takes_the_options_as_keywords(complaint, function):
    about_the_target = refusal(function)
    for flag in LONG_FLAGS[function]:
        name = keyword_of(flag)
        for value in (value_of(flag), None) if flag not in ("--init-from", "--from") else (None,):
            assert refusal(function, **{name: value}) == about_the_target, name
        if "?" in (complaint("sweep", f"{flag}=?") or ""):
            assert refusal(function, **{name: "?"}) != about_the_target, name
    assert "workers" in refusal(function, wrokers=2)


def test_main_takes_the_options_as_keywords(project):
    keywords = {keyword_of(flag): None for flag in LONG_FLAGS[hostler.run] if "metric" not in flag}
    keywords |= {"workers": 3, "json": True}
    project.write("train.py", MAIN.replace("main(Recipe)", f"main(Recipe, ['--dry-run'], **{keywords})"))
    assert len(json.loads(project.python("train.py").stdout)["workers"]) == 3


def test_a_defaults_file_takes_the_options_as_keys(here):
    about_the_target = refusal(hostler.sweep)
    for flag in set(LONG_FLAGS[hostler.sweep]) - {"--init-from", "--from"}:
        for key in (flag[2:], flag[2:].replace("-", "_")):
            here.write("hostler.toml", f"{key} = {json.dumps(value_of(flag))}")
            assert refusal(hostler.sweep) == about_the_target, key
    here.write("hostler.toml", "wrokers = 2")
    assert "wrokers" in refusal(hostler.sweep)


def test_the_defaults_files_that_are_shown_are_taken(here):
    about_the_target = refusal(hostler.run)
    shown = [block for text in PAGES.values() for block in blocks(text, "toml") if "entry-points" not in block]
    assert len(shown) >= 3
    for block in shown:
        here.write("hostler.toml", block)
        for preset in (None, *re.findall(r"\[preset\.(\w+)", block)):
            assert refusal(hostler.run, preset=preset) == about_the_target, block


def test_the_options_are_read_from_variables(complaint, monkeypatch):
    """A bad value shows that a variable is read. Options that take any text have no bad value."""
    about_the_target, refused = refusal(hostler.sweep), 0
    for flag in set(LONG_FLAGS[hostler.sweep]) - {"--init-from", "--from", "--time"}:
        variable, has_bad_value = f"HOSTLER_{flag[2:].replace('-', '_').upper()}", complaint("sweep", f"{flag}=?")
        with monkeypatch.context() as patch:
            patch.setenv(variable, str(value_of(flag)))
            assert refusal(hostler.sweep) == about_the_target, variable
            if has_bad_value:
                patch.setenv(variable, "?")
                assert variable in refusal(hostler.sweep)
                refused += 1
    assert refused > 50


def test_flags_beat_variables_which_beat_a_preset_which_beats_the_file(project):
    project.write("train.py", "")
    project.write(
        "pyproject.toml",
        """
        [tool.hostler]
        on = "slurm"
        nodes = 3
        wall-time = "1h"
        account = "file"
        partition = "file"

        [tool.hostler.preset.big]
        wall-time = "2h"
        account = "preset"
        """,
    )
    variables = {f"HOSTLER_{name}": "variable" for name in ("ACCOUNT", "PARTITION", "NAME", "ROOT")}
    words = ["--dry-run", "--partition=flag", "train.py"]
    command = project.json("run", *words, env={**variables, "HOSTLER_PRESET": "big"})["request"]["command"]
    assert {"--nodes=3", "--time=120", "--account=variable", "--partition=flag", "--job-name=variable"} <= set(command)
    assert f"--output={project / 'variable/variable/launcher.out'}" in command
