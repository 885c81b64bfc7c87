import pytest

from hostler._core.cluster.event_loop import Timer
from hostler._core.store.checkpoints import Checkpoints
from hostler._core.supervisor.folder_checkpoints import FolderCheckpoints

COUNTING = """
    import os, resource, signal, hostler
    class Fatal:
        def __reduce__(self):
            os.kill(os.getpid(), signal.SIGKILL)
    def fit(fault: str = ""):
        context, first = hostler.context(), (hostler.restore() or {"step": 0})["step"]
        if not context.is_chief:
            return first
        for step in range(first, 9):
            more = None
            if step == 3 and context.restarts == 0:
                more = [bytes(1 << 20), Fatal() if fault == "kill" else None]
                if fault == "full":
                    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
            hostler.checkpoint({"step": step + 1, "more": more}, step=step)
        return first
"""


@pytest.mark.parametrize("fault", ["kill", "full"])
def test_a_save_that_is_cut_short_leaves_the_one_before_for_every_rank(project, fault):
    project.write("a.py", COUNTING)
    summary = project.json("run", "--name", "a", "-n", "2", "--restarts", "1", "a.py:fit", "--fault", fault)
    assert (summary["results"], summary["restarts"]) == ([3, 3], 1)
    assert not list(project.path.glob("runs/a/checkpoints/.*"))


def test_resume_goes_on_with_mended_code_and_asks_for_the_variables(project):
    project.write("a.py", COUNTING)
    project.hostler(
        "run", "--name", "a", "--env", "TOKEN=x", "--keep-checkpoint-max=2", "a.py:fit", "--fault=kill", status=1
    )
    assert "needs TOKEN" in project.refuses("resume", "a")
    project.write("a.py", COUNTING.replace("return first\n", "return -first\n"))
    summary = project.json("resume", "a", "--env", "TOKEN=y", "--root", project / "runs", cwd="/")
    assert (summary["status"], summary["result"], summary["error"]) == ("succeeded", -3, None)
    assert len(list(project.path.glob("runs/a/checkpoints/*"))) == 2
    assert project.json("resume", "a") == summary


def test_a_folder_is_whole_only_with_every_ranks_part(project):
    project.write(
        "a.py",
        """
        import os, time, hostler
        def fit():
            context = hostler.context()
            if context.restarts:
                return sorted(os.listdir(context.latest_checkpoint))
            for step in range(3):
                time.sleep(0.2 * context.rank)
                if step == 2 and context.rank == 1:
                    raise ValueError
                with hostler.checkpoint_folder(step) as path:
                    (path / f"{step}-{context.rank}").touch()
                assert step == 2 or len(os.listdir(context.latest_checkpoint)) == 2
        """,
    )
    assert project.json("run", "-n", "2", "--restarts", "1", "a.py:fit")["results"] == [["1-0", "1-1"]] * 2


class Ranks:
    """Two ranks that take turns at a coordinator, with a clock that the test turns."""

    def __init__(self, path):
        self.store, self.timers, self.released = Checkpoints(path), [], []
        self.folders = FolderCheckpoints(self, self.store, [0, 1], 5, lambda step: None)

    def call_later(self, seconds, callback):
        self.timers.append(Timer(seconds, callback))
        return self.timers[-1]

    def wait(self):
        while self.timers:
            (self.timers.pop().callback or list)()

    def enter(self, rank, step):
        self.folders.enter(rank, step, lambda name: (self.store.path / name / str(rank)).touch())

    def save(self, rank, step):
        self.enter(rank, step)
        self.folders.leave(rank, lambda error: self.released.append((rank, step)))

    @property
    def whole(self):
        return [each.step for each in self.store.committed()]


def test_the_chief_may_fill_folders_alone_and_waits_only_once(tmp_path):
    ranks = Ranks(tmp_path)
    ranks.save(0, 1)
    assert ranks.whole == ranks.released == []
    ranks.wait()
    ranks.save(0, 2)
    assert ranks.whole == [1, 2]


def test_a_rank_that_was_only_slow_takes_the_folder_back(tmp_path):
    ranks = Ranks(tmp_path)
    ranks.save(0, 1)
    ranks.wait()
    ranks.enter(1, 1)
    assert ranks.whole == []
    ranks.folders.leave(1, lambda error: None)
    assert ranks.whole == [1]


def test_a_rank_that_took_part_before_is_never_left_out(tmp_path):
    ranks = Ranks(tmp_path)
    for rank, step in ((0, 1), (1, 1), (0, 2)):
        ranks.save(rank, step)
    ranks.wait()
    assert (ranks.whole, ranks.released[-1]) == ([1], (0, 2))
    ranks.save(1, 3)
    ranks.save(0, 3)
    assert ranks.whole == [1, 2, 3]


def test_a_folder_that_one_rank_fails_in_is_never_whole(tmp_path):
    ranks = Ranks(tmp_path)
    ranks.enter(1, 1)
    ranks.save(0, 1)
    ranks.folders.leave(1, None)
    assert (ranks.whole, ranks.released) == ([], [(0, 1)])
