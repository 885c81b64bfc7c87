"""What is restored is what was saved: damage, the background, the best, and savers that finish later."""

import json
import pickle
import signal

import pytest

from support import wait_for

SAVING = """
    import os, hostler
    def fit(folder: bool = False):
        context = hostler.context()
        if context.restarts:
            return (context.latest_checkpoint / "step").read_text() if folder else hostler.restore()["step"]
        for step in range(3):
            if folder:
                with hostler.checkpoint_folder(step) as path:
                    (path / "step").write_text(f"step {step}")
            else:
                hostler.checkpoint({"step": f"step {step}", "weights": bytes(100_000)}, step)
        if context.is_chief:
            raise ValueError
"""


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:3])


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("000002-state-step2/state.pickle", cut_short),
        ("000002-state-step2/state.pickle", flip_a_bit),
        ("000002-folder-step2/step", cut_short),
        ("000002-folder-step2/step", lambda path: path.unlink()),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before_on_every_rank(project, name, damage):
    project.write("a.py", SAVING)
    project.hostler("run", "--name=a", "-n2", "a.py:fit", f"--folder={'folder' in name}", status=1)
    damage(project / "runs/a/checkpoints" / name)
    resumed = project.hostler("resume", "--json", "a")
    assert json.loads(resumed.stdout)["results"] == ["step 1"] * 2
    assert f"runs/a/checkpoints/{name.partition('/')[0]} is damaged" in resumed.stderr


def test_a_run_whose_checkpoints_are_all_damaged_does_not_start_over(project):
    project.write("a.py", SAVING)
    project.hostler("run", "--name=a", "a.py:fit", status=1)
    states = list(project.path.glob("runs/a/checkpoints/*/state.pickle"))
    for path in states:
        cut_short(path)
    assert "delete them to start over" in project.refuses("resume", "a")
    assert [path.exists() for path in states] == [True] * 3


@pytest.mark.parametrize("command", [["hostler", "run", "--keep-checkpoint-max=5"], ["python"]])
def test_a_background_save_has_the_state_of_its_call_and_the_best_outlives_the_rotation(project, command):
    project.write(
        "a.py",
        """
        import hostler
        state = {"weights": bytearray(1 << 20)}
        for step in range(9):
            state["weights"][:] = bytes([step]) * ((9 - step) << 20)
            hostler.checkpoint(state, step, background=True, best=step in (1, 2))
            state["weights"][0] = 99
        """,
    )
    project.hostler(*command[1:], "a.py", program=command[0])
    saved = {
        str(path.parent.relative_to(next(project.path.glob("runs/*/checkpoints")))): pickle.loads(path.read_bytes())
        for path in project.path.glob("runs/*/checkpoints/**/state.pickle")
    }
    names = {f"00000{step}-state-step{step}": step for step in range(4, 9)} | {"best/000001-state-step2": 2}
    assert saved.keys() == names.keys()
    assert all(saved[name]["weights"] == bytes([step]) * ((9 - step) << 20) for name, step in names.items())


@pytest.mark.parametrize("then", ["hostler.checkpoint(1); print('went on')", "", "raise KeyboardInterrupt"])
@pytest.mark.parametrize("command", [["hostler", "run"], ["python"]])
def test_a_background_saves_error_is_raised_at_the_next_call_or_at_the_end(project, command, then):
    project.write(
        "a.py",
        f"""
        import resource, hostler
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 19, 1 << 19))
        hostler.checkpoint(bytes(1 << 20), background=True)
        {then}
        """,
    )
    ended = project.hostler(*command[1:], "a.py", program=command[0], status=1)
    assert "File too large" in ended.stderr and "went on" not in ended.stdout
    assert project.json("ls")[0]["status"] == "failed"


SLOW_SYNC = """
    import os, time, hostler
    def slow(descriptor, fsync=os.fsync):
        open("syncing", "w").write(str(os.getpid()))
        while not os.path.exists("release"):
            time.sleep(0.01)
        fsync(descriptor)
    def fit():
        if hostler.context().restarts:
            return hostler.restore()
        hostler.checkpoint("first")
        os.fsync = slow
        hostler.checkpoint("second", background=True)
        time.sleep(600)
"""


@pytest.mark.parametrize(("number", "restored"), [(signal.SIGKILL, "first"), (signal.SIGINT, "second")])
def test_a_stop_finishes_a_background_save_and_a_kill_leaves_the_one_before(project, number, restored):
    project.write("a.py", SLOW_SYNC)
    launcher = project.start("run", "--name=a", "a.py:fit")
    wait_for((project / "syncing").exists)
    launcher.send_signal(number)
    wait_for(lambda: project.events("a", "stopping") or not project.processes())
    (project / "release").touch()
    launcher.wait(60)
    assert project.json("resume", "a")["result"] == restored


LATE_SAVER = """
    import os, time, hostler
    from concurrent.futures import ThreadPoolExecutor
    def fit(tells: bool = True, fails: bool = False):
        context = hostler.context()
        def save(path):
            while not os.path.exists(f"left-{context.rank}"):
                time.sleep(0.01)
            assert not (fails and context.rank == 1)
            (path / f"rank{context.rank}").write_text("weights")
        saving = hostler.checkpoint_folder(1)
        try:
            with saving as path:
                future = ThreadPoolExecutor().submit(save, path)
                if tells:
                    saving.commit_after(future)
            assert not list((context.run_dir / "checkpoints").glob("0*"))
        finally:
            open(f"left-{context.rank}", "w").close()
            future.exception()
"""


def test_a_folder_is_committed_when_every_ranks_future_is_done(project):
    project.write("a.py", LATE_SAVER)
    project.hostler("run", "--name=a", "-n2", "a.py:fit")
    assert len(list(project.path.glob("runs/a/checkpoints/000000-folder-step1/rank*"))) == 2


def test_a_folder_is_not_committed_if_a_future_fails(project):
    project.write("a.py", LATE_SAVER)
    assert project.json("run", "-n2", "a.py:fit", "--fails", status=1)["error"]["type"] == "AssertionError"
    assert not list(project.path.glob("runs/*/checkpoints/0*"))


def test_a_folder_whose_saver_has_not_finished_is_refused_and_kept(project):
    project.write("a.py", LATE_SAVER)
    assert "commit_after" in project.refuses("run", "--name=a", "a.py:fit", "--no-tells")
    [kept] = project.path.glob("runs/a/checkpoints/*")
    assert kept.name.startswith("uncommitted-") and (kept / "rank0").read_text() == "weights"


def test_a_worker_that_exits_in_the_middle_of_a_background_save_has_not_succeeded(project):
    project.write(
        "a.py",
        """
        import concurrent.futures, os, hostler
        saving = hostler.checkpoint_folder(1)
        with saving:
            saving.commit_after(concurrent.futures.Future())
        os._exit(0)
        """,
    )
    assert "before its background save" in project.json("run", "a.py", status=1)["error"]["message"]
