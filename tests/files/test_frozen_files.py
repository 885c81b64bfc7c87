"""Every attempt runs the project as it was at the command, however a file is read."""

import os
import shutil
import stat
import subprocess

import pytest

from support import wait_for

WAIT = """
    import os, sys, time
    open("../waits", "w").close()
    while not os.path.exists("../go"):
        time.sleep(0.01)
    """
READS = {
    "import": "import pkg.value; print(pkg.value.TEXT)",
    "import by name": "print(__import__('pkg.va' + 'lue', fromlist=['_']).TEXT)",
    "exec": "exec(open('pkg/value.py').read()); print(TEXT)",
    "runpy": "import runpy; print(runpy.run_path('pkg/value.py')['TEXT'])",
    "pathlib": "import pathlib; print(pathlib.Path(__file__).with_name('chat.jinja').read_text())",
    "descriptor": "print(os.read(os.open('chat.jinja', os.O_RDONLY), 99).decode())",
    "link": "print(open('current').read())",
    "glob": "import glob; print(*(open(name).read() for name in glob.glob('*.jinja')))",
    "walk": "print(*(open(f'{top}/{name}').read() for top, _, names in os.walk('deep') for name in names))",
    "copy": "import shutil; shutil.copytree('deep', 'copied'); print(open('copied/er/a.txt').read())",
    "python": "import subprocess; subprocess.run([sys.executable, 'pkg/show.py'], check=True)",
    "isolated python": "import subprocess; subprocess.run([sys.executable, '-I', 'pkg/show.py'], check=True)",
    "spawn": "import subprocess; subprocess.run([sys.executable, '-m', 'pkg.show'], check=True, env=dict(os.environ))",
    "program": "import subprocess; subprocess.run(['cat', 'chat.jinja'], check=True); print()",
    "shell": "os.system('cat chat.jinja; echo')",
    "script": "import subprocess; subprocess.run(['./inner.sh'], check=True)",
}


def fill(project, text):
    project.write("p/pkg/__init__.py", "")
    project.write("p/pkg/value.py", f"TEXT = {text!r}\n")
    project.write("p/pkg/show.py", f"print({text!r}[:2] + open('chat.jinja').read()[2:])\n")
    project.write("p/chat.jinja", text)
    project.write("p/deep/er/a.txt", text)
    project.write("p/env.sh", f"TEXT={text}\n")
    project.write("p/inner.sh", '#!/bin/sh\n. ./env.sh\necho "$TEXT"\n').chmod(0o755)
    project.write(f"p/{text}.txt", text)
    (project / "p/current").unlink(missing_ok=True)
    (project / "p/current").symlink_to(f"{text}.txt")


def edit(project):
    fill(project, "new")
    project.write("p/added.jinja", "new")


def delete(project):
    for path in (project / "p").iterdir():
        if path.name != "runs":
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def finish(project, change, *command):
    started = project.start("run", "--name=a", *command, cwd=project / "p")
    wait_for(lambda: (project / "waits").exists() or started.poll() is not None)
    change(project)
    (project / "go").touch()
    out, err = started.communicate(timeout=60)
    assert started.returncode == 0, err
    return out.split()


@pytest.mark.parametrize("change", [edit, delete])
def test_a_run_in_the_foreground_reads_none_of_the_edits(project, change):
    fill(project, "old")
    project.write("p/t.py", WAIT + "".join(f"{line}; sys.stdout.flush()\n    " for line in READS.values()))
    assert dict(zip(READS, finish(project, change, "t.py"), strict=True)) == dict.fromkeys(READS, "old")


