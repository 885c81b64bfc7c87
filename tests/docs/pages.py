"""Read the pages for users, so that tests can check what they show."""

import re

from support import REPOSITORY

_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)

PAGES = {
    path.name: path.read_text()
    for path in [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]
    if path.parent.name != "contributing"
}


def blocks(text, *languages):
    return [block for language, block in _BLOCK.findall(text) if language in languages]


def spans(text):
    """Return the pieces of inline code."""
    return [span.replace("\\|", "|") for span in re.findall(r"`([^`\n]+)`", _BLOCK.sub("", text))]


def tables(text):
    """Return each table as a list of rows, the heading first. A row is a list of cells."""
    found = re.findall(r"(?:^\|.*\n)+", text, re.M)
    return [
        [[cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in lines if not line.startswith("|--")]
        for lines in map(str.splitlines, found)
    ]


def rows(page, *headings):
    """Return the rows of the page's tables whose first columns have these headings. There must be some."""
    found = [row for table in tables(PAGES[page]) if tuple(table[0][: len(headings)]) == headings for row in table[1:]]
    assert found, f"{page} has no table headed {headings}"
    return found


def passage(page, start, end):
    """Return the page's text between two phrases."""
    return PAGES[page].split(start, 1)[1].split(end, 1)[0]


def flags(text):
    """Return the flags in those pieces of inline code that begin with one."""
    pattern = r"(?<![^\s,])(?:--[a-z][\w.-]*\w|-[a-zA-Z])(?![\w*-])"
    return [flag for span in spans(text) if span.startswith("-") for flag in re.findall(pattern, span)]
