"""Time a sweep of an unchanged script for Hugging Face's Trainer, beside two plain loops that import it once.

    python benchmarks/sweep_trainer.py [--repeats N]

Both train `examples/train_bert.py` with 24 learning rates, two at a time, and save each model. Imports count.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from measuring import HOSTLER, Row, main, medians, run

SCRIPT = Path(__file__).resolve().parent.parent / "examples/train_bert.py"
RATES = [str(round(1e-4 * 30 ** (index / 24), 8)) for index in range(24)]
SHORT = ["--max_steps=50"]
LOOP = f"""
import sys, train_bert
for rate in sys.argv[1:]:
    train_bert.main([*{SHORT}, "--learning_rate", rate, "--output_dir", "out/" + rate])
"""


def with_hostler(folder: Path) -> None:
    space = f"learning_rate={','.join(RATES)}"
    command = [HOSTLER, "sweep", "--json", "-j2", "--metric=eval_loss", SCRIPT.name, space, *SHORT, "--output_dir=out"]
    if any(trial["value"] is None for trial in json.loads(run(*command, cwd=folder))["trials"]):
        raise SystemExit("a trial has no score")


def with_loops(folder: Path) -> None:
    environment = {**os.environ, "OMP_NUM_THREADS": str(max(len(os.sched_getaffinity(0)) // 2, 1))}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    commands = [[sys.executable, "-c", LOOP, *RATES[first::2]] for first in (0, 1)]
    loops = [subprocess.Popen(command, cwd=folder, env=environment, **quiet) for command in commands]
    if [loop.wait() for loop in loops] != [0, 0]:
        raise SystemExit("a plain loop has failed")


def trials(repeats: int) -> Iterator[Row]:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

    def seconds(contender) -> float:
        with tempfile.TemporaryDirectory() as folder:
            shutil.copy(SCRIPT, folder)
            began = time.perf_counter()
            contender(Path(folder))
            return time.perf_counter() - began

    measures = {"ours": lambda: seconds(with_hostler), "loops": lambda: seconds(with_loops)}
    taken = medians(measures, repeats, warm_up=False)
    yield Row("24 Trainer trials", taken["ours"], "s", "two plain loops", taken["loops"], at_most=1.1)


if __name__ == "__main__":
    main(__doc__, trials)
