"""`hostler doctor --self-test`: run short real jobs, and say what works. Each is a command, as a user would give it."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple

from hostler._core import boot
from hostler._core.cli.command import say
from hostler._core.errors import UsageError
from hostler._core.options.fields import Option
from hostler._core.protocol.endings import error_line
from hostler._core.store.events import read_events
from hostler._core.store.files import make_root, shown_path

_STRATEGIES = {"torch": "ddp", "jax": "jax", "tensorflow": "multi-worker"}
_LIMITS = ("--time-limit=150", "--grace=5", "--start-timeout=90")
_SHOWN_OPTIONS = ("--on", "--nodes", "--gpus-per-node", "--num-gpus", "--devices", "--interface", "--accelerator")
_PACKED_TRIALS, _WATCHED_STEPS = 4, 120
_IDLE_BYTES = 256 * 2**20  # By this much an idle GPU's memory may differ.
_JOBS = "from hostler._core.frameworks.self_test.jobs import *\n"


class Row(NamedTuple):
    name: str
    outcome: Literal["ok", "FAILED", "skipped"]
    detail: str


class _CheckFailedError(Exception):
    """A job has failed, or has given a wrong result."""


def self_test(values: Mapping[str, Any], options: Sequence[Option], root: Path) -> list[Row]:
    """Run the checks with the values of these options. The jobs' folder stays if one fails."""
    try:
        make_root(root)  # A cluster's nodes must see the folder, as they do the root.
        folder = Path(tempfile.mkdtemp(prefix=".self-test-", dir=root.absolute()))
    except OSError as error:
        raise UsageError(f"cannot write in {root}: {error.strerror}; use another --root") from None
    rows: list[Row] = []
    try:
        rows += _SelfTest(folder, values, options).rows()
    finally:
        if any(row.outcome == "FAILED" for row in rows):
            say(f"the jobs' logs are in {shown_path(folder / 'runs')}")
        else:
            shutil.rmtree(folder, ignore_errors=True)
    return rows


