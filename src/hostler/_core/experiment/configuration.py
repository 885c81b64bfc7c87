"""The fields and options of an action, and what it inherits of those that the model was trained with.

Each checkpoint holds `Configuration.record()` in its `progress.json`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

from hostler._core.errors import UsageError
from hostler._core.experiment.experiment import Experiment
from hostler._core.experiment.settings import EffectiveSettings
from hostler._core.job.secrets import hidden
from hostler._core.job.values import as_text, to_json
from hostler._core.options.fields import as_flag
from hostler._core.worker.api import current
from hostler._core.worker.arguments import Arguments, bind_arguments
from hostler._core.worker.conversion import convert
from hostler._core.worker.parameters import Parameter

# Where an Experiment has a field of one of these names, it and the option are one value.
_SHARED = ("batch_size", "epochs", "max_steps")
# Options that change what is learned, and so are inherited as fields are.
_INHERITED_OPTIONS = ("batch_size", "accumulate_steps", "mixed_precision", "clip_grad_norm")


class Record(TypedDict):
    """A training's configuration as JSON. Fields are named by their path, such as `optim.lr`."""

    given: dict[str, Any]
    defaults: dict[str, Any]
    objects: list[str]  # Fields that a Python caller gave, and that JSON cannot hold.
    options: dict[str, Any]


@dataclass(frozen=True)
class Configuration:
    """An Experiment's class, the arguments for its fields, and an action's options."""

    cls: type[Experiment]
    arguments: Arguments
    settings: EffectiveSettings
    inherited: Mapping[str, Any] = field(default_factory=dict)  # The fields and options that `inheriting` added.

    def build(self) -> tuple[Experiment, EffectiveSettings]:
        """Make the Experiment, and make its fields agree with the options of the same names. An option wins."""
        settings, fields = self.settings, self.arguments.signature.by_path()
        for name in _INHERITED_OPTIONS:
            # Hostler and the Experiment's own code would both accumulate, cast or clip.
            if name in fields and name not in _SHARED and getattr(settings, name) is not None:
                raise UsageError(
                    f"{as_flag(name)} is both Hostler's option and a field of {self.cls.__name__}: "
                    "give it after the target to set the field, or rename the field to use the option"
                )
        experiment = self.arguments.call(self.cls, current().strategy)
        own = [each.name for each in dataclasses.fields(experiment) if each.name in _SHARED and each.init]
        if given := {name: value for name in own if (value := getattr(settings, name)) is not None}:
            experiment = dataclasses.replace(experiment, **given)
        # Either limit among the options overrules both of the Experiment's.
        has_limit = settings.epochs is not None or settings.max_steps is not None
        from_fields = {name: getattr(experiment, name) for name in (["batch_size"] if has_limit else own)}
        return experiment, dataclasses.replace(settings, **from_fields)

    def record(self) -> Record:
        """Return the arguments as JSON. The Experiment's attributes will not do: `__post_init__` may change them."""
        record = Record(given={}, defaults={}, objects=[], options={})
        for parameter, value, is_given in self._fields():
            if _survives_json(value, parameter):
                (record["given"] if is_given else record["defaults"])[parameter.path] = to_json(value, exact=True)
            elif is_given:
                record["objects"].append(parameter.path)
        options = {name: getattr(self.settings, name) for name in _INHERITED_OPTIONS}
        record["options"] = {name: value for name, value in options.items() if value is not None}
        return record

    def inheriting(self, trained: Record | None, *, defaults: bool) -> Configuration:
        """Return this configuration, with the training's values for the fields and options that were not given.

        Without `defaults`, a field that the training was not given either follows the default in today's source.
        """
        if trained is None:
            return self
        saved = (trained["defaults"] if defaults else {}) | trained["given"]
        fields = {
            parameter.path: saved[parameter.path]
            for parameter, value, is_given in self._fields(open_groups=saved)
            if not is_given and parameter.path in saved and saved[parameter.path] != to_json(value, exact=True)
        }
        options = {
            name: value
            for name, value in trained["options"].items()
            if name in _INHERITED_OPTIONS and getattr(self.settings, name) is None and name not in self.arguments.given
        }
        settings = dataclasses.replace(self.settings, **options)
        # An option replaces the field of its name.
        fields = {
            path: value
            for path, value in fields.items()
            if path not in _INHERITED_OPTIONS or getattr(settings, path) is None
        }
        return Configuration(self.cls, self._with_fields(fields), settings, fields | options)

    def notes(self, trained: Record | None) -> list[str]:
        """Return what the user should know of how this configuration came from the training's."""
        notes = []
        if self.inherited:
            flags = " ".join(f"{as_flag(name)}={as_text(value)}" for name, value in hidden(self.inherited).items())
            notes.append(f"As in training: {flags}")
        for path in trained["objects"] if trained else ():
            if not any(is_given and parameter.path == path for parameter, _, is_given in self._fields()):
                notes.append(f"Training was given an object as {path}, which no checkpoint holds: give it again.")
        return notes

    def _with_fields(self, fields: Mapping[str, Any]) -> Arguments:
        if not fields:
            return self.arguments
        signature = self.arguments.signature
        try:
            values = bind_arguments(signature, (), {**self.arguments.values, **fields}).values
            given = bind_arguments(signature, (), {**self.arguments.given, **fields}).given
        except UsageError as error:
            raise UsageError(f"{error}. The value is the training's: give another") from None
        return Arguments(signature, values, given)

    def _fields(self, open_groups: Mapping[str, Any] | None = None) -> Iterator[tuple[Parameter, Any, bool]]:
        """Yield each field with its value, and whether it was given. A dataclass stands as its own fields.

        So does a dataclass that is None by default, if `open_groups` has a path within it.
        """

        def walk(parameters: Sequence[Parameter], values: Mapping[str, Any], given: Any) -> Iterator[Any]:
            for each in parameters:
                value, is_given = values.get(each.name, each.default), each.name in given
                if each.group and type(value) is each.group:
                    inner = {one.name: getattr(value, one.name, one.default) for one in each.fields}
                    is_object = is_given and not isinstance(given[each.name], Mapping)
                    yield from walk(each.fields, inner, inner if is_object else given.get(each.name, {}))
                elif not is_given and any(one.path in (open_groups or ()) for one in each.walk() if one is not each):
                    yield from walk(each.fields, {}, {})
                else:
                    yield each, value, is_given

        return walk(self.arguments.signature.parameters, self.arguments.values, self.arguments.given)


def _survives_json(value: Any, parameter: Parameter) -> bool:
    """Return whether the value can be written as JSON, and read back as an argument."""
    if value is None:
        return True
    try:
        return not parameter.group and bool(convert(to_json(value, exact=True), parameter.hint) == value)
    except (ValueError, TypeError, RuntimeError):  # Comparing arrays raises these too.
        return False
