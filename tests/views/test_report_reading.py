"""What a reader of the report can save, print, find and trust, in each browser."""

import contextlib
import io
import itertools
import json
import math
import re
import urllib.request
from xml.etree import ElementTree

import pytest
from PIL import Image

from support import Project, wait_for
from views.pages import card, chart, columns, traces, wait_until_drawn

pytestmark = [pytest.mark.slow, pytest.mark.release_with("firefox")]

LONG = "a-long-name-that-goes-on-and-on-before-its-end-"
CODE = """
    import hostler

    def wide(index: int):
        for step in range(0, 51, 25 if index else 1):
            hostler.log(step=step, loss=index + step / 100)
        hostler.log(**{f"metric_{number}": number for number in range(60)})

    def pruned(opt: str, x: int):
        for step in range(10):
            hostler.log(step=step, loss=(x % 5) + 1 / (step + 1), speed=x)

    def tasks(env: str, lr: int):
        seed = hostler.context().seed
        for step in range(3):
            hostler.log(step=step, loss=(lr + seed + step) * (1000 if env == "large" else 1))
        if (env, lr, seed) == ("small", 2, 1):
            hostler.log(step=3, loss=float("nan"))
    """
SHORT_WINDOW = {"width": 1360, "height": 700}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    with contextlib.closing(Project(tmp_path_factory.mktemp("made"))) as project:
        project.write("t.py", CODE)
        project.hostler("sweep", f"--name={LONG}", "t.py:wide", "index=range(30)")
        project.hostler(
            "sweep", "--name=pruned", "--pruner=median", "--metric=loss", "t.py:pruned", "opt=adam,sgd", "x=range(6)"
        )
        options = ("--across=env", "--sampler=ablation", "--seeds=3", "--metric=loss")
        project.hostler("sweep", "--name=tasks", *options, "t.py:tasks", "env=small,large", "lr=1,2")
        yield project


def shown(page, title):
    card(page, title).scroll_into_view_if_needed()
    return chart(page, title)


def saved(page, title, form):
    """Return the file that a chart's button gives. The link is read, since a download would need the browser's help."""
    page.evaluate(
        "() => { window.link = null; HTMLAnchorElement.prototype.click = function () { window.link = this; }; }"
    )
    card(page, title).get_by_label(f"Save as {form}").click()
    name, url = wait_for(lambda: page.evaluate("window.link && [link.download, link.href]"))
    assert name == f"{title}.{form.lower()}" and url.startswith("data:image/")
    with urllib.request.urlopen(url) as file:
        return file.read()


def test_two_runs_are_saved_hovered_and_narrowed_to_one_metric(made, report):
    names = [f"{LONG}/000{number}" for number in (0, 1)]
    page = report(made, *names, viewport=SHORT_WINDOW)
    box = shown(page, "loss").locator(".nsewdrag").bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.45, box["y"] + box["height"] / 2, steps=2)
    lines = wait_for(lambda: chart(page, "loss").locator(".hoverlayer .legendtext").all_text_contents())
    assert re.search(r"/0000: 0\.(2[1-4]) at step \1$", lines[0]) and lines[1].endswith("/0001: 1.25 at step 25")

    texts = [each.text for each in ElementTree.fromstring(saved(page, "loss", "SVG")).iterfind(".//{*}text")]
    assert {"loss", "step", *names} <= set(texts)
    picture = Image.open(io.BytesIO(saved(page, "loss", "PNG"))).convert("RGB")
    assert {(0x3B, 0x63, 0xE0), (0xE8, 0x77, 0x2E)} <= {colour for _, colour in picture.getcolors(10**6)}

    table = page.locator("#runs")
    assert [name[-5:] for name in columns(table)["run"]] == ["/0000", "/0001"]
    table.locator(".scroll").evaluate("node => node.scrollTo(3000, 0)")
    assert table.locator("td").first.bounding_box()["x"] > 0
    page.get_by_placeholder("Find a metric").fill("metric_59")
    assert [name for name in columns(table) if name.startswith(("metric", "loss"))] == ["metric_59"]


def test_each_of_thirty_runs_can_be_found(made, report):
    page = report(made, LONG, "--limit=30", viewport=SHORT_WINDOW)
    lines = shown(page, "loss").locator(".scatterlayer > .trace")
    colours = [bytes.fromhex(trace["line"]["color"][1:]) for trace in traces(page, "loss")]
    assert min(math.dist(*pair) for pair in itertools.combinations(colours, 2)) > 25
    legend = card(page, "loss").locator(".legend")
    assert legend.evaluate("node => node.scrollHeight <= node.clientHeight")
    legend.get_by_text(f"{LONG}/0029").hover()
    assert lines.evaluate_all("all => all.map(line => getComputedStyle(line).opacity === '1')") == [False] * 29 + [True]