class _SelfTest:
    def __init__(self, folder: Path, values: Mapping[str, Any], options: Sequence[Option]) -> None:
        self._folder = folder
        self._flags = [flag for option in options if option.name in values for flag in _flags(option, values)]
        # The table is made to be pasted, so it leaves out what may hold a secret.
        self._shown_flags = [flag for flag in self._flags if flag.partition("=")[0] in _SHOWN_OPTIONS]
        self._workers = [f"--workers={values.get('workers') or 'auto'}"]
        self._one_worker = ["--workers=1", *(["--nodes=1"] if values.get("nodes") else [])]
        self._is_local = values.get("on") in (None, "local") and not values.get("hosts") and not values.get("hostfile")
        self._has_gpus, self._gpu_bytes = False, 0
        (folder / "hostler.toml").write_text("")  # So that the project's defaults for its own jobs do not count.
        (folder / "probe.py").write_text(_JOBS)

    def rows(self) -> Iterator[Row]:
        if self._shown_flags:
            yield Row("options", "ok", shlex.join(self._shown_flags))
        try:
            before = self._probe("first")
        except _CheckFailedError as failure:
            yield Row("a job starts", "FAILED", f"{failure}; try `hostler doctor`, and `hostler run --verbose`")
            return
        self._has_gpus = any(each["device"] != "cpu" for each in before)
        gpus = [gpu for each in before for gpu in each["gpus"].values()]
        self._gpu_bytes = min((gpu["total"] for gpu in gpus), default=0)
        if self._is_local and not self._has_gpus and self._workers == ["--workers=auto"]:
            self._workers = ["--workers=2"]
        yield Row("a job starts", "ok", _hosts_text(before))
        if gpus:
            yield from self._rows_of_the_driver()
            yield _utilization(gpus)
        if not all(each["has_numpy"] for each in before):
            yield Row("the frameworks", "skipped", "the checks need NumPy on every host: pip install numpy")
            return
        for framework in _STRATEGIES:
            versions = {each["frameworks"].get(framework) for each in before}
            if None in versions:
                yield Row(framework, "skipped", "it is not installed" + (" on every host" if len(versions) > 1 else ""))
            else:
                yield Row(framework, "ok", ", ".join(sorted(versions)))
                yield from self._rows_of(framework)
        yield _row(
            "GPU memory is free afterwards",
            lambda: self._free_memory(before),
            "look in nvidia-smi for a process that is left; another user's job counts too",
        )

    def _rows_of_the_driver(self) -> Iterator[Row]:
        advice = "name the GPUs in CUDA_VISIBLE_DEVICES as `nvidia-smi -L` does, and report this table"
        yield _row("CUDA and NVML number the GPUs alike", self._numbering, advice)
        yield _row("a start of CUDA is seen before a fork", self._fork_checks, "give --cold to your runs")
        advice = "do not set CUDA_VISIBLE_DEVICES in the code of a sweep or of a queued run"
        yield _row("code that asks for GPU 0 keeps to its own", self._own_gpus, advice)
        if self._is_local:
            yield _row("the queue sees who is on each GPU", self._queue_view, "try `hostler queue`")

    def _ask_cuda(self, question: str) -> Any:
        arguments = [*self._one_worker, "--cold", "probe.py:ask_cuda", f"--question={question}"]
        return self._command("run", f"--name=cuda-{question}", *arguments)["result"]

    def _numbering(self) -> str:
        _require(found := self._ask_cuda("numbering"), "CUDA does not start, or shows no GPU")
        by_nvml, by_cuda = found
        is_alike = len(by_nvml) == len(by_cuda) and all(map(str.startswith, by_cuda, by_nvml))
        _require(is_alike, "a job would lock one GPU and use another")
        return _counted(len(by_cuda), "GPU")

    def _fork_checks(self) -> str:
        was_started, could_fork, is_started, can_fork = self._ask_cuda("fork_checks")
        _require(could_fork and not was_started, "Hostler's own checks start CUDA")
        _require(is_started or not can_fork, "it is not seen")
        return "so such a worker starts cold"

    def _own_gpus(self) -> str | Row:
        if not find_spec("optuna"):
            return _skipped("a sweep needs Optuna: pip install optuna")
        arguments = ["--gpus-per-trial=1", "probe.py:ask_cuda", "trial=0,1", "--question=first_gpus"]
        folder = Path(self._command("sweep", "--name=cuda-first_gpus", *arguments)["path"])
        events = [each for path in folder.glob("*/events.jsonl") for each in read_events(path)]
        results = [each["value"] for each in events if each["event"] == "result"]
        _require(len(results) == 2 and all(own and own == got for own, got in results), "it has got another")
        return f"2 trials on {_counted(len({own[0] for own, _ in results}), 'GPU')}"

    def _queue_view(self) -> str:
        from hostler._core.machine.devices import gpu_uuids
        from hostler._core.machine.gpu_processes import occupying_processes

        busy = [f"GPU {place} has {pids}" for place in range(len(gpu_uuids())) if (pids := occupying_processes(place))]
        return f"processes hold GPUs: {'; '.join(busy)}" if busy else "no process holds a GPU"

    def _rows_of(self, framework: str) -> Iterator[Row]:
        (self._folder / f"with_{framework}.py").write_text(f"import {framework}\n{_JOBS}")
        gang = [*self._workers, f"--strategy={_STRATEGIES[framework]}"]
        try:
            cold = self._job("run", framework, "compute", "--cold", *gang)["results"]
        except _CheckFailedError as failure:
            advice = f"check that {framework} computes on this device by itself, and that hosts reach each other"
            yield Row(f"{framework}: computes on each device", "FAILED", f"{failure}; {advice}")
            return
        yield Row(f"{framework}: computes on each device", "ok", _counted(len(cold), "worker"))
        ended: dict[str, Any] = {}

        def restart() -> str:
            ended.update(self._job("run", framework, "crash_and_go_on", "--restarts=1", *gang))
            _require(all(each["is_restored"] for each in ended["results"]), "the state has not come back as it was")
            return "from a checkpoint that was saved in the background"

        yield _row(f"{framework}: restarts after a kill", restart, "try a --root on another disk")
        if not ended:
            for check in ("a warm fork equals a cold start", "all-reduce"):
                yield Row(f"{framework}: {check}", "skipped", "it is part of the job above")
        else:
            advice = "give --cold to your runs, and report this table"
            yield _row(f"{framework}: a warm fork equals a cold start", lambda: _warm(ended, cold), advice)
            advice = "name the network with --interface, and try --env NCCL_DEBUG=INFO or --env NCCL_P2P_DISABLE=1"
            yield _row(f"{framework}: all-reduce", lambda: _all_reduce(ended["results"]), advice)
        advice = "do not rely on --memory-fraction, or on a --gpus-per-trial below 1"
        yield _row(f"{framework}: memory limit", lambda: self._memory_limit(framework), advice)
        advice = "raise --gpus-per-trial, and see whether the GPU is in use or in exclusive mode"
        yield _row(f"{framework}: packed trials", lambda: self._packed_trials(framework), advice)
        if framework == "torch":
            yield from self._rows_of_watching()

    def _rows_of_watching(self) -> Iterator[Row]:
        """Compare a loop that Hostler watches with one that it does not."""
        advice, job = "give --no-integrations to your runs, and report this table", "with_torch.py:train"
        arguments = [*self._one_worker, job, f"--steps={_WATCHED_STEPS}", "--framework=torch"]
        try:
            plain = self._command("run", "--name=torch-plain", "--no-integrations", *arguments)["result"]
            watched = self._command("run", "--name=torch-watched", *arguments)
            is_seen = (watched["step"] or 0) >= _WATCHED_STEPS and "loop/loss" in watched["metrics"]
            _require(is_seen, "the loop's steps or its loss were not seen")
            _require(watched["result"]["weights"] == plain["weights"], "the weights differ")
        except _CheckFailedError as failure:
            yield Row("torch: watching changes no weight", "FAILED", f"{failure}; {advice}")
            return
        yield Row("torch: watching changes no weight", "ok", "bit for bit")
        yield _row("torch: watching makes no GPU wait", lambda: _waits(plain, watched["result"]), advice)
        yield _row("torch: watching breaks no compiled graph", lambda: _graphs(plain, watched["result"]), advice)

    def _memory_limit(self, framework: str) -> str | Row:
        if not self._gpu_bytes:
            return self._without_nvml()
        options, argument = [*self._one_worker, "--memory-fraction=0.1"], f"--total-bytes={self._gpu_bytes}"
        is_refused = self._job("run", framework, "exceed_limit", *options, arguments=[argument])["result"]
        _require(is_refused, "a worker with a tenth of a GPU's memory has taken more")
        return "a worker with a tenth of a GPU is refused a quarter"

    def _packed_trials(self, framework: str) -> str | Row:
        if not find_spec("optuna"):
            return _skipped("a sweep needs Optuna: pip install optuna")
        options = ["--parallel=2"] if self._is_local else []
        if self._has_gpus:
            options = [f"--gpus-per-trial={1 / _PACKED_TRIALS}"]
        numbers = range(_PACKED_TRIALS)
        arguments = [f"trial={','.join(map(str, numbers))}", f"held_bytes={self._gpu_bytes // _PACKED_TRIALS // 3}"]
        sweep = self._job("sweep", framework, "hold_memory", *options, arguments=arguments)
        values = {trial["value"] for trial in sweep["trials"]}
        _require(values == {number + 1 for number in numbers}, "not all trials have succeeded")
        return f"{_PACKED_TRIALS} trials" + (", each with a quarter of a GPU" if self._has_gpus else " on CPUs")

    def _free_memory(self, before: Sequence[Any]) -> str | Row:
        if not self._gpu_bytes:
            return self._without_nvml()
        earlier, now = _used_bytes(before), _used_bytes(self._probe("last"))
        if not (gains := [now[gpu] - earlier[gpu] for gpu in earlier.keys() & now.keys()]):
            return _skipped("the scheduler has given the last job other GPUs")
        _require(max(gains) <= _IDLE_BYTES, f"{max(gains) >> 20} MiB more are in use than before")
        return "no more is in use than before"

    def _without_nvml(self) -> Row:
        return _skipped(
            "NVML does not know these GPUs' memory: see `hostler doctor` there" if self._has_gpus else "there is no GPU"
        )

    def _probe(self, name: str) -> list[Any]:
        return list(self._command("run", f"--name=probe-{name}", *self._workers, "probe.py:probe")["results"])

    def _job(self, command: str, framework: str, function: str, *options: str, arguments: Sequence[str] = ()) -> Any:
        target, name = f"with_{framework}.py:{function}", f"--name={framework}-{function}"
        return self._command(command, name, *options, target, *arguments, f"--framework={framework}")

    def _command(self, command: str, name: str, *rest: str) -> Any:
        say(f"running {name.removeprefix('--name=')}" + ("" if self._is_local else ", once it has its machines"))
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HOSTLER_")}
        # The job runs in another folder.
        given = [os.path.abspath(each) for each in environment.get("PYTHONPATH", "").split(os.pathsep) if each]
        environment |= {"PYTHONPATH": os.pathsep.join(given)} if given else {}
        argv = [*boot.command(boot.COMMAND_LINE), command, "--json", name, *_LIMITS, *self._flags, *rest]
        with subprocess.Popen(
            argv, cwd=self._folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, errors="replace"
        ) as process:
            try:
                output, said = process.communicate()
            except KeyboardInterrupt:
                process.terminate()  # It stops its job, and cancels one that is queued.
                process.communicate()
                raise
        if not output:
            problem = said.rpartition("error: ")[2].strip()
            if process.returncode == 2 and "--name=probe-first" in argv:
                raise UsageError(problem)
            raise _CheckFailedError(" ".join(problem.split())[-300:])
        summary = json.loads(output)
        if summary["status"] == "failed":
            raise _CheckFailedError(_first_error(Path(summary["path"])))
        _require(summary["status"] == "succeeded", "it has not ended in time")
        return summary


