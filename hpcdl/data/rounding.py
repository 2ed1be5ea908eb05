"""Finds columns that lose their variation in float32, such as Unix times within one hour."""

from collections.abc import Iterator, Sequence

import numpy as np

from hpcdl.data import HostArray

LEAST_LEVELS = 100  # the distinct values that must remain between a column's extremes
FLOAT64_NOISE = 1e-14


class Rounding:
    """Tracks the range and the rounding error of each column along the last axis."""

    def __init__(self) -> None:
        self._seen: HostArray | None = None  # the highest of: -value, value, and rounding error

    def add(self, values: HostArray, stored: HostArray) -> None:
        if np.can_cast(values.dtype, np.float32) or not values.size:
            return
        rows = values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1)
        errors = np.abs(rows - stored.reshape(rows.shape))
        seen = np.array([rows.min(axis=0), rows.max(axis=0), errors.max(axis=0)], np.float64)
        seen[0] *= -1
        if self._seen is not None and self._seen.shape == seen.shape:
            seen = np.maximum(seen, self._seen)
        self._seen = seen

    def describe_losses(self, noun: str, names: Sequence[str]) -> Iterator[str]:
        if self._seen is None:
            return
        spans, errors = self._seen[0] + self._seen[1], self._seen[2]
        varies = spans > FLOAT64_NOISE * np.abs(self._seen[1])
        for at in np.flatnonzero(varies & (2 * errors * LEAST_LEVELS > spans)).tolist():
            name = names[at] if len(names) == len(spans) else f"{noun} {at}"
            yield f"{name}, rounded by up to {errors[at]:.2g} in a range of {spans[at]:.2g}"
