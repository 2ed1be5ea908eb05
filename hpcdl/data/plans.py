"""Plans say which rows form each batch. They hold only indices, so every rank can compute them."""

import bisect
import math
from collections.abc import Callable
from functools import cache, lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol

import numpy as np

from hpcdl.config import Config
from hpcdl.data import HostArray

POOL_BYTES = 64 << 20
MOST_POOL_ROWS = 1 << 20  # narrow rows would otherwise cost more in indices than in data
BLOCKS_PER_POOL = 256
LENGTH_BLUR = 0.25


class Spans(Protocol):
    def spans(self, epoch: int) -> list[range]:
        """Return the epoch's batches, in spans that are best trained by one worker each."""


class Plan(Spans, Protocol):
    """The batches of each epoch, as a pure function of seed, epoch, dataset and batch shape.

    A span is a run of batches that all draw on one pool of rows, which fits in memory.
    """

    seed: int
    lanes: int  # the largest batch is lanes by steps
    steps: int
    longest_span: int

    def pool_of(self, epoch: int, batch: int) -> tuple[int, int]:
        """Return the arguments with which `rows` gives the pool of this batch."""

    def rows(self, epoch: int, index: int) -> HostArray:
        """Return a pool's rows in ascending order."""


def ranges(starts: HostArray, lengths: HostArray) -> HostArray:
    """Concatenate range(start, start + length) for each pair."""
    ends = np.cumsum(lengths)
    return np.asarray(np.arange(lengths.sum()) + np.repeat(starts - (ends - lengths), lengths))


class SamplePlan:
    """The order of an epoch of samples or utterances.

    Shuffling all rows of a dataset larger than memory would cost a seek for each. So an epoch is
    cut into pools that fit in memory. A pool is made of blocks of neighbouring rows, drawn evenly
    from the whole dataset so that input sorted by class is mixed, and is shuffled once it is read.
    """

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
        starts = range(0, self.batches, self.pool_batches)
        return [range(start, min(start + self.pool_batches, self.batches)) for start in starts]

    def pool_of(self, epoch: int, batch: int) -> tuple[int, int]:
        # A single pool is the whole dataset, the same in every epoch.
        return epoch if self.pools > 1 else 0, batch // self.pool_batches

    def rows(self, epoch: int, index: int) -> HostArray:
        return self.items(epoch, index)

    def items(self, epoch: int, index: int) -> HostArray:
        """Return a pool's items in ascending order."""
        starts, ends_in_epoch = self._blocks(epoch)
        places = np.arange(index * self._pool_rows, self._pool_end(index))
        block = np.searchsorted(ends_in_epoch, places, side="right")
        block_start_in_epoch = np.concatenate(([0], ends_in_epoch))[block]
        return np.sort(starts[block] + places - block_start_in_epoch)

    def order(self, epoch: int, index: int) -> HostArray:
        """Return the order in which to take a pool's `items`."""
        size = self._pool_end(index) - index * self._pool_rows
        return np.random.default_rng([self.seed, epoch, index + 1]).permutation(size)

    def _pool_end(self, index: int) -> int:
        return min((index + 1) * self._pool_rows, self.samples)

    def _deal_blocks(self, epoch: int) -> tuple[HostArray, HostArray]:
        """Shuffle the blocks, and return each one's first row and its end within the epoch."""
        random = np.random.default_rng([self.seed, epoch, 0])
        starts = np.arange(0, self.samples, self._block_rows)
        # Of each `pools` neighbouring blocks, one goes to every pool.
        rounds = np.tile(np.arange(self.pools), (math.ceil(len(starts) / self.pools), 1))
        hands = random.permuted(rounds, axis=1).ravel()[: len(starts)]
        starts = starts[np.argsort(hands + random.random(len(starts)))]
        return starts, np.cumsum(np.minimum(self._block_rows, self.samples - starts))


