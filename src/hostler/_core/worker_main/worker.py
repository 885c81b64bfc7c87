"""A worker process, from its spec to its exit status."""

from __future__ import annotations

import dataclasses
import faulthandler
import io
import json
import os
import signal
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar
from urllib.parse import urlsplit

from hostler._core import boot, integrations
from hostler._core.errors import UsageError
from hostler._core.files import installing
from hostler._core.files.programs import FILES_VARIABLE
from hostler._core.frameworks import adapters
from hostler._core.frameworks.adapters import Setup
from hostler._core.frameworks.import_hooks import when_imported
from hostler._core.integrations import variables_for_subprocesses
from hostler._core.integrations.generators import draw_seed
from hostler._core.job import placeholders
from hostler._core.job.job import Job
from hostler._core.job.values import is_too_large_for_json, scores_in, script_argv, script_params, to_json
from hostler._core.job.variables import INSTALLED_PROJECT, PROXY_VARIABLES, WANDB_PARAMS_VARIABLE
from hostler._core.protocol import messages
from hostler._core.store.layout import WANDB_CONFIG
from hostler._core.sync.scratch import FETCHED_TIME
from hostler._core.warm.guard import Preloaded, StalenessGuard
from hostler._core.worker import api, background, loading
from hostler._core.worker.connection import WorkerConnection
from hostler._core.worker.control_file import ControlFile
from hostler._core.worker.exceptions import describe_failure
from hostler._core.worker.managed import WORKER_VARIABLE, ManagedRuntime
from hostler._core.worker.stack_dumps import dump_stacks_to
from hostler._core.worker_main import execution, stand_in
from hostler._core.worker_main.exit import (
    exit_worker,
    flush_streams,
    interrupt_behind,
    watch_remaining_threads,
)
from hostler._core.worker_main.signals import HELD_SIGNALS, run_interruptibly

T = TypeVar("T")

# Past this, starting again would repeat real work, so a lost setting fails the attempt.
_RESTARTABLE_SECONDS = 30
_MOST_RESULT_BYTES = 8 * 1024 * 1024  # In the events, which every command reads.


def main(connection: str, control: str) -> NoReturn:
    """Start in a new interpreter."""
    worker = WorkerProcess(int(connection), int(control))
    status = worker.run()
    if status:
        # A full teardown could wait on peers that are gone.
        exit_worker(status, ())
    sys.exit(0)


def start_forked(connection: int, control: int, preloaded: Preloaded) -> NoReturn:
    """Start in a fork of the template."""
    worker = WorkerProcess(connection, control)
    worker.enter_environment()
    worker.warm_up(preloaded)
    exit_worker(worker.run(), preloaded.modules)


