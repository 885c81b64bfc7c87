import os
import time
from pathlib import Path

import hostler

FACTOR = 10


def fit(steps: int = 2):
    first, total = hostler.restore() or (0, int(Path("start.txt").read_text()) if Path("start.txt").exists() else 0)
    print(f"from step {first}")
    for step in range(first + 1, steps + 1):
        total += FACTOR * step
        hostler.log(step=step, total=total)
        hostler.checkpoint((step, total), step)
        with open("steps.txt", "a") as file:
            print(step, file=file)
        if os.environ.get("PAUSE_AT") == str(step):
            print("paused", flush=True)
            while not hostler.should_stop():
                time.sleep(0.05)
            break
    return total
