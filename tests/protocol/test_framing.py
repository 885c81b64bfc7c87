"""Reading a busy pipe."""

import fcntl
import os
import random
import sys
import threading
from contextlib import ExitStack

import pytest

from hostler._core.protocol import framing


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can resize a pipe")
def test_only_the_first_busy_pipes_grow_and_all_deliver_every_byte(monkeypatch):
    monkeypatch.setattr(framing, "_large_pipes", 0)
    sizes = []
    with ExitStack() as stack:
        for length in [100, *[3_000_000] * 10]:
            data, ends = random.Random(length).randbytes(length), os.pipe()
            source, sink = stack.enter_context(open(ends[0], "rb")), stack.enter_context(open(ends[1], "wb", 0))
            sink.write(data[:65536])
            writer = threading.Thread(target=sink.write, args=[data[65536:]])
            writer.start()
            reader, received = framing.Reader(source), b""
            while len(received) < length:
                received += reader.read()
            writer.join()
            assert received == data
            sizes.append(fcntl.fcntl(source, fcntl.F_GETPIPE_SZ) // 1024)
    assert sizes == [64, *[1024] * 8, 64, 64]
