"""`--on kubernetes`: an Indexed Job, whose first pod holds the launcher."""

from __future__ import annotations

from dataclasses import dataclass

from hostler._core.backends.options import DNS_LABEL, BackendSpec, CloudOptions, check_package
from hostler._core.options.fields import each_matching, matching, option, text

_VALUE = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
_KEY = rf"([a-z0-9.-]{{1,253}}/)?{_VALUE}"
_QUANTITY = r"\d+(\.\d+)?([KMGTPE]i|[mkMGTPE])?"

_namespace = matching(DNS_LABEL, "up to 63 small letters, digits and dashes")
_resources = each_matching(f"{_KEY}={_QUANTITY}", "NAME=AMOUNT, as in memory=32Gi")
_selectors = each_matching(f"{_KEY}=({_VALUE})?", "LABEL=VALUE")
_volumes = each_matching(r"[a-z0-9][a-z0-9.-]{0,252}:/[^:]+(:ro)?", "CLAIM:/PATH or CLAIM:/PATH:ro")


@dataclass(frozen=True, eq=False, repr=False)
class KubernetesOptions(CloudOptions):
    help_group = "Kubernetes"

    kube_context: str | None = option(None, text, "NAME", "the kubeconfig's context")
    namespace: str | None = option(None, _namespace, "NAME", "the Kubernetes namespace")
    resource: tuple[str, ...] = option(
        (), _resources, "K=V", "what each pod asks for, as in memory=32Gi", accepts="Pairs"
    )
    node_selector: tuple[str, ...] = option(
        (), _selectors, "K=V", "a label that the pods' nodes must have", accepts="Pairs"
    )
    volume: tuple[str, ...] = option((), _volumes, "CLAIM:PATH[:ro]", "a volume claim for the pods to mount")
    kueue: str | None = option(None, matching(_VALUE, "a LocalQueue's name"), "QUEUE", "Kueue's local queue")
    patch: str | None = option(None, text, "FILE", "changes to the Kubernetes Job", is_path=True)


SPEC = BackendSpec(f"{__name__}.backend:Kubernetes", KubernetesOptions, lambda: check_package("kubernetes"))
