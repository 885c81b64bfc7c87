"""`python -m hostler.entry_point`: one task of a cluster that someone else started."""

from __future__ import annotations

import dataclasses
import enum
import os
from dataclasses import dataclass

from hostler._core.cli.command import HELP, help_text, say
from hostler._core.errors import UsageError
from hostler._core.job.job import Job
from hostler._core.job.outside_cluster import parse_tf_config
from hostler._core.job.settings import Settings
from hostler._core.job.strategies import NO_STRATEGY, strategy_name
from hostler._core.job.target import parse_target
from hostler._core.options.fields import FlagReader, option, options_of, pick, switch, text
from hostler._core.worker import loading
from hostler._core.worker.arguments import bind_arguments
from hostler._core.worker.parameters import read_signature
from hostler._core.worker_main.cluster_task import as_cluster_task

_USAGE = "python -m hostler.entry_point --module-name MODULE --function-name FUNCTION [OPTIONS] [ARGS...]"


class DistributionStrategyType(enum.Enum):
    """The strategy that `python -m hostler.entry_point` has built. Each value is the name of TensorFlow's class.

    A function gets it by naming a parameter `distribution_strategy_type`. Without a strategy that is None.

    Example:
        >>> from hostler.entry_point import DistributionStrategyType
        >>> DistributionStrategyType.MIRRORED.value
        'tf.distribute.MirroredStrategy'
    """

    ONE_DEVICE = "tf.distribute.OneDeviceStrategy"
    MIRRORED = "tf.distribute.MirroredStrategy"
    CENTRAL_STORAGE = "tf.distribute.experimental.CentralStorageStrategy"
    MULTI_WORKER = "tf.distribute.MultiWorkerMirroredStrategy"
    PARAMETER_SERVER = "tf.distribute.ParameterServerStrategy"
    TPU = "tf.distribute.TPUStrategy"


def _strategy(value: str) -> str:
    return NO_STRATEGY.name if value.strip().lower() in ("", "none") else strategy_name(value)


@dataclass(frozen=True)
class _Options:
    module_name: str | None = option(None, text, "MODULE", "the module to import")
    function_name: str | None = option(None, text, "FUNCTION", "the function in it to call")
    distribution_strategy_type: str = option(
        NO_STRATEGY.name, _strategy, "NAME", "such as tf.distribute.MirroredStrategy"
    )
    use_distribution_strategy_scope: bool = switch(False, "call the function inside strategy.scope()")


def run_task(command_line: list[str]) -> int:
    options = [*options_of(_Options), HELP]
    reader, args = FlagReader(options), []
    while command_line:
        if not reader.take(command_line):
            args.append(command_line.pop(0))
    given = pick(_Options, reader.values)
    if reader.values.get("help"):
        print(
            help_text(_USAGE, "Call a function as the task of the cluster that TF_CONFIG describes.", options, (), ())
        )
        return 0
    if not (given.module_name and given.function_name):
        raise UsageError(f"name the module and the function: {_USAGE}")
    strategy = given.distribution_strategy_type
    target = parse_target(f"{given.module_name}:{given.function_name}")
    job = Job(target, Settings(strategy=strategy, strategy_scope=given.use_distribution_strategy_scope))
    with as_cluster_task(job, parse_tf_config(os.environ.get("TF_CONFIG"))) as running:
        loading.prepare_interpreter(target, args)
        function = loading.load_function(target)
        signature = read_signature(function, ["strategy", "distribution_strategy", "distribution_strategy_type"])
        arguments = bind_arguments(signature, args, {}, lambda problem: say(f"warning: {problem}"))
        named = {each.path for each in signature.supplied}
        supplied = {
            "distribution_strategy": running.build_strategy(),
            "distribution_strategy_type": DistributionStrategyType.__members__.get(strategy.upper().replace("-", "_")),
        }
        extra = {name: value for name, value in supplied.items() if signature.takes_any or name in named}
        running.call_bound(function, dataclasses.replace(arguments, values=arguments.values | extra))
    return 0
