import importlib
import re
import tracemalloc
import typing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler._core import boot
from hostler._core.errors import UsageError
from hostler._core.protocol import messages
from support import REPOSITORY

DIRECTIONS = ("LauncherToAgent", "AgentToLauncher", "WorkerToAgent", "AgentToTemplate", "TemplateToAgent")
KINDS = {kind for name in DIRECTIONS for kind in typing.get_args(getattr(messages, name))}

MISTAKES = """
    from hostler._core.protocol import messages
    from hostler._core.protocol.specs import WorkerSpec
    from hostler._core.cluster.agent_connection import AgentConnection
    from hostler._core.store.events import EventWriter
    from hostler._core.store.state import RunState

    def use(agent: AgentConnection, events: EventWriter, spec: WorkerSpec, state: RunState) -> None:
        agent.send(messages.ReservePorts(gang=1, count=2))
        agent.send(messages.ReservePort(gang=1, count=2))  # wrong
        agent.send(messages.ReservePorts(gang=1, cuont=2))  # wrong
        agent.send(messages.ReservePorts(gang=1))  # wrong
        agent.send(messages.PortsReserved(gang=1, ports=[]))  # wrong
        agent.ask(messages.CountStopCalls(gang=1)).bit_length()
        agent.ask(messages.CountStopCalls(gang=1)).upper()  # wrong
        events.write({"event": "checkpoint", "step": 1})
        events.write({"event": "chekpoint", "step": 1})  # wrong
        events.write({"event": "checkpoint", "stpe": 1})  # wrong
        print(spec["cpu"])  # wrong
        print(state.status == "suceeded")  # wrong

    def handle(message: messages.TemplateToAgent) -> None:
        match message:
            case messages.Forked():
                print(message.pdi)  # wrong
            case messages.TemplateReady() | messages.ForkDied():
                pass
            case _:
                messages.unhandled(message)  # wrong
"""


@given(st.lists(st.tuples(st.binary(max_size=50), st.text(max_size=5))), st.integers(1, 70))
def test_messages_survive_any_cutting_of_their_stream(contents, size):
    sent = [messages.WriteFile(path=path, offset=len(data), data=data) for data, path in contents]
    stream, decoder = b"".join(map(messages.encode, sent)), messages.Decoder()
    received = [each for start in range(0, len(stream), size) for each in decoder.feed(stream[start : start + size])]
    assert [(type(each), vars(each)) for each in received] == [(type(each), vars(each)) for each in sent]


def test_a_decoder_does_not_keep_the_memory_of_a_long_message():
    long, decoder = messages.encode(messages.AppendToFile(path="a", data=bytes(2**25))), messages.Decoder()
    ping = messages.encode(messages.Ping())
    tracemalloc.start()
    try:
        assert [len(each.data) for each in decoder.feed(long + ping[:5])] == [2**25]
        assert [type(each) for each in decoder.feed(ping[5:])] == [messages.Ping]
        assert tracemalloc.get_traced_memory()[0] < 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("value", [b"", b"\xff", None, 0, {"a": [1]}])
def test_a_reply_gives_back_its_value(value):
    request = messages.CallCheckpointManager(id="1", path=".", method="latest", arguments=[])
    [reply] = messages.Decoder().feed(messages.encode(request.reply(value)))
    assert (reply.id, request.value_of(reply)) == ("1", value)


@pytest.mark.parametrize(("usage", "error"), [(True, UsageError), (False, OSError)])
def test_a_refusal_is_raised(usage, error):
    request = messages.ListFiles(path=".")
    with pytest.raises(error, match="no room"):
        request.value_of(request.refuse("no room", usage=usage))


def test_every_kind_has_a_direction_and_a_search_finds_its_handler():
    classes = [
        each for each in vars(messages).values() if isinstance(each, type) and issubclass(each, messages.Message)
    ]
    assert {each for each in classes if not each.__subclasses__()} == KINDS
    source = "".join(path.read_text() for path in (REPOSITORY / "src").rglob("*.py"))
    handler = r"(case \(?\s*|\| |isinstance\(message, )messages\.{}\b"
    assert [kind.__name__ for kind in KINDS if not re.search(handler.format(kind.__name__), source)] == []


def test_every_process_that_boot_names_has_a_main():
    names = [value for name, value in vars(boot).items() if name.isupper() and name[0] != "_" and name != "STAND_IN"]
    assert names
    for name in names:
        assert callable(importlib.import_module(f"hostler._core.{name}").main)


@pytest.mark.slow
@pytest.mark.release
def test_mypy_finds_misspelt_kinds_and_fields_and_a_missing_handler(project):
    lines = project.write("mistakes.py", MISTAKES).read_text().splitlines()
    report = project.python("-m", "mypy", f"--config-file={REPOSITORY}/pyproject.toml", "mistakes.py", status=1).stdout
    found = {int(number) for number in re.findall(r"^mistakes\.py:(\d+): error", report, re.MULTILINE)}
    assert found == {number for number, line in enumerate(lines, 1) if line.endswith("# wrong")}, report
