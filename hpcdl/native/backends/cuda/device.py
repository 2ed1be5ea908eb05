"""One GPU: its context, its stream of ops, its memory, and kernel launches."""

import atexit
import ctypes
import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from ctypes import byref, c_ulonglong, c_void_p
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from pycuda import driver

from hpcdl.errors import UserError
from hpcdl.native.backends.base import Array, HostArray, Mirror, Shape, Window
from hpcdl.native.backends.compiled import CompiledBackend
from hpcdl.native.backends.cuda.compiler import cubin
from hpcdl.native.backends.cuda.libraries import Library, LibraryError
from hpcdl.native.backends.cuda.memory import (
    STREAM_NON_BLOCKING,
    DeviceArray,
    PinnedMirror,
    Transfer,
)
from hpcdl.native.backends.mig import mig_instance
from hpcdl.native.backends.signatures import WINDOW_LAYOUT, Parameter, needs_bfloat16, signatures

BLOCK = 256  # as in kernels/cuda/common.cuh
MOST_TIMED_LAUNCHES = 1 << 16  # a limit, in case the times are never read
# Lets Python's collector free unrelated CUDA objects while a capture is open.
CAPTURE_MODE_RELAXED = 2


class CudaDevice(CompiledBackend):
    device = "cuda"
    steps_per_replay = 4

    def __init__(self, ordinal: int) -> None:
        super().__init__()
        gpu = driver.Device(ordinal)
        self.hardware_id = mig_instance() or gpu.pci_bus_id()
        self.description = gpu.name()
        self.driver_version: int = driver.get_driver_version()
        self.architecture = "sm_{}{}".format(*gpu.compute_capability())
        self.has_bfloat16 = gpu.compute_capability() >= (8, 0)
        builds = [False, True] if self.has_bfloat16 else [False]
        images = [cubin(self.architecture, each, self.driver_version) for each in builds]
        self._signatures = signatures("cuda")
        self._kernels: dict[tuple[str, bool], Any] = {}
        self._timed_launches: deque[list[driver.Event]] = deque(maxlen=MOST_TIMED_LAUNCHES)
        self._pool: tuple[Array, Mirror] | None = None

        self._held = ExitStack()
        context = gpu.retain_primary_context()
        context.push()
        self._release_later(lambda: context.pop())
        # PyCUDA aborts a process that ends with a context pushed, which would hide the real error.
        atexit.register(self.close)
        try:
            self._stream = driver.Stream(STREAM_NON_BLOCKING)
            self._modules = list(map(driver.module_from_buffer, images))
            self._open_libraries()
        except BaseException:
            self.close()
            raise

    def _open_libraries(self) -> None:
        pass

    def close(self) -> None:
        atexit.unregister(self.close)
        with suppress(driver.Error, AttributeError):  # the stream may have failed, or not exist yet
            self._stream.synchronize()
        self._held.close()

    def _release_later(self, release: Callable[[], None]) -> None:
        @self._held.callback
        def quietly() -> None:
            with suppress(driver.Error):  # after a fault every call fails with that same fault
                release()

    def replayable(self, ops: Callable[[], None]) -> Callable[[], None]:
        graph = Graph(ops, self._stream.handle, self._timed)
        self._release_later(graph.close)
        return graph

    @contextmanager
    def _timed(self) -> Iterator[None]:
        events = [driver.Event(driver.event_flags.BLOCKING_SYNC) for _ in range(2)]
        events[0].record(self._stream)
        yield
        events[1].record(self._stream)
        self._timed_launches.append(events)

    def replay_seconds(self) -> Callable[[], float]:
        launches = list(self._timed_launches)
        self._timed_launches.clear()
        return lambda: sum(end.synchronize().time_since(start) for start, end in launches) / 1000

    def padded_steps(self, steps: int) -> int:
        # Eight sizes per doubling waste at most an eighth, and need only a few dozen graphs.
        unit = max(8, 1 << max(steps.bit_length() - 4, 0))
        return math.ceil(steps / unit) * unit

    def zeros(self, shape: Shape, dtype: DTypeLike | None = None) -> Array:
        dtype = np.dtype(dtype or np.float32)
        size = max(math.prod(shape), 1) * dtype.itemsize
        try:
            memory = driver.mem_alloc(size)
        except driver.MemoryError as error:
            raise UserError(
                f"the GPU ({self.description}) has no room for {size:,} more bytes. "
                "Lower batch.size, or run fewer workers on each GPU."
            ) from error
        self._release_later(memory.free)
        driver.memset_d8_async(memory, 0, size, self._stream)
        return DeviceArray(int(memory), shape, dtype)

    def mirror(self, array: Array) -> Mirror:
        return PinnedMirror(array, self._stream)

    def transfer(self, array: Array) -> Mirror:
        return Transfer(array, self.zeros(array.shape, array.dtype), self._stream)

    def load_pool(self, rows: HostArray) -> Array:
        if self._pool is None or len(self._pool[0]) < rows.nbytes:
            memory = self.zeros((rows.nbytes * 5 // 4,), np.uint8)  # pools differ a little in size
            self._stream.synchronize()  # the old mirror's last copy may still be queued
            self._pool = memory, self.mirror(memory)
        memory, mirror = self._pool
        mirror.wait()
        mirror.host[: rows.nbytes] = rows.reshape(-1).view(np.uint8)
        mirror.upload(rows.nbytes)
        return memory[: rows.nbytes].view(rows.dtype).reshape(*rows.shape)

    def _copy_bytes(self, target: Array, source: Array) -> None:
        if target.nbytes != source.nbytes:
            raise ValueError(f"cannot copy {source.shape} to {target.shape}")
        driver.memcpy_dtod_async(target.address, source.address, source.nbytes, self._stream)

    def _launch(self, kernel: str, threads: int, *arguments: Array | float) -> None:
        parameters = self._signatures[kernel]
        key = kernel, (is_bfloat16 := needs_bfloat16(parameters, arguments))
        if key not in self._kernels:
            types = ["P" if each.is_array else each.dtype for each in parameters]
            self._kernels[key] = self._modules[is_bfloat16].get_function(kernel).prepare(types)
        values = [_packed(*pair, is_bfloat16) for pair in zip(parameters, arguments, strict=True)]
        grid = math.ceil(threads / BLOCK), 1
        self._kernels[key].prepared_async_call(grid, (BLOCK, 1, 1), self._stream, *values)


def _packed(parameter: Parameter, argument: Array, is_bfloat16: bool) -> object:
    if not parameter.is_array:
        return WINDOW_LAYOUT.pack(*argument) if isinstance(argument, Window) else argument
    if argument is None:
        return 0
    dtype = parameter.dtype_in(is_bfloat16)
    if not isinstance(argument, DeviceArray) or argument.dtype != dtype:
        raise TypeError(f"expected a device array of {dtype}, not {argument!r}")
    return argument.address


class Graph:
    """A CUDA graph of `ops`.

    The first call runs them directly, so that they can load, allocate and be checked. The second
    call captures them. From then on, each call is one launch, inside `timed`.
    """

    def __init__(
        self,
        ops: Callable[[], None],
        stream: int,
        timed: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._ops, self._stream, self._timed = ops, c_void_p(stream), timed
        self._driver = Library(ctypes.CDLL("libcuda.so.1"))
        self._executable = c_void_p()
        self._warm = False

    def __call__(self) -> None:
        if not self._warm:
            self._ops()
            self._warm = True
            return
        if not self._executable:
            self._capture()
        with self._timed():
            self._driver.cuGraphLaunch(self._executable, self._stream)

    def close(self) -> None:
        if self._executable:
            self._driver.unchecked.cuGraphExecDestroy(self._executable)

    def _capture(self) -> None:
        driver, graph = self._driver, c_void_p()
        driver.cuStreamBeginCapture_v2(self._stream, CAPTURE_MODE_RELAXED)
        try:
            self._ops()
        except BaseException:
            with suppress(LibraryError):  # the first error is the one to show
                driver.cuStreamEndCapture(self._stream, byref(graph))
            raise
        driver.cuStreamEndCapture(self._stream, byref(graph))
        driver.cuGraphInstantiateWithFlags(byref(self._executable), graph, c_ulonglong(0))
        driver.cuGraphDestroy(graph)
