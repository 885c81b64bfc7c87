import os
import time

import hostler


def fit(x: int):
    seed, first = hostler.context().seed, hostler.restore() or 0
    print(f"x is {x} with seed {seed}, from step {first}")
    for step in range(first + 1, 3):
        hostler.log(step=step, loss=((x - 2) ** 2 + seed / 4) * 2 / step)
        if os.environ.get("PAUSE_AT") == f"{x},{seed}":
            hostler.checkpoint(step, step)
            print("paused", flush=True)
            while not hostler.should_stop():
                time.sleep(0.05)
            return
