"""Trials that share a path in their code do not meet, and download once."""

import os
import tempfile
from pathlib import Path

import pytest

from support import wait_for

START = """
    import glob, os, shutil, sys, hostler
    x = int(sys.argv[1].partition("=")[2])
    """
# Each goes on from what it finds, so that a trial which meets another has the wrong value.
SAVERS = {
    "file": """
    os.makedirs(OUT, exist_ok=True)
    value = x + (int(open(f"{OUT}/model").read()) if os.path.exists(f"{OUT}/model") else 0)
    open(f"{OUT}/model", "w").write(str(value))
    """,
    "newest step": """
    steps = [int(name) for name in os.listdir(OUT)] if os.path.isdir(OUT) else []
    value = int(open(f"{OUT}/{max(steps)}/model").read()) if steps else x
    if not steps:
        os.makedirs(f"{OUT}/draft")
        open(f"{OUT}/draft/model", "w").write(str(value))
        os.rename(f"{OUT}/draft", f"{OUT}/10")
    """,
    "names alone": """
    value = x + 100 * len(glob.glob(f"{OUT}/model-*"))
    os.makedirs(OUT, exist_ok=True)
    open(f"{OUT}/model-{value}", "w").write(str(value))
    """,
    "clears its folder": """
    shutil.rmtree(OUT, ignore_errors=True)
    os.mkdir(OUT)
    open(f"{OUT}/model", "w").write(str(value := x))
    """,
    "insists on a new folder": """
    assert not os.path.exists(OUT)
    os.mkdir(OUT)
    open(f"{OUT}/model", "x").write(str(value := x))
    """,
    "shell": """
    os.system(f"mkdir -p {OUT}; echo {x} > {OUT}/model")
    value = int(open(f"{OUT}/model").read())
    """,
}


def models(project, sweep="s"):
    """Return each trial's value with the content of its models."""
    found = []
    for trial in project.json("show", sweep)["trials"]:
        paths = [Path(path) for path in project.json("show", trial["label"])["outputs"] if "model" in Path(path).name]
        found.append((trial["value"], [path.read_bytes().strip(b"\0\n").decode() for path in paths]))
    return sorted(found)


def sweep(project, *words, **options):
    return project.hostler("sweep", "--name=s", "--metric=value", *words, "x=1,2,3", **options)


OWN = [(1, ["1"]), (2, ["2"]), (3, ["3"])]


@pytest.mark.parametrize(
    ("saver", "place", "parallel"),
    [
        *((saver, "relative", 1) for saver in SAVERS),
        *(
            pytest.param(saver, place, parallel, marks=pytest.mark.slow)
            for saver in SAVERS
            for place, parallel in (("relative", 3), ("absolute", 1), ("absolute", 3))
            if saver != "shell" or place == "relative"
        ),
    ],
)
@pytest.mark.release_with("absolute")
def test_each_starts_fresh_and_keeps_its_model(project, tmp_path_factory, saver, place, parallel):
    out = "out" if place == "relative" else str(tmp_path_factory.mktemp("disk") / "out")
    project.write("t.py", f"{START}OUT = {out!r}{SAVERS[saver]}hostler.log(value=value)")
    sweep(project, f"-j{parallel}", "t.py")
    assert models(project) == OWN


def test_an_earlier_runs_model_is_what_each_starts_from_and_it_stays(project):
    project.write(".gitignore", "out/\n")
    project.write("out/model", "100")
    project.write("t.py", f"{START}OUT = 'out'{SAVERS['file']}hostler.log(value=value)")
    sweep(project, "t.py")
    assert models(project) == [(101, ["101"]), (102, ["102"]), (103, ["103"])]
    assert (project / "out/model").read_text() == "100"


def test_neither_a_later_run_nor_another_sweep_takes_a_trials_model(project):
    project.write("t.py", f"{START}OUT = 'out'{SAVERS['file']}hostler.log(value=value)")
    project.write("wait.sh", "until [ -e go ]; do sleep 0.02; done")
    project.hostler("run", "--name=wait", "--detach", "wait.sh")
    project.hostler("sweep", "--name=later", "--detach", "--after=wait", "--metric=value", "t.py", "x=1,2,3")
    project.hostler("sweep", "--name=s", "--metric=value", "--trials=1", "t.py", "x=5,6")
    (project / "go").touch()
    project.hostler("wait", "later")
    assert models(project, "later") == OWN
    assert project.json("run", "t.py", "--x=10")["metrics"] == {"value": 15}
    assert models(project) == [(5, ["5"])]


