"""Device arrays, and their mirrors in pinned host memory."""

import math
from ctypes import c_void_p
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import DTypeLike
from pycuda import driver

from hpcdl.native.backends.base import Mirror, Shape

STREAM_NON_BLOCKING = 1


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

    @property
    def pointer(self) -> c_void_p:
        return c_void_p(self.address)

    def view(self, dtype: DTypeLike) -> "DeviceArray":
        """Returns the same bytes as a vector of another type."""
        return DeviceArray(
            self.address, (self.nbytes // np.dtype(dtype).itemsize,), np.dtype(dtype)
        )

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


def _new_event() -> driver.Event:
    # Blocking, so that a rank that waits for its GPU sleeps instead of spinning.
    return driver.Event(driver.event_flags.BLOCKING_SYNC | driver.event_flags.DISABLE_TIMING)


class PinnedMirror(Mirror):
    def __init__(self, array: DeviceArray, stream: driver.Stream) -> None:
        self._bytes = driver.pagelocked_zeros((array.nbytes,), np.uint8)
        super().__init__(self._bytes.view(array.dtype).reshape(array.shape))
        self._array, self._stream, self._copied = array, stream, _new_event()

    def upload(self, rows: int | None = None) -> None:
        leading = self._bytes[: self._array[:rows].nbytes]
        driver.memcpy_htod_async(self._array.address, leading, self._stream)
        self._copied.record(self._stream)

    def download(self) -> None:
        driver.memcpy_dtoh_async(self._bytes, self._array.address, self._stream)
        self._copied.record(self._stream)

    def wait(self) -> None:
        self._copied.synchronize()

    def is_done(self) -> bool:
        return bool(self._copied.query())


class Transfer(PinnedMirror):
    """Copies between the host and a `snapshot` of the array, on a stream of its own.

    The ops' stream makes only the copy between array and snapshot, which is far faster.
    """

    def __init__(self, array: DeviceArray, snapshot: DeviceArray, ops: driver.Stream) -> None:
        super().__init__(snapshot, driver.Stream(STREAM_NON_BLOCKING))
        self._live, self._ops, self._snapshot_free = array, ops, _new_event()
        self._snapshot_free.record(ops)  # the op that zeroes the snapshot is still queued

    def upload(self, rows: int | None = None) -> None:
        self._stream.wait_for_event(self._snapshot_free)
        super().upload(rows)
        self._copy_among_ops(self._live[:rows], self._array)

    def download(self) -> None:
        self._copy_among_ops(self._array, self._live)
        self._stream.wait_for_event(self._snapshot_free)
        super().download()

    def _copy_among_ops(self, target: DeviceArray, source: DeviceArray) -> None:
        self._ops.wait_for_event(self._copied)
        driver.memcpy_dtod_async(target.address, source.address, target.nbytes, self._ops)
        self._snapshot_free.record(self._ops)