def test_a_pruned_sweeps_groups_metrics_and_headings(made, report):
    page, trials = report(made, "pruned", viewport=SHORT_WINDOW), made.json("show", "pruned")["trials"]
    assert sum(each["status"] == "pruned" for each in trials) > 1
    done = [each for each in trials if each["value"]]
    expected = {
        "trial < 3": 3,
        "trial = 0004": 1,
        "time < 1h": 12,
        "loss < 0.2 and status = succeeded": sum(each["value"] < 0.2 for each in done),
    }
    for text, count in expected.items():
        page.get_by_label("Filter the trials").fill(text)
        assert page.locator("#trials .count").inner_text() == f"{count} of 12 trials"
    page.get_by_role("button", name="Clear").click()

    page.get_by_label("Group by").select_option("param opt")
    shown(page, "loss")
    drawn = {trace["name"]: trace for trace in traces(page, "loss")}
    assert (drawn["opt=sgd (6)"]["x"], drawn["opt=sgd (6)"]["y"]) == ([0], [pytest.approx(1 + 10 / 6)])
    assert 9 in drawn["opt=sgd (6) singles"]["x"]
    page.get_by_label("Group by").select_option("none")
    page.get_by_label("Metric", exact=True).select_option("speed")
    page.get_by_role("button", name="By time").click()
    assert shown(page, "speed").evaluate("node => node.layout.xaxis.title.text") == "seconds"
    assert {value for trace in traces(page, "speed") for value in trace["y"]} == {*range(6), None}


def test_each_task_has_its_panels_and_a_failed_seed_is_in_no_mean(made, report):
    page = report(made, "tasks")
    for task, size in (("small", 1), ("large", 1000)):
        shown(page, f"loss on {task}")
        drawn = {trace["name"]: trace["y"] for trace in traces(page, f"loss on {task}")}
        assert drawn["lr=1 (3)"] == pytest.approx([2 * size, 3 * size, 4 * size])
        assert ("lr=2 (2 of 3)" in drawn) == (task == "small")
    assert columns(card(page, "Points on large"))["from the baseline"][0] == "baseline"
    assert "It takes 8 points with a score, and there are 2" in card(page, "Importance on large").inner_text()
    page.get_by_label("Filter the trials").fill("status = failed")
    assert columns(page.locator("#trials"))["loss"] == ["nan"]


def test_a_result_is_filtered_by_its_heading_and_a_nan_is_no_blank(project, report):
    project.write("n.py", "def fit(x: int):\n    return float('nan') if x == 3 else x")
    project.hostler("sweep", "--name=s", "n.py:fit", "x=1,2,3")
    page = report(project, "s", viewport=SHORT_WINDOW)
    assert columns(page.locator("#trials"))["value"] == ["1", "2", "nan"]
    page.get_by_label("Filter the trials").fill("value > 1")
    assert columns(page.locator("#trials"))["trial"] == ["0001"]


def test_a_page_prints_whole(made, report):
    page = report(made, "pruned", scheme="dark", viewport=SHORT_WINDOW)
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    widths = page.locator(".chart > div .main-svg, table").evaluate_all(
        "all => all.map(node => node.getBoundingClientRect().width)"
    )
    assert len(widths) > page.locator(".chart").count() > 4 and max(widths) < 680
    assert not page.get_by_label("Filter the trials").is_visible()
    assert page.locator(".swatch").first.evaluate("node => getComputedStyle(node).printColorAdjust") == "exact"
    page.evaluate("dispatchEvent(new Event('afterprint'))")
    assert page.evaluate("document.documentElement.dataset.theme") == "dark"


def test_any_two_runs_are_compared_and_a_pause_is_no_time(project, report):
    code = "import hostler\nfor step in range(hostler.restore() or 0, 2):\n    hostler.log(step=step, loss=step)\n"
    code += "    hostler.checkpoint(step + 1, step=step)\n    assert step\n"
    for name in "abc":
        project.write("s.py", code + "# edited\n" * (name == "c"))
        project.hostler("run", f"--name={name}", "s.py", status=1)
    journal = project / "runs/c/events.jsonl"
    journal.write_text("".join(json.dumps(each | {"time": each["time"] - 3600}) + "\n" for each in project.events("c")))
    project.hostler("resume", "c")
    page = report(project, "a", "b", "c")
    assert page.locator("#differences .added").inner_text().strip() == "+# edited"
    pairs = [page.get_by_label(f"Compare {a} and {b}") for a, b in ("ab", "ac", "bc")]
    assert ["code" in each.inner_text() for each in pairs] == [False, True, True]
    pairs[2].click()
    assert "No difference between b and c" in page.locator("#differences").inner_text()
    page.get_by_role("button", name="By time").click()
    wait_until_drawn(page)
    assert chart(page, "loss").evaluate("node => node.layout.xaxis.title.text") == "seconds"
    assert traces(page, "loss")[2]["y"] == [0, 1]


def test_a_followed_page_says_when_it_is_not_updated(project, report):
    project.write("w.py", "import hostler, time\nwhile not hostler.should_stop():\n    time.sleep(0.1)")
    run = project.start("run", "--name=a", "w.py")
    wait_for(lambda: project.events("a", "attempt"))
    following = project.start("report", "a", "--follow")
    page = report(project, path=following.stdout.readline().strip(), viewport=SHORT_WINDOW)

    def status():
        return page.evaluate("document.querySelector('.live').textContent")

    page.evaluate("getSelection().selectAllChildren(document.querySelector('pre.command'))")
    wait_for(lambda: status().startswith("paused"))
    page.evaluate(
        "() => { navigator.clipboard.writeText = async () => {}; document.querySelector('#repeat-it button').click(); }"
    )
    wait_for(lambda: status().startswith("as of"))
    following.terminate()
    following.wait()
    page.get_by_text("not updated since").wait_for()
    project.hostler("stop", "a")
    run.wait()
