"""The order of an epoch of recordings, which lanes walk in windows.

Each recording is cut into windows, of which only the last may be short. The recordings' windows
are laid end to end, and that line is cut into segments of near-equal size, one for each lane of
each span. So lanes are full whatever the lengths, and one long recording feeds many workers.
"""

import bisect
import math
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hpcdl.backends.base import HostArray
from hpcdl.data.plans.base import POOL_BYTES, ranges


class Windows(NamedTuple):
    """One entry for each lane of each batch. An idle lane has length 0."""

    item: HostArray
    start: HostArray  # within the recording
    length: HostArray
    fresh: HostArray  # it does not follow on from the lane's window before


class WindowPlan:
    """A `segment` of None makes a stream: one walk of each lane through its part, in order."""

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
        """With a step more on either side of each window, which a time shift draws on."""
        item, start, length, _ = self.windows(epoch, slice(*self._layout(epoch)[1][index:][:2]))
        item, start, length = (part[length > 0] for part in (item, start, length))
        first, stop = np.maximum(start - 1, 0), np.minimum(start + length + 1, self._lengths[item])
        return np.unique(ranges(self._starts[item] + first, stop - first))

    def _lay_out(self, epoch: int) -> tuple[Windows, list[int]]:
        """The epoch's windows as [batch][lane], and the batches at which spans begin and end."""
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
