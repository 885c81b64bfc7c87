import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler._core.errors import UsageError
from hostler._core.options.durations import format_duration, parse_duration


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90),
        ("0", 0),
        (0.5, 0.5),
        ("90s", 90),
        ("1h30m", 5400),
        (" 1H 30M ", 5400),
        ("2d", 172800),
        ("01:30", 90),
        ("90:00", 5400),
        ("00:09:00", 540),
        ("100:00:00", 360000),
        ("2 days, 3:00:00", 183600),
        ("1 day, 0:00:01.5", 86401.5),
    ],
)
def test_every_form_is_read(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    "text", ["", "-1", "soon", "1:99", "1:99:00", "1x", "nan", "inf", "h", "1:2:3:4", "9" * 400, True]
)
def test_other_text_is_refused(text):
    with pytest.raises(UsageError, match="is not a duration: write 90s"):
        parse_duration(text)


@given(st.timedeltas(datetime.timedelta(0), datetime.timedelta(days=999)))
def test_any_timedelta_is_read_exactly(span):
    assert parse_duration(span) == pytest.approx(span.total_seconds())


@given(st.floats(0, 1e8))
def test_the_short_form_reads_back_closely(seconds):
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, rel=0.05, abs=0.06)
