"""The real control plane of Kubernetes, and a stand-in for Vertex AI, each with a real S3 server."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from clusters import containers
from clusters.base import Cluster
from support import REPOSITORY, wait_for

PROGRAMS = REPOSITORY / ".venv-clouds/bin"
S3_VARIABLES = {
    "AWS_ENDPOINT_URL": "http://127.0.0.1:8333",
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
}


class Cloud(Cluster):
    is_queued = True

    def __init__(self):
        if not (PROGRAMS / "kubectl").exists():
            (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the programs that .ci/clouds installs")
        super().__init__()
        self.variables = {**S3_VARIABLES, "HOSTLER_IMAGE": containers.FULL_IMAGE}
        self._has_s3 = False

    def attach(self, project):
        super().attach(project)
        # A container inherits nothing, not even the mark by which a test finds its processes.
        project.write("hostler.toml", f"env = {json.dumps(['TEST_PROJECT_MARK', *S3_VARIABLES])}")

    def play(self, module, *words):
        return self.serve(
            "home", "env", f"PYTHONPATH={REPOSITORY / 'tests'}", sys.executable, "-m", module, self.folder, *words
        )

    def listens(self, port):
        return f":{port} " in self.run("home", "ss", "-Hltn")

    def bucket(self):
        """Start the S3 server, if need be, and return a bucket's URL."""
        if not self._has_s3:
            (self.folder / "s3").mkdir()
            flags = "-s3 -ip=127.0.0.1 -dir=/tmp -volume.max=20 -volume.minFreeSpace=0 -master.volumeSizeLimitMB=256"
            flags += " -master.telemetry=false -s3.port.iceberg=0"
            # It keeps sockets in /tmp, by names that another test's server has too.
            script = f'cd "$0" && mount --bind "$1" /tmp && exec ./weed server {flags}'
            self.serve("home", "unshare", "--mount", "sh", "-c", script, PROGRAMS, self.folder / "s3")
            wait_for(lambda: self.listens(8333), 120)
            code = "files.makedirs('bucket', exist_ok=True); files.pipe('bucket/first', b'1' * 9999); print('ready')"
            wait_for(lambda: self.on_s3(code, check=False), 120)
            self._has_s3 = True
        return "s3://bucket"

    def on_s3(self, code, check=True):
        return self.run("home", sys.executable, "-c", f"import s3fs; files = s3fs.S3FileSystem(); {code}", check=check)

    def stored(self):
        return self.on_s3("print(*files.find('bucket'), sep='\\n')").splitlines()


