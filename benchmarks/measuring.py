"""What the benchmarks share: interleaved repeats, medians, and a table of ratios beside their targets."""

import argparse
import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HOSTLER = str(Path(sys.executable).parent / "hostler")

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.


@dataclass(frozen=True)
class Row:
    """One measure, beside a baseline's. `at_most` bounds their ratio, and `under` the measure itself."""

    name: str
    value: float
    unit: str
    baseline_name: str
    baseline: float
    at_most: float | None = None
    under: float | None = None

    @property
    def is_met(self) -> bool:
        within_ratio = self.at_most is None or self.value <= self.at_most * self.baseline
        return within_ratio and (self.under is None or self.value < self.under)

    def cells(self) -> list[str]:
        targets = [f"at most {self.at_most:g}x"] if self.at_most is not None else []
        targets += [f"under {self.under:g} {self.unit}"] if self.under is not None else []
        return [
            self.name,
            f"{self.value:.3g} {self.unit}",
            f"{self.baseline_name}: {self.baseline:.3g} {self.unit}",
            f"{self.value / self.baseline:.2f}x" if self.baseline else "",
            ", ".join(targets),
            ("met" if self.is_met else "**missed**") if targets else "",
        ]


def medians(measures: Mapping[str, Callable[[], float]], repeats: int, warm_up: bool = True) -> dict[str, float]:
    """Take the measures in turns, so that a change in the machine's load falls on all alike."""
    names = list(measures)
    if warm_up:  # Fills the file cache.
        for name in names:
            measures[name]()
    taken: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(repeats):
        for name in reversed(names) if turn % 2 else names:
            taken[name].append(measures[name]())
    return {name: statistics.median(values) for name, values in taken.items()}


def run(*command: object, cwd: Path | None = None) -> str:
    """Return a command's output. If it fails, so does the benchmark."""
    done = subprocess.run(list(map(str, command)), cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(done.args)} exited with status {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def wall_seconds(*command: object, cwd: Path | None = None) -> float:
    began = time.perf_counter()
    run(*command, cwd=cwd)
    return time.perf_counter() - began


def cpu_seconds(processes: Iterable[Any]) -> float:
    """From the scheduler, since the usual counters tick only every 10 ms."""
    files = [path for process in processes for path in Path(f"/proc/{process.pid}/task").glob("*/schedstat")]
    return sum(int(path.read_text().split()[0]) for path in files) / 1e9


def machine() -> str:
    load = os.getloadavg()[0]
    return f"{os.cpu_count()} CPUs ({platform.machine()}), Python {platform.python_version()}, load {load:.1f}"


def table(rows: Iterable[Row]) -> str:
    lines = [["measure", "Hostler", "baseline", "ratio", "target", ""], ["---"] * 6, *(row.cells() for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def main(about: str, *all_parts: Callable[[int], Iterable[Row]], repeats: int = 5) -> None:
    """Run the parts that the command line names. Each takes the number of repeats."""
    parts = {part.__name__: part for part in all_parts}
    parser = argparse.ArgumentParser(description=about, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; all if none is given")
    parser.add_argument("--repeats", type=int, default=repeats)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)}")
    os.environ.update(NO_GCE_CHECK="true", TPU_SKIP_MDS_QUERY="1", CUDA_VISIBLE_DEVICES="")
    print(f"{machine()}\n", flush=True)
    rows = [row for name in options.parts or parts for row in parts[name](options.repeats)]
    print(table(rows))
    sys.exit(0 if all(row.is_met for row in rows) else 1)
