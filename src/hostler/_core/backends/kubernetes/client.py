"""The Kubernetes API, for `KubernetesScheduler`. Every call blocks."""

from __future__ import annotations

import functools
import json
import logging
import os
import time
from pathlib import Path
from typing import Any

from hostler._core.backends.cloud.api_errors import ApiError, api_error
from hostler._core.errors import UnavailableError, UsageError

_TIMEOUT = (10, 60)
_TRIES = 4
_TRANSIENT = (429, 500, 502, 503, 504)
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_ADVICE = {
    401: "log in to the cluster again",
    403: "ask the cluster's administrator, or use another --namespace",
    404: "check --namespace",
    400: "check the options and --patch",
    422: "check the options and --patch",
}


class Client:
    """Reads and writes one namespace's objects as plain JSON, through the official client, and retries transient
    errors.
    """

    def __init__(self, context: str | None, namespace: str | None) -> None:
        try:
            from kubernetes import client, config, dynamic
        except ImportError:
            raise UsageError("--on kubernetes needs its client: pip install kubernetes") from None
        logging.getLogger("urllib3.connectionpool").setLevel(logging.ERROR)
        configuration = client.Configuration()
        files = os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
        has_file = any(map(os.path.exists, files.split(os.pathsep)))
        try:
            if "KUBERNETES_SERVICE_HOST" in os.environ and not (has_file or context):
                config.load_incluster_config(client_configuration=configuration)
                usual = _OWN_NAMESPACE.read_text().strip()
            else:
                config.load_kube_config(files, context, configuration)
                everything = config.kube_config.KubeConfigMerger(files).config
                chosen = config.kube_config.KubeConfigLoader(everything, context).current_context
                context, usual = chosen["name"], chosen["context"].get("namespace")
        except Exception as error:  # Its own, YAML's, or a login program's.
            said = " ".join(str(error).split())[:300] if has_file else "there is no such file"
            raise UsageError(f"cannot use {files}: {said}; check KUBECONFIG and --kube-context") from None
        self.context, self.namespace = context, namespace or usual or "default"
        self._host = configuration.host
        self._api = dynamic.DynamicClient(client.ApiClient(configuration), discoverer=lambda *_: None)

    def create(self, manifest: dict[str, Any], dry_run: bool = False) -> dict[str, Any]:
        path = f"{manifest['kind'].lower()}s"
        query = {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
        try:
            return dict(json.loads(self._call("POST", path, query, manifest)))
        except ApiError as error:
            # Names are unique, so it is ours: the answer to an earlier try was lost.
            if error.status == 409 and (found := self.get(f"{path}/{manifest['metadata']['name']}")):
                return found
            raise

    def get(self, path: str) -> dict[str, Any] | None:
        data = self._unless(404, "GET", path, {})
        return dict(json.loads(data)) if data else None

    def find(self, kind: str, **query: str) -> list[dict[str, Any]]:
        """List objects. A custom resource's kind is written as GROUP/VERSION:PLURAL."""
        return list(json.loads(self._call("GET", kind, query))["items"])

    def log(self, pod: str, **query: str) -> bytes:
        """Return a pod's log, or nothing if the kubelet says that its container has none."""
        return self._unless(400, "GET", f"pods/{pod}/log", query)

    def annotate(self, pod: str, annotations: dict[str, str]) -> None:
        self._call("PATCH", f"pods/{pod}", {}, {"metadata": {"annotations": annotations}})

    def delete(self, path: str, **query: str) -> None:
        self._unless(404, "DELETE", path, {"propagationPolicy": "Background", **query})

    def _unless(self, status: int, method: str, path: str, query: dict[str, str]) -> bytes:
        try:
            return self._call(method, path, query)
        except ApiError as error:
            if error.status != status:
                raise
        return b""

    def _call(self, method: str, path: str, query: dict[str, str], body: Any = None, tries: int = 1) -> bytes:
        from kubernetes.client.rest import ApiException
        from urllib3.exceptions import HTTPError

        custom, _, within = path.rpartition(":")
        group = f"apis/{custom}" if custom else "apis/batch/v1" if path.startswith("jobs") else "api/v1"
        how = {"content_type": "application/merge-patch+json"} if method == "PATCH" else {}
        url = f"/{group}/namespaces/{self.namespace}/{within}"
        try:
            answer = self._api.request(
                method, url, body, query_params=[*query.items()], serialize=False, _request_timeout=_TIMEOUT, **how
            )
            return bytes(answer.data)
        except ApiException as error:
            if error.status not in _TRANSIENT or tries == _TRIES:
                advice = _ADVICE.get(error.status, "try again later")
                raise api_error(error.status, f"Kubernetes refused: {_message(error)[:500]}; {advice}") from None
        except (HTTPError, OSError) as error:
            said = str(getattr(error, "reason", None) or error).rpartition(": ")[2][:200]
            raise UnavailableError(
                f"cannot reach {self._host}: {said}; check the cluster, and --kube-context"
            ) from None
        time.sleep(2**tries / 4)
        return self._call(method, path, query, body, tries + 1)


# A follower asks often, and a login may start a program.
client_for = functools.cache(Client)


def _message(error: Any) -> str:
    try:
        return str(json.loads(error.body)["message"])
    except (ValueError, TypeError, KeyError):
        return " ".join(str(error.reason).split())
