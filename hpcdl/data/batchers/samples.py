"""Batches of shuffled samples, and of whole utterances."""

from typing import TypeVar

import numpy as np

from hpcdl.backends.base import HostArray
from hpcdl.data.augment import mask_spectrum, shift_and_flip
from hpcdl.data.batchers.base import Batch, Batcher, Pool, as_rows
from hpcdl.data.plans import SamplePlan, UtterancePlan

P = TypeVar("P", bound=SamplePlan)


class _Shuffled(Batcher[P]):
    _shuffled: tuple[int, int] | None = None

    def _places(self, epoch: int, index: int) -> HostArray:
        """Where the batch's items are among the pool's."""
        pool, within = divmod(index, self._plan.pool_batches)
        if self._shuffled != (epoch, pool):
            self._shuffled = epoch, pool
            self._items, self._order = self._plan.items(epoch, pool), self._plan.order(epoch, pool)
        return self._order[within * self._plan.lanes :][: self._plan.lanes]


class SampleBatcher(_Shuffled[SamplePlan]):
    _stored: HostArray | None = None  # a batch in the dataset's own type

    def _assemble(self, pool: Pool, epoch: int, index: int) -> Batch:
        places = self._places(epoch, index)
        if self._stored is None:
            self._stored = np.empty(self._x.shape[1:], pool.x.dtype)
        # The default mode would gather into a buffer of its own first.
        stored = pool.x.take(places, axis=0, out=self._stored[: len(places)], mode="clip")
        x = self._scaling.apply(stored, self._x[0, : len(places)])
        if self._augment.shift or self._augment.flip:
            shift_and_flip(x, self._augment, self._random(epoch, index))
        return Batch(x, pool.y[places])


class UtteranceBatcher(_Shuffled[UtterancePlan]):
    def _assemble(self, pool: Pool, epoch: int, index: int) -> Batch:
        places, dataset = self._places(epoch, index), self._dataset
        random = self._random(epoch, index)
        items = self._items[places]
        lengths = np.zeros(self._plan.lanes, np.int32)
        lengths[: len(items)] = dataset.lengths[items]
        x = self._x[: lengths.max()]
        x[...] = 0
        for lane, start in enumerate(np.searchsorted(pool.rows, dataset.starts[items])):
            stored = pool.x[start : start + lengths[lane]]
            frames = self._scaling.for_utterance(stored).apply(stored, x[: len(stored), lane])
            mask_spectrum(frames, self._augment, random)
        texts = [dataset.sequences[item].text or "" for item in items]
        return Batch(as_rows(x), lengths=lengths, texts=texts)
