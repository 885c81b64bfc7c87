import re
import sys

import pytest

from hostler._core.invocation.options import every_option
from support import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]


def test_the_docs_name_every_option():
    text = "".join(page.read_text() for page in PAGES).replace("[no-]", "").replace("--no-", "--")
    assert [option.flag for option in every_option() if not re.search(f"{option.flag}(?![\\w-])", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_between_pages_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings}, (name, anchor)
    assert page.name == "README.md" or str(page.relative_to(REPOSITORY)) in PAGES[0].read_text()


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.release_with("git")
def test_an_installed_copy_trains_the_example_outside_the_checkout(project, source):
    url = f"git+{REPOSITORY.as_uri()}"
    if source == "wheel":
        project.python("-m", "build", "--wheel", "--outdir", project.path, REPOSITORY)
        url = next(project.path.glob("*.whl")).as_uri()
    project.python("-m", "venv", "--without-pip", "env")
    wanted = f"hostler[jax,examples] @ {url}"
    project.python("-m", "pip", "--python", "env/bin/python", "install", "-q", "--no-compile", wanted)
    project.write("digits.py", (REPOSITORY / "examples/digits_jax.py").read_text())
    installed = str(project / "env/bin/hostler")
    assert project.json("run", "--name=a", "-n2", "-s", "jax", "digits.py:fit", program=installed)["result"] > 0.95
    assert [event["warm"] for event in project.events("a", "worker-mode")] == [sys.platform == "linux"] * 2
