"""Arrays that are read from a file in pieces, so that the file may be larger than memory."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from hpcdl.data import HostArray, Shape
from hpcdl.data.manifest import MOST_AXES
from hpcdl.errors import UserError

PIECE_BYTES = 8 << 20
MOST_SAMPLE_BYTES = 1 << 30
DEFLATE_RATIO = 1032  # the most that gzip and zip can shrink anything


@dataclass(frozen=True)
class ArrayStream:
    """An array whose rows are read once, in order."""

    name: str
    shape: Shape
    dtype: np.dtype[np.generic]
    take: Callable[[int], HostArray]  # reads the given number of rows
    unit: str = ""

    @classmethod
    def from_bytes(
        cls, name: str, shape: Shape, dtype: np.dtype[np.generic], stream: IO[bytes], room: float
    ) -> "ArrayStream":
        """Stream raw bytes. `room` is the most bytes that a file of this size could expand to."""

        def truncated() -> UserError:
            return UserError(
                f"{name} is truncated: its header promises {shape[0]:,} samples. "
                "Copy or download it again."
            )

        def take(rows: int) -> HostArray:
            data = stream.read(rows * array.row_bytes)
            if len(data) < rows * array.row_bytes:
                raise truncated()
            if (
                dtype.kind == "U"
                and np.frombuffer(data, f"{dtype.str[0]}u4").max() > sys.maxunicode
            ):
                raise UserError(f"{name} has text that is not Unicode. Is it damaged?")
            return np.frombuffer(data, dtype).reshape(rows, *shape[1:])

        array = cls(name, shape, dtype, take)
        if shape[0] * array.row_bytes > room:
            raise truncated()
        return array

    @classmethod
    def from_array(cls, name: str, array: Any) -> "ArrayStream":
        """Stream anything that is read when it is sliced, such as a memory map."""
        done = 0

        def take(rows: int) -> HostArray:
            nonlocal done
            done += rows
            return np.asarray(array[done - rows : done])

        return cls(name, array.shape, array.dtype, take)

    @classmethod
    def side_by_side(cls, parts: Sequence["ArrayStream"]) -> "ArrayStream":
        """Join arrays that have the same number of rows, as the columns of one array."""

        def take(rows: int) -> HostArray:
            return np.hstack([each.take(rows).reshape(rows, -1) for each in parts], dtype=float)

        for each in parts:
            parts[0].check_paired(each)
            if each.dtype.kind not in "biuf":
                raise UserError(f"{each.name} holds text, but several labels must be numbers.")
        shape = parts[0].shape[0], sum(each.width for each in parts)
        return cls(" and ".join(each.name for each in parts), shape, np.dtype(float), take)

    @classmethod
    def as_channels(cls, parts: Sequence["ArrayStream"]) -> "ArrayStream":
        """Join fields that have the same shape, as the channels of one field."""
        joined, shape = cls.side_by_side(parts), parts[0].shape[1:]

        def take(rows: int) -> HostArray:
            return np.moveaxis(joined.take(rows).reshape(rows, len(parts), *shape), 1, -1)

        return cls(joined.name, (joined.shape[0], *shape, len(parts)), joined.dtype, take)

    def __post_init__(self) -> None:
        if not self.shape or min(self.shape) <= 0 or not self.dtype.itemsize:
            raise UserError(f"{self.name} holds no samples: its shape is {self.shape}.")
        if len(self.shape) > MOST_AXES:
            raise UserError(
                f"{self.name} has {len(self.shape)} axes, over the limit of {MOST_AXES}."
            )
        if self.row_bytes > MOST_SAMPLE_BYTES:
            raise UserError(
                f"{self.name} claims samples of shape {self.shape[1:]}, which is over the limit "
                f"of {MOST_SAMPLE_BYTES >> 30} GiB each. Is the file damaged?"
            )

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def row_bytes(self) -> int:
        return self.width * self.dtype.itemsize

    def whole(self) -> HostArray:
        if self.shape[0] * self.row_bytes > MOST_SAMPLE_BYTES:
            raise UserError(
                f"{self.name} claims the shape {self.shape}, which is over the limit of "
                f"{MOST_SAMPLE_BYTES >> 30} GiB for a recording's labels."
            )
        return self.take(self.shape[0])

    def pieces(self, labels: "ArrayStream | None" = None) -> Iterator[HostArray]:
        """Yield pieces that are small, even together with as many rows of `labels`."""
        step = max(1, PIECE_BYTES // max(self.row_bytes, labels.row_bytes if labels else 0))
        for start in range(0, self.shape[0], step):
            yield self.take(min(step, self.shape[0] - start))

    def check_paired(self, labels: "ArrayStream") -> None:
        if labels.shape[0] != self.shape[0]:
            raise UserError(
                f"{self.name} has {self.shape[0]:,} samples, but {labels.name} has "
                f"{labels.shape[0]:,} labels. They must match along the first axis."
            )
