"""Actions as users give them: by `hostler do`, `hostler.main`, `hostler.run` and in sweeps."""

import json
import shlex
import shutil
import signal

import pexpect
import pytest

from support import HOSTLER, REPOSITORY, wait_for

LINE = "line.py:Line"
ENDLESS = ("train", LINE, "--pause", "0.01")


@pytest.fixture
def project(project):
    shutil.copy(REPOSITORY / "tests/experiment/toy_numpy.py", project / "line.py")
    project.env.pop("DISPLAY", None)
    return project


def do(project, *words, name="m", **options):
    return project.json("do", "--name", name, "--seed", "1", *words, **options)


def slopes(project, name="m", *words):
    return do(project, *words, "show_slopes", LINE, name=name)["result"]


def saved_steps(project, name="m"):
    files = (project / "runs" / name / "checkpoints").glob("[!.]*/progress.json")
    return sorted(json.loads(path.read_text())["step"] for path in files)


def logged(project, run, metric):
    events = project.events(run, "metrics")
    return [event["step"] for event in events if event["values"].get(metric) is not None]


def start_training(project, *options):
    started = do(project, "--detach", "--save-summary-steps", "1", *options, *ENDLESS)
    wait_for(lambda: project.events(started["name"], "metrics"))
    return started["name"]


def test_the_summaries_that_led_up_to_an_error_are_kept(project):
    failed = do(project, "--save-summary-steps=2", "train", LINE, "--fail-at=50", status=1)
    assert logged(project, failed["name"], "loss") == list(range(2, 50, 2))


def test_each_action_is_a_child_run_of_one_model(project):
    trained = do(project, "--max-steps", "6", "train", LINE, "--lr", "0.2")
    assert (trained["name"], trained["params"], trained["result"]["step"]) == ("m/0000-train", {"lr": 0.2}, 6)
    assert do(project, "--epochs", "3", "train", LINE)["result"]["step"] == 12
    evaluated = do(project, "--checkpoint", "6", "eval", LINE)
    assert (evaluated["name"], evaluated["result"]["step"], evaluated["result"]["examples"]) == (
        "m/0002-evaluate",
        6,
        13,
    )
    assert [run["name"] for run in project.json("ls")] == ["m"]
    assert [run["name"] for run in project.json("ls", "m")] == ["m/0000-train", "m/0001-train", "m/0002-evaluate"]
    assert project.json("show", "m/0000-train") == trained
    assert "m/0001-train" in project.hostler("show", "m").stdout
    assert "Going on from step 6" in project.hostler("logs", "m/0001-train").stdout
    assert "13 examples" in project.hostler("logs", "m").stdout
    assert "remove all of that" in project.refuses("rm", "m/0000-train")
    project.hostler("rm", "m")
    assert not (project / "runs/m").exists()


@pytest.mark.slow
def test_a_training_is_rerun_in_a_new_model_and_an_evaluation_in_its_own(project):
    trained = do(project, "--tag=first", "--max-steps=6", "train", LINE, "--lr=0.2")["result"]
    evaluated = do(project, "evaluate", LINE)["result"]
    (project / "line.py").unlink()
    again = project.json("rerun", "--name=n", "m")
    assert (again["name"], again["result"]["loss"]) == ("n/0000-train", trained["loss"])
    assert project.json("rerun", "m/0001-evaluate")["result"] == evaluated
    [row] = project.json("ls", "--where=tag=first and max_steps=6 and lr=0.2")
    assert (row["name"], project.json("show", "@last")["name"]) == ("m", "m/0002-evaluate")
    assert "in use" in project.refuses("rerun", "--name=n", "m")
    assert project.json("rerun", "--epochs=2", "n")["result"]["step"] == 8


def test_fields_that_are_not_given_are_the_trainings(project):
    trained = do(project, "--max-steps", "6", "train-and-evaluate", LINE, "--scale", "0.1")["result"]
    evaluated = do(project, "evaluate", LINE)
    assert (evaluated["params"], evaluated["result"]["eval_loss"]) == ({"scale": 0.1}, trained["eval_loss"])
    assert "As in training: --scale=0.1" in project.hostler("logs", evaluated["name"]).stdout
    assert do(project, "evaluate", LINE, "--scale", "1")["result"]["eval_loss"] != trained["eval_loss"]


