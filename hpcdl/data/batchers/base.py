"""What the batchers share: the batch, and reading pools ahead."""

import zlib
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from hpcdl.backends.base import HostArray
from hpcdl.config import AugmentSettings
from hpcdl.data.dataset import Dataset
from hpcdl.data.picks import Picks
from hpcdl.data.plans import Plan
from hpcdl.data.scaling import Scaling

POOLS_HELD = 2  # the one in use, and the one being read ahead

P = TypeVar("P", bound=Plan)


class Batch(NamedTuple):
    """Sequences lie side by side: row `step * lanes + lane`."""

    x: HostArray | Picks  # normalised float32, or how to make that; padding is 0
    y: HostArray | None = None  # one per row; padding is -1
    lengths: HostArray | None = None  # of each lane
    reset: HostArray | None = None  # lanes whose recurrent state starts again; None is all
    texts: Sequence[str] = ()  # of the leading lanes
    key: int = 0  # for dropout

    @property
    def samples(self) -> int:
        return len(self.texts) or (len(self.x) if self.lengths is None else int(self.lengths.sum()))


class Pool(NamedTuple):
    rows: HostArray
    x: HostArray
    y: HostArray


class Batcher(ABC, Generic[P]):
    """Serves any batch of a plan. A thread reads the next pool while this one is trained on."""

    def __init__(
        self,
        dataset: Dataset,
        plan: P,
        scaling: Scaling,
        augment: AugmentSettings,
        gathers: bool = True,
    ) -> None:
        """Unless it `gathers` them, a batch's inputs are `Picks`, for a device to gather."""
        self._gathers = gathers
        self._dataset, self._plan, self._scaling, self._augment = dataset, plan, scaling, augment
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="hpcdl-prefetch")
        self._pools: OrderedDict[tuple[int, int], Future[Pool]] = OrderedDict()
        self.last_served = -1, -1  # epoch and batch
        if len(plan.spans(0)) == 1:
            self.prefetch(0, 0)

    def prefetch(self, epoch: int, batch: int) -> Future[Pool]:
        """Starts reading the pool that holds a batch, unless it is already here."""
        key = self._plan.pool_of(epoch, batch)
        if key not in self._pools:
            old = self._pools.popitem(last=False)[1] if len(self._pools) == POOLS_HELD else None
            self._pools[key] = self._reader.submit(self._read, self._plan.rows(*key), old)
        self._pools.move_to_end(key)
        return self._pools[key]

    def batch(self, epoch: int, index: int) -> Batch:
        """Valid while its pool is held. Its randomness follows from the batch, not the rank."""
        batch = self._assemble(self.prefetch(epoch, index).result(), epoch, index)
        self.last_served = epoch, index
        if self._gathers and isinstance(batch.x, Picks):
            batch = batch._replace(x=batch.x.gathered())
        return batch._replace(key=zlib.crc32(f"{self._plan.seed} {epoch} {index}".encode()) >> 1)

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)

    @abstractmethod
    def _assemble(self, pool: Pool, epoch: int, index: int) -> Batch: ...

    def _random(self, epoch: int, index: int) -> np.random.Generator:
        """For a batch's augmentation. Making one takes as long as gathering the batch."""
        return np.random.default_rng([self._plan.seed, epoch, index, 1])

    def _read(self, rows: HostArray, old: Future[Pool] | None) -> Pool:
        # Touching fresh memory costs more than the read itself, so the old pool's is used again.
        spare = old.result().x if old and len(old.result().x) >= len(rows) else None
        has_labels = self._dataset.schema.kind != "utterances"
        labels = self._dataset.labels(rows) if has_labels else np.empty(0)
        return Pool(rows, self._dataset.inputs(rows, spare), labels)


def as_rows(array: HostArray) -> HostArray:
    """[step][lane][...] as [row][...]"""
    return array.reshape(-1, *array.shape[2:])
