"""The frameworks' tensors come back from `hostler.checkpoint` as they were saved, sharded ones too."""

import pytest

pytestmark = pytest.mark.slow

PLAIN = """
    import io, pickle, sys, torch, jax, jax.numpy as jnp, numpy, hostler
    base = torch.arange(24.0).reshape(4, 6)
    tensors = {
        "base": base, "view": base[1:, ::2].t(), "half": base.bfloat16(), "flags": base > 3, "empty": torch.ones(0, 2),
        "scalar": torch.tensor(3), "sparse": base.to_sparse(), "conjugate": (base * 1j).conj(),
        "parameter": torch.nn.Parameter(base.clone()), "leaf": base.clone().requires_grad_(),
        "large": torch.rand(300_000), "larger": torch.rand(400_000), "expanded": torch.ones(1).expand(5),
    }
    arrays = {
        "plain": jnp.arange(300_000.0).reshape(3, -1), "half": jnp.ones(3, "bfloat16"), "scalar": jnp.int32(3),
        "weak": jnp.asarray(1.0), "flags": jnp.arange(3) > 1, "empty": jnp.ones((0, 2)),
    }
    fortran = numpy.asfortranarray(numpy.arange(60_000.0).reshape(200, 300))
    for background in (False, True):
        hostler.checkpoint((tensors, arrays, jax.random.key(7), fortran), background=background)
        restored = hostler.restore()
        with open(hostler.context().latest_checkpoint / "state.pickle", "rb") as file:
            assert b"hostler" not in (data := file.read())
        for back, back_arrays, key, back_fortran in (restored, pickle.loads(data)):
            for name, tensor in tensors.items():
                torch.testing.assert_close(back[name], tensor, rtol=0, atol=0, check_stride=name != "sparse")
                assert (type(back[name]), back[name].requires_grad) == (type(tensor), tensor.requires_grad)
            assert back["view"].untyped_storage().data_ptr() == back["base"].data_ptr()
            back["large"].resize_(500_000)
            for name, array in arrays.items():
                assert jax.typeof(back_arrays[name]) == jax.typeof(array) and (back_arrays[name] == array).all()
            assert key == jax.random.key(7) and (back_fortran == fortran).all()

    # A state from a GPU that this rank does not have.
    from hostler._core.worker.state import torch_tensors
    from hostler._core.worker.state.reducers import Buffers
    hostler.checkpoint(torch_tensors._bytes_of(base.untyped_storage(), torch.device("cuda", 3), Buffers()))
    assert hostler.restore().view(torch.float32).tolist() == base.flatten().tolist()
"""

FSDP = """
    import torch, hostler
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
    def fit(how: str = "fsdp", strategy=None):
        context = hostler.context()
        torch.manual_seed(context.restarts)
        model = torch.nn.Linear(3, 5 if how != "tp" else 8)
        if how == "tp":
            mesh = init_device_mesh("cpu", (context.world_size // 2, 2), mesh_dim_names=("dp", "tp"))
            fully_shard(parallelize_module(model, mesh["tp"], ColwiseParallel()), mesh=mesh["dp"])
        else:
            fully_shard(model)
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        def step():
            optimizer.zero_grad()
            model(torch.ones(2, 3)).pow(2).sum().backward()
            optimizer.step()
        if state := hostler.restore():
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
        else:
            step()
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            if how == "different":
                state = {f"stage{context.rank}": model.state_dict()}
            if how != "alone" or context.is_chief:
                hostler.checkpoint(state, 1, background=how == "tp")
        if how != "alone":
            step()
            hostler.log(weights=str(model.weight.full_tensor().round(decimals=5).tolist()))
            hostler.restore()
            torch.distributed.barrier()
            assert context.restarts
"""

JAX = """
    import jax, numpy, hostler
    from jax.sharding import NamedSharding, PartitionSpec
    def fit(strategy=None):
        whole = numpy.arange(24, dtype="float32").reshape(6, 4)
        sharding = NamedSharding(strategy, PartitionSpec("data"))
        if state := hostler.restore():
            assert state["array"].sharding == sharding
            return [shard.data.tolist() for shard in state["array"].addressable_shards]
        hostler.checkpoint({"array": jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)})
        assert not hostler.context().is_chief
"""


def test_plain_tensors_come_back_alike_and_need_no_hostler_to_be_read(project):
    project.write("a.py", PLAIN)
    project.hostler("run", "a.py")


@pytest.mark.parametrize(("how", "before", "after"), [("fsdp", 2, 3), ("tp", 4, 2)])
@pytest.mark.release_with("tp")
def test_sharded_weights_and_moments_come_back_on_another_number_of_workers(project, how, before, after):
    project.write("a.py", FSDP)
    project.hostler("run", "--name=a", "-n", before, "-s", "ddp", "a.py:fit", "--how", how, status=1)
    project.hostler("resume", "a", "-n", after)
    weights = [event["values"]["weights"] for event in project.events("a", "metrics")]
    assert weights == weights[:1] * (before + after)


@pytest.mark.parametrize(("how", "problem"), [("alone", "on every rank"), ("different", "different sharded tensors")])
def test_sharded_state_that_cannot_be_put_together_is_refused(project, how, problem):
    project.write("a.py", FSDP)
    assert problem in project.refuses("run", "--name=a", "-n2", "-s", "ddp", "a.py:fit", "--how", how)
    assert not list(project.path.glob("runs/a/checkpoints/0*"))


def test_a_sharded_jax_array_comes_back_on_another_number_of_workers(project):
    project.write("a.py", JAX)
    project.hostler("run", "--name=a", "-n2", "-s", "jax", "a.py:fit", status=1)
    rows = [[float(4 * row + column) for column in range(4)] for row in range(6)]
    assert project.json("resume", "a", "-n3")["results"] == [[rows[:2]], [rows[2:4]], [rows[4:]]]


def test_pytorchs_asynchronous_save_is_committed_only_when_it_is_done(project):
    project.write(
        "a.py",
        """
        import os, hostler, torch, torch.distributed.checkpoint as dcp
        def fit(strategy=None):
            for step in range(2):
                saving = hostler.checkpoint_folder(step)
                with saving as path:
                    saving.commit_after(dcp.async_save({"w": torch.full([2_000_000], step + 1)}, checkpoint_id=path))
            path, state = hostler.context().latest_checkpoint, {"w": torch.full([2_000_000], 0)}
            dcp.load(state, checkpoint_id=path)
            return state["w"].unique().tolist()
        """,
    )
    assert project.json("run", "-n2", "-s", "ddp", "a.py:fit")["results"] == [[2], [2]]
