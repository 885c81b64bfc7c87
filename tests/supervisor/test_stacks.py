"""`show --stacks`."""

from support import wait_for

WAITING = """
    import os, pathlib, time

    def wait(name):
        pathlib.Path(f"waits-{os.environ['RANK']}").touch()
        while not os.path.exists(name):
            time.sleep(0.02)

    def in_the_loader():
        wait("go")

    def in_the_step():
        wait("go")

    (in_the_loader if os.environ["RANK"] == "1" else in_the_step)()
    """


def test_each_rank_is_shown_and_goes_on(project):
    project.write("t.py", WAITING)
    running = project.start("run", "--name=a", "-n3", "t.py")
    wait_for(lambda: len(list(project.path.glob("waits-*"))) == 3)
    stacks = project.json("show", "a", "--stacks")["a"]
    assert ["in_the_loader" in stacks[rank] for rank in "012"] == [False, True, False]
    text = project.hostler("show", "a", "--stacks").stdout
    assert text.count("in_the_loader") == 1
    assert "in_the_loader" in text.partition("rank 1, most recent call first")[2]
    (project / "go").touch()
    assert running.wait() == 0
    assert "no stacks" in project.refuses("show", "a", "--stacks")


def test_the_processes_of_a_command_in_a_sweep(project):
    project.write("t.py", WAITING + "print('score: 1')\n")
    project.write("job.sh", "RANK=0 python t.py & RANK=1 python t.py & wait\n")
    running = project.start("sweep", "--name=s", "--metric=score", "--trials=1", "./job.sh", "x=1,2")
    wait_for(lambda: len(list(project.path.glob("waits-*"))) == 2)
    text = project.hostler("show", "s", "--stacks").stdout
    assert text.startswith("s/0000:\n")
    assert "in_the_loader" in text.partition("RANK=1")[2].partition("below")[0]
    assert "in_the_step" in text.partition("RANK=0")[2].partition("below")[0]
    (project / "go").touch()
    assert running.wait() == 0
