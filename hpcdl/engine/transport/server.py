"""The server's end of MPI. It sends orders, takes replies, and finds the ranks that are silent.

Several payloads move at once, a chunk at a time, so a slow or frozen rank holds up no other.
"""

import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np

from hpcdl.engine.protocol.membership import TREE
from hpcdl.engine.protocol.messages import (
    Equalise,
    Equalised,
    Gathered,
    Gone,
    Incoming,
    Message,
    Order,
    Pull,
    Relayed,
    Reply,
    Snapshot,
    Stop,
    Update,
    replies_in,
)
from hpcdl.engine.transport.serialization import pack, unpack, unpack_all
from hpcdl.errors import HpcdlError
from hpcdl.mpi.link import Transfer, TransportError, give_way, next_caller
from hpcdl.mpi.mailbox import unmap
from hpcdl.mpi.tree import Tree
from hpcdl.mpi.waiting import Stopwatch, Unreachable, nap
from hpcdl.mpi.world import World
from hpcdl.native.backends import host_backend
from hpcdl.native.backends.base import HostArray
from hpcdl.state import StateLayout

INBOXES = 4  # pushes and pulls on the network at once; a large model has only one


class Crashed(Message, frozen=True):
    summary: str


@dataclass(eq=False)
class _Arrival:
    """A message whose header has come. Its payload, if any, follows once it has an inbox."""

    rank: int
    message: Reply | Relayed
    floats: int  # that are still to be received
    payload: HostArray | None = None
    transfer: Transfer | None = None


