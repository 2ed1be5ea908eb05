"""Messages between two ranks: a small header, then perhaps a large float32 payload.

A blocked MPI call spins, and would take a core from the ranks that train. So ranks poll and
sleep while they wait for a header. Sleeping within a payload would slow it twentyfold, so that
moves without naps, once the receiver has granted it and both sides are known to be there.
"""

import ctypes
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias, TypeVar

import numpy as np
from mpi4py import MPI

from hpcdl.mpi.waiting import Stopwatch, Unreachable, nap, wait_until
from hpcdl.native.backends.base import HostArray

HEADER, GRANT, CHUNK, PING = range(4)  # tags
CHUNK_BYTES = 1 << 20  # far below MPI's limit of 2 GiB, and small enough to pipeline
SPIN_SECONDS, ANSWER_SECONDS = 1e-3, 0.05
# The server may itself be waiting that long for a worker, and then saves before it ends the job.
SERVER_GRACE = 2
_FLOATS = struct.Struct("<q")
_sched_yield = ctypes.CDLL(None).sched_yield  # Python 3.11's own keeps the GIL from other threads

TransportError: TypeAlias = MPI.Exception  # under ULFM, a peer has died
Watch: TypeAlias = Callable[[float, "Link"], None]  # may end a long wait for a link by raising
T = TypeVar("T")

_given_up: list[object] = []  # their memory must live on, as MPI may yet use it


def give_up(*unfinished: object) -> None:
    _given_up.extend(unfinished)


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


def give_way(waited: float) -> None:
    """A chunk that takes long is on a slow network, whose buffers last through a nap."""
    nap(waited) if waited > SPIN_SECONDS else _sched_yield()


class Transfer:
    """A message on its way, which moves on whenever `advance` is called."""

    def __init__(self, stages: Iterator[Callable[[], bool]], payload: HostArray | None) -> None:
        """Each of the `stages` is a test of whether the next one may begin."""
        self._stages, self.payload = stages, payload
        self._is_ready: Callable[[], bool] | None = lambda: True

    @property
    def is_done(self) -> bool:
        return self._is_ready is None

    def advance(self) -> bool:
        """Goes as far as it can without waiting. Returns whether that was any distance."""
        has_moved = False
        while self._is_ready and self._is_ready():
            self._is_ready, has_moved = next(self._stages, None), True
        return has_moved

    def give_up(self) -> None:
        _given_up.append(self)


