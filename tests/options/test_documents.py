import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler._core.errors import UsageError
from hostler._core.options.documents import MAX_BYTES, read_document
from hostler._core.store.folder import Folder

SAMPLES = {
    "c.yaml": "lr: 1e-4\n\nname: no\noptim:\n  kind: é\n",
    "c.JSON": '{"lr": 1e-4,\n\n "name": "no",\n  "optim": {"kind": "é"}}\n',
    "c.toml": 'lr = 1e-4\n\nname = "no"\n[optim]\n  kind = "é"\n',
}
SAVINGS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "no last newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", SAMPLES)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, name, saving):
    (tmp_path / name).write_bytes(SAVINGS[saving](SAMPLES[name]))
    assert read_document(tmp_path / name) == {"lr": 0.0001, "name": "no", "optim": {"kind": "é"}}


BOMB = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12))
MERGES = "a0: &a0 {k: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40))
LONG_ALIASES = f"a: &a {'x' * 100_000}\nb: [{'*a,' * 30_000}]\n"


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("c.yaml", b"a: 1\nb: [\n", "line 3"),
        ("c.yaml", b"a: 1\na: 2\n", "duplicate key"),
        ("c.yaml", b"- 1\n", "expected names with values"),
        ("c.yaml", b"a: !!python/object/apply:os.getcwd []\n", "constructor"),
        ("c.yaml", b"a: " + b"[" * 100_000, "nested deeper"),
        ("c.yaml", b"a: &a [*a]\n", "nested deeper"),
        ("c.yaml", BOMB.encode(), "more than the limit"),
        ("c.yaml", MERGES.encode(), "more than the limit of 100,000 values"),
        ("c.yaml", b"z:\n\tb: 1\n", "line 2: a tab cannot stand here: indent with spaces"),
        ("c.yaml", b"z:\n  a: 1\n\tb: 1\n", "line 3: a tab cannot stand here"),
        ("c.yaml", b"a: &a {<<: *a}\n", "nested deeper"),
        ("c.yaml", LONG_ALIASES.encode(), "more than the limit of 4,000,000 characters"),
        ("c.yaml", b"a:\n\tb: x\ty\n", "line 2: a tab cannot stand here"),
        ("c.toml", b"a." * 100_000 + b"a = 1", "nested deeper"),
        ("c.toml", b"[" + b"'a' . " * 40_000 + b"a]", "nested deeper"),
        ("c.yaml", b"#" * (MAX_BYTES + 1), "larger than the limit"),
        ("c.yaml", b"a: 1\nb: caf\xe9\n", "line 2: this is not UTF-8"),
        ("c.json", b'{"a": 1, "a": 2}', "given twice"),
        ("c.json", b"[" * 100_000, "nested deeper"),
        ("c.toml", b"a = " + b"[" * 100_000, "nest"),
        ("c.toml", b"a = \n", "line 1"),
        ("c.yaml", "a:\xa01\nb: 2".encode(), "line 1 has a no-break space"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_with_its_name_and_cause(tmp_path, name, content, said):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=f"{name}.*{said}"):
        read_document(tmp_path / name)


def test_a_tab_stays_in_a_quoted_or_block_value_and_may_indent_json_and_toml(tmp_path):
    files = {
        "c.yaml": 'a: "\t"\nb: |\n  x\ty',
        "c.json": '{\n\t"a": "\\t", "b": "x\\ty"}',
        "c.toml": '\ta = "\t"\n\tb = "x\ty"',
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
        assert read_document(tmp_path / name) == {"a": "\t", "b": "x\ty"}


def test_merges_and_dots_within_the_limits_are_read(tmp_path):
    (tmp_path / "c.yaml").write_text("a: &a {k: 1, l: 2}\nb: {<<: *a, l: 3}\n")
    assert read_document(tmp_path / "c.yaml")["b"] == {"k": 1, "l": 3}
    dots = "a." * 99
    (tmp_path / "c.toml").write_text(f"""# {dots}\na.b = ["\\"{dots}", '''\n{dots}''', {"1.5, " * 99}]""")
    assert read_document(tmp_path / "c.toml") == {"a": {"b": [f'"{dots}', dots, *[1.5] * 99]}}


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=9), inner), max_leaves=6
)


@given(st.dictionaries(st.text(max_size=9), VALUES, max_size=4))
def test_a_runs_config_file_reads_back_exactly(tmp_path_factory, params):
    folder = Folder(tmp_path_factory.getbasetemp(), "run")
    folder.write_config(params)
    assert json.dumps(read_document(folder.path / "config.yaml")) == json.dumps(params)
