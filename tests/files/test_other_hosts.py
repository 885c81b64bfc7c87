"""Another host gets the project that a local run sees, over real sshd."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture(params=["ssh", "via"])
def there(request, on):
    on(request.param)
    return "--hosts=h1" if request.param == "ssh" else "--via=h1"


def test_it_has_the_files_their_modes_and_the_commit(project, there):
    project.write("p/.gitignore", "data/\n")
    for name in ("p/pkg/chat.jinja", "p/conf/data/a.yaml", "p/data/set/a.txt", "beside/b.txt", "elsewhere/c.txt"):
        project.write(name, Path(name).stem)
    project.write("p/tool", "#!/bin/sh\ngit rev-parse HEAD\n").chmod(0o750)
    (project / "p/near").symlink_to("pkg/chat.jinja")
    (project / "p/far").symlink_to(project / "beside")
    project.write(
        "p/t.py",
        """
        import glob, json, os, subprocess, sys
        names = ["near", "conf/data/a.yaml", "far/b.txt", *(glob.glob(each + "/*")[0] for each in sys.argv[1:])]
        commit = subprocess.check_output("./tool", text=True)
        texts = [open(name).read() for name in names]
        print(json.dumps([texts, os.path.islink("near"), os.stat("tool").st_mode, commit]))
        os.makedirs("../models", exist_ok=True)
        open("../models/m.pt", "w").write("model")
        """,
    )
    for words in (["init", "-q"], ["add", "-f", "conf", "pkg"], ["commit", "-qm."]):
        subprocess.run(
            ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", *words], cwd=project / "p", check=True
        )
    command, inside = ["t.py", "data/set", project / "elsewhere"], {"cwd": project / "p"}
    found = json.loads(project.hostler("run", "--name=a", there, *command, **inside).stdout)
    assert found == json.loads(project.python(*command, **inside).stdout)
    assert [Path(path).read_text() for path in project.json("show", "a", **inside)["outputs"]] == ["model"]


def test_data_that_is_too_large_to_send_fails_a_run_that_lists_it(project, there):
    project.write(".gitignore", "data/\n")
    (project / "data").mkdir()
    (project / "data/large.bin").write_bytes(bytes(17 << 20))
    project.write("t.py", "import glob, sys\nif sys.argv[2:]: print(glob.glob(sys.argv[1] + '/*'))")
    project.hostler("run", there, "t.py", "data")
    assert "data was not sent" in project.hostler("run", there, "t.py", "data", "list", status=2).stderr


def test_trials_there_keep_their_own_models(project, there):
    project.write(
        "t.py",
        """
        import hostler, os, sys
        value = int(sys.argv[1][4:]) + (int(open("model").read()) if os.path.exists("model") else 0)
        open("model", "w").write(str(value))
        hostler.log(value=value)
        """,
    )
    trials = project.json("sweep", "--name=s", "--metric=value", "-j1", there, "t.py", "x=1,2,3")["trials"]
    outputs = [project.json("show", trial["label"])["outputs"] for trial in trials]
    assert [[Path(path).read_text() for path in paths] for paths in outputs] == [["1"], ["2"], ["3"]]


def test_a_run_that_lists_a_folder_of_which_only_the_small_files_were_sent_fails(project, there):
    project.write("shards/a.txt", "a")
    project.write("shards/b.txt", "b" * (2 << 20))
    project.write("t.py", "import glob\nprint(len(glob.glob('shards/*.txt')))")
    project.write("job.sh", f"{sys.executable} t.py")
    for command in (["t.py"], ["sh", "job.sh"]):
        failed = project.hostler("run", there, *command, status=2).stderr
        assert "shards/b.txt was too large to be sent" in failed
        assert ("does not get large data, such as shards/b.txt" in failed) == ("via" in there)
    assert project.hostler("run", there, "--include=shards", "t.py").stdout == "2\n"
