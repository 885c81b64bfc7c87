import pytest

from experiment.remote import Remote

FRAMEWORKS = [
    "torch",
    "jax",
    "keras-tensorflow",
    pytest.param("keras-jax", marks=[pytest.mark.slow, pytest.mark.release]),
    pytest.param("keras-torch", marks=[pytest.mark.slow, pytest.mark.release]),
]


@pytest.fixture(scope="package")
def remotes():
    """Gives a framework's process, which tests share so that each import is paid for once."""
    started = {}

    def remote(name):
        if name not in started:
            started[name] = Remote(name)
        return started[name]

    yield remote
    for each in started.values():
        each.pool.shutdown(cancel_futures=True)


@pytest.fixture(params=FRAMEWORKS)
def framework(request, remotes):
    return remotes(request.param)


@pytest.fixture
def torch(remotes):
    """For behaviour that no framework has a part in."""
    return remotes("torch")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"
