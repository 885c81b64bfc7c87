"""`hostler report --follow`, with its page open in a browser."""

import re
import shutil

import pytest

from hostler._core.store.files import replace_file
from hostler._core.views.report.page import Live, report_page, update_script
from support import wait_for
from views.pages import (
    HOSTILE,
    columns,
    ranges,
    reported,
    traces,
    zoom,
)

pytestmark = [pytest.mark.slow, pytest.mark.release_with("firefox")]


GATED = """
    import os, time, hostler

    def fit(x: int, label: str = ""):
        print(label)
        for step in range(5):
            hostler.log(step=step, loss=x + 1 / (step + 1))
        while not os.path.exists(f"go-{x}"):
            time.sleep(0.05)
        return x
    """


def script_policies(path):
    policies = re.findall(r'<meta http-equiv="Content-Security-Policy" content="(.*?)">', path.read_text())
    return [re.sub(r"'(sha256|nonce)-.*?'", r"\1", policy.partition("script-src ")[2]) for policy in policies]


def test_the_open_page_gets_new_trials_and_keeps_the_readers_zoom_filter_and_place(project, report):
    project.write("g.py", GATED)
    for x in (1, 2):
        project.write(f"go-{x}", "")
    sweep = project.start("sweep", "--name=s", "-j1", "g.py:fit", f"--label={HOSTILE}", "x=1,2,3,4")
    wait_for(lambda: len(project.events("s", "trial-started")) == 3)
    following, path = project.start("report", "s", "--follow", "-o", "out/a #1.html"), project / "out/a #1.html"
    assert following.stdout.readline() == "out/a #1.html\n"
    assert script_policies(path) == ["sha256 sha256 nonce", "sha256 sha256 'self' file:"]

    page = report(project, path=path, viewport={"width": 1360, "height": 700})
    table, box = page.locator("#trials"), page.get_by_label("Filter the trials")
    page.get_by_role("link", name="Learning curves").click()
    zoomed = pytest.approx(zoom(page, "loss"))
    box.fill("x > 1")
    page.get_by_role("link", name="Learning curves").click()
    # A locator finds an element and reads it in two steps, between which an update may replace it. These take one.
    page.evaluate("document.querySelector('#trials [type=search]').focus({ preventScroll: true })")

    def top():
        return page.evaluate("document.getElementById('learning-curves').getBoundingClientRect().top")

    def assert_unchanged():
        assert (ranges(page, "loss"), box.input_value(), top()) == (zoomed, "x > 1", pytest.approx(place, abs=2))
        assert page.evaluate("document.activeElement.ariaLabel") == "Filter the trials"

    place = top()
    assert columns(table)["status"] == ["succeeded", "running"]
    project.write("go-3", "")
    wait_for(lambda: columns(table)["status"] == ["succeeded", "succeeded", "running"])
    assert_unchanged()

    with page.expect_event("load"):
        project.write("go-4", "")
        assert (sweep.wait(), following.wait()) == (0, 0)
    assert columns(table)["status"] == ["succeeded"] * 3
    assert {name for trace in traces(page, "loss") for name in trace["customdata"] if name} == {"0001", "0002", "0003"}
    assert_unchanged()
    assert not page.locator(".live").is_visible()
    assert ([each.name for each in path.parent.iterdir()], script_policies(path)) == ([path.name], ["sha256 sha256"])


def test_a_runs_curve_grows_and_a_copy_of_its_followed_page_says_that_it_is_not_updated(project, report):
    code = """
        import os, time, hostler

        for step in range(3):
            while not os.path.exists(f"go-{step}"):
                time.sleep(0.05)
            hostler.log(step=step, loss=step)
            print("did", step)
        """
    project.write("s.py", code)
    run = project.start("run", "--name=a", "s.py")
    wait_for(lambda: project.events("a", "attempt"))
    following = project.start("report", "a", "-f")
    path = project / following.stdout.readline().strip()
    shutil.copy(path, project.path)
    page = report(project, path=path, viewport={"width": 1360, "height": 700})
    assert "Nothing was logged" in page.locator("#metrics").inner_text()
    for step in (0, 1):
        project.write(f"go-{step}", "")
    wait_for(lambda: traces(page, "loss")[0]["y"] == [0, 1])
    wait_for(lambda: "did 1" in page.locator("#logs").inner_text())
    with page.expect_event("load"):
        project.write("go-2", "")
        assert (run.wait(), following.wait()) == (0, 0)
    assert (page.locator("h1 .status").inner_text(), traces(page, "loss")[0]["y"]) == ("succeeded", [0, 1, 2])

    page.goto((project / "report.html").as_uri())
    page.get_by_text("no longer updated").wait_for()


@pytest.mark.parametrize("browser", ["chromium"], indirect=True)  # It takes a file's length before it opens it.
def test_an_update_that_the_browser_reads_only_in_part_is_passed_over(project, report):
    project.write("s.py", "print('first')")
    project.hostler("run", "--name=a", "s.py")
    data = reported(project, "a")
    path, script = project / "r.html", project / "r.js"
    path.write_bytes(report_page(data, Live(script.name, "0123")))
    update = update_script({**data, "written": data["written"] + 1}).replace(b"first", b"second")
    script.write_bytes(update[:-20])
    page = report(project, path=path)
    for _ in range(2):  # The second is asked for when the first has been run.
        page.wait_for_event("requestfinished")
    replace_file(script, update)
    wait_for(lambda: "second" in page.locator("#logs").inner_text())
