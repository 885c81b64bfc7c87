"""Each shape of script, killed and resumed, ends with the weights and the files of an unbroken run."""

import re
import shutil
from pathlib import Path

import pytest

from support import Project

HERE = Path(__file__).parent
# The shortest program has 32 steps, and the last kill must come even if no attempt has lost a step.
KILLS = "kill:9 drop:7 kill:8 kill:4 kill:6"


def prepare(project, program):
    project.env |= {"PYTHONPATH": str(HERE / "site-packages"), "OMP_NUM_THREADS": "1", "MPLBACKEND": "agg"}
    project.path.mkdir(exist_ok=True)
    shutil.copy(HERE / "programs" / program, project.path)


def outputs(project):
    paths = [each for each in project.path.rglob("*") if each.relative_to(project.path).parts[0] != "runs"]
    named = [(re.sub(r"\d{12}", "TIME", str(each.relative_to(project.path))), each) for each in paths]
    return sorted((name, each.is_file() and each.read_bytes()) for name, each in named if "__pycache__" not in name)


@pytest.fixture
def unbroken(tmp_path_factory):
    yield (other := Project(tmp_path_factory.mktemp("unbroken")))
    other.close()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("before", "program"),
    [
        ([], "epochs.py"),
        slow([], "agent.py"),
        slow([], "streams.py"),
        slow([], "stages.py"),
        slow([], "compiled.py"),
        slow(["-n3"], "ranks.py"),
        slow(["-n2"], "accelerated.py"),
        slow(["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"], "ranks.py"),
    ],
)
@pytest.mark.release_with("compiled.py", "streams.py", "accelerated.py")
def test_it_ends_as_an_unbroken_run(project, unbroken, before, program):
    options = ["run", "--name=a", "--seed=1", "--resumable"]
    kills = "kill:13" if "torchrun" in before else KILLS
    prepare(unbroken, program)
    # Without the flag, `default_rng()` would not repeat itself.
    unbroken.hostler(*options[: 4 if program == "agent.py" else 3], *before, program)
    prepare(project, program)
    options += ["--restarts=5", "--save-checkpoints-steps=3"]
    said = project.hostler(*options, *before, program, env={"INTERRUPT": kills}).stderr
    assert len(project.events("a", "attempt")) == len(kills.split()) + 1, said
    assert said.count("hostler: resumed at step") == len(kills.split()), said
    assert int(re.findall(r"resumed at step (\d+)", said)[0]) < int(kills.split()[0].partition(":")[2]), said
    assert "hostler: verified" in said
    assert "relative difference" not in said
    assert outputs(project) == outputs(unbroken)


UNSEEDED = """\
    import threading, time

    def tick():
        while True:
            time.sleep(0.001)

    threading.Thread(target=tick, daemon=True).start()
    import numpy.random, {imports}
    print(numpy.random.default_rng().random())
    """


@pytest.mark.slow
def test_what_a_librarys_import_draws_does_not_shift_an_unseeded_generator(project):
    """One attempt may be warm, and so not import the library, and the next one cold."""
    printed = set()
    for imports in "sys", "scipy.stats", "jax":
        project.write("train.py", UNSEEDED.format(imports=imports))
        printed.add(project.hostler("run", "--cold", "--seed=1", "--resumable", "train.py").stdout)
    assert len(printed) == 1
    assert 0 < float(*printed) < 1


RARE_DRAWS = """\
    import ctypes, random, interruptions, numpy, scipy.stats, torch

    native = ctypes.CDLL(None)  # It holds an address of this process.

    def chosen(pool):
        picked = random.sample(list(pool), len(pool) // 8)
        pool -= set(picked)
        return picked[0] / 1e5 + torch.zeros(())

    small, large = (set(random.sample(range(100_000), size)) for size in (300, 3000))
    scipy.stats.norm.random_state = numpy.random.RandomState(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(32):
        batch = torch.randn(8, 4)
        if step % 10 == 9:  # Later than the losses that a resume checks.
            batch = batch + chosen(small) + chosen(large) + scipy.stats.norm.rvs()
        optimizer.zero_grad()
        model(batch).pow(2).mean().backward()
        optimizer.step()
    interruptions.finish(model, native.abs(-1))
    """


@pytest.mark.slow
def test_the_order_of_sets_and_scipys_generators_are_restored_in_a_warm_attempt(project, unbroken):
    options = "run", "--name=a", "--seed=1"
    for each in project, unbroken:
        prepare(each, "epochs.py")
        each.write("train.py", RARE_DRAWS)
    unbroken.hostler(*options, "train.py")
    options += ("--resumable", "--save-checkpoints-steps=21")
    project.hostler(*options, "train.py", env={"INTERRUPT": "kill:24"}, status=None)
    assert "resumed at step 21" in project.hostler("resume", "--restarts=1", "a").stderr
    assert outputs(project) == outputs(unbroken)
