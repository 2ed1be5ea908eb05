"""Each rank's reader of training batches."""

from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from hpcdl.backends.base import HostArray
from hpcdl.data.dataset import Dataset
from hpcdl.data.plan import SamplePlan

POOLS_HELD = 2  # the one in use, and the one being read ahead


class Batch(NamedTuple):
    x: HostArray
    y: HostArray


class SampleBatcher:
    """Serves any batch of the plan. A thread reads the next pool while this one is trained on."""

    def __init__(self, dataset: Dataset, plan: SamplePlan) -> None:
        self._dataset, self._plan = dataset, plan
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="hpcdl-prefetch")
        self._pools: OrderedDict[tuple[int, int], Future[Batch]] = OrderedDict()
        self._shuffled: tuple[int, int] | None = None
        self._buffers: Batch | None = None
        if plan.pools == 1:
            self.prefetch(0, 0)

    def prefetch(self, epoch: int, batch: int) -> Future[Batch]:
        """Starts reading the pool that holds a batch, unless it is already here."""
        # A single pool is the whole dataset, the same in every epoch.
        key = epoch if self._plan.pools > 1 else 0, batch // self._plan.pool_batches
        if key not in self._pools:
            old = self._pools.popitem(last=False)[1] if len(self._pools) == POOLS_HELD else None
            self._pools[key] = self._reader.submit(self._read, *key, old)
        self._pools.move_to_end(key)
        return self._pools[key]

    def batch(self, epoch: int, index: int) -> Batch:
        """Valid until the next call."""
        pool = self.prefetch(epoch, index).result()
        size = self._plan.batch_size
        pool_index, within = divmod(index, self._plan.pool_batches)
        if self._shuffled != (epoch, pool_index):
            self._shuffled = epoch, pool_index
            self._order = self._plan.order(epoch, pool_index)
        rows = self._order[within * size : (within + 1) * size]
        if self._buffers is None or len(self._buffers.x) < len(rows):
            self._buffers = Batch(pool.x[rows], pool.y[rows])
        batch = Batch(self._buffers.x[: len(rows)], self._buffers.y[: len(rows)])
        for source, target in zip(pool, batch, strict=True):
            source.take(rows, axis=0, out=target, mode="clip")  # the default mode buffers a copy
        return batch

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)

    def _read(self, epoch: int, index: int, old: Future[Batch] | None) -> Batch:
        positions = self._plan.pool(epoch, index)
        # Touching fresh memory costs more than the read itself, so the old pool's is used again.
        spare = old.result().x if old and len(old.result().x) >= len(positions) else None
        return Batch(self._dataset.inputs(positions, spare), self._dataset.labels(positions))
