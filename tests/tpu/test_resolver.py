"""TensorFlow's resolver and client, and Google's API client, against the stand-in API. No worker is contacted."""

import sys
from types import SimpleNamespace
from urllib.error import URLError

import pytest

import hostler.tpu
from tpu.tpu_api import NODE

pytestmark = pytest.mark.slow  # TensorFlow's import.

PRIVATE = [f"10.2.0.{10 + index}:8470" for index in range(8)]


@pytest.fixture
def stock():
    import tensorflow as tf

    return tf.distribute.cluster_resolver.TPUClusterResolver


def workers(resolver):
    return resolver.cluster_spec().job_tasks("worker")


def on_gateway(*indices, host="gw"):
    return [f"{host}:{2010 + index}" for index in indices]


def on_pause(monkeypatch, act):
    """Return the list of the pauses to come, each of which calls `act` and takes no time."""
    pauses = []

    def sleep(seconds):
        pauses.append(seconds)
        act(pauses)

    clock = SimpleNamespace(sleep=sleep, monotonic=lambda: sum(pauses))
    monkeypatch.setattr("hostler._core.frameworks.tpu.resolver.time", clock)
    return pauses


def test_the_subclass_slices_the_pod_and_reroutes_every_job(api, stock, monkeypatch):
    monkeypatch.setenv("TPU_NODE_COUNT", "2")
    coordinator = {"coordinator_name": "chief", "coordinator_address": "10.48.7.2:8470"}
    resolver = hostler.tpu.TPUClusterResolver(
        "pod", "zone-a", "lab", host="gw", node_count=4, node_offset=3, **coordinator
    )
    assert isinstance(resolver, stock)
    assert resolver.cluster_spec().as_dict() == {"worker": on_gateway(0, 4, 5, 6), "chief": ["gw:48007"]}
    assert resolver.master() == resolver.get_master() == "grpc://gw:2010"
    assert resolver.master("worker", 1) == "grpc://gw:2014"
    assert f"/v1/{NODE}" in api.asked


def test_variables_stand_in_for_arguments(api, monkeypatch):
    monkeypatch.setenv("TPU_NAME", NODE)
    assert workers(hostler.tpu.TPUClusterResolver()) == PRIVATE
    monkeypatch.setenv("TPU_HOST", "gw")
    monkeypatch.setenv("TPU_NODE_OFFSET", "5")
    assert workers(hostler.tpu.TPUClusterResolver()) == on_gateway(0, 6, 7)
    assert workers(hostler.tpu.TPUClusterResolver(host=False, node_offset=0)) == PRIVATE
    with pytest.raises(ValueError, match="the pod is too small"):
        hostler.tpu.TPUClusterResolver(node_count=4).master()
    monkeypatch.setenv("TPU_NAME", "local")
    local = hostler.tpu.TPUClusterResolver()
    assert (local.master(), local.cluster_spec().as_dict()) == ("", {})


def test_the_patch_undoes_itself_after_an_error(api, stock, monkeypatch):
    client = sys.modules[stock.__module__].client.Client
    before, earlier = (dict(vars(stock)), dict(vars(client))), stock("pod", "zone-a", "lab")
    monkeypatch.setenv("TPU_NODE_COUNT", "2")
    with pytest.raises(KeyError), hostler.tpu.patch_tensorflow("gw", node_offset=1):
        assert workers(earlier) == workers(stock(tpu=NODE)) == on_gateway(0, 2)
        assert earlier.master() == "grpc://gw:2010"
        own = hostler.tpu.TPUClusterResolver(NODE, host="own", node_count=3, node_offset=2)
        assert workers(own) == on_gateway(0, 3, 4, host="own")
        raise KeyError
    assert workers(earlier) == PRIVATE
    assert (dict(vars(stock)), dict(vars(client))) == before


def test_the_latest_patch_holds_and_any_can_be_undone(api, stock):
    resolver = stock("pod", "zone-a", "lab")
    first = hostler.tpu.patch_tensorflow_interactive("first", node_offset=1)
    second = hostler.tpu.patch_tensorflow_interactive("second", node_offset=5)
    try:
        assert workers(resolver) == on_gateway(0, 6, 7, host="second")
        first.undo()
        first.undo()
        assert workers(resolver) == on_gateway(0, 6, 7, host="second")
    finally:
        first.undo()
        second.undo()
    assert workers(resolver) == PRIVATE


@pytest.mark.parametrize("refused_at", ["discovery", "look-up"])
@pytest.mark.parametrize("patched", [False, pytest.param(True, marks=pytest.mark.release)])
def test_a_refused_connection_is_retried_until_the_api_is_up(
    closed_api, stock, monkeypatch, capsys, refused_at, patched
):
    import httplib2
    from googleapiclient.discovery import build_from_document

    # Only a failed look-up is wrapped in ValueError.
    service = build_from_document(closed_api.discovery(), http=httplib2.Http()) if refused_at == "look-up" else None
    pauses = on_pause(monkeypatch, lambda pauses: len(pauses) == 3 and closed_api.open())
    if patched:
        with hostler.tpu.patch_tensorflow("gw"):
            assert stock(NODE, service=service).master() == "grpc://gw:2010"
    else:
        assert hostler.tpu.TPUClusterResolver(NODE, service=service, host="gw").master() == "grpc://gw:2010"
    assert pauses == [0.5, 1, 2]
    assert capsys.readouterr().err.count("refused the connection; retrying") == 3


def test_retries_end_at_the_deadline(closed_api, monkeypatch):
    monkeypatch.setenv("HOSTLER_TPU_TIMEOUT", "100s")
    pauses = on_pause(monkeypatch, lambda _: None)
    with hostler.tpu.patch_tensorflow(), pytest.raises(ValueError, match="refused every connection for 1m40s"):
        hostler.tpu.TPUClusterResolver(NODE).master()
    assert pauses == [0.5, 1, 2, 4, 8, 16, 30, 30, 8.5]


def test_other_errors_are_raised_at_once(api, monkeypatch):
    pauses = on_pause(monkeypatch, lambda _: None)
    try:
        raise ConnectionRefusedError("the caller's own")
    except ConnectionRefusedError:
        with pytest.raises(ValueError, match="no such node"):
            hostler.tpu.TPUClusterResolver("other", "zone-a", "lab").master()
    api.node["state"] = "PREEMPTED"
    with pytest.raises(RuntimeError, match="PREEMPTED"):
        hostler.tpu.TPUClusterResolver(NODE).master()
    assert pauses == []


def test_a_short_name_outside_the_cloud_asks_for_the_full_one(api, stock, monkeypatch):
    from hostler._core.frameworks.tpu.connection import connect

    def outside(_path):
        raise URLError("unknown host")

    monkeypatch.setattr(sys.modules[stock.__module__].client, "_request_compute_metadata", outside)
    monkeypatch.setenv("TPU_NAME", "pod")
    with pytest.raises(hostler.UsageError, match="give projects/PROJECT/locations/ZONE/nodes/NAME"):
        connect()
