"""A job that holds its devices until a test lets it go."""

from support import wait_for

HOLD = """
    import os, time, hostler
    from pathlib import Path

    def hold(x: int = 0, seconds: float = 100):
        name, began = os.environ["HOSTLER_RUN_NAME"].replace("/", "-"), time.monotonic()
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
        if hostler.context().is_chief:
            with open("started", "a") as file:
                print(name, gpus, file=file)
        while not Path(f"go-{name}").exists() and time.monotonic() - began < seconds:
            time.sleep(0.01)
        return x
    """


def submit(project, name, *options, seconds=100):
    project.hostler("run", "--queue", "--detach", "--name", name, *options, "jobs.py:hold", "--seconds", seconds)


def started(project):
    """Return each job's GPUs, in the order of starting."""
    lines = (project / "started").read_text().splitlines() if (project / "started").exists() else []
    return dict(line.partition(" ")[::2] for line in lines)


def gpus_of(project, name):
    """Wait until a job has started."""
    wait_for(lambda: name in started(project))
    return started(project)[name]


def finish(project, *names):
    for name in names:
        (project / f"go-{name}").touch()
    project.hostler("wait", *names)


def waiting(project, *options):
    return [each["run"] for each in project.json("queue", *options)["waiting"]]
