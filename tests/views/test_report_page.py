"""What holds for every page of `hostler report`."""

import json
import shutil

import pytest

from support import REPOSITORY
from views.pages import (
    NARROW,
    columns,
    cut_off,
)

pytestmark = [pytest.mark.slow, pytest.mark.release_with("firefox")]


def test_the_filter_gives_the_answers_of_ls_where(browser):
    cases = json.loads((REPOSITORY / "tests/views/expression_cases.json").read_text())
    page = browser.new_page(timezone_id="Asia/Tokyo")
    page.add_script_tag(path=REPOSITORY / "src/hostler/_core/views/report/assets/expressions.js")
    script = """([rows, text]) => {
        const mapped = (values) => new Map(Object.entries(values));
        rows = rows.map((row) => ({ ...row, params: mapped(row.params), metrics: mapped(row.metrics) }));
        try {
            return rows.filter(compileExpression(text, rows)).map((row) => row.name);
        } catch (error) {
            if (error instanceof ExpressionError) return error.message;
            throw error;
        }
    }"""
    rows = cases["rows"]
    rows[0]["created"] = 1767200400  # Two in the morning of 1 January 2026 in Tokyo.

    def answer(text):
        return page.evaluate(script, [rows, text])

    assert {text: answer(text) for text in cases["matches"]} == cases["matches"]
    assert [text for text in [*cases["errors"], "created > 2026-02-30"] if not isinstance(answer(text), str)] == []
    assert answer("created >= 2026-01-01 and created < 2026-01-01T02:01") == [rows[0]["name"]]
    assert "did you mean opt?" in answer("optt = adam")


def test_a_narrow_page_cuts_nothing_off_and_its_pictures_enlarge(project, report):
    shutil.copy(REPOSITORY / "tests/experiment/toy_numpy.py", project.path)
    for action in ("train", "vis-inputs"):
        project.hostler("do", "--name=m", "--no-window", "--max-steps=5", action, "toy_numpy.py:Line")
    page = report(project, "m", viewport=NARROW, scheme="dark")
    assert columns(page.locator("#actions"))["run"] == ["m/0000-train", "m/0001-vis-inputs"]
    assert cut_off(page) == []
    small = page.locator("#pictures img").first
    small.click()
    large = page.get_by_role("dialog").locator("img")
    assert large.bounding_box()["width"] >= large.evaluate("image => image.naturalWidth") > 100
    assert large.bounding_box()["width"] > small.bounding_box()["width"]
    page.keyboard.press("Escape")
    assert page.get_by_role("dialog").count() == 0
