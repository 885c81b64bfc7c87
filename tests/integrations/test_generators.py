"""The global generators' states are cached, and must still be those that the libraries themselves would give."""

import random

import pytest

from hostler._core.integrations import generators

np = pytest.importorskip("numpy")

CHANGES = [
    random.random,
    lambda: random.gauss(0, 1),
    lambda: random.seed(3),
    np.random.rand,
    np.random.randn,
    lambda: np.random.rand(312),  # One whole round of the 624 numbers, which leaves the position as it was.
    lambda: np.random.seed(3),
    lambda: np.random.set_bit_generator(np.random.PCG64(1)),
    lambda: np.random.set_bit_generator(np.random.MT19937(1)),
]


@pytest.fixture(autouse=True)
def _restored():
    bits, states = np.random.get_bit_generator(), generators.host_states()
    yield
    np.random.set_bit_generator(bits)
    generators.restore(states)


def test_every_change_is_seen():
    for change in random.Random(0).choices(CHANGES, k=500):
        change()
        states = generators.host_states()
        assert states["random"] == random.getstate()
        np.testing.assert_equal(states["numpy"], np.random.get_state(legacy=False))


def test_a_generator_that_has_not_changed_is_not_read_again():
    first, second = generators.host_states(), generators.host_states()
    assert first["random"] is second["random"]
    assert first["numpy"] is second["numpy"]
