"""Batches of windows of recordings, or of a stream."""

import numpy as np

from hpcdl.backends.base import HostArray
from hpcdl.data.augment import shift_signal
from hpcdl.data.batchers.base import Batch, Batcher, Pool, as_rows
from hpcdl.data.plans import WindowPlan


class WindowBatcher(Batcher[WindowPlan]):
    def _assemble(self, pool: Pool, epoch: int, index: int) -> Batch:
        windows, x = self._plan.windows(epoch, index), self._x
        x[...] = 0
        y = np.full((*x.shape[:2], *pool.y.shape[1:]), -1, pool.y.dtype)
        for lane in np.flatnonzero(windows.length):
            item, start, length = (int(part[lane]) for part in windows[:3])
            steps = np.arange(start - 1, start + length + 1).clip(
                0, self._dataset.lengths[item] - 1
            )
            places = np.searchsorted(pool.rows, self._dataset.starts[item] + steps)
            scaling = self._scaling.for_recording(self._dataset.sequences[item])
            scaling.apply(self._shifted(pool.x[places], epoch, item), x[:length, lane])
            y[:length, lane] = pool.y[places[1:-1]]
        # This rank holds the lanes' state only if it also trained on the batch before.
        reset = windows.fresh | (self.last_served != (epoch, index - 1))
        return Batch(as_rows(x), as_rows(y), windows.length, reset)

    def _shifted(self, padded: HostArray, epoch: int, item: int) -> HostArray:
        """A recording keeps one shift for the whole epoch, so that its windows still join up."""
        if not self._augment.time_shift:
            return padded[1:-1]
        most = int(self._augment.time_shift * padded.shape[1])
        random = np.random.default_rng([self._plan.seed, epoch, item, 2])
        return shift_signal(padded, int(random.integers(-most, most + 1)))
