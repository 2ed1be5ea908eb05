"""What a plan is."""

from typing import Protocol

import numpy as np

from hpcdl.backends.base import HostArray

POOL_BYTES = 64 << 20


class Plan(Protocol):
    """Each epoch's batches: a pure function of seed, epoch, dataset and batch shape.

    The batches of one span draw on one pool of rows, which fits in memory.
    """

    seed: int
    lanes: int  # the largest batch is lanes by steps
    steps: int
    longest_span: int

    def spans(self, epoch: int) -> list[range]: ...

    def pool_of(self, epoch: int, batch: int) -> tuple[int, int]:
        """The arguments of `rows` for a batch's pool."""

    def rows(self, epoch: int, index: int) -> HostArray:
        """A pool's rows, ascending."""


def ranges(starts: HostArray, lengths: HostArray) -> HostArray:
    """range(start, start + length) for each pair, end to end."""
    ends = np.cumsum(lengths)
    return np.asarray(np.arange(lengths.sum()) + np.repeat(starts - (ends - lengths), lengths))
