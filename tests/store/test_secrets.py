"""No file holds a variable's value or a database's password, and no view or public file a secret argument."""

import json
import shutil

import pytest

from hostler._core.job.secrets import hidden
from hostler._core.options.defaults import copy_without_secrets
from hostler._core.options.documents import read_document
from hostler._core.options.redaction import has_password
from hostler._core.store.folder import Folder
from hostler._core.store.secrets import Secrets
from hostler._core.sync.artifacts import Artifacts, Contents
from hostler._core.sync.folders import SyncReceiver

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
    assert files_with_the_secret(project) == []
    assert "export it" in project.refuses("rerun", "s/best", env={"TOKEN": None})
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
    assert files_with_the_secret(project) == []
    project.hostler("run", "--name=b", "--include=secrets.yaml", "a.py")
    assert {path.stat().st_mode & 0o777 for path in files_with_the_secret(project)} == {0o600}


def test_git_stages_no_copy_of_an_ignored_module_in_a_root_of_the_users(project):
    project.write("a.py", "import keys\nraise SystemExit(3)")
    project.write("keys.py", f"KEY = {SECRET!r}")
    project.write(".gitignore", "keys.py\n__pycache__")
    project.write("runs/notes.txt", "mine")
    project.hostler("init", program="git")
    project.hostler("run", "--name=a", "a.py", status=1)
    project.hostler("resume", "a", status=1)
    assert [path.name for path in files_with_the_secret(project)].count("keys.py") == 2
    project.hostler("add", "-A", program="git")
    staged = project.hostler("ls-files", program="git").stdout.split()
    assert "runs/notes.txt" in staged and [name for name in staged if "keys" in name] == []


# It notes what it gets outside the root, and fails until there is a file `go`.
NOTING = """
    import os, sys

    def fit(hf_token: str, x: int = 0):
        print(hf_token, file=open("seen.txt", "a"))
        if not os.path.exists("go"):
            raise ValueError(f"refused {hf_token}")
        return x

    if __name__ == "__main__":
        print(sys.argv)
        fit(" ".join(sys.argv[1:]))
    """


def public_files_with_the_secret(project):
    return [path for path in files_with_the_secret(project) if path.stat().st_mode & 0o077]


def times_seen(project, secret=SECRET):
    lines = (project / "seen.txt").read_text().splitlines()
    assert [line for line in lines if "<secret" in line] == []
    return sum(secret in line for line in lines)


def check_views(project, *commands, status=0):
    for command in commands:
        done = project.hostler(*command.split(), status=status)
        assert SECRET not in done.stdout + done.stderr, command


@pytest.mark.parametrize(
    "given",
    [
        ["--hf_token", "X"],
        ["--hf-token=X", "data"],
        ["-password", "X"],
        ["+a.api_key=X"],
        ["--set", "db.clientSecret=X"],
        ["-c", "HF_TOKEN=X python a.py --token 'X' && python b.py --api-key=\"X\"; ls"],
        ["--model_args", "pretrained=a,token=X,dtype=half"],
        ["--extra", '{"lr": 1, "openai_api_key": "X"}'],
        ["https://host/data?token=X&page=2"],
        {"hub": {"token": "X"}, "api_keys": ["X"], "lr": "1"},
        {"resume_args": "--resume --token X"},
    ],
)
def test_a_secret_is_hidden_and_all_else_is_kept(given):
    assert json.dumps(hidden(given)).replace("'<secret>'", "<secret>") == (
        json.dumps(given).replace("'X'", "X").replace("X", "<secret>")
    )


def test_what_only_looks_like_a_secret_is_shown():
    arguments = [
        "--pad_token",
        "a",
        "--max_tokens=b",
        "--tokenizer",
        "c",
        "eos_token=d",
        "--token",
        "5",
        "--use_auth_token",
        "true",
        "--key",
        "e",
    ]
    arguments += ["--token", "--next", "--token=${envvar:T}", "-c", 'a --token "$T"', "Say the token: now"]
    params = {"token": 5, "secret": True, "password": None, "new_token": "<x>", "args": arguments}
    assert hidden(params) == params


def test_what_is_hidden_comes_back_exactly(tmp_path):
    odd = 'it\'s a "long" one, é\n'
    job = {"args": [f"--token={odd}", f"https://{odd}@host"], "params": {"password": "007", "b": "007"}}
    record = {"job": job | {"cwd": odd, "settings": {"resume_args": "'--token=a b' --x"}}}
    stored = Secrets(tmp_path).hide(record)
    assert stored["job"]["args"] == ["--token=<secret-1>", "https://<secret-1>@host"]
    assert "a b" not in json.dumps(stored)
    assert Secrets(tmp_path).hide(stored) == stored
    assert Secrets(tmp_path).reveal(stored) == record


