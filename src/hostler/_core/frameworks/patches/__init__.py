"""Every place where Hostler replaces a part of a framework, or relies on a private one.

Each module declares its patches as `FrameworkPatch` objects, beside the functions that apply them. The adapters and
engines call those functions in a worker. A framework is imported only inside them, so `hostler doctor` can list
the patches without loading one.

To add a patch: declare it, start its function with `if not PATCH.applies(): return`, and add it to the table in
docs/reference/strategies.md. `tested` names only versions that the tests have run on.
"""

from __future__ import annotations

from hostler._core.frameworks.patches import jax, keras, keras_tuner, lightning, tensorflow, torch, transformers
from hostler._core.frameworks.patches.base import FrameworkPatch


def all_patches() -> list[FrameworkPatch]:
    modules = (tensorflow, keras, keras_tuner, torch, jax, transformers, lightning)
    return [value for module in modules for value in vars(module).values() if isinstance(value, FrameworkPatch)]


def doctor_rows() -> list[tuple[str, bool | None, str]]:
    """Return a name, an ok flag and a description for each patch. No framework is imported.

    A patch is ok if the installed version of its framework is one that it was tested on. With any other, that is not
    known, and the flag is None.
    """
    from hostler._core.project.provenance import installed_version

    patches = all_patches()
    installed = {package: installed_version(package) for package in {patch.package for patch in patches}}
    return [_doctor_row(patch, installed[patch.package]) for patch in patches]


def _doctor_row(patch: FrameworkPatch, version: str) -> tuple[str, bool | None, str]:
    is_tested = version.partition("+")[0] in patch.tested  # 2.13.0+cpu is a build of 2.13.0.
    if is_tested:
        state = f"applies to the installed {version}"
    elif version:
        state = f"the installed {version} is untested, and a worker warns if the patch does not apply"
    else:
        state = "not installed"
    is_ok = None if version and not is_tested else is_tested
    return f"patch {patch.name}", is_ok, f"{patch.reason}; tested on {patch.tested_on}; {state}"
