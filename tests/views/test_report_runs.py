"""The report of one run and of several, as a reader uses it in a browser."""

import itertools
import json
import shlex

import pytest

from support import wait_for
from views.pages import (
    HOSTILE,
    card,
    chart,
    columns,
    ranges,
    traces,
    zoom,
)

pytestmark = [pytest.mark.slow, pytest.mark.release_with("firefox")]


MANY = """
    import hostler

    def fit(opt: str):
        seed = hostler.context().seed
        for step in range(0, 11, 1 + seed % 2):
            hostler.log(step=step, loss=step + seed + 100 * (opt == "sgd"), eval_loss=10**step - 1)
    """
SCRIPT = """
    import hostler

    hostler.log(**{f"m{index}": index for index in range(14)}, loss=0.5)
    """


def test_a_finding_has_a_card(project, report):
    project.write("t.py", "import hostler\nfor step in range(12): hostler.log(step=step, loss=float('nan'))")
    project.hostler("run", "--name=a", "t.py")
    assert report(project, "a").locator(".card.finding").inner_text().split()[:2] == ["non-finite", '"loss"']


def test_a_failed_run_shows_its_curves_restart_use_failure_and_log_all_as_text(targets, report):
    words = ("t.py:fit", "--crashes=2", "--pause=0.6", f"--label={HOSTILE}")
    targets.hostler("run", "--name=a", "-n2", "--restarts=1", *words, status=1)
    page = report(targets, "a")
    assert f"KeyError: {HOSTILE!r}" in page.locator("#failure").inner_text()
    assert page.locator("#logs details[open]").inner_text().startswith("rank 1")
    assert f"said {HOSTILE}" in page.locator("#logs details[open] pre").inner_text()
    assert traces(page, "loss")[0]["y"][:4] == pytest.approx([0.1, 0.05, 0.1 / 3, 0.025])
    assert traces(page, HOSTILE)[0]["y"][:3] == [0, 1, 2]
    assert sorted(row for trace in traces(page, "Timeline") if "base" in trace for row in trace["y"]) == [0, 0, 1, 1]
    assert "restart: attempt 2" in page.locator("#workers").inner_text()
    assert len(traces(page, "CPU")) == len(traces(page, "Memory")) == 2
    assert page.locator("pre.command").inner_text() == "hostler rerun a"


def test_runs_are_overlaid_below_the_values_that_differ_and_a_zoom_outlasts_every_switch(targets, report):
    targets.hostler("run", "--name=a", "t.py:fit")
    targets.hostler("run", "--name=b", "t.py:fit", "--lr=0.5", "--width=8")
    sample = {**targets.events("b")[-1], "event": "usage", "rank": 0, "gpu": 87, "gpu_memory": 3 * 2**30}
    with open(targets / "runs/b/events.jsonl", "a") as events:  # As an agent with a GPU sends it.
        print(json.dumps(sample), file=events)
    page = report(targets, "a", "b")
    assert [traces(page, title)[0]["y"] for title in ("GPU", "GPU memory")] == [[87], [pytest.approx(3)]]
    table = columns(page.locator("#runs"))
    assert (list(table), table["lr"]) == (["run", "status", "lr", "loss", "result", "ran for"], ["0.1", "0.5"])
    assert [(trace["name"], trace["y"][0]) for trace in traces(page, "loss")] == [("a", 0.1), ("b", 0.5)]
    whole, zoomed = ranges(page, "loss"), pytest.approx(zoom(page, "loss"))
    page.get_by_label("a", exact=True).uncheck()
    assert ([trace["name"] for trace in traces(page, "loss")], ranges(page, "loss")) == (["b"], zoomed)
    page.get_by_label("a", exact=True).check()
    page.get_by_label("Smoothing").fill("0.5")
    assert (len(traces(page, "loss")), ranges(page, "loss")) == (4, zoomed)
    for button in ("Log scale", "Dark", "Log scale"):
        page.get_by_role("button", name=button).click()
        assert ranges(page, "loss") == zoomed
    chart(page, "loss").dblclick()
    wait_for(lambda: ranges(page, "loss") == pytest.approx(whole))
    page.locator("#runs tbody tr").last.click()
    assert page.get_by_role("dialog").locator("pre.command").inner_text() == "hostler rerun b"
    assert targets.json(*shlex.split(page.locator("pre.command").last.text_content())[1:])["result"] == 0.5


def test_a_long_curve_is_thinned_and_keeps_its_spike_and_one_inf_is_one_mark(targets, report):
    targets.hostler("run", "--name=a", "t.py:spiky")
    page = report(targets, "a")
    trace, marks = traces(page, "loss")
    assert len(trace["x"]) < 4100
    assert (trace["x"][trace["y"].index(50)], trace["x"][-1]) == (7777, 11_999)
    assert marks["x"] == [3, None]
    assert "inf at step 3" in card(page, "loss").inner_text()


