"""Lines that a resumed attempt appends again are left out, and no others."""

import random

import pytest

from hostler._core.integrations.written_files.appended import Appended


def attempt(folder, table, lines, draw, checkpoint_after=None):
    """Append the lines through files that open, flush and close at random."""
    appended, file = Appended(), None
    appended.begin(folder)
    for number, line in enumerate(lines, 1):
        if file is None:
            appended.follow(file := open(table, "a"), str(table))  # noqa: SIM115
        file.write(line)
        if number == checkpoint_after:
            file.flush()
            appended.note_checkpoint()
        if draw.random() < 0.01:
            file = None  # Dropping it must close it.
    if file:
        file.close()


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_any_attempts_together_write_what_one_would(tmp_path, capsys, seed):
    draw, table, saved = random.Random(seed), tmp_path / "table.csv", 0
    lines = [f"{number},{'é' * draw.randrange(300)}\n" for number in range(400)]
    for end in sorted(draw.sample(range(1, 400), 3)):
        checkpoint = draw.randint(0, end - saved)
        attempt(tmp_path, table, lines[saved:end], draw, checkpoint)
        saved += checkpoint
        with table.open("a") as file:
            file.write("another run's\n")
    attempt(tmp_path, table, [*lines[saved:], "no line end" * 200], draw)
    found = table.read_text().splitlines(True)
    assert [line for line in found if line != "another run's\n"] == [*lines, "no line end" * 200]
    assert len(found) == 404 and not capsys.readouterr().err


def test_a_line_that_is_gone_comes_again_and_one_that_differs_is_named(tmp_path, capsys):
    draw, table = random.Random(0), tmp_path / "table.csv"
    attempt(tmp_path, table, ["head\n", "a\n", "b\n"], draw)
    table.write_text("head\na\n")
    attempt(tmp_path, table, ["a\n", "b\n"], draw)
    assert table.read_text() == "head\na\nb\n" and not capsys.readouterr().err
    attempt(tmp_path, table, ["a\n", "c\n"], draw)
    assert table.read_text() == "head\na\nb\nc\n" and "table.csv has rows twice" in capsys.readouterr().err
