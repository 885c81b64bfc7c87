"""The template is only a cache: whatever the code does, a warm worker behaves as a cold one."""

import gzip
import json
import random
import sys

import numpy
import pytest

from frameworks.gangs import add_programs, slow

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux starts warm")

# A library that reads a variable as it is imported. `--preload` puts it in the template.
LIBRARY = "import os\nMODE = os.environ.get('LIBRARY_MODE')\nIMPORTED_BY = os.getpid()\n"


def run_both(project, *words, **options):
    """Check that a warm gang prints what a cold one does. Return that, and the reasons of those that went cold."""
    lines = []
    for name, start in (("warm", ()), ("cold", ("--cold",))):
        done = project.hostler("run", "-n", 2, "--name", name, *start, *words, **options)
        lines.append(sorted(done.stdout.splitlines()))
    assert lines[0] == lines[1]
    reasons = {each["reason"] for each in project.events("warm", "worker-mode") if not each["warm"]}
    return [line.removeprefix("[0] ") for line in lines[0] if line.startswith("[0] ")], reasons


def install(project, name, source):
    """Make a library that is not the user's code, and return the options that preload it."""
    project.env["PYTHONPATH"] = str(project.write(f"site-packages/{name}.py", source).parent)
    return "--preload", name


@pytest.mark.parametrize("framework", [slow("torch"), "jax", slow("tensorflow")])
@pytest.mark.release_with("tensorflow")
def test_seeded_training_is_bit_identical_warm_and_cold(project, framework):
    add_programs(project).write("train.py", f"import on_{framework}\nprint(on_{framework}.train_from_chance())")
    (weights,), reasons = run_both(project, "--seed", 3, "train.py")
    assert any(bytes.fromhex(weights)) and not reasons


@pytest.mark.slow
def test_what_pytorch_imports_at_its_exit_is_there_and_is_no_reason_to_start_again(project):
    code = "import os, sys, torch\nprint(torch.optim.__name__, 'tabulate' in sys.modules)\n"
    project.write("train.py", code + "os.environ['KMP_DUPLICATE_LIB_OK'] = 'True'")
    done = project.hostler("run", "-n2", "train.py")
    assert sorted(done.stdout.splitlines()) == ["[0] torch.optim True", "[1] torch.optim True"]


def test_the_template_imports_the_libraries_and_none_of_the_users_code(project):
    options = install(project, "library", LIBRARY)
    project.write("helper.py", LIBRARY)
    project.write(
        "train.py",
        "import os, helper, library\ndef fit():\n return [m.IMPORTED_BY == os.getpid() for m in (helper, library)]",
    )
    assert project.json("run", *options, "train.py:fit")["result"] == [True, False]


def test_nothing_is_preloaded_for_a_lone_worker(project):
    project.write("train.py", "import sys\nprint('numpy' in sys.modules)\nimport numpy")
    assert project.hostler("run", "--name", "r", "train.py").stdout == "False\n"


@pytest.mark.parametrize(
    "setting",
    [
        "os.environ['NUMPY_MADVISE_HUGEPAGE'] = '0'",
        "os.environ.setdefault('NUMPY_MADVISE_HUGEPAGE', '0')",
        "import helper",
        "os.environ['NUMPY_MADVISE_HUGEPAGE'] = str(1 - 1)",
        "os.environ.update(NUMPY_MADVISE_HUGEPAGE='0')",
        "def prepare(): os.environ['NUMPY_MADVISE_HUGEPAGE'] = '0'\nprepare()",
        "variables = os.environ\nvariables['NUMPY_MADVISE_HUGEPAGE'] = '0'",
    ],
)
@pytest.mark.slow
def test_a_variable_set_above_an_import_is_not_lost(project, setting):
    project.write("helper.py", "import os\nos.environ['NUMPY_MADVISE_HUGEPAGE'] = '0'")
    project.write(
        "train.py", f"import os\n{setting}\nimport numpy\nprint(numpy._core.multiarray._get_madvise_hugepage())"
    )
    env = {} if "setdefault" in setting else {"NUMPY_MADVISE_HUGEPAGE": "1"}
    assert run_both(project, "train.py", env=env)[0] == ["False"]


def test_a_variable_set_below_an_import_stays_without_effect(project):
    project.write(
        "train.py",
        """
        import os, numpy
        print("before", os.environ["NUMPY_MADVISE_HUGEPAGE"])
        os.environ["NUMPY_MADVISE_HUGEPAGE"] = "0"
        print(numpy._core.multiarray._get_madvise_hugepage())
        """,
    )
    assert run_both(project, "train.py", env={"NUMPY_MADVISE_HUGEPAGE": "1"}) == (["True", "before 1"], set())


