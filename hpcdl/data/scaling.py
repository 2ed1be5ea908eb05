"""Standardisation of inputs and regression targets, fitted to the training data alone."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from hpcdl.backends.base import HostArray, Shape
from hpcdl.data.dataset import Dataset
from hpcdl.data.plan import SamplePlan
from hpcdl.data.shards import PIECE_BYTES

FIT_BYTES = 256 << 20  # a larger dataset's statistics come from an even sample of this size


@dataclass(frozen=True)
class Scaling:
    """(x - mean) / deviation. Both broadcast against one sample."""

    mean: HostArray
    deviation: HostArray

    @classmethod
    def identity(cls) -> "Scaling":
        return cls(np.zeros(1, np.float32), np.ones(1, np.float32))

    @classmethod
    def fit(cls, pieces: Iterable[HostArray], width: int) -> "Scaling":
        """Statistics for each of `width` columns, once the pieces are reshaped to that width."""
        count, (origin, total, squares) = 0, np.zeros((3, width))
        for piece in pieces:
            rows = piece.reshape(-1, width).astype(np.float64)
            # Sums about the first row, so that a large mean does not cancel the variance.
            origin = origin if count else rows[0].copy()
            rows -= origin
            count += len(rows)
            total += np.einsum("ij->j", rows)
            squares += np.einsum("ij,ij->j", rows, rows)
        deviation = np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0))
        deviation[deviation < 1e-30] = 1  # a constant feature becomes 0
        return cls((origin + total / count).astype(np.float32), deviation.astype(np.float32))

    def apply(self, x: HostArray, out: HostArray | None = None) -> HostArray:
        if out is None:
            out = np.empty(x.shape, np.float32)
        np.copyto(out, x)
        out -= self.mean
        out /= self.deviation
        return out

    def undo(self, x: HostArray) -> HostArray:
        return np.asarray(x * self.deviation + self.mean)


def fit_inputs(dataset: Dataset, mode: str) -> Scaling:
    """`mode` is a value of the key data.normalise."""
    shape = dataset.schema.shape
    if mode == "auto":
        mode = _usual_mode(shape, dataset.manifest.dtype)
    if mode == "none":
        return Scaling.identity()
    kept: Shape = {"feature": shape, "channel": shape[-1:], "global": (1,)}[mode]
    scaling = Scaling.fit(_pieces(dataset, dataset.inputs), math.prod(kept))
    return Scaling(scaling.mean.reshape(kept), scaling.deviation.reshape(kept))


def fit_targets(dataset: Dataset) -> Scaling:
    if dataset.schema.task != "regress":
        return Scaling.identity()
    return Scaling.fit(_pieces(dataset, dataset.labels), len(dataset.schema.targets))


def _usual_mode(shape: Shape, dtype: str) -> str:
    """A table's columns have their own units. Pixels share one, and some hardly ever vary."""
    if len(shape) == 1 and dtype != "uint8":
        return "feature"
    return "channel" if len(shape) == 3 else "global"


def _pieces(dataset: Dataset, read: Callable[[HostArray], HostArray]) -> Iterator[HostArray]:
    row_bytes = dataset.store.row_bytes
    positions = SamplePlan(len(dataset), row_bytes, 1, seed=0, pool_bytes=FIT_BYTES).pool(0, 0)
    step = max(1, PIECE_BYTES // (8 * row_bytes))
    for start in range(0, len(positions), step):
        yield read(positions[start : start + step])
