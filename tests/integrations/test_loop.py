"""Any PyTorch loop gets curves and findings, and watching it changes nothing."""

import json
import re

import pytest

from support import wait_for

HISTORY = "import hostler, json, sys; print(json.dumps(hostler.Run(sys.argv[1]).history()))"


def findings(project, name):
    return {each["kind"]: each for each in project.json("show", name)["findings"]}


def test_a_loop_has_its_curves_and_the_weights_of_plain_python(project):
    plain = project.python("faulty.py", "scaled").stdout
    summary = project.json("run", "--name=a", "faulty.py", "scaled")
    assert project.hostler("logs", "a").stdout == plain
    assert project.hostler("logs", "--tail=1", "a").stdout == plain.splitlines(keepends=True)[-1]
    assert (summary["findings"], summary["idle_seconds"], summary["reason"]) == ([], None, None)
    rows = json.loads(project.python("-c", HISTORY, "a").stdout)
    losses, stepped = list(map(float, plain.split()[1:81])), [row["loop/loss"] for row in rows]
    assert stepped == losses[80 - len(rows) :] and summary["step"] == len(rows) == rows[-1]["step"] > 70
    names = {"loop/loss", "loop/lr", "loop/grad_norm", "loop/step_seconds", "loop/data_wait"}
    assert summary["metrics"].keys() == names and summary["metrics"]["loop/lr"] == 0.01


def test_each_fault_is_named_with_its_line(project):
    faults = {"well": None, "nan": "non-finite", "rises": "diverging", "other-model": "not-learning"}
    faults |= {"no-step": "not-learning", "too-large": "out-of-memory"}
    summary = project.json("sweep", "--name=s", "--metric=loop/loss", "faulty.py:train", f"how={','.join(faults)}")
    assert summary["best"]["params"] == {"how": "well"}
    found = [findings(project, trial["label"]) for trial in summary["trials"]]
    assert [list(each) for each in found] == [[kind] if kind else [] for kind in faults.values()]
    assert "`scaler.scale(loss).backward()`, has been nan since step 21" in found[1]["non-finite"]["message"]
    assert "no optimizer holds" in found[3]["not-learning"]["message"]
    assert re.search(r"after step 4 in faulty.py:\d+, `torch.empty", found[5]["out-of-memory"]["message"])
    assert [each["trial"] for each in summary["findings"]] == ["s/0001", "s/0002", "s/0003", "s/0005"]
    assert "non-finite" in project.hostler("ls", "s").stdout
    [waited] = project.json("wait", "--until=finding", "s/0002", status=3)
    assert waited["findings"][0]["kind"] == "diverging"


@pytest.mark.slow
def test_faults_of_data_parallel_training_are_named(project):
    summary = project.json("sweep", "--name=s", "-n2", "faulty.py:train", "how=well,no-sampler,bypass")
    found = [findings(project, trial["label"]) for trial in summary["trials"]]
    assert [list(each) for each in found] == [[], ["same-data"], ["ranks-differ"]]
    assert "no forward pass has gone through" in found[2]["ranks-differ"]["message"]


def test_the_loops_metrics_give_way_to_the_runs_own_and_no_ruined_checkpoint_is_kept(project):
    code = """
        import hostler, torch
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.Adam(model.parameters())
        for step, x in enumerate([1.0, 2.0, float("nan"), 1.0]):
            model(torch.tensor([x])).backward()
            optimizer.step()
            hostler.log(step=step, own=step)
            hostler.checkpoint(model.state_dict(), step)
            with hostler.checkpoint_folder(step) as folder:
                torch.save(model, folder / "model")
    """
    project.write("t.py", code)
    summary = project.json("run", "--name=a", "--keep-checkpoint-max=1", "t.py", status=1)
    assert (summary["metrics"], summary["step"], "no usable model" in summary["reason"]) == ({"own": 3}, 4, True)
    assert [list(row) for row in json.loads(project.python("-c", HISTORY, "a").stdout)] == [["step", "time", "own"]] * 4
    assert [path.name.partition("-")[2] for path in sorted(project.path.glob("runs/a/checkpoints/0*"))] == [
        "state-step1",
        "folder-step1",
    ]


@pytest.mark.slow
def test_time_that_goes_to_data_and_to_a_slow_rank_is_named(project):
    project.hostler("run", "--name=a", "faulty.py", "slow-data", 120)
    assert "in faulty.py" in findings(project, "a")["input-bound"]["message"]
    assert "waiting for data" in project.hostler("show", "a").stdout
    project.hostler("run", "--name=b", "-n2", "faulty.py", "straggles", 100)
    assert [(kind, each["rank"]) for kind, each in findings(project, "b").items()] == [("straggler", 1)]
    assert "waiting for other ranks" in project.hostler("show", "b").stdout


@pytest.mark.slow
@pytest.mark.release_with("accelerate", "sh")
@pytest.mark.parametrize("launcher", ["torchrun", "accelerate", "sh"])
@pytest.mark.parametrize("how", ["raises", "killed"])
def test_under_a_launcher_the_failure_is_the_ranks_own(project, launcher, how):
    command = {
        "torchrun": ["torchrun", "--nproc-per-node=2", "faulty.py", how],
        "accelerate": ["accelerate", "launch", "--multi_gpu", "--num_processes=2", "faulty.py", how],
        "sh": ["sh", "-c", f"torchrun --nproc-per-node=2 faulty.py {how} || exit 3"],
    }[launcher]
    summary = project.json("run", *command, status=1)
    expected = {"raises": "ValueError", "killed": "SIGKILL"}[how]
    assert (summary["error"]["rank"], summary["error"]["type"], summary["step"]) == (1, expected, 4)


@pytest.mark.slow
@pytest.mark.release
def test_a_stall_under_a_launcher_shows_each_ranks_stack(project):
    done = project.hostler(
        "run", "--stall-timeout=25", "torchrun", "--nproc-per-node=2", "faulty.py", "hangs", status=1
    )
    assert "rank 1 is the odd one out" in done.stderr and done.stderr.count("in train") == 2


@pytest.mark.slow
@pytest.mark.release
def test_a_hang_is_named_while_the_run_goes_on(project):
    project.hostler("run", "--detach", "--name=a", "torchrun", "--nproc-per-node=2", "faulty.py", "hangs")
    [summary] = project.json("wait", "--until=finding", "a", status=3)
    [found] = summary["findings"]
    assert (summary["status"], found["kind"], found["rank"], found["step"]) == ("running", "hang", 1, 4)
    assert "time.sleep(600" in found["message"] and summary["idle_seconds"] >= 60
    project.hostler("stop", "a")
    wait_for(lambda: not project.processes())


@pytest.mark.slow
def test_the_hooks_add_no_graph_and_no_break(project):
    code = """
        import torch
        from torch._dynamo.utils import counters
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.Adam(model.parameters())
        @torch.compile(backend="eager")
        def step(batches):
            loss = model(next(batches)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        batches = iter(torch.utils.data.DataLoader(torch.randn(24, 2), 2))
        for _ in range(12):
            step(batches)
        clip = lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        torch.compile(clip, backend="eager", fullgraph=True)()
        print(counters["stats"]["unique_graphs"], sum(counters["graph_break"].values()), model.weight.tolist())
    """
    project.write("t.py", code)
    summary = project.json("run", "--name=a", "t.py")
    assert project.hostler("logs", "a").stdout.splitlines()[-1] == project.python("t.py").stdout.splitlines()[-1]
    assert summary["step"] == 12 and "loop/loss" in summary["metrics"]