def test_any_variable_that_a_preloaded_library_read_is_watched(project):
    options = install(project, "library", LIBRARY)
    project.write("train.py", "import os\nos.environ['LIBRARY_MODE'] = 'mine'\nimport library\nprint(library.MODE)")
    assert run_both(project, *options, "train.py") == (
        ["mine"],
        {"the code changed LIBRARY_MODE before it imported library"},
    )


def test_a_worker_that_has_logged_fails_rather_than_lose_a_variable(project):
    options = install(project, "library", LIBRARY)
    project.write(
        "train.py",
        """
        import os, hostler
        hostler.log(x=1)
        os.environ["LIBRARY_MODE"] = "mine"
        try:
            import library
        finally:
            print("went on")
        """,
    )
    done = project.hostler("run", *options, "train.py", status=2)
    assert "LIBRARY_MODE" in done.stderr and "use --cold" in done.stderr and "went on" not in done.stdout


def test_what_the_code_printed_before_it_turned_out_stale_is_all_that_repeats(project):
    options = install(project, "library", LIBRARY)
    project.write(
        "train.py", "import os\nprint('above')\nos.environ['LIBRARY_MODE'] = 'x'\nimport library\nprint('below')"
    )
    assert project.hostler("run", *options, "train.py").stdout.split() == ["above", "above", "below"]


@pytest.mark.slow
def test_a_script_chooses_its_keras_backend_and_stays_warm(project):
    project.write(
        "train.py", "import os\nos.environ['KERAS_BACKEND'] = 'jax'\nimport keras\nprint(keras.backend.backend())"
    )
    assert run_both(project, "train.py") == (["jax"], set())


@pytest.mark.parametrize(
    ("path", "first"),
    [
        ("numpy.py", ""),
        ("numpy/__init__.py", ""),
        ("vendor/numpy.py", "sys.path.insert(0, 'vendor')"),
        ("lib/site-packages/numpy.py", "sys.path.insert(0, 'lib/site-packages')"),
    ],
)
def test_the_users_module_shadows_a_preloaded_package(project, path, first):
    project.write(path, "__version__ = 'mine'")
    project.write("train.py", f"import sys\n{first}\nimport numpy\nprint(numpy.__version__)")
    lines, (reason,) = run_both(project, "--preload", "numpy", "train.py")
    assert lines == ["mine"] and path in reason


def test_what_is_fixed_at_load_is_set_before_the_template_starts(project):
    project.write(
        "train.py",
        """
        import numpy, threadpoolctl
        print(hash("text"), [pool["num_threads"] for pool in threadpoolctl.threadpool_info()])
        """,
    )
    (line,), reasons = run_both(project, "--seed", 5, "--env", "OMP_NUM_THREADS=1", "train.py")
    assert line.endswith(" [1]") and not reasons


def test_variables_that_an_import_writes_reach_the_worker_beside_its_own(project):
    options = install(project, "library", "import os\nos.environ['LIBRARY_HOME'] = 'here'")
    project.write("train.py", "import os, library\nprint(os.environ['LIBRARY_HOME'], os.environ['WORLD_SIZE'])")
    assert run_both(project, *options, "train.py") == (["here 2"], set())


def test_trials_stay_warm_with_a_library_that_reads_and_sets_a_variable(project):
    options = install(project, "library", "import os\nos.environ['MODE'] = os.getenv('MODE', os.getenv('PATH'))")
    install(project, "catboost", "")  # A trial that imports a library of this name works in a copy of the project.
    project.write("train.py", "import library, catboost\ndef fit(x: int): return x")
    trials = project.json("sweep", *options, "train.py:fit", "x=1,2")["trials"]
    assert [project.events(trial["label"], "worker-mode")[-1]["warm"] for trial in trials] == [True, True]


def test_a_library_off_the_allow_list_reads_its_own_rank(project):
    install(project, "deepspeed", "import os\nRANK = os.environ['RANK']")
    project.write("train.py", "import numpy, deepspeed, hostler\nprint(int(deepspeed.RANK) == hostler.context().rank)")
    assert run_both(project, "train.py") == (["True"], set())


def test_forks_of_one_template_draw_different_numbers(project):
    project.write("train.py", "import random, numpy.random\ndef fit(): return random.random(), numpy.random.rand()")
    first, second = project.json("run", "-n", 2, "train.py:fit")["results"]
    assert len({*first, *second}) == 4


@pytest.mark.parametrize(("options", "above"), [(("--seed", 1), ""), ((), "import numpy; numpy.random.seed(1)")])
def test_the_numbers_that_an_import_draws_are_not_taken_from_the_codes(project, options, above):
    preload = install(project, "library", "import numpy.random\nnumpy.random.rand()")
    project.write("train.py", f"{above}\nimport library, numpy\nprint(numpy.random.rand())")
    assert run_both(project, *preload, *options, "train.py") == ([str(numpy.random.RandomState(1).rand())], set())


