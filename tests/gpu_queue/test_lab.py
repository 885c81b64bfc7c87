"""The queue between Unix users and across hosts, with real sshd, and at the end under faults."""

import collections
import contextlib
import fcntl
import random
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from clusters.lab import GPUS, USERS, Lab
from gpu_queue.holding import HOLD, finish, gpus_of, submit, waiting
from hostler._core.store.folder import Folder
from hostler._core.store.state import final_status
from support import wait_for

pytestmark = pytest.mark.slow

# A real GPU cannot tell on a job that should not be there, so each job also locks a file for each of its GPUs.
JOB = """
    import fcntl, os, time, hostler

    def note(*words):
        with open("{folder}/notes", "a") as file:
            print(*words, file=file)

    def work(seconds: float, x: int = 0):
        name, host, context = os.environ["HOSTLER_RUN_NAME"], os.uname().nodename, hostler.context()
        if context.is_chief:
            note("started", name)
        if context.local_rank == 0:
            for gpu in os.environ["CUDA_VISIBLE_DEVICES"].split(","):
                try:
                    fcntl.flock(os.open(f"{folder}/{{host}}-{{gpu}}", os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    note("double", name, host, gpu)
            if os.fork() == 0:  # As a data loader, which may outlive the worker.
                time.sleep(1000)
        time.sleep(seconds)
        if context.is_chief:
            note("done", name)
        return x
    """
JOBS, KILLS = 500, 50


@pytest.fixture(scope="module")
def lab():
    with contextlib.closing(Lab()) as lab:
        lab.start()
        yield lab


@pytest.fixture
def login(lab):
    with contextlib.ExitStack() as projects:

        def make(user, host):
            project = projects.enter_context(contextlib.closing(lab.login(user, host)))
            project.write("jobs.py", HOLD)
            return project

        yield make


def test_users_see_and_wait_for_each_other_but_cannot_stop_or_read_each_others_jobs(lab, login):
    ana, ben = login("ana", "h1"), login("ben", "h1")
    submit(ana, "hers", "-n4", "--env=TOKEN=hunter2")
    gpus_of(ana, "hers")
    submit(ben, "his", seconds=0)
    shown = ben.hostler("queue").stdout
    assert shown.count("ana's run hers") == 4
    assert [(each["user"], each["run"]) for each in ana.json("queue")["waiting"]] == [("ben", "his")]
    ben.refuses("stop", "--root", ana / "runs", "hers")
    everything = "cat /proc/net/unix /proc/[0-9]*/cmdline /proc/[0-9]*/environ 2>/dev/null; true"
    assert "TOKEN=hunter" not in ben.hostler("-c", everything, program="sh", errors="replace").stdout
    # There is no file of the queue's in a place where another user could have put a link.
    launcher = psutil.Process(ana.events("hers", "launched")[0]["pid"])
    files = {file.path for each in (launcher, *launcher.children(recursive=True)) for file in each.open_files()}
    assert [path for path in files if not path.startswith((str(ana.path), "/memfd:"))] == []
    assert ana.json("show", "hers")["status"] == "running"
    finish(ana, "hers")
    ben.hostler("wait", "his")


def test_a_job_goes_to_the_host_that_has_room_first_and_one_too_large_for_any_spans_them(lab, login):
    ana, cai = login("ana", "h1"), login("cai", "h3")
    for host in ("h1", "h2"):
        submit(ana, f"on-{host}", "-n3", "--hosts", host)
        gpus_of(ana, f"on-{host}")
    submit(cai, "either", "-n2", "--hosts=h1,closed,h2", seconds=0)
    submit(cai, "both", "-n6", "--hosts=h1,h2", seconds=0)
    assert "needs 9 GPUs" in cai.refuses("run", "--queue", "-n9", "--hosts=h1,h2", "jobs.py:hold")
    wait_for(lambda: waiting(ana, "--hosts=h1,h2") == ["either", "both"])
    finish(ana, "on-h2")
    cai.hostler("wait", "either")
    finish(ana, "on-h1")
    cai.hostler("wait", "both")
    hosts = {name: [each["host"] for each in cai.events(name, "attempt")[0]["workers"]] for name in ("either", "both")}
    assert hosts == {"either": ["h2"] * 2, "both": ["h1"] * 4 + ["h2"] * 2}