def test_two_scripts_differ_flag_by_flag_and_line_by_line_and_no_metric_is_dropped(project, report):
    shared = [f"--option-{index}=some-long-value" for index in range(20)]
    for name, seed in (("a", 1), ("b", 2)):
        project.write("s.py", f"{SCRIPT}# {HOSTILE} {name}\n")
        flags = (f"--data={'/long/path' * 30}/{name}", "--epochs", seed, f"--batch-size={8 * seed}")
        project.hostler("run", f"--name={name}", f"--seed={seed}", "s.py", *shared, *flags)
    page = report(project, "a", "b", viewport={"width": 1360, "height": 400})
    table = columns(page.locator("#runs"))
    assert [table[name] for name in ("epochs", "batch_size", "seed")] == [["1", "2"], ["8", "16"], ["1", "2"]]
    assert [(len(text) < 30, text[-2:]) for text in table["data"]] == [(True, "/a"), (True, "/b")]
    assert list(table)[6:-1] == ["loss", *(f"m{index}" for index in range(14))]
    differences = page.locator("#differences")
    assert set(columns(differences.locator("table").first)["name"]) >= {"data", "epochs", "batch_size"}
    lines = differences.locator(".removed, .added").all_text_contents()
    assert lines == [f"-# {HOSTILE} a\n", f"+# {HOSTILE} b\n"]


def test_a_query_gets_a_band_for_each_group_and_each_run_has_its_own_colour_and_key(project, report):
    project.write("m.py", MANY)
    project.hostler("sweep", "--name=s", "--seeds=6", "--metric=loss", "m.py:fit", "opt=adam,sgd,other")
    page = report(project, "s", "--where", "opt != other", "--group-by", "opt")
    drawn = {trace["name"]: trace for trace in traces(page, "loss")}
    assert drawn["opt=adam (6), loss"]["y"] == pytest.approx([step + 2.5 for step in range(11)])
    band = drawn["opt=sgd (6), loss band"]["y"]
    assert (band[:11], band[:10:-1]) == (pytest.approx(range(105, 116)), pytest.approx(range(100, 111)))
    assert drawn["opt=adam (6), eval_loss"]["line"]["dash"] != drawn["opt=adam (6), loss"]["line"]["dash"]

    page.get_by_label("Group by").select_option(label="all but the seed")
    assert {trace["name"]: trace for trace in traces(page, "loss")}.keys() == drawn.keys()
    page.get_by_label("Group by").select_option(label="nothing")
    assert len({trace["line"]["color"] for trace in traces(page, "loss")}) == 12
    keys = card(page, "loss").locator(".legend > span").all_inner_texts()
    assert keys == ["loss", "eval_loss", *columns(page.locator("#runs"))["run"]]

    page.get_by_role("button", name="Log scale").click()
    chart(page, "loss").wait_for()
    labels = chart(page, "loss").locator(".ytick text").all()
    boxes = sorted((box["y"], box["y"] + box["height"]) for box in (label.bounding_box() for label in labels))
    assert len(boxes) > 2 and all(above[1] < below[0] for above, below in itertools.pairwise(boxes))
    assert "leaves out 13 values of 0 or less" in card(page, "loss").inner_text()

    page.get_by_label("Filter the runs").fill("opt = sgd and seed < 2")
    assert len(traces(page, "loss")) == 4


def test_a_failed_run_is_not_in_its_groups_mean(project, report):
    project.write("f.py", "import hostler\ndef fit(x: int, lr=1):\n    hostler.log(step=0, loss=x)\n    assert x < 9\n")
    for x in (1, 2, 9):
        project.hostler("run", f"--name=r{x}", "f.py:fit", f"--x={x}", status=None)
    drawn = {trace["name"]: trace["y"] for trace in traces(report(project, "--group-by=lr"), "loss")}
    assert (drawn["lr=1 (2)"], drawn["r9"]) == ([1.5], [9])


@pytest.mark.release
def test_each_stage_has_a_chart_of_its_own_on_the_axis_that_wandb_was_given(project, report):
    project.write(
        "a.py",
        """
        import wandb
        for stage in (0, 1):
            with wandb.init(mode="disabled") as run:
                run.define_metric("loss", step_metric="tokens")
                for tokens in (100, 200):
                    run.log({"loss": stage + tokens, "tokens": tokens})
        """,
    )
    project.hostler("run", "--name=a", "a.py", env={"WANDB_ERROR_REPORTING": "false"})
    page = report(project, "a")
    for stage in (0, 1):
        [trace] = traces(page, f"loss (stage {stage})")
        assert (trace["x"], trace["y"]) == ([100, 200], [stage + 100, stage + 200])
    assert "tokens" in card(page, "loss (stage 1)").text_content()
