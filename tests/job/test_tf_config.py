import json

import pytest

from hostler._core.errors import UsageError
from hostler._core.job.outside_cluster import parse_tf_config

CLUSTER = {"ps": ["d:4"], "worker": ["b:2", "c:3"], "chief": ["a:1"]}


def task(role, index, cluster=CLUSTER):
    return parse_tf_config(json.dumps({"cluster": cluster, "task": {"type": role, "index": index}}))


@pytest.mark.parametrize(
    ("role", "index", "rank", "tuner_id"),
    [("chief", 0, 0, "chief"), ("worker", 1, 2, "tuner1"), ("ps", 0, 3, "ps-0"), ("evaluator", 0, 4, "evaluator-0")],
)
def test_a_task_has_a_rank_behind_the_chief_and_a_tuner_id(role, index, rank, tuner_id):
    found = task(role, index)
    assert (found.rank, found.tuner_id) == (rank, tuner_id)
    assert found.rank < found.world_size


@pytest.mark.parametrize("text", [None, "", " ", "{}", '{"environment": "cloud"}'])
def test_no_cluster_is_no_task(text):
    assert parse_tf_config(text) is None


@pytest.mark.parametrize(
    "text",
    ["{", "[1]", '{"cluster": {"worker": ["a:1"]}}', '{"cluster": {"worker": "a:1"}, "task": {"type": "worker"}}'],
)
def test_a_malformed_config_is_refused_with_an_example(text):
    with pytest.raises(UsageError, match="must be JSON such as"):
        parse_tf_config(text)


@pytest.mark.parametrize(("role", "index"), [("worker", 2), ("worker", -1), ("master", 0)])
def test_a_task_outside_its_cluster_is_refused(role, index):
    with pytest.raises(UsageError, match=f"has no {role} {index}"):
        task(role, index)
