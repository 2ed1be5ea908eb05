"""How many leases each worker holds, and how long they are."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

from hpcdl.engine.protocol.actions import Send
from hpcdl.engine.protocol.ledger import Ledger
from hpcdl.engine.protocol.membership import Membership
from hpcdl.engine.protocol.messages import Lease, NodeLeases, Push

LEAST_PUSHES = 16  # from which to judge the workers' waiting,
LEAST_SECONDS = 5.0  # or fewer, if they cover so much of each worker's time
TOO_IDLE, HARDLY_IDLE = 0.1, 0.05  # as shares of the time that they trained
LONE_IDLE, LONGEST_LONE_SECONDS = 0.005, 4.0
LONGEST_RELAY = 8  # leases of each worker; its reserve holds up a stop, and the end of the run


class Scheduler:
    """A worker holds two leases if exchanges overlap with training, and otherwise one.

    One with a leader has a reserve there, to last while the leader waits for the server.
    Overlap and longer leases cost some accuracy, so they are used only where workers are seen to
    wait.
    """

    def __init__(
        self,
        ledger: Ledger,
        membership: Membership,
        overlap: bool | None = False,
        local_exchanges: int = 1,
        longest_tau: int = 0,
    ) -> None:
        self.ledger, self.membership = ledger, membership
        self.overlaps, self._may_overlap = bool(overlap), overlap is None
        self._local_exchanges = local_exchanges
        self._just_committed: Counter[int] = Counter()
        self._per_relay: Counter[int] = Counter()  # falls slowly, as long and short ones alternate
        self._shortest_tau, self._longest_tau = ledger.tau, max(longest_tau, ledger.tau)
        self._recent, self._idle, self._busy = 0, 0.0, 0.0  # pushes, and their seconds

    def assign(self, ranks: list[int]) -> Iterator[Send]:
        """Goes round, so that each has one lease before any has two."""
        if self.ledger.all_leased:  # or each of the last pushes would try every idle worker
            return
        while self._just_committed:
            rank, count = self._just_committed.popitem()
            self._per_relay[rank] = min(max(count, self._per_relay[rank] - 1), LONGEST_RELAY)
        for_nodes: dict[int, list[tuple[int, Lease]]] = defaultdict(list)
        while given := [(rank, lease) for rank in ranks if (lease := self._lease(rank))]:
            ranks = [rank for rank, _ in given]
            for rank, lease in given:
                if leader := self.membership.leader_of.get(rank):
                    for_nodes[leader].append((rank, lease))
                else:
                    yield Send(rank, lease)
        for leader, leases in for_nodes.items():
            yield Send(leader, NodeLeases(leases, self.overlaps))

    def note(self, push: Push) -> None:
        self._just_committed[push.rank] += 1
        if len(self.membership.workers) == 1:
            self._note_lone(push)
            return
        self._recent += 1
        self._idle += push.idle_seconds
        self._busy += push.compute_seconds + push.data_seconds
        idle, busy, workers = self._idle, self._busy, len(self.membership.workers)
        is_enough = self._recent >= LEAST_PUSHES or idle + busy > LEAST_SECONDS * workers
        if self._recent < 2 * workers or not is_enough:
            return
        self._recent, self._idle, self._busy, tau = 0, 0.0, 0.0, self.ledger.tau
        if idle < HARDLY_IDLE * busy:
            self.ledger.tau = max(tau - 1, self._shortest_tau)
        elif self._may_overlap and not self.overlaps:
            self.overlaps = True
        elif idle > TOO_IDLE * busy > 0:
            self.ledger.tau = min(math.ceil(tau * (1 + idle / busy)), 2 * tau, self._longest_tau)

    def _note_lone(self, push: Push) -> None:
        """The centre copies a lone worker, so longer leases cost it nothing but a later stop."""
        busy, tau = push.compute_seconds + push.data_seconds, self.ledger.tau
        if push.idle_seconds > LONE_IDLE * busy and busy < LONGEST_LONE_SECONDS:
            self.ledger.tau = min(2 * tau, self._longest_tau)

    def _depth(self, rank: int) -> int:
        if rank not in self.membership.leader_of:
            return 2 if self.overlaps else 1
        # One relay's worth waits for the server, one is trained meanwhile, and one lets it grow.
        return 3 * max(self._per_relay[rank], self._local_exchanges)

    def _lease(self, rank: int) -> Lease | None:
        ledger, membership, held = self.ledger, self.membership, self.membership.owed[rank]
        if held >= self._depth(rank):
            return None
        # Near the end, a lease that waited behind a slow worker's would hold up the whole run.
        if held and ledger.unleased < held * ledger.tau * len(membership.workers):
            return None
        if lease := ledger.lease(rank):
            membership.ask(rank)
        return lease