class WorkerProcess:
    """Sets this process up as its `WorkerSpec` says, runs the target on the main thread, and reports how it ended."""

    def __init__(self, connection: int, control: int) -> None:
        self._control = ControlFile(control)
        self._spec = self._control.spec()
        self._connection = WorkerConnection(connection, self._spec["runtime"]["agent_address"])
        self._runtime = ManagedRuntime(self._spec["runtime"], self._connection, self._control)
        self._job = Job.from_json(self._spec["job"])
        self._files = self._spec["files"]
        if copy := self._files["copy"]:
            self._job = dataclasses.replace(self._job, cwd=copy + self._files["cwd"])
        self._guard: StalenessGuard | None = None
        self._pid, self._born = os.getpid(), time.monotonic()

    def enter_environment(self) -> None:
        self._variables = self._spec["variables"] | {WORKER_VARIABLE: self._runtime.export()}
        if (wandb_config := self._job.wandb_config) is not None:
            self._variables[WANDB_PARAMS_VARIABLE] = str(self._runtime.run_dir() / WANDB_CONFIG)
        self._variables |= host_variables({**os.environ, **self._variables}, self._spec["proxy_exceptions"])
        if (target := self._job.target).kind != "call" and target.sys_path:  # For the Pythons that it starts.
            folders = [*target.sys_path, os.environ.get("PYTHONPATH", "")]
            self._variables["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        if self._job.settings.install:
            self._variables[INSTALLED_PROJECT] = (self._files["copy"] or "") + self._files["top"]
        os.environ.update(self._variables)
        remote_files = self._runtime.remote_files
        fetched = [Path(each) for each in self._spec["files_to_fetch"] if not os.path.exists(each)]
        if remote_files:
            for folder in (self._job.cwd, self._runtime.run_dir()):
                os.makedirs(folder, exist_ok=True)
            for path in fetched:
                remote_files.fetch(path)
        if WANDB_PARAMS_VARIABLE in self._variables:
            params = self._filled(self._job.params if wandb_config is None else wandb_config)
            if wandb_config is not None or params != self._job.params:
                from hostler._core.store.folder import Folder

                Folder(self._runtime.run_dir(), "").write_wandb_config(params)
        for path in fetched if remote_files else ():
            os.utime(path, ns=(FETCHED_TIME, FETCHED_TIME))
        if os.path.isdir(self._files["top"]):  # The user may have deleted a folder of the project since.
            os.makedirs(self._job.cwd, exist_ok=True)
        os.chdir(self._job.cwd)
        if cpus := self._spec["cpus"]:
            os.sched_setaffinity(0, cpus)

    def warm_up(self, preloaded: Preloaded) -> None:
        """Go on in this fork if that is the same as a cold start, and else become a new interpreter."""
        self._cold_environment = preloaded.environment | self._variables
        reason = self._spec["cold_reason"] or preloaded.cold_reason
        if not reason and (path := preloaded.shadowed_in(self._job.target.first_paths(self._job.cwd))):
            reason = f"{path} has the name of a preloaded module"
        if not reason and (name := preloaded.read_otherwise(self._variables)):
            reason = f"a preloaded library read {name} as it was imported, and each worker has its own"
        if reason:
            self._go_cold(reason)
        self._connection.send(messages.StartMode(warm=True, reason=None))
        self._guard = StalenessGuard(preloaded, self._on_stale)
        self._guard.arm()

    def run(self) -> int:
        for descriptor in (self._connection.descriptor, self._control.descriptor):
            os.set_inheritable(descriptor, False)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)
        faulthandler.enable(2)
        dump_stacks_to(self._control.descriptor)
        api.install(self._runtime)
        setup = Setup(
            self._job.settings,
            self._runtime.rank_info,
            self._spec["gpu_memory"],
            self._joining,
            self._control.is_last,
            self._spec["address"],
            self._spec["frameworks"],
            draw_seed(self._runtime.earlier_states(), str(self._runtime.rank_info.rank)),
        )
        running = execution.active = execution.Execution(self._filled_job(), setup, self._runtime, self._on_begin)
        try:
            try:
                run_interruptibly(lambda: self._run_target(running), self._spec["runtime"]["ignores_sigterm"])
            except SystemExit as exit:
                if exit.code not in (None, 0) or os.getpid() != self._pid:
                    raise
            background.finish()
            if os.getpid() == self._pid:
                self._report_result(running.result, running.objective)
                adapters.finish(setup, ended_well=True)
                watch_remaining_threads(lambda: self._connection.send(messages.ThreadsRemain()))
            return 0
        except BaseException as error:
            status = self._report_failure(_after_saves(error))
            adapters.finish(setup, ended_well=False)
            return status
        finally:
            execution.active = None

    def _run_target(self, running: execution.Execution) -> None:
        job, target, argv = running.job, self._job.target, self._argv()
        installing.install(self._files, when_imported)
        if self._job.settings.install:
            from hostler._core.worker.installed_project import redirect

            redirect(os.environ[INSTALLED_PROJECT])
        loading.prepare_interpreter(target, argv)
        if self._spec["debugger_input"]:
            from hostler._core.worker_main.debugger import read_terminal_in_debugger

            read_terminal_in_debugger(self._spec["debugger_input"])
        os.environ.update(self._variables_for_subprocesses(os.environ))
        if self._guard:
            self._guard.forget_writes()
        loading.new_main_module()
        if target.binds_arguments or target.kind == "notebook":
            stand_in.offer(job, self._spec["call_file"], self._replacements())
        integrations.guard_gpus(self._spec["runtime"], self._spec["frameworks"])
        adapters.configure(running.setup)
        if self._spec["runtime"]["integrations"]:
            integrations.install()
        if not self._spec["runtime"]["resumable"]:
            return self._start(running)
        from hostler._core import resumable

        resumable.install()
        try:
            self._start(running)
        except BaseException as error:
            resumable.end(error)
            raise
        return resumable.end(None)

    def _start(self, running: execution.Execution) -> None:
        job, target = running.job, self._job.target
        if self._spec["serves"]:
            self._connection.send(messages.Joined())
            adapters.serve()
        elif target.kind == "call":
            function, params = loading.load_call(self._spec["call_file"])
            if job.moves:
                from hostler._core.store.places import moved

                params = moved(params, job.moves)
            running.call(function, job.args, {**self._filled(params), **job.params})
        elif target.function:
            running.call(loading.load_function(target), job.args, job.params)
        elif target.calls_main:
            loading.run_as_main(target)
        else:
            running.build_strategy()
            self._on_script_begin()
            with running.scope():
                loading.run_as_main(target)

    def _filled(self, value: T) -> T:
        return placeholders.filled(value, self._replacements(), partial(installing.with_actual_paths, self._files))

    def _replacements(self) -> dict[str, str]:
        return {
            placeholders.RUN_DIR: str(self._runtime.run_dir()),
            placeholders.NAME: self._spec["variables"]["HOSTLER_RUN_NAME"],
            placeholders.SEED: str(self._job.settings.seed or 0),
        }

    def _filled_job(self) -> Job:
        """Return the job with the arguments of this very attempt."""
        job = self._job
        args, params, spellings = self._filled(
            ((*self._args(), *self._spec["runtime"]["resume_args"]), job.params, job.spellings)
        )
        return dataclasses.replace(job, args=args, params=params, spellings=spellings)

    def _args(self) -> tuple[str, ...]:
        """Return the job's arguments, with the value of each variable that a macro in them stands for."""
        args = self._job.args
        for macro, value in self._macros().items():
            args = tuple(argument.replace(macro, value) for argument in args)
        return args

    def _macros(self) -> dict[str, str]:
        return {f"${{envvar:{name}}}": os.environ.get(name, "") for name in self._job.macros}

    def _with_macros(self, params: dict[str, Any]) -> dict[str, Any]:
        """Undo `_args` for the record, which must not hold the variables' values."""
        from hostler._core.options.redaction import redacted, stand_ins_for

        return dict(redacted(params, stand_ins_for(self._args(), self._job.args)))

    def _argv(self) -> list[str]:
        job, argv = self._job, self._spec["argv"]
        if argv is None and job.target.binds_arguments:
            argv = self._args()
        elif argv is None:
            # A program's first arguments may be a subcommand, or a launcher's own.
            given, args = script_argv(job.params), self._args()
            argv = (*args, *given) if job.target.is_program else (*given, *args)
        return self._filled([*argv, *self._spec["runtime"]["resume_args"]])

    def _variables_for_subprocesses(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Return what gives the Pythons that this worker starts its view, and its hooks if it is a program."""
        variables = {}
        if copy := self._files["copy"]:
            from hostler._core.files.working_copy import variables_in

            variables = variables_in(copy, self._files["top"], self._job.cwd, dict(environment))
        only_freezes: Literal["", "always", "unless-spawned"] = "" if self._job.target.is_program else "unless-spawned"
        if not self._spec["runtime"]["integrations"]:
            only_freezes = "always"
        variables |= variables_for_subprocesses({**environment, **variables}, only_freezes)
        return variables | {FILES_VARIABLE: json.dumps(self._files)}

    def _on_script_begin(self) -> None:
        """Record a script's arguments with their placeholders, so that repeating the run does not write into it."""
        job = self._job
        self._on_begin(script_params(job.params, job.args) if self._spec["argv"] is None else job.params)

    def _on_begin(self, params: Mapping[str, Any]) -> None:
        if self._job.macros:
            params = self._with_macros(to_json(params, exact=True))
        config, defaults = to_json(params, exact=True), execution.active.defaults if execution.active else {}
        called = messages.TargetCalled(params=to_json(params), config=config, defaults=defaults)
        # Only binding tells more than the `config.yaml` that the folder was made with.
        tells_more = self._job.target.binds_arguments and (self._job.args or not self._runtime.is_trial)
        if tells_more and self._spec["rank"] == 0:
            self._connection.ask(called)
        else:
            self._connection.send(called)

    @contextmanager
    def _joining(self) -> Iterator[None]:
        self._runtime.has_reported = True
        self._connection.send(messages.Joining())
        yield
        self._connection.send(messages.Joined())

    def _report_result(self, result: Any, objective: Any) -> None:
        is_large = is_too_large_for_json(result, _MOST_RESULT_BYTES)
        pickled = _pickled(result) if is_large or (self._spec["pickles"] and result is not None) else b""
        if is_large and pickled:
            result = f"<{type(result).__name__} of {len(pickled):,} bytes, in result-{self._spec['rank']}.pickle>"
        self._connection.send(messages.TargetReturned(value=to_json(result), scores=scores_in(objective), data=pickled))
        if self._spec["reports_late_imports"] and self._guard and (modules := self._guard.late_imports()):
            self._connection.send(messages.LateImports(modules=modules))

    def _report_failure(self, error: BaseException) -> int:
        """Tell the launcher, and return the exit status. Waiting for the exit will not do: an exit handler may hang."""
        status = 1
        if isinstance(error, SystemExit):
            status = error.code % 256 if isinstance(error.code, int) else int(error.code is not None)
            if not isinstance(error.code, int | None):
                print(error.code, file=sys.stderr)
        if os.getpid() != self._pid:  # The user's code forked, and its child came back here.
            if not isinstance(error, SystemExit):
                sys.excepthook(type(error), error, error.__traceback__)
            return status
        flush_streams()
        if interrupt := interrupt_behind(error):
            error, status = interrupt, 128 + signal.SIGINT
            # An interrupt in a `finally` block must not hide the error that led there.
            if isinstance(error.__context__, Exception):
                self._connection.send(messages.InterruptHidError(error=describe_failure(error.__context__)))
        pickled = _pickled(error) if self._spec["pickles"] and isinstance(error, Exception) else b""
        self._connection.send(messages.TargetRaised(error=describe_failure(error), status=status, data=pickled))
        if isinstance(error, Exception) and not _is_stock(sys.excepthook):
            sys.excepthook(type(error), error, error.__traceback__)
        return status or 1

    def _on_stale(self, reason: str) -> None:
        young = time.monotonic() - self._born < _RESTARTABLE_SECONDS
        has_descriptors = self._connection.has_first_socket and self._control.is_open()
        self._connection.send(messages.TemplateIsStale(reason=reason))
        if young and has_descriptors and not self._runtime.has_reported and os.getpid() == self._pid:
            self._go_cold(reason)
        # Raising would not do: code often catches an import's errors, and would go on without its setting.
        problem = f"{reason}, too late for a warm worker; use --cold, or set variables with --env"
        if os.getpid() != self._pid:
            print(f"error: {problem}", file=sys.stderr, flush=True)
        else:
            self._report_failure(_after_saves(UsageError(problem)))
        os._exit(1)

    def _go_cold(self, reason: str) -> NoReturn:
        self._connection.send(messages.StartMode(warm=False, reason=reason))
        flush_streams()
        os.chdir(self._job.cwd)
        is_command = self._job.target.kind == "command"
        for descriptor in (self._connection.descriptor, self._control.descriptor):
            os.set_inheritable(descriptor, not is_command)
        if is_command:
            self._become_command()
        signal.pthread_sigmask(signal.SIG_BLOCK, HELD_SIGNALS)
        command = boot.command(boot.WORKER, self._connection.descriptor, self._control.descriptor)
        os.execve(command[0], command, self._cold_environment)

    def _become_command(self) -> NoReturn:
        from hostler._core.job.commands import command_line, with_own_programs

        self._on_script_begin()
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, HELD_SIGNALS)
        program, environment = (
            self._job.target.location,
            with_own_programs({"PYTHONUNBUFFERED": "1"} | self._cold_environment),
        )
        environment |= self._variables_for_subprocesses(environment)
        command = command_line([self._filled(program), *self._argv()], environment, self._spec["gpu_count"])
        try:
            os.execvpe(command[0], command, environment)
        except OSError as error:
            print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr, flush=True)
            os._exit(127)


