"""CPU quotas and AMD's GPUs, from trees of files as the kernel lays them out; and how CPUs are shared."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler._core.job.environment import NodeResources, ports_needed, worker_environments
from hostler._core.job.hardware import AMD_VARIABLE, APPLE_GPU, Gpu, Hardware, share_cpus
from hostler._core.job.job import Job
from hostler._core.job.plan import plan
from hostler._core.job.target import Target
from hostler._core.machine.devices import cpu_quota, find_hardware

VERSION_1 = "sys/fs/cgroup/cpu,cpuacct"


def environments(hardware, workers, frameworks=("torch",)):
    planned = plan(Job(Target("file", "a.py")).with_settings(workers=workers), len(hardware.gpus))
    node = NodeResources(hardware, tuple(range(ports_needed(planned.workers))), {})
    return worker_environments(planned, [node], frameworks, "a", 0)


@pytest.mark.parametrize(
    ("own", "files", "quota"),
    [
        ("0::/", {"sys/fs/cgroup/cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"sys/fs/cgroup/a/b/cpu.max": "max 100000", "sys/fs/cgroup/a/cpu.max": "200000 100000"}, 2),
        ("0::/a", {"sys/fs/cgroup/a/cpu.max": "max 100000"}, None),
        (
            "5:memory:/x\n4:cpu,cpuacct:/docker/abc",
            {f"{VERSION_1}/cpu.cfs_quota_us": "50000", f"{VERSION_1}/cpu.cfs_period_us": "100000"},
            1,
        ),
        ("4:cpu,cpuacct:/", {f"{VERSION_1}/cpu.cfs_quota_us": "-1", f"{VERSION_1}/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_the_lowest_quota_of_either_version_of_cgroups_counts(project, own, files, quota):
    for name, text in {"proc/self/cgroup": own, **files}.items():
        project.write(name, f"{text}\n")
    assert cpu_quota({}, project.path) == quota


@pytest.mark.parametrize(
    ("variables", "names"),
    [({}, ["0", "1"]), ({"ROCR_VISIBLE_DEVICES": "1"}, ["0"]), ({AMD_VARIABLE: "1"}, ["1"])],
)
def test_amd_gpus_are_found_and_assigned(project, variables, names):
    if find_hardware({}).gpus:
        pytest.skip("this machine's own GPUs come first")
    for node, (cores, minor) in enumerate([(0, 0), (440, 128), (440, 129), (440, 130)]):
        text = f"cpu_cores_count 0\nsimd_count {cores}\ndrm_render_minor {minor}\n"
        project.write(f"sys/class/kfd/kfd/topology/nodes/{node}/properties", text)
    for name in ("kfd", "dri/renderD128", "dri/renderD129"):  # The third is not given to this container.
        project.write(f"dev/{name}", "")
    hardware = find_hardware(variables, project.path)
    assert [each.variables[AMD_VARIABLE] for each in environments(hardware, len(names), ["jax"])] == names


def test_apples_gpu_goes_to_a_lone_pytorch_worker():
    mac = Hardware("mac", (), 8, other_device=APPLE_GPU)
    devices = [
        [each.device for each in environments(mac, *job)] for job in ((1, ["torch"]), (2, ["torch"]), (1, ["jax"]))
    ]
    assert devices == [["mps"], ["cpu", "cpu"], ["cpu"]]


def test_threads_fit_the_cpus_that_a_worker_is_pinned_to():
    gpus = tuple(Gpu(str(index), tuple(range(index // 2 * 32, index // 2 * 32 + 32))) for index in range(8))
    pinned = environments(Hardware("h", gpus, 256), 2)
    assert [(each.cpus, each.variables["OMP_NUM_THREADS"]) for each in pinned] == [(tuple(range(32)), "16")] * 2
    starved = environments(Hardware("h", (Gpu("0", (3,)), Gpu("1", (3,))), 16), 2)
    assert [(each.cpus, each.variables["OMP_NUM_THREADS"]) for each in starved] == [((), "8")] * 2


@given(st.lists(st.integers(0, 3), min_size=1, max_size=16), st.integers(1, 64))
def test_pinning_neither_starves_a_process_nor_overloads_its_cpus(sockets, size):
    gpus = [Gpu(str(index), tuple(range(each * size, (each + 1) * size))) for index, each in enumerate(sockets)]
    for socket, (cpus, threads) in zip(sockets, share_cpus(gpus, 4 * size), strict=True):
        assert threads >= min(4 * size // len(gpus), 4)
        assert not cpus or threads == 1 or threads * sockets.count(socket) <= len(cpus)