class UtterancePlan(SamplePlan):
    """Batches utterances of similar length together, so that little padding is needed."""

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
        # Noise on the lengths gives an utterance different neighbours in every epoch.
        order = np.argsort(lengths * random.uniform(1, 1 + LENGTH_BLUR, len(lengths)))
        random.shuffle(order[: len(order) // self.lanes * self.lanes].reshape(-1, self.lanes))
        return order


class Windows(NamedTuple):
    """One entry for each lane of each batch. An idle lane has length 0."""

    item: HostArray
    start: HostArray  # within the recording
    length: HostArray
    fresh: HostArray  # true if it does not continue the lane's previous window


class WindowPlan:
    """The order of an epoch of recordings, which each lane of a batch reads window by window.

    Each recording is cut into windows, of which only the last may be short. All the windows are
    laid end to end, and that line is cut into segments of nearly equal size, one for each lane of
    each span. So lanes are full whatever the lengths, and one long recording feeds many workers.

    A `segment` of None makes a stream, in which each lane reads its whole share in order.
    """

    def __init__(
        self,
        lengths: HostArray,
        row_bytes: int,
        lanes: int,
        steps: int,
        segment: int | None,
        seed: int,
        skip: int = 0,
        pool_bytes: int = POOL_BYTES,
    ) -> None:
        self._lengths, self._starts = lengths, np.cumsum(lengths) - lengths
        self._segment, self._skip, self.seed = segment, skip, seed
        self.steps = min(steps, int(lengths.max()))
        windows = int(np.ceil(lengths / self.steps).sum())
        self.lanes = min(lanes, windows)
        fitting = max(1, pool_bytes // (row_bytes * self.lanes * self.steps))
        self.longest_span = min(fitting, segment or windows, math.ceil(windows / self.lanes))
        self._layout = lru_cache(maxsize=3)(self._lay_out)

    def spans(self, epoch: int) -> list[range]:
        return [range(*pair) for pair in pairwise(self._layout(epoch)[1])]

    def pool_of(self, epoch: int, batch: int) -> tuple[int, int]:
        return epoch, bisect.bisect_right(self._layout(epoch)[1], batch) - 1

    def windows(self, epoch: int, batches: int | slice) -> Windows:
        return Windows(*(part[batches] for part in self._layout(epoch)[0]))

    def rows(self, epoch: int, index: int) -> HostArray:
        """Return a pool's rows, with one more on each side of a window for a time shift."""
        item, start, length, _ = self.windows(epoch, slice(*self._layout(epoch)[1][index:][:2]))
        item, start, length = (part[length > 0] for part in (item, start, length))
        first, stop = np.maximum(start - 1, 0), np.minimum(start + length + 1, self._lengths[item])
        return np.unique(ranges(self._starts[item] + first, stop - first))

    def _lay_out(self, epoch: int) -> tuple[Windows, list[int]]:
        """Return the epoch's windows as [batch][lane], and the boundaries of its spans."""
        random = np.random.default_rng([self.seed, epoch])
        line = self._line_of_windows(random)
        total = len(line.item)
        walks = math.ceil(total / (self.lanes * self._segment)) if self._segment else 1
        cuts = np.arange(walks * self.lanes + 1) * total // (walks * self.lanes)
        segments = np.arange(walks * self.lanes)
        segments = random.permutation(segments) if self._segment else segments

        grids, bounds = [], [0]
        for chosen in segments.reshape(walks, self.lanes):
            sizes = cuts[chosen + 1] - cuts[chosen]
            depth = np.arange(sizes.max())[:, None]
            busy = depth < sizes
            item, start, length, fresh = (part[(cuts[chosen] + depth) * busy] for part in line)
            grids.append(Windows(item, start, length * busy, fresh | (depth == 0)))
            end = bounds[-1] + len(depth)
            bounds += [*range(bounds[-1] + self.longest_span, end, self.longest_span), end]
        return Windows(*map(np.concatenate, zip(*grids, strict=True))), sorted(set(bounds))

    def _line_of_windows(self, random: np.random.Generator) -> Windows:
        items = np.arange(len(self._lengths))
        items = random.permutation(items) if self._segment else items
        lengths = self._lengths[items]
        skipped = np.minimum(random.integers(self._skip + 1, size=len(items)), lengths - 1)
        counts = -((skipped - lengths) // self.steps)
        within = ranges(np.zeros_like(counts), counts)
        start = skipped.repeat(counts) + within * self.steps
        length = np.minimum(self.steps, lengths.repeat(counts) - start)
        return Windows(items.repeat(counts), start, length, within == 0)


class CountedPlan:
    """Of batches that someone else puts together, so that only their number is known."""

    def __init__(self, batches: Callable[[int], int]) -> None:
        self._batches = cache(batches)

    def spans(self, epoch: int) -> list[range]:
        return [range(self._batches(epoch))]


class Steps:
    """Groups a plan's batches into optimiser steps of up to `count` batches from one span."""

    def __init__(self, plan: Spans, count: int) -> None:
        self.plan, self.count = plan, count
        self._layout = lru_cache(maxsize=3)(self._lay_out)

    def spans(self, epoch: int) -> list[range]:
        return [range(*pair) for pair in pairwise(self._layout(epoch)[1])]

    def batches(self, epoch: int, step: int) -> range:
        spans, firsts = self._layout(epoch)
        index = bisect.bisect_right(firsts, step) - 1
        return spans[index][(step - firsts[index]) * self.count :][: self.count]

    def _lay_out(self, epoch: int) -> tuple[list[range], list[int]]:
        """Return the plan's spans, and the step at which each begins."""
        spans = self.plan.spans(epoch)
        return spans, [0, *accumulate(math.ceil(len(each) / self.count) for each in spans)]


def plan_for(config: Config, items: int, lengths: HostArray, row_bytes: int) -> Plan:
    """Return the plan for a dataset. `config.batch.batcher` must not still be "auto"."""
    batch, seed = config.batch, config.train.seed
    if batch.batcher == "samples":
        return SamplePlan(items, row_bytes, batch.size, seed)
    if batch.batcher == "utterances":
        return UtterancePlan(lengths, row_bytes, batch.size, seed)
    segment = batch.segment if batch.batcher == "recordings" else None
    return WindowPlan(
        lengths, row_bytes, batch.size, batch.length, segment, seed, config.augment.skip
    )
