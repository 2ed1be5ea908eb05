"""Which ranks are idle, which owe the server answers, and which it has given up on."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

TREE = 0  # stands for all workers, while they owe their joint answer to a broadcast


class Membership:
    """`node_workers` has each leader's workers. A leader owes nothing itself."""

    def __init__(
        self,
        workers: Iterable[int],
        tester: int | None,
        node_workers: Mapping[int, Sequence[int]] | None = None,
    ) -> None:
        self.workers, self._tester, self.node_workers = set(workers), tester, node_workers or {}
        self.leader_of = {
            rank: leader for leader, ranks in self.node_workers.items() for rank in ranks
        }
        self.idle = {*self.workers, tester} if tester else {*self.workers}
        self.lost: set[int] = set()
        self.owed: Counter[int] = Counter()  # answers; the longest silence comes first

    @property
    def live_workers(self) -> set[int]:
        return self.workers - self.lost

    @property
    def main(self) -> int:
        return min(self.live_workers or self.workers)

    @property
    def members(self) -> set[int]:
        """The live ranks that push to the server itself."""
        return {self.leader_of.get(rank, rank) for rank in self.live_workers}

    @property
    def live_tester(self) -> int | None:
        return None if self._tester in self.lost else self._tester

    def ask(self, rank: int) -> None:
        self.idle -= self.workers if rank == TREE else {rank}
        self.owed[rank] += 1

    def heard(self, rank: int) -> None:
        left = self.owed.pop(rank, 0) - 1  # a failure may come unasked
        if left > 0:
            self.owed[rank] = left
        else:
            self.idle |= self.workers if rank == TREE else {rank}

    def lose(self, rank: int) -> None:
        self.idle.discard(rank)
        self.lost.add(rank)
        self.forget(rank)

    def forget(self, rank: int) -> None:
        """Drops whatever answers the rank owes."""
        self.owed.pop(rank, None)
