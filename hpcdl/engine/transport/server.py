"""The server's end: it sends orders to workers and leaders, and takes their replies in turn."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

from hpcdl.engine.protocol.membership import TREE
from hpcdl.engine.protocol.messages import (
    Gathered,
    Gone,
    Incoming,
    Message,
    Order,
    Relayed,
    Reply,
    Snapshot,
    Stop,
)
from hpcdl.engine.transport.serialization import pack, unpack, unpack_all
from hpcdl.errors import HpcdlError
from hpcdl.mpi.link import TransportError, next_caller
from hpcdl.mpi.mailbox import unmap
from hpcdl.mpi.tree import SumCodec, Tree
from hpcdl.mpi.waiting import Stopwatch, Unreachable, nap
from hpcdl.mpi.world import World
from hpcdl.native.backends import host_backend
from hpcdl.native.backends.base import HostArray
from hpcdl.state import StateLayout


class Crashed(Message, frozen=True):
    summary: str


class MpiTransport:
    def __init__(
        self, world: World, tree: Tree | None, layout: StateLayout, codec: SumCodec | None = None
    ) -> None:
        assert tree
        self._codec, self._bytes = codec, 0
        self._world, self._tree, self._is_large = world, tree, layout.is_large
        self._inbox: HostArray = host_backend().zeros((layout.size,))
        self._gathering: Stopwatch | None = None
        self._caller, self._last_order = TREE, time.monotonic()
        self._unreported: list[Gone] = []
        self._cut_off: set[int] = set()  # for good: half a message is on their link
        self.dead: set[int] = set()

    @property
    def exchanged_bytes(self) -> int:
        return self._bytes + self._tree.gathered_bytes

    def send(self, rank: int, order: Order, payload: HostArray | None) -> None:
        link = self._world.link(rank)
        if rank not in self._cut_off:
            self._bytes += 0 if payload is None else payload.nbytes
            with self._noting_deaths(), self._noting_stall(rank):
                link.send(pack(order), payload)
        if self._is_large and link.mailbox is not None:
            unmap(link.mailbox)
        self._last_order = time.monotonic()

    def broadcast(self, order: Order, payload: HostArray) -> None:
        self._gathering = Stopwatch()
        self._bytes += payload.nbytes * len(self._tree.children)
        with self._noting_deaths(), self._noting_stall(TREE):
            self._tree.broadcast(pack(order), payload)
        self._last_order = time.monotonic()

    def private_state(self) -> tuple[()]:
        return ()

    def turns(self) -> tuple[()]:
        return ()

    def wait(self, seconds: float, turn: int | None) -> bool:
        deadline = time.monotonic() + seconds
        with self._noting_deaths():
            while not self._unreported and not self._has_caller(turn):
                if (now := time.monotonic()) > deadline:
                    return False
                nap(now - self._last_order)
            return True
        return bool(self._unreported)

    def receive(self) -> tuple[Incoming, HostArray | None]:
        with self._noting_deaths():
            if not self._unreported and self._caller == TREE:
                with self._noting_stall(TREE):
                    return self._gather(), self._inbox
            if not self._unreported:
                with self._noting_stall(self._caller):
                    return self._reply()
        self._inbox = host_backend().zeros(self._inbox.shape)  # half a push may yet reach the old
        return self._unreported.pop(), None

    def answer_pings(self) -> None:
        with suppress(Unreachable), self._noting_deaths():
            self._world.watchdog.answer_pings()

    def tick(self) -> None:
        self.answer_pings()
        with self._noting_deaths(), self._noting_stall(TREE):
            if self._gathering and (child := self._tree.awaited_child()):
                self._world.watchdog(self._gathering.total(), child)

    def leave_tree(self, ranks: Iterable[int]) -> None:
        self._gathering = None
        for rank in ranks:
            with self._noting_deaths():
                self._world.leave_tree(rank)

    def hand_out(self, state: HostArray) -> None:
        """Leaves it in the inbox of each rank in the tree. All must be idle."""
        self.broadcast(Snapshot(broadcast=True), state)
        while not self.wait(0.1, TREE):
            self.tick()
        if isinstance(answer := self.receive()[0], Gone):
            who = f"rank {answer.rank} " if answer.rank else ""
            raise Unreachable(f"{who}{answer.how} after the run had finished")

    def dismiss(self, ranks: set[int], stop: Stop, payloads: Mapping[int, HostArray]) -> bool:
        """False if one did not answer."""
        for rank in sorted(ranks):
            self.send(rank, stop, payloads.get(rank))
        for rank in sorted(ranks - self._cut_off):
            with self._noting_deaths(), self._noting_stall(rank):
                self._world.link(rank).receive_header()
        return not self._cut_off

    def _has_caller(self, turn: int | None) -> bool:
        if turn is None:
            caller = next_caller(self._world.exchanges)
        else:
            caller = turn if turn != TREE and self._world.link(turn).has_header() else None
        if caller and (caller in self._cut_off or caller in self.dead):  # too late to count
            self._world.link(caller).receive_header()
            return False
        self._caller = caller or TREE
        tree_may_speak = self._gathering is not None and turn in (None, TREE)
        return bool(caller) or (tree_may_speak and not self._tree.awaited_child())

    def _gather(self) -> Gathered:
        self._gathering = None
        replies = self._tree.gather(b"", None, self._inbox, self._codec)
        return Gathered(list(unpack_all(replies, Reply)))

    def _reply(self) -> tuple[Reply | Relayed, HostArray | None]:
        header, payload = self._world.link(self._caller).receive(self._inbox)
        reply: Reply | Relayed | Crashed = unpack(header, Reply | Relayed | Crashed)
        if isinstance(reply, Crashed):
            raise HpcdlError(reply.summary)
        self._bytes += 0 if payload is None else payload.nbytes
        return reply, payload

    @contextmanager
    def _noting_stall(self, rank: int) -> Iterator[None]:
        try:
            yield
        except Unreachable as error:
            if rank == TREE:
                self._gathering = None
                self._unreported.append(Gone(TREE, str(error)))
                return
            self._cut_off.add(rank)
            how = f"was silent for {self._world.watchdog.silent_seconds:g} s in mid-transfer"
            self._unreported.append(Gone(rank, how))

    @contextmanager
    def _noting_deaths(self) -> Iterator[None]:
        """What was being sent to a dead rank, or received from it, no longer matters."""
        try:
            yield
        except TransportError as error:
            dead = self._world.dead_ranks()
            if not dead:
                raise Unreachable(f"MPI failed ({error})") from error
            self._unreported += [Gone(rank, "died") for rank in dead - self.dead]
            self.dead = dead
