"""Which tests share their servers, in which order they run, and which are left for a release."""

from collections import Counter

import pytest

# These take long to start, so all files share one of each. Other clusters are quick, and tests change them freely.
SHARED_CLUSTERS = ("kubernetes", "vertex", "ray", "slurm")
# Groups with long tests go first, so that no core is left idle while one of them ends the run alone.
FIRST = (
    *SHARED_CLUSTERS,
    "remotes",
    *(f"tests/{start}" for start in ("docs", "integrations", "frameworks", "test_project")),
    *(f"tests/{start}" for start in ("backends", "tpu", "cli/test_init", "worker_main", "warm")),
)


def values_of(item):
    """Return those of a test's parameters that are text."""
    given = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return {value for value in given if isinstance(value, str)}


def group_of(item):
    """Return the name of the tests that run in one process, one after another: what they share, or else their file."""
    if mark := item.get_closest_marker("xdist_group"):
        return mark.args[0]
    if "remotes" in item.fixturenames:  # The processes that have imported the frameworks.
        return "remotes"
    shared = [kind for kind in SHARED_CLUSTERS if kind in values_of(item) and "on" in item.fixturenames]
    return shared[0] if shared else item.nodeid.partition("::")[0]


def mark(items):
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(group_of(item)))
        if any(values_of(item) & set(each.args) for each in item.iter_markers("release_with")):
            item.add_marker(pytest.mark.release)
        if item.get_closest_marker("release") and not item.get_closest_marker("slow"):
            raise pytest.UsageError(f"{item.nodeid} is left for a release, so it must be marked slow")


def put_in_order(items):
    sizes = Counter(map(group_of, items))

    def place(item):
        group = group_of(item)
        rank = next((rank for rank, start in enumerate(FIRST) if group.startswith(start)), len(FIRST))
        return rank, -sizes[group], group

    items.sort(key=place)