def test_outputs_stay_on_the_file_system_that_the_script_chose(project):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as disk:
        assert os.stat(disk).st_dev != project.path.stat().st_dev
        (project / "out").symlink_to(disk)
        project.write("t.py", f"{START}OUT = 'out'{SAVERS['file']}hostler.log(value=value)")
        sweep(project, "-j1", "t.py")
        assert models(project) == OWN
        assert all(path.startswith(disk) for path in project.json("show", "s/best")["outputs"])
        project.hostler("rm", "s")
        assert not list(Path(disk).rglob("model"))


DOWNLOAD = """
    if not os.path.exists("data/.done"):
        open("downloads.log", "a").write("once\\n")
        os.makedirs("data/raw")
        for name in ("train", "test"):
            open(f"data/raw/{name}", "w").write("7")
        open("data/.done", "w").close()
    assert open("data/raw/train").read() == "7"
    hostler.log(seen=len(os.listdir("data/raw")))
    if not os.path.exists("table.csv"):
        open("table.csv", "w").write("x\\n")
    open("table.csv", "a").write(f"{x}\\n")
    open(f"only-{'abc'[x - 1]}.txt", "w").close()
    """


@pytest.mark.parametrize("command", [["t.py"], ["./job.sh"]])
def test_a_download_a_table_and_files_of_one_trial_stay_shared(project, command):
    project.write("t.py", f"{START}OUT = 'out'{DOWNLOAD}{SAVERS['file']}hostler.log(value=value)")
    project.write("job.sh", '#!/bin/sh\npython t.py "$@" && echo "$1" >> shell.log\n')
    sweep(project, "-j1", *command)
    assert models(project) == OWN
    assert (project / "downloads.log").read_text() == "once\n"
    assert {trial["metrics"]["seen"] for trial in project.json("show", "s")["trials"]} == {2}
    assert set((project / "table.csv").read_text().split()) == set("x123")
    assert len(list(project.path.glob("only-?.txt"))) == 3
    assert command == ["t.py"] or (project / "shell.log").read_text().split() == ["--x=1", "--x=2", "--x=3"]


def test_a_restarted_trial_in_a_working_copy_leaves_anothers_file_in_its_folder_alone(project, tmp_path_factory):
    # A folder for each trial: in a shared one outside the project, a trial that ends may claim another's mark.
    marks = [str(tmp_path_factory.mktemp("marks") / "failed.txt") for _ in range(3)]
    steps = f"""
    import time
    mark = {marks}[x - 1]
    os.makedirs("out", exist_ok=True)
    open(f"out/model-{{'abc'[x - 1]}}", "w").close()
    if os.system(f"test -e {{mark}} || ! touch {{mark}}"):
        sys.exit(1)
    open("again.log", "a").write("x")
    while len(open("again.log").read()) < 2:
        time.sleep(0.01)
    time.sleep(0.3 * x)
    open(f"out/model-{{'abc'[x - 1]}}", "w").write(str(x))
    time.sleep(1)
    hostler.log(value=x)
    """
    project.write("t.py", START + steps)
    sweep(project, "-j2", "--restarts=1", "t.py")
    assert [each.read_text() for each in sorted(project.path.glob("out/*"))] == ["1", "2", "3"]


def test_a_table_that_only_one_trial_writes_is_whole_in_its_place_after_it_is_rewritten(project):
    steps = """
    for mode, text in (("w", "a"), ("a", "b"), ("w", "abc"), ("a", "d")):
        with open(f"log-{'abc'[x - 1]}.csv", mode) as file:
            file.write(text)
    hostler.log(value=x)
    """
    project.write("t.py", START + steps)
    sweep(project, "-j2", "t.py")
    assert [each.read_text() for each in project.path.glob("log-?.csv")] == ["abcd"] * 3


