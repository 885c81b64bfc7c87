"""A database keeps every row, whichever programs, trials and runs open it at a time."""

import sqlite3
from contextlib import closing

import pytest

from support import require, wait_for

# Within one connection, it adds a row, waits in the middle of its second transaction, and adds a third row.
WRITER = """\
    #!/bin/sh
    x=${1#*=}
    sqlite3 -bail results.db <<END
    .timeout 30000
    pragma journal_mode = $MODE;
    create table if not exists rows(x, padding);
    insert into rows values($x, zeroblob(9000));
    begin; insert into rows values($x, zeroblob(9000));
    .shell touch began-$x; while [ -e $SIGNALS/hold-$x ]; do sleep 0.02; done
    commit; insert into rows values($x, zeroblob(9000));
    END
    echo "value: $x"
    """


@pytest.fixture(params=["delete", "wal"])
def signals(project, request, tmp_path_factory):
    require("sqlite3")
    project.write("write.sh", WRITER).chmod(0o755)
    project.env.update(MODE=request.param, SIGNALS=str(folder := tmp_path_factory.mktemp("cache")))
    return folder


def rows_in(path):
    with closing(sqlite3.connect(f"file:{path}?mode=rw", uri=True)) as database:
        assert database.execute("pragma integrity_check").fetchall() == [("ok",)]
        return dict(database.execute("select x, count(*) from rows group by x"))


def start_held(project, signals, *words):
    (signals / "hold-1").touch()
    started = project.start(*words)
    wait_for((project / "began-1").exists)
    return started


def test_trials_that_begin_while_the_first_is_writing_lose_nothing(project, signals):
    words = "sweep", "--name=s", "-j2", "--metric=value", "./write.sh", "x=1,2,3,4"
    sweep = start_held(project, signals, *words)
    wait_for(lambda: project.events("s/0003", "ended"))
    (signals / "hold-1").unlink()
    assert "several trials have made results.db" in sweep.communicate()[1] and sweep.returncode == 0
    assert rows_in(project / "results.db") == {2: 3, 3: 3, 4: 3}
    assert rows_in(project / "runs/s/0000/project-outputs/results.db") == {1: 3}


def test_trials_share_one_that_is_there(project, signals):
    project.hostler("run", "./write.sh", "x=9")
    project.hostler("sweep", "-j3", "--metric=value", "./write.sh", "x=1,2,3,4")
    assert rows_in(project / "results.db") == {1: 3, 2: 3, 3: 3, 4: 3, 9: 3}
    assert not list(project.path.glob("runs/*/*/project-outputs/results.db"))


def test_a_run_does_not_replace_one_that_another_has_made_meanwhile(project, signals):
    first = start_held(project, signals, "run", "--name=a", "./write.sh", "x=1")
    assert not list(project.path.glob("results.db*"))
    project.hostler("run", "--name=b", "./write.sh", "x=2")
    (signals / "hold-1").unlink()
    assert "results.db was made by another program meanwhile" in first.communicate()[1]
    own = project / "runs/a/project-outputs/results.db"
    assert (rows_in(project / "results.db"), rows_in(own)) == ({2: 3}, {1: 3})
    assert str(own) in project.json("show", "a")["outputs"]


def test_the_journal_of_another_database_of_its_name_does_not_reach_a_program(project, signals):
    project.write(
        "write.sh",
        WRITER.replace("commit;", "commit;\n    .shell touch paused; while [ ! -e go ]; do sleep 0.02; done\n    "),
    )
    first = start_held(project, signals, "run", "--name=a", "./write.sh", "x=1")
    (signals / "hold-1").unlink()
    wait_for((project / "paused").exists)
    with closing(sqlite3.connect(project / "results.db")) as database:
        database.execute("create table rows(x)")
        database.execute("insert into rows values(2)")  # Its transaction stays open.
        project.write("go", "")
        first.communicate()
    assert first.returncode == 0 and rows_in(project / "runs/a/project-outputs/results.db") == {1: 3}