def test_a_run_whose_agent_is_lost_waits_for_devices_again_before_it_restarts(lab, login):
    ana, ben = login("ana", "h1"), login("ben", "h2")
    submit(ana, "restarting", "-n4", "--hosts=h2", "--restarts=1")
    gpus_of(ana, "restarting")
    submit(ben, "urgent", "-n4", "--priority=1")
    psutil.Process(ana.events("restarting", "worker-started")[0]["pid"]).parent().parent().kill()
    gpus_of(ben, "urgent")
    wait_for(lambda: ana.json("show", "restarting").get("waiting_for") == "4 GPUs on h2")
    finish(ben, "urgent")
    finish(ana, "restarting")
    assert ana.json("show", "restarting")["restarts"] == 1


def test_a_job_that_spans_hosts_survives_the_loss_of_an_agent_that_it_has_not_asked_yet(lab, login):
    ana = login("ana", "h1")
    for host in ("h1", "h2"):
        submit(ana, f"full-{host}", "-n4", "--hosts", host)
        gpus_of(ana, f"full-{host}")
    assert "have room for 4" in ana.refuses("run", "--queue", "-n6", "--hosts=h1,box", "jobs.py:hold")
    others = ana.processes()
    launcher = ana.start("run", "--queue", "--name=wide", "-n6", "--hosts=h1,h2", "jobs.py:hold", "--seconds=0")
    assert "waits for 4 GPUs on h1 and 2 GPUs on h2" in launcher.stderr.readline()
    [asked] = ana.json("queue", "--hosts=h1,h2")["waiting"][0]["hosts"]
    idle = lab.address("h2" if asked == "h1" else "h1")
    for process in ana.processes():
        with contextlib.suppress(psutil.Error):
            if process not in others and process.environ().get("SSH_CONNECTION", "").split()[2:3] == [idle]:
                process.kill()
    finish(ana, "full-h1", "full-h2")
    assert launcher.wait(60) == 0


def test_a_job_that_wakes_while_a_host_that_it_needs_is_down_waits_for_that(lab, login):
    ana = login("ana", "h1")
    ana.hostler("run", "--detach", "--name=before", "--num-gpus=0", "jobs.py:hold")
    submit(ana, "patient", "--after=before", "-n6", "--hosts=h1,h2", seconds=0)
    lab.run("h2", "nft", "table inet cut { chain input { type filter hook input priority 0; tcp dport 22 reject; }; }")
    try:
        finish(ana, "before")
        wait_for(lambda: ana.json("show", "patient").get("waiting_for") == "a host that can be reached")
    finally:
        lab.reconnect("h2")
    ana.hostler("wait", "patient")


def test_another_launcher_gets_a_host_for_each_of_its_nodes(lab, login):
    ana = login("ana", "h1")
    ana.write("torchrun", "#!/bin/sh\necho $(hostname) $PET_NNODES $CUDA_VISIBLE_DEVICES").chmod(0o755)
    command = ("./torchrun", "--nnodes=2", "--nproc-per-node=2")
    lines = ana.hostler("run", "--queue", "--hosts=h2,h3,h4", *command).stdout.splitlines()
    assert sorted(lines) == ["[0] h2 2 0,1", "[1] h3 2 0,1"]