def _row(name: str, check: Callable[[], str | Row], advice: str) -> Row:
    """Return the row of a check, which returns its detail or `_skipped`, or raises."""
    try:
        found = check()
    except _CheckFailedError as failure:
        return Row(name, "FAILED", f"{failure}; {advice}")
    return found._replace(name=name) if isinstance(found, Row) else Row(name, "ok", found)


def _skipped(why: str) -> Row:
    return Row("", "skipped", why)


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise _CheckFailedError(problem)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}s" if count > 1 else f"{count} {noun}"


def _first_error(folder: Path) -> str:
    """Return why a job has failed. After a restart, its last error may be only a consequence."""
    events = list(read_events(folder / "events.jsonl"))
    errors = [each for each in events if each["event"] == "failure" and each["type"] != "SIGKILL"]
    last = (each.get("error") for each in events if each["event"] == "ended")
    return next((error_line(error) for error in (*errors, *last) if error), "it has failed")


def _utilization(gpus: Sequence[Any]) -> Row:
    name, percents = "NVML gives each GPU's utilization", [gpu["percent"] for gpu in gpus]
    if None in percents:
        return Row(name, "skipped", "it gives none, as for a MIG instance, so runs will not show it")
    return Row(name, "ok", f"at most {max(percents)}% before the checks")


