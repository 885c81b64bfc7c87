"""The commands in the README and the guides, as a reader types them, and the example that needs the hub."""

import contextlib
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from clusters.base import LocalCluster
from clusters.ssh import SshCluster
from docs.pages import PAGES, blocks
from docs.test_transcripts import check_transcript
from project.wheels import BARE_PYTHON, repack
from project.wheels import offline as without_an_index
from start.receiver import receiving_on
from support import REPOSITORY, wait_for

pytestmark = pytest.mark.slow

# These install Hostler, and CI has begun with them.
INSTALLING = ("scripts/", "pip install")
TORCHRUN_SCRIPT = """
    import torch.distributed as dist

    dist.init_process_group("gloo")
    dist.barrier()
    dist.destroy_process_group()
    """


@pytest.fixture
def offline(project):
    with contextlib.closing(LocalCluster()) as cluster:
        cluster.attach(project)
        yield


def at_home(command):
    """The reader's machines and engines are not here, so a command that names them is only planned."""
    command = re.sub(
        r"^hostler (run|sweep|do) (?=.*--(on|hosts|hostfile|tpu|via)\b)", r"hostler \1 --dry-run ", command
    )
    assert "--watch" not in command, "it would never end"
    return command


def follow(project, page, adapt=at_home):
    """Save each block that begins with a file's name, and give all of the commands to one shell."""
    commands = []
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", (REPOSITORY / page).read_text(), re.M | re.S):
        if language == "sh":
            commands += [adapt(line) for line in block.splitlines() if not line.startswith(INSTALLING)]
        elif named := re.match(r"# (\S+\.\w+)\n", block):
            commands.append(f"printf %s {shlex.quote(block)} > {named[1]}")
    project.write("browse", f'#!/bin/sh\necho "$1" >> {project / "opened"}').chmod(0o755)
    project.hostler("-exc", "\n".join(commands), program="sh", env={"BROWSER": str(project / "browse")})
    return [url.split("/")[-2] for url in (project / "opened").read_text().splitlines()]


@pytest.mark.release
def test_the_readme(project, offline):
    shutil.copytree(REPOSITORY / "examples", project / "examples")
    project.write("torchrun_script.py", TORCHRUN_SCRIPT)
    project.env["OMP_NUM_THREADS"] = "1"  # Beside other tests, threads that wait for each other are far slower.
    assert follow(project, "README.md") == ["tune"]
    assert [event["status"] for event in project.events("bert", "ended")] == ["stopped", "succeeded"]
    assert {run["status"] for run in project.json("ls")} == {"succeeded"}


@pytest.mark.release
def test_the_tutorial(project, offline):
    assert follow(project, "docs/guides/tutorial.md") == ["slow", "search", "first"]
    assert project.json("show", "fast")["result"] < project.json("show", "slow")["result"]
    assert [event["status"] for event in project.events("long", "ended")] == ["stopped", "succeeded"]
    assert "pruned" in {trial["status"] for trial in project.json("show", "search")["trials"]}
    assert project.json("show", "two", cwd=project / "stripes")["metrics"]["eval_accuracy"] > 0.9


@pytest.mark.release
def test_the_shared_box(project, driver):
    class Box(SshCluster):
        """It has two GPUs, a folder of wheels for its index, and a Python without our packages."""

        def variables_on(self, host):
            gpus = {"LD_LIBRARY_PATH": driver, "STAND_IN_GPUS": 2}
            path = {"PATH": f"{Path(BARE_PYTHON).parent}:{os.defpath}"}
            return super().variables_on(host) | gpus | path | without_an_index(self.folder / "wheels")

        def mounts(self):
            return [f"mount -t tmpfs none {path}" for path in (project.path, REPOSITORY / "src", sys.prefix)]

    with contextlib.closing(Box(None, count=1)) as box:
        repack(box.folder / "wheels", "numpy")
        box.start()
        box.attach(project)
        del project.env["CUDA_VISIBLE_DEVICES"]
        for block in blocks(PAGES["shared-box.md"], "text", "python"):
            project.write(block.split()[1], block)
        check_transcript(project, "shared-box.md")
        with receiving_on(box, "h1") as (port, messages):
            url = f"json://127.0.0.1:{port}"
            opened = follow(project, "docs/guides/shared-box.md", lambda line: re.sub(r"ntfy://\S+", url, line))
            assert wait_for(lambda: [each["title"] for each in messages()][1:]) == ["longer succeeded"]
    project.prefix = []
    assert opened == ["rates"]
    best = project.json("show", "rates")["best"]
    assert best["params"] == {"lr": 0.03}
    assert {event["devices"] for event in project.events("rates", "trial-started")} == {"0", "1"}
    assert "step=399" in (project / "runs/longer/logs/worker-0.log").read_text()


def test_the_week(project, offline):
    assert follow(project, "docs/guides/week.md") == ["reports"]
    baseline, thursday, again = (project.json("show", name)["metrics"] for name in ("baseline", "thursday", "again"))
    assert baseline == again != thursday
    assert [
        each["path"] for each in project.json("diff", "baseline", "thursday")["code"] if each["path"].endswith(".py")
    ] == ["train.py"]
    assert [group["n"] for group in project.json("ls", "--where=tag=seeds", "--group-by=lr,degree")] == [3, 3]


def test_the_paper_and_all_that_it_prints(project, offline):
    assert follow(project, "docs/guides/paper.md") == ["ablation"]
    table, verdict = blocks(PAGES["paper.md"], "text")[:2]
    assert project.hostler("table", "ablation").stdout == table
    assert project.hostler("diff", "before", "after").stdout.endswith(verdict)
    assert (project / "figure.pdf").read_bytes().startswith(b"%PDF") and r"\toprule" in (
        project / "table.tex"
    ).read_text()


@pytest.mark.release
@pytest.mark.xdist_group("slurm")
def test_the_slurm_guide(project, on):
    slurm = on("slurm")
    shutil.copytree(REPOSITORY / "examples", project / "examples")
    project.hostler("-exc", "".join(blocks(PAGES["slurm.md"], "sh")), program="sh")
    assert len(project.json("show", "wide")["results"]) == 4
    assert (project.json("show", "long")["counts"], slurm.jobs()) == ({"succeeded": 8}, {})


@pytest.mark.release
def test_a_model_from_the_hub_is_fine_tuned_on_two_workers(project):
    shutil.copy(REPOSITORY / "examples/finetune_transformers.py", project / "tune.py")
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1"}
    first, second = project.json("run", "--name=a", "-n2", "-s", "ddp", "tune.py:fit", "--epochs=1", env=quiet)[
        "results"
    ]
    assert first == second > 0.5  # There are five labels.
    assert (project / "runs/a/model/model.safetensors").exists()
