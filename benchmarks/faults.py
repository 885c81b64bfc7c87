"""The useful share of a training's time when one of its two hosts fails every two minutes, beside torchrun.

    python benchmarks/faults.py

The faults are a kill, a hang and a cut of the network for 25 s, in that order. The hosts are the tests' network
namespaces, so it needs root, and what `.ci/run` installs. The trainings run at the same time, each on hosts of its
own, so that they meet the same load. It takes about 10 minutes.
"""

import contextlib
import json
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from hosts import SshCluster, project_on, wait_for
from measuring import HOSTLER, Row, main

FAULT_PERIOD, CUT_SECONDS = 120, 25
STEPS, STEP_SECONDS, STEPS_PER_SAVE = 720, 0.5, 10
HANG_SECONDS = 30  # After this long without progress, either launcher's workers count as hanging.

# A step sleeps, as it would while a GPU computes, so that the launchers do not compete with it for two cores.
TRAINING = """
    import datetime, json, os, sys, time, torch, torch.distributed as dist

    shared, steps, step_seconds, steps_per_save, hang_seconds = sys.argv[1], *map(json.loads, sys.argv[2:])
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=hang_seconds))
    rank, saved = dist.get_rank(), f"{shared}/state.pt"
    open(f"{shared}/pid-{rank}.lock", "w").write(str(os.getpid()))
    torch.manual_seed(0)
    model = torch.nn.Linear(64, 64)
    optimizer, first = torch.optim.Adam(model.parameters()), 0
    if os.path.exists(saved):
        weights, moments, first = torch.load(saved)
        model.load_state_dict(weights), optimizer.load_state_dict(moments)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    for step in range(first + 1, steps + 1):
        batch = torch.randn(8, 64, generator=torch.Generator().manual_seed(2 * step + rank))
        optimizer.zero_grad()
        (parallel(batch) - batch.flip(1)).square().mean().backward()
        optimizer.step()
        time.sleep(step_seconds)
        if step % steps_per_save == 0 and rank == 0:
            torch.save((model.state_dict(), optimizer.state_dict(), step), f"{saved}.new")
            os.replace(f"{saved}.new", saved)
    if rank == 0:
        open(f"{shared}/weights.json", "w").write(json.dumps(model.weight.tolist()))
"""
# The same without its lines for saving and loading.
UNCHANGED = re.sub(r"(?m)^( +)if (os.path.exists|step %).*\n(\1 .*\n)+", "", TRAINING)


def with_resumable(_cluster, arguments):
    options = ["--hosts=h1,h2", "--restarts=20", "--resumable", f"--save-checkpoints-steps={STEPS_PER_SAVE}"]
    return [[HOSTLER, "run", *options, *arguments]]


def with_hostler(_cluster, arguments):
    return [[HOSTLER, "run", "--hosts=h1,h2", "--restarts=20", *arguments]]


def with_torchrun(cluster, arguments):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=20"]
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint={cluster.address('h1')}:29400"]
    return [
        [
            *("ssh", host, "GLOO_SOCKET_IFNAME=eth0", *torchrun, f"--local-addr={cluster.address(host)}"),
            *(f"--rdzv-conf=is_host={int(host == 'h1')}", *arguments),
        ]
        for host in ("h1", "h2")
    ]


def train(commands_for, step_seconds, has_faults):
    """Return the seconds until the training has ended, and its weights, or None if it was given up."""
    clusters = []

    def make_cluster(hidden):
        clusters.append(SshCluster(hidden))
        return clusters[0]

    with project_on(make_cluster) as project, tempfile.TemporaryDirectory() as name:
        [cluster], shared = clusters, Path(name)
        for host in cluster.hosts:  # PyTorch looks its peers up by address, and would wait for a name server.
            addresses = [
                (form.format(cluster.address(each)), each) for each in cluster.hosts for form in ("{}", "::ffff:{}")
            ]
            lines = [f"{address} {name}\n" for address, name in [("127.0.0.1", "localhost"), *addresses]]
            (cluster.folder / host / "hosts").write_text("".join(lines))
        script = project.write("train.py", UNCHANGED if commands_for is with_resumable else TRAINING)
        (shared / "train.py").write_text(script.read_text())
        arguments = [shared, STEPS, step_seconds, STEPS_PER_SAVE, HANG_SECONDS]
        arguments.insert(0, shared / "train.py" if commands_for is with_torchrun else "train.py")
        began, quiet = time.monotonic(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        launchers = [
            project.start(*words, program=program, **quiet) for program, *words in commands_for(cluster, arguments)
        ]

        def has_ended():
            return (shared / "weights.json").exists() or any(each.poll() for each in launchers)

        for number, fault in enumerate((kill, hang, cut) if has_faults else (), start=1):
            wait_for(lambda due=began + number * FAULT_PERIOD: has_ended() or time.monotonic() > due, 2 * FAULT_PERIOD)
            if not has_ended():
                fault(cluster, shared)
        with contextlib.suppress(AssertionError):
            wait_for(has_ended, STEPS * STEP_SECONDS)
        seconds = time.monotonic() - began
        with contextlib.suppress(subprocess.TimeoutExpired):
            for launcher in launchers:
                launcher.wait(10)
        for process in project.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        weights = shared / "weights.json"
        return seconds, json.loads(weights.read_text()) if weights.exists() else None


def kill(_cluster, shared):
    psutil.Process(int((shared / "pid-1.lock").read_text())).kill()


def hang(_cluster, shared):
    psutil.Process(int((shared / "pid-1.lock").read_text())).send_signal(signal.SIGSTOP)


def cut(cluster, _shared):
    cluster.cut_off("h2")
    time.sleep(CUT_SECONDS)
    cluster.reconnect("h2")


def useful_share(_repeats):
    _, unbroken = train(with_hostler, 0, has_faults=False)
    wasted, launchers = {}, (with_hostler, with_resumable, with_torchrun)

    def in_its_turn(commands_for):
        time.sleep(20 * launchers.index(commands_for))  # Else all would import PyTorch at once after each fault.
        return train(commands_for, STEP_SECONDS, has_faults=True)

    with ThreadPoolExecutor() as pool:
        ends = list(pool.map(in_its_turn, launchers))
    for commands_for, (seconds, weights) in zip(launchers, ends, strict=True):
        ending = "the unbroken weights" if weights == unbroken else "other weights" if weights else "no result"
        print(f"{commands_for.__name__}: {ending} after {seconds:.0f} s", flush=True)
        wasted[commands_for] = 100 * (1 - STEPS * STEP_SECONDS / seconds) if weights and weights == unbroken else 100
    yield Row(
        "time not spent on steps that count", wasted[with_hostler], "%", "torchrun", wasted[with_torchrun], at_most=1
    )
    yield Row(
        "the same for a script with no checkpoints, by --resumable",
        wasted[with_resumable],
        "%",
        "torchrun",
        wasted[with_torchrun],
        under=18,
    )


if __name__ == "__main__":
    main(__doc__, useful_share)
