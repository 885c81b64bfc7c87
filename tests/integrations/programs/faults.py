"""Lets a test pause or kill a program at a step, by variables."""

import atexit
import json
import os
import signal
import time
from pathlib import Path

# Gloo's threads abort the process if they drop their last tensor while Python shuts down, with or without Hostler:
# https://github.com/pytorch/pytorch/pull/179291. So each rank lets them finish first.
if int(os.environ.get("WORLD_SIZE", 1)) > 1:
    atexit.register(time.sleep, 0.5)


def once(name):
    """Tell whether this is the first call with this name, in any process."""
    try:
        Path(f"done-{name}").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def at_step(step):
    if Path("done-pause").exists() and "PAUSE_AT" in os.environ:
        time.sleep(0.2)  # The steps that are left outlast the stop's way from the launcher.
    if os.environ.get("PAUSE_AT") == str(step) and once("pause"):
        Path("paused").touch()
        while Path("paused").exists():
            time.sleep(0.01)
    for name in ("SIGKILL", "SIGTERM"):
        if str(step) in os.environ.get(f"{name}_AT", "").split() and once(f"{name}-{step}"):
            os.kill(os.getpid(), signal.Signals[name])


def break_at(moment):
    """Pause for a stop, or die, if `BREAKS` has this moment for this rank. Each happens once."""
    kind, rank = json.loads(os.environ.get("BREAKS", "{}")).get(str(moment), (None, None))
    if rank != int(os.environ.get("RANK", 0)) or not once(f"break-{moment}"):
        return
    if kind == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    Path("paused").touch()
    while Path("paused").exists():
        time.sleep(0.01)
    time.sleep(0.5)  # For the stop's way from the launcher.
