"""`hostler rerun`: the same result from the snapshot, whatever has become of the sources."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

import hostler

TRAIN = """
    import argparse, json, multiprocessing, os, random
    import hostler
    from net.layers import width

    if __name__ == "__main__":
        parser = argparse.ArgumentParser()
        parser.add_argument("--scale", type=float, action="append")
        scale = sum(parser.parse_args().scale)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            spawned = pool.apply(width)
        config, data = json.load(open("configs/base.json")), int(open("data/n.txt").read())
        hostler.log(step=0, value=scale * (width() + spawned + config["n"] + data), drawn=random.random())
        open("model.txt", "w").write(str(scale))
    """


@pytest.fixture
def sources(project):
    project.write("train.py", TRAIN)
    project.write("net/__init__.py", "")
    project.write("net/layers.py", "def width():\n    return 1\n")
    project.write("configs/base.json", '{"n": 10}')
    project.write("data/n.txt", "100")


def spoil(project):
    project.write("net/layers.py", "def width():\n    return -1000\n")
    project.write("configs/base.json", '{"n": -1000}')
    project.write("random.py", "raise SystemExit('a file of today')")


def test_a_seeded_run_is_the_same_after_edits_and_deletions(project, sources):
    first = project.json("run", "--name=a", "--seed=3", project / "train.py", "--scale", "2")["metrics"]
    assert first["value"] == 224
    (project / "model.txt").unlink()
    spoil(project)
    project.write("hostler.toml", "seed = 4\n")
    assert project.json("rerun", "--name=b", "a")["metrics"] == first
    assert "do not differ" in project.hostler("diff", "a", "b").stdout
    for name in ("net", "configs"):
        shutil.rmtree(project / name)
    (project / "train.py").unlink()
    project.hostler("rm", "a")
    again = project.json("rerun", "--name=c", "b", "--scale=3")["metrics"]
    assert again == {"value": 336, "drawn": first["drawn"]}
    assert project.json("rerun", "--name=d", "--seed=5", "c")["metrics"]["drawn"] != first["drawn"]
    assert not (project / "model.txt").exists()

    project.hostler("rerun", "--dry-run", "b")
    assert "in use" in project.refuses("rerun", "--name=b", "b")
    project.hostler("rm", "b", "c", "d")
    assert not list(project.path.rglob("model.txt"))
    assert (project / "data/n.txt").read_text() == "100"


def test_a_shell_script_starts_the_old_code_with_its_modes(project, sources):
    project.write("job.sh", '#!/bin/sh\ncd "$(dirname "$0")" && exec bin/train "$@"\n').chmod(0o755)
    project.write("bin/train", '#!/bin/sh\nexec python train.py "$@"\n').chmod(0o755)
    project.hostler("run", "--name=a", "./job.sh", "--scale=1")
    spoil(project)
    shutil.rmtree(project / "bin")
    assert project.json("rerun", "a")["metrics"]["value"] == 112


@pytest.mark.slow
@pytest.mark.parametrize("style", ["path", "hook"])
def test_an_editable_install_gives_way_to_the_snapshot(project, tmp_path_factory, style):
    """Setuptools installs a `src` layout as a path, and a flat one as an import hook."""
    environment = tmp_path_factory.mktemp("venv")
    venv.create(environment)
    site = next(environment.glob("lib/*/site-packages"))
    (site / "ours.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
    package = "src/net" if style == "path" else "net"
    project.write(f"{package}/__init__.py", "WIDTH = 1\n")
    if style == "path":
        (site / "__editable__.net.pth").write_text(f"{project / 'src'}\n")
    else:
        from setuptools.command.editable_wheel import _finder_template

        (site / "__editable___net_finder.py").write_text(_finder_template("net", {"net": str(project / "net")}, {}))
        (site / "__editable__.net.pth").write_text("import __editable___net_finder as f; f.install()\n")
    project.write("scripts/train.py", "import net\ndef fit():\n    return net.WIDTH\n")

    def result(*words):
        options = {"program": environment / "bin/python", "cwd": project / "scripts"}
        return json.loads(project.hostler("-m", "hostler", words[0], "--json", *words[1:], **options).stdout)["result"]

    assert result("run", "--name=a", "train.py:fit") == 1
    project.write(f"{package}/__init__.py", "WIDTH = 22\n")
    assert (result("run", "train.py:fit"), result("rerun", "a")) == (22, 1)
    shutil.rmtree(project / package.partition("/")[0])
    assert result("rerun", "a") == 1


@pytest.mark.slow
def test_a_trial_is_run_alone_and_changed_packages_are_named(project, sources):
    (project / ".packages/extra-1.0.dist-info").mkdir(parents=True)
    project.env["PYTHONPATH"] = str(project / ".packages")
    project.hostler("sweep", "--name=s", "--seeds=2", "--metric=value", "train.py", "scale=2,1")
    best = project.json("show", "s/best")["metrics"]
    spoil(project)
    (project / ".packages/extra-1.0.dist-info").rename(project / ".packages/extra-2.0.dist-info")
    done = project.hostler("rerun", "--json", "s/best")
    assert json.loads(done.stdout)["metrics"] == best
    assert "packages have changed since: extra 1.0 -> 2.0\n" in done.stderr
    assert "s/best" in project.refuses("rerun", "s")


def test_a_config_among_the_new_arguments_is_todays(project):
    project.write("t.py", "import sys, hostler\nhostler.log(step=0, text=open(sys.argv[2]).read())")
    project.write("c.yaml", "old")
    project.hostler("run", "--name=a", "t.py", "--config", project / "c.yaml")
    project.write("c.yaml", "new")
    assert project.json("rerun", "--name=b", "a", "--config", "c.yaml")["metrics"] == {"text": "new"}
    assert project.json("rerun", "a")["metrics"] == {"text": "old"}
    assert [each["path"] for each in project.json("diff", "a", "b")["configs"]] == ["c.yaml"]


def test_a_python_call_with_the_checkpoint_that_it_started_from(project):
    project.write("net.py", "def width():\n    return 1\n")
    project.write(
        "main.py",
        """
        import hostler, net

        def fit(add: int):
            total = (hostler.restore() or 0) + add * net.width()
            hostler.checkpoint(total, 1)
            return total

        hostler.run(fit, {"add": 10}, name="first")
        hostler.run(fit, {"add": 5}, name="second", init_from="@last", tag="mine")
        """,
    )
    project.python("main.py")
    assert hostler.Run(project / "runs/second").tags == ["mine"]
    project.write("net.py", "def width():\n    return 1000\n")
    project.hostler("rm", "first")
    assert project.json("rerun", "second")["result"] == 15
    assert project.json("rerun", "second", "--add=6")["result"] == 16


RESUMING = """
    import json, os, sys, hostler

    folder, lr = sys.argv[2], float(sys.argv[4])
    os.makedirs(folder, exist_ok=True)
    for path in (f"{folder}/state.json", "model.pt"):
        state = json.load(open(path)) if os.path.exists(path) else lr
        json.dump(state, open(path, "w"))
        hostler.log({os.path.basename(path): state})
    """


@pytest.mark.slow
@pytest.mark.parametrize("place", ["relative", "absolute", "elsewhere"])
def test_the_first_runs_outputs_are_neither_resumed_from_nor_overwritten(project, tmp_path_factory, place):
    output = {"relative": "out/a", "absolute": project / "out", "elsewhere": tmp_path_factory.mktemp("out")}[place]
    project.write("t.py", RESUMING)
    project.hostler("run", "--name=a", "t.py", "--output_dir", output, "--lr", "1")
    for name, lr, new in (("a", 2, "b"), ("b", 3, "c")):
        assert project.json("rerun", f"--name={new}", name, "--lr", lr)["metrics"] == {"state.json": lr, "model.pt": lr}
    assert (project / output / "state.json").read_text() == (project / "model.pt").read_text() == "1.0"
    assert project.json("rerun", "--link=model.pt", "a", "--lr", 4)["metrics"] == {"state.json": 4, "model.pt": 1}


@pytest.mark.slow
@pytest.mark.parametrize("output", ["runs/exp1", "data/model", ".saved"])
def test_nor_are_those_in_a_folder_that_only_the_code_names(project, output):
    project.write("data/input.txt", "")
    project.write("t.py", RESUMING.replace("sys.argv[2]", repr(output)) + "open('data/input.txt')  # Reads (it).")
    (project / "circle").symlink_to("circle")
    project.hostler("run", "--name=a", "t.py", "--x", "y", "--lr", "1")
    assert project.json("rerun", "a", "--lr", "2")["metrics"]["state.json"] == 2
    assert (project / output / "state.json").read_text() == "1.0"


@pytest.mark.slow
def test_code_beside_the_working_folder_is_the_first_runs_unless_it_is_linked(project):
    subprocess.run(["git", "init", "-q"], cwd=project.path, check=True)
    project.write("common/shared.py", "N = 1\n")
    project.write(
        "work/t.py", "import sys, hostler\nsys.path.append('../common')\nhostler.log(n=__import__('shared').N)"
    )
    project.write("work/job.sh", 'cd "$(git rev-parse --show-toplevel)/work" && python t.py\n')
    inside = {"cwd": project / "work"}
    project.hostler("run", "--name=a", "./job.sh", **inside)
    project.hostler("run", "--name=b", "sh", "-c", f"cd {project / 'work'} && python t.py", **inside)
    project.write("work/t.py", "raise SystemExit('the code of today')")
    assert [project.json("rerun", name, **inside)["metrics"] for name in "ab"] == [{"n": 1}] * 2
    assert "would not reach" in project.refuses("rerun", "b", "--lr=2", **inside)
    project.write("common/shared.py", "N = 22\n")
    assert project.json("rerun", "a", **inside)["metrics"] == {"n": 1}
    assert project.json("rerun", "--link=../common/shared.py", "a", **inside)["metrics"] == {"n": 22}


def test_what_has_no_snapshot_is_refused(project):
    project.write("alone.py", "import hostler\nhostler.log(step=0, x=1)")
    subprocess.run([sys.executable, "alone.py"], cwd=project.path, check=True)
    assert "no copy of its code" in project.refuses("rerun", "@last")
    project.hostler("run", "--name=a", "alone.py")
    shutil.rmtree(project / "runs/a/code")
    assert "is missing" in project.refuses("rerun", "a")
