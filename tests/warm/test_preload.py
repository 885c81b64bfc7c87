"""What is read from the user's source, and what a template imports because of it."""

import sys

import pytest

from hostler._core.job.hardware import Hardware
from hostler._core.job.job import Job
from hostler._core.job.settings import Settings
from hostler._core.job.target import Target
from hostler._core.machine.devices import host_cold_reason
from hostler._core.project.sources import Sources
from hostler._core.warm.preload import choose_preload


@pytest.fixture
def choose(project):
    def choose(source, function=None, inherited=None, **options):
        project.write("train.py", source)
        job = Job(Target("file", "train.py", function), Settings(**options), cwd=str(project.path))
        return choose_preload(job, Sources(job.target, job.cwd), inherited or {})

    return choose


def imported(preload):
    return [step[1] for step in preload.steps if step[0] == "import"]


def test_only_allowed_packages_that_the_code_uses_are_preloaded(choose):
    assert imported(choose("import os, deepspeed, numpy\nfrom scipy import linalg")) == [
        "numpy",
        "scipy",
        "scipy.linalg",
    ]


def test_local_modules_are_followed_through_relative_imports_and_cycles(project, choose):
    project.write("pkg/__init__.py", "from . import models")
    project.write("pkg/models.py", "import pkg, train\nfrom .data.load import rows")
    project.write("pkg/data/load.py", "import pandas")
    assert imported(choose("import pkg")) == ["pandas"]


def test_an_import_inside_a_function_counts_only_if_something_names_the_function(choose):
    source = "def fit():\n import jax\n plot()\ndef plot():\n import PIL\ndef unused():\n import tensorflow"
    assert imported(choose(source, "fit")) == ["jax", "PIL"]


def test_naming_a_class_counts_as_calling_its_methods(choose):
    source = "import torch\nclass Digits:\n def build_optimizer(self):\n  return torch.optim.SGD\ndef fit(): pass"
    assert "torch._dynamo" in imported(choose(source, "Digits"))
    assert "torch._dynamo" not in imported(choose(source, "fit"))


def test_imports_for_type_checkers_do_not_count(choose):
    assert imported(choose("if TYPE_CHECKING:\n import torch\nelse:\n import numpy")) == ["numpy"]


def test_the_users_own_numpy_is_not_preloaded(project, choose):
    project.write("numpy.py", "")
    assert imported(choose("import numpy")) == []


def test_a_folder_of_data_does_not_hide_the_package_of_its_name(project, choose):
    project.write("torch/weights.txt", "")
    assert choose("import torch").frameworks == {"torch"}


def test_source_that_does_not_parse_is_left_for_the_worker_to_report(choose):
    assert imported(choose("import torch\ndef (")) == []


def test_only_a_job_with_an_optimizer_pays_for_its_late_imports(choose):
    assert "torch._dynamo" in imported(choose("import torch\ntorch.optim.SGD"))
    assert "torch._dynamo" not in imported(choose("import torch"))


def test_a_library_that_is_not_preloaded_still_brings_its_framework(choose):
    preload = choose("import lightning.pytorch")
    assert (imported(preload), preload.frameworks) == (["torch"], {"torch"})


def test_the_strategy_and_the_option_add_their_packages(choose):
    assert imported(choose("", strategy="jax", preload=("yaml",))) == ["jax", "yaml"]


def test_literal_settings_are_replayed_in_their_order(choose):
    preload = choose("import os, numpy\nos.environ['KERAS_BACKEND'] = 'jax'\nos.environ['MINE'] = '1'\nimport keras")
    assert preload.steps == (("import", "numpy"), ("set", "KERAS_BACKEND", "jax"), ("import", "keras"))
    assert preload.frameworks == {"jax"}


def test_a_default_yields_to_the_inherited_value(choose):
    source = "import os\nos.environ.setdefault('KERAS_BACKEND', 'jax')\nimport keras"
    assert choose(source, inherited={"KERAS_BACKEND": "torch"}).frameworks == {"torch"}


def test_a_scripts_settings_come_before_the_strategy_that_is_built_for_it(choose):
    preload = choose("import os\nos.environ['JAX_ENABLE_X64'] = '1'\nimport jax", strategy="jax")
    assert preload.variables == {"JAX_ENABLE_X64": "1"}


@pytest.mark.parametrize(
    "setting",
    [
        "os.environ['JAX_PLATFORMS'] = choice",
        "if quick: os.environ['JAX_PLATFORMS'] = 'cpu'",
        "os.environ[name] = 'cpu'",
        "os.environ.update(more)",
        "os.environ |= more",
        "del os.environ['XLA_FLAGS']",
        "load_dotenv()",
    ],
)
def test_nothing_is_preloaded_past_a_setting_that_only_running_would_give(choose, setting):
    preload = choose(f"import os, numpy\n{setting}\nimport jax")
    assert (imported(preload), preload.frameworks, preload.may_learn) == (["numpy"], {"jax"}, False)
    assert "before it imports jax" in preload.note


def test_other_systems_start_cold(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert "Linux only" in host_cold_reason(Hardware("laptop", (), 1))
