import os
from pathlib import Path

import pytest

from support import REPOSITORY, require

# `.ci/horovod` builds it.
PYTHON = Path(os.environ.get("HOROVOD_ENVIRONMENT", REPOSITORY / ".venv-horovod")) / "bin/python"

ALL_REDUCE = """
    import os
    import tensorflow as tf

    def fit(strategy):
        total = strategy.allreduce(tf.constant(strategy.rank() + 1), op=strategy.Sum)
        patience = [os.environ[f"HOROVOD_STALL_{name}_TIME_SECONDS"] for name in ("CHECK", "SHUTDOWN")]
        return [strategy.__name__, strategy.local_rank(), strategy.cross_rank(), int(total), *patience]
"""


def test_without_horovod_the_error_says_how_to_install_it(project):
    project.write("train.py", "def fit(strategy):\n return strategy")
    assert "pip install horovod" in project.refuses("run", "-n2", "-s", "horovod", "train.py:fit")
    assert "single slot" in project.hostler("run", "-s", "horovod", "train.py:fit").stderr


@pytest.mark.slow
@pytest.mark.release
def test_an_all_reduce_across_hosts(project, on):
    require(str(PYTHON))
    ssh = on("ssh")
    project.write("train.py", ALL_REDUCE)
    words = ["--hosts=h1:2,h2", f"--python={PYTHON}", "-s", "horovod", "train.py:fit"]
    assert "has 127.0.1.1: in its /etc/hosts" in project.refuses("run", *words)
    for host in ssh.hosts:
        (ssh.folder / host / "hosts").write_text(f"{ssh.address(host)} {host}\n")
    results = project.json("run", *words, env={"HOROVOD_STALL_CHECK_TIME_SECONDS": "9"})["results"]
    assert results == [["horovod.tensorflow", *place, 6, "9", "60"] for place in ((0, 0), (1, 0), (0, 1))]


@pytest.mark.slow
@pytest.mark.release
def test_an_unmodified_script_on_this_machine(project):
    require(str(PYTHON))
    project.write(
        "train.py",
        """
        import tensorflow as tf, horovod.tensorflow as hvd

        hvd.init()
        print("mean", float(hvd.allreduce(tf.constant(float(hvd.rank())))))
        """,
    )
    words = ["-m", "hostler", "run", "-n2", "-s", "horovod", "train.py"]
    shown = project.hostler(*words, program=str(PYTHON), env={"PYTHONPATH": str(REPOSITORY / "src")})
    assert sorted(shown.stdout.splitlines()) == ["[0] mean 0.5", "[1] mean 0.5"]
