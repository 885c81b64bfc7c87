"""A run's folder that is renamed while it runs still gets all that the run saves."""

import os

import pytest

SCRIPT = """
    import os, sys, time, hostler
    run_dir = sys.argv[1]
    def rename():
        os.rename(*sys.argv[3:])
        return 7
    class Renaming:
        def __reduce__(self):
            return int, (rename(),)
    hostler.should_stop()
    exec(sys.argv[2])
    hostler.log(loss=1)
    while not hostler.should_stop():
        time.sleep(0.01)
    open(f"{run_dir}/last", "w").close()
"""


@pytest.mark.parametrize(
    ("code", "saved"),
    [
        ("hostler.checkpoint(Renaming(), 1)", "checkpoints/000000-state-step1/state.pickle"),
        ("hostler.checkpoint(0, 0); rename(); hostler.checkpoint(1, 1)", "checkpoints/000001-state-step1/state.pickle"),
        ("with hostler.checkpoint_folder(1) as f: (f / 'w').write_text('1'); rename()", "checkpoints/*-step1/w"),
        ("rename(); os.makedirs(run_dir + '/logs', exist_ok=True); open(run_dir + '/logs/m', 'w')", "logs/m"),
    ],
)
def test_saves_end_in_the_renamed_folder_and_the_old_name_is_free(project, code, saved):
    project.write("t.py", SCRIPT)
    project.hostler("run", "--name=a", "t.py", "{hostler.run_dir}", code, "runs/a", "runs/b", status=143)
    assert not os.path.lexists(project / "runs/a")
    assert list((project / "runs/b").glob(saved))
    assert (project / "runs/b/last").exists()
    assert project.json("show", "b")["status"] == "stopped"


def test_a_trial_saves_in_its_renamed_sweep(project):
    project.write("t.py", SCRIPT.replace("*sys.argv[3:]", "'runs/a', 'runs/b'"))
    code = "(hostler.checkpoint(Renaming(), 1))"
    project.hostler("sweep", "--name=a", "--metric=loss", "t.py", "x=1,2", "{hostler.run_dir}", code, status=143)
    assert not os.path.lexists(project / "runs/a")
    assert (project / "runs/b/0000/checkpoints/000000-state-step1").exists()
