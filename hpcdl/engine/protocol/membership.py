"""Which ranks are idle, which owe the server answers, and which it has given up on."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

TREE = 0  # stands for all workers, while they owe their joint answer to a broadcast


class Membership:
    """`teams` has each leader's workers. A leader owes nothing itself: its silence is theirs."""

    def __init__(
        self,
        workers: Iterable[int],
        tester: int | None,
        silent_seconds: float = math.inf,
        teams: Mapping[int, Sequence[int]] | None = None,
    ) -> None:
        self.workers, self._tester, self.teams = set(workers), tester, teams or {}
        self.leader_of = {rank: leader for leader, team in self.teams.items() for rank in team}
        self.silent_seconds = silent_seconds
        self.idle = {*self.workers, tester} if tester else {*self.workers}
        self.lost: set[int] = set()
        self.owed: Counter[int] = Counter()
        self._waited: dict[int, float] = {}  # the longest silence comes first

    @property
    def live_workers(self) -> set[int]:
        return self.workers - self.lost

    @property
    def members(self) -> set[int]:
        """The live ranks that push to the server itself."""
        return {self.leader_of.get(rank, rank) for rank in self.live_workers}

    @property
    def live_members(self) -> int:
        return len(self.members)

    @property
    def live_tester(self) -> int | None:
        return None if self._tester in self.lost else self._tester

    @property
    def owing(self) -> list[int]:
        """The one that has been silent for longest comes first."""
        return list(self._waited)

    def ask(self, rank: int) -> None:
        self.idle -= self.workers if rank == TREE else {rank}
        self.owed[rank] += 1
        self._waited.setdefault(rank, 0.0)

    def heard(self, rank: int) -> None:
        self._waited.pop(rank, None)
        self.owed[rank] = max(self.owed[rank] - 1, 0)  # a failure may come unasked
        if self.owed[rank]:
            self._waited[rank] = 0.0
        else:
            self.idle |= self.workers if rank == TREE else {rank}

    def lose(self, rank: int) -> None:
        self.idle.discard(rank)
        self.lost.add(rank)
        self.forget(rank)

    def forget(self, rank: int) -> None:
        """Whatever it owes."""
        self.owed[rank] = 0
        self._waited.pop(rank, None)

    def overdue(self, seconds_passed: float) -> list[int]:
        """The tree is timed by its transport, which can tell where in it the silence is."""
        for rank in self._waited:
            self._waited[rank] += seconds_passed
        return [r for r, s in self._waited.items() if s > self.silent_seconds and r != TREE]
