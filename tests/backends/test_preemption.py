"""Training code that is preempted, in each back end's own way, saves the step that it has reached."""

import pytest

from clusters.counting import wait_until_counting
from support import wait_for

pytestmark = pytest.mark.slow

DATA = """
    import time, torch

    class Slow(torch.utils.data.Dataset):
        def __len__(self):
            return 100_000

        def __getitem__(self, index):
            time.sleep(0.02)
            return {"x": torch.ones(1)}

    loader = torch.utils.data.DataLoader(Slow(), num_workers=1)
"""
PROGRAMS = {
    "loader": """
        import hostler
        from data import loader

        for step, _ in enumerate(loader):
            hostler.log(step=step, processes=1)
            if hostler.should_stop():
                hostler.checkpoint(step, step)
                break
    """,
    "lightning": """
        import lightning, torch
        from data import loader

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)

            def training_step(self, batch):
                self.log("processes", self.trainer.world_size)
                return self.layer(batch["x"]).sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.01)

        options = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        lightning.Trainer(accelerator="cpu", devices=2, log_every_n_steps=1, **options).fit(Model(), loader)
    """,
    "trainer": """
        import torch, transformers
        from data import Slow

        class Model(torch.nn.Linear):
            def forward(self, x):
                return {"loss": super().forward(x).sum()}

        options = {"use_cpu": True, "disable_tqdm": True, "report_to": "none", "save_strategy": "no"}
        arguments = transformers.TrainingArguments("out", logging_steps=1, dataloader_num_workers=1, **options)
        transformers.Trainer(Model(1, 1), arguments, train_dataset=Slow()).train()
    """,
}
ONE_WORKER = {"local": [], "ssh": ["--hosts=h1"], "mpi": ["--on=mpi", "--hosts=h1"]}


def preempt(kind, cluster, command):
    if kind == "slurm":
        cluster.run("home", "sbatch", "-p", "urgent", "-N2", "--exclusive", "-o/dev/null", "--wrap=true")
    elif kind == "kubernetes":
        cluster.evict(cluster.running_pod(0))
    elif kind == "vertex":
        cluster.befall("preempted")
    else:
        command.terminate()


# Every change is tested with one program on each real back end, and with Trainer on one.
@pytest.mark.parametrize(
    ("kind", "program"),
    [
        pytest.param(kind, program, marks=() if program == "loader" or kind == "local" else pytest.mark.release)
        for kind in ("local", "ssh", "mpi", "slurm", "ray", "kubernetes", "vertex")
        for program in PROGRAMS
    ],
)
@pytest.mark.release_with("lightning", "kubernetes", "vertex")
def test_it_saves_where_it_was(project, on, kind, program):
    cluster = on(kind)
    project.write("data.py", DATA)
    project.write("train.py", PROGRAMS[program])
    options = [*ONE_WORKER.get(kind, [f"--on={kind}"]), "--env=HF_HUB_OFFLINE=1", "--env=OMP_NUM_THREADS=1"]
    options += [f"--artifacts={cluster.bucket()}"] if kind == "vertex" else []
    command = project.start("run", "--name=a", *options, "train.py")
    wait_until_counting(project)
    preempt(kind, cluster, command)
    wait_for(lambda: project.events("a", "ended"), 120)
    project.hostler("stop", "a", status=None)  # A scheduler would start it again.
    said = command.communicate(timeout=120)
    events = project.events("a")
    events = events[: [event["event"] for event in events].index("ended")]
    assert [event for event in events if event["event"] == "failure"] == [], said
    last = [event for event in events if event["event"] == "metrics"][-1]
    [saved] = [event["step"] for event in events if event["event"] == "checkpoint"]
    assert saved >= last["step"] and last["values"].get("processes") == {"loader": 1, "lightning": 2}.get(program)
    assert list(project.path.glob(f"runs/a/*checkpoints/**/*step*{saved}*/*"))
