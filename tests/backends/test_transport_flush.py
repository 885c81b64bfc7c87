"""`RemoteChannel.flush`, over the streams of a real process."""

import time

import pytest

from hostler._core.backends.transport import ProcessStreams, RemoteChannel


@pytest.mark.parametrize(("then", "seconds", "is_written"), [("cat >got", 60, True), ("sleep 60", 0.2, False)])
def test_a_flush_waits_for_the_write_but_not_for_a_host_that_takes_nothing(tmp_path, then, seconds, is_written):
    streams = ProcessStreams(["sh", "-c", f"cd {tmp_path}; echo; sleep 0.3; {then}"])
    channel = RemoteChannel(streams, None)
    channel.receive()
    channel.send(bytes(4_000_000))
    began = time.monotonic()
    channel.flush(seconds)
    assert time.monotonic() - began < 30
    assert (tmp_path / "got").exists() == is_written
    streams.close(0)
