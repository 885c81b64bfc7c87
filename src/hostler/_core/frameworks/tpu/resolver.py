"""A TPU resolver that reroutes addresses through a gateway and slices a pod.

It comes as a subclass of TensorFlow's resolver, and as a patch of that class. `hostler.tpu` exports both to the
user's code, and TensorFlow's adapter applies the patch in a worker.
"""

from __future__ import annotations

import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, TypeVar

import tensorflow as tf

from hostler._core.frameworks.patches.tensorflow import patch_tpu_resolver
from hostler._core.job.tpu import Route, read_route
from hostler._core.options.durations import format_duration

Host = str | Literal[False] | None

_Stock: Any = tf.distribute.cluster_resolver.TPUClusterResolver

T = TypeVar("T")

_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 30.0


class TPUClusterResolver(_Stock):  # type: ignore[misc]
    """TensorFlow's resolver, with its addresses rerouted to a gateway and its pod sliced.

    Args:
        tpu, zone, project: As for TensorFlow's resolver, which also gets any further arguments.
        host: The gateway; by default `TPU_HOST`. False turns rerouting off.
        node_count: How many of a pod's workers to use; by default `TPU_NODE_COUNT`, or all.
        node_offset: The first of them; by default `TPU_NODE_OFFSET`, or 0.

    Example:
        >>> hostler.tpu.TPUClusterResolver("grpc://10.48.7.2:8470", host="gw").master()
        'grpc://gw:48007'
    """

    def __init__(
        self,
        tpu: Any = None,
        zone: str | None = None,
        project: str | None = None,
        *args: Any,
        host: Host = None,
        node_count: int | None = None,
        node_offset: int | None = None,
        **kwargs: Any,
    ) -> None:
        self._route = read_route(host, node_count, node_offset)
        super().__init__(*_locate(tpu, zone, project), *args, **kwargs)

    @classmethod
    def connect(
        cls, tpu: Any = None, zone: str | None = None, project: str | None = None, **kwargs: Any
    ) -> TPUClusterResolver:
        """Make a resolver from the same arguments as the class, connect to its TPU, initialise that, and return it."""
        resolver = cls(tpu, zone, project, **kwargs)
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        return resolver

    def cluster_spec(self) -> Any:
        """Return the `tf.train.ClusterSpec` of the chosen workers, with their rerouted addresses."""
        # `master()` reads its address from here.
        return _routed(retrying(super().cluster_spec, self._route.timeout), self.task_type, self._route)


def _locate(tpu: Any, zone: str | None, project: str | None) -> tuple[Any, str | None, str | None]:
    """Return the name, zone and project to give to TensorFlow.

    TensorFlow would take a full name, or `local` in `TPU_NAME`, for a short name, and ask the cloud where it is.
    """
    if not tpu and "KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS" not in os.environ:
        tpu = os.environ.get("TPU_NAME", tpu)
    if isinstance(tpu, str) and (full := re.fullmatch(r"projects/([^/]+)/locations/([^/]+)/nodes/([^/]+)", tpu)):
        return full[3], zone or full[2], project or full[1]
    return tpu, zone, project


def _routed(spec: Any, tpu_job: str, route: Route) -> Any:
    jobs = {job: spec.job_tasks(job) for job in spec.jobs}
    if tpu_job in jobs:
        jobs[tpu_job] = route.take_slice(jobs[tpu_job])
    return tf.train.ClusterSpec({job: [route.reroute(address) for address in tasks] for job, tasks in jobs.items()})


class Patch:
    """The handle of an active patch of TensorFlow's resolver. The latest one applies; undo them in any order."""

    def __init__(self, route: Route) -> None:
        self._route = route
        if not _patches:
            _uninstall.append(patch_tpu_resolver(_locate, _route_stock_resolver, _retry_stock_client))
        _patches.append(self)

    def undo(self) -> None:
        """End this patch. Doing so again has no effect."""
        if self in _patches:
            _patches.remove(self)
            if not _patches:
                _uninstall.pop()()


_patches: list[Patch] = []
_uninstall: list[Callable[[], None]] = []  # One function while any patch is active.


def patch_tensorflow_interactive(
    host: Host = None, *, node_count: int | None = None, node_offset: int | None = None
) -> Patch:
    """Make TensorFlow's own resolver behave as `TPUClusterResolver` does, for a prompt or a notebook.

    Args:
        host, node_count, node_offset: As for `TPUClusterResolver`.

    Returns:
        A handle, whose `undo()` ends the patch.

    Example:
        >>> patch = hostler.tpu.patch_tensorflow_interactive("gw")
        >>> tf.distribute.cluster_resolver.TPUClusterResolver("grpc://10.48.7.2:8470").master()
        'grpc://gw:48007'
        >>> patch.undo()
    """
    return Patch(read_route(host, node_count, node_offset))


@contextmanager
def patch_tensorflow(
    host: Host = None, *, node_count: int | None = None, node_offset: int | None = None
) -> Iterator[None]:
    """Make TensorFlow's own resolver behave as `TPUClusterResolver` does, within a `with` block.

    Args:
        host, node_count, node_offset: As for `TPUClusterResolver`.

    Returns:
        A context manager.

    Example:
        >>> with hostler.tpu.patch_tensorflow("gw"):
        ...     tf.distribute.cluster_resolver.TPUClusterResolver("grpc://10.48.7.2:8470").master()
        'grpc://gw:48007'
    """
    patch = patch_tensorflow_interactive(host, node_count=node_count, node_offset=node_offset)
    try:
        yield
    finally:
        patch.undo()


def _route_stock_resolver(resolver: Any, spec: Any) -> Any:
    if isinstance(resolver, TPUClusterResolver) or not _patches:  # The subclass has a route of its own.
        return spec
    return _routed(spec, resolver.task_type, _patches[-1]._route)


def _retry_stock_client(fetch: Callable[[], Any]) -> Any:
    if not _patches:
        return fetch()
    return retrying(fetch, _patches[-1]._route.timeout)


class StillRefused(ValueError):
    """The API refused every connection until the deadline. A `ValueError`, like the errors of TensorFlow's client."""


def retrying(call: Callable[[], T], timeout: float) -> T:
    """Call until no connection is refused, with exponential backoff, for at most `timeout` seconds."""
    deadline, pause = time.monotonic() + timeout, _FIRST_PAUSE
    callers_error = sys.exc_info()[1]
    while True:
        try:
            return call()
        except StillRefused:
            raise
        except Exception as error:
            if not _was_refused(error, callers_error):
                raise
            if (left := deadline - time.monotonic()) <= 0:
                raise StillRefused(
                    f"the TPU API refused every connection for {format_duration(timeout)}: "
                    "check its address and any tunnel to it, or raise --tpu-timeout"
                ) from error
        wait = min(pause, left)
        print(
            f"hostler: the TPU API refused the connection; retrying in {wait:.1f} s, for {left:.0f} s more",
            file=sys.stderr,
            flush=True,
        )
        time.sleep(wait)
        pause = min(2 * pause, _LONGEST_PAUSE)


def _was_refused(error: BaseException | None, callers_error: BaseException | None) -> bool:
    """Return whether a refused connection caused the error. The client wraps every failure in a `ValueError`."""
    seen = [callers_error]
    while error is not None and not any(error is other for other in seen):
        if isinstance(error, ConnectionRefusedError):
            return True
        seen.append(error)
        error = error.__cause__ or error.__context__
    return False
