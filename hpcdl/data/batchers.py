"""Batchers read a plan's rows ahead of time, and assemble them into training batches."""

import zlib
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np

from hpcdl.config import AugmentSettings, SettingError
from hpcdl.data import HostArray
from hpcdl.data.augmentation import (
    cut_out,
    mask_spectrum,
    move_targets,
    moves_targets,
    shift_and_flip,
)
from hpcdl.data.dataset import Dataset
from hpcdl.data.manifest import Kind
from hpcdl.data.plans import Plan, SamplePlan, UtterancePlan, WindowPlan
from hpcdl.data.scaling import Scaling
from hpcdl.native.backends import host_backend
from hpcdl.native.backends.base import Pick

POOLS_HELD = 2  # the one in use, and the one being read ahead

P = TypeVar("P", bound=Plan)
S = TypeVar("S", bound=SamplePlan)


@dataclass(frozen=True)
class Picks:
    """Instructions for making a batch's inputs, which a device carries out with the op `gather`."""

    pool: HostArray  # rows as they are stored
    table: HostArray  # int32 [row][Pick]
    mean: HostArray  # [scaling][the numbers over which it repeats]
    deviation: HostArray
    clip: float = 0.0

    @classmethod
    def of(cls, pool: HostArray, sources: HostArray, scalings: Sequence[Scaling]) -> Self:
        """Pick the rows `sources` of a pool. With several scalings, each lane has its own."""
        table = np.zeros((sources.size, len(Pick)), np.int32)
        table[:, Pick.SOURCE] = sources.ravel()
        if len(scalings) > 1:
            table.reshape(-1, len(scalings), len(Pick))[..., Pick.SCALING] = range(len(scalings))
        mean = np.array([each.mean.ravel() for each in scalings], np.float32)
        deviation = np.array([each.deviation.ravel() for each in scalings], np.float32)
        return cls(pool, table, mean, deviation, scalings[0].clip)

    def __len__(self) -> int:
        return len(self.table)

    def gathered(self) -> HostArray:
        """Make the inputs in main memory."""
        x = np.empty((len(self), *self.pool.shape[1:]), np.float32)
        host_backend().gather(self.pool, self.table, self.mean, self.deviation, self.clip, x)
        return x


class Batch(NamedTuple):
    """One training batch. Sequences are interleaved: the row is `step * lanes + lane`."""

    x: HostArray | Picks  # normalised float32, or how to make that; padding is 0
    y: HostArray | None = None  # one per row; padding counts as missing, so it is -1 or NaN
    lengths: HostArray | None = None  # of each lane
    reset: HostArray | None = None  # the lanes whose recurrent state is reset; None means all
    texts: Sequence[str] = ()  # the transcripts of the lanes that are in use
    key: int = 0  # the seed for dropout
    weights: HostArray | None = None  # one per row

    @property
    def samples(self) -> int:
        return len(self.texts) or (len(self.x) if self.lengths is None else int(self.lengths.sum()))

    def write_control(self, control: HostArray) -> None:
        """Write the dropout key, lengths and resets in the layout of `Network.control`."""
        control[0] = self.key
        if self.lengths is not None:
            lanes = len(control) // 2
            control[1 : 1 + lanes] = self.lengths
            control[1 + lanes :] = True if self.reset is None else self.reset


class Pool(NamedTuple):
    """The rows of a dataset that are in memory for one span of batches."""

    rows: HostArray
    x: HostArray
    y: HostArray
    weights: HostArray | None

    def weights_at(self, places: HostArray) -> HostArray | None:
        return None if self.weights is None else self.weights[places.ravel()]


class Batcher(ABC, Generic[P]):
    """Serves any batch of a plan. A thread reads the next pool while this one is in use.

    Args:
        dataset: The training data.
        plan: Says which rows belong to each batch.
        scaling: The normalisation of the inputs.
        augment: The augmentation to apply.
        gathers: If false, a batch's inputs are `Picks` for a device to gather, instead of an array.
    """

    def __init__(
        self,
        dataset: Dataset,
        plan: P,
        scaling: Scaling,
        augment: AugmentSettings,
        gathers: bool = True,
    ) -> None:
        self._gathers = gathers
        self._dataset, self._plan, self._scaling, self._augment = dataset, plan, scaling, augment
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="hpcdl-prefetch")
        self._pools: OrderedDict[tuple[int, int], Future[Pool]] = OrderedDict()
        self.last_served = -1, -1  # epoch and batch
        if len(plan.spans(0)) == 1:
            self.prefetch(0, 0)

    def prefetch(self, epoch: int, batch: int) -> Future[Pool]:
        """Start reading the pool that contains a batch, unless it has been read already."""
        key = self._plan.pool_of(epoch, batch)
        if key not in self._pools:
            old = self._pools.popitem(last=False)[1] if len(self._pools) == POOLS_HELD else None
            self._pools[key] = self._reader.submit(self._read, self._plan.rows(*key), old)
        self._pools.move_to_end(key)
        return self._pools[key]

    def batch(self, epoch: int, index: int) -> Batch:
        """Return a batch, which is the same on every rank and is valid while its pool is held."""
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
        """Return the generator for a batch's augmentation. It costs as much as a gather."""
        return np.random.default_rng([self._plan.seed, epoch, index, 1])

    def _read(self, rows: HostArray, old: Future[Pool] | None) -> Pool:
        # Touching fresh memory costs more than the read itself, so the old pool's is reused.
        spare = old.result().x if old and len(old.result().x) >= len(rows) else None
        has_labels = self._dataset.schema.kind != "utterances"
        labels = self._dataset.labels(rows) if has_labels else np.empty(0)
        return Pool(rows, self._dataset.inputs(rows, spare), labels, self._dataset.weights(rows))


