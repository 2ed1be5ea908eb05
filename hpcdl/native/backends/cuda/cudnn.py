"""Convolutions on cuDNN, channels last."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from ctypes import Structure, byref, c_float, c_int, c_size_t, c_void_p
from functools import cache
from typing import Literal

from hpcdl.errors import UserError
from hpcdl.native.backends.base import BFLOAT16, Shape, Window
from hpcdl.native.backends.cuda.libraries import LibraryError, load, require_match
from hpcdl.native.backends.cuda.memory import DeviceArray

DATA_FLOAT, DATA_BFLOAT16 = 0, 9
TENSOR_NHWC = CROSS_CORRELATION = DETERMINISTIC = 1
TENSOR_OP_MATH, FMA_MATH = 1, 3
MOST_WORKSPACE_BYTES = 1 << 30

Direction = Literal["Forward", "BackwardData", "BackwardFilter"]
# The two inputs and the output of each, in the order that cuDNN takes them.
ROLES: dict[Direction, str] = {"Forward": "xwy", "BackwardData": "wyx", "BackwardFilter": "xyw"}


class _Performance(Structure):
    _fields_ = (
        ("algorithm", c_int),
        ("status", c_int),
        ("time", c_float),
        ("memory", c_size_t),
        ("determinism", c_int),
        ("math_type", c_int),
        ("reserved", c_int * 3),
    )


class Cudnn:
    def __init__(self, stream: int, workspace: Callable[[int], DeviceArray], driver: int) -> None:
        self._library = cudnn = load("cudnn", driver)
        require_match("cuDNN", cudnn.unchecked.cudnnGetCudartVersion() // 1000, driver)
        self.version: int = cudnn.unchecked.cudnnGetVersion()
        self._workspace, self._held = workspace, ExitStack()
        try:
            self._handle = self._create("")
        except LibraryError as error:
            raise UserError(f"cuDNN did not start ({error}).") from error
        cudnn.cudnnSetStream(self._handle, c_void_p(stream))
        self._plan = cache(self._make_plan)

    def close(self) -> None:
        self._held.close()

    def convolve(
        self, direction: Direction, arrays: dict[str, DeviceArray], window: Window, tf32: bool
    ) -> None:
        """`arrays` has x, w and y, or their gradients. The window's padding must be symmetric."""
        filters, is_bfloat16 = len(arrays["w"]), arrays["w"].dtype == BFLOAT16
        described, algorithm, size = self._plan(direction, window, filters, is_bfloat16, tf32)
        first, second, result = ((described[r], arrays[r].pointer) for r in ROLES[direction])
        getattr(self._library, f"cudnnConvolution{direction}")(
            *(self._handle, byref(c_float(1)), *first, *second, described["convolution"]),
            *(algorithm, self._workspace(size).pointer, c_size_t(size), byref(c_float(0)), *result),
        )

    def _make_plan(
        self, direction: Direction, window: Window, filters: int, is_bfloat16: bool, tf32: bool
    ) -> tuple[dict[str, c_void_p], int, int]:
        """Returns the descriptors, cuDNN's preferred deterministic algorithm, and its workspace.

        Benchmarking the algorithms could pick a different one in each run, and change the results.
        """
        described = self._describe(window, filters, is_bfloat16, tf32)
        first, second, result = (described[role] for role in ROLES[direction])
        problem = self._handle, first, second, described["convolution"], result
        guesses, count, size = (_Performance * 16)(), c_int(), c_size_t()
        get_guesses = getattr(self._library, f"cudnnGetConvolution{direction}Algorithm_v7")
        get_size = getattr(self._library, f"cudnnGetConvolution{direction}WorkspaceSize")
        get_guesses(*problem, len(guesses), byref(count), guesses)
        for guess in guesses[: count.value]:
            if guess.status == 0 and guess.determinism == DETERMINISTIC:
                with suppress(LibraryError):
                    get_size(*problem, guess.algorithm, byref(size))
                    if size.value <= MOST_WORKSPACE_BYTES:
                        return described, guess.algorithm, size.value
        raise LibraryError("cuDNN has no repeatable algorithm")

    def _describe(
        self, w: Window, filters: int, is_bfloat16: bool, tf32: bool
    ) -> dict[str, c_void_p]:
        cudnn, kind = self._library, DATA_BFLOAT16 if is_bfloat16 else DATA_FLOAT

        def tensor(shape: Shape) -> c_void_p:
            descriptor = self._create("TensorDescriptor")
            cudnn.cudnnSetTensor4dDescriptor(descriptor, TENSOR_NHWC, kind, w.images, *shape)
            return descriptor

        weight = self._create("FilterDescriptor")
        convolution = self._create("ConvolutionDescriptor")
        sides = filters, w.channels, w.kernel_height, w.kernel_width
        cudnn.cudnnSetFilter4dDescriptor(weight, kind, TENSOR_NHWC, *sides)
        moves = w.top, w.left, w.stride_y, w.stride_x, 1, 1
        cudnn.cudnnSetConvolution2dDescriptor(convolution, *moves, CROSS_CORRELATION, DATA_FLOAT)
        # The default would round float32 to TF32.
        math = TENSOR_OP_MATH if is_bfloat16 or tf32 else FMA_MATH
        cudnn.cudnnSetConvolutionMathType(convolution, math)
        x, y = tensor((w.channels, w.height, w.width)), tensor((filters, w.out_height, w.out_width))
        return {"x": x, "w": weight, "y": y, "convolution": convolution}

    def _create(self, kind: str) -> c_void_p:
        handle = c_void_p()
        getattr(self._library, f"cudnnCreate{kind}")(byref(handle))
        self._held.callback(getattr(self._library.unchecked, f"cudnnDestroy{kind}"), handle)
        return handle
