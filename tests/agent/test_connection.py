"""The agent's end of a connection, which queues what the other end is not ready for."""

import random
import socket

from hostler._core.machine.loop import Connection, Loop
from hostler._core.protocol import messages


def test_queued_messages_of_any_size_arrive_whole_and_in_order():
    draw, loop, received = random.Random(0), Loop(), []
    sent = [draw.randbytes(draw.choice([0, 10, 1000, 300_000]) if n % 50 == 0 else n % 7) for n in range(3000)]
    ours, theirs = socket.socketpair()
    with ours, theirs:
        sender = Connection(loop, ours.fileno(), received.append)
        Connection(loop, theirs.fileno(), lambda message: received.append(message.data))
        for data in sent:
            sender.send(messages.AppendToFile(path="a", data=data))
        assert sender.backlog > 1_000_000
        while len(received) < len(sent):
            loop.turn()
    assert received == sent and sender.backlog == 0