@pytest.mark.slow
def test_one_trains_at_a_time_and_a_stopped_training_resumes(project):
    run = start_training(project)
    assert project.json("show", "m")["status"] == "running"
    assert "is being trained already" in project.refuses("do", "--name", "m", "train-and-eval", LINE)
    assert "is being trained already" in project.refuses("do", "--name", "m", "tune", LINE)
    assert "is in use" in project.refuses("do", "--name", "m", "--force-confirm", "clean", LINE)
    assert "is running" in project.refuses("rm", "m")
    assert do(project, "count-trainable-variables", LINE)["status"] == "succeeded"
    project.hostler("stop", "m")
    stopped = project.json("show", run)
    assert (stopped["status"], saved_steps(project)) == ("stopped", [stopped["result"]["step"]])
    project.hostler("resume", "--detach", run)
    wait_for(lambda: f"Going on from step {stopped['result']['step']}." in project.hostler("logs", run).stdout)
    project.hostler("stop", run)
    assert project.json("show", run)["status"] == "stopped"


def test_periodic_evaluation_follows_a_detached_training_to_its_end(project):
    start_training(project, "--save-checkpoints-steps", "5", "--keep-checkpoint-max", "2")
    follower = project.start("do", "--json", "--name", "m", "--delay", "0", "--period", "0", "periodic_eval", LINE)
    wait_for(lambda: len(logged(project, "m/0001-periodic-evaluate", "eval_loss")) >= 3)
    project.hostler("stop", "m/0000-train")
    steps = json.loads(follower.communicate()[0])["result"]["evaluated_steps"]
    assert (follower.returncode, steps, steps[-1]) == (0, sorted(set(steps)), saved_steps(project)[-1])
    assert len(saved_steps(project)) == 2


def test_ctrl_c_saves_and_exits_as_interrupted(project):
    training = project.start("do", "--name", "m", "--save-summary-steps", "1", *ENDLESS)
    wait_for(lambda: project.events("m/0000-train", "metrics"))
    training.send_signal(signal.SIGINT)
    training.communicate()
    assert training.returncode in (130, -signal.SIGINT)
    assert saved_steps(project) == [project.json("show", "m")["result"]["step"]]


@pytest.mark.slow
def test_a_restart_ends_with_the_weights_of_training_left_alone(project):
    words = ("--restarts", "1", "--max-steps", "15", "--save-checkpoints-steps", "3", "train", LINE, "--shaken")
    assert do(project, *words, name="whole")["restarts"] == 0
    assert do(project, *words, "--die-at", "8")["restarts"] == 1
    assert slopes(project) == slopes(project, "whole")


@pytest.mark.slow
def test_evaluations_come_as_often_as_asked(project):
    do(project, "--max-steps", "3", "--delay", "0", "--period", "00:00:00", "train_and_eval", LINE)
    assert logged(project, "m/0000-train-and-evaluate", "eval_loss") == [1, 2, 3]
    do(project, "--max-steps", "9", "train-and-evaluate", LINE)
    assert logged(project, "m/0001-train-and-evaluate", "eval_loss") == [9]
    do(project, "--max_steps=16", "--eval_every_steps=5", "custom-train-and-eval", LINE)
    assert logged(project, "m/0002-custom-train-and-evaluate", "eval_loss") == [10, 15, 16]
    assert do(project, "--early-stop", "2", "train", LINE, "--lr", "0", name="flat")["result"]["step"] == 12


@pytest.mark.slow
def test_the_actions_that_only_look_leave_no_checkpoint(project):
    assert "plane/slopes" in project.hostler("do", "--name", "m", "list_trainable_variables", LINE).stdout
    assert len(do(project, "--batch-size", "2", "vis-inputs", LINE)["result"]["pictures"]) == 2
    for action in ("test", "profile", "profile-inputs"):
        assert do(project, "--n-runs", "2", action, LINE)["status"] == "succeeded"
    assert list((project / "runs/m/traces").glob("*.json"))
    assert not saved_steps(project)


def test_an_action_with_nothing_to_share_takes_one_worker_whatever_the_defaults(project):
    project.write("hostler.toml", 'workers = 2\nstrategy = "ddp"')
    assert len(do(project, "test", LINE)["results"]) == 1