@pytest.mark.parametrize("parallel", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_shell_trials_are_kept_apart(project, tmp_path_factory, parallel):
    elsewhere = tmp_path_factory.mktemp("disk") / "model"
    project.write(
        "job.sh",
        f"""
        #!/bin/sh
        x=${{1#--x=}}
        [ -f out/model ] && x=$((x + $(cat out/model)))
        mkdir -p out; echo $x > out/model; echo $x > {elsewhere}
        sleep 0.2; echo "value: $(cat {elsewhere})"
        """,
    )
    sweep(project, f"-j{parallel}", "job.sh")
    assert models(project) == [(value, texts * 2) for value, texts in OWN]


@pytest.mark.parametrize("parallel", [1, 3])
@pytest.mark.slow
def test_a_shells_folder_elsewhere_is_kept_for_the_run_its_rerun_and_each_trial(project, tmp_path_factory, parallel):
    disk = tmp_path_factory.mktemp("disk")
    script = f"OUT={disk}/out\nLOG={disk}/log\nrm -rf $OUT; mkdir -p $OUT\necho ${{1#--x=}} | tee $OUT/model >> $LOG\n"
    project.write("job.sh", script + 'sleep 0.2; echo "value: $(cat $OUT/model)"')
    sweep(project, f"-j{parallel}", "job.sh")
    assert models(project) == OWN
    project.hostler("rm", "s")
    project.hostler("run", "--name=a", "job.sh", "--x=7")
    assert project.hostler("rerun", "a", "--x=8").stdout == "value: 8\n"
    sweep(project, f"-j{parallel}", "job.sh")
    assert (models(project), (disk / "out/model").read_text()) == (OWN, "7\n")
    assert sorted((disk / "log").read_text().split()) == list("11223378")


@pytest.mark.parametrize("out", ["out", "../beside", "link"])
@pytest.mark.slow
def test_a_checkpoint_that_the_shell_copies_is_no_download(project, out):
    (project / "disk").mkdir()
    save = f"{SAVERS['file']}os.replace(OUT + '/model', OUT + '/draft'); os.replace(OUT + '/draft', OUT + '/model')"
    project.write("p/t.py", f"{START}OUT = {out!r}{save}; print('value:', value)")
    project.write("p/job.sh", f'python t.py "$@"; cp {out}/model {out}/model.final')
    (project / "p/link").symlink_to(project / "disk")
    sweep(project, "--root=../runs", "-j1", "job.sh", cwd=project / "p")
    assert models(project) == [(value, texts * 2) for value, texts in OWN]


def test_a_program_that_python_starts_writes_as_python_would(project):
    project.write("model", "0")
    code = "import subprocess; open('new', 'w').write(str(x)); subprocess.run(['cp', 'new', 'model'])"
    project.write("t.py", f"{START}{code}; hostler.log(value=int(open('model').read()))")
    sweep(project, "t.py")
    assert (models(project), (project / "model").read_text()) == (OWN, "0")
    assert project.json("run", "t.py", "--x=4")["metrics"] == {"value": 4}


def test_links_and_new_databases_are_a_trials_own(project):
    code = """
    import sqlite3
    if os.path.exists("scores.db"):
        os.remove("scores.db")
    sqlite3.connect("scores.db").execute("create table scores(x)")
    open("weights", "w").write(str(x))
    if os.path.lexists("model"):
        os.remove("model")
    os.symlink(os.path.abspath("weights"), "model")
    hostler.log(value=x)
    """
    project.write("t.py", START + code)
    project.hostler("run", "--name=a", "t.py", "--x=9")
    sweep(project, "t.py")
    project.hostler("rerun", "a", "--x=8")
    assert (models(project), (project / "model").read_text()) == (OWN, "9")


NATIVE = """
    import ctypes
    c = ctypes.CDLL(None)
    c.fopen.restype = ctypes.c_void_p
    c.mkdir(OUT.encode(), 0o777)
    value = x + 100 * (c.access(f"{OUT}/model".encode(), 0) == 0)
    file = ctypes.c_void_p(c.fopen(f"{OUT}/model".encode(), b"w"))
    c.fwrite(f"{value}\\0".encode(), 1, len(str(value)) + 1, file), c.fclose(file)
    """


@pytest.mark.parametrize(("parallel", "is_absolute"), [(1, False), (3, False), (1, True)])
def test_so_are_those_that_write_in_native_code(project, tmp_path_factory, parallel, is_absolute):
    out = str(tmp_path_factory.mktemp("disk") / "out") if is_absolute else "out"
    made = "os.makedirs(OUT, exist_ok=True)" if is_absolute else ""
    project.write("t.py", f"{START}OUT = {out!r}; {made}{NATIVE}hostler.log(value=value)")
    sweep(project, f"-j{parallel}", "t.py")
    assert models(project) == OWN


def test_a_resumed_trial_goes_on_from_its_own_checkpoint(project):
    project.write(
        "t.py",
        START
        + """
    import time
    os.makedirs("out", exist_ok=True)
    value = int(open("out/model").read()) if "--resume" in sys.argv and os.path.exists("out/model") else x
    if x == 2 and "--resume" not in sys.argv:
        print("waits", flush=True)
        time.sleep(100)
    open("out/model", "w").write(str(value))
    hostler.log(value=value)
    """,
    )
    started = project.start("sweep", "--name=s", "--metric=value", "-j1", "--resume-args=--resume", "t.py", "x=1,2,3")
    log = project / "runs/s/0001/logs/worker-0.log"
    wait_for(lambda: log.exists() and "waits" in log.read_text())
    project.hostler("stop", "s")
    started.communicate()
    project.hostler("resume", "s")
    assert models(project) == OWN


@pytest.mark.slow
def test_libraries_that_save_in_native_code_are_redirected(project):
    project.write(
        "t.py",
        START
        + """
    import h5py, pandas, safetensors.torch, torch
    pandas.DataFrame({"x": [x]}).to_parquet("model.parquet")
    torch.save(torch.tensor(x), "model.pt")
    safetensors.torch.save_file({"x": torch.tensor([x])}, "model.safetensors")
    with h5py.File("model.h5", "w") as file:
        file["x"] = x
    with h5py.File("model.h5") as file:
        values = [torch.load("model.pt"), safetensors.torch.load_file("model.safetensors")["x"], file["x"][()]]
    assert pandas.read_parquet("model.parquet").x[0] == x
    hostler.log(value=sum(map(int, values)))
    """,
    )
    project.python("t.py", "--x=9")
    before = {path: path.read_bytes() for path in project.path.glob("model.*")}
    sweep(project, "-j2", "t.py")
    assert sorted(trial["value"] for trial in project.json("show", "s")["trials"]) == [3, 6, 9]
    assert len(project.json("show", "s/best")["outputs"]) == 4
    assert project.json("rerun", "s/best", "--x=5")["metrics"] == {"value": 15}
    assert {path: path.read_bytes() for path in project.path.glob("model.*")} == before


def test_a_trial_that_only_writes_another_trials_path_runs_once(project):
    project.write("t.py", START + "hostler.log(value=x)\n    open('model', 'w').write(str(x))")
    sweep(project, "t.py")
    assert (models(project), [len(project.events(f"s/000{n}", "attempt")) for n in range(3)]) == (OWN, [1, 1, 1])


def test_an_output_beside_the_project_outlives_an_update_that_began_before_it(project):
    code = """
        import os
        from hostler._core.files import hooks, isolated, working_copy

        spec, path = hooks.files.view.spec, os.path.dirname(hooks.files.view.top) + "/models/m.txt"
        updater = working_copy.WorkingCopy(hooks.unhooked(isolated.view_of, spec), spec["copy"])
        with open("../models/m.txt", "w") as file:
            file.write("new")
        assert hooks.unhooked(os.path.islink, updater.path + path)
        hooks.unhooked(lambda: updater._send_entry(path, os.lstat(updater.path + path)))
        print("loss: 1")
        """
    project.write("inner/old.py", "import os\ndef f(x): os.mkdir('../models'); open('../models/m.txt', 'w'); return x")
    project.hostler("sweep", "--trials=1", "old.py:f", "x=1,2", cwd=project / "inner")
    project.write("models/m.txt", "old")
    project.write("inner/t.py", code)
    project.write("inner/job.sh", "#!/bin/sh\npython t.py\n").chmod(0o755)
    project.hostler("sweep", "--name=a", "--metric=loss", "job.sh", "x=1,2", cwd=project / "inner")
    outputs = project.json("show", "a/0000", cwd=project / "inner")["outputs"]
    assert [Path(each).read_text() for each in outputs] == ["new"]
    assert (project / "models/m.txt").read_text() == "old"


def test_a_trial_that_runs_again_names_the_table_that_it_has_added_to(project):
    body = """
    print(x, file=open("table.csv", "a"), flush=True)
    start = int(open("model").read()) if os.path.exists("model") else 0
    hostler.log(value=start + x)
    open("model", "w").write(str(start + x))
    """
    project.write("train.py", START + body)
    said = project.hostler("sweep", "--name=s", "--metric=value", "train.py", "x=1,2").stderr
    assert "s/0001 runs again, and any lines that it has added to table.csv stay there" in said
    assert (project / "table.csv").read_text().split() == ["1", "2", "2"]
    assert [trial["value"] for trial in project.json("show", "s")["trials"]] == [1, 2]