class MpiTransport:
    def __init__(self, world: World, tree: Tree | None, layout: StateLayout) -> None:
        assert tree
        self._world, self._tree, self._layout = world, tree, layout
        self._inboxes = [self._new_inbox() for _ in range(1 if layout.is_large else INBOXES)]
        self._arrivals: list[_Arrival] = []
        self._departures: dict[int, deque[Transfer]] = {}  # by rank, as messages keep their order
        self._silences: dict[int, Stopwatch] = {}  # of each rank that the server waits for
        self._owing: Collection[int] = ()
        self._unreported: list[Gone] = []
        self._cut_off: set[int] = set()  # for good: half a message is on their link
        self._next: _Arrival | None = None  # None is the tree's answer
        self._is_gathering, self._bytes, self._active_at = False, 0, time.monotonic()
        self.dead: set[int] = set()
        self.speaker_of: Mapping[int, int] = {}  # each rank's group's, if there are groups

    @property
    def unreachable(self) -> set[int]:
        return self._cut_off | self.dead

    @property
    def exchanged_bytes(self) -> int:
        return self._bytes

    def send(self, rank: int, order: Order | Reply, payload: HostArray | None) -> None:
        link = self._world.link(rank)
        if rank not in self._cut_off and rank not in self.dead:
            self._count(order, payload)
            self._departures.setdefault(rank, deque()).append(link.sending(pack(order), payload))
            self._advance()
        if self._layout.is_large and link.mailbox is not None:
            unmap(link.mailbox)
        if payload is not None and not isinstance(order, Pull | Snapshot | Equalise | Update):
            self._flush([rank])  # it is the centre itself, which the next message may move

    def broadcast(self, order: Order, payload: HostArray) -> None:
        self._flush(self._departures)  # a worker attends to the tree only once it has its pull
        self._is_gathering = True
        self._bytes += payload.nbytes * len(self._tree.children)
        with self._noting_deaths(), self._noting_tree_stall():
            self._tree.broadcast(pack(order), payload)
        self._silences.pop(TREE, None)
        self._active_at = time.monotonic()

    def private_state(self) -> tuple[()]:
        return ()

    def leases(self) -> tuple[()]:
        return ()

    def wait(self, seconds: float, turn: int | None) -> bool:
        deadline = time.monotonic() + seconds
        with self._noting_deaths():
            while not self._unreported and not self._has_message(turn):
                if time.monotonic() > deadline:
                    return False
                self._pause()
            return True
        return bool(self._unreported)

    def receive(self) -> tuple[Incoming, HostArray | None]:
        if not self._unreported and (arrival := self._next):
            self._arrivals.remove(arrival)
            self._count(arrival.message, arrival.payload)
            return arrival.message, arrival.payload
        if not self._unreported:
            self._is_gathering = False
            with self._noting_deaths(), self._noting_tree_stall():
                return Gathered(list(unpack_all(self._tree.gather(b""), Reply))), None
        return self._unreported.pop(0), None

    def keep_alive(self) -> None:
        with suppress(Unreachable), self._noting_deaths():
            self._world.watchdog.answer_pings()
            self._advance()

    def check_ranks(self, owing: Collection[int]) -> None:
        """Gives up on each rank that it has waited for too long, for an answer or for a chunk."""
        self.keep_alive()
        self._owing = owing
        in_transfer = {*self._departures, *(e.rank for e in self._arrivals if e.transfer)}
        awaited = {*owing, *in_transfer}
        for arrival in (each for each in self._arrivals if not each.transfer):
            awaited -= _speakers(arrival)  # it is they who wait, for an inbox
        self._silences = {rank: self._silences.get(rank) or Stopwatch() for rank in awaited}
        limit = self._world.watchdog.silent_seconds
        for rank in sorted(rank for rank, each in self._silences.items() if each.total() > limit):
            del self._silences[rank]
            how = f"was silent for {limit:g} s"
            if rank == TREE:
                self._note_silent_child()
            elif rank in in_transfer:
                self._drop(rank)
                self._unreported.append(Gone(rank, f"{how} in mid-transfer", timed_out=True))
            else:
                self._unreported.append(Gone(rank, how, timed_out=True))

    def hand_out(self, state: HostArray) -> None:
        """Leaves the state in the inbox of each rank in the tree. All must be idle."""
        self.broadcast(Snapshot(broadcast=True), state)
        while not self.wait(0.1, TREE):
            self.check_ranks([TREE])
        if isinstance(answer := self.receive()[0], Gone):
            who = f"rank {answer.rank} " if answer.rank else ""
            raise Unreachable(f"{who}{answer.how} after the run had finished")

    def dismiss(self, ranks: set[int], stop: Stop, payloads: Mapping[int, HostArray]) -> bool:
        """Sends these ranks `stop`. Returns False if one did not answer."""
        for rank in sorted(ranks):
            self.send(rank, stop, payloads.get(rank))
        self._flush(ranks)
        for rank in sorted(ranks - self._cut_off - self.dead):
            with self._noting_deaths():
                try:
                    self._world.link(rank).receive_header()
                except Unreachable:
                    self._cut_off.add(rank)
        return not self._cut_off - self.dead

    def _count(self, message: Message, payload: HostArray | None) -> None:
        """What is sent to be equalised never leaves the node, and is no part of the exchange."""
        if payload is not None and not isinstance(message, Equalise | Equalised):
            self._bytes += payload.nbytes

    def _has_message(self, turn: int | None) -> bool:
        """Moves all transfers on, and chooses the message that `receive` will return."""
        self._take_header(turn)
        self._begin_receiving()
        self._advance()
        behind = set()  # ranks whose earlier message is not yet whole
        for arrival in self._arrivals:
            if not arrival.floats and arrival.rank not in behind:
                self._next = arrival
                return True
            behind.add(arrival.rank)
        self._next = None
        return self._is_gathering and turn in (None, TREE) and not self._tree.awaited_child()

    def _take_header(self, turn: int | None) -> None:
        if turn is None:
            rank = next_caller(self._world.exchanges)
        else:
            may_speak = turn != TREE and not self._arrivals
            rank = turn if may_speak and self._world.link(turn).has_header() else None
        if rank is None:
            return
        link = self._world.link(rank)
        try:
            header, floats = link.receive_header()
        except Unreachable:
            self._drop(rank)
            self._unreported.append(Gone(rank, "fell silent in mid-transfer", timed_out=True))
        if rank in self._cut_off or rank in self.dead:  # too late to count
            return
        message: Reply | Relayed | Crashed = unpack(header, Reply | Relayed | Crashed)
        if isinstance(message, Crashed):
            raise HpcdlError(message.summary)
        self._arrivals.append(_Arrival(rank, message, max(floats, 0), link.in_mailbox(floats)))
        self._note_activity(_speakers(self._arrivals[-1]))

    def _begin_receiving(self) -> None:
        for arrival in (each for each in self._arrivals if each.floats and not each.transfer):
            in_use = [each.payload for each in self._arrivals]
            in_use += [each.payload for queue in self._departures.values() for each in queue]
            free = [each for each in self._inboxes if not _holds_any(each, in_use)]
            if not free:
                return
            arrival.payload = free[0][: arrival.floats]
            arrival.transfer = self._world.link(arrival.rank).receiving(arrival.payload)

    def _advance(self) -> None:
        with self._noting_deaths():
            for arrival in self._arrivals:
                if (transfer := arrival.transfer) and transfer.advance():
                    self._note_activity(_speakers(arrival))
                    if transfer.is_done:
                        arrival.floats, arrival.transfer = 0, None
            for rank, queue in [*self._departures.items()]:
                while queue and queue[0].advance():
                    # A header alone goes out whether or not the rank lives.
                    self._note_activity([] if queue[0].payload is None else [rank])
                    if queue[0].is_done:
                        queue.popleft()
                if not queue:
                    del self._departures[rank]

    def _flush(self, ranks: Collection[int]) -> None:
        """Waits until all that was sent to these ranks has gone out, or they are given up on."""
        while any(rank in ranks for rank in self._departures):
            self._pause()
            self.check_ranks(self._owing)

    def _pause(self) -> None:
        is_moving = self._departures or any(each.transfer for each in self._arrivals)
        (give_way if is_moving else nap)(time.monotonic() - self._active_at)

    def _note_activity(self, ranks: Iterable[int]) -> None:
        self._active_at = time.monotonic()
        for rank in ranks:
            self._silences.pop(rank, None)
            self._silences.pop(self.speaker_of.get(rank, rank), None)

    def _drop(self, rank: int) -> None:
        """Gives up the rank's transfers. MPI may yet use their inboxes, so those are replaced."""
        transfers = [*self._departures.pop(rank, ())]
        transfers += [e.transfer for e in self._arrivals if e.rank == rank and e.transfer]
        self._arrivals = [each for each in self._arrivals if each.rank != rank]
        for transfer in transfers:
            transfer.give_up()
        lost = [each.payload for each in transfers]
        self._inboxes = [self._new_inbox() if _holds_any(e, lost) else e for e in self._inboxes]
        self._cut_off.add(rank)

    def _new_inbox(self) -> HostArray:
        """It takes no memory until it is written to."""
        inbox: HostArray = host_backend().zeros((self._layout.size,))
        return inbox

    def _note_silent_child(self) -> None:
        with self._noting_deaths(), self._noting_tree_stall():
            if self._is_gathering and (child := self._tree.awaited_child()):
                raise self._world.watchdog.silence_of(child)

    @contextmanager
    def _noting_tree_stall(self) -> Iterator[None]:
        try:
            yield
        except Unreachable as error:
            self._is_gathering = False
            self._unreported.append(Gone(TREE, str(error), timed_out=True))

    @contextmanager
    def _noting_deaths(self) -> Iterator[None]:
        """What was being sent to a dead rank, or received from it, no longer matters."""
        try:
            yield
        except TransportError as error:
            dead = self._world.dead_ranks()
            if not dead:
                raise Unreachable(f"MPI failed ({error})") from error
            for rank in sorted(dead - self.dead):
                self._drop(rank)
                self._unreported.append(Gone(rank, "died"))
            self.dead = dead


def _speakers(arrival: _Arrival) -> set[int]:
    """A leader's message speaks for its workers too."""
    return {arrival.rank, *(reply.rank for reply in replies_in(arrival.message))}


def _holds_any(inbox: HostArray, payloads: Iterable[HostArray | None]) -> bool:
    return any(each is not None and np.may_share_memory(inbox, each) for each in payloads)
