"""Device arrays, and their mirrors in pinned host memory."""

import math
from dataclasses import dataclass, replace

import numpy as np
from pycuda import driver

from hpcdl.backends.base import Mirror, Shape


@dataclass(frozen=True)
class DeviceArray:
    """A contiguous view of device memory, which the back end owns.

    PyCUDA's GPUArray is not used because its operations compile kernels at run time.
    """

    address: int
    shape: Shape
    dtype: np.dtype[np.generic]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> "DeviceArray":
        start, stop, step = rows.indices(len(self))
        if step != 1:
            raise ValueError("a device array must stay contiguous")
        offset = start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return DeviceArray(self.address + offset, (stop - start, *self.shape[1:]), self.dtype)

    def reshape(self, *shape: int) -> "DeviceArray":
        known = math.prod(side for side in shape if side != -1)
        shape = tuple(self.size // known if side == -1 else side for side in shape)
        if math.prod(shape) != self.size:
            raise ValueError(f"cannot reshape {self.shape} to {shape}")
        return replace(self, shape=shape)


class PinnedMirror(Mirror):
    def __init__(self, array: DeviceArray, stream: driver.Stream) -> None:
        super().__init__(driver.pagelocked_zeros(array.shape, array.dtype))
        self._array = array
        self._stream = stream
        # Blocking, so that a rank that waits for its GPU sleeps instead of spinning.
        flags = driver.event_flags.BLOCKING_SYNC | driver.event_flags.DISABLE_TIMING
        self._copied = driver.Event(flags)

    def upload(self, rows: int | None = None) -> None:
        driver.memcpy_htod_async(self._array.address, self.host[:rows], self._stream)
        self._copied.record(self._stream)

    def download(self) -> None:
        driver.memcpy_dtoh_async(self.host, self._array.address, self._stream)
        self._copied.record(self._stream)

    def wait(self) -> None:
        self._copied.synchronize()
