"""One GPU: its context, its one stream, its memory, and kernel launches."""

import atexit
import math
from collections.abc import Callable
from contextlib import ExitStack, suppress

import numpy as np
from numpy.typing import DTypeLike
from pycuda import driver

from hpcdl.backends.base import Array, Mirror, Shape, Window
from hpcdl.backends.compiled import CompiledBackend
from hpcdl.backends.cuda.compiler import cubin
from hpcdl.backends.cuda.cublas import Cublas
from hpcdl.backends.cuda.graph import Graph
from hpcdl.backends.cuda.memory import DeviceArray, PinnedMirror
from hpcdl.backends.signatures import WINDOW_LAYOUT, Parameter, signatures
from hpcdl.errors import UserError

BLOCK = 256  # as in kernels/cuda/common.cuh
STREAM_NON_BLOCKING = 1
CUBLAS_WORKSPACE_BYTES = 32 << 20  # NVIDIA's advice for Hopper; older cards need less


class CudaDevice(CompiledBackend):
    device = "cuda"

    def __init__(self, ordinal: int) -> None:
        super().__init__()
        gpu = driver.Device(ordinal)
        self.hardware_id = gpu.pci_bus_id()
        self.description = gpu.name()
        image = cubin("sm_{}{}".format(*gpu.compute_capability()))

        self._held = ExitStack()
        context = gpu.retain_primary_context()
        context.push()
        self._release_later(lambda: context.pop())
        # PyCUDA aborts a process that ends with a context pushed, which would hide the real error.
        atexit.register(self.close)
        try:
            self._stream = driver.Stream(STREAM_NON_BLOCKING)
            module = driver.module_from_buffer(image)
            self._signatures = signatures("cuda")
            self._kernels = {
                name: module.get_function(name).prepare(
                    ["P" if each.is_array else each.dtype for each in parameters]
                )
                for name, parameters in self._signatures.items()
            }
            self._module = module
            workspace = self.zeros((CUBLAS_WORKSPACE_BYTES // 4,))
            self._cublas = Cublas(self._stream.handle, workspace)
            self._release_later(self._cublas.close)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        atexit.unregister(self.close)
        with suppress(driver.Error, AttributeError):  # the stream may be faulty, or not yet made
            self._stream.synchronize()
        self._held.close()

    def _release_later(self, release: Callable[[], None]) -> None:
        @self._held.callback
        def quietly() -> None:
            with suppress(driver.Error):  # after a fault every call fails with that same fault
                release()

    def allow_tf32(self) -> None:
        self._cublas.allow_tf32()

    def replayable(self, ops: Callable[[], None]) -> Callable[[], None]:
        graph = Graph(ops, self._stream.handle)
        self._release_later(graph.close)
        return graph

    def padded_steps(self, steps: int) -> int:
        # Eight sizes for each doubling: at most an eighth is wasted, and a few dozen graphs serve.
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

    def copy(self, target: Array, source: Array) -> None:
        if target.nbytes != source.nbytes:
            raise ValueError(f"cannot copy {source.shape} to {target.shape}")
        driver.memcpy_dtod_async(target.address, source.address, source.nbytes, self._stream)

    def matmul(
        self, a: Array, b: Array, out: Array, transpose_a: bool = False, transpose_b: bool = False
    ) -> None:
        self._cublas.matmul(a, b, out, transpose_a, transpose_b)

    def _launch(self, kernel: str, threads: int, *arguments: Array | float) -> None:
        parameters = self._signatures[kernel]
        values = [_packed(*pair) for pair in zip(parameters, arguments, strict=True)]
        grid = math.ceil(threads / BLOCK), 1
        self._kernels[kernel].prepared_async_call(grid, (BLOCK, 1, 1), self._stream, *values)


def _packed(parameter: Parameter, argument: Array) -> object:
    if not parameter.is_array:
        return WINDOW_LAYOUT.pack(*argument) if isinstance(argument, Window) else argument
    if argument is None:
        return 0
    if not isinstance(argument, DeviceArray) or argument.dtype != parameter.dtype:
        raise TypeError(f"expected a device array of {parameter.dtype}, not {argument!r}")
    return argument.address
