"""Fail a process that has been given a GPU if its framework cannot use one, since it would fall back to the CPU.

A framework that cannot may be there only to read data for another. So its import fails only if the code names no other
that could. Otherwise it fails when it trains, or when it computes while no other could. No check at an import starts
CUDA, because the code may yet fork or choose its devices. Only a process with a GPU imports this module.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Collection
from importlib.util import find_spec
from typing import Any

from hostler._core.errors import UsageError
from hostler._core.frameworks.import_hooks import when_imported
from hostler._core.job.hardware import NVIDIA_VARIABLE
from hostler._core.warm import cuda

# These compute on GPUs by themselves, often beside a framework that only prepares their data.
_OTHER_GPU_LIBRARIES = (
    *("cupy", "cudf", "xgboost", "lightgbm", "catboost", "faiss", "paddle", "warp"),
    *("onnxruntime", "tensorrt", "ctranslate2", "llama_cpp"),
)
# The versions of CUDA for which PyTorch has an index of builds.
_TORCH_INDEXES = ((11, 8), (12, 1), (12, 4), (12, 6), (12, 8), (13, 0))
_JAX_COMPILED = "/jax/core/compile/backend_compile_duration"

_imported: set[str] = set()  # The frameworks whose imports have ended.


def install(named: Collection[str]) -> None:
    """Check each framework once it is imported. `named` are those that the code's source imports, if that is known."""
    for package in _FRAMEWORKS:
        when_imported(package, functools.partial(_on_import, package, named), owner=__name__)


def _on_import(package: str, named: Collection[str]) -> None:
    _, watch = _FRAMEWORKS[package]
    _imported.add(package)
    watch(sys.modules[package])
    problem = _problem_of_build(package)
    none_can = problem and package in named and all(map(_problem_of_build, named))
    if none_can and not any(map(find_spec, _OTHER_GPU_LIBRARIES)):
        _refuse(problem)


def _problem_of_build(package: str) -> str | None:
    """Say why a framework that has been imported can use no GPU, as far as that shows without a device."""
    problem_of, _ = _FRAMEWORKS[package]
    return problem_of(sys.modules[package]) if package in _imported and package in sys.modules else None


def _refuse(problem: str | None) -> None:
    has_chosen_cpu = os.environ.get(NVIDIA_VARIABLE) in ("", "-1") or os.environ.get("JAX_PLATFORMS") == "cpu"
    if problem and not has_chosen_cpu:
        raise UsageError(f"{problem}; or give --num-gpus 0 to run on CPUs")


def _refuse_unless_a_helper(package: str, problem: str | None) -> None:
    others = (each for each in _imported if each != package and not _problem_of_build(each))
    if problem and not (any(others) or any(map(sys.modules.get, _OTHER_GPU_LIBRARIES))):
        _refuse(problem)


def _check_before(owner: Any, name: str, check: Callable[[], None]) -> None:
    """Have a method call `check` first, until that has passed once."""
    original = getattr(owner, name)
    has_passed = False

    @functools.wraps(original)
    def checked(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_passed
        if not has_passed:
            check()
            has_passed = True
        return original(*args, **kwargs)

    setattr(owner, name, checked)


def _problem_of_torch(torch: Any) -> str | None:
    if getattr(torch.version, "hip", None):
        return None
    driver, name = cuda.driver_version(), f"PyTorch {torch.__version__}"
    fitting = [each for each in _TORCH_INDEXES if driver and each <= driver]
    install = "install a build for this GPU, or a newer driver"
    if fitting:
        index = "https://download.pytorch.org/whl/cu{}{}".format(*fitting[-1])
        install = f"install a build from {index}"
    if not torch.version.cuda:
        return f"{name} is built for CPUs only, and this job has a GPU: {install}"
    if not driver:
        return f"{name} is built for CUDA {torch.version.cuda}, and NVIDIA's libcuda.so.1 cannot be loaded: {install}"
    # A build runs on any driver of its major version.
    if int(torch.version.cuda.partition(".")[0]) > driver[0]:
        supported = "{}.{}".format(*driver)
        return f"{name} is built for CUDA {torch.version.cuda}, and the driver supports CUDA {supported}: {install}"
    return None


def _watch_torch(torch: Any) -> None:
    problem = _problem_of_torch(torch)

    def check_training() -> None:
        _refuse(problem)
        if torch.version.cuda and not torch.cuda.is_initialized() and (error := cuda.start_error()):
            _refuse(f"CUDA does not start, with error {error} from cuInit: check the driver with nvidia-smi")

    _check_before(torch.optim.Optimizer, "__init__", check_training)
    if problem:
        _check_before(torch.autograd, "backward", check_training)
        _check_before(torch.nn.Module, "eval", lambda: _refuse_unless_a_helper("torch", problem))


def _problem_of_tensorflow(tf: Any) -> str | None:
    if tf.test.is_built_with_gpu_support():
        return None
    return f"TensorFlow {tf.__version__} is built for CPUs only, and this job has a GPU: install tensorflow[and-cuda]"


def _watch_tensorflow(tf: Any) -> None:
    def check_training() -> None:
        _refuse(_problem_of_tensorflow(tf))
        if not tf.config.list_physical_devices("GPU"):
            _refuse(f"TensorFlow {tf.__version__} finds no GPU, and this job has one: install tensorflow[and-cuda]")

    _check_before(tf.GradientTape, "__enter__", check_training)


def _problem_of_jax(jax: Any) -> str | None:
    if find_spec("jax_plugins"):
        return None
    return f"JAX {jax.__version__} is built for CPUs only, and this job has a GPU: install jax[cuda]"


def _watch_jax(jax: Any) -> None:
    def on_event(event: str, *_: Any, **__: Any) -> None:
        if event == _JAX_COMPILED and jax.devices()[0].platform == "cpu":
            found_none = (
                f"JAX {jax.__version__} finds no GPU, and this job has one: install the jax[cuda] of this driver"
            )
            _refuse_unless_a_helper("jax", _problem_of_jax(jax) or found_none)

    jax.monitoring.register_event_duration_secs_listener(on_event)


_FRAMEWORKS: dict[str, tuple[Callable[[Any], str | None], Callable[[Any], None]]] = {
    "torch": (_problem_of_torch, _watch_torch),
    "tensorflow": (_problem_of_tensorflow, _watch_tensorflow),
    "jax": (_problem_of_jax, _watch_jax),
}
