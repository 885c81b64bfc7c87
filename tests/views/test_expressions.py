"""The language of `--where`."""

import json
import random
from pathlib import Path

import pytest

from hostler._core.errors import UsageError
from hostler._core.views.table.query import filtered, ordered
from hostler._core.views.table.rows import Row

CASES = json.loads(Path(__file__).with_name("expression_cases.json").read_text())
ROWS = [Row(path="", **fields) for fields in CASES["rows"]]


def matching(text, rows=ROWS):
    return [row.name for row in filtered(rows, [text]).rows]


def test_the_cases_that_the_report_shares():
    assert {text: matching(text) for text in CASES["matches"]} == CASES["matches"]
    for text in [*CASES["errors"], "lr < 1 and " * 200 + "lr < 1"]:
        with pytest.raises(UsageError):
            matching(text)


def test_a_mistake_is_named():
    with pytest.raises(UsageError, match="did you mean val/loss"):
        matching("val_los < 1")


def test_random_expressions_agree_with_a_model():
    draw = random.Random(0)
    rows = [Row(str(x), "", params={"x": x}) for x in range(8)]

    def expression(depth):
        """Return a text, and the values that it holds for."""
        if depth == 0 or draw.random() < 0.3:
            n = draw.randrange(8)
            choices = {"<": range(n), ">=": range(n, 8), "=": [n], "!=": set(range(8)) - {n}}
            sign, space = draw.choice(list(choices)), draw.choice(["", " "])
            return f"x{space}{sign}{space}{n}", set(choices[sign])
        (a, of_a), (b, of_b), (c, of_c) = (expression(depth - 1) for _ in range(3))
        if draw.random() < 0.5:
            return f"({a} or {b} and {c})", of_a | (of_b & of_c)
        return f"({a} and {b} or {c})", (of_a & of_b) | of_c

    for _ in range(200):
        text, values = expression(3)
        assert matching(text, rows) == [str(x) for x in sorted(values)], text


def test_any_text_is_read_or_refused():
    draw, outcomes = random.Random(1), set()
    pieces = [
        "lr",
        "seconds",
        "created",
        "tag",
        "<",
        "=",
        "!",
        "(",
        ")",
        "'",
        " and ",
        " ",
        "1",
        "1e999",
        "*",
        "[",
        "\0",
    ]
    for _ in range(5000):
        try:
            outcomes.add(type(matching("".join(draw.choices(pieces, k=draw.randrange(7))))))
        except UsageError:
            outcomes.add(UsageError)
    assert outcomes == {list, UsageError}


def test_values_that_are_no_numbers_sort_last_in_both_directions():
    values = [2, float("nan"), None, "text", 10]
    rows = [Row(str(value), "", metrics={"m": value}) for value in values]
    for descends, first in ((False, ["2", "10"]), (True, ["10", "2"])):
        names = [row.name for row in ordered(rows, [("metrics.m", descends)], Row.value, None)]
        assert names == [*first, "text", "nan", "None"]
    assert matching("m < 100", rows) == ["2", "10"]
