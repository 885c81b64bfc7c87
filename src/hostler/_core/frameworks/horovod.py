"""The adapter for Horovod on Gloo. In each worker it initialises Horovod; the chief also serves the rendezvous."""

from __future__ import annotations

import importlib
import ipaddress
import os
import socket
import sys
import threading
import time
from typing import Any

from horovod.common.util import extension_available

from hostler._core.errors import UsageError
from hostler._core.frameworks.adapters import Setup

# Most specific first: the function gets the one that its code imports.
_MODULES = ("horovod.tensorflow.keras", "horovod.keras", "horovod.tensorflow", "horovod.torch")


def configure(setup: Setup) -> None:
    """Do nothing: Horovod is configured by environment variables."""


def build_strategy(setup: Setup) -> Any:
    name = next((name for name in _MODULES if name in sys.modules), None) or _built_module(setup)
    horovod = importlib.import_module(name)
    if not horovod.gloo_built():
        raise UsageError("this Horovod was built without Gloo: install it again with HOROVOD_WITH_GLOO=1 set")
    _check_own_name(spans_hosts=os.environ["HOROVOD_LOCAL_SIZE"] != os.environ["HOROVOD_SIZE"])
    if setup.has_gpu:
        _take_gpu(name, int(setup.rank_info.device.partition(":")[2]))
    address = os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"], int(os.environ["HOROVOD_GLOO_RENDEZVOUS_PORT"])
    with setup.joining():
        if setup.rank_info.is_chief:
            _serve_rendezvous(address)
        else:
            _wait_for(address)
        horovod.init()
    return horovod


def finish(setup: Setup, ended_well: bool) -> None:
    """Do nothing: Horovod shuts down in its own exit handler."""


def canary() -> None:
    """Do nothing: Horovod workers always start cold."""


def _built_module(setup: Setup) -> str:
    """Return the name of Horovod's module for the first framework that it was compiled for."""
    for framework in (*setup.frameworks, "tensorflow", "torch"):
        if framework != "jax" and extension_available(framework):
            return f"horovod.{framework}"
    raise UsageError("this Horovod was built for neither TensorFlow nor PyTorch: install the framework, then it again")


def _check_own_name(spans_hosts: bool) -> None:
    """Refuse a host whose name does not resolve to an address that the other workers can reach.

    For its process sets Horovod ignores the interface that it is given, listens at that address, and aborts.
    """
    name = socket.gethostname()
    try:
        address = str(socket.getaddrinfo(name, None)[0][4][0])
    except OSError:
        address = None
    if address is None or (spans_hosts and ipaddress.ip_address(address).is_loopback):
        raise UsageError(
            f"Horovod listens at the address of its host's name, and {name} has {address or 'none'}: "
            "in its /etc/hosts, give it one that all workers reach"
        )


def _take_gpu(module: str, index: int) -> None:
    if module == "horovod.torch":
        importlib.import_module("torch").cuda.set_device(index)
    else:
        config = importlib.import_module("tensorflow").config
        config.set_visible_devices(config.list_physical_devices("GPU")[index : index + 1], "GPU")


def _serve_rendezvous(address: tuple[str, int]) -> None:
    from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

    class Handler(RendezvousHandler):  # type: ignore[misc]
        def do_DELETE(self) -> None:
            """A rank that is done must not take its address away from one that is slower."""
            self.send_status_code(200)

    server = RendezvousHTTPServer(address, Handler, False)
    threading.Thread(target=server.serve_forever, name="horovod-rendezvous", daemon=True).start()


def _wait_for(address: tuple[str, int]) -> None:
    """Wait until the rendezvous server listens. Horovod would give up in two seconds; the launcher limits this wait."""
    while True:
        try:
            socket.create_connection(address).close()
            return
        except OSError:
            time.sleep(0.05)
