"""An outage raises UnavailableError, and a refusal a plain UsageError. All servers here are the tests' own."""

import contextlib
import json
import os
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import hostler
from hostler._core.backends import programs
from hostler._core.sync.artifacts import Artifacts

STATUSES = [(503, True), (500, True), (429, True), (403, False), (400, False), (None, True)]


def is_outage(act):
    with pytest.raises(hostler.UsageError) as caught:
        act()
    return isinstance(caught.value, hostler.UnavailableError)


@contextlib.contextmanager
def answering(status):
    """Give the URL of a server that answers everything with this status. For None, its port refuses connections."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.dumps({"message": "no", "error": {"code": status, "message": "no"}}).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    if status is None:
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            yield f"http://127.0.0.1:{closed.getsockname()[1]}"
        return
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("program", "options", "said", "expected"),
    [
        ("sbatch", {"on": "slurm"}, "Batch job submission failed: Unable to contact slurm controller", True),
        ("sbatch", {"on": "slurm"}, "invalid partition specified: none", False),
        ("docker", {"on": "docker", "image": "x"}, "Cannot connect to the Docker daemon at unix:///none", True),
        ("docker", {"on": "docker", "image": "x"}, "permission denied while trying to connect", False),
    ],
)
def test_a_client_program_that_cannot_reach_its_server(project, monkeypatch, program, options, said, expected):
    project.write(f"bin/{program}", f"#!/bin/sh\necho '{said}' >&2\nexit 1").chmod(0o755)
    project.write("train.py", "")
    monkeypatch.chdir(project.path)
    monkeypatch.setenv("PATH", f"{project / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("SLURM_JOB_NODELIST", raising=False)
    assert is_outage(lambda: hostler.run("train.py", **options)) == expected
    flags = [f"--{name}={value}" for name, value in options.items()]
    assert said in project.refuses("run", *flags, "train.py", env={"PATH": os.environ["PATH"]})


def test_a_program_that_does_not_answer_is_an_outage_and_a_missing_one_is_not(monkeypatch):
    monkeypatch.setattr(programs, "_PATIENCE", 0.1)
    assert is_outage(lambda: programs.output_of([sys.executable, "-c", "import time; time.sleep(60)"]))
    assert not is_outage(lambda: programs.output_of(["./no-such-program"]))


@pytest.mark.parametrize(("status", "expected"), STATUSES)
def test_kubernetes(tmp_path, monkeypatch, status, expected):
    pytest.importorskip("kubernetes")
    from hostler._core.backends.kubernetes import client

    monkeypatch.setattr(client, "_TRIES", 1)
    monkeypatch.setenv("KUBECONFIG", str(path := tmp_path / "config"))
    with answering(status) as url:
        config = {
            "clusters": [{"name": "c", "cluster": {"server": url}}],
            "users": [{"name": "u", "user": {}}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "x",
        }
        path.write_text(json.dumps(config))
        assert is_outage(lambda: client.Client(None, None).get("jobs/a")) == expected


@pytest.mark.slow
@pytest.mark.parametrize(("status", "expected"), STATUSES)
def test_vertex(monkeypatch, status, expected):
    from hostler._core.backends.vertex import client

    monkeypatch.setattr(client, "_PATIENCE", 0)
    with answering(status) as url:
        assert is_outage(lambda: client.Client(url).get("projects/p/locations/r/customJobs/1")) == expected


@pytest.mark.parametrize(("status", "expected"), STATUSES)
def test_a_bucket(status, expected):
    s3fs = pytest.importorskip("s3fs")
    with answering(status) as url:
        once = {"retries": {"total_max_attempts": 1}}
        files = s3fs.S3FileSystem(anon=True, endpoint_url=url, config_kwargs=once, skip_instance_cache=True)
        files.retries = 1
        artifacts = Artifacts("bucket/run")
        artifacts._files = files
        assert is_outage(lambda: artifacts.read("a")) == expected


def test_a_volume_that_cannot_be_written_is_no_outage(tmp_path):
    (tmp_path / "file").touch()
    assert not is_outage(lambda: Artifacts(str(tmp_path / "file")).write("a", b""))
