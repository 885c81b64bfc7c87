"""`--track mlflow`, against a real MLflow server in a network namespace that has only loopback."""

import contextlib
import json
import sys
import urllib.parse

import psutil
import pytest

from clusters.base import Cluster
from clusters.counting import COUNTING
from support import wait_for

pytestmark = pytest.mark.slow

URL = "http://127.0.0.1:5000"
ASK = """
import sys, urllib.request
try:
    request = urllib.request.Request(sys.argv[1], sys.argv[2].encode() or None, {"Content-Type": "application/json"})
    print(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read().decode())
except OSError:
    print("{}")
"""


class Mlflow(Cluster):
    def start(self):
        self.variables = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        stores = (f"--backend-store-uri=sqlite:///{self.folder}/db", f"--artifacts-destination={self.folder}/files")
        self.serve("home", sys.executable, "-m", "mlflow", "server", "--workers=1", *stores)
        wait_for(lambda: self.ask("experiments/get", experiment_id=0), 200)

    def ask(self, path, body=None, **query):
        url = f"{URL}/api/2.0/mlflow/{path}?{urllib.parse.urlencode(query)}"
        return json.loads(self.run("home", sys.executable, "-c", ASK, url, json.dumps(body) if body else ""))

    def runs(self, project):
        """Return, by name, those of the experiment that is named after the project's folder."""
        found = self.ask("experiments/get-by-name", experiment_name=project.path.name).get("experiment")
        runs = self.ask("runs/search", {"experiment_ids": [found["experiment_id"]]}).get("runs", []) if found else []
        named = {
            run["info"]["run_name"]: run["info"] | {kind: _pairs(own) for kind, own in run["data"].items()}
            for run in runs
        }
        assert len(named) == len(runs)
        return named

    def history(self, run, name):
        points = self.ask("metrics/get-history", run_id=run["run_id"], metric_key=name, max_results=25_000)["metrics"]
        return sorted((point["step"], point["value"]) for point in points)


def _pairs(items):
    return {item["key"]: item["value"] for item in items}


@pytest.fixture(scope="module")
def server():
    pytest.importorskip("sqlalchemy")
    with contextlib.closing(Mlflow()) as made:
        made.start()
        yield made


@pytest.fixture
def mlflow(server, project):
    server.attach(project)
    # A loaded machine must not pass for a server that is down.
    project.env |= {"MLFLOW_TRACKING_URI": URL, "MLFLOW_HTTP_REQUEST_TIMEOUT": "60"}
    project.write("train.py", COUNTING)
    return server


@pytest.mark.release
def test_a_run_with_a_restart_is_one_run_with_every_ranks_metrics(project, mlflow):
    code = """
        import hostler

        def fit(lr: float, label: str):
            context = hostler.context()
            assert context.restarts
            for step in range(600):
                hostler.log(step=step, loss=lr * step + context.rank)
            hostler.log({"../top@5 (%)": 0.5, "odd": float("nan"), "note": "text"})
            return 3
        """
    project.write("t.py", code)
    words = ("t.py:fit", "--lr=0.5", "--label=<b>\u4e16")
    assert "warning" not in project.hostler("run", "--name=a", "-n2", "--restarts=1", "--track=mlflow", *words).stderr
    [run] = mlflow.runs(project).values()
    assert (run["status"], run["params"]) == ("FINISHED", {"lr": "0.5", "label": "<b>\u4e16"})
    assert mlflow.history(run, "loss") == [(step, step / 2) for step in range(600)]
    assert [run["metrics"][name] for name in ("rank-1/loss", "result", "_/top_5 ___", "odd")] == [300.5, 3, 0.5, "NaN"]


def test_a_sweep_has_a_nested_run_for_each_trial(project, mlflow):
    project.write("t.py", "def fit(x: int):\n    return 6 / x")
    project.hostler("sweep", "--name=s", "--track=mlflow", "t.py:fit", "x=2,0,3", status=None)
    runs = mlflow.runs(project)
    sweep = runs.pop("s")
    assert mlflow.history(sweep, "objective") == [(0, 3), (2, 2)]
    assert {run["params"]["x"]: run["status"] for run in runs.values()} == {
        "2": "FINISHED",
        "0": "FAILED",
        "3": "FINISHED",
    }
    assert {run["tags"]["mlflow.parentRunId"] for run in runs.values()} == {sweep["run_id"]}


def test_a_server_that_is_down_fails_no_run_and_a_resume_sends_what_it_missed(project, mlflow):
    down = {"MLFLOW_TRACKING_URI": "http://me:hunter2@127.0.0.1:5001"}
    said = project.hostler(
        "run", "--name=a", "--track=mlflow", "train.py:fit", "--steps=6", "--crash-at=4", env=down, status=None
    ).stderr
    assert ("MLflow lacks some or all of a" in said, "Connection refused" in said, "hunter2" in said) == (
        True,
        True,
        False,
    )
    assert project.json("resume", "a")["result"] == [4, 6]
    assert mlflow.history(mlflow.runs(project)["a"], "count") == [(step, step) for step in range(1, 7)]


def test_a_detached_run_is_there_as_it_goes_and_is_closed_when_its_launcher_is_killed(project, mlflow):
    project.hostler("run", "--name=a", "--detach", "--track=mlflow", "train.py:fit")
    wait_for(lambda: "count" in mlflow.runs(project).get("a", {}).get("metrics", {}), 120)
    assert mlflow.runs(project)["a"]["status"] == "RUNNING"
    psutil.Process(project.events("a", "launched")[0]["pid"]).kill()
    wait_for(lambda: not project.processes(), 90)
    assert mlflow.runs(project)["a"]["status"] == "KILLED"


def test_what_is_beyond_mlflows_limits_is_cut_to_fit_and_a_refused_parameter_loses_no_other(project, mlflow):
    code = """
        import json, time, hostler
        from pathlib import Path
        from hostler._core.store.folder import Folder
        from hostler._core.tracking.mlflow_main import MlflowRun, MlflowServer

        def fit():
            hostler.log({"x" * 300 + "a": 1, "x" * 300 + "b": 2} | {f"m{index}": index for index in range(1100)})

        hostler.run(fit, name="a")
        folder = Folder(Path("runs/a"), "a")
        copy = MlflowRun(MlflowServer(print), folder)
        for params in ({"lr": 1}, {"lr": 2, "long": "v" * 7000} | {f"p{index}": index for index in range(120)}):
            with folder.events.open("a") as events:
                print(json.dumps({"event": "params", "time": time.time(), "params": params}), file=events)
            list(copy.send(is_last=False))
        """
    assert "MLflow refused the parameter lr" in project.python(project.write("t.py", code)).stdout
    run = mlflow.runs(project)["a"]
    assert (len(run["params"]), run["params"]["lr"], len(run["params"]["long"])) == (122, "1", 6000)
    assert sorted(value for name, value in run["metrics"].items() if name.startswith("xxx")) == [1, 2]
    assert sum(name.startswith("m") for name in run["metrics"]) == 1100
