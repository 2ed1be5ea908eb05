"""A node's leader in hierarchical mode: a server to the node's workers, and a worker to rank 0."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence

from hpcdl.easgd.pushes import Node
from hpcdl.engine.protocol.actions import Answer, Send
from hpcdl.engine.protocol.messages import (
    Awake,
    Failed,
    Lease,
    NodeLeases,
    Order,
    Pull,
    Push,
    Relayed,
    Reply,
    Revoke,
    Start,
    diverged,
)
from hpcdl.native.backends.base import HostArray


class Leader:
    """Only the server's ledger counts: a lease is committed once its push has been relayed."""

    def __init__(
        self, rank: int, workers: Sequence[int], node: Node, local_exchanges: int = 1
    ) -> None:
        self._rank, self.node, self._local_exchanges = rank, node, local_exchanges
        self._depth = 1  # how many leases a worker holds at a time
        self._leases: dict[int, deque[Lease]] = {worker: deque() for worker in workers}
        self._handed_on: Counter[int] = Counter()  # of those leases, counted from the oldest
        self._unrelayed: list[Reply] = []
        self._awaits_pull = False

    def handle(self, message: Order | Reply, payload: HostArray | None) -> list[Send | Answer]:
        actions: list[Send | Answer] = []
        match message:
            case Start():
                assert payload is not None
                self.node.start(payload, self._leases)
                self._awaits_pull = False
            case NodeLeases(leases, overlap):
                self._depth = 2 if overlap else 1
                for rank, lease in leases:
                    if rank not in self._leases:
                        actions.append(self._take_back(rank))
                    self._leases[rank].append(lease)
                    actions += self._hand_on(rank)
            case Pull():
                self._awaits_pull = False
                if payload is not None:
                    self.node.pull(payload)
            case Revoke(rank):
                self._leases.pop(rank, None)
                self._handed_on.pop(rank, None)
                self._unrelayed = [reply for reply in self._unrelayed if reply.rank != rank]
                self.node.remove_worker(rank)
                actions.append(Send(rank, message))
            case Awake():
                self._unrelayed.append(message)
            case Push() | Failed() if message.rank in self._leases:
                actions += [*self._take(message, payload), *self._hand_on(message.rank)]
            case Push():  # too late to count
                actions.append(Send(message.rank, Pull()))
        return [*actions, self._relay()] if self._should_relay() else actions

    def _take_back(self, rank: int) -> Send:
        self._leases[rank] = deque()
        self.node.add_worker(rank)
        return Send(rank, Start(), self.node.centre.state.copy())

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
            if not self.node.exchange(rank, payload):
                reply, payload = diverged(rank, lease.last_step, "a weight", reply.rate), None
            yield Send(rank, Pull(), payload)
        self._unrelayed.append(reply)

    def _should_relay(self) -> bool:
        if self._awaits_pull or not self._unrelayed:
            return False
        return len(self._unrelayed) >= self._local_exchanges * len(self._leases) or any(
            isinstance(reply, Failed) or not self._leases.get(reply.rank)
            for reply in self._unrelayed
        )

    def _relay(self) -> Answer:
        replies, self._unrelayed, self._awaits_pull = self._unrelayed, [], True
        return Answer(Relayed(self._rank, replies), self.node.push())
