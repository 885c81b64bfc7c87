import json
import sys

import pytest

from support import HOSTLER

pytestmark = pytest.mark.slow

ALL_REDUCE = """
    import os, torch, hostler

    def fit(fails: bool = False):
        context = hostler.context()
        total = torch.tensor([context.rank + 1])
        torch.distributed.all_reduce(total)
        assert not (fails and context.rank == 1), "the cause"
        return [os.environ.get("OMPI_COMM_WORLD_RANK"), context.local_rank, int(total)]

    if __name__ == "__main__":
        hostler.main(fit)
"""
MPIRUN = ("--oversubscribe", "--bind-to", "none", "-n")


def test_without_hosts_it_uses_those_that_mpirun_knows(project, on):
    on("mpi")
    project.write("train.py", ALL_REDUCE)
    assert project.json("run", "--on=mpi", "-n2", "-s", "ddp", "train.py:fit")["results"] == [
        [None, 0, 3],
        [None, 1, 3],
    ]


def test_only_mpirun_has_a_temporary_folder_of_its_own(project, on):
    on("mpi")
    project.write(
        "train.py",
        """
        import os, psutil

        def fit():
            (mpirun,) = [each for each in psutil.Process().parents() if each.name() == "mpirun"]
            return [mpirun.environ()["TMPDIR"], os.environ["TMPDIR"]]
        """,
    )
    (usual := project / "tmp").mkdir()
    of_mpirun, of_worker = project.json("run", "--on=mpi", "train.py:fit", env={"TMPDIR": str(usual)})["result"]
    assert of_mpirun.startswith(f"{usual}/mpirun-")
    assert of_worker == str(usual)
    assert list(usual.glob("*mpi*")) == []


def test_under_a_users_own_mpirun_the_ranks_are_its_own(project, on):
    on("mpi")
    project.write("train.py", ALL_REDUCE)
    shown = project.hostler(*MPIRUN, 3, HOSTLER, "run", "--json", "-s", "ddp", "train.py:fit", program="mpirun")
    assert json.loads(shown.stdout)["results"] == [["0", 0, 6], ["1", 1, 6], ["2", 2, 6]]
    assert len(list(project.path.glob("runs/[!.]*"))) == 1
    failed = project.hostler(*MPIRUN, 2, sys.executable, "train.py", "-s", "ddp", "--fails", program="mpirun", status=1)
    assert "the first failure was rank 1" in failed.stderr


def test_plain_python_under_mpirun_knows_its_rank(project, on):
    on("mpi")
    code = "import hostler; c = hostler.context(); print(f'{c.rank}/{c.world_size}:{c.is_chief}')"
    shown = project.hostler(*MPIRUN, 2, sys.executable, "-c", code, program="mpirun")
    assert sorted(shown.stdout.split()) == ["0/2:True", "1/2:False"]


def test_mpich_carries_the_code_and_a_checkpoint_that_are_larger_than_a_pipe(project, on):
    cluster = on("mpich")
    project.write(
        "train.py",
        """
        import os, random, hostler

        def fit():
            context, state = hostler.context(), random.Random(0).randbytes(8_000_000)
            if not context.restarts:
                hostler.checkpoint(state)
                assert not context.is_chief
                return None
            leaked = [name for name in os.environ if name.startswith(("PMI_", "MPI_LOCAL", "PRIVATE"))]
            return [os.uname().nodename, hostler.restore() == state, leaked]
        """,
    )
    shown = project.json("run", *cluster.options, "--restarts=1", "train.py:fit", env={"PRIVATE": "1"})
    assert shown["results"] == [["h1", True, []], ["h2", True, []]]
    assert "python9" in project.hostler("run", *cluster.options, "--python=python9", "train.py:fit", status=2).stderr


def test_under_a_users_own_mpich_the_ranks_are_its_own(project, on):
    on("mpich")
    project.write(
        "train.py", "import os, hostler\ndef fit():\n return [os.environ['PMI_RANK'], hostler.context().rank]"
    )
    shown = project.hostler("-n", 2, HOSTLER, "run", "--json", "train.py:fit", program="mpirun")
    assert json.loads(shown.stdout)["results"] == [["0", 0], ["1", 1]]


@pytest.mark.parametrize("kind", ["mpi", "mpich"])
def test_more_nodes_than_mpirun_knows_are_refused(project, on, kind):
    on(kind)
    project.write("train.py", "")
    assert "--nodes 2, but mpirun knows only" in project.refuses("run", "--on=mpi", "--nodes=2", "train.py")
