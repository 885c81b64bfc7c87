"""Any PyTorch loop gets curves and findings, and watching it changes nothing."""

import json
import re

import pytest

from start.receiver import receiving
from support import wait_for

HISTORY = "import hostler, json, sys; print(json.dumps(hostler.Run(sys.argv[1]).history()))"


def findings(project, name):
    return {each["kind"]: each for each in project.json("show", name)["findings"]}


def two_ranks(launcher, how):
    return {
        "torchrun": ["torchrun", "--standalone", "--nproc-per-node=2", "faulty.py", how],
        "accelerate": ["accelerate", "launch", "--multi_gpu", "--num_processes=2", "faulty.py", how],
        "sh": ["sh", "-c", f"torchrun --standalone --nproc-per-node=2 faulty.py {how} || exit 3"],
        "spawn": ["faulty.py", "spawn", how],
    }[launcher]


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


@pytest.mark.slow
@pytest.mark.release_with("compiled", "ddp", "fsdp", "accelerate", "trainer", "lightning")
@pytest.mark.parametrize(
    "style", ["two-optimizers", "float16", "compiled", "ddp", "fsdp", "accelerate", "trainer", "lightning"]
)
def test_each_style_of_loop_has_its_losses_and_the_weights_of_plain_python(project, without_tensorflow, style):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"] if "dp" in style else []
    plain = project.python(*launcher, "loop_styles.py", style).stdout.splitlines()[-1]
    done = project.hostler("run", "--name=a", *(["-n2"] if launcher else []), "loop_styles.py", style)
    assert plain in done.stdout and "goes on without it" not in done.stderr and not findings(project, "a")
    events = map(json.loads, (project / "runs/a/events.jsonl").read_text().splitlines())
    rows = {each["step"]: each["values"] for each in events if each["event"] == "loop"}
    assert list(rows) == list(range(1, 13))
    assert [row["loop/loss"] for row in rows.values()] == pytest.approx(json.loads(plain)[0])
    assert rows[12]["loop/lr"] == 0.01 and any(row.get("loop/data_wait") for row in rows.values())
    assert rows[12]["loop/grad_norm"] > 0
    assert rows[12].get("loop/lr_2") == (0.25 if style == "two-optimizers" else None)


@pytest.mark.slow
def test_watched_weights_can_be_swapped_and_are_still_known(project):
    project.write(
        "a.py",
        """
        import torch
        torch.__future__.set_swap_module_params_on_conversion(True)
        model = torch.nn.Linear(2, 1)
        for _ in range(2):
            optimizer = torch.optim.SGD(model.parameters(), 0.01)
            for _ in range(12):
                model(torch.ones(2)).square().backward()
                optimizer.step()
                optimizer.zero_grad()
            model.double().float().load_state_dict(model.state_dict())
        """,
    )
    assert "warning" not in project.hostler("run", "--name=a", "a.py").stderr
    assert [each["kind"] for each in project.events("a", "stage")] == ["loop"]


@pytest.mark.slow
def test_a_fork_frees_none_of_the_hooks_cuda_events(project):
    text = (project / "on_stand_in_gpu.py").read_text()
    freeing = "    def __del__(self, pid=os.getpid()):\n        pid == os.getpid() or os._exit(9)\n\n"
    text = "import os\n" + text.replace("    def query(", freeing + "    def query(")
    forking = "    if not os.fork():\n        os._exit(0)\n    assert os.wait()[1] == 0\n"
    project.write("a.py", text.replace("    losses.append(", forking + "    losses.append("))
    assert project.json("run", "a.py")["status"] == "succeeded"


@pytest.mark.slow
def test_a_device_is_never_waited_for_and_its_losses_still_arrive(project):
    done = project.hostler("run", "--name=a", "on_stand_in_gpu.py")
    *waits, losses = done.stdout.splitlines()
    assert waits == ["waited in item, from <module>"] and "goes on without it" not in done.stderr
    rows = json.loads(project.python("-c", HISTORY, "a").stdout)
    assert [row["loop/loss"] for row in rows] == list(map(float, losses.split()))
    assert all(row["loop/grad_norm"] > 0 for row in rows)