@pytest.mark.parametrize("change", [edit, delete])
def test_nor_does_a_shell_script_and_its_outputs_end_where_they_would(project, change):
    fill(project, "old")
    project.write("data/large.bin", "x" * 2_000_000)
    script = f"""
        #!/bin/sh
        set -e
        mkdir out; echo first > out/a; touch ../waits
        until [ -e ../go ]; do sleep 0.02; done
        ./inner.sh; cat chat.jinja; echo; python pkg/show.py; cd {project.path}/p; cat current; echo
        mkdir -p out; mv out/a out/b || echo first > out/b; ln -s b out/latest; wc -c < ../data/large.bin > out/size
        """
    project.write("p/job.sh", script)
    assert finish(project, change, "job.sh") == ["old"] * 4
    out = {path.name: path.read_text() for path in (project / "p/out").iterdir()}
    assert out == {"b": "first\n", "latest": "first\n", "size": "2000000\n"}
    assert (project / "p/out/latest").is_symlink()
    assert not list((project / "p/runs/a").glob(".hostler-work*"))
    assert change is delete or (project / "p/chat.jinja").read_text() == "new"


def test_a_restart_runs_the_same_code_and_a_resume_names_what_is_new(project):
    project.write("net.py", "N = 1\n")
    project.write(
        "t.py",
        """
        import hostler, net, subprocess
        print("N is", net.N)
        if hostler.context().restarts < 2:
            subprocess.run(["sed", "-i", "s/1/2/", "../" + open("place").read() + "/net.py"], cwd="/tmp", check=False)
            raise SystemExit(1)
        """.replace('"../" + ', ""),
    )
    project.write("place", "/proc/self/root" + str(project.path))  # An editor, which no view knows of.
    notes = project.write("notes.txt", "")
    assert project.hostler("run", "--name=a", "--restarts=1", "t.py", status=1).stdout == "N is 1\n" * 2
    notes.unlink()
    resumed = project.hostler("resume", "a")
    assert resumed.stdout == "N is 2\n"
    assert "today's net.py\n" in resumed.stderr and "goes on without notes.txt" in resumed.stderr


def test_what_a_run_has_written_is_read_as_it_is(project):
    for name in ("best.yaml", "own.txt", "by_shell.txt", "gone.txt"):
        project.write(name, "old")
    project.write("tune.py", WAIT.replace("../", "") + "open('best.yaml', 'w').write('tuned')")
    project.write(
        "t.py",
        """
        import os, sys
        open("own.txt", "w").write("mine")
        os.system("printf shell > by_shell.txt")
        os.remove("gone.txt")
        print(*(open(name).read() for name in (sys.argv[1], "own.txt", "by_shell.txt")), os.path.exists("gone.txt"))
        """,
    )
    project.hostler("run", "--name=tune", "--detach", "tune.py")
    project.hostler("run", "--name=a", "--detach", "--after=tune", "t.py", "best.yaml")
    (project / "go").touch()
    project.hostler("wait", "a")
    assert project.hostler("logs", "a").stdout == "tuned mine shell False\n"
    assert project.hostler("rerun", "a").stdout == "tuned mine shell False\n"


def test_a_shell_and_its_python_find_all_of_a_large_folder(project):
    project.write("data/README.md", "")
    for number in range(1200):
        project.write(f"data/train/{number % 3}/{number}.jpg", "")
    project.write("t.py", "import os, pathlib; print(len(list(pathlib.Path('data').rglob('*.jpg'))))")
    project.write("job.sh", "find data -type f -name '*.jpg' | wc -l; find data/train -type f | wc -l; python t.py")
    project.hostler("run", "--name=a", "--include=data/README.md", "job.sh")
    assert project.hostler("rerun", "a").stdout.split() == project.hostler("logs", "a").stdout.split() == ["1200"] * 3


def test_an_error_reads_as_under_plain_python(project):
    project.write("t.py", "open('missing.txt')")
    assert project.python("t.py", status=1).stderr in project.hostler("run", "t.py", status=1).stderr


def test_a_link_is_live(project):
    fill(project, "old")
    project.write("p/t.py", WAIT + "print(open('chat.jinja').read(), open('deep/er/a.txt').read())")
    project.write("p/hostler.toml", 'link = ["deep"]\n')
    assert finish(project, edit, "t.py") == ["old", "new"]
    assert not (project / "p/runs/a/code/deep").exists()


