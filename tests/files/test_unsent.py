"""A host that has only a part of a folder of data does not let the code take that for all of it."""

import json
import subprocess

import pytest

from hostler._core.project.selection import DATA_FILES
from hostler._core.store.layout import SENT_MARK

LARGE = "x" * (2 << 20)


@pytest.mark.parametrize("has_git", [False, True])
def test_the_manifest_names_what_was_left_out_for_its_size_and_is_not_ignored(project, has_git):
    for name in ("top.csv", "whole/deep/a", "part/b", "part/c", "quiet/b.log"):
        project.write(name, LARGE)
    for name in ("part/a", "quiet/a", "images/few/a", "images/load.py", "t.py"):
        project.write(name, "")
    for folder in ("images/many", "quiet/ignored"):
        for number in range(DATA_FILES + 1):
            project.write(f"{folder}/{number}", "")
    project.write(".gitignore", "*.log\nignored/\n")
    project.write("quiet/load.py", "")
    if has_git:
        subprocess.run(["git", "init", "-q"], cwd=project.path, check=True)
    project.hostler("run", "--name=a", "t.py")
    manifest = json.loads((project / "runs/a/.code.json").read_text())
    assert manifest["unsent"] == ["images/many", "part/b", "top.csv", "whole"]


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("os.listdir('part')", 2),
        ("glob.glob('**/*.txt', recursive=True)", 2),
        ("open('part/a.txt').read(), os.listdir(), glob.glob('whole/*')", 0),
        ("open('part/b.txt', 'w').close(), os.listdir('part')", 0),
    ],
)
def test_only_a_listing_of_such_a_folder_is_refused(project, code, status):
    for name in ("top.txt", "whole/a.txt", "part/b.txt"):
        project.write(name, LARGE)
    project.write("part/a.txt", "a")
    project.write(SENT_MARK, "")
    # The project stands for one on a host once the large files are gone.
    project.write(
        "t.py",
        f"""
        import glob, os
        os.posix_spawnp("rm", ["rm", "-r", "top.txt", "whole", "part/b.txt"], os.environ), os.wait()
        {code}
        """,
    )
    refused = "part/b.txt was too large to be sent" in project.hostler("run", "t.py", status=status).stderr
    assert refused == bool(status)
