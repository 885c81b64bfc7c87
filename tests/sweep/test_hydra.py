"""Sweeps of a real Hydra application, and our grammar beside Hydra's own parser."""

import json

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st

from hostler._core.sweep.spaces import parse_space, script_arguments
from hostler._core.sweep.spaces.kinds import Fixed, Steps
from support import wait_for

APP = """
    import pathlib, time

    import hydra
    from hydra.core.hydra_config import HydraConfig


    @hydra.main(version_base="1.3", config_path="conf", config_name="config")
    def main(cfg):
        pathlib.Path(HydraConfig.get().runtime.output_dir, "model.txt").write_text(str(cfg.lr))
        pathlib.Path("started").touch()
        while cfg.waits and not pathlib.Path("edited").exists():
            time.sleep(0.01)
        return cfg.lr + cfg.model.offset


    if __name__ == "__main__":
        main()
    """
CONFIG = "defaults: [{model: small}, _self_]\nlr: 0.1\nwaits: false\n"


@pytest.fixture(autouse=True)
def app(project):
    project.write("app.py", APP)
    project.write("conf/config.yaml", CONFIG)
    project.write("conf/model/small.yaml", "offset: 10")
    project.write("conf/model/large.yaml", "offset: 20")


def values(summary):
    return sorted(trial["value"] for trial in summary["trials"])


@pytest.mark.parametrize("command", [["app.py"], ["python", "-u", "app.py"]])
def test_each_trial_has_a_folder_and_the_value_of_main_is_its_objective(project, command):
    summary = project.json("sweep", "--name=s", "-j4", *command, "lr=1,2", "model=small,large")
    assert values(summary) == [11, 12, 21, 22]
    for trial in summary["trials"]:
        assert (project / "runs" / trial["label"] / "hydra/model.txt").read_text() == str(trial["params"]["lr"])
    assert not (project / "outputs").exists()


def test_a_folder_that_the_user_names_is_split_by_trial(project):
    project.hostler("sweep", "--name=s", "app.py", "lr=1,2", "hydra.run.dir=mine")
    assert sorted(path.read_text() for path in (project / "mine").rglob("model.txt")) == ["1", "2"]


def test_the_value_of_main_is_a_runs_result(project):
    assert project.json("run", "app.py", "lr=5")["result"] == 15
    assert project.json("run", "--no-integrations", "app.py", "lr=5")["result"] is None


def test_a_sweep_that_the_config_declares_becomes_ours(project):
    project.write("conf/config.yaml", CONFIG + "hydra: {mode: MULTIRUN, sweeper: {params: {lr: '1,2,3'}}}")
    assert values(project.json("sweep", "app.py")) == [11, 12, 13]
    assert values(project.json("sweep", "app.py", "lr=7", "model=small,large")) == [17, 27]
    assert not (project / "multirun").exists()


def test_the_direction_and_the_trial_count_of_a_sweeper_plugin_are_read(project):
    project.write("conf/hydra/sweeper/tuner.yaml", "{_target_: plugin.Sweeper, direction: maximize, n_trials: 3}")
    declared = "defaults: [{model: small}, {override hydra/sweeper: tuner}, _self_]\nlr: 0.1\nwaits: false\n"
    project.write("conf/config.yaml", declared + "hydra: {mode: MULTIRUN, sweeper: {params: {lr: 'interval(0, 1)'}}}")
    summary = project.json("sweep", "app.py")
    assert len(values(summary)) == 3
    assert summary["best"]["value"] == max(values(summary))


def test_an_edit_of_the_configs_does_not_reach_later_trials(project):
    sweep = project.start("sweep", "--json", "-j1", "app.py", "lr=1,2", "waits=true")
    wait_for((project / "started").exists)
    project.write("conf/model/small.yaml", "offset: 5000")
    (project / "edited").touch()
    assert values(json.loads(sweep.communicate(timeout=60)[0])) == [11, 12]


scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(10**12), 10**12),
    st.floats(allow_nan=False),
    st.text(st.characters(min_codepoint=32, max_codepoint=0x24F), max_size=8).filter(lambda text: "${" not in text),
)
keys = st.from_regex(r"[a-z][a-z_]{0,4}", fullmatch=True).filter(lambda key: key not in ("null", "true", "inf", "nan"))
nested = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3))


@given(nested)
def test_hydra_and_our_grammar_both_read_the_value_that_we_write(value):
    [override] = script_arguments({"x": value}, style="hydra")
    assert repr(OverridesParser.create().parse_override(override).value()) == repr(value)
    assert parse_space("x", override[2:]).value == value


OVERRIDE_VALUES = r"""
    1 1.0 1e3 1_000 -inf .5 5. 007 1e-3 true TRUE null a/b a-b.c a:b 'a,b' "it's" a\,b [] [1,[2,a]] {a:1}
    1,2,3 a,b 1,1.5,a,null [1,2],[3] {a:1},{a:2} 'a,b','c' choice(a,b) choice(1) choice([1],[2])
    range(3) range(1,10,3) range(5,0,-2) range(0,1,0.25) range(start=1,stop=4) sort(3,1,2)
    sort(choice(3,1,2),reverse=true) int(choice(1.5,2.5)) float(range(1,3)) str(a,b) bool(0,1) int(3.7)
    """


@pytest.mark.parametrize("text", [*OVERRIDE_VALUES.split(), "a b, c d", " 1 , 2 "])
def test_our_grammar_gives_the_values_that_hydras_parser_does(text):
    override = OverridesParser.create().parse_override(f"x={text}")
    if override.is_sweep_override():
        parse = OverridesParser.create().parse_override
        theirs = [parse(f"x={each}").value() for each in override.sweep_string_iterator()]
    else:
        theirs = [override.value()]
    space = parse_space("x", text)
    if isinstance(space, Steps):
        ours = [space.at(index) for index in range(space.count)]
    else:
        ours = [space.value] if isinstance(space, Fixed) else [each.value for each in space.options]
    assert sorted(map(repr, ours)) == sorted(map(repr, theirs))