def use_a_gpu_from_outside(lab, host, gpu, is_over):
    """Compute on a GPU without Hostler, from when its lease is gone. Return whether a job was on it all the same."""
    listed = lab.processes_on(host) / str(gpu)
    names = f"/proc/{lab.servers[host].pid}/net/unix"

    def is_leased():
        with open(names) as file:
            return f"/lock/GPU-{gpu}abc" in file.read()

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process, open(lab.folder / f"{host}-{gpu}") as device:
        listed.write_text(f"{process.pid}\n")
        is_over.wait(2)  # A job that had looked before may still take it.
        wait_for(lambda: not is_leased(), 120)
        is_over.wait(0.5)
        try:
            fcntl.flock(device, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        is_over.wait(8)
        listed.unlink()  # Its id may be used again.
    return False


def kill_one(projects, chooser):
    """Kill a launcher, a dormant job, an agent, a template or a worker. Return whether there was one."""
    marks = {project.env["TEST_PROJECT_MARK"] for project in projects}
    for process in chooser.sample(found := list(psutil.process_iter()), len(found)):
        with contextlib.suppress(psutil.Error):
            is_hostlers = any(word.endswith("boot.py") or "FileIO" in word for word in process.cmdline()[1:3])
            if is_hostlers and process.environ().get("TEST_PROJECT_MARK") in marks:
                process.kill()
                return True
    return False


def command_of(number, chooser):
    """Most jobs are for the host that they are given on, since reaching others takes the CPU's time here."""
    words = ["--queue", f"--name=job{number}", f"--priority={chooser.choice([0, 0, 0, 1, -1])}"]
    words += ["--detach"] * (chooser.random() < 0.3)
    target = ["job.py:work", f"--seconds={chooser.uniform(0.5, 4):.1f}"]
    if number % 8 == 0:
        words += ["--hosts", ",".join(chooser.sample(["h1", "h2", "h3", "h4"], 2 if number % 32 else 4))]
    if number % 100 == 0:
        return ["run", *words, "-n6", *target]
    if number % 100 == 40:
        return ["sweep", *words, target[0], "x=1,2,3,4", target[1]]
    return [
        "run",
        *words,
        chooser.choice(["-n1"] * 5 + ["-n2", "--num-gpus=2", "--num-gpus=3", "--num-gpus=4"]),
        *target,
    ]


@pytest.mark.stress
@pytest.mark.timeout(1500)
def test_500_jobs_with_foreign_processes_kills_and_a_partition(lab, login):
    projects = {(user, host): login(user, host) for user in USERS for host in lab.hosts}
    for project in projects.values():
        project.write("job.py", JOB.format(folder=lab.folder))
    for name in ("notes", *(f"{host}-{gpu}" for host in lab.hosts for gpu in range(GPUS))):
        (lab.folder / name).touch()
        (lab.folder / name).chmod(0o666)
    chooser, is_over, commands, kills = random.Random(0), threading.Event(), {}, 0

    def foreign_work():
        own, clashes = random.Random(1), []
        while not is_over.is_set():
            clashes.append(use_a_gpu_from_outside(lab, own.choice(lab.hosts), own.randrange(GPUS), is_over))
        return clashes

    def unfinished():
        return sum(process.poll() is None for process in commands.values())

    def wait_or_show_queues(condition, seconds):
        try:
            wait_for(condition, seconds)
        except AssertionError:
            pytest.fail("\n".join(projects["ana", host].hostler("queue").stdout for host in lab.hosts))

    with ThreadPoolExecutor() as pool:
        foreign = pool.submit(foreign_work)
        try:
            for number in range(JOBS):
                user, host = chooser.choice(list(projects))
                words = command_of(number, chooser)
                process = projects[user, host].start(*words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
                commands[Folder(lab.home(user) / f"runs/job{number}", f"job{number}")] = process
                wait_or_show_queues(lambda: unfinished() < 30, 120)
                time.sleep(0.15)
                if number >= 30 and number % 8 == 0 and kills < KILLS:
                    kills += kill_one(projects.values(), random.Random(number))
                if number == JOBS // 2:
                    lab.cut_off("h4")
                    pool.submit(lambda: (is_over.wait(30), lab.reconnect("h4")))
            wait_or_show_queues(lambda: not unfinished() and not any(folder.is_alive() for folder in commands), 400)
        finally:
            is_over.set()
    notes = collections.Counter((lab.folder / "notes").read_text().splitlines())
    assert (kills, any(foreign.result()), len(foreign.result()) > 3) == (KILLS, False, True)
    assert [note for note in notes if note.startswith("double")] == []
    # A sweep runs a trial again whose machine has failed.
    assert [note for note, count in notes.items() if count > 1 and "/" not in note] == []
    endings = collections.Counter()
    for folder, process in commands.items():
        status = final_status(folder) if folder.exists() else "refused"
        endings[status] += 1
        assert status in ("succeeded", "failed", "lost") or (status, process.returncode) == ("refused", 2)
        if status == "succeeded" and folder.record()["kind"] == "run":
            assert f"done {folder.name}" in notes
    print(dict(endings))
    assert endings["succeeded"] >= JOBS - KILLS - 20  # The partition ends the jobs that span it.
    wait_for(lambda: not any(project.processes() for project in projects.values()))
    assert all("@hostler" not in lab.run(host, "cat", "/proc/net/unix") for host in lab.hosts)
