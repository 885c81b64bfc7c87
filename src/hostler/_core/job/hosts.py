"""Hosts as people write them: `--hosts`, the hostfiles of other launchers, and Slurm's lists."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hostler._core.errors import UsageError, did_you_mean, naming

MAX_HOSTS = 10_000
MAX_SLOTS = 4096
MAX_TOTAL_SLOTS = 250_000  # A plan has an object for each.
MAX_BYTES = 4 * 1024 * 1024

_KEYS = ("slots", "max_slots", "user")
_RANGE = re.compile(r"\[([\d,-]*)\]")
_ITEM = re.compile(r"(?:[^,\s\[]|\[[^\[\]]*\])+|\[")
_NAME = re.compile(r"\w[\w.-]{0,252}", re.ASCII)
_IPV6 = re.compile(r"[0-9a-fA-F]*(:[0-9a-fA-F.]*){2,7}(%[\w.-]+)?")


@dataclass(frozen=True)
class Host:
    """A machine that a back end offers, before any agent has answered from it."""

    name: str
    slots: int | None = None  # None for as many as it has GPUs.
    user: str | None = None
    role: str | None = None  # It is kept for the chief, or for one parameter server.

    def __str__(self) -> str:
        name = f"[{self.name}]" if ":" in self.name else self.name
        if self.user:
            name = f"{self.user}@{name}"
        return f"{name}:{self.slots}" if self.slots else name


LOCAL_HOST = Host("localhost")


def parse_hosts(text: str) -> list[Host]:
    """Read `a:2,b:4`."""
    with naming(f'"{text[:60]}"'):
        return _merged((None, host) for item in _ITEM.findall(text) for host in _expand(item))


def read_hostfile(path: Path) -> list[Host]:
    from hostler._core.options.documents import read_text

    def entries() -> Iterator[tuple[str, Host]]:
        for number, line in enumerate(read_text(path, MAX_BYTES, errors="replace").split("\n"), 1):
            if text := line.partition("#")[0].strip():
                place = f'{path}, line {number}: "{text[:60]}"'
                with naming(place):
                    yield from ((place, host) for host in _parse_line(text))

    return _merged(entries(), f"{path} names no host: write one a line, such as `gpu1 slots=4`")


def slurm_hosts(node_list: str, tasks_per_node: str | None) -> list[Host]:
    """Read `n[1-4]` with `4(x3),2`, as Slurm's variables have them."""
    hosts = parse_hosts(node_list)
    if not tasks_per_node:
        return hosts
    groups = [re.fullmatch(r"(\d{1,9})(?:\(x(\d{1,5})\))?", part.strip()) for part in tasks_per_node.split(",")]
    counts = [int(group[1]) for group in groups if group for _ in range(int(group[2] or 1))]
    if not all(groups) or len(counts) != len(hosts):
        raise UsageError(f'Slurm\'s tasks per node, "{tasks_per_node}", do not fit its {len(hosts)} nodes')
    return [replace(host, slots=count) for host, count in zip(hosts, counts, strict=True)]


def _parse_line(text: str) -> Iterator[Host]:
    fields = re.sub(r" ?([=,]) ?", r"\1", " ".join(text.split())).split(" ")
    given: dict[str, str] = {}
    for field in fields[1:]:
        key, equals, value = field.partition("=")
        key = key.lower().replace("-", "_")
        if not equals or key not in _KEYS:
            hint = did_you_mean(key, _KEYS) or "; write HOST slots=N"
            raise UsageError(f'"{field[:30]}" is none of slots=N, max_slots=N and user=NAME{hint}')
        if key in given:
            raise UsageError(f"{key} is given twice; keep one")
        given[key] = value
    counts = {key: _slots(given[key]) for key in ("slots", "max_slots") if key in given}
    for item in _ITEM.findall(fields[0]):
        for host in _expand(item):
            if host.slots and "slots" in counts:
                raise UsageError("slots are given twice; keep one")
            slots = host.slots or counts.get("slots") or counts.get("max_slots")
            yield Host(host.name, slots, _user(given["user"]) if "user" in given else host.user)


