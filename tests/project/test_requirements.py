"""What `--build` installs."""

import pytest

from hostler._core.errors import UsageError
from hostler._core.project.requirements import find_requirements

PYPROJECT = """
    [project]
    name = "My_Net"
    dependencies = ["timm>=1", "hostler"]
    optional-dependencies = {plots = ["seaborn"], all = ["my-net[plots,all]"]}
    """


def lines_of(project, text):
    project.write("pyproject.toml", PYPROJECT)
    (project / "requirements.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
    return find_requirements(project.path).lines


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_however_it_was_saved(project, encoding):
    text = "# Pins\r\n\r\n\ttorch==2.5\\\r\n--hash=sha256:ab  # why\r\nhostler-extras\r\n"
    assert lines_of(project, text.encode(encoding)) == ["torch==2.5 --hash=sha256:ab", "hostler-extras"]


@pytest.mark.parametrize(
    "line",
    [
        "--extra-index-url https://example.invalid/simple",
        "-e git+https://example.invalid/a.git#egg=a",
        "a[b] @ https://example.invalid/a.whl ; python_version < '3.12'",
        "https://example.invalid/a.zip",
        "-r https://example.invalid/requirements.txt",
        "--require-hashes",
    ],
)
def test_what_pip_can_fetch_is_left_to_it(project, line):
    assert lines_of(project, line) == [line]


def test_included_files_are_taken_in_even_in_a_ring(project):
    project.write("more/base.txt", "a\n-r ../requirements.txt\n--constraint=pins.txt")
    project.write("more/pins.txt", "a==1")
    assert lines_of(project, "-r more/base.txt\nb") == ["a", "b"]
    assert find_requirements(project.path).constraints == ["a==1"]


@pytest.mark.parametrize(
    "line",
    ["Hostler[torch]==0.1", "hostler[torch] @ git+https://example.invalid/h", "./clone[torch]", "-e clone/[torch]"],
)
def test_hostler_is_never_asked_of_an_index_but_its_extras_are(project, line):
    project.write("clone/pyproject.toml", '[project]\nname = "hostler"')
    assert lines_of(project, line) == ["torch>=2.6"]


def test_the_project_stands_for_its_dependencies(project):
    assert lines_of(project, "-e .[all]") == ["timm>=1", "seaborn"]
    (project / "requirements.txt").unlink()
    assert find_requirements(project.path).lines == ["timm>=1"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        *((line, "does not copy") for line in ("../lib", "wheels/a.whl", "a-1-py3-none-any.whl", "a @ file:///a")),
        ("-r gone.txt", "cannot read"),
        (".[gone]", "a list of requirements for gone"),
    ],
)
def test_what_a_build_cannot_have_is_refused(project, line, cause):
    with pytest.raises(UsageError, match=cause):
        lines_of(project, line)
