"""Which ranks are idle, which owe the server an answer, and which it has given up on."""

import math
from collections.abc import Iterable

TREE = 0  # stands for all workers, while they owe their joint answer to a broadcast


class Roll:
    def __init__(
        self, workers: Iterable[int], tester: int | None, silent_seconds: float = math.inf
    ) -> None:
        self.workers, self._tester = set(workers), tester
        self.silent_seconds = silent_seconds
        self.idle = {*self.workers, tester} if tester else {*self.workers}
        self.lost: set[int] = set()
        self._waited: dict[int, float] = {}  # in the order of asking

    @property
    def live_workers(self) -> set[int]:
        return self.workers - self.lost

    @property
    def live_tester(self) -> int | None:
        return None if self._tester in self.lost else self._tester

    @property
    def owing(self) -> list[int]:
        """The one that was asked first comes first."""
        return list(self._waited)

    def ask(self, rank: int) -> None:
        self.idle -= self.workers if rank == TREE else {rank}
        self._waited[rank] = 0.0

    def heard(self, rank: int) -> None:
        self.idle |= self.workers if rank == TREE else {rank}
        self.lost.discard(rank)
        self._waited.pop(rank, None)

    def lose(self, rank: int) -> None:
        self.idle.discard(rank)
        self.lost.add(rank)
        self._waited.pop(rank, None)

    def overdue(self, seconds_passed: float) -> list[int]:
        """The tree is timed by its transport, which can tell where in it the silence is."""
        for rank in self._waited:
            self._waited[rank] += seconds_passed
        return [r for r, s in self._waited.items() if s > self.silent_seconds and r != TREE]
