"""Faults that could cost a sweep its work, or give a trial a wrong score."""

import json

import pytest

from support import HOSTLER, wait_for

RESTORING = """
    import hostler
    def fit(x: float):
        saved = hostler.restore()
        hostler.checkpoint(x)
        return x if saved is None else saved
"""


def test_values_that_the_function_refuses_fail_alone_while_another_trial_trains(project):
    project.write(
        "a.py",
        """
        import os, time, hostler
        def fit(batch: int):
            hostler.checkpoint(batch)
            while not os.path.exists("go"):
                time.sleep(0.01)
            return batch
        """,
    )
    launcher = project.start("sweep", "--name=s", "-j2", "a.py:fit", "batch=64,1.5,2.5,3.5,4.5,5.5,6.5")
    wait_for(lambda: len(project.events("s", "trial-ended")) == 6 or launcher.poll() is not None)
    project.write("go", "")
    assert launcher.wait() == 0
    assert [trial["status"] for trial in project.json("show", "s")["trials"]] == ["succeeded"] + ["failed"] * 6
    assert list(project.path.glob("runs/s/0000/checkpoints/*/state.pickle"))


def test_a_trial_that_saved_and_failed_is_kept_when_the_next_value_is_refused(project):
    project.write("a.py", "import hostler\ndef fit(batch: int):\n    hostler.checkpoint(1)\n    raise MemoryError")
    project.hostler("sweep", "--name=s", "a.py:fit", "batch=4096,1.5", status=1)
    assert list(project.path.glob("runs/s/0000/checkpoints/*/state.pickle"))


def test_a_parallel_sweep_whose_every_trial_is_refused_leaves_its_name_free(project):
    project.write("a.py", RESTORING)
    assert "did you mean --x" in project.refuses("sweep", "--name=s", "-j2", "a.py:fit", "xx=0.0..1")
    assert not (project / "runs/s").exists()


@pytest.mark.parametrize("has_draws", [True, False], ids=["new folders", "folders of an earlier release"])
def test_no_trial_gets_anothers_folder_after_the_journal_has_lost_its_end(project, has_draws):
    project.write("a.py", RESTORING)
    before = project.json("sweep", "--name=s", "--trials=4", "--sampler=random", "a.py:fit", "x=0.0..1")["trials"]
    lines = (project / "runs/s/events.jsonl").read_text().splitlines(keepends=True)
    third_draw = [index for index, line in enumerate(lines) if '"trial-asked"' in line][2]
    (project / "runs/s/events.jsonl").write_text("".join(lines[:third_draw]) + lines[third_draw][:30] + "\0" * 9)
    for path in [] if has_draws else project.path.glob("runs/s/*/run.json"):
        path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "draw"}))
    done = project.hostler("resume", "--json", "s")
    after = json.loads(done.stdout)["trials"]
    assert len(after) == 4
    assert [trial["value"] for trial in after] == [trial["params"]["x"] for trial in after]
    if has_draws:
        assert after == before
    else:
        assert "no record of s/0002; its files are now in runs/s/0002-lost-1" in done.stderr
        assert list(project.path.glob("runs/s/0003-lost-1/checkpoints/*/state.pickle"))


def test_too_low_a_hard_limit_on_open_files_is_refused(project):
    project.write("a.py", RESTORING)
    command = f"ulimit -n 128; exec {HOSTLER} sweep --name=s -j32 --trials=32 a.py:fit x=0.0..1"
    assert "lower -j" in project.refuses("-c", command, program="sh")
    assert not (project / "runs/s").exists()


@pytest.mark.slow
def test_a_low_soft_limit_on_open_files_is_raised(project):
    project.write(
        "a.py",
        """
        import os, time, hostler
        def fit(x: float):
            hostler.log(loss=x)
            os.makedirs(f"arrived/{x}")
            while len(os.listdir("arrived")) < 32:
                time.sleep(0.05)
            return x
        """,
    )
    options = "--json -j32 --trials=32 --sampler=random --time-limit=60"
    done = project.hostler("-c", f"ulimit -Sn 64; exec {HOSTLER} sweep {options} a.py:fit x=0.0..1", program="sh")
    assert [trial["status"] for trial in json.loads(done.stdout)["trials"]] == ["succeeded"] * 32
