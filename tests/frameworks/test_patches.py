"""Patches of frameworks: they apply to the installed versions, and say so when they do not."""

import json
import os
import re
import sys
import types
from pathlib import Path

import pytest

from frameworks.gangs import slow
from hostler._core.frameworks import patches
from hostler._core.frameworks.patches.base import FrameworkPatch, Target
from hostler._core.project import provenance
from support import REPOSITORY, require

HOROVOD_PYTHON = Path(os.environ.get("HOROVOD_ENVIRONMENT", REPOSITORY / ".venv-horovod")) / "bin/python"

# A call of every function that applies a patch, with frameworks that have none of the targets.
WITHOUT_TARGETS = """
    import contextlib, os, sys, types
    from hostler._core.frameworks.patches import all_patches, jax, keras, keras_tuner, tensorflow, torch
    from hostler._core.frameworks.patches import lightning, transformers

    for patch in all_patches():
        sys.modules[patch.package] = types.ModuleType(patch.package)

    class Model:
        __module__ = "torch._dynamo.eval_frame"
        optimizer = property(lambda self: "adam")

    for _ in range(2):
        tensorflow.reduce_nests_and_scalars()
        tensorflow.report_joining(None)
        tensorflow.observe_scalars(None)
        tensorflow._wait_for_rebuilt_peers(1)
        tensorflow.release_replica_threads()
        assert not tensorflow.SUMMARY_SCALARS.applies()
        assert tensorflow.profile_planes(b"") == []
        tensorflow.patch_tpu_resolver(None, None, None)()
        keras.build_from_first_replica()
        keras.refuse_fit_on_parameter_servers()
        keras.build_metrics(Model(), None)
        keras.set_initial_epoch(Model(), 3)
        with keras.optimizer_hidden(Model()):
            pass
        keras_tuner.replace_oracle_server(None)
        torch.keep_store_on_loopback("127.0.0.1")
        torch.wrap_init_process_group(None)
        torch.uncompiled(Model())
        assert not torch.AFTER_BACKWARD.applies()
        jax.fill_in_initialize(None)
        jax.set_gloo_address(None)
        jax.remove_exit_handler()
        jax.never_reach_preemption_point()
        keras.share_backup_folder()
        torch.set_group_timeout(None)
        lightning.observe_metrics("lightning.pytorch", None)
        os.environ["SLURM_JOB_ID"] = "1"
        lightning.number_logs_as_elsewhere("lightning.pytorch")
        assert not lightning.add_events("lightning.pytorch", None)
        assert not transformers.LOOP.applies() and not keras.EPOCH_ITERATOR.applies()
        torch.LOADER_WORKERS.applies()
        torch.RANKS_OF_A_LOOP.applies()
        with torch.skipping_loading(1):
            pass
        transformers.add_default_callback(None, None)
        with contextlib.suppress(RuntimeError):
            transformers.save_into(None, None)
    """


def test_every_patch_whose_target_is_gone_warns_in_one_line(project):
    project.write("a.py", WITHOUT_TARGETS)
    lines = project.python("a.py").stderr.splitlines()
    named = [re.match(r"hostler: warning: the patch (\S+) does not apply, because ", line)[1] for line in lines]
    assert sorted(named) == sorted(patch.name for patch in patches.all_patches())


@pytest.mark.parametrize(
    ("expected", "problem"),
    [
        ({"parameters": ("a", "b")}, None),
        ({"parameters": ("a",)}, "framework.step no longer takes exactly (a)"),
        ({"accepts": ("b",)}, None),
        ({"accepts": ("c",)}, "framework.step no longer takes c"),
    ],
)
def test_a_target_with_other_parameters_is_not_patched(monkeypatch, capsys, expected, problem):
    monkeypatch.setitem(sys.modules, "framework", types.SimpleNamespace(step=lambda self, a, b=0: None, __spec__=None))
    patch = FrameworkPatch("p", "it is slow", "framework", ("1.0",), (Target("framework", "step", **expected),))
    assert patch.applies() == (problem is None)
    warning = f"hostler: warning: the patch p does not apply, because {problem}. Its reason: it is slow. "
    assert capsys.readouterr().err == (f"{warning}It was tested on framework 1.0\n" if problem else "")


