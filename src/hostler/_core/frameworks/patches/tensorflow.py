"""Patches of TensorFlow, which its adapter, the TPU resolver and the `profile` action apply in a worker."""

from __future__ import annotations

import functools
import itertools
import signal
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from hostler._core.frameworks.patches.base import FrameworkPatch, Target

if TYPE_CHECKING:
    from hostler._core.frameworks.adapters import Setup

_TESTED = ("2.21.0",)
_A_WEEK_IN_MS = 7 * 24 * 3600 * 1000  # The launcher limits the wait, and names the missing rank.

REDUCE = FrameworkPatch(
    "tf-multi-worker-reduce",
    "Keras 3's fit reduces nested batches and scalars, which the multi-worker strategy refuses",
    "tensorflow",
    ("2.15.1", *_TESTED),
    (Target("tensorflow", "distribute.MultiWorkerMirroredStrategy.reduce", ("reduce_op", "value", "axis")),),
)


def reduce_nests_and_scalars() -> None:
    """Make the multi-worker strategy reduce each leaf of a nest, and ignore `axis` for a scalar."""
    if not REDUCE.applies():
        return
    import tensorflow as tf

    strategy_class = tf.distribute.MultiWorkerMirroredStrategy
    original = strategy_class.reduce

    @functools.wraps(original)
    def reduce(self: Any, reduce_op: Any, value: Any, axis: Any) -> Any:
        def reduce_leaf(leaf: Any) -> Any:
            if leaf is None:
                return None
            local = self.experimental_local_results(leaf)[0]
            is_scalar = tf.TensorShape(getattr(local, "shape", ())).rank == 0
            return original(self, reduce_op, leaf, None if is_scalar else axis)

        return tf.nest.map_structure(reduce_leaf, value)

    strategy_class.reduce = reduce


JOIN = FrameworkPatch(
    "tf-multi-worker-join",
    "the multi-worker strategy waits for a missing rank without naming it, and swallows SIGTERM",
    "tensorflow",
    _TESTED,
    (Target("tensorflow", "distribute.MultiWorkerMirroredStrategy.cluster_resolver"),),
)


def report_joining(setup: Setup) -> None:
    """Tell the launcher while a multi-worker strategy waits for its peers, and keep our SIGTERM handler."""
    if not JOIN.applies():
        return
    import tensorflow as tf

    strategy_class = tf.distribute.MultiWorkerMirroredStrategy
    original = strategy_class.__init__
    builds = itertools.count()

    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        handler = signal.getsignal(signal.SIGTERM)
        with setup.joining():
            original(self, *args, **kwargs)
            if self.cluster_resolver.cluster_spec() and (earlier_builds := next(builds)):
                _wait_for_rebuilt_peers(earlier_builds)
        if setup.is_alone and handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)

    strategy_class.__init__ = __init__


REBUILD_BARRIER = FrameworkPatch(
    "tf-second-strategy-barrier",
    "a second multi-worker strategy resets the collectives, so a faster peer's request is never answered",
    "tensorflow",
    _TESTED,
    (
        Target("tensorflow.python.eager.context", "context"),
        Target("tensorflow.python.eager.context", "Context.coordination_service"),
        Target("tensorflow.python.eager.context", "Context.wait_at_barrier", ("barrier_id", "timeout_in_ms")),
    ),
)


def _wait_for_rebuilt_peers(earlier_builds: int) -> None:
    if not REBUILD_BARRIER.applies():
        return
    from tensorflow.python.eager.context import context

    if context().coordination_service is not None:
        context().wait_at_barrier(f"hostler-strategy-{earlier_builds}", _A_WEEK_IN_MS)


_REPLICA_THREAD = Target("tensorflow.python.distribute.mirrored_run", "_MirroredReplicaThread")
REPLICA_THREADS = FrameworkPatch(
    "tf-replica-threads",
    "an interrupt while strategy.run starts its threads leaves them waiting, so the worker cannot exit",
    "tensorflow",
    _TESTED,
    (_REPLICA_THREAD,),
)


def release_replica_threads() -> None:
    """Stop the replica threads that an interrupted `strategy.run` left waiting."""
    if not REPLICA_THREADS.applies():
        return
    replica_class = _REPLICA_THREAD.resolve()
    for thread in threading.enumerate():
        if isinstance(thread, replica_class) and REPLICA_THREADS.applies_to(thread, "coord", "should_run"):
            thread.coord.request_stop()
            thread.should_run.set()


_PROFILE_CLASS = Target("tensorflow.tsl.profiler.protobuf.xplane_pb2", "XSpace")
PROFILE_FORMAT = FrameworkPatch(
    "tf-profile-format",
    "the profiler's file has no public reader, so the profile action would list no operations",
    "tensorflow",
    _TESTED,
    (_PROFILE_CLASS,),
)


def profile_planes(profile: bytes) -> list[Any]:
    """Parse an `.xplane.pb` file, and return its planes: one for each device or host."""
    if not PROFILE_FORMAT.applies():
        return []
    return list(_PROFILE_CLASS.resolve().FromString(profile).planes)


