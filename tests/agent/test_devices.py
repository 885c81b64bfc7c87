"""Which GPU, CPUs and settings each worker gets, with the real pynvml over a stand-in driver library."""

import json
import os
import sys

import pytest

from hostler._core.machine.devices import find_hardware

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVML and CPU affinity are Linux's")

REPORT = """
    import os, hostler

    def report():
        return {"device": hostler.context().device, "cpus": sorted(os.sched_getaffinity(0)), **os.environ}
    """
THREAD_COUNTS = ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "PJRT_NPROC")


@pytest.fixture
def host(project, driver):
    """A project on a machine with three GPUs."""
    project.env |= {"LD_LIBRARY_PATH": str(driver), "STAND_IN_GPUS": "3"}
    for name in ("CUDA_VISIBLE_DEVICES", *THREAD_COUNTS):
        project.env.pop(name, None)
    project.write("look.py", REPORT)
    return project


def workers(host, *options, **env):
    return host.json("run", *options, "look.py:report", env=env)["results"]


def places(reports):
    return [(each["device"], each.get("CUDA_VISIBLE_DEVICES")) for each in reports]


def test_auto_gives_each_gpu_a_worker_that_can_index_them_all_by_local_rank(host):
    reports = workers(host, "-n", "auto")
    assert places(reports) == [(f"cuda:{rank}", "0,1,2") for rank in range(3)]
    assert reports[0]["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"


@pytest.mark.parametrize(
    ("inherited", "expected"),
    [
        ("2,5", [("cuda:0", "2,5"), ("cuda:1", "2,5")]),
        ("GPU-1abc-def", [("cuda:0", "GPU-1abc-def")]),
        ("MIG-a, MIG-GPU-b/1/0", [("cuda:0", "MIG-a"), ("cuda:0", "MIG-GPU-b/1/0")]),
        ("1,-1,2", [("cuda:0", "1")]),
        ("", [("cpu", "")]),
        ("NoDevFiles", [("cpu", "NoDevFiles")]),
    ],
)
def test_inherited_devices_are_trusted_as_cuda_reads_them(host, inherited, expected):
    assert places(workers(host, "-n", "auto", CUDA_VISIBLE_DEVICES=inherited)) == expected


def test_without_a_driver_there_are_only_the_inherited_gpus(host):
    assert places(workers(host, "-n", "auto", STAND_IN_GPUS="-1")) == [("cpu", None)]
    assert places(workers(host, STAND_IN_GPUS="-1", CUDA_VISIBLE_DEVICES="GPU-x")) == [("cuda:0", "GPU-x")]


def test_a_lost_gpu_is_left_out(host):
    assert places(workers(host, STAND_IN_LOST="1")) == [("cuda:0", "0,2")]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (("--devices", "2,0"), [("cuda:0", "2,0"), ("cuda:1", "2,0")]),
        (("--num-gpus", 1), [("cuda:0", "0")]),
        (("--num-gpus", 0), [("cpu", "")]),
    ],
)
def test_options_choose_among_the_gpus(host, options, expected):
    assert places(workers(host, "-n", "auto", *options)) == expected


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        (("--devices", "7"), "only GPUs 0, 1, 2 can be seen"),
        (("--devices", "1,1"), "twice"),
        (("--num-gpus", 4), "asks for 4"),
        (("-n", 4, "-s", "ddp"), "a GPU for each"),
    ],
)
def test_gpus_that_are_not_there_are_refused(host, options, problem):
    assert problem in host.refuses("run", *options, "look.py:report")


def test_a_framework_that_would_grab_every_gpu_sees_only_its_own(host):
    host.write("look.py", f"{REPORT}if False: import jax")
    assert places(workers(host, "-n", 2, "--cold")) == [("gpu:0", "0"), ("gpu:0", "1")]
    assert places(workers(host)) == [("gpu:0", "0,1,2")]


def test_pytorch_beside_jax_hides_the_other_gpus_unless_it_is_the_one_that_trains(host):
    host.write("look.py", f"{REPORT}if False: import jax, torch")
    assert [seen for _, seen in places(workers(host, "-n", 2, "--cold"))] == ["0", "1"]
    host.write("look.py", f"{REPORT}if False: import jax, torch; torch.distributed.init_process_group()")
    assert places(workers(host, "-n", 2, "--cold")) == [("cuda:0", "0,1,2"), ("cuda:1", "0,1,2")]