@pytest.mark.slow
def test_a_scripts_next_training_is_a_stage_also_after_a_restart(project):
    code = """
        import os, hostler, torch
        kept = []
        for fold in range(3):
            if os.path.exists(f"done-{fold}"):
                continue
            model = torch.nn.Linear(1, 1)
            for rate in (0.1, 0.01):  # Another optimizer for the same model goes on with its training.
                kept.append(torch.optim.SGD(model.parameters(), rate))
                for step in range(12):
                    model(torch.ones(1)).backward()
                    kept[-1].step()
                    hostler.log(fold=fold)
            if fold == 1 and not hostler.context().restarts:
                raise ValueError
            open(f"done-{fold}", "w").close()
    """
    project.write("t.py", code)
    project.hostler("run", "--name=a", "--restarts=1", "t.py")
    rows = json.loads(project.python("-c", HISTORY, "a").stdout)
    assert {(row["stage"], row["fold"]) for row in rows} == {(0, 0), (1, 1), (2, 2)}


@pytest.mark.slow
def test_a_score_for_each_training_stays_one_curve(project):
    code = """
        import hostler, torch
        for turn in range(3):
            model = torch.nn.Linear(1, 1)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for _ in range(40):
                model(torch.ones(1)).backward()
                optimizer.step()
            hostler.log(step=turn, score=turn)
    """
    project.write("t.py", code)
    project.hostler("run", "--name=a", "t.py")
    rows = json.loads(project.python("-c", HISTORY, "a").stdout)
    assert [(row["score"], "stage" in row) for row in rows] == [(0, False), (1, False), (2, False)]


@pytest.mark.slow
def test_the_first_wasteful_finding_is_sent_while_the_run_goes_on(project):
    code = """
        import os, time, hostler
        for step in range(12):
            hostler.log(step=step, loss=float("nan"))
        while not os.path.exists(os.environ["GO"]):
            time.sleep(0.05)
    """
    project.write("t.py", code)
    with receiving() as (port, messages):
        options = f"--notify=json://127.0.0.1:{port}", f"--env=GO={project.path.parent / f'go-{port}'}"
        project.hostler("run", "--name=a", "--detach", *options, "t.py")
        wait_for(lambda: messages)
        assert project.json("show", "a")["status"] == "running"
        (project.path.parent / f"go-{port}").touch()
        wait_for(lambda: len(messages) == 2 and not project.processes())
    first, last = (message for _, message in messages)
    assert first["title"] == "a: non-finite" and "`hostler stop a` stops it" in first["message"]
    assert 'non-finite: "loss" has been nan since step 0' in last["message"]


@pytest.mark.slow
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
@pytest.mark.release_with("accelerate", "sh", "spawn")
@pytest.mark.parametrize("launcher", ["torchrun", "accelerate", "sh", "spawn"])
@pytest.mark.parametrize("how", ["raises", "killed"])
@pytest.mark.release
def test_under_a_launcher_the_failure_is_the_ranks_own(project, launcher, how):
    summary = project.json("run", *two_ranks(launcher, how), status=1)
    expected = {"raises": "ValueError", "killed": "SIGKILL"}[how]
    assert (summary["error"]["rank"], summary["error"]["type"], summary["step"]) == (1, expected, 4)


@pytest.mark.slow
@pytest.mark.release
@pytest.mark.parametrize("launcher", ["torchrun", "accelerate", "sh", "spawn"])
def test_a_stall_under_a_launcher_shows_each_ranks_stack(project, launcher):
    done = project.hostler("run", "--stall-timeout=40", *two_ranks(launcher, "hangs"), status=1)
    assert "rank 1 is the odd one out" in done.stderr and done.stderr.count("in train") == 2


@pytest.mark.slow
@pytest.mark.release
def test_under_trl_the_failure_is_the_trainings_own(project, without_tensorflow):
    project.python("make_language_model.py")
    summary = project.json("run", "trl", "sft", "--config", "sft.yaml", "--dataset_text_field=missing", status=1)
    assert (summary["error"]["rank"], summary["error"]["type"]) == (0, "KeyError")
    assert "missing" in summary["error"]["message"]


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
@pytest.mark.release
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
