"""Messages between two ranks: a small header, then perhaps a large float32 payload.

A blocked MPI call spins, and would take a core from the ranks that train. So ranks poll and
sleep while they wait for a header. Sleeping within a payload would slow it twentyfold, so that
moves without naps, once the receiver has granted it and both sides are known to be there.
"""

import os
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from mpi4py import MPI

from hpcdl.backends.base import HostArray

HEADER, GRANT, CHUNK = range(3)  # tags
CHUNK_BYTES = 1 << 20  # far below MPI's limit of 2 GiB, and small enough to pipeline
SHORTEST_NAP, LONGEST_NAP = 20e-6, 2e-3  # seconds
NAP_SHARE = 1 / 32  # of the time waited so far, which bounds how much a nap can add to it

T = TypeVar("T")


def wait_until(ready: Callable[[], T | None]) -> T:
    start = time.monotonic()
    while not (result := ready()):
        waited = time.monotonic() - start
        time.sleep(min(max(NAP_SHARE * waited, SHORTEST_NAP), LONGEST_NAP))
    return result


def finish(*requests: MPI.Request) -> None:
    """Waits without sleeping, but gives way: the server usually shares a core with its peer."""
    while not MPI.Request.Testall(requests):
        os.sched_yield()


def chunks(payload: HostArray) -> Iterator[HostArray]:
    step = CHUNK_BYTES // payload.itemsize
    return (payload[start : start + step] for start in range(0, len(payload), step))


def _probe(comm: MPI.Comm, source: int, tag: int, status: MPI.Status | None = None) -> bool:
    # The first probe only makes progress, and misses a message that is already there.
    return comm.Iprobe(source, tag, status) or comm.Iprobe(source, tag, status)


def next_caller(comm: MPI.Comm) -> "Link | None":
    """The link on which a header is waiting, if there is one."""
    status = MPI.Status()
    return Link(comm, status.source) if _probe(comm, MPI.ANY_SOURCE, HEADER, status) else None


class Link:
    def __init__(self, comm: MPI.Comm, rank: int) -> None:
        self.comm, self.rank = comm, rank

    def send(self, header: bytes, payload: HostArray | None = None) -> None:
        self.send_header(header, payload is not None)
        if payload is not None:
            self.await_grant()
            for chunk in chunks(payload):
                finish(self.start_chunk(chunk))

    def receive(self, inbox: HostArray) -> bytes:
        """Returns the header. A payload fills `inbox`."""
        header, has_payload = self.receive_header()
        if has_payload:
            self.grant()
            for chunk in chunks(inbox):
                self.receive_chunk(chunk)
        return header

    def has_header(self) -> bool:
        return _probe(self.comm, self.rank, HEADER)

    def send_header(self, header: bytes, has_payload: bool) -> None:
        wait_until(self.comm.Isend(bytes([has_payload]) + header, self.rank, HEADER).Test)

    def receive_header(self) -> tuple[bytes, bool]:
        status = MPI.Status()
        wait_until(lambda: _probe(self.comm, self.rank, HEADER, status))
        data = bytearray(status.count)
        self.comm.Recv(data, self.rank, HEADER)
        return bytes(data[1:]), bool(data[0])

    def grant(self) -> None:
        self.comm.Send(b"", self.rank, GRANT)

    def await_grant(self) -> None:
        wait_until(lambda: _probe(self.comm, self.rank, GRANT))
        self.comm.Recv(bytearray(), self.rank, GRANT)

    def start_chunk(self, chunk: HostArray) -> MPI.Request:
        return self.comm.Isend(chunk, self.rank, CHUNK)

    def receive_chunk(self, chunk: HostArray) -> None:
        finish(self.comm.Irecv(chunk, self.rank, CHUNK))
