"""A stop lets a save that has begun end first."""

import gzip
import json
import pickle
import signal

import pytest

from support import wait_for

# Pickling this takes a while, and so a signal would land in the middle of the save.
SLOW = """
import gzip, json, os, pickle, sys, time
class Slow(dict):
    def pause(self):
        open("saving", "w").close()
        time.sleep(float(os.environ.get("PAUSE", 0.6)))
    def __reduce__(self):
        self.pause()
        return int, (7,)
    def items(self):
        self.pause()
        return super().items()
state = ["x" * 200_000, Slow(a=1), "end"]
"""
PICKLING = SLOW + "while True:\n    with gzip.open('out', 'wb') as file: pickle.dump(state, file)"


def stop_while_saving(project, *words, number=signal.SIGTERM):
    launcher = project.start("run", "--name=a", *words)
    wait_for((project / "saving").exists)
    launcher.send_signal(number)
    assert launcher.wait(25) == 128 + number, launcher.stderr.read()
    assert project.json("show", "a")["status"] == "stopped"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("target", ["t.py", "job.sh"])
def test_a_pickle_is_complete_and_nothing_runs_after_it(project, target, number):
    project.write("t.py", PICKLING)
    project.write("job.sh", "python t.py\ntouch went-on")
    stop_while_saving(project, target, number=number)
    assert pickle.loads(gzip.decompress((project / "out").read_bytes()))[1:] == [7, "end"]
    assert not (project / "went-on").exists()


def test_a_save_is_complete_in_a_python_without_memfd_create(project):
    project.write("t.py", "import os\nvars(os).pop('memfd_create', None)" + PICKLING)
    stop_while_saving(project, "t.py")
    assert pickle.loads(gzip.decompress((project / "out").read_bytes()))[-1] == "end"


def test_a_save_on_another_thread_of_a_commands_process_is_complete(project):
    code = "from threading import Thread\nThread(target=json.dump, args=(state, open('out', 'w'))).start()\n"
    project.write("t.py", SLOW + code + "time.sleep(60)")
    stop_while_saving(project, "sh", "-c", "python t.py; true")
    assert json.loads((project / "out").read_text())[-1] == "end"


def test_the_grace_limits_a_save(project):
    project.write("t.py", PICKLING)
    project.env["PAUSE"] = "600"
    stop_while_saving(project, "--grace=0.3", "t.py")


@pytest.mark.slow
def test_a_save_outlasts_another_ranks_failure(project):
    failing = "if os.environ['RANK'] == '1':\n    while not os.path.exists('saving'): time.sleep(0.01)\n    1 / 0\n"
    project.write("t.py", SLOW + failing + "with open('out', 'wb') as file: pickle.dump(state, file)\ntime.sleep(60)")
    assert "ZeroDivisionError" in project.hostler("run", "-n2", "t.py", status=1, env={"PAUSE": "3.5"}).stderr
    assert pickle.loads((project / "out").read_bytes())[-1] == "end"


def test_the_wrapped_functions_can_be_pickled(project):
    project.write("t.py", "import json, pickle as p\nfor f in json.dump, p.dump: assert p.loads(p.dumps(f)) is f")
    project.hostler("run", "t.py")


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [[], pytest.param(["torchrun", "--nproc-per-node=1"], marks=pytest.mark.release)])
@pytest.mark.parametrize(
    ("setup", "save", "load"),
    [
        ("import torch; x = [torch.ones(2**20) for _ in range(32)]", "torch.save(x, 'o')", "torch.load('o')"),
        ("import numpy as np; x = np.ones((32, 2**19))", "np.savez('o', *x)", "np.load('o.npz')['arr_31']"),
        ("import joblib; x = list(range(10**5))", "joblib.dump(x, 'o')", "joblib.load('o')"),
        (
            "import torch, safetensors.torch as s; x = {'a': torch.ones(2**24)}",
            "s.save_file(x, 'o')",
            "s.load_file('o')",
        ),
        (
            "import keras; x = keras.Sequential([keras.Input([999]), keras.layers.Dense(999)])",
            "x.save('o.keras')",
            "keras.saving.load_model('o.keras')",
        ),
    ],
    ids=["torch", "numpy", "joblib", "safetensors", "keras"],
)
@pytest.mark.release_with("x.save('o.keras')")
def test_a_script_that_saves_all_the_time_leaves_a_complete_file(project, launcher, setup, save, load):
    project.write("t.py", f"{setup}\nwhile True:\n    {save}\n    open('saving', 'w').close()")
    stop_while_saving(project, *launcher, "t.py")
    project.python("-c", f"{setup}; {load}")
