"""Messages between two ranks: a small header, then perhaps a large float32 payload.

A blocked MPI call spins, and would take a core from the ranks that train. So ranks poll and
sleep while they wait for a header. Sleeping within a payload would slow it twentyfold, so that
moves without naps, once the receiver has granted it and both sides are known to be there.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias, TypeVar

from mpi4py import MPI

from hpcdl.backends.base import HostArray
from hpcdl.mpi.waiting import Unreachable, nap, wait_until

HEADER, GRANT, CHUNK, PING = range(4)  # tags
CHUNK_BYTES = 1 << 20  # far below MPI's limit of 2 GiB, and small enough to pipeline

TransportError: TypeAlias = MPI.Exception  # under ULFM, a peer has died
Watch: TypeAlias = Callable[[float, "Link"], None]  # may end a long wait for a link by raising
T = TypeVar("T")

_given_up: list[MPI.Request] = []  # their memory must live on, as MPI may yet use it


def chunks(payload: HostArray) -> Iterator[HostArray]:
    step = CHUNK_BYTES // payload.itemsize
    return (payload[start : start + step] for start in range(0, len(payload), step))


def probe(comm: MPI.Comm, source: int, tag: int, status: MPI.Status | None = None) -> bool:
    # The first probe only makes progress, and misses a message that is already there.
    return comm.Iprobe(source, tag, status) or comm.Iprobe(source, tag, status)


def next_caller(comm: MPI.Comm, tag: int = HEADER) -> int | None:
    """A rank whose message is waiting, if there is one."""
    status = MPI.Status()
    return status.source if probe(comm, MPI.ANY_SOURCE, tag, status) else None


def unwatched(waited: float, link: "Link") -> None:
    pass


class Link:
    def __init__(self, comm: MPI.Comm, rank: int, watch: Watch = unwatched) -> None:
        self.comm, self.rank, self._watch = comm, rank, watch

    @property
    def world_rank(self) -> int:
        return self.comm.group.Translate_ranks([self.rank], MPI.COMM_WORLD.group)[0]

    def send(self, header: bytes, payload: HostArray | None = None) -> None:
        self.send_header(header, payload is not None)
        if payload is not None:
            self.await_grant()
            for chunk in chunks(payload):
                self.finish([self.start_chunk(chunk)])

    def receive(self, inbox: HostArray) -> bytes:
        """Returns the header. A payload fills `inbox`."""
        header, has_payload = self.receive_header()
        if has_payload:
            self.grant()
            for chunk in chunks(inbox):
                self.receive_chunk(chunk)
        return header

    def has_header(self) -> bool:
        return probe(self.comm, self.rank, HEADER)

    def send_header(self, header: bytes, has_payload: bool) -> None:
        self._complete([self.comm.Isend(bytes([has_payload]) + header, self.rank, HEADER)], nap)

    def receive_header(self) -> tuple[bytes, bool]:
        status = MPI.Status()
        self.wait_until(lambda: probe(self.comm, self.rank, HEADER, status))
        data = bytearray(status.count)
        self.finish([self.comm.Irecv(data, self.rank, HEADER)])
        return bytes(data[1:]), bool(data[0])

    def grant(self) -> None:
        self.finish([self.comm.Isend(b"", self.rank, GRANT)])

    def await_grant(self) -> None:
        self.wait_until(lambda: probe(self.comm, self.rank, GRANT))
        self.comm.Recv(bytearray(), self.rank, GRANT)

    def start_chunk(self, chunk: HostArray) -> MPI.Request:
        return self.comm.Isend(chunk, self.rank, CHUNK)

    def receive_chunk(self, chunk: HostArray) -> None:
        self.finish([self.comm.Irecv(chunk, self.rank, CHUNK)])

    def finish(self, requests: Sequence[MPI.Request]) -> None:
        """Waits without sleeping, but gives way: the server usually shares a core with its peer."""
        self._complete(requests, lambda waited: os.sched_yield())

    def _complete(self, requests: Sequence[MPI.Request], pause: Callable[[float], None]) -> None:
        try:
            self.wait_until(lambda: MPI.Request.Testall(requests), pause)
        except Unreachable:
            _given_up.extend(requests)
            raise

    def wait_until(self, ready: Callable[[], T | None], pause: Callable[[float], None] = nap) -> T:
        def watchfully(waited: float) -> None:
            self._watch(waited, self)
            pause(waited)

        return wait_until(ready, watchfully)