def as_rows(array: HostArray) -> HostArray:
    """Reshape [step][lane][...] to [row][...]."""
    return array.reshape(-1, *array.shape[2:])


class _Shuffled(Batcher[S]):
    """A batcher that takes each pool's items in a shuffled order."""

    _shuffled: tuple[int, int] | None = None

    def _places(self, epoch: int, index: int) -> HostArray:
        """Return the indices of a batch's items among the items of its pool."""
        pool, within = divmod(index, self._plan.pool_batches)
        if self._shuffled != (epoch, pool):
            self._shuffled = epoch, pool
            self._items, self._order = self._plan.items(epoch, pool), self._plan.order(epoch, pool)
        return self._order[within * self._plan.lanes :][: self._plan.lanes]


class SampleBatcher(_Shuffled[SamplePlan]):
    """Batches of separate samples, such as images or rows of a table."""

    def _assemble(self, pool: Pool, epoch: int, index: int) -> Batch:
        places = self._places(epoch, index)
        picks, y = Picks.of(pool.x, places, [self._scaling]), pool.y[places]
        if self._augment.shift or self._augment.flip or self._augment.cutout:
            random = self._random(epoch, index)
            shift_and_flip(picks.table, self._augment, random)
            if self._augment.cutout:
                cut_out(picks.table, self._augment.cutout, pool.x.shape[1:3], random)
            if moves_targets(self._dataset.schema):
                move_targets(y.reshape(len(y), *self._dataset.schema.target_shape), picks.table)
        return Batch(picks, y, weights=pool.weights_at(places))


class UtteranceBatcher(_Shuffled[UtterancePlan]):
    """Batches of whole utterances, padded to the length of the longest."""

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


class WindowBatcher(Batcher[WindowPlan]):
    """Batches of windows from recordings, with one window in each lane."""

    def _assemble(self, pool: Pool, epoch: int, index: int) -> Batch:
        windows, dataset = self._plan.windows(epoch, index), self._dataset
        depth = np.arange(self._plan.steps)[:, None]
        is_real, steps = depth < windows.length, windows.start + depth
        # A window's rows are adjacent in the pool, as are the rows just before and after it.
        places = np.searchsorted(pool.rows, dataset.starts[windows.item] + windows.start) + depth
        items = windows.item if self._scaling.per_sequence else windows.item[:1]
        scalings = [dataset.scaling_of(item, self._scaling) for item in items]
        picks = Picks.of(pool.x, np.where(is_real, places, -1), scalings)
        if self._augment.time_shift:
            shifts = np.array([self._shift(epoch, item) for item in windows.item.tolist()])
            beside = (steps - np.sign(shifts)).clip(0, dataset.lengths[windows.item] - 1)
            picks.table[:, Pick.NEIGHBOUR] = ((places + beside - steps) * is_real).ravel()
            picks.table[:, Pick.DELAY] = (shifts * pool.x[0, 0].size * is_real).ravel()
        y = pool.y[places * is_real]
        y[~is_real] = np.nan if self._dataset.schema.has_targets else -1
        # This rank holds the lanes' state only if it also trained on the batch before.
        reset = windows.fresh | (self.last_served != (epoch, index - 1))
        return Batch(
            picks, as_rows(y), windows.length, reset, weights=pool.weights_at(places * is_real)
        )

    def _shift(self, epoch: int, item: int) -> int:
        """Return a recording's time shift, which is fixed for an epoch so that windows join up."""
        most = int(self._augment.time_shift * self._dataset.schema.shape[0])
        random = np.random.default_rng([self._plan.seed, epoch, item, 2])
        return int(random.integers(-most, most + 1))


BATCHERS: dict[str, type[Batcher[Any]]] = {
    "samples": SampleBatcher,
    "recordings": WindowBatcher,
    "stream": WindowBatcher,
    "utterances": UtteranceBatcher,
}


def choose_batcher(wanted: str, kind: Kind) -> str:
    """Resolve the setting batch.batcher for a dataset of this kind."""
    if wanted == "auto":
        return kind
    if BATCHERS[wanted] is not BATCHERS[kind]:
        cure = "Import it with --sequence." if kind == "samples" else "Remove the key."
        raise SettingError("batch.batcher", f'is "{wanted}", but the dataset holds {kind}. {cure}')
    return wanted
