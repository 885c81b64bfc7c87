"""The libraries that a template may import, and the steps in which it does."""

from __future__ import annotations

from collections.abc import Sequence

# Importing these touches no device, starts no Python thread and reads no rank.
SAFE_PACKAGES = frozenset(
    {"numpy", "scipy", "sklearn", "pandas", "h5py", "PIL", "sympy", "torch"}
    | {"tensorflow", "keras", "tf_keras", "keras_tuner", "jax", "jaxlib", "optax"}
)

FRAMEWORKS = frozenset({"tensorflow", "torch", "jax"})

# Libraries that are safe on most machines and versions. The template tries them, and starts again without them if
# they fail, start a thread, or leave a framework unable to fork.
TRIED_PACKAGES = frozenset(
    {"transformers", "trl", "datasets", "accelerate", "peft", "timm", "torchvision", "flax", "orbax", "equinox"}
    | {"lightning", "pytorch_lightning", "torchmetrics", "hydra", "omegaconf"}
)

# ("import", MODULE), ("try", MODULE), ("set", NAME, VALUE) or ("default", NAME, VALUE).
Step = tuple[str, ...]


def is_import(step: Sequence[str]) -> bool:
    return step[0] in ("import", "try")
