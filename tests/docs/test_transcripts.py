"""Each page for users begins with a transcript. Its commands are run, and must print what it shows."""

import contextlib
import re
import shutil
import signal
import subprocess

import pytest

from clusters.base import LocalCluster
from docs.pages import PAGES, blocks
from project.wheels import offline as without_an_index
from project.wheels import repack
from support import REPOSITORY, wait_for

# Tests of their own follow these pages from start to end.
FOLLOWED_ELSEWHERE = (
    "tutorial.md",
    "week.md",
    "paper.md",
    "shared-box.md",
    "api.md",
)
TRANSCRIPTS = {page: blocks(text, "console")[:1] for page, text in PAGES.items() if page not in FOLLOWED_ELSEWHERE}
# A line of these says that the command before it gets the signal, once its run has saved.
SIGNALS = {"Killed": signal.SIGKILL, "^C": signal.SIGINT}


def steps_of(transcript):
    """Return each command with the lines below it."""
    parts = re.split(r"^\$ ", transcript.replace("\\\n", ""), flags=re.M)[1:]
    return [(command, shown) for command, *shown in map(str.splitlines, parts)]


def pattern_of(line):
    """Numbers, durations and the width of columns may differ, and `...` is any text."""
    pieces = re.split(r"(\.\.\.|\s+|\d[\d.]*(?:e-\d+|m\d+s)?)", line.strip())
    loose = {"...": ".*", " ": r"\s+", "0": r"\d[\d.]*(?:e-\d+|m\d+s)?"}
    kinds = [" " if each.isspace() else "0" if each[:1].isdigit() else each for each in pieces]
    return "".join(loose.get(kind, re.escape(kind)) for kind in kinds)


def printed_by(project, command, shown):
    process = project.start("-c", f"exec {command}", program="sh", stderr=subprocess.STDOUT)
    if numbers := [SIGNALS[line] for line in shown if line in SIGNALS]:
        name = re.search(r"--name (\S+)", command)[1]
        wait_for(lambda: project.events(name, "checkpoint"))
        process.send_signal(numbers[0])
    output, _ = process.communicate(timeout=280)
    assert process.returncode == 0 or numbers or any("failed" in line for line in shown), output
    return output


def test_every_page_begins_with_a_transcript():
    assert len(TRANSCRIPTS) > 25
    first_blocks = {page: re.findall(r"^```(\w+)", PAGES[page], re.M)[:2] for page in TRANSCRIPTS}
    assert [page for page, languages in first_blocks.items() if "console" not in languages] == []


def test_a_line_matches_but_for_its_numbers():
    pattern = pattern_of("hostler: a succeeded in 1.5s, ... loss=0.3")
    assert re.fullmatch(pattern, "hostler: a succeeded in 20s, with   loss=1e-05")
    assert not re.fullmatch(pattern, "hostler: a failed in 1.5s, with loss=0.3")


def check_transcript(project, page):
    for command, shown in steps_of(blocks(PAGES[page], "console")[0]):
        lines = [line.strip() for line in printed_by(project, command, shown).splitlines()]
        wanted = [line for line in shown if line.strip() not in ("", "...", *SIGNALS)]
        missing = [each for each in wanted if not any(re.fullmatch(pattern_of(each), line) for line in lines)]
        assert missing == [], "\n".join([command, *lines])


@pytest.mark.slow
@pytest.mark.parametrize("page", TRANSCRIPTS)
def test_a_transcript_is_true(project, request, page):
    shutil.copytree(REPOSITORY / "examples", project / "examples")
    project.env["OMP_NUM_THREADS"] = "1"  # Beside other tests, threads that wait for each other are far slower.
    with contextlib.closing(LocalCluster()) as offline:
        offline.attach(project)
        if page in ("ssh.md", "via.md"):
            request.getfixturevalue("on")("via")
        elif page == "slurm.md":
            request.getfixturevalue("on")("slurm")
        elif page == "queue.md":
            project.env |= {"LD_LIBRARY_PATH": str(request.getfixturevalue("driver")), "STAND_IN_GPUS": "1"}
            del project.env["CUDA_VISIBLE_DEVICES"]
        elif page == "install.md":
            repack(offline.folder / "wheels", "numpy")
            project.env = {name: value for name, value in project.env.items() if not name.startswith(("UV_", "PIP_"))}
            project.env |= without_an_index(offline.folder / "wheels") | {"XDG_CACHE_HOME": str(offline.folder)}
        check_transcript(project, page)