def git(project, *words, cwd="."):
    options = ["-c", "user.name=t", "-c", "user.email=t@example.com", "-c", "protocol.file.allow=always"]
    return subprocess.run(["git", *options, *words], cwd=project / cwd, check=True, capture_output=True, text=True)


def in_snapshot(project, name):
    code = project / name / "code"
    return {str(path.relative_to(code)) for path in code.rglob("*") if path.is_symlink() or path.is_file()}


def test_the_snapshot_is_what_git_would_commit_and_what_the_code_names(project):
    project.write("lib/inner.py", "")
    git(project, "init", "-q", cwd="lib"), git(project, "add", ".", cwd="lib"), git(project, "commit", "-m.", cwd="lib")
    tracked = {
        ".gitignore": "data/\nkeys.py\n*.local\n",
        "conf/data/a.yaml": "",
        "big.bin": "x" * 2_000_000,
        ".root": "",
    }
    for name, text in tracked.items():
        project.write(f"p/{name}", text)
    git(project, "init", "-q", cwd="p"), git(project, "add", "-f", ".", cwd="p")
    git(project, "submodule", "add", "../lib", "sub", cwd="p")
    project.write("p/work/t.py", "import keys, sys; open(sys.argv[1])")
    project.write("p/work/runs/mine.txt", "")
    taken = ["work/keys.py", "work/a.local", "new/kernel.cu", "data/extra.txt"]
    for name in (*taken, "work/b.local", "data/set.txt", ".env", "new/.hidden", "secrets.yaml", "venv/pyvenv.cfg"):
        project.write(f"p/{name}", "")
    project.write("p/new/large.bin", "x" * 2_000_000)
    for number in range(1001):
        project.write(f"p/images/{number % 7}/{number}.jpg", "")
    project.hostler("run", "--name=a", "--include=../data/extra.txt", "t.py", "a.local", cwd=project / "p/work")
    assert in_snapshot(project, "p/work/runs/a") == {*tracked, *taken, ".gitmodules", "sub/inner.py", "work/t.py"}
    for name in ("work/keys.py", "work/a.local", "data/extra.txt"):
        assert stat.S_IMODE((project / "p/work/runs/a/code" / name).stat().st_mode) == 0o600
    assert "keys.py" not in git(project, "add", "-A", "--dry-run", cwd="p").stdout

    project.write("p/work/keys.py", "KEY = 'hunter2'")
    project.hostler("run", "--name=b", "t.py", "a.local", cwd=project / "p/work")
    shown = project.hostler("diff", "a", "b", cwd=project / "p/work").stdout
    assert "keys.py differ" in shown
    assert "hunter2" not in shown


def test_without_git_the_ignore_files_are_read_as_git_would(project):
    kept = ["train.py", "pkg/keep_gen.py", "pkg/conf/model/large/a.yaml", "notes/x.csv"]
    for name in [*kept, "env/pyvenv.cfg", "env/lib/a.py", "build/b.py", "pkg/a_gen.py", "old/run.json", "old/lock"]:
        project.write(name, "")
    for number in range(1100):
        project.write(f"data/{number % 30}/{number}.jpg", "")
    (project / ".gitignore").write_bytes(b"\xef\xbb\xbfbuild/\r\n\r\n!\r\n*_gen.py\r\n")
    project.write("pkg/.gitignore", "!keep_gen.py")
    (project / "loop").symlink_to(project.path)
    project.hostler("run", "--name=a", "train.py")
    assert in_snapshot(project, "runs/a") == {*kept, "loop"}


