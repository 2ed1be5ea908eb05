"""The server's way to workers that are groups: one order to each rank, and one reply from all."""

import time
from collections import deque
from collections.abc import Collection, Sequence

import numpy as np
from msgspec.structs import replace as changed

from hpcdl.engine.protocol.loops import disagreement
from hpcdl.engine.protocol.membership import TREE
from hpcdl.engine.protocol.messages import (
    Awake,
    Expel,
    Failed,
    Gathered,
    Gone,
    Incoming,
    Order,
    Push,
    Reply,
    Revoke,
    Round,
    Scored,
    Stop,
    Sum,
    Waiting,
)
from hpcdl.engine.protocol.scoring import Total
from hpcdl.engine.transport.server import MpiTransport
from hpcdl.mpi.grouping import Groups
from hpcdl.mpi.waiting import Unreachable
from hpcdl.native.backends.base import HostArray
from hpcdl.state import StateLayout


class GroupTransport:
    """To the server, a group is its first rank. One that is lost does not come back.

    A group lives as long as any of its ranks is heard, since those that wait for a stuck rank of
    their own group are as silent as it is.
    """

    def __init__(self, ranks: MpiTransport, groups: Groups, layout: StateLayout) -> None:
        self._ranks, self._layout = ranks, layout
        self._groups = {group[0]: group for group in groups}
        self._speaker = ranks.speaker_of = {rank: group[0] for group in groups for rank in group}
        self._replies: dict[int, Reply] = {}  # of the ranks whose group has yet to answer in full
        self._states: dict[int, HostArray] = {}  # that the groups' shards are being put into
        self._merged: deque[tuple[Incoming, HostArray | None]] = deque()
        self._gathered: list[Reply] | None = None  # while a broadcast is being answered
        self._recalled: set[int] = set()  # ranks whose replies are void, until they are `Awake`
        self.lost: set[int] = set()  # all ranks of the lost groups
        self.has_failed = False  # on a rank that the others may be waiting for

    @property
    def exchanged_bytes(self) -> int:
        return self._ranks.exchanged_bytes

    def send(self, rank: int, order: Order | Reply, payload: HostArray | None) -> None:
        for place, each in enumerate(() if rank in self.lost else self._groups[rank]):
            own = order
            if isinstance(order, Round):  # its peers have the same shard in the other groups
                own = changed(order, peers=[self._groups[peer][place] for peer in order.peers])
            if isinstance(order, Revoke):
                self._recalled.add(each)
                self._replies.pop(each, None)
            self._ranks.send(each, own, self._shard(payload, each))

    def broadcast(self, order: Order, payload: HostArray) -> None:
        self._gathered = []
        for rank in self._groups:
            self.send(rank, order, payload)

    def private_state(self) -> tuple[()]:
        return ()

    def leases(self) -> tuple[()]:
        return ()

    def keep_alive(self) -> None:
        self._ranks.keep_alive()

    def check_ranks(self, owing: Collection[int]) -> None:
        if TREE in owing:
            owing = self._groups.keys() - {reply.rank for reply in self._gathered or ()}
        self._ranks.check_ranks(owing)

    def wait(self, seconds: float, turn: int | None) -> bool:
        deadline = time.monotonic() + seconds
        while not self._has_message(turn):
            if not self._ranks.wait(deadline - time.monotonic(), None):
                return False
            self._take(*self._ranks.receive())
        return True

    def receive(self) -> tuple[Incoming, HostArray | None]:
        return self._merged.popleft()

    def first_state(self) -> HostArray:
        """The first group's weights, for a server that holds the centre."""
        self.send(first := min(self._groups), Sum(0, [], True), None)
        while not self.wait(0.1, None):
            self.check_ranks([first])
        if (state := self.receive()[1]) is None:
            raise Unreachable("a rank was lost as the run began")
        return state

    def dismiss(self, stop: Stop, centre: HostArray) -> bool:
        """Sends `stop` to the live groups. Returns False if one of their ranks did not answer."""
        ranks = self._speaker.keys() - self.lost
        shards = {rank: shard for rank in ranks if (shard := self._shard(centre, rank)) is not None}
        self._ranks.dismiss(ranks, stop, shards)
        return ranks.isdisjoint(self._ranks.unreachable)

    def _shard(self, state: HostArray | None, rank: int) -> HostArray | None:
        if state is None or not len(state):
            return None
        group = self._groups[self._speaker[rank]]
        return self._layout.take_shard(state, group.index(rank), len(group))

    def _has_message(self, turn: int | None) -> bool:
        """Moves the one whose turn it is to the front."""
        for place, (message, _) in enumerate(self._merged):
            if isinstance(message, Gone | Failed | Gathered) or turn in (None, message.rank):
                self._merged.rotate(-place)
                return True
        return False

    def _take(self, message: Incoming, payload: HostArray | None) -> None:
        assert isinstance(message, Reply | Gone)
        rank = message.rank
        group = self._groups[self._speaker[rank]]
        if rank in self.lost or isinstance(message, Waiting):
            return
        if isinstance(message, Gone):
            self._expel(group, message)
        elif isinstance(message, Failed):
            self.has_failed = True
            self._merged.append((changed(message, rank=group[0]), None))
        elif rank not in self._recalled or isinstance(message, Awake):
            self._recalled.discard(rank)
            self._replies[rank] = message
            if payload is not None:
                if group[0] not in self._states:
                    self._states[group[0]] = np.zeros(self._layout.size, np.float32)
                self._layout.put_shard(
                    self._states[group[0]], payload, group.index(rank), len(group)
                )
            if self._replies.keys() >= {*group}:
                self._deliver(merged([self._replies.pop(each) for each in group]))

    def _deliver(self, reply: Reply) -> None:
        if self._gathered is None:
            self._merged.append((reply, self._states.pop(reply.rank, None)))
            return
        self._gathered.append(reply)
        if len(self._gathered) == len(self._groups):
            self._merged.append((Gathered(self._gathered), None))
            self._gathered = None

    def _expel(self, group: Sequence[int], gone: Gone) -> None:
        self.lost.update(group)
        self._states.pop(group[0], None)
        self._merged = deque(e for e in self._merged if getattr(e[0], "rank", None) != group[0])
        for rank in group:
            self._ranks.send(rank, Expel(), None)
        how = f"and its group were lost, as one of their ranks {gone.how}"
        self._merged.append((Gone(group[0], how, gone.timed_out), None))


def merged(replies: Sequence[Reply]) -> Reply:
    """The reply of a group, from those of its ranks."""
    first, total = replies[0], Total()
    notices = tuple(dict.fromkeys(n for each in replies for n in getattr(each, "notices", ())))
    if isinstance(first, Scored):
        for each in (each for each in replies if isinstance(each, Scored)):
            total.add(0, each.sums)
        return changed(first, sums=total.sums, notices=notices)
    if not isinstance(first, Push):
        return first
    pushes = [each for each in replies if isinstance(each, Push)]
    if failure := disagreement(pushes):
        return changed(failure, rank=first.rank)
    for push in (push for push in pushes if push.samples):
        total.add_push(push)
    means, left = total.metrics(lambda *_: {}), [p.unused for p in pushes if p.unused is not None]
    return changed(
        first,
        samples=sum(push.samples for push in pushes),
        skipped=sum(push.skipped for push in pushes),
        sent_bytes=sum(push.sent_bytes for push in pushes),
        loss=means.pop("loss", None),
        logged=means,
        notices=notices,
        unused=max(left, default=None),
        loop=changed(first.loop, finishes=any(push.loop.finishes for push in pushes)),
    )