def test_a_failed_test_or_a_diverged_training_exits_with_1(project):
    err = project.hostler("do", "test", LINE, "--lr", "0", status=1).stderr
    assert "plane/slopes" in err and "Traceback" not in err
    err = project.hostler("do", "--name", "m", "--max-steps", "99", "train", LINE, "--lr", "1e30", status=1).stderr
    assert "the loss became" in err and "Traceback" not in err
    assert not saved_steps(project)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["evaluate", LINE], "has no checkpoint: train first"),
        (["trian", LINE], "did you mean train"),
        (["train", LINE, "--rl", "1"], "--rl"),
        (["train", "line.py"], "name the Experiment's class"),
        (["train", "line.py:tune"], "no subclass of hostler.Experiment"),
        (["train", "nowhere.py:Line"], "nowhere.py"),
        ([LINE, "train"], "the action comes first"),
        (["--max-steps", "-1", "train", LINE], "--max-steps"),
        (["--clip-grad-norm", "-1", "train", LINE], "0 for no clipping"),
        (["--delay", "soon", "train", LINE], "--delay"),
        (["--mode", "test", "eval", LINE], "--mode"),
        (["--eval-every-steps", "1", "--eval-every-secs", "0", "train", LINE], "not both"),
        (["--init-from", "nothing", "train", LINE], "--init-from"),
        (["train", LINE, "--max-steps", "3"], "options go before the target"),
    ],
)
def test_bad_usage_is_named(project, words, message):
    assert message in project.refuses("do", *words)


def test_a_mistyped_first_command_leaves_no_folder(project):
    project.refuses("do", "--name", "m", "trian", LINE)
    assert not (project / "runs/m").exists()


def test_a_plain_runs_name_is_no_model(project):
    project.write("a.py", "")
    project.hostler("run", "--name", "m", "a.py")
    assert "no model folder" in project.refuses("do", "--name", "m", "test", LINE)
    assert "no model folder" in project.refuses("do", "--name", "m", "--force-confirm", "clean", LINE)


def test_clean_asks_first_and_keeps_what_links_lead_to(project):
    do(project, "--max-steps", "1", "train", LINE)
    (project / "runs/m/data").symlink_to(project.write("data/kept", "").parent)
    clean = ("do", "--name", "m", "clean", LINE)
    assert "--force-confirm" in project.refuses(*clean)
    assert "[y/N]" in project.hostler(*clean, input="\n").stderr
    assert not do(project, "--dry-run", "--force-confirm", "clean", LINE)["deleted"]
    assert saved_steps(project) == [1]
    project.hostler(*clean, input="y\n")
    assert not (project / "runs/m").exists() and (project / "data/kept").exists()
    do(project, "test", LINE)
    assert do(project, "--force_confirm", "clean", LINE)["deleted"]
    assert "--name" in project.refuses("do", "--name", "..", "--force-confirm", "clean", LINE)


def test_help_lists_the_actions_and_the_fields(project):
    assert "periodic-evaluate" in project.hostler("do", "--help").stdout
    assert "Return the trained slopes." in project.hostler("do", "--help", LINE).stdout
    for text in (project.hostler("do", "train", LINE, "--help").stdout, project.python("line.py", "--help").stdout):
        assert "--die-at" in text and "show-slopes" in text
    project.write("clash.py", "import hostler\nfrom line import Line\n@hostler.action\ndef train(): ...")
    assert '"train" is taken' in project.refuses("do", "test", "clash.py:Line")