def test_each_mig_instance_gets_a_worker_that_sees_it_as_its_first_device(host):
    reports = workers(host, "-n", "auto", STAND_IN_GPUS="1", STAND_IN_MIG="0")
    assert places(reports) == [("cuda:0", "MIG-100"), ("cuda:0", "MIG-102")]
    assert [each["LOCAL_RANK"] for each in reports] == ["0", "0"]


def test_the_first_line_names_the_devices(host):
    def first_line(*words):
        return host.hostler(*words, "look.py:report", *["x=1,2"] * ("sweep" in words), status=None).stderr.splitlines()[
            0
        ]

    assert ": 2 workers on GPUs 2, 0," in first_line("run", "-n2", "--devices=2,0,1")
    assert ": 1 worker on CPUs," in first_line("run", "--num-gpus=0")
    assert "3 at a time on GPUs 0, 1, 2," in first_line("sweep")


def test_missing_gpus_are_refused_with_the_drivers_reason(host):
    assert "NVML says: Driver Not Loaded" in host.refuses("run", "--num-gpus=1", "look.py", env={"STAND_IN_GPUS": "-1"})
    assert "of GPU 1: GPU is lost" in host.refuses("run", "--num-gpus=3", "look.py", env={"STAND_IN_LOST": "1"})


def test_the_gpu_that_is_used_is_the_one_that_nvml_has_by_that_number(host):
    host.write("a.py", "from hostler._core.frameworks.self_test.on_cuda import numbering")
    mixed_cards = {"CUDA_VISIBLE_DEVICES": "0", "STAND_IN_LAST_IS_FASTEST": "1"}
    [by_nvml], [by_cuda] = host.json("run", "a.py:numbering", env=mixed_cards)["result"]
    assert by_cuda.startswith(by_nvml)


def test_whole_gpus_are_kept_apart_from_mig_instances_which_collectives_cannot_use(host):
    reports = workers(host, "-n", "auto", STAND_IN_MIG="0")
    assert places(reports)[2:] == [("cuda:0", "1,2"), ("cuda:1", "1,2")]
    assert [each["LOCAL_RANK"] for each in reports] == ["0", "0", "0", "1"]
    host.env["STAND_IN_MIG"] = "0"
    assert "MIG" not in host.hostler("run", "--dry-run", "-s", "ddp", "look.py:report").stdout
    assert "cannot join MIG" in host.refuses("run", "-s", "ddp", "look.py:report", env={"STAND_IN_GPUS": "1"})


def test_gpus_per_node_counts_on_a_back_end_that_cannot_ask_for_any(host):
    assert "no GPU is visible" in host.refuses("run", "--gpus-per-node=2", "look.py", env={"STAND_IN_GPUS": "-1"})
    assert places(workers(host, "--gpus-per-node=2", "--queue")) == [("cuda:0", "0,1")]


def test_a_gpu_without_a_figure_for_its_memory_still_has_its_utilization(host):
    code = "from hostler._core.machine.usage import gpu_percents; print(gpu_percents(['0']))"
    assert host.python("-c", code, env={"STAND_IN_UNIFIED": "1", "STAND_IN_BUSY": "70"}).stdout == "{'0': 70}\n"


def test_amds_graphics_turn_warm_starts_off_only_where_they_are_the_gpus(host):
    host.write("root/dev/kfd", "")
    host.write("root/dev/dri/renderD128", "")
    host.write("root/sys/class/kfd/kfd/topology/nodes/1/properties", "simd_count 4\ndrm_render_minor 128")
    code = (
        "import pathlib; from hostler._core.machine.devices import *;"
        "print(host_cold_reason(find_hardware({}, pathlib.Path('root'))))"
    )
    assert host.python("-c", code).stdout == "None\n"
    assert "ROCm" in host.python("-c", code, env={"STAND_IN_GPUS": "-1"}).stdout


STARTS_CUDA = "import ctypes\nstatus = ctypes.CDLL('libcuda.so.1').cuInit(0)\n"


def test_a_preloaded_module_that_starts_cuda_leads_to_a_cold_start(host):
    host.write("kernels.py", STARTS_CUDA)
    host.write("a.py", f"{STARTS_CUDA}def fit():\n    return status")
    assert host.json("run", "--name=a", "--preload=kernels", "a.py:fit", env={"PYTHONPATH": "."})["result"] == 0
    assert "started CUDA" in host.events("a", "worker-mode")[0]["reason"]


