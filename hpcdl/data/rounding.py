"""Finds columns that would lose their variation in float32, such as Unix times in one hour."""

from collections.abc import Iterator, Sequence

import numpy as np

from hpcdl.data import HostArray

LEAST_LEVELS = 100  # the distinct values that must remain between a column's extremes
FLOAT64_NOISE = 1e-14
ENOUGH_LEVELS = 5000  # a column that would keep fewer gets an offset
EXACT_UP_TO = 2**24  # whole numbers, in float32


def offsets_for(rows: HostArray) -> tuple[float, ...]:
    """Return what to subtract from each column, judging by a table's first rows, or ()."""
    if np.can_cast(rows.dtype, np.float32) or rows.dtype.kind not in "iuf":
        return ()
    with np.errstate(over="ignore", invalid="ignore"):
        values = rows.astype(np.float64, copy=False)
        lowest = np.fmin.reduce(values)
        spans = np.fmax.reduce(values) - lowest
        errors = np.fmax.reduce(np.abs(values - values.astype(np.float32)))
        varies = spans > FLOAT64_NOISE * np.abs(lowest)
        needs = np.where(varies, 2 * errors * ENOUGH_LEVELS > spans, np.abs(lowest) > EXACT_UP_TO)
    needs &= np.isfinite(errors)
    return tuple(np.where(needs, lowest, 0).tolist()) if needs.any() else ()


class Rounding:
    """Tracks the range and the rounding error of each column along the last axis."""

    def __init__(self) -> None:
        self._seen: HostArray | None = None  # the highest of: -value, value, and rounding error

    def add(self, values: HostArray, stored: HostArray) -> None:
        if np.can_cast(values.dtype, np.float32) or not values.size:
            return
        rows = values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1)
        errors = np.abs(rows - stored.reshape(rows.shape))
        seen = np.array([np.fmin.reduce(rows), np.fmax.reduce(rows), np.fmax.reduce(errors)], float)
        seen[0] *= -1
        if self._seen is not None and self._seen.shape == seen.shape:
            seen = np.fmax(seen, self._seen)
        self._seen = seen

    def describe_losses(self, noun: str, names: Sequence[str]) -> Iterator[str]:
        if self._seen is None:
            return
        spans, errors = self._seen[0] + self._seen[1], self._seen[2]
        varies = spans > FLOAT64_NOISE * np.abs(self._seen[1])
        for at in np.flatnonzero(varies & (2 * errors * LEAST_LEVELS > spans)).tolist():
            name = names[at] if len(names) == len(spans) else f"{noun} {at}"
            yield f"{name}, rounded by up to {errors[at]:.2g} in a range of {spans[at]:.2g}"
