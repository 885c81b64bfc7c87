"""A job's TPU: its options, the rules that map its addresses to a gateway's ports, and the route to its workers."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hostler._core.errors import UsageError, naming
from hostler._core.options.durations import parse_duration
from hostler._core.options.fields import names, option, options_of, pick, text, whole_number

_DEFAULT_TIMEOUT = 300.0

DEFAULT_RULES = ("10.48-49.*.2:8470 -> B*1000 + C", "10.48-49.*.*:8470 -> error", "10.2-65.0.*:8470 -> B*1000 + D")
NO_GATEWAY = "none"

_OCTET = r"(0|[1-9][0-9]{0,2})"
_ADDRESS = re.compile(rf"(grpc://)?{_OCTET}\.{_OCTET}\.{_OCTET}\.{_OCTET}:([1-9][0-9]{{0,4}})")
_SPAN = r"(\*|[0-9]{1,3}(?:-[0-9]{1,3})?)"
_RULE = re.compile(rf"{_SPAN}\.{_SPAN}\.{_SPAN}\.{_SPAN}:([0-9]{{1,5}})\s*->\s*(\S.*)")
_TERM = re.compile(r"(?:([0-9]{1,7})\s*\*\s*)?([a-d])(?:\s*\*\s*([0-9]{1,7}))?|([0-9]{1,12})")


@dataclass(frozen=True)
class Rule:
    """A range of a TPU's addresses, and the gateway's port for each."""

    source: str
    spans: tuple[range, ...]  # Of the four octets and the port.
    weights: tuple[int, ...] | None  # Of the four octets, then a constant. None refuses the address.


def parse_rule(source: str) -> Rule:
    """Read `A.B.C.D:PORT -> SUM` or `A.B.C.D:PORT -> error`."""
    if not (match := _RULE.fullmatch(source.strip().lower())):
        raise UsageError(f'"{source}" is not a rule: write it like "{DEFAULT_RULES[2]}"')
    *parts, outcome = match.groups()
    bounds = [[int(end) for end in part.replace("*", "0-255").split("-")] for part in parts]
    spans = tuple(range(ends[0], ends[-1] + 1) for ends in bounds)
    if not all(span and span[-1] <= 255 for span in spans[:4]) or not 0 < spans[4][0] <= 65535:
        raise UsageError(f'"{source}": octets go from 0 to 255, the lower end first, and ports from 1 to 65535')
    return Rule(source, spans, None if outcome == "error" else _weights(outcome, source))


def _weights(formula: str, source: str) -> tuple[int, ...]:
    weights = [0] * 5
    for term in re.split(r"(?<=.)(?=[+-])", formula):
        if not (match := _TERM.fullmatch(term.lstrip("+-").strip())):
            raise UsageError(f'"{source}": after -> write "error", or a sum such as "20000 + C*256 + D"')
        before, octet, after, constant = match.groups()
        size = int(before or 1) * int(after or 1) if octet else int(constant)
        weights["abcd".index(octet) if octet else 4] += -size if term.startswith("-") else size
    return tuple(weights)


def rule_texts(value: Any) -> list[str]:
    """Check the rules in an option's value, between which there are commas."""
    return [parse_rule(source).source for source in names(value)]


def gateway(value: Any) -> str:
    """Check a gateway's name, and return it as it stands before a port; empty for no gateway."""
    if value is None or value is False or str(value).strip().lower() in ("", NO_GATEWAY, "false"):
        return ""
    host = text(value).strip()
    if re.fullmatch(r"\w[\w.-]*", host):
        return host
    import ipaddress

    bare = host.removeprefix("[").removesuffix("]")
    try:
        ipaddress.IPv6Address(bare)
    except ValueError:
        raise UsageError(f'"{host}" is no gateway: give a host name or an address, without a scheme or port') from None
    return f"[{bare}]"


def reroute(address: str, host: str, sources: Sequence[str]) -> str:
    """Apply the first rule that matches. Without a gateway, or such a rule, the address stays."""
    if not host or not (match := _ADDRESS.fullmatch(address)):
        return address
    numbers = [int(part) for part in match.groups()[1:]]
    rules = [parse_rule(source) for source in sources]
    for place, rule in enumerate(rules):
        if not all(number in span for number, span in zip(numbers, rule.spans, strict=True)):
            continue
        if rule.weights is None:
            earlier = "".join(f'"{other.source}" does not match, and ' for other in rules[:place][-1:])
            raise UsageError(
                f'{address} has no port on the gateway: {earlier}"{rule.source}" refuses it; '
                "check the address, or give your site's tpu-rules"
            )
        port = sum(number * weight for number, weight in zip([*numbers[:4], 1], rule.weights, strict=True))
        if not 0 < port <= 65535:
            raise UsageError(f'"{rule.source}" gives {address} the port {port}: make it one from 1 to 65535')
        return f"{match[1] or ''}{host}:{port}"
    return address


