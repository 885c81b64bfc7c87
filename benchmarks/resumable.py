"""What `--resumable` costs: between saves, at a save, and at a resume late in an epoch.

python benchmarks/resumable.py [--repeats 3]
"""

import json
import statistics
import subprocess
import tempfile
import textwrap
from pathlib import Path

from measuring import HOSTLER, Row, main, medians, run

# The steps take no time, so that the difference is above the noise. The stop's poll and two heads come in each.
EMPTY_STEPS = """
    import time, torch

    weight = torch.zeros(1, requires_grad=True)
    optimizer, seconds = torch.optim.SGD([weight], 0.1), []
    for epoch in range(20):
        began = time.process_time()
        for step in range(500):
            optimizer.zero_grad()
            for part in range(1):
                weight.sum().backward()
            optimizer.step()
        seconds.append((time.process_time() - began) / 500)
    print(min(seconds))
"""

# 192 MB change: the weights, their gradients and the momentum. 256 MB of data and 64 MB of frozen weights do not.
LARGE = """
    import glob, os, sys, time, torch, hostler

    data, frozen = torch.randn(16384, 4096), torch.nn.Linear(4096, 4096).requires_grad_(False)
    model = torch.nn.Linear(4096, 4096)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for step in range(12):
        optimizer.zero_grad()
        model(frozen(data[step : step + 2])).square().mean().backward()
        optimizer.step()
        time.sleep(1.5)  # Each save is written meanwhile.
    changing = [model.weight.data, model.weight.grad, optimizer.state[model.weight]["momentum_buffer"]]
    ready, seconds = [each.clone() for each in changing], []
    for _ in range(5):
        began = time.perf_counter()
        [copy.copy_(each) for copy, each in zip(ready, changing)]
        seconds.append(time.perf_counter() - began)
    newest = max(glob.glob(f"{hostler.context().run_dir}/library-checkpoints/*/*/step-*[0-9]"), key=os.path.getmtime)
    print(sorted(seconds)[2], sum(each.stat().st_size for each in os.scandir(newest)), sum(e.nbytes for e in changing))
"""

LONG_EPOCH = """
    import os, signal, torch, hostler

    class Numbers(torch.utils.data.Dataset):
        def __len__(self):
            return 100_000

        def __getitem__(self, index):
            if hostler.context().restarts:
                os.write(1, b"loaded\\n")
            return torch.rand(1)

    weight = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)
    for number, x in enumerate(torch.utils.data.DataLoader(Numbers(), shuffle=True)):
        if number % 100 == 99:
            (weight * x).sum().backward()
            optimizer.step()
        if number == 99_990 and not hostler.context().restarts:
            os.kill(os.getpid(), signal.SIGKILL)
"""


def project_with(folder, code):
    Path(folder, "train.py").write_text(textwrap.dedent(code))
    return Path(folder)


def between_saves(repeats):
    with tempfile.TemporaryDirectory() as name:
        project = project_with(name, EMPTY_STEPS)
        ways = {"with": ["--resumable"], "without": []}
        seconds = medians(
            {
                way: lambda flags=flags: float(run(HOSTLER, "run", *flags, "train.py", cwd=project))
                for way, flags in ways.items()
            },
            repeats,
            warm_up=False,
        )
    added = 1e6 * (seconds["with"] - seconds["without"])
    yield Row("what it adds to a step", added, "µs", "a step of 10 ms", 10_000, at_most=0.01)


def a_save(_repeats):
    with tempfile.TemporaryDirectory() as name:
        project = project_with(name, LARGE)
        options = ["--name=a", "--resumable", "--save-checkpoints-steps=2"]
        copying, written, changing = map(float, run(HOSTLER, "run", *options, "train.py", cwd=project).split())
        events = map(json.loads, (project / "runs/a/events.jsonl").read_text().splitlines())
        stalls = [each["seconds"] for each in events if each["event"] == "saving"][1:-1]
    stall = 1000 * statistics.median(stalls)
    yield Row("a save's stall, from the second on", stall, "ms", "copying what changes", 1000 * copying, at_most=3)
    yield Row("a checkpoint's size", written / 2**20, "MB", "what changes", changing / 2**20, at_most=1.01)


def late_in_an_epoch(_repeats):
    with tempfile.TemporaryDirectory() as name:
        project = project_with(name, LONG_EPOCH)
        command = [HOSTLER, "run", "--name=a", "--resumable", "--save-checkpoints-steps=990", "train.py"]
        assert subprocess.run(command, cwd=project, capture_output=True).returncode == 1
        loaded = run(HOSTLER, "resume", "a", cwd=project).count("loaded")
    yield Row("batches that a resume at 99,000 of 100,000 loads", loaded, "", "those that are left", 1000, at_most=1)


if __name__ == "__main__":
    main(__doc__, between_saves, a_save, late_in_an_epoch)
