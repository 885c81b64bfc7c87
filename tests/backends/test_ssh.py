import json
import signal
import time

import pytest

from clusters.base import kill_tree
from clusters.counting import COUNTING, wait_until_counting
from support import REPOSITORY, wait_for

WHERE = """
    import os, hostler

    def fit(*names: str):
        return {"host": os.uname().nodename, "cwd": os.getcwd(), "hostler": hostler.__file__, **os.environ}
"""


@pytest.fixture
def ssh(on):
    return on("ssh")


def test_all_hosts_problems_come_in_one_table_before_anything_starts(project, ssh):
    project.write("train.py", "")
    shown = project.hostler("run", "--hosts=h1,stranger,locked,closed,h2", "--num-gpus=1", "train.py", status=2).stderr
    heading, *rows = shown.splitlines()
    assert heading == "error: 5 of 5 hosts cannot run the job:"
    causes = ["no GPU is visible", "Host key verification failed", "Permission denied", "Connection refused", "no GPU"]
    assert [cause in row for cause, row in zip(causes, rows, strict=True)] == [True] * 5, shown
    assert "nonesuch" in project.hostler("run", "--hosts=h1", "--python=/nonesuch", "train.py", status=2).stderr
    assert not (project / "runs").exists()


def test_a_jump_host_that_wants_a_password_gets_none_and_is_named(project, ssh):
    project.write("train.py", "")
    for way in ("--hosts", "--via"):
        said = project.hostler("run", f"{way}=behind-locked", "train.py", status=2).stderr
        assert f"{ssh.address('h1')}: Permission denied" in said
    assert "Failed password" not in ssh.log()


def test_no_connection_of_a_run_becomes_the_master_of_the_users_sessions(project, ssh):
    project.write("train.py", f"import glob; print(glob.glob('{ssh.folder}/master-*'))")
    assert project.hostler("run", "--hosts=shared-behind", "train.py").stdout == "[]\n"


def test_a_worker_finds_the_programs_of_its_environment(project, ssh):
    project.write("train.py", "import subprocess; subprocess.run(['pytest', '--version'], check=True)")
    for command in (["train.py"], ["sh", "-c", "pytest --version"]):
        shown = project.hostler("run", "--hosts=h1", *command)
        assert "pytest " in shown.stdout + shown.stderr


@pytest.mark.slow
@pytest.mark.release
def test_a_torchrun_on_each_host_finds_the_other_and_its_metrics_arrive(project, ssh):
    for name in ("with_ddp.py", "faults.py"):
        project.write(name, (REPOSITORY / "tests/integrations/programs" / name).read_text())
    out = project.hostler("run", "--name=a", "--hosts=h1,h2", "torchrun", "--nproc-per-node=2", "with_ddp.py").stdout
    assert all(f"rank {rank} of 4" in out for rank in range(4))
    assert [event["step"] for event in project.events("a", "metrics")] == list(range(3, 24, 4))


def test_a_host_needs_only_python(project, ssh):
    project.python("-m", "venv", "--without-pip", ssh.folder / "h1/bare")
    project.write("train.py", "import hostler\ndef fit():\n hostler.checkpoint(lambda: 5)\n return hostler.restore()()")
    bare = ["--hosts=h1", "--python=~/bare/bin/python"]
    assert project.json("run", *bare, "train.py:fit")["result"] == 5
    assert "h1  -s ddp needs torch" in project.hostler("run", *bare, "-s", "ddp", "train.py:fit", status=2).stderr


def test_hosts_get_their_own_folders_addresses_and_only_the_frameworks_variables(project, ssh):
    project.write("train.py", WHERE)
    variables = {"NCCL_DEBUG": "a 'b' $c", "TORCH_API_KEY": "k", "HF_TOKEN": "t", "GIVEN": "g"}
    variables |= {"TORCH_HOME": "/Users/ada", "JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--a=1 --cuda_data_dir=/opt"}
    words = ["--hosts=h1:2,behind", "--ssh-port=2222", "--env=GIVEN", "train.py:fit"]
    first, _, last = project.json("run", *words, env=variables)["results"]
    assert (first["host"], last["host"]) == ("h1", "h2")
    assert last["cwd"].startswith(str(ssh.folder / "h2/tmp"))
    assert last["hostler"].startswith(str(ssh.folder / "h2/.cache"))
    assert last["SSH_CONNECTION"].split()[::3] == [ssh.address("h1"), "2222"]
    assert (last["MASTER_ADDR"], last["GLOO_SOCKET_IFNAME"]) == (ssh.address("h1"), "eth0")
    assert [last[name] for name in ("RANK", "LOCAL_RANK", "GROUP_RANK", "LOCAL_WORLD_SIZE")] == ["2", "0", "1", "1"]
    assert [last.get(name) for name in variables] == ["a 'b' $c", None, None, "g", None, None, "--a=1"]
    chosen = project.json("run", *ssh.options, "--interface=docker0", "train.py:fit")["result"]
    assert chosen["MASTER_ADDR"] == "172.17.0.1"
    assert "its interfaces are lo, " in project.refuses("run", *ssh.options, "--interface=ib0", "train.py:fit")