def test_the_old_names_of_the_launchers_settings_are_taken(project):
    shared = do(project, "--memory_frac", "0.5", "--tf_verbosity", "ERROR", "variables", LINE)["result"]
    assert (shared["XLA_CLIENT_MEM_FRACTION"], shared["TF_CPP_MIN_LOG_LEVEL"]) == ("0.5", "2")
    assert do(project, "--allow_growth", "variables", LINE)["result"]["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"


@pytest.mark.slow
def test_training_starts_from_the_weights_of_a_model_an_action_or_a_trial(project):
    do(project, "--max-steps", "5", "train", LINE, name="base")
    project.hostler("sweep", "--name", "s", "--max-steps", "2", "--init-from", "base", LINE, "lr=0,0.0")
    for name, source in (("a", "base"), ("b", "base/0000-train"), ("c", "s/0000")):
        assert do(project, "--max-steps", "1", "--init-from", source, "train", LINE, "--lr", "0", name=name)
    assert slopes(project, "a") == slopes(project, "b") == slopes(project, "c") == slopes(project, "base")


def test_a_script_performs_the_action_that_it_is_given(project):
    def script(*words):
        return json.loads(project.python("line.py", "--json", *words).stdout)

    trained = script("--max-steps", "4", "--lr", "0.2")
    assert (trained["name"], trained["result"]["step"]) == ("line-Line/0000-train", 4)
    assert script("--action", "show_slopes")["result"] == project.json("do", "show-slopes", LINE)["result"]
    assert "did you mean evaluate" in project.python("line.py", "--action", "evalute", status=2).stderr
    assert script("--action", "clean", "--force-confirm")["deleted"]


def test_python_performs_actions_and_sweeps(project):
    code = """
        import hostler
        from line import Line
        hostler.run(Line, {"lr": 0.2}, action="train", max_steps=4)
        run = hostler.run(Line, action="evaluate")
        print(run.name, run.result["step"], hostler.run(Line, max_steps=2).result["step"])
        print(hostler.sweep(Line, {"lr": [0.0, 0.3]}, max_steps=8, seed=1).best.params)
        try:
            hostler.run(Line, action="clean", force_confirm=True)
        except hostler.UsageError as error:
            print(error)
    """
    lines = project.python(project.write("a.py", code)).stdout.splitlines()
    assert "line-Line/0001-evaluate 4 2" in lines
    assert lines[-2] == "{'lr': 0.3}" and "hostler do clean" in lines[-1]
    assert len(project.json("ls", "line-Line")) == 2


@pytest.mark.parametrize(
    ("options", "metric"),
    [
        ([], "eval_loss"),
        (["--action", "train"], "loss"),
        (["--best-metric", "closeness", "--higher-is-better", "--maximize"], "eval_closeness"),
    ],
)
def test_a_sweep_goes_by_the_best_metric_and_its_command_repeats_the_best(project, options, metric):
    words = ("--name", "s", "--seed", "1", "--max-steps", "8", *options, LINE, "lr=0.01,0.3", "--shaken")
    best = project.json("sweep", *words)["best"]
    assert best["params"]["lr"] == 0.3
    command = shlex.split(project.hostler("show", "s").stdout.splitlines()[-1].removeprefix("repeat it: "))
    assert project.json(*command[1:])["result"][metric] == best["value"]


def test_a_pruner_judges_an_experiment_by_its_evaluations(project):
    options = ("--name", "s", "--seed", "1", "--pruner", "median", "--epochs", "4", "--save-summary-steps", "1")
    trials = project.json("sweep", *options, LINE, "lr=0.3,0.31,0.32,0.33,0.34,0")["trials"]
    assert trials[-1]["status"] == "pruned"
    reports = [event for event in project.events("s", "trial-report") if event["number"] == 0]
    assert [report["step"] for report in reports] == [4, 8, 12, 16]
    assert reports[-1]["value"] == trials[0]["value"]


def test_a_terminal_shows_a_progress_bar(project):
    words = ["do", "--max-steps", "30", "train", LINE]
    output, status = pexpect.run(
        shlex.join([HOSTLER, *words]), cwd=project.path, env={**project.env, "TERM": "xterm"}, withexitstatus=True
    )
    assert (status, "━".encode() in output, b"30/30" in output) == (0, True, True)


@pytest.mark.slow
def test_two_workers_share_an_action_and_only_the_chief_speaks(project):
    target, gang = f"{REPOSITORY}/examples/experiment_torch.py:Digits", ("-n", "2", "-s", "ddp")
    trained = do(project, *gang, "--epochs", "2", "train-and-eval", target)
    assert trained["results"] == [trained["result"]] * 2
    assert "eval_loss" not in project.hostler("logs", "--rank", "1", "m").stdout
    alone = do(project, "eval", target)["result"]
    assert alone["eval_loss"] == pytest.approx(trained["result"]["eval_loss"], rel=1e-5)
    assert "add -s ddp" in project.refuses("do", "-n", "2", "train", target)


def test_predict_and_export_are_built_in(project):
    do(project, "--max-steps", "2", "train", LINE)
    assert do(project, "predict", LINE)["result"]["path"] == str(project / "runs/m/predictions/infer-step2.npz")
    assert "write an action of your own" in project.refuses("do", "--name", "m", "export", LINE)
    own = "import hostler\nfrom line import Line\n@hostler.action\ndef predict(): return hostler.context().rank"
    project.write("own.py", own)
    assert 'the action name "predict" is taken' in project.refuses("do", "--name", "m", "predict", "own.py:Line")
