"""The promise about files, against plain Python. `sequences.py` says how to play many more."""

import json

import pytest

from files import sequences


def play(project, first, count, *option):
    found = json.loads(project.python(sequences.__file__, project.path, first, count, *option).stdout)
    assert found["problems"] == []
    return found["counts"]


def test_each_result_is_that_of_a_copy_taken_at_the_command(project):
    assert play(project, 0, 5)["rerun"]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "option"), [("ssh", "--hosts=h1"), ("via", "--via=h1")])
@pytest.mark.release_with("via")
def test_also_on_another_host(project, on, kind, option):
    on(kind)
    assert any("elsewhere" in name for name in play(project, 0, 3, option))