def test_a_template_forked_from_the_agent_is_like_a_new_one(project, ssh):
    project.write(
        "train.py",
        """
        import os, signal, sys

        def fit():
            links = [os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")]
            alike = {
                "descriptors": sorted(os.path.basename(link).partition(":")[0] for link in links if ":" in link),
                "handlers": [callable(signal.getsignal(number)) for number in signal.valid_signals()],
                "modules": sorted(name for name in sys.modules if not name.startswith("hostler")),
                "path": sys.path[1:],
                "growth": os.environ["TF_FORCE_GPU_ALLOW_GROWTH"],
            }
            is_fork = sys.orig_argv[1] == "-c"
            return {"alike": alike, "is_fork": is_fork, "optimize": sys.flags.optimize, "hash": hash("a")}
        """,
    )

    def run(*options):
        return project.json("run", "--hosts=h1", *options, "train.py:fit")["result"]

    seeded = run("--seed=1")  # This also leaves Hostler in the host's cache.
    forked, new = run("--env=NCCL_DEBUG=INFO"), run("--env=PYTHONOPTIMIZE=1")
    assert (forked["is_fork"], new["is_fork"], new["optimize"]) == (True, False, 1)
    assert forked["alike"] == new["alike"]
    assert run("--seed=1")["hash"] == seeded["hash"]


def test_files_in_the_working_folder_come_home_and_nothing_stays(project, ssh):
    project.write("train.py", "import os\nopen('model.bin', 'w').write(repr(sorted(os.listdir())))")
    project.write(".gitignore", "private.py")
    for name in ("private.py", ".env", "kept.yaml"):
        project.write(name, "")
    before = ssh.scratch_left()
    project.hostler("run", "--name=a", *ssh.options, "train.py")
    for host in ssh.hosts:
        assert (project / f"runs/a/from-{host}/model.bin").read_text() == "['kept.yaml', 'model.bin', 'train.py']"
    assert ssh.scratch_left() == before


def test_we_open_no_port_and_one_job_leaves_another_alone(project, ssh):
    project.write("train.py", COUNTING)
    first, second = (project.start("run", f"--name={name}", *ssh.options, "train.py:fit") for name in "ab")
    for name in "ab":
        wait_until_counting(project, name)
    assert ssh.run("home", "ss", "-Hltn") == ""
    assert {line.split()[3].rpartition(":")[2] for line in ssh.run("h1", "ss", "-Hltn").splitlines()} == {"22", "2222"}
    first.kill()
    count = len(project.events("b", "metrics"))
    wait_for(lambda: len(project.events("b", "metrics")) > count + 20)
    second.terminate()
    assert second.wait(60) == 128 + signal.SIGTERM


def test_a_watch_sends_each_edit_to_the_hosts(project, ssh):
    project.write("train.py", "print('first')")
    watcher = project.start("run", "--watch", "--hosts=h1", "train.py")
    assert watcher.stdout.readline() == "first\n"
    project.write("train.py", "print('second')")
    assert watcher.stdout.readline() == "second\n"
    watcher.kill()


@pytest.mark.slow
def test_a_stall_names_the_odd_one_out(project, ssh):
    project.write(
        "train.py",
        """
        import time, hostler

        def wait_for_the_others():
            time.sleep(100)

        def read_data():
            time.sleep(100)

        def fit():
            for _ in range(35):  # Longer than the limit, but alive.
                hostler.should_stop()
                time.sleep(0.1)
            print("here")
            read_data() if hostler.context().rank == 1 else wait_for_the_others()
        """,
    )
    shown = project.hostler("run", "--hosts=h1:2,h2", "--stall-timeout=3", "train.py:fit", status=1)
    assert shown.stdout.count("here") == 3
    assert 'ranks 0, 2, most recent call first:\n  File "train.py", line 4 in wait_for_the_others' in shown.stderr
    assert 'rank 1, most recent call first:\n  File "train.py", line 7 in read_data' in shown.stderr
    assert "rank 1 is the odd one out" in shown.stderr.splitlines()[-2]


