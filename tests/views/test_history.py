"""`history()` and the curves: which values a run has after its restarts, and in which stages."""

import hostler


def test_a_trials_printed_metric_is_in_its_history(project):
    project.write(
        "a.py", "import sys\nfor step in (1, 2, 4):\n    print('loss:', float(sys.argv[-1].split('=')[-1]) / step)\n"
    )
    project.hostler("sweep", "--name=s", "--metric=loss", "a.py", "x=choice(8)")
    assert [row["loss"] for row in hostler.Run(project / "runs/s/0000").history()] == [8, 4, 2]
