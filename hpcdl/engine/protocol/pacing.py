"""How many steps each worker takes in a round, and how long the round waits for it."""

import math
from collections.abc import Sequence

from hpcdl.engine.protocol.messages import Push

MEMORY = 0.7  # the share of a worker's measured time that one more round leaves standing
EVEN = 1.3  # speeds within this factor count as equal
MOST_STRETCH = 2  # of tau, for the fastest workers
GRACE_SECONDS = 2.0


class Pace:
    """Unless it `adapts`, all workers take the same steps, and none is ever late."""

    def __init__(self, adapts: bool) -> None:
        self._may_adapt = adapts
        self.must_be_even = False  # while a user's loop may be counting its own steps
        self._step_seconds: dict[int, float | None] = {}
        self._counts: dict[int, int] = {}
        self._expected: set[int] = set()
        self._half, self._seconds, self._deadline = 0.0, 0.0, math.inf

    @property
    def _adapts(self) -> bool:
        return self._may_adapt and not self.must_be_even

    def counts(self, ranks: Sequence[int], tau: int, left: float) -> dict[int, int]:
        """Begins a round. The steps add up to `tau` for each worker, or to all that are `left`."""
        total = min(tau * len(ranks), max(round(left), 1))
        speeds = self._speeds(ranks)
        # Every worker gets a step, or its speed would never be measured again.
        counts = {rank: int(place < total) for place, rank in enumerate(ranks)}
        spare = max(total - len(ranks), 0)
        wanted = [max(total * each / sum(speeds) - 1, 0) for each in speeds]
        scale, given, due = spare / (sum(wanted) or 1), 0, 0.0
        for rank, each in zip(ranks, wanted, strict=True):
            due += each * scale
            counts[rank] = min(counts[rank] + round(due) - given, MOST_STRETCH * tau)
            given = round(due)
        self._counts |= counts
        self._expected = {rank for rank, count in counts.items() if count}
        self._half, self._seconds, self._deadline = len(self._expected) / 2, 0.0, math.inf
        return counts

    def note(self, push: Push) -> None:
        rank, seconds = push.rank, push.compute_seconds + push.data_seconds
        seconds = max(seconds / max(self._counts[rank], 1), 1e-9)
        if rank not in self._step_seconds:  # its first steps also compile, and fill the caches
            self._step_seconds[rank] = None
        else:
            before = self._step_seconds[rank] or seconds
            self._step_seconds[rank] = MEMORY * before + (1 - MEMORY) * seconds
        self._expected.discard(rank)
        if len(self._expected) <= self._half:
            self._deadline = min(self._deadline, 2 * self._seconds + GRACE_SECONDS)

    def knows(self, rank: int) -> bool:
        """Whether its speed is known well enough to call it late."""
        return self._step_seconds.get(rank) is not None

    def is_overdue(self, passed_seconds: float) -> bool:
        """The deadline is twice the time that half of the workers took, and a little more."""
        self._seconds += passed_seconds
        return self._adapts and self._seconds > self._deadline

    def _speeds(self, ranks: Sequence[int]) -> list[float]:
        speeds = [1 / each for rank in ranks if (each := self._step_seconds.get(rank))]
        is_uneven = len(speeds) == len(ranks) and max(speeds) > EVEN * min(speeds)
        return speeds if self._adapts and is_uneven else [1.0] * len(ranks)
