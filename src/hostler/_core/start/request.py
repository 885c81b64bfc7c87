"""What one launch asks for besides its job. It passes from launcher to launcher, and is never written to a file."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hostler._core.gpu_queue.client.place import Place
from hostler._core.options.fields import pick

# A variable reaches a launcher under every scheduler, and only its own user can read it.
_VARIABLE = "HOSTLER_HANDOVER"


@dataclass(frozen=True)
class Handover:
    after: tuple[str, ...] = ()  # The names of the runs that are still to succeed.
    finds_inputs: bool = False  # `--init-from` and `--from` are still to be looked up.
    notify: tuple[str, ...] = ()
    on_end: str | None = None
    place: Place = field(default_factory=Place)

    @classmethod
    def received(cls) -> Handover:
        """Take it out of this process's environment, so that no worker inherits it."""
        values: dict[str, Any] = json.loads(os.environ.pop(_VARIABLE, "{}"))
        handover = pick(cls, {**values, "place": Place(**values.get("place", {}))})
        for descriptor in handover.place.descriptors:
            os.set_inheritable(descriptor, False)
        return handover

    @staticmethod
    def notifies(variables: Mapping[str, str]) -> bool:
        """Tell whether the launcher that gets these variables is to send a message."""
        return "notify" in json.loads(variables.get(_VARIABLE, "{}"))

    @property
    def delays_start(self) -> bool:
        return bool(self.after) or self.finds_inputs

    def variables(self, with_place: bool) -> dict[str, str]:
        """Return it for the next launcher. A place is of use only on this machine."""
        values = {name: value for name, value in vars(self).items() if value and name != "place"}
        if with_place:
            values["place"] = vars(self.place)
        return {_VARIABLE: json.dumps(values)} if values else {}
