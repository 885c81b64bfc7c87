"""`--help`, and its topics."""

import importlib
import re

import pytest

from hostler._core.cli.main import COMMANDS, main

MOST_LINES = 70
SCRIPTS = {
    "function": "import hostler\ndef fit(lr: float = 0.1): pass\nhostler.main(fit)",
    "experiment": "import hostler\nclass Line(hostler.Experiment):\n    lr: float = 0.1\nhostler.main(Line)",
}


@pytest.fixture
def shown(capsys):
    def show(*arguments, status=0):
        with pytest.raises(SystemExit) as ending:
            main(*arguments)
        assert ending.value.code == status
        out, err = capsys.readouterr()
        return err if status else out

    return show


def flags_in(text):
    return [flag.replace("[no-]", "") for flag in re.findall(r"^  (?:-\w, )?(--\S+)", text, re.M)]


def topics_in(text):
    return text.partition("`--help TOPIC` shows:")[2].replace(",", " ").split()


@pytest.mark.parametrize("command", COMMANDS)
def test_help_is_short_and_its_topics_have_every_option_once(shown, command):
    text = shown(command, "--help")
    assert text.startswith(f"usage: hostler {command}")
    assert len(text.splitlines()) <= MOST_LINES
    declared = [option.flag for option in importlib.import_module(f"hostler._core.cli.{command}").COMMAND.options]
    everything = flags_in(shown(command, "--help", "all"))
    assert sorted(everything) == sorted(declared)
    by_topic = [flag for topic in topics_in(text)[:-1] for flag in flags_in(shown(command, "--help", topic))]
    assert (by_topic or flags_in(text)) == everything


@pytest.mark.parametrize("command", ["run", "sweep", "do", "resume"])
def test_the_common_options_come_first_and_a_topic_alone(shown, command):
    common = flags_in(shown(command, "-h"))
    assert 10 <= len(common) <= 13
    assert "--on" in common
    assert shown("help", command, "Slurm") == shown(command, "--help", "slurm")
    assert flags_in(shown("help", command, "slurm")) == ["--partition", "--account", "--wall-time", "--sbatch"]
    assert set(flags_in(shown("help", command, "other"))) <= {"--help", "--module", "--retry-failed"}


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_has_the_same_help(project, script):
    project.write("train.py", SCRIPTS[script])
    text = project.python("train.py", "--help").stdout
    assert len(text.splitlines()) <= MOST_LINES
    assert {"--lr", "--on"} <= set(flags_in(text))
    assert topics_in(text)[-1] == "all"
    assert flags_in(project.python("train.py", "-h", "ssh").stdout) == ["--ssh-port"]
    assert 'no help topic "x"' in project.python("train.py", "-h", "x", status=2).stderr


def test_an_unknown_topic_is_refused_and_a_target_is_no_topic(shown):
    assert shown("run", "--help", "slrum", status=2) == 'error: there is no help topic "slrum"; did you mean slurm?\n'
    assert "use one of output, " in shown("help", "run", "zzz", status=2)
    assert "one argument too many" in shown("help", "run", "slurm", "ssh", status=2)
    assert "give just --help" in shown("help", "ls", "slurm", status=2)
    assert shown("run", "--help", "train.py") == shown("run", "--help")
    assert shown("help", "tpu", "exec").startswith("usage: hostler tpu exec")


def test_a_shell_completes_the_topics(shown):
    assert (
        shown("completion", "words", "run", "--help", "sl")
        == shown("completion", "words", "help", "run", "sl")
        == "slurm\n"
    )
