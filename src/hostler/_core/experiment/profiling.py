"""The `profile` and `profile-inputs` actions, which time the training steps and the input pipeline in a worker."""

from __future__ import annotations

import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import count, islice, repeat
from pathlib import Path
from typing import Any

import numpy as np

from hostler._core.experiment.action_context import ActionContext
from hostler._core.experiment.batches import Position
from hostler._core.experiment.nests import count_rows, map_leaves, to_numpy

_MOST_OPERATIONS = 10


def profile(ctx: ActionContext) -> dict[str, Any]:
    settings, engine, steps = ctx.settings, ctx.engine, ctx.settings.n_profile_steps
    ctx.build("train", training=True)
    batches = ctx.batches("train").for_training(Position())
    if settings.use_dummy_inputs:
        batches = repeat(map_leaves(lambda leaf: np.zeros_like(to_numpy(leaf)), next(batches)))
    engine.train(islice(batches, settings.n_runs))

    # Timed apart from the trace, since the profiler slows what it watches.
    waits: list[float] = []
    started = time.perf_counter()
    engine.train(_timed(islice(batches, steps), waits))
    seconds = time.perf_counter() - started

    with tempfile.TemporaryDirectory() as scratch:
        trace = _new_trace(ctx) if ctx.is_chief else Path(scratch, "trace.json")
        with engine.tracing(trace):
            engine.train(islice(batches, steps))
        operations = top_operations(trace, engine.operation)

    step_ms, waiting = 1e3 * seconds / steps, sum(waits) / seconds
    ctx.print_result(f"step time: {step_ms:.3g} ms, of which {waiting:.0%} waiting for data (mean of {steps} steps)")
    ctx.print_result("top operations, by their own time:")
    for one in operations:
        ctx.print_result(f"  {one['share']:6.1%}  {one['ms'] / steps:8.3f} ms a step  {one['name']}")
    ctx.print_result(f"trace, for https://ui.perfetto.dev: {trace}")
    return {
        "step_ms": step_ms,
        "data_wait_share": waiting,
        "top_operations": operations,
        "trace": ctx.broadcast(str(trace)),
    }


def profile_inputs(ctx: ActionContext) -> dict[str, Any]:
    settings, mode = ctx.settings, ctx.settings.mode or "train"
    data = ctx.batches(mode)
    passes = (batch for _ in count() for batch in data.full_batches())
    batches = data.for_training(Position()) if mode == "train" else passes
    for _ in islice(batches, settings.n_runs):
        pass
    waits: list[float] = []
    examples = sum(map(count_rows, _timed(islice(batches, settings.n_profile_steps), waits)))
    median, p95, longest = (float(1e3 * wait) for wait in np.percentile(waits, [50, 95, 100]))
    rate = examples / sum(waits)
    ctx.print_result(f"{rate:,.0f} examples a second, over {len(waits)} batches")
    ctx.print_result(f"latency of a batch: median {median:.3g} ms, 95% within {p95:.3g} ms, longest {longest:.3g} ms")
    latency = {"median": median, "p95": p95, "max": longest}
    return {"examples": examples, "examples_per_second": rate, "latency_ms": latency}


def _timed(batches: Iterator[Any], waits: list[float]) -> Iterator[Any]:
    """Yield the batches, and append the time that each took to `waits`."""
    asked = time.perf_counter()
    for batch in batches:
        waits.append(time.perf_counter() - asked)
        yield batch
        asked = time.perf_counter()


def _new_trace(ctx: ActionContext) -> Path:
    ctx.folder.traces.mkdir(parents=True, exist_ok=True)
    return ctx.folder.path / ctx.checkpoints.unused_trace()


def top_operations(trace: Path, operation: Callable[[Mapping[str, Any]], str | None]) -> list[dict[str, Any]]:
    """Rank operations by self time, which excludes the time of the operations that they call."""
    threads: defaultdict[Any, list[tuple[float, float, str]]] = defaultdict(list)
    for event in json.loads(trace.read_bytes())["traceEvents"]:
        if event.get("ph") == "X" and (name := operation(event)):
            threads[event.get("pid"), event.get("tid")].append((event["ts"], event.get("dur", 0), name))

    microseconds: defaultdict[str, float] = defaultdict(float)
    calls: defaultdict[str, int] = defaultdict(int)
    for spans in threads.values():
        callers: list[tuple[float, str]] = []
        for start, duration, name in sorted(spans, key=lambda span: (span[0], -span[1])):
            while callers and callers[-1][0] <= start:
                callers.pop()
            if callers:
                end, caller = callers[-1]
                microseconds[caller] -= min(duration, end - start)
            callers.append((start + duration, name))
            microseconds[name] += duration
            calls[name] += 1

    total = sum(microseconds.values()) or 1
    ranked = sorted(microseconds.items(), key=lambda item: -item[1])[:_MOST_OPERATIONS]
    return [{"name": name, "calls": calls[name], "ms": own / 1e3, "share": own / total} for name, own in ranked]
