"""A function that starts processes works as it does under plain Python."""

import json

import pytest

POOLS = """
    import dataclasses, multiprocessing, os
    from concurrent.futures import ProcessPoolExecutor

    @dataclasses.dataclass
    class Item:
        value: int

    class Scale:  # Only an argument leads to it.
        def __call__(self, item):
            return Item(3 * item.value)

    def double(item):
        return Item(2 * item.value)

    def fit(last=double):
        items = [Item(1), Item(2)]
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            items = pool.map(double, items)
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
            items = list(pool.map(last, items))
        assert all(type(item) is Item for item in items)
        return [item.value for item in items]
"""


def test_spawned_processes_find_the_classes_of_a_script_that_calls_run(project):
    # Without a guard for `__main__`, so a process that imported the script would start another run.
    project.write("a.py", POOLS + "\n    import hostler\n    print(hostler.run(fit, {'last': Scale()}).result)")
    assert project.python("a.py").stdout.splitlines()[-1] == "[6, 12]"
    assert len(project.json("ls")) == 1


@pytest.mark.parametrize("file", ["train.v2.py", "os.py", "train.ipynb"])
def test_spawned_processes_find_the_classes_of_a_file_that_cannot_be_imported(project, file):
    source = project.write("source.txt", POOLS).read_text()
    cell = {"cell_type": "code", "source": source}
    project.write(file, json.dumps({"nbformat": 4, "cells": [cell]}) if file.endswith("ipynb") else source)
    assert project.json("run", f"{file}:fit")["result"] == [4, 8]


TORCH = """
    import hostler, joblib, torch

    class Numbers(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return index + 1

    def write(rank, data):
        open("spawned", "w").write(str(data[1]))

    def fit():
        torch.multiprocessing.spawn(write, (Numbers(),))
        loader = torch.utils.data.DataLoader(Numbers(), num_workers=1, multiprocessing_context="spawn")
        return [int(each) for each in loader], joblib.Parallel(2)(joblib.delayed(len)(Numbers()) for _ in "ab")

    if __name__ == "__main__":
        print(hostler.run(fit).result)
"""


@pytest.mark.slow
@pytest.mark.release
def test_loaders_torchs_spawn_and_joblib_find_a_scripts_classes(project):
    pytest.importorskip("joblib")
    project.write("a.py", TORCH)
    assert project.python("a.py").stdout.splitlines()[-1] == "([1, 2], [2, 2])"
    assert (project / "spawned").read_text() == "2"


LIGHTNING = """
    import hostler, torch
    import lightning.pytorch as L

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, x, _):
            return -self.weight * x.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0)

    def fit(scale: float = 1.0):
        trainer = L.Trainer(accelerator="cpu", devices=2, max_epochs=1, logger=False, enable_progress_bar=False)
        trainer.fit(model := Model(), torch.utils.data.DataLoader(scale * torch.tensor([1.0, 3.0])))
        hostler.log(weight=model.weight.item(), rank=trainer.global_rank)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "start",
    [
        "",
        pytest.param("hostler.run(fit, {'scale': 5}, name='a')", marks=pytest.mark.release),
        pytest.param("hostler.main(fit)", marks=pytest.mark.release),
    ],
)
def test_lightning_starts_its_own_ranks_within_a_function(project, start):
    hidden = project.write("site-packages/tensorflow.py", "raise ModuleNotFoundError(name='tensorflow')")
    project.env["PYTHONPATH"] = str(hidden.parent)
    project.write("t.py", f"{LIGHTNING}\n    {start}")
    if start:
        project.python("t.py", "--name=a", "--scale=5")
    else:
        project.hostler("run", "--name=a", "t.py:fit", "--scale=5")
    [run] = project.json("ls")
    assert (run["metrics"]["weight"], run["metrics"]["rank"]) == (10, 0)  # The mean of both ranks' gradients.
