import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hostler._core.errors import UsageError
from hostler._core.job.environment import NodeResources, ports_needed, worker_environments
from hostler._core.job.hardware import Gpu, Hardware
from hostler._core.job.job import Job
from hostler._core.job.outside_cluster import parse_tf_config
from hostler._core.job.plan import plan
from hostler._core.job.settings import Settings
from hostler._core.job.strategies import STRATEGIES, strategy_name
from hostler._core.job.target import Target
from hostler._core.job.variables import PER_WORKER

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def planned(gpus=0, **options):
    return plan(Job(Target("file", "train.py"), Settings(**options)), gpus)


def bound(made, gpus=0, threads=8, frameworks=(), inherited=None):
    hardware = Hardware("host", tuple(Gpu(f"GPU-{i}", (i,)) for i in range(gpus)), threads)
    placement = NodeResources(hardware, tuple(range(5000, 5000 + ports_needed(made.workers))), inherited or {})
    return worker_environments(made, [placement], frameworks, "run", 0)


@st.composite
def gangs(draw):
    """A plan that is not refused, its GPUs and threads, and its bindings."""
    strategy = STRATEGIES[draw(st.sampled_from(sorted(STRATEGIES.keys() - {"horovod"})))]
    gpus, threads = draw(st.integers(0, 8)), draw(st.integers(1, 64))
    most = 1 if strategy.package and not strategy.spans_processes else gpus or 12
    workers = draw(st.sampled_from([None, "auto"]) | st.integers(1, 12 if strategy.name == "off" else most))
    ps = draw(st.integers(1, 3)) if strategy.name == "parameter-server" else None
    made = planned(gpus, strategy=strategy.name, workers=workers, ps=ps)
    return (
        made,
        gpus,
        threads,
        bound(made, gpus, threads, draw(st.sets(st.sampled_from(["torch", "jax", "tensorflow"])))),
    )


@seeded
@given(gangs())
def test_ranks_count_from_a_chief_whose_end_is_awaited(gang):
    workers = gang[0].workers
    assert [worker.rank for worker in workers] == list(range(len(workers)))
    assert len({worker.label for worker in workers}) == len(workers)
    assert not workers[0].serves and any(worker.computes for worker in workers)


@seeded
@given(gangs())
def test_workers_of_one_template_differ_only_in_variables_that_no_import_reads(gang):
    shared = [{k: v for k, v in each.variables.items() if k not in PER_WORKER} for each in gang[3]]
    assert all(each == shared[0] for each in shared)


@seeded
@given(gangs())
def test_gpus_are_shared_only_when_there_are_too_few(gang):
    _, gpus, _, bindings = gang
    used = [
        each.variables["CUDA_VISIBLE_DEVICES"].split(",")[int(each.device.partition(":")[2])]
        for each in bindings
        if each.device != "cpu"
    ]
    computing = sum(each.worker.computes for each in bindings)
    assert used == [f"GPU-{index % gpus}" for index in range(computing if gpus else 0)]


@seeded
@given(gangs())
def test_threads_are_never_overbooked_beyond_one_a_worker(gang):
    _, _, threads, bindings = gang
    counts = [int(each.variables.get("OMP_NUM_THREADS", threads)) for each in bindings if each.worker.computes]
    assert min(counts) >= 1 and sum(counts) <= max(threads, len(counts))


@seeded
@given(gangs())
def test_tf_config_agrees_with_the_ranks_and_no_port_has_two_uses(gang):
    for each in gang[3]:
        if task := parse_tf_config(each.variables.get("TF_CONFIG")):
            assert (task.rank, task.world_size) == (int(each.variables["RANK"]), int(each.variables["WORLD_SIZE"]))
            addresses = [address for role in task.cluster.values() for address in role]
            addresses += [f"127.0.0.1:{each.variables['MASTER_PORT']}", each.variables.get("JAX_COORDINATOR_ADDRESS")]
            assert len(set(addresses)) == len(addresses)


def test_parameter_servers_follow_a_chief_and_fail_fast():
    bindings = bound(planned(strategy="parameter-server", workers=2, ps=2))
    assert [each.worker.label for each in bindings] == ["chief-0", "worker-0", "worker-1", "ps-0", "ps-1"]
    assert json.loads(bindings[4].variables["TF_CONFIG"])["task"] == {"type": "ps", "index": 1}
    assert bindings[0].variables["GRPC_FAIL_FAST"] == "use_caller"


def test_a_clouds_rank_is_not_taken_for_a_lone_workers():
    assert bound(planned(), inherited={"RANK": "3"})[0].variables["RANK"] == "0"
    assert "RANK" not in bound(planned())[0].variables


def test_horovod_on_one_slot_is_off_with_a_note():
    made = planned(strategy="horovod")
    assert made.job.settings.strategy == "off" and "single slot" in made.notes[0]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"ps": 1}, "--ps counts"),
        ({"strategy": "mirrored", "workers": 2}, "one process"),
        ({"strategy": "ddp", "strategy_scope": True}, "no scope"),
        ({"devices": ("0",), "num_gpus": 1}, "not both"),
    ],
)
def test_options_that_contradict_each_other_are_refused(options, problem):
    with pytest.raises(UsageError, match=problem):
        planned(**options)


@pytest.mark.parametrize("middle", ["", "experimental."])
@pytest.mark.parametrize("strategy", [each for each in STRATEGIES.values() if each.class_name], ids=lambda s: s.name)
def test_a_class_path_names_its_strategy(strategy, middle):
    assert strategy_name(f"tf.distribute.{middle}{strategy.class_name}") == strategy.name


def test_a_misspelt_strategy_gets_a_suggestion():
    with pytest.raises(UsageError, match="did you mean mirrored"):
        strategy_name("tf.distribute.MiroredStrategy")