class KubernetesCluster(Cloud):
    """Hostler's user has the rights that the manual lists, and no more."""

    options = ("--on", "kubernetes", "-n", 2)
    sweep_options = ("--on", "kubernetes", "--nodes", 2)

    def start(self):
        folder, key = self.folder, self.folder / "accounts.key"
        self.variables["KUBECONFIG"] = str(self._write_config("user", "lab"))
        self._admin = f"--kubeconfig={self._write_config('admin', 'lab')}"
        (folder / "tokens.csv").write_text("admin,admin,1,system:masters\nuser,user,2,\n")
        subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
        etcd = "http://127.0.0.1:2379"
        self.serve(
            "home",
            PROGRAMS / "etcd",
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
        )
        flags = f"""
            --etcd-servers={etcd} --cert-dir={folder}/certs --bind-address=127.0.0.1 --advertise-address=127.0.0.1
            --endpoint-reconciler-type=none --service-cluster-ip-range=127.1.0.0/24 --service-account-key-file={key}
            --service-account-signing-key-file={key} --service-account-issuer=https://localhost
            --token-auth-file={folder}/tokens.csv --authorization-mode=RBAC --kubelet-preferred-address-types=InternalIP
            --disable-admission-plugins=TaintNodesByCondition
        """
        self.serve("home", PROGRAMS / "kube-apiserver", *flags.split())
        containers.make_bare_image(folder)
        wait_for(lambda: self.listens(6443) and self.kubectl("get", "--raw=/readyz", check=False) == "ok", 180)
        alone = [self._admin, "--leader-elect=false", "--secure-port=0"]
        controllers = "--controllers=job,serviceaccount,garbagecollector,persistentvolume-binder"
        self.serve("home", PROGRAMS / "kube-controller-manager", *alone, controllers)
        self.serve("home", PROGRAMS / "kube-scheduler", *alone)
        self.play("clusters.kubelet")
        self.kubectl("create", "namespace", "lab")
        role = (
            (REPOSITORY / "docs/reference/kubernetes.md")
            .read_text()
            .partition("```yaml\napiVersion: rbac")[2]
            .partition("```")[0]
        )
        self.apply(f"apiVersion: rbac{role}")
        self.kubectl("create", "rolebinding", "hostler", "--role=hostler", "--user=user")
        wait_for(lambda: len(self.kubectl("get", "serviceaccounts,nodes", "-oname").split()) == 2, 120)

    def clear(self):
        if self.objects():
            self.kubectl("delete", "jobs", "--all")
            wait_for(lambda: not self.objects(), 120)

    def kubectl(self, *words, check=True):
        return self.run(
            "home", PROGRAMS / "kubectl", self._admin, f"--cache-dir={self.folder}/cache", *words, check=check
        )

    def apply(self, text):
        (self.folder / "applied.yaml").write_text(text)
        self.kubectl("apply", "--validate=false", "-f", self.folder / "applied.yaml")

    def objects(self, kinds="jobs,pods,services,secrets"):
        return json.loads(self.kubectl("get", kinds, "-ojson"))["items"]

    def running_pod(self, index):
        chosen = f"--selector=batch.kubernetes.io/job-completion-index={index}", "--field-selector=status.phase=Running"
        return wait_for(lambda: self.kubectl("get", "pods", *chosen, "-oname").strip().removeprefix("pod/"))

    def evict(self, pod):
        request = self.folder / "eviction.json"
        request.write_text(json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}))
        self.kubectl("create", f"--raw=/api/v1/namespaces/lab/pods/{pod}/eviction", "-f", request)

    def _write_config(self, user, namespace):
        server = {"server": "https://127.0.0.1:6443", "certificate-authority": f"{self.folder}/certs/apiserver.crt"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": user, "user": {"token": user}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user, "namespace": namespace}}],
            "current-context": "test",
        }
        (path := self.folder / f"{user}.kubeconfig").write_text(json.dumps(config))
        return path


class VertexCluster(Cloud):
    options = ("--on", "vertex", "-n", 2)
    sweep_options = ("--on", "vertex", "--nodes", 2)

    def start(self):
        for name in ("jobs", "gcs/bucket"):
            (self.folder / name).mkdir(parents=True)
        containers.make_bare_image(self.folder)
        self.play("clusters.vertex_service")
        self.variables |= {
            "STORAGE_EMULATOR_HOST": "http://127.0.0.1:8400",
            "FSSPEC_GS_TOKEN": "anon",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "HOSTLER_PROJECT": "lab",
            "HOSTLER_REGION": "us-central1",
            "HOSTLER_VERTEX_ENDPOINT": "http://127.0.0.1:8400",
            "HOSTLER_ARTIFACTS": "gs://bucket/runs",
        }
        wait_for(lambda: self.listens(8400), 120)

    def clear(self):
        for path in self.folder.glob("gcs/bucket/*"):
            shutil.rmtree(path)

    def jobs(self):
        return [json.loads(path.read_text()) for path in sorted(self.folder.glob("jobs/*.json"))]

    def arrange(self, *faults):
        """Queue up what the service is to do at the next submissions; see its module."""
        (self.folder / "faults").write_text(" ".join(faults))

    def befall(self, event):
        """Have the latest job preempted, or run out of memory."""
        (self.folder / "jobs" / f"{self.jobs()[-1]['name'].rpartition('/')[2]}.{event}").touch()
