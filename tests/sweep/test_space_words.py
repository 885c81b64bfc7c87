"""Spaces on a command line: the short forms and Hydra's grammar."""

import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hostler._core.errors import UsageError
from hostler._core.sweep.spaces import (
    parse_space,
    script_arguments,
    spaces_from_arguments,
    spaces_from_json,
    spaces_to_json,
    swept_names,
)
from hostler._core.sweep.spaces.kinds import Choice, Fixed, Interval, Steps

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)


def listed(text):
    space = parse_space("k", text)
    if isinstance(space, Choice):
        return [option.value for option in space.options]
    steps = space if isinstance(space, Steps) else space.steps()
    return [steps.at(index) for index in range(steps.count)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1e-4..1e-1:log", Interval(1e-4, 0.1, log=True)),
        ("0.0..0.5", Interval(0.0, 0.5)),
        ("1..8", Interval(1, 8)),
        ("-3..-1", Interval(-3, -1)),
        ("1_000..1_000_000:LOG", Interval(1000, 1000000, log=True)),
        ("32..256:32", Interval(32, 256, 32)),
        ("interval(0,1)", Interval(0.0, 1.0)),
        ("interval(end=1, start=0)", Interval(0.0, 1.0)),
        ("tag(log,interval(1e-5,1e-1))", Interval(1e-5, 0.1, log=True)),
        ("int(interval(1,8))", Interval(1, 8)),
        ("int(tag(log, interval(1,8)))", Interval(1, 8, log=True)),
        ("tag(log,int(interval(1,8)))", Interval(1, 8, log=True)),
    ],
)
def test_ranges_keep_their_bounds_scale_and_type(text, expected):
    assert repr(parse_space("k", text)) == repr(expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("adam,sgd", ["adam", "sgd"]),
        ("a b , c", ["a b", "c"]),
        ("choice(a,b)", ["a", "b"]),
        ("[1,2],[3,4]", [[1, 2], [3, 4]]),
        ("{a:1},{a:[x,'y,z']}", [{"a": 1}, {"a": ["x", "y,z"]}]),
        ("null,True,1_000,1E-3,'1',007", [None, True, 1000, 0.001, "1", "007"]),
        ("it's,that's", ["it's", "that's"]),
        ("../a,../b", ["../a", "../b"]),
        ("range(0,10,2)", [0, 2, 4, 6, 8]),
        ("range(3)", [0, 1, 2]),
        ("range(5,0,step=-2)", [5, 3, 1]),
        ("range(0,0.4,0.1)", [0.0, 0.1, 0.2, 0.3]),
        ("float(range(1,3))", [1.0, 2.0]),
        ("0..0.3:0.1", [0.0, 0.1, 0.2, 0.3]),
        ("32..100:32", [32, 64, 96]),
        ("sort(3,1,2,reverse=true)", [3, 2, 1]),
        ("sort(range(5,0,-2))", [1, 3, 5]),
        ("str(1,true)", ["1", "true"]),
        ("bool(0,'True')", [False, True]),
    ],
)
def test_lists_give_these_values(text, expected):
    assert repr(listed(text)) == repr(expected)


def test_shuffle_gives_every_value_in_a_repeatable_order():
    assert listed("shuffle(range(20))") == listed("shuffle(range(20))") != list(range(20))
    assert sorted(listed("shuffle(range(20))")) == list(range(20))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("[1,2]", [1, 2]),
        ('"a,b"', "a,b"),
        ("'1..8'", "1..8"),
        (r"a\,b", "a,b"),
        (r"'it\'s'", "it's"),
        ("NULL", None),
        ("-inf", -math.inf),
        ("[]", []),
    ],
)
def test_one_value_is_fixed(text, value):
    assert parse_space("k", text).value == value


@pytest.mark.parametrize(
    "text",
    [
        "",
        "../x",
        "a..b",
        "1.2.3",
        "007",
        "64(x2)",
        'it\'s "a b" $HOME;*',
        "http://h/?a=b",
        "${oc.env:A,b}",
        ":)",
    ],
)
def test_text_that_is_no_space_arrives_unchanged(text):
    assert parse_space("k", text) == Fixed(text, text)