def test_a_killed_programs_journal_stays_with_its_database(project, signals):
    project.write("write.sh", WRITER.replace("commit;", ".shell kill -9 \\$PPID\n    commit;"))
    first = start_held(project, signals, "run", "--name=a", "./write.sh", "x=1")
    with closing(sqlite3.connect(project / "results.db")) as database, database:
        database.execute("create table rows as select 2 as x")
    (signals / "hold-1").unlink()
    first.communicate()
    assert [path.name for path in project.path.glob("results.db*")] == ["results.db"]
    assert (rows_in(project / "results.db"), rows_in(project / "runs/a/project-outputs/results.db")) == ({2: 1}, {1: 1})


@pytest.mark.parametrize(("command", "name"), [("run", "results.db"), ("run", "store"), ("sweep", "store")])
def test_python_and_the_programs_that_it_starts_use_one_database(project, signals, command, name):
    path = name_it(project, name)
    project.write(
        "train.py",
        f"""
        import sqlite3, subprocess, sys
        subprocess.run(["./write.sh", sys.argv[-1]], check=True)
        database = sqlite3.connect("{name}", isolation_level=None)
        for x in (2, 3):
            database.execute("insert into rows values(9, 0)")
            subprocess.run(["./write.sh", f"x={{x}}"], check=True)
        print("rows:", database.execute("select count(*) from rows").fetchone()[0])
        """,
    )
    if command == "run":
        assert project.hostler("run", "train.py", "x=1").stdout.endswith("rows: 11\n")
    else:
        assert project.json("sweep", "--metric=rows", "train.py", "x=choice(1)")["trials"][0]["value"] == 11
    assert rows_in(path) == {1: 3, 2: 3, 3: 3, 9: 2}


def adding_a_row(database):
    """Return a script that opens the database which this Python expression names."""
    return f"""
    import sqlite3, sys
    database = sqlite3.connect({database}, isolation_level=None, timeout=30)
    database.execute("insert into rows values(?, 0)", [int(sys.argv[-1].partition("=")[2])])
    print("value:", database.execute("select count(*) from rows where x = 9").fetchone()[0])
    """


def make_database(path, padding=0):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("create table rows as select 9 as x, zeroblob(?) as padding", [padding])


@pytest.mark.parametrize(("name", "padding"), [("results.db", 0), ("results.db", 2**21), ("results", 2**21)])
def test_python_trials_share_a_database_that_is_there(project, name, padding):
    make_database(project / name, padding)
    project.write("train.py", adding_a_row(repr(name)))
    trials = project.json("sweep", "--name=s", "-j2", "--metric=value", "train.py", "x=1,2,3,4")["trials"]
    project.hostler("rerun", "s/0000")
    assert [trial["value"] for trial in trials] == [1] * 4
    assert rows_in(project / name) == {1: 2, 2: 1, 3: 1, 4: 1, 9: 1}


def test_each_trial_gets_all_of_a_database_that_counts_as_a_file_of_the_snapshot(project):
    make_database(project / "results")
    project.write("train.py", adding_a_row("'results'"))
    project.hostler("sweep", "--name=s", "-j2", "--metric=value", "train.py", "x=1,2,3,4")
    own = [rows_in(project / f"runs/s/000{number}/project-outputs/results") for number in range(4)]
    assert (rows_in(project / "results"), own) == ({9: 1}, [{x: 1, 9: 1} for x in (1, 2, 3, 4)])