@dataclass(frozen=True)
class Gateway:
    """The options that say how a TPU's addresses are reached."""

    help_group = "TPUs"

    tpu_host: str | None = option(
        None,
        gateway,
        "HOST",
        "the gateway to the TPU; else TPU_HOST",
        fallback_variable="TPU_HOST",
        accepts="str | Literal[False]",
    )
    tpu_rules: tuple[str, ...] = option((), rule_texts, "RULES", "map the site's addresses to its ports")


@dataclass(frozen=True)
class TpuSettings(Gateway):
    """All of the TPU's options."""

    help_group = "TPUs"

    tpu: str | None = option(
        None, text, "NAME", "the TPU: a name, grpc://ADDRESS or local; else TPU_NAME", fallback_variable="TPU_NAME"
    )
    tpu_timeout: float | None = option(None, parse_duration, "T", "how long to retry the TPU API; 5m if not given")

    def tpu_variables(self) -> dict[str, str]:
        """Return the variables that bring these settings to every resolver in a process."""
        values = {
            "TPU_NAME": self.tpu,
            "HOSTLER_TPU_HOST": NO_GATEWAY if self.tpu_host == "" else self.tpu_host,
            "HOSTLER_TPU_RULES": ",".join(self.tpu_rules) or None,
            "HOSTLER_TPU_TIMEOUT": None if self.tpu_timeout is None else f"{self.tpu_timeout:f}",
        }
        return {name: value for name, value in values.items() if value is not None}


def read_settings() -> TpuSettings:
    """Return what the variables and the project's file say, for code that no command started."""
    from hostler._core.options.defaults import with_defaults

    return pick(TpuSettings, with_defaults({}, options_of(TpuSettings), strict=False))


@dataclass(frozen=True)
class Route:
    """How a TPU pod's workers are reached: through which gateway, and which slice of them."""

    host: str  # Empty without a gateway.
    rules: tuple[str, ...]
    timeout: float
    node_count: int = 0  # 0 takes all.
    node_offset: int = 0

    def reroute(self, address: str) -> str:
        return reroute(address, self.host, self.rules)

    def take_slice(self, workers: Sequence[str]) -> list[str]:
        """Return the workers of this slice. Worker 0 always stays, since it coordinates the pod."""
        count, offset = self.node_count, self.node_offset
        if (count or offset) and (needed := offset + max(count, 1)) > len(workers):
            raise UsageError(
                f"the pod is too small: it has {len(workers)} workers, and the slice needs {needed}; "
                "lower node_count or node_offset (TPU_NODE_COUNT, TPU_NODE_OFFSET)"
            )
        return [*workers[:1], *workers[offset + 1 : offset + count if count else None]]


def gateway_route(settings: TpuSettings, host: Any = None) -> Route:
    """Return the route to a whole pod. A host that is not None beats the settings."""
    if host is None:
        host = settings.tpu_host
    with naming("TPU_HOST" if host is None else "host"):
        checked = gateway(os.environ.get("TPU_HOST") if host is None else host)
    timeout = _DEFAULT_TIMEOUT if settings.tpu_timeout is None else settings.tpu_timeout
    return Route(checked, settings.tpu_rules or DEFAULT_RULES, timeout)


def read_route(host: Any = None, node_count: int | None = None, node_offset: int | None = None) -> Route:
    """Return the route to a pod's slice. Arguments that are None come from the variables, or the project's file."""
    pod = gateway_route(read_settings(), host)
    count, offset = _slice_number("node_count", node_count), _slice_number("node_offset", node_offset)
    return Route(pod.host, pod.rules, pod.timeout, count, offset)


def _slice_number(name: str, given: int | None) -> int:
    variable = f"TPU_{name.upper()}"
    with naming(variable if given is None else name):
        return int(whole_number(0)((os.environ.get(variable, "").strip() or 0) if given is None else given))
