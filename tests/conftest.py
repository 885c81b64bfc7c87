import contextlib
import os
import signal

import hypothesis
import pytest

import scheduling
from clusters.pool import Pool
from support import Project, build_driver

# No library may ask a cloud who it is, or report on its use.
os.environ.update(NO_GCE_CHECK="true", TPU_SKIP_MDS_QUERY="1", AWS_EC2_METADATA_DISABLED="true", DO_NOT_TRACK="1")
for name in [name for name in os.environ if name.startswith("HOSTLER_") or name in ("TF_CONFIG", "RANK")]:
    del os.environ[name]
for name in ("TPU_NAME", "TPU_HOST", "TPU_NODE_COUNT", "TPU_NODE_OFFSET", "TPU_CONFIG", "TPU_API_DISCOVERY_URL"):
    os.environ.pop(name, None)
os.environ["HOSTLER_QUEUE_ID"] = "tests"  # They stay out of the machine's real queue.
# Beside other tests, OpenMP's threads would spin while the one that they wait for has no core.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
# Users' Pythons keep bytecode and buffer their output, whatever a build machine sets.
for name in ("PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED"):
    os.environ.pop(name, None)
os.environ.pop("KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS", None)
# `pytest &` and `nohup pytest` ignore signals that tests send. Children inherit that, but not a handler.
for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTSTP):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    """A folder for LD_LIBRARY_PATH, with the stand-in for NVIDIA's library."""
    return build_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def project(tmp_path):
    """An empty folder to write code and give commands in. The test fails if it leaves a process behind."""
    made = Project(tmp_path)
    yield made
    made.close()


@pytest.fixture(scope="session")
def clusters(tmp_path_factory):
    with contextlib.closing(Pool(hidden=tmp_path_factory.getbasetemp())) as pool:
        yield pool


@pytest.fixture(autouse=True)
def _in_its_group(request, clusters):
    clusters.enter_group(scheduling.group_of(request.node))


@pytest.fixture
def on(clusters, project):
    """Gives the project's commands the way to a kind of cluster, and returns that."""

    def attach(kind):
        clusters(kind).clear()
        clusters(kind).attach(project)
        return clusters(kind)

    return attach


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    scheduling.mark(items)  # Before `-m` and xdist read the marks.
    yield
    scheduling.put_in_order(items)