@pytest.mark.parametrize("name", ["results.db", "results"])
def test_a_run_that_has_waited_adds_to_the_database_and_not_to_its_snapshot(project, name, tmp_path_factory):
    make_database(project / name)
    project.write("train.py", adding_a_row("sys.argv[1]"))
    go = tmp_path_factory.mktemp("cache") / "go"
    project.write("first.py", f"import os, time\nwhile not os.path.exists({str(go)!r}): time.sleep(0.02)")
    project.hostler("run", "--detach", "--name=first", "first.py")
    project.hostler("run", "--detach", "--name=a", "--after=first", "train.py", name, "x=1")
    project.python("train.py", name, "x=2")
    go.touch()
    project.hostler("wait", "a")
    assert (rows_in(project / name), rows_in(project / "runs/a/code" / name)) == ({1: 1, 2: 1, 9: 1}, {9: 1})


def name_it(project, name):
    project.write("write.sh", WRITER.replace("results.db", name))
    return project / name


@pytest.mark.parametrize("padding", [0, 2**21])
def test_two_runs_share_one_of_any_name(project, signals, padding):
    make_database(path := name_it(project, "store"), padding)
    project.write("job.sh", "touch began-1; while [ ! -e go ]; do sleep 0.02; done; ./write.sh $1; python copy_it.py")
    project.write("copy_it.py", "import shutil; shutil.copy('store', 'backup')")
    first = start_held(project, signals, "run", "job.sh", "x=3")
    project.hostler("run", "./write.sh", "x=2")
    project.write("go", "")
    first.communicate()
    assert rows_in(path) == rows_in(project / "backup") == {2: 3, 3: 3, 9: 1}


@pytest.mark.slow
def test_two_runs_that_create_one_of_any_name_each_keep_theirs(project, signals):
    path = name_it(project, "store")
    # It is seen while it is still an empty file.
    project.write("job.sh", ": > store; while [ ! -e go ]; do sleep 0.02; done; ./write.sh x=1")
    (signals / "hold-1").touch()
    first = project.start("run", "--name=a", "job.sh")
    wait_for(path.exists)
    project.write("go", "")
    wait_for(lambda: (project / "began-1").exists() and not path.exists())
    project.hostler("run", "./write.sh", "x=2")
    (signals / "hold-1").unlink()
    assert "store was made by another program meanwhile" in first.communicate()[1]
    assert (rows_in(path), rows_in(project / "runs/a/project-outputs/store")) == ({2: 3}, {1: 3})


@pytest.mark.slow
def test_a_query_while_it_is_being_made_does_not_take_its_place(project, signals):
    first = start_held(project, signals, "run", "./write.sh", "x=1")
    with closing(sqlite3.connect(project / "results.db")) as database:
        assert database.execute("select * from sqlite_master").fetchall() == []
        (signals / "hold-1").unlink()
        assert "note:" not in first.communicate()[1]
        assert database.execute("select count(*) from rows").fetchall() == [(3,)]
    assert rows_in(project / "results.db") == {1: 3}


@pytest.mark.slow
def test_a_run_goes_on_with_the_database_that_it_has_kept_apart(project, signals):
    project.write("a.py", "import subprocess\nfor x in 1, 3: subprocess.run(['./write.sh', f'x={x}'], check=True)")
    first = start_held(project, signals, "run", "--name=a", "a.py")
    project.hostler("run", "./write.sh", "x=2")
    (signals / "hold-1").unlink()
    first.communicate()
    own = project / "runs/a/project-outputs/results.db"
    assert (rows_in(project / "results.db"), rows_in(own)) == ({2: 3}, {1: 3, 3: 3})


def test_a_trials_rows_that_are_only_in_the_journal_stay_with_its_database(project):
    require("sqlite3")
    with closing(sqlite3.connect(project / "store")) as database:
        database.executescript("pragma journal_mode = wal; create table rows(x)")
    project.write("job.sh", "sqlite3 store \"insert into rows values(${1#*=})\" '.shell kill -9 $PPID'; echo value: 1")
    project.hostler("sweep", "--name=s", "--metric=value", "job.sh", "x=1,2")
    assert [rows_in(project / f"runs/s/000{n}/project-outputs/store") for n in (0, 1)] == [{1: 1}, {2: 1}]
