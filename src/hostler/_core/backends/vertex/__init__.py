"""`--on vertex`: a CustomJob of Vertex AI, whose primary replica holds the launcher."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from hostler._core.backends.options import DNS_LABEL, BackendSpec, CloudOptions, check_package
from hostler._core.options.fields import each_matching, matching, option, switch, whole_number

_project = matching(r"([a-z0-9.-]+:)?[a-z0-9][a-z0-9-]{0,62}", "a project's ID")
_machines = each_matching(
    r"((chief|worker|ps)=)?[a-z][a-z0-9-]{1,62}", "a type such as n1-standard-8, alone or after chief=, worker= or ps="
)
_endpoint = matching(r"(https?://)?[\w.-]+(:\d{1,5})?", "a host's name")


def _accelerator(value: Any) -> str:
    return str(matching(r"[\w-]+", "a type such as nvidia-l4")(value)).upper().replace("-", "_")


@dataclass(frozen=True, eq=False, repr=False)
class VertexOptions(CloudOptions):
    help_group = "Vertex AI"

    project: str | None = option(None, _project, "ID", "the Google Cloud project")
    region: str | None = option(None, matching(DNS_LABEL, "a region such as us-central1"), "NAME", "Vertex AI's region")
    machine_type: tuple[str, ...] = option((), _machines, "[ROLE=]TYPE", "Vertex AI's machines", accepts="Pairs")
    accelerator: str | None = option(None, _accelerator, "TYPE", "their GPUs or TPU, as in nvidia-l4")
    tpu_topology: str | None = option(None, matching(r"\d+(x\d+){1,2}", "one such as 2x2"), "AxB", "their TPU's shape")
    disk_size: int | None = option(None, whole_number(100, 64_000), "GB", "their boot disks' size")
    spot: bool = switch(False, "use Vertex AI's spot machines")
    vertex_endpoint: str | None = option(None, _endpoint, "HOST", "Vertex AI's address, if not the region's own")


SPEC = BackendSpec(f"{__name__}.backend:Vertex", VertexOptions, lambda: check_package("google-cloud-aiplatform"))
