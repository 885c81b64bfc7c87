"""Reading a metric from a script's output."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hostler._core.errors import UsageError
from hostler._core.supervisor.scraping import MetricScraper


@pytest.mark.parametrize(
    ("line", "value"),
    [
        (b"loss: 0.31", 0.31),
        (b"epoch 3 loss=0.31, val_loss=9 loss_scale=8", 0.31),
        (b"loss = -1.5E-3.", -0.0015),
        (b"Epoch 1...loss:\t.5\r", 0.5),
        (b"{'val_loss': 9, 'loss': 0.31}", 0.31),
        (b'{"loss": "0.31"}', 0.31),
        (b"{'loss': tensor(0.31, device='cuda:0')}", 0.31),
        (b"{'loss': np.float32(0.31)}", 0.31),
        (b"loss: 1,234.5", 1234.5),
        (b"loss=3,acc=4", 3),
        (b" 50%|##  | 5/10 [00:01<00:01, 4.9it/s, loss=0.31]", 0.31),
        (b"\x1b[1m1/2\x1b[0m - loss: 0.9\b\b\r\x1b[1m2/2\x1b[0m 4ms/step - loss: 0.31 - val_loss: 9", 0.31),
        (b"\x1b[32mloss\x1b[0m: \x1b[1;36m0.31\x1b[0m", 0.31),
        (b"\xff\xfe loss: 2", 2),
        (b"loss: -Infinity", -math.inf),
    ],
)
def test_the_metric_is_found_anywhere_in_a_line(line, value):
    assert MetricScraper("loss").feed(line + b"\n") == [value]


@pytest.mark.parametrize(
    "line",
    [b"val_loss: 1", b"val/loss=1", b"val-loss: 1", b"loss2: 1", b"loss: info", b"loss 1", b"loss:\n1"],
)
def test_other_names_and_words_are_not_the_metric(line):
    assert MetricScraper("loss").feed(line) == []


def test_each_line_gives_a_value_even_if_it_is_nan():
    scraper = MetricScraper("val/acc@1")
    assert scraper.feed(b"val/acc@1: 1\nnoise\nval/acc@1: 2\n") == [1, 2]
    assert scraper.feed(b"done\n") == []
    (value,) = scraper.feed(b"val/acc@1: NaN\n")
    assert math.isnan(value)


@pytest.mark.parametrize(
    "regex", [r"score is (\S+)$", r"^(final) score is (?P<value>\S+)", r"(is) (?P<acc>\S+)", r"\d\.\d+"]
)
def test_a_regex_gives_its_named_group_or_its_first_or_its_match(regex):
    assert MetricScraper("acc", regex).feed(b"final score is unknown\r\nfinal score is 0.75\r\n") == [0.75]


@pytest.mark.parametrize(("metric", "regex"), [("loss", "(unclosed"), (None, None)])
def test_a_bad_regex_or_no_metric_is_refused(metric, regex):
    with pytest.raises(UsageError, match="--metric-regex"):
        MetricScraper(metric, regex)


@settings(derandomize=True, database=None, deadline=None)
@given(st.floats(allow_nan=False), st.binary(max_size=20), st.sampled_from([": ", "=", "': "]))
def test_any_printed_float_is_read_exactly(value, noise, separator):
    assert MetricScraper("loss").feed(noise + f" x loss{separator}{value} x\n".encode()) == [value]
