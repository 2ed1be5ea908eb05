"""Standardisation of inputs and regression targets."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import DTypeLike

from hpcdl.data import HostArray

QUIET_STEPS = 840  # seven hours, in steps of 30 s


class Moments:
    """The running mean and deviation of each of `width` columns. NaN values are skipped."""

    def __init__(self, width: int) -> None:
        self._count, self._origin, self._total, self._squares = np.zeros((4, width))

    def add(self, piece: HostArray) -> None:
        rows = piece.reshape(-1, len(self._origin)).astype(np.float64)
        # Sums about the first row, so that a large mean does not cancel the variance.
        if len(rows) and not self._count.all():
            first = np.where(np.isnan(rows[0]), np.fmax.reduce(rows), rows[0])
            np.copyto(self._origin, np.nan_to_num(first), where=self._count == 0)
        rows -= self._origin
        self._count += len(rows)
        if np.isnan(total := np.einsum("ij->j", rows)).any():
            self._count -= np.isnan(rows).sum(axis=0)
            total = np.einsum("ij->j", np.nan_to_num(rows, copy=False))
        self._total += total
        self._squares += np.einsum("ij,ij->j", rows, rows)

    def scaling(self, mean_type: DTypeLike = np.float32) -> "Scaling":
        offset, square = (self._total, self._squares) / np.maximum(self._count, 1)
        deviation = np.sqrt(np.maximum(square - offset**2, 0))
        deviation[deviation < 1e-30] = 1  # a constant feature becomes 0
        return Scaling((self._origin + offset).astype(mean_type), deviation.astype(np.float32))

    def as_tuples(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Return the means and the deviations as a manifest stores them."""
        scaling = self.scaling()
        return tuple(scaling.mean.tolist()), tuple(scaling.deviation.tolist())


def quiet_moments(x: HostArray) -> Moments:
    """Return those of the stretch in which features change least from step to step.

    In a recording of a whole day that is the sleep, which is so found without any label.
    """
    start, moments = 0, Moments(x.shape[-1])
    if len(x) > QUIET_STEPS:
        deviation = Scaling.fit([x], x.shape[-1]).deviation
        changes = (np.abs(np.diff(x.astype(np.float64), axis=0)) / deviation).mean(axis=1)
        sums = np.cumsum(np.append(0, changes))
        start = int((sums[QUIET_STEPS:] - sums[:-QUIET_STEPS]).argmin())
    moments.add(x[start : start + QUIET_STEPS])
    return moments


@dataclass(frozen=True)
class Scaling:
    """(x - mean) / deviation, clipped to plus or minus `clip`. Both broadcast against a row."""

    mean: HostArray
    deviation: HostArray
    clip: float = 0.0
    per_sequence: bool = False  # each recording or utterance uses its own statistics instead
    untrimmed: bool = False  # those statistics are from before --trim-wake, as for unlabelled data
    quiet: bool = False  # they are of the recording's quietest stretch

    @classmethod
    def identity(cls) -> "Scaling":
        return cls(np.zeros(1, np.float32), np.ones(1, np.float32))

    @classmethod
    def fit(
        cls, pieces: Iterable[HostArray], width: int, mean_type: DTypeLike = np.float32
    ) -> "Scaling":
        moments = Moments(width)
        for piece in pieces:
            moments.add(piece)
        return moments.scaling(mean_type)

    def taken(self, places: list[int] | None) -> "Scaling":
        """Return this scaling for data whose last axis has been reordered by `places`."""
        if places is None or self.mean.shape[-1] == 1:
            return self
        return replace(self, mean=self.mean[..., places], deviation=self.deviation[..., places])

    def for_utterance(self, x: HostArray) -> "Scaling":
        return replace(self.fit([x], x.shape[-1]), clip=self.clip) if self.per_sequence else self

    def apply(self, x: HostArray, out: HostArray | None = None) -> HostArray:
        if out is None:
            out = np.empty(x.shape, np.float32)
        if self.mean.dtype == np.float64:  # of targets whose digits float32 would lose
            np.subtract(x, self.mean, out=out)
        else:
            np.copyto(out, x)
            out -= self.mean
        out /= self.deviation
        return out.clip(-self.clip, self.clip, out=out) if self.clip else out

    def undo(self, x: HostArray) -> HostArray:
        return np.asarray(x * self.deviation + self.mean)
