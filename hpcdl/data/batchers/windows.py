"""Batches of windows of recordings, or of a stream."""

import numpy as np

from hpcdl.backends.base import Pick
from hpcdl.data.batchers.base import Batch, Batcher, Pool, as_rows
from hpcdl.data.picks import Picks
from hpcdl.data.plans import WindowPlan


class WindowBatcher(Batcher[WindowPlan]):
    def _assemble(self, pool: Pool, epoch: int, index: int) -> Batch:
        windows, dataset = self._plan.windows(epoch, index), self._dataset
        depth = np.arange(self._plan.steps)[:, None]
        is_real, steps = depth < windows.length, windows.start + depth
        # A window's rows lie side by side in the pool, with the one before and the one after.
        places = np.searchsorted(pool.rows, dataset.starts[windows.item] + windows.start) + depth
        items = windows.item if self._scaling.per_sequence else windows.item[:1]
        scalings = [self._scaling.for_recording(dataset.sequences[item]) for item in items]
        picks = Picks.of(pool.x, np.where(is_real, places, -1), scalings)
        if self._augment.time_shift:
            shifts = np.array([self._shift(epoch, item) for item in windows.item.tolist()])
            beside = (steps - np.sign(shifts)).clip(0, dataset.lengths[windows.item] - 1)
            picks.table[:, Pick.NEIGHBOUR] = ((places + beside - steps) * is_real).ravel()
            picks.table[:, Pick.DELAY] = (shifts * pool.x[0, 0].size * is_real).ravel()
        y = pool.y[places * is_real]
        y[~is_real] = -1
        # This rank holds the lanes' state only if it also trained on the batch before.
        reset = windows.fresh | (self.last_served != (epoch, index - 1))
        return Batch(picks, as_rows(y), windows.length, reset)

    def _shift(self, epoch: int, item: int) -> int:
        """A recording keeps one shift for the whole epoch, so that its windows still join up."""
        most = int(self._augment.time_shift * self._dataset.schema.shape[0])
        random = np.random.default_rng([self._plan.seed, epoch, item, 2])
        return int(random.integers(-most, most + 1))