@pytest.mark.parametrize(
    "command",
    [
        ["a.py", "--hf_token", SECRET],
        ["--config=c.yaml", "a.py:fit"],
        pytest.param(["sh", "-c", f"python a.py --hf-token={SECRET}"], marks=pytest.mark.slow),
    ],
)
def test_a_runs_secret_reaches_each_attempt_and_no_view(project, command):
    project.write("a.py", NOTING)
    project.write("c.yaml", f"hf_token: {SECRET}")
    project.write(".gitignore", "seen.txt")  # The program's own copy of the secret.
    project.hostler("run", "--name=a", "--on-end=cat > runs/notice.json", *command, status=1)
    check_views(project, "show a", "ls --csv", "report a")
    project.write("go", "")
    project.hostler("resume", "--detach", "a")
    project.hostler("wait", "a")
    project.write("c.yaml", f"hf_token: {SECRET}2")
    project.hostler("rerun", "--name=b", "--link=go", "--link=seen.txt", "a")
    project.hostler("run", "--name=c", *command)
    check_views(project, "show --json b", "diff a c")
    assert (times_seen(project), public_files_with_the_secret(project)) == (4, [])


def test_a_secret_of_a_resume_is_kept_private_and_one_that_is_lost_is_refused(project):
    project.write("a.py", NOTING)
    project.hostler("run", "--name=a", "--resume-args=--password 'other secret'", "a.py", status=1)
    project.hostler("resume", "a", status=1)
    project.hostler("resume", "a", "--", "--api-key", SECRET, status=1)
    assert (times_seen(project, "other secret"), times_seen(project)) == (1, 1)
    assert public_files_with_the_secret(project) == []
    (project / "runs/a/.secrets.json").unlink()
    assert ".secrets.json, which keeps it, is missing" in project.refuses("resume", "a")
    assert "<secret-1> stands for" in project.refuses("run", "a.py", "--token=<secret-1>")


def test_a_sweeps_fixed_secret_reaches_its_trials_and_those_of_the_next(project):
    project.write("a.py", NOTING)
    spaces = f"a.py:fit x=1,2 hf_token={SECRET}"
    check_views(project, f"sweep --dry-run {spaces}")
    project.hostler("sweep", "--name=s", "--storage=sqlite:///runs/db", *spaces.split(), status=1)
    project.write("go", "")
    check_views(project, "resume --retry-failed s", "sweep --name=t --from=s a.py:fit x=1,2,3")
    check_views(project, "show --csv t", "ls s", "report t")
    assert (times_seen(project), public_files_with_the_secret(project)) == (5, [])


def test_a_calls_secret_reaches_a_resume(project):
    project.write("a.py", NOTING)
    project.python("-c", f"import hostler, a; hostler.run(a.fit, {{'hf_token': {SECRET!r}}}, name='a')", status=1)
    project.write("go", "")
    check_views(project, "resume a", "show a", "report a")
    assert (times_seen(project), public_files_with_the_secret(project)) == (2, [])


def test_a_secret_that_an_earlier_release_wrote_in_clear_is_not_shown_and_still_resumes(project):
    project.write("a.py", NOTING)
    project.hostler("run", "--name=a", "a.py", "--hf_token", SECRET, status=1)
    (project / "runs/a/.secrets.json").unlink()
    for path in (project / "runs/a/run.json", project / "runs/a/events.jsonl"):
        path.write_text(path.read_text().replace("<secret-1>", SECRET))
    check_views(project, "show a", "show --json a", "ls --csv", "report a")
    assert SECRET not in (project / "runs/a/report.html").read_text()
    project.hostler("resume", "a", status=1)
    assert times_seen(project) == 2


def test_a_bucket_gets_no_secret_and_a_copy_from_it_is_whole(project):
    project.write("a.py", NOTING)
    project.hostler("run", "--name=a", "a.py", "--hf_token", SECRET, status=1)
    folder, copy = Folder(project / "runs/a", "a"), Folder(project / "back/a", "a")
    artifacts = Artifacts(str(project / "bucket"), folder.secrets.values)
    files = artifacts.push(folder, Contents(), Contents(), only_latest=False).files
    copy.path.mkdir(parents=True)
    artifacts.pull(SyncReceiver(copy), files, checkpoints=True)
    assert (copy.path / "config.yaml").read_text() == (folder.path / "config.yaml").read_text()
    shutil.rmtree(project / "runs")
    (project / "bucket").rename(project / "runs")
    assert files_with_the_secret(project) == []


def test_git_stages_no_secret_argument_in_a_root_of_the_users(project):
    project.write("a.py", "")
    project.write("runs/notes.txt", "mine")
    project.hostler("init", program="git")
    project.hostler("run", "--name=a", "a.py", "--token", SECRET)
    project.hostler("add", "-A", program="git")
    project.hostler("grep", "--cached", SECRET, program="git", status=1)


@pytest.mark.slow
@pytest.mark.xdist_group("slurm")
def test_a_secret_reaches_a_job_of_slurm(project, on):
    on("slurm")
    project.write("a.py", NOTING)
    project.hostler("run", "--name=a", "--on=slurm", "a.py", "--hf_token", SECRET, status=1)
    assert (times_seen(project), public_files_with_the_secret(project)) == (1, [])
