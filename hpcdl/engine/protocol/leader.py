"""A node's leader in hierarchical mode: the server of its team, and a worker of rank 0.

The team exchanges with a local centre, and the leader pushes that centre as a worker pushes its
state. The server's pull then moves the whole node: the local centre at once, and each worker at
its next exchange. If it moved the local centre alone, the team would just drag that back.

Where the centre has an optimiser, that is the server's alone. The local centre adds up the team's
mean change, and workers restart from it, which brings them the server's pull too.
"""

from collections import Counter, deque
from collections.abc import Iterator, Sequence

from hpcdl.easgd.centre import Centre, Elastic, Nesterov
from hpcdl.easgd.compression import Float32Codec
from hpcdl.engine.protocol.actions import Answer, Send
from hpcdl.engine.protocol.messages import (
    Awake,
    Failed,
    Lease,
    Order,
    Pull,
    Push,
    Relayed,
    Reply,
    Revoke,
    Start,
    TeamLeases,
    diverged,
)
from hpcdl.native.backends.base import HostArray


class Leader:
    """Only the server's ledger counts: a lease is committed once its push has been relayed."""

    def __init__(
        self,
        rank: int,
        team: Sequence[int],
        codec: Float32Codec,
        outbox: HostArray,
        alpha: float,
        local_exchanges: int = 1,
        restarts: bool = False,
    ) -> None:
        self._rank, self._codec, self._outbox = rank, codec, outbox
        self._ops, self._split = codec.ops, codec.split
        self._depth, self._local_exchanges = 1, local_exchanges
        local = Float32Codec(codec.ops, codec.size, codec.split, codec.size - codec.averaged)
        optimizer = Nesterov(local) if restarts else Elastic(local, alpha)
        self.centre = Centre(outbox, local, len(team), optimizer)
        self._leases: dict[int, deque[Lease]] = {worker: deque() for worker in team}
        self._handed_on: Counter[int] = Counter()  # of the leases, counted from the oldest
        self._moves_due: dict[int, HostArray] = {}  # those who are due the same share a buffer
        self._buffers = [
            codec.ops.zeros((codec.split,)) for _ in range(0 if restarts else len(team) + 1)
        ]
        self._unrelayed: list[Reply] = []
        self._awaits_pull = False

    def handle(self, message: Order | Reply, payload: HostArray | None) -> list[Send | Answer]:
        actions: list[Send | Answer] = []
        match message:
            case Start():
                self.centre.state[...] = payload
                self.centre.start(self._leases)
                self._codec.start(self.centre.state)
                self._awaits_pull = False
            case TeamLeases(leases, overlap):
                self._depth = 1 + overlap
                for rank, lease in leases:
                    actions += [] if rank in self._leases else [self._take_back(rank)]
                    self._leases[rank].append(lease)
                    actions += self._hand_on(rank)
            case Pull():
                self._awaits_pull = False
                if payload is not None:
                    self._move_node(self._codec.unpack(payload, self._outbox)[: self._split])
            case Revoke(rank):
                for each in self._leases, self._handed_on, self._moves_due:
                    each.pop(rank, None)
                self._unrelayed = [reply for reply in self._unrelayed if reply.rank != rank]
                self.centre.members = len(self._leases)
                actions += [Send(rank, message)]
            case Awake():
                self._unrelayed.append(message)
            case Push() | Failed() if message.rank in self._leases:
                actions += [*self._take(message, payload), *self._hand_on(message.rank)]
            case Push():  # too late to count
                actions += [Send(message.rank, Pull())]
        return [*actions, self._relay()] if self._should_relay() else actions

    def _take_back(self, rank: int) -> Send:
        self._leases[rank] = deque()
        self.centre.members = len(self._leases)
        self.centre.start([rank])
        return Send(rank, Start(), self.centre.state.copy())

    def _hand_on(self, rank: int) -> Iterator[Send]:
        leases = self._leases[rank]
        while self._handed_on[rank] < min(self._depth, len(leases)):
            yield Send(rank, leases[self._handed_on[rank]])
            self._handed_on[rank] += 1

    def _take(self, reply: Push | Failed, payload: HostArray | None) -> Iterator[Send]:
        rank, lease = reply.rank, self._leases[reply.rank].popleft()
        self._handed_on[rank] -= 1
        if isinstance(reply, Push):
            assert payload is not None
            if not self._exchange(rank, payload):
                reply, payload = diverged(rank, lease.last_step, "a weight", reply.rate), None
            yield Send(rank, Pull(), payload)
        self._unrelayed.append(reply)

    def _exchange(self, rank: int, payload: HostArray) -> bool:
        """Leaves in `payload` the worker's elastic move, and the node's since its last push."""
        parameters, due = payload[: self._split], self._moves_due.pop(rank, None)
        if due is not None:
            self._ops.add(parameters, due, -1.0)
        if not self.centre.absorb_push(payload, rank):
            return False
        if self.centre.copies:
            parameters[...] = 0
        if due is not None:
            self._ops.add(parameters, due)
        return True

    def _move_node(self, move: HostArray) -> None:
        self._ops.add(self.centre.state[: self._split], move, -1.0)
        if self.centre.optimizer.restarts:
            return
        in_use = {id(due): due for due in self._moves_due.values()}
        for due in in_use.values():
            self._ops.add(due, move)
        spare = next(each for each in self._buffers if id(each) not in in_use)
        spare[...] = move
        self._moves_due = dict.fromkeys(self._leases, spare) | self._moves_due

    def _should_relay(self) -> bool:
        if self._awaits_pull or not self._unrelayed:
            return False
        return len(self._unrelayed) >= self._local_exchanges * len(self._leases) or any(
            isinstance(reply, Failed) or not self._leases.get(reply.rank)
            for reply in self._unrelayed
        )

    def _relay(self) -> Answer:
        replies, self._unrelayed, self._awaits_pull = self._unrelayed, [], True
        payload = self._codec.pack(self.centre.state, self._outbox)
        return Answer(Relayed(self._rank, replies), payload)