THREAD_AND_IMPORT = """
    import importlib, random, threading, numpy

    inside, has_drawn, drawn = threading.Event(), threading.Event(), []

    def draw():
        assert inside.wait(60)
        drawn.append((random.random(), numpy.random.rand()))
        has_drawn.set()

    def load():
        importlib.import_module("library." + "part")

    thread = threading.Thread(target={on_a_thread})
    thread.start()
    {here}()
    thread.join()
    draw()
    print(drawn)
    """


@pytest.mark.parametrize(("on_a_thread", "here"), [("draw", "load"), ("load", "draw")])
def test_what_another_thread_draws_during_an_import_stays_drawn(project, on_a_thread, here):
    part = "import __main__\n__main__.inside.set()\n__main__.has_drawn.wait()"
    project.write("site-packages/library/part.py", part)
    project.write("site-packages/library/__init__.py", "")
    project.env["PYTHONPATH"] = str(project / "site-packages")
    project.write("train.py", THREAD_AND_IMPORT.format(on_a_thread=on_a_thread, here=here))
    generators = random.Random(1), numpy.random.RandomState(1)
    expected = [(generators[0].random(), generators[1].rand()) for _ in range(2)]
    assert project.hostler("run", "--seed=1", "--preload=library", "train.py").stdout == f"{expected}\n"


def test_an_idle_thread_does_not_make_an_imports_draws_count(project):
    preload = install(project, "library", "import random\nrandom.random()")
    idle = "import threading, time\nthreading.Thread(target=time.sleep, args=[99], daemon=True).start()\ntime.sleep(1)"
    project.write("train.py", f"{idle}\nimport library, random\nprint(random.random())")
    printed = project.hostler("run", "--cold", "--seed=1", *preload, "train.py").stdout
    assert printed == f"{random.Random(1).random()}\n"


def test_a_busy_thread_does_not_make_the_draws_of_jax_and_rich_count(project):
    code = """
        import random, threading, time, numpy

        def tick():
            while True:
                time.sleep(0.001)

        threading.Thread(target=tick, daemon=True).start()
        import jax, sklearn.datasets, sys
        print(random.random(), numpy.random.rand(), "rich.style" in sys.modules)
        """
    project.write("train.py", code)
    expected = f"{random.Random(1).random()} {numpy.random.RandomState(1).rand()} True\n"
    assert project.hostler("run", "--cold", "--seed=1", "train.py").stdout == expected


def test_a_worker_ends_as_python_would(project):
    project.write(
        "train.py",
        """
        import atexit, ctypes, gzip, os, tempfile, threading, time
        import numpy, hostler

        class Noisy:
            def __del__(self):
                print("finalised")

        def late():
            threading.main_thread().join()
            print("thread")

        stem = f"{os.environ['HOSTLER_RUN_NAME']}-{hostler.context().rank}"
        text, packed, noisy = open(f"{stem}.txt", "w"), gzip.open(f"{stem}.gz", "wt"), Noisy()
        text.write("left open")
        packed.write("left open")
        scratch = tempfile.TemporaryDirectory(dir=".", prefix="scratch")
        atexit.register(print, "atexit")
        threading.Thread(target=late).start()
        ctypes.CDLL(None).puts(b"from C")
        """,
    )
    assert run_both(project, "train.py") == (["atexit", "finalised", "from C", "thread"], set())
    assert (project / "warm-1.txt").read_text() == "left open"
    assert gzip.decompress((project / "warm-1.gz").read_bytes()) == b"left open"
    assert not list(project.path.glob("scratch*"))


def test_a_worker_inherits_no_descriptors_handlers_or_collector_settings(project):
    project.write(
        "train.py",
        """
        import gc, json, os, signal, sys
        import numpy
        handlers = {n.name: str(signal.getsignal(n))[:20] for n in signal.Signals}
        mask = sorted(signal.pthread_sigmask(signal.SIG_BLOCK, []))
        streams = [(s.encoding, s.line_buffering, s.isatty()) for s in (sys.stdout, sys.stderr)]
        process = [len(os.listdir("/proc/self/fd")), signal.set_wakeup_fd(-1), mask, gc.isenabled()]
        print(json.dumps([process, handlers, streams, sys.path, sys.argv, sys.stdin.read()]))
        """,
    )
    (line,), reasons = run_both(project, "train.py")
    assert json.loads(line)[0][1:] == [-1, [], True] and not reasons