def test_a_store_that_is_made_with_positional_arguments_gets_a_warning(project):
    project.write(
        "a.py",
        """
        import os, sys, torch.distributed

        make_store = sys.modules["torch.distributed.rendezvous"].TCPStore
        store = make_store("127.0.0.1", int(os.environ["MASTER_PORT"]), 2, os.environ["RANK"] == "0")
        store.set(os.environ["RANK"], "here")
        if os.environ["RANK"] == "0":
            store.wait(["1"])
        """,
    )
    err = project.hostler("run", "-n", 2, "a.py").stderr
    assert err.count("the patch torch-store-on-loopback does not apply") == 2  # Once for each worker.


@pytest.mark.parametrize("package", ["torch", "jax", slow("tensorflow"), slow("keras"), slow("keras_tuner")])
def test_the_installed_framework_has_every_target(project, package):
    code = "from hostler._core.frameworks.patches import all_patches\n"
    code += f"assert all([patch.applies() for patch in all_patches() if patch.package == {package!r}])"
    project.python("-c", code, env={"KERAS_BACKEND": "tensorflow"})


@pytest.mark.slow
@pytest.mark.parametrize(
    "python", [sys.executable, pytest.param(str(HOROVOD_PYTHON), marks=pytest.mark.release)], ids=["ours", "horovod"]
)
def test_the_multi_worker_strategy_reduces_nests_and_scalars(project, python):
    require(python)
    project.write(
        "a.py",
        """
        import tensorflow as tf
        from hostler._core.frameworks.patches.tensorflow import REDUCE, reduce_nests_and_scalars

        reduce_nests_and_scalars()
        batch = {"rows": tf.constant([1.0, 2.0]), "scalar": tf.constant(5.0), "absent": None}
        sums = tf.distribute.MultiWorkerMirroredStrategy().reduce("SUM", batch, axis=0)
        assert (float(sums["rows"]), float(sums["scalar"]), sums["absent"]) == (3, 5, None)
        assert tf.__version__ in REDUCE.tested
        """,
    )
    project.hostler("a.py", program=python, env={"PYTHONPATH": str(REPOSITORY / "src")})


def test_a_compiled_model_is_unwrapped(project):
    code = "import torch; from hostler._core.frameworks.patches.torch import uncompiled; m = torch.nn.Linear(1, 1)\n"
    assert "patch" not in project.python("-c", f"{code}assert uncompiled(torch.compile(m)) is m").stderr


def test_the_listing_imports_no_framework(project):
    code = "import json, sys; from hostler._core.frameworks.patches import doctor_rows as rows\n"
    rows, modules = json.loads(project.python("-c", f"{code}print(json.dumps([rows(), list(sys.modules)]))").stdout)
    assert not {"numpy", "tensorflow", "keras", "keras_tuner", "torch", "jax"} & set(modules)
    assert [name for name, _, _ in rows] == [f"patch {patch.name}" for patch in patches.all_patches()]


@pytest.mark.parametrize(
    ("installed", "ok", "state"),
    [("2.13.0+cpu", True, "applies to the installed"), ("9.0", None, "9.0 is untested"), ("", False, "not installed")],
)
def test_the_listing_compares_the_installed_version_with_the_tested(monkeypatch, installed, ok, state):
    monkeypatch.setattr(provenance, "installed_version", lambda package: installed)
    _, is_ok, detail = next(row for row in patches.doctor_rows() if row[0] == "patch torch-store-on-loopback")
    assert is_ok == ok
    assert "every interface" in detail and "tested on torch 2.13.0" in detail and state in detail