def _expand(item: str) -> Iterator[Host]:
    user, at, rest = item.rpartition("@")
    slots: str | None = None
    if bracketed := re.fullmatch(r"\[([^\]]*:[^\]]*)\](?::(.*))?", rest):
        rest, slots = bracketed.groups()
    elif rest.count(":") == 1:
        rest, slots = rest.split(":")
    for name in _names(rest):
        if not (_NAME.fullmatch(name) or _IPV6.fullmatch(name)):
            raise UsageError(
                f'"{name[:60]}" is no host\'s name: use letters, digits, dots and dashes, and no dash first'
            )
        yield Host(name, None if slots is None else _slots(slots), _user(user) if at else None)


def _names(pattern: str) -> Iterator[str]:
    if pattern.count(",") + pattern.count("[") > 2 * MAX_HOSTS:  # Reading that many ranges would take seconds.
        raise UsageError(f"that is more than the limit of {MAX_HOSTS:,} hosts")
    pieces = _RANGE.split(pattern)
    spans = [[_span(part) for part in piece.split(",")] for piece in pieces[1::2]]
    if math.prod(sum(len(numbers) for numbers, _ in group) for group in spans) > MAX_HOSTS:
        raise UsageError(f"that is more than the limit of {MAX_HOSTS:,} hosts")
    choices = [[f"{number:0{width}}" for numbers, width in group for number in numbers] for group in spans]
    for chosen in itertools.product(*choices):
        yield "".join(itertools.chain(*zip(pieces[::2], (*chosen, ""), strict=True)))


def _span(text: str) -> tuple[range, int]:
    bounds = re.fullmatch(r"(\d{1,15})(?:-(\d{1,15}))?", text)
    if not bounds or int(bounds[2] or bounds[1]) < int(bounds[1]):
        raise UsageError(f'"{text[:30]}" is no range: write n[1-4] or n[01,05-08]')
    return range(int(bounds[1]), int(bounds[2] or bounds[1]) + 1), len(bounds[1])


def _slots(text: str) -> int:
    if not (re.fullmatch(r"[0-9]{1,9}", text) and 0 < int(text) <= MAX_SLOTS):
        raise UsageError(f"slots must be a whole number above 0, and at most {MAX_SLOTS}")
    return int(text)


def _user(text: str) -> str:
    if not re.fullmatch(r"\w[\w.@-]*", text):
        raise UsageError(f'"{text[:30]}" is no user\'s name')
    return text


def _merged(entries: Iterable[tuple[str | None, Host]], if_none: str = "name a host, as in a:2,b:4") -> list[Host]:
    """Return each host once. Where a bare name repeats, as in PBS's files, each mention is a slot."""
    hosts: dict[str, Host] = {}
    mentions: dict[str, int] = {}
    slots = 0
    for count, (place, host) in enumerate(entries):
        earlier, where = hosts.setdefault(host.name, host), f"{place}: " if place else ""
        if host.name in mentions and (host.slots or earlier.slots or host.user != earlier.user):
            raise UsageError(f"{where}{host.name} is named twice; give all its slots at once")
        if len(hosts) > MAX_HOSTS or count > 20 * MAX_HOSTS:
            raise UsageError(f"{where}that is more than the limit of {MAX_HOSTS:,} hosts")
        slots += host.slots or 1
        if slots > MAX_TOTAL_SLOTS:
            raise UsageError(f"{where}that is more than the limit of {MAX_TOTAL_SLOTS:,} slots in all; give fewer")
        mentions[host.name] = mentions.get(host.name, 0) + 1
    if not hosts:
        raise UsageError(if_none)
    if max(mentions.values()) == 1:
        return list(hosts.values())
    return [replace(host, slots=host.slots or mentions[name]) for name, host in hosts.items()]


def share_out(hosts: Sequence[Host], workers: int | str | None) -> list[Host]:
    """Spread a number of workers evenly over hosts that a scheduler chose."""
    if not isinstance(workers, int):
        return list(hosts)
    each, more = divmod(workers, len(hosts))
    return [replace(host, slots=each + 1 if index < more else each) for index, host in enumerate(hosts[:workers])]