def test_a_log_handler_made_in_the_template_writes_to_the_workers_own_stream(project):
    source = (
        "import logging, sys\nlog = logging.getLogger('library')\nlog.addHandler(logging.StreamHandler(sys.stdout))"
    )
    options = install(project, "library", source)
    project.write("train.py", "import library, os\nlibrary.log.warning('rank %s', os.environ['RANK'])")
    assert run_both(project, *options, "train.py") == (["rank 0"], set())


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
@pytest.mark.slow
def test_children_of_multiprocessing_find_the_script(project, method):
    project.write(
        "train.py",
        f"""
        import multiprocessing, numpy

        def square(x):
            return int(numpy.square(x))

        if __name__ == "__main__":
            multiprocessing.set_start_method("{method}")
            with multiprocessing.Pool(1) as pool:
                print(pool.map(square, [2, 3]))
        """,
    )
    assert run_both(project, "train.py") == (["[4, 9]"], set())


def test_a_restart_after_an_install_gets_the_new_library(project):
    options = install(project, "library", "VERSION = 'old'")
    project.write(
        "train.py",
        """
        import os, pathlib, hostler, library

        def fit():
            if not hostler.context().restarts:
                pathlib.Path("site-packages/new").write_text("VERSION = 'upgraded'")
                os.replace("site-packages/new", library.__file__)
                raise RuntimeError
            return library.VERSION
        """,
    )
    assert project.json("run", *options, "--restarts", 1, "train.py:fit")["result"] == "upgraded"


def test_a_framework_that_does_not_survive_a_fork_is_started_cold(project):
    source = """
        import os
        IMPORTED_BY = os.getpid()

        class Array:
            def block_until_ready(self):
                assert os.getpid() == IMPORTED_BY
                return "works"

        def device_put(value):
            return Array()
        """
    install(project, "jax", source)
    project.write("train.py", "import jax\nprint(jax.device_put(1).block_until_ready())")
    options = "--env", "JAX_PLATFORMS=cpu", "-n", 1, "--restarts", 1
    assert project.hostler("run", "--name", "r", *options, "train.py").stdout == "works\n"
    assert "trial operation" in project.events("r", "worker-mode")[0]["reason"]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()", "started a thread"),
        ("import os, sys\nassert sys.argv == ['train.py']", "importing library failed"),
        ("import os\n'RANK' in os.environ or os._exit(1)", "crashed the template"),
    ],
)
def test_an_import_that_spoils_the_template_means_a_cold_start(project, source, reason):
    options = install(project, "library", source)
    project.write("train.py", "import library\nprint('ran')")
    lines, (given,) = run_both(project, *options, "train.py")
    assert lines == ["ran"] and reason in given


def test_a_preloaded_library_that_reads_its_rank_means_a_cold_start(project):
    options = install(project, "library", "import os\nRANK = os.environ.get('RANK')")
    project.write("train.py", "import library\nprint(library.RANK)")
    lines, (reason,) = run_both(project, *options, "train.py")
    assert lines == ["0"] and "RANK" in reason


def test_a_library_that_copies_the_environment_stays_warm(project):
    options = install(project, "library", "import os\nSETTINGS = dict(os.environ), os.environ.copy(), {**os.environ}")
    project.write("train.py", "import library")
    assert run_both(project, *options, "train.py") == ([], set())


def test_a_variable_that_a_librarys_dependency_sets_does_not_keep_it_from_later_trials(project):
    project.write(
        "train.py", "import sys, numpy\nprint('had:', int('sklearn' in sys.modules), sys.argv)\n__import__('sklearn')"
    )
    trials = project.json("sweep", "-j1", "--metric=had", "train.py", "x=1,2")["trials"]  # By threadpoolctl.
    assert [trial["value"] for trial in trials] == [0, 1]


def test_a_program_that_starts_mpi_is_started_cold(project):
    install(project, "mpi4py", "")
    project.write("train.py", "import sys\nprint('numpy' in sys.modules)\nimport numpy, mpi4py")
    assert run_both(project, "train.py") == (["False"], {"MPI does not survive a fork"})


@pytest.mark.slow
def test_a_data_loaders_workers_give_the_same_batches(project):
    project.write(
        "train.py",
        """
        import torch

        class Noise(torch.utils.data.Dataset):
            def __len__(self):
                return 4

            def __getitem__(self, index):
                return torch.rand(1).item()

        if __name__ == "__main__":
            for method in ("fork", "spawn"):
                loader = torch.utils.data.DataLoader(Noise(), 4, num_workers=1, multiprocessing_context=method)
                print(next(iter(loader)).tolist())
        """,
    )
    lines, reasons = run_both(project, "--seed", 1, "train.py")
    assert [len(set(json.loads(line))) for line in lines] == [4, 4] and not reasons
