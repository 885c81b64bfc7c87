"""What the programs share: their case, a stand-in for a device's time, and the mark of a fault's start."""

import argparse
import atexit
import contextlib
import os
import time

STEPS = 700  # With STEP_SECONDS, over a minute.
STEP_SECONDS = 0.1
FAULT_STEP = 60

_has_begun = False


def case():
    parser = argparse.ArgumentParser()
    parser.add_argument("--case", required=True)
    atexit.register(print, "ended: 1", flush=True)  # A sweep needs an objective.
    if (name := parser.parse_args().case) == "none":
        raise SystemExit
    return name


def fault_begins():
    global _has_begun
    if not _has_begun:
        _has_begun = True
        print(f"the fault begins at {time.time()}", flush=True)


def compute(seconds=STEP_SECONDS):
    """Wait as a process does for its device, so that many programs can share a few cores."""
    time.sleep(seconds)


def work(seconds):
    """Compute in silence, for a tenth of the time."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        until = time.thread_time() + 0.02
        while time.thread_time() < until:
            sum(range(1000))
        time.sleep(0.18)


def traced(model):
    """Mark a step, which TraceML needs in a plain loop. Under Hostler it does nothing."""
    if "FINDINGS_TRACEML" not in os.environ:
        return contextlib.nullcontext()
    import traceml_ai

    return traceml_ai.trace_step(model)


def start_tracing():
    if "FINDINGS_TRACEML" in os.environ:
        import traceml_ai

        traceml_ai.init(mode="auto")
