"""What a program writes in its run folder stays, under any name that is natural for it."""

import pytest

NAMES = ["config.yaml", "args.json", "logs/train-0.log", "checkpoints/last.pt", "checkpoints/best", "tensorboard/x"]
PROGRAM = f"""
    import hostler
    def fit(x: int = 0):
        context = hostler.context()
        for path in (context.run_dir / name for name in {NAMES}):
            if not context.restarts:
                path.parent.mkdir(exist_ok=True)
                path.write_text("mine")
            assert path.read_text() == "mine", path
        hostler.checkpoint(x)
        hostler.log(loss=x)
        assert context.restarts
    if __name__ == "__main__":
        fit()
"""


def check_kept(folder):
    assert [name for name in NAMES if (folder / name).read_text() != "mine"] == []


@pytest.mark.parametrize("target", ["t.py", "t.py:fit"])
def test_they_survive_a_restart_and_a_resume(project, target):
    project.write("t.py", PROGRAM)
    project.hostler("run", "--name=a", target, status=1)
    check_kept(project / "runs/a")
    project.hostler("resume", "a")
    project.hostler("run", "--name=b", "--restarts=1", target)
    check_kept(project / "runs/a"), check_kept(project / "runs/b")


def test_keep_best_deletes_only_hostlers_checkpoints(project):
    project.write("t.py", PROGRAM)
    project.hostler("sweep", "--name=s", "--restarts=1", "--metric=loss", "--keep-best=1", "t.py:fit", "x=1,2")
    check_kept(project / "runs/s/0001")
    assert {path.parts[-3] for path in project.path.glob("runs/s/*/checkpoints/*-state")} == {"0000"}


@pytest.mark.parametrize("name", ["run.json", "events.jsonl"])
def test_writing_over_the_record_fails_and_names_the_file(project, name):
    project.write("t.py", "import sys; open(sys.argv[1], 'w').write('{\"mine\": 1}\\n')")
    assert f"runs/a/{name}" in project.refuses("run", "--name=a", "t.py", f"{{hostler.run_dir}}/{name}")
    assert project.json("show", "a")["status"] == "failed"
    assert '"mine"' in (project / "runs/a" / name.replace("run.", "run.from-program.")).read_text()


@pytest.mark.slow
def test_they_survive_on_a_host_that_does_not_see_the_folder(project, on):
    on("ssh")
    project.write("t.py", PROGRAM)
    project.hostler("run", "--name=a", "--hosts=h1", "t.py:fit", status=1)
    project.hostler("resume", "a")
    check_kept(project / "runs/a")
    project.write("r.py", "import sys; open(sys.argv[1], 'w').write('{}')")
    done = project.hostler("run", "--name=b", "--hosts=h1", "r.py", "{hostler.run_dir}/run.json", status=1)
    assert "wrote run.json" in done.stderr
    assert project.json("show", "b")["status"] == "failed"