class Link:
    def __init__(
        self, comm: MPI.Comm, rank: int, watch: Watch = unwatched, mailbox: HostArray | None = None
    ) -> None:
        self.comm, self.rank, self._watch, self.mailbox = comm, rank, watch, mailbox

    @property
    def world_rank(self) -> int:
        return self.comm.group.Translate_ranks([self.rank], MPI.COMM_WORLD.group)[0]

    def send(self, header: bytes, payload: HostArray | None = None) -> None:
        if (unsent := self.offer(header, payload)) is not None:
            self.await_grant()
            self.deliver(unsent)

    def sending(self, header: bytes, payload: HostArray | None) -> Transfer:
        """Like `send`, but it never waits."""
        floats = self._announced(payload)
        unsent = payload if floats > 0 else None

        def stages() -> Iterator[Callable[[], bool]]:
            yield self._start_header(header, floats).Test
            if unsent is not None:
                yield self.take_grant
                yield from (self.start_chunk(chunk).Test for chunk in chunks(unsent))

        return Transfer(stages(), unsent)

    def receiving(self, payload: HostArray) -> Transfer:
        """Like `receive_payload`, but it never waits."""

        def stages() -> Iterator[Callable[[], bool]]:
            yield self.comm.Isend(b"", self.rank, GRANT).Test
            yield from (self.comm.Irecv(each, self.rank, CHUNK).Test for each in chunks(payload))

        return Transfer(stages(), payload)

    def offer(self, header: bytes, payload: HostArray | None) -> HostArray | None:
        """Sends the header. Returns the payload if that is left to `deliver`, once granted."""
        self.send_header(header, floats := self._announced(payload))
        return payload if floats > 0 else None

    def _announced(self, payload: HostArray | None) -> int:
        """The payload's length, which is negative if it lies in the mailbox."""
        if payload is None:
            return 0
        is_there = self.mailbox is not None and np.may_share_memory(payload, self.mailbox)
        return -len(payload) if is_there else len(payload)

    def in_mailbox(self, floats: int) -> HostArray | None:
        """The payload that a header has announced, if it lies in the mailbox."""
        return None if floats >= 0 or self.mailbox is None else self.mailbox[:-floats]

    def deliver(self, payload: HostArray) -> None:
        for chunk in chunks(payload):
            self.finish([self.start_chunk(chunk)])

    def receive(self, inbox: HostArray) -> tuple[bytes, HostArray | None]:
        """The header, and any payload, which lies at the start of `inbox` or of the mailbox."""
        header, floats = self.receive_header()
        if floats <= 0:
            return header, self.in_mailbox(floats)
        self.receive_payload(inbox[:floats])
        return header, inbox[:floats]

    def receive_payload(self, payload: HostArray) -> None:
        self.grant()
        for chunk in chunks(payload):
            self.receive_chunk(chunk)

    def has_header(self) -> bool:
        return probe(self.comm, self.rank, HEADER)

    def send_header(self, header: bytes, floats: int = 0) -> None:
        self._complete([self._start_header(header, floats)], nap)

    def _start_header(self, header: bytes, floats: int) -> MPI.Request:
        return self.comm.Isend(_FLOATS.pack(floats) + header, self.rank, HEADER)

    def receive_header(self) -> tuple[bytes, int]:
        status = MPI.Status()
        self.wait_until(lambda: probe(self.comm, self.rank, HEADER, status))
        data = bytearray(status.count)
        self.finish([self.comm.Irecv(data, self.rank, HEADER)])
        return bytes(data[_FLOATS.size :]), _FLOATS.unpack_from(data)[0]

    def grant(self) -> None:
        self.finish([self.comm.Isend(b"", self.rank, GRANT)])

    def take_grant(self) -> bool:
        if is_granted := probe(self.comm, self.rank, GRANT):
            self.comm.Recv(bytearray(), self.rank, GRANT)
        return is_granted

    def await_grant(self) -> None:
        self.wait_until(self.take_grant)

    def start_chunk(self, chunk: HostArray) -> MPI.Request:
        return self.comm.Isend(chunk, self.rank, CHUNK)

    def receive_chunk(self, chunk: HostArray) -> None:
        self.finish([self.comm.Irecv(chunk, self.rank, CHUNK)])

    def finish(self, requests: Sequence[MPI.Request]) -> None:
        self._complete(requests, give_way)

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


class Watchdog:
    """Ends a wait that is too long. The server judges the workers, and they judge only it.

    It has no limit during start-up, when ranks compile and rank 0 reads the data. There, their
    heartbeats show that they live.
    """

    def __init__(self, comm: MPI.Comm) -> None:
        self.silent_seconds = math.inf
        self._comm = comm
        self._since_ping, self._pinged = Stopwatch(), False

    def __call__(self, waited: float, link: Link) -> None:
        if waited > ANSWER_SECONDS and not self._comm.rank:
            self.answer_pings()
        if waited <= self.silent_seconds:
            return
        if not self._comm.rank:
            raise self.silence_of(link)
        self._check_server()

    def silence_of(self, link: Link) -> Unreachable:
        below = "" if link.comm is self._comm else ", or one below it in the tree,"
        return Unreachable(
            f"rank {link.world_rank}{below} was silent for {self.silent_seconds:g} s"
        )

    def answer_pings(self) -> None:
        while rank := next_caller(self._comm, PING):
            self._comm.Recv(bytearray(), rank, PING)
            self._comm.Send(b"", rank, PING)

    def settle(self, server: Link) -> None:
        """Takes the answer to its last ping, which MPI would hand to a later communicator."""
        server.wait_until(lambda: not self._pinged or self._take_answer())

    def _take_answer(self) -> bool:
        if has_come := probe(self._comm, 0, PING):
            self._comm.Recv(bytearray(), 0, PING)
            self._since_ping, self._pinged = Stopwatch(), False
        return has_come

    def _check_server(self) -> None:
        """A long wait is in order as long as the server lives, so this asks it now and then."""
        if self._pinged and self._take_answer():
            return
        seconds = self._since_ping.total()
        if self._pinged and seconds > SERVER_GRACE * self.silent_seconds:
            raise Unreachable(f"the server was silent for {seconds:.0f} s")
        if not self._pinged and seconds > self.silent_seconds / 2:
            self._comm.Send(b"", 0, PING)
            self._since_ping, self._pinged = Stopwatch(), True
