"""The order of an epoch of samples or utterances.

Shuffling all rows of a dataset larger than memory would cost a seek for each. So an epoch is cut
into pools that fit in memory. A pool is made of blocks of neighbouring rows, drawn evenly from
the whole dataset so that input sorted by class is mixed, and is shuffled once it has been read.
"""

import math
from functools import lru_cache

import numpy as np

from hpcdl.backends.base import HostArray
from hpcdl.data.plans.base import POOL_BYTES, ranges

MOST_POOL_ROWS = 1 << 20  # narrow rows would otherwise cost more in indices than in data
BLOCKS_PER_POOL = 256
LENGTH_BLUR = 0.25


class SamplePlan:
    def __init__(
        self, samples: int, row_bytes: int, batch_size: int, seed: int, pool_bytes: int = POOL_BYTES
    ) -> None:
        self.samples, self.seed = samples, seed
        self.lanes = batch_size = min(batch_size, samples)
        self.steps = 1
        self.batches = self.longest_span = math.ceil(samples / batch_size)
        fitting_batches = max(1, min(pool_bytes // row_bytes, MOST_POOL_ROWS) // batch_size)
        # Pools are of even size, since a small last one would hold few blocks and few classes.
        self.pool_batches = math.ceil(self.batches / math.ceil(self.batches / fitting_batches))
        self.pools = math.ceil(self.batches / self.pool_batches)
        self._pool_rows = self.pool_batches * batch_size
        self._block_rows = math.ceil(self._pool_rows / BLOCKS_PER_POOL)
        self._blocks = lru_cache(maxsize=2)(self._deal_blocks)

    def spans(self, epoch: int) -> list[range]:
        """The epoch's batches, in stretches that are best trained by one worker each."""
        starts = range(0, self.batches, self.pool_batches)
        return [range(start, min(start + self.pool_batches, self.batches)) for start in starts]

    def pool_of(self, epoch: int, batch: int) -> tuple[int, int]:
        # A single pool is the whole dataset, the same in every epoch.
        return epoch if self.pools > 1 else 0, batch // self.pool_batches

    def rows(self, epoch: int, index: int) -> HostArray:
        return self.items(epoch, index)

    def items(self, epoch: int, index: int) -> HostArray:
        """A pool's items, ascending."""
        starts, ends_in_epoch = self._blocks(epoch)
        places = np.arange(index * self._pool_rows, self._pool_end(index))
        block = np.searchsorted(ends_in_epoch, places, side="right")
        block_start_in_epoch = np.concatenate(([0], ends_in_epoch))[block]
        return np.sort(starts[block] + places - block_start_in_epoch)

    def order(self, epoch: int, index: int) -> HostArray:
        """The order in which to take a pool's `items`."""
        size = self._pool_end(index) - index * self._pool_rows
        return np.random.default_rng([self.seed, epoch, index + 1]).permutation(size)

    def _pool_end(self, index: int) -> int:
        return min((index + 1) * self._pool_rows, self.samples)

    def _deal_blocks(self, epoch: int) -> tuple[HostArray, HostArray]:
        """Each block's first row, and where the block ends in the epoch, in the epoch's order."""
        random = np.random.default_rng([self.seed, epoch, 0])
        starts = np.arange(0, self.samples, self._block_rows)
        # Of each `pools` neighbouring blocks, one goes to every pool.
        rounds = np.tile(np.arange(self.pools), (math.ceil(len(starts) / self.pools), 1))
        hands = random.permuted(rounds, axis=1).ravel()[: len(starts)]
        starts = starts[np.argsort(hands + random.random(len(starts)))]
        return starts, np.cumsum(np.minimum(self._block_rows, self.samples - starts))


class UtterancePlan(SamplePlan):
    """Batches hold utterances of about one length, so that little of them is padding."""

    def __init__(
        self,
        lengths: HostArray,
        row_bytes: int,
        batch_size: int,
        seed: int,
        pool_bytes: int = POOL_BYTES,
    ) -> None:
        super().__init__(
            len(lengths), math.ceil(lengths.mean() * row_bytes), batch_size, seed, pool_bytes
        )
        self._lengths, self._starts = lengths, np.cumsum(lengths) - lengths
        self.steps = int(lengths.max())

    def rows(self, epoch: int, index: int) -> HostArray:
        items = self.items(epoch, index)
        return ranges(self._starts[items], self._lengths[items])

    def order(self, epoch: int, index: int) -> HostArray:
        random = np.random.default_rng([self.seed, epoch, index + 1])
        lengths = self._lengths[self.items(epoch, index)]
        # Sorted by a blurred length, so that an utterance has other neighbours on every pass.
        order = np.argsort(lengths * random.uniform(1, 1 + LENGTH_BLUR, len(lengths)))
        random.shuffle(order[: len(order) // self.lanes * self.lanes].reshape(-1, self.lanes))
        return order