def _after_saves(error: BaseException) -> BaseException:
    """Finish the background saves of code that has raised, and return the error to report."""
    try:
        background.finish(after_failure=not interrupt_behind(error))
    except Exception as failure:
        if interrupt_behind(error):
            return failure  # It must not look like a clean stop.
        print(f"hostler: warning: the last checkpoint was not saved: {failure}", file=sys.stderr)
    return error


def _pickled(value: Any) -> bytes:
    """Return the value for a Python caller, or nothing if it cannot travel: its repr stands for it then."""
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps(value))
    except Exception:
        return b""


def _is_stock(hook: Any) -> bool:
    """Tell whether an exception hook would only print the traceback again, as PyTorch's does."""
    return hook is sys.__excepthook__ or str(getattr(hook, "__module__", "")).startswith(("torch.", "exceptiongroup"))


def host_variables(environment: Mapping[str, str], peers: Sequence[str]) -> dict[str, str]:
    """Return what to add to a worker's environment. `peers` are the addresses of its job's hosts."""
    variables = _bypassing_proxy(environment, peers) if peers else {}
    # W&B would ask every trial for a key, and none has a terminal.
    if WANDB_PARAMS_VARIABLE in environment and "WANDB_MODE" not in environment and not has_wandb_login(environment):
        variables["WANDB_MODE"] = "offline"
    return variables


def has_wandb_login(environment: Mapping[str, str]) -> bool:
    import netrc

    if environment.get("WANDB_API_KEY") or environment.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    try:
        hosts = netrc.netrc(environment.get("NETRC") or os.path.expanduser("~/.netrc")).hosts
    except (OSError, netrc.NetrcParseError):
        return False
    server = urlsplit(environment.get("WANDB_BASE_URL", "")).netloc
    # `wandb login --host` keeps another server's name in a settings file, and so any entry of its form counts.
    return any("wandb" in host or host == server or login == "user" for host, (login, _, _) in hosts.items())


def _bypassing_proxy(environment: Mapping[str, str], peers: Sequence[str]) -> dict[str, str]:
    """gRPC, which JAX and TensorFlow connect by, would send even loopback traffic to the proxy."""
    if not any(environment.get(name) for name in PROXY_VARIABLES):
        return {}
    earlier = {name: environment.get(name) for name in ("no_proxy", "NO_PROXY", "no_grpc_proxy")}
    earlier["no_proxy"] = earlier["no_proxy"] or earlier["NO_PROXY"] or ""
    return {name: ",".join(filter(None, [value, *peers])) for name, value in earlier.items() if value is not None}
