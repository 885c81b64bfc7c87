"""TPUs behind a gateway. All but `reroute` needs TensorFlow, which is imported at first use."""

from __future__ import annotations

from importlib import import_module
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Literal

from hostler._core.job.tpu import gateway_route, read_settings

if TYPE_CHECKING:
    from hostler._core.frameworks.tpu.resolver import (
        TPUClusterResolver,
        patch_tensorflow,
        patch_tensorflow_interactive,
    )

__all__ = ["TPUClusterResolver", "patch_tensorflow", "patch_tensorflow_interactive", "reroute"]


def reroute(address: str, host: str | Literal[False] | EllipsisType | None = ...) -> str:
    """Find the port of a gateway that leads to a TPU's address. It needs no TensorFlow, and contacts nothing.

    Args:
        address: The TPU's address, with or without "grpc://". One that a rule refuses is a `ValueError`.
        host: The gateway; by default `TPU_HOST` or the project's `tpu-host`. None, False and "" turn rerouting off.

    Returns:
        The address on the gateway, or the same address if no rule maps it.

    Example:
        >>> hostler.tpu.reroute("10.48.7.2:8470", "gw")
        'gw:48007'
    """
    if not host:
        return address
    return gateway_route(read_settings(), None if host is ... else host).reroute(address)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("hostler._core.frameworks.tpu.resolver"), name)
