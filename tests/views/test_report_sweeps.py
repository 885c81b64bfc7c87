"""The report of one sweep and of several, as a reader uses it in a browser."""

import contextlib
import json
import re

import pytest

from support import Project, wait_for
from views.pages import (
    HOSTILE,
    NARROW,
    TARGETS,
    card,
    chart,
    columns,
    cut_off,
    drag,
    traces,
    wait_until_drawn,
    zoom,
)

pytestmark = [pytest.mark.slow, pytest.mark.release_with("firefox")]


FAILING = """
    def fit(kind: int):
        if kind < 3:
            raise ValueError(f"message {kind}")
        if kind < 18:
            raise type(f"Error{kind}", (Exception,), {})("other")
        return kind
    """


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    with contextlib.closing(Project(tmp_path_factory.mktemp("swept"))) as project:
        project.write("t.py", TARGETS)
        code = f"""
            import hostler, t
            space = {{"depth": "1..4", "label": ["plain", {HOSTILE!r}], "lr": "1e-4..1:log"}}
            hostler.sweep(t.trial, space, name="s", trials=60, sampler="random", pruner="median", seed=0)
            """
        project.python(project.write("sweeping.py", code))
        yield project


def count(page):
    return page.locator("#trials .count").inner_text()


def curves_drawn(page):
    return {name for trace in traces(page, "loss") for name in trace["customdata"] if name}


def test_a_sweep_shows_every_chart_and_its_values_stay_text(swept, report):
    page, summary = report(swept, "s"), swept.json("show", "s")
    statuses = [trial["status"] for trial in summary["trials"]]
    best = traces(page, "Best so far")[0]["y"]
    assert (best, best[-1]) == (sorted(best, reverse=True), summary["best"]["value"])
    assert chart(page, "Importance").locator(".ytick text").first.text_content() == "lr"
    assert chart(page, "lr").evaluate("node => node.layout.xaxis.type") == "log"
    assert chart(page, "label").locator(".xtick text").all_text_contents() == [
        f"{HOSTILE[:11]}…{HOSTILE[-12:]}",
        "plain",
    ]
    ends = next(trace for trace in traces(page, "loss") if trace["name"] == "pruned ends")
    assert len([x for x in ends["x"] if x is not None]) == statuses.count("pruned") > 0
    assert sum(len(trace["x"]) for trace in traces(page, "Trials in each slot")) == 60
    assert f"{statuses.count('failed')} trials" in page.locator("#failures summary").inner_text()
    assert page.locator(".tile > :first-child").all_inner_texts()[1] == "lr"
    page.set_viewport_size(NARROW)
    wait_for(lambda: chart(page, "loss").evaluate("node => node.layout.width") < NARROW["width"])
    wait_until_drawn(page)
    assert cut_off(page) == []


def test_trials_are_sorted_filtered_by_expressions_and_by_a_drag_and_opened(swept, report):
    page, summary = report(swept, "s"), swept.json("show", "s")
    table, box, trials = page.locator("#trials"), page.get_by_label("Filter the trials"), summary["trials"]
    assert f"s/{columns(table)['trial'][0]}" == summary["best"]["label"]
    for expected in ("0000", "0059"):
        table.locator("th button").first.click()
        assert columns(table)["trial"][0] == expected

    for expression in ("depth>=3", "label=plain and (lr < 1e-2 or status = failed)", "label=pla", "loss < 1"):
        box.fill(expression)
        assert count(page) == f"{len(swept.json('ls', 's', '--where', expression))} of 60 trials"
    box.fill("dept = 1")
    assert "did you mean depth?" in page.get_by_role("alert").inner_text()
    table.get_by_role("button", name="Clear").click()

    # From the tick of 4 to that of 3.
    axis = chart(page, "Parallel coordinates").locator(".shapelayer path").first.bounding_box()
    drag(page, (axis["x"] - 10, axis["y"] + 2), (axis["x"] + 10, axis["y"] + axis["height"] / 3 - 2))
    chip = table.get_by_role("button", name="depth: 3 to 4")
    chip.wait_for()
    deep = [trial for trial in trials if trial["params"]["depth"] >= 3]
    assert {trial["status"] for trial in deep} == {"succeeded", "pruned", "failed"}
    assert count(page) == f"{len(deep)} of 60 trials"
    assert curves_drawn(page) == {trial["label"][2:] for trial in deep if trial["status"] != "failed"}
    chip.click()
    assert count(page) == "60 trials"

    panel = page.get_by_role("dialog")
    box.fill("status = failed and label != plain")
    table.locator("tbody td").first.click()
    assert f"ValueError: {HOSTILE}" in panel.locator(".failure").inner_text()
    assert panel.locator("dd", has_text=HOSTILE).count() == 1
    assert "trying depth 4" in panel.inner_text()
    page.keyboard.press("Escape")
    chart(page, "Best so far").locator(".point").last.click(force=True)
    assert summary["best"]["label"][2:] in panel.get_by_role("heading").first.inner_text()
    curve = panel.locator(".chart[data-drawn]").evaluate("node => node.data[0].y")
    assert (len(curve), curve[-1]) == (8, pytest.approx(summary["best"]["metrics"]["loss"]))


