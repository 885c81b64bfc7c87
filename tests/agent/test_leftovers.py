"""A job that leaves its trainings running has failed. Its helpers are just ended."""

import pytest

TRAIN = "import time; time.sleep(60); open('model', 'w')"


def test_a_shell_script_that_does_not_wait_fails_and_names_its_trainings(project):
    project.write("a.py", TRAIN)
    project.write("pkg/b.py", TRAIN)
    project.write("job.sh", "python -u a.py --token=hush &\n(python -m pkg.b; true) &\nsleep 60 &")
    error = project.json("run", "--restarts=1", "job.sh", status=1)["error"]["message"]
    assert [name in error for name in ("a.py", "pkg.b", "wait", "sleep", "hush")] == [True] * 3 + [False] * 2


def test_only_the_trial_that_leaves_its_training_fails(project):
    project.write("a.py", TRAIN)
    project.write(
        "t.py",
        """
        import subprocess, sys
        def fit(x: int):
            subprocess.Popen([sys.executable, "a.py"] if x == 1 else ["sleep", "60"])
            return x
        """,
    )
    trials = project.json("sweep", "-j2", "t.py:fit", "x=1,2")["trials"]
    assert {trial["params"]["x"]: trial["status"] for trial in trials} == {1: "failed", 2: "succeeded"}


def test_helpers_are_just_ended(project):
    project.write("monitor.py", "import time\nopen('m', 'w')\nwhile True: time.sleep(1)")
    project.write("serve.py", "import socket\ns = socket.create_server(('127.0.0.1', 0))\nopen('s', 'w')\ns.accept()")
    project.write("tensorboard", "#!/usr/bin/env python\nwhile True: pass").chmod(0o755)
    project.write("killed.py", TRAIN)
    project.write(
        "t.py",
        """
        import multiprocessing, os, time
        from multiprocessing import resource_tracker
        resource_tracker.ensure_running()
        multiprocessing.get_context("fork").Process(target=time.sleep, args=[60]).start()
        while not (os.path.exists("m") and os.path.exists("s")): time.sleep(0.01)
        os._exit(0)
        """,
    )
    helpers = "python monitor.py & python serve.py & ./tensorboard & tail -f t.py & while sleep 1; do :; done &"
    project.write("job.sh", f"{helpers}\npython killed.py &\npython t.py\nkill $!")
    project.hostler("run", "job.sh")


@pytest.mark.slow
def test_a_real_tensorboard_and_a_data_loaders_workers_are_just_ended(project):
    project.write(
        "t.py",
        """
        import os, torch
        loader = torch.utils.data.DataLoader(range(99), num_workers=2, persistent_workers=True)
        next(iter(loader))
        os._exit(0)
        """,
    )
    project.write("job.sh", "python t.py\ntensorboard --logdir . --host 127.0.0.1 --port 0 &")
    project.hostler("run", "job.sh")
