import json

import numpy as np
import pytest

from hostler._core.experiment.pictures import draw
from hostler._core.experiment.profiling import top_operations

RED = np.broadcast_to(np.array([1.0, 0, 0]), (8, 8, 3))


@pytest.mark.parametrize("image", [RED, np.moveaxis(RED, -1, 0), (255 * RED).astype("uint8"), 2 * RED - 1])
def test_images_are_drawn_in_any_layout_and_range(image):
    picture = draw((image, 3))
    assert picture.getpixel((64, 64)) == (255, 0, 0)
    assert picture.height > draw(image).height >= 128


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("a cat", "a dog"),
        (np.array(b"a cat"), np.array(b"\xff")),
        ({"age": 3, "city": "Oslo"}, {"age": 4, "city": "Oslo"}),
        (np.arange(500.0), np.ones((2, 5, 5, 5))),
        (np.eye(4), np.full((4, 4), np.nan)),
    ],
)
def test_texts_and_tables_show_their_content(one, other):
    assert draw(one).tobytes() != draw(other).tobytes()


def test_an_operation_is_not_charged_for_those_it_calls(tmp_path):
    spans = [("linear", 0, 1000, 1), ("matmul", 100, 700, 1), ("matmul", 200, 100, 2)]
    events = [{"ph": "X", "name": name, "ts": ts, "dur": dur, "tid": tid} for name, ts, dur, tid in spans]
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}))
    ranked = top_operations(tmp_path / "trace.json", lambda event: event["name"])
    assert [(one["name"], one["calls"], one["ms"]) for one in ranked] == [
        ("matmul", 2, 0.8),
        ("linear", 1, 0.3),
    ]