def test_of_thousands_of_trials_a_sample_is_drawn_and_a_zoom_brings_the_rest(targets, report):
    targets.hostler("sweep", "--name=s", "t.py:fit", "lr=0.1,0.2")
    events, journal = targets.events("s"), targets / "runs/s/events.jsonl"
    asked, started, ended = (targets.events("s", f"trial-{kind}")[0] for kind in ("asked", "started", "ended"))
    copies = []
    for number in range(2, 2000):
        own = {"number": number, "time": events[-1]["time"] + number}
        copies += [asked | {"record": asked["record"] | {"number": number}}, started | own]
        copies.append(ended | own | {"time": own["time"] + 0.5, "values": [number]})
    last = events.pop() | {"time": copies[-1]["time"]}
    journal.write_text("".join(json.dumps(event) + "\n" for event in [*events, *copies, last]))
    page = report(targets, "s")
    assert (count(page), page.locator("#trials tbody tr").count()) == ("2,000 trials", 15)
    assert len(traces(page, "Trials in each slot")[0]["x"]) <= 301
    dots = traces(page, "Best so far")[1]["x"]
    assert (len(dots), dots[:3], dots[-1]) == (500, [1, 2, 3], 1999)
    assert "A sample of 2,000 trials" in card(page, "Best so far").inner_text()
    zoom(page, "Best so far")
    zoom(page, "Best so far")
    dots = traces(page, "Best so far")[1]["x"]
    assert 50 < len(dots) == dots[-1] - dots[0] + 1


def test_failures_add_up_with_every_message_and_every_kind(project, report):
    project.write("f.py", FAILING)
    kinds = ",".join(map(str, [*range(18, 20), *range(18)]))
    project.hostler("sweep", "--name=s", "f.py:fit", f"kind={kinds}")
    page = report(project, "s", viewport={"width": 1360, "height": 400})
    summaries = page.locator("#failures summary .note").all_text_contents()
    assert sum(int(re.match(r"\d+", text)[0]) for text in summaries) == 18
    page.locator("#failures summary").first.click()
    assert columns(page.locator("#failures table").first)["message"] == [f"ValueError: message {n}" for n in range(3)]


def test_two_objectives_have_a_front_and_the_theme_is_the_systems(targets, report, browser):
    objectives = ("--metric=a,b", "--directions=min,min")
    targets.hostler("sweep", "--name=s", *objectives, "t.py:both", "x=1,2,3,4,5")
    page = report(targets, "s", scheme="dark", viewport={"width": 1360, "height": 400})
    assert traces(page, "Pareto front")[-1]["x"] == [1, 2, 3]

    def brightness():
        return int(chart(page, "Pareto front").evaluate("node => node.layout.paper_bgcolor")[1:3], 16)

    assert brightness() < 64
    if browser.browser_type.name == "chromium":  # Playwright cannot set Firefox's theme.
        page.emulate_media(color_scheme="light")
        wait_for(lambda: brightness() > 64)


def test_a_sweep_with_seeds_shows_its_points_and_a_band_for_each(project, report):
    code = """
        import hostler

        def fit(x: float, m: float = 0):
            for step in range(3):
                hostler.log(step=step, loss=x + m + hostler.context().seed / 10 - step)
        """
    project.write("n.py", code)
    project.hostler("sweep", "--name=s", "--seeds=3", "--metric=loss", "n.py:fit", "x=0.0,0.5", "m[x=0.5]=1,2")
    page = report(project, "s")
    text = page.locator("main").inner_text()
    assert "runner-up" in text and "the mean of 3 seeds" in text and "95% interval" in text.lower()
    band, mean, *others = traces(page, "loss")
    assert (mean["y"], len(others)) == (pytest.approx([0.1, -0.9, -1.9]), 4)
    assert (band["y"][0], band["y"][-1]) == pytest.approx((0.2, 0))


def test_sweeps_are_compared_by_their_best_trials_and_their_progress(targets, report):
    targets.hostler("sweep", "--name=a", "t.py:fit", "lr=0.4,0.5,0.2")
    targets.hostler("sweep", "--name=b", "t.py:fit", "--width=4", "lr=0.3,0.1")
    page = report(targets, "a", "b")
    table = columns(page.locator("#sweeps"))
    assert [table[name] for name in ("best", "best trial", "width")] == [
        ["0.2", "0.1"],
        ["a/0002", "b/0001"],
        ["8", "4"],
    ]
    lines = [(trace["name"], trace["x"], trace["y"]) for trace in traces(page, "Best so far")]
    assert lines == [("a", [1, 3, 3], [0.4, 0.2, 0.2]), ("b", [1, 2, 2], [0.3, 0.1, 0.1])]
    assert card(page, "Best so far").locator(".legend > span").all_inner_texts() == ["a", "b"]
    assert [sorted(trace["y"]) for trace in traces(page, "All scores")] == [[0.2, 0.4, 0.5], [0.1, 0.3]]


def test_a_score_that_is_not_the_last_value_has_a_column_of_its_own(project, report):
    project.write(
        "f.py", "import hostler\ndef fit(x: int):\n    for n in (0, 5):\n        hostler.log(step=n, loss=x + n)"
    )
    project.hostler("sweep", "--name=s", "--metric=loss", "--score=best", "f.py:fit", "x=1,2")
    shown = columns(report(project, "s").locator("#trials"))
    assert (shown["result (loss)"], shown["loss"]) == (["1", "2"], ["6", "7"])
