import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler._core.errors import UsageError
from hostler._core.invocation.jobs import complete
from hostler._core.invocation.options import launch_options
from hostler._core.options.fields import read_flags

OPTIONS = launch_options()


def read(*words):
    return read_flags(words, OPTIONS, last_positional=1)


@pytest.mark.parametrize(
    ("words", "values"),
    [
        (["-n", "2"], {"workers": 2}),
        (["-n2"], {"workers": 2}),
        (["--workers=AUTO"], {"workers": "auto"}),
        (["--time_limit", "1h"], {"time_limit": 3600}),
        (["--no-memory_growth"], {"memory_growth": False}),
        (["--cold=false"], {"cold": False}),
        (["--env", "A=b=c,d", "--env=B"], {"env": ("A=b=c,d", "B")}),
        (["--distribution_strategy", "ParameterServer"], {"strategy": "parameter-server"}),
        (["-s", "tf.distribute.experimental.MultiWorkerMirroredStrategy"], {"strategy": "multi-worker"}),
        (["--memory_frac", "0.5", "--allow_growth"], {"memory_fraction": 0.5, "memory_growth": True}),
        (["--tf_verbosity", "WARN", "--random_seed", "0"], {"framework_log_level": "warning", "seed": 0}),
    ],
)
def test_options_are_read(words, values):
    assert read(*words, "t.py") == (values, ["t.py"])


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--work", "2"], "no option --work; did you mean --workers"),
        (["-n", "0"], "-n: .* whole number from 1"),
        (["-n", "²"], "whole number"),
        (["--name", "--json"], "--name needs a value"),
        (["--name", "../out"], "cannot name a folder"),
        (["-s", "dpp"], "did you mean ddp"),
        (["--memory-fraction", "nan"], "above 0 and at most 1"),
        (["--env", "A B=secret"], '"A B" is not a variable'),
    ],
)
def test_bad_options_are_named(words, said):
    with pytest.raises(UsageError, match=said):
        read(*words, "t.py")


@given(st.lists(st.sampled_from(["-n", "--name", "--", "--help", "", "-"]) | st.text()))
def test_every_word_after_the_target_is_left_alone(words):
    assert read("-n", "2", "t.py", *words) == ({"workers": 2}, ["t.py", *words])


@given(st.lists(st.sampled_from([option.flag for option in OPTIONS]) | st.text(max_size=6), max_size=5))
def test_any_words_are_read_or_refused_as_bad_usage(words):
    try:
        values, _ = read(*words)
    except UsageError as error:
        assert str(error)
    else:
        assert values.keys() <= {option.name for option in OPTIONS}


def test_flags_beat_variables_which_beat_presets_which_beat_files(tmp_path, monkeypatch):
    (tmp_path / "hostler.toml").write_text(
        'seed = 1\ngrace = "1m"\nrestarts = 1\nWorkers = 1\nroot = "out"\nenv = {A = 1}\n'
        "[preset.big]\ngrace = 2\nrestarts = 2\nworkers = 2\n"
    )
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    monkeypatch.setenv("HOSTLER_RESTARTS", "3")
    monkeypatch.setenv("HOSTLER_WORKERS", "3")
    values = complete({"workers": 4, "preset": "big", "env": ("B=2",)})
    assert [values[name] for name in ("seed", "grace", "restarts", "workers")] == [1, 2, 3, 4]
    assert values["root"] == str(tmp_path / "out")
    assert values["env"] == ("A=1", "B=2")


@pytest.mark.parametrize("name", ["root", "config", "hostfile", "patch"])
def test_a_files_path_counts_from_its_folder_or_from_home(tmp_path, monkeypatch, name):
    (tmp_path / "hostler.toml").write_text(f'{name} = "a"\n[preset.home]\n{name} = "~/b"\n')
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert complete({})[name] == str(tmp_path / "a")
    assert complete({"preset": "home"})[name] == str(tmp_path / "home" / "b")


def test_pyproject_holds_defaults_too(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text("[tool.hostler]\ntime-limit = 5\n[tool.hostler.preset.a]\ntrials = 7\n")
    monkeypatch.chdir(tmp_path)
    assert complete({"preset": "a"}).items() >= {"time_limit": 5, "trials": 7}.items()


@pytest.mark.parametrize(
    ("text", "given", "said"),
    [
        ("wrokers = 2", {}, 'hostler.toml: there is no option "wrokers"; did you mean workers'),
        ("workers = 1.5", {}, "hostler.toml: workers: "),
        ("[preset.big]", {"preset": "bog"}, "did you mean big"),
        ('preset = "big"', {}, r"\[preset.NAME\] table"),
    ],
)
def test_a_bad_default_names_its_file(tmp_path, monkeypatch, text, given, said):
    (tmp_path / "hostler.toml").write_text(text)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=said):
        complete(given)
