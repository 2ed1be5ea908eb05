"""What rounds and averaged gradients share: the server leases to all live workers at once."""

from abc import abstractmethod
from collections.abc import Iterator

from hpcdl.easgd.strategy import Centre
from hpcdl.engine.protocol.actions import Action, Committed, Send
from hpcdl.engine.protocol.ledger import Ledger
from hpcdl.engine.protocol.loops import disagreement
from hpcdl.engine.protocol.membership import Membership
from hpcdl.engine.protocol.messages import Lease, Push, Start
from hpcdl.engine.protocol.scoring import CentreSnapshot, Scoring
from hpcdl.engine.protocol.server import Server


class LockstepServer(Server):
    """Between two rounds every worker holds the centre, unless it is stale."""

    def __init__(
        self, centre: Centre, ledger: Ledger, membership: Membership, scoring: Scoring
    ) -> None:
        super().__init__(centre, ledger, membership, scoring)
        self._round: dict[int, list[Lease]] = {}  # of each worker that is in the one under way
        self._pushes: dict[int, Push] = {}
        self._stale: set[int] = set()  # they have missed a round, and are sent the centre next

    @abstractmethod
    def _begin_round(self, ranks: list[int]) -> Iterator[Action]: ...

    def _free_ranks(self) -> set[int]:
        return self.membership.idle - self._round.keys()

    def _holds(self, rank: int, snapshot: CentreSnapshot) -> bool:
        if snapshot.shards:  # the centre stands still until it has been scored
            return True
        is_current = snapshot.number == self.exchanges and not self._round
        return is_current and rank in self.membership.workers - self._stale

    def _absent(self) -> set[int]:
        """Live workers that a round does not wait for."""
        return set()

    def _lease(self, ranks: set[int]) -> Iterator[Action]:
        present = self.membership.live_workers - self._absent()
        if self._round or self.ledger.all_leased or not present or not present <= ranks:
            return
        for rank in (stale := sorted(present & self._stale)):
            self._stale.remove(rank)
            self.membership.ask(rank)
            yield Send(rank, Start(), self.centre.state)
        if not stale:
            self._pushes = {}
            yield from self._begin_round(sorted(present))

    def _restart(self, rank: int) -> list[Action]:
        """The centre may yet move, so a worker is sent it only as the next round begins."""
        if rank not in self.membership.workers:
            return super()._restart(rank)
        self._stale.add(rank)
        self._snapshot_on.pop(rank, None)
        self.membership.forget(rank)
        self.membership.idle.add(rank)
        return list(self._assign())

    def _check_agreement(self) -> None:
        """Once a round's pushes are all in, and before it counts."""
        if self.loops and not self.failure:
            self.failure = disagreement(p for _, p in sorted(self._pushes.items()))

    def _totals(self) -> tuple[float, int]:
        return float(self.ledger.epochs_committed), self.ledger.clock.step

    def _commit_pushes(self) -> Iterator[Action]:
        """Commits all the leases of the workers that have pushed."""
        before = self._totals()
        for rank, push in self._pushes.items():
            self.ledger.commit_all(rank, push.unused or 0)
        yield from self._counted(before)
        self._end_exchange([*self._pushes.values()])

    def _counted(self, before: tuple[float, int]) -> list[Committed]:
        """Only the last shows the round's totals, so that the log sees all its samples."""
        *others, last = (self._count(push) for _, push in sorted(self._pushes.items()))
        return [*(each._replace(epochs=before[0], steps=before[1]) for each in others), last]
