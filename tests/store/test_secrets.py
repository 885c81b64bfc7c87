"""No file that Hostler writes holds a variable's value or a database's password."""

import json

import pytest

from hostler._core.options.defaults import copy_without_secrets
from hostler._core.options.documents import read_document
from hostler._core.options.redaction import has_password

SECRET = "hunter2hunter2"


def files_with_the_secret(project):
    files = [*(project / "runs").rglob("*"), *project.path.glob("*.html")]
    return [path for path in files if path.is_file() and SECRET.encode() in path.read_bytes()]


@pytest.mark.slow
@pytest.mark.parametrize("token", [["--token=${envvar:TOKEN}"], ["--token", "${envvar:TOKEN}"]])
def test_a_sweep_files_variable_reaches_the_trial_and_its_repeat_but_no_file(project, token):
    project.write(
        "a.py",
        """
        import os, hostler
        def fit(x: int, token: str):
            assert token == os.environ["TOKEN"]
            return x
        hostler.main(fit)
        """,
    )
    command = ["${interpreter}", "${program}", *token, "${args}"]
    sweep = {"program": "a.py", "method": "grid", "command": command, "parameters": {"x": {"values": [1]}}}
    project.write("sweep.json", json.dumps(sweep))
    project.env["TOKEN"] = f"{SECRET} $'"
    err = project.hostler("sweep", "--name=s", "sweep.json").stderr
    project.hostler("report", "s")
    assert SECRET not in err
    assert files_with_the_secret(project) == []
    project.hostler("-c", err.partition("repeat it: ")[2].splitlines()[0], program="sh")
    assert [row["status"] for row in project.json("ls")] == ["succeeded"] * 2


def test_a_defaults_files_variable_and_a_password_among_a_urls_parameters_reach_no_file(project):
    project.write("hostler.toml", f'env = ["K={SECRET}"]')
    project.write("a.py", "import os\ndef fit(x): return len(os.environ['K'])")
    done = project.hostler(
        "sweep", "--json", "--name=s", f"--storage=sqlite:///db?password={SECRET}", "a.py:fit", "x=1,2"
    )
    assert json.loads(done.stdout)["best"]["value"] == len(SECRET)
    assert "changed" not in done.stderr
    assert files_with_the_secret(project) == []
    assert read_document(project / "runs/s/code/hostler.toml") == {"env": ["K"]}


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("hostler.toml", f'seed = 1\n[ENV]\nK = "{SECRET}"', {"seed": 1, "ENV": ["K"]}),
        ("hostler.toml", f'[preset.a]\nenv = "K={SECRET}"', {"preset": {"a": {"env": ["K"]}}}),
        ("hostler.toml", f'storage = "mysql://me:{SECRET}@db/a"', {}),
        ("hostler.toml", f'env = ["K={SECRET}"', {}),
        (
            "pyproject.toml",
            f'[project]\n"a.b" = ["é\\n", 1e-9, inf, true, {{c = 2}}]\n[tool.hostler]\nenv = ["K={SECRET}", "L"]',
            {"project": {"a.b": ["é\n", 1e-9, float("inf"), True, {"c": 2}]}, "tool": {"hostler": {"env": ["K", "L"]}}},
        ),
    ],
)
def test_a_copy_of_a_defaults_file_has_all_but_its_secrets(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    (tmp_path / "copy.toml").write_text(copy_without_secrets(tmp_path / name))
    assert read_document(tmp_path / "copy.toml") == expected


def test_a_defaults_file_without_secrets_is_copied_as_it_is(tmp_path):
    (tmp_path / "hostler.toml").write_text('env = ["K"]\nstorage = "sqlite:///db"')
    assert copy_without_secrets(tmp_path / "hostler.toml") is None


def test_a_password_is_known_wherever_a_url_has_it():
    assert all(map(has_password, ["a://b:c@d", "a://b?x=1&PASSWD=c", "a://?odbc_connect=UID%3Db%3BPWD%3Dc"]))
    assert not any(map(has_password, ["sqlite:///tokens.db", "postgresql://db/a?sslmode=require&passfile=b"]))


def test_an_error_about_the_database_hides_the_password(project):
    project.write("a.py", "def fit(x): return x")
    assert SECRET not in project.refuses("sweep", f"--storage=nonsense://?pwd={SECRET}", "a.py:fit", "x=1,2")


def test_a_private_file_stays_private_in_the_snapshot(project):
    project.write("a.py", "")
    project.write("secrets.yaml", f"key: {SECRET}").chmod(0o600)
    project.hostler("run", "--name=a", "a.py")
    assert [path.stat().st_mode & 0o777 for path in files_with_the_secret(project)] == [0o600]


def test_git_stages_no_copy_of_an_ignored_module_in_a_root_of_the_users(project):
    project.write("a.py", "import keys\nraise SystemExit(3)")
    project.write("keys.py", f"KEY = {SECRET!r}")
    project.write(".gitignore", "keys.py\n__pycache__")
    project.write("runs/notes.txt", "mine")
    project.hostler("init", program="git")
    project.hostler("run", "--name=a", "a.py", status=1)
    project.hostler("resume", "a", status=1)
    assert len(files_with_the_secret(project)) == 2
    project.hostler("add", "-A", program="git")
    staged = project.hostler("ls-files", program="git").stdout.split()
    assert "runs/notes.txt" in staged and [name for name in staged if "keys" in name] == []
