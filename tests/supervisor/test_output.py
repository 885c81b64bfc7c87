import os
import subprocess

import pexpect
import pyte
from hypothesis import given
from hypothesis import strategies as st

from hostler._core.supervisor.output import Output
from support import HOSTLER, wait_for


def on_terminal(project, *words):
    return pexpect.spawn(HOSTLER, list(words), cwd=project.path, env=project.env, dimensions=(24, 80), timeout=60)


def screen_of(data):
    screen = pyte.Screen(80, 24)
    pyte.ByteStream(screen).feed(data)
    return [line.rstrip() for line in screen.display if line.strip()]


def test_no_line_is_lost_or_torn_at_full_speed(project):
    project.write(
        "a.py",
        """
        import os, sys
        rank = os.environ["RANK"]
        for stream in (1, 2):
            data = "".join(f"{rank} {i} {rank * (300_000 if i == 7 else i % 90)}\\n" for i in range(20_000)).encode()
            for start in range(0, len(data), 1013):
                os.write(stream, data[start : start + 1013])
        sys.stdout.write("no newline")
        """,
    )
    done = project.hostler("run", "--name", "a", "-n", "3", "a.py")
    for rank in "012":
        lines = [f"{rank} {i} {rank * (300_000 if i == 7 else i % 90)}" for i in range(20_000)]
        for text, more in ((done.stdout, ["no newline"]), (done.stderr, [])):
            assert [line[4:] for line in text.splitlines() if line.startswith(f"[{rank}] ")] == lines + more
        log = (project / f"runs/a/logs/worker-{rank}.log").read_text().splitlines()
        assert sorted(log) == sorted([*lines, *lines, "no newline"])


class Recorder:
    data = b""

    def write(self, stream, data):
        self.data += data

    def show_unfinished(self, rank, stream, line):
        pass


@given(st.lists(st.sampled_from([b"a", b"bc", b"\n", b"\r", b"\r\n", b"\xff"])), st.integers(1, 5))
def test_what_is_shown_does_not_depend_on_how_it_arrives(tmp_path_factory, pieces, size):
    data, log, console = b"".join(pieces) + b"\n", tmp_path_factory.getbasetemp() / "pieces.log", Recorder()
    log.unlink(missing_ok=True)
    output = Output(log, console, 0, b"> ", None)
    for start in range(0, len(data), size):
        output.feed(1, data[start : start + size])
    output.close()
    assert log.read_bytes() == data
    assert console.data == b"".join(
        b"> " + line.rstrip(b"\r").split(b"\r")[-1] + b"\n" for line in data.split(b"\n")[:-1]
    )


def test_output_is_live(project):
    project.write("a.py", "import os, time\nprint('early')\nwhile not os.path.exists('go'): time.sleep(0.01)")
    process = project.start("run", "-n", "2", "a.py")
    assert {process.stdout.readline(), process.stdout.readline()} == {"[0] early\n", "[1] early\n"}
    project.write("go", "")
    assert process.wait() == 0


def test_bytes_that_are_no_text_pass_through(project):
    project.write("a.py", "import os; os.write(1, bytes(range(256)))")
    assert project.hostler("run", "a.py", text=False).stdout == bytes(range(256))


def test_one_worker_reads_stdin_and_several_do_not(project):
    project.write("a.py", "import sys; print(repr(sys.stdin.read()))")
    assert project.hostler("run", "a.py", input="x\n").stdout == "'x\\n'\n"
    assert project.hostler("run", "--restarts", "1", "a.py", input="x\n").stdout == "'x\\n'\n"
    assert project.hostler("run", "-n", "2", "a.py", input="x\n").stdout.count("''") == 2


def test_a_breakpoint_can_be_used(project):
    project.write("a.py", "def fit(x: int = 6):\n    breakpoint()\n    return x")
    terminal = on_terminal(project, "run", "a.py:fit")
    terminal.expect_exact("(Pdb) ")
    terminal.sendline("p x * 7")
    terminal.expect_exact("42")
    terminal.sendline("c")
    terminal.expect_exact("result: 6")
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 0


def test_progress_bars_keep_a_row_each_on_a_terminal(project):
    project.write(
        "a.py",
        """
        import os, sys, time, tqdm
        assert sys.stdout.isatty()
        for i in tqdm.trange(20, mininterval=0):
            if i == 10:
                print("half")
                while not os.path.exists("go"):
                    time.sleep(0.01)
        """,
    )
    terminal, seen = on_terminal(project, "run", "-n", "2", "a.py"), bytearray()

    def shows_both_bars_below_both_lines():
        seen.extend(terminal.read_nonblocking(65536))
        rows = screen_of(bytes(seen))[-4:]
        return [row[:8] for row in rows[2:]] == ["[0]  50%", "[1]  50%"] and sorted(rows[:2]) == [
            "[0] half",
            "[1] half",
        ]

    wait_for(shows_both_bars_below_both_lines)
    project.write("go", "")
    rows = screen_of(bytes(seen) + terminal.read())
    assert sorted(row[:8] for row in rows[1:-1]) == ["[0] 100%", "[0] half", "[1] 100%", "[1] half"]
    assert terminal.wait() == 0


def test_a_closed_pipe_stops_the_job_quietly(project):
    project.write("a.py", "while True: print('line')")
    process = project.start("run", "--name", "a", "-n", "2", "a.py")
    process.stdout.readline()
    process.stdout.close()
    assert "Traceback" not in process.stderr.read()
    assert process.wait() == 141
    assert project.json("show", "a")["status"] == "stopped"


def test_a_pager_that_stops_reading_holds_up_no_time_limit(project):
    project.write("a.py", "import os\nopen('pid', 'w').write(str(os.getpid()))\nwhile True: print('x' * 999)")
    process = project.start("run", "--time-limit", "3", "--grace", "0.5", "a.py", stderr=subprocess.DEVNULL)
    pid = wait_for(lambda: (project / "pid").exists() and (project / "pid").read_text())
    wait_for(lambda: not os.path.exists(f"/proc/{pid}"))
    assert set(process.stdout.read()) == {"x", "\n"}
    assert process.wait() == 0
