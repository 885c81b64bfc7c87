"""Whatever a trial or a rerun does to files, it sees what plain Python would in a copy of the project."""

import shutil
from pathlib import Path

from files import operations

SEEDS = range(25)


def test_random_operations_give_what_they_give_alone(project):
    for name in ("p/a.txt", "p/data/c.txt", "near/g.txt"):
        project.write(f"first/{name}", name)
    project.write("first/p/.gitignore", "data/\n")
    (project / "first/p/link").symlink_to("a.txt")
    shutil.copy(operations.__file__, project / "first/p")
    before, expected = operations.tree(project / "first"), []
    for seed in SEEDS:
        shutil.copytree(project / "first", project / f"copy{seed}", symlinks=True)
        expected.append(project.python("-S", "operations.py", f"--seed={seed}", cwd=project / f"copy{seed}/p").stdout)

    inside = {"cwd": project / "first/p"}
    project.hostler("sweep", "--name=s", "-j1", "operations.py", "seed=" + ",".join(map(str, SEEDS)), **inside)
    logs = [Path(project / f"first/p/runs/s/{seed:04}/logs/worker-0.log").read_text() for seed in SEEDS]
    assert [log.splitlines()[-31:] for log in logs] == [each.splitlines() for each in expected]
    for seed in (5, 6, 7):
        assert project.hostler("rerun", f"s/{seed:04}", **inside).stdout == expected[seed]
    assert set(before) <= set(operations.tree(project / "first"))


def test_a_search_of_the_project_finds_no_copy_of_a_file_in_the_runs(project):
    project.write("data/a.csv", "1")
    project.write(
        "t.py",
        """
        import glob, os, sys
        walked = [name for top in (".", os.getcwd()) for _, _, names in os.walk(top) for name in names]
        sys.exit((len(glob.glob("**/*.csv", recursive=True)), walked.count("a.csv"), len(sys.argv) < 3) != (1, 2, True))
        """,
    )
    project.hostler("run", "--name=a", "t.py")
    project.hostler("rerun", "a")
    project.hostler("run", "sh", "-c", "python t.py")
    assert project.json("sweep", "t.py", "x=1,2")["counts"] == {"succeeded": 2}
