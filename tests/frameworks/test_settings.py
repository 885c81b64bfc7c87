"""Seeds, determinism and log levels reach each framework."""

import logging

import pytest

from frameworks.gangs import slow


@pytest.mark.parametrize("framework", ["torch", slow("jax"), slow("tensorflow")])
@pytest.mark.release_with("tensorflow")
def test_unseeded_workers_differ_in_every_generator(project, framework):
    first, second = project.json("run", "-n", 2, f"on_{framework}.py:draw")["results"]
    assert not set(first["draws"]) & set(second["draws"])
    assert not first.get("deterministic")


@pytest.mark.parametrize("framework", ["torch", slow("jax"), slow("tensorflow")])
@pytest.mark.release_with("tensorflow")
def test_the_seed_determinism_and_log_level_reach_every_rank(project, framework):
    options = "-n", 2, "--seed", 7, "--deterministic", "--framework-log-level", "error"
    first, second = project.json("run", *options, f"on_{framework}.py:draw")["results"]
    assert first == second
    assert first["log_level"] == logging.ERROR
    assert first.get("deterministic", framework == "jax")