@pytest.mark.slow
def test_a_sweep_stays_warm_without_a_late_import_that_starts_cuda(host):
    host.write("site-packages/bitsandbytes.py", STARTS_CUDA)
    host.write("site-packages/peft/__init__.py", "def load():\n    from peft import first, quantized, last")
    for name, text in {"first": "", "quantized": "import bitsandbytes", "last": ""}.items():
        host.write(f"site-packages/peft/{name}.py", text)
    host.write(
        "a.py",
        """
        import sys, peft
        def fit(x):
            preloaded = [name for name in ("first", "quantized", "last") if f"peft.{name}" in sys.modules]
            peft.load()
            return [preloaded, sys.modules["bitsandbytes"].status]
        """,
    )
    env = {"PYTHONPATH": str(host / "site-packages")}
    host.hostler("sweep", "--name=s", "-j1", "--no-integrations", "a.py:fit", "x=1,2,3", env=env)
    assert host.json("show", "s/0002")["result"] == [["first", "last"], 0]
    assert host.events("s/0002", "worker-mode")[-1]["warm"]


def test_nccl_is_set_up_as_torchrun_and_its_own_files_have_it(host):
    names = "NCCL_SOCKET_IFNAME", "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    assert list(map(workers(host, "-n2")[0].get, names)) == ["lo", "1"]
    own = {"NCCL_CONF_FILE": str(host.write("nccl.conf", "# Ours.\nNCCL_SOCKET_IFNAME=ib0")), names[1]: "3"}
    assert list(map(workers(host, "-n2", **own)[0].get, names)) == [None, "3"]


def test_a_lone_worker_keeps_to_the_cpus_that_it_may_use(host):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two CPUs")
    assert workers(host, HOSTLER_NODE_CPUS="1")[0]["OMP_NUM_THREADS"] == "1"


def test_a_worker_runs_on_the_cpus_near_its_gpu(host):
    cpus = sorted(os.sched_getaffinity(0))[:3]
    host.prefix = ["taskset", "--cpu-list", ",".join(map(str, cpus))]
    reports = workers(host, "-n", 3, STAND_IN_CPU_0=str(cpus[-1]), STAND_IN_CPU_1=str(cpus[0]))
    assert [each["cpus"] for each in reports] == [[cpus[-1]], [cpus[0]], cpus]
    assert workers(host, "-n", 3, "--no-pin-cpus", STAND_IN_CPU_0=str(cpus[-1]))[0]["cpus"] == cpus


def test_a_gpus_memory_is_found_by_its_index_or_its_uuid(host):
    code = (
        "import os; from hostler._core.machine.devices import find_hardware;"
        "print([gpu.memory or 0 for gpu in find_hardware(os.environ).gpus])"
    )
    done = host.python("-c", code, env={"CUDA_VISIBLE_DEVICES": "2,GPU-1a,MIG-x"})
    assert json.loads(done.stdout) == [3 << 30, 2 << 30, 0]


def test_threads_are_divided_among_workers_unless_the_user_chose(host):
    share = str(max(find_hardware({}).threads // 2, 1))
    assert [workers(host, "-n", 2)[1][name] for name in THREAD_COUNTS] == [share] * 3
    assert workers(host, "-n", 2, OMP_NUM_THREADS="5")[1]["OMP_NUM_THREADS"] == "5"
    assert "OMP_NUM_THREADS" not in workers(host)[0]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ((), ["true", "false", None]),
        (("--no-memory-growth",), ["false", "true", None]),
        (("--memory-fraction", 0.25), [None, None, "0.25"]),
    ],
)
def test_memory_options_reach_the_frameworks(host, options, expected):
    names = "TF_FORCE_GPU_ALLOW_GROWTH", "XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_CLIENT_MEM_FRACTION"
    assert list(map(workers(host, *options)[0].get, names)) == expected


def test_jaxs_older_name_for_the_fraction_is_used_if_it_is_set(host):
    [report] = workers(host, "--memory-fraction=0.25", XLA_PYTHON_CLIENT_MEM_FRACTION="0.9")
    assert (report["XLA_PYTHON_CLIENT_MEM_FRACTION"], report.get("XLA_CLIENT_MEM_FRACTION")) == ("0.25", None)
