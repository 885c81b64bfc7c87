"""`--from` inherits what decides a result, and never pools what does not belong together."""

import shutil

import pytest

SCRIPT = """
    import argparse, helper
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seed", type=int)
    args = parser.parse_args()
    print("loss:", args.lr * args.steps + args.seed + helper.OFFSET + int(open("data.txt").read()))
"""
MORE_SEEDS = ("sweep", "--name=b", "--from=a", "--trials=0", "--seeds=3")


@pytest.fixture
def project(project):
    project.write("t.py", SCRIPT)
    project.write("helper.py", "OFFSET = 0")
    project.write("unused.py", "")
    project.write("data.txt", "0")
    project.write(".gitignore", "data.txt")
    project.hostler("sweep", "--name=a", "--seeds=2", "--metric=loss", "t.py", "lr=1,2", "--steps", "10")
    return project


def points(summary):
    return [(each["params"]["lr"], each["mean"], each["n"], each.get("outdated")) for each in summary["points"]]


def test_more_seeds_have_the_earlier_arguments_and_code_and_all_views_have_all_trials(project):
    project.write("helper.py", "OFFSET = 100")
    assert points(project.json(*MORE_SEEDS, "t.py")) == [(1, 11, 3, None), (2, 21, 3, None)]
    listed = "import hostler; print(len(hostler.list_runs('b')))"
    assert project.python("-c", listed).stdout == "6\n"
    for _ in range(2):
        groups = project.json("ls", "b", "--group-by=lr")
        assert [(each["n"], each["values"]["result"]["mean"]) for each in groups] == [(3, 11), (3, 21)]
        project.hostler("report", "b", "--group-by=lr")
        shutil.rmtree(project / "runs/a", ignore_errors=True)


@pytest.mark.slow
def test_after_an_edit_it_asks_which_code(project):
    project.write("unused.py", "changed = True")
    assert points(project.json("sweep", "--from=a", "t.py", "lr=3"))[2] == (3, 30.5, 2, None)
    project.write("helper.py", "OFFSET = 100")
    assert "helper.py changed since a ran; give --code" in project.refuses("sweep", "--from=a", "t.py", "lr=1,2,3")
    assert points(project.json("sweep", "--from=a", "--code=snapshot", "t.py", "lr=3"))[2] == (3, 30.5, 2, None)
    summary = project.json("sweep", "--from=a", "--code=current", "t.py", "lr=1,2,3")
    marked = [(1, 10.5, 2, "earlier code, in a"), (2, 20.5, 2, "earlier code, in a")]
    assert (points(summary), summary["best"]["value"]) == ([(3, 130.5, 2, None), *marked], 130.5)
    summary = project.json(*MORE_SEEDS, "--code=current", "t.py")
    assert points(summary) == [(1, 111, 3, None), (2, 121, 3, None), *marked]
    means = [each["values"]["result"]["mean"] for each in project.json("ls", "b", "--group-by=lr")]
    assert sorted(means) == [10.5, 20.5, 111, 121]


def test_changed_data_is_never_pooled(project):
    project.write("data.txt", "5")
    assert "data.txt" in project.refuses(*MORE_SEEDS, "t.py")


@pytest.mark.slow
def test_other_arguments_make_other_points_and_an_argument_may_become_a_space(project):
    summary = project.json("sweep", "--from=a", "t.py", "lr=1", "--steps=20")
    assert points(summary)[:2] == [(1, 20.5, 2, None), (1, 10.5, 2, "other arguments, in a")]
    summary = project.json("sweep", "--from=a", "t.py", "steps=10,30")
    assert sorted(each["mean"] for each in summary["points"]) == [10.5, 20.5, 30.5, 60.5]


@pytest.mark.slow
def test_a_python_caller_inherits_the_arguments_and_is_asked_after_an_edit(project):
    code = """
        import hostler, sys
        def fit(x, scale=1, seed=0):
            return x * scale + seed + OFFSET
        OFFSET = int(sys.argv[1])
        print([point.mean for point in hostler.sweep(fit, {call}).points])
    """
    project.write("d.py", code.format(call='{"x": [1]}, args={"scale": 10}, seeds=2, name="p"'))
    project.python("d.py", 0)
    project.write("d.py", "\n\n        pass" + code.format(call='{"x": [2]}, from_="p"'))
    assert project.python("d.py", 0).stdout == "[10.5, 20.5]\n"
    assert "the function fit changed" in project.python("d.py", 5, status=1).stderr
    project.write("d.py", code.format(call='{}, from_="p", seeds=3, trials=0'))
    assert project.python("d.py", 5).stdout == "[11.0]\n"


def test_a_command_that_is_typed_again_inherits_both_programs_options(project):
    words = ["--name=c", "--seeds=2", "--metric=loss", "env", "-u", "X", "python", "t.py", "--steps=10", "lr=1"]
    project.hostler("sweep", *words)
    summary = project.json("sweep", "--from=c", "--seeds=3", "env", "t.py")
    assert points(summary) == [(1, 11, 3, None)]
