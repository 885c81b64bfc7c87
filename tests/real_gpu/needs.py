import importlib.util

import pytest


def require_package(name):
    if not importlib.util.find_spec(name):
        pytest.skip(f"{name} is not installed")