def _warm(ended: Mapping[str, Any], cold: Sequence[str]) -> str | Row:
    events = read_events(Path(ended["path"], "events.jsonl"))
    if reasons := [each["reason"] for each in events if each["event"] == "worker-mode" and not each["warm"]]:
        _require("survive a fork" in str(reasons[0]) or "Linux" in str(reasons[0]), f"it starts cold: {reasons[0]}")
        return _skipped(str(reasons[0]))
    _require([each["digest"] for each in ended["results"]] == list(cold), "the results differ")
    return "bit for bit"


def _all_reduce(results: Sequence[Any]) -> str | Row:
    _require(all(each["is_summed"] for each in results), "the sum is wrong")
    if (devices := results[0]["devices"]) == 1:
        return _skipped("there is only one device")
    return f"{min(each['bytes_per_second'] for each in results) / 1e9:.2g} GB/s of data, over {devices} devices"


def _waits(plain: Mapping[str, Any], watched: Mapping[str, Any]) -> str | Row:
    if plain["waits"] is None:
        return _skipped("there is no GPU")
    _require(watched["waits"] <= plain["waits"], f"the loop has waited {watched['waits']} times, not {plain['waits']}")
    return f"in {_WATCHED_STEPS} steps"


def _graphs(plain: Mapping[str, Any], watched: Mapping[str, Any]) -> str | Row:
    if plain["graphs"] is None:
        return _skipped("this torch cannot compile on this Python")
    _require(
        watched["graphs"] == plain["graphs"], f"its graphs and breaks are {watched['graphs']}, not {plain['graphs']}"
    )
    return f"{_counted(plain['graphs'][0], 'graph')}, with the hooks and without"


def _hosts_text(probes: Sequence[Any]) -> str:
    hosts, gpus = sum(each["is_first_on_host"] for each in probes), sum(each["device"] != "cpu" for each in probes)
    models = sorted({gpu["model"] for each in probes for gpu in each["gpus"].values()})
    text = f"{_counted(hosts, 'host')}, {_counted(gpus, 'GPU') if gpus else 'no GPU'}"
    return text + (f": {'; '.join(models)}" if models else "")


def _used_bytes(probes: Sequence[Any]) -> dict[tuple[str, str], int]:
    return {(each["host"], name): gpu["used"] for each in probes for name, gpu in each["gpus"].items()}


def _flags(option: Option, values: Mapping[str, Any]) -> list[str]:
    """Spell a value for a command that runs in another folder."""
    value = values[option.name]
    if option.name == "workers" or value is None:
        return []
    items = value if isinstance(value, tuple | list) else [value]
    return [f"{option.flag}={os.path.abspath(item) if option.is_path else item}" for item in items]