def test_equal_files_are_stored_once_and_go_with_their_last_run(project):
    project.write("t.py", "print(open('a.txt').read())")
    project.write("a.txt", "text")
    for name in "ab":
        project.hostler("run", f"--name={name}", "t.py")
    assert (project / "runs/a/code/a.txt").samefile(project / "runs/b/code/a.txt")
    (project / "runs/a/code/a.txt").write_text("spoilt")
    project.hostler("run", "--name=c", "t.py")
    assert (project / "runs/c/code/a.txt").read_text() == "text"
    project.hostler("rm", "a", "b", "c")
    assert not [path for path in (project / "runs/.snapshots").iterdir() if "-" in path.name]


def test_a_program_that_saves_its_own_code_leaves_the_snapshot_alone(project):
    project.write("src/net.py", "N = 1")
    project.write(
        "t.py",
        """
        import hostler, shutil
        shutil.copytree("src", code := hostler.context().run_dir / "code")
        (code / "t.py").write_text("mine")
        print((code / "net.py").read_text())
        """,
    )
    assert project.hostler("run", "--name=a", "t.py").stdout == "N = 1\n"
    assert (project / "runs/a/code/t.py").read_text() == (project / "t.py").read_text()
    assert (project / "runs/a/code.from-program/t.py").read_text() == "mine"


def test_a_home_folder_is_no_project(project):
    project.write("t.py", "import net")
    project.write("net.py", "")
    project.write("taxes.txt", "")
    project.hostler("run", "--name=a", "t.py", env={"HOME": str(project.path)})
    assert in_snapshot(project, "runs/a") == {"t.py", "net.py"}


def test_a_module_that_is_imported_late_from_elsewhere_is_frozen_too(project):
    project.write("on_path/one.py", "N = 1")
    project.write("appended/two.py", "N = 2")
    project.write(
        "p/t.py", "import sys; sys.path.append('../appended'); print(__import__('one').N, __import__('two').N)"
    )
    options = {"cwd": project / "p", "env": {"PYTHONPATH": str(project / "on_path")}}
    project.hostler("run", "--name=a", "t.py", **options)
    project.write("on_path/one.py", "N = 10")
    project.write("appended/two.py", "N = 20")
    assert project.hostler("rerun", "a", **options).stdout == "1 2\n"
    assert project.hostler("run", "--name=b", "t.py", **options).stdout == "10 20\n"
    assert "+N = 10" in project.hostler("diff", "a", "b", **options).stdout


@pytest.mark.slow
def test_a_file_beyond_the_limits_fails_the_run_only_if_it_has_changed(project):
    for number in range(20_100):
        os.makedirs(folder := project / f"p/z{number // 900:02}", exist_ok=True)
        (folder / f"{number}.txt").touch()
    project.write("p/t.py", WAIT + "open('z22/20098.txt'); print('read'); open('z22/20099.txt')")
    started = project.start("run", "t.py", cwd=project / "p")
    wait_for((project / "waits").exists)
    project.write("p/z22/20099.txt", "edited")
    (project / "go").touch()
    out, err = started.communicate(timeout=60)
    assert (started.returncode, out) == (2, "read\n")
    assert "z22/20099.txt has changed" in err.splitlines()[-1]


def test_an_edit_during_another_runs_shell_job_is_not_that_jobs_output(project):
    project.write("p/.gitignore", "local_settings.py\n")
    project.write("p/local_settings.py", "N = 1")
    project.write("p/t.py", "import local_settings; print(local_settings.N)")
    here = {"cwd": project / "p"}
    subprocess.run(["git", "init", "-q"], check=True, **here)
    waiting = f"echo waits; until [ -e {project / 'go.lock'} ]; do sleep 0.01; done"
    first = project.start("run", "--name=a", "sh", "-c", waiting, **here)
    assert first.stdout.readline() == "waits\n"
    project.hostler("run", "--name=b", "--detach", "--after=a", "t.py", **here)
    project.write("p/local_settings.py", "N = 5")
    (project / "go.lock").touch()
    project.hostler("wait", "b", **here)
    assert project.hostler("logs", "b", **here).stdout == "1\n"
    first.communicate(timeout=60)