_RESOLVER = Target("tensorflow", "distribute.cluster_resolver.TPUClusterResolver")
TPU_ROUTE = FrameworkPatch(
    "tf-tpu-route",
    "TensorFlow's TPU resolver knows no gateways, pod slices or full TPU names",
    "tensorflow",
    _TESTED,
    (
        Target(_RESOLVER.module, f"{_RESOLVER.attribute}.__init__", accepts=("tpu", "zone", "project")),
        Target(_RESOLVER.module, f"{_RESOLVER.attribute}.cluster_spec", ()),
    ),
)

# The client of the cloud-tpu-client package if that is installed, and otherwise TensorFlow's copy.
_CLIENT = Target("tensorflow.python.distribute.cluster_resolver.tpu.tpu_cluster_resolver", "client.Client")
TPU_RETRIES = FrameworkPatch(
    "tf-tpu-retries",
    "TensorFlow's TPU client gives up at the first refused connection",
    "tensorflow",
    _TESTED,
    (Target(_CLIENT.module, f"{_CLIENT.attribute}._fetch_cloud_tpu_metadata", ()),),
)


def patch_tpu_resolver(
    locate: Callable[[Any, Any, Any], tuple[Any, Any, Any]],
    route: Callable[[Any, Any], Any],
    retry: Callable[[Callable[[], Any]], Any],
) -> Callable[[], None]:
    """Patch TensorFlow's own TPU resolver, and return a function that undoes the patch.

    `locate` rewrites the name, zone and project. `route` gets a resolver and its cluster spec, and returns the spec
    to use. `retry` makes each call to the TPU API. We replace methods and not the class, because the class has many
    names and may have been imported already.
    """
    originals: list[tuple[type, str, Any]] = []

    def replace(owner: type, method: Callable[..., Any]) -> None:
        original = getattr(owner, method.__name__)
        originals.append((owner, method.__name__, original))
        setattr(owner, method.__name__, functools.wraps(original)(method))

    def undo() -> None:
        while originals:
            setattr(*originals.pop())

    if TPU_ROUTE.applies():
        resolver_class = _RESOLVER.resolve()
        original_init, original_spec = resolver_class.__init__, resolver_class.cluster_spec

        def __init__(self: Any, tpu: Any = None, zone: Any = None, project: Any = None, *args: Any, **kw: Any) -> None:
            original_init(self, *locate(tpu, zone, project), *args, **kw)

        def cluster_spec(self: Any) -> Any:
            return route(self, original_spec(self))

        replace(resolver_class, __init__)
        replace(resolver_class, cluster_spec)

    if TPU_RETRIES.applies():
        client_class = _CLIENT.resolve()
        original_fetch = client_class._fetch_cloud_tpu_metadata

        def _fetch_cloud_tpu_metadata(self: Any) -> Any:
            return retry(lambda: original_fetch(self))

        replace(client_class, _fetch_cloud_tpu_metadata)

    return undo


_SUMMARY_OPS = "tensorflow.python.ops.summary_ops_v2"
# Under the others a function may run in another process or on a TPU, where Python cannot be called.
_IN_THIS_PROCESS = (
    "_DefaultDistributionStrategy",
    "OneDeviceStrategy",
    "MirroredStrategy",
    "CollectiveAllReduceStrategy",
    "MultiWorkerMirroredStrategy",
)

SUMMARY_SCALARS = FrameworkPatch(
    "tf-summary-scalars",
    "tf.summary has no callback, so its scalars would not be recorded",
    "tensorflow",
    ("2.21.0",),
    (
        Target(_SUMMARY_OPS, "gen_summary_ops.write_summary", accepts=("step", "tensor", "tag", "summary_metadata")),
        Target(_SUMMARY_OPS, "gen_summary_ops.create_summary_file_writer", accepts=("writer", "logdir")),
    ),
)


def observe_scalars(recorder: Callable[[str, str], Callable[[Any, Any], None] | None]) -> None:
    """Ask `recorder`, with a scalar's tag and folder, for a function to give its step and its value to.

    This wraps the operation and not `tf.summary.scalar`, since only that comes after `record_if` and the default step.
    """
    if not SUMMARY_SCALARS.applies():
        return
    tf, operations = sys.modules["tensorflow"], sys.modules[_SUMMARY_OPS].gen_summary_ops
    original, original_create = operations.write_summary, operations.create_summary_file_writer
    folders: dict[int, str] = {}  # By the writer's id, since a tensor has no hash.

    def create_summary_file_writer(writer: Any, logdir: Any, *args: Any, **kwargs: Any) -> Any:
        folder = tf.get_static_value(logdir)
        folders[id(writer)] = folder.decode(errors="replace") if isinstance(folder, bytes) else ""
        return original_create(writer, logdir, *args, **kwargs)

    def write_summary(writer: Any, step: Any, tensor: Any, tag: Any, summary_metadata: Any, name: Any = None) -> Any:
        written = original(writer, step, tensor, tag, summary_metadata, name=name)
        if not (isinstance(tag, str) and isinstance(summary_metadata, bytes)):
            return written
        if tf.compat.v1.SummaryMetadata.FromString(summary_metadata).plugin_data.plugin_name != "scalars":
            return written
        if record := recorder(tag, folders.get(id(writer), "")):
            if tf.executing_eagerly():
                record(step, tensor)
            elif tf.inside_function() and type(tf.distribute.get_strategy()).__name__ in _IN_THIS_PROCESS:
                return tf.group(written, tf.numpy_function(record, [step, tensor], []))
        return written

    operations.write_summary, operations.create_summary_file_writer = write_summary, create_summary_file_writer