def test_a_job_goes_on_without_a_host_that_dies(project, ssh):
    project.write("train.py", COUNTING)
    launcher = project.start("run", "--name=a", "--hosts=h1,h2:2", "--restarts=1", "--min-workers=2", "train.py:fit")
    wait_until_counting(project)
    kill_tree(ssh.servers["h1"])
    try:
        wait_until_counting(project, attempt=2)
        project.hostler("stop", "a")
    finally:
        ssh.start_host("h1")
    assert "going on without h1, with 2 of 3 workers" in launcher.communicate()[1]
    assert [worker["host"] for worker in project.events("a", "attempt")[1]["workers"]] == ["h2", "h2"]
    assert project.json("show", "a")["result"][0] > 0


def test_a_sweep_goes_on_without_a_host_that_dies(project, ssh):
    project.write("train.py", "import time\ndef fit(x: int):\n time.sleep(0.5)\n return x")
    launcher = project.start("sweep", "--json", "--name=s", *ssh.options, "train.py:fit", "x=1,2,3,4,5,6")
    wait_for(lambda: project.events("s", "trial-ended"))
    kill_tree(ssh.servers["h2"])
    try:
        summary = json.loads(launcher.communicate(timeout=120)[0])
    finally:
        ssh.start_host("h2")
    assert sorted(trial["value"] for trial in summary["trials"]) == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
def test_a_host_that_is_cut_off_is_named_and_ends_its_own_workers(project, ssh):
    project.write("train.py", COUNTING)
    launcher = project.start("run", "--name=a", *ssh.options, "train.py:fit")
    wait_until_counting(project)
    ssh.cut_off("h2")
    try:
        began = time.time()
        assert launcher.wait(60) == 1
        wait_for(lambda: not project.processes(), 15)
    finally:
        ssh.reconnect("h2")
    (failure,) = project.events("a", "failure")
    assert (failure["host"], failure["type"]) == ("h2", "HostLost")
    assert failure["time"] - began < 30


@pytest.mark.slow
@pytest.mark.release
def test_ctrl_z_is_no_silence(project, ssh):
    project.write("train.py", COUNTING)
    launcher = project.start("run", "--name=a", *ssh.options, "train.py:fit")
    wait_until_counting(project)
    launcher.send_signal(signal.SIGTSTP)
    time.sleep(25)
    count = len(project.events("a", "metrics"))
    launcher.send_signal(signal.SIGCONT)
    wait_for(lambda: len(project.events("a", "metrics")) > count + 20)
    project.hostler("stop", "a")
    assert project.json("show", "a")["status"] == "stopped"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "strategy"), [("jax", "jax"), ("tensorflow", "multi-worker"), ("parameter_server", "parameter-server")]
)
@pytest.mark.release_with("tensorflow", "parameter_server")
def test_the_digits_train_across_two_hosts(project, ssh, example, strategy):
    project.write("digits.py", (REPOSITORY / f"examples/digits_{example}.py").read_text())
    assert project.json("run", *ssh.options, "-s", strategy, "digits.py:fit")["result"] > 0.85


@pytest.mark.slow
@pytest.mark.release
def test_an_experiments_actions_share_a_model_folder_that_no_host_sees(project, ssh):
    project.write("digits.py", (REPOSITORY / "examples/experiment_torch.py").read_text())

    def do(action, *words, name="m", hosts="h1,h2"):
        return project.json("do", f"--name={name}", f"--hosts={hosts}", "-s", "ddp", *words, action, "digits.py:Digits")

    do("train", "--max-steps=20", "--save-checkpoints-steps=5", "--keep-checkpoint-max=2")
    trained = do("custom-train-and-evaluate", "--max-steps=40", hosts="h2,h1")["result"]
    assert do("periodic-evaluate", "--delay=0")["result"]["eval_loss"] == pytest.approx(trained["eval_loss"])
    best = do("evaluate", "--checkpoint=best", hosts="h2")["result"]
    assert best["eval_loss"] == pytest.approx(trained["best_eval_loss"], rel=1e-5)
    assert do("train", "--max-steps=1", "--init-from=m", name="tuned")["result"]["loss"] < 1.5
    do("vis-predictions")
    assert list(project.path.glob("runs/m/pictures/*.png"))
    assert not list(project.path.glob("runs/m/**/.held-*"))
