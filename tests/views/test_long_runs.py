"""What is shown of a run with restarts and many steps."""

from hostler._core.store.folder import Folder
from hostler._core.store.state import RunState, read_state
from hostler._core.views.history import History

CRASHING = """
    import hostler
    def fit():
        restarts = hostler.context().restarts
        for step in range(hostler.restore() or 0, 6000):
            hostler.log(step=step, attempt=restarts)
            if step == 5000:
                hostler.checkpoint(step + 1, step)
            assert restarts or step < 5500
"""


def test_the_summary_gives_what_the_events_give_and_curves_have_each_step_once(project):
    project.write("a.py", CRASHING)
    project.hostler("run", "--name=a", "--restarts=1", "a.py:fit")
    folder = Folder(project / "runs/a", "a")
    history, summary = History(folder), folder.path / ".summary.json"
    assert summary.exists() and read_state(folder) == history.state
    steps = [point[1] for point in history.curves["attempt"].points()]
    assert steps == sorted(set(steps)) and steps[-1] == 5999
    assert all(word in project.hostler("show", "a").stdout for word in ("starting ", "training ", "saving ", "lost "))
    # One that belongs to other events is not used.
    folder.events.write_text("".join(folder.events.read_text().splitlines(keepends=True)[:20]))
    assert read_state(folder).step < 20


def test_time_is_divided_into_starting_training_saving_and_lost_work(tmp_path):
    state = RunState(Folder(tmp_path, "a"), "succeeded")
    attempt, params = {"event": "attempt", "workers": []}, {"event": "params", "params": {}}
    events = [
        (0, {"event": "launched"}),
        (1, attempt),
        (3, params),
        (13, {"event": "checkpoint", "step": 1}),
        (13, {"event": "saving", "seconds": 2}),
        (17, {"event": "failure"}),
        (18, attempt),
        (19, params),
        (29, {"event": "ended", "status": "succeeded"}),
    ]
    for time, event in events:
        state.take({**event, "time": time})
    assert state.spent.parts() == {"starting": 5, "training": 18, "saving": 2, "lost": 4}
