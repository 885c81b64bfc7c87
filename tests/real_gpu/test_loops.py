"""Loops on a real GPU: watching them changes nothing, and a resume ends as an unbroken run does."""

import json

import pytest

from integrations.test_unbroken import KERAS, LIGHTNING, TRAINER, check_breaks
from support import wait_for

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]

TORCHRUN = ("torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=1")
STYLES = (
    *("compiled", "compiled_to_graphs", "float16", "convolutions", "recurrent", "recurrent_dropout"),
    *("graphed_model", "graphed_step", "prefetched", "default_device", "data_parallel"),
)


def command_of(style):
    return *(TORCHRUN if style == "data_parallel" else ["python"]), "cuda_loops.py", style


@pytest.fixture
def compiled_before(project, style, tmp_path_factory):
    """The first compilation chooses kernels by timing them, and waits for the GPU to do so."""
    if style.startswith("compiled"):
        project.env["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
        project.python("cuda_loops.py", style)


def digest(project):
    """Return what the program wrote at its end, and delete it."""
    found = (project / "result-0.txt").read_text()
    (project / "result-0.txt").unlink()
    return found


@pytest.mark.parametrize("style", STYLES)
def test_watching_changes_no_weight_and_adds_no_wait(project, style, compiled_before):
    program, *words = *command_of(style), "--count-waits"
    waits, weights = project.hostler(*words, program=program).stdout.splitlines()[-1], digest(project)
    done = project.hostler("run", "--name=a", program, *words)
    assert (done.stdout.splitlines()[-1], digest(project)) == (waits, weights)
    assert "goes on without it" not in done.stderr, done.stderr
    run = project.json("show", "a")
    assert run["findings"] == [] and run["metrics"]["loop/loss"] > 0


@pytest.mark.parametrize("style", STYLES)
def test_a_killed_loop_ends_as_an_unbroken_one(project, style, compiled_before):
    program, *words = command_of(style)
    project.hostler(*words, program=program)
    weights, options = digest(project), ("--name=a", "--resumable", "--restarts=2", "--save-checkpoints-steps=3")
    said = project.hostler("run", *options, program, *words, env={"INTERRUPT": "kill:14 kill:11"}).stderr
    assert len(project.events("a", "attempt")) == 3, said
    assert digest(project) == weights, said
    if style.startswith("graphed"):
        assert "cannot be resumed" in said and "graph" in said.lower(), said
    else:
        assert said.count("hostler: resumed at step") == 2 and "relative difference" not in said, said


def test_reading_and_restoring_the_generators_changes_no_draw(project):
    project.write(
        "a.py",
        """
        import random, torch
        from hostler._core.integrations import generators

        layer, x = torch.nn.GRU(4, 4, 2, dropout=0.5).cuda(), torch.ones(9, 3, 4, device="cuda")
        actions = [lambda: layer(x)[0].tolist(), lambda: torch.rand(2, device="cuda").tolist()] * 2
        actions.append(lambda: torch.manual_seed(1).initial_seed())

        def draws(chosen, reads=(), restores=()):
            torch.manual_seed(0)
            for place, action in enumerate(chosen):
                states = generators.all_states() if place in reads or place in restores else None
                if place in restores:
                    [each() for each in actions]
                    generators.restore(states)
                yield action()

        for seed in range(20):
            choices = random.Random(seed)
            chosen, places = choices.choices(actions, k=12), [choices.sample(range(12), 4) for _ in "ab"]
            print(list(draws(chosen)) == list(draws(chosen, *places)))
        """,
    )
    assert project.python("a.py").stdout.split() == ["True"] * 20


@pytest.mark.parametrize(
    ("backend", "command"),
    [
        pytest.param("", [TRAINER, "--arguments", json.dumps({"use_cpu": False, "fp16": True})], id="trainer"),
        pytest.param("", [LIGHTNING, "--trainer", '{"accelerator": "cuda", "precision": "16-mixed"}'], id="lightning"),
        pytest.param("jax", [KERAS], id="keras-on-jax"),
        pytest.param("torch", [KERAS], id="keras-on-torch"),
    ],
)
def test_a_broken_trainer_ends_as_an_unbroken_one(project, backend, command):
    project.env["KERAS_BACKEND"] = backend
    check_breaks(project, command)


@pytest.mark.parametrize("kind", ["idle-gpu", "memory-growth", "non-finite", "not-learning"])
def test_a_fault_is_found(project, kind):
    project.hostler("run", "--detach", "--name=a", "cuda_faults.py", kind)
    try:
        found = wait_for(lambda: project.events("a", "finding") or project.events("a", "ended"), 120)
    finally:
        (project / "enough").touch()
        project.hostler("wait", "a", status=int(kind == "non-finite"))
    assert [each.get("kind") for each in found] == [kind]
    assert all(each["gpu_memory"] > 0 and each["gpu"] >= 0 for each in project.events("a", "usage"))


def test_running_out_of_memory_is_placed(project):
    [finding] = project.json("run", "cuda_faults.py", "out-of-memory", status=1)["findings"]
    assert finding["kind"] == "out-of-memory" and "`torch.empty(2**40" in finding["message"]


def test_a_failed_kernel_fails_the_run_with_its_own_error(project):
    error = project.json("run", "cuda_faults.py", "bad-label", status=1)["error"]
    assert "device-side assert" in error["message"] or "CUBLAS" in error["message"]