def test_a_number_remembers_how_it_was_typed():
    assert parse_space("k", "1.10,1.1").options == (Fixed(1.1, "1.10"), Fixed(1.1, "1.1"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("8..1", "low bound 8 is above"),
        ("interval(1,0)", "low bound 1 is above"),
        ("0..1:log", "log scale cannot reach 0"),
        ("tag(log,interval(0,1))", "log scale cannot reach 0"),
        ("int(tag(log,interval(0.1,9)))", "log scale cannot reach 0"),
        ("1..8:0", "must be above 0"),
        ("1..8:lg", "neither a step nor a scale"),
        ("1..8:2:log", "neither a step nor a scale"),
        ("1...8", "two dots"),
        ("0..inf", "finite"),
        ("0..1e999", "finite"),
        ("0..99999999999999999999", "limit"),
        ("1e-4..1e-1,log", "one of several choices"),
        ("range(5,1)", "empty"),
        ("range(0,1,0)", "step is 0"),
        ("range(a,b)", "expected a number"),
        ("range(1,5", "not closed"),
        ("range(1,2,3,4)", r"range\(START,STOP,STEP\)"),
        ("range(1,5)x", "text follows"),
        ("7,range(1,5)", "sweep inside a list"),
        ("rnage(1,5)", "did you mean range"),
        ("loguniform(1e-4,1e-1)", "LOW..HIGH:log"),
        ("choice()", "nothing to choose"),
        ("a,", "missing"),
        ("tag(lag,interval(1,2))", "tag lag"),
        ("tag(log,range(1,9))", "only an interval"),
        ("glob(*)", "config groups"),
        pytest.param("[" * 5000 + "]" * 5000, "nested deeper", id="deep"),
        pytest.param("x" * 70_000, "64 KiB", id="long"),
        pytest.param(",".join(map(str, range(10_001))), "10,000 choices", id="wide"),
    ],
)
def test_a_bad_space_is_refused_with_its_name_and_cause(text, cause):
    with pytest.raises(UsageError, match=f"^width=.*{cause}") as error:
        parse_space("width", text)
    assert len(str(error.value)) < 220


def test_spaces_end_at_the_first_word_with_a_dash():
    spaces, others = spaces_from_arguments(["train", "lr=1,2", "+db/x=a", "--tag", "a=b,c", "--"])
    assert list(spaces) == ["lr", "+db/x"]
    assert swept_names(spaces) == ["lr"]
    assert others == ["train", "--tag", "a=b,c", "--"]
    assert spaces_from_arguments(["--", "a=b,c"]) == ({}, ["a=b,c"])


@pytest.mark.parametrize(("words", "cause"), [(["lr=1", "lr=2"], "twice"), (["lr", "=", "1,2"], "one argument")])
def test_mistyped_words_are_refused(words, cause):
    with pytest.raises(UsageError, match=f"^lr: .*{cause}"):
        spaces_from_arguments(words)


def test_parameters_become_flags_or_hydra_overrides():
    params = {"v": 1.1, "on": True, "tags": "a,b", "id": "12", "dims": [1, "x"], "opt": {"b": None}}
    texts = {"v": "1.10"}
    assert script_arguments(params, texts) == [
        *("--v=1.10", "--on=True", "--tags=a,b", "--id=12", '--dims=[1, "x"]', '--opt={"b": null}')
    ]
    assert script_arguments(params, texts, "hydra") == [
        *("v=1.10", "on=true", "tags='a,b'", "id='12'", "dims=[1,x]", "opt={b:null}")
    ]


FRAGMENTS = [*"()[]{},:='\"\\ -01", "..", "0.5", "1e9", "nan", "log", "a", "null", "reverse="]
FRAGMENTS += [f"{name}(" for name in ("range", "int", "tag", "interval", "choice", "sort", "shuffle", "bool")]


@settings(seeded, max_examples=600)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=10).map("".join) | st.text(max_size=12))
def test_any_text_is_refused_by_name_or_survives_being_stored(text):
    try:
        spaces = {"k": parse_space("k", text)}
    except UsageError as error:
        assert str(error).startswith("k=")
    else:
        stored = json.dumps(spaces_to_json(spaces), allow_nan=False)
        assert repr(spaces_from_json(json.loads(stored))) == repr(spaces)


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text("a1.,'\"\\ []():=é", max_size=6)
keys = st.from_regex(r"[a-c][a-c ,:]{0,2}", fullmatch=True)
data = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=5)


@seeded
@given(data)
def test_a_value_written_for_hydra_reads_back_the_same(value):
    (word,) = script_arguments({"k": value}, style="hydra")
    assert repr(parse_space("k", word.removeprefix("k=")).value) == repr(value)
