"""The monitor of heartbeats listens only where it must, and only to its own ranks."""

import socket
from contextlib import closing, suppress

import pytest
from msgspec import json

from hpcdl.mpi.heartbeat import Beat
from hpcdl.mpi.liveness import Monitor
from tests.support import eventually

BEAT = json.encode(Beat(1, 2, "here")) + b"\n"


@pytest.mark.parametrize("junk", [b'{"z":' + b"[" * 30000 + b"\n", b"GET / HTTP/1.1\r\n\r\n", BEAT])
def test_a_line_without_the_secret_is_dropped(junk):
    with closing(Monitor(is_local=True)) as monitor:
        assert monitor._listener.getsockname()[0] == "127.0.0.1"
        _, port, secret = monitor.address.split(":")
        place = "localhost", int(port)
        with socket.create_connection(place) as stranger, socket.create_connection(place) as rank:
            stranger.sendall(junk)
            stranger.setblocking(False)

            def is_dropped():
                monitor.poll()
                with suppress(BlockingIOError):
                    return stranger.recv(1) == b""

            eventually(is_dropped, 10)
            assert not monitor.beats and monitor.fault() is None
            rank.sendall(secret.encode() + BEAT)
            assert eventually(lambda: monitor.poll() or monitor.beats, 10) == {
                1: Beat(1, 2, "here")
            }
