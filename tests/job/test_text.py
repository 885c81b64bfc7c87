from hostler._core.job.text import table


def test_a_tables_columns_line_up_with_wide_and_combining_characters():
    assert table([("学习率", 1), ("e\u0301", 2), ("lr", 3)]) == "学习率  1\ne\u0301       2\nlr      3"
