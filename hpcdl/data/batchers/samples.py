"""Batches of shuffled samples, and of whole utterances."""

from typing import TypeVar

import numpy as np

from hpcdl.backends.base import HostArray
from hpcdl.data.augment import mask_spectrum, shift_and_flip
from hpcdl.data.batchers.base import Batch, Batcher, Pool
from hpcdl.data.picks import Picks
from hpcdl.data.plans import SamplePlan, UtterancePlan
from hpcdl.data.scaling import Scaling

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
    def _assemble(self, pool: Pool, epoch: int, index: int) -> Batch:
        places = self._places(epoch, index)
        picks = Picks.of(pool.x, places, [self._scaling])
        if self._augment.shift or self._augment.flip:
            shift_and_flip(picks.table, self._augment, self._random(epoch, index))
        return Batch(picks, pool.y[places])


class UtteranceBatcher(_Shuffled[UtterancePlan]):
    def _assemble(self, pool: Pool, epoch: int, index: int) -> Batch:
        places, dataset = self._places(epoch, index), self._dataset
        random = self._random(epoch, index)
        items = self._items[places]
        lengths = np.zeros(self._plan.lanes, np.int32)
        lengths[: len(items)] = dataset.lengths[items]
        sources = np.full((lengths.max(), len(lengths)), -1)
        scalings, bands = [], np.ones(pool.x.shape[-1], np.float32)
        for lane, start in enumerate(np.searchsorted(pool.rows, dataset.starts[items])):
            frames = sources[: lengths[lane], lane]
            frames[...] = range(start, start + len(frames))
            own = self._scaling.for_utterance(pool.x[start : start + len(frames)])
            scalings.append(Scaling(own.mean * bands, own.deviation * bands, own.clip))
            mask_spectrum(frames, scalings[-1].deviation, self._augment, random)
        scalings += scalings[:1] * (len(lengths) - len(items))  # for the idle lanes
        texts = [dataset.sequences[item].text or "" for item in items]
        return Batch(Picks.of(pool.x, sources, scalings), lengths=lengths, texts=texts)
