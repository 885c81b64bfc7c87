"""Data is fingerprinted and never mixed in silence, and a run's outputs are listed."""

import os

import pytest

from hostler._core.files.fingerprints import compare, fingerprint

SUM = """
    import glob, hostler, os, sys
    hostler.log(total=sum(sum(open(name, "rb").read()) for name in sorted(glob.glob("data/*"))))
    if os.path.exists("crash"):
        raise SystemExit(1)
    """


@pytest.fixture
def data(project):
    project.write(".gitignore", "data/\ncrash\nout/\n")
    project.write("t.py", SUM)
    project.write("data/a.jsonl", "a" * 1_000_000)
    return project.write("data/b.jsonl", "b")


def change_the_middle(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2 + 5000)
        file.write(b"z")


def test_a_rerun_refuses_only_bytes_that_have_changed(project, data):
    first = project.json("run", "--name=a", "t.py")["metrics"]
    for path in (data, project / "data/a.jsonl"):
        os.utime(path)
    assert project.json("rerun", "--name=b", "a")["metrics"] == first
    assert project.json("diff", "a", "b")["data"] == []

    data.write_text("bb")
    project.write("data/c.jsonl", "c")
    assert project.json("rerun", "--name=c", "a")["changed_files"] == ["data/b.jsonl", "data/c.jsonl"]
    assert [each["name"] for each in project.json("diff", "a", "c")["data"]] == ["data/b.jsonl", "data/c.jsonl"]

    change_the_middle(project / "data/a.jsonl")
    assert "data/a.jsonl has changed" in project.refuses("rerun", "--name=d", "--detach", "a")
    assert project.json("rerun", "--name=d", "--link=data", "a")["status"] == "succeeded"


def test_a_resume_refuses_changed_data_and_a_restart_names_it(project, data):
    project.write("crash", "")
    project.hostler("run", "--name=a", "t.py", status=1)
    data.write_text("B")
    (project / "crash").unlink()
    assert "data/b.jsonl has changed" in project.refuses("resume", "a")
    assert project.json("resume", "--link=data/b.jsonl", "a")["status"] == "succeeded"

    editor = f"os.system('printf x > /proc/self/root{data}')"
    project.write("r.py", SUM + f"if not hostler.context().restarts: {editor}; raise SystemExit(1)")
    assert project.json("run", "--restarts=1", "r.py")["changed_files"] == ["data/b.jsonl"]


def test_a_sweep_ends_when_its_data_changes_and_goes_on_when_that_is_back(project, data):
    project.write("s.py", SUM + f"if sys.argv[1] == '--x=2': os.system('printf x > /proc/self/root{data}')")
    assert "data/b.jsonl" in project.hostler("sweep", "--name=s", "-j1", "s.py", "x=1,2,3", status=2).stderr
    assert "data/b.jsonl has changed" in project.refuses("resume", "s")
    data.write_text("b")
    project.hostler("resume", "s")
    assert len({trial["metrics"]["total"] for trial in project.json("show", "s")["trials"]}) == 1


def test_what_a_shell_has_read_is_data_too(project, data):
    if os.statvfs(project.path).f_flag & os.ST_NOATIME:
        pytest.skip("needs access times")
    project.write("job.sh", "cat data/b*")
    project.hostler("run", "--name=a", "job.sh")
    change_the_middle(project / "data/a.jsonl")
    assert project.hostler("rerun", "a").stdout.strip() == "b"
    data.write_text("B")
    assert "data/b.jsonl has changed" in project.refuses("rerun", "a")


def test_a_change_among_very_many_files_is_found(project, data):
    for number in range(1500):
        project.write(f"data/{number:04}", "1")
    project.hostler("run", "--name=a", "t.py")
    assert sum(path.stat().st_size for path in (project / "runs/a/.files").iterdir()) < 100_000
    project.write("data/more", "")
    assert project.json("rerun", "a")["changed_files"] == ["data/more"]
    project.write("data/1400", "2")
    assert "data/1400 has changed" in project.refuses("rerun", "a")


def test_outputs_are_listed_until_another_run_replaces_them(project):
    project.write(
        "t.py",
        """
        import hostler, os, shutil, sys, tempfile
        os.makedirs("out", exist_ok=True)
        with tempfile.NamedTemporaryFile("w", delete=False) as file:
            file.write(sys.argv[1])
        shutil.move(file.name, "out/model.pt")
        open(f"out/{sys.argv[1]}.txt", "w").close()
        (hostler.context().run_dir / "own.txt").touch()
        hostler.checkpoint(1, 1, best=True)
        """,
    )
    model, own = str(project / "out/model.pt"), [str(project / "out/1.txt"), str(project / "runs/a/own.txt")]
    first = project.json("run", "--name=a", "t.py", "1")
    assert (set(first["outputs"]), first["replaced_outputs"]) == ({model, *own}, [])
    assert os.path.isdir(first["best_checkpoint"])
    project.hostler("run", "t.py", "2")
    first = project.json("show", "a")
    assert (first["outputs"], first["replaced_outputs"]) == (own, [model])
    assert "replaced" in project.hostler("show", "a").stdout


@pytest.mark.parametrize(
    ("before", "added", "change"),
    [
        (b"5", b"83", "changed"),
        (b"a,1\nb,2", b".5\n", "changed"),
        (b"a,1\nb,2", b"\r\nc,3", "appended"),
        (b"a,1\n", b"b,2\n", "appended"),
        (b"", b"5", "appended"),
        (b"\x02\0\0\x0012", b"34", "appended"),
    ],
)
def test_a_last_number_that_has_grown_is_a_change(tmp_path, before, added, change):
    (path := tmp_path / "data").write_bytes(before)
    earlier = fingerprint(str(path))
    path.write_bytes(before + added)
    assert compare(str(path), earlier) == change


def test_data_that_is_touched_and_read_is_no_output_but_a_result_with_the_same_bytes_is(project, data):
    script = "touch data/b*; touch -a -d tomorrow data/b*; echo 1 > result.txt; sleep 0.02; cat result.txt"
    for _ in range(2):
        assert list(map(os.path.basename, project.json("run", "sh", "-c", script)["outputs"])) == ["result.txt"]
