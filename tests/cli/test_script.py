import json
import signal

import pytest

import hostler
from support import wait_for

SCRIPT = """
    import hostler
    def fit(lr: float = 0.1, name: str = "", layers: list[int] = [], strategy=None):
        "Fit a line."
        return [lr, name, layers, hostler.context().world_size, hostler.context().seed]
    if __name__ == "__main__":
        hostler.main(fit)
"""


@pytest.mark.parametrize("program", [["train.py"], ["-m", "train"]])
def test_a_script_launches_itself_and_its_own_parameters_win(project, program):
    project.write("train.py", SCRIPT)
    words = ["--name", "mine", "--layers", "1", "2", "-n", "2", "--hostler-name=a", "--random_seed", "7", "--lr", "-1"]
    summary = json.loads(project.python(*program, *words, "--json", "--strategy", "off").stdout)
    assert (summary["name"], summary["results"]) == ("a", [[-1.0, "mine", [1, 2], 2, 7]] * 2)


def test_kwargs_gets_the_flags_that_are_not_the_launchers(project):
    project.write("train.py", "import hostler\ndef fit(**more): return more\nhostler.main(fit)")
    arguments = ["--json", "--seed=1", "--tag=a", "--no-pin-cpus", "--depth=2", "--", "--tag=b"]
    summary = json.loads(project.python("train.py", *arguments).stdout)
    assert summary["result"] == {"depth": "2", "tag": "b"}
    assert hostler.Run(summary["name"], project / "runs").tags == ["a"]


def test_under_the_launcher_it_launches_nothing_more(project):
    project.write("train.py", SCRIPT)
    assert project.json("run", "-n", "2", "train.py", "--lr", "3")["result"] == [3.0, "", [], 2, None]
    assert len(project.json("ls")) == 1


def test_horovod_on_one_slot_is_off_with_a_note(project):
    project.write("train.py", SCRIPT)
    err = project.python("train.py", "--distribution_strategy", "Horovod", "--verbose").stderr
    assert "single slot, so the strategy is off" in err
    assert "rank 0 is process" in err


def test_help_version_and_typos_start_nothing(project):
    project.write("train.py", SCRIPT)
    text = project.python("train.py", "--help").stdout
    assert all(part in text for part in ("Fit a line.", "--lr float", "--workers"))
    assert hostler.__version__ in project.python("train.py", "-v").stdout
    assert "did you mean --workers" in project.python("train.py", "--wrokers", "2", status=2).stderr
    assert "is not a number" in project.python("train.py", "--lr", "x", status=2).stderr
    assert not (project / "runs").exists()


def test_it_works_without_a_script_file(project):
    code = "import hostler; hostler.main(lambda k=1: k * 2, ['--k', '4', '--json'], workers=2)"
    assert json.loads(project.python("-c", code).stdout)["results"] == [8, 8]


def test_under_plain_python_the_calls_work_as_for_one_process(project):
    project.write(
        "a.py",
        """
        import time, hostler
        context = hostler.context()
        assert (context.rank, context.world_size, context.is_chief, context.latest_checkpoint) == (0, 1, True, None)
        assert hostler.restore() is None
        hostler.checkpoint({"a": 1}, step=0)
        with hostler.checkpoint_folder(1) as path:
            (path / "weights").touch()
        assert hostler.restore() == {"a": 1}
        assert (context.latest_checkpoint / "weights").exists()
        while not hostler.should_stop():
            open("ready", "w")
            time.sleep(0.01)
        hostler.log(loss=0.5)
        """,
    )
    process = project.start("a.py", program="python")
    wait_for((project / "ready").exists)
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 0
    summary = project.json("show", project.json("ls")[0]["name"])
    assert (summary["status"], summary["metrics"]) == ("stopped", {"loss": 0.5})
