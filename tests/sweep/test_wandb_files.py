"""W&B sweep files: their keys, distributions and commands."""

import math
import statistics
from pathlib import Path

import pytest

from hostler._core.errors import UsageError
from hostler._core.sweep.journal import TrialHistory
from hostler._core.sweep.spaces import EarlyTerminate, SweepFile, expand_command, python_target, read_sweep_file
from hostler._core.sweep.spaces.kinds import Choice, Fixed, Group, Interval
from hostler._core.sweep.study import Search, build_study

SAMPLE = Path(__file__).with_name("sweep.yaml")


@pytest.fixture
def read(tmp_path):
    def read_text(text):
        (tmp_path / "sweep.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_sweep_file(tmp_path / "sweep.yaml")

    return read_text


@pytest.fixture
def draw(read):
    def values(entry, count=300, sampler="random"):
        spaces = read(f"parameters: {{x: {{{entry}}}}}").spaces
        search = Search(spaces, sampler=sampler, seed=0)
        trials = [trial for _ in range(count) if (trial := search.ask())]
        drawn = [params["x"] for _, params in trials]
        study = build_study(spaces, [TrialHistory(search.record(number)) for number, _ in trials[:20]])
        assert [trial.params["x"] for trial in study.trials] == drawn[:20]
        return drawn

    return values


def test_every_key_is_read():
    sweep = read_sweep_file(SAMPLE)
    assert sweep == SweepFile(
        spaces={
            "lr": Interval(1e-4, 0.1, log=True),
            "layers": Interval(1, 4),
            "augment": Choice((Fixed(True), Fixed(False))),
            "optimizer": Group({"name": Choice((Fixed("adam"), Fixed("sgd")))}),
            "epochs": Fixed(9),
        },
        method="bayes",
        metric="val_loss",
        goal="minimize",
        target=0.05,
        run_cap=40,
        early_terminate=EarlyTerminate(min_iter=3),
        program="train.py",
        command=("${env}", "${interpreter}", "${program}", "--seed", "7", "${args}"),
    )
    assert sweep.sampler == "tpe"


def test_a_file_from_windows_with_quoted_numbers_reads_the_same(read):
    text = SAMPLE.read_text().replace("1e-4", "'1e-4'").replace("bayes", "Bayes").replace("\n", "\r\n")
    assert read(text.encode("utf-8-sig")) == read_sweep_file(SAMPLE)


def test_a_group_is_nested_and_a_dotted_name_stays_flat(read):
    sweep = read("parameters: {a: {parameters: {b: {values: [1]}, c: {value: [2]}}}, d.e: {value: 3}}")
    assert Search(sweep.spaces).ask() == (0, {"a": {"b": 1, "c": [2]}, "d.e": 3})


@pytest.mark.parametrize(
    ("entry", "kind", "low", "median", "high"),
    [
        ("min: 1, max: 5", int, 1, 3, 5),
        ("min: 1, max: 5.0", float, 1, 3, 5),
        ("min: 1e-4, max: 1", float, 1e-4, 0.5, 1),
        ("distribution: uniform, min: 1, max: 5", float, 1, 3, 5),
        ("distribution: int_uniform, min: 1e1, max: 3e1", int, 10, 20, 30),
        ("distribution: log_uniform, min: -3, max: -1", float, math.exp(-3), math.exp(-2), math.exp(-1)),
        ("distribution: inv_log_uniform, min: 1, max: 3", float, math.exp(-3), math.exp(-2), math.exp(-1)),
        ("distribution: log_uniform_values, min: 1, max: 16", float, 1, 4, 16),
        ("distribution: inv_log_uniform_values, min: 1, max: 16", float, 1, 4, 16),
        ("distribution: normal, mu: 10, sigma: 2", float, 0, 10, 20),
        ("distribution: log_normal", float, 0, 1, 200),
        ("distribution: beta, a: 5", float, 0, 0.5**0.2, 1),
        ("distribution: q_uniform, min: 0, max: 100", int, 0, 50, 100),
        ("distribution: q_log_uniform, min: 2, max: 4", int, 7, 20, 55),
        ("distribution: q_log_uniform_values, min: 16, max: 256, q: 8", int, 16, 64, 256),
        ("distribution: q_normal, mu: 10, q: 0.5", float, 5, 10, 15),
        ("distribution: q_log_normal, mu: 3, sigma: 0.5", int, 0, 20, 300),
        ("distribution: q_beta, q: 0.1", float, 0, 0.5, 1),
    ],
)
def test_each_distribution_has_its_type_bounds_and_median(draw, entry, kind, low, median, high):
    values = draw(entry)
    assert {type(value) for value in values} == {kind}
    assert low <= min(values) < max(values) <= high
    assert statistics.median(values) == pytest.approx(median, rel=0.2)


def test_q_rounds_to_exact_multiples(draw):
    assert set(draw("distribution: q_uniform, min: 0.07, max: 0.33, q: 0.1")) == {0.1, 0.2, 0.3}


def test_sigma_is_the_spread(draw):
    assert statistics.stdev(draw("distribution: normal, sigma: 3")) == pytest.approx(3, rel=0.15)


def test_probabilities_weigh_the_values(draw):
    values = draw("values: [never, rare, common], probabilities: [0, 0.1, 0.9]")
    assert "never" not in values
    assert 15 < values.count("rare") < 50


def test_a_grid_takes_integers_and_q_uniform(draw):
    assert draw("min: 1, max: 3", sampler="grid") == [1, 2, 3]
    assert draw("distribution: q_uniform, min: 8, max: 24, q: 8", sampler="grid") == [8, 16, 24]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("0.1", "expected `value: X`"),
        ("{min: 2, max: 1}", "low bound 2 is above"),
        ("{min: 1}", "max is missing"),
        ("{min: a, max: 1}", "min is 'a'"),
        ("{min: 0, max: 9, step: 3}", '"step" is not supported'),
        ("{min: 0, max: 9, q: 3}", "q_uniform"),
        ("{vals: [1]}", "did you mean values"),
        ("{values: 1}", "must be a list"),
        ("{values: []}", "nothing to choose"),
        ("{value: 1, values: [2]}", '"values" is not supported'),
        ("{values: [1, 2], probabilities: [1]}", "1 probabilities for 2"),
        ("{values: [1, 2], probabilities: [0.2, 0.2]}", "add up to 1"),
        ("{mu: 1}", "distribution is missing"),
        ("{distribution: loguniform}", "did you mean log_uniform"),
        ("{distribution: log_uniform_values, min: 0, max: 1}", "log scale cannot reach 0"),
        ("{distribution: q_log_uniform_values, min: 0, max: 1}", "log scale cannot reach 0"),
        ("{distribution: log_uniform, min: 1, max: 1024}", "use log_uniform_values"),
        ("{distribution: int_uniform, min: 0.5, max: 3}", "whole number"),
        ("{distribution: normal, sigma: 0}", "sigma is 0"),
        ("{distribution: log_normal, mu: 1000}", "logarithm"),
        ("{distribution: q_normal, q: 0}", "q is 0"),
        ("{distribution: beta, a: 0}", "above 0"),
        ("{parameters: {b: {min: 1}}}", "b: max is missing"),
    ],
)
def test_a_bad_parameter_is_named_with_its_file(read, entry, cause):
    with pytest.raises(UsageError, match=rf"sweep\.yaml: lr: .*{cause}"):
        read(f"parameters: {{lr: {entry}}}")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("scheduler: {job: x}", '"scheduler" is for W&B Launch'),
        ("runcap: 3", "did you mean run_cap"),
        ("run_cap: 0", "run_cap is 0"),
        ("method: custom", 'method "custom"'),
        ("metric: {name: a, impute: best}", 'metric: the key "impute"'),
        ("metric: {name: a, goal: maximise}", "did you mean maximize"),
        ("metric: {goal: maximize}", "name is missing"),
        ("early_terminate: {type: hyperband, min_iter: 3}", "no metric"),
        ("early_terminate: {type: envelope}", 'type "envelope"'),
        ("early_terminate: {type: hyperband, max_iter: 27}", "max_iter and s"),
        ("early_terminate: {type: hyperband, min_iter: 1, eta: 1}", "eta is 1"),
        ("command: python train.py", "command: expected a list"),
        ("command: ['${arg}']", r"did you mean \$\{args\}"),
        ("command: ['--config=${args_json_file}']", "item of its own"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_named(read, text, cause):
    with pytest.raises(UsageError, match=cause):
        read(f"parameters: {{a: {{value: 1}}}}\n{text}")


def test_early_terminate_checks_at_these_counts():
    assert sorted(EarlyTerminate(min_iter=3).checks())[:4] == [3, 9, 27, 81]
    assert EarlyTerminate(max_iter=27, s=2).checks() == {9, 3}
    assert EarlyTerminate(max_iter=5, s=9, eta=2).checks() == {2, 1}


@pytest.mark.parametrize(
    ("macro", "words"),
    [
        ("${env}", ["/usr/bin/env"]),
        ("${interpreter}", ["python"]),
        ("${program}", ["train.py"]),
        ("--data=${envvar:DATA}/x", ["--data=/a b/x"]),
        ("${args}", ["--lr=0.1", "--aug=True", "--ema=False"]),
        ("${args_no_boolean_flags}", ["--lr=0.1", "--aug"]),
        ("${args_no_hyphens}", ["lr=0.1", "aug=True", "ema=False"]),
        ("${args_no_equals}", ["--lr", "0.1", "--aug", "True", "--ema", "False"]),
        ("${args_json}", ['{"lr": 0.1, "aug": true, "ema": false}']),
        ("${args_json_file}", ["params.json"]),
        ("${args_append_hydra}", ["+lr=0.1", "+aug=True", "+ema=False"]),
        ("${args_override_hydra}", ["++lr=0.1", "++aug=True", "++ema=False"]),
        ("dir=${hydra:run.dir}", ["dir=${hydra:run.dir}"]),
    ],
)
def test_macros_expand(macro, words):
    params = {"lr": 0.1, "aug": True, "ema": False}
    given = {"environ": {"DATA": "/a b"}, "program": "train.py", "json_file": "params.json"}
    assert expand_command([macro], params, **given) == words


@pytest.mark.parametrize(("macro", "fix"), [("${envvar:DATA}", "export DATA"), ("${program}", "has no value")])
def test_a_macro_without_a_value_is_refused(macro, fix):
    with pytest.raises(UsageError, match=fix):
        expand_command([macro], {}, environ={})


@pytest.mark.parametrize(
    ("command", "target"),
    [
        ("${env} ${interpreter} ${program} ${args}", ("train.py", ("${args}",))),
        ("python3 -u other.py fit ${args}", ("other.py", ("fit", "${args}"))),
        ("${env} python -m pkg.train", ("pkg.train", ())),
        ("${env} ${program}", ("train.py", ())),
        ("${env} A=1 python ${program}", None),
        ("python -O ${program}", None),
        ("bash run.sh ${args}", None),
    ],
)
def test_the_python_target_is_found_in_a_command(command, target):
    assert python_target(command.split(), "train.py") == target
