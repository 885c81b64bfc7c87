"""Addresses and ports: find this host's, reserve ports, and choose those at which hosts reach each other."""

from __future__ import annotations

import errno
import fcntl
import ipaddress
import os
import socket
import struct
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hostler._core.errors import UsageError

_SIOCGIFADDR, _SIOCGIFNETMASK = 0x8915, 0x891B
_PROBE_SECONDS = 1.5
_DISCARD_PORT = 9

# Each host has its own of these, often with the same address, and they lead to no other host.
_PRIVATE_BRIDGES = ("docker", "br-", "virbr", "cni", "lxc", "lxd", "podman", "flannel", "kube", "cali")


def find_addresses() -> list[Address]:
    came_by = [*os.environ.get("SSH_CONNECTION", "").split()[2:3]]
    found = _ipv4() + _ipv6() if sys.platform == "linux" else []
    default = next((row[0] for row in _table("/proc/net/route") if row[1] == "00000000"), None)
    marked = [Address(name, ip, prefix, ip in came_by if came_by else name == default) for name, ip, prefix in found]
    return marked or [Address(None, ip, 128 if ":" in ip else 32, is_entrance=True) for ip in came_by]


def reaches(ip: str) -> bool:
    """Tell whether a host answers at this address. Nothing need listen there: a refusal is an answer too."""
    with socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET) as probe:
        probe.settimeout(_PROBE_SECONDS)
        return probe.connect_ex((ip, _DISCARD_PORT)) in (0, errno.ECONNREFUSED)


def _ipv4() -> list[tuple[str, str, int]]:
    found = []
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as any_socket:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # It has no address.
                request = struct.pack("256s", os.fsencode(name))
                ip, mask = (fcntl.ioctl(any_socket, code, request)[20:24] for code in (_SIOCGIFADDR, _SIOCGIFNETMASK))
                found.append((name, socket.inet_ntoa(ip), int.from_bytes(mask, "big").bit_count()))
    return found


def _ipv6() -> list[tuple[str, str, int]]:
    rows = _table("/proc/net/if_inet6")
    return [(row[5], socket.inet_ntop(socket.AF_INET6, bytes.fromhex(row[0])), int(row[2], 16)) for row in rows]


def _table(path: str) -> list[list[str]]:
    with suppress(OSError):
        return [line.split() for line in Path(path).read_text().splitlines()]
    return []


@dataclass(frozen=True)
class Address:
    """One address of a host, as its agent reports it."""

    interface: str | None
    ip: str
    prefix: int = 32
    is_entrance: bool = False  # The launcher's connection came in by it, or the default route leaves by it.

    @property
    def network(self) -> str:
        return str(ipaddress.ip_network((self.ip.partition("%")[0], self.prefix), strict=False))


def candidates(hosts: Sequence[tuple[str, Sequence[Address]]], interface: str | None) -> list[list[Address]]:
    """Return ways to give every host an address, the most promising first."""
    if interface:
        return [[_on_interface(name, own, interface) for name, own in hosts]]
    usable = [sorted(filter(_leads_out, own), key=lambda each: not each.is_entrance) for _, own in hosts]
    if not all(usable):
        # Hosts with nothing but loopback can only be this machine under several names.
        return [[Address("lo", "127.0.0.1", 8)] * len(usable)]
    by_network = [{each.network: each for each in reversed(own)} for own in usable]
    shared = [each.network for each in usable[0] if all(each.network in own for own in by_network)]
    ways = [[own[network] for own in by_network] for network in dict.fromkeys(shared)]
    routed = [own[0] for own in usable]
    # The same address on every host is a bridge of each one's own.
    others = [way for way in ways if way != routed and len({each.ip for each in way}) > 1]
    return [routed, *others] if routed in ways else [*others, routed]


def _on_interface(host: str, addresses: Sequence[Address], interface: str) -> Address:
    if found := next((each for each in addresses if each.interface == interface), None):
        return found
    has = ", ".join(dict.fromkeys(str(each.interface) for each in addresses)) or "none"
    raise UsageError(f"{host} has no address on the --interface {interface}; its interfaces are {has}")


def _leads_out(address: Address) -> bool:
    ip = ipaddress.ip_address(address.ip.partition("%")[0])
    return not (ip.is_loopback or ip.is_link_local or (address.interface or "").startswith(_PRIVATE_BRIDGES))


class PortReservation:
    """Free ports that stay ours until a gang ends.

    Each is bound and not listened on. So no other program is given it, yet a worker's server can still take it.
    """

    def __init__(self, count: int) -> None:
        self._sockets = [socket.socket() for _ in range(count)]
        for each in self._sockets:
            each.bind(("", 0))
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.ports: list[int] = [each.getsockname()[1] for each in self._sockets]
        if sys.platform != "linux":  # Elsewhere a bound socket would be in the server's way.
            self.release()

    def release(self) -> None:
        for each in self._sockets:
            each.close()
