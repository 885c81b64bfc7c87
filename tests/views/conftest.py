import shutil

import pytest

from support import require
from views.pages import FIREFOX_WITHOUT_NETWORK, NO_NETWORK, TARGETS, wait_until_drawn


@pytest.fixture
def targets(project):
    project.write("t.py", TARGETS)
    return project


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request):
    """The system's own browser. Playwright drives a Firefox that it has not built by WebDriver BiDi."""
    program = {"chromium": "chromium", "firefox": "firefox-esr"}[request.param]
    require(program)
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        options = {"args": NO_NETWORK}
        if request.param == "firefox":
            options = {"channel": "moz-firefox", "firefox_user_prefs": FIREFOX_WITHOUT_NETWORK}
        yield playwright[request.param].launch(executable_path=shutil.which(program), **options)


@pytest.fixture
def report(browser):
    """Writes a report, and opens it with every chart drawn. The page may ask for nothing, and complain of nothing.

    Given a `path`, it opens that. A followed page may ask for files of the project, even missing ones.
    """
    pages, troubles = [], []

    def open_report(project, *names, scheme="light", path=None, viewport=None):
        url = (project / (path or project.hostler("report", *names).stdout.strip())).as_uri()
        allowed = ("data:", "blob:", project.path.as_uri()) if path else ("data:", "blob:")
        page = browser.new_page(viewport=viewport or {"width": 1360, "height": 4000}, color_scheme=scheme, offline=True)
        pages.append(page)
        page.set_default_timeout(60_000)

        def on_console(line):
            if line.type == "error" and not line.location["url"].startswith(allowed):
                troubles.append(line.text)

        page.on("request", lambda sent: sent.url == url or sent.url.startswith(allowed) or troubles.append(sent.url))
        page.on("console", on_console)
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("dialog", lambda dialog: (troubles.append(dialog.message), dialog.dismiss()))
        page.goto(url)
        if page.evaluate("document.documentElement.dataset.theme") != scheme:  # Playwright cannot set Firefox's.
            page.get_by_role("button", name=scheme.title()).click()
        wait_until_drawn(page)
        assert page.locator("main a, main script, img:not([src^='data:image/png'])").count() == 0
        return page

    yield open_report
    for page in pages:
        page.close()
    assert troubles == []
